"""Keeps a session in the store: its journal as it goes, its claims on writes, and the letter that it leaves.

The methods that use the store block, and any thread may call them. They raise what went wrong, and `report` tells the
core of it afterwards.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from policyloop.core import events
from policyloop.core.call import Call
from policyloop.core.memory import Claim
from policyloop.core.serialiser import encode_entries, encode_state
from policyloop.loop.session import Session
from policyloop.store import Lease, LeaseLost, Letter, Store, StoreError, chats, claims, deliver_now, pages
from policyloop.store.database import Conflict, Statement
from policyloop.store.letter import HANDED_OVER
from policyloop.store.rows import Header, Prepared
from policyloop.store.triage import Filter, find, resolve
from policyloop.store.view import end_as_dead, has_unknown_write, letter_of

# A stored chat gets a new snapshot once this many pages, or this share of them, have come since the last.
_PAGES_BETWEEN_SNAPSHOTS = 16
_SHARE_BETWEEN_SNAPSHOTS = 1 / 32
# A process that is behind learns of it when its page is taken, so the latest pages stay even under a snapshot.
_PAGES_KEPT = 128


class TwinWrite(Exception):
    """Another branch of the chat has claimed the write."""

    def __init__(self, twin: claims.Twin) -> None:
        self.twin = twin


class Superseded(NamedTuple):
    """The letter or pause that a run goes on from, with a new message."""

    letter_id: str
    first_id: str
    has_own_doubts: bool = True  # False if each of its unknown writes has an earlier letter


class Journal:
    def __init__(self, store: Store, session: Session, warn: Callable[[str], None], *, is_leased: bool = True) -> None:
        """A run that `is_leased` leaves a letter if its process dies. Otherwise its host outlives the process."""
        self.superseded: Superseded | None = None
        self.keeps_claims = False  # other states of this chat exist, so its claims outlast the run
        self._store = store
        self._session = session
        self._warn = warn
        self._is_leased = is_leased
        self._lease: Lease | None = None
        self._is_open = False  # it has been saved, so each later step is too
        self._is_required = session.policy.recovery.checkpoints is True  # no write runs unless it is saved first
        self._has_failed = False
        self._claims: list[tuple[Call, Claim]] = []  # of the writes whose end the store has not heard of
        self._once: list[Statement] = []  # to go with the next save
        self._snapshot_page = 0  # the first page after a stored chat's snapshot
        self._shortened_at = 0
        self._has_claimed_letter = False
        self._held_at = math.inf  # when the store was last asked, and found the run to be ours

    @property
    def is_in_use(self) -> bool:
        return self._lease is not None

    @property
    def is_open(self) -> bool:
        """Whether there is anything to `discard`."""
        return self._is_open

    def is_latest(self) -> bool:
        """Whether nobody else has added to the stored chat since it was read."""
        lease = self._leased()
        return pages.next_number(lease.database.read, self._session.state.name) == lease.next_page

    def shorten(self) -> None:
        """For a stored chat that nobody replays: now and then, put a snapshot in the place of its old pages."""
        lease, state = self._leased(), self._session.state
        if lease.next_page // _PAGES_KEPT == self._shortened_at // _PAGES_KEPT:
            return
        self._shortened_at = self._snapshot_page = lease.next_page
        snapshot = pages.snapshot(state.name, lease.next_page, encode_state(state))
        lease.database.batch([*snapshot, pages.erase_before(state.name, lease.next_page - _PAGES_KEPT)])

    # Beginning.

    def continue_chat(self, loaded: chats.Loaded) -> None:
        """Add to a stored chat. If its last run's process has died, that run is ended first."""
        state, lease = self._session.state, self._leased()
        lease.continue_chat(state.name, loaded.next_page, None if loaded.state else encode_state(state))
        self._snapshot_page = loaded.next_page - loaded.pages_since_snapshot
        self._shortened_at = loaded.next_page
        self._is_open = self._is_required = self.keeps_claims = True
        self._session.unsaved = []
        if loaded.died_at is not None:
            self._session.unsaved.append(end_as_dead(state))
            self._once += Prepared(self._letter(loaded.died_at)).detach()
        # A stepwise session may have taken these in another process.
        begun = [call for call in state.calls.values() if call.attempt and not call.is_settled]
        self._claims = [(call, call.claim) for call in begun if call.claim]

    def keep_unknown_writes(self) -> None:
        """For a stored chat's run that the next message has ended: store its letter with the next save, if needed."""
        state = self._session.state
        if state.memory.to_check:
            self._once += Prepared(self._letter(time.time()), self._session.policy.targets.get(state.target)).insert()

    def will_supersede(self) -> None:
        """The chat is about to get its next message."""
        state = self._session.state
        if state.questions or state.target:
            self.superseded = Superseded(state.letter_id, state.run.first_letter_id, bool(state.memory.to_check))

    def _letter(self, created_at: float) -> Letter:
        letter = letter_of(self._session.state, created_at)
        letter["store"] = self._leased().database.identity()
        return letter

    def claim(self, letter: Letter, *, adopt: bool) -> None:
        """Take the letter that this run resumes. Had the run died unsaved, it could be resumed again."""
        self._leased().claim(letter, adopt=adopt)
        self._has_claimed_letter = True
        self._is_required = self.keeps_claims = True

    def try_again(self) -> None:
        """For a session with many runs and no lease: use a store that has failed, as the policy now says."""
        self._has_failed = False
        self._is_required = self._session.policy.recovery.checkpoints is True

    # Going on.

    @property
    def is_due_before_request(self) -> bool:
        if self._has_failed or self._session.state.run.told_to_stop:
            return False
        if not self._is_open:
            return self._is_leased and self._session.policy.recovery.checkpoints is True
        return bool(self._session.unsaved)

    def is_due_before(self, call: Call) -> bool:
        if call.effect == "read" or self._has_failed:
            return False
        if self._is_required:
            return True
        return self._session.policy.recovery.checkpoints is not False and (self._is_leased or call.claim is not None)

    @property
    def has_claims_to_end(self) -> bool:
        return not self._has_failed and any(call.is_settled or call.claim is None for call, _ in self._claims)

    def save(self, before: Call | None = None, last: Sequence[Statement] = ()) -> None:
        """Save all that is new, and claim the write that is about to run. Raises Conflict if `last` is refused."""
        session, lease = self._session, self._leased()
        state, asked_at = session.state, session.now()
        with lease.lock:
            with session.lock:
                page = self._next_page()
                header = self._header() if self._is_leased else None
                ended = self._ended_claims()
            claim = before.claim if before else None
            more = [*self._once, *ended.values()]
            if before and claim:
                seconds = session.setup.policy_of(before.tool).timeout
                more.append(claims.take(state.chat_id, claim, state.at, seconds))
            is_durable = before is not None and session.policy.recovery.checkpoints is True
            try:
                lease.save(page, header, [*more, *last], durable=is_durable)
            except Conflict:
                twin = claims.twin_of(lease.database, state.chat_id, claim) if claim else None
                if twin is None and last:
                    raise
                if twin is None:  # it has been given up since
                    twin = claims.Twin("running", 0, 0.0)
                raise TwinWrite(twin) from None
            self._held_at = asked_at
            self._once = []
            self._claims = [each for each in self._claims if each[1] not in ended]
            if before and claim:
                self._claims.append((before, claim))

    @property
    def may_have_lapsed(self) -> bool:
        """Whether so long has passed since the last save that the process may have been frozen, and taken for dead."""
        if self._lease is None or self._has_failed or not self._is_leased:
            return False
        return self._session.now() - self._held_at > self._lease.seconds / 2

    def confirm(self) -> None:
        """Raise LeaseLost if the run has been taken over."""
        lease, asked_at = self._leased(), self._session.now()
        with lease.lock:
            lease.confirm()
        self._held_at = asked_at

    def report(self, problem: Exception, before: Call | None = None) -> None:
        """Tell the core why `save` failed."""
        session = self._session
        if isinstance(problem, TwinWrite):
            assert before
            session.record(events.TwinFound(session.now(), before.id, *problem.twin))
            if before.status == "new":
                session.admit(before)
        elif isinstance(problem, LeaseLost):
            session.interrupt("engine.lease_lost", f"The run cannot go on here: {problem}.", before)
        elif not isinstance(problem, StoreError):
            raise problem
        elif not self._is_required:
            self._has_failed = True
            session.unsaved = None
            self._warn(f"the store failed, so this run would not outlive its process: {problem}")
        elif before:
            reason = f"The run could not be saved before a write: {problem}."
            session.interrupt("engine.checkpoint_failed", reason, before)
        else:
            self._warn(f"a checkpoint failed: {problem}")

    def supersede(self) -> None:
        """Close the earlier letter and what came of it, or a redrive or a late approval could do this run's work again.

        A letter with an unknown write stays open: someone must look into it, and no redrive takes it unasked.
        """
        if self.superseded is None:
            return
        (letter_id, first_id, has_own_doubts), self.superseded = self.superseded, None
        try:
            self._store.finish_late()
            chain = find(self._store, Filter(first_id=[first_id]))
            ids = [each.id for each in chain if each.state == "paused" or not each.unknown_write]
            ids += [] if has_own_doubts else [letter_id]
            if ids:
                resolve(self._store, Filter(id=ids), "The conversation went on.")
        except StoreError as error:
            self._warn(f"{letter_id} could not be closed, and can still be resumed: {error}")
            return
        was_resumed = any(each.id == letter_id and each.state in ("resumed", "running") for each in chain)
        if was_resumed and self._session.policy.recovery.checkpoints is False:
            self._warn(f"previous= is out of date: {letter_id} was resumed, and this run cannot know what that did")

    # Ending.

    def is_due_at_end(self, letter: Letter) -> bool:
        return bool(self._lease or self.superseded or self._is_kept(letter) or self._has_claims_to_erase(letter))

    def close(self, letter: Letter) -> str | None:
        """End the lease, and store the letter if it is one to keep. Returns why nothing took it, if nothing did."""
        is_kept = self._is_kept(letter)
        policy = self._session.policy
        target = policy.pause_target if letter["status"] == "paused" else letter["target"]
        is_news = is_kept and letter["rule"] != HANDED_OVER  # a deploy is no cause to alert anyone
        url = policy.targets.get(target) if is_news and target else None
        try:
            lease = self._leased()
            letter["store"] = lease.database.identity()
            with lease.lock:
                page, more = self._last_page(letter)
                is_durable = is_kept or self._has_claimed_letter or policy.recovery.checkpoints is True
                lease.finish(letter if is_kept else None, url, page, more, durable=is_durable)
            self.supersede()
        except StoreError as error:
            letter["store"] = None
            return self._not_stored(letter if is_kept else None, url, error)
        return None

    def put(self, letter: Letter) -> str | None:
        """Store a letter of a run that goes on. Returns why nothing took it, if nothing did."""
        url = self._session.policy.targets.get(letter["target"])
        try:
            letter["store"] = self._store.database.identity()
            self._store.put(letter, url)
        except StoreError as error:
            letter["store"] = None
            return self._not_stored(letter, url, error)
        return None

    def discard(self) -> None:
        """Drop what was saved, since the host now keeps the run itself. The next write saves it anew."""
        if self._lease and self._is_open:
            with self._lease.lock, suppress(StoreError):  # the lease goes on trying
                self._is_open, self._session.unsaved = False, None
                self._lease.finish(None, more=list(self._ended_claims().values()), durable=False)

    def undo(self) -> None:
        """For a run that never began: leave the store as it was found."""
        if self._lease:
            with suppress(StoreError):  # then the lease lapses
                self._lease.undo()

    def _is_kept(self, letter: Letter) -> bool:
        # A framework resumes its own pause. Were it in our store too, its calls could run twice.
        return bool(letter["target"]) or (letter["status"] == "paused" and self._session.state.run.scope == "loop")

    def _has_claims_to_erase(self, letter: Letter) -> bool:
        """Sub-agents and frameworks claim their writes in case a run dies. Once it completes, none can repeat them."""
        session = self._session
        is_clean = letter["status"] == "completed" and not letter["target"]
        may_have_claims = session.has_sub_agents or session.state.run.scope == "framework"
        if not (is_clean and may_have_claims) or session.link or self.keeps_claims:
            return False
        return any(past.claim for past in session.state.memory.history)

    def _not_stored(self, letter: Letter | None, url: str | None, error: Exception) -> str | None:
        problem: str | None = str(error)
        where = "is only on the outcome"
        # After a takeover, the run is someone else's. A pause that no store has cannot be answered by its id.
        if letter and url and not isinstance(error, LeaseLost) and letter["status"] != "paused":
            try:
                deliver_now(letter, url)
                problem, where = None, "went to its target only"
            except StoreError as second:
                problem = f"{error}; and its target: {second}"
        if letter or not self._has_failed:
            self._warn(f"the store failed, so the run's state {where}: {problem or error}")
        return problem if letter or self._is_required else None

    def _leased(self) -> Lease:
        if self._lease is None:
            self._lease = self._store.lease(self._session.policy.recovery.lease)
        return self._lease

    def _next_page(self) -> bytes | None:
        """The first page of a run's own journal is its state as it stands. Later ones hold what has happened since."""
        session = self._session
        if not self._is_leased and not session.state.name:
            return None
        entries, session.unsaved = session.unsaved, []
        was_open, self._is_open = self._is_open, True
        try:
            if not was_open:
                return encode_state(session.state)
            return encode_entries(entries) if entries else None
        except (ValueError, TypeError, RecursionError) as error:
            session.unsaved, self._is_open = entries, was_open
            raise StoreError(f"the run cannot be stored: {error}") from None

    def _last_page(self, letter: Letter) -> tuple[bytes | None, list[Statement]]:
        session, lease = self._session, self._leased()
        state = session.state
        with session.lock:
            more = [*self._once, *self._ended_claims().values()]
            if self._has_claims_to_erase(letter):
                more.append(claims.erase_all(state.chat_id))
            if not state.name:
                return None, more
            page = self._next_page()
            after = lease.pages_after(page)
            is_due = after - self._snapshot_page >= max(_PAGES_BETWEEN_SNAPSHOTS, after * _SHARE_BETWEEN_SNAPSHOTS)
            if is_due and letter["status"] == "completed" and not letter["target"]:
                more += pages.snapshot(state.name, after, encode_state(state.without_trace()))
            return page, more

    def _ended_claims(self) -> dict[Claim, Statement]:
        state, ended = self._session.state, {}
        for call, claim in self._claims:
            if call.claim is None or (call.is_settled and not call.keeps_claim):
                ended[claim] = claims.give_up(state.chat_id, claim)
            elif call.is_settled:
                ended[claim] = claims.conclude(state.chat_id, claim, "done" if call.status == "ok" else "unknown")
        return ended

    def _header(self) -> Header:
        state, policy = self._session.state, self._session.policy
        run = state.run
        return Header(
            id=run.letter_id,
            first_id=run.first_letter_id,
            created_at=time.time(),
            tool=next((call.tool for call in state.running_calls()), ""),
            policy=policy.name,
            context=run.context,
            unknown_write=has_unknown_write(state),
            nested=bool(run.depth) or run.scope != "loop" or not state.request,
            chat=state.name,
            target_url=policy.targets.get(run.target or "default"),
        )
