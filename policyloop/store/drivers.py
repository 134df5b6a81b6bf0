"""All that differs between SQLite and PostgreSQL."""

import os
import sqlite3
import threading
from typing import Any, Protocol

from policyloop.store.urls import describe, kind_of, sqlite_file

WAIT = 20  # seconds that a statement may take, locks included
_creating = threading.Lock()


class Driver(Protocol):
    connections: int
    placeholder: str
    now: str  # leases go by the database's clock, as the clocks of replicas differ
    begin_read: str
    begin_write: str
    lock_schema: str
    find_schema: str

    def connect(self) -> Any: ...
    def is_passing(self, error: Exception) -> bool: ...


class SQLite:
    connections = 1
    placeholder = "?"
    now = "((julianday('now') - 2440587.5) * 86400)"
    begin_read = "BEGIN"
    begin_write = lock_schema = "BEGIN IMMEDIATE"
    find_schema = "SELECT 1 FROM sqlite_master WHERE name = 'policyloop_format'"

    def __init__(self, url: str) -> None:
        self.path = sqlite_file(url)

    def connect(self) -> sqlite3.Connection:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _creating:  # closing a second descriptor of a database that another thread has opened drops its locks
            if not self.path.exists():
                os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
        connection = sqlite3.connect(self.path, timeout=WAIT, isolation_level=None, check_same_thread=False)
        try:
            connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON")
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def is_passing(self, error: Exception) -> bool:
        return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


class Postgres:
    connections = 4
    placeholder = "%s"
    now = "date_part('epoch', statement_timestamp())"
    # LOCAL, so that the limits work through a connection pooler.
    begin_read = begin_write = (
        f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = '{WAIT}s';"
        f" SET LOCAL idle_in_transaction_session_timeout = '{WAIT}s'"
    )
    lock_schema = f"{begin_write}; SELECT pg_advisory_xact_lock(hashtext('policyloop_format'))"
    find_schema = (
        "SELECT 1 FROM pg_tables WHERE tablename = 'policyloop_format' AND schemaname = ANY (current_schemas(false))"
    )

    def __init__(self, url: str) -> None:
        import psycopg

        try:
            given = psycopg.conninfo.conninfo_to_dict("postgresql:" + url.partition(":")[2])
        except psycopg.Error as error:
            raise ValueError(describe(error, url)) from None
        # A database in SQL_ASCII, as initdb makes it where there is no locale, would answer in bytes.
        self._options: dict[str, Any] = {
            "connect_timeout": 5,
            "keepalives_idle": 60,
            **given,
            "client_encoding": "utf8",
        }

    def connect(self) -> Any:
        import psycopg

        class Bounded(psycopg.Connection[Any]):
            """A server that is frozen or cut off enforces no timeout of its own."""

            def wait(self, *args: Any, **options: Any) -> Any:
                options["timeout"] = WAIT + 1
                return super().wait(*args, **options)

        return Bounded.connect(autocommit=True, prepare_threshold=None, **self._options)

    def is_passing(self, error: Exception) -> bool:
        import psycopg

        return isinstance(error, psycopg.OperationalError)


def driver_for(url: str) -> Driver:
    kind = kind_of(url)
    if kind not in ("sqlite", "postgres"):
        raise ValueError("a store is a sqlite: or postgresql: URL; a queue can only be a target")
    return SQLite(url) if kind == "sqlite" else Postgres(url)
