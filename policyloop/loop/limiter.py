"""Puts a run's calls and requests to the quotas and the breakers in the store, and tells the core of a refusal.

The statements join the journal's batch whenever that is due, so a journalled write makes no further round trip. What
the run owes afterwards (a request's real cost, a failed write's share, a breaker's news) goes with its next batch.
"""

import math
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from policyloop.core import events
from policyloop.core.accounts import Share, Shortfall
from policyloop.core.breaker import Breakers
from policyloop.core.call import Call
from policyloop.loop.clock import Clock, SystemClock
from policyloop.loop.journal import Journal
from policyloop.loop.runtime import Runtime
from policyloop.loop.session import Session, wait_in
from policyloop.policy import Breaker
from policyloop.store import LeaseLost, Store, StoreError, breakers, quotas
from policyloop.store.database import Conflict, Statement

_TRIES = 5  # for a batch that is refused, though by the time that we ask why it would fit
_AVOID_SECONDS = 30.0  # for which a store that has failed is used only where a quota needs it
_SWEEP_SECONDS = 1.0  # between a process's sweeps of a busy account
_MAX_SWEPT = 10_000

_swept: dict[tuple[str, str], float] = {}  # when, by store and account


class Refused(Exception):
    """A quota or a breaker has refused the batch. `event` makes the event for the core, given its time."""

    def __init__(self, event: Callable[[float], events.Event]) -> None:
        self.event = event


class SharedBreakers(Breakers):
    """For one run whose breakers are in the store. The engine's own hear all too, and stand in if the store fails."""

    def __init__(self, own: Breakers) -> None:
        self.own = own
        self.news: list[tuple[str, bool]] = []  # the keys of calls that have ended, and whether in an outage

    def closed_in(self, key: str, breaker: Breaker, now: float) -> float:
        return 0.0  # the store is asked just before the attempt

    def report(self, key: str, outage: bool, now: float) -> None:
        self.own.report(key, outage, now)
        self.news.append((key, outage))


class Limiter:
    """`commit` and `pay` block, and any thread may call them."""

    def __init__(
        self,
        stores: Sequence[Store],
        session: Session,
        journal: Journal,
        shared: SharedBreakers | None,
        clock: Clock,
        warn: Callable[[str], None],
    ) -> None:
        """`stores` are the run's own, and then those of the runs above it."""
        self.stores = stores
        self._session = session
        self._journal = journal
        self._breakers = shared
        self._clock = clock
        self._warn = warn
        self._lock = threading.RLock()
        self._owed: list[Share] = []  # each is to take the place of what was taken under its id
        self._avoids_store_until = -math.inf
        self._has_warned = False
        # A stored session may have taken these in another process.
        state = session.state
        begun = [call for call in state.calls.values() if call.attempt and not call.is_settled]
        self._holders = [(call, call.shares) for call in begun if call.shares]
        self._settled = state.run.spending.settled if state.run.spending else None

    @property
    def is_owed(self) -> bool:
        """Whether the store has yet to hear of something."""
        spending = self._session.state.run.spending
        if spending and spending.settled and spending.settled is not self._settled:
            return True
        if self._owed or (self._breakers and self._breakers.news):
            return True
        return bool(self._holders) and any(call.gives_back(shares) for call, shares in self._holders)

    @property
    def counts_requests(self) -> bool:
        return bool(self._session.policy.request_quotas or self._session.state.run.spending)

    def is_due_before(self, call: Call) -> bool:
        return bool(call.shares or (call.breaker_key and self._breakers)) or self.is_owed

    async def reserve_request(self, runtime: Runtime, wait: Callable[[float], Awaitable[None]]) -> None:
        """Take the next request's shares. The run may have to wait for them, or be over instead."""
        session = self._session
        while not session.is_over:
            shares, is_journalled = session.request_due(), self._journal.is_due_before_request
            if session.is_over or not (shares or is_journalled or self.is_owed):
                return
            seconds = await self.reserve(runtime, shares, None, with_journal=is_journalled)
            if not seconds:
                return
            await wait(seconds)

    async def reserve(self, runtime: Runtime, shares: list[Share], call: Call | None, *, with_journal: bool) -> float:
        """`commit`, and tell the core if that fails. Returns the seconds to wait before trying again, if any."""
        try:
            await runtime.blocking(partial(self.commit, shares, call, with_journal=with_journal))
        except Refused as refusal:
            return wait_in(self._session.record(refusal.event(self._session.now())))
        except Exception as problem:
            self._report(problem, shares, call, with_journal=with_journal)
        return 0.0

    def commit(self, shares: list[Share], call: Call | None = None, *, with_journal: bool = False) -> None:
        """Take the shares, pass the call's breaker and pay what is owed. Raises Refused, or as `Journal.save`."""
        with self._lock:
            self._collect()
            needs_store = shares or with_journal or self._owed
            if self._breakers and not needs_store and self._clock.now() < self._avoids_store_until:
                self._breakers.news.clear()
                raise StoreError("the store has failed a moment ago")
            taken: list[Share] = []
            try:
                for store in self._stores_for([*shares, *self._owed]):
                    own = [share for share in shares if self._store_of(share) is store]
                    is_ours = store is self.stores[0]
                    taken += own
                    self._commit_to(store, own, call if is_ours else None, with_journal=with_journal and is_ours)
            except Exception as problem:
                if isinstance(problem, Refused):  # or else the batch may have gone through
                    del taken[len(taken) - len(own) :]
                elif isinstance(problem, StoreError):
                    self._avoids_store_until = self._clock.now() + _AVOID_SECONDS
                self._owed += map(_nothing, taken)
                raise
            if call and shares:
                self._holders.append((call, shares))

    def _report(self, problem: Exception, shares: list[Share], call: Call | None, *, with_journal: bool) -> None:
        session = self._session
        if with_journal or not isinstance(problem, StoreError):
            self._journal.report(problem, call)
        if isinstance(problem, LeaseLost) or not isinstance(problem, StoreError) or (call and call.status != "running"):
            return
        if shares:
            reason = session.setup.scrub(f"{problem}.")
            session.record(events.QuotaUnchecked(session.now(), reason, call.id if call else ""))
        elif call and self._breakers and (breaker := self._breaker_of(call)):
            if not with_journal:  # which has warned
                self._warn_once(f"the store failed, so this engine's own breakers stand in: {problem}")
            seconds = self._breakers.own.closed_in(call.breaker_key, breaker, self._clock.now())
            if seconds:
                session.record(events.BreakerOpen(session.now(), call.id, seconds))

    def pay(self) -> None:
        """Tell the store what is owed. If it fails, the estimates stand."""
        if not self.is_owed:
            return
        try:
            self.commit([])
        except StoreError as problem:
            if any(share.amount for share in self._owed):
                self._warn_once(f"the store failed, so a quota has a request's estimate, and not its cost: {problem}")

    def _warn_once(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(text)

    def _collect(self) -> None:
        with self._session.lock:
            spending = self._session.state.run.spending
            if spending and spending.settled is not self._settled:
                self._settled = spending.settled
                self._owed += spending.settled
            holders = []
            for call, shares in self._holders:
                if call.gives_back(shares):
                    self._owed += map(_nothing, shares)
                elif not call.is_settled:
                    holders.append((call, shares))
            self._holders = holders

    def _commit_to(self, store: Store, shares: list[Share], call: Call | None, *, with_journal: bool) -> None:
        save = partial(self._journal.save, call) if with_journal else store.database.batch
        breaker = self._breaker_of(call) if call and self._breakers else None
        for _ in range(_TRIES):
            at = self._time_in(store)
            changes = self._sweeps(store, shares, at)
            changes += [(share.account.id, quotas.take(share, at)) for share in shares]
            if call and breaker:
                changes.append((call.breaker_key, [breakers.pass_through(call.breaker_key, breaker, at)]))
            try:
                self._send(store, save, changes, at)
                return
            except Conflict:
                if shares and quotas.is_taken(store.database, shares[0]):
                    return  # an earlier commit went through, and its answer was lost
            # The refusal has undone what was owed too, and uses that have left the window may still count.
            sweeps = [(share.account.id, quotas.sweep(share.account, at)) for share in shares]
            self._send(store, store.database.batch, sweeps, at)
            self._explain(store, shares, call, breaker)
        if shares:
            raise _spent([Shortfall(share.account.quota, share.account.limit, 0.0) for share in shares], call)
        raise StoreError(f"{store.database.name} keeps refusing a change that conflicts with another")

    def _send(
        self,
        store: Store,
        save: Callable[[list[Statement]], None],
        changes: list[tuple[str, list[Statement]]],
        at: float | None,
    ) -> None:
        """Each change comes with the row that it locks. All runs lock rows in one order, so none waits in a circle."""
        owed = [share for share in self._owed if self._store_of(share) is store]
        news = self._breakers.news if self._breakers and store is self.stores[0] else []
        told = list(news)
        del news[: len(told)]  # if the store fails, the engine's own breakers have it
        paying = [(share.account.id, quotas.settle(share, at)) for share in owed]
        paying += [(key, [breakers.report(key, is_outage, at)]) for key, is_outage in told]
        try:
            save([each for _, group in sorted([*paying, *changes], key=lambda pair: pair[0]) for each in group])
        except Exception as problem:
            if isinstance(problem, Conflict) or not isinstance(problem, StoreError):
                news[:0] = told
            raise
        self._owed = [share for share in self._owed if self._store_of(share) is not store]

    def _explain(self, store: Store, shares: list[Share], call: Call | None, breaker: Breaker | None) -> None:
        """Raises Refused, unless the batch would fit by now."""
        database, at = store.database, self._time_in(store)
        seconds = breakers.closed_in(database, call.breaker_key, breaker, at) if call and breaker else 0.0
        if call and seconds:
            raise Refused(partial(events.BreakerOpen, call_id=call.id, seconds=seconds))
        shortfalls = [each for share in shares if (each := quotas.shortfall(database, share, at))]
        if shortfalls:
            raise _spent(shortfalls, call)

    def _sweeps(self, store: Store, shares: list[Share], at: float | None) -> list[tuple[str, list[Statement]]]:
        """A sweep doubles the cost of a reservation. One that is left out is made up for if the batch is refused."""
        now, due = self._clock.time(), []
        if len(_swept) > _MAX_SWEPT:
            _swept.clear()
        for share in shares:
            key = store.database.name, share.account.id
            if abs(now - _swept.get(key, math.inf)) >= _SWEEP_SECONDS:
                _swept[key] = now
                due.append((share.account.id, quotas.sweep(share.account, at)))
        return due

    def _time_in(self, store: Store) -> float | None:
        """Replicas' clocks differ, so a server's own is used. SQLite's is ours, and would move within a batch."""
        if not isinstance(self._clock, SystemClock):
            return self._clock.time()
        return time.time() if store.database.file else None

    def _stores_for(self, shares: list[Share]) -> list[Store]:
        """The run's own comes last, so that its journal never shows a share that another store then refuses."""
        others = dict.fromkeys(self._store_of(share) for share in shares)
        return [*(store for store in others if store is not self.stores[0]), self.stores[0]]

    def _store_of(self, share: Share) -> Store:
        return self.stores[share.account.levels_up]

    def _breaker_of(self, call: Call) -> Breaker | None:
        return self._session.setup.policy_of(call.tool).breaker if call.breaker_key else None


def _nothing(share: Share) -> Share:
    return Share(share.account, share.use_id, 0)


def _spent(shortfalls: list[Shortfall], call: Call | None) -> Refused:
    return Refused(partial(events.QuotaSpent, shortfalls=shortfalls, call_id=call.id if call else ""))
