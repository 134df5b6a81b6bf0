"""Carries out the calls that were admitted: slots, saving first, attempts, timeouts and the waits between retries."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from policyloop.checks.classify import classify
from policyloop.checks.content import Content, Json
from policyloop.checks.fault import Fault, ToolError
from policyloop.core.call import Call
from policyloop.loop.events import AttemptStarted
from policyloop.loop.functions import CallContext
from policyloop.loop.journal import Journal
from policyloop.loop.limiter import Limiter
from policyloop.loop.plain import copied
from policyloop.loop.reporter import Reporter
from policyloop.loop.runtime import Runtime
from policyloop.loop.session import Session
from policyloop.loop.slots import Slots
from policyloop.loop.sub_agents import PARENT, Parent
from policyloop.loop.values import result_content
from policyloop.policy import ToolPolicy

# How frameworks steer their own loops from inside a tool. By name, since none of them may be imported.
_CONTROL_FLOW = {"GraphBubbleUp", "ApprovalRequired", "CallDeferred", "SkipToolExecution", "InterruptException"}
_USAGE_ERROR = 2  # with which argparse and click exit before the work begins


def is_control_flow(error: BaseException) -> bool:
    if isinstance(error, ExceptionGroup):
        return any(map(is_control_flow, error.exceptions))
    return not isinstance(error, Exception) or any(kind.__name__ in _CONTROL_FLOW for kind in type(error).__mro__)


class Runnable(Protocol):
    """What makes an attempt: a `Tool`, or a request to a server."""

    name: str
    is_async: bool
    wants_context: bool

    def invoke(self, input: Json, context: CallContext | None) -> Any: ...


@dataclass
class Executor:
    session: Session
    runtime: Runtime
    reporter: Reporter
    journal: Journal
    limiter: Limiter
    slots: dict[tuple[int, str], Slots]
    deps: Any
    above: Sequence[Journal]  # those of the runs that this one is a sub-agent of

    async def run_batch(self, batch: list[Call], tools: Mapping[str, Runnable]) -> None:
        admitted = [call for call in batch if self.session.admit(call)]
        if len(admitted) == 1:
            await self.run_call(admitted[0], tools[admitted[0].tool])
        elif admitted:
            await self.runtime.together([self.run_call(call, tools[call.tool]) for call in admitted])
        for call in batch:
            if not call.question:  # from a quota
                self.session.end_call(call)
        await self.reporter.flush()

    async def run_call(self, call: Call, tool: Runnable) -> None:
        """Make the attempts of a call that has been admitted."""
        policy = self.session.setup.policy_of(call.tool)
        while call.may_begin and not self.session.is_abandoned:
            if call.retry_in is not None:
                await self.reporter.flush()
                await self.runtime.sleep(call.retry_in)
            if policy.max_concurrency:
                await self._attempt_in_slot(call, tool, policy, policy.max_concurrency)
            else:
                await self._attempt(call, tool, policy)

    async def _attempt_in_slot(self, call: Call, tool: Runnable, policy: ToolPolicy, limit: int) -> None:
        key = os.getpid(), call.tool  # a forked child has none of its parent's calls
        slots = self.slots.setdefault(key, Slots())
        ticket = slots.request(limit)
        try:
            if not await self.runtime.wait(ticket, self.session.time_left()):
                self.session.time_is_up()
            await self._attempt(call, tool, policy)
        finally:
            slots.release(ticket)

    async def _attempt(self, call: Call, tool: Runnable, policy: ToolPolicy) -> None:
        session = self.session
        if not session.begin_attempt(call):
            return
        try:
            if call.attempt == 1:
                await self._save_first(call)
            if call.status != "running" or session.is_abandoned:
                return
            if self.reporter.listener:
                self.reporter.emit(AttemptStarted(call.turn, call.tool, call.id, call.attempt, copied(call.input)))
                await self.reporter.flush()
            if call.effect != "read":
                await self._confirm_leases(call)
            if call.status != "running":
                return
        except BaseException:
            if call.attempt == 1:
                session.defer(call)  # the tool has not been called, so nothing is in doubt
            raise
        timeout = min(math.inf if policy.inline else policy.timeout, session.time_left())
        session.after_attempt(call, await self._invoke(call, tool, timeout, here=tool.is_async or policy.inline))

    async def _save_first(self, call: Call) -> None:
        """The call is no longer running if the store has held it back."""
        is_journalled = self.journal.is_due_before(call)
        if self.limiter.is_due_before(call):
            await self.limiter.reserve(self.runtime, call.shares, call, with_journal=is_journalled)
        elif is_journalled:
            try:
                await self.runtime.blocking(partial(self.journal.save, call))
            except Exception as problem:
                self.journal.report(problem, call)

    async def _confirm_leases(self, call: Call) -> None:
        """A process can be frozen after a save too, or between two attempts. So this is the last step before each."""
        try:
            for journal in (*self.above, self.journal):
                if journal.may_have_lapsed:
                    await self.runtime.blocking(journal.confirm)
        except Exception as problem:
            self.journal.report(problem, call)

    async def _invoke(self, call: Call, tool: Runnable, timeout: float, *, here: bool) -> Content | Fault:
        clock = self.runtime.clock
        deadline, journals = clock.now() + timeout, (self.journal, *self.above)
        parent = Parent(self.session, call.id, lambda: deadline - clock.now(), self.limiter.stores, journals)
        context = copy_context()
        context.run(PARENT.set, parent)
        if self.reporter.tracer:
            self.reporter.tracer.attempt(call, context)
        given, facts = copied(call.given), self._context(call, timeout) if tool.wants_context else None
        value, error = await self.runtime.call(lambda: tool.invoke(given, facts), context, timeout, here=here)
        parent.is_over = not isinstance(error, TimeoutError)
        if error is None:
            return result_content(value)
        if isinstance(error, SystemExit) and not here:  # such as argparse's. On a worker, no signal handler raised it
            error = ToolError(f"The tool exited: {error}", outcome_unknown=error.code != _USAGE_ERROR)
        if is_control_flow(error):
            raise error
        return classify(
            error,
            time.time(),
            wording=self.session.policy.errors,
            context=context,
            tool=tool.name,
            input=call.given,
            is_write=call.effect == "write",
        )

    def _context(self, call: Call, timeout: float) -> CallContext:
        run, deadline = self.session.state.run, time.monotonic() + timeout
        return CallContext(
            call.idempotency_key, deadline, copied(run.context), self.deps, run.id, call.id, call.attempt
        )
