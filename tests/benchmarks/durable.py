"""Saving every turn, beside LangGraph on PostgreSQL and pydantic-ai on DBOS and on Temporal.

Run it with `python -m tests.benchmarks.durable [ROUNDS]`. Each turn has one write with a result of 2 kB. Each set-up
has a worker process and a database of its own, and they take turns. On Temporal a second process submits the tasks.
What it has written is PostgreSQL's write-ahead log and, on Temporal, the workflow's history.
"""

import asyncio
import os
import random
import secrets
import sys
import time
from itertools import chain
from statistics import median

from temporalio.client import Client

from policyloop.testing import call
from tests.benchmarks.common import ANSWER, CannedModel, table
from tests.benchmarks.durable_contenders import OURS, Setting
from tests.benchmarks.durable_processes import with_servers

LENGTHS = (10, 100)
TURNS_A_ROUND = 100  # short runs are repeated to make this many


def record(number):
    """Words and numbers, which compress about as well as real records do."""
    chance = random.Random(number)
    words = ("order", "customer", "shipped", "paid", "invoice", "address", "warehouse", "pending", "total", "the")
    return " ".join(f"{chance.choice(words)} {chance.randrange(10**6)}" for _ in range(200))[:2000]


RECORDS = [record(number) for number in range(max(LENGTHS))]


class Records:
    """A model for runs of each length, and the tool that it calls."""

    def __init__(self):
        self.turns, self.saved = LENGTHS[0], 0
        self._models = {n: CannedModel(n, lambda turn: [call("save_record", {"record_id": turn})]) for n in LENGTHS}

        def save_record(record_id: int) -> str:
            """Save a record, and return it."""
            self.saved += 1
            return RECORDS[record_id]

        self.tool = save_record

    def handler(self, request):
        return self._models[self.turns].handler(request)


async def serve(set_up, place, is_worker, pipe):
    """For each job it runs the tasks, if there are any, and tells its CPU time and how many records it has saved."""
    records = Records()
    setting = Setting(records, records.tool, **place, dead_after=60, is_worker=is_worker)
    async for run, _ in set_up(setting):
        while job := await asyncio.to_thread(pipe.recv):
            records.turns, tasks = job
            for task in tasks:
                assert await run(task) == ANSWER
            pipe.send((time.process_time(), records.saved))


def ask(pipe, turns, tasks=()):
    pipe.send((turns, tasks))
    return pipe.recv()


def measure(bench, name, place, pipes, turns):
    """The CPU of the worker, of the submitter and of the servers, and the bytes written, for one turn."""

    def server_cpu():
        return bench.postgres_cpu() + (bench.temporal_cpu() if "Temporal" in name else 0)

    tasks = [secrets.token_hex(6) for _ in range(TURNS_A_ROUND // turns)]
    servers, log = server_cpu(), bench.log_bytes()
    before = [ask(pipe, turns) for pipe in pipes]
    ask(pipes[-1], turns, tasks)
    time.sleep(0.2)  # a workflow may end after its submitter has the answer
    after = [ask(pipe, turns) for pipe in pipes]
    servers, written = server_cpu() - servers, bench.log_bytes() - log
    assert after[0][1] - before[0][1] == (turns - 1) * len(tasks)
    worker, *submitter = (end[0] - start[0] for start, end in zip(before, after, strict=True))
    if "Temporal" in name:
        written += asyncio.run(history_bytes(place, tasks))
    return [each / TURNS_A_ROUND for each in (worker * 1000, sum(submitter) * 1000, servers * 1000, written / 1000)]


async def history_bytes(place, tasks):
    client = await Client.connect(place["temporal"])
    histories = [await client.get_workflow_handle(f"{place['queue']}/{task}").fetch_history() for task in tasks]
    return sum(event.ByteSize() for history in histories for event in history.events)


def costs(bench, contenders, rounds):
    places = {name: bench.place() for name in contenders}
    started = {name: [bench.start(serve, contenders[name], place, True)] for name, place in places.items()}
    for name in (name for name in contenders if "Temporal" in name):
        started[name].append(bench.start(serve, contenders[name], places[name], False))
    samples = {(name, turns): [] for turns in LENGTHS for name in contenders}
    for _ in range(rounds + 1):
        for (name, turns), taken in samples.items():
            taken.append(measure(bench, name, places[name], [pipe for _, pipe in started[name]], turns))
    for process, pipe in chain(*started.values()):
        pipe.send(None)
        process.join()
        assert process.exitcode == 0
    # The first round warms up.
    found = {key: [median(column) for column in zip(*taken[1:], strict=True)] for key, taken in samples.items()}

    def row(name):
        ours = "policyloop on Temporal" if "Temporal" in name else "policyloop on PostgreSQL"
        cells = [[f"{found[name, turns][column]:.1f}" for turns in LENGTHS] for column in range(4)]
        ratios = [f"{found[name, turns][0] / found[ours, turns][0]:.1f}" for turns in LENGTHS]
        return [name, *(" / ".join(each) for each in (cells[0], ratios, *cells[1:]))]

    header = ["Set-up", "Worker CPU, ms", "x ours", "Submitter's CPU, ms", "Servers' CPU, ms", "kB written"]
    table(f"A turn, at 10 / 100 turns (load {os.getloadavg()[1]:.1f})", header, map(row, contenders))


def main(rounds=5):
    from tests.benchmarks import durable_peers  # not at the top, as `durable_capacity.py` needs no peer

    with with_servers([durable_peers.__name__]) as bench:
        costs(bench, {**OURS, **durable_peers.FOR_COSTS}, rounds)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
