"""Each command that the manual shows works as it is written, in the folder that Getting started makes."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import anthropic
import click
import pytest
from click.testing import CliRunner

from policyloop import Engine
from policyloop.cli import main
from policyloop.testing import ScriptedModel, call
from tests.support.manual import PAGES, ROOT, blocks, first_policy
from tests.support.runs import MODEL, TASK, rule

COMMANDS = [
    shlex.split(line.split(" > ")[0], comments=True)[1:]
    for page in PAGES
    for block in blocks(page, "sh")
    for line in block.replace("\\\n", "").splitlines()
    if line.startswith("policyloop ")
]
# These run until they are stopped, and name servers that the tests do not have. Only their options are checked.
SERVERS = ("mcp-proxy", "worker")

APP = """
from policyloop import Engine
from policyloop.testing import ScriptedModel


def resume(letter):
    return Engine().resume(ScriptedModel(["Done."]).client(), letter, tools=[])
"""


def refund(order: str, dollars: int) -> str:
    raise TimeoutError


def stored_run(policy):
    client = ScriptedModel([call("refund", {"order": "A-1", "dollars": 900}), "Done."]).client()
    return Engine.from_toml(policy).run(client, tools=[refund], messages=TASK, model=MODEL, max_tokens=100).state


@pytest.fixture
def folder(tmp_path, monkeypatch):
    page = ROOT / "docs" / "getting-started.md"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(ROOT / "policies", "policies")
    shutil.copy("policies/support.toml", "old.toml")
    history = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}]
    for name, text in {
        "policy.toml": first_policy(page),
        "policy.test.toml": blocks(page, "toml test")[0],
        "tools.py": blocks(page, "python tools")[0],
        "app.py": APP,
        "last-week.jsonl": json.dumps(history),
        ".claude/projects/last-week.jsonl": json.dumps(history),
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    yield
    for module in ("app", "tools"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize("words", [words for words in COMMANDS if words[0] not in SERVERS], ids=" ".join)
def test_a_command_succeeds(words, folder, monkeypatch):
    if words[0] == "dlq":
        stored_run('[[rules]]\nid = "vendor-down"\non = "tool_call"\naction = "trip"')
        letter = stored_run(rule("tool_call", "ask") if words[1] in ("approve", "deny") else "version = 1")
        words = [letter["id"] if word == "ID" else word for word in words]
    if words[0] == "run":
        client = ScriptedModel([call("get_order", {"order_id": 7}), "Done."]).client()
        monkeypatch.setattr(anthropic, "Anthropic", lambda: client)
    words = [str(Path(word).expanduser()) if word.startswith("~") else word for word in words]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("words", [words for words in COMMANDS if words[0] in SERVERS], ids=" ".join)
def test_a_server_takes_its_options(words):
    main.get_command(click.Context(main), words[0]).make_context(words[0], words[1:])
