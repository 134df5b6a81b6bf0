"""Saving every turn, beside LangGraph on PostgreSQL and pydantic-ai on DBOS and on Temporal.

Run it with `python -m tests.benchmarks.durable [ROUNDS]`. Each turn has one write with a result of 2 kB. Each set-up
has a worker process and a database of its own, and they take turns. On Temporal a second process submits the tasks.
What it has written is PostgreSQL's write-ahead log and, on Temporal, the workflow's history.
"""

import asyncio
import multiprocessing
import os
import random
import secrets
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from statistics import median

import psycopg
from temporalio.client import Client

from policyloop.testing import ScriptedModel, call
from tests.benchmarks import durable_contenders as set_ups
from tests.benchmarks.common import ANSWER, CannedModel, table
from tests.support.postgres import Postgres
from tests.support.processes import server_cpu_seconds
from tests.support.runs import results
from tests.support.temporal import Temporal

LENGTHS = (10, 100)
TURNS_A_ROUND = 100  # short runs are repeated to make this many
OURS, OURS_ON_TEMPORAL = "policyloop on PostgreSQL", "policyloop on Temporal"
CONTENDERS = {
    OURS: set_ups.ours_on_postgres,
    "LangGraph on PostgreSQL": set_ups.langgraph,
    "LangGraph on PostgreSQL, with `DeltaChannel` (beta)": set_ups.langgraph_with_deltas,
    "pydantic-ai on DBOS": set_ups.pydantic_on_dbos,
    OURS_ON_TEMPORAL: set_ups.ours_on_temporal,
    "pydantic-ai on Temporal": set_ups.pydantic_on_temporal,
}
KILLED = {**CONTENDERS, "pydantic-ai on Temporal, one attempt": set_ups.pydantic_on_temporal_with_one_attempt}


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


async def serve(name, place, is_worker, pipe):
    """For each job it runs the tasks, if there are any, and tells its CPU time and how many records it has saved."""
    records = Records()
    setting = set_ups.Setting(records, records.tool, **place, dead_after=60, is_worker=is_worker)
    async for run, _ in CONTENDERS[name](setting):
        while job := await asyncio.to_thread(pipe.recv):
            records.turns, tasks = job
            for task in tasks:
                assert await run(task) == ANSWER
            pipe.send((time.process_time(), records.saved))


def ask(pipe, turns, tasks=()):
    pipe.send((turns, tasks))
    return pipe.recv()


async def pay_and_die(name, place, ledger, pipe):
    """The first process is killed just after its payment. The second recovers the task."""

    def pay(order: str) -> str:
        """Pay for an order."""
        with ledger.open("a") as file:
            file.write("paid\n")
        if is_first:
            os.kill(os.getpid(), signal.SIGKILL)
        return "Paid."

    def model(request):  # it asks once more for a payment that is not confirmed
        answers = results(request["messages"])
        return call("pay", {"order": "A-1"}) if len(answers) < 2 and all(a.get("is_error") for a in answers) else ANSWER

    is_first = not ledger.exists()
    async for run, recover in KILLED[name](set_ups.Setting(ScriptedModel(model), pay, **place, dead_after=5)):
        try:
            pipe.send("answers" if await (run if is_first else recover)("killed") == ANSWER else "gives no answer")
        except Exception as error:
            pipe.send(f"fails ({type(error).__name__})")


def _in_loop(function, *arguments):
    asyncio.run(function(*arguments))


class Bench:
    def __init__(self, stack):
        self.postgres = stack.enter_context(closing(Postgres()))
        self.temporal = stack.enter_context(closing(Temporal()))
        self.postgres.start()
        self.temporal.start()
        self._sql = stack.enter_context(psycopg.connect(self.postgres.url, autocommit=True))
        self._stack = stack
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([set_ups.__name__])

    def place(self):
        return {
            "database": self.postgres.new_database(),
            "temporal": self.temporal.address,
            "queue": secrets.token_hex(4),
        }

    def start(self, function, *arguments):
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_in_loop, args=(function, *arguments, theirs))
        process.start()
        theirs.close()
        self._stack.callback(process.kill)
        return process, ours

    def measure(self, name, place, pipes, turns):
        """The CPU of the worker, of the submitter and of the servers, and the bytes written, for one turn."""
        tasks = [secrets.token_hex(6) for _ in range(TURNS_A_ROUND // turns)]
        servers, log = self._server_cpu(name), self._log_bytes()
        before = [ask(pipe, turns) for pipe in pipes]
        ask(pipes[-1], turns, tasks)
        time.sleep(0.2)  # a workflow may end after its submitter has the answer
        after = [ask(pipe, turns) for pipe in pipes]
        servers, written = self._server_cpu(name) - servers, self._log_bytes() - log
        assert after[0][1] - before[0][1] == (turns - 1) * len(tasks)
        worker, *submitter = (end[0] - start[0] for start, end in zip(before, after, strict=True))
        if "Temporal" in name:
            written += asyncio.run(self._history_bytes([f"{place['queue']}/{task}" for task in tasks]))
        return [each / TURNS_A_ROUND for each in (worker * 1000, sum(submitter) * 1000, servers * 1000, written / 1000)]

    def _server_cpu(self, name):
        servers = [self.postgres.pid, *([self.temporal.process.pid] if "Temporal" in name else [])]
        return sum(map(server_cpu_seconds, servers))

    def _log_bytes(self):
        return int(self._sql.execute("SELECT pg_current_wal_insert_lsn() - '0/0'").fetchone()[0])

    async def _history_bytes(self, ids):
        client = await Client.connect(self.temporal.address)
        histories = [await client.get_workflow_handle(each).fetch_history() for each in ids]
        return sum(event.ByteSize() for history in histories for event in history.events)


def costs(bench, rounds):
    places = {name: bench.place() for name in CONTENDERS}
    started = {name: [bench.start(serve, name, place, True)] for name, place in places.items()}
    for name in (name for name in CONTENDERS if "Temporal" in name):
        started[name].append(bench.start(serve, name, places[name], False))
    samples = {(name, turns): [] for turns in LENGTHS for name in CONTENDERS}
    for _ in range(rounds + 1):
        for (name, turns), taken in samples.items():
            taken.append(bench.measure(name, places[name], [pipe for _, pipe in started[name]], turns))
    for process, pipe in chain(*started.values()):
        pipe.send(None)
        process.join()
        assert process.exitcode == 0
    # The first round warms up.
    found = {key: [median(column) for column in zip(*taken[1:], strict=True)] for key, taken in samples.items()}

    def row(name):
        ours = OURS_ON_TEMPORAL if "Temporal" in name else OURS
        cells = [[f"{found[name, turns][column]:.1f}" for turns in LENGTHS] for column in range(4)]
        ratios = [f"{found[name, turns][0] / found[ours, turns][0]:.1f}" for turns in LENGTHS]
        return [name, *(" / ".join(each) for each in (cells[0], ratios, *cells[1:]))]

    header = ["Set-up", "Worker CPU, ms", "x ours", "Submitter's CPU, ms", "Servers' CPU, ms", "kB written"]
    table(f"A turn, at 10 / 100 turns (load {os.getloadavg()[1]:.1f})", header, map(row, CONTENDERS))


def kills(bench):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for number, name in enumerate(KILLED):
            place, ledger = bench.place(), Path(folder, str(number))
            first, _ = bench.start(pay_and_die, name, place, ledger)
            first.join()
            assert first.exitcode == -signal.SIGKILL
            second, pipe = bench.start(pay_and_die, name, place, ledger)
            ending = pipe.recv()
            second.join()
            rows.append([name, len(ledger.read_text().splitlines()), ending])
    table("After SIGKILL in mid-write", ["Set-up", "Payments", "The run then"], rows)


def main(rounds=5):
    with ExitStack() as stack:
        bench = Bench(stack)
        costs(bench, rounds)
        kills(bench)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
