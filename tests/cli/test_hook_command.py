"""`policyloop hook` as a process, and `policyloop init --claude-code`."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from policyloop.integrations.claude_code import resident
from tests.support.hooks import Terminal, specific, verdict
from tests.tooling.invoke import ROOT, SAVED, policyloop

SETTINGS = Path(".claude", "settings.json")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, runtime_dir):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(tmp_path))


def run(stdin, *options, python=(), **keywords):
    command = [sys.executable, *python, "-m", "policyloop", "hook", *options]
    return subprocess.run(command, input=stdin, capture_output=True, timeout=120, **keywords)


def terminal(*options, **keywords):
    def hook(event):
        done = run(json.dumps(event).encode(), "--timeout", "100", *options, **keywords)
        assert (done.returncode, done.stderr) == (0, b"")
        return json.loads(done.stdout or "{}")

    return Terminal(hook)


def reason(answer):
    assert verdict(answer) == "deny"
    return specific(answer, "permissionDecisionReason")


def sockets(runtime_dir):
    return [path for path in runtime_dir.glob("*/*") if path.is_socket()]


def process_behind(path):
    """The resident is the process that was given the socket's address."""
    for each in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if os.fsencode(path) in each.read_bytes():
                return int(each.parent.name)
        except OSError:
            continue
    return None


def wait_for_end(path):
    deadline = time.monotonic() + 30
    while process_behind(path):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_hooks_that_start_at_once_share_one_resident_which_may_die_and_ends_with_the_session(runtime_dir):
    Path("p.toml").write_text("context.most = 1\ntools.Read.max_calls = 2")
    Path("src").mkdir()
    options = ("--policy", "p.toml", "--context", "most=2")
    with ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(lambda n: verdict(terminal(*options, cwd="src").before("Read", n=n)), range(4))
        assert sorted(verdicts) == ["deny", "deny", "go", "go"]
    [path] = sockets(runtime_dir)
    assert path.parent.stat().st_mode & 0o777 == 0o700

    os.kill(process_behind(path), signal.SIGKILL)
    assert "2 times at most" in reason(terminal(*options).before("Read"))
    assert terminal(*options).send("SessionEnd") == {}
    wait_for_end(path)
    assert sockets(runtime_dir) == []


def test_another_environment_has_another_resident_and_the_oldest_make_room(runtime_dir, monkeypatch):
    secret = "tok_Zx81Qp44Lm09Vb27Kd"
    one = terminal("--policy", "builtin:default")
    one.before("Read")
    assert one.after(secret) == {}
    [first] = sockets(runtime_dir)
    for n in range(resident.MAX_RESIDENTS - 1):
        first.with_name(f"other{n}").touch()

    monkeypatch.setenv("DEPLOY_TOKEN", secret)
    one.before("Read", n=2)
    assert specific(one.after(secret), "updatedToolOutput") == "[redacted]"
    wait_for_end(first)


def test_the_hook_imports_only_the_standard_library():
    event = json.dumps({"hook_event_name": "Notification"}).encode()
    lines = run(event, "--policy", "builtin:default", "--timeout", "100", python=("-X", "importtime")).stderr.decode()
    imported = [line.rpartition("|")[2].strip() for line in lines.splitlines()]
    ours = imported[imported.index("policyloop") :]
    assert {name.partition(".")[0] for name in ours} - sys.stdlib_module_names == {"policyloop"}
    assert "policyloop.policy" not in ours


def test_code_that_cannot_be_imported_refuses_the_call_until_it_is_mended(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "policyloop", tmp_path / "site" / "policyloop")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    engine, host = tmp_path / "site" / "policyloop" / "engine.py", terminal("--policy", "builtin:default")
    assert verdict(host.before("Read")) == "go"
    engine.write_text("import absent")
    assert "No module named 'absent'. Install policyloop again" in reason(host.before("Read"))
    assert "withheld" in specific(host.after("A result."), "updatedToolOutput")
    engine.write_text("import os; os._exit(1)")
    assert "ended without an answer" in reason(host.before("Read"))
    engine.write_text("import time; time.sleep(3)")
    assert "no answer within 0.3 s" in reason(
        terminal("--policy", "builtin:default", "--timeout", "0.3").before("Read")
    )


def test_a_locked_store_refuses_the_call_in_time_with_no_resident_too(runtime_dir):
    options = ("--policy", "builtin:default", "--store", "chats.db", "--no-resident")
    assert terminal(*options).prompt() == {}
    with closing(sqlite3.connect("chats.db")) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        assert "no answer within 1.5 seconds" in reason(terminal(*options, "--timeout", "1.5").before("Read"))
    assert sockets(runtime_dir) == []


def test_a_folder_that_others_can_enter_is_not_used(runtime_dir, monkeypatch):
    (runtime_dir / f"policyloop-{os.getuid()}").mkdir(mode=0o755)
    (runtime_dir / "own").mkdir()
    monkeypatch.setenv("TMPDIR", str(runtime_dir / "own"))
    assert terminal("--policy", "builtin:default").prompt() == {}
    assert (len(sockets(runtime_dir)), len(sockets(runtime_dir / "own"))) == (0, 1)


def test_a_wrong_command_line_refuses_calls_but_holds_back_no_prompt_or_answer():
    host = terminal("--polcy", "p.toml")
    assert "--policy" in reason(host.before("Read"))
    assert host.prompt().keys() == host.stop().keys() == {"systemMessage"}


@pytest.mark.parametrize("stdin", [b"", b"[]", b'{"hook_event_name": "PreToolUse", "tool_na', b"\xff"])
def test_what_is_no_event_exits_with_2(stdin):
    done = run(stdin, "--policy", "builtin:default")
    assert (done.returncode, done.stdout) == (2, b"")
    assert b"does not hold a hook's event" in done.stderr


def commands(event="PreToolUse", file=SETTINGS):
    return [hook["command"] for group in json.loads(file.read_text())["hooks"][event] for hook in group["hooks"]]


def test_init_writes_a_policy_that_passes_and_hooks_that_work_from_any_folder(monkeypatch):
    project = Path("it's mine")
    assert policyloop("init", "--claude-code", str(project)).exit_code == 0
    assert policyloop("lint", "--strict", str(project)).exit_code == 0
    assert policyloop("test", "--coverage", "100", str(project)).exit_code == 0

    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(project.absolute()))
    [command] = commands(file=project / SETTINGS)
    event = Terminal(lambda event: event).before("Bash", command="git push --force")
    done = subprocess.run(command, shell=True, input=json.dumps(event), capture_output=True, text=True, cwd="/")
    assert verdict(json.loads(done.stdout)) == "ask"
    assert subprocess.run(f"/absent{command}", shell=True, capture_output=True).returncode == 2


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_init_keeps_what_is_there_and_can_be_run_again(saved):
    theirs = {"matcher": "Bash", "hooks": [{"type": "command", "command": "./größe.sh"}]}
    settings = {"permissions": {"deny": ["WebFetch"]}, "hooks": {"PreToolUse": [theirs], "Notification": [theirs]}}
    SETTINGS.parent.mkdir()
    SETTINGS.write_bytes(saved(json.dumps(settings, indent=2, ensure_ascii=False)))
    SETTINGS.chmod(0o600)
    Path("policies").mkdir()
    Path("policies/own.toml").write_text("version = 1")
    for _ in range(2):
        assert policyloop("init", "--claude-code", "policies/own.toml").exit_code == 0
    [first, ours] = commands()
    assert (first, commands("Notification")) == ("./größe.sh", ["./größe.sh"])
    assert '"$CLAUDE_PROJECT_DIR"/policies/own.toml' in ours
    assert json.loads(SETTINGS.read_text())["permissions"] == settings["permissions"]
    assert (Path("policies/own.toml").read_text(), SETTINGS.stat().st_mode & 0o777) == ("version = 1", 0o600)


@pytest.mark.parametrize("text", ['{"hooks": {},}', "[]", '{"hooks": {"Stop": {}}}'])
def test_init_writes_nothing_if_it_cannot_read_the_settings(text):
    SETTINGS.parent.mkdir()
    SETTINGS.write_text(text)
    result = policyloop("init", "--claude-code")
    assert (result.exit_code, SETTINGS.read_text(), Path("policy.toml").exists()) == (2, text, False)
    assert "settings.json cannot be read" in result.output
