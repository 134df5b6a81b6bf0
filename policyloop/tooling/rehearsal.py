"""A real session with nothing real behind it: no model, tool, store or waiting. Tests and replays are rehearsals."""

import math
import types
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar, cast

from policyloop.checks.content import Json
from policyloop.checks.scrub import Scrubber
from policyloop.core.breaker import Breakers
from policyloop.core.call import Call, Signature
from policyloop.core.judge import Trace
from policyloop.loop import start
from policyloop.loop.runtime import Step, SyncRuntime
from policyloop.loop.session import Host, Session, Shared
from policyloop.loop.tools import Tool
from policyloop.loop.workers import Ended
from policyloop.policy import Policy
from policyloop.policy.variables import PastCall
from policyloop.store import Store
from policyloop.testing import VirtualClock

T = TypeVar("T")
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
        self._play(steps)

    def result(self, step: Step[T]) -> T:
        return cast(T, self._play([step])[step])

    def _play(self, steps: Sequence[Step[Any]]) -> dict[Step[Any], Any]:
        waiting: dict[Step[Any], _Wait] = dict.fromkeys(steps, (-math.inf, None))
        results = {}

        def due(step: Step[Any]) -> float:
            deadline, future = waiting[step]
            return -math.inf if future and future.done() else deadline

        try:
            while waiting:
                step = min(waiting, key=due)
                self.reach(due(step))
                try:
                    waiting[step] = step.send(None)
                except StopIteration as stop:
                    results[step] = stop.value
                    del waiting[step]
        finally:
            for step in waiting:
                step.close()
        return results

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

    def __init__(self, trace: Trace | None, breakers: Breakers) -> None:
        self._trace, self._breakers = trace, breakers

    @abstractmethod
    async def attempt(self, call: Call, timeout: float) -> None:
        """Tell the referee that the call `returned` or `raised`."""

    def open(
        self,
        policy: Policy,
        context: Json,
        tools: Mapping[str, Signature] | None,
        model: str,
        history: Iterable[PastCall],
        messages: Sequence[Json] = (),
    ) -> None:
        """Begin a run, which remembers these earlier calls and messages."""
        self.runtime, self._tools = VirtualRuntime(), tools
        self._shared = Shared(cast(Store, _Nowhere()), self.runtime.clock, self._breakers)
        self._host = Host(request={"model": model}, context=context)
        self._equip(Session(self._shared, policy, self.runtime, self._host, list(messages)))
        memory = self.referee.memory
        memory.history += history
        for past in filter(attrgetter("outcome_unknown"), memory.history):
            memory.doubt(past.tool, past.input)

    async def approve(self, answers: Mapping[str, bool]) -> None:
        """Go on from a pause as `resume` would, but in place: a copy of the run at each one takes quadratic time."""
        assert self.session.record.pending
        content, questions = self.session.record.pending
        self.session.record.pending = self.session.judge.ending = None
        self.referee.loops.forget(0)  # a state does not keep the counts
        await self.session.answer(content, answers={each.id: (each.digest, answers[each.id]) for each in questions})

    async def resume(self, grant: start.Grant) -> None:
        state = (await self.session.record.finish()).state
        resumed = start.resumed(self._shared, self.session.policy, self.runtime, self._host, state, None, grant)
        self._equip(resumed.session)
        await resumed.begin()

    def _equip(self, session: Session) -> None:
        self.session, self.referee = session, session.referee
        session.referee.gate.tools = self._tools
        session.judge.trace, session.judge.listener = self._trace, None
        session.judge.scrub = _scrubber(session.policy.redact).text  # the same on any machine, whatever its secrets
        session.executor.stand_in, session.executor.before_write = self.attempt, _nothing


async def _nothing(call: Call) -> None: ...


@cache
def _scrubber(patterns: tuple[str, ...]) -> Scrubber:
    return Scrubber((), patterns)


def signatures(schemas: Iterable[tuple[str, Json | None]]) -> dict[str, Signature]:
    """What the core knows of tools with these names and input schemas. Raises ValueError for a bad one."""
    tools = (Tool(_nothing, name, "", schema or {"type": "object"}) for name, schema in schemas)
    return {tool.name: tool.signature for tool in tools}
