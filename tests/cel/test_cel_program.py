import enum
import math
import pickle
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from functools import cached_property
from random import Random
from types import MappingProxyType
from typing import Annotated

import pytest

from policyloop import cel
from policyloop.policy.variables import ErrorFacts, RunFacts, ToolFacts


class Order(cel.Struct):
    total: Annotated[int, "The total."] = 5
    secret: str = "hidden"
    reads = 0

    @cached_property
    def lines(self) -> Annotated[list[str], "The lines."]:
        self.reads += 1
        return ["a"]


class RushOrder(Order):
    @property
    def broken(self) -> Annotated[int, "Never works."]:
        raise OSError("password=hunter2")


class Colour(enum.StrEnum):
    RED = "red"


def failure(source, **bindings):
    with pytest.raises(cel.CelError) as caught:
        cel.compile(source).evaluate(bindings)
    (problem,) = caught.value.problems
    return problem.name, source[problem.offset : problem.offset + problem.length]


@pytest.mark.parametrize(
    ("source", "x", "expected"),
    [
        ("x == 1", True, False),
        ("x in [1, 2]", True, False),
        ("x in [1, 2]", 2.0, True),
        ("[x] == [1]", True, False),
        ("x in {1: 0}", True, False),
        ("x == {1: 0}", {True: 0}, False),
        ("x / 2", -7, -3),
        ("x % 2", -7, -1),
        ("x-1", 3, 2),
        ("x > 100 && x > 1e300 && x != 1.5", 10**400, True),
        ("string(x)", 10**20, "100000000000000000000"),
        ("string(x)", 1234567.5, "1.2345675e+06"),
        ("x == x || x < 1 || x >= 1 || [x] == [x] || x in [x]", math.nan, False),
        ("x.matches('^a.$') && size(x) == 2", "a\ud800", True),
        ("x.upperAscii()", "aé\ud800", "Aé\ud800"),
        ("x.contains('b') && x.endsWith('b') && x.matches('b$') && x != 'b'", "a" * 5000 + "b", True),
        ("x.split('', 2)", "abc", ["a", "bc"]),
        ("x == 'red' && x in ['red'] ? x : ''", Colour.RED, "red"),
        ("x.a + [3u]", MappingProxyType({"a": (1, 2)}), [1, 2, 3]),
        ("has(x.a) || 'a' in x", defaultdict(list), False),
        ("has(x.error) && x.error != null", [{"error": 1}], False),
        ("x == timestamp('2030-01-01T01:00:00+01:00')", datetime(2030, 1, 1), True),
        ("x + duration('1m')", timedelta(seconds=1), timedelta(seconds=61)),
        ("cel.bind(y, 1 / x, x == 0 || y > 1)", 0, True),
        ("x.map(x, cel.bind(y, x, [1].map(x, x + y)))", [1, 2], [[2], [3]]),
        ("[has(x.status), has(x.code)]", ErrorFacts(status=500), [True, False]),
        ("x", ToolFacts("t"), {"name": "t", "effect": "write"}),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and value.isascii() else "",
)
def test_values_follow_cel_and_come_back_plain(source, x, expected):
    assert repr(cel.compile(source).evaluate({"x": x})) == repr(expected)


def test_a_constant_pattern_matches_as_any_other_does():
    pieces = ["a", "b", "é", "^", "$", r"\b", ".", "(?i)A", "(?m)^", "(?m)$", "a*", "(a|)", "|", r"\pL", r"\z", "[^a]+"]
    random, dynamic = Random(1), cel.compile("text.matches(pattern)")
    for _ in range(500):
        pattern = "".join(random.choices(pieces, k=random.randint(0, 3)))
        constant = cel.compile(f"text.matches(r'{pattern}')")
        for size in range(6):
            bindings = {"pattern": pattern, "text": "".join(random.choices("abé \n\ud800", k=size))}
            assert constant.evaluate(bindings) is dynamic.evaluate(bindings), bindings


def test_a_failure_points_at_its_token():
    assert failure("x.a.b > 1", x={"a": {}}) == ("no-such-key", "b")
    assert failure("true && y") == ("unknown-variable", "y")
    assert failure("x[-1]", x=[1]) == ("bad-index", "[")
    assert failure("x + 1", x=2**63 - 1) == ("overflow", "+")
    assert failure("x + 1", x=True) == ("type-mismatch", "+")
    assert failure("x || false", x=1) == ("type-mismatch", "x")
    assert failure("x == 1", x=object()) == ("bad-value", "==")


def test_a_variable_may_have_the_name_of_a_type():
    assert cel.compile("type == 'a' && type(1) == int").evaluate({"type": "a"}) is True


def test_structs_show_only_annotated_fields_and_compute_them_on_demand():
    order = RushOrder()
    assert list(cel.fields(RushOrder)) == ["total", "lines", "broken"]
    assert cel.compile("o.total > 1 || size(o.lines) > 0", {"o": cel.type_of(Order)}).evaluate({"o": order})
    assert order.reads == 0
    assert cel.compile("o.lines + o['lines']").evaluate({"o": order}) == ["a", "a"]
    assert order.reads == 1
    for name in ("secret", "reads", "__class__", "__dict__"):
        assert failure(f"o.{name}", o=order) == ("no-such-key", name)
        assert failure(f"o.{name}", o=sys) == ("bad-value", name)


def test_an_exception_of_the_host_is_the_cause_but_not_in_the_message():
    with pytest.raises(cel.CelError) as caught:
        cel.compile("o.broken").evaluate({"o": RushOrder()})
    assert "OSError" in str(caught.value) and "hunter2" not in str(caught.value)
    assert isinstance(caught.value.__cause__, OSError)
    assert pickle.loads(pickle.dumps(caught.value)).problems == caught.value.problems


@pytest.mark.parametrize(
    ("expect", "good", "bad"),
    [(cel.BOOL, True, 1), (cel.INT, 1, True), (cel.STRING, "", None), (cel.list_of(cel.STRING), ["a"], ["a", 1])],
)
def test_a_dynamic_result_is_held_to_the_expected_type(expect, good, bad):
    program = cel.compile("x", expect=expect)
    assert program.evaluate({"x": good}) == good
    with pytest.raises(cel.CelError, match="expected"):
        program.evaluate({"x": bad})


def test_references_are_the_paths_read_each_with_its_place():
    source = "has(call.input.a) && call['input'].b[i].c > 1 && run.history.exists(call, call.ok) && type(i) == int"
    references = cel.compile(source).references
    assert [".".join(each.path) for each in references] == ["call.input.a", "call.input.b", "i", "run.history", "i"]
    for each in references:
        assert source[slice(*each.token)] == each.path[-1]


def test_explain_gives_what_was_evaluated():
    program = cel.compile("(x.nope > 1 || run.turn > 2) && x.a == 'b' && run.depth == 0")
    explained = program.explain({"run": RunFacts(turn=3), "x": {"a": "c"}})
    assert [(text, isinstance(value, cel.CelError)) for text, value in explained[:2]] == [
        ("x.nope > 1", True),
        ("x.nope", True),
    ]
    assert explained[2:] == [("run.turn > 2", True), ("run.turn", 3), ("x.a == 'b'", False), ("x.a", "c")]
    assert cel.compile("1 < 2").explain() == [("1 < 2", True)]


def test_constants_are_folded_and_never_shared_with_the_caller():
    assert all(cel.compile(source).is_constant for source in ("1 < 2", "x || 1 < 2", "[1].all(x, x > 0)"))
    assert not cel.compile("x && 1 < 2").is_constant
    program = cel.compile("[[1]]")
    program.evaluate()[0].append(2)
    assert program.evaluate() == [[1]]


def test_threads_share_a_program_and_the_parser():
    program = cel.compile("items.map(i, cel.bind(j, i + n, j - i)).all(k, k == n)")

    def work(n):
        return program.evaluate({"items": list(range(10_000)), "n": n}) and cel.compile(f"{n} + 1").evaluate() == n + 1

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(16)))
