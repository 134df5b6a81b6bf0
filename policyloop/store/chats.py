"""Stored chats: reading one for its next message, listing them, and erasing them."""

import warnings
from collections.abc import Collection, Iterator
from typing import NamedTuple

from policyloop.checks.content import sendable
from policyloop.core.apply import apply
from policyloop.core.events import RunStarted
from policyloop.core.serialiser import decode_page
from policyloop.core.state import State
from policyloop.store import pages, rows
from policyloop.store.database import NOT_WIPED, Database, Transaction, escape, unescape
from policyloop.store.errors import chat_busy

MAX_NAME_CHARS = 200


class Loaded(NamedTuple):
    state: State | None  # None for a chat with no message yet
    next_page: int
    pages_since_snapshot: int
    is_busy: bool  # a live process is running a message
    died_at: float | None  # when its last run was last saved, if that run's process has died


def check_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME_CHARS:
        raise ValueError(f"a chat's id must be text of 1 to {MAX_NAME_CHARS} characters, not {name!r:.80}")
    if sendable(name) != name:
        raise ValueError(f"a chat's id must be valid Unicode, not {name!r}")
    return str.__str__(name)  # which makes a subclass plain


def load(database: Database, name: str) -> Loaded:
    # The pages come first. A run that begins or ends after they were read has added one, so our own is then refused.
    state, next_page, since_snapshot = pages.of_chat(database.read, name)
    if state is None:
        return Loaded(None, 0, 0, False, None)
    found = database.read(
        "SELECT lease_until > NOW, created_at, EXISTS (SELECT 1 FROM policyloop_bodies b WHERE b.id = l.id)"
        " FROM policyloop_letters l WHERE id = ? AND state <> 'purged'",
        state.run.letter_id,
    )
    is_busy, saved_at, has_body = found[0] if found else (False, None, True)
    # A dead run has a body too, if someone began to take it over and was undone.
    has_ended = has_body and state.run.is_over
    return Loaded(state, next_page, since_snapshot, bool(is_busy), None if has_ended or is_busy else saved_at)


def runs(database: Database, name: str) -> Iterator[State]:
    """The chat's state at the end of each run. It is one object, which goes on changing."""
    state = None
    for body in pages.all_of_chat(database.read, name):
        page = decode_page(body)
        state = page.state or state
        if state:
            for event, changes in page.entries:
                if isinstance(event, RunStarted) and state.run.id:
                    yield state
                apply(state, event, changes)
    if state:
        yield state


def names(database: Database) -> list[str]:
    """The stored chats, oldest first."""
    return [unescape(name) for (name,) in database.read("SELECT name FROM policyloop_chats ORDER BY updated_at")]


def idle(database: Database, since: float, spared: Collection[str]) -> list[str]:
    """The chats that have had no message since, but for those that are running or have a letter in a `spared` state."""
    states = ["running", *spared]
    waiting = f"SELECT 1 FROM policyloop_letters WHERE chat = name AND {rows.STATE} IN ({', '.join('?' * len(states))})"
    select = f"SELECT name FROM policyloop_chats WHERE updated_at < ? AND NOT EXISTS ({waiting})"
    select += " AND NOT EXISTS (SELECT 1 FROM policyloop_tasks WHERE chat = name AND state = 'due')"
    return [unescape(name) for (name,) in database.read(select, since, *states)]


def has_letters(database: Database, name: str) -> bool:
    return bool(database.read("SELECT 1 FROM policyloop_letters WHERE chat = ? AND state <> 'purged'", escape(name)))


def delete(database: Database, name: str, *, idle_since: float | None = None) -> bool:
    """Erase a chat, its tasks and its letters, but for an open one with an unknown write. Returns whether it did.

    With `idle_since` a chat is spared that has had a message since, and the files are not wiped: a sweep of many
    chats does that once.
    """
    column = escape(name)

    def erase(sql: Transaction) -> bool:
        found = sql("UPDATE policyloop_chats SET snapshot = snapshot WHERE name = ? RETURNING updated_at", column)
        letters = sql(f"SELECT id, {rows.STATE}, unknown_write FROM policyloop_letters WHERE chat = ?", column)
        states = {state for _, state, _ in letters}
        if idle_since is not None and (not found or found[0][0] >= idle_since or "running" in states):
            return False
        if "running" in states:
            raise chat_busy(name)
        for letter_id, state, unknown_write in letters:
            letter = rows.load(sql, letter_id) if state == "open" and unknown_write else None
            if letter:  # someone must still look into it
                letter["chat"] = None
                sql.each(rows.Prepared(letter, holder="detached").replace())
            else:
                sql("UPDATE policyloop_letters SET holder = 'purged' WHERE id = ?", letter_id)
                sql.each(rows.erase(letter_id, keep_id=True))
        sql.each([pages.erase(pages.journal_of(name)), ("DELETE FROM policyloop_chats WHERE name = ?", (column,))])
        sql("DELETE FROM policyloop_tasks WHERE chat = ? AND (state <> 'due' OR ?)", column, idle_since is None)
        return bool(found)

    was_there = database.write(erase)
    if idle_since is None and not database.wipe():
        warnings.warn(NOT_WIPED.format(database.name), RuntimeWarning, 3)
    return was_there
