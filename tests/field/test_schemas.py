"""Schemas that the API would refuse as they are written. The scripted model refuses them too."""

import shlex
import sys
import textwrap
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import pytest
from anthropic import beta_tool
from pydantic import BaseModel, Field

from policyloop import PolicyError, Tool
from policyloop.integrations.mcp import mcp_tools
from policyloop.testing import ScriptedModel, call
from tests.support import surfaces
from tests.support.runs import READS, Driver, engine_for, rule, said
from tests.tooling.invoke import as_json, write

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
STRICT = "tools.'*'.strict = true"


def fields(properties, **more):
    return {"type": "object", "properties": properties, **more}


def play(schema, *inputs, policy="", **keywords):
    """What a tool with this schema got of the inputs, the schema that was sent, and the outcome."""
    got, run = [], Driver()
    tool = Tool(lambda **input: got.append(input), "it", input_schema=schema, **keywords)
    outcome = run([[call("it", input) for input in inputs], "Done."], [tool], policy)
    return got, run.requests[0]["tools"][0], outcome


SERVER = """
    import json, sys
    TEXT = {"type": "string"}
    SCHEMAS = {
        "users": {"$filter": TEXT},
        "locate": {"at": {"type": "array", "items": [{"type": "number"}, {"type": "number"}]}},
    }
    for line in sys.stdin:
        request = json.loads(line)
        method, params = request["method"], request.get("params", {})
        answer = {"error": {"code": -32601, "message": "No such method."}}
        if method == "initialize":
            about = {"serverInfo": {"name": "odd", "version": "1"}, "capabilities": {"tools": {}}}
            answer = {"result": {"protocolVersion": params["protocolVersion"], **about}}
        elif method == "tools/list":
            tools = [{"name": n, "inputSchema": {"type": "object", "properties": p}} for n, p in SCHEMAS.items()]
            answer = {"result": {"tools": tools}}
        elif method == "tools/call":
            answer = {"result": {"content": [{"type": "text", "text": json.dumps(params["arguments"])}]}}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""


def test_67_all_of_an_mcp_servers_tools_work():
    script = [[call("users", {"_filter": "age gt 5"}), call("locate", {"at": [1, 2]})], "Done."]
    with mcp_tools([sys.executable, "-c", textwrap.dedent(SERVER)]) as tools:
        assert said(Driver()(script, tools)) == ['{"$filter": "age gt 5"}', '{"at": [1, 2]}']


def test_lint_knows_a_field_by_its_real_name(tmp_path):
    server = write(tmp_path / "server.py", textwrap.dedent(SERVER))
    when = 'call.input["$filter"] == "a" || call.input["_filter"] == "b"'
    policy = write(tmp_path / "p.toml", "version = 1\n" + READS + rule("tool_call", "ask", when, tools=["users"]))
    [finding] = as_json(
        "lint", str(policy), "--mcp", shlex.join([sys.executable, str(server)]), "--ignore", "unguarded-field"
    )
    assert "`_filter`" in finding["message"]


def test_rules_and_errors_have_the_real_name_and_either_name_may_be_sent():
    policy = rule("tool_call", "feedback", 'call.input["$top"] > 5')
    schema = fields({"$top": {**NUMBER, "description": "How many."}}, required=["$top"], additionalProperties=False)
    inputs = {"_top": 1}, {"$top": 2}, {"_top": 9}, {}, {"_top": 1, "$top": 9}
    got, sent, outcome = play(schema, *inputs, policy=policy, input_examples=[{"$top": 3}])
    assert got == [{"$top": 1}, {"$top": 2}]
    assert [each.kind for each in outcome.failed_calls] == ["denied", "invalid_input", "invalid_input"]
    assert sent["input_schema"]["properties"]["_top"]["description"] == "The field `$top`. How many."
    assert (sent["input_schema"]["required"], sent["input_examples"]) == (["_top"], [{"_top": 3}])
    assert outcome.messages[1]["content"][0]["input"] == {"_top": 1}


def test_aliases_never_collide():
    names = ["$a", "@a", "_a", "名前", "住所", "", "x" * 70, "x" * 71, "ids[]", "a b"]
    schema = fields(dict.fromkeys(names, NUMBER))
    aliases = list(play(schema, {})[1]["input_schema"]["properties"])
    got, _, _ = play(schema, {alias: index for index, alias in enumerate(aliases)})
    assert got == [{name: index for index, name in enumerate(names)}]


def test_an_alias_holds_at_any_depth_and_only_where_the_schema_has_the_field():
    node = fields({"@type": TEXT, "kids": {"type": "array", "items": {"$ref": "#/properties/$root"}}})
    schema = fields({"$root": {"anyOf": [node, {"type": "null"}]}, "labels": {"type": "object"}})
    tree = {"_type": "a", "kids": [{"_type": "b"}]}
    got, sent, _ = play(schema, {"_root": tree, "labels": {"_type": "mine"}}, {"_root": '{"_type": "as text"}'})
    assert got == [
        {"$root": {"@type": "a", "kids": [{"@type": "b"}]}, "labels": {"_type": "mine"}},
        {"$root": {"@type": "as text"}},
    ]
    Tool(print, input_schema=sent["input_schema"])  # raises if a reference leads nowhere


def test_a_parameter_that_is_not_ascii():
    def order(größe: int):
        return größe

    assert said(Driver()([call("order", {"gr__e": 42}), "Done."], [order])) == ["42"]


@pytest.mark.parametrize("declared", [{}, {"$schema": DRAFT_7}])
@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [
        ({"type": "array", "items": [NUMBER, TEXT]}, [1, "a", None], ["a", 1]),
        ({"type": "array", "items": [NUMBER], "additionalItems": False}, [1], [1, 2]),
        ({"type": "array", "items": [TEXT, {"$ref": "#/properties/x/items/0"}]}, ["a", "b"], ["a", 1]),
        ({**NUMBER, "minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({**NUMBER, "maximum": 5, "exclusiveMaximum": False}, 5, 6),
        ({"type": "object", "dependencies": {"card": ["cvc"]}}, {"card": 1, "cvc": 2}, {"card": 1}),
        ({**TEXT, "$id": "#/properties/x"}, "a", 1),
        ({"type": "object", "required": None, "description": None}, {}, 1),
    ],
)
def test_67_an_older_draft_is_restated_and_still_checked(declared, field, good, bad):
    got, _, outcome = play(fields({"x": field}, **declared), {"x": good}, {"x": bad})
    assert (got, [each.kind for each in outcome.failed_calls]) == ([{"x": good}], ["invalid_input"])


def test_a_schema_that_the_api_takes_is_sent_as_it_is():
    data = {"type": "object", "default": {"items": [1], "properties": {"$a": None}}}
    schema = fields({"items": {"$ref": "#/definitions/a"}, "b": data}, definitions={"a": TEXT}, **{"$schema": DRAFT_7})
    assert play(schema, {})[1]["input_schema"] == schema


def typed(kind):
    def it(x: kind):
        return repr(x)

    return it


@pytest.mark.parametrize(
    ("kind", "good", "got", "bad"),
    [
        (set[str], ["a"], "{'a'}", ["a", "a"]),
        (Path, "a", repr(Path("a")), 1),
        (bytes, "a", "b'a'", 1),
        (tuple[int, str], [1, "a"], "(1, 'a')", ["a", 1]),
        (Annotated[str, Field(pattern=r"\bA\b")], "A", "'A'", "AB"),
        (Decimal, "1.50", "Decimal('1.50')", []),
    ],
)
@pytest.mark.parametrize("in_code", [False, True])
def test_69_strict_is_mended_and_the_input_is_still_checked(kind, good, got, bad, in_code):
    run, tool = Driver(), Tool(typed(kind), strict=True) if in_code else typed(kind)
    outcome = run([[call("it", {"x": good}), call("it", {"x": bad})], "Done."], [tool], "" if in_code else STRICT)
    assert (said(outcome)[0], outcome.failed_calls[0].kind) == (got, "invalid_input")
    assert run.requests[0]["tools"][0]["strict"] is True


def test_strict_keeps_an_older_drafts_definitions():
    schema = fields({"a": {"$ref": "#/definitions/a"}}, definitions={"a": {**NUMBER, "minimum": 1}})
    got, sent, _ = play(schema, {"a": 1}, {"a": 0}, policy=STRICT)
    assert got == [{"a": 1}]
    Tool(print, input_schema=sent["input_schema"])  # raises if a reference leads nowhere


@pytest.mark.parametrize("kind", [Any, list, list[Any], dict, dict[str, int] | None])
def test_69_what_strict_cannot_say_is_an_error_that_names_the_tool_and_field(kind):
    with pytest.raises(PolicyError, match=r"tools\.it\.strict cannot be honoured: .* at x"):
        Driver()([], [typed(kind)], STRICT)


@pytest.mark.parametrize(
    ("field", "is_required", "limit", "what"),
    [(TEXT, False, 24, "optional fields"), ({"type": ["string", "null"]}, True, 16, "fields with a union type")],
)
def test_69_the_apis_counts_span_all_strict_tools(field, is_required, limit, what):
    def tool(name, count):
        names = [f"f{number}" for number in range(count)]
        return Tool(print, name, "", fields(dict.fromkeys(names, field), required=names * is_required))

    assert Driver()(["Done."], [tool("small", 2), tool("large", limit - 2)], STRICT).text == "Done."
    with pytest.raises(PolicyError, match=rf"{limit + 1} {what}.*large \({limit - 1}\), small \(2\)"):
        Driver()([], [tool("small", 2), tool("large", limit - 1)], STRICT)


OVER_100 = rule("tool_call", "feedback", "call.input.dollars > 100", reason="Too much.")


def refunder(paid):
    def refund(dollars: Decimal):
        """Refund an amount."""
        paid.append(dollars)
        return "Refunded."

    return refund


@pytest.mark.parametrize("surface", [surfaces.run, surfaces.guard, surfaces.pydantic_ai, surfaces.langchain])
def test_72_a_rule_sees_a_decimal_as_a_number(surface):
    paid = []
    script = [*(call("refund", {"dollars": dollars}) for dollars in ("5.00", "100.01", 7)), "Done."]
    outcome = surface(engine_for(OVER_100), ScriptedModel(script), [refunder(paid)], None)
    assert list(map(str, paid)) == ["5.00", "7"]
    assert ["Too much." in each.message for each in outcome.failed_calls] == [True]


@pytest.mark.parametrize("wrap", [Tool, beta_tool])
@pytest.mark.parametrize(
    ("dollars", "is_paid"),
    [("100", True), (" +.5", True), ("1e2", True), ("1e3", False), ("0500", False), ("100.00000000000000001", False)],
)
def test_no_spelling_of_a_decimal_passes_a_rule(wrap, dollars, is_paid):
    paid = []
    Driver()([call("refund", {"dollars": dollars}), "Done."], [wrap(refunder(paid))], OVER_100)
    assert bool(paid) is is_paid


class Line(BaseModel):
    price: Decimal | None = None
    sku: str = ""


def test_decimals_are_read_at_any_depth_and_other_text_stays_text():
    def bill(lines: list[Line], span: tuple[str, Decimal], code: float | str, fee: Decimal = Decimal("0.25")): ...

    run, input = Driver(), {"lines": [{"price": "1.50", "sku": "15"}], "span": ["2", "2"], "code": "1.10"}
    outcome = run([call("bill", input)], [bill], rule("tool_call", "ask"))
    seen = {"lines": [{"price": 1.5, "sku": "15"}], "span": ["2", 2], "code": "1.10", "fee": 0.25}
    assert outcome.pending[0].input == seen
    assert "x-decimal" not in str(run.requests)
