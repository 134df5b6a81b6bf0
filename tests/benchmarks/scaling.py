"""How our own cost grows: with turns, tools, rules, the size of a call, and calls in parallel; and each command's time.

Run it with `python -m tests.benchmarks.scaling [PART...]`. The SDK's work is left out, except in the commands.
"""

import argparse
import asyncio
import gc
import json
import tracemalloc
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import anthropic

from policyloop import Engine, Tool
from policyloop.testing import call
from tests.benchmarks.commands import command_times
from tests.benchmarks.common import (
    ANSWER,
    MESSAGES,
    REQUEST,
    CannedModel,
    async_client_of,
    client_of,
    cpu_seconds,
    interleaved,
    lookup,
    scratch_store,
    table,
)

LONG = "version = 1\nbudget.max_turns = 10_000\n"
READS = 'tools."*".effect = "read"\n'
_LEAK = "GET /v1?api_key=vT7qLw2pXz9c gave 403\n"


def without_sdk(model, is_async=False):
    """A real client whose `create` hands back the canned reply at once. Nothing may reach its transport."""

    def create(*, messages, **request):
        return SimpleNamespace(http_response=SimpleNamespace(content=model.body(len(messages.model_dump()) // 2)))

    async def acreate(**request):
        return create(**request)

    def refuse(request):
        raise SystemExit("the engine has reached the SDK by a way that this benchmark does not cut off")

    client = (async_client_of if is_async else client_of)(SimpleNamespace(handler=refuse)).with_options(max_retries=0)
    client.messages.with_raw_response.create = acreate if is_async else create
    return client


def job(model, policy=LONG, tools=(lookup,), how="run", failures=0):
    """A run that is ready to be timed, and that checks that it did all that it was meant to."""
    engine, client = Engine.from_toml(policy), without_sdk(model, how == "arun")
    task = {**REQUEST, "messages": MESSAGES, "tools": tools}

    def guarded():
        with engine.guard(**task) as guard:
            while not guard.done:
                guard.step(json.loads(model.body(len(guard.request["messages"]) // 2)))
        return guard.outcome

    ways = {"run": lambda: engine.run(client, **task), "arun": lambda: asyncio.run(engine.arun(client, **task))}

    def checked():
        outcome = ways.get(how, guarded)()
        assert (outcome.text, len(outcome.failed_calls)) == (ANSWER, failures), (outcome.reason, outcome.failed_calls)

    return checked


def growth(title, unit, sizes, cases, options, per=lambda size: size):
    """A table of microseconds for each `unit`. A case makes a job of a size."""
    rows = []
    for name, case in cases.items():
        times = interleaved({size: case(size) for size in sizes}, options.rounds)
        each = [times[size] / per(size) for size in sizes]
        rows.append([name, *(f"{seconds * 1e6:,.0f}" for seconds in each), f"{each[-1] / each[0]:.1f}x"])
    table(f"{title} (µs of CPU a {unit})", ["", *(f"{size:,}" for size in sizes), "last / first"], rows)


def turns(options):
    def in_doubt(record_id: int):
        if record_id % 2:
            raise TimeoutError("no reply")
        return "Sent."

    scans = LONG + _rule(0, "lookup", 'run.history.exists(c, c.tool == "refund")')
    cases = {
        "run": lambda n: job(CannedModel(n)),
        "arun": lambda n: job(CannedModel(n), how="arun"),
        "guard": lambda n: job(CannedModel(n), how="guard"),
        "run, counting dollars": lambda n: job(CannedModel(n), LONG + "budget.max_cost_usd = 1e6"),
        "run, half the writes timing out": lambda n: job(
            CannedModel(n), tools=[Tool(in_doubt, "lookup")], failures=n // 2
        ),
        "run, with a rule that searches `run.history`": lambda n: job(CannedModel(n), scans),
        "run, with checkpoints": lambda n: job(CannedModel(n), LONG + "recovery.checkpoints = true"),
    }
    growth("Turns in a run", "turn", (10, 100, options.most), cases, options)


class Anew:
    """Makes its tools each time that it is read, as a request handler with closures does."""

    def __init__(self, make, count):
        self._make, self._count = make, count

    def __iter__(self):
        return iter(self._make(self._count))


def tools(options):
    def functions(count):
        def make(name):
            def tool(record_id: int, region: str = "eu", fields: list[str] | None = None) -> str:
                """Look up a record by its id."""
                return "Found."

            tool.__name__ = name
            return tool

        return [make(f"tool_{n}" if n else "lookup") for n in range(count)]

    kinds = {
        "typed functions": lambda fn: fn,
        "`@beta_tool`": anthropic.beta_tool,
        "`Tool` with a schema": lambda fn: Tool(fn, input_schema=Tool(fn).definition["input_schema"]),
    }
    cases = {
        name: lambda n, kind=kind: job(CannedModel(10), tools=[kind(fn) for fn in functions(n)])
        for name, kind in kinds.items()
    }
    cases["typed functions, defined anew for each run"] = lambda n: job(CannedModel(10), tools=Anew(functions, n))
    growth("Tools in a run of 10 turns", "turn", (1, 200), cases, options, per=lambda _: 10)


def _rule(n, tool, when):
    return f'[[rules]]\nid = "r{n}"\non = "tool_call"\ntools = ["{tool}"]\naction = "trip"\nwhen = \'{when}\'\n'


def rules(options):
    def case(tool, count):
        when = 'call.input.record_id > {} && run.turn > 1 && tool.effect == "write"'
        return job(CannedModel(10), LONG + "".join(_rule(n, tool.format(n), when.format(n + 99)) for n in range(count)))

    names = {"naming this tool": "lookup", "naming other tools": "other_{}", "naming others by a glob": "other_{}_*"}
    cases = {name: partial(case, tool) for name, tool in names.items()}
    growth("Rules in a run of 10 turns", "turn", (10, options.most), cases, options, per=lambda _: 10)


def parallel(options):
    async def alookup(record_id: int):
        await asyncio.sleep(0.01)
        return lookup(record_id)

    def case(policy, tool, how, count):
        model = CannedModel(2, lambda _: [call("lookup", {"record_id": n}) for n in range(count)])
        return job(model, policy, [Tool(tool, "lookup")], how)

    cases = {"run, sync writes": partial(case, LONG, lookup, "run")}
    for how in ("run", "arun"):
        cases[f"{how}, sync reads"] = partial(case, LONG + READS, lookup, how)
        cases[f"{how}, async reads that wait"] = partial(case, LONG + READS, alookup, how)
    growth("Calls in one turn", "call", (1, 10, 100, options.most), cases, options)


def _text(size, line="2027-01-02 worker 7 took the order from the queue, and wrote it to the ledger in 12 ms\n"):
    return (line * (size // len(line) + 1))[:size]


def _records(size):
    return [{"id": n, "name": f"customer {n}", "balance": n * 1.0, "tags": ["new", "eu"]} for n in range(size // 80)]


def one_call(input=None, result="Done.", error=None, policy="", schema=None, how="run"):
    def act(**input):
        if error:
            raise RuntimeError(error)
        return result

    model = CannedModel(2, lambda _: [call("act", {"data": input})])
    tool = Tool(act, input_schema={"type": "object", "properties": {"data": schema or {}}})
    return job(model, LONG + policy, [tool], how, failures=int(bool(error or schema)))


# From a size in bytes to the keywords of `one_call`.
PAYLOADS = {
    "Result, text": lambda size: {"result": _text(size)},
    "Result, records": lambda size: {"result": _records(size)},
    "Result, JSON read by `failed_when`": lambda size: {
        "result": json.dumps({"rows": _records(size)}),
        "policy": "tools.act.failed_when = 'has(result.json.error)'",
    },
    "Error, a log": lambda size: {"error": _text(size)},
    "Error, a secret on each line": lambda size: {"error": _text(size, _LEAK)},
    "Error, one word": lambda size: {"error": _text(size, "Qk7x")},
    "Error, uncapped, so all is scrubbed": lambda size: {
        "error": _text(size, _text(10_000) + " " + _LEAK),
        "policy": "tools.act.max_result_chars = 100_000_000",
    },
    "Input, text (fingerprinted)": lambda size: {"input": _text(size)},
    "Input, records": lambda size: {"input": _records(size)},
    "Input, every record invalid": lambda size: {"input": _records(size), "schema": {"items": {"type": "string"}}},
}


def _seconds_without_gc(run):
    """A full collection costs what the whole process holds, and comes or not by chance: it would hide our growth."""
    gc.disable()
    try:
        return cpu_seconds(run)
    finally:
        gc.enable()


def _peak_bytes(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def payloads(options):
    large, rows = int(options.megabytes * 1e6), []
    sizes = (100, large // 10, large)
    for name, case in PAYLOADS.items():
        one_call(**case(100))()
        runs = (one_call(**case(size)) for size in sizes)
        times, peaks = zip(*((_seconds_without_gc(run), _peak_bytes(run)) for run in runs), strict=True)
        row = [name, *(f"{seconds * 1000:,.1f}" for seconds in times), f"{times[2] / times[1]:.1f}x"]
        rows.append([*row, *(f"{peak / 1e6:,.1f}" for peak in peaks[1:]), f"{peaks[2] / peaks[1]:.1f}x"])
    small, big = (f"{size / 1e6:g} MB" for size in sizes[1:])
    header = ["", "ms, 100 B", f"ms, {small}", f"ms, {big}", "growth", f"MB, {small}", f"MB, {big}", "growth"]
    table(
        "A run with one large call (CPU less garbage collection; Python's peak memory beyond the payload)", header, rows
    )


def commands(options):
    with scratch_store() as folder:
        command_times(Path(folder), options.rounds)


PARTS = {part.__name__: part for part in (turns, tools, rules, parallel, payloads, commands)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--most", type=int, default=1000, help="the most turns, rules and parallel calls")
    parser.add_argument("--megabytes", type=float, default=50, help="the largest payload")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part named {', '.join(unknown)}")
    for name in options.parts or PARTS:
        with scratch_store():
            PARTS[name](options)


if __name__ == "__main__":
    main()
