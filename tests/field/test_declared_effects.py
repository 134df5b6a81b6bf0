"""Effects that are declared where a tool is written."""

import asyncio
import functools
import inspect
from pathlib import Path
from typing import Annotated

import pytest
from anthropic import beta_tool
from langchain_core.tools import tool as langchain_tool
from pydantic import AfterValidator, Field
from pydantic_ai.toolsets import FunctionToolset

from policyloop import Tool, ToolError, tool
from policyloop.loop.tools import as_tool
from policyloop.testing import ScriptedModel, call
from tests.support import surfaces
from tests.support.runs import Driver, engine_for, said
from tests.tooling.invoke import as_json, policyloop, write

GETS_READ = '[tools."get_*"]\neffect = "read"\n'


def timing_out(attempts):
    def get_shipping_label(order: str):
        """Buy a label."""
        attempts.append(order)
        raise TimeoutError

    return get_shipping_label


def script(name="get_shipping_label"):
    return ScriptedModel([call(name, {"order": "A-1"}), "Done."])


@pytest.mark.parametrize("surface", surfaces.LOOPS)
@pytest.mark.parametrize(
    ("effect", "policy", "count"),
    [
        ("write", GETS_READ, 1),
        ("read", "", 4),
        ("read", '[tools."*"]\neffect = "write"', 4),
        ("read", 'tools.get_shipping_label.effect = "write"', 1),
        ("write", 'tools.get_shipping_label.effect = "idempotent"', 4),
        ("write", f'tools.get_shipping_label.timeout = "5s"\n{GETS_READ}', 1),
    ],
)
def test_51_the_code_beats_a_glob_and_yields_to_a_name(surface, effect, policy, count):
    attempts = []
    surface(engine_for(policy), script(), [tool(effect=effect)(timing_out(attempts))], None)
    assert len(attempts) == count


@pytest.mark.parametrize(
    "declare",
    [
        lambda fn: Tool(fn, effect="write"),
        lambda fn: Tool(tool(fn, effect="write"), description="Other words."),
        lambda fn: Tool(tool(fn, effect="read"), effect="write"),
        lambda fn: functools.partial(tool(fn, effect="write")),
        lambda fn: beta_tool(tool(fn, effect="write")),
        lambda fn: tool(beta_tool(fn), effect="write"),
        lambda fn: tool(functools.wraps(tool(fn, effect="read"))(lambda order: fn(order)), effect="write"),
    ],
)
def test_each_way_to_declare_an_effect(declare):
    attempts, run = [], Driver()
    run(script(), [declare(timing_out(attempts))], GETS_READ)
    assert attempts == ["A-1"]
    assert "effect" not in run.requests[0]["tools"][0]


@pytest.mark.parametrize(
    "declare",
    [lambda fn: langchain_tool(tool(fn, effect="write")), lambda fn: tool(langchain_tool(fn), effect="write")],
)
def test_beside_langchains_own_decorator(declare):
    attempts = []
    surfaces.langchain(engine_for(GETS_READ), script(), [declare(timing_out(attempts))], None)
    assert attempts == ["A-1"]


def test_in_a_pydantic_ai_toolset_with_a_prefix():
    attempts = []
    toolset = FunctionToolset([tool(timing_out(attempts), effect="write")]).prefixed("get")
    agent = surfaces.pydantic_agent(engine_for(GETS_READ), script("get_get_shipping_label"), [], toolsets=[toolset])
    asyncio.run(agent.run("Ship it."))
    assert attempts == ["A-1"]


class Desk:
    @tool(effect="read", name="find", description="Find it.", defer_loading=False)
    def method(self, key: str):
        return f"method {key}"

    @tool(effect="read")
    async def awaited(self, key: str):
        return f"awaited {key}"

    @tool(effect="read")
    @staticmethod
    def static(key: str):
        return f"static {key}"

    @tool
    def bare(self, key: str):
        return f"bare {key}"

    def later(self, key: str):
        return f"later {key}"

    @tool(effect="read", name="desk")
    def __call__(self, key: str):
        return f"desk {key}"


def test_a_decorated_function_is_callable_as_it_was():
    desk = Desk()
    assert (desk.method("a"), Desk.static("a"), desk.bare("a")) == ("method a", "static a", "bare a")
    assert inspect.iscoroutinefunction(desk.awaited)
    assert asyncio.run(desk.awaited("a")) == "awaited a"


def test_methods_and_the_other_keywords(run):
    desk, names = Desk(), ["find", "awaited", "static", "bare", "later", "desk"]
    tools = [desk.method, desk.awaited, desk.static, desk.bare, tool(desk.later, effect="read"), desk]
    only_writes = "[[rules]]\nid = 'no'\non = 'tool_call'\nwhen = 'tool.effect == \"write\"'\naction = 'feedback'"
    outcome = run([[call(name, {"key": "a"}) for name in names], "Done."], tools, only_writes)
    assert [each.tool for each in outcome.failed_calls] == ["bare"]
    assert [text for text in said(outcome) if "Error" not in text] == [
        f"{word} a" for word in ("method", "awaited", "static", "later", "desk")
    ]
    first = run.requests[0]["tools"][0]
    assert (first["description"], first["defer_loading"]) == ("Find it.", False)


def test_mistakes_are_named_where_they_are_made():
    with pytest.raises(ValueError, match="not 'readonly'"):
        tool(effect="readonly")
    with pytest.raises(ValueError, match="not 'READ'"):
        Tool(timing_out([]), effect="READ")
    with pytest.raises(TypeError, match="takes a function"):
        tool("read")
    with pytest.raises(ValueError, match="already declared"):
        tool(tool(timing_out([]), effect="write"), effect="read")


@pytest.mark.parametrize(("policy", "count"), [("", 1), ("mcp.trust_annotations = true", 4)])
def test_a_servers_claim_is_no_declaration(policy, count):
    attempts = []
    claimed = Tool(timing_out(attempts), name="ship")
    claimed.claimed_effect = "read"
    Driver()(script("ship"), [claimed], policy)
    assert len(attempts) == count


TOOLS_FILE = """
from policyloop import tool

@tool(effect="write")
def get_label(order: str): ...

@tool(effect="read")
def track(order: str): ...

def cancel(order: str): ...
"""


def test_the_commands_know_what_the_code_declares(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("tools.py", TOOLS_FILE)
    write("p.toml", f"version = 1\n{GETS_READ}")
    [finding] = as_json("lint", "p.toml", "--tools", "tools.py")
    assert "`cancel` has no declared effect" in finding["message"]

    explain = ["explain", "p.toml", "--tools", "tools.py", "--tool"]
    assert ["effect", "=", '"write"', "the", "tool's", "code"] in [
        line.split() for line in policyloop(*explain, "get_label").output.splitlines()
    ]
    assert as_json(*explain, "track", "--error", '{"status": 503}')["rule"] == "retry.transient"

    policyloop("init", "new.toml", "--tools", "tools.py")
    tables = [line for line in Path("new.toml").read_text().splitlines() if line.startswith("[tools")]
    assert tables == ["[tools.cancel]"]


def known_account(name):
    problems = {"nobody": ValueError("no such account"), "shut": ToolError("it is closed"), "slow": TimeoutError()}
    if name in problems:
        raise problems[name]
    return name


def pay(account: Annotated[str, AfterValidator(known_account)], cents: Annotated[int, Field(gt=0)] = 1):
    raise AssertionError("validating must not call the tool")


@pytest.mark.parametrize("given", [pay, beta_tool(pay)])
def test_76_a_tools_own_validators_can_be_run_without_the_tool(given):
    validate = as_tool(given).signature.validate
    assert validate({"account": "ada"}) == []
    [violation] = validate({"account": "nobody"})
    assert (violation.field, violation.value) == ("account", "nobody")
    assert "no such account" in str(violation)
    assert "it is closed" in str(validate({"account": "shut"})[0])
    assert validate({"account": "slow"}) == []
