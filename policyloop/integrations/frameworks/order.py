"""Keeps a turn's calls in order, though a framework starts them all at once, on threads or on tasks."""

import math
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress

from policyloop.checks.content import Json
from policyloop.loop.runtime import Runtime
from policyloop.loop.workers import Ended
from policyloop.session import Call

ABSENT, ARRIVED, ADMITTED, LEFT = range(4)
ABSENT_SECONDS = 2.0  # a call that is this much later than the next one was answered by another middleware


class Progress:
    """How far a call has come. The later calls of its turn wait on that."""

    def __init__(self, use: Json, call: Call, earlier: "list[Progress]") -> None:
        self.use = use  # as the framework's history has it
        self.call = call
        self.earlier = earlier
        self.stage = ABSENT
        self.is_waiting = False  # for a person, or for whatever else the framework paused it for
        self._watchers: list[Future[Ended]] = []

    def reach(self, stage: int) -> None:
        self.stage = stage
        with suppress(IndexError):  # another thread took the last
            while self._watchers:
                self._watchers.pop().set_result((None, None))

    async def reached(self, stage: int, runtime: Runtime, timeout: float = math.inf) -> None:
        while self.stage < stage:
            watcher: Future[Ended] = Future()
            watcher.set_running_or_notify_cancel()
            self._watchers.append(watcher)
            if self.stage < stage and not await runtime.wait(watcher, timeout):
                return

    async def follow(self, due: Collection[str], runtime: Runtime, *, may_overtake: bool) -> bool:
        """Wait for the earlier calls that have come or are `due` to. Returns whether it is behind one that waits.

        Reads run together, and one that `may_overtake` is not held up by a read that waits.
        """
        is_behind = False
        is_together = self.call.effect == "read"
        for other in reversed(self.earlier):
            if other.use["id"] in due:
                await other.reached(ARRIVED, runtime, ABSENT_SECONDS)
            is_together = is_together and other.call.effect == "read"
            if other.stage != ABSENT:
                await other.reached(ADMITTED if is_together else LEFT, runtime)
            if other.is_waiting and not (is_together and may_overtake):
                is_behind = True
        return is_behind

    async def outlast_earlier(self, runtime: Runtime) -> None:
        for other in self.earlier:
            if other.stage != ABSENT:
                await other.reached(LEFT, runtime)
