"""Tasks on a real Temporal server and PostgreSQL, with the workers in this process."""

import asyncio
import json
import socket
from pathlib import Path

import pytest
from click.testing import CliRunner
from pydantic import BaseModel
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from policyloop import Approve, Deny, events
from policyloop.cli import main
from policyloop.integrations.temporal import App, TaskFailed, Worker
from policyloop.integrations.temporal.workflow import ChatWorkflow
from policyloop.testing import ScriptedModel, api_error
from tests.temporal import shop
from tests.temporal.helpers import (
    IS_FULL,
    closed,
    handle_of,
    histories,
    in_loop,
    kinds_of_events,
    letters,
    until,
    working,
)
from tests.temporal.shop import SECRET, effects, make_app, order


def prompts(messages):
    return [each["content"].split()[0] for each in messages if isinstance(each["content"], str)]


@in_loop
async def test_a_message_is_run_once_though_it_is_submitted_before_any_worker_and_twice(store):
    heard = []
    app = make_app(on_event=heard.append)
    first, _ = await asyncio.gather(*(order(app, "A-1", "charge lookup mail") for _ in range(2)))
    async with working(app):
        outcome = await first.outcome()
        assert await closed(app, "A-1") == "COMPLETED"
        await histories(app, "A-1")
        again = await (await order(make_app(), "A-1", "charge lookup mail")).outcome()
    assert (outcome.text, again.run_id) == (f"Order A-1 is done, for {SECRET}.", outcome.run_id)
    assert (effects(), letters(store)) == ({"A-1 charge": 1, "A-1 mail": 1}, [])
    assert [each.outcome.run_id for each in heard if isinstance(each, events.Finished)] == [outcome.run_id]
    assert app.engine.chat("A-1").messages == outcome.messages


@in_loop
async def test_a_long_line_of_messages_runs_in_order_and_keeps_each_history_short():
    app, count = make_app(lambda request: "Noted."), 500 if IS_FULL else 55
    names = [f"M-{number}" for number in range(count)]
    submitted = [await order(app, name, chat="long") for name in names]
    async with working(app):
        last = await submitted[-1].outcome()
        await closed(app, "long")
    assert prompts(last.messages) == names
    assert prompts((await submitted[1].outcome()).messages) == names[:2]
    lengths = [len(history.events) for history in await histories(app, "long")]
    assert len(lengths) > 1
    assert max(lengths) < 350


@pytest.mark.parametrize("way", ["app", "command", "engine"])
@in_loop
async def test_an_approval_reaches_the_waiting_workflow(dlq, store, way):
    app = make_app()
    async with working(app):
        task = await order(app, "A-1", "refund mail")
        paused = await task.outcome()
        assert (paused.status, effects()) == ("paused", {})
        letter_id, edited = paused.state["id"], {"order": "A-2", "memo": SECRET}
        approval = Approve(by=SECRET, reason=SECRET, input=edited)
        if way == "app":
            await app.answer(letter_id, approval)
        elif way == "engine":
            app.engine.answer(letter_id, approval)
        else:
            dlq("approve", letter_id, "--by", SECRET, "--reason", SECRET, "--input", json.dumps(edited))
        outcome = await task.outcome()
        assert await closed(app, "A-1") == "COMPLETED"
    assert (outcome.status, effects(), letters(store)) == ("completed", {"A-2 refund": 1, "A-1 mail": 1}, [])
    assert ("WORKFLOW_EXECUTION_UPDATE_ACCEPTED" in await kinds_of_events(app, "A-1")) == (way == "app")


@in_loop
async def test_a_pause_ends_by_a_denial_its_expiry_an_operator_a_replica_or_the_next_message(dlq, store):
    app = make_app()
    async with working(app):
        names = ("denied", "resolved", "replica", "next", "deleted")
        waiting = {name: await order(app, name, "refund") for name in names}
        pauses = {name: (await task.outcome()).state["id"] for name, task in waiting.items()}
        await app.answer(pauses["denied"], Deny(by="ops", reason=SECRET))
        dlq("resolve", pauses["resolved"])
        approvals = {app.engine.chat("replica").pending[0].id: True}
        await app.engine.aresume(app.client, pauses["replica"], tools=shop.TOOLS, approvals=approvals)
        await (await order(app, "A-2", "mail", chat="next")).outcome()
        app.engine.chat("deleted").delete()
        with pytest.raises(LookupError):
            await waiting.pop("deleted").outcome()
        statuses = [(await task.outcome(wait_for_people=True)).status for task in waiting.values()]
        assert {await closed(app, name) for name in waiting} == {"COMPLETED"}
    assert statuses == ["completed", "paused", "completed", "paused"]

    app = make_app(expires="1s")
    async with working(app):
        expired = await (await order(app, "late", "refund")).outcome(wait_for_people=True)
    assert "engine.expired" in [each.rule for each in expired.decisions]
    [history] = await histories(app, "late")
    timers = [each.timer_started_event_attributes.start_to_fire_timeout.ToNanoseconds() for each in history.events]
    assert 0 < max(timers) <= 10**9
    assert (effects(), letters(store)) == ({"replica refund": 1, "A-2 mail": 1}, [])


@pytest.mark.parametrize("way", ["app", "command"])
@in_loop
async def test_a_settlement_reaches_the_waiting_workflow(dlq, store, way):
    app = make_app()
    async with working(app):
        task = await order(app, "A-1", "flaky")
        unsure = await task.outcome()
        assert (unsure.status, unsure.state["unknown_write"], effects()) == ("completed", True, {})
        if way == "app":
            await app.settle(unsure.dead_letter_id, happened=False, result=SECRET, by=SECRET)
        else:
            dlq("settle", unsure.dead_letter_id, "--did-not-happen", "--result", SECRET)
        outcome = await task.outcome()
        assert await closed(app, "A-1") == "COMPLETED"
    assert (outcome.dead_letter_id, effects(), letters(store)) == (None, {"A-1 flaky": 1}, [])
    await histories(app, "A-1")


@pytest.mark.parametrize(("way", "status"), [("task", "COMPLETED"), ("cancel", "CANCELED"), ("terminate", None)])
@in_loop
async def test_cancellation_leaves_a_letter(store, way, status):
    app = make_app(lease=2)
    async with working(app):
        running, queued = await order(app, "A-1", "slow mail"), await order(app, "A-2", "mail", chat="A-1")
        await until(effects)
        if way == "task":
            await queued.cancel()
            await running.cancel()
        else:
            await getattr(await handle_of(app, "A-1"), way)()
        outcome = await running.outcome(wait_for_people=True)
        with pytest.raises(TaskFailed, match="cancelled before it began"):
            await queued.outcome()
        assert status in (None, await closed(app, "A-1"))
        assert [(one.id, one.rule, one.unknown_write) for one in letters(store)] == [
            (outcome.dead_letter_id, "engine.cancelled", True)
        ]
        assert (effects(), await app.failed()) == ({"A-1 slow": 1}, [queued])
        await queued.retry()
        assert (await queued.outcome()).status == "completed"


@in_loop
async def test_a_task_that_is_cancelled_while_it_waits_is_not_resumed_by_an_answer():
    app = make_app()
    async with working(app):
        task = await order(app, "A-1", "refund")
        paused = await task.outcome()
        await task.cancel()
        await app.answer(paused.state["id"], True)
        assert (await task.outcome(wait_for_people=True)).status == "paused"
        assert (await closed(app, "A-1"), effects()) == ("COMPLETED", {})


@pytest.mark.parametrize("grace", [60, 0])
@in_loop
async def test_a_worker_that_stops_hands_its_runs_over(store, grace):
    """The lease is long, so the second worker cannot be waiting for it to lapse."""
    app = make_app(lease=600)
    async with working(app, grace=grace) as worker:
        task = await order(app, "A-1", "charge slow mail")
        await until(lambda: "A-1 slow" in effects())
        worker.stop()
        if grace:
            shop.file("go").touch()
    assert [(one.rule, one.unknown_write) for one in letters(store)] == [("engine.handed_over", not grace)]
    assert "A-1 mail" not in effects()
    async with working(make_app(lease=600)):
        outcome = await task.outcome()
    assert (outcome.status, len(letters(store))) == ("completed", 0 if grace else 1)
    assert effects() == {"A-1 charge": 1, "A-1 slow": 1, "A-1 mail": 1}


@in_loop
async def test_a_message_that_the_api_refuses_fails_alone_and_a_wrong_key_loses_nothing(store):
    def model(request):
        if "bad" in request["messages"][-1]["content"]:
            return api_error(400, message=f"cannot read {SECRET}")
        return shop.model(request) if shop.file("key").exists() else api_error(401, message=f"no key for {SECRET}")

    app = make_app(model)
    async with working(app):
        bad, good = await order(app, "bad", chat="c"), await order(app, "A-1", "charge", chat="c")
        with pytest.raises(TaskFailed, match=r"BadRequestError.*cannot read"):
            await bad.outcome()
        await until(lambda: app.queue.get(good.id).problem)
        with pytest.warns(RuntimeWarning, match="will try again: AuthenticationError"):
            waiting = asyncio.create_task(good.outcome())
            shop.file("key").touch()
            outcome = await waiting
        await closed(app, "c")
    assert (prompts(outcome.messages), effects(), letters(store)) == (["A-1"], {"A-1 charge": 1}, [])
    [history] = await histories(app, "c")
    assert "AuthenticationError" in history.to_json()


@pytest.mark.filterwarnings("ignore:.*taken over")
@in_loop
async def test_a_run_that_no_worker_survives_is_left_as_a_letter(store):
    def model(request):
        if "A-1" in request["messages"][-1]["content"]:
            deaths.append(store.database.change("UPDATE policyloop_letters SET holder = 'dead', lease_until = 1"))
        return shop.model(request)

    app, deaths = make_app(model), []
    async with working(app):
        outcome = await (await order(app, "A-1", "charge", chat="c")).outcome()
        assert (outcome.rule, len(deaths), effects()) == ("engine.process_died", 11, {})
        assert [one.id for one in letters(store)] == [outcome.dead_letter_id]
        assert (await (await order(app, "A-2", "mail", chat="c")).outcome()).status == "completed"


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("histories/*.json")), ids=lambda path: path.stem)
@in_loop
async def test_a_workflow_that_an_earlier_release_began_is_replayed(path):
    """When this fails, change the workflow and leave the sample."""
    history = WorkflowHistory.from_json("chat", path.read_text(encoding="utf-8"))
    assert (await Replayer(workflows=[ChatWorkflow], build_id="test").replay_workflow(history)).replay_failure is None


@in_loop
async def test_a_task_that_temporal_never_heard_of_is_run():
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        cut_off = make_app(lease=0.5, temporal=f"127.0.0.1:{closed_port.getsockname()[1]}")
        with pytest.warns(RuntimeWarning, match="Temporal was not told"):
            task = await order(cut_off, "A-1", "charge")
    async with working(make_app()):
        assert (await task.outcome()).status == "completed"


@in_loop
async def test_a_message_has_its_own_keywords_and_a_typed_answer_and_any_chat_id():
    class Answer(BaseModel):
        system: str

    def model(request):
        is_first = len(request["messages"]) == 1
        return shop.model(request) if is_first else json.dumps({"system": request["system"]})

    app = make_app(model, output=Answer, system="The app's.")
    async with working(app):
        task = await order(app, "A-1", "refund", chat="nul \x00 " + "🧾" * 190, system="Its own.")
        await app.answer((await task.outcome()).state["id"], True)
        assert (await task.outcome()).output == Answer(system="Its own.")


@in_loop
async def test_a_redrive_goes_through_the_workers(dlq, store):
    shop.file("outage").touch()
    app = make_app()
    async with working(app):
        task = await order(app, "A-1", "charge lookup mail")
        assert (await task.outcome()).rule == "vendor-down"
        for name, steps in (("A-2", "charge lookup mail"), ("A-3", "lookup refund")):
            messages = [{"role": "user", "content": f"{name} {steps} {SECRET}"}]
            await app.engine.arun(app.client, messages=messages, tools=shop.TOOLS, **app.request)

        def redrive(code):
            return asyncio.to_thread(dlq.json, "redrive", "--app", "tests.temporal.shop:app", code=code)

        assert (await redrive(1))["counts"] == {"tripped": 3}
        shop.file("outage").unlink()
        assert (await redrive(0))["counts"] == {"completed": 2, "paused": 1}
        assert (await task.outcome()).status == "completed"
        [pause] = letters(store)
        dlq("approve", pause.id)
        assert await closed(app, pause.first_id) == "COMPLETED"
        await histories(app, pause.first_id)
    done = [f"{name} {step}" for name in ("A-1", "A-2") for step in ("charge", "mail")]
    assert (effects(), letters(store)) == (dict.fromkeys([*done, "A-3 refund"], 1), [])


@in_loop
async def test_a_purge_erases_ended_tasks_and_spares_those_that_are_due(dlq, store):
    app = make_app()
    async with working(app):
        for name in ("A-1", "A-2"):
            await (await order(app, name)).outcome()
    due = await order(app, "A-3", chat="A-2")
    dlq("purge", "--older-than", "2999-01-01")
    assert store.database.read("SELECT id FROM policyloop_tasks") == [(due.id,)]
    assert [len(app.engine.chat(name).messages) for name in ("A-1", "A-2")] == [0, 2]


@in_loop
async def test_a_worker_with_another_store_leaves_the_task_to_one_with_the_right_store(tmp_path):
    app = make_app(store=tmp_path / "alone.db")
    task = await order(app, "A-1", "refund")
    async with working(make_app()):
        handle = await handle_of(app, "A-1")
        while "WrongStore" not in str((await handle.describe()).raw_description.pending_activities):
            await asyncio.sleep(0.02)
    async with working(app, alone=True):
        app.engine.answer((await task.outcome()).state["id"], True)
        assert (await task.outcome()).status == "completed"


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda app: app.submit("c", " "), "not blank"),
        (lambda app: app.submit(7, "Hi."), "must be text"),
        (lambda app: app.submit("c", "Hi.", key=""), "key must be text"),
        (lambda app: app.submit("c", "Hi.", tools=[]), "give it to App"),
        (lambda app: app.submit("c", "Hi.", extra_headers={"a": "b"}), "never stored"),
        (lambda app: app.submit("c", "Hi.", modle="x"), "modle"),
        (lambda app: app.submit("c", "Hi.", context={"a": object()}), "serialize"),
        (lambda app: Worker(App(app.engine, ScriptedModel([]).client())), "async client"),
        (lambda app: Worker(make_app(tools=[{"name": "x", "input_schema": {}}])), "has no function"),
    ],
)
def test_a_mistake_names_its_cause_and_stores_nothing(store, mistake, error):
    with pytest.raises((TypeError, ValueError), match=error):
        asyncio.run(mistake(make_app()))
    assert store.database.read("SELECT id FROM policyloop_tasks") == []


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("tests.temporal.shop:app", "other machines cannot reach"),
        ("json:loads", "not an App"),
        ("json", "MODULE:OBJECT"),
    ],
)
def test_the_command_refuses_what_cannot_work(monkeypatch, name, error):
    monkeypatch.delenv("POLICYLOOP_STORE")
    result = CliRunner().invoke(main, ["worker", "--app", name])
    assert (result.exit_code, error in result.output) == (2, True), result.output
