"""The time of each command as a whole process, for `scaling`."""

import json
import os
import resource
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from policyloop import Engine
from tests.benchmarks.common import MESSAGES, REQUEST, CannedModel, client_of, lookup, table

ROOT = Path(__file__).resolve().parents[2]
MCP_SERVER = ROOT / "tests" / "support" / "mcp_shop.py"
LETTERS = 1000
TOOLS = "def lookup(record_id: int) -> str:\n    return 'Found.'\n"


@contextmanager
def serving(model):
    """The model at a loopback URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            response = model.handler(SimpleNamespace(content=body))
            self.send_response(200)
            for name, value in response.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.content)

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def _letters(policy):
    client = client_of(CannedModel(5))
    with Engine.from_file(policy) as engine:
        return [engine.run(client, **REQUEST, messages=MESSAGES, tools=[lookup]).dead_letter for _ in range(LETTERS)]


def _seconds(arguments, folder, environment):
    """CPU time and time on the clock."""
    (folder / "new").mkdir(exist_ok=True)
    for path in (folder / "new").iterdir():  # init overwrites nothing
        path.unlink()
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, input=b"", capture_output=True)
    after, elapsed = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter() - began
    assert done.returncode == 0, (arguments, done.stdout[-500:], done.stderr[-500:])
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, elapsed


def command_times(folder, rounds):
    (folder / "tools.py").write_text(TOOLS, encoding="utf-8")
    (folder / "short.toml").write_text('version = 1\nbudget = { max_turns = 3, on_exhausted = "trip" }\n', "utf-8")
    letters = _letters(folder / "short.toml")
    (folder / "letters.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in letters), encoding="utf-8")
    letter, policies = letters[-1]["id"], ROOT / "policies"
    ours = {
        "--help": ["--help"],
        "schema": ["schema"],
        "init": ["init", "new"],
        "lint policies/": ["lint", policies],
        "test policies/": ["test", policies],
        "explain": ["explain", "short.toml", "--tool", "lookup"],
        "explain, a stored run": ["explain", "short.toml", letter],
        "replay, every letter": ["replay", "short.toml", "letters.jsonl"],
        "mcp-proxy, start and stop, with its server": ["mcp-proxy", "--", sys.executable, MCP_SERVER, "journal"],
        "demo": ["demo"],
        "run, 10 turns": ["run", "--tools", "tools.py", "Look up the records."],
        "dlq list": ["dlq", "list"],
        "dlq show": ["dlq", "show", letter],
        "dlq export": ["dlq", "export"],
        "dlq report": ["dlq", "report"],
    }
    commands = {"python -c pass": ["-c", "pass"], 'python -c "import anthropic"': ["-c", "import anthropic"]}
    commands |= {f"policyloop {name}": ["-m", "policyloop", *arguments] for name, arguments in ours.items()}
    with serving(CannedModel(10)) as url:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("ANTHROPIC_")}
        environment |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "scripted", "NO_PROXY": "127.0.0.1"}
        times = [[_seconds(each, folder, environment) for each in commands.values()] for _ in range(rounds)]
    rows = [
        [f"`{name}`", *(f"{median(kind):.2f}" for kind in zip(*samples, strict=True))]
        for name, samples in zip(commands, zip(*times, strict=True), strict=True)
    ]
    table(f"Each command as a whole process, with {LETTERS:,} letters in the store", ["", "CPU, s", "Clock, s"], rows)
