import shlex
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from policyloop.cli import main
from policyloop.policy import load

SHOP = Path(__file__).parents[1] / "support" / "mcp_shop.py"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tools.py").write_text('def get_order(id: str) -> str:\n    "Get it."\n    return id')


def run(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize(
    ("path", "tools", "written"),
    [
        ([], [], "policy.toml"),
        (["agents/policies"], [], "agents/policies/policy.toml"),
        (["support.v2.toml"], ["--tools", "tools.py"], "support.v2.toml"),
    ],
)
def test_what_it_writes_passes(path, tools, written):
    assert run("init", *path, *tools).exit_code == 0
    assert ("get_order" in load(written).patterns) == bool(tools)
    for command in (["lint", ".", "--strict", *tools], ["test", "."]):
        result = run(*command)
        assert result.exit_code == 0, result.output


def test_it_takes_the_tools_of_an_mcp_server():
    server = ["--mcp", shlex.join([sys.executable, str(SHOP), "journal"]), "--tools", "tools.py"]
    assert run("init", *server).exit_code == 0
    assert {"get_order", "orders_get"} < load("policy.toml").patterns.keys()
    assert run("lint", ".", "--strict", *server).exit_code == 0


@pytest.mark.parametrize("name", ["policy.toml", "policy.test.toml"])
def test_it_overwrites_nothing(name):
    Path(name).write_text("mine")
    result = run("init")
    assert (result.exit_code, name in result.stderr) == (2, True)
    assert {file.name: file.read_text() for file in Path().glob("*.toml")} == {name: "mine"}


def test_a_place_that_cannot_be_written():
    result = run("init", "tools.py/policies")
    assert (result.exit_code, "cannot write" in result.stderr) == (2, True)
