"""Another model when the first is down, a typed answer, and thinking as it streams."""

import json
from datetime import date

import pytest
from pydantic import BaseModel, Field

from policyloop import PolicyError, events
from policyloop.testing import ScriptedModel, api_error, call, reply, thinking
from tests.support.runs import MODEL, Driver, Shop, decided, engine_for, rule

HAIKU = "claude-haiku-5-5"
FALLBACK = f"model.fallback = ['{HAIKU}', 'claude-opus-5-6']\n"
LOOKUP = call("lookup", {"key": "a"})
MORE = [{"role": "user", "content": "Thanks."}]


def only(model, *steps):
    steps = iter(steps)
    return lambda request: next(steps) if request["model"] == model else api_error(529)


def test_the_run_falls_back_when_its_retries_are_spent_and_the_next_does_not(surface):
    outcome = surface(only("claude-opus-5-6", LOOKUP, "Done."), Shop().tools, FALLBACK)
    assert [each["model"] for each in surface.requests] == [MODEL] * 12 + [HAIKU] * 12 + ["claude-opus-5-6"] * 2
    assert (outcome.text, decided(outcome).count(("retry", "model.fallback"))) == ("Done.", 2)
    surface(["Bye."], policy=FALLBACK, previous=outcome.state, messages=MORE)
    assert surface.requests[0]["model"] == MODEL


def test_it_trips_when_every_model_is_down_and_a_resume_begins_with_the_first():
    run = Driver()
    tripped = run(only("none"), policy=FALLBACK)
    assert (tripped.rule, len(run.requests)) == ("model.request_failed", 36)
    assert run.resume(tripped.state, only(MODEL, "Done."), policy=FALLBACK).text == "Done."
    assert len(run.requests) == 1


def test_an_error_that_another_model_would_share_is_no_reason_to_fall_back():
    run = Driver()
    assert (run([api_error(402)], policy=FALLBACK).status, len(run.requests)) == ("tripped", 1)


def test_a_fallback_is_charged_at_its_own_price_and_must_have_one():
    prices = "".join(
        f"prices.{name} = {{ input_mtok = {n}, output_mtok = 0 }}\n" for name, n in ((MODEL, 9), (HAIKU, 1))
    )
    answer = reply("Done.", usage={"input_tokens": 1_000_000})
    assert Driver()(only(HAIKU, answer), policy=FALLBACK + prices).usage.cost_usd == 1
    with pytest.raises(PolicyError, match="no-such-model"):
        Driver()([], policy="model.fallback = ['no-such-model']\nbudget.max_cost_usd = 5")


class Resolution(BaseModel):
    order: str
    cents: int = Field(gt=0)
    due: date | None = None


GOOD = json.dumps({"order": "A-1", "cents": 500, "due": "2030-01-31"})
RESOLVED = Resolution(order="A-1", cents=500, due=date(2030, 1, 31))


@pytest.mark.parametrize("bad", ['{"order": "A-1", "cents": 0}', "It is refunded.", reply()])
def test_a_bad_answer_gets_feedback_and_a_good_one_its_type(surface, bad):
    outcome = surface([LOOKUP, bad, GOOD], Shop().tools, output=Resolution, output_config={"effort": "low"})
    assert (outcome.output, decided(outcome)[0]) == (RESOLVED, ("feedback", "model.invalid_output"))
    config = surface.requests[0]["output_config"]
    assert (config["effort"], list(config["format"]["schema"]["properties"])) == ("low", ["order", "cents", "due"])


def test_the_feedback_names_the_field_and_a_model_that_never_learns_trips():
    run = Driver()
    outcome = run(lambda request: '{"order": "A-1", "cents": 0}', output=Resolution)
    assert (outcome.status, outcome.rule, outcome.output, outcome.turns) == ("tripped", "model.invalid_output", None, 4)
    assert "cents: Input should be greater than 0" in run.requests[1]["messages"][-1]["content"][0]["text"]


@pytest.mark.parametrize(("kind", "value"), [(list[int], [1, 2]), (dict[str, float], {"a": 1.5})])
def test_a_type_that_the_api_cannot_enforce_is_asked_for_in_words(kind, value):
    run = Driver()
    assert run([f"```json\n{json.dumps(value)}\n```"], output=kind).output == value
    assert "output_config" not in run.requests[0]
    assert "Its schema is" in run.requests[0]["messages"][-1]["content"][0]["text"]


def test_a_summary_is_prose_and_the_next_message_has_no_type():
    run = Driver()
    stopped = run([LOOKUP], Shop().tools, "budget.max_turns = 1", output=Resolution)
    assert (stopped.status, stopped.output, "output_config" in run.requests[-1]) == ("summarized", None, False)
    assert run(["Bye."], previous=stopped.state, messages=MORE).text == "Bye."


@pytest.mark.parametrize("kind", [Resolution, None])
def test_a_resumed_run_is_held_to_its_schema_with_or_without_its_type(kind):
    run, shop, ask = Driver(), Shop(), rule("tool_call", "ask")
    paused = run([LOOKUP], shop.tools, ask, output=Resolution)
    options = {"approvals": {paused.pending[0].id: True}, "output": kind}
    outcome = run.resume(json.loads(json.dumps(paused.state)), ["{}", GOOD], shop.tools, ask, **options)
    assert outcome.output == (RESOLVED if kind else json.loads(GOOD))


def test_a_key_that_was_seen_gives_the_typed_answer_again():
    chat, options = engine_for().chat("c"), {"key": "m1", "output": Resolution, "model": MODEL, "max_tokens": 99}
    assert [chat.send(ScriptedModel([GOOD]).client(), "Go.", **options).output for _ in range(2)] == [RESOLVED] * 2


@pytest.mark.parametrize("options", [{"output": Shop}, {"output": int, "output_config": {"format": {"type": "x"}}}])
def test_an_output_that_cannot_work_is_refused_before_any_request(options):
    with pytest.raises(TypeError, match="output="):
        Driver()([], **options)


@pytest.mark.parametrize("is_async", [False, True])
def test_thinking_is_heard_as_it_streams(is_async):
    run = Driver(is_async, stream=True)
    run([[thinking("Let me think it over."), "Done."]])
    heard = {
        kind: "".join(e.text for e in run.events if type(e) is kind)
        for kind in (events.ThinkingDelta, events.TextDelta)
    }
    assert list(heard.values()) == ["Let me think it over.", "Done."]
