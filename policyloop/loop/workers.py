"""Threads for tools. They are daemons and have no cap, so a hung tool holds up neither other runs nor exit."""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

IDLE_SECONDS = 30
_WORKER = "policyloop-worker"
_STUCK_SECONDS = 0.05

# A value or an exception. Futures mishandle some exceptions (StopIteration, CancelledError), so none is raised in one.
Ended = tuple[Any, BaseException | None]


class Job:
    """Work for a thread. It has the few methods of a Future that we use, and halves the cost of handing work over."""

    __slots__ = ("_callback", "_ended", "_lock", "work")

    def __init__(self, work: Callable[[], Any]) -> None:
        self.work: Callable[[], Any] | None = work
        self._ended: Ended | None = None
        self._callback: Callable[[Job], object] | None = None
        self._lock = threading.Lock()

    def done(self) -> bool:
        return self._ended is not None

    def result(self) -> Ended:
        assert self._ended is not None
        return self._ended

    def cancel(self) -> None:
        """If it has not begun, it never does."""
        self.work = None

    def add_done_callback(self, callback: Callable[["Job"], object]) -> None:
        """A job has one waiter, so this takes the place of an earlier callback."""
        with self._lock:
            self._callback = callback
            is_done = self._ended is not None
        if is_done:
            callback(self)

    def set_result(self, ended: Ended) -> None:
        with self._lock:
            self._ended = ended
            callback = self._callback
        if callback:
            callback(self)


Pending = Job | Future[Ended]
_Inbox = SimpleQueue[Job]


class Workers:
    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._idle: dict[_Inbox, None] = {}  # last in, first out, so that spare threads stay idle and end
        self._queued: deque[Job] = deque()
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_thread: threading.Thread | None = None
        self._loop_answered: threading.Event | None = None

    def submit(self, work: Callable[[], Any], *, may_queue: bool = True) -> Job:
        """If the system allows no more threads, the job waits for one. One that cannot wait runs on this thread."""
        job = Job(work)
        try:
            self._inbox().put(job)
        except RuntimeError:
            workers = [thread for thread in threading.enumerate() if thread.name == _WORKER]
            if may_queue and workers and threading.current_thread() not in workers:
                self._queued.append(job)
                self._hand_out()
            else:
                job.set_result(caught(work))
        return job

    def run_all(self, works: Sequence[Callable[[], Any]], seconds: float) -> None:
        """Run them side by side, and wait no longer than `seconds` for them to end."""
        deadline = time.monotonic() + seconds
        ended: SimpleQueue[Job] = SimpleQueue()
        for work in works:
            self.submit(work).add_done_callback(ended.put)
        with suppress(Empty):
            for _ in works:
                ended.get(timeout=max(0, deadline - time.monotonic()))

    def _inbox(self) -> _Inbox:
        try:
            return self._idle.popitem()[0]
        except KeyError:
            inbox: _Inbox = SimpleQueue()
            threading.Thread(target=self._work, args=(inbox,), name=_WORKER, daemon=True).start()
            return inbox

    def _hand_out(self) -> None:
        with self._lock, suppress(KeyError):  # no thread is idle
            while self._queued:
                inbox = self._idle.popitem()[0]
                inbox.put(self._queued.popleft())

    def spawn(self, coroutine: Coroutine[Any, Any, Ended]) -> Future[Ended]:
        """Run an async tool for a sync run. All share one loop, since an async client belongs to its first."""
        with self._lock:
            stuck = self._loop_answered and not self._loop_answered.wait(_STUCK_SECONDS)
            if self._loop is None or stuck or threading.current_thread() is self._loop_thread:
                self._loop = asyncio.new_event_loop()
                self._loop_thread = threading.Thread(target=self._loop.run_forever, name="policyloop-loop", daemon=True)
                self._loop_thread.start()
            self._loop_answered = None
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def suspect_loop(self) -> None:
        """An async tool timed out. If that is because it blocks the loop, the next one gets a new loop."""
        with self._lock:
            if self._loop:
                self._loop_answered = threading.Event()
                self._loop.call_soon_threadsafe(self._loop_answered.set)

    def _work(self, inbox: _Inbox) -> None:
        while True:
            try:
                job = inbox.get(timeout=IDLE_SECONDS)
            except Empty:
                if self._idle.pop(inbox, True) is None:
                    return
                continue  # a job is on its way
            work = job.work
            ended = caught(work) if work else None
            self._idle[inbox] = None
            if ended:
                job.set_result(ended)
            if self._queued:
                self._hand_out()
            del job, work, ended


def caught(job: Callable[[], Any]) -> Ended:
    try:
        return job(), None
    except BaseException as error:
        return None, error


WORKERS = Workers()
