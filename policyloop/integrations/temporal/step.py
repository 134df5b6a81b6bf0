"""Takes a task as far as it goes: sends its message, and resumes its run for as long as no person is needed.

Nothing here is remembered between two steps. The engine's keys, claims and leases make a repeat harmless.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from loguru import logger

from policyloop.checks.content import Json, capped
from policyloop.checks.scrub import Scrubber, secret_values
from policyloop.integrations.temporal.app import App
from policyloop.loop import events
from policyloop.loop.outcome import Outcome
from policyloop.store import PROCESS_DIED, AlreadyResumed, ChatBusy, Letter, NoSuchLetter
from policyloop.store.answers import answers_to
from policyloop.store.errors import WrongStore
from policyloop.store.letter import HANDED_OVER
from policyloop.store.tasks import Ending, Task, Wait
from policyloop.store.triage import Filter, find

T = TypeVar("T")

# These stopped the process and not the task, which is known to be cancelled only by its own mark.
_INTERRUPTIONS = (PROCESS_DIED, HANDED_OVER, "engine.checkpoint_failed", "engine.cancelled")
_MAX_RESUMES = 10  # in one turn. Then the run is likely what kills its workers, and is left as a letter
_MAX_PROBLEM_CHARS = 2000


@dataclass(frozen=True)
class Stop:
    """A run's letter or pause, as the store had it `at` some time."""

    letter: Letter
    answers: int
    has_unknown_write: bool
    at: float

    @property
    def expiries(self) -> list[float]:
        calls = self.letter["pending"]["calls"] if self.letter["pending"] else []
        return [call["expires_at"] - self.at for call in calls if call.get("expires_at")]

    @property
    def is_worth_resuming(self) -> bool:
        """The engine has the last word: it gives a letter back unchanged if it must go on waiting."""
        if self.letter["status"] == "paused":
            return self.answers > 0 or any(seconds <= 0 for seconds in self.expiries)
        is_settled = self.letter["unknown_write"] and not self.has_unknown_write
        return is_settled or self.letter["rule"] in _INTERRUPTIONS

    @property
    def wait(self) -> Wait | None:
        if self.letter["status"] != "paused" and not self.has_unknown_write:
            return None
        seconds = min((each for each in self.expiries if each > 0), default=None)
        return Wait(self.letter["id"], self.answers, seconds)


class Step:
    """It starts at once. `job` gives the id of the letter that was left. If it raises, the task is still due."""

    def __init__(self, app: App, task: Task, body: Json) -> None:
        self.task = task
        self._body = body
        self._app = app
        self._queue = app.queue
        self._attempts = 0  # under way
        self._has_approvals = False  # that its turn has yet to use
        self._has_heard = False
        self._is_handing_over = False
        self.job = asyncio.create_task(self._run())

    def hand_over(self) -> None:
        """Stop at the first moment at which that leaves no write in doubt and wastes no approval."""
        self._is_handing_over = True
        if not self._attempts and not self._has_approvals:
            self.cancel(HANDED_OVER)

    def cancel(self, why: str | None = None) -> None:
        if not self.job.cancelling():
            self.job.cancel(why)

    async def _run(self) -> str | None:
        try:
            return await self._advance()
        except asyncio.CancelledError:
            await asyncio.to_thread(self._queue.leave, self.task)
            raise
        except Exception as error:
            scrubber = Scrubber(secret_values(os.environ), self._app.engine.policy.redact)
            problem = capped(scrubber.text(f"{type(error).__name__}: {error}"), _MAX_PROBLEM_CHARS)
            if _would_recur(error):
                logger.error("A task of the chat {!r} has failed: {}", self.task.chat, problem)
                await asyncio.to_thread(self._queue.fail, self.task, problem)
                return None
            logger.error("A task of the chat {!r} will be tried again: {}", self.task.chat, problem)
            await asyncio.to_thread(self._queue.leave, self.task, problem)
            raise

    async def _advance(self) -> str | None:
        task, body = self.task, self._body
        first_id, last = task.first_id, None
        if not first_id:
            outcome = await self._when_free(lambda: self._send(body))
            if outcome is None:
                await asyncio.to_thread(self._queue.fail, task, "It was cancelled before it began.")
                return None
            first_id, last = outcome.state["first_id"], outcome.state
            if outcome.status == "completed" and not outcome.dead_letter and not outcome.dead_letter_error:
                await asyncio.to_thread(self._queue.stop, task, first_id, Ending.of(last), None)
                return None

        wait = None
        while stop := await self._when_free(lambda: asyncio.to_thread(self._latest_stop, first_id)):
            last = stop.letter
            if task.is_cancelled:
                break
            is_redriven = body.get("redrive") == _version(stop.letter)
            if not (is_redriven or stop.is_worth_resuming):
                wait = stop.wait
                break
            if await asyncio.to_thread(self._queue.count_resume, task, stop.letter["run"]["turn"]) > _MAX_RESUMES:
                logger.error("{} is left as a letter, since no worker could get it further", stop.letter["id"])
                break
            try:
                last = (await self._resume(stop.letter, adopt=body.get("adopt", False))).state
            except (AlreadyResumed, ChatBusy):
                last = None
                await self._pause()
                continue
            if _version(last) == _version(stop.letter):
                wait = stop.wait
                break

        ending = Ending.of(last) if last else None
        await asyncio.to_thread(self._queue.stop, task, first_id, ending, wait)
        return wait.letter_id if wait else ending and ending.dead_letter_id

    async def _send(self, body: Json) -> Outcome | None:
        app, chat = self._app, self._app.engine.chat(self.task.chat)
        if self.task.is_cancelled or not body:
            return await asyncio.to_thread(chat.outcome_of, self.task.key)
        options = {**app.options, **app.request, **body["request"], "on_event": self._hear}
        return await chat.asend(app.client, body["messages"], key=self.task.key, context=body["context"], **options)

    async def _resume(self, letter: Letter, *, adopt: bool) -> Outcome:
        """The run keeps the keywords that it began with. The app gives those that are never stored."""
        app = self._app
        kept = {"system", *letter["request"]} - {"mcp_servers"}
        request = {name: value for name, value in app.request.items() if name not in kept}
        self._has_approvals = letter["status"] == "paused"
        try:
            return await app.engine.aresume(
                app.client, letter, adopt=adopt, on_event=self._hear, **app.options, **request
            )
        finally:
            self._has_approvals = False

    def _latest_stop(self, first_id: str) -> Stop | None:
        """None if the run has left nothing open. Raises ChatBusy while a worker has it, or may have."""
        store, at = self._app.engine.store, self._app.engine.shared.clock.time()
        found = find(store, Filter(first_id=[first_id], state=["running", "open", "paused"]))
        if not found:
            return None
        if any(each.state == "running" for each in found):
            raise ChatBusy
        try:
            letter = store.get(found[0].id)
        except NoSuchLetter:
            raise ChatBusy from None
        if letter["created_at"] != found[0].created_at:  # it has gone on since it was listed
            raise ChatBusy
        return Stop(letter, len(answers_to(store.database.read, letter["id"])), found[0].unknown_write, at)

    async def _when_free(self, act: Callable[[], Awaitable[T]]) -> T:
        """Temporal can give a worker up before its lease has lapsed, and a replica can be running the chat."""
        while True:
            try:
                return await act()
            except ChatBusy:
                await self._pause()

    async def _pause(self) -> None:
        await asyncio.sleep(min(self._app.engine.policy.recovery.lease / 10, 1))

    def _hear(self, event: events.Event) -> Any:
        if isinstance(event, events.Finished) and not self._has_heard:
            return None  # of a key that was seen before, so the listener has heard it already
        self._has_heard = True
        if isinstance(event, events.AttemptStarted):
            self._attempts += 1
        elif isinstance(event, events.AttemptEnded):
            self._attempts -= 1
        elif isinstance(event, events.Replied):
            self._has_approvals = False
        if self._is_handing_over:
            self.hand_over()
        return self._app.on_event(event) if self._app.on_event else None


def _version(letter: Letter) -> list[object]:
    """A run that completes with an unknown write keeps its letter's id."""
    return [letter["id"], letter["created_at"]]


def _would_recur(error: Exception) -> bool:
    """Whether the task itself is at fault. A wrong key or a store that is down holds every task, until it is mended."""
    if hasattr(error, "policyloop_outcome"):  # the run had begun, and the next try finds its letter
        return False
    return isinstance(error, ValueError | TypeError | WrongStore) or getattr(error, "status_code", None) in (400, 404)
