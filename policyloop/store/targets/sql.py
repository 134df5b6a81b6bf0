"""SQLite and PostgreSQL. The target gets a store's tables, so every `dlq` command works on it."""

from policyloop.store.database import Database, Transaction
from policyloop.store.letter import PROCESS_DIED, Letter
from policyloop.store.rows import Prepared


class Target:
    def __init__(self, url: str) -> None:
        self._database = Database(url)

    def send(self, letter: Letter, *, stored: bool) -> None:
        prepared = Prepared(letter, is_copy=stored)

        def save(sql: Transaction) -> None:
            # A run that was taken for dead can go on, and its later state replaces the checkpoint sent before.
            stale = "DELETE FROM policyloop_letters WHERE id = ? AND rule = ? AND holder = '' AND created_at < ?"
            sql(stale, prepared.id, PROCESS_DIED, letter["created_at"])
            prepared.save(sql)

        self._database.write(save)

    def close(self) -> None:
        self._database.close()
