import subprocess
import sys
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from random import Random

import pytest

from policyloop import cel
from policyloop.policy.variables import PastCall, RunFacts
from tests.cel.expressions import VARIABLES, expression


def python(*arguments):
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_hostile_and_mutated_source_ends_under_a_memory_cap():
    assert "ended" in python("-m", "tests.cel.hostile")


def test_use_changes_no_setting_and_prints_nothing():
    script = """
import contextlib, logging, sys
settings = lambda: (sys.getrecursionlimit(), logging.root.level, list(logging.root.handlers))
before = settings()
from policyloop import cel
with contextlib.suppress(cel.CelError):
    cel.compile("x.matches('(')")
print(settings() == before, "celpy" in sys.modules)
"""
    assert python("-c", script) == "True False\n"


class Touchy:
    def __eq__(self, other):
        raise RuntimeError

    __bool__ = __len__ = __hash__ = __repr__ = __eq__


def test_only_cel_errors_escape_whatever_the_bindings():
    cycle = []
    cycle.append(cycle)
    junk = [Touchy(), [Touchy()], {"a": Touchy()}, cycle, {1, 2}, Decimal(1), 10**5000, -(10**5000), "\udc00", None]
    junk += [datetime.max, timedelta.max, float("nan"), len, int, {(): 1}, b"\xff", RunFacts(seconds=None), True]
    random, values = Random(6), 0
    for _ in range(3000):
        bindings = random.choice([*[{name: random.choice(junk) for name in VARIABLES}] * 9, random.choice(junk)])
        with suppress(cel.CelError):
            program = cel.compile(expression(random, depth=2))
            program.explain(bindings)
            program.evaluate(bindings)
            values += 1
    assert 500 < values < 2500


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (" " * 50_000 + "1", "too-long"),
        ("[" * 101 + "]" * 101, "too-deep"),
        ("items.all(x, items.all(y, y >= 0)) || items[0] == 0", "too-costly"),
        ("text.replace('a', text)", "value-too-large"),
        (None, "syntax-error"),
    ],
    ids=range(5),
)
def test_each_limit_has_its_own_error(source, name):
    with pytest.raises(cel.CelError) as caught:
        cel.compile(source).evaluate({"items": list(range(10_000)), "text": "a" * 20_000})
    assert caught.value.problems[0].name == name


def test_the_limits_leave_room_for_healthy_rules():
    history = [PastCall("order", {"items": [{"sku": "a"}] * 5}, True) for _ in range(10_000)]
    bindings = {"run": RunFacts(history=history), "text": "lorem ipsum dolor sit ame" * 2_000_000, "n": -1}
    for source in (
        "run.history.exists(c, c.ok && c.input.items.exists(i, ['x', 'y'].exists(sku, i.sku == sku)))",
        "run.history.filter(c, c.input == run.history[0].input).size() != 10000",
        "text.contains('error') || text.lowerAscii().contains('denied') || size(text) < 50000000",
        "text.matches(r'(?i)(api[_-]?key|password)\\s*[:=]')",
        " || ".join(f"n == {n}" for n in range(3000)),
        "!" * 98 + "(n > 0)",
    ):
        assert cel.compile(source).evaluate(bindings) is False
