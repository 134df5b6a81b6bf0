"""A run counts what it is billed. Sonnet 5.6 lists at $2 and $10 for a million tokens, and Opus 5.6 at twice that."""

import pytest

from policyloop.testing import call, reply
from tests.integrations.test_clouds import Cloud
from tests.support.runs import MODEL, Driver, Shop, engine_for

OPUS = "claude-opus-5-6"
COUNTS = {"input_tokens": 100_000, "output_tokens": 10_000}  # $0.30 of Sonnet, or $0.60 of Opus
TWICE = {name: 2 * count for name, count in COUNTS.items()}


def passes(*kinds_and_models):
    return [{"type": kind, "model": model, **COUNTS} for kind, model in kinds_and_models]


def own_price(model):
    return f'prices."{model}" = {{ input_mtok = 1.0, output_mtok = 1.0 }}\n'  # $0.11


FELL_BACK = {**COUNTS, "iterations": passes(("message", OPUS), ("fallback_message", MODEL))}


@pytest.mark.parametrize(
    ("usage", "dollars"),
    [
        (FELL_BACK, 0.9),
        ({**COUNTS, "iterations": passes(("message", None), ("fallback_message", MODEL))}, 0.9),
        ({**TWICE, "iterations": passes(("message", OPUS), ("message", MODEL), ("fallback_message", MODEL))}, 1.2),
        ({**TWICE, "iterations": passes(("message", None), ("message", None), ("fallback_message", MODEL))}, 1.2),
        ({**COUNTS, "iterations": passes(("fallback_message", MODEL))}, 0.3),
        ({**COUNTS, "iterations": passes(("message", OPUS), ("message", MODEL))}, 0.9),
        ({**TWICE, "iterations": passes(("message", MODEL), ("message", MODEL))}, 0.6),
        ({**COUNTS, "inference_geo": "us"}, 0.33),
        ({**COUNTS, "inference_geo": "global", "service_tier": "standard"}, 0.3),
        ({**COUNTS, "service_tier": "batch"}, 0.15),
        ({**COUNTS, "service_tier": "batch", "server_tool_use": {"web_search_requests": 10}}, 0.25),
        ({**FELL_BACK, "inference_geo": "us", "service_tier": "batch"}, 0.495),
    ],
)
def test_73_the_real_price(run, usage, dollars):
    assert run([reply("Done.", usage=usage, model=MODEL)], model=OPUS).usage.cost_usd == pytest.approx(dollars)


def test_the_region_that_was_asked_for_holds_if_the_reply_names_none():
    assert Driver()([reply("Done.", usage=COUNTS)], inference_geo="us").usage.cost_usd == pytest.approx(0.33)


@pytest.mark.parametrize(
    ("policy", "dollars"), [(own_price(OPUS), 0.41), (own_price(MODEL), 0.71), (own_price(f"{MODEL}-20261201"), 0.71)]
)
def test_an_own_price_holds_for_its_own_model_only(policy, dollars):
    outcome = Driver()([reply("Done.", usage=FELL_BACK, model=MODEL)], policy=policy, model=OPUS)
    assert outcome.usage.cost_usd == pytest.approx(dollars)


@pytest.mark.parametrize("asked", ["claude-sonnet-4-5", "anthropic/claude-sonnet-4.5", "team-default"])
def test_an_own_price_holds_whatever_the_reply_calls_the_model(asked):
    script = [reply("Done.", usage=COUNTS, model="claude-sonnet-4-5-20250929")]
    assert Driver()(script, policy=own_price(asked), model=asked).usage.cost_usd == pytest.approx(0.11)


@pytest.mark.parametrize(("region", "dollars"), [("us", 0.495), ("global", 0.45)])
def test_bedrocks_region_is_read_from_the_model_that_was_asked_for(region, dollars):
    cloud = Cloud("Bedrock", [reply("Done.", usage=COUNTS, model="claude-sonnet-4-5-20250929")])
    task = {**cloud.task, "model": f"{region}.anthropic.claude-sonnet-4-5-20250929-v1:0"}
    assert engine_for().run(cloud.client(), **task).usage.cost_usd == pytest.approx(dollars)


def test_a_budget_stops_at_the_real_price_and_a_resume_remembers_it():
    run, policy = Driver(), "budget = { max_cost_usd = 0.95, on_exhausted = 'trip' }"
    step = reply(call("lookup", {"key": "a"}), usage={**FELL_BACK, "inference_geo": "us"}, model=MODEL)
    stopped = run([step] * 5, Shop().tools, policy, model=OPUS)
    assert (stopped.rule, len(run.requests)) == ("budget.max_cost_usd", 1)
    done = reply("Done.", usage={"input_tokens": 0, "output_tokens": 0})
    resumed = run.resume(stopped.state, [done], Shop().tools, policy, grant={"max_cost_usd": 1})
    assert (resumed.text, resumed.usage.cost_usd) == ("Done.", pytest.approx(0.99))
