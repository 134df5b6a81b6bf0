"""The durable set-ups of `durable.py`. Each is made in a process of its own.

A set-up is an async generator. It yields `run`, which takes a new task to its end, and `recover`, which finishes the
task that an earlier process was killed in, by whatever that set-up offers for it.
"""

from tests.benchmarks.peers import langchain_agent, pydantic_agent  # first, as it switches their telemetry off

# isort: split
import asyncio
import logging
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any

from dbos import DBOS, SetWorkflowID
from langchain.agents import AgentState
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph.message import _messages_delta_reducer
from pydantic_ai import UsageLimits
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin, TemporalDurability
from temporalio import workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.worker import Worker as TemporalWorker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from policyloop import Engine
from policyloop.integrations.temporal import App, Worker
from tests.benchmarks.common import MESSAGES, PROMPT, REQUEST, async_client_of, client_of

NO_LIMIT = UsageLimits(request_limit=None)


@dataclass
class Setting:
    model: Any
    tool: Any
    database: str
    temporal: str
    queue: str
    dead_after: float  # seconds. Short only where a process is killed, so that the benchmark need not wait
    is_worker: bool = True  # on Temporal, a process may only submit


def _engine(setting):
    policy = f"recovery = {{ checkpoints = true, lease = '{setting.dead_after}s' }}\nbudget.max_turns = 1000"
    return Engine.from_toml(policy, store=setting.database)


async def ours_on_postgres(setting):
    client, tools = client_of(setting.model), [setting.tool]

    async def run(name):
        return engine.chat(name).send(client, PROMPT, tools=tools, **REQUEST).text

    async def recover(name):
        while engine.chat(name).outcome is None:
            await asyncio.sleep(0.1)
        return engine.chat(name).resume(client, tools=tools).text

    with _engine(setting) as engine:
        yield run, recover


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


class DeltaState(AgentState):
    messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]


async def langgraph(setting, state_schema=None):
    def invoke(given, name):
        config = {"configurable": {"thread_id": name}, "recursion_limit": 1000}
        return agent.invoke(given, config, durability="sync")["messages"][-1].text

    async def run(name):
        return invoke({"messages": MESSAGES}, name)

    async def recover(name):
        return invoke(None, name)

    with PostgresSaver.from_conn_string(setting.database) as saver:
        saver.setup()
        agent = langchain_agent(setting.model, [setting.tool], checkpointer=saver, state_schema=state_schema)
        yield run, recover


def langgraph_with_deltas(setting):
    return langgraph(setting, DeltaState)


async def pydantic_on_dbos(setting):
    config = {"name": "benchmark", "system_database_url": setting.database, "application_version": "1"}
    DBOS(config={**config, "enable_otlp": False, "log_level": "ERROR"})
    tools = [DBOS.step()(setting.tool)]  # a tool that does I/O is to be a step
    agent = pydantic_agent(async_client_of(setting.model), tools, name="benchmark", capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def task():
        return (await agent.run(PROMPT, usage_limits=NO_LIMIT)).output

    async def run(name):
        with SetWorkflowID(name):
            return await task()

    async def recover(name):
        return await (await DBOS.retrieve_workflow_async(name)).get_result()

    DBOS.launch()
    yield run, recover
    DBOS.destroy()


AGENTS = []  # a workflow finds its agent in its module


@workflow.defn
class AgentWorkflow:
    @workflow.run
    async def run(self) -> str:
        return (await AGENTS[0].run(PROMPT, usage_limits=NO_LIMIT)).output


async def pydantic_on_temporal(setting, **activity_config):
    logging.getLogger("temporalio").setLevel(logging.ERROR)
    timeout = timedelta(seconds=setting.dead_after)
    durability = TemporalDurability(activity_config={"start_to_close_timeout": timeout, **activity_config})
    agent = pydantic_agent(async_client_of(setting.model), [setting.tool], name="benchmark", capabilities=[durability])
    AGENTS.append(agent)
    client = await Client.connect(setting.temporal, plugins=[PydanticAIPlugin()])

    async def run(name):
        return await client.execute_workflow(AgentWorkflow.run, id=f"{setting.queue}/{name}", task_queue=setting.queue)

    async def recover(name):
        return await client.get_workflow_handle(f"{setting.queue}/{name}").result()

    # Passed through, or the sandbox would import this module again for each run.
    runner = SandboxedWorkflowRunner(restrictions=SandboxRestrictions.default.with_passthrough_modules("tests"))
    options = {"workflows": [AgentWorkflow], "plugins": [AgentPlugin(agent)], "workflow_runner": runner}
    async with TemporalWorker(client, task_queue=setting.queue, **options) if setting.is_worker else nullcontext():
        yield run, recover


def pydantic_on_temporal_with_one_attempt(setting):
    return pydantic_on_temporal(setting, retry_policy=RetryPolicy(maximum_attempts=1))
