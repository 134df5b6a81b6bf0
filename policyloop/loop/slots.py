"""Holds a tool to its `max_concurrency`."""

import threading
from collections import deque
from concurrent.futures import Future

from policyloop.loop.workers import Ended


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
