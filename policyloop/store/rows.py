"""How a letter is laid out in the tables."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from policyloop.store.database import Row, Transaction
from policyloop.store.errors import StoreError
from policyloop.store.letter import Letter, check, encode
from policyloop.store.urls import redact

MAX_BYTES = 256 * 2**20
# A lease hides a letter, and nobody has to be alive for it to turn up again.
STATE = "CASE WHEN lease_until > NOW THEN 'running' ELSE state END"


def escape(text: str) -> str:
    return json.dumps(text)[1:-1]


def unescape(column: str) -> str:
    return json.loads(f'"{column}"') if "\\" in column else column


def context_line(key: str, value: str) -> str:
    """A line of the `context` column, which filters search for."""
    return f"\n{escape(key)}\t{escape(value)}\n"


def context_of(column: str) -> dict[str, str]:
    pairs = (line.split("\t") for line in column.split("\n") if line)
    return {unescape(key): unescape(value) for key, value in pairs}


def _context_lines(context: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in context.items():
        if isinstance(value, dict):
            yield from _context_lines(value, f"{prefix}{key}.")
        else:
            yield context_line(f"{prefix}{key}", value if isinstance(value, str) else encode(value))


def _is_nested(letter: Letter) -> bool:
    """Whether the run was part of something that can go on unseen: a parent run, a framework's chat, a proxy's host."""
    return bool(letter["run"].get("depth") or letter["run"].get("hosted") or not letter["request"])


def load(read: Callable[[str, str], list[Row]], letter_id: str) -> Letter | None:
    rows = read("SELECT body FROM policyloop_bodies WHERE id = ?", escape(letter_id))
    try:
        return check(json.loads(rows[0][0])) if rows else None
    except ValueError as error:
        raise StoreError(f"{letter_id} cannot be read: {error}") from None


class Prepared:
    """A letter made ready outside the transaction, so that locks are held briefly."""

    def __init__(
        self, letter: Letter, target_url: str | None = None, holder: str = "", *, is_copy: bool = False
    ) -> None:
        try:
            self._body = encode(check(letter))
        except (TypeError, ValueError, RecursionError) as error:
            raise StoreError(f"the letter cannot be stored: {error}") from None
        if len(self._body) > MAX_BYTES:
            raise StoreError(f"the letter cannot be stored: it is over {MAX_BYTES // 2**20} MiB")
        paused = letter["status"] == "paused"
        self.id = letter["id"]
        self.target_url = None if paused else target_url
        self._columns = {
            "id": self.id,
            "first_id": letter["first_id"],
            "created_at": float(letter["created_at"]),
            "state": "paused" if paused else "open",
            "rule": escape(letter["rule"]),
            "tool": escape(letter["tool"]),
            "policy": escape(str(letter["policy"].get("name", ""))),
            "reason": escape(letter["reason"][:300]),
            "context": "".join(_context_lines(letter["context"])),
            "unknown_write": int(letter["unknown_write"]),
            "nested": int(_is_nested(letter)),
            "is_copy": int(is_copy),
            "holder": holder,
            "deliver_to": self.target_url and redact(self.target_url),
            "deliver_at": 0.0,
        }

    def save(self, sql: Transaction, *, replace: bool = False) -> None:
        """Insert the letter; one that is there already stays as it is, unless `replace`."""
        names = self._columns
        update = "UPDATE SET " + ", ".join(f"{name} = excluded.{name}" for name in names if name != "id")
        if sql(
            f"INSERT INTO policyloop_letters ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
            f" ON CONFLICT (id) DO {update if replace else 'NOTHING'} RETURNING id",
            *names.values(),
        ):
            upsert = "INSERT INTO policyloop_bodies VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET body = excluded.body"
            sql(upsert, self.id, self._body)


def erase(sql: Transaction, letter_id: str, *, keep_id: bool) -> None:
    """Remove a letter. Where copies may be about, its bare id stays, so that none of them can be resumed."""
    blank = "state = 'purged', reason = '', context = '', lease_until = 0, deliver_to = NULL"
    change = f"UPDATE policyloop_letters SET {blank}" if keep_id else "DELETE FROM policyloop_letters"
    sql(f"{change} WHERE id = ?", letter_id)
    sql("DELETE FROM policyloop_bodies WHERE id = ?", letter_id)
