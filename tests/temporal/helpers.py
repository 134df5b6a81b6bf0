"""Running a test's coroutine, workers in this process and in others, and reading Temporal's histories."""

import asyncio
import functools
import multiprocessing
import os
import signal
from contextlib import asynccontextmanager

from temporalio.api.enums.v1 import EventType
from temporalio.client import WorkflowExecutionStatus

from policyloop.cli import main
from policyloop.integrations.temporal import Worker
from policyloop.store import triage
from tests.temporal.shop import SECRET, file

IS_FULL = bool(os.environ.get("POLICYLOOP_FULL_TESTS"))
# A test process has one fork server, so whoever starts it gives this list.
PRELOADED = [__name__, "anthropic.resources", "policyloop.loop.model", "psycopg"]


def in_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), 1800 if IS_FULL else 180))

    return run


async def until(condition):
    while not (found := condition()):
        await asyncio.sleep(0.02)
    return found


@asynccontextmanager
async def working(app, **options):
    worker = Worker(app, **options)
    running = asyncio.create_task(worker.run())
    try:
        yield worker
    finally:
        worker.stop()
        await running
        app.engine.close()


def letters(store, *states):
    return triage.find(store, triage.Filter(state=states or ["open", "paused", "running"]))


async def handle_of(app, chat):
    return (await app.connect()).get_workflow_handle(app.workflow_id(chat))


async def closed(app, chat):
    """How the chat's workflow ended, once it has."""
    handle = await handle_of(app, chat)
    going_on = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)
    while (status := (await handle.describe()).status) in going_on:
        await asyncio.sleep(0.02)
    return status.name


async def histories(app, chat):
    """The chat's last workflow, with those that it continues. None of them may hold any of the conversation."""
    client, found, run_id = await app.connect(), [], None
    while run_id != "":
        found.append(await client.get_workflow_handle(app.workflow_id(chat), run_id=run_id).fetch_history())
        run_id = found[-1].events[0].workflow_execution_started_event_attributes.continued_execution_run_id
        for event in found[-1].events:
            assert SECRET.encode() not in event.SerializeToString(), event
    return found


async def kinds_of_events(app, chat):
    events = [event for history in await histories(app, chat) for event in history.events]
    return [EventType.Name(event.event_type).removeprefix("EVENT_TYPE_") for event in events]


def _work(environment, arguments):
    os.environ.clear()
    os.environ.update(environment)
    with file("workers.log").open("a") as log:
        os.dup2(log.fileno(), 2)
    main(["worker", "--app", "tests.temporal.shop:app", *arguments])


class Workers:
    """Processes of `policyloop worker`. They are forked from one that has done the imports, so they start fast."""

    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(PRELOADED)
        self._all = []

    def start(self, *arguments):
        self._all.append(self._context.Process(target=_work, args=(dict(os.environ), arguments)))
        self._all[-1].start()
        return self._all[-1]

    def close(self):
        for process in self._all:
            process.kill()
            process.join()


def freeze(process):
    os.kill(process.pid, signal.SIGSTOP)


def thaw(process):
    os.kill(process.pid, signal.SIGCONT)
