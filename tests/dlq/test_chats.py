"""Stored chats, on both databases."""

import asyncio
import json
import sqlite3
import time
from contextlib import aclosing, closing

import anthropic
import pytest

from policyloop import AlreadyResumed, ChatBusy, Engine, Tool, ToolError, events
from policyloop.store import chats, database, triage
from policyloop.testing import ScriptedModel, api_error, call, reply, thinking
from tests.dlq.letters import files_with, lapse, make_letter, states
from tests.support.runs import MODEL, READS, Driver, Shop, engine_for, rule, said

CHARGE, LOOKUP = call("charge", {"amount": 1200}), call("lookup", {"key": "a"})
ASK = rule("tool_call", "ask", tools=["charge"])
REQUEST = {"model": MODEL, "max_tokens": 1024}


@pytest.fixture
def replica(store):
    """Each call gives the chat as another process would have it."""
    engines = []

    def chat(policy="", name="ticket-81"):
        engines.append(engine_for(policy))
        return engines[-1].chat(name)

    yield chat
    for engine in engines:
        engine.close()


def send(chat, script, message="Go on.", **options):
    return chat.send(ScriptedModel(script).client(), message, **{**REQUEST, **options})


def test_any_replica_takes_the_next_message(replica):
    shop = Shop(TimeoutError())
    assert (replica().messages, replica().pending, replica().outcome) == ([], [], None)
    first = send(replica(), [[thinking("Hm."), CHARGE], "Unsure."], tools=shop.tools, system="Be brief.")
    model = ScriptedModel([CHARGE, "Still unsure."])
    second = asyncio.run(replica().asend(model.async_client(), [{"type": "text", "text": "Again."}], tools=shop.tools))
    assert (shop.charges, model.rejected, model.requests[0]["system"]) == ([1200], [], "Be brief.")
    assert replica().messages == second.messages
    assert second.messages[:4] == first.messages
    assert replica().outcome.text == "Still unsure."
    assert replica(name="another").messages == []


def test_a_long_chat_comes_back_whole_through_its_snapshots(replica, store):
    shop = Shop()
    for number in range(12):
        script = [call("charge", {"amount": number}), call("lookup", {"key": "nul \x00 🧾"}), f"Reply {number}."]
        last = send(replica("tools.charge.once = true"), script, tools=shop.tools, key=f"m{number}")
    assert chats.load(store.database, "ticket-81").pages_since_snapshot < 20
    assert replica().messages == last.messages
    send(replica("tools.charge.once = true"), [call("charge", {"amount": 0}), "No."], tools=shop.tools)
    assert shop.charges == list(range(12))


def test_a_key_that_was_seen_runs_nothing(replica):
    shop = Shop()
    first = send(replica(), [CHARGE, "Paid."], tools=shop.tools, key="m1")
    for _ in range(2):
        again = send(replica(), [], tools=shop.tools, key="m1")
        assert (again.text, again.run_id, again.messages, again.usage) == (
            "Paid.",
            first.run_id,
            first.messages,
            first.usage,
        )
        send(replica(), ["Hello."])
    assert shop.charges == [1200]


def test_a_message_sent_while_another_runs_is_refused_and_leaves_no_trace(replica):
    def lookup(key: str):
        for attempt in (
            lambda: send(replica(), [], "Too soon."),
            lambda: send(replica(), [], key="m1"),
            lambda: replica().resume(ScriptedModel([]).client(), tools=[]),
            replica().delete,
        ):
            with pytest.raises(ChatBusy):
                attempt()
        return replica().outcome

    outcome = send(replica(READS), [LOOKUP, "Done."], tools=[lookup], key="m1")
    assert (said(outcome), replica().messages) == (["(no output)"], outcome.messages)


def test_a_mistake_of_set_up_leaves_the_chat_as_it_was(replica, store):
    for history in (0, 2):
        with pytest.raises(anthropic.AuthenticationError):
            send(replica(), [api_error(401)], key=f"m{history}")
        assert (len(replica().messages), states(store)) == (history, {})
        assert send(replica(), ["Hello."], key=f"m{history}").text == "Hello."


@pytest.mark.parametrize("by", ["chat", "state", "id"])
def test_a_pause_is_approved_once(replica, store, by):
    shop = Shop()
    paused = send(replica(ASK), [CHARGE], tools=shop.tools, key="m1")
    [question] = replica().pending

    def approve():
        client, options = ScriptedModel(["Paid."]).client(), {"tools": shop.tools, "approvals": {question.id: True}}
        if by == "chat":
            return replica(ASK).resume(client, **options)
        return engine_for(ASK).resume(client, paused.state if by == "state" else paused.state["id"], **options)

    assert approve().messages == replica().messages
    with pytest.raises(AlreadyResumed):
        approve()
    assert (shop.charges, replica().pending, list(states(store).values())) == ([1200], [], ["resumed"])
    assert send(replica(), [], key="m1").text == "Paid."


def test_a_new_message_closes_a_pause(replica, store):
    shop = Shop()
    paused = send(replica(ASK), [CHARGE], tools=shop.tools)
    assert len(send(replica(ASK), ["Very well."], "Never mind.").messages) == 3
    with pytest.raises(AlreadyResumed):
        Driver().resume(paused.state, [], shop.tools, ASK, approvals={paused.pending[0].id: True})
    assert (shop.charges, list(states(store).values())) == ([], ["resolved"])


def test_a_redrive_goes_on_in_the_chat(replica):
    tripped = send(replica(), [api_error(402)])
    Driver().resume(tripped.dead_letter_id, ["Here I am."])
    assert replica().messages[-1]["content"][0]["text"] == "Here I am."


@pytest.mark.parametrize("then", ["send", "resume"])
def test_a_worker_that_was_taken_for_dead_makes_no_further_write(replica, store, then):
    shop, taken_over = Shop(), []

    def charge(amount: int):
        shop.charges.append(amount)
        lapse(store)
        assert replica().outcome.rule == "engine.process_died"
        client = ScriptedModel([CHARGE, "Unsure."]).client()
        go_on = replica().resume if then == "resume" else lambda client, **more: replica().send(client, "Well?", **more)
        taken_over.append(go_on(client, tools=shop.tools))

    with pytest.warns(RuntimeWarning, match="taken over"):
        slow = send(replica(), [[CHARGE, call("charge", {"amount": 5})]], tools=[charge], context={})
    assert (slow.rule, shop.charges) == ("engine.lease_lost", [1200])
    assert replica().messages == taken_over[0].messages
    [listed] = triage.find(store, triage.Filter(state=["open"]))
    assert listed.unknown_write
    assert "may have taken effect" in json.dumps(store.get(listed.id)["messages"])


def test_a_branch_of_a_stored_chat_sees_its_writes(replica):
    shop = Shop()
    state = send(replica(), ["Hello."]).state
    send(replica(), [CHARGE, "Paid."], tools=shop.tools)
    Driver()([CHARGE, "Paid."], shop.tools, previous=state, messages=[{"role": "user", "content": "Pay."}])
    assert (shop.charges, len(replica().messages)) == ([1200], 6)


def test_a_stream_yields_the_events_and_stores_the_run_if_it_is_closed(replica):
    async def heard(script, until=None, **options):
        async with aclosing(replica().stream(ScriptedModel(script).async_client(), "Hi.", **REQUEST, **options)) as run:
            seen = []
            async for event in run:
                seen.append(event)
                if type(event) is until:
                    break
        return seen

    async def charge(amount: int):
        await asyncio.Event().wait()

    whole = asyncio.run(heard(["Hello there."], key="m1"))
    assert "".join(each.text for each in whole if isinstance(each, events.TextDelta)) == whole[-1].outcome.text
    assert [each.outcome.text for each in asyncio.run(heard([], key="m1"))] == ["Hello there."]
    with pytest.raises(anthropic.AuthenticationError):
        asyncio.run(heard([api_error(401)]))
    asyncio.run(heard([CHARGE], events.AttemptStarted, tools=[charge]))
    assert replica().outcome.rule == "engine.cancelled"


def everything(store):
    tables = ("letters", "bodies", "pages", "chats", "writes")
    return str([row for name in tables for row in store.database.read(f"SELECT * FROM policyloop_{name}")])


def test_delete_erases_all_but_a_letter_that_someone_must_look_into(replica, store):
    send(replica(ASK), [CHARGE], "My address is 9 Elm Street.", tools=Shop().tools)
    assert "Elm" in everything(store)
    replica().delete()
    replica().delete()
    assert (replica().messages, states(store), "Elm" in everything(store)) == ([], {}, False)
    unsure = send(replica(), [CHARGE, "Unsure."], tools=Shop(TimeoutError()).tools)
    replica().delete()
    assert (replica().messages, states(store)) == ([], {unsure.dead_letter_id: "open"})


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("way", ["delete", "purge chats", "purge letters"])
@pytest.mark.parametrize("times", [1, 5000])
def test_erased_text_is_in_none_of_the_files_of_a_store_that_is_open(replica, store, dlq, way, times):
    message = "9 Elm Street. " * times
    send(replica(name="other"), ["Hello."])
    if way == "purge letters":
        store.put(make_letter(messages=[{"role": "user", "content": message}]))
    else:
        send(replica(ASK), [CHARGE], message, tools=Shop().tools)
    assert files_with("Elm Street", store)
    if way == "delete":
        replica().delete()
    else:
        dlq("purge", "--older-than", "2999-01-01", "--state", "all", *["--since", "2001-01-01"] * ("letters" in way))
    assert files_with("Elm Street", store) == []


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
def test_it_is_said_when_a_reader_keeps_erased_text_in_the_files(replica, store, dlq, monkeypatch):
    monkeypatch.setattr(database, "WIPE_WAIT", 0.01)
    send(replica(), ["Hello."], "9 Elm Street.")
    with closing(sqlite3.connect(store.database.file)) as backup:
        backup.executescript("BEGIN; SELECT count(*) FROM policyloop_pages")
        with pytest.warns(RuntimeWarning, match="still in the files"):
            replica().delete()
        assert "still in the files" in dlq("purge", "--older-than", "1h", code=1).stderr
    assert (replica().messages, store.database.read("PRAGMA busy_timeout")) == ([], [(20_000,)])
    replica().delete()
    assert files_with("Elm Street", store) == []


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
def test_purge_says_that_more_than_letters_go(store, dlq, dry_run):
    purge = ["purge", "--older-than", "1h", *dry_run]
    said_all, said_some = dlq(*purge).stdout, dlq(*purge, "--rule", "other").stdout
    for what in ("stored chats", "write claims", "answers"):
        assert (what in said_all, what in said_some) == (True, False)
        assert what in " ".join(dlq("purge", "--help").stdout.split())
    assert "write claims" in dlq.json(*purge)["also"]
    assert "also" not in dlq.json(*purge, "--rule", "other")


def test_purge_covers_old_chats_and_claims_but_spares_one_that_waits(replica, store, dlq):
    send(replica(name="done"), [CHARGE, "Paid."], "Elm", tools=Shop().tools)
    send(replica(ASK, name="waits"), [CHARGE], tools=Shop().tools)
    soon = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(time.time() + 60))
    assert dlq.json("purge", "--older-than", "1h")["chats"] == 0
    assert "chats" not in dlq.json("purge", "--older-than", soon, "--rule", "other")
    assert dlq.json("purge", "--older-than", soon, "--dry-run")["chats"] == 1
    assert dlq.json("purge", "--older-than", soon)["chats"] == 1
    assert (chats.names(store.database), store.database.read("SELECT * FROM policyloop_writes")) == (["waits"], [])
    dlq.json("purge", "--older-than", soon, "--state", "all")
    assert chats.names(store.database) == []


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda: Engine().chat(81), "must be text"),
        (lambda: Engine().chat("x" * 201), "200 characters"),
        (lambda: Engine().chat("\ud800"), "valid Unicode"),
        (lambda: send(Engine().chat("c"), [], " "), "not blank"),
        (lambda: send(Engine().chat("c"), [], previous={}), "keeps its own history"),
        (lambda: send(Engine().chat("c"), [], key=7), "key must be text"),
        (lambda: Engine().chat("c").resume(None, tools=[]), "no run to resume"),
    ],
)
def test_a_mistake_names_its_cause(mistake, error):
    with pytest.raises((TypeError, ValueError), match=error):
        mistake()


def test_a_chat_that_is_deleted_while_a_message_is_on_its_way_stays_sound(replica, monkeypatch):
    chat, load = replica(), chats.load
    send(chat, ["Hello."])

    def load_and_delete(database, name):
        loaded = load(database, name)
        monkeypatch.undo()
        chats.delete(database, name)
        return loaded

    monkeypatch.setattr(chats, "load", load_and_delete)
    with pytest.raises(ChatBusy, match="deleted"):
        send(chat, ["Too late."])
    assert len(send(chat, ["Hello again."]).messages) == len(chat.messages) == 2


def test_a_message_that_was_too_large_does_not_end_the_chat(replica):
    chat, huge = replica(), "word " * 20_000
    send(chat, ["Hello."])
    model = ScriptedModel(["That was too long.", "Fine."], max_request_bytes=50_000)
    assert chat.send(model.client(), huge).status == "tripped"
    assert [chat.send(model.client(), "Sorry.").text for _ in range(2)] == ["That was too long.", "Fine."]
    assert chat.messages[2]["content"] == huge


class Marked(str):
    def __str__(self):
        return self


def test_values_of_loose_types_leave_the_chat_readable(replica):
    def pay():
        raise ToolError(Marked("Lost."), outcome_unknown=1)

    tools = [pay, Tool(lambda: Marked("<b>"), "get_page")]
    script = [call("get_page"), call("pay"), reply("Unsure.", usage={"input_tokens": 10.5, "output_tokens": 2.0})]
    outcome = send(replica(name=Marked("ticket-81")), script, tools=tools, key=Marked("m1"))
    assert (said(outcome)[0], outcome.dead_letter_error, outcome.failed_calls[0].outcome_unknown) == ("<b>", None, True)
    assert replica().outcome_of("m1").messages == outcome.messages


@pytest.mark.parametrize(
    "block",
    [
        {"type": "text"},
        {"type": "tool_result"},
        {"type": 5},
        {"type": "tool_result", "tool_use_id": "a", "content": [1]},
    ],
)
def test_a_malformed_block_is_named_and_leaves_no_trace(replica, block):
    with pytest.raises(TypeError, match="block"):
        send(replica(), [], [block])
    assert replica().messages == []


def test_an_unknown_write_before_a_pause_is_reported_though_the_chat_goes_on(replica, store):
    chat, shop = replica(rule("tool_call", "ask", tools=["lookup"])), Shop(TimeoutError())
    assert send(chat, [CHARGE, LOOKUP], tools=shop.tools).status == "paused"
    outcome = send(chat, ["As you wish."], "Never mind.", tools=shop.tools)
    [letter] = triage.find(store, triage.Filter(state=["open"]))
    assert (letter.id, letter.unknown_write) == (outcome.dead_letter_id, True)
    assert send(chat, ["Bye."], tools=shop.tools).dead_letter_id is None
