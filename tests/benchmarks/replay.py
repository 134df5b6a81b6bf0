"""Calls replayed a second, and peak memory, at one and ten times the input, as a whole process.

Run it with `python -m tests.benchmarks.replay`. It reads the public transcripts in ../shared/data.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TRANSCRIPTS = ROOT.parent / "shared" / "data" / "transcripts.jsonl"


def measure(policy, path):
    """The calls replayed, the CPU seconds with start-up, and the peak megabytes."""
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, "-m", "policyloop", "replay", policy, str(path)]
        process = subprocess.Popen(command, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        output.seek(0)
        totals = next(line for line in output if line.startswith(b"Replayed"))
    assert status == 0
    return int(totals.split()[-2].replace(b",", b"")), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def write(path, times, *, as_array):
    with path.open("w", encoding="utf-8") as file:
        file.write("[" * as_array)
        for copy in range(times):
            with TRANSCRIPTS.open(encoding="utf-8") as lines:
                for number, line in enumerate(lines):
                    file.write("," * bool(copy or number) + json.dumps(json.loads(line)) if as_array else line)
        file.write("]" * as_array)


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.json")
        measured = []
        for name, times, as_array in ("JSON Lines", 1, False), ("JSON Lines", 10, False), ("one array", 10, True):
            write(path, times, as_array=as_array)
            calls, seconds, megabytes = measure("builtin:default", path)
            print(f"{name:10} x{times:<2} {calls:7,} calls  {calls / seconds:7,.0f} a CPU second  {megabytes:4.0f} MB")
            measured.append((calls, seconds))
    (few, short), (many, long), _ = measured
    print(f"Less the start-up: {(many - few) / (long - short):,.0f} a CPU second")


if __name__ == "__main__":
    main()
