"""The chat example's API, on two replicas. test_chat_page.py has its page."""

import asyncio
import itertools
import json
import ssl
import threading
import uuid

import httpx2
import pytest

from policyloop import Engine
from policyloop.testing import api_error
from tests.support.chat_service import TENANTS, service
from tests.support.postgres import postgres
from tests.support.proxy import until, wait_until
from tests.support.runs import rule

__all__ = ["postgres", "service"]

TLS = ssl.create_default_context()  # slow to make, so the clients share it


@pytest.fixture
def urls(service):
    return [service.start(), service.start()]


class Visitor:
    """Each of its requests goes to the next replica."""

    def __init__(self, urls, tenant=TENANTS[0], chat=None):
        self.chat, self.tenant = chat or uuid.uuid4(), tenant
        self.urls = itertools.cycle(f"{url}/chats/{self.chat}" for url in urls)

    def open(self, path, body):
        return self.http.stream("POST", f"{next(self.urls)}/{path}", json=body)

    async def view(self):
        return (await self.http.get(next(self.urls))).json()

    async def post(self, path, body):
        """The chat afterwards, with the text that was streamed; or the status of a refusal."""
        async with self.open(path, body) as response:
            if response.status_code != 200:
                return response.status_code
            lines = [json.loads(line) async for line in response.aiter_lines()]
        return await self.view() | {"streamed": "".join(line["text"] for line in lines if line["event"] == "TextDelta")}

    async def say(self, text, key=None):
        return await self.post("messages", {"text": text, "key": key or str(uuid.uuid4())})

    async def __aenter__(self):
        self.http = httpx2.AsyncClient(headers={"authorization": f"Bearer key-{self.tenant}"}, timeout=120, verify=TLS)
        return self

    async def __aexit__(self, *exception):
        await self.http.aclose()


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_chats_at_once_keep_to_their_tenants(service, database, request, monkeypatch):
    if database == "postgres":
        monkeypatch.setenv("POLICYLOOP_STORE", request.getfixturevalue("postgres").new_database())
    urls, arrived = [service.start(), service.start()], []
    orders = {uuid.uuid4(): ("A-1", 20), uuid.uuid4(): ("A-2", 500)}  # every tenant uses the same ids

    async def all_in_flight(request):
        if len(request["messages"]) == 1:
            arrived.append(request)
            while len(arrived) < 2 * len(TENANTS):
                await asyncio.sleep(0.01)

    async def chat(index, chat_id):
        order, usd = orders[chat_id]
        async with Visitor(urls[:: index % 2 * 2 - 1], TENANTS[index], chat_id) as visitor:
            await visitor.say(hello := f"I am {index}/{order}")
            end = await visitor.say(refund := f"refund {order} {usd + index}")
            assert bool(end["pending"]) == (usd > 100)
            await visitor.view()  # so that the other replica takes the next step
            if end["pending"]:
                end = await visitor.post("approvals", {end["pending"][0]["id"]: True})
            assert ["receipt", f"Refunded ${usd + index}.00 on order {order}."] in end["log"]
            assert (await visitor.say("bye"))["streamed"] == f"{hello}|{refund}|bye"

    async def everybody():
        await asyncio.gather(*(chat(index, chat_id) for index in range(len(TENANTS)) for chat_id in orders))

    service.before_reply = all_in_flight
    asyncio.run(everybody())
    paid = [(name, order, usd + index) for index, name in enumerate(TENANTS) for order, usd in orders.values()]
    assert service.refunds() == paid


def test_an_approval_is_the_tenant_s_own_has_an_author_and_counts_once(service, urls):
    async def scene(chat):
        async with Visitor(urls, chat=chat) as owner, Visitor(urls, TENANTS[1], chat) as other:
            answers = {(await owner.say("refund A-2 800"))["pending"][0]["id"]: False}
            assert await other.post("approvals", answers) == 409
            assert await other.view() == {"log": [], "pending": [], "busy": False}
            assert await owner.post("approvals", dict.fromkeys(answers, "false")) == 422
            assert "declined" in (await owner.post("approvals", answers))["streamed"]
            answers = {(await owner.say("refund A-2 700"))["pending"][0]["id"]: True}
            both = await asyncio.gather(*(owner.post("approvals", answers) for _ in urls))
            assert both.count(409) == 1
            assert await owner.say(" \n") == 422
        async with Visitor(urls, "nobody") as stranger:
            assert await stranger.say("hello") == 401

    asyncio.run(scene(chat := uuid.uuid4()))
    assert service.refunds() == [(TENANTS[0], "A-2", 700)]
    with Engine() as engine:
        decisions = engine.chat(f"{TENANTS[0]}/{chat}").outcome.decisions
    assert [decision.by for decision in decisions if decision.action == "approve"] == ["ada@tenant-0"]


def test_a_run_outlives_its_connection_and_a_message_that_is_sent_again_runs_once(service, urls):
    waiting, may_go_on = threading.Event(), threading.Event()

    async def wait_after_the_refund(request):
        if len(request["messages"]) == 3:
            waiting.set()
            await until(may_go_on.is_set)

    async def scene():
        async with Visitor(urls) as visitor:
            async with visitor.open("messages", {"text": "refund A-1 40", "key": "first"}):
                await until(waiting.is_set)
            assert await visitor.say("hello") == 409
            receipt = ["receipt", "Refunded $40.00 on order A-1."]
            assert await visitor.view() == {"log": [["user", "refund A-1 40"], receipt], "pending": [], "busy": True}
            may_go_on.set()
            while (await visitor.view())["busy"]:
                await asyncio.sleep(0.01)
            again = await visitor.say("refund A-1 40", "first")
            assert [kind for kind, _ in again["log"]] == ["user", "receipt", "model"]

    service.before_reply = wait_after_the_refund
    asyncio.run(scene())
    assert len(service.model.requests) == 2


def test_a_message_that_the_model_never_took_leaves_no_trace(service, urls):
    async def wrong_key(request):
        return api_error(401)

    async def scene():
        async with Visitor(urls) as visitor:
            service.before_reply = wrong_key
            assert await visitor.say("hello", "first") == 500
            assert await visitor.view() == {"log": [], "pending": [], "busy": False}
            service.before_reply = None
            assert (await visitor.say("hello", "first"))["log"] == [["user", "hello"], ["model", "hello"]]

    asyncio.run(scene())


def test_an_edit_of_the_policy_takes_effect(service, urls):
    service.policy.write_text(service.policy.read_text() + rule("tool_call", "feedback", reason="Closed."))

    async def ask():
        async with Visitor(urls) as visitor:
            return (await visitor.say("lookup A-1"))["streamed"]

    wait_until(lambda: "Closed." in asyncio.run(ask()))
