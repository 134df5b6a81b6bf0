"""A real session with nothing real behind it: no model, tool, store or waiting. Tests and replays are rehearsals."""

import math
import types
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any, cast

from policyloop.core.call import Call, Json, Signature
from policyloop.core.judge import Trace
from policyloop.core.scrub import Scrubber
from policyloop.dlq import Store
from policyloop.loop import start
from policyloop.loop.attempts import Executor
from policyloop.loop.outcome import Outcome
from policyloop.loop.runtime import Step, SyncRuntime
from policyloop.loop.session import Host, Session, Shared
from policyloop.loop.tools import Tool
from policyloop.loop.workers import Ended
from policyloop.policy import Policy
from policyloop.policy.variables import PastCall
from policyloop.testing import VirtualClock

_Wait = tuple[float, Future[Ended] | None]  # until this time, or until the future is done


class VirtualRuntime(SyncRuntime):
    """Concurrent steps wait side by side, so that three reads of a second each take one second."""

    def __init__(self) -> None:
        super().__init__(VirtualClock())

    async def sleep(self, seconds: float) -> None:
        await _suspend((self.clock.now() + seconds, None))

    async def wait(self, future: Future[Ended], timeout: float) -> Ended | None:
        if not future.done():
            await _suspend((self.clock.now() + timeout, future))
        return future.result() if future.done() else None

    async def together(self, steps: Sequence[Step[None]]) -> None:
        self.play(*steps)

    def play(self, *steps: Step[Any]) -> None:
        waiting: dict[Step[Any], _Wait] = {}

        def advance(step: Step[Any]) -> None:
            try:
                waiting[step] = step.send(None)
            except StopIteration:
                waiting.pop(step, None)

        def due(step: Step[Any]) -> float:
            deadline, future = waiting[step]
            return -math.inf if future and future.done() else deadline

        try:
            for step in steps:
                advance(step)
            while waiting:
                step = min(waiting, key=due)
                self.reach(due(step))
                advance(step)
        finally:
            for step in steps:
                step.close()

    def reach(self, moment: float) -> None:
        if moment > self.clock.now():
            self.clock.sleep(moment - self.clock.now())


@types.coroutine
def _suspend(wait: _Wait) -> Generator[_Wait, None, None]:
    yield wait


class _Nowhere:
    """Stands for the store and for a hold on it, and keeps nothing."""

    def hold(self, lease: float) -> "_Nowhere":
        return self

    def put(self, *letter: object) -> None: ...

    claim = checkpoint = finish = put


class Rehearsal(ABC):
    """A subclass hands `session` the model's replies, and says what comes of each attempt."""

    def __init__(
        self, policy: Policy, context: Json, tools: Mapping[str, Signature] | None, model: str, trace: Trace | None
    ) -> None:
        self.runtime = VirtualRuntime()
        self.policy, self._context, self._tools, self._model, self._trace = policy, context, tools, model, trace
        self.shared = Shared(cast(Store, _Nowhere()), self.runtime.clock)

    @abstractmethod
    async def attempt(self, call: Call) -> None:
        """Tell the referee that the call `returned` or `raised`."""

    def open(self, history: Iterable[PastCall] = (), messages: Sequence[Json] = ()) -> None:
        """Begin a run, which remembers these earlier calls and messages."""
        self._equip(Session(self.shared, self.policy, self.runtime, self._host(), list(messages)))
        memory = self.referee.memory
        memory.history += history
        for past in filter(attrgetter("outcome_unknown"), memory.history):
            memory.doubt(past.tool, past.input)

    def resume(self, approvals: Mapping[str, bool] | None, grant: start.Grant | None = None) -> None:
        state = self.finish().state
        resumed = start.resumed(self.shared, self.policy, self.runtime, self._host(), state, approvals, grant)
        self._equip(resumed.session)
        self.runtime.play(cast(Step[None], resumed.begin()))

    def finish(self) -> Outcome:
        self.runtime.play(self.session.record.finish())
        assert self.session.record.outcome
        return self.session.record.outcome

    def _host(self) -> Host:
        return Host(request={"model": self._model}, context=self._context)

    def _equip(self, session: Session) -> None:
        self.session, self.referee = session, session.referee
        session.referee.gate.tools = self._tools
        session.judge.trace, session.judge.listener = self._trace, None
        session.judge.scrub = _scrubber(self.policy.redact).text  # the same on any machine, whatever its secrets
        session.executor = _Attempts(self.referee, self.runtime, session.herald, {}, {}, None, _no_checkpoint, rehearsal=self)


@dataclass(kw_only=True)
class _Attempts(Executor):
    rehearsal: Rehearsal

    async def _attempt(self, call: Call) -> float | None:
        self._tick()
        if not self.referee.may_begin(call):
            return None
        self.referee.begin(call)
        await self.rehearsal.attempt(call)
        return self.referee.retry(call) if call.attempt else None


async def _no_checkpoint(call: Call) -> None: ...


@cache
def _scrubber(patterns: tuple[str, ...]) -> Scrubber:
    return Scrubber((), patterns)


def signatures(schemas: Iterable[tuple[str, Json | None]]) -> dict[str, Signature]:
    """What the core knows of tools with these names and input schemas. Raises ValueError for a bad one."""
    tools = (Tool(_no_checkpoint, name, "", schema or {"type": "object"}) for name, schema in schemas)
    return {tool.name: tool.signature for tool in tools}
