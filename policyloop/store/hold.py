"""A run's hold on the store: its claim on the letter it resumes, and its checkpoint."""

import secrets
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from policyloop.store.database import Database, Transaction
from policyloop.store.errors import AlreadyResumed, LeaseLost, StoreError, WrongStore
from policyloop.store.letter import PROCESS_DIED, Letter
from policyloop.store.rows import STATE, Prepared, erase, load

_WAITING = "state IN ('open', 'paused')"
_RENEW = (
    "UPDATE policyloop_letters SET lease_until = NOW + ?,"
    " lapsed = CASE WHEN lease_until > 0 AND lease_until <= NOW THEN 1 ELSE lapsed END"
    f" WHERE id = ? AND holder = ? AND {_WAITING}"
)
_WHY_NOT = {"running": "is being resumed by another worker", "resolved": "was marked as resolved"}

# The letters being redriven here, with the store that each was read from. A claim elsewhere would exclude nobody.
redriven_from: dict[str, Database] = {}


class Hold:
    """Holds one row at a time: the claimed letter, until the first checkpoint takes its place."""

    def __init__(self, database: Database, lease: float, heart: "Heart", deliver: Callable[[str | None], None]) -> None:
        if not lease > 0:
            raise ValueError("a lease must be longer than zero seconds")
        self.lease = float(lease)
        self._database = database
        self._heart = heart
        self._deliver = deliver
        self._name = secrets.token_hex(12)
        self._claimed: str | None = None
        self._checkpoint: str | None = None

    def claim(self, letter: Letter) -> None:
        """Take a letter or a paused state for resuming, or raise AlreadyResumed."""
        prepared = Prepared(letter)
        source = redriven_from.get(prepared.id)
        if source and source.identity() != self._database.identity():
            raise WrongStore(f"the letters are in {source.name}, but the app's engine uses {self._database.name}")

        def take(sql: Transaction) -> None:
            prepared.save(sql)
            if not sql(
                "UPDATE policyloop_letters SET holder = ?, lease_until = NOW + ?"
                f" WHERE id = ? AND {_WAITING} AND (lease_until <= NOW OR holder = ?) RETURNING id",
                *(self._name, self.lease, prepared.id, self._name),
            ):
                [(state,)] = sql(f"SELECT {STATE} FROM policyloop_letters WHERE id = ?", prepared.id)
                raise AlreadyResumed(f"{prepared.id} {_WHY_NOT.get(state, 'was resumed already')}")
            # A run that was taken for dead may have gone on since this copy was made.
            stored = load(sql, prepared.id) if letter["rule"] == PROCESS_DIED else None
            if stored and (stored["run"], len(stored["messages"])) != (letter["run"], len(letter["messages"])):
                raise AlreadyResumed(f"the store has a later checkpoint of {prepared.id}: resume that one")

        self._database.write(take)
        self._claimed = prepared.id
        self._heart.add(self)

    def checkpoint(self, letter: Letter, target_url: str | None) -> None:
        """Save the run's state, to turn up as a letter if the lease lapses. Raises LeaseLost after a takeover."""
        prepared = Prepared(letter, target_url, self._name)

        def save(sql: Transaction) -> None:
            self._retire_claim(sql)
            self._fence(sql, prepared.id)
            prepared.save(sql, replace=True)
            sql(_RENEW, self.lease, prepared.id, self._name)

        is_first = self._checkpoint is None
        self._checkpoint = prepared.id  # already, as a commit that seems to fail may have gone through
        self._heart.add(self)
        self._database.write(save)
        self._claimed = None
        if is_first:
            self._deliver(prepared.target_url)  # the living deliver the checkpoints of the dead

    def finish(self, letter: Letter | None, target_url: str | None = None) -> None:
        """Drop the checkpoint, mark the claimed letter as resumed and store the final letter, all or nothing."""

        def end(sql: Transaction) -> None:
            self._retire_claim(sql)
            if self._checkpoint:
                erase(sql, self._checkpoint, keep_id=self._fence(sql, self._checkpoint))
            if prepared:
                prepared.save(sql, replace=prepared.id == self._checkpoint)

        try:
            prepared = Prepared(letter, target_url, self._name) if letter else None
            if prepared or self._claimed or self._checkpoint:
                self._database.write(end)
        finally:
            self._heart.remove(self)
        self._claimed = self._checkpoint = None
        if prepared:
            self._deliver(prepared.target_url)

    def release(self) -> None:
        """Give a claim back untouched. After a checkpoint, it is the checkpoint that turns up."""
        self._heart.remove(self)
        for held in filter(None, (self._claimed, self._checkpoint)):
            free = "UPDATE policyloop_letters SET lease_until = 0, holder = '' WHERE id = ? AND holder = ?"
            self._database.change(f"{free} AND {_WAITING}", held, self._name)
        self._claimed = self._checkpoint = None

    def renew(self, sql: Transaction) -> None:
        for held in filter(None, (self._claimed, self._checkpoint)):
            sql(f"{_RENEW} AND lease_until > 0", self.lease, held, self._name)

    def _fence(self, sql: Transaction, held: str) -> bool:
        """Lock the row and make sure that it is still ours. Returns whether its lease has ever lapsed."""
        sql(_RENEW, self.lease, held, self._name)
        rows = sql("SELECT holder, lapsed FROM policyloop_letters WHERE id = ?", held)
        if rows and rows[0][0] != self._name:
            raise LeaseLost(f"the lease on {held} lapsed, and the run was taken over")
        return bool(rows and rows[0][1])

    def _retire_claim(self, sql: Transaction) -> None:
        if self._claimed:
            self._fence(sql, self._claimed)
            sql("UPDATE policyloop_letters SET state = 'resumed', lease_until = 0 WHERE id = ?", self._claimed)


class Heart:
    """The one thread that renews a store's leases. It ends when no hold is left; a forgotten hold lapses."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._due: weakref.WeakKeyDictionary[Hold, float] = weakref.WeakKeyDictionary()
        self._changed = threading.Condition()
        self._beating = False

    def add(self, hold: Hold) -> None:
        with self._changed:
            self._due.setdefault(hold, time.monotonic() + hold.lease / 4)
            self._changed.notify()
            if not self._beating:
                threading.Thread(target=self._beat, name="policyloop-leases", daemon=True).start()
                self._beating = True

    def remove(self, hold: Hold) -> None:
        with self._changed:
            self._due.pop(hold, None)

    def _beat(self) -> None:
        while True:
            with self._changed:
                if not self._due:
                    self._beating = False
                    return
                wait = min(self._due.values(), default=0) - time.monotonic()
                if wait > 0:
                    self._changed.wait(wait)
                    continue
            self._renew_all()

    def _renew_all(self) -> None:
        with self._changed:
            holds = list(self._due)
            self._due.update({hold: time.monotonic() + hold.lease / 4 for hold in holds})
        for hold in holds:
            with suppress(StoreError):  # the next beat tries again, and the fence keeps a lapse safe
                self._database.write(hold.renew)
