"""Carries a session's decisions out: it runs the calls, waits, saves, and gives the outcome. It makes no request."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from policyloop.checks.classify import classify
from policyloop.checks.content import Json
from policyloop.checks.redaction import Redactor
from policyloop.checks.scrub import Scrubber, secret_values
from policyloop.core.breaker import Breakers
from policyloop.core.decision import Decision
from policyloop.core.events import Settled
from policyloop.core.setup import Setup
from policyloop.core.shadow import Shadow
from policyloop.core.state import State
from policyloop.core.usage import Charge
from policyloop.loop.absent_tools import warn_of_absent_tools
from policyloop.loop.attempts import Executor
from policyloop.loop.clock import Clock
from policyloop.loop.events import Finished, Listener
from policyloop.loop.journal import Journal
from policyloop.loop.keywords import storable
from policyloop.loop.limiter import Limiter, SharedBreakers
from policyloop.loop.outcome import Outcome, SpentBefore, outcome_of
from policyloop.loop.plain import plain
from policyloop.loop.prices import Prices, no_price
from policyloop.loop.reporter import Reporter, Tracer
from policyloop.loop.runtime import Runtime, SyncRuntime
from policyloop.loop.session import Session, new_state
from policyloop.loop.slots import Slots
from policyloop.loop.sub_agents import current_parent
from policyloop.loop.tools import Toolbox
from policyloop.policy import Policy
from policyloop.store import Letter, Store, StoreError
from policyloop.store.answers import findings_for
from policyloop.store.view import letter_of

_CANCELLED_LISTENER_SECONDS = 5.0  # for each event that an async listener has yet to hear, once the run is cancelled


@dataclass
class Shared:
    """What an engine's runs have in common."""

    store: Store
    clock: Clock
    breakers: Breakers = field(default_factory=Breakers)
    slots: dict[tuple[int, str], Slots] = field(default_factory=dict)
    telemetry: "Callable[[Runner], Tracer] | None" = None
    shadow: Policy | None = None
    running: "weakref.WeakSet[Runner]" = field(default_factory=weakref.WeakSet)


@dataclass
class Host:
    """What the caller brings to a run."""

    tools: Iterable[Any] = ()
    request: Json = field(default_factory=dict)  # keywords for the Messages API
    context: Mapping[str, Any] | None = None
    deps: Any = None
    on_event: Listener | None = None
    provider: str = "anthropic"  # whose prices hold
    secrets: tuple[str, ...] = ()  # to be hidden as the environment's are


class Runner:
    def __init__(
        self,
        shared: Shared,
        policy: Policy,
        runtime: Runtime,
        host: Host,
        state: State | None = None,
        *,
        is_leased: bool = True,
    ) -> None:
        """With no `state` it begins a chat. See `Journal` for `is_leased`."""
        self.runtime = runtime
        self.request = host.request  # with the connection's settings and credentials, which the state lacks
        self.provider = host.provider
        self.context = policy.check_context(_plain_context(host.context))
        self.toolbox = Toolbox(host.tools, policy)
        self.outcome: Outcome | None = None
        self.spent_before: SpentBefore | None = None  # what the outcome's `new_usage` leaves out. None for all
        self.has_begun = False  # until then there is nothing to store
        model, region = str(self.request.get("model", "")), self.request.get("inference_geo") or ""
        self._prices = Prices(policy.prices, host.provider, model, region)
        self._shared = shared
        self._host = host
        self._ending = threading.RLock()
        self._is_announced = False
        self._has_checked_tools = False
        self._task: weakref.ref[asyncio.Task[Any]] | None = None  # weak, or it would keep a framework's graph alive

        parent = current_parent()
        has_chosen_id = state is not None and not state.run.id
        state = state or new_state()
        if parent and not state.memory.history and not state.name and not has_chosen_id:
            state.chat_id = parent.session.state.chat_id  # so that they share idempotency keys and claims
        scrubber, redactor = _filters(policy, tuple(os.environ.items()), host.secrets)
        setup = Setup(policy, self.toolbox.signatures, scrubber.text, self._prices, redactor.content)
        breakers = SharedBreakers(shared.breakers) if shared.store.explicit else None
        self.session = Session(setup, state, runtime.clock, breakers or shared.breakers, parent)
        if shared.shadow:
            prices = Prices(shared.shadow.prices, host.provider, model, region)
            self.session.shadow = _shadow(shared.shadow, prices, host)
        self.reporter = Reporter(self.session, host.on_event, runtime, scrubber)
        self.journal = Journal(shared.store, self.session, self.reporter.warn, is_leased=is_leased)
        stores = (shared.store, *(parent.stores if parent else ()))
        self.limiter = Limiter(stores, self.session, self.journal, breakers, runtime.clock, self.reporter.warn)
        above = parent.journals if parent else ()
        self.executor = Executor(
            self.session, runtime, self.reporter, self.journal, self.limiter, shared.slots, host.deps, above
        )
        self._needs_prices = policy.uses_cost or bool(parent and parent.session.state.run.counts_dollars)
        if shared.telemetry:
            self.reporter.tracer = shared.telemetry(self)

    def configure(self) -> None:
        """Tell the session of the request's keywords and the tools, as they are now."""
        if self.toolbox.signatures and not self._has_checked_tools:
            self._has_checked_tools = True
            warn_of_absent_tools(self.session.policy, self.toolbox.signatures)
        request = storable(self.request, self.session.setup.scrub)
        effects = {name: each.effect for name, each in self.toolbox.signatures.items() if each.effect}
        self.session.configure(request, self.request.get("system"), list(self.toolbox.definitions), effects)

    def change_policy(self, policy: Policy) -> None:
        """For a session that outlives an edit. If the context does not fit, it raises and changes nothing."""
        self.context = policy.check_context(_plain_context(self._host.context))
        scrubber, redactor = _filters(policy, tuple(os.environ.items()), self._host.secrets)
        self.session.setup = replace(self.session.setup, policy=policy, scrub=scrubber.text, redact=redactor.content)
        self.reporter.scrubber = scrubber

    async def findings(self) -> list[Settled]:
        """What people have found out about the chat's unknown writes. If the store fails, they stay unknown."""
        state = self.session.state
        if not state.memory.unknown_writes:
            return []
        try:
            read = self._shared.store.database.read
            return await self.runtime.blocking(lambda: findings_for(read, state, self.session.now()))
        except StoreError:
            return []

    async def require_price(self) -> None:
        """A run that counts dollars does not start on a model with no price."""
        if not self._needs_prices:
            return
        policy = self.session.policy
        for model in (str(self.request.get("model", "")), *policy.model.fallback):
            prices = Prices(policy.prices, self.provider, model)
            try:
                if prices.are_loaded():
                    prices(Charge(""))
                else:
                    await self.runtime.blocking(partial(prices, Charge("")))
            except LookupError as error:
                raise no_price(model, error) from None

    def begin(self) -> None:
        """From here on, a run that an exception leaves is stored."""
        self.has_begun = True
        self.spent_before = SpentBefore.of(self.session.state.run)
        task = asyncio.current_task() if self.runtime.is_async else None
        self._task = weakref.ref(task) if task else None
        self._shared.running.add(self)

    async def prepare(self) -> bool:
        """Whether there is to be another request. Call it before each."""
        if self.limiter.counts_requests:
            await self.reserve_request()
        elif not self.session.is_over and self.journal.is_due_before_request:
            await self.save()
        elif not self.session.is_over and self.limiter.is_owed:
            await self.runtime.blocking(self.limiter.pay)
        await self.reporter.flush()
        return not self.session.is_over

    async def reserve_request(self) -> None:
        await self.limiter.reserve_request(self.runtime, self._wait)

    async def save(self) -> None:
        if self.limiter.is_owed:
            await self.limiter.reserve(self.runtime, [], None, with_journal=True)
            return
        try:
            await self.runtime.blocking(self.journal.save)
        except Exception as problem:
            self.journal.report(problem)

    async def take(self, reply: Json, *, is_mendable: bool = False) -> None:
        """Take the model's reply. If it cannot be used, wait until the request may be made again."""
        await self._wait(self.session.replied(reply, is_mendable=is_mendable))
        if self.journal.superseded and self.session.state.run.has_acted:
            await self.runtime.blocking(self.journal.supersede)

    async def run_turn(self) -> None:
        """Run the calls of the open turn, if there is one and none of them needs a person."""
        session = self.session
        if session.state.reply and not session.state.questions:
            for batch in session.state.batches():
                await self.executor.run_batch(batch, self.toolbox.runnable)
                if batch[0].question:  # a quota has paused the run
                    return
            if not session.is_abandoned:
                session.end_turn()

    async def request_failed(self, error: Exception, *, is_mendable: bool = False) -> None:
        """Wait until the request may be made again, unless the run is over. A mistake of set-up is raised."""
        wait = self.session.request_failed(classify(error, time.time()), is_mendable=is_mendable)
        if self.session.state.run.is_aborted:
            raise error
        await self._wait(wait)

    async def _wait(self, seconds: float) -> None:
        if seconds:
            await self.reporter.flush()
            await self.runtime.sleep(seconds)

    async def finish(self) -> Outcome:
        """Store the run if it is to be stored, and announce its outcome. A second call does nothing more."""
        try:
            if self.outcome is None:
                letter = self.letter()
                if self.journal.is_due_at_end(letter) or self.limiter.is_owed:
                    await self.runtime.blocking(lambda: self._store(letter))
                else:
                    self.conclude(letter)
        finally:
            if self.outcome and not self._is_announced:
                self._is_announced = True
                self.reporter.emit(Finished(self.outcome))
                await self.reporter.flush()
        assert self.outcome is not None
        return self.outcome

    async def store_copy(self, stop: Decision | None) -> str:
        """Store `Session.ended_copy` as a letter. Returns its id, or "" if nothing took it."""
        letter = letter_of(self.session.ended_copy(stop), time.time())
        problem = await self.runtime.blocking(lambda: self.journal.put(letter))
        return "" if problem else letter["id"]

    def conclude(self, letter: Letter, problem: str | None = None) -> None:
        session = self.session
        self.outcome = outcome_of(session.state, letter, self._prices, problem, session.output, self.spent_before)
        self._shared.running.discard(self)
        if letter["target"] or letter["pending"]:  # a sub-agent that can be resumed needs its chat's claims
            for journal in self.executor.above:
                journal.keeps_claims = True

    async def abandon(self, error: BaseException) -> None:
        """Store a run that an exception is about to leave. The exception then carries its outcome."""
        self.reporter.listener_timeout = _CANCELLED_LISTENER_SECONDS
        if isinstance(error, GeneratorExit):  # the coroutine is being closed, and may await nothing
            self.detach()
        if self.has_begun:
            self._interrupt(error)
        if not self.has_begun or self.session.state.run.is_aborted:
            self._shared.running.discard(self)
            if self.limiter.is_owed:
                await self.runtime.blocking(self.limiter.pay)
            if self.journal.is_in_use:
                await self.runtime.blocking(self.journal.undo)
            return
        with suppress(asyncio.CancelledError):  # a second one; the first is on its way out
            await self.runtime.to_the_end(self.finish())
        if self.outcome:
            with suppress(AttributeError):  # its class takes no new attribute
                error.policyloop_outcome = self.outcome  # type: ignore[attr-defined]
            if self.outcome.dead_letter_id:
                error.add_note(f"policyloop stored the run as {self.outcome.dead_letter_id}")
            elif self.outcome.dead_letter_error:
                error.add_note("policyloop could not store the run. It is this exception's policyloop_outcome")

    def detach(self) -> None:
        """Go on without the event loop, and without the listener, which belongs to it."""
        self.runtime, self.reporter.listener = SyncRuntime(self.runtime.clock), None

    @property
    def is_cancelled(self) -> bool:
        task = self._task() if self._task else None
        return self.session.is_abandoned or bool(task and task.cancelling())

    def store_cancelled(self) -> None:
        """Store a cancelled run without its event loop, which may never run again. This blocks."""
        self.reporter.listener = None  # it belongs to the loop's thread
        self._interrupt(asyncio.CancelledError())
        if not self.session.state.run.is_aborted:
            self._store(self.letter())

    def _interrupt(self, error: BaseException) -> None:
        with self.session.lock:
            state = self.session.state
            is_ended = self.session.is_abandoned or state.run.is_aborted or state.is_safely_over
            if self.outcome is None and not is_ended:
                self.session.abandon(error)
            self.session.is_abandoned = True

    def letter(self) -> Letter:
        with self.session.lock:
            return letter_of(self.session.state, time.time())

    def _store(self, letter: Letter) -> None:
        with self._ending:  # storing and concluding are one job, so that a cancellation cannot come between them
            if self.outcome is None:
                self.limiter.pay()
                self.conclude(letter, self.journal.close(letter))


@lru_cache(maxsize=16)
def _filters(
    policy: Policy, environment: tuple[tuple[str, str], ...], more: tuple[str, ...]
) -> tuple[Scrubber, Redactor]:
    secrets = [*secret_values(dict(environment)), *more]
    return Scrubber(secrets, policy.redact), Redactor(secrets, policy.redact, policy.redact_named)


def _shadow(policy: Policy, prices: Prices, host: Host) -> Shadow:
    scrubber, redactor = _filters(policy, tuple(os.environ.items()), host.secrets)
    return Shadow(Setup(policy, None, scrubber.text, prices, redactor.content), _plain_context(host.context))


def _plain_context(context: Mapping[str, Any] | None) -> Any:
    try:
        return context and plain(context)
    except (TypeError, ValueError) as error:
        why = "context is stored with the run, so it must be JSON; pass objects as deps="
        raise ValueError(f"{why}: {error}") from None
