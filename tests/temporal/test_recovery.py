"""Mistakes and deploys that must not leave a chat stuck."""

import asyncio
from typing import Annotated

import pytest
from pydantic import AfterValidator

from policyloop import Approve, events
from policyloop.integrations.temporal import TaskFailed
from tests.temporal import shop
from tests.temporal.helpers import in_loop, letters, working
from tests.temporal.shop import make_app, order


@in_loop
async def test_one_submit_to_the_wrong_store_does_not_block_the_chat_for_ever(tmp_path):
    await order(make_app(store=f"sqlite:{tmp_path}/local.db"), "A-1", "mail", chat="c")  # POLICYLOOP_STORE was not set
    app = make_app(lease=1)
    async with working(app):
        task = await order(app, "A-2", "mail", chat="c")
        assert (await asyncio.wait_for(task.outcome(), 60)).status == "completed"


@in_loop
async def test_a_deploy_does_not_reopen_a_run_that_has_its_answer():
    replies = ["Your order has shipped.", "Is there anything else?"]

    async def publish(event):  # as a listener that sends events to a browser
        if isinstance(event, events.Replied):
            worker.stop()
        await asyncio.sleep(0.01)

    app = make_app(lambda request: replies.pop(0), on_event=publish)
    async with working(app) as worker:
        task = await order(app, "A-1")
        while len(replies) == 2:
            await asyncio.sleep(0.02)
    async with working(make_app(lambda request: replies.pop(0))):
        outcome = await task.outcome()
    assert outcome.text == "Your order has shipped.", outcome.messages


@in_loop
async def test_settling_a_write_ends_every_wait_for_it(store):
    app = make_app(lease=1)
    async with working(app):
        first = await (await order(app, "A-1", "flaky", chat="c")).outcome()
        shop.file("outage").touch()
        second = await order(app, "A-2", "lookup", chat="c")
        assert (await second.outcome()).rule == "vendor-down"
        shop.file("outage").unlink()
        await app.settle(first.dead_letter_id, happened=True)
        await (await order(app, "A-3", "mail", chat="c")).outcome()
        await asyncio.wait_for(second.outcome(wait_for_people=True), 60)
        assert (app.queue.get(second.id).state, letters(store)) == ("ended", [])


def _known(order):
    if not order.startswith("A-"):
        raise ValueError("no such order")
    return order


@in_loop
async def test_an_edit_that_the_tool_refuses_can_be_corrected():
    def refund(order: Annotated[str, AfterValidator(_known)], memo: str):
        return shop.refund(order, memo)

    app = make_app(tools=[refund])
    async with working(app):
        task = await order(app, "A-1", "refund")
        pause = (await task.outcome()).state["id"]
        await app.answer(pause, Approve(input={"order": "a1", "memo": ""}))
        with pytest.raises(TaskFailed, match="does not fit"):
            await task.outcome()
        await app.answer(pause, Approve(input={"order": "A-1", "memo": ""}))
        await task.retry()
        assert (await task.outcome()).status == "completed"
