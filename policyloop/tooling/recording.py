"""A recorded conversation, as steps to play again, and what it cannot tell."""

import re
from dataclasses import dataclass, field

from policyloop import dlq
from policyloop.checks.content import Content, Json, text_of
from policyloop.checks.fault import Fault
from policyloop.core.setup import Signature
from policyloop.core.usage import Charge
from policyloop.policy.variables import ErrorFacts, PastCall

NEVER_TOLD = frozenset({"run.depth"})
_CUT = re.compile(r"\n\[\.\.\. \d+ characters cut \.\.\.\]\n")


@dataclass(slots=True)
class Attempt:
    outcome: Content | Fault
    at: float = 0.0  # when it ended
    charges: int = 0  # how much of the ledger was spent by then


@dataclass(slots=True)
class RecordedCall:
    attempts: list[Attempt] = field(default_factory=list)
    rejected: ErrorFacts | None = None  # it was invalid, or met an open breaker
    declined: bool = False


@dataclass(slots=True)
class Request:
    """A request to the model: its reply's content, or how it failed."""

    outcome: list[Json] | Fault
    stop_reason: str = ""
    calls: list[RecordedCall] = field(default_factory=list)
    at: float = 0.0
    charges: int = 0
    context_tokens: int = 0
    is_summary: bool = False
    is_pending: bool = False  # nobody has answered its questions yet
    grant: dict[str, float] | None = None  # what came with the answers


@dataclass(slots=True)
class Break:
    """Where the recorded run ended. `cause` is a decision that no policy made; a `grant` says that it was resumed."""

    cause: Json | None
    grant: dict[str, float] | None


@dataclass
class Recording:
    """A conversation. `unknown` names the variables that it cannot tell."""

    id: str
    runs: list[list[Request | Break]]
    unknown: frozenset[str]
    context: Json
    tools: dict[str, Signature] | None
    letter: dlq.Letter | None = None
    earlier: list[PastCall] = field(default_factory=list)  # the calls that a letter's run began with
    ledger: list[Charge] = field(default_factory=list)


def was_cut(content: Content) -> bool:
    return bool(_CUT.search(text_of(content)))
