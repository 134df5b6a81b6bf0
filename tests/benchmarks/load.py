"""Many `arun`s at once on one engine, beside the same load on a bare loop; and a soak. Linux only.

Run it with `python -m tests.benchmarks.load [--runs 1000] [--soak 100000]`. A tenth of the tool's attempts fail, one
in a hundred hangs, and one run in twenty trips, to a letter that has a target to reach. The tool is no read,
so each run is journalled. In the soak, letters are purged once they have been checked, as an operator would.
"""

import argparse
import asyncio
import gc
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from policyloop import Engine, Tool
from policyloop.store import NoSuchLetter, Store, triage
from policyloop.testing import request_problem
from tests.benchmarks.common import (
    ANSWER,
    REQUEST,
    CannedModel,
    async_client_of,
    lookup,
    scratch_store,
    table,
    tool_result,
)
from tests.benchmarks.scaling import PAYLOADS, one_call

TURNS, ATTEMPTS, BACKOFF = 4, 4, 0.05
FAILING, HUNG, TRIPPING_EVERY = 0.1, 0.01, 20
MOST_OUTPUT_BYTES = 500_000  # about what a model can write in one reply


class Load:
    """The model, the tool and the engine of one experiment. A hung attempt lasts for `hang` seconds, or to the end."""

    def __init__(self, folder, *, latency, timeout, hang=None, hung=HUNG):
        self._model, self._random, self._over = CannedModel(TURNS), random.Random(0), threading.Event()
        self._latency, self._timeout, self._hang, self._hung = latency, timeout, hang, hung
        self.attempts, self.running, self.most_running = Counter(), 0, 0
        self._client, self._tool = async_client_of(self), Tool(self._lookup, "lookup")
        self._target = f"sqlite:///{folder}/target.db"
        self.engine = Engine.from_toml(f"""
            version = 1
            context.number = 0
            tools.lookup = {{ effect = "idempotent", timeout = "{timeout}s" }}
            retry.transient = {{ initial_backoff = "{BACKOFF}s", max_attempts = {ATTEMPTS} }}
            dlq.default.url = "{self._target}"
            [[rules]]
            id = "doomed"
            on = "turn"
            when = "context.number % {TRIPPING_EVERY} == 0 && run.turn == 2"
            action = "trip"
        """)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._over.set()
        self.engine.close()

    async def handler(self, request):
        await asyncio.sleep(self._latency * self._random.uniform(0.5, 1.5))
        return self._model.handler(request)

    def _lookup(self, record_id: int) -> str:
        luck = self._random.random()
        kind = "failed" if luck < FAILING else "hung" if luck < FAILING + self._hung else "fine"
        self.attempts[kind] += 1
        if kind == "failed":
            raise ConnectionRefusedError("The records service is not up.")
        if kind == "hung":
            self._over.wait(self._hang)
        return lookup(record_id)

    async def ours(self, number):
        return await self.engine.arun(
            self._client, **REQUEST, messages=[_task(number)], tools=[self._tool], context={"number": number}
        )

    async def bare(self, number):
        """The least that meets the same faults: a timeout and retries. It stores nothing."""
        messages = [_task(number)]
        for _ in range(TURNS if number % TRIPPING_EVERY else 2):
            reply = await self._client.messages.create(**REQUEST, messages=messages, tools=[self._tool.definition])
            results = [await self._bare_call(block) for block in reply.content if block.type == "tool_use"]
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]

    async def _bare_call(self, use):
        for attempt in range(ATTEMPTS):
            with suppress(OSError):
                text = await asyncio.wait_for(asyncio.to_thread(self._lookup, **use.input), self._timeout)
                return tool_result(use.id, text)
            await asyncio.sleep(BACKOFF * 2**attempt)
        return tool_result(use.id, "The call failed.", is_error=True)

    async def together(self, run, count, spread=0.0):
        """Start `count` runs over `spread` seconds. A run that raises gives its exception."""

        async def arrive(number):
            await asyncio.sleep(spread * number / count)
            self.running += 1
            self.most_running = max(self.most_running, self.running)
            try:
                return await run(number)
            finally:
                self.running -= 1

        return await asyncio.gather(*map(arrive, range(count)), return_exceptions=True)

    def lost_letters(self, outcomes, patience=30):
        """How many tripped runs are not whole in the store, or do not reach the target."""
        tripped = [each for each in outcomes if getattr(each, "status", "") == "tripped"]
        unstored = {each.run_id for each in tripped if not _holds(self.engine.store, each)}
        target, deadline = Store(self._target), time.monotonic() + patience
        while (tripped := [each for each in tripped if not _holds(target, each)]) and time.monotonic() < deadline:
            time.sleep(0.05)
        target.close()
        return len(unstored | {each.run_id for each in tripped})


def _task(number):
    return {"role": "user", "content": f"Look up the records of customer {number}."}


def _holds(store, outcome):
    with suppress(NoSuchLetter):
        return store.get(outcome.dead_letter_id or "")["messages"] == outcome.messages
    return False


def is_sound(number, outcome):
    """Whether a run ended as it should have, with its own history, whole and fit to send."""
    if isinstance(outcome, BaseException) or request_problem({"messages": outcome.messages}):
        return False
    wanted = ("completed", ANSWER, 2 * TURNS) if number % TRIPPING_EVERY else ("tripped", None, 5)
    return (outcome.status, outcome.text, len(outcome.messages)) == wanted and outcome.messages[0] == _task(number)


@contextmanager
def longest_callback(longest, now=time.perf_counter):
    """Notes the longest that one callback held the loop, and apart from that the longest garbage collection."""
    run, collecting = asyncio.Handle._run, Counter()

    def collected(phase, info):
        if phase == "start":
            collecting["began"] = now()
        else:
            collecting["total"] += (seconds := now() - collecting["began"])
            longest["collection"] = max(longest["collection"], seconds)

    def timed(handle):
        began = now() - collecting["total"]
        run(handle)
        longest["callback"] = max(longest["callback"], now() - collecting["total"] - began)

    gc.callbacks.append(collected)
    with patch.object(asyncio.Handle, "_run", timed):
        yield
    gc.callbacks.remove(collected)


async def heartbeat(longest):
    """Notes how late a timer fires, which is what the loop's other users feel."""
    while True:
        due = time.perf_counter() + 0.005
        await asyncio.sleep(0.005)
        longest["lag"] = max(longest["lag"], time.perf_counter() - due)
        longest["threads"] = max(longest["threads"], threading.active_count())


async def burst(is_ours, count, spread):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(count))
    longest = Counter()
    with scratch_store() as folder, Load(folder, latency=2, timeout=2) as load:
        run = load.ours if is_ours else load.bare
        await run(1)  # the SDK imports much on its first request
        gc.collect()
        beat, began = asyncio.create_task(heartbeat(longest)), time.process_time()
        with longest_callback(longest):
            outcomes = await load.together(run, count, spread)
        beat.cancel()
        seconds, lost = time.process_time() - began, ["", ""]
        if is_ours:
            lost = [count - sum(map(is_sound, range(count), outcomes)), load.lost_letters(outcomes)]
        else:
            assert not any(outcomes), next(filter(None, outcomes))
    name = f"{'policyloop' if is_ours else 'Bare loop'}, {f'over {spread} s' if spread else 'all at once'}"
    stalls = (f"{longest[each] * 1000:.0f}" for each in ("callback", "collection", "lag"))
    faults = f"{load.attempts['failed']} / {load.attempts['hung']}"
    return [name, load.most_running, faults, *lost, *stalls, longest["threads"], f"{seconds:.1f}"]


def lone_stalls(size=5_000_000):
    """What one run can do to the loop. Call it first, so that the process's first run is among them."""

    def longest_of(run):
        with longest_callback(longest := Counter(), time.process_time):
            run()
        return f"{longest['callback'] * 1000:.0f}"

    rows = [["The first run of a process", longest_of(one_call(how="arun"))]]
    rows.append(["Its first error", longest_of(one_call(error="No such order.", how="arun"))])
    for name, case in PAYLOADS.items():
        bytes_ = min(size, MOST_OUTPUT_BYTES) if name.startswith("Input") else size
        rows.append([f"{name}, {bytes_ / 1e6:g} MB", longest_of(one_call(**case(bytes_), how="arun"))])
    table("One run alone, without the SDK", ["", "Longest callback, ms of CPU"], rows)


async def soak(count, at_once=100, samples=10):
    rows, lost_runs, lost_letters, size = [], 0, 0, max(count // samples, 1)
    with scratch_store() as folder, Load(folder, latency=0, timeout=0.5, hang=1) as load:
        for start in range(0, count, size):
            numbers, tripped, began = iter(range(start, start + size)), [], time.process_time()
            lost_runs += sum(await asyncio.gather(*(_work(load, numbers, tripped) for _ in range(at_once))))
            milliseconds = (time.process_time() - began) / size * 1000
            lost_letters += load.lost_letters(tripped)
            tripped.clear()
            triage.purge(load.engine.store, triage.Filter())
            rows.append(
                [f"{start + size:,}", lost_runs, lost_letters, *_footprint(load.engine.store), f"{milliseconds:.2f}"]
            )
    header = ["Runs", "Runs lost", "Letters lost", "Resident MB", "Objects", "Threads", "Open files"]
    header += ["Store, MB", "Rows", "ms of CPU a run"]
    table(f"A soak, {at_once} runs at a time", header, rows)


async def _work(load, numbers, tripped):
    """Returns how many of its runs were lost."""
    lost = 0
    for number in numbers:
        outcome = await load.ours(number)
        lost += not is_sound(number, outcome)
        if outcome.status == "tripped":
            tripped.append(outcome)
    return lost


def _footprint(store):
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    files = len(list(Path("/proc/self/fd").iterdir()))
    tables = [name for (name,) in store.database.read("SELECT name FROM sqlite_master WHERE type = 'table'")]
    rows = sum(store.database.read(f"SELECT count(*) FROM {name}")[0][0] for name in tables)
    stored = f"{store.database.file.stat().st_size / 1e6:.1f}"
    return f"{resident / 1e6:.0f}", f"{len(gc.get_objects()):,}", threading.active_count(), files, stored, f"{rows:,}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="at once; 0 for none")
    parser.add_argument("--soak", type=int, default=100_000, help="runs in the soak; 0 for none")
    options = parser.parse_args()
    if options.runs:
        with scratch_store():
            lone_stalls()
        rows = [asyncio.run(burst(is_ours, options.runs, spread)) for is_ours in (False, True) for spread in (2, 0)]
        header = ["Runs start", "Most at once", "Attempts failed / hung", "Runs lost", "Letters lost"]
        header += ["Longest callback, ms", "Longest garbage collection, ms", "Longest lag of a timer, ms"]
        table(f"{options.runs:,} concurrent runs", [*header, "Most threads", "CPU, s"], rows)
        print(
            "\nA callback's time leaves out garbage collection. A timer also waits for all the callbacks ahead of it."
        )
    if options.soak:
        asyncio.run(soak(options.soak))


if __name__ == "__main__":
    main()
