"""A program that has run often answers exactly as it did the first time."""

import json
from collections import defaultdict
from datetime import timedelta
from random import Random

import pytest

from policyloop import cel
from policyloop.cel import program as programs
from policyloop.cel.limits import MAX_STEPS
from policyloop.policy.variables import PastCall, RunFacts
from tests.cel.expressions import VARIABLES, bindings, expression
from tests.cel.test_cel_conformance import KNOWN_FAILURES, passes
from tests.cel.test_cel_program import Colour, Order

ODD = [None, True, 2**70, -(10**9), 10**9 - 1, 1.5, "a" * 200, Colour.RED, (1, 2), [True, "a"], defaultdict(list)]


@pytest.fixture
def warm(monkeypatch):
    monkeypatch.setattr(programs, "WARM_UP_STEPS", 0)


def outcome(program, values):
    try:
        return repr(program.evaluate(values))
    except cel.CelError as error:
        return error.problems


def test_random_expressions_give_the_same_values_and_errors_and_pay_no_less(monkeypatch):
    random, fast_answers = Random(8), 0
    for _ in range(3000):
        source, values = expression(random, depth=random.randint(1, 4)), bindings(random)
        source = random.choice(["{}", "[0, 1, 2].map(i, {})", "texts.exists(s, {} == i)"]).format(source)
        if random.random() < 0.3:
            values[random.choice(list(VARIABLES))] = random.choice(ODD)
        try:
            program = cel.compile(source)
        except cel.CelError:
            continue
        monkeypatch.setattr(programs, "WARM_UP_STEPS", 10**9)
        first = outcome(program, values)
        monkeypatch.setattr(programs, "WARM_UP_STEPS", 0)
        assert outcome(program, values) == first, (source, values)
        frame = [MAX_STEPS]
        try:
            program._fast(values, frame)
        except Exception:
            continue
        fast_answers += 1
        if source.startswith("[0, 1, 2].map") and "matches" not in source:  # A regex pays by the clock.
            steps_frame = program._frame.copy()
            program._run(values, steps_frame)
            assert frame[0] <= steps_frame[0], source
    assert fast_answers > 1500


def test_the_specification_holds(warm, shared_data):
    lines = (shared_data / "cel-conformance.jsonl").read_text(encoding="utf-8").split("\n")
    assert {case["id"] for case in map(json.loads, filter(None, lines)) if not passes(case)} == set(KNOWN_FAILURES)


def test_structs_and_what_the_run_gives(warm):
    run = RunFacts(history=[PastCall("pay", {"to": "ada", "sum": 2.5}, True), PastCall("pay", {})], seconds=1)
    values = {"run": run, "order": Order(), cel.TRUSTED: "ada".__eq__, cel.CWD: "/srv"}
    for source, expected in (
        ("run.history.map(c, c.ok && trusted(c.input.to), c.input.sum).sum()", 2.5),
        ("run.history.exists(c, c.input.sum < 1 || !c.ok)", True),
        ("run.history.filter(c, false).map(c, double(c.input.sum)).sum() + 0.5", 0.5),
        ("path(run.history[0].tool).within('/srv') ? run.elapsed : duration('0s')", timedelta(seconds=1)),
    ):
        assert cel.compile(source).evaluate(values) == expected
    assert outcome(cel.compile("order.secret"), values)[0].name == "no-such-key"


def test_the_text_of_an_expression_stays_text(warm):
    key = "a']\nraise SystemExit #{0}"
    assert cel.compile(f"x[{json.dumps(key)}] == {json.dumps(key)}").evaluate({"x": {key: key}}) is True


@pytest.mark.parametrize(
    "source",
    [
        "xs.all(x, " * 30 + "x == 1" + ")" * 30,
        "n == 0 ? false : " * 95 + "n == 1",
        " || ".join(f"n == {n}" for n in range(3000, 0, -1)),
        "cel.bind(a, n, " + "cel.bind(a, a * a, " * 40 + "a == 1" + ")" * 41,
        "{'a': n}.a == 1",
    ],
    ids=range(5),
)
def test_what_has_no_fast_path_still_runs(warm, source):
    assert cel.compile(source).evaluate({"xs": [1], "n": 1}) is True


@pytest.mark.parametrize("source", ["xs.all(x, xs.all(y, y >= 0))", "xs.all(x, !text.contains('b'))"])
def test_the_limit_on_steps_holds(warm, source):
    assert outcome(cel.compile(source), {"xs": list(range(10_000)), "text": "a" * 100_000})[0].name == "too-costly"
