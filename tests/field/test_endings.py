"""Runs that must not end too early, too late, or with the wrong word."""

import subprocess

import pytest

from policyloop import Tool, ToolError
from policyloop.testing import api_error, call, reply
from tests.support.runs import READS, Driver, Shop, decided, engine_for, said

CHARGE, LOOKUP = call("charge", {"amount": 5}), call("lookup", {"key": "a"})


def turn_of(request):
    return len(request["messages"]) // 2


def bash(command: str):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


def test_54_the_same_error_under_changing_inputs(surface):
    outcome = surface(lambda request: call("bash", {"command": f"head -c {100 + turn_of(request)} absent.txt"}), [bash])
    assert (outcome.rule, outcome.turns) == ("same-error", 5)
    assert "same error in 3 turns" in said(outcome)[2]


def test_every_call_failing_in_new_ways_is_stopped_after_a_hint():
    def lookup(key: str):
        raise ToolError(f"There is no {key}.")

    outcome = Driver()(lambda request: call("lookup", {"key": str(turn_of(request))}), [lookup])
    assert (outcome.rule, outcome.turns) == ("failed-turns", 8)
    assert "failed for 5 turns" in said(outcome)[4]


def test_a_tool_that_fails_for_some_inputs_in_each_turn_is_healthy():
    def lookup(key: str):
        if key.startswith("bad"):
            raise ToolError("Not found.")
        return key

    script = [[call("lookup", {"key": f"bad {n}"}), call("lookup", {"key": f"good {n}"})] for n in range(12)]
    assert Driver()([*script, "Done."], [lookup], READS).status == "completed"


def test_a_policy_that_allows_more_repeats_is_not_stopped_sooner():
    shop = Shop(*[ValueError("Locked.")] * 9)
    outcome = Driver()([*[LOOKUP] * 10, "Done."], shop.tools, "params.max_repeated_failures = 12")
    assert outcome.status == "completed"


def delegating(turns, policy=""):
    engine, outcomes = engine_for(f"{policy}\n{READS}"), []

    def delegate(part: int):
        script = [call("lookup", {"key": f"{part} {n}"}) for n in range(turns - 1)]
        outcomes.append(Driver()([*script, "Done."], Shop().tools, engine=engine))
        return outcomes[-1].text

    script = [call("delegate", {"part": part}) for part in range(3)]
    parent = Driver()([*script, "Done."], [delegate], engine=engine)
    return [parent, *outcomes]


def test_55_three_healthy_sub_agents_all_finish():
    assert [each.status for each in delegating(41)] == ["completed"] * 4


@pytest.mark.parametrize("cap", ["max_tree_turns", "max_turns"])
def test_the_wider_cap_or_ones_own_bounds_the_tree(cap):
    parent, *children = delegating(11, f"budget.{cap} = 30")
    assert [each.rule for each in (*children, parent)] == ["model.end_turn"] * 2 + [f"budget.{cap}"] * 2


def test_56_an_empty_last_reply_is_asked_for_again(surface):
    outcome = surface([["One moment.", LOOKUP], reply(), "It is paid."], Shop().tools)
    assert (outcome.status, outcome.text) == ("completed", "It is paid.")


@pytest.mark.parametrize("empty", [reply(), " \n"])
def test_56_the_answer_beside_the_call_stands_if_no_other_comes(run, empty):
    outcome = run([["It is paid.", LOOKUP], empty, empty], Shop().tools)
    assert (outcome.status, outcome.text) == ("completed", "It is paid.")


def test_a_model_that_never_says_anything_does_not_complete(run):
    outcome = run([LOOKUP, reply(), reply()], Shop().tools)
    assert (outcome.status, outcome.rule) == ("summarized", "model.empty_reply")
    assert "lookup (1)" in outcome.text


MARKUP = [
    '<function_calls>\n<invoke name="charge">\n<parameter name="amount">5</parameter>\n</invoke>\n</function_calls>',
    'I will charge it. <tool_call>\n{"name": "charge", "arguments": {"amount": 5}}\n</tool_call>',
    '<function=charge>{"amount": 5}</function>',
]


@pytest.mark.parametrize("text", MARKUP)
def test_57_a_call_written_as_text_is_sent_back(surface, text):
    shop = Shop()
    outcome = surface([text, CHARGE, "Paid."], shop.tools)
    assert (outcome.text, shop.charges, decided(outcome)[0]) == ("Paid.", [5], ("feedback", "model.call_as_text"))


def test_57_and_trips_if_it_keeps_coming(run):
    outcome = run(lambda request: MARKUP[0], Shop().tools)
    assert (outcome.status, outcome.rule, outcome.turns) == ("tripped", "model.call_as_text", 4)


@pytest.mark.parametrize("text", [f"It looks like this:\n```xml\n{MARKUP[0]}\n```", '<invoke name="something_else">'])
def test_an_example_of_markup_is_an_answer(text):
    assert Driver()([text], Shop().tools).text == text


@pytest.mark.parametrize("reason", ["end_turn", "stop_sequence"])
def test_57_a_call_in_a_reply_that_ended_the_turn(surface, reason):
    shop = Shop()
    assert surface(lambda request: reply("So.", CHARGE, stop_reason=reason), shop.tools).status == "summarized"
    assert shop.charges == []
    assert surface([reply("So.", CHARGE, stop_reason=reason), CHARGE, "Paid."], shop.tools).text == "Paid."
    assert shop.charges == [5]


def test_58_runs_with_the_same_retry_after_are_spread_out_above_it():
    run, waits = Driver(), []
    for _ in range(30):
        run([api_error(429, headers={"retry-after": "20"}), "Done."])
        waits += run.sleeps
    assert 20 <= min(waits) < max(waits) - 2 <= 23
    assert len(set(waits)) == 30


@pytest.mark.parametrize("status", [529, 503])
def test_59_an_overload_of_a_minute_is_ridden_out(run, status):
    engine = engine_for()
    outcome = run(lambda request: api_error(status) if engine.shared.clock.now() < 60 else "Done.", engine=engine)
    assert outcome.status == "completed"


def test_59_within_the_time_budget():
    run = Driver()
    outcome = run(lambda request: api_error(529), policy="budget.max_duration = '20s'")
    assert (outcome.status, sum(run.sleeps) < 20) == ("tripped", True)


def test_a_tool_is_not_retried_for_as_long_as_the_model_is():
    def down():
        raise ToolError("Down.", status=503)

    assert Driver()([call("down"), "Sorry."], [Tool(down)], READS).failed_calls[0].attempts == 4
