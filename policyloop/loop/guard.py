"""The policy in a loop that someone else wrote: the host asks the model, and hands over each reply."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from policyloop.checks.classify import classify
from policyloop.checks.content import Json, of_type
from policyloop.core import transcript
from policyloop.loop.outcome import Outcome
from policyloop.loop.plain import as_sent, checked_reply, copied, plain
from policyloop.loop.requests import Requests
from policyloop.loop.runtime import AsyncRuntime, Clock, Runtime, SyncRuntime, drive
from policyloop.loop.session import Session
from policyloop.loop.start import Start

Starter = Callable[[Runtime], Awaitable[Start]]


@dataclass(frozen=True)
class Step:
    """What came of a reply."""

    next: Literal["continue", "summarize", "stop"]
    results: list[Json]  # the `tool_result` blocks
    messages: list[Json] = field(repr=False)  # to append to the history: the reply, then the results
    outcome: Outcome | None = None

    @property
    def done(self) -> bool:
        return self.next == "stop"


class LeavingEarly(BaseException):
    """Stands for a `break` or a `return` in mid-run, which ends the run as a cancellation does."""


def is_mistake(session: Session, error: BaseException | None) -> bool:
    """Whether this is a mistake of set-up, such as a wrong key, which is raised and leaves no letter."""
    return not session.has_acted and isinstance(error, Exception) and not classify(error, time.time()).transient


class _Guard:
    _runtime: Callable[[Clock], Runtime]

    def __init__(self, start: Starter, clock: Clock, provider: str) -> None:
        self._start, self._clock, self._provider = start, clock, provider
        self._last_reply: object = None
        self._entered: Session | None = None
        self._telemetry = ExitStack()
        self._is_busy = False

    @property
    def done(self) -> bool:
        return self._session.record.outcome is not None

    @property
    def messages(self) -> list[Json]:
        """The history so far."""
        return [copied(message) for message in self._session.messages]

    @property
    def request(self) -> Json:
        """Every keyword of the next request, for `client.messages.create(**guard.request)`. It is yours to edit."""
        self._check_running()
        request = self._requests.next()
        return request | copied({name: request[name] for name in ("messages", "tools", "system") if name in request})

    @property
    def outcome(self) -> Outcome:
        if outcome := self._session.record.outcome:
            return outcome
        raise RuntimeError("the run has not ended, so it has no outcome yet: go on until `done`")

    @property
    def _session(self) -> Session:
        if self._entered is None:
            raise RuntimeError("enter the guard first: `with engine.guard(...)` or `async with engine.aguard(...)`")
        return self._entered

    def _check_running(self) -> None:
        if self.done:
            raise RuntimeError(f"the run has ended ({self.outcome.status}, {self.outcome.rule}): stop once `done`")

    async def _enter(self) -> None:
        if self._entered:
            raise RuntimeError("a guard serves one run: ask the engine for another")
        start = await self._start(self._runtime(self._clock))
        self._entered, self._requests = start.session, Requests(start.session, self._provider)
        with ExitStack() as telemetry:
            telemetry.enter_context(start.session.herald.active())
            await self._advance(start.begin)
            self._telemetry = telemetry.pop_all()

    async def _step(self, reply: Any) -> Step:
        self._check_running()
        given = as_sent(reply) if hasattr(reply, "model_dump") else plain(reply) if isinstance(reply, Mapping) else {}
        if not {"content", "stop_reason"} <= given.keys():
            raise TypeError(f"step takes the whole Message, with its content and stop_reason, not {reply!r:.80}")
        if reply is self._last_reply and given.get("id"):
            raise ValueError(f"step has taken the reply {given['id']} already, and its calls must not run twice")
        self._last_reply, given = reply, checked_reply(given)
        ids = [use["id"] for use in of_type("tool_use", transcript.served(given["content"]))]
        return await self._after(lambda: self._session.step(given), ids)

    async def _failed(self, error: Exception) -> Step:
        self._check_running()
        session, fault = self._session, classify(error, time.time())
        if session.mend(fault.status, fault.message):
            return await self._after(session.herald.flush, [])
        if is_mistake(session, error):
            raise error
        return await self._after(lambda: session.request_failed(fault), [])

    async def _after(self, work: Callable[[], Awaitable[None]], ids: list[str]) -> Step:
        session = self._session
        known = len(session.messages)
        await self._advance(work)
        added = [copied(message) for message in session.messages[known:]]
        answer = added[-1]["content"] if added and added[-1]["role"] == "user" else []
        # These alone must do for a host that appends its own reply: under its ids, and with any instruction.
        results = [{**each, "tool_use_id": id} for each, id in zip(of_type("tool_result", answer), ids, strict=False)]
        for instruction in of_type("text", answer) if results else ():
            results = transcript.noted(results, instruction["text"]) or [*results, instruction]
        if self.done:
            return Step("stop", results, added, self.outcome)
        return Step("summarize" if session.wants_summary else "continue", results, added)

    async def _advance(self, work: Callable[[], Awaitable[None]]) -> None:
        """Leaves the run ready for a request, or else ended and stored."""
        if self._is_busy:
            raise RuntimeError("the guard is in mid-step: it takes one reply at a time")
        session, self._is_busy = self._session, True
        try:
            await work()
            if not await session.prepare():
                await session.record.finish()
        except BaseException as error:
            await session.abandon(error)
            raise
        finally:
            self._is_busy = False

    async def _exit(self, error: BaseException | None) -> None:
        with self._telemetry:
            if not self.done:
                if is_mistake(self._session, error):
                    self._session.has_begun = False
                await self._session.abandon(error or LeavingEarly())
                if error is None:
                    self._session.herald.warn("the block was left in mid-run: give `step` every reply, the last too")


class Guard(_Guard):
    """One run, from `Engine.guard`."""

    _runtime = SyncRuntime

    def __enter__(self) -> Self:
        drive(self._enter())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        drive(self._exit(error))

    def step(self, reply: Any) -> Step:
        """Take the model's reply, an SDK `Message` or its JSON, and run the calls that the policy allows."""
        return drive(self._step(reply))

    def failed(self, error: Exception) -> Step:
        """Take a failed request. This mends `request`, or waits as `[model] retry` says, or ends the run."""
        return drive(self._failed(error))


class AsyncGuard(_Guard):
    """As `Guard`, from `Engine.aguard`."""

    _runtime = AsyncRuntime

    def __init__(self, like: Guard) -> None:
        super().__init__(like._start, like._clock, like._provider)

    async def __aenter__(self) -> Self:
        await self._enter()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._exit(error)

    async def step(self, reply: Any) -> Step:
        return await self._step(reply)

    async def failed(self, error: Exception) -> Step:
        return await self._failed(error)
