"""A clock for tests."""

import asyncio
import threading
import time
from datetime import datetime


class VirtualClock:
    """A monotonic clock on which waiting takes no real time. `sleeps` lists the waits."""

    def __init__(self, start: datetime | None = None) -> None:
        """It begins at `start`, or else at the present."""
        self._start = start.timestamp() if start else time.time()
        self.sleeps: list[float] = []
        self._now = 0.0
        self._lock = threading.Lock()

    def now(self) -> float:
        return self._now

    def time(self) -> float:
        return self._start + self._now

    def advance(self, seconds: float) -> None:
        if not seconds >= 0:
            raise ValueError(f"a clock cannot advance by {seconds} seconds")
        with self._lock:
            self._now += seconds

    def sleep(self, seconds: float) -> None:
        self.advance(seconds)
        self.sleeps.append(seconds)

    async def asleep(self, seconds: float) -> None:
        self.sleep(seconds)
        await asyncio.sleep(0)
