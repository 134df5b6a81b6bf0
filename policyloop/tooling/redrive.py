"""Hands stored letters to the user's function, several at a time and at a rate."""

import asyncio
import inspect
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from policyloop.checks.scrub import Scrubber, secret_values
from policyloop.store import AlreadyResumed, LeaseLost, Letter, NoSuchLetter, Store, StoreError
from policyloop.store.errors import WrongStore
from policyloop.store.lease import Redriven, redriven
from policyloop.store.letter import DEMO_POLICY
from policyloop.store.tasks import Ending
from policyloop.store.triage import Filter, Listing, find

FAILURES = ("tripped", "summarized", "truncated", "over_budget", "error")
_UNSETTLED = "the run has completed, and its letter stays open until its unknown write is settled: see dlq settle"
_CONTRACT = "the function must return the outcome of engine.resume(client, letter, tools=...)"


class Result(NamedTuple):
    id: str
    result: str  # an outcome's status, or: skipped, taken, over_budget, unsettled, error
    detail: str = ""
    next_id: str | None = None


def is_due(one: Listing) -> bool:
    return one.state == "open" or (one.state == "paused" and one.is_answered)


def reason_to_skip(one: Listing, *, unknown_writes: bool, nested: bool, copies: bool) -> str | None:
    if not is_due(one):
        return f"it is {one.state}"
    if one.policy == DEMO_POLICY:
        return "the demo left it"
    if one.unknown_write and not unknown_writes:
        return "a write may have taken effect: check it, then use dlq settle, or else --include-unknown-writes"
    if one.nested and not nested:
        return "its parent run, framework or MCP host may have done the work: check that, then use --include-nested"
    if one.is_copy and not copies:
        return "it is a copy, and may be resumed in its own store: redrive there or, if that is gone, --include-copies"
    return None


class Redrive:
    """The engine makes each claim, so any number of these can work on one store."""

    def __init__(
        self,
        store: Store,
        app: Callable[[Letter], Any],
        *,
        concurrency: int = 4,
        rate: float | None = None,
        give_up_after: int = 0,
    ) -> None:
        self.results: list[Result] = []
        self.stopped = ""  # why letters were left untried
        self._store = store
        self._app = app
        self._concurrency = concurrency
        self._interval = 1 / rate if rate else 0.0
        self._give_up_after = give_up_after
        self._failures = 0
        self._next_start = 0.0
        self._lock = threading.Lock()
        self._stop = threading.Event()

    def run(self, listings: Sequence[Listing], on_result: Callable[[Result], None] = lambda result: None) -> None:
        """Work through the letters in order. An interrupt lets those under way finish; a second one does not."""
        asyncio.run(self._run(deque(listings), on_result))

    def stop(self, why: str) -> None:
        self.stopped = self.stopped or why
        self._stop.set()

    async def _run(self, waiting: deque[Listing], on_result: Callable[[Result], None]) -> None:
        self._loop = asyncio.get_running_loop()  # one loop for all, as an async client belongs to one
        ended = asyncio.Semaphore(0)

        def work() -> None:
            try:
                while result := self._next(waiting):
                    with self._lock:
                        self._record(result)
                        on_result(result)
            finally:
                self._loop.call_soon_threadsafe(ended.release)

        workers = min(self._concurrency, len(waiting))
        for _ in range(workers):
            threading.Thread(target=work, name="policyloop-redrive", daemon=True).start()
        while workers:
            try:
                await ended.acquire()
                workers -= 1
            except asyncio.CancelledError:
                if self.stopped == "interrupted":
                    raise
                self.stopped = "interrupted"
                self._stop.set()

    def _next(self, waiting: deque[Listing]) -> Result | None:
        try:
            listed = waiting.popleft()
        except IndexError:
            return None
        letter_id = listed.id
        try:
            return None if self._stop.is_set() else self._redrive(listed)
        except (AlreadyResumed, LeaseLost, NoSuchLetter) as error:
            return Result(letter_id, "taken", str(error))
        except (Exception, SystemExit) as error:
            if isinstance(error, WrongStore):
                self.stop(f"{error}: give both the same store")
            scrubber = Scrubber(secret_values(os.environ))
            return Result(letter_id, "error", scrubber.text(f"{type(error).__name__}: {error}"))
        finally:
            redriven.pop(letter_id, None)

    def _redrive(self, listed: Listing) -> Result | None:
        letter_id = listed.id
        if not self._is_open(letter_id):
            return Result(letter_id, "taken", "it is no longer open")
        letter = self._store.get(letter_id)
        if letter["created_at"] != listed.created_at:  # and so it may have an unknown write by now
            return Result(letter_id, "taken", "its run has gone on since it was listed")
        if letter["status"] == "completed" and listed.unknown_write:
            return Result(letter_id, "unsettled", _UNSETTLED)
        if not self._wait_for_turn():
            return None
        redriven[letter_id] = Redriven(self._store.database, adopts=listed.is_copy)
        outcome = self._app(letter)
        if inspect.isawaitable(outcome):
            outcome = asyncio.run_coroutine_threadsafe(_awaited(outcome), self._loop).result()
        if isinstance(outcome, Ending):  # a worker has resumed it
            return self._result(letter_id, outcome)
        if not hasattr(outcome, "dead_letter_id"):
            self.stop(f"{_CONTRACT}, not {type(outcome).__name__}")
            return Result(letter_id, "error", self.stopped)
        if outcome.dead_letter_error:
            raise StoreError(outcome.dead_letter_error)
        return self._result(letter_id, Ending.of(outcome.state))

    def _result(self, letter_id: str, ending: Ending) -> Result:
        if ending.status == "completed" and ending.dead_letter_id:
            return Result(letter_id, "unsettled", _UNSETTLED, ending.dead_letter_id)
        if ending.dead_letter_id == letter_id:
            return Result(letter_id, "over_budget", ending.reason)
        if self._is_open(letter_id):
            self.stop(f"{letter_id} is still open: {_CONTRACT}")
            return Result(letter_id, "error", self.stopped)
        if ending.status == "completed":
            return Result(letter_id, "completed")
        next_id = ending.state_id if ending.status == "paused" else ending.dead_letter_id
        return Result(letter_id, ending.status, f"{ending.rule}: {ending.reason}", next_id)

    def _is_open(self, letter_id: str) -> bool:
        return any(map(is_due, find(self._store, Filter(id=[letter_id]))))

    def _wait_for_turn(self) -> bool:
        with self._lock:
            start = max(self._next_start, time.monotonic())
            self._next_start = start + self._interval
        return not self._stop.wait(start - time.monotonic())

    def _record(self, result: Result) -> None:
        self.results.append(result)
        if result.result in ("completed", "paused", "unsettled"):
            self._failures = 0
        elif result.result in FAILURES and result.result != "over_budget":  # which costs nothing
            self._failures += 1
            if self._failures == self._give_up_after:
                self.stop(f"{self._failures} letters in a row failed, so the cause may not be fixed (--give-up-after)")


async def _awaited(outcome: Awaitable[Any]) -> Any:
    return await outcome
