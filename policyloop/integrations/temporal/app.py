"""What a service and its workers share, and the service's side of it: submitting a task and awaiting its outcome."""

import asyncio
import secrets
import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from urllib.parse import quote

from temporalio.client import Client, WorkflowUpdateStage
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import TemporalError

from policyloop.engine import Engine
from policyloop.integrations.temporal.workflow import ChatRef, ChatWorkflow
from policyloop.loop.events import Listener
from policyloop.loop.keywords import storable
from policyloop.loop.outcome import Outcome
from policyloop.loop.plain import plain, plain_request, user_messages
from policyloop.store import AlreadyResumed, ChatBusy, Letter, NoSuchLetter, StoreError, chats, tasks
from policyloop.store.answers import Approval

_RPC_TIMEOUT = timedelta(seconds=5)
_UPDATE_TIMEOUT = timedelta(seconds=2)  # an update needs a worker, and there may be none
_MAX_WORKFLOW_ID = 255  # the width of its column in Temporal's SQL stores
_SHORTEST_POLL = 0.02
_LONGEST_POLL = 1.0
# The SDK raises RuntimeError when it cannot connect.
UNREACHABLE = (TemporalError, RuntimeError)


class TaskFailed(Exception):
    """The task could not be run, or was cancelled before it began. The chat is as it was, and the message is kept."""


class App:
    def __init__(
        self,
        engine: Engine,
        client: Any = None,
        *,
        tools: Iterable[Any] = (),
        deps: Any = None,
        on_event: Listener | None = None,
        output: Any = None,
        task_queue: str = "policyloop",
        temporal: Client | str | None = None,
        **request: Any,
    ) -> None:
        """`client` is an async client of the model, which only a worker needs. Other keywords are those of `run`.

        `temporal` is a client or an address. Temporal's own settings, such as TEMPORAL_ADDRESS, give the rest.
        """
        if not (isinstance(task_queue, str) and task_queue.strip()):
            raise ValueError(f"task_queue must be a name, not {task_queue!r}")
        self.engine = engine
        self.client = client
        self.task_queue = task_queue
        self.on_event = on_event
        self.request = _for_the_api(request)
        self.options = {"tools": list(tools), "deps": deps, "output": output}
        self._temporal = temporal
        self._lazy_client: Client | None = None

    async def submit(
        self,
        chat_id: str,
        message: Any,
        *,
        key: str | None = None,
        context: Mapping[str, Any] | None = None,
        **request: Any,
    ) -> "Task":
        """Queue a chat's next message. Once this returns it is stored, and will be run.

        A `key` that was seen before adds nothing. API keywords, such as `system`, take the place of the app's.
        """
        task = self.task(chat_id, secrets.token_hex(10) if key is None else key)
        request = _for_the_api(request)
        for name in request.keys() - {"system"}:
            if storable(request, lambda text: text).get(name, ...) != request[name]:
                raise TypeError(f"{name}= can hold a credential, so it is never stored: give it to App")
        if context is not None:
            context = plain(context)
            self.engine.policy.check_context(context)
        body = {"messages": user_messages(message), "context": context, "request": request}
        await asyncio.to_thread(self.queue.add_message, task.chat_id, task.key, body)
        await self.announce(task.chat_id, task.id)
        return task

    def task(self, chat_id: str, key: str) -> "Task":
        """A task that any process has submitted."""
        if not (isinstance(key, str) and key):
            raise TypeError(f"key must be text that names this message, not {key!r}")
        return Task(self, chats.check_name(chat_id), key)

    async def failed(self) -> list["Task"]:
        """The messages that could not be run, oldest first."""
        return [self.task(each.chat, each.key) for each in await asyncio.to_thread(self.queue.failed) if each.key]

    async def answer(self, letter_id: str, approval: Approval, *, call_id: str | None = None) -> None:
        """As `Engine.answer`, and the run goes on at once."""
        await asyncio.to_thread(self.engine.answer, letter_id, approval, call_id=call_id)
        await self._tell_of_answer(letter_id)

    async def settle(self, letter_id: str, **finding: Any) -> None:
        """As `Engine.settle`, and the run goes on at once."""
        await asyncio.to_thread(self.engine.settle, letter_id, **finding)
        await self._tell_of_answer(letter_id)

    async def redrive(self, letter: Letter, *, adopt: bool = False) -> tasks.Ending:
        """Have a worker resume a letter of the store, and wait until its run stops. `dlq redrive` calls this."""
        body = {"redrive": [letter["id"], letter["created_at"]], "adopt": adopt}
        task_id = await asyncio.to_thread(self.queue.add_redrive, letter, body)
        await self.announce(tasks.chat_of(letter), task_id)
        stopped = await self.stopped(task_id, ("due",))
        if stopped is None or stopped.ending is None:
            raise AlreadyResumed(f"{letter['id']} was dealt with before a worker came to it")
        return stopped.ending

    # What tasks and workers use.

    @property
    def queue(self) -> tasks.Queue:
        return tasks.Queue(self.engine.store.database, self.task_queue, self.engine.policy.recovery.lease)

    def workflow_id(self, chat_id: str) -> str:
        """Under this id Temporal's own tools find the chat."""
        whole = f"{self.task_queue}/{quote(chat_id, safe='/:@')}"
        return whole if len(whole) <= _MAX_WORKFLOW_ID else tasks.id_of(chat_id, self.task_queue)

    async def connect(self, *, lazy: bool = False) -> Client:
        if isinstance(self._temporal, Client):
            return self._temporal
        settings = ClientConfig.load_client_connect_config()
        settings["target_host"] = self._temporal or settings.get("target_host") or "localhost:7233"
        return await Client.connect(**settings, lazy=lazy)

    async def wake(self, chat_id: str, *, is_news: bool = True) -> None:
        """Start the chat's workflow. One that is open gets a signal, if there `is_news` that it would not find."""
        lease = self.engine.policy.recovery.lease
        chat = ChatRef(chat_id, await asyncio.to_thread(self.engine.store.database.identity), lease)
        client = await self._client()
        await client.start_workflow(
            ChatWorkflow.run,
            chat,
            id=self.workflow_id(chat_id),
            task_queue=self.task_queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            task_timeout=timedelta(seconds=min(lease, 10)),
            start_signal="wake" if is_news else None,
            rpc_timeout=_RPC_TIMEOUT,
        )

    async def announce(self, chat_id: str, task_id: str) -> None:
        """It raises nothing, since the task is stored and will be run. A caller who tried again could send it twice."""
        try:
            # A signal for each of a long line of messages would fill the history while the first one runs.
            is_behind = await asyncio.to_thread(self.queue.is_behind_another, task_id)
            await self.wake(chat_id, is_news=not is_behind)
        except (*UNREACHABLE, StoreError) as error:
            text = f"policyloop: the task is stored and a worker will find it, but Temporal was not told: {error}"
            warnings.warn(text, RuntimeWarning, stacklevel=3)

    async def stopped(self, task_id: str, busy_states: Iterable[str]) -> tasks.Task | None:
        """It asks the store, which neither a restart of Temporal nor its limits on updates can disturb."""
        began, problem = time.monotonic(), ""
        while True:
            task = await asyncio.to_thread(self.queue.get, task_id)
            if task is None or task.state not in busy_states:
                break
            if task.problem and task.problem != problem:
                problem = task.problem
                text = f"policyloop: a worker could not run the task, and will try again: {problem}"
                warnings.warn(text, RuntimeWarning, stacklevel=3)
            await asyncio.sleep(min(max((time.monotonic() - began) / 10, _SHORTEST_POLL), _LONGEST_POLL))
        if task and task.state == "failed":
            raise TaskFailed(task.problem)
        return task

    async def _client(self) -> Client:
        if self._lazy_client is None:
            self._lazy_client = await self.connect(lazy=True)
        return self._lazy_client

    async def _tell_of_answer(self, letter_id: str) -> None:
        with suppress(*UNREACHABLE, StoreError, NoSuchLetter):  # then a worker finds the answer in the store
            letter = await asyncio.to_thread(self.engine.store.get, letter_id)
            client = await self._client()
            await client.get_workflow_handle(self.workflow_id(tasks.chat_of(letter))).start_update(
                ChatWorkflow.answered,
                letter_id,
                wait_for_stage=WorkflowUpdateStage.ACCEPTED,
                rpc_timeout=_UPDATE_TIMEOUT,
            )


@dataclass(frozen=True)
class Task:
    """A message that was submitted. It holds nothing but its names, so any process can make it again."""

    app: App = field(repr=False)
    chat_id: str
    key: str

    @property
    def id(self) -> str:
        return tasks.id_of(self.chat_id, self.key)

    async def outcome(self, *, wait_for_people: bool = False) -> Outcome:
        """Wait until its run ends or waits for a person. Giving up on the wait does not cancel the task.

        With `wait_for_people`, go on waiting through approvals and unknown writes. Raises TaskFailed.
        """
        chat, output = self.app.engine.chat(self.chat_id), self.app.options["output"]
        while True:
            await self.app.stopped(self.id, ("due", "waiting") if wait_for_people else ("due",))
            try:
                outcome = await asyncio.to_thread(chat.outcome_of, self.key, output=output)
            except ChatBusy:  # it has been resumed meanwhile
                await asyncio.sleep(_LONGEST_POLL)
                continue
            if outcome is None:
                raise LookupError(f"the chat {self.chat_id!r} has no message with the key {self.key!r}")
            return outcome

    async def cancel(self) -> None:
        """Ask its worker to stop. A run that has begun leaves a letter, and `outcome` tells when it has."""
        await asyncio.to_thread(self.app.queue.cancel, self.id)
        await self.app.announce(self.chat_id, self.id)

    async def retry(self) -> None:
        """Queue it again, if it has failed."""
        await asyncio.to_thread(self.app.queue.retry, self.id, self.chat_id)
        await self.app.announce(self.chat_id, self.id)


def _for_the_api(request: dict[str, Any]) -> dict[str, Any]:
    for name in request.keys() & {"messages", "previous"}:
        raise TypeError(f"a stored chat keeps its own history, so it takes no {name}=")
    for name in request.keys() & {"tools", "deps", "on_event", "output"}:
        raise TypeError(f"{name}= is code, and cannot be sent to a worker: give it to App")
    return plain_request(request)
