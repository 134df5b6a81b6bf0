"""What `on_event` hears, besides each `Decision`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from policyloop.core.decision import Decision
from policyloop.loop.outcome import Outcome


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class ThinkingDelta:
    text: str


@dataclass(frozen=True)
class StreamReset:
    """The text and thinking streamed since the last `Replied` is void."""


@dataclass(frozen=True)
class Replied:
    turn: int
    text: str
    stop_reason: str


@dataclass(frozen=True)
class AttemptStarted:
    turn: int
    tool: str
    call_id: str
    attempt: int
    input: dict[str, Any]


@dataclass(frozen=True)
class AttemptEnded:
    turn: int
    tool: str
    call_id: str
    attempt: int
    kind: str  # of the error; "" for a success


@dataclass(frozen=True)
class Finished:
    """The last event of every run, a cancelled one included."""

    outcome: Outcome


Event = Decision | TextDelta | ThinkingDelta | StreamReset | Replied | AttemptStarted | AttemptEnded | Finished
Listener = Callable[[Event], object]
