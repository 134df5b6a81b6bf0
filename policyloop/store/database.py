"""Connections, transactions and the schema, the same for either database."""

import json
import os
import secrets
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from json.encoder import encode_basestring_ascii
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from policyloop.store.drivers import WAIT, Driver, SQLite, driver_for
from policyloop.store.errors import AlreadyResumed, CannotAnswer, ChatBusy, StoreError
from policyloop.store.schema import FORMAT, MIGRATIONS
from policyloop.store.urls import describe, redact

T = TypeVar("T")
Row = tuple[Any, ...]
Statement = tuple[str, tuple[object, ...]]  # written with `?` for values and `NOW` for the database's time

PATIENCE = 5.0  # seconds of trying again, enough for a server to restart
WIPE_WAIT = 3.0  # seconds for which `wipe` waits for other connections
NOT_WIPED = "what was erased is still in the files of {}, since another connection is busy with them: erase it again"


class Conflict(StoreError):
    """A statement of a batch broke a constraint, so none of the batch was done."""


def escape(text: str) -> str:
    """Text as ASCII, in which NUL and lone surrogates pass through every database."""
    return encode_basestring_ascii(text)[1:-1]


def unescape(column: str) -> str:
    return json.loads(f'"{column}"') if "\\" in column else column


class Transaction:
    """Runs a statement, and returns its rows."""

    def __init__(self, connection: Any, driver: Driver) -> None:
        self.connection = connection
        self._driver = driver

    def __call__(self, statement: str, *values: object) -> list[Row]:
        cursor = self.connection.execute(self._driver.spell(statement), values)
        return cursor.fetchall() if cursor.description else []

    def each(self, statements: Iterable[Statement]) -> None:
        for statement, values in statements:
            self(statement, *values)


class Database:
    def __init__(self, url: str) -> None:
        self.driver = driver_for(url)
        self.file = self.driver.path if isinstance(self.driver, SQLite) else None
        self.name = str(self.file or redact(url))
        self._url = url
        self._identity = ""
        self._idle: list[Any] = []
        self._slots = _slots(self.driver.connections)
        self._reached = bool(self.file)  # a server that never answered is a mistake, not a restart
        weakref.finalize(self, _close, self._idle).atexit = False  # at exit, deliveries still need them
        _databases.add(self)

    def read(self, statement: str, *values: object) -> list[Row]:
        return self._run(lambda sql: self.driver.read(sql.connection, statement, values))

    def write(self, work: Callable[[Transaction], T]) -> T:
        """Do the work in one transaction. It must bear repeating, as a commit's answer can be lost."""

        def in_transaction(sql: Transaction) -> T:
            self.driver.begin(sql.connection)
            result = work(sql)
            sql("COMMIT")
            return result

        return self._run(in_transaction)

    def batch(self, statements: Sequence[Statement], *, durable: bool = False) -> None:
        """Run statements in one transaction and one round trip. Raises Conflict.

        What is not `durable` survives the death of a process, but perhaps not that of the database's machine.
        """
        if statements and not self._run(lambda sql: self.driver.batch(sql.connection, statements, durable)):
            raise Conflict(f"{self.name} refused a change that conflicts with another")

    def change(self, statement: str, *values: object) -> list[Row]:
        return self.write(lambda sql: sql(statement, *values))

    def wipe(self) -> bool:
        """Take what has been deleted out of SQLite's files. False if another connection kept that from being done.

        A delete zeroes its rows, but only in new pages of the log. The old ones stay in the log and in the main file.
        """
        deadline = time.monotonic() + WIPE_WAIT
        while self.file and not self._run(_empty_log):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def identity(self) -> str:
        """Tells whether two URLs lead to one store."""
        if not self._identity:
            self._run(lambda sql: None)
        return self._identity

    def close(self) -> None:
        _close(self._idle)

    def _run(self, work: Callable[[Transaction], T]) -> T:
        deadline = None
        while True:
            try:
                return self._attempt(work)
            except (StoreError, AlreadyResumed, CannotAnswer, ChatBusy):
                raise
            except Exception as error:
                # A connection that a firewall dropped while it lay idle fails slowly, and so will the other idle ones.
                deadline = deadline or time.monotonic() + PATIENCE
                self.close()
                if not (self._reached and self.driver.is_passing(error) and time.monotonic() < deadline):
                    raise StoreError(f"cannot use {self.name}: {describe(error, self._url)}") from None
            time.sleep(0.1)

    def _attempt(self, work: Callable[[Transaction], T]) -> T:
        try:
            self._slots.get(timeout=WAIT)
        except Empty:
            raise TimeoutError(f"no connection came free in {WAIT} s") from None
        connection = None
        try:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self.driver.connect()
                self._reached = True
                self._prepare(Transaction(connection, self.driver))
            result = work(Transaction(connection, self.driver))
            self._idle.append(connection)
            return result
        except BaseException:
            _close([connection] if connection else [])  # which rolls back
            raise
        finally:
            self._slots.put(None)

    def _prepare(self, sql: Transaction) -> None:
        if self._format(sql) < FORMAT:
            sql(self.driver.lock_schema)
            self._migrate(sql, self._format(sql))  # read again under the lock: another process may have done it
            sql("COMMIT")
        [(found, self._identity)] = sql("SELECT version, identity FROM policyloop_format")
        if found != FORMAT:
            raise StoreError(f"{self.name} has format {found}, and this policyloop reads {FORMAT}: upgrade policyloop")

    def _format(self, sql: Transaction) -> int:
        return int(sql("SELECT version FROM policyloop_format")[0][0]) if sql(self.driver.find_schema) else 0

    def _migrate(self, sql: Transaction, found: int) -> None:
        try:
            for version in range(found + 1, FORMAT + 1):
                for statement in MIGRATIONS[version]:
                    sql(statement)
                if version == 1:
                    sql("INSERT INTO policyloop_format VALUES (1, ?)", secrets.token_hex(12))
                sql("UPDATE policyloop_format SET version = ?", version)
        except Exception as error:
            if not self.driver.is_denied(error):
                raise
            need = f"has format {found} and needs format {FORMAT}" if found else "has no tables yet"
            raise StoreError(
                f"{self.name} {need}, and this user may not change its tables ({describe(error, self._url)})."
                " Run `policyloop dlq list --store URL` once as a user who may, and then grant this one"
                " SELECT, INSERT, UPDATE and DELETE on every policyloop_ table"
            ) from None


def _empty_log(sql: Transaction) -> bool:
    sql("PRAGMA busy_timeout = 100")  # no one can write while this waits for a reader
    [(is_blocked, _, _)] = sql("PRAGMA wal_checkpoint(TRUNCATE)")
    sql(f"PRAGMA busy_timeout = {round(WAIT * 1000)}")
    return not is_blocked


def _slots(count: int) -> SimpleQueue[None]:
    """A token for each connection that may be in use. A Semaphore would cost a tenth of a save."""
    slots: SimpleQueue[None] = SimpleQueue()
    for _ in range(count):
        slots.put(None)
    return slots


def _close(connections: list[Any]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_held_still: list[Database] = []


def _before_fork() -> None:
    """A connection must not reach a child, as under gunicorn. One to SQLite would lock the file there for good."""
    for database in list(_databases):
        if database.file:
            with suppress(Empty):
                database._slots.get(timeout=WAIT)
                _held_still.append(database)
        database.close()


def _in_parent() -> None:
    while _held_still:
        _held_still.pop()._slots.put(None)


def _in_child() -> None:
    _held_still.clear()
    for database in list(_databases):
        database._slots = _slots(database.driver.connections)
        database._idle.clear()  # what another thread gave back at the last moment is the parent's


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
