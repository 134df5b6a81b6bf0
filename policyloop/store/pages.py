"""Journals as rows. A journal is a list of pages, and each is added once, under the next number."""

from collections.abc import Callable, Iterator

from policyloop.core.serialiser import fold
from policyloop.core.state import State
from policyloop.store.database import Row, Statement, escape
from policyloop.store.errors import StoreError

Read = Callable[..., list[Row]]

MAX_BYTES = 256 * 2**20
_SNAPSHOT = -1


def journal_of(chat: str) -> str:
    """A stored chat's journal. Any other run's has the id of its letter."""
    return f"chat {escape(chat)}"


def add(journal: str, number: int, holder: str, body: bytes) -> Statement:
    """It breaks the primary key if someone else has added this page. So a journal has one writer at a time."""
    if len(body) > MAX_BYTES:
        raise StoreError(f"the run cannot be stored: one step of it is over {MAX_BYTES // 2**20} MiB")
    return "INSERT INTO policyloop_pages VALUES (?, ?, ?, ?)", (journal, number, holder, body)


def requires(journal: str, number: int) -> Statement:
    """It breaks a constraint if the journal lacks this page, as it does once it has been erased."""
    is_missing = "NOT EXISTS (SELECT 1 FROM policyloop_pages WHERE journal = ? AND number = ?)"
    return f"INSERT INTO policyloop_pages (journal) SELECT '' WHERE {is_missing}", (journal, number)


def erase(journal: str) -> Statement:
    return "DELETE FROM policyloop_pages WHERE journal = ?", (journal,)


def erase_before(chat: str, number: int) -> Statement:
    return "DELETE FROM policyloop_pages WHERE journal = ? AND number >= 0 AND number < ?", (journal_of(chat), number)


def take_back(journal: str, start: int, holder: str) -> Statement:
    return "DELETE FROM policyloop_pages WHERE journal = ? AND number >= ? AND holder = ?", (journal, start, holder)


def snapshot(chat: str, before: int, body: bytes) -> list[Statement]:
    upsert = "INSERT INTO policyloop_pages VALUES (?, ?, '', ?)"
    upsert += " ON CONFLICT (journal, number) DO UPDATE SET body = excluded.body"
    return [
        (upsert, (journal_of(chat), _SNAPSHOT, body)),
        ("UPDATE policyloop_chats SET snapshot = ? WHERE name = ?", (before, escape(chat))),
    ]


def holder_of(read: Read, journal: str, number: int) -> str | None:
    rows = read("SELECT holder FROM policyloop_pages WHERE journal = ? AND number = ?", journal, number)
    return rows[0][0] if rows else None


def next_number(read: Read, chat: str) -> int:
    [(last,)] = read("SELECT max(number) FROM policyloop_pages WHERE journal = ?", journal_of(chat))
    return 0 if last is None else int(last) + 1


def of_run(read: Read, letter_id: str) -> State | None:
    rows = read("SELECT body FROM policyloop_pages WHERE journal = ? ORDER BY number", escape(letter_id))
    return _folded([body for (body,) in rows], letter_id)


def of_chat(read: Read, chat: str) -> tuple[State | None, int, int]:
    """A stored chat's state, the number of its next page, and how many pages have come since its snapshot."""
    # One statement, so that a new snapshot cannot come between the two halves.
    start = "(SELECT snapshot FROM policyloop_chats WHERE name = ?)"
    rows = read(
        f"SELECT number, {start}, body FROM policyloop_pages WHERE journal = ? AND number = {_SNAPSHOT}"
        f" UNION ALL SELECT number, number + 1, body FROM policyloop_pages WHERE journal = ? AND number >= {start}",
        *(escape(chat), journal_of(chat), journal_of(chat), escape(chat)),
    )
    rows.sort(key=lambda row: row[0])
    state = _folded([body for _, _, body in rows], f"the chat {chat!r}")
    return state, rows[-1][1] if rows else 0, sum(number != _SNAPSHOT for number, _, _ in rows)


def all_of_chat(read: Read, chat: str) -> Iterator[bytes]:
    """Every page, from the first. They are read a few at a time."""
    select = "SELECT number, body FROM policyloop_pages WHERE journal = ? AND number >= ? ORDER BY number LIMIT 200"
    start = 0
    while rows := read(select, journal_of(chat), start):
        yield from (body for _, body in rows)
        start = rows[-1][0] + 1


def _folded(bodies: list[bytes], name: str) -> State | None:
    state = None
    try:
        for body in bodies:
            state = fold(state, body)
    except (ValueError, KeyError) as error:
        raise StoreError(f"the journal of {name} cannot be read: {error}") from None
    return state
