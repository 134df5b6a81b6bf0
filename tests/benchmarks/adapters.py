"""What each adapter adds to its framework's CPU a turn. Run it with `python -m tests.benchmarks.adapters`.

Each turn has one call of a sync tool that returns at once, so nothing hides the cost of the policy.
"""

import argparse
import asyncio
import gc
import random
from functools import partial
from statistics import median

from tests.benchmarks import peers  # isort: skip - it turns the frameworks' telemetry off before they load
from langchain.agents.middleware import AgentMiddleware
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


def frameworks(turns, wait):
    model, engine, limits = CannedModel(turns), Engine(), UsageLimits(request_limit=turns + 1)

    def pydantic_ai(*capabilities):
        agent = peers.pydantic_agent(async_client_of(model), [lookup], capabilities=capabilities)
        return lambda: wait(agent.run(PROMPT, usage_limits=limits)).output

    def langchain(is_async, *middleware):
        graph, state = peers.langchain_agent(model, [lookup], middleware=middleware), {"messages": MESSAGES}
        return lambda: (wait(graph.ainvoke(state)) if is_async else graph.invoke(state))["messages"][-1].text

    layers = {"bare": [], "ours": [PolicyCapability(engine)], "empty": [EmptyCapability()]}
    yield "pydantic-ai", {label: pydantic_ai(*capabilities) for label, capabilities in layers.items()}
    for name, is_async in (("LangChain, sync", False), ("LangChain, async", True)):
        layers = {"bare": [], "ours": [PolicyMiddleware(engine)], "empty": [EmptyHooks()]}
        yield name, {label: langchain(is_async, *middleware) for label, middleware in layers.items()}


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
    parser.add_argument("--sample", type=int, default=1500, help="turns to time for each agent and length")
    options, rows = parser.parse_args(), []
    with scratch_store(), asyncio.Runner() as loop:
        for turns in options.turns:
            for name, jobs in frameworks(turns, loop.get_loop().run_until_complete):
                rounds = rounds_of(jobs, max(1, options.sample // turns))
                ms = [median(each[label] for each in rounds) / turns * 1000 for label in ("bare", "ours")]
                added = [median(each[label] / each["bare"] for each in rounds) - 1 for label in ("ours", "empty")]
                rows.append([name, turns, *(f"{each:.2f}" for each in ms), *(f"{each:+.1%}" for each in added)])
    table("CPU a turn", ["Framework", "Turns", "ms, alone", "ms, with a policy", "Added", "By empty hooks"], rows)


if __name__ == "__main__":
    main()
