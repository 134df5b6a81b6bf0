"""Pauses, approvals, letters and what happens when the store fails."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from policyloop import AlreadyResumed, Engine, PolicyError, StoreError
from policyloop.store import Store
from policyloop.store.triage import Filter, find
from policyloop.testing import api_error, call, reply, thinking
from tests.support.runs import TASK, Driver, Shop, decided, engine_for, rule, said

CHARGE, LOOKUP = call("charge", {"amount": 1200}, id="toolu_charge"), call("lookup", {"key": "a"})
ASK = rule("tool_call", "ask", "call.input.amount > 100", tools=["charge"])
YES = {"toolu_charge": True}


def through_json(outcome):
    return json.loads(json.dumps(outcome.state))


def test_a_pause_runs_nothing_until_it_is_approved(run):
    shop = Shop()
    paused = run([[thinking("Hm."), LOOKUP, CHARGE]], shop.tools, ASK)
    assert (paused.status, paused.text, paused.messages, shop.lookups) == ("paused", None, TASK, [])
    assert [(each.id, each.tool, each.input) for each in paused.pending] == [
        ("toolu_charge", "charge", {"amount": 1200, "note": ""})
    ]
    assert paused.dead_letter_id is None

    done = run.resume(through_json(paused), ["Paid."], shop.tools, ASK, approvals=YES)
    assert (done.text, done.run_id, done.turns, shop.lookups, shop.charges) == (
        "Paid.",
        paused.run_id,
        2,
        ["a"],
        [1200],
    )
    assert decided(done) == [("ask", "it"), ("complete", "model.end_turn")]
    assert find(run.engine.store, Filter(state=["open", "paused"])) == []


def test_a_denial_is_fed_back_even_if_the_rule_is_gone(run):
    shop = Shop()
    done = run.resume(run([CHARGE], shop.tools, ASK).state, ["Sorry."], shop.tools, approvals={"toolu_charge": False})
    assert (shop.charges, done.status) == ([], "completed")
    assert "declined" in said(done)[0]


def test_a_pause_with_no_answer_stays_paused(run):
    shop = Shop()
    paused = run([CHARGE], shop.tools, ASK)
    again = run.resume(paused.state, [], shop.tools, ASK)
    assert (again.status, again.pending, again.state["id"]) == ("paused", paused.pending, paused.state["id"])
    assert run.resume(paused.state["id"], ["Paid."], shop.tools, ASK, approvals=YES).text == "Paid."


@pytest.mark.parametrize(
    ("approvals", "error"), [({"toolu_other": True}, ValueError), ({"toolu_charge": "no"}, TypeError)]
)
def test_a_mistaken_approval_is_refused(approvals, error):
    run = Driver()
    with pytest.raises(error, match="approvals"):
        run.resume(run([CHARGE], Shop().tools, ASK).state, [], Shop().tools, ASK, approvals=approvals)


def test_an_approval_holds_for_that_input_and_that_call_only(run):
    shop = Shop()
    altered = json.loads(json.dumps(run([CHARGE], shop.tools, ASK).state).replace('"amount": 1200', '"amount": 9900'))
    with pytest.raises(ValueError, match="was edited"):
        run.resume(altered, [], shop.tools, ASK, approvals=YES)
    altered = through_json(run([CHARGE], shop.tools, ASK))
    altered["pending"]["content"][0]["input"]["amount"] = 9900
    assert run.resume(altered, [], shop.tools, ASK, approvals=YES).pending[0].input["amount"] == 9900
    state = run([CHARGE], shop.tools, ASK).state
    assert run.resume(state, [{**CHARGE, "input": {"amount": 1300}}], shop.tools, ASK, approvals=YES).pending
    assert shop.charges == [1200]


def test_refusing_rules_are_tried_again_after_an_approval(run):
    shop, policy = (
        Shop(),
        "context.frozen = false\n" + ASK + rule("tool_call", "feedback", "context.frozen", id="frozen"),
    )
    state = run([CHARGE], shop.tools, policy).state
    run.resume(state, ["Frozen."], shop.tools, policy, approvals=YES, context={"frozen": True})
    assert shop.charges == []


def test_an_ask_sees_the_calls_before_it_in_the_turn(run):
    shop, policy = Shop(), rule("tool_call", "ask", "run.history.exists(c, c.ok)")
    paused = run([[LOOKUP, CHARGE]], shop.tools, policy)
    assert ([each.tool for each in paused.pending], shop.lookups) == (["charge"], [])


def test_an_ask_that_arises_in_mid_turn_refuses(run):
    shop, policy = Shop(ValueError()), rule("tool_call", "ask", "run.history.exists(c, !c.ok)")
    assert "approval" in said(run([[LOOKUP, CHARGE], "Oh."], shop.tools, policy))[1]
    assert shop.charges == []


def test_on_unknown_ask(run):
    shop, policy = Shop(TimeoutError()), "tools.charge.on_unknown = 'ask'"
    paused = run([{**CHARGE, "id": None}, CHARGE], shop.tools, policy)
    assert (paused.rule, shop.charges) == ("engine.unknown_write", [1200])
    run.resume(paused.state, ["Paid."], shop.tools, policy, approvals=YES)
    assert shop.charges == [1200, 1200]


def test_the_clock_stops_during_a_pause(run):
    engine, shop = engine_for("budget.max_duration = '1m'\n" + ASK), Shop()
    paused = run([CHARGE], shop.tools, engine=engine)
    engine.shared.clock.advance(86_400)
    assert run.resume(paused.state, ["Paid."], shop.tools, engine=engine, approvals=YES).status == "completed"


def test_resuming_one_pause_many_times_runs_the_call_once():
    shop = Shop()
    state = Driver()([CHARGE], shop.tools, ASK).state

    def approve(_):
        try:
            return Driver().resume(state, ["Paid."], shop.tools, ASK, approvals=YES).status
        except AlreadyResumed:
            return "refused"

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(approve, range(6))) == ["completed"] + ["refused"] * 5
    assert shop.charges == [1200]


def test_a_letter_resumes_with_fresh_counts_and_stays_linked(run):
    shop = Shop(*[ValueError()] * 6)
    first = run([LOOKUP] * 3, shop.tools)
    second = run.resume(first.dead_letter_id, [LOOKUP] * 3, shop.tools)
    assert (second.turns, second.state["first_id"]) == (6, first.dead_letter_id)
    assert "has been resumed" in run.requests[0]["messages"][-1]["content"][0]["text"]
    assert [each.id for each in find(run.engine.store, Filter(state=["open"]))] == [second.dead_letter_id]


def test_a_resumed_letter_that_is_not_finished_stays_a_letter(run):
    first = run([api_error(413)])
    assert run.resume(first.state, [reply("Half", stop_reason="max_tokens")]).dead_letter_id


def test_a_bad_key_on_resume_leaves_the_letter_open(run):
    letter = run([api_error(413)]).dead_letter_id
    with pytest.raises(anthropic.AuthenticationError):
        run.resume(letter, [api_error(401)])
    assert run.resume(letter, ["Done."]).text == "Done."


def test_tools_in_another_order_keep_a_runs_thinking(run):
    letter = run([[thinking("Hm."), LOOKUP], api_error(413)], Shop().tools).state
    assert run.resume(letter, ["Done."], Shop().tools[::-1]).text == "Done."
    assert run.requests[0]["messages"] == letter["messages"]


def test_what_cannot_be_resumed_says_why():
    run = Driver()
    state = run(["Done."]).state
    for given, why in [(state, "previous="), (json.dumps(state), "json.loads"), ({**state, "version": 9}, "upgrade")]:
        with pytest.raises(ValueError, match=why):
            run.resume(given, [])


def test_a_letter_holds_the_run_and_no_credential(run):
    servers = [
        {
            "type": "url",
            "name": "m",
            "url": "https://mcp.example/?api_key=url-secret-123",
            "authorization_token": "mcp-secret",
        }
    ]
    options = {"extra_headers": {"x-key": "header-secret"}, "mcp_servers": servers, "deps": "deps-secret"}
    outcome = run([LOOKUP], Shop(ValueError("bad")).tools, rule("tool_error", "trip"), system="Be brief.", **options)
    letter = Store().get(outcome.dead_letter_id)
    assert "secret" not in json.dumps(letter)
    assert (letter["system"], letter["tool"], letter["diagnostic"]) == ("Be brief.", "lookup", "bad")
    assert (letter["messages"], letter["tools"]) == (outcome.messages, run.requests[0]["tools"])
    assert letter["policy"]["revision"] == run.engine.policy.revision


@pytest.fixture
def no_store(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("POLICYLOOP_STATE_DIR", str(tmp_path / "file" / "state"))


def test_with_no_store_the_outcome_carries_the_letter(run, no_store):
    with pytest.warns(RuntimeWarning, match="only on the outcome"):
        outcome = run([api_error(413)])
    assert (outcome.dead_letter_id, outcome.dead_letter["messages"]) == (None, TASK)
    assert outcome.dead_letter_error


def test_with_no_store_the_target_still_gets_the_letter(run, no_store, tmp_path):
    url = f"sqlite:///{tmp_path}/target.db"
    with pytest.warns(RuntimeWarning, match="target only"):
        outcome = run([api_error(413)], policy=f"dlq.default.url = '{url}'")
    assert Store(url).get(outcome.dead_letter_id)["messages"] == TASK


def test_a_write_does_not_run_without_its_checkpoint(run, no_store):
    shop = Shop()
    with pytest.warns(RuntimeWarning):
        outcome = run([LOOKUP, CHARGE], shop.tools, "recovery.checkpoints = true\ntools.lookup.effect = 'read'")
    assert (outcome.rule, shop.lookups, shop.charges) == ("engine.checkpoint_failed", ["a"], [])


def test_a_finished_run_leaves_no_checkpoint(run, tmp_path):
    run([CHARGE, "Paid."], Shop().tools, "recovery.checkpoints = true")
    with pytest.raises(anthropic.BadRequestError):
        run([api_error(400)], policy="recovery.checkpoints = true")
    database = sqlite3.connect(tmp_path / "state" / "letters.db")
    assert database.execute("SELECT count(*) FROM policyloop_letters").fetchone() == (0,)
    database.close()


def test_a_store_or_target_that_cannot_work_fails_at_start_up(no_store, tmp_path):
    with pytest.raises(StoreError):
        Engine(store=f"sqlite:///{tmp_path}/file/letters.db")
    with pytest.raises(PolicyError, match=r"dlq\.ops\.url.*NO_SUCH_VARIABLE"):
        engine_for("dlq.ops.url = '${NO_SUCH_VARIABLE}'")


@pytest.mark.parametrize("keyword", ["a_typo", "messages"])
def test_a_wrong_keyword_leaves_the_pause_as_it_was(keyword):
    run, shop = Driver(), Shop()
    state = run([CHARGE], shop.tools, ASK).state
    with pytest.raises(TypeError, match=keyword):
        run.resume(state, [], shop.tools, ASK, approvals=YES, **{keyword: []})
    assert (run.resume(state, ["Paid."], shop.tools, ASK, approvals=YES).text, shop.charges) == ("Paid.", [1200])
