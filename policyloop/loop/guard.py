"""The policy in a loop that someone else wrote: the host asks the model, and hands over each reply."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from policyloop.core.call import Json
from policyloop.core.classify import classify
from policyloop.core.conversation import of_type
from policyloop.loop.outcome import Outcome
from policyloop.loop.plain import plain
from policyloop.loop.requests import Requests
from policyloop.loop.runtime import drive
from policyloop.loop.session import Session
from policyloop.loop.start import Start


@dataclass(frozen=True)
class Step:
    """What came of a reply."""

    next: Literal["continue", "summarize", "stop"]
    results: list[Json]  # the `tool_result` blocks
    messages: list[Json] = field(repr=False)  # to append to the history: the reply, then the results
    request: Json = field(repr=False)  # every keyword of the next request; empty once the run has ended
    outcome: Outcome | None = None

    @property
    def done(self) -> bool:
        return self.next == "stop"


class LeavingEarly(BaseException):
    """Stands for a `break` or a `return` in mid-run, which ends the run as a cancellation does."""


class _Guard:
    def __init__(self, start: Callable[[], Awaitable[Start]], provider: str) -> None:
        self._start, self._provider = start, provider
        self._entered: Session | None = None
        self._telemetry = ExitStack()
        self._is_busy = False

    @property
    def done(self) -> bool:
        return self._session.record.outcome is not None

    @property
    def messages(self) -> list[Json]:
        """The history so far."""
        return list(self._session.conversation.messages)

    @property
    def request(self) -> Json:
        """Every keyword of the next request, for `client.messages.create(**guard.request)`."""
        self._check_running()
        request = self._requests.next()
        return {**request, "messages": list(request["messages"])}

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
        start = await self._start()
        self._entered, self._requests = start.session, Requests(start.session, self._provider)
        with ExitStack() as telemetry:
            telemetry.enter_context(start.session.herald.active())
            await self._advance(start.begin)
            self._telemetry = telemetry.pop_all()

    async def _step(self, reply: Any) -> Step:
        from policyloop.loop.plain import checked_reply  # with the SDK, which takes a second to import

        self._check_running()
        given = plain(reply) if isinstance(reply, Mapping) or hasattr(reply, "model_dump") else {}
        if not {"content", "stop_reason"} <= given.keys():
            raise TypeError(f"step takes the whole Message, with its content and stop_reason, not {reply!r:.80}")
        return await self._after(lambda: self._session.step(checked_reply(given)))

    async def _failed(self, error: Exception) -> Step:
        self._check_running()
        return await self._after(lambda: self._session.request_failed(classify(error, time.time())))

    async def _after(self, work: Callable[[], Awaitable[None]]) -> Step:
        session = self._session
        known = len(session.conversation.messages)
        await self._advance(work)
        added = plain(session.conversation.messages[known:])
        results = [result for message in added for result in of_type("tool_result", message["content"])]
        if self.done:
            return Step("stop", results, added, {}, self.outcome)
        return Step("summarize" if session.wants_summary else "continue", results, added, self.request)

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
                await self._session.abandon(error or LeavingEarly())
                if error is None:
                    self._session.herald.warn("the block was left in mid-run: give `step` every reply, the last too")


class Guard(_Guard):
    """One run, from `Engine.guard`."""

    def __enter__(self) -> Self:
        drive(self._enter())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        drive(self._exit(error))

    def step(self, reply: Any) -> Step:
        """Take the model's reply, an SDK `Message` or its JSON, and run the calls that the policy allows."""
        return drive(self._step(reply))

    def failed(self, error: Exception) -> Step:
        """Take a failed request. By `[model] retry`, this waits until it may be made again, or ends the run."""
        return drive(self._failed(error))


class AsyncGuard(_Guard):
    """As `Guard`, from `Engine.aguard`."""

    async def __aenter__(self) -> Self:
        await self._enter()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._exit(error)

    async def step(self, reply: Any) -> Step:
        return await self._step(reply)

    async def failed(self, error: Exception) -> Step:
        return await self._failed(error)
