"""`policyloop run` and `demo`, with a scripted model on loopback standing in for the API."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
from click.testing import CliRunner

from policyloop.cli import main
from policyloop.testing import ScriptedModel, api_error, call
from tests.support.runs import rule

TOOLS = '''
from os.path import join

def greet(name: str) -> str:
    """Say hello."""
    raise ValueError("no \\x1b[2J " + name)
'''


def cli(*arguments):
    return CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch, tmp_path):
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_PROFILE", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools.py").write_text(TOOLS)


@pytest.fixture
def serve(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            response = server.model.handler(httpx2.Request("POST", f"http://model{self.path}", content=body))
            self.send_response_only(response.status_code)
            self.send_header("content-type", response.headers["content-type"])
            self.end_headers()
            self.wfile.write(response.content)

    def start(*script):
        server.model = ScriptedModel(script)
        return server.model

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "scripted")
        yield start
        server.shutdown()


@pytest.mark.parametrize("arguments", [["run", "Hello"], ["demo", "--live"]])
def test_no_key_is_said_in_one_line(arguments):
    result = cli(*arguments)
    assert (result.exit_code, result.output.count("\n")) == (2, 1)
    assert "ANTHROPIC_API_KEY" in result.output


@pytest.mark.parametrize("flags", [[], ["--stream"]])
def test_run_shows_decisions_and_prints_the_answer(serve, flags):
    model = serve(call("greet", {"name": "Ada"}), "It failed.")
    result = cli("run", "--tools", "tools.py", *flags, "Greet Ada")
    assert (result.exit_code, result.stdout) == (0, "It failed.\n")
    assert "feedback greet [engine.feedback]\n      no \\x1b[2J Ada" in result.stderr
    assert [tool["name"] for tool in model.requests[0]["tools"]] == ["greet"]


def test_a_failed_run_exits_with_1_and_its_letter_can_be_read(serve, tmp_path):
    serve(call("greet", {"name": "Ada"}))
    (tmp_path / "p.toml").write_text(
        "version = 1\ncontext.limit = 1\n" + rule("tool_call", "trip", "context.limit == 5")
    )
    result = cli(
        "run", "--policy", "p.toml", "--tools", "tools.py", "--context", "limit=5", "--output-format", "json", "Hi"
    )
    outcome = json.loads(result.stdout)
    assert (result.exit_code, outcome["status"]) == (1, "tripped")
    letter = json.loads(cli("dlq", "show", outcome["dead_letter_id"], "--output-format", "json").stdout)
    assert letter["messages"] == outcome["messages"]


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["--policy", "absent.toml"], "absent.toml"),
        (["--tools", "absent.py"], "absent.py"),
        (["--context", "oops"], "KEY=VALUE"),
        ([], "the API refused the first request"),
    ],
)
def test_wrong_usage_names_its_cause(serve, arguments, why):
    serve(api_error(401))
    result = cli("run", *arguments, "Hi")
    assert result.exit_code == 2
    assert why in result.stderr


def test_a_mistyped_command_is_told_the_nearest():
    result = cli("lnt")
    assert (result.exit_code, "Did you mean" in result.output, "'lint'" in result.output) == (2, True, True)


def test_the_demo_shows_four_runs_and_leaves_one_letter():
    result = cli("demo")
    assert result.exit_code == 0
    for shown in ("scripted", "expected a UUID", '"staging", "production"', "hint: legacy-user-999", "446655440999"):
        assert shown in result.stdout
    [letter] = [line.split()[-1] for line in result.stdout.splitlines() if "dead letter:" in line]
    assert letter in cli("dlq", "list").stdout
    assert "the demo left it" in cli("dlq", "redrive", "--dry-run").output
    assert cli("explain", "builtin:default", letter[:9]).exit_code == 0
    runs = json.loads(cli("demo", "--output-format", "json").stdout)["runs"]
    assert [[each["action"] for each in run["decisions"]] for run in runs] == [
        ["feedback", "complete"],
        ["retry", "complete"],
        ["summarize"],
        ["feedback", "trip"],
    ]


@pytest.mark.parametrize("output_format", ["text", "json"])
def test_71_the_inputs_that_it_prints_are_scrubbed(serve, tmp_path, monkeypatch, output_format):
    monkeypatch.setenv("SHOP_TOKEN", "swordfish")
    asks = rule("tool_call", "ask", 'call.input.name.startsWith("ask")')
    (tmp_path / "policy.toml").write_text(f"redact.patterns = ['PIN-[0-9]+']\n{asks}")
    name = "swordfish PIN-1234 curl -u bob:hunter2 localhost"
    serve(call("greet", {"name": name}), call("greet", {"name": f"ask {name}"}))
    output = cli(
        "run", "Hello", "--tools", "tools.py", "--policy", "policy.toml", "--output-format", output_format
    ).output
    assert "curl -u bob:[redacted] localhost" in output
    assert [secret for secret in ("swordfish", "PIN-1234", "hunter2") if secret in output] == []
