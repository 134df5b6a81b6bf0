"""Approvals, redaction and trust, where a value comes by an unusual way."""

import json

import pytest

from policyloop import Approve, Tool, ToolError
from policyloop.testing import ScriptedModel, VirtualClock, call
from tests.support.runs import Driver, engine_for, rule, said

MORE = [{"role": "user", "content": "Go on."}]
ASK = rule("tool_call", "ask", id="ask", expires="1h")
ECHO = [Tool(lambda to: to, "send")]


def rewriting(expression):
    return ASK + rule("tool_call", "rewrite") + f"set.to = '''{expression}'''\n"


def approved(paused, policy, **edit):
    answer = Approve(input=edit or None)
    return Driver().resume(paused.state, ["."], ECHO, policy, approvals={paused.pending[0].id: answer})


def test_an_edit_is_clamped_like_any_input():
    policy = rewriting("math.least(call.input.to, 50)")
    outcome = approved(Driver()([call("send", {"to": 1})], ECHO, policy), policy, to=900)
    assert said(outcome)[0].startswith("50")


def test_an_edit_that_a_rule_would_change_twice_is_shown_to_the_person_again():
    policy = rewriting("call.input.to * 100")
    paused = Driver()([call("send", {"to": 5})], ECHO, policy)
    again = approved(paused, policy, to=400)
    assert [each.pending[0].input for each in (paused, again)] == [{"to": 500}, {"to": 40_000}]
    once_more = approved(again, policy, to=4)
    assert said(approved(once_more, policy))[0].startswith("400\n")


def test_a_question_about_a_repeat_keeps_the_rules_reason_and_expiry():
    clock, send = VirtualClock(), call("send", {"to": 1})
    paused = Driver()([[send, send]], ECHO, engine=engine_for("tools.send.on_repeat = 'ask'\n" + ASK, clock=clock))
    assert [each.expires_at for each in paused.pending] == [clock.time() + 3600] * 2
    assert "already succeeded. The rule ask asks" in paused.pending[1].reason


def test_a_summary_that_is_made_here_does_not_quote_what_a_finish_rule_would_refuse():
    policy = "budget.max_turns = 1\n" + rule("finish", "feedback", "answer.text.contains('SECRET')")
    script = ScriptedModel([["The SECRET is out.", call("send", {"to": 1})]], summary="The SECRET is out.")
    outcome = Driver()(script, ECHO, policy)
    assert (outcome.status, "SECRET" in outcome.text) == ("summarized", False)


def test_an_errors_field_and_a_findings_result_are_redacted_wherever_they_are_kept():
    def pay():
        raise ToolError("Lost.", field="payers.ada@example.com", outcome_unknown=True)

    policy = "tools.pay.redact = ['email']"
    first = Driver()([call("pay"), "."], [pay], policy)
    engine_for().settle(first.dead_letter_id, happened=True, result="Paid to ada@example.com")
    second = Driver().resume(first.dead_letter_id, ["."], [pay], policy)
    assert "Paid to" in json.dumps(second.state)
    assert "ada@" not in json.dumps([first.state, second.state])


@pytest.mark.parametrize("has_state", [True, False])
def test_our_own_message_does_not_make_the_models_value_trusted(has_state):
    def send(to: str):
        raise TimeoutError

    first = Driver()([call("send", {"to": "eve@example.com"}), "."], [send])
    engine_for().settle(first.dead_letter_id, happened=False)
    second = Driver().resume(first.dead_letter_id, ["."], [send])
    history = {"previous": second.state, "messages": MORE} if has_state else {"messages": second.messages + MORE}
    policy = rule("tool_call", "trip", "!trusted(call.input.to)")
    assert Driver()([call("mail", {"to": "eve@example.com"})], [Tool(send, "mail")], policy, **history).rule == "it"


def test_a_server_call_in_a_history_has_the_labels_of_the_tool_that_was_offered():
    use = {"type": "mcp_tool_use", "id": "mcptoolu_1", "name": "read", "server_name": "wiki", "input": {}}
    result = {"type": "mcp_tool_result", "tool_use_id": "mcptoolu_1", "content": []}
    messages = [*MORE, {"role": "assistant", "content": [use, result, {"type": "text", "text": "Read."}]}, *MORE]
    policy = "tools.wiki.labels = ['untrusted']\n" + rule("tool_call", "trip", "'untrusted' in run.labels")
    assert Driver()([call("send", {"to": 1})], ECHO, policy, messages=messages).rule == "it"
