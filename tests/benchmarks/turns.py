"""CPU a turn, beside bare SDK loops and the peers, interleaved in one run.

Run it with `python -m tests.benchmarks.turns [--chart PATH]`. Each turn has one call of a sync tool that returns at
once. Whatever a program would make once, such as a client, an engine or an agent, is made before the timing starts.
"""

import argparse
import asyncio
from functools import partial
from pathlib import Path

import anthropic

from policyloop import Engine, Tool
from tests.benchmarks.chart import bar_chart
from tests.benchmarks.common import (
    ANSWER,
    MESSAGES,
    PROMPT,
    REQUEST,
    CannedModel,
    async_client_of,
    client_of,
    interleaved,
    lookup,
    scratch_store,
    table,
    tool_result,
)

BARE, BARE_ASYNC, BARE_STREAMED = "Bare SDK loop", "Bare async loop", "Bare streaming loop"
OURS, GUARD = "policyloop run", "policyloop guard, in your own loop"
BASELINES = {"policyloop arun": BARE_ASYNC, "policyloop run, streamed": BARE_STREAMED}
WITH_TOOLS = {**REQUEST, "tools": [Tool(lookup).definition]}


def answered(messages, reply, as_dicts=False):
    """Add a reply and its calls' results to the history. Returns whether there were any."""
    results = [tool_result(block.id, lookup(**block.input)) for block in reply.content if block.type == "tool_use"]
    content = [block.to_dict() for block in reply.content] if as_dicts else reply.content
    messages += [{"role": "assistant", "content": content}, {"role": "user", "content": results}]
    return bool(results)


def bare(ask, as_dicts=False):
    messages = list(MESSAGES)
    while answered(messages, reply := ask(messages=messages, **WITH_TOOLS), as_dicts):
        pass
    return reply.content[0].text


async def bare_async(client):
    messages = list(MESSAGES)
    while answered(messages, reply := await client.messages.create(messages=messages, **WITH_TOOLS)):
        pass
    return reply.content[0].text


def streamed(client, **request):
    with client.messages.stream(**request) as stream:
        return stream.get_final_message()


def own_loop(engine, client, task):
    with engine.guard(**task) as guard:
        while not guard.done:
            guard.step(client.messages.create(**guard.request))
    return guard.outcome.text


def own_jobs(model, wait):
    client, async_client, engine = client_of(model), async_client_of(model), Engine()
    task = {**REQUEST, "messages": MESSAGES, "tools": [Tool(lookup, effect="write")]}  # and so journalled
    reads = [Tool(lookup, effect="read")]
    return {
        BARE: lambda: bare(client.messages.create),
        "Bare SDK loop, history as dicts": lambda: bare(client.messages.create, as_dicts=True),
        OURS: lambda: engine.run(client, **task).text,
        "policyloop run, a read": lambda: engine.run(client, **{**task, "tools": reads}).text,
        GUARD: lambda: own_loop(engine, client, task),
        BARE_ASYNC: lambda: wait(bare_async(async_client)),
        "policyloop arun": lambda: wait(engine.arun(async_client, **task)).text,
        BARE_STREAMED: lambda: bare(partial(streamed, client)),
        "policyloop run, streamed": lambda: engine.run(client, **task, stream=True).text,
    }


def peer_jobs(model, wait, turns):
    from pydantic_ai.usage import UsageLimits

    from tests.benchmarks import peers

    runner = partial(
        client_of(model).beta.messages.tool_runner, **REQUEST, messages=MESSAGES, tools=[anthropic.beta_tool(lookup)]
    )
    agent = peers.pydantic_agent(async_client_of(model), [lookup], capabilities=peers.pydantic_guards(total=turns))
    limits = UsageLimits(request_limit=turns + 1)
    graph = peers.langchain_agent(model, [lookup], middleware=peers.langchain_guards(turns, ["lookup"]))
    return {
        "SDK tool runner": lambda: runner(thread=False).until_done().content[0].text,
        "SDK tool runner, history on the server": lambda: runner().until_done().content[0].text,
        "pydantic-ai + harness": lambda: wait(agent.run(PROMPT, usage_limits=limits)).output,
        "LangChain + middleware": lambda: graph.invoke({"messages": MESSAGES})["messages"][-1].text,
    }


def finished(job):
    text = job()
    assert text == ANSWER, f"the run ended early, with {text!r}"


def seconds_a_turn(turns, rounds, with_peers):
    model = CannedModel(turns)
    with asyncio.Runner() as loop:
        wait = loop.get_loop().run_until_complete
        jobs = own_jobs(model, wait) | (peer_jobs(model, wait, turns) if with_peers else {})
        times = interleaved({name: partial(finished, job) for name, job in jobs.items()}, rounds)
    return {name: seconds / turns for name, seconds in times.items()}


def report(figures):
    header, rows = ["Loop"], {name: [name] for name in next(iter(figures.values()))}
    for turns, times in figures.items():
        header += [f"ms, {turns} turns", "x bare", "x policyloop run"]
        for name, seconds in times.items():
            bare_seconds = seconds if name in BASELINES.values() else times[BASELINES.get(name, BARE)]
            rows[name] += [f"{seconds * 1000:.2f}", f"{seconds / bare_seconds:.2f}", f"{seconds / times[OURS]:.1f}"]
    table("CPU a turn", header, rows.values())
    print("\nAn async or streamed run is set against the bare loop of its own kind.")


def chart(figures):
    groups = {
        f"A run of {turns} turns": [
            (name, times[name], f"{times[name] * 1000:.2f} ms, {times[name] / times[BARE]:.1f}x")
            for name in sorted(times.keys() - {GUARD, *BASELINES, *BASELINES.values()}, key=times.get)
        ]
        for turns, times in figures.items()
    }
    return bar_chart("CPU a turn, and its ratio to a bare SDK loop (less is better)", groups)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--sample", type=int, default=700, help="turns to time for each loop and length")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    options = parser.parse_args()
    with scratch_store():
        figures = {
            turns: seconds_a_turn(turns, max(1, options.sample // turns), not options.no_peers)
            for turns in options.turns
        }
    report(figures)
    if options.chart:
        options.chart.write_text(chart(figures), encoding="utf-8")


if __name__ == "__main__":
    main()
