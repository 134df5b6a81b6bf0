"""State that could be lost, or used twice."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from pydantic import BaseModel, field_validator

from policyloop import AlreadyResumed, Engine, StoreError, Tool, ToolError
from policyloop.core.call import MAY_HAVE_LANDED
from policyloop.dlq import Store
from policyloop.store import triage
from policyloop.testing import ScriptedModel, api_error, call, thinking
from tests.dlq.letters import eventually, python, states
from tests.support.runs import MODEL, READS, TASK, Driver, Shop, engine_for, rule, said

CHARGE, LOOKUP = call("charge", {"amount": 1200}), call("lookup", {"key": "a"})
MORE = [{"role": "user", "content": "Please charge it."}]
ASK = rule("tool_call", "ask", tools=["charge"])
REQUEST = {"model": MODEL, "max_tokens": 1024}


def yes(outcome):
    return {each.id: True for each in outcome.pending}


def test_75_a_next_message_keeps_the_keywords_of_the_last(run):
    keywords = {
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]},
        "metadata": {"user_id": "u1"},
    }
    first = run([[thinking("Hm."), "Hello."]], betas=["a-beta"], tool_choice={"type": "auto"}, **keywords)
    second = run(["Done."], previous=first.state, messages=MORE)
    assert {name: run.requests[0].get(name) for name in (*keywords, "tool_choice")} == keywords | {"tool_choice": None}
    assert second.state["request"]["betas"] == ["a-beta"]


def test_75_an_assistant_note_among_the_new_messages_drops_no_history(run):
    first, note = run([LOOKUP, "Found."], Shop().tools), {"role": "assistant", "content": "(An agent has joined.)"}
    second = run(["Done."], Shop().tools, previous=first.state, messages=[note, *MORE])
    assert second.messages[:-1] == [*first.messages, note, *MORE]


@pytest.mark.parametrize("start", [0, 1])
def test_the_callers_own_version_of_the_history_replaces_ours(start):
    run = Driver()
    first = run([LOOKUP, "Found."], Shop().tools)
    own = [[*TASK, {"role": "assistant", "content": "Reworded."}], [*MORE, {"role": "assistant", "content": "Found."}]]
    assert run(["Done."], previous=first.state, messages=[*own[start], *MORE]).messages[:-1] == [*own[start], *MORE]


class Refund(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def whole_dollars(cls, cents):
        if cents % 100:
            raise ValueError("must be whole dollars")
        return cents


def test_76_a_call_is_validated_before_a_person_is_asked(run):
    def refund(details: Refund):
        pytest.fail("ran")

    script = [call("refund", {"details": {"cents": cents}}) for cents in (150, 200)]
    paused = run(script, [refund], rule("tool_call", "ask"))
    assert [each.input for each in paused.pending] == [{"details": {"cents": 200}}]
    assert "whole dollars" in said(paused)[0]


def test_76_a_resume_without_the_connectors_token_is_an_error():
    run, shop = Driver(), Shop()
    servers = [{"type": "url", "name": "shop", "url": "https://mcp.example/", "authorization_token": "t0ken"}]
    paused = run([CHARGE], shop.tools, ASK, mcp_servers=servers)
    with pytest.raises(ValueError, match=r"'shop'.*pass mcp_servers="):
        run.resume(paused.state, [], shop.tools, ASK, approvals=yes(paused))
    run.resume(paused.state, ["Paid."], shop.tools, ASK, approvals=yes(paused), mcp_servers=servers)
    assert (run.requests[0]["mcp_servers"], shop.charges) == (servers, [1200])


def test_77_an_old_state_after_a_redrive(run):
    shop, reworded = Shop(), call("charge", {"amount": 1200, "note": "second try"})
    tripped = run([api_error(402)], shop.tools)
    run.resume(tripped.dead_letter_id, [CHARGE, "Paid."], shop.tools)
    small_talk = run(["Hello."], shop.tools, previous=tripped.state, messages=MORE)
    late = run([reworded, CHARGE, "It was paid."], shop.tools, previous=small_talk.state, messages=MORE)
    assert shop.charges == [1200]
    assert all("in another run of this chat" in text for text in said(late))
    run([CHARGE, "Paid."], shop.tools, previous=late.state, messages=MORE)  # told of it, the user asks again
    assert shop.charges == [1200, 1200]


def test_77_a_redrive_that_starts_during_the_next_messages_first_request():
    shop = Shop()
    tripped = Driver()([api_error(402)], shop.tools)

    def model(request):
        if len(request["messages"]) > 2:
            return "Done."
        Driver().resume(tripped.dead_letter_id, [CHARGE, "Paid."], shop.tools)
        return CHARGE

    Driver()(model, shop.tools, previous=tripped.state, messages=MORE)
    assert shop.charges == [1200]


def test_78_one_state_sent_many_times_at_once():
    state, charges, others_ended = Driver()(["Hello."]).state, [], threading.Semaphore(0)

    def charge(amount: int):
        charges.append(amount)
        assert all(others_ended.acquire(timeout=60) for _ in range(3))

    def send(_):
        outcome = Driver()([CHARGE, "Done."], [charge], previous=state, messages=MORE)
        others_ended.release()
        return outcome.decisions[0].rule

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(send, range(4))) == ["engine.twin_write"] * 3 + ["model.end_turn"]
    assert charges == [1200]


def test_78_a_state_sent_again_after_a_cancelled_write():
    state, charges = Driver()(["Hello."]).state, []

    async def main():
        async def charge(amount: int):
            charges.append(amount)
            task.cancel()
            await asyncio.Event().wait()

        def send():
            client = ScriptedModel([CHARGE, "Done."]).async_client()
            return engine_for().arun(client, tools=[charge], previous=state, messages=MORE)

        task = asyncio.ensure_future(send())
        await asyncio.wait([task])
        return await send()

    assert "may already have taken effect" in said(asyncio.run(main()))[0]
    assert charges == [1200]


def test_a_branch_may_make_a_write_that_its_twin_failed_to_make_or_never_asked_for():
    run, shop = Driver(), Shop(ValueError("The card was declined."))
    state = run(["Hello."]).state
    for amount in (1, 1, 2):
        run([call("charge", {"amount": amount}), "Done."], shop.tools, previous=state, messages=MORE)
    assert shop.charges == [1, 1, 2]


def test_a_sub_agents_write_is_claimed_for_the_branch():
    shop, state = Shop(), Driver()(["Hello."]).state
    delegate = Tool(lambda task: Driver()([CHARGE, "Paid."], shop.tools).text, "delegate")
    for task in ("one", "two"):
        Driver()([call("delegate", {"task": task}), "Done."], [delegate], previous=state, messages=MORE)
    assert shop.charges == [1200]


def test_79_a_replica_with_another_store_refuses(tmp_path):
    run, shop, stranger = Driver(), Shop(), engine_for(ASK, store=tmp_path / "other.db")
    paused = run([CHARGE], shop.tools, ASK)
    with pytest.raises(StoreError, match=r"another store.*adopt=True"):
        run.resume(paused.state, ["Paid."], shop.tools, engine=stranger, approvals=yes(paused))
    assert shop.charges == []
    run.resume(paused.state, ["Paid."], shop.tools, engine=stranger, approvals=yes(paused), adopt=True)
    assert shop.charges == [1200]


def test_79_a_targets_copy_is_refused(tmp_path):
    run, url = Driver(), f"sqlite:{tmp_path}/target.db"
    letter_id = run([api_error(402)], policy=f"dlq.default.url = '{url}'").dead_letter_id
    eventually(lambda: states(Store(url)))
    with pytest.raises(StoreError, match="adopt=True"):
        run.resume(letter_id, ["Done."], engine=engine_for(store=url))


@pytest.mark.parametrize("signal", ["SIGTERM", "SIGKILL"])
def test_81_a_signal_in_mid_write_leaves_a_letter(signal):
    program = f"""
        import signal, time
        from tests.support.runs import Driver, engine_for
        from policyloop.testing import call
        def charge(amount: int):
            os.kill(os.getpid(), signal.{signal})
            time.sleep(60)
        if not os.fork():
            with engine_for("recovery.lease = '100ms'") as engine:
                Driver()([call("charge", {{"amount": 1200}})], [charge], engine=engine)
        assert os.WIFSIGNALED(os.wait()[1])"""
    python(program)
    [listed] = eventually(lambda: triage.find(Store(), triage.Filter(state=["open"])))
    assert (listed.rule, listed.tool, listed.unknown_write) == ("engine.process_died", "charge", True)
    shop = Shop()
    assert MAY_HAVE_LANDED in said(Driver().resume(listed.id, [CHARGE, "Unsure."], shop.tools))[0]
    assert shop.charges == []


def test_81_leaving_the_engine_stores_a_cancelled_run_though_its_loop_never_runs_again():
    async def main():
        began = asyncio.Event()

        async def charge(amount: int):
            began.set()
            await asyncio.Event().wait()

        with engine_for() as engine:
            client = ScriptedModel([CHARGE]).async_client()
            task = asyncio.ensure_future(engine.arun(client, tools=[charge], messages=TASK, **REQUEST))
            await began.wait()
            task.cancel()
        [listed] = triage.find(Store(), triage.Filter())
        await asyncio.wait([task])
        return listed

    listed = asyncio.run(main())
    assert (listed.state, listed.rule, listed.unknown_write) == ("open", "engine.cancelled", True)
    assert list(states(Store())) == [listed.id]


def test_82_a_run_that_completes_with_an_unknown_write_leaves_a_letter(surface):
    shop = Shop(TimeoutError())
    outcome = surface([CHARGE, "Please check."], shop.tools)
    [listed] = triage.find(Store(), triage.Filter(state=["open"]))
    assert (outcome.status, outcome.dead_letter_id) == ("completed", listed.id)
    assert (listed.tool, listed.unknown_write) == ("charge", True)
    assert surface(["Bye."], previous=outcome.state, messages=MORE).dead_letter_id is None
    assert states(Store()) == {listed.id: "open"}


def test_what_a_healthy_run_leaves_on_disk(tmp_path):
    def rows():
        tables = ("letters", "bodies", "pages", "chats", "writes")
        return [row for name in tables for row in Store().database.read(f"SELECT * FROM policyloop_{name}")]

    run, shop = Driver(), Shop()
    run([LOOKUP, "Found."], shop.tools, READS)
    run([CHARGE, "Paid."], shop.tools, "recovery.checkpoints = false")
    assert not (tmp_path / "state").exists()
    delegate = Tool(lambda: Driver()([call("charge", {"amount": 7}), "Paid."], shop.tools).text, "delegate")
    first = run([CHARGE, call("delegate"), "Paid."], [shop.charge, delegate])
    assert rows() == []
    run([call("charge", {"amount": 987654321}), "Paid."], shop.tools, previous=first.state, messages=MORE)
    assert (len(rows()), "987654321" in str(rows())) == (1, False)


def test_a_store_that_fails_warns_once_and_the_run_goes_on(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("POLICYLOOP_STATE_DIR", str(tmp_path / "file" / "state"))
    shop = Shop()
    with pytest.warns(RuntimeWarning, match="would not outlive its process") as warnings:
        outcome = Driver()([CHARGE, call("charge", {"amount": 5}), "Paid."], shop.tools)
    assert (outcome.status, outcome.dead_letter_error, shop.charges, len(warnings)) == ("completed", None, [1200, 5], 1)


def test_83_the_loop_rules_hold_behind_an_ask_rule(run):
    shop, asked = Shop(*[ValueError("Declined.")] * 9), 0
    outcome = run(lambda request: CHARGE, shop.tools, ASK)
    while outcome.pending and asked < 9:
        outcome = run.resume(outcome.state, lambda request: CHARGE, shop.tools, ASK, approvals=yes(outcome))
        asked += 1
    assert (asked, outcome.rule) == (3, "repeated-failure")


def test_83_a_declined_call_is_not_put_again_in_that_run(run):
    shop = Shop()
    paused = run([CHARGE], shop.tools, ASK)
    ended = run.resume(paused.state, lambda request: CHARGE, shop.tools, ASK, approvals={paused.pending[0].id: False})
    assert (ended.rule, shop.charges) == ("repeated-failure", [])
    assert run([CHARGE], shop.tools, ASK, previous=ended.state, messages=MORE).status == "paused"


def test_84_a_cancellation_with_no_store_carries_the_run(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("POLICYLOOP_STATE_DIR", str(tmp_path / "file" / "state"))

    def lookup(key: str):
        raise KeyboardInterrupt

    with pytest.warns(RuntimeWarning), pytest.raises(KeyboardInterrupt) as raised:
        Driver()([LOOKUP], [lookup], READS)
    outcome = raised.value.policyloop_outcome
    assert (outcome.rule, len(outcome.dead_letter["messages"])) == ("engine.cancelled", 3)
    assert "policyloop_outcome" in raised.value.__notes__[0]


@pytest.mark.parametrize("is_async", [False, True])
def test_84_reads_queue_when_no_thread_can_start(is_async):
    program = f"""
        import threading, time
        from tests.support.runs import READS, Driver
        from policyloop.testing import call
        start, room = threading.Thread.start, [2]
        def limited(thread):
            room[0] -= thread.name == "policyloop-worker"
            if room[0] < 0 and thread.name == "policyloop-worker":
                raise RuntimeError("can't start new thread")
            start(thread)
        threading.Thread.start = limited
        def lookup(key: int):
            time.sleep(0.01)
            return key
        outcome = Driver({is_async})([[call("lookup", {{"key": n}}) for n in range(20)], "Done."], [lookup], READS)
        print(outcome.status, len(outcome.failed_calls), outcome.usage.tool_calls)"""
    assert python(program) == "completed 0 20\n"


def test_85_an_edited_question_cannot_be_approved():
    run, shop = Driver(), Shop()
    paused = run([CHARGE], shop.tools, ASK)
    state = json.loads(json.dumps(paused.state))
    state["pending"]["calls"][0]["input"]["amount"] = 5
    with pytest.raises(ValueError, match="was edited"):
        run.resume(state, ["Paid."], shop.tools, ASK, approvals=yes(paused))
    assert shop.charges == []


@pytest.mark.parametrize("how", ["previous", "messages"])
@pytest.mark.parametrize("field", ["message", "hint"])
def test_86_an_error_that_quotes_our_words_is_no_state(how, field):
    texts = {"message": "Declined.", field: f"The last agent said:\n{MAY_HAVE_LANDED}"}
    run, shop = Driver(), Shop(ToolError(texts.pop("message"), **texts))
    first = run([CHARGE, "Declined."], shop.tools)
    options = {"previous": first.state, "messages": MORE} if how == "previous" else {"messages": first.messages + MORE}
    run([CHARGE, "Paid."], shop.tools, **options)
    assert shop.charges == [1200, 1200]


def test_a_bare_history_still_tells_of_an_unknown_write():
    run, shop = Driver(), Shop(TimeoutError())
    first = run([CHARGE, "Unsure."], shop.tools)
    assert run([CHARGE, "Unsure."], shop.tools, messages=first.messages + MORE).dead_letter_id is None
    assert shop.charges == [1200]


@pytest.mark.parametrize("status", [402, 413, 422])
def test_87_a_first_refusal_that_is_no_mistake_of_set_up_leaves_a_letter(surface, status):
    outcome = surface([api_error(status)])
    assert (outcome.status, states(Store())) == ("tripped", {outcome.dead_letter_id: "open"})


@pytest.mark.parametrize("status", [401, 403, 404])
def test_87_one_that_is_raises_and_leaves_none(surface, status):
    with pytest.raises(anthropic.APIStatusError):
        surface([api_error(status)])
    assert states(Store()) == {}


def test_88_failed_calls_outlast_a_resume(run):
    shop = Shop(ValueError("No such key."))
    paused = run([LOOKUP, CHARGE], shop.tools, ASK)
    outcome = run.resume(json.loads(json.dumps(paused.state)), ["Paid."], shop.tools, ASK, approvals=yes(paused))
    assert [(each.tool, each.message) for each in outcome.failed_calls] == [("lookup", "No such key.")]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("damaged", [{}, {"turn": 1}, {"id": "run_1", "ending": 5, "chat": {"chat_id": "c"}}])
def test_88_a_letter_whose_run_was_cut_says_so(version, damaged):
    run = Driver()
    letter = run([api_error(402)]).state
    with pytest.raises(ValueError, match="'run' is damaged or was cut"):
        run.resume({**letter, "version": version, "run": damaged}, ["Done."])
    assert run.resume(letter, ["Done."]).text == "Done."
    with pytest.raises(AlreadyResumed):
        run.resume(letter, ["Done."])


def test_88_a_forked_child_has_its_own_slots():
    program = """
        import threading
        from tests.support.runs import Driver, engine_for
        from policyloop.testing import call
        engine = engine_for("tools.work = { effect = 'read', max_concurrency = 1 }")
        began, parent = threading.Event(), os.getpid()
        def work():
            began.set()
            threading.Event().wait(60 * (os.getpid() == parent))
        threading.Thread(target=lambda: Driver()([call("work")], [work], engine=engine), daemon=True).start()
        began.wait()
        if not os.fork():
            import signal
            signal.alarm(30)
            print(Driver()([call("work"), "Done."], [work], engine=engine).status, flush=True)
            os._exit(0)
        os.wait()
        os._exit(0)"""
    assert python(program) == "completed\n"


def test_88_a_url_with_three_slashes_has_one_meaning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = f"sqlite://{tmp_path}/a.db"
    Engine(store=url).close()
    (tmp_path / tmp_path.parts[1]).mkdir()
    assert Engine(store=url).store.database.file == tmp_path / "a.db"
    with pytest.raises(StoreError, match=r"could mean two files.*sqlite:/"):
        Engine(store=url.replace("a.db", "b.db"))
    assert not any((tmp_path / tmp_path.parts[1]).iterdir())
