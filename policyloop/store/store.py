"""The store: where letters, pauses and journals are committed before anything else is done with them."""

import os
import re
import threading
from contextlib import suppress
from pathlib import Path

from policyloop.store.database import Database
from policyloop.store.delivery import Sender, last_try
from policyloop.store.errors import NoSuchLetter, StoreError
from policyloop.store.lease import Lease, Renewer
from policyloop.store.letter import Letter
from policyloop.store.rows import Prepared, load

_FILE = re.compile(r"[^:@=]+\.(db|sqlite3?)", re.IGNORECASE)


class Store:
    """SQLite or PostgreSQL, shared by any number of threads and processes. Nothing is opened until it is used."""

    def __init__(self, url: str | os.PathLike[str] | None = None) -> None:
        self._url = os.fspath(url or os.environ.get("POLICYLOOP_STORE", "")).strip()
        if isinstance(url, os.PathLike) or _FILE.fullmatch(self._url):
            self._url = f"sqlite:{self._url}"
        self._state_dir = os.environ.get("POLICYLOOP_STATE_DIR", "").strip()
        self._working_dir = Path()  # where relative paths start, though the process moves on
        with suppress(OSError):  # it has been removed, which matters only to a relative path
            self._working_dir = Path.cwd()
        self.explicit = bool(self._url)
        self._lock = threading.RLock()
        self._database: Database | None = None
        self._workers: dict[int, tuple[Renewer, dict[str, Sender]]] = {}

    @property
    def database(self) -> Database:
        with self._lock:
            if self._database is None:
                try:
                    self._database = Database(self._url or self._default_url())
                except (ValueError, RuntimeError, ImportError, OSError) as error:
                    raise StoreError(f"cannot use the store: {error}") from None
            return self._database

    def check(self) -> None:
        """Raise StoreError now if a letter could not be written later."""
        self.database.change("UPDATE policyloop_format SET version = version")

    def put(self, letter: Letter, target_url: str | None = None) -> None:
        """Commit the letter, then deliver it in the background. `target_url` has its `${VARIABLES}` unexpanded."""
        prepared = Prepared(letter, target_url)
        self.database.batch(prepared.insert(), durable=True)
        self.deliver_to(prepared.target_url)

    def get(self, letter_id: str) -> Letter:
        if letter := load(self.database.read, letter_id):
            return letter
        raise NoSuchLetter(f"there is no letter {letter_id!r} in {self.database.name}")

    def lease(self, seconds: float) -> Lease:
        """A lease for one run. It lapses `seconds` after the process dies."""
        return Lease(self.database, seconds, self._threads()[0], self.deliver_to)

    def finish_late(self) -> None:
        """Store now the endings of this process's runs that the store has missed."""
        self._threads()[0].renew_kept()

    def deliver_to(self, target_url: str | None) -> None:
        """Start sending, in the background, whatever the store owes this target."""
        if target_url:
            with self._lock:
                senders = self._threads()[1]
                if target_url not in senders:
                    senders[target_url] = Sender(self.database, target_url, self._working_dir)
            senders[target_url].wake()

    def close(self) -> None:
        """Give deliveries a brief last try and close the connections. Using the store again reopens it."""
        if self._database:
            last_try(self._threads()[1].values())
            self._database.close()

    def _threads(self) -> tuple[Renewer, dict[str, Sender]]:
        """By process, since threads do not survive a fork."""
        return self._workers.get(os.getpid()) or self._workers.setdefault(os.getpid(), (Renewer(), {}))

    def _default_url(self) -> str:
        from platformdirs import user_state_dir

        folder = Path(self._state_dir or user_state_dir("policyloop", appauthor=False)).expanduser()
        return f"sqlite:{self._working_dir / folder / 'letters.db'}"
