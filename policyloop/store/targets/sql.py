"""SQLite and PostgreSQL. The target gets a store's tables, so every `dlq` command works on it."""

from policyloop.store.database import Database, Transaction
from policyloop.store.letter import Letter
from policyloop.store.rows import Prepared
from policyloop.store.targets import NO_PAUSES


class Target:
    def __init__(self, url: str) -> None:
        self._database = Database(url)

    def send(self, letter: Letter, *, stored: bool) -> None:
        if letter["status"] == "paused":  # a variable may have come to name a database since the pause was stored
            raise ValueError(NO_PAUSES)
        prepared = Prepared(letter, is_copy=stored)

        def save(sql: Transaction) -> None:
            # A later state of a letter replaces the one sent before, unless that has been dealt with here.
            stale = "SELECT 1 FROM policyloop_letters WHERE id = ? AND holder = '' AND created_at < ?"
            sql.each(prepared.replace() if sql(stale, prepared.id, letter["created_at"]) else prepared.insert())

        self._database.write(save)

    def close(self) -> None:
        self._database.close()
