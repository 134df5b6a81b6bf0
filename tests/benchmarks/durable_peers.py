"""The peers' durable set-ups, in the form that `durable_contenders.py` describes."""

from tests.benchmarks.peers import langchain_agent, pydantic_agent  # first: it switches telemetry off

# isort: split
import logging
from contextlib import nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Annotated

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
from temporalio.common import RetryPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.worker import Worker as TemporalWorker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from tests.benchmarks.common import MESSAGES, PROMPT, async_client_of

NO_LIMIT = UsageLimits(request_limit=None)


class DeltaState(AgentState):
    messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]


async def langgraph(setting, state_schema=None, *, looks_first=False):
    """It has no key for a message. With `looks_first` the caller goes on with a thread that has begun."""

    def invoke(given, name):
        config = {"configurable": {"thread_id": name}, "recursion_limit": 1000}
        return agent.invoke(given, config, durability="sync")["messages"][-1].text

    async def run(name):
        has_begun = looks_first and agent.get_state({"configurable": {"thread_id": name}}).values
        return invoke(None if has_begun else {"messages": MESSAGES}, name)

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
    DBOS(config={**config, "executor_id": setting.replica, "enable_otlp": False, "log_level": "ERROR"})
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
    options = {"name": "benchmark", "capabilities": [durability]}
    agent = pydantic_agent(async_client_of(setting.model), [setting.tool], **options)
    AGENTS.append(agent)
    client = await Client.connect(setting.temporal, plugins=[PydanticAIPlugin()])

    async def run(name):
        once = {"id": f"{setting.queue}/{name}", "id_reuse_policy": WorkflowIDReusePolicy.REJECT_DUPLICATE}
        with suppress(WorkflowAlreadyStartedError):
            await client.start_workflow(AgentWorkflow.run, task_queue=setting.queue, **once)
        return await recover(name)

    async def recover(name):
        return await client.get_workflow_handle(f"{setting.queue}/{name}").result()

    # Passed through, or the sandbox would import this module again for each run.
    runner = SandboxedWorkflowRunner(restrictions=SandboxRestrictions.default.with_passthrough_modules("tests"))
    options = {"workflows": [AgentWorkflow], "plugins": [AgentPlugin(agent)], "workflow_runner": runner}
    async with TemporalWorker(client, task_queue=setting.queue, **options) if setting.is_worker else nullcontext():
        yield run, recover


def pydantic_on_temporal_with_one_attempt(setting):
    """`ReportToolErrors` would not save the run: its manual says that it leaves an activity's failure alone."""
    return pydantic_on_temporal(setting, retry_policy=RetryPolicy(maximum_attempts=1))


FOR_COSTS = {
    "LangGraph on PostgreSQL": langgraph,
    "LangGraph on PostgreSQL, with `DeltaChannel` (beta)": langgraph_with_deltas,
    "pydantic-ai on DBOS": pydantic_on_dbos,
    "pydantic-ai on Temporal": pydantic_on_temporal,
}
FOR_FAULTS = {
    "LangGraph on PostgreSQL": partial(langgraph, looks_first=True),
    "pydantic-ai on DBOS": pydantic_on_dbos,
    "pydantic-ai on Temporal": pydantic_on_temporal,
    "pydantic-ai on Temporal, one attempt": pydantic_on_temporal_with_one_attempt,
}
