"""The two ways to wait. The turn sequence is written once, as coroutines that wait only through a `Runtime`.

Under `arun`, asyncio drives them. Under `run`, `drive` does, on the caller's thread and with no event loop.
"""

import asyncio
import inspect
import math
import time
import types
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, copy_context
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from policyloop.checks.fault import ToolError
from policyloop.loop.clock import Clock, SystemClock
from policyloop.loop.workers import WORKERS, Ended, Pending, caught

T = TypeVar("T")
Step = Coroutine[Any, Any, T]
Report = Callable[[T], Awaitable[None]]
Work = Callable[[Report[Any] | None], Step[T]]


class Runtime(ABC):
    is_async: bool

    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    async def call(self, job: Callable[[], Any], context: Context, timeout: float, *, here: bool) -> Ended:
        """Run a user's function, on a worker thread unless `here`, and await what it returns if need be."""
        deadline = time.monotonic() + timeout
        if here:
            ended: Ended | None = caught(lambda: context.run(job))
        else:
            ended = await self.wait(WORKERS.submit(lambda: context.run(job)), timeout)
        if ended and inspect.isawaitable(ended[0]):
            ended = await self._finish(_acaught(ended[0], deadline), context, deadline - time.monotonic())
        return ended or (None, TimeoutError(f"The call gave no result in {timeout:.3g} seconds."))

    @abstractmethod
    async def wait(self, future: Pending, timeout: float) -> Ended | None:
        """None if the time passes first. The future is cancelled if it has not begun, and never waited for again."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def together(self, steps: Sequence[Step[None]]) -> None:
        """Run steps concurrently. If one raises, the others are cancelled."""

    @abstractmethod
    async def blocking(self, job: Callable[[], T]) -> T:
        """Run our own I/O to its end, even if the run is cancelled meanwhile."""

    @abstractmethod
    async def to_the_end(self, step: Step[T]) -> T:
        """A cancellation meanwhile is raised only afterwards."""

    @abstractmethod
    async def within(self, seconds: float, work: Work[T], on_report: Report[Any] | None) -> T:
        """Raise TimeoutError if the work takes longer, whatever it waits for.

        The work may run on another thread, so it must leave the run alone. What it reports is heard on this one.
        """

    @abstractmethod
    async def resolve(self, value: Any) -> Any:
        """The result of a call to the SDK client."""

    @abstractmethod
    def iterate(self, stream: Any) -> AsyncIterator[Any]: ...

    @abstractmethod
    async def _finish(self, step: Step[Ended], context: Context, timeout: float) -> Ended | None: ...


class SyncRuntime(Runtime):
    is_async = False

    async def wait(self, future: Pending, timeout: float) -> Ended | None:
        try:
            if not future.done():
                await _suspend(future, time.monotonic() + timeout)
            return future.result() if future.done() else None
        finally:
            future.cancel()

    async def sleep(self, seconds: float) -> None:
        if isinstance(self.clock, SystemClock):
            await self.wait(Future(), seconds)
        else:
            self.clock.sleep(seconds)

    async def together(self, steps: Sequence[Step[None]]) -> None:
        drive(*steps)

    async def blocking(self, job: Callable[[], T]) -> T:
        return job()

    async def to_the_end(self, step: Step[T]) -> T:
        return await step

    async def within(self, seconds: float, work: Work[T], on_report: Report[Any] | None) -> T:
        # A blocking read cannot be interrupted, and a server can keep one alive. So a worker does the waiting.
        deadline, context = time.monotonic() + seconds, copy_context()
        inbox: SimpleQueue[Any] = SimpleQueue()

        async def relay(report: object) -> None:
            inbox.put(report)

        try:
            future = WORKERS.submit(lambda: context.run(drive, work(relay if on_report else None)))
        except RuntimeError:  # no thread can be started, as when the interpreter is exiting
            return await work(on_report)
        future.add_done_callback(inbox.put)
        try:
            while (report := _next_by(deadline, inbox)) is not future:
                assert on_report is not None
                await on_report(report)
        finally:
            future.cancel()
        value: T
        value, failure = future.result()
        if failure:
            raise failure
        return value

    async def resolve(self, value: Any) -> Any:
        return value

    async def iterate(self, stream: Any) -> AsyncIterator[Any]:
        for item in stream:
            yield item

    async def _finish(self, step: Step[Ended], context: Context, timeout: float) -> Ended | None:
        if not (ended := await self.wait(context.run(WORKERS.spawn, step), timeout)):
            WORKERS.suspect_loop()
        return ended


class AsyncRuntime(Runtime):
    is_async = True

    async def wait(self, future: Pending | asyncio.Future[Ended], timeout: float) -> Ended | None:
        try:
            await _until_done(future, timeout)
            return future.result() if future.done() else None
        finally:
            future.cancel()

    async def sleep(self, seconds: float) -> None:
        await self.clock.asleep(seconds)

    async def together(self, steps: Sequence[Step[None]]) -> None:
        tasks = [asyncio.ensure_future(step) for step in steps]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def blocking(self, job: Callable[[], T]) -> T:
        submitted, cancelled = WORKERS.submit(job, may_queue=False), None
        while not submitted.done():
            try:
                await _until_done(submitted, math.inf)
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled:
            raise cancelled
        value: T
        value, failure = submitted.result()
        if failure:
            raise failure
        return value

    async def to_the_end(self, step: Step[T]) -> T:
        return await _awaited_out(asyncio.ensure_future(step))

    async def within(self, seconds: float, work: Work[T], on_report: Report[Any] | None) -> T:
        async with asyncio.timeout(None if seconds == math.inf else seconds):
            return await work(on_report)

    async def resolve(self, value: Any) -> Any:
        return await value

    def iterate(self, stream: Any) -> AsyncIterator[Any]:
        events: AsyncIterator[Any] = aiter(stream)
        return events

    async def _finish(self, step: Step[Ended], context: Context, timeout: float) -> Ended | None:
        return await self.wait(asyncio.create_task(step, context=context), timeout)


def _next_by(deadline: float, inbox: SimpleQueue[T]) -> T:
    seconds = deadline - time.monotonic()
    if seconds > 0:
        with suppress(Empty):
            return inbox.get(timeout=None if seconds == math.inf else seconds)
    raise TimeoutError


async def _until_done(future: Pending | asyncio.Future[Ended], timeout: float) -> None:
    """Written by hand, since `wrap_future` under `asyncio.wait` costs a tenth of a turn."""
    loop = asyncio.get_running_loop()
    woken = loop.create_future()

    def wake(_: object = None) -> None:
        if not woken.done():
            woken.set_result(None)

    def wake_from_thread(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(wake)

    timer = loop.call_later(timeout, wake) if timeout < math.inf else None
    future.add_done_callback(wake if isinstance(future, asyncio.Future) else wake_from_thread)
    try:
        if not future.done():
            await woken
    finally:
        if timer:
            timer.cancel()


async def _awaited_out(future: asyncio.Future[T]) -> T:
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
    return future.result()


async def _acaught(awaitable: Awaitable[Any], deadline: float) -> Ended:
    if time.monotonic() >= deadline and inspect.iscoroutine(awaitable):  # the loop was blocked, and the run has gone on
        awaitable.close()
        return None, TimeoutError("The call did not begin in time.")
    try:
        return await awaitable, None
    except asyncio.CancelledError:  # nobody reads this if it was we who cancelled
        return None, ToolError("The call was cancelled.", outcome_unknown=True)
    except GeneratorExit:
        raise
    except BaseException as error:
        return None, error


@types.coroutine
def _suspend(future: Pending, deadline: float) -> Generator[tuple[Pending, float], None, None]:
    yield future, deadline


def drive(*steps: Step[T]) -> T:
    """Run steps that wait through a `SyncRuntime`, and return what the last to end returns."""
    done: SimpleQueue[Pending] = SimpleQueue()
    waiting: dict[Pending, tuple[float, Step[T]]] = {}
    ready = list(reversed(steps))
    try:
        while True:
            while ready:
                step = ready.pop()
                try:
                    future, deadline = step.send(None)
                except StopIteration as end:
                    if not ready and not waiting:
                        result: T = end.value
                        return result
                else:
                    waiting[future] = deadline, step
                    future.add_done_callback(done.put)
            soonest = min(waiting, key=lambda future: waiting[future][0])
            seconds = waiting[soonest][0] - time.monotonic()
            with suppress(Empty):
                soonest = done.get(timeout=None if seconds == math.inf else max(seconds, 0))
            if soonest in waiting:
                ready.append(waiting.pop(soonest)[1])
    except BaseException as error:  # such as Ctrl-C, which arrives here while the steps are suspended
        for step in steps:
            with suppress(BaseException):
                step.throw(error)
        raise
