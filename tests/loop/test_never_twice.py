"""The neighbours of "a charge times out and is asked for again"."""

import asyncio
import json
import sys
import threading
from datetime import datetime
from decimal import Decimal
from uuid import UUID

import httpx
import pytest
from anthropic import beta_tool
from pydantic import BaseModel, Field

from policyloop import AlreadyResumed, CallContext, Tool
from policyloop.testing import ScriptedModel, api_error, call
from tests.support.runs import MODEL, TASK, Driver, Shop, engine_for, rule

CHARGE = call("charge", {"amount": 1200})
MORE = [{"role": "user", "content": "Go on."}]
ID = "550e8400-e29b-41d4-a716-446655440999"


class Order(BaseModel):
    total: Decimal = Decimal(1)
    currency: str = "usd"
    note: str | None = None
    lines: list[int] = Field(default_factory=list)
    tags: set[str] = set()
    card: UUID | None = None
    at: datetime | None = None


@pytest.mark.parametrize("wrap", [Tool, beta_tool])
@pytest.mark.parametrize(
    ("first", "again"),
    [
        ({}, {"currency": "usd"}),
        ({"note": None}, {}),
        ({}, {"lines": []}),
        ({"total": 10.5}, {"total": "10.50"}),
        ({"card": ID}, {"card": ID.upper()}),
        ({"at": "2030-01-01T10:00:00Z"}, {"at": "2030-01-01T11:00:00+01:00"}),
        ({"tags": ["a", "b"]}, {"tags": ["b", "a"]}),
    ],
)
def test_another_spelling_is_the_same_write(wrap, first, again):
    paid = []

    def pay(order: Order):
        paid.append(order.currency)
        raise TimeoutError

    Driver()([*(call("pay", {"order": each}) for each in (first, again, {"currency": "eur"})), "."], [wrap(pay)])
    assert paid == ["usd", "eur"]


def test_rules_see_nested_defaults():
    def pay(orders: list[Order | None]):
        pytest.fail("ran")

    policy = rule("tool_call", "trip", 'call.input.orders[0].currency == "usd" && !has(call.input.orders[0].note)')
    assert Driver()([call("pay", {"orders": [{}, None]})], [pay], policy).status == "tripped"


def test_a_gateways_page_read_as_json_is_of_unknown_outcome():
    gateway = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(504, text="<html>")))
    outcome = Driver()([call("pay"), "."], [Tool(lambda: gateway.post("http://pay/").json(), "pay")])
    assert outcome.failed_calls[0].outcome_unknown


def test_an_equal_policy_key_is_the_same_write():
    shop, script = Shop(TimeoutError()), [call("charge", {"amount": 5, "note": note}) for note in "ab"]
    Driver()([*script, "."], shop.tools, "tools.charge.idempotency_key = 'string(call.input.amount)'")
    assert shop.charges == [5]


def keyed(keys):
    def pay(amount: int, context: CallContext, note: str = ""):
        keys.append(context.idempotency_key)
        raise TimeoutError

    return pay


IDEMPOTENT, PAY = "[tools.pay]\neffect = 'idempotent'\nretry = []\n", call("pay", {"amount": 1, "note": "a"})


def test_the_key_outlives_a_change_of_fingerprint():
    keys, run = [], Driver()
    letter = run([PAY, api_error(413)], [keyed(keys)], IDEMPOTENT).state
    run.resume(letter, [PAY, "."], [keyed(keys)], IDEMPOTENT + "fingerprint.ignore = ['note']")
    assert keys == keys[:1] * 2


def test_sibling_sub_agents_share_a_key():
    keys = []
    delegate = Tool(lambda n: Driver()([PAY, "."], [keyed(keys)], IDEMPOTENT).text, "delegate")
    Driver()([call("delegate", {"n": 1}), call("delegate", {"n": 2}), "."], [delegate])
    assert keys == keys[:1] * 2


def arun(script, tools, **options):
    client = ScriptedModel(script).async_client()
    return engine_for().arun(client, tools=tools, model=MODEL, max_tokens=9, messages=TASK, **options)


def test_a_cancelled_sub_agent_tells_its_parent_of_its_write():
    charges = []

    async def delegate(n: int):
        async def charge(amount: int):
            charges.append(amount)
            child.cancel()
            await asyncio.Event().wait()

        child = asyncio.ensure_future(arun([CHARGE, "."], [charge]))
        await asyncio.wait([child])

    asyncio.run(arun([call("delegate", {"n": 1}), call("delegate", {"n": 2}), "."], [delegate]))
    assert charges == [1200]


def test_a_sub_agent_on_a_thread_stops_when_its_parent_is_cancelled():
    shop, began, cancelled, ended = Shop(), threading.Event(), threading.Event(), threading.Event()

    def delegate():
        Driver()([call("wait"), CHARGE, "."], [Tool(lambda: began.set() or cancelled.wait(60), "wait"), shop.charge])
        ended.set()

    async def main():
        parent = asyncio.ensure_future(arun([call("delegate")], [delegate]))
        await asyncio.to_thread(began.wait, 60)
        parent.cancel()
        await asyncio.wait([parent])

    asyncio.run(main())
    cancelled.set()
    assert (ended.wait(60), shop.charges) == (True, [])


@pytest.mark.parametrize("then", ["Done.", api_error(413)])
@pytest.mark.parametrize("action", ["trip", "ask"])
def test_a_chat_that_goes_on_closes_its_letter_or_pause(run, action, then):
    shop = Shop()
    stopped = run([CHARGE], shop.tools, rule("tool_call", action))
    run([then], shop.tools, previous=stopped.state, messages=MORE)
    with pytest.raises(AlreadyResumed):
        run.resume(stopped.state, [CHARGE], shop.tools, approvals={each.id: True for each in stopped.pending})
    assert run.engine.store.get(stopped.state["id"])["messages"] == stopped.messages


def test_a_chat_that_goes_on_from_a_stale_state_closes_the_whole_chain(run):
    first = run([api_error(413)])
    second = run.resume(first.state, [api_error(413)])
    run(["Done."], previous=first.state, messages=MORE)
    with pytest.raises(AlreadyResumed):
        run.resume(second.state, [])


def test_after_an_unknown_error_the_model_may_correct_a_required_text():
    sent = []

    def post(channel: str, text: str):
        sent.append(text)
        json.loads("<html>")

    Driver()([*(call("post", {"channel": "a", "text": text}) for text in ("Long.", "Short.")), "."], [post])
    assert sent == ["Long.", "Short."]


def test_a_write_with_another_note_is_held_after_any_unknown_outcome():
    shop = Shop()

    def charge(amount: int, note: str = ""):
        shop.charge(amount)
        return json.loads("<html>")

    script = [call("charge", {"amount": 5, "note": f"try {n}"}) for n in range(3)]
    Driver()([*script, "."], [charge])
    assert shop.charges == [5]


@pytest.mark.parametrize(("code", "runs"), [(0, 1), (1, 1), ("No reply.", 1), (2, 2)])
def test_a_write_that_exits_is_in_doubt_unless_it_refused_its_arguments(code, runs):
    made = []
    Driver()([call("pay"), call("pay"), "."], [Tool(lambda: made.append(1) or sys.exit(code), "pay")])
    assert len(made) == runs


@pytest.mark.parametrize(("error", "runs"), [("504 Gateway Timeout", 1), ("card declined", 2)])
def test_a_failure_that_a_write_returns_is_judged_by_its_words(error, runs):
    made, policy = [], "tools.pay.failed_when = 'has(result.json.error)'"
    Driver()([call("pay"), call("pay"), "."], [Tool(lambda: made.append(1) or {"error": error}, "pay")], policy)
    assert len(made) == runs


@pytest.mark.parametrize(
    ("more", "expected"), [("", (2, 2)), ("on_repeat = 'allow'", (3, 3)), ("idempotency_key = '\"a\"'", (3, 1))]
)
def test_an_idempotent_call_is_not_repeated_at_once_under_a_new_key(more, expected):
    keys = []

    def pay(amount: int, context: CallContext, note: str = ""):
        keys.append(context.idempotency_key)

    first = Driver()([PAY, PAY, "."], [pay], IDEMPOTENT + more)
    Driver()([PAY, "."], [pay], IDEMPOTENT + more, previous=first.state, messages=MORE)
    assert (len(keys), len(set(keys))) == expected


@pytest.mark.parametrize("whole", [True, False])
def test_a_retry_with_no_new_message_does_not_free_a_write(whole):
    shop = Shop()
    failed = Driver()([CHARGE, api_error(413)], shop.tools)
    Driver()([CHARGE, "."], shop.tools, previous=failed.state, messages=failed.messages if whole else [])
    assert shop.charges == [1200]


def test_handing_a_task_on_is_not_another_write():
    shop = Shop()
    delegate = Tool(lambda n: Driver()([CHARGE, "."], shop.tools).text, "delegate")
    Driver()([*(call("delegate", {"n": n}) for n in range(3)), CHARGE, "."], [delegate, shop.charge])
    assert shop.charges == [1200]


def test_a_sub_agents_letter_does_not_repeat_what_its_successor_did():
    shop, scripts, letters = Shop(), [[api_error(413)], [CHARGE, "."]], []
    delegate = Tool(lambda n: letters.append(Driver()(scripts[n], shop.tools).state), "delegate")
    Driver()([call("delegate", {"n": 0}), call("delegate", {"n": 1}), "."], [delegate])
    Driver().resume(letters[0], [CHARGE, "."], shop.tools)
    assert shop.charges == [1200]


@pytest.mark.parametrize(("name", "effect"), [("get_label", ""), ("label", "effect = 'idempotent'")])
def test_once_holds_between_branches_whatever_the_effect(name, effect):
    made, old = [], Driver()(["Hello."]).state
    tools, policy = [Tool(lambda: made.append(1), name)], f"[tools.{name}]\nonce = true\n{effect}"
    for _ in range(2):
        Driver()([call(name), "."], tools, policy, previous=old, messages=MORE)
    assert made == [1]


@pytest.mark.parametrize(("happened", "charges"), [(True, 1), (False, 2)])
def test_a_finding_reaches_the_branch_that_was_refused(happened, charges):
    shop, old = Shop(TimeoutError()), Driver()(["Hello."]).state
    first, second = (Driver()([CHARGE, "."], shop.tools, previous=old, messages=MORE) for _ in range(2))
    engine_for().settle(first.dead_letter_id, happened=happened)
    third = Driver()([CHARGE, "."], shop.tools, previous=second.state, messages=MORE)
    assert (len(shop.charges), third.decisions[0].action) == (charges, "settle")


def test_a_write_that_did_not_happen_does_not_use_up_its_cap():
    shop, policy = Shop(TimeoutError()), "tools.charge.max_calls = 1"
    letter = Driver()([CHARGE, "."], shop.tools, policy).dead_letter_id
    engine_for().settle(letter, happened=False)
    assert Driver().resume(letter, [CHARGE, "Paid."], shop.tools, policy).usage.tool_calls == 1
    assert shop.charges == [1200, 1200]
