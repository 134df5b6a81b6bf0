"""Where the time comes from. Tests use `policyloop.testing.VirtualClock`."""

import time
from typing import Protocol


class Clock(Protocol):
    def now(self) -> float:
        """Seconds that never go backwards."""

    def time(self) -> float:
        """Seconds since 1970."""

    def sleep(self, seconds: float) -> None: ...
    async def asleep(self, seconds: float) -> None: ...


class SystemClock:
    now = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)
    time = staticmethod(time.time)

    async def asleep(self, seconds: float) -> None:
        import asyncio  # slow to import, and a command that waits for nothing needs a clock too

        await asyncio.sleep(seconds)
