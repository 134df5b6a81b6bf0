"""Keeps a turn's calls in order, though a framework starts them all at once, on threads or on tasks."""

import math
from concurrent.futures import Future
from contextlib import suppress

from policyloop.core.call import Call
from policyloop.loop.runtime import Runtime
from policyloop.loop.workers import Ended

ABSENT, ARRIVED, ADMITTED, LEFT = range(4)
ABSENT_SECONDS = 2.0  # a call that is this much later than the next one was answered by another middleware


class Seat:
    """A call's progress, on which the later calls of its turn wait."""

    def __init__(self, call: Call) -> None:
        self.call, self.stage = call, ABSENT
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

    async def follow(self, earlier: list["Seat"], due: list["Seat"], runtime: Runtime) -> bool:
        """Wait for the earlier calls, though reads run together. Returns whether it is behind one that waits."""
        is_behind, is_together = False, self.call.tool.effect == "read"
        for other in reversed(earlier):
            if other in due:
                await other.reached(ARRIVED, runtime, ABSENT_SECONDS)
            is_together = is_together and other.call.tool.effect == "read"
            if other.stage != ABSENT:
                await other.reached(ADMITTED if is_together else LEFT, runtime)
            is_behind |= other.is_waiting and not is_together
        return is_behind
