"""Connections, transactions and the schema, the same for either database."""

import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from policyloop.store.drivers import WAIT, Driver, SQLite, driver_for
from policyloop.store.errors import AlreadyResumed, StoreError
from policyloop.store.urls import describe, redact

T = TypeVar("T")
Row = tuple[Any, ...]

FORMAT = 1
PATIENCE = 5.0  # seconds of trying again, enough for a server to restart
_SCHEMA = (
    """CREATE TABLE policyloop_letters (
        id TEXT PRIMARY KEY, first_id TEXT NOT NULL, created_at DOUBLE PRECISION NOT NULL, state TEXT NOT NULL,
        rule TEXT NOT NULL, tool TEXT NOT NULL, policy TEXT NOT NULL, reason TEXT NOT NULL, context TEXT NOT NULL,
        unknown_write INTEGER NOT NULL, nested INTEGER NOT NULL, is_copy INTEGER NOT NULL,
        note TEXT NOT NULL DEFAULT '',
        holder TEXT NOT NULL, lease_until DOUBLE PRECISION NOT NULL DEFAULT 0, lapsed INTEGER NOT NULL DEFAULT 0,
        deliver_to TEXT, deliver_at DOUBLE PRECISION NOT NULL DEFAULT 0, delivery_error TEXT NOT NULL DEFAULT '')""",
    "CREATE INDEX policyloop_by_time ON policyloop_letters (created_at)",
    "CREATE INDEX policyloop_by_chain ON policyloop_letters (first_id)",
    "CREATE INDEX policyloop_outbox ON policyloop_letters (deliver_to, deliver_at) WHERE deliver_to IS NOT NULL",
    # Apart, so that listing and renewing a lease never touch a conversation.
    "CREATE TABLE policyloop_bodies (id TEXT PRIMARY KEY, body TEXT NOT NULL)",
    "CREATE TABLE policyloop_format (version INTEGER NOT NULL, identity TEXT NOT NULL)",
)


class Transaction:
    """Runs a statement written with `?` for values and `NOW` for the database's time, and returns its rows."""

    def __init__(self, connection: Any, driver: Driver) -> None:
        self._connection = connection
        self._driver = driver

    def __call__(self, statement: str, *values: object) -> list[Row]:
        statement = statement.replace("NOW", self._driver.now).replace("?", self._driver.placeholder)
        cursor = self._connection.execute(statement, values)
        return cursor.fetchall() if cursor.description else []


class Database:
    def __init__(self, url: str) -> None:
        self.driver = driver_for(url)
        self.file = self.driver.path if isinstance(self.driver, SQLite) else None
        self.name = str(self.file or redact(url))
        self._url = url
        self._idle: list[Any] = []
        self._slots = threading.Semaphore(self.driver.connections)
        self._reached = bool(self.file)  # a server that never answered is a mistake, not a restart
        weakref.finalize(self, _close, self._idle).atexit = False  # at exit, deliveries still need them
        _databases.add(self)

    def read(self, statement: str, *values: object) -> list[Row]:
        return self._run(self.driver.begin_read, lambda sql: sql(statement, *values))

    def write(self, work: Callable[[Transaction], T]) -> T:
        """Do the work in one transaction. It must bear repeating, as a commit's answer can be lost."""
        return self._run(self.driver.begin_write, work)

    def change(self, statement: str, *values: object) -> list[Row]:
        return self.write(lambda sql: sql(statement, *values))

    def identity(self) -> str:
        """Tells whether two URLs lead to one store."""
        return str(self.read("SELECT identity FROM policyloop_format")[0][0])

    def close(self) -> None:
        _close(self._idle)

    def _run(self, begin: str, work: Callable[[Transaction], T]) -> T:
        deadline = None
        while True:
            try:
                return self._attempt(begin, work)
            except (StoreError, AlreadyResumed):
                raise
            except Exception as error:
                # A connection that a firewall dropped while it lay idle fails slowly, and so will the other idle ones.
                deadline = deadline or time.monotonic() + PATIENCE
                self.close()
                if not (self._reached and self.driver.is_passing(error) and time.monotonic() < deadline):
                    raise StoreError(f"cannot use {self.name}: {describe(error, self._url)}") from None
            time.sleep(0.1)

    def _attempt(self, begin: str, work: Callable[[Transaction], T]) -> T:
        if not self._slots.acquire(timeout=WAIT):
            raise TimeoutError(f"no connection came free in {WAIT} s")
        connection = None
        try:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self.driver.connect()
                self._reached = True
                self._prepare(Transaction(connection, self.driver))
            sql = Transaction(connection, self.driver)
            sql(begin)
            result = work(sql)
            sql("COMMIT")
            self._idle.append(connection)
            return result
        except BaseException:
            _close([connection] if connection else [])  # which rolls back
            raise
        finally:
            self._slots.release()

    def _prepare(self, sql: Transaction) -> None:
        if not sql(self.driver.find_schema):
            sql(self.driver.lock_schema)
            if not sql(self.driver.find_schema):
                for statement in _SCHEMA:
                    sql(statement)
                sql("INSERT INTO policyloop_format VALUES (?, ?)", FORMAT, secrets.token_hex(12))
            sql("COMMIT")
        [(found,)] = sql("SELECT version FROM policyloop_format")
        if found != FORMAT:
            raise StoreError(f"{self.name} has format {found}, and this policyloop reads {FORMAT}: upgrade policyloop")


def _close(connections: list[Any]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_held_still: list[Database] = []


def _before_fork() -> None:
    """A connection must not reach a child, as under gunicorn. One to SQLite would lock the file there for good."""
    for database in list(_databases):
        if database.file and database._slots.acquire(timeout=WAIT):
            _held_still.append(database)
        database.close()


def _in_parent() -> None:
    while _held_still:
        _held_still.pop()._slots.release()


def _in_child() -> None:
    _held_still.clear()
    for database in list(_databases):
        database._slots = threading.Semaphore(database.driver.connections)
        database._idle.clear()  # what another thread gave back at the last moment is the parent's


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
