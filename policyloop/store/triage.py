"""Finding letters, counting them, and closing them by hand."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from policyloop.store.database import Row, Transaction, escape, unescape
from policyloop.store.errors import NoSuchLetter
from policyloop.store.letter import Letter
from policyloop.store.rows import STATE, context_line, context_of, erase
from policyloop.store.store import Store

STATES = ("open", "paused", "running", "resumed", "resolved")
GROUPS = ("rule", "tool", "policy", "state", "reason")
_SHORTEST_PREFIX = 4
_PURGE_BATCH = 100  # so that running engines get their turn


@dataclass(frozen=True)
class Filter:
    """A letter must match every field that is set, and any one of a field's values; `context` wants all its pairs."""

    id: Sequence[str] = ()
    first_id: Sequence[str] = ()
    state: Sequence[str] = ()
    rule: Sequence[str] = ()
    tool: Sequence[str] = ()
    policy: Sequence[str] = ()
    context: Sequence[tuple[str, str]] = ()
    since: float | None = None
    until: float | None = None

    def clause(self) -> tuple[str, list[object]]:
        tests = ["state <> 'purged'"]
        values: list[object] = []
        for name in ("id", "first_id", "state", "rule", "tool", "policy"):
            if wanted := getattr(self, name):
                tests.append(f"{_column(name)} IN ({', '.join('?' * len(wanted))})")
                values += map(escape, wanted)
        for key, value in self.context:
            tests.append("replace(context, ?, '') <> context")  # a substring test that both databases have
            values.append(context_line(key, value))
        for test, moment in (("created_at >= ?", self.since), ("created_at < ?", self.until)):
            if moment is not None:
                tests.append(test)
                values.append(moment)
        return " AND ".join(tests), values


class Listing(NamedTuple):
    """What is known of a letter without reading its conversation."""

    id: str
    first_id: str
    created_at: float
    state: str
    rule: str
    tool: str
    policy: str
    reason: str
    note: str
    deliver_to: str | None
    delivery_error: str
    unknown_write: bool
    nested: bool  # a sub-agent's, a framework's or the MCP proxy's
    is_copy: bool  # delivered here from another store
    context: dict[str, str]
    is_answered: bool  # a pause whose every question has an answer in the store


def _column(name: str) -> str:
    return STATE if name == "state" else name


def _listing(row: Row) -> Listing:
    values = dict(zip(Listing._fields, row, strict=True))
    for name in ("rule", "tool", "policy", "reason", "note", "delivery_error"):
        values[name] = unescape(values[name])
    for name in ("unknown_write", "nested", "is_copy", "is_answered"):
        values[name] = bool(values[name])
    values["context"] = context_of(values["context"])
    return Listing(**values)


def full_id(store: Store, typed: str) -> str:
    """The id that is `typed`, or else the only one that begins so; its `dl_` may be left out."""
    typed = typed.strip()
    if find(store, Filter(id=[typed])):
        return typed
    digits = typed.lower().removeprefix("dl_")
    select = "SELECT id FROM policyloop_letters WHERE substr(id, 1, ?) = ? AND state <> 'purged' LIMIT 3"
    prefix = escape(f"dl_{digits}")
    ids = [row[0] for row in store.database.read(select, len(prefix), prefix)]
    if not ids:
        raise NoSuchLetter(f"there is no letter {typed!r} in {store.database.name}")
    if len(digits) < _SHORTEST_PREFIX:
        raise NoSuchLetter(f"there is no letter {typed!r}: give at least {_SHORTEST_PREFIX} characters after dl_")
    if len(ids) > 1:
        raise NoSuchLetter(f"{typed!r} begins several ids, among them {' and '.join(ids)}")
    return str(ids[0])


def find(store: Store, chosen: Filter, limit: int | None = None) -> list[Listing]:
    """The matching letters, newest first."""
    where, values = chosen.clause()
    select = f"SELECT {', '.join(map(_column, Listing._fields))} FROM policyloop_letters WHERE {where}"
    tail = f"LIMIT {int(limit)}" if limit else ""
    return [_listing(row) for row in store.database.read(f"{select} ORDER BY created_at DESC {tail}", *values)]


def read(store: Store, listings: Sequence[Listing]) -> Iterator[tuple[Listing, Letter]]:
    """Whole letters, one in memory at a time. One that has gone since it was listed is left out."""
    for listing in listings:
        with suppress(NoSuchLetter):
            yield listing, store.get(listing.id)


def count(store: Store, chosen: Filter, keys: Sequence[str] = ()) -> Counter[tuple[str, ...]]:
    """Letters for each combination of the keys, which are from `GROUPS` or are `context.NAME`."""
    for key in keys:
        if key not in GROUPS and not key.startswith("context."):
            raise ValueError(f"cannot group by {key!r}: use {', '.join(GROUPS)} or context.NAME")
    columns = [_column(key) if key in GROUPS else "context" for key in keys]
    where, values = chosen.clause()
    select = f"SELECT {', '.join(['count(*)', *columns])} FROM policyloop_letters WHERE {where}"
    counts: Counter[tuple[str, ...]] = Counter()
    for number, *found in store.database.read(f"{select} GROUP BY {', '.join(columns)}" if keys else select, *values):
        counts[tuple(map(_group, keys, found))] += number
    return counts


def _group(key: str, column: str) -> str:
    if key in GROUPS:
        return unescape(column)
    start = context_line(key.removeprefix("context."), "").removesuffix("\n")
    return unescape(column.partition(start)[2].partition("\n")[0])


def resolve(store: Store, chosen: Filter, note: str = "") -> list[str]:
    """Close waiting letters, so that nobody can resume them. Returns their ids."""
    where, values = chosen.clause()
    change = "UPDATE policyloop_letters SET state = 'resolved', holder = 'resolved', note = ?"
    statement = f"{change} WHERE {STATE} IN ('open', 'paused') AND {where} RETURNING id"
    return [row[0] for row in store.database.change(statement, escape(note), *values)]


def purge(store: Store, chosen: Filter) -> int:
    """Erase letters for good, but never a running one. Returns how many."""
    where, values = chosen.clause()
    where += " AND lease_until <= NOW"

    def batch(sql: Transaction, rows: list[Row]) -> int:
        # Tested again under a lock, as a letter may have been claimed meanwhile.
        lock = "UPDATE policyloop_letters SET note = '', holder = CASE holder WHEN '' THEN '' ELSE 'purged' END"
        lock += f" WHERE id = ? AND {where} RETURNING id, holder"
        locked = [found for (letter_id,) in rows for found in sql(lock, letter_id, *values)]
        for letter_id, holder in locked:
            sql.each(erase(letter_id, keep_id=bool(holder)))
        return len(locked)

    rows = store.database.read(f"SELECT id FROM policyloop_letters WHERE {where}", *values)
    starts = range(0, len(rows), _PURGE_BATCH)
    return sum(store.database.write(partial(batch, rows=rows[start : start + _PURGE_BATCH])) for start in starts)


def undelivered(store: Store) -> dict[str, int]:
    """For each target, as it is stored, how many letters it is owed."""
    owed = "FROM policyloop_letters WHERE deliver_to IS NOT NULL AND lease_until <= NOW"
    return dict(store.database.read(f"SELECT deliver_to, count(*) {owed} GROUP BY deliver_to"))
