"""Where two features meet: keys and branches, stops and new messages, edits and quotas, retries and replay."""

import asyncio
import json
from contextlib import aclosing

import anyio
import pytest
from pydantic import BaseModel

from policyloop import Approve, CallContext, Engine, events
from policyloop.store import triage
from policyloop.testing import ScriptedModel, VirtualClock, api_error, call, reply
from tests.dlq.letters import Outage
from tests.support.runs import MODEL, rule
from tests.tooling.properties import replayed

REQUEST = {"model": MODEL, "max_tokens": 100}
PAY = [{"role": "user", "content": "Pay."}]
IDEMPOTENT = 'tools.charge.effect = "idempotent"\n'


def engine_of(policy=""):
    return Engine.from_toml(f"version = 1\n{policy}", clock=VirtualClock())


def client(*script):
    return ScriptedModel(list(script)).client()


def use(id, name="charge", **input):
    return {"type": "tool_use", "id": id, "name": name, "input": input}


def letters(engine):
    return [(each.state, each.unknown_write) for each in triage.find(engine.store, triage.Filter())]


def rules(outcome):
    return [(each.action, each.rule) for each in outcome.decisions]


@pytest.mark.parametrize("failure", ["unreadable reply", "returned 504"])
def test_an_idempotent_call_that_may_have_landed_keeps_its_key_when_reworded(failure):
    provider = {}

    def charge(order: str, call: CallContext, note: str = ""):
        is_first = not provider
        provider[call.idempotency_key] = order
        if is_first:
            return json.loads("<html>") if failure == "unreadable reply" else "Error: 504 Gateway Timeout"
        return "Paid."

    engine = engine_of(IDEMPOTENT + "tools.charge.failed_when = 'result.text.startsWith(\"Error\")'")
    script = client(call("charge", {"order": "A"}), call("charge", {"order": "A", "note": "again"}), "Done.")
    engine.run(script, tools=[charge], messages=PAY, **REQUEST)
    assert list(provider.values()) == ["A"]


def test_two_branches_do_not_both_make_an_idempotent_call_in_other_words():
    provider = {}

    def charge(order: str, call: CallContext, note: str = ""):
        provider[call.idempotency_key] = order
        return "Paid."

    engine = engine_of(IDEMPOTENT)
    old = engine.run(client("Hello."), messages=[{"role": "user", "content": "Hi."}], **REQUEST).state
    for note in ("as asked", "customer request"):  # a double click
        script = client(call("charge", {"order": "A", "note": note}), "Done.")
        engine.run(script, tools=[charge], previous=old, messages=PAY)
    assert list(provider.values()) == ["A"]


class Payment(BaseModel):
    order: str
    note: str = ""


@pytest.mark.parametrize("then", ["start", "send"])
def test_a_session_that_stops_at_a_verdicts_stop_leaves_its_letter(then):
    engine = engine_of(rule("tool_error", "trip"))
    session = engine.session("c")
    session.start("Pay.")
    session.before_call(use("a", amount=5))
    assert session.after_attempt("a", TimeoutError()).stop  # the process exits here, before end_turn
    if then == "start":
        session.start("Well?")
        messages = session.finish("Unsure.").outcome.messages
    else:
        messages = engine.chat("c").send(client("Unsure."), "Well?", **REQUEST).messages
    assert (letters(engine), "may have taken effect" in str(messages)) == ([("open", True)], True)


def test_replay_refuses_the_idempotent_repeat_that_the_run_refused():
    def charge(order: str, call: CallContext):
        return "Paid."

    engine = engine_of(IDEMPOTENT)
    outcome = engine.run(
        client(*[call("charge", {"order": "A"})] * 2, "Done."), tools=[charge], messages=PAY, **REQUEST
    )
    [again] = replayed(engine.policy, outcome.state)
    assert (again.status, rules(again)) == (outcome.status, rules(outcome))


def test_replay_of_a_retry_knows_that_the_user_has_spoken_since_the_write():
    def charge(order: str):
        return "Paid."

    engine, pay = engine_of(), call("charge", {"order": "A"})
    first = engine.run(client(pay, "Paid."), tools=[charge], messages=PAY, **REQUEST)
    second = engine.run(client(*[api_error(529)] * 20), tools=[charge], previous=first.state, messages=PAY)
    third = engine.run(client(pay, "Paid."), tools=[charge], previous=second.state, messages=second.messages)
    [again] = replayed(engine.policy, third.state)
    assert (again.status, rules(again)) == (third.status, rules(third))


def test_a_users_message_counts_though_a_system_message_follows_it():
    paid = []

    def charge(order: str):
        paid.append(order)
        return "Paid."

    engine, pay = engine_of(), call("charge", {"order": "A"})
    first = engine.run(client(pay, "Paid."), tools=[charge], messages=PAY, **REQUEST)
    own = [*PAY, {"role": "assistant", "content": "Paid."}, {"role": "user", "content": "Once more, please."}]
    own.append({"role": "system", "content": "Be brief."})
    engine.run(client(pay, "Paid."), tools=[charge], previous=first.state, messages=own)
    assert paid == ["A", "A"]


@pytest.mark.parametrize("where", ["waiting for an event", "aclosing"])
def test_a_stream_that_a_cancel_scope_closes_leaves_the_chat_free(where):
    async def main(name):
        started = asyncio.Event()

        async def get_order():
            started.set()
            await asyncio.sleep(60)

        chat = Engine().chat(name)
        model = ScriptedModel([call("get_order"), "Here."]).async_client()

        async def respond():
            async with aclosing(chat.stream(model, "Hi.", tools=[get_order], **REQUEST)) as stream:
                async for event in stream:
                    if where == "aclosing" and isinstance(event, events.AttemptStarted):
                        await asyncio.sleep(60)

        async with anyio.create_task_group() as group:
            group.start_soon(respond)
            await started.wait()
            group.cancel_scope.cancel()
        return await chat.asend(model, "Anyone?", tools=[get_order], **REQUEST)

    assert [asyncio.run(main(str(each))).text for each in range(10)] == ["Here."] * 10  # it is a race


def test_an_unknown_write_is_held_when_only_a_nested_optional_note_differs():
    paid = []

    def charge(payment: Payment):
        paid.append(payment.order)
        return json.loads("<html>")

    calls = [call("charge", {"payment": each}) for each in ({"order": "A"}, {"order": "A", "note": "again"})]
    engine_of().run(client(*calls, "Done."), tools=[charge], messages=PAY, **REQUEST)
    assert paid == ["A"]


def test_an_empty_first_reply_in_a_stored_chat_is_asked_for_again():
    chat = engine_of().chat("c")
    chat.send(client("Hello."), "Hi.", **REQUEST)
    outcome = chat.send(client(reply(), "It has shipped."), "Where is my order?", key="2")
    assert (outcome.status, outcome.text) == ("completed", "It has shipped.")


def test_a_later_letter_is_closed_once_the_chats_unknown_write_is_settled():
    def charge(order: str):
        raise TimeoutError

    engine = engine_of()
    chat = engine.chat("c")
    first = chat.send(client(call("charge", {"order": "A"}), "Unsure."), "Pay.", tools=[charge], **REQUEST)
    assert chat.send(client(*[api_error(529)] * 20), "Well?", tools=[charge]).status == "tripped"
    engine.settle(first.dead_letter_id, happened=True)
    chat.send(client("It is paid."), "And now?", tools=[charge])
    assert [state for state, _ in letters(engine)] == ["resolved"] * 2


@pytest.mark.filterwarnings("ignore:.*store failed")
def test_a_letter_that_is_stored_after_an_outage_is_closed_if_the_chat_has_gone_on(monkeypatch):
    engine = engine_of()
    outage = Outage(engine.store, monkeypatch)

    def reserve(order: str):
        outage.is_down = True

    first = engine.run(
        client(call("reserve", {"order": "A"}), api_error(413)), tools=[reserve], messages=PAY, **REQUEST
    )
    outage.is_down = False
    engine.run(client("All right."), previous=first.state, messages=[{"role": "user", "content": "Do not pay."}])
    assert letters(engine) == [("resolved", False)]


def test_an_edit_that_a_prefix_rewrites_can_pass_a_quota():
    paid, asked = [], []

    def charge(order: str):
        paid.append(order)

    engine = engine_of(
        rule("tool_call", "ask", "call.input.order != 'x-first'", id="ask")
        + rule("tool_call", "rewrite", id="prefix")
        + "set = { order = '\"x-\" + call.input.order' }\n"
        + '[quotas.q]\ntools = ["charge"]\nper = "1h"\nmax_calls = 1\non_exhausted = "ask"\n'
    )
    chat, model = engine.chat("c"), client(call("charge", {"order": "first"}), call("charge", {"order": "A"}), "Done.")
    outcome = chat.send(model, "Pay.", tools=[charge], **REQUEST)
    while outcome.pending and len(asked) < 10:
        [question] = outcome.pending
        answer = True if asked else Approve(input={"order": "B"})
        asked.append(question.rule)
        outcome = chat.resume(model, tools=[charge], approvals={question.id: answer})
    assert (outcome.status, paid) == ("completed", ["x-first", "x-B"]), asked


def test_an_idempotent_call_that_was_cut_off_runs_again_at_once_with_its_key():
    keys = []

    def charge(order: str, call: CallContext):
        keys.append(call.idempotency_key)
        if len(keys) == 1:
            raise KeyboardInterrupt

    chat, pay = engine_of(IDEMPOTENT).chat("c"), call("charge", {"order": "A"})
    with pytest.raises(KeyboardInterrupt):
        chat.send(client(pay), "Pay.", tools=[charge], **REQUEST)
    assert rules(chat.resume(client(pay, "Paid."), tools=[charge]))[-1] == ("complete", "model.end_turn")
    assert keys == keys[:1] * 2
