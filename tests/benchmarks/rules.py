"""What redaction, trust, totals, locks and shadows cost, and that a policy which uses none of them pays nothing.

Run it with `python -m tests.benchmarks.rules [--against FOLDER]`, where the folder is a checkout of another release.
"""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median

from policyloop import Engine
from policyloop.checks.redaction import Redactor
from policyloop.policy import loads
from tests.benchmarks.common import cpu_seconds, interleaved, scratch_store, table

ROOT = Path(__file__).parents[2]
KINDS = ["credentials", "email", "card", "iban", "phone", "ssn"]
RECORD = {"id": 12345, "note": "An ordinary note about the order.\nIt has two lines.", "at": "2027-01-02T10:00:00"}
PERSON = {**RECORD, "email": "bob@example.com", "card": 4111111111111111, "phone": "+1 415 555 2671"}
TOTAL = "(run.history.map(c, c.tool == tool.name && c.ok, c.input.n) + [call.input.n]).sum() < 0"

# It is run in a process of its own, on either release. The guard takes replies as data, so no SDK is in the figure.
RUN = """
import time
from policyloop import Engine

def lookup(n: int):
    return f"Record {n} is an active account, opened in 2021 and paid up to date. " * 30

def seconds_a_turn(engine, turns):
    usage, times = {"input_tokens": 1, "output_tokens": 1}, []
    with engine.guard(tools=[lookup], messages=[{"role": "user", "content": "Go."}], model="m", max_tokens=9) as guard:
        for n in range(turns):
            use = {"type": "tool_use", "id": f"toolu_{n}", "name": "lookup", "input": {"n": n}}
            began = time.process_time()
            guard.step({"role": "assistant", "content": [use], "stop_reason": "tool_use", "usage": usage})
            times.append(time.process_time() - began)
        guard.step({"role": "assistant", "content": [{"type": "text", "text": "Done."}], "stop_reason": "end_turn"})
    assert (guard.outcome.status, guard.outcome.usage.tool_calls) == ("completed", turns)
    return times

PLAIN = "budget.max_turns = 2000\\ntools.lookup.effect = 'read'\\n"
"""
TIMED = "engine = Engine.from_toml(PLAIN)\nprint(min(sum(seconds_a_turn(engine, 100)) for _ in range(10)) / 100)"


def unused(folders):
    def measure(folder):
        environment = {**os.environ, "PYTHONPATH": str(folder), "VENDOR_API_KEY": "k9Zq81xYwLm3p"}
        return float(subprocess.check_output([sys.executable, "-c", RUN + TIMED], cwd=folder, env=environment))

    rounds = [{name: measure(folder) for name, folder in folders.items()} for _ in range(5)]
    rows = [(name, f"{median(each[name] for each in rounds) * 1e6:.0f}") for name in folders]
    table("A policy that uses none of this, with results of 2 kB", ["Source", "µs a turn"], rows)


def at_1000_calls():
    script = {}
    exec(RUN, script)
    plain = script["PLAIN"]

    def with_rule(when):
        return f"{plain}[[rules]]\nid = 'it'\non = 'tool_call'\naction = 'trip'\nwhen = '{when}'"

    engines = {
        "No rule": Engine.from_toml(plain),
        "A total": Engine.from_toml(with_rule(TOTAL)),
        "`trusted`, of a value that is nowhere": Engine.from_toml(with_rule('trusted("eve@evil.example")')),
        "A locked file": Engine.from_toml(f"locked = true\n{plain}"),
        "A shadow policy": Engine.from_toml(plain, shadow=loads(plain)),
    }
    rows = []
    for name, engine in engines.items():
        times = script["seconds_a_turn"](engine, 1000)
        rows.append((name, *(f"{median(part) * 1e6:.0f}" for part in (times[10:60], times[-50:]))))
    table("µs a turn, with results of 2 kB", ["Policy", "At 50 calls", "At 1,000"], rows)


def redaction():
    redactor, rows = Redactor([f"k9Zq81xYwLm3p{number}" for number in range(5)], [], {}), []
    for name, record, kinds in (
        ("The default, with five secrets", RECORD, ["environment"]),
        ("Every kind, nothing to hide", RECORD, KINDS),
        ("Every kind, three values in each record", PERSON, KINDS),
    ):
        line, row = json.dumps(record), [name]
        for megabytes in (0.5, 5, 50):
            text = f"[{','.join([line] * int(megabytes * 1e6 / (len(line) + 1)))}]"
            job = partial(redactor.text, text, kinds)
            seconds = interleaved({name: job}, 3)[name] if megabytes < 1 else cpu_seconds(job)
            row.append(f"{seconds / megabytes * 1e3:.1f}")
        rows.append(row)
    table("Redaction of JSON, in ms a MB", ["Kinds", "0.5 MB", "5 MB", "50 MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path)
    other = parser.parse_args().against
    with scratch_store():
        unused({"This one": ROOT, **({"The other": other} if other else {})})
        at_1000_calls()
        redaction()
