"""How rules, retry classes, fingerprints and breakers decide, seen through whole runs."""

import json
from datetime import timedelta

import pytest
from loguru import logger

from policyloop import CallContext, PolicyError, Tool, ToolError
from policyloop.testing import ScriptedModel, call
from tests.support.runs import READS, Driver, Shop, decided, engine_for, results, rule, said

CHARGE, LOOKUP = call("charge", {"amount": 1200}), call("lookup", {"key": "a"})
BROKEN = "call.input.absent > 1"
DONE = ("complete", "model.end_turn")


@pytest.fixture
def run():
    return Driver()


def down(**fields):
    return ToolError("down", **{"status": 503, **fields})


def test_a_stop_beats_feedback_wherever_it_is_written(run):
    shop = Shop()
    outcome = run([CHARGE], shop.tools, rule("tool_call", "feedback", id="first") + rule("tool_call", "trip"))
    assert (decided(outcome), shop.charges, outcome.text) == ([("trip", "it")], [], None)


def test_feedback_refuses_a_call_with_its_hint(run):
    shop = Shop()
    policy = "hints.big = '{{ call.input.amount }} is over {{ context.limit }}.'\ncontext.limit = 5\n"
    policy += rule("tool_call", "feedback", "call.input.amount > context.limit", hint="big", tools=["charge"])
    outcome = run([[CHARGE, LOOKUP], "No."], shop.tools, policy, context={"limit": 100})
    assert (shop.charges, shop.lookups) == ([], ["a"])
    assert said(outcome)[0].endswith("\n\n1200 is over 100.")
    assert outcome.decisions[0].hint == "1200 is over 100."


def test_rules_see_the_default_that_the_tool_will_use(run):
    policy = rule("tool_call", "feedback", "call.input.force && !has(call.input.why)")
    outcome = run([call("wipe"), "No."], [Tool(lambda force=True, why=None: pytest.fail("ran"), "wipe")], policy)
    assert decided(outcome) == [("feedback", "it"), DONE]


def test_history_holds_earlier_calls_of_the_same_turn(run):
    shop = Shop()
    policy = rule("tool_call", "feedback", '!run.history.exists(c, c.tool == "lookup" && c.ok)', tools=["charge"])
    run([[CHARGE, LOOKUP, call("charge", {"amount": 7})], "Done."], shop.tools, policy)
    assert shop.charges == [7]


@pytest.mark.parametrize("action", ["trip", "summarize", "feedback", "ask"])
def test_a_broken_condition_refuses_the_call(run, action):
    shop = Shop()
    outcome = run([CHARGE, "No."], shop.tools, rule("tool_call", action, BROKEN))
    assert (decided(outcome), shop.charges) == ([("feedback", "it"), DONE], [])
    assert "absent" in outcome.decisions[0].reason


def test_a_broken_condition_does_not_hide_a_later_stop(run):
    policy = rule("tool_call", "trip", BROKEN, id="broken") + rule("tool_call", "summarize")
    assert run([CHARGE], Shop().tools, policy).rule == "it"


def test_a_broken_condition_stops_on_turn_and_is_skipped_elsewhere(run):
    assert run([LOOKUP], Shop().tools, rule("turn", "trip", "run.history[5].ok")).status == "tripped"
    outcome = run([LOOKUP, "Oh."], Shop(ValueError()).tools, rule("tool_error", "trip", BROKEN))
    assert decided(outcome) == [("skip", "it"), ("feedback", "engine.feedback"), DONE]


def test_a_broken_hint_is_left_out(run):
    policy = "hints.h = 'Try {{ call.input.absent }}.'\n" + rule("tool_error", "feedback", hint="h")
    assert said(run([LOOKUP, "Oh."], Shop(ValueError("bad key")).tools, policy)) == ["Error (failed): bad key"]


def test_a_trip_overrules_a_summary_and_later_calls_are_skipped(run):
    shop = Shop()
    outcome = run([[LOOKUP, CHARGE]], shop.tools, rule("tool_call", "summarize") + rule("turn", "trip", id="last"))
    assert decided(outcome) == [("summarize", "it"), ("skip", "it"), ("trip", "last")]
    assert (outcome.status, len(run.requests), shop.charges) == ("tripped", 1, [])


def test_a_tool_error_names_its_field_and_value(run):
    policy = rule("tool_error", "trip", 'error.field == "key" && error.value == "a" && error.kind == "not_found"')
    outcome = run([LOOKUP], Shop(ToolError("gone", kind="not_found", field="key", hint="Try b.")).tools, policy)
    assert (outcome.rule, said(outcome)) == ("it", ["Error (not_found): gone\nField: key; received a\n\nTry b."])


def test_an_unknown_tool_is_told_the_nearest(run):
    assert 'The nearest is "charge"' in said(run([call("chrage"), "Oh."], Shop().tools))[0]


def test_backoff_doubles_with_jitter_up_to_its_cap(run):
    policy = READS + "[retry.transient]\nmax_attempts = 7\ninitial_backoff = '1s'\nmax_backoff = '8s'"
    waits = []
    for _ in range(2):
        shop = Shop(*[down()] * 9)
        run([LOOKUP, "Down."], shop.tools, policy)
        assert (len(shop.lookups), len(run.requests)) == (7, 2)
        assert all(top / 2 <= wait <= top for wait, top in zip(run.sleeps, [1, 2, 4, 8, 8, 8], strict=True))
        waits.append(run.sleeps)
    assert waits[0] != waits[1]


@pytest.mark.parametrize(("asked", "budget", "sleeps"), [(20, "1h", [20]), (61, "1h", []), (20, "15s", [])])
def test_retry_after_is_waited_out_or_ends_the_retries(run, asked, budget, sleeps):
    shop = Shop(down(status=429, retry_after=timedelta(seconds=asked)))
    run([LOOKUP, "Done."], shop.tools, f"budget.max_duration = '{budget}'\n{READS}")
    assert len(run.sleeps) == len(sleeps)
    assert all(least <= wait <= least * 1.25 for wait, least in zip(run.sleeps, sleeps, strict=True))


def test_a_write_is_retried_only_by_its_own_classes_and_only_if_it_did_not_land(run):
    for policy, attempts in [("", 1), ('tools.charge.retry = ["transient"]', 2)]:
        shop = Shop(ConnectionRefusedError())
        run([CHARGE, "Done."], shop.tools, policy)
        assert len(shop.charges) == attempts


def test_later_writes_of_the_turn_wait_for_an_unknown_one(run):
    shop = Shop(down())
    run([[CHARGE, call("charge", {"amount": 1}), LOOKUP], "Hm."], shop.tools, "tools.lookup.effect = 'read'")
    assert (shop.charges, shop.lookups) == ([1200], ["a"])


def test_an_unknown_write_is_remembered_by_the_next_message(run):
    shop, more = Shop(TimeoutError()), {"role": "user", "content": "Again."}
    first = run([CHARGE, "Unsure."], shop.tools)
    state = json.loads(json.dumps(first.state))
    for options in (
        {"previous": state, "messages": [more]},
        {"previous": state, "messages": [*first.messages, more]},
        {"messages": [*first.messages, more]},
    ):
        outcome = run([CHARGE, "No."], shop.tools, **options)
        assert (shop.charges, outcome.turns) == ([1200], 2)
        assert outcome.messages[:5] == [*first.messages, more]


def test_on_unknown_warn_lets_the_call_through(run):
    shop = Shop(TimeoutError())
    outcome = run([CHARGE, CHARGE, "Done."], shop.tools, "tools.charge.on_unknown = 'warn'")
    assert shop.charges == [1200, 1200]
    assert "may already have taken effect" in said(outcome)[1]


@pytest.mark.parametrize("fingerprint", ["ignore = ['note']", "only = ['amount']", "key = 'call.input.amount'"])
def test_a_fingerprint_sees_through_noise(run, fingerprint):
    shop = Shop(TimeoutError())
    script = [call("charge", {"amount": amount, "note": note}) for amount, note in [(5, "a"), (5, "b"), (6, "b")]]
    run([*script, "Done."], shop.tools, f"tools.charge.fingerprint = {{ {fingerprint} }}")
    assert shop.charges == [5, 6]


def test_a_result_fingerprint_sees_through_a_timestamp(run):
    ticks = iter(range(99))
    tool = Tool(lambda: {"rows": [], "at": next(ticks)}, "search")
    outcome = run([call("search")] * 20, [tool], READS + "fingerprint.result = 'result.json.rows'")
    assert outcome.rule == "repeated-success"


def test_max_calls_refuses_and_the_run_goes_on(run):
    shop = Shop()
    outcome = run([[CHARGE, call("charge", {"amount": 1})], "One."], shop.tools, "tools.charge.max_calls = 1")
    assert (shop.charges, decided(outcome)) == ([1200], [("feedback", "tools.max_calls"), DONE])


def test_a_breaker_spans_runs_by_key_and_lets_one_probe_through(run):
    policy = f"context.tenant = ''\n{READS}retry = []\n"
    policy += "breaker = { failures = 2, cooldown = '30s', key = 'context.tenant' }"
    engine, shop = engine_for(policy), Shop(down(), down(), None, down())

    def errors(tenant, count=1):
        outcome = run([[LOOKUP] * count, "Done."], shop.tools, engine=engine, context={"tenant": tenant})
        return [d.rule for d in outcome.decisions if d.action == "feedback"]

    assert errors("a") + errors("a") + errors("a") == ["engine.feedback", "engine.feedback", "tools.breaker"]
    assert errors("b") == []
    engine.shared.clock.advance(30)
    assert errors("a", 2) == ["engine.feedback", "tools.breaker"]
    engine.shared.clock.advance(30)
    assert errors("a") + errors("a", 3) == []


def test_the_idempotency_key_holds_until_the_call_succeeds(run):
    keys, faults = [], [down(), None, ValueError()]

    def pay(amount: int, context: CallContext):
        keys.append(context.idempotency_key)
        if faults and (fault := faults.pop(0)):
            raise fault

    policy, step = "tools.pay = { effect = 'idempotent', on_repeat = 'allow' }", call("pay", {"amount": 1})
    stopped = run([step, step], [pay], policy + "\nbudget.max_turns = 2")
    run.resume(stopped.state, [step, "Done."], [pay], policy)
    run([step, "Done."], [pay], policy)
    assert [keys.index(key) for key in keys] == [0, 0, 2, 2, 4]


def test_a_policy_may_give_the_idempotency_key(run):
    def pay(context: CallContext, order: str = None):  # noqa: RUF013
        return context.idempotency_key

    script = [call("pay", {"order": "7"}), call("pay"), "Done."]
    outcome = run(script, [pay], """tools.pay.idempotency_key = '"order-" + call.input.order'""")
    assert [(each["content"][:7], each.get("is_error")) for each in results(outcome.messages)] == [
        ("order-7", None),
        ("Error (", True),
    ]


def test_strict_trips_before_a_failed_call_is_repeated(run):
    shop = Shop(ValueError())
    assert run([LOOKUP] * 2, shop.tools, "extends = 'builtin:strict'").status == "tripped"
    assert shop.lookups == ["a"]


def test_context_is_checked_before_the_first_request(run):
    with pytest.raises(PolicyError, match=r"context\.tenant is required"):
        run([], policy="context.tenant = { type = 'string' }")
    with pytest.raises(ValueError, match="deps="):
        run([], context={"db": object()})
    assert run.requests == []


def test_each_decision_is_one_scrubbed_log_record(run):
    records, secret = [], "ghp_" + "a1B2" * 9
    sink = logger.add(lambda message: records.append(message.record), level=0)
    try:
        script = [call("lookup", {"key": f"{{x}} {secret}"}), "Oh."]
        run(script, Shop(ValueError("bad")).tools)
        assert records == []  # silent until enabled
        logger.enable("policyloop")
        outcome = run(script, Shop(ValueError(f"bad {secret}")).tools)
    finally:
        logger.disable("policyloop")
        logger.remove(sink)
    assert len(records) == len(outcome.decisions)
    assert (
        records[0]["extra"].items()
        >= {
            "run_id": outcome.run_id,
            "turn": 1,
            "tool": "lookup",
            "tool_use_id": outcome.failed_calls[0].id,
            "input": {"key": "{x} [redacted]"},
            "error": "bad [redacted]",
            "rule": "engine.feedback",
        }.items()
    )


@pytest.mark.parametrize("input", [{"amount": "x", "note": 7}, {"note": 7, "amount": "x"}, {"note": 7}])
def test_a_rule_sees_every_violation(run, input):
    policy = "hints.h = 'Not {{ error.value }}.'\n" + rule("tool_error", "feedback", 'error.field == "amount"', "other")
    policy += rule("tool_error", "trip", 'error.field == "note"', hint="h")
    outcome = run([call("charge", input)], Shop().tools, policy)
    assert (decided(outcome), outcome.decisions[0].hint) == ([("trip", "it")], "Not 7.")


def test_the_model_is_told_of_a_wait_too_long_for_a_retry(run):
    outcome = run([LOOKUP, "Later."], Shop(down(status=429, retry_after=3599.5)).tools, READS)
    assert said(outcome) == ["Error (rate_limited): down\nIt can be tried again in 3600 seconds."]


def test_a_tool_that_exits_has_only_failed(run):
    assert said(run([LOOKUP, "Oh."], Shop(SystemExit(2)).tools)) == ["Error (failed): The tool exited: 2"]


def test_a_local_summary_tells_of_this_run_only(run):
    earlier = run([CHARGE, "Paid."], Shop().tools).state
    more, silent = [{"role": "user", "content": "More."}], ScriptedModel([LOOKUP], summary=" ")
    text = run(silent, Shop().tools, "budget.max_turns = 1", previous=earlier, messages=more).text
    assert text.splitlines()[1:] == ["Calls that succeeded: lookup (1)."]
