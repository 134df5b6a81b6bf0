"""A run that passes from one process to another: by a freeze, or because the first is stopping."""

import asyncio

import anthropic
import pytest

from policyloop import ChatBusy, ToolError, events
from policyloop.store import triage
from policyloop.store.letter import HANDED_OVER
from policyloop.testing import ScriptedModel, api_error, call
from tests.dlq.letters import lapse
from tests.support.runs import MODEL, TASK, Shop, engine_for

CHARGE = call("charge", {"amount": 1200})
REQUEST = {"model": MODEL, "max_tokens": 1024}
pytestmark = pytest.mark.filterwarnings("ignore:.*taken over")


@pytest.fixture(params=[True, False], ids=["taken over", "left alone"])
def is_taken(request):
    return request.param


@pytest.fixture
def engine(store):
    with engine_for("tools.reserve.effect = 'idempotent'") as engine:
        yield engine


@pytest.fixture
def freeze(store, engine, is_taken):
    def freeze():
        engine.shared.clock.advance(40)
        lapse(store)
        if is_taken:
            with engine_for() as other:
                other.chat("c").resume(ScriptedModel(["Unsure."]).client(), tools=[])

    return freeze


def test_a_worker_that_is_frozen_between_its_save_and_its_write(engine, freeze, is_taken):
    def on_event(event):
        if isinstance(event, events.AttemptStarted):
            freeze()

    shop, client = Shop(), ScriptedModel([CHARGE, "Paid."]).client()
    outcome = engine.chat("c").send(client, "Pay.", tools=shop.tools, on_event=on_event, **REQUEST)
    assert (outcome.rule, shop.charges) == (("engine.lease_lost", []) if is_taken else ("model.end_turn", [1200]))


def test_a_worker_that_is_frozen_between_two_attempts(engine, freeze, is_taken):
    attempts = []

    def reserve():
        attempts.append(1)
        if len(attempts) == 1:
            freeze()
            raise ToolError("Down.", status=503)

    engine.chat("c").send(ScriptedModel([call("reserve", {}), "Done."]).client(), "Go.", tools=[reserve], **REQUEST)
    assert len(attempts) == (1 if is_taken else 2)


def test_a_sub_agent_of_a_worker_that_is_frozen(engine, freeze, is_taken):
    shop = Shop()

    def model(request):
        if len(request["messages"]) > 1:
            return "Paid."
        freeze()
        return CHARGE

    def delegate():
        return engine.run(ScriptedModel(model).client(), tools=shop.tools, messages=TASK, **REQUEST).text

    engine.chat("c").send(ScriptedModel([call("delegate", {}), "Done."]).client(), "Go.", tools=[delegate], **REQUEST)
    assert shop.charges == ([] if is_taken else [1200])


def test_a_run_that_is_handed_over_alerts_nobody(store, tmp_path):
    async def stop(chat, message):
        async def wait():
            task.cancel(message)
            await asyncio.Event().wait()

        client = ScriptedModel([call("wait", {})]).async_client()
        task = asyncio.create_task(chat.asend(client, "Go.", tools=[wait], **REQUEST))
        await asyncio.wait([task])
        return chat.outcome.rule

    target = f"sqlite:{tmp_path}/target.db"
    with engine_for(f"dlq.default.url = '{target}'") as engine:
        rules = [asyncio.run(stop(engine.chat(str(message)), message)) for message in (HANDED_OVER, None)]
    assert rules == ["engine.handed_over", "engine.cancelled"]
    with engine_for(store=target) as copies:
        assert [one.rule for one in triage.find(copies.store, triage.Filter())] == ["engine.cancelled"]


def test_the_outcome_of_a_key_is_read_without_sending(engine):
    chat = engine.chat("c")

    def look():
        with pytest.raises(ChatBusy):
            chat.outcome_of("m2")
        return chat.outcome_of("m1").text

    assert chat.outcome_of("m1") is None
    chat.send(ScriptedModel(["One."]).client(), "Go.", key="m1", **REQUEST)
    chat.send(ScriptedModel([call("look", {}), "Two."]).client(), "Go.", key="m2", tools=[look])
    assert chat.messages[-2]["content"][0]["content"] == "One."
    assert (chat.outcome_of("m2").text, chat.outcome_of("m3")) == ("Two.", None)


def test_a_dead_run_stays_dead_when_its_taker_has_a_wrong_key(store, engine):
    chat, shop = engine.chat("c"), Shop()

    def charge(amount: int):
        lapse(store)
        with pytest.raises(anthropic.AuthenticationError):
            chat.resume(ScriptedModel([api_error(401)]).client(), tools=shop.tools)
        seen.append(chat.outcome)
        seen.append(chat.resume(ScriptedModel([CHARGE, "Unsure."]).client(), tools=shop.tools))

    seen = []
    chat.send(ScriptedModel([CHARGE]).client(), "Pay.", tools=[charge], **REQUEST)
    assert [each and each.rule for each in seen] == ["engine.process_died", "model.end_turn"]
    assert (shop.charges, seen[1].state["unknown_write"]) == ([], True)
