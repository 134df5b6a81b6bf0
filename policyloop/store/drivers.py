"""All that differs between SQLite and PostgreSQL."""

import os
import sqlite3
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Protocol

from policyloop.store.urls import describe, kind_of, sqlite_file

Values = tuple[object, ...]

WAIT = 20  # seconds that a statement may take, locks included
_creating = threading.Lock()


class Driver(Protocol):
    connections: int
    lock_schema: str
    find_schema: str

    def connect(self) -> Any: ...
    def spell(self, statement: str) -> str:
        """Leases go by the database's clock, as the clocks of replicas differ. So NOW is its time."""

    def read(self, connection: Any, statement: str, values: Values) -> list[Any]: ...
    def begin(self, connection: Any) -> None: ...
    def batch(self, connection: Any, statements: Sequence[tuple[str, Values]], durable: bool) -> bool:
        """False if a constraint was broken."""

    def is_passing(self, error: Exception) -> bool: ...
    def is_denied(self, error: Exception) -> bool: ...


class SQLite:
    connections = 1
    lock_schema = "BEGIN IMMEDIATE"
    find_schema = "SELECT 1 FROM sqlite_master WHERE name = 'policyloop_format'"

    def __init__(self, url: str) -> None:
        self.path = sqlite_file(url)
        self._is_durable = True  # how its one connection commits now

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
        self._is_durable = True
        return connection

    @staticmethod
    @lru_cache(maxsize=256)
    def spell(statement: str) -> str:
        return statement.replace("NOW", "((julianday('now') - 2440587.5) * 86400)").replace(" BYTES ", " BLOB ")

    def read(self, connection: sqlite3.Connection, statement: str, values: Values) -> list[Any]:
        return connection.execute(self.spell(statement), values).fetchall()

    def begin(self, connection: sqlite3.Connection, durable: bool = True) -> None:
        if durable != self._is_durable:
            connection.execute("PRAGMA synchronous=FULL" if durable else "PRAGMA synchronous=NORMAL")
            self._is_durable = durable
        connection.execute("BEGIN IMMEDIATE")

    def batch(self, connection: sqlite3.Connection, statements: Sequence[tuple[str, Values]], durable: bool) -> bool:
        self.begin(connection, durable)
        try:
            for statement, values in statements:
                connection.execute(self.spell(statement), values)
        except sqlite3.IntegrityError:
            connection.execute("ROLLBACK")
            return False
        connection.execute("COMMIT")
        return True

    def is_passing(self, error: Exception) -> bool:
        return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")

    def is_denied(self, error: Exception) -> bool:
        return getattr(error, "sqlite_errorname", "").startswith("SQLITE_READONLY")


class Postgres:
    connections = 4
    # LOCAL, so that the limits work through a connection pooler.
    _settings = f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = '{WAIT}s'"
    _begin = f"BEGIN; {_settings}; SET LOCAL idle_in_transaction_session_timeout = '{WAIT}s'"
    lock_schema = f"{_begin}; SELECT pg_advisory_xact_lock(hashtext('policyloop_format'))"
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

    @staticmethod
    @lru_cache(maxsize=256)
    def spell(statement: str) -> str:
        statement = statement.replace("NOW", "date_part('epoch', statement_timestamp())")
        return statement.replace(" BYTES ", " BYTEA ").replace("?", "%s")

    def read(self, connection: Any, statement: str, values: Values) -> list[Any]:
        """One round trip, which can only answer in text. Pages take three, as hexadecimal costs more than those."""
        import psycopg

        rows: list[Any]
        if "body FROM policyloop_pages" in statement:
            self.begin(connection)
            rows = connection.execute(self.spell(statement), values, binary=True).fetchall()
            connection.execute("COMMIT")
        else:
            cursor = psycopg.ClientCursor(connection).execute(f"{self._settings}; {self.spell(statement)}", values)
            rows = cursor.set_result(-1).fetchall()
        return rows

    def begin(self, connection: Any) -> None:
        connection.execute(self._begin)

    def batch(self, connection: Any, statements: Sequence[tuple[str, Values]], durable: bool) -> bool:
        """The server runs the statements of one message as one transaction."""
        import psycopg

        settings = self._settings if durable else f"{self._settings}; SET LOCAL synchronous_commit = off"
        text = "; ".join([settings, *(self.spell(statement) for statement, _ in statements)])
        try:
            psycopg.ClientCursor(connection).execute(text, [value for _, values in statements for value in values])
        except psycopg.IntegrityError:
            return False
        return True

    def is_passing(self, error: Exception) -> bool:
        import psycopg

        return isinstance(error, psycopg.OperationalError)

    def is_denied(self, error: Exception) -> bool:
        return getattr(error, "sqlstate", None) in ("42501", "25006")


def driver_for(url: str) -> Driver:
    kind = kind_of(url)
    if kind not in ("sqlite", "postgres"):
        raise ValueError("a store is a sqlite: or postgresql: URL; a queue can only be a target")
    return SQLite(url) if kind == "sqlite" else Postgres(url)
