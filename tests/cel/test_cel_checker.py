from typing import Any, Literal

import pytest

from policyloop import cel
from policyloop.policy.variables import VARIABLES

DECLARED = {name: cel.type_of(cls) for name, cls in VARIABLES.items()} | {
    "context": cel.record("context", {"tier": cel.STRING, "limit": cel.INT})
}


def problems(source, variables=DECLARED):
    with pytest.raises(cel.CelError) as caught:
        cel.compile(source, variables, expect=cel.BOOL)
    return [(p.name, source[p.offset : p.offset + p.length], p.help) for p in caught.value.problems]


@pytest.mark.parametrize(
    ("source", "name", "token", "help"),
    [
        ("eror.status == 1", "unknown-variable", "eror", "`error`"),
        ("error.transient == True", "unknown-variable", "True", "`true`"),
        ("'é😀' == error.mesage", "unknown-field", "mesage", "`message`"),
        ("context['teir'] == 'a'", "unknown-field", "teir", "`tier`"),
        ("has(context.Tier)", "unknown-field", "Tier", "`tier`"),
        ("run.seconds > 1", "unknown-field", "seconds", ""),
        ("run.history.exists(c, c.okay)", "unknown-field", "okay", "`ok`"),
        ("tool.name.startswith('a')", "unknown-function", "startswith", "`startsWith`"),
        ("len(tool.name) > 1", "unknown-function", "len", "size"),
        ("contains(tool.name, 'a')", "unknown-function", "contains", "x.contains"),
        ("error.status == '500'", "type-mismatch", "==", "never"),
        ("error.code in [40001]", "type-mismatch", "in", "list"),
        ("run.elapsed > 30", "type-mismatch", ">", "duration"),
        ("run.cost_usd * 2 > 1", "type-mismatch", "*", "double"),
        ("tool.name.contains()", "type-mismatch", "contains", "string.contains(string)"),
        ("run.history.size > 1", "type-mismatch", "size", ".size()"),
        ("[1, 'a'][0] + 1 > 0", "type-mismatch", "+", "int + int"),
        ("(error.transient ? 1 : 'a') == 1", "type-mismatch", "?", "one type"),
        ("null in call.input", "type-mismatch", "null", "string"),
        ("run.turn.all(x, true)", "type-mismatch", "all", "list"),
        ("run.turn", "not-boolean", "run.turn", "compare"),
        ("error.transient && error.code", "not-boolean", "error.code", "compare"),
        ("error.kind == 'time_out'", "impossible-value", "'time_out'", "`timeout`"),
        ("'Write' != tool.effect", "impossible-value", "'Write'", "`write`"),
        ("error.kind in ['denied', 'zzz']", "impossible-value", "'zzz'", "rate_limited"),
        ("tool.name.matches('(?=a)')", "bad-regex", "'(?=a)'", "RE2"),
        ("tool.name.matches('\\d')", "bad-escape", "'\\d'", "raw"),
        ("run.elapsed > duration('1d')", "bad-duration", "'1d'", "1h30m"),
        ("timestamp('2030-01-01') > timestamp(0)", "bad-timestamp", "'2030-01-01'", "T12"),
        ("timestamp(0).getHours('../x') > 1", "bad-time-zone", "'../x'", "Europe"),
        ("run.turn < 9223372036854775808", "bad-number", "9223372036854775808", "double"),
        ("[1].all(var, true)", "reserved-word", "var", "another"),
        ("has(run)", "bad-macro", "has", "has(a.b)"),
        ("run.history.exists(true)", "bad-macro", "exists", "exists(x,"),
        ("run.turn = 1", "syntax-error", "=", "=="),
        ("true and false", "syntax-error", "and", "&&"),
        ("not error.transient", "syntax-error", "error", "`!`"),
        ("tool.name == 'a", "syntax-error", "'", "end it"),
        ("tool.name == \u201ca\u201d", "syntax-error", "\u201c", "quote"),
        ("run.turn >", "syntax-error", ">", "missing"),
        ("[,] == []", "syntax-error", ",", "missing"),
        ("", "syntax-error", "", "missing"),
    ],
)
def test_a_mistake_is_named_placed_and_has_a_way_out(source, name, token, help):
    (found,) = problems(source)
    assert found[:2] == (name, token)
    assert help in found[2]


def test_every_mistake_is_collected_in_source_order():
    found = problems("eror.x > 1 &&\n tool.nam == '\\q' || error.kind == 'x' || run.turn")
    assert [token for _, token, _ in found] == ["eror", "nam", "'\\q'", "'x'", "run.turn"]


@pytest.mark.parametrize(
    "source",
    [
        "run.cost_usd > 1 && run.turn == 2.0 && run.turn in [1, 2.5,]",
        "has(result.json.error) && result.json.error != null",
        "run.history.filter(c, c.tool == tool.name).map(c, c.input).exists(i, i == call.input)",
        "'tier' in context && context[tool.name] == 'a'",
        "size({'a': run.turn, 'b': tool.name,}) == 2",
        "(error.transient ? 1 : 2.5) < run.turn",
        "error.kind.startsWith('rate') && error.kind + 'x' == 'y'",
        "type(call.input.x) == string // a comment\r\n|| type(run.elapsed) == google.protobuf.Duration",
        "run.history.all(tool, tool.ok) && tool.name != ''",
        "call.input.`content-type` == call.input.in",
    ],
)
def test_healthy_rules_pass(source):
    assert not cel.compile(source, DECLARED, expect=cel.BOOL).is_constant


def test_without_declarations_only_certain_failures_are_refused():
    assert problems("nope(x)", None)[0][0] == "unknown-function"
    assert problems("x || x.matches('(')", None)[0][0] == "bad-regex"
    assert cel.compile("1 + 'a' == 2 || x").evaluate({"x": True}) is True
    assert cel.compile("1 == 'a'").evaluate() is False


def test_annotations_become_types():
    assert str(cel.type_of(dict[str, list[Any]])) == "map(string, list(dyn))"
    assert cel.type_of(Literal["a", "b"]).choices == ("a", "b")
    with pytest.raises(TypeError, match="no CEL type"):
        cel.type_of(set[int])
