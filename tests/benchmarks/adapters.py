"""What each adapter adds to its framework's CPU a turn. Run it with `python -m tests.benchmarks.adapters`.

Each turn has one call of a sync tool that returns at once, so nothing hides the cost of the policy. As a write, the
call is saved to the journal before it runs, and again before the next request.
"""

import argparse
import asyncio
import gc
import itertools
import random
from functools import partial
from statistics import median

from tests.benchmarks import peers  # isort: skip - it turns the frameworks' telemetry off before they load
from langchain.agents.middleware import AgentMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.usage import UsageLimits

from policyloop import Engine
from policyloop.integrations.langchain import PolicyMiddleware
from policyloop.integrations.pydantic_ai import PolicyCapability
from tests.benchmarks.common import (
    ANSWER,
    MESSAGES,
    PROMPT,
    CannedModel,
    async_client_of,
    cpu_seconds,
    lookup,
    scratch_store,
    table,
)


class EmptyHooks(AgentMiddleware):
    """The hooks that the adapter uses, doing nothing: what LangChain itself charges for them."""

    def wrap_model_call(self, request, handler):
        return handler(request)

    awrap_model_call = wrap_tool_call = awrap_tool_call = wrap_model_call

    def after_agent(self, state, runtime):
        return None

    async def aafter_agent(self, state, runtime):
        return None


class EmptyCapability(AbstractCapability):
    """Likewise for pydantic-ai, which calls most hooks of any capability."""

    async def after_model_request(self, ctx, *, request_context, response):
        return response


def idle_tools(count):
    """Tools that are offered and never called."""

    def idle(number):
        def tool(record_id: int) -> str:
            """Does nothing."""

        tool.__name__ = f"idle_{number}"
        return tool

    return [idle(number) for number in range(count)]


def frameworks(turns, wait, effect, tool_count):
    model, limits = CannedModel(turns), UsageLimits(request_limit=turns + 1)
    engine = Engine.from_toml(f'version = 1\n[tools.lookup]\neffect = "{effect}"')
    tools, threads = [lookup, *idle_tools(tool_count - 1)], itertools.count()

    def pydantic_ai(*capabilities):
        agent = peers.pydantic_agent(async_client_of(model), tools, capabilities=capabilities)
        return lambda: wait(agent.run(PROMPT, usage_limits=limits)).output

    def langchain(is_async, saver, *middleware):
        graph = peers.langchain_agent(model, tools, middleware=middleware, checkpointer=saver)

        def job():
            state, config = {"messages": MESSAGES}, {"configurable": {"thread_id": str(next(threads))}}
            result = wait(graph.ainvoke(state, config)) if is_async else graph.invoke(state, config)
            return result["messages"][-1].text

        return job

    layers = {"bare": [], "ours": [PolicyCapability(engine)], "empty": [EmptyCapability()]}
    yield "pydantic-ai", {label: pydantic_ai(*capabilities) for label, capabilities in layers.items()}
    kinds = {"sync": (False, None), "async": (True, None), "sync, checkpointer": (False, InMemorySaver())}
    for kind, options in kinds.items():
        layers = {"bare": [], "ours": [PolicyMiddleware(engine)], "empty": [EmptyHooks()]}
        yield f"LangChain, {kind}", {label: langchain(*options, *middleware) for label, middleware in layers.items()}


def finished(job):
    assert job() == ANSWER


def rounds_of(jobs, count):
    """Each round's CPU times, in a new order each time. A ratio within a round is safe from the machine's drift."""
    for job in jobs.values():
        finished(job)
    gc.collect()
    gc.freeze()  # or whoever sets off a full collection pays for everyone's imports
    orders = (random.Random(seed).sample(list(jobs), len(jobs)) for seed in range(count))
    rounds = [{label: cpu_seconds(partial(finished, jobs[label])) for label in order} for order in orders]
    gc.unfreeze()
    return rounds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs="+", default=[10, 50])
    parser.add_argument("--effects", nargs="+", choices=["read", "write"], default=["read", "write"])
    parser.add_argument("--tools", type=int, default=1, help="how many are offered")
    parser.add_argument("--sample", type=int, default=400, help="turns to time for each agent and length")
    options, rows = parser.parse_args(), []
    with scratch_store(), asyncio.Runner() as loop:
        for effect, turns in itertools.product(options.effects, options.turns):
            for name, jobs in frameworks(turns, loop.get_loop().run_until_complete, effect, options.tools):
                rounds = rounds_of(jobs, max(1, options.sample // turns))
                ms = [median(each[label] for each in rounds) / turns * 1000 for label in ("bare", "ours")]
                added = [median(each[label] / each["bare"] for each in rounds) - 1 for label in ("ours", "empty")]
                rows.append([name, effect, turns, *(f"{each:.2f}" for each in ms), *(f"{each:+.1%}" for each in added)])
    table(
        "CPU a turn", ["Framework", "Tool", "Turns", "ms, alone", "ms, with a policy", "Added", "By empty hooks"], rows
    )


if __name__ == "__main__":
    main()
