import asyncio
import pickle

import anthropic
import httpx2
import pytest

from policyloop import Engine, PolicyError, RunFailed, Tool
from policyloop.testing import ScriptedModel, api_error, call, reply
from tests.support.runs import MODEL, TASK, Driver, Shop, engine_for, rule, said


def growing(request):
    """A model whose input grows by 1,000 tokens a turn, and that calls tools for as long as it may."""
    size = len(request["messages"]) // 2 + 1
    step = "Summary." if request.get("tool_choice") else call("lookup", {"key": str(size)})
    return reply(step, usage={"input_tokens": size * 1000, "output_tokens": 100})


@pytest.mark.parametrize("limit", [9_000, 20_000, 33_333, 100_000])
def test_the_summary_fits_inside_a_token_budget(run, limit):
    outcome = run(ScriptedModel(growing, summary=None), Shop().tools, f"budget.max_total_tokens = {limit}")
    assert (outcome.rule, outcome.text) == ("budget.max_total_tokens", "Summary.")
    assert limit / 2 < outcome.usage.total_tokens <= limit


def test_the_summary_fits_inside_a_dollar_budget(run):
    outcome = run(ScriptedModel(growing, summary=None), Shop().tools, "budget.max_cost_usd = 0.10")
    assert (outcome.rule, outcome.text) == ("budget.max_cost_usd", "Summary.")
    assert 0.07 < outcome.usage.cost_usd <= 0.10


def test_an_overshoot_runs_no_call_and_is_summarized_locally(run):
    shop = Shop()
    outcome = run(
        [reply(call("charge", {"amount": 1}), usage={"input_tokens": 999})], shop.tools, "budget.max_total_tokens = 500"
    )
    assert (outcome.status, shop.charges, len(run.requests)) == ("summarized", [], 1)
    assert "500 tokens" in outcome.text


def test_an_answer_that_overshoots_is_still_an_answer(run):
    outcome = run([reply("Done.", usage={"input_tokens": 999})], policy="budget.max_total_tokens = 500")
    assert outcome.raise_for_status().text == "Done."


def test_time_is_up(run):
    engine = engine_for("budget.max_duration = '2m'")
    slow = Tool(lambda n: engine.shared.clock.advance(70), "slow")
    outcome = run([[call("slow", {"n": n}) for n in range(3)]], [slow], engine=engine)
    assert (outcome.rule, len(run.requests), outcome.usage.tool_calls) == ("budget.max_duration", 1, 2)
    assert "was not run" in said(outcome)[2]


def test_on_exhausted_trip(run):
    outcome = run(growing, Shop().tools, "budget = { max_turns = 2, on_exhausted = 'trip' }")
    assert (outcome.status, len(run.requests)) == ("tripped", 2)
    with pytest.raises(RunFailed, match=r"budget\.max_turns") as failure:
        outcome.raise_for_status()
    assert failure.value.outcome is outcome


@pytest.mark.parametrize("policy", ["budget.max_cost_usd = 1", rule("turn", "trip", "run.cost_usd > 1")])
def test_dollars_need_a_price(policy):
    run = Driver()
    with pytest.raises(PolicyError, match="no price is known for the model home-made"):
        run(["Hi."], policy=policy, model="home-made")
    assert run.requests == []
    assert run(["Hi."], model="home-made").usage.cost_usd is None
    priced = f"prices.home-made = {{ input_mtok = 1, output_mtok = 5 }}\n{policy}"
    usage = {"input_tokens": 1000, "output_tokens": 100, "cache_read_input_tokens": 500}
    assert run([reply("Hi.", usage=usage)], policy=priced, model="home-made").usage.cost_usd == pytest.approx(0.002)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("model", "size"), [("claude-opus-5-6", 1000), ("claude-sonnet-4-5", 300_000)])
def test_prices_agree_with_the_price_library(model, size):
    import genai_prices

    usage = {"input_tokens": size, "output_tokens": 7, "cache_read_input_tokens": 50, "cache_creation_input_tokens": 90}
    theirs = genai_prices.Usage(input_tokens=size + 140, output_tokens=7, cache_read_tokens=50, cache_write_tokens=90)
    expected = genai_prices.calc_price(theirs, model, provider_id="anthropic").total_price
    assert Driver()([reply("Hi.", usage=usage)], model=model).usage.cost_usd == pytest.approx(float(expected))


def test_compaction_is_charged(run):
    passes = [
        {"type": "compaction", "input_tokens": 5000, "output_tokens": 50},
        {"type": "message", "input_tokens": 20},
    ]
    usage = {"input_tokens": 20, "output_tokens": 0, "iterations": passes}
    outcome = run([reply("Hi.", usage=usage)])
    assert (outcome.usage.total_tokens, outcome.state["run"]["context_tokens"]) == (5070, 20)


def test_model_retries_stay_inside_the_time_budget(run):
    outcome = run([api_error(429, headers={"retry-after": "40"})] * 9, policy="budget.max_duration = '1m'")
    assert (outcome.status, len(run.sleeps)) == ("tripped", 1)


def test_a_sub_agent_cannot_repeat_its_siblings_unknown_write():
    shop = Shop(TimeoutError())

    def delegate(task: int):
        return Driver()([call("charge", {"amount": 5}), "Unsure."], shop.tools).text

    outcome = Driver()([call("delegate", {"task": 1}), call("delegate", {"task": 2}), "Done."], [delegate])
    assert (shop.charges, outcome.state["unknown_write"]) == ([5], True)


def test_a_sub_agents_dollars_count_for_its_parent():
    def delegate():
        return Driver()([reply("Dear.", usage={"input_tokens": 100_000})], model="claude-opus-5-6").text

    outcome = Driver()([call("delegate")], [delegate], "budget.max_cost_usd = 0.30")
    assert (outcome.rule, outcome.usage.cost_usd) == ("budget.max_cost_usd", pytest.approx(0.4, abs=0.01))


def test_a_run_stopped_for_want_of_room_stays_stopped(run):
    tools, policy = [Tool(lambda: "x" * 90_000, "dump")], "budget.max_total_tokens = 10_000"
    assert run.resume(run([call("dump")], tools, policy).state, [], tools, policy).status == "summarized"


def test_a_cap_written_as_a_rule_holds_across_resumes(run):
    policy = "context.tier = 'free'\n" + rule("turn", "trip", 'context.tier == "free" && run.total_tokens > 10')
    letter = run(growing, Shop().tools, policy).state
    assert run.resume(letter, [], Shop().tools, policy).dead_letter_id == letter["id"]
    assert run.resume(letter, ["Done."], Shop().tools, policy, context={"tier": "paid"}).text == "Done."


def test_an_outcome_can_be_pickled():
    failure = RunFailed(Driver()(growing, Shop(ValueError()).tools, "budget.max_turns = 1"))
    copy = pickle.loads(pickle.dumps(failure))
    assert (copy.outcome, copy.outcome.usage.cost_usd) == (failure.outcome, failure.outcome.usage.cost_usd)


def test_a_request_that_hangs_ends_with_the_run():
    async def hang(request):
        await asyncio.Event().wait()

    client = anthropic.AsyncAnthropic(api_key="x", http_client=httpx2.AsyncClient(transport=httpx2.MockTransport(hang)))
    engine = Engine.from_toml("version = 1\nbudget.max_duration = '50ms'")
    assert asyncio.run(engine.arun(client, model=MODEL, max_tokens=9, messages=TASK)).rule == "budget.max_duration"
