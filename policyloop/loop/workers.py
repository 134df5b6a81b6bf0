"""Threads for tools. They are daemons and have no cap, so a hung tool holds up neither other runs nor exit."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

IDLE_SECONDS = 30
_WORKER = "policyloop-worker"
_STUCK_SECONDS = 0.05

# A value or an exception. Futures mishandle some exceptions (StopIteration, CancelledError), so none is raised in one.
Ended = tuple[Any, BaseException | None]
_Inbox = SimpleQueue[tuple[Callable[[], Any], Future[Ended]]]


class Workers:
    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._idle: dict[_Inbox, None] = {}  # last in, first out, so that spare threads stay idle and end
        self._queued: deque[tuple[Callable[[], Any], Future[Ended]]] = deque()
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_thread: threading.Thread | None = None
        self._pulse: threading.Event | None = None

    def submit(self, job: Callable[[], Any], *, may_queue: bool = True) -> Future[Ended]:
        """If the system allows no more threads, the job waits for one. One that cannot wait runs on this thread."""
        future: Future[Ended] = Future()
        try:
            self._inbox().put((job, future))
        except RuntimeError:
            workers = [thread for thread in threading.enumerate() if thread.name == _WORKER]
            if may_queue and workers and threading.current_thread() not in workers:
                self._queued.append((job, future))
                self._hand_out()
            else:
                future.set_result(caught(job))
        return future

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
            stuck = self._pulse and not self._pulse.wait(_STUCK_SECONDS)
            if self._loop is None or stuck or threading.current_thread() is self._loop_thread:
                self._loop = asyncio.new_event_loop()
                self._loop_thread = threading.Thread(target=self._loop.run_forever, name="policyloop-loop", daemon=True)
                self._loop_thread.start()
            self._pulse = None
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def suspect_loop(self) -> None:
        """An async tool timed out. If that is because it blocks the loop, the next one gets a new loop."""
        with self._lock:
            if self._loop:
                self._pulse = threading.Event()
                self._loop.call_soon_threadsafe(self._pulse.set)

    def _work(self, inbox: _Inbox) -> None:
        while True:
            try:
                job, future = inbox.get(timeout=IDLE_SECONDS)
            except Empty:
                if self._idle.pop(inbox, True) is None:
                    return
                continue  # a job is on its way
            ended = caught(job) if future.set_running_or_notify_cancel() else None
            self._idle[inbox] = None
            if ended:
                future.set_result(ended)
            if self._queued:
                self._hand_out()
            del job, future, ended


def caught(job: Callable[[], Any]) -> Ended:
    try:
        return job(), None
    except BaseException as error:
        return None, error


class Slots:
    """A fair semaphore that threads and event loops can share."""

    def __init__(self) -> None:
        self._taken = 0
        self._limit = 0
        self._waiting: deque[Future[Ended]] = deque()
        self._lock = threading.RLock()

    def request(self, limit: int) -> Future[Ended]:
        """A ticket that is done when the slot is granted. Hand it to `release` whatever happens."""
        ticket: Future[Ended] = Future()
        with self._lock:
            self._limit = limit
            self._waiting.append(ticket)
            self._grant()
        return ticket

    def release(self, ticket: Future[Ended]) -> None:
        with self._lock:
            if not ticket.cancel():
                self._taken -= 1
                self._grant()

    def _grant(self) -> None:
        while self._waiting and self._taken < self._limit:
            if (ticket := self._waiting.popleft()).set_running_or_notify_cancel():
                self._taken += 1
                ticket.set_result((None, None))


WORKERS = Workers()
