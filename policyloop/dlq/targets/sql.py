"""SQLite and PostgreSQL. The target gets a store's tables, so every `dlq` command works on it."""

from policyloop.dlq.database import Database
from policyloop.dlq.letter import Letter
from policyloop.dlq.rows import Record


class Target:
    def __init__(self, url: str) -> None:
        self._database = Database(url)

    def send(self, letter: Letter, *, stored: bool) -> None:
        self._database.write(Record(letter).save)

    def close(self) -> None:
        self._database.close()
