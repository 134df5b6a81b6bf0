"""What `policyloop mcp-proxy` adds to a call, and its memory over one long run. Linux only.

python -m tests.benchmarks.proxy [CALLS]
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.support.proxy import BARE, HELLO

PROXIED = [sys.executable, "-m", "policyloop", "mcp-proxy", "--", *BARE]


class Pipe:
    def __init__(self, command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.calls = 0
        self.ask("initialize", HELLO)

    def ask(self, method, params):
        self.calls += 1
        request = {"jsonrpc": "2.0", "id": self.calls, "method": method, "params": params}
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())["result"]

    def echo(self, size):
        """The milliseconds that one call takes."""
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


def main(calls=100_000):
    direct, proxied = Pipe(BARE), Pipe(PROXIED)
    with direct.process, proxied.process:
        for size, times in ((20, 2000), (10_000, 500), (1_000_000, 20)):
            pairs = [(direct.echo(size), proxied.echo(size)) for _ in range(times)]
            bare, ours = map(statistics.median, zip(*pairs, strict=True))
            print(f"{size:>9,} bytes each way: {bare:.2f} ms direct, {ours:.2f} ms proxied, {ours - bare:.2f} ms added")
    proxied = Pipe(PROXIED)
    with proxied.process:
        for _ in range(10):
            before = proxied.cpu_seconds()
            for _ in range(calls // 10):
                proxied.echo(20)
            cpu = (proxied.cpu_seconds() - before) / (calls // 10) * 1000
            print(f"{proxied.calls - 1:>9,} calls: {proxied.megabytes():.1f} MB resident, {cpu:.2f} ms of CPU a call")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
