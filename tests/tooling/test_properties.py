"""Random conversations. `python -m tests.benchmarks.conversations` tries thousands more."""

from collections import Counter
from typing import get_args

import pytest

from policyloop.core.decision import Action
from tests.tooling import properties

pytestmark = pytest.mark.filterwarnings("ignore:.* cannot honour these settings")


def test_replay_equals_the_live_run():
    seeds = [*range(60), 99, 4036]  # a stored chat's empty first reply; a doubt that a pause hands on
    letters = [letter for seed in seeds for letter in properties.replay_equals_the_live_run(seed)]
    decisions = [each for letter in letters for each in letter["decisions"]]
    actions = set(get_args(Action)) - {"continue"}  # only a shadow policy says so
    assert {each["action"] for each in decisions} == actions
    engine = {f"engine.{name}" for name in ("denied", "cancelled", "unknown_write", "repeated_write")}
    assert {each["rule"] for each in decisions} >= {*engine, "budget.max_turns", "model.summary_failed"}
    assert {letter["run"].get("scope", "loop") for letter in letters} == {"loop", "framework"}
    assert any(letter["run"]["depth"] for letter in letters)
    assert any(letter["run"].get("shadow_decisions") for letter in letters)


def test_the_state_is_a_function_of_the_journal():
    kinds = set().union(*map(properties.the_state_is_a_function_of_the_journal, [*range(30), 720]))  # 720: threads
    assert kinds >= {"RunResumed", "Answered", "Inherited", "Learnt", "Interrupted", "RequestFailed", "Raised"}


def test_replay_foretells_what_another_policy_does():
    statuses = Counter(map(properties.replay_foretells_another_policy, range(60)))
    assert statuses.keys() >= {"completed", "summarized", "tripped", "unknown"}
    assert statuses["unknown"] + statuses["not judged"] < 30
