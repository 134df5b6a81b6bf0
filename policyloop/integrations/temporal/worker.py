"""A worker: it runs the chats' workflows and their activity, and tells Temporal of what has changed in the store."""

import asyncio
import inspect
import time
from collections.abc import Awaitable
from datetime import timedelta
from typing import TypeVar

import temporalio.worker
from loguru import logger
from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.exceptions import ApplicationError

from policyloop.integrations.temporal.app import UNREACHABLE, App
from policyloop.integrations.temporal.step import Step
from policyloop.integrations.temporal.workflow import ADVANCE, CANCEL, ChatRef, ChatWorkflow, Progress
from policyloop.loop.tools import Toolbox
from policyloop.store import StoreError
from policyloop.store.errors import WrongStore
from policyloop.store.letter import HANDED_OVER

T = TypeVar("T")

_LONGEST_SLEEP = 86_400.0  # so that the workflow of a chat that was deleted ends too
_SECONDS_TO_STORE = 30  # for a run that is cut off once the grace has passed
_LONGEST_BACKOFF = 30
_WAKES_A_ROUND = 200
_WATCH_SHARE = 0.05  # of its time, the most that a worker spends looking for overdue tasks


class Worker:
    def __init__(self, app: App, *, concurrency: int = 100, grace: float = 20.0, alone: bool = False) -> None:
        """It runs `concurrency` chats at once. When it stops, a call under way has `grace` seconds to end.

        It refuses a store in a file, unless every worker and submitter is `alone` on this machine.
        """
        file = app.engine.store.database.file
        if file and not alone:
            raise ValueError(
                f"the store is the file {file}, which other machines cannot reach: set POLICYLOOP_STORE to a"
                " PostgreSQL URL or, if everything runs on this machine, say --alone"
            )
        if not inspect.iscoroutinefunction(getattr(app.client, "close", None)):
            raise TypeError("a worker needs an async client: App(engine, anthropic.AsyncAnthropic(), ...)")
        Toolbox(app.options["tools"], app.engine.policy)  # raises now what would otherwise fail every task
        app.engine.store.check()
        self._app = app
        self._concurrency = concurrency
        self._grace = grace
        self._steps: set[Step] = set()
        self._stopping = asyncio.Event()

    async def run(self) -> None:
        """Work until `stop`. A worker can be run once."""
        app, lease = self._app, self._app.engine.policy.recovery.lease
        worker = temporalio.worker.Worker(
            await app.connect(),
            task_queue=app.task_queue,
            workflows=[ChatWorkflow],
            activities=[self._advance, self._cancel],
            build_id="policyloop",  # or the SDK spends a second on a digest of every module
            max_concurrent_activities=self._concurrency,
            graceful_shutdown_timeout=timedelta(seconds=self._grace + _SECONDS_TO_STORE),
            # By default a heartbeat is sent only just in time, and a dead worker's workflows wait ten seconds for it.
            max_heartbeat_throttle_interval=timedelta(seconds=lease / 4),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=min(lease / 2, 5)),
            # Each open poll of a frozen worker can take a task, and hold it until it times out.
            workflow_task_poller_behavior=temporalio.worker.PollerBehaviorSimpleMaximum(2),
            activity_task_poller_behavior=temporalio.worker.PollerBehaviorSimpleMaximum(2),
        )
        watching = asyncio.create_task(self._watch())
        try:
            async with worker:
                logger.info("Working on the task queue {!r}", app.task_queue)
                try:
                    await self._stopping.wait()
                finally:
                    self.stop()
        finally:
            watching.cancel()

    def stop(self) -> None:
        """Take no more work, and leave each run to another worker once no call of it is under way."""
        self._stopping.set()
        for step in self._steps:
            step.hand_over()
            asyncio.get_running_loop().call_later(self._grace, step.cancel, HANDED_OVER)

    @activity.defn(name=ADVANCE)
    async def _advance(self, chat: ChatRef) -> Progress:
        beating = asyncio.create_task(_beat(chat.lease / 8))
        try:
            return await _without_text(self._take_step(chat))
        finally:
            beating.cancel()

    @activity.defn(name=CANCEL)
    async def _cancel(self, chat: ChatRef) -> None:
        await _without_text(asyncio.to_thread(self._app.queue.cancel_all, chat.chat))

    async def _take_step(self, chat: ChatRef) -> Progress:
        database, queue = self._app.engine.store.database, self._app.queue
        is_ours = chat.store == database.identity()
        if not is_ours and await asyncio.to_thread(queue.seconds_until_due, chat.chat, _LONGEST_SLEEP) is None:
            logger.error("The chat {!r} was submitted to another store than {}", chat.chat, database.name)
            raise WrongStore
        due, letter_id = await asyncio.to_thread(queue.next_due, chat.chat), None
        if due and not self._stopping.is_set():
            step = Step(self._app, *due)
            self._steps.add(step)
            try:
                await self._see_out(step)
            finally:
                self._steps.discard(step)
            letter_id = None if step.job.cancelled() else step.job.result()
        return Progress(await asyncio.to_thread(queue.seconds_until_due, chat.chat, _LONGEST_SLEEP), letter_id)

    async def _see_out(self, step: Step) -> None:
        """Temporal cancels the activity when it has given this worker up. The run is still stored first."""
        while not step.job.done():
            try:
                await asyncio.wait([step.job])
            except asyncio.CancelledError:
                details = activity.cancellation_details()
                if details is None or details.worker_shutdown:
                    step.cancel(HANDED_OVER)
                elif await self._is_terminated():
                    await asyncio.to_thread(self._app.queue.cancel_all, step.task.chat)
                else:
                    step.hand_over()

    async def _is_terminated(self) -> bool:
        """Whoever terminates a workflow wants its work stopped, and not taken over."""
        info = activity.info()
        handle = activity.client().get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
        try:
            described = await handle.describe(rpc_timeout=timedelta(seconds=5))
        except UNREACHABLE:
            return False
        return described.status is WorkflowExecutionStatus.TERMINATED

    async def _watch(self) -> None:
        """Finds what came by the store alone: `dlq approve`, a cancellation, a task that Temporal was not told of."""
        while True:
            queue, seconds = self._app.queue, min(self._app.engine.policy.recovery.lease / 10, 1)
            try:
                cancelled = await asyncio.to_thread(queue.cancelled, [step.task.id for step in self._steps])
                for step in self._steps:
                    if step.task.id in cancelled and not step.task.is_cancelled:
                        step.cancel()
                began = time.monotonic()
                overdue = await asyncio.to_thread(queue.take_overdue, _WAKES_A_ROUND)
                seconds = max(seconds, min((time.monotonic() - began) / _WATCH_SHARE, 10))
                for chat in overdue:
                    await self._app.wake(chat)
            except (*UNREACHABLE, StoreError) as error:
                logger.warning("Tasks that are due may have to wait: {}", error)
            await asyncio.sleep(seconds)


async def _beat(seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        activity.heartbeat()


async def _without_text(work: Awaitable[T]) -> T:
    """An error's text can quote the conversation, so Temporal gets only the name of its type."""
    try:
        return await work
    except Exception as error:
        kind = type(error).__name__
        if isinstance(error, StoreError) and str(error):
            logger.error("{}", error)
    seconds = min(2 ** min(activity.info().attempt - 2, 10), _LONGEST_BACKOFF)
    raise ApplicationError("See the worker's log.", type=kind, next_retry_delay=timedelta(seconds=seconds))
