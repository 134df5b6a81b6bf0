"""Tells the listener, the log and telemetry what a run does. A listener that fails never harms the run."""

import inspect
import math
import warnings
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import Context, copy_context
from typing import Protocol

from policyloop.checks.content import text_of
from policyloop.checks.scrub import Scrubber
from policyloop.core import events as core_events
from policyloop.core.call import Call
from policyloop.core.changes import Change, Decided, Fail, Shadowed, Succeed, Take
from policyloop.core.decision import Decision
from policyloop.log import logger
from policyloop.loop.events import AttemptEnded, Event, Listener, Replied, StreamReset
from policyloop.loop.runtime import Runtime
from policyloop.loop.session import Session
from policyloop.store.letter import HANDED_OVER

_LEVELS = {"trip": "ERROR", "summarize": "WARNING", "truncate": "WARNING", "warn": "WARNING", "skip": "WARNING"}


class Tracer(Protocol):
    """Telemetry's view of one run."""

    def active(self) -> AbstractContextManager[object]:
        """Entered while the engine drives the run."""

    def attempt(self, call: Call, context: Context) -> None:
        """An attempt is about to run in `context`."""

    def hear(self, event: Event) -> None: ...
    def shadowed(self, decision: Decision) -> None: ...


class Reporter:
    def __init__(self, session: Session, listener: Listener | None, runtime: Runtime, scrubber: Scrubber) -> None:
        self.listener = listener
        self.tracer: Tracer | None = None
        self.on_shadow: Callable[[Decision], None] | None = None  # for a host that is handed no outcome
        self.listener_timeout = math.inf  # how long an async listener may take over one event
        self.has_streamed_text = False  # of the reply that is being taken
        self._session = session
        self._runtime = runtime
        self.scrubber = scrubber
        self._unawaited: deque[Awaitable[object]] = deque()
        session.observer = self._observe

    def active(self) -> AbstractContextManager[object]:
        return self.tracer.active() if self.tracer else nullcontext()

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """Tell of what is decided in the block only if the block succeeds."""
        held: list[tuple[core_events.Event, Sequence[Change]]] = []
        self._session.observer = lambda event, changes: held.append((event, changes))
        try:
            yield
        finally:
            self._session.observer = self._observe
        for event, changes in held:
            self._observe(event, changes)

    def emit(self, event: Event) -> None:
        if self.tracer:
            self.tracer.hear(event)
        if self.listener:
            try:
                result = self.listener(event)
            except Exception as error:
                self.warn(f"on_event raised {error!r}")
            else:
                if inspect.isawaitable(result):
                    self._unawaited.append(result)

    async def flush(self) -> None:
        """Wait for an async listener to hear all that was emitted."""
        while self._unawaited:
            next_one = self._unawaited.popleft
            _, error = await self._runtime.call(next_one, copy_context(), self.listener_timeout, here=True)
            if error:
                self.warn(f"on_event raised {error!r}")

    def take_back_text(self) -> None:
        if self.has_streamed_text:
            self.has_streamed_text = False
            self.emit(StreamReset())

    def warn(self, text: str) -> None:
        text = f"policyloop, {self._session.state.run.id}: {self.scrubber.text(text)}"
        logger.error("{}", text)
        warnings.warn(text, RuntimeWarning, stacklevel=2)

    def _observe(self, event: core_events.Event, changes: Sequence[Change]) -> None:
        if self.listener or self.tracer:
            self._tell_of_progress(event, changes)
        for change in changes:
            if type(change) is Decided:
                self._log(change.decision)
                self.emit(change.decision)
            elif type(change) is Shadowed:
                self._log(change.decision, is_shadow=True)
                if self.tracer:
                    self.tracer.shadowed(change.decision)
                if self.on_shadow:
                    self.on_shadow(change.decision)

    def _tell_of_progress(self, event: core_events.Event, changes: Sequence[Change]) -> None:
        state = self._session.state
        if isinstance(event, core_events.Replied):
            taken = next((change for change in changes if isinstance(change, Take)), None)
            if taken is None:
                self.take_back_text()
            elif not taken.is_summary:
                self.emit(Replied(state.run.turn, text_of(event.content or [], ""), taken.stop_reason))
            self.has_streamed_text = False
        elif isinstance(event, core_events.Returned | core_events.Raised):
            call = state.calls.get(event.call_id)
            if call and any(isinstance(change, Succeed | Fail) for change in changes):
                self.emit(
                    AttemptEnded(call.turn, call.tool, call.id, call.attempt, call.error.kind if call.error else "")
                )

    def _log(self, decision: Decision, *, is_shadow: bool = False) -> None:
        state = self._session.state
        call = state.calls.get(decision.call_id)
        logger.opt(lazy=True).log(
            "INFO" if is_shadow or decision.rule == HANDED_OVER else _LEVELS.get(decision.action, "INFO"),
            ("shadow: " if is_shadow else "") + "{action} by {rule} in turn {turn} of {run_id}",
            shadow=lambda: is_shadow,
            run_id=lambda: state.run.id,
            turn=lambda: decision.turn,
            action=lambda: decision.action,
            rule=lambda: decision.rule,
            reason=lambda: decision.reason,
            tool=lambda: decision.tool,
            tool_use_id=lambda: decision.call_id,
            attempt=lambda: decision.attempt,
            input=lambda: self.scrubber.value(call.input) if call else None,
            kind=lambda: decision.kind,
            error=lambda: decision.error,
        )
