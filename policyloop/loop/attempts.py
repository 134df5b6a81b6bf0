"""Carries out a batch of calls: slots, attempts, timeouts and the waits between retries."""

import math
import time
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any

from policyloop.checks.classify import classify
from policyloop.checks.fault import ToolError
from policyloop.core.call import Call, Turn
from policyloop.core.referee import Referee
from policyloop.loop.events import AttemptEnded, AttemptStarted, Herald
from policyloop.loop.functions import CallContext
from policyloop.loop.plain import copied, result_content
from policyloop.loop.runtime import Runtime
from policyloop.loop.tools import Tool
from policyloop.loop.workers import Slots

# How frameworks steer their own loops from inside a tool. By name, since none of them may be imported.
_CONTROL_FLOW = {"GraphBubbleUp", "ApprovalRequired", "CallDeferred", "SkipToolExecution", "InterruptException"}


@dataclass(slots=True)
class Parent:
    """The attempt inside which a run may be started."""

    referee: Referee
    time_left: Callable[[], float]
    is_over: bool = False  # then a task that the tool left behind is on its own


PARENT: ContextVar[Parent | None] = ContextVar("policyloop.parent", default=None)


def is_control_flow(error: BaseException) -> bool:
    if isinstance(error, ExceptionGroup):
        return any(map(is_control_flow, error.exceptions))
    return not isinstance(error, Exception) or any(kind.__name__ in _CONTROL_FLOW for kind in type(error).__mro__)


@dataclass
class Executor:
    referee: Referee
    runtime: Runtime
    herald: Herald
    tools: Mapping[str, Tool]
    slots: dict[str, Slots]
    deps: Any
    before_write: Callable[[Call], Awaitable[None]]
    stand_in: Callable[[Call, float], Awaitable[None]] | None = None  # for `_invoke`, in a test or a replay

    async def run(self, batch: list[Call], turn: Turn) -> None:
        await self.attempt(self.admit(batch, turn))
        self.referee.settle(batch, turn)
        await self.herald.flush()

    def admit(self, batch: list[Call], turn: Turn) -> list[Call]:
        self._tick()
        return self.referee.admit(batch, turn)

    async def attempt(self, admitted: list[Call]) -> None:
        if len(admitted) == 1:
            await self._attempts(admitted[0])
        elif admitted:
            await self.runtime.together([self._attempts(call) for call in admitted])

    async def _attempts(self, call: Call) -> None:
        if call.tool.effect != "read":
            await self.before_write(call)
        while call.status != "skipped" and (wait := await self._in_slot(call)) is not None:
            await self.herald.flush()
            await self.runtime.sleep(wait)

    async def _in_slot(self, call: Call) -> float | None:
        if not (limit := call.policy.max_concurrency):
            return await self._attempt(call)
        slots = self.slots.setdefault(call.tool.name, Slots())
        ticket = slots.request(limit)
        try:
            if not await self.runtime.wait(ticket, self.referee.meter.time_left()):
                self.referee.time_is_up()
            return await self._attempt(call)
        finally:
            slots.release(ticket)

    async def _attempt(self, call: Call) -> float | None:
        """Returns the seconds to wait before the next attempt, if there is to be one."""
        referee = self.referee
        self._tick()
        if not referee.may_begin(call):
            return None
        if self.herald.listener:
            self.herald.emit(AttemptStarted(call.turn, call.tool.name, call.id, call.attempt + 1, copied(call.input)))
            await self.herald.flush()
        referee.begin(call)
        timeout = min(math.inf if call.policy.inline else call.policy.timeout, referee.meter.time_left())
        await (self.stand_in or self._invoke)(call, timeout)
        if self.herald.listener or self.herald.watch:
            kind = call.error.kind if call.error else ""
            self.herald.emit(AttemptEnded(call.turn, call.tool.name, call.id, call.attempt, kind))
        return referee.retry(call)

    async def _invoke(self, call: Call, timeout: float) -> None:
        """Call the tool, and tell the referee that it `returned` or `raised`."""
        referee, clock, tool = self.referee, self.runtime.clock, self.tools[call.tool.name]
        deadline = clock.now() + timeout
        parent, context = Parent(referee, lambda: deadline - clock.now()), copy_context()
        context.run(PARENT.set, parent)
        if self.herald.watch:
            self.herald.watch.attempt(call, context)
        given, facts = copied(call.given), self._context(call, timeout) if tool.wants_context else None
        here = tool.is_async or call.policy.inline
        value, error = await self.runtime.call(lambda: tool.invoke(given, facts), context, timeout, here=here)
        parent.is_over = not isinstance(error, TimeoutError)
        self._tick()
        if isinstance(error, SystemExit) and not here:  # such as argparse's. On a worker, no signal handler raised it
            error = ToolError(f"The tool exited: {error}")
        if error is None:
            referee.returned(call, result_content(value))
        elif is_control_flow(error):
            raise error
        else:
            about: dict[str, Any] = {"tool": tool.name, "input": call.given, "is_write": call.tool.effect == "write"}
            referee.raised(call, classify(error, time.time(), wording=referee.policy.errors, context=context, **about))

    def _context(self, call: Call, timeout: float) -> CallContext:
        key = call.idempotency_key
        context = copied(self.referee.judge.run["context"])
        return CallContext(
            key, time.monotonic() + timeout, context, self.deps, self.referee.run_id, call.id, call.attempt
        )

    def _tick(self) -> None:
        self.referee.tick(self.runtime.clock.now())
