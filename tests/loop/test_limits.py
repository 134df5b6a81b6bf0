"""The engine's limits, at their edges."""

import json

import pytest

from policyloop import PolicyError, Tool
from policyloop.checks.content import MAX_BASE64_CHARS
from policyloop.core import breaker
from policyloop.policy import Breaker
from policyloop.store import rows
from policyloop.testing import ScriptedModel, api_error, call, raw
from tests.support.runs import MODEL, TASK, Driver, Shop, engine_for, said

LOOKUP = call("lookup", {"key": "a"})


def returning(value):
    return said(Driver()([call("give"), "."], [Tool(lambda: value, "give")]))[0]


def test_a_result_is_cut_only_past_its_cap():
    assert returning("x" * 100_000) == "x" * 100_000
    assert "characters cut" in returning("x" * 100_001)


@pytest.mark.parametrize(("kind", "media_type"), [("image", "image/png"), ("document", "application/pdf")])
def test_an_attachment_is_left_out_only_past_its_size(kind, media_type):
    for extra, expected in [(0, kind), (1, "text")]:
        source = {"type": "base64", "media_type": media_type, "data": "A" * (MAX_BASE64_CHARS[kind] + extra)}
        assert returning([{"type": kind, "source": source}])[0]["type"] == expected


@pytest.mark.parametrize("padding", [1000, 1_000_000])
def test_no_cut_leaves_part_of_a_secret(padding):
    secret = "ghp_" + "a1B2" * 9
    for offset in range(0, 120, 7):
        text = f"{'.' * offset} {secret} {'. ' * padding} {secret} {'.' * offset}"
        outcome = Driver()([LOOKUP, "."], Shop(ValueError(text)).tools, "tools.lookup.max_result_chars = 200")
        assert "a1B2" not in json.dumps(outcome.state)
        assert len(outcome.failed_calls[0].message) <= 200


def test_twenty_tools_may_be_strict():
    tools = [Tool(Shop().lookup, f"tool{number}") for number in range(21)]
    assert Driver()(["."], tools[:20], "tools.'*'.strict = true").status == "completed"
    with pytest.raises(PolicyError, match="the API allows 20"):
        Driver()([], tools, "tools.'*'.strict = true")


@pytest.mark.parametrize("depth", [100, 101, 199, 900, 100_000])
def test_deep_input_runs_or_is_refused_and_never_raises(depth):
    ran, nested = [], '{"a":' * depth + "1" + "}" * depth
    use = f'{{"type": "tool_use", "id": "toolu_1", "name": "deep", "input": {nested}}}'
    script = [raw(f'{{"content": [{use}], "stop_reason": "tool_use"}}'), "Done."]
    schema = {"type": "object", "properties": {"b": {"default": 1}}}
    tool = Tool(lambda **input: ran.append(1), "deep", input_schema=schema)
    client = ScriptedModel(script).client()
    outcome = engine_for().run(client, tools=[tool], model=MODEL, max_tokens=9, messages=TASK)
    assert (outcome.status, bool(ran)) == ("completed", depth <= 100)


@pytest.mark.unsendable_history
def test_a_history_too_large_to_send_is_kept():
    engine = engine_for("tools.dump.max_result_chars = 40_000_000\nmodel.max_mends = 0")
    tool = Tool(lambda: "x" * 34_000_000, "dump")
    outcome = engine.run(ScriptedModel([call("dump")]).client(), tools=[tool], model=MODEL, max_tokens=9, messages=TASK)
    assert outcome.rule == "model.request_failed"
    assert engine.store.get(outcome.dead_letter_id)["messages"] == outcome.messages


def test_the_longest_untouched_breaker_is_forgotten():
    breakers, policy = breaker.Breakers(), Breaker(failures=1, cooldown=9)
    for key in range(breaker.MAX_BREAKERS + 1):
        breakers.report(str(key), outage=True, now=0)
    assert [breakers.closed_in(key, policy, now=1) for key in "01"] == [0, 8]


def test_a_letter_past_the_stores_limit_stays_on_the_outcome(monkeypatch):
    monkeypatch.setattr(rows, "MAX_BYTES", 2**20)
    with pytest.warns(RuntimeWarning, match="only on the outcome"):
        outcome = Driver()([api_error(413)], system="x" * 2**20)
    assert "1 MiB" in outcome.dead_letter_error
    assert len(outcome.dead_letter["system"]) == 2**20
