"""What `policyloop mcp-proxy` adds to a call, and its memory over one long run. Linux only.

python -m tests.benchmarks.proxy [CALLS [OTHER_CHECKOUT]]

A write is claimed in the store, and a read is not. With another checkout, its proxy takes turns with this one's.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.proxy import BARE, HELLO

HERE = Path(__file__).parents[2]
PAUSE = 0.002  # between timed calls, as a host leaves, in which the proxy does what it has put off


class Pipe:
    def __init__(self, command, **options):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        self.calls = 0
        self.ask("initialize", HELLO)

    def ask(self, method, params):
        self.calls += 1
        request = {"jsonrpc": "2.0", "id": self.calls, "method": method, "params": params}
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())["result"]

    def echo(self, size, pause=0):
        """The milliseconds that one call takes."""
        if pause:
            time.sleep(pause)
        text, began = str(self.calls).ljust(size, "x"), time.perf_counter()
        result = self.ask("tools/call", {"name": "echo", "arguments": {"text": text}})
        assert not result.get("isError"), result
        return (time.perf_counter() - began) * 1000

    def megabytes(self):
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE") / 2**20

    def cpu_seconds(self):
        ticks = Path(f"/proc/{self.process.pid}/stat").read_text().split()[13:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def proxied(stack, checkout, effect):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    (folder / "policy.toml").write_text(f"version = 1\n[tools.echo]\neffect = '{effect}'")
    environment = {**os.environ, "PYTHONPATH": str(checkout), "POLICYLOOP_STORE": str(folder / "store.db")}
    command = [sys.executable, "-m", "policyloop", "mcp-proxy", "--policy", "policy.toml", "--", *BARE]
    pipe = Pipe(command, cwd=folder, env=environment)
    stack.enter_context(pipe.process)
    return pipe


def time_added(checkouts, effect):
    with ExitStack() as stack:
        direct = Pipe(BARE)
        stack.enter_context(direct.process)
        pipes = [direct, *(proxied(stack, checkout, effect) for checkout in checkouts.values())]
        for size, times in ((20, 2000), (10_000, 500), (1_000_000, 20)):
            rounds = [[pipe.echo(size, PAUSE) for pipe in pipes] for _ in range(times)]
            bare, *medians = map(statistics.median, zip(*rounds, strict=True))
            added = ", ".join(f"{ms - bare:.2f} ms added {name}" for name, ms in zip(checkouts, medians, strict=True))
            print(f"{effect:>5}, {size:>9,} bytes each way: {bare:.2f} ms direct, {added}")


def long_run(checkouts, effect, calls):
    with ExitStack() as stack:
        pipes = {name: proxied(stack, checkout, effect) for name, checkout in checkouts.items()}
        for tenth in range(1, 11):
            figures = []
            for name, pipe in pipes.items():
                before = pipe.cpu_seconds()
                for _ in range(calls // 10):
                    pipe.echo(20)
                cpu = (pipe.cpu_seconds() - before) / (calls // 10) * 1000
                figures.append(f"{pipe.megabytes():.1f} MB resident and {cpu:.2f} ms of CPU a call {name}")
            print(f"{effect:>5}, {calls // 10 * tenth:>9,} calls: {', '.join(figures)}")


def main(calls=100_000, other=None):
    checkouts = {"here": HERE, **({"there": Path(other).absolute()} if other else {})}
    for effect in ("read", "write"):
        time_added(checkouts, effect)
    for effect in ("read", "write"):
        long_run(checkouts, effect, int(calls))


if __name__ == "__main__":
    main(*sys.argv[1:])
