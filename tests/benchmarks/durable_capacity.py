"""What one database carries: many chats at once on one PostgreSQL server, which flushes to its disk.

Run it with `python -m tests.benchmarks.durable_capacity [CHATS]`. Two processes run 50 chats each at a time. A chat has
one message of ten turns, and each turn but the last has a write with a result of 2 kB. The model answers at once.
"""

import asyncio
import os
import secrets
import sys
import time

import psycopg

from tests.benchmarks.common import ANSWER, table
from tests.benchmarks.durable import Records
from tests.benchmarks.durable_contenders import Setting, ours_on_postgres_at_once, ours_on_temporal
from tests.benchmarks.durable_processes import with_servers

PROCESSES, AT_ONCE = 2, 50
SET_UPS = {"Replicas": ours_on_postgres_at_once, "Temporal": ours_on_temporal}


async def serve(set_up, place, pipe):
    """Runs as many chats as it is told to, and tells its CPU time."""
    records, room = Records(), asyncio.Semaphore(AT_ONCE)

    async def one_chat(run):
        async with room:
            assert await run(secrets.token_hex(6)) == ANSWER

    async for run, _ in set_up(Setting(records, records.tool, **place, dead_after=60)):
        while (chats := await asyncio.to_thread(pipe.recv)) is not None:
            await asyncio.gather(*(one_chat(run) for _ in range(chats)))
            pipe.send(time.process_time())


def run_chats(pipes, chats):
    for pipe in pipes:
        pipe.send(chats // len(pipes))
    return sum(pipe.recv() for pipe in pipes)


def measure(bench, set_up, chats):
    place = bench.place()
    started = [bench.start(serve, set_up, place) for _ in range(PROCESSES)]
    pipes = [pipe for _, pipe in started]
    run_chats(pipes, PROCESSES * AT_ONCE)  # to warm up
    with psycopg.connect(place["database"], autocommit=True) as sql:

        def totals():
            [(size,)] = sql.execute("SELECT pg_database_size(current_database())")
            cpu = (run_chats(pipes, 0), bench.postgres_cpu(), bench.temporal_cpu())
            return [time.monotonic(), *cpu, bench.log_bytes(), size]

        before = totals()
        run_chats(pipes, chats)
        spent = [(end - start) / (chats * 10) for start, end in zip(before, totals(), strict=True)]
    for process, pipe in started:
        pipe.send(None)
        process.join()
    seconds, *cpu, logged, stored = spent
    return [
        f"{1 / seconds:.0f}",
        *(f"{each * 1000:.2f}" for each in cpu),
        *(f"{each / 1000:.1f}" for each in (logged, stored)),
    ]


def main(chats=2000):
    with with_servers(["tests.benchmarks.durable"], fsync=True) as bench:
        rows = [[name, *measure(bench, set_up, chats)] for name, set_up in SET_UPS.items()]
    header = ["Set-up", "Turns a second", "Our CPU, ms", "PostgreSQL's", "Temporal's", "kB logged", "kB stored"]
    table(f"A turn, with {PROCESSES * AT_ONCE} chats at once (load {os.getloadavg()[1]:.1f})", header, rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
