"""What a policy's expressions can see. This one declaration feeds the checker, the docs and the runtime."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec

from policyloop import cel

Effect = Literal["read", "idempotent", "write"]
ErrorKind = Literal[
    "invalid_input", "unknown_tool", "not_found", "denied", "rate_limited", "timeout", "unavailable", "failed"
]


class PastCall(msgspec.Struct, cel.Struct, omit_defaults=True):
    tool: Annotated[str, "The tool's name."]
    input: Annotated[dict[str, Any], "The call's input."]
    ok: Annotated[bool, "It succeeded. False for a call that failed, was refused or is still running."] = False
    outcome_unknown: Annotated[bool, "It is a write that may or may not have taken effect."] = False


@dataclass(slots=True)
class RunFacts(cel.Struct):
    turn: Annotated[int, "Replies received so far, this turn's included."] = 0
    tool_calls: Annotated[int, "Calls started so far. Invalid, refused and skipped calls do not count."] = 0
    total_tokens: Annotated[int, "Input, output, cache read and cache write tokens so far."] = 0
    context_tokens: Annotated[int, "The size of the conversation at the last reply."] = 0
    depth: Annotated[int, "0 for a run of its own, 1 for a run started inside a tool, and so on."] = 0
    history: Annotated[list[PastCall], "Earlier calls, this turn's too, oldest first."] = field(default_factory=list)
    seconds: float = 0.0
    cost_usd: Annotated[float, "Dollars spent so far, at list prices."] = 0.0

    @property
    def elapsed(self) -> Annotated[timedelta, "Time since the run began, without the time spent paused."]:
        return timedelta(seconds=self.seconds)


@dataclass(slots=True)
class ToolFacts(cel.Struct):
    name: Annotated[str, "The tool's name, as the model gave it."] = ""
    effect: Annotated[Effect, "The effect that the policy gives it."] = "write"


@dataclass(slots=True)
class CallFacts(cel.Struct):
    id: Annotated[str, "The `tool_use` id."] = ""
    input: Annotated[dict[str, Any], "The input, with the schema's defaults filled in."] = field(default_factory=dict)
    attempt: Annotated[int, "Attempts made so far: 0 before the first."] = 0
    fingerprint: Annotated[str, "The SHA-256 that tells whether two calls are the same."] = ""
    prior_failures: Annotated[int, "How often the same call has failed since it last succeeded."] = 0


class ErrorFacts(msgspec.Struct, cel.Struct, omit_defaults=True):
    kind: Annotated[ErrorKind, "What went wrong."] = "failed"
    type: Annotated[str, "The exception's class name."] = ""
    status: Annotated[int, "The HTTP status."] = 0
    code: Annotated[str, "The SQLSTATE, errno name, gRPC status or vendor's code."] = ""
    message: Annotated[str, "The error's text, scrubbed."] = ""
    field: Annotated[str, "The path of the input field at fault. Of several, rules are tried on each."] = ""
    value: Annotated[str, "That field's value, as text."] = ""
    transient: Annotated[bool, "The same call may work if tried again."] = False
    outcome_unknown: Annotated[bool, "The call is a write that may have taken effect."] = False
    breaker_open: Annotated[bool, "The call did not run, because the tool's breaker is open."] = False
    retry_after_seconds: float = 0.0

    @property
    def retry_after(self) -> Annotated[timedelta, "How long the server asked us to wait."]:
        return timedelta(seconds=self.retry_after_seconds)


@dataclass
class ResultFacts(cel.Struct):
    text: Annotated[str, "The result's text, before it is capped."] = ""
    last_block: str = ""  # MCP results are often prose, and then the structured content

    @cached_property
    def json(self) -> Annotated[Any, "The text read as a JSON object or array; `{}` for anything else."]:
        for text in (self.text, self.last_block):
            with suppress(ValueError, RecursionError):
                if isinstance(value := json.loads(text), dict | list):
                    return value
        return {}


@dataclass(slots=True)
class Repeats(cel.Struct):
    failures: Annotated[int, "The most turns in which one of this turn's calls failed since the last progress."] = 0
    successes: Annotated[int, "The most turns in which one of this turn's calls succeeded since the last progress."] = 0
    same_error: Annotated[int, "The most turns in a row in which one tool gave the same error, for any input."] = 0
    failed_turns: Annotated[int, "The turns in a row in which every call failed."] = 0


VARIABLES: dict[str, type[cel.Struct]] = {
    "run": RunFacts,
    "tool": ToolFacts,
    "call": CallFacts,
    "error": ErrorFacts,
    "result": ResultFacts,
    "repeats": Repeats,
}

# Where an expression stands decides what it sees, besides `context` and `params`, which each policy declares.
SCOPES: dict[str, tuple[str, ...]] = {
    "run": ("run",),
    "tool_call": ("run", "tool", "call"),
    "tool_error": ("run", "tool", "call", "error"),
    "tool_result": ("run", "tool", "call", "result"),
    "turn": ("run", "repeats"),
}
