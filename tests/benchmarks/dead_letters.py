"""The store and the `dlq` commands at scale: `python -m tests.benchmarks.dead_letters [LETTERS]`."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from policyloop.store import Store
from policyloop.store.rows import Prepared
from tests.dlq.letters import make_letter
from tests.support.postgres import Postgres

REPORTED = 3000


def conversation(turns):
    """A letter of about 2 kB a turn."""
    letter = make_letter()
    opening, call, result = letter["messages"]
    result["content"][0]["content"] = "The vendor answered 503, and suggests trying <later>. " * 35
    return letter | {"messages": [opening, *[call, result] * turns]}


def fill(store, size):
    long = conversation(20)["messages"]

    def save(sql, numbers):
        for n in numbers:
            fields = {"rule": f"rule-{n % 7}", "tool": f"tool-{n % 5}", "context": {"tenant": f"tenant-{n % 1000}"}}
            if n < REPORTED:
                fields |= {"policy": {"name": "long"}, "messages": long}
            sql.each(Prepared(make_letter(created_at=time.time() - (size - n) * 3, **fields)).insert())

    for start in range(0, size, 1000):
        store.database.write(partial(save, numbers=range(start, min(start + 1000, size))))


def command(url, arguments):
    """The best of three whole processes, start-up included."""

    def once():
        began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        line = [sys.executable, "-m", "policyloop", "dlq", *arguments.split()]
        subprocess.run(line, env=os.environ | {"POLICYLOOP_STORE": url}, check=True, capture_output=True)
        return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used

    wall, cpu = min(once() for _ in range(3))
    print(f"  dlq {arguments.partition(' -o ')[0]:45} {wall:6.2f} s ({cpu:.2f} s of its own CPU)")


def median_ms(work, times):
    def once():
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(times)) * 1000


def measure(url, size, folder):
    with closing(Store(url)) as store:
        fill(store, size)
        for filters in ("--rule rule-3", "--context tenant=tenant-7", "--tool absent", "--group-by rule,tool"):
            command(url, f"list {filters}")
        command(url, "list --rule rule-3 --output-format json")
        command(url, f"report --policy long -o {folder}/page.html")
        print(
            f"  the report of {REPORTED:,} twenty-turn letters is {(folder / 'page.html').stat().st_size / 1e6:.0f} MB"
        )
        print(f"  put, one turn: {median_ms(lambda: store.put(make_letter(), None), 200):.2f} ms")


def main(size):
    with tempfile.TemporaryDirectory() as folder, closing(Postgres()) as postgres:
        print(f"SQLite, {size:,} letters")
        measure(f"sqlite:///{folder}/letters.db", size, Path(folder))
        print(f"PostgreSQL on loopback with fsync off, {size:,} letters")
        postgres.start()
        measure(postgres.new_database(), size, Path(folder))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
