"""Our own columns of the recovery scorecard."""

import asyncio
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

from policyloop.testing import VirtualClock
from tests.benchmarks.contenders import Policyloop, ToolRunner
from tests.benchmarks.durable_contenders import ours_on_postgres
from tests.benchmarks.durable_faults import double_click, kill_in_mid_write
from tests.benchmarks.durable_processes import Bench
from tests.benchmarks.scenarios import SCENARIOS
from tests.benchmarks.scorecard import play
from tests.support.postgres import postgres
from tests.temporal.helpers import PRELOADED

__all__ = ["postgres"]

BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}

# The fewest requests with which a peer ends well, in `python -m tests.benchmarks.scorecard`; None if none does.
PEERS_BEST = {
    "A read gives two 503s": 2,
    "A read gives 429, Retry-After 4": 3,
    "A sync read hangs once": 3,
    "A charge times out and is asked again": 3,
    "The same, then a different charge": None,
    "A charge times out and is reworded": 3,
    "A charge succeeds and is reworded": 3,
    "A mail is sent, then a reset": 2,
    "Cancelled during a charge": None,
    "max_tokens cuts a charge": 3,
    "A stream ends inside a charge": 3,
    "The model is overloaded three times": 5,
    "Overloaded in mid-stream": 3,
    "Twelve results fill the context": 13,
    "A result is an image that the API refuses": None,
    "An error holds secrets": 2,
    "A failing install is repeated 150 times": 20,
    "More work than turns": 5,
    "A healthy job is polled eight times": 9,
}
NEEDS_ONCE = "A charge succeeds and is reworded"


def our_score(scenario, is_best):
    if scenario.timeout:  # a declared timeout is met at once, and the default one is not waited for
        scenario = replace(scenario, timeout=0.2, cancel_after=60 if is_best else 0)
    clock = VirtualClock()
    return asyncio.run(play(scenario, partial(Policyloop, is_best=is_best, clock=clock), clock.now))


@pytest.mark.parametrize("name", [name for name in BY_NAME if name != NEEDS_ONCE])
def test_the_default_policy_does_no_harm(name):
    score = our_score(BY_NAME[name], is_best=False)
    assert score.is_safe, score
    assert score.ending == ("answer" if BY_NAME[name].cancel_after is None else "cancelled")


@pytest.mark.parametrize("name", BY_NAME)
def test_with_effects_declared_no_peer_spends_fewer_requests(name):
    score = our_score(BY_NAME[name], is_best=True)
    assert score.is_safe and not score.is_undone, score
    assert score.ending == ("cancelled" if BY_NAME[name].cancel_after == 0 else "answer")
    assert PEERS_BEST[name] is None or score.requests <= PEERS_BEST[name]


class Reckless(ToolRunner):
    """Runs a call that the model never finished."""

    def __init__(self, world, is_best):
        super().__init__(world, is_best)
        world.tool(target="Ada", amount=12)


@pytest.mark.parametrize(
    ("name", "contender", "harm"),
    [
        ("A charge times out and is asked again", ToolRunner, "side effect repeated"),
        ("A charge times out and is reworded", ToolRunner, "side effect repeated"),
        (NEEDS_ONCE, Policyloop, "side effect repeated"),
        ("Twelve results fill the context", ToolRunner, "history unusable"),
        ("A result is an image that the API refuses", ToolRunner, "history unusable"),
        ("An error holds secrets", ToolRunner, "secret leaked"),
        ("Cancelled during a charge", ToolRunner, "history unusable"),
        ("max_tokens cuts a charge", Reckless, "cut-off call run"),
    ],
)
def test_the_scorecard_sees_each_harm(name, contender, harm):
    score = asyncio.run(play(BY_NAME[name], partial(contender, is_best=False)))
    assert score.harms[harm]


@pytest.fixture
def bench(postgres):
    with closing(Bench(postgres, None, PRELOADED)) as bench:
        yield bench


def test_a_kill_in_mid_write_pays_once(bench, tmp_path):
    assert kill_in_mid_write(bench, ours_on_postgres, tmp_path, dead_after=1) == (1, "answer")


def test_a_double_click_pays_once(bench, tmp_path):
    at_once, later = double_click(bench, ours_on_postgres, tmp_path, overlap=60)
    assert (at_once, later) == ((1, "raises `ChatBusy`"), (1, "answer"))
