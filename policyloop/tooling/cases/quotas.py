"""Counts a case's quotas as a run would, in a store of its own that is empty but for what the case supposes."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from policyloop.loop.journal import Journal
from policyloop.loop.limiter import Limiter
from policyloop.loop.runtime import SyncRuntime, drive
from policyloop.session import Call, Share
from policyloop.store import Store, quotas
from policyloop.tooling.offline import OfflineSession


class CaseQuotas(Limiter):
    def __init__(self, session: OfflineSession, store: Store, spent: Collection[str]) -> None:
        """The `spent` quotas were used up by other runs just before the case, whatever the key."""
        super().__init__([store], session, Journal(store, session, _fail, is_leased=False), None, session.clock, _fail)
        self._runtime = SyncRuntime(session.clock)
        self._spent = spent
        self._began = session.clock.at
        self._filled: set[str] = set()

    def before_request(self) -> None:
        if self.counts_requests:
            drive(self.reserve_request(self._runtime, self._runtime.sleep))

    def begin_attempt(self, call: Call) -> bool:
        """Whether an attempt is to be made now."""
        if self._session.begin_attempt(call) and call.attempt == 1 and call.shares:
            drive(self.reserve(self._runtime, call.shares, call, with_journal=False))
        return call.status == "running"

    def commit(self, shares: list[Share], call: Call | None = None, *, with_journal: bool = False) -> None:
        for share in shares:
            if share.account.quota in self._spent and share.account.id not in self._filled:
                self._filled.add(share.account.id)
                whole = replace(share, use_id="supposed", amount=share.account.cap, spare=0)
                self.stores[0].database.batch(quotas.settle(whole, self._began))
        super().commit(shares, call)


@contextmanager
def case_quotas(session: OfflineSession, spent: Collection[str]) -> Iterator[CaseQuotas]:
    scratch = TemporaryDirectory() if session.policy.quotas else nullcontext("")  # a store opens only when it is used
    with scratch as folder, closing(Store(Path(folder, "quotas.db"))) as store:
        yield CaseQuotas(session, store, spent)


def _fail(warning: str) -> None:
    raise RuntimeError(warning)
