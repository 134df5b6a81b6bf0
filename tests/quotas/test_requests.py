"""Quotas on runs, tokens and dollars, and the part of a run's usage that is new."""

import asyncio
import json
import pickle

import httpx2
import pytest

from policyloop import Approve, Deny, PolicyError
from policyloop.testing import ScriptedModel, VirtualClock, api_error, call, raw, reply, stream_error
from tests.quotas.helpers import PRICES, REQUEST, TENANT, Bank, costing, quota, refund, used
from tests.support.runs import MODEL, Driver, decided, engine_for, rule

LOOKUP = call("lookup", {"order": "A"})


@pytest.mark.parametrize(
    ("limit", "spent"), [({"max_total_tokens": 10_000}, 9500), ({"max_cost_usd": 10}, 9.5), ({"max_runs": 2}, 2)]
)
def test_a_run_that_finds_its_quota_spent_makes_no_request(store, surface, limit, spent):
    engine, tools = engine_for(PRICES + TENANT + quota(key="context.tenant", **limit)), Bank().tools
    assert surface([costing(500, LOOKUP), costing(1000)], tools, engine=engine).status == "completed"
    assert surface([costing(8000)], tools, engine=engine).status == "completed"
    refused = surface([], tools, engine=engine)
    assert (refused.status, refused.rule, surface.requests) == ("tripped", "quotas.q", [])
    assert (used(), used(field="reserved"), surface.sleeps) == ([spent], [0], [])
    assert surface(["Done."], tools, engine=engine, context={"tenant": "zenith"}).status == "completed"
    engine.shared.clock.advance(3600)
    assert surface.resume(refused.dead_letter_id, ["Done."], tools, engine=engine).status == "completed"


def spent_engine(on_exhausted, per="1m", policy=""):
    engine = engine_for(policy + quota(per=per, max_total_tokens=5000, on_exhausted=on_exhausted))
    Driver()([costing(5000)], engine=engine)
    return engine


def test_feedback_gives_the_caller_a_summary_and_no_letter(surface):
    outcome = surface([], engine=spent_engine("feedback"))
    assert (outcome.status, outcome.dead_letter_id, surface.requests) == ("summarized", None, [])
    assert "The quota q allows 5,000 tokens in 1m" in outcome.text


@pytest.mark.parametrize(("per", "status", "sleeps"), [("1m", "completed", [60]), ("1d", "tripped", [])])
def test_wait_holds_the_request_within_the_runs_time(surface, per, status, sleeps):
    assert surface(["Done."], engine=spent_engine("wait", per)).status == status
    assert surface.sleeps == pytest.approx(sleeps, abs=0.01)


def test_an_approval_lets_one_run_pass(surface):
    engine, tools = spent_engine("ask"), Bank().tools
    paused = surface([], tools, engine=engine)
    assert (paused.status, [each.id for each in paused.pending]) == ("paused", ["quotas.q"])
    assert surface.resume(paused.state, [], tools, engine=engine).status == "paused"
    script, approvals = [costing(100, LOOKUP), costing(200)], {"quotas.q": Approve(by="ops")}
    outcome = surface.resume(json.loads(json.dumps(paused.state)), script, tools, engine=engine, approvals=approvals)
    assert (outcome.status, outcome.decisions[1].by, used()) == ("completed", "ops", [5300])
    assert surface([], tools, engine=engine).status == "paused"


def test_a_denial_ends_the_run_and_its_pause(dlq):
    engine, run = spent_engine("ask"), Driver()
    paused = run([], engine=engine)
    outcome = run.resume(paused.state, [], engine=engine, approvals={"quotas.q": Deny(by="ops")})
    assert (outcome.status, outcome.rule, run.requests) == ("summarized", "engine.denied", [])
    assert dlq.json("list", "--state=paused") == []


def test_a_question_is_answered_from_the_command_line(dlq):
    engine, run = spent_engine("ask"), Driver()
    letter_id = run([], engine=engine).state["id"]
    assert "quotas.q" in dlq("show", letter_id).output
    dlq("approve", letter_id, "--input={}", code=1)
    dlq("approve", letter_id)
    assert run.resume(letter_id, ["Done."], engine=engine).status == "completed"


def test_a_late_approval_passes_nothing():
    engine, run = spent_engine("ask", "1d", 'approvals.expires = "1h"\n'), Driver()
    paused = run([], engine=engine)
    engine.shared.clock.advance(3600)
    outcome = run.resume(paused.state, [], engine=engine, approvals={"quotas.q": True})
    assert decided(outcome)[-2:] == [("deny", "engine.expired"), ("ask", "quotas.q")]


def test_a_summary_that_the_quota_cannot_pay_for_is_made_here():
    run, policy = Driver(), "budget.max_turns = 1\n" + quota(max_total_tokens=5000, on_exhausted="ask")
    outcome = run([costing(4000, LOOKUP)], Bank().tools, policy)
    assert (outcome.status, outcome.rule, len(run.requests)) == ("summarized", "budget.max_turns", 1)
    assert outcome.text.startswith("The task was not finished.")


def test_a_large_max_tokens_does_not_shut_a_run_out_of_a_small_quota():
    assert Driver()(["Done."], policy=quota(max_total_tokens=500), max_tokens=20_000).status == "completed"


def test_a_prompt_that_does_not_fit_is_not_sent():
    run, messages = Driver(), [{"role": "user", "content": "word " * 5000}]
    outcome = run([], policy=quota(max_total_tokens=5000, on_exhausted="wait"), messages=messages)
    assert (outcome.status, run.requests, run.sleeps, used()) == ("tripped", [], [], [])


@pytest.mark.parametrize(
    ("failure", "is_charged"),
    [(api_error(529), False), (httpx2.ConnectError("refused"), False), (httpx2.ReadTimeout("slow"), True)],
    ids=str,
)
def test_a_failed_request_keeps_its_prompt_only_if_it_may_have_been_read(surface, failure, is_charged):
    surface([failure, costing(1000)], policy=quota(max_total_tokens=100_000))
    [total] = used()
    assert (1000 < total < 1100) if is_charged else total == 1000


def test_a_stream_that_breaks_is_counted_as_far_as_it_went():
    outcome = Driver(stream=True)([stream_error(), costing(1000)], policy=quota(max_total_tokens=100_000))
    assert used() == [outcome.usage.total_tokens] != [1000]


def test_a_reply_with_no_usage_keeps_its_estimate():
    body = {"id": "m", "role": "assistant", "content": [{"type": "text", "text": "Done."}], "stop_reason": "end_turn"}
    Driver()([raw(body)], policy=quota(max_total_tokens=100_000))
    assert 1024 < used()[0] < 1100


def test_a_run_that_is_set_up_wrongly_takes_nothing():
    with pytest.raises(Exception, match="401"):
        Driver()([api_error(401)], policy=quota(max_runs=1, max_total_tokens=9000))
    assert used() == []


def test_a_run_that_is_left_frees_the_room_for_its_reply():
    with pytest.raises(KeyboardInterrupt), engine_for(quota(max_total_tokens=100_000)).guard(**REQUEST):
        assert used(field="reserved") == [1024]
        raise KeyboardInterrupt
    assert used(field="reserved") == [0]


def test_a_run_counts_once_through_retries_and_resumes():
    engine, run, tools = engine_for(quota(max_runs=1) + rule("tool_call", "ask")), Driver(), Bank().tools
    tripped = run([api_error(529), api_error(402)], tools, engine=engine)
    paused = run.resume(tripped.state, [refund()], tools, engine=engine)
    outcome = run.resume(paused.state, ["Done."], tools, engine=engine, approvals={paused.pending[0].id: True})
    assert (outcome.status, used()) == ("completed", [1])


def test_each_message_of_a_chat_is_a_run(store):
    engine, client = engine_for(quota(max_runs=2)), ScriptedModel(lambda request: "Done.").client()
    options = {"model": MODEL, "max_tokens": 1024}
    outcomes = [engine.chat("ticket").send(client, "Hello.", key=key, **options) for key in "aabc"]
    assert [each.status for each in outcomes] == ["completed"] * 3 + ["tripped"]
    engine.shared.clock.advance(3600)
    assert engine.chat("ticket").resume(client, tools=[]).status == "completed"


@pytest.mark.parametrize("on_exhausted", ["feedback", "ask", "trip"])
def test_a_chat_goes_on_after_a_message_that_was_refused(on_exhausted):
    engine, model = spent_engine(on_exhausted), ScriptedModel(["Both are done."])
    chat, options = engine.chat("ticket"), {"model": MODEL, "max_tokens": 1024}
    assert chat.send(model.client(), "The first.", **options).rule == "quotas.q"
    engine.shared.clock.advance(60)
    assert (chat.send(model.client(), "The second.", **options).status, chat.pending) == ("completed", [])
    assert "The first." in json.dumps(model.requests)


def test_a_key_that_cannot_be_evaluated_trips():
    run = Driver()
    outcome = run([], policy="context.who = { default = {} }\n" + quota(key="context.who.id", max_runs=9))
    assert (outcome.status, outcome.rule, run.requests) == ("tripped", "quotas.q", [])


def test_a_quota_that_cannot_be_checked_trips(tmp_path, recwarn):
    (tmp_path / "state").touch()  # where the store's folder should be
    run = Driver()
    outcome = run([], policy=quota(max_runs=9, on_exhausted="feedback"))
    assert (outcome.status, outcome.rule, run.requests) == ("tripped", "quotas.q", [])


def test_dollars_need_a_price():
    with pytest.raises(PolicyError, match="no price"):
        Driver()([], policy=quota(max_cost_usd=9), model="my-own")


def delegating(child, script, **options):
    def delegate():
        return Driver()(script, engine=child, **options).status

    return [costing(1000, call("delegate")), costing(2000)], [delegate]


@pytest.mark.parametrize("kind", ["same engine", "no quota", "another store"])
def test_a_sub_agent_is_counted_once(tmp_path, kind):
    engine = engine_for(PRICES + quota(max_cost_usd=100, max_total_tokens=200_000, max_runs=1_000_000))
    options = {"store": tmp_path / "other.db"} if kind == "another store" else {}
    child = engine if kind == "same engine" else engine_for(PRICES, clock=engine.shared.clock, **options)
    outcome = Driver()(*delegating(child, [costing(4000)]), engine=engine)
    assert (outcome.usage.total_tokens, used()) == (7000, [7, 7000, 1])


def test_a_sub_agent_is_stopped_by_its_parents_quota_and_gives_back_nothing_of_its_own(tmp_path):
    child = engine_for(quota("own", max_total_tokens=100_000), store=tmp_path / "other.db")
    messages = [{"role": "user", "content": "word " * 8000}]
    outcome = Driver()(*delegating(child, [], messages=messages), quota(max_total_tokens=10_000, on_exhausted="ask"))
    assert (outcome.messages[2]["content"][0]["content"], used()) == ("tripped", [3000])
    assert used("--store", tmp_path / "other.db") == []


def test_a_stored_session_reserves_and_settles_across_processes(store):
    clock = VirtualClock()

    def step():
        return engine_for(quota(max_total_tokens=5000), clock=clock).session("ticket")

    assert step().start("Hello.").step == "continue"
    assert used(field="reserved") == [500]
    usage = {"input_tokens": 4800, "output_tokens": 100}
    last = step().replied({"content": [{"type": "text", "text": "Hi."}], "stop_reason": "end_turn", "usage": usage})
    assert (last.outcome.new_usage.total_tokens, used(), used(field="reserved")) == (4900, [4900], [0])
    assert step().finish("Hi.").outcome.new_usage.total_tokens == 0
    assert step().start("Go on.").outcome.rule == "quotas.q"


def at_once(engine, runs, step):
    """Each request takes a moment, so that the runs overlap."""
    model = ScriptedModel(lambda request: step)

    async def handle(request):
        await asyncio.sleep(0.05)
        return model.handler(request)

    async def drive():
        client = model.async_client().with_options(
            http_client=httpx2.AsyncClient(transport=httpx2.MockTransport(handle))
        )
        return await asyncio.gather(*(engine.arun(client, **{**REQUEST, "max_tokens": 100}) for _ in range(runs)))

    return asyncio.run(drive())


def test_runs_wait_for_room_that_is_only_reserved():
    engine = engine_for(quota(max_total_tokens=1000), clock=None)
    outcomes = at_once(engine, 16, costing(20))
    assert ({each.status for each in outcomes}, used()) == ({"completed"}, [320])
    assert any(("retry", "quotas.q") in decided(each) for each in outcomes)


@pytest.mark.parametrize("prompt_tokens", [10, 60])
def test_200_runs_at_once_overshoot_by_no_more_than_their_estimates_were_short(store, prompt_tokens):
    engine = engine_for(PRICES + quota(max_cost_usd=5, on_exhausted="feedback"), clock=None)
    with engine_for(PRICES + quota("trial", max_cost_usd=5)).guard(**{**REQUEST, "max_tokens": 100}) as guard:
        [estimate] = used("trial")
        guard.step({"content": [{"type": "text", "text": "Done."}], "stop_reason": "end_turn"})

    outcomes = at_once(engine, 200, reply("Done.", usage={"input_tokens": prompt_tokens, "output_tokens": 100}))
    costs = [each.usage.cost_usd for each in outcomes if each.status == "completed"]
    assert used("q") == pytest.approx([sum(costs)])
    assert 5 - estimate < sum(costs) <= 5 + sum(max(cost - estimate, 0) for cost in costs)
    assert (max(costs) > estimate) == (prompt_tokens == 60)


@pytest.mark.parametrize("budget", ["", "budget.max_cost_usd = 99\n"])
def test_new_usage_is_what_each_call_spent(surface, budget):
    engine, tools = engine_for(PRICES + budget + rule("tool_call", "ask", tools=["refund"])), Bank().tools
    paused = surface([costing(100, LOOKUP), costing(200, refund())], tools, engine=engine)
    waiting = surface.resume(paused.state, [], tools, engine=engine)
    done = surface.resume(paused.state, [costing(400)], tools, engine=engine, approvals={paused.pending[0].id: True})
    new = [pickle.loads(pickle.dumps(each)).new_usage for each in (paused, waiting, done)]
    assert [(each.total_tokens, each.output_tokens, each.tool_calls) for each in new] == [
        (300, 20, 1),
        (0, 0, 0),
        (400, 10, 1),
    ]
    assert [each.cost_usd for each in (*new, done.usage)] == pytest.approx([0.3, 0, 0.4, 0.7])


def test_a_message_that_was_seen_before_has_no_new_usage():
    chat, client = engine_for().chat("ticket"), ScriptedModel([costing(100)]).client()
    sent = [chat.send(client, "Hello.", key="a", model=MODEL, max_tokens=1024) for _ in range(2)]
    totals = [(each.usage.total_tokens, each.new_usage.total_tokens) for each in (*sent, chat.outcome)]
    assert totals == [(100, 100), (100, 0), (100, 0)]
