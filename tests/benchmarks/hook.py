"""The CPU of `policyloop hook` under the starter policy, its resident's included, against `python -c pass`. Linux only.

python -m tests.benchmarks.hook
"""

import compileall
import json
import os
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import mean

from tests.benchmarks.common import table
from tests.support.hooks import Terminal

ROOT = Path(__file__).resolve().parents[2]
CALLS, WINDOW = 1100, 100
OUTPUT = "collected 12 items\n" + "tests/test_orders.py .... [ 33%]\n" * 30
# What the installed script runs.
HOOK = [sys.executable, "-c", "from policyloop.__main__ import main; main()", "hook", "--policy", "policy.toml"]


def cpu_of(command, stdin=b""):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, input=stdin, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done.stdout


def resident_of(folder):
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if os.fsencode(f"{folder}/policyloop-") in (process / "cmdline").read_bytes():
                return process
        except OSError:
            continue
    raise LookupError("no resident is running")


def resident_cpu(process):
    return sum(int((task / "schedstat").read_text().split()[0]) for task in (process / "task").iterdir()) / 1e9


class Timed:
    """Sends each event through the command."""

    def __init__(self, *options):
        self.command = [*HOOK, *options]
        self.samples = []

    def __call__(self, event):
        began = time.perf_counter()
        cpu, output = cpu_of(self.command, json.dumps(event).encode())
        self.samples.append((cpu, time.perf_counter() - began))
        answer = json.loads(output or "{}")
        assert not answer, answer
        return answer


def window(terminal, hook, process, calls):
    """The means of each hook over these calls, in seconds, and that of a bare Python."""
    hook.samples, bare, before = [], [], resident_cpu(process) if process else 0
    for n in calls:
        terminal.call("Bash", f"{OUTPUT}{n}", command=f"cd src && pytest -q tests/test_{n}.py | tail -n 40")
        bare.append(cpu_of([sys.executable, "-c", "pass"])[0])
    behind = (resident_cpu(process) - before) / len(hook.samples) if process else 0
    return mean(cpu for cpu, _ in hook.samples), behind, mean(clock for _, clock in hook.samples), mean(bare)


def row(name, own, behind, clock, bare):
    return [name, *(f"{seconds * 1000:.1f}" for seconds in (own, behind, clock, bare)), f"{(own + behind) / bare:.1f}x"]


def main():
    compileall.compile_dir(ROOT / "policyloop", quiet=1)  # as an installer does
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chdir(folder)
        os.environ.update(PYTHONPATH=str(ROOT), XDG_RUNTIME_DIR=folder, POLICYLOOP_STORE=f"{folder}/chats.db")
        cpu_of([sys.executable, "-m", "policyloop", "init", "--claude-code"])
        hook = Timed()
        terminal = Terminal(hook)
        terminal.prompt()
        process = resident_of(folder)
        (own, clock), started = hook.samples[0], resident_cpu(process)
        rows = []
        for first in range(0, CALLS, WINDOW):
            measured = window(terminal, hook, process, range(first, first + WINDOW))
            if not first:
                rows.append(row("The prompt that starts the resident", own, started, clock, measured[-1]))
            if first in (0, CALLS - WINDOW):
                rows.append(row(f"Calls {first + 1:,} to {first + WINDOW:,}", *measured))
        terminal.hook = alone = Timed("--no-resident")
        rows.append(row("Then with `--no-resident`", *window(terminal, alone, None, range(CALLS, CALLS + 3))))
        header = ["A hook's mean", "Its CPU, ms", "The resident's, ms", "Clock, ms", "`python -c pass`, ms", "Ratio"]
        table("A hook under the starter policy. A call has three", header, rows)
        with closing(sqlite3.connect("chats.db")) as connection:
            [(stored,)] = connection.execute("SELECT sum(length(body)) FROM policyloop_pages")
        pages = int((process / "statm").read_text().split()[1])
        print(f"\nThe chat has {stored / 1e6:.1f} MB on disk, and the resident {pages * 4096 / 1e6:.0f} MB in memory.")


if __name__ == "__main__":
    main()
