"""Workers in processes of their own, which are killed, frozen and stopped. POLICYLOOP_FULL_TESTS=1 gives full size."""

import asyncio
import os
import random
import signal
import time
from collections import Counter

import pytest

from policyloop.testing import call
from tests.temporal import shop
from tests.temporal.helpers import IS_FULL, closed, freeze, histories, in_loop, letters, thaw, until, working
from tests.temporal.shop import SECRET, effects, make_app, order

CHATS, TURNS, RESULT_BYTES = (500, 1000, 20_000_000) if IS_FULL else (20, 60, 3_000_000)
LEASE = 2
FAULTS = ("kill", "freeze", "stop")


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setenv("SHOP_LEASE", str(LEASE))


async def disturb(workers, is_done):
    """Keep three workers. Whenever one has made a few more writes, kill, freeze or stop it. Returns the counts."""
    chance, faults = random.Random(15), Counter()

    async def keep_one(fault):
        process = workers.start("--concurrency=10")
        while True:
            enough = shop.writes_of(process.pid) + chance.randint(3, 20)
            while shop.writes_of(process.pid) < enough:
                if is_done():
                    return
                await asyncio.sleep(0.1)
            await asyncio.sleep(chance.uniform(0, 0.1))
            faults[fault] += 1
            if fault == "freeze":
                freeze(process)
                await asyncio.sleep(chance.uniform(0.5, 2) * LEASE)
                thaw(process)
            else:
                os.kill(process.pid, signal.SIGKILL if fault == "kill" else signal.SIGTERM)
                await asyncio.to_thread(process.join)
                assert process.exitcode == (-signal.SIGKILL if fault == "kill" else 0)
                process = workers.start("--concurrency=10")
            fault = chance.choice(FAULTS)

    await asyncio.gather(*map(keep_one, FAULTS))
    return faults


def in_doubt(messages):
    """The tools of the writes that the model was told may have taken effect."""
    blocks = [block for message in messages for block in message["content"]]
    doubted = {block["tool_use_id"] for block in blocks if "may have taken effect" in str(block.get("content"))}
    return {block["name"] for block in blocks if block.get("id") in doubted}


@in_loop
async def test_every_chat_ends_or_waits_and_no_write_is_made_twice(workers, store, monkeypatch):
    monkeypatch.setenv("SHOP_WRITE_SECONDS", "0.05")
    monkeypatch.setenv("SHOP_MODEL_SECONDS", "0.1")
    app, plans = make_app(), {}
    for number in range(CHATS):
        plans[f"C{number}-1"] = ["charge", "lookup", "mail"]
        plans[f"C{number}-2"] = ["charge", "refund" if number % 5 == 0 else "mail"]
    submitted = {name: await order(app, name, " ".join(steps), chat=name[:-2]) for name, steps in plans.items()}

    def has_none_due():
        return not store.database.read("SELECT 1 FROM policyloop_tasks WHERE state = 'due' LIMIT 1")

    faults = await disturb(workers, has_none_due)
    outcomes = {name: await task.outcome() for name, task in submitted.items()}

    made, unknown = effects(), 0
    assert set(made.values()) == {1}
    waiting = {one.id: one for one in letters(store)}
    assert all(one.state == "paused" or (one.state == "open" and one.unknown_write) for one in waiting.values())
    for name, outcome in outcomes.items():
        assert outcome.status in ("completed", "paused" if "refund" in plans[name] else ""), (name, outcome)
        doubted = in_doubt(outcome.messages[outcome.state["first_message"] :])
        missing = {step for step in plans[name] if f"{name} {step}" not in made} - {"lookup", "refund"}
        assert missing <= doubted and f"{name} refund" not in made
        assert (outcome.state["id"] in waiting) == bool(doubted or outcome.pending), (name, outcome)
        unknown += len(doubted)
    for number in range(CHATS):
        await histories(app, f"C{number}")
    rules = Counter(each.rule for outcome in outcomes.values() for each in outcome.decisions if each.action == "trip")
    assert rules["engine.process_died"] > 0
    print(f"{CHATS} chats, {made.total()} writes, faults {dict(faults)}, runs cut short {dict(rules)}")
    print(f"{unknown} unknown writes; waiting: {dict(Counter(one.state for one in waiting.values()))}")


@in_loop
async def test_a_frozen_worker_that_wakes_makes_no_further_write(workers, store, monkeypatch):
    monkeypatch.setenv("SHOP_LEASE", "1")  # its open polls make the test wait for several leases
    app, frozen = make_app(), workers.start()
    task = await order(app, "A-1", "slow charge mail")
    await until(effects)
    freeze(frozen)
    shop.file("go").touch()
    async with working(make_app(lambda request: "I could not confirm it.")):
        outcome = await task.outcome()
    thaw(frozen)
    await until(lambda: "taken over" in shop.file("workers.log").read_text())
    frozen.terminate()
    await asyncio.to_thread(frozen.join)
    assert (frozen.exitcode, effects()) == (0, {"A-1 slow": 1})
    assert (await task.outcome()).messages == outcome.messages
    assert [(one.id, one.unknown_write) for one in letters(store)] == [(outcome.dead_letter_id, True)]


@in_loop
async def test_an_approval_survives_the_restart_of_every_worker_and_of_the_server(workers, temporal, dlq):
    app, first = make_app(), [workers.start() for _ in range(3 if IS_FULL else 1)]
    names = ("before", "between", "after")
    submitted = [await order(app, name, "refund mail") for name in names]
    before, between, after = [(await task.outcome()).state["id"] for task in submitted]
    for process in first:
        process.kill()
        process.join()
    await app.answer(before, True)
    temporal.stop()
    try:
        dlq("approve", between)
    finally:
        await asyncio.to_thread(temporal.start)
    for _ in first:
        workers.start()
    await app.answer(after, True)
    assert [(await task.outcome()).status for task in submitted] == ["completed"] * 3
    assert effects() == {f"{name} {step}": 1 for name in names for step in ("refund", "mail")}
    assert {await closed(app, name) for name in names} == {"COMPLETED"}


@in_loop
async def test_a_result_and_a_message_that_are_too_large_for_temporal(store, monkeypatch):
    monkeypatch.setenv("SHOP_DOWNLOAD_BYTES", str(RESULT_BYTES))
    app = make_app(lease=30)
    async with working(app):
        task = await app.submit("big", f"A-1 download refund{' ' * 3_000_000}{SECRET}")
        await app.answer((await task.outcome()).state["id"], True)
        outcome = await task.outcome()
    assert (outcome.status, effects()) == ("completed", {"A-1 refund": 1})
    assert len(outcome.messages[2]["content"][0]["content"]) == RESULT_BYTES
    assert sum(event.ByteSize() for history in await histories(app, "big") for event in history.events) < 10_000


@in_loop
async def test_a_long_run_is_handed_over_in_the_middle_and_adds_nothing_to_the_history():
    def model(request):
        turn = len(request["messages"]) // 2
        return call("charge", {"order": str(turn), "memo": SECRET}) if turn < TURNS - 1 else "Done."

    def is_halfway(event):
        if getattr(event, "attempt", 0) and event.turn == TURNS // 2:
            worker.stop()
            halfway.set()

    app, halfway, began = make_app(model, lease=30, on_event=is_halfway), asyncio.Event(), time.monotonic()
    async with working(app) as worker:
        task = await order(app, "long")
        await halfway.wait()
    async with working(make_app(model, lease=30)):
        outcome = await task.outcome()
    assert (outcome.status, outcome.turns) == ("completed", TURNS)
    assert [each.rule for each in outcome.decisions] == ["engine.handed_over", "model.end_turn"]
    assert effects() == {f"{turn} charge": 1 for turn in range(TURNS - 1)}
    [history] = await histories(app, "long")
    assert len(history.events) < 40
    print(f"{TURNS} turns in {time.monotonic() - began:.1f} s, with {len(history.events)} events")
