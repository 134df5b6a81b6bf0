"""Our durable set-ups. The peers' are in `durable_peers.py`. Each is made in a process of its own.

A set-up is an async generator. It yields `run`, which takes the task with a given name to its end, and `recover`, which
finishes the task that an earlier process was killed in. Each uses whatever it offers against a task that comes twice.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

from temporalio.client import Client

from policyloop import Engine
from policyloop.integrations.temporal import App, Worker
from tests.benchmarks.common import PROMPT, REQUEST, async_client_of, client_of


@dataclass
class Setting:
    model: Any
    tool: Any
    database: str
    temporal: str
    queue: str
    dead_after: float  # seconds. Short only where a process is killed, so that the benchmark need not wait
    is_worker: bool = True  # on Temporal, a process may only submit
    replica: str = "first"  # a process that takes the place of a dead one has its name


def _engine(setting):
    policy = f"recovery = {{ checkpoints = true, lease = '{setting.dead_after}s' }}\nbudget.max_turns = 1000"
    return Engine.from_toml(policy, store=setting.database)


async def ours_on_postgres(setting):
    client, tools = client_of(setting.model), [setting.tool]

    async def run(name):
        return engine.chat(name).send(client, PROMPT, key="1", tools=tools, **REQUEST).text

    async def recover(name):
        while engine.chat(name).outcome is None:
            await asyncio.sleep(0.1)
        return engine.chat(name).resume(client, tools=tools).text

    with _engine(setting) as engine:
        yield run, recover


async def ours_on_postgres_at_once(setting):
    """As a service would: `asend`, so that chats run side by side."""
    client, tools = async_client_of(setting.model), [setting.tool]

    async def run(name):
        return (await engine.chat(name).asend(client, PROMPT, key="1", tools=tools, **REQUEST)).text

    with _engine(setting) as engine:
        yield run, None


async def ours_on_temporal(setting):
    async def run(name):
        return (await (await app.submit(name, PROMPT, key="1")).outcome()).text

    async def recover(name):
        return (await app.task(name, "1").outcome()).text

    with _engine(setting) as engine:
        where = {"temporal": await Client.connect(setting.temporal), "task_queue": setting.queue}
        app = App(engine, async_client_of(setting.model), tools=[setting.tool], **where, **REQUEST)
        if not setting.is_worker:
            yield run, recover
            return
        worker = Worker(app)
        working = asyncio.create_task(worker.run())
        yield run, recover
        worker.stop()
        await working


OURS = {"policyloop on PostgreSQL": ours_on_postgres, "policyloop on Temporal": ours_on_temporal}
