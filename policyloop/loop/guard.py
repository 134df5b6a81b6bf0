"""The policy in a loop that someone else wrote: the host asks the model, and hands over each reply."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from policyloop.checks.content import Json, of_type
from policyloop.core import transcript
from policyloop.loop.clock import Clock
from policyloop.loop.outcome import Outcome
from policyloop.loop.plain import as_sent, checked_reply, copied, plain
from policyloop.loop.requests import Requests
from policyloop.loop.runner import Runner
from policyloop.loop.runtime import AsyncRuntime, Runtime, SyncRuntime, drive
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


class _Guard:
    _runtime: Callable[[Clock], Runtime]

    def __init__(self, start: Starter, clock: Clock) -> None:
        self._start = start
        self._clock = clock
        self._last_reply: object = None
        self._entered: Runner | None = None
        self._telemetry = ExitStack()
        self._is_busy = False
        self._has_request = False  # the host has taken a request from us, so mending it can help

    @property
    def done(self) -> bool:
        return self._runner.outcome is not None

    @property
    def messages(self) -> list[Json]:
        """The history so far."""
        return [copied(message) for message in self._runner.session.state.messages]

    @property
    def request(self) -> Json:
        """Every keyword of the next request, for `client.messages.create(**guard.request)`. It is yours to edit."""
        self._check_running()
        self._has_request = True
        request = self._requests.next()
        return request | copied({name: request[name] for name in ("messages", "tools", "system") if name in request})

    @property
    def outcome(self) -> Outcome:
        if self._runner.outcome:
            return self._runner.outcome
        raise RuntimeError("the run has not ended, so it has no outcome yet: go on until `done`")

    @property
    def _runner(self) -> Runner:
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
        self._entered, self._requests = start.runner, Requests(start.runner)
        with ExitStack() as telemetry:
            telemetry.enter_context(start.runner.reporter.active())
            await self._advance(start.begin)
            self._telemetry = telemetry.pop_all()

    async def _step(self, reply: Any) -> Step:
        self._check_running()
        given: Json = {}
        if hasattr(reply, "model_dump"):
            given = as_sent(reply)
        elif isinstance(reply, Mapping):
            given = plain(reply)
        if not {"content", "stop_reason"} <= given.keys():
            raise TypeError(f"step takes the whole Message, with its content and stop_reason, not {reply!r:.80}")
        if reply is self._last_reply and given.get("id"):
            raise ValueError(f"step has taken the reply {given['id']} already, and its calls must not run twice")
        self._last_reply, given = reply, checked_reply(given)

        async def take() -> None:
            await self._runner.take(given, is_mendable=self._has_request)
            await self._runner.run_turn()

        return await self._after(take, [use["id"] for use in of_type("tool_use", transcript.served(given["content"]))])

    async def _failed(self, error: Exception) -> Step:
        self._check_running()
        return await self._after(lambda: self._runner.request_failed(error, is_mendable=self._has_request), [])

    async def _after(self, work: Callable[[], Awaitable[None]], ids: list[str]) -> Step:
        state = self._runner.session.state
        known = len(state.messages)
        await self._advance(work)
        added = [copied(message) for message in state.messages[known:]]
        answer = added[-1]["content"] if added and added[-1]["role"] == "user" else []
        # These alone must do for a host that appends its own reply: under its ids, and with any instruction.
        results = [{**each, "tool_use_id": id} for each, id in zip(of_type("tool_result", answer), ids, strict=False)]
        for instruction in of_type("text", answer):
            results = transcript.noted(results, instruction["text"]) or [*results, instruction]
        if self.done:
            return Step("stop", results, added, self.outcome)
        return Step("summarize" if state.run.wants_summary else "continue", results, added)

    async def _advance(self, work: Callable[[], Awaitable[None]]) -> None:
        """Leaves the run ready for a request, or else ended and stored."""
        if self._is_busy:
            raise RuntimeError("the guard is in mid-step: it takes one reply at a time")
        runner, self._is_busy = self._runner, True
        try:
            await work()
            if runner.outcome or not await runner.prepare():
                await runner.finish()
        except BaseException as error:
            await runner.abandon(error)
            raise
        finally:
            self._is_busy = False

    async def _exit(self, error: BaseException | None) -> None:
        with self._telemetry:
            if not self.done:
                await self._runner.abandon(error or LeavingEarly())
                if error is None:
                    self._runner.reporter.warn("the block was left in mid-run: give `step` every reply, the last too")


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
        """Take a failed request. By `[model] retry`, this waits until it may be made again, or ends the run."""
        return drive(self._failed(error))


class AsyncGuard(_Guard):
    """As `Guard`, from `Engine.aguard`."""

    _runtime = AsyncRuntime

    def __init__(self, like: Guard) -> None:
        super().__init__(like._start, like._clock)

    async def __aenter__(self) -> Self:
        await self._enter()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._exit(error)

    async def step(self, reply: Any) -> Step:
        return await self._step(reply)

    async def failed(self, error: Exception) -> Step:
        return await self._failed(error)
