"""What a policy's expressions can see. This one declaration feeds the checker, the docs and the runtime."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal

import msgspec

from policyloop import cel

_MAX_CACHED_CHARS = 10_000

Effect = Literal["read", "idempotent", "write"]
ErrorKind = Literal[
    "invalid_input", "unknown_tool", "not_found", "denied", "rate_limited", "timeout", "unavailable", "failed"
]
OUTAGES: tuple[ErrorKind, ...] = ("timeout", "unavailable")  # the service is down, or too slow


@dataclass
class ResultFacts(cel.Struct):
    text: Annotated[str, "The result's text, once redacted and before it is capped."] = ""
    last_block: str = ""  # MCP results are often prose, and then the structured content

    @cached_property
    def json(self) -> Annotated[Any, "The text read as a JSON object or array; `{}` for anything else."]:
        for text in (self.text, self.last_block):
            with suppress(ValueError, RecursionError):
                if isinstance(value := json.loads(text), dict | list):
                    return value
        return {}


@lru_cache(maxsize=4096)
def _result_facts(text: str, last_block: str) -> ResultFacts:
    """Rules read the same results again at each call, so each is parsed once."""
    return ResultFacts(text, last_block)


class PastCall(msgspec.Struct, cel.Struct, omit_defaults=True):
    tool: Annotated[str, "The tool's name."]
    input: Annotated[dict[str, Any], "The call's input."]
    ok: Annotated[bool, "It succeeded. False for a call that failed, was refused or is still running."] = False
    outcome_unknown: Annotated[bool, "It is a write that may or may not have taken effect."] = False
    content: str | list[dict[str, Any]] | None = None  # the result of a call that succeeded, if it is known
    seconds_ago: float = 0.0

    @property
    def result(self) -> Annotated[ResultFacts, "Its result as the model got it. Empty unless it succeeded."]:
        if self.content is None and self.ok:
            raise ValueError("this call's result was not kept, since no rule read results when it was made")
        content = self.content or ""
        texts = [content] if isinstance(content, str) else [each["text"] for each in content if each["type"] == "text"]
        text, last_block = "\n".join(texts), texts[-1] if len(texts) > 1 else ""
        return _result_facts(text, last_block) if len(text) <= _MAX_CACHED_CHARS else ResultFacts(text, last_block)

    @property
    def age(self) -> Annotated[timedelta, "How long ago it ended."]:
        return timedelta(seconds=self.seconds_ago)


@dataclass(slots=True)
class RunFacts(cel.Struct):
    turn: Annotated[int, "Replies received so far, this turn's included."] = 0
    tool_calls: Annotated[int, "Calls started so far. Invalid, refused and skipped calls do not count."] = 0
    total_tokens: Annotated[int, "Input, output, cache read and cache write tokens so far."] = 0
    context_tokens: Annotated[int, "The size of the conversation at the last reply."] = 0
    depth: Annotated[int, "0 for a run of its own, 1 for a run started inside a tool, and so on."] = 0
    history: Annotated[list[PastCall], "The chat's calls, this turn's too, oldest first."] = field(default_factory=list)
    seconds: float = 0.0
    cost_usd: Annotated[float, "Dollars spent so far, at list prices or those of `[prices]`."] = 0.0
    labels: Annotated[list[str], "The labels of the results that the chat has had."] = field(default_factory=list)
    prompt: Annotated[str, "The text of the user's latest message."] = ""

    @property
    def elapsed(self) -> Annotated[timedelta, "Time since the run began, without the time spent paused."]:
        return timedelta(seconds=self.seconds)


@dataclass(slots=True)
class ToolFacts(cel.Struct):
    name: Annotated[str, "The tool's name, as the model gave it."] = ""
    effect: Annotated[Effect, "Its effect, from the policy or its own code."] = "write"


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
class AnswerFacts(cel.Struct):
    text: Annotated[str, "The model's final answer."] = ""

    @cached_property
    def json(self) -> Annotated[Any, "The text read as a JSON object or array; `{}` for anything else."]:
        return ResultFacts(self.text).json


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
    "answer": AnswerFacts,
    "repeats": Repeats,
}

# Where an expression stands decides what it sees. All see `now`, and the policy's own `context` and `params`.
SCOPES: dict[str, tuple[str, ...]] = {
    "run": ("run",),
    "tool_call": ("run", "tool", "call"),
    "tool_error": ("run", "tool", "call", "error"),
    "tool_result": ("run", "tool", "call", "result"),
    "turn": ("run", "repeats"),
    "finish": ("run", "answer"),
}
