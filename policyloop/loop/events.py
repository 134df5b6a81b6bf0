"""What `on_event` hears, besides each `Decision`, and the log record of a decision."""

import inspect
import math
import warnings
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any, Protocol

from loguru import logger

from policyloop.checks.scrub import Scrubber
from policyloop.core.call import Call
from policyloop.core.decision import Decision
from policyloop.loop.outcome import Outcome
from policyloop.loop.runtime import Runtime

_LEVELS = {"trip": "ERROR", "summarize": "WARNING", "truncate": "WARNING", "warn": "WARNING", "skip": "WARNING"}


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class StreamReset:
    """The text streamed since the last `Replied` is void."""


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


Event = Decision | TextDelta | StreamReset | Replied | AttemptStarted | AttemptEnded | Finished
Listener = Callable[[Event], object]


class Watch(Protocol):
    """Telemetry's view of one run."""

    def active(self) -> AbstractContextManager[object]:
        """Entered while the engine drives the run."""

    def attempt(self, call: Call, context: Context) -> None:
        """An attempt is about to run in `context`."""

    def hear(self, event: Event) -> None: ...


class Herald:
    """Tells the listener and the log. A listener that fails never harms the run."""

    def __init__(
        self, listener: Listener | None, runtime: Runtime, run_id: str, scrubber: Callable[[], Scrubber]
    ) -> None:
        self.listener = listener
        self.patience = math.inf
        self.watch: Watch | None = None
        self._runtime, self._run_id, self._scrubber = runtime, run_id, scrubber
        self._unawaited: deque[Awaitable[object]] = deque()

    def active(self) -> AbstractContextManager[object]:
        return self.watch.active() if self.watch else nullcontext()

    def emit(self, event: Event) -> None:
        if self.watch:
            self.watch.hear(event)
        if self.listener:
            try:
                if inspect.isawaitable(result := self.listener(event)):
                    self._unawaited.append(result)
            except Exception as error:
                self.warn(f"on_event raised {error!r}")

    async def flush(self) -> None:
        """Wait for an async listener to hear all that was emitted."""
        while self._unawaited:
            _, error = await self._runtime.call(self._unawaited.popleft, copy_context(), self.patience, here=True)
            if error:
                self.warn(f"on_event raised {error!r}")

    def decided(self, decision: Decision, call: Call | None) -> None:
        logger.opt(lazy=True).log(
            _LEVELS.get(decision.action, "INFO"),
            "{action} by {rule} in turn {turn} of {run_id}",
            run_id=lambda: self._run_id,
            turn=lambda: decision.turn,
            action=lambda: decision.action,
            rule=lambda: decision.rule,
            reason=lambda: decision.reason,
            tool=lambda: decision.tool,
            tool_use_id=lambda: decision.call_id,
            attempt=lambda: decision.attempt,
            input=lambda: self._scrubber().value(call.input) if call else None,
            kind=lambda: decision.kind,
            error=lambda: decision.error,
        )
        self.emit(decision)

    def warn(self, text: str) -> None:
        text = f"policyloop, {self._run_id}: {self._scrubber().text(text)}"
        logger.error("{}", text)
        warnings.warn(text, RuntimeWarning, stacklevel=2)
