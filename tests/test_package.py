"""The package as users get it."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import policyloop

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_public_names():
    assert policyloop.__all__ == [
        "AlreadyResumed",
        "Approve",
        "CallContext",
        "ChatBusy",
        "Decision",
        "Deny",
        "Engine",
        "Outcome",
        "PolicyError",
        "RunFailed",
        "StoreError",
        "Tool",
        "ToolError",
        "events",
        "tool",
    ]
    assert all(getattr(policyloop, name) for name in policyloop.__all__)
    assert {name for name in vars(policyloop.Engine) if name[0] != "_"} == {
        *("from_file", "from_toml", "from_settings", "policy", "reload_error", "close"),
        *("run", "arun", "resume", "aresume", "guard", "aguard", "chat", "session", "answer", "settle"),
    }


def test_an_engine_loads_neither_the_sdk_nor_an_extra():
    loaded = python("-c", "import sys, policyloop; policyloop.Engine(); print(*sys.modules)").split()
    heavy = {
        "anthropic",
        "genai_prices",
        "psycopg",
        "pika",
        "boto3",
        "mcp",
        "pydantic_ai",
        "pydantic_settings",
        "langchain",
        "opentelemetry",
        *("phonenumbers", "stdnum", "sqlglot", "policyloop.cel.sql", "policyloop.cel.shell.grammar"),
    }
    assert heavy.isdisjoint(loaded)


def test_importing_the_package_loads_nothing_else_and_loading_a_policy_no_logger():
    program = "import sys; before = set(sys.modules); import policyloop; print(*set(sys.modules) - before)"
    assert {name.partition(".")[0] for name in python("-c", program).split()} - sys.stdlib_module_names == {
        "policyloop"
    }
    assert "loguru" not in python("-c", "import sys, policyloop.policy; print(*sys.modules)").split()


@pytest.mark.parametrize("first", ["import policyloop", "import loguru, policyloop", "from policyloop import Engine"])
def test_the_log_is_silent_until_it_is_enabled_whatever_is_imported_first(first):
    program = f"""
import sys; {first}
from loguru import logger
logger.add(sys.stdout)
if sys.argv[1:]:
    logger.enable("policyloop")
from policyloop import Engine
session = Engine().session("chat")
session.start("Hello.")
session.finish("Hello.")
"""
    assert python("-c", program) == ""
    assert "complete by model.end_turn" in python("-c", program, "enabled")


def test_a_command_keeps_the_parse_table_and_a_damaged_or_shared_one_does_no_harm(tmp_path, monkeypatch):
    def lint():
        assert "no errors" in python("-m", "policyloop", "lint", "policies/coding.toml", cwd=ROOT)

    monkeypatch.delenv("POLICYLOOP_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    lint()
    [table] = (tmp_path / "policyloop").iterdir()
    whole, written = table.read_bytes(), table.stat().st_mtime_ns
    lint()
    assert table.stat().st_mtime_ns == written
    table.write_bytes(whole[:1000])
    lint()
    assert len(table.read_bytes()) > 1000
    table.unlink()
    table.parent.chmod(0o777)
    lint()
    assert not table.exists()


def test_a_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "policyloop/py.typed" in archive.namelist()
        archive.extractall(tmp_path / "site")
    output = python("-m", "policyloop", "demo", cwd=tmp_path / "site")
    assert str(tmp_path / "site" / "policyloop") in output
    assert "dead letter" in output
