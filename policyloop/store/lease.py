"""A run's lease in the store: on the letter that it resumes, and then on its own row and journal.

Each save is one batch of statements, and so one round trip. What must not happen is made to break a constraint, which
undoes the whole batch. Only then is the store asked why.
"""

import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from policyloop.store import pages, rows
from policyloop.store.database import Conflict, Database, Statement, Transaction, escape
from policyloop.store.errors import AlreadyResumed, ChatBusy, LeaseLost, StoreError, WrongStore, chat_busy
from policyloop.store.letter import PROCESS_DIED, Letter
from policyloop.store.rows import STATE, Header, Prepared

_WAITING = "state IN ('open', 'paused')"
_RENEWED = "lease_until = NOW + ?, lapsed = CASE WHEN lease_until > 0 AND lease_until <= NOW THEN 1 ELSE lapsed END"
_OURS = f"WHERE id = ? AND holder = ? AND {_WAITING}"
_RENEW = f"UPDATE policyloop_letters SET {_RENEWED} {_OURS}"
# Locks the row and renews its lease. If the row is someone else's, its holder becomes NULL, which breaks a constraint.
_FENCED = f"UPDATE policyloop_letters SET holder = CASE WHEN holder = ? THEN holder END, {_RENEWED}"
_OURS_OR_TAKEN = f"WHERE id = ? AND (holder <> ? OR {_WAITING})"
_FENCE = f"{_FENCED} {_OURS_OR_TAKEN}"
_UPDATE = f"{_FENCED}, created_at = ?, tool = ?, unknown_write = ? {_OURS_OR_TAKEN}"
_TAKEN = "SELECT 1 FROM policyloop_letters WHERE id = ? AND holder <> ?"
_TOUCH_CHAT = (
    "INSERT INTO policyloop_chats (name, updated_at) VALUES (?, NOW)"
    " ON CONFLICT (name) DO UPDATE SET updated_at = excluded.updated_at"
)
_WHY_NOT = {"running": "is being resumed by another worker", "resolved": "was marked as resolved"}
_ADOPT = "resume it there or, if that store is gone or nobody resumes there, pass adopt=True"


class Redriven(NamedTuple):
    database: Database  # that the letter was read from. A claim elsewhere would exclude nobody
    adopts: bool


redriven: dict[str, Redriven] = {}  # the letters being redriven in this process


class Lease:
    def __init__(
        self, database: Database, seconds: float, renewer: "Renewer", deliver: Callable[[str | None], None]
    ) -> None:
        if not seconds > 0:
            raise ValueError("a lease must be longer than zero seconds")
        self.seconds = float(seconds)
        self.database = database
        self.lock = threading.RLock()  # held while a page is made and saved, so that pages keep their order
        self.next_page = 0
        self._renewer = renewer
        self._deliver = deliver
        self._name = secrets.token_hex(8)
        self._claimed: str | None = None  # the letter that is resumed, until the run's own row takes its place
        self._claim: tuple[str, str] | None = None  # its id and its state, in case the run never begins
        self._row: str | None = None
        self._has_row = False  # for certain: a commit that seemed to fail may have gone through
        self._chat = ""
        self._first_page = 0
        self._unsent: list[bytes] = []
        self._finish_again: Callable[[], None] | None = None  # if the store failed at the end of the run

    def continue_chat(self, chat: str, next_page: int, first_page: bytes | None) -> None:
        """Add to a stored chat's journal, and not to one of the run's own. A new chat needs its `first_page`."""
        self._chat = chat
        self._unsent = [first_page] if first_page else []
        self.next_page = self._first_page = next_page

    def pages_after(self, page: bytes | None) -> int:
        """How many pages the journal will have once this one is saved."""
        return self.next_page + len(self._unsent) + (page is not None)

    def claim(self, letter: Letter, *, adopt: bool = False) -> None:
        """Take a letter or a paused state for resuming, or raise AlreadyResumed or WrongStore."""
        source = redriven.get(letter["id"])
        if source and source.database.identity() != self.database.identity():
            raise WrongStore(
                f"the letters are in {source.database.name}, but the app's engine uses {self.database.name}"
            )
        adopt = adopt or bool(source and source.adopts)
        if not adopt and letter.get("store") not in (None, self.database.identity()):
            raise WrongStore(f"{letter['id']} belongs to another store than {self.database.name}: {_ADOPT}")
        prepared = Prepared(letter)

        def take(sql: Transaction) -> None:
            sql.each(prepared.insert())
            taken = sql(
                "UPDATE policyloop_letters SET holder = ?, lease_until = NOW + ?"
                f" WHERE id = ? AND {_WAITING} AND (lease_until <= NOW OR holder = ?) RETURNING created_at, is_copy",
                *(self._name, self.seconds, prepared.id, self._name),
            )
            if not taken:
                [(state,)] = sql(f"SELECT {STATE} FROM policyloop_letters WHERE id = ?", prepared.id)
                raise AlreadyResumed(f"{prepared.id} {_WHY_NOT.get(state, 'was resumed already')}")
            [(created_at, is_copy)] = taken
            if is_copy and not adopt:
                raise WrongStore(f"{prepared.id} is a copy of a letter in another store: {_ADOPT}")
            # A run that was taken for dead can go on, and one that completes with an unknown write stays a letter.
            if created_at - letter["created_at"] > (0 if letter["rule"] == PROCESS_DIED else 0.001):
                raise AlreadyResumed(f"the store has a later state of {prepared.id}: resume that one")

        self.database.write(take)
        self._claimed = prepared.id
        self._claim = prepared.id, prepared.state
        self._renewer.add(self)

    def save(
        self, page: bytes | None, header: Header | None, more: Sequence[Statement] = (), *, durable: bool = False
    ) -> None:
        """Add a page. With a `header` the run has a row, which turns up as a letter if the lease lapses.

        Raises LeaseLost or ChatBusy if someone else has the run or the chat, and Conflict if one of `more` is refused.
        """
        is_new = header is not None and not self._has_row
        statements = self._retire_claim() if header else []
        if header:
            self._row = header.id
            self._renewer.add(self)
            if is_new:
                statements.append(rows.insert_live(header, self._name, self.seconds))
            changes = (header.created_at, escape(header.tool), int(header.unknown_write))
            statements.append((_UPDATE, (self._name, self.seconds, *changes, header.id, self._name)))
        self._commit(statements, page, more, durable, touches=not self._has_row)
        if header:
            self._has_row = True
            self._claimed = None
            if is_new:
                self._deliver(header.target_url)  # so that this process delivers the letters of those that have died

    def finish(
        self,
        letter: Letter | None,
        target_url: str | None = None,
        page: bytes | None = None,
        more: Sequence[Statement] = (),
        *,
        durable: bool = True,
    ) -> None:
        """Drop the run's row, mark the claimed letter as resumed and store the final letter, all or nothing."""
        self._finish(Prepared(letter, target_url, self._name) if letter else None, page, more, durable)

    def _finish(self, prepared: Prepared | None, page: bytes | None, more: Sequence[Statement], durable: bool) -> None:
        self._finish_again = None
        statements = self._retire_claim()
        if self._row:
            statements += [self._fence(self._row), *rows.erase_live(self._row)]
        if not self._chat:
            self._unsent = []
        try:
            saving = prepared.replace() if prepared else []
            self._commit(statements, page, [*saving, *more], durable, touches=True)
        except (StoreError, ChatBusy) as error:
            # A row that stays would turn up as a letter that knows less than this run did.
            is_left_open = self._row or self._claimed or not (prepared or self._chat)
            if is_left_open and not isinstance(error, LeaseLost | ChatBusy):
                self._finish_again = partial(self._finish, prepared, None, more, durable)
                self._renewer.keep(self)
            else:
                self._renewer.remove(self)
            raise
        self._renewer.remove(self)
        self._claimed = self._row = None
        self._has_row = False
        if not self._chat:
            self.next_page = 0
        if prepared:
            self._deliver(prepared.target_url)

    def undo(self) -> None:
        """For a run that never began: leave the store as it was found."""
        self._renewer.remove(self)
        statements: list[Statement] = []
        if self._row:
            statements += [self._fence(self._row), *rows.erase_live(self._row)]
        if self._chat:
            statements.append(pages.take_back(pages.journal_of(self._chat), self._first_page, self._name))
        if self._claim:
            held, state = self._claim
            free = "UPDATE policyloop_letters SET lease_until = 0, holder = '', state = ? WHERE id = ? AND holder = ?"
            statements.append((free, (state, held, self._name)))
        with suppress(Conflict):
            self.database.batch(statements)

    def renew(self) -> None:
        if self._finish_again:
            self._try_finishing()
            return
        held = filter(None, (self._claimed, self._row))
        self.database.batch([(f"{_RENEW} AND lease_until > 0", (self.seconds, each, self._name)) for each in held])

    def _try_finishing(self) -> None:
        with self.lock:
            if self._finish_again:  # unless another thread has just done it
                self._finish_again()

    def confirm(self) -> None:
        """Renew the lease now, or raise LeaseLost."""
        held = filter(None, (self._claimed, self._row))
        try:
            self.database.batch([self._fence(each) for each in held])
        except Conflict:
            self._explain(is_page_taken=False)
            raise

    def _fence(self, held: str) -> Statement:
        return _FENCE, (self._name, self.seconds, held, self._name)

    def _retire_claim(self) -> list[Statement]:
        if not self._claimed:
            return []
        retire = "UPDATE policyloop_letters SET state = 'resumed', lease_until = 0 WHERE id = ?"
        return [self._fence(self._claimed), (retire, (self._claimed,))]

    def _commit(
        self, first: list[Statement], page: bytes | None, more: Sequence[Statement], durable: bool, *, touches: bool
    ) -> None:
        if page is not None:
            self._unsent.append(page)  # it stays there until it is saved, since a journal can have no gap
        journal = pages.journal_of(self._chat) if self._chat else self._row or ""
        touch: list[Statement] = []
        if self._chat and self._unsent and touches:
            touch.append((_TOUCH_CHAT, (escape(self._chat),)))
        if touch and self.next_page:  # the chat may have been deleted since it was read
            touch.append(pages.requires(journal, self.next_page - 1))
        while True:
            adding = [pages.add(journal, self.next_page + n, self._name, body) for n, body in enumerate(self._unsent)]
            try:
                self.database.batch([*first, *touch, *adding, *more], durable=durable)
            except Conflict:
                holder = pages.holder_of(self.database.read, journal, self.next_page) if self._unsent else None
                if holder != self._name:
                    self._explain(is_page_taken=holder is not None)
                    raise
                # An earlier commit went through, and its answer was lost.
                self.next_page += 1
                del self._unsent[0]
                if self._unsent:
                    continue
            self.next_page += len(self._unsent)
            self._unsent = []
            return

    def _explain(self, *, is_page_taken: bool) -> None:
        for held in filter(None, (self._claimed, self._row)):
            if self.database.read(_TAKEN, held, self._name):
                raise LeaseLost(f"the lease on {held} lapsed, and the run was taken over")
        if is_page_taken and self._has_row:
            raise LeaseLost(f"the lease on the chat {self._chat!r} lapsed, and it was taken over")
        if is_page_taken:
            raise chat_busy(self._chat)
        if self._chat and pages.next_number(self.database.read, self._chat) < self.next_page:
            raise ChatBusy(f"the chat {self._chat!r} was deleted meanwhile: try again, to begin it anew")


class Renewer:
    """The one thread that renews a store's leases. It ends when none is left. A lease that is forgotten lapses."""

    def __init__(self) -> None:
        self._due: weakref.WeakKeyDictionary[Lease, float] = weakref.WeakKeyDictionary()
        self._kept: set[Lease] = set()
        self._changed = threading.Condition()
        self._wakes_at: float | None = None  # None while there is no thread

    def add(self, lease: Lease) -> None:
        with self._changed:
            due = self._due[lease] = time.monotonic() + lease.seconds / 4
            if self._wakes_at is None:
                with suppress(RuntimeError):  # no thread can start. Each save renews the lease too
                    threading.Thread(target=self._work, name="policyloop-leases", daemon=True).start()
                    self._wakes_at = due
            elif due < self._wakes_at:
                self._changed.notify()

    def keep(self, lease: Lease) -> None:
        """Go on with a lease that nobody else refers to."""
        self._kept.add(lease)
        self.add(lease)

    def renew_kept(self) -> None:
        _renew(list(self._kept))

    def remove(self, lease: Lease) -> None:
        with self._changed:
            self._due.pop(lease, None)
            self._kept.discard(lease)

    def _work(self) -> None:
        while True:
            with self._changed:
                now = time.monotonic()
                wakes_at = min(self._due.values(), default=self._wakes_at or now)
                if wakes_at > now:
                    self._wakes_at = wakes_at
                    self._changed.wait(wakes_at - now)
                    continue
                if not self._due:
                    self._wakes_at = None
                    return
            self._renew_due()

    def _renew_due(self) -> None:
        now = time.monotonic()
        with self._changed:
            leases = [lease for lease, due in self._due.items() if due <= now]
            self._due.update({lease: now + lease.seconds / 4 for lease in leases})
        _renew(leases)


def _renew(leases: list[Lease]) -> None:
    for lease in leases:
        with suppress(StoreError, ChatBusy):  # the next round tries again, and the fence keeps a lapse safe
            lease.renew()
