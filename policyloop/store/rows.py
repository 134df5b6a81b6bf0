"""How a letter is laid out in the tables."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from policyloop.store import pages
from policyloop.store.database import Statement, escape, unescape
from policyloop.store.errors import StoreError
from policyloop.store.letter import PROCESS_DIED, Letter, check, encode
from policyloop.store.pages import MAX_BYTES, Read
from policyloop.store.urls import redact
from policyloop.store.view import DIED, end_as_dead, letter_of

# A lease hides a letter, and nobody has to be alive for it to turn up again.
STATE = "CASE WHEN lease_until > NOW THEN 'running' ELSE state END"
_COLUMNS = (
    *("id", "first_id", "created_at", "state", "rule", "tool", "policy", "reason", "context", "unknown_write"),
    *("nested", "is_copy", "holder", "deliver_to", "chat"),
)
_INSERT = f"INSERT INTO policyloop_letters ({', '.join(_COLUMNS)}, lease_until) VALUES ({'?, ' * len(_COLUMNS)}"
_REPLACED = ", ".join(f"{name} = excluded.{name}" for name in (*_COLUMNS[1:], "lease_until", "deliver_at"))
_PURGED = "state = 'purged', reason = '', context = '', chat = NULL, lease_until = 0, deliver_to = NULL"


class Header(NamedTuple):
    """What the store lists of a letter or a live run, without reading its conversation."""

    id: str
    first_id: str
    created_at: float
    tool: str
    policy: str
    context: dict[str, Any]
    unknown_write: bool
    nested: bool  # it is part of something that can go on unseen: a parent run, a framework's chat, a proxy's host
    chat: str
    target_url: str | None
    state: str = "open"
    rule: str = PROCESS_DIED
    reason: str = DIED

    def values(self, holder: str, *, is_copy: bool = False) -> tuple[object, ...]:
        return (
            *(self.id, self.first_id, float(self.created_at), self.state),
            *map(escape, (self.rule, self.tool, self.policy, self.reason[:300])),
            "".join(_context_lines(self.context)),
            *map(int, (self.unknown_write, self.nested, is_copy)),
            holder,
            self.target_url and redact(self.target_url),
            escape(self.chat) if self.chat and not is_copy else None,
        )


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
    run = letter["run"]
    is_hosted = run.get("hosted") if letter["version"] == 1 else run.get("scope", "loop") != "loop"
    return bool(run.get("depth") or is_hosted or not letter["request"])


def load(read: Read, letter_id: str) -> Letter | None:
    """A stored letter or, for a run that has only its journal, the letter that its death would leave."""
    # A run that ends between our two reads has lost its journal by the second, and may have gained a letter.
    return _load(read, letter_id) or _load(read, letter_id)


def _load(read: Read, letter_id: str) -> Letter | None:
    found = read(
        "SELECT body, created_at, chat, identity FROM policyloop_letters LEFT JOIN policyloop_bodies USING (id)"
        " CROSS JOIN policyloop_format WHERE id = ? AND state <> 'purged'",
        escape(letter_id),
    )
    if not found:
        return None
    [(body, created_at, chat, identity)] = found
    if body is not None:
        try:
            return check(json.loads(body))
        except ValueError as error:
            raise StoreError(f"{letter_id} cannot be read: {error}") from None
    state = pages.of_chat(read, unescape(chat))[0] if chat else pages.of_run(read, letter_id)
    if state is None or state.run.letter_id != letter_id:
        return None  # it has ended meanwhile
    end_as_dead(state)
    letter = letter_of(state, created_at)
    letter["store"] = identity
    return letter


def insert_live(header: Header, holder: str, seconds: float) -> Statement:
    return f"{_INSERT}NOW + ?) ON CONFLICT (id) DO NOTHING", (*header.values(holder), seconds)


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
        is_paused = letter["status"] == "paused"
        self.id = letter["id"]
        self.state = "paused" if is_paused else "open"
        self.target_url = target_url
        header = Header(
            id=self.id,
            first_id=letter["first_id"],
            created_at=letter["created_at"],
            tool=letter["tool"],
            policy=str(letter["policy"].get("name", "")),
            context=letter["context"],
            unknown_write=letter["unknown_write"],
            nested=_is_nested(letter),
            chat=letter.get("chat") or "",
            target_url=self.target_url,
            state=self.state,
            rule=letter["rule"],
            reason=letter["reason"],
        )
        self._values = header.values(holder, is_copy=is_copy)

    def insert(self) -> list[Statement]:
        """A letter that is there already stays as it is."""
        is_new = "NOT EXISTS (SELECT 1 FROM policyloop_letters WHERE id = ?)"
        body = f"INSERT INTO policyloop_bodies SELECT ?, ? WHERE {is_new} ON CONFLICT (id) DO NOTHING"
        return [(body, (self.id, self._body, self.id)), (f"{_INSERT}0) ON CONFLICT (id) DO NOTHING", self._values)]

    def replace(self) -> list[Statement]:
        body = "INSERT INTO policyloop_bodies VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET body = excluded.body"
        return [
            (f"{_INSERT}0) ON CONFLICT (id) DO UPDATE SET {_REPLACED}", self._values),
            (body, (self.id, self._body)),
        ]

    def detach(self) -> list[Statement]:
        """Give a dead run's row a body, before its chat's journal goes on. Its worker, if it wakes, has lost it."""
        is_kept = "EXISTS (SELECT 1 FROM policyloop_letters WHERE id = ? AND state <> 'purged')"
        body = f"INSERT INTO policyloop_bodies SELECT ?, ? WHERE {is_kept} ON CONFLICT (id) DO NOTHING"
        release = "UPDATE policyloop_letters SET holder = 'detached', lease_until = 0 WHERE id = ?"
        release += " AND lease_until <= NOW AND state <> 'resumed'"  # whoever resumes it may have to give it back
        return [(release, (self.id,)), (body, (self.id, self._body, self.id))]


def erase(letter_id: str, *, keep_id: bool) -> list[Statement]:
    """Remove a letter. Where copies may be about, its bare id stays, so that none of them can be resumed."""
    change = f"UPDATE policyloop_letters SET {_PURGED}" if keep_id else "DELETE FROM policyloop_letters"
    body = "DELETE FROM policyloop_bodies WHERE id = ?"
    answers = "DELETE FROM policyloop_answers WHERE subject = ?"
    return [
        (f"{change} WHERE id = ?", (letter_id,)),
        (body, (letter_id,)),
        (answers, (letter_id,)),
        pages.erase(letter_id),
    ]


def erase_live(letter_id: str) -> list[Statement]:
    """Remove a run's row. If its lease has ever lapsed, copies of its letter may be about."""
    return [
        ("DELETE FROM policyloop_letters WHERE id = ? AND lapsed = 0", (letter_id,)),
        (f"UPDATE policyloop_letters SET {_PURGED} WHERE id = ?", (letter_id,)),
        pages.erase(letter_id),
    ]
