"""Takes stored letters to their targets, at least once each."""

import concurrent.futures.thread  # noqa: F401 (boto3 needs it for the last try, when it can no longer be imported)
import multiprocessing.util
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from policyloop.store.database import Database, escape
from policyloop.store.errors import StoreError
from policyloop.store.rows import load
from policyloop.store.targets import connect
from policyloop.store.urls import from_folder, redact

RESERVED = 60.0  # seconds for which other processes leave a letter to the one that is sending it
POLL = 1.0
MAX_BACKOFF = 30.0
AT_EXIT = 5.0
_READY = "deliver_to = ? AND lease_until <= NOW AND deliver_at <= NOW + ?"
_RESERVE = (
    f"UPDATE policyloop_letters SET deliver_at = NOW + ? WHERE id = ? AND {_READY}"
    " RETURNING created_at, state = 'paused' AND is_answered = 0"
)
# To the back of the line, so that one bad letter blocks no other.
_FAILED = "UPDATE policyloop_letters SET deliver_at = NOW, delivery_error = ? WHERE id = ?"
# Unless it was a checkpoint whose run has gone on meanwhile: then the later state is still owed.
_SENT = "UPDATE policyloop_letters SET deliver_to = NULL, delivery_error = '' WHERE id = ? AND created_at = ?"


def deliver(database: Database, url: str, folder: Path = Path(), *, everything: bool = False) -> Iterator[str]:
    """Send a target's due letters over one connection, yielding their ids. The first failure is raised.

    A relative SQLite path starts from `folder`.
    """
    ready = (redact(url), RESERVED if everything else 0.0)
    due = database.read(f"SELECT id FROM policyloop_letters WHERE {_READY} ORDER BY deliver_at, created_at", *ready)
    with connect(from_folder(url, folder)) as send:
        for (letter_id,) in due:
            if not (reserved := database.change(_RESERVE, RESERVED, letter_id, *ready)):
                continue
            [(created_at, is_waiting)] = reserved
            try:
                letter = load(database.read, letter_id)
                # Nobody need hear of a pause that has been dealt with meanwhile.
                if letter and (letter["status"] != "paused" or is_waiting):
                    send(letter)
            except StoreError as error:
                database.change(_FAILED, escape(str(error)), letter_id)
                raise
            database.change(_SENT, letter_id, created_at)
            yield letter_id


class Sender:
    """A thread for each target, so that a slow one delays no other. It lives while the target is owed a letter."""

    def __init__(self, database: Database, url: str, folder: Path) -> None:
        self._database = database
        self._url = url
        self._folder = folder
        self._changed = threading.Condition()
        self._asked = 0
        self._running = self._failing = self._closing = False
        _senders_of(os.getpid()).add(self)

    def wake(self) -> None:
        with self._changed:
            self._asked += 1
            self._closing = False
            if not self._failing:
                self._changed.notify_all()
            if not self._running:
                with suppress(RuntimeError):  # no thread can start, but the letter is stored, and waits
                    threading.Thread(target=self._work, name="policyloop-sender", daemon=True).start()
                    self._running = True

    def hurry(self) -> bool:
        """Ask for one last try. False if that was asked already, and no letter has come since."""
        with self._changed:
            if self._closing:
                return False
            self._asked += 1
            self._closing = True
            self._changed.notify_all()
            return True

    def join(self, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running, deadline - time.monotonic())

    def _work(self) -> None:
        backoff = POLL / 4
        while True:
            serving = self._asked
            try:
                for _ in deliver(self._database, self._url, self._folder):
                    self._failing, backoff = False, POLL / 4
                owed = "SELECT 1 FROM policyloop_letters WHERE deliver_to = ? LIMIT 1"
                more, self._failing = bool(self._database.read(owed, redact(self._url))), False
            except Exception as error:
                if not self._failing:
                    from policyloop.log import logger  # slow to import, and every command reads the store

                    logger.warning("Dead letters wait in the store: {}", error)
                more, self._failing, backoff = True, True, min(backoff * 2, MAX_BACKOFF)
            with self._changed:
                if serving == self._asked and (self._closing or not more):
                    self._running = False
                    self._changed.notify_all()
                    return
                if not self._closing and (self._failing or serving == self._asked):
                    self._changed.wait(backoff if self._failing else POLL)


def last_try(senders: Iterable[Sender]) -> None:
    """Have all try at once, so that a target which hangs takes no time from the others."""
    closing = [sender for sender in list(senders) if sender.hurry()]
    deadline = time.monotonic() + AT_EXIT
    for sender in closing:
        sender.join(deadline)


@cache
def _senders_of(process: int) -> weakref.WeakSet[Sender]:
    """They get a last try at exit. Unlike atexit, this hook also runs in a worker of multiprocessing."""
    senders: weakref.WeakSet[Sender] = weakref.WeakSet()
    multiprocessing.util.Finalize(None, last_try, [senders], exitpriority=0)
    return senders
