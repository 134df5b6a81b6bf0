"""What users see of the core's work: decisions, calls that failed, and calls that wait for a person."""

from dataclasses import dataclass, field
from typing import Any, Literal

Action = Literal[
    "retry",
    "feedback",
    "warn",
    "ask",
    "approve",
    "deny",
    "settle",
    "rewrite",
    "label",
    "withhold",
    "summarize",
    "trip",
    "complete",
    "truncate",
    "skip",
    "continue",  # only a shadow policy says so
]
Status = Literal["completed", "summarized", "truncated", "tripped", "paused"]

# How a run ends, by the action that ended it.
ENDINGS: dict[Action, Status] = {
    "complete": "completed",
    "summarize": "summarized",
    "truncate": "truncated",
    "trip": "tripped",
    "ask": "paused",
}


@dataclass(frozen=True)
class Decision:
    """What happens next, and which rule said so. The engine's own rules have a dot in their id; a policy's never do."""

    action: Action
    rule: str
    reason: str = ""
    turn: int = 0
    tool: str = ""
    call_id: str = ""
    attempt: int = 0
    wait: float = field(default=0.0, compare=False)  # jittered, so two runs that decide alike still differ here
    kind: str = ""
    error: str = ""
    hint: str = ""  # the rule's, as it was sent
    dlq: str | None = None
    by: str = ""  # the person whose word it is

    def __str__(self) -> str:
        subject = f" {self.tool}" if self.tool else ""
        return f"turn {self.turn}: {self.action}{subject} [{self.rule}] {self.reason}"


@dataclass(frozen=True)
class Stop:
    """A stop that holds for a time, where the host goes on calling whatever we say."""

    decision: Decision
    until: float


@dataclass(frozen=True)
class FailedCall:
    id: str
    tool: str
    input: Any
    kind: str
    message: str
    attempts: int
    outcome_unknown: bool


@dataclass(frozen=True)
class PendingCall:
    """A call that waits for a person. `digest` ties their answer to this tool and input."""

    id: str
    tool: str
    input: Any
    rule: str
    reason: str
    digest: str
    expires_at: float | None = field(default=None, compare=False)  # in seconds since 1970
