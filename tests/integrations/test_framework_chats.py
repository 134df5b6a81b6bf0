"""What must outlast an invocation, on both frameworks: their history is all that the next one gets."""

import json
import pickle
import signal
import subprocess
import sys
import time
from typing import Annotated

import pytest
from langchain.agents.middleware import wrap_tool_call
from langchain_core.messages import ToolMessage
from pydantic import AfterValidator
from pydantic_ai import ExternalToolset, ModelRetry, Tool, ToolApproved, ToolDefinition, WebSearchTool
from pydantic_ai.capabilities import NativeTool

from policyloop import Approve, Deny, PolicyError, ToolError
from policyloop.integrations.pydantic_ai import PolicyCapability
from policyloop.session import MAY_HAVE_LANDED
from policyloop.store import triage
from policyloop.testing import ScriptedModel, api_error, call, reply
from tests.support import surfaces
from tests.support.blocks import RAN_CODE, READ_ISSUE
from tests.support.frameworks import CHATS, THREAD, LangChainChat, PydanticChat
from tests.support.runs import Shop, decided, engine_for, results, rule, said
from tests.support.surfaces import letters

DONE = ("complete", "model.end_turn")
ASK = rule("tool_call", "ask", id="ask", tools=["charge"])
TAINT = rule("tool_result", "label", 'result.text.contains("value")', id="taint", labels=["untrusted"])
NOT_IF_TAINTED = rule("tool_call", "feedback", '"untrusted" in run.labels', tools=["charge"])
NOT_2_IF_TAINTED = rule(
    "tool_call", "feedback", '"untrusted" in run.labels && call.input.amount == 2', tools=["charge"]
)
CLAMP = rule("tool_call", "rewrite", id="clamp", tools=["charge"]) + "set = { amount = '50' }\n"


@pytest.fixture(params=CHATS)
def chat_of(request):
    def make(policy, script, tools=(), **options):
        return request.param(engine_for(policy), script, tools, **options)

    make.kind = request.param
    return make


def charge(amount, **more):
    return call("charge", {"amount": amount, **more})


def lookup(key="a"):
    return call("lookup", {"key": key})


def states(engine):
    return [each.state for each in triage.find(engine.store, triage.Filter())]


# A chat's next message.


def test_once_holds_in_the_next_message_and_a_plain_repeat_does_not(chat_of):
    shop = Shop()
    script = [charge(1), lookup(), "Paid.", charge(1), lookup(), "Done."]
    chat = chat_of('[tools.charge]\nonce = true\n[tools.lookup]\neffect = "write"', script, shop.tools)
    chat.send()
    assert (decided(chat.send()), shop.charges, shop.lookups) == ([("feedback", "tools.once"), DONE], [1], ["a"] * 2)


def test_the_input_that_ran_is_what_the_next_message_remembers(chat_of):
    total = rule("tool_call", "feedback", "run.history.map(c, c.ok, c.input.amount).sum() > 100")
    shop = Shop()
    chat = chat_of(CLAMP + total, [charge(500), "Paid.", charge(7), "Done."], shop.tools)
    chat.send(), chat.send()
    assert shop.charges == [50, 50]


def test_the_label_of_a_withheld_result_lasts(chat_of):
    shop, policy = Shop(), TAINT + NOT_IF_TAINTED + rule("tool_result", "withhold", id="hide")
    chat = chat_of(policy, [lookup(), "Read.", charge(1), "Done."], shop.tools)
    chat.send()
    assert (decided(chat.send())[0], shop.charges, "value of a" in chat.stored) == (("feedback", "it"), [], False)


def test_a_result_keeps_its_time(chat_of):
    shop, fresh = Shop(), 'run.history.exists(c, c.tool == "lookup" && c.age < duration("5m"))'
    policy = rule("tool_call", "feedback", f"!{fresh}", tools=["charge"])
    chat = chat_of(policy, [lookup(), "Read.", charge(1), "Paid.", charge(2), "Done."], shop.tools)
    chat.send(), chat.send()
    chat.engine.shared.clock.sleep(600)
    chat.send()
    assert shop.charges == [1]


def test_only_the_users_words_and_unlabelled_reads_are_trusted_later(chat_of):
    sent = []

    def lookup(key: str) -> str:
        return {"1": "bob", "2": "eve"}[key]

    def mail(to: str) -> None:
        sent.append(to)

    policy = (
        '[hints]\nagain = "Not {{ answer.text }}"\n'
        + rule("finish", "feedback", 'answer.text == "mallory"', id="again", hint="again")
        + rule("tool_result", "label", 'call.input.key == "2"', id="taint", tools=["lookup"], labels=["untrusted"])
        + rule("tool_call", "feedback", "!trusted(call.input.to)", tools=["mail"])
    )
    mails = [call("mail", {"to": name}) for name in ("ann", "bob", "eve", "mallory")]
    reads = [call("lookup", {"key": key}) for key in "12"]
    chat = chat_of(policy, [reads, "mallory", "Read.", mails, "Done."], [lookup, mail])
    chat.send("I am ann"), chat.send()
    assert sent == ["ann", "bob"]


def test_row_86_an_error_that_quotes_our_words_is_not_state(chat_of):
    quote = f"Error (timeout): it said\n{MAY_HAVE_LANDED}"
    shop = Shop(ToolError(quote, hint=MAY_HAVE_LANDED, outcome_unknown=False))
    chat = chat_of("", [charge(1), "Failed.", charge(1), "Done."], shop.tools)
    chat.send()
    assert (decided(chat.send()), shop.charges) == ([DONE], [1, 1])


def test_an_unknown_write_is_held_in_other_words(chat_of):
    shop = Shop(TimeoutError(), RuntimeError("unexpected response"))
    script = [charge(1, note="a"), charge(2, note="a"), "Unsure.", charge(1, note="b"), charge(2, note="b"), "Done."]
    chat = chat_of("", script, shop.tools)
    chat.send(), chat.send()
    assert shop.charges == [1, 2]


def without_marks(chat):
    if isinstance(chat, PydanticChat):
        chat.stored = chat.stored.replace('"policyloop"', '"other"')
    else:
        unmarked = [message.model_copy(update={"response_metadata": {}}) for message in chat.messages[2::2]]
        chat.agent.update_state(THREAD, {"messages": unmarked})
    assert "policyloop" not in chat.stored


def test_a_history_that_the_release_stored_is_read_by_its_words_and_rules(chat_of):
    shop, script = Shop(TimeoutError()), [charge(1), lookup(), "Unsure.", charge(1), charge(2), "Done."]
    chat = chat_of(TAINT + NOT_2_IF_TAINTED, script, shop.tools)
    chat.send()
    without_marks(chat)
    assert (decided(chat.send())[:2], shop.charges) == ([("feedback", "engine.unknown_write"), ("feedback", "it")], [1])


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 2}, "upgrade policyloop"), ({"status": "fine"}, "is damaged")]
)
def test_a_mark_that_cannot_be_read_is_an_error(change, message):
    chat = PydanticChat(engine_for(), [charge(1), "Paid."], Shop().tools)
    chat.send()
    messages = json.loads(chat.stored)
    messages[2]["parts"][0]["metadata"]["policyloop"] |= change
    chat.stored = json.dumps(messages)
    with pytest.raises(ValueError, match=message):
        chat.send()


def test_a_mark_of_version_1_is_read():
    """Histories hold these for good. Never edit this sample."""
    sub_agents = {
        "tool": "charge",
        "input": {"amount": 2, "note": ""},
        "outcome_unknown": True,
        "id": "toolu_9",
        "run_id": "run_1",
    }
    mark = {"version": 1, "status": "unknown", "labels": [], "at": 1.5, "gist": "a1", "letter": "dl_1"}
    mark |= {"input": {"amount": 1}, "others": [sub_agents], "chat_labels": ["untrusted"]}
    shop, policy = Shop(), rule("tool_call", "feedback", '"untrusted" in run.labels', tools=["lookup"])
    chat = PydanticChat(engine_for(policy), [charge(7), "Paid.", [charge(1), charge(2), lookup()], "Done."], shop.tools)
    chat.send()
    messages = json.loads(chat.stored)
    messages[2]["parts"][0]["metadata"] = {"policyloop": mark}
    chat.stored = json.dumps(messages)
    assert (len(chat.send().failed_calls), shop.charges, shop.lookups) == (3, [7], [])


def test_labels_outlast_a_trimmed_history():
    shop, script = Shop(), [lookup(), call("ping"), "Read.", charge(1), "Done."]

    def ping() -> str:
        return "pong"

    chat = PydanticChat(engine_for(TAINT + NOT_IF_TAINTED), script, [*shop.tools, ping])
    chat.send()
    messages = json.loads(chat.stored)
    chat.stored = json.dumps([messages[0], *messages[3:]])
    assert (decided(chat.send())[0], shop.charges) == (("feedback", "it"), [])


# Sub-agents.


def delegating(engine, script, tools, surface=surfaces.run):
    def delegate() -> str:
        """Hand the task on."""
        return surface(engine, ScriptedModel(script), tools, {}).text

    return delegate


@pytest.mark.parametrize("child", [surfaces.run, surfaces.pydantic_ai, surfaces.langchain])
@pytest.mark.parametrize("between", [[], ["Read."]], ids=["same message", "next message"])
def test_row_90_a_write_that_is_handed_to_a_sub_agent_is_still_refused(chat_of, child, between):
    shop, chat = Shop(), chat_of(TAINT + NOT_IF_TAINTED, [lookup(), *between, call("delegate"), "Done."])
    chat.tools = [*shop.tools, delegating(chat.engine, [charge(1), "Refused."], shop.tools, child)]
    outcome = [chat.send() for _ in range(1 + len(between))][-1]
    assert (said(outcome)[-1], shop.charges) == ("Refused.", [])


@pytest.mark.parametrize("child", [surfaces.run, surfaces.pydantic_ai, surfaces.langchain])
def test_row_90_what_a_sub_agent_read_and_wrote_lasts_for_the_chat(chat_of, child):
    shop, taint = (
        Shop(None, TimeoutError()),
        NOT_2_IF_TAINTED,
    )
    chat = chat_of(TAINT + taint, [call("delegate"), "Unsure.", charge(1, note="b"), charge(2), "Done."])
    chat.tools = [*shop.tools, delegating(chat.engine, [lookup(), charge(1), "Unsure."], shop.tools, child)]
    chat.send()
    assert (decided(chat.send())[:2], shop.charges) == ([("feedback", "engine.unknown_write"), ("feedback", "it")], [1])


# Pauses.


def answered_throughout(chat, approved):
    outcome, asked = chat.send(), 0
    while outcome is None:
        asked += 1
        assert asked < 10
        outcome = chat.answer(approved)
    return outcome, asked


def test_row_83_a_failing_call_behind_a_question_is_a_loop(chat_of):
    shop = Shop(*[ValueError("no such card")] * 9)
    outcome, asked = answered_throughout(chat_of(ASK, [charge(1)] * 9, shop.tools), True)
    assert (outcome.status, outcome.rule, asked) == ("summarized", "repeated-failure", 3)


def test_row_83_the_same_error_behind_questions_is_a_loop(chat_of):
    shop = Shop(*[ValueError("no such card")] * 9)
    outcome, asked = answered_throughout(chat_of(ASK, [charge(n) for n in range(9)], shop.tools), True)
    assert (outcome.status, outcome.rule, asked) == ("summarized", "same-error", 5)


def test_new_results_behind_questions_are_progress(chat_of):
    progress = iter(range(9))

    def get_job() -> int:
        return next(progress)

    chat = chat_of(rule("tool_call", "ask"), [*[call("get_job")] * 6, "Done."], [get_job])
    outcome, asked = answered_throughout(chat, True)
    assert (decided(outcome), asked) == ([DONE], 6)


def test_row_83_a_declined_call_is_not_put_again_until_the_next_message(chat_of):
    shop = Shop()
    chat = chat_of(ASK, [charge(1), charge(2), charge(1), charge(2), "Declined.", charge(1), "Done."], shop.tools)
    outcome, asked = answered_throughout(chat, False)
    assert (outcome.text, asked, shop.charges) == ("Declined.", 2, [])
    assert "Do not ask for it again" in str(results(chat.model.requests[-1]["messages"])[0])
    assert (answered_throughout(chat, True)[1], shop.charges) == (1, [1])


@pytest.mark.parametrize(("hours", "charges"), [(3, [1]), (5, [])])
def test_row_98_an_approval_that_comes_late_has_expired(chat_of, hours, charges):
    shop = Shop()
    chat = chat_of(rule("tool_call", "ask", expires="4h"), [charge(1), "Done."], shop.tools)
    chat.send()
    chat.engine.shared.clock.sleep(hours * 3600)
    outcome = chat.answer(True)
    assert (shop.charges, ("feedback", "engine.expired") in decided(outcome)) == (charges, not charges)


@pytest.mark.parametrize(("second_answer", "charges"), [(True, [900]), (False, [])])
def test_an_approval_does_not_count_for_an_input_that_has_changed(chat_of, second_answer, charges):
    shop = Shop()
    chat = chat_of(ASK + CLAMP, [charge(900), "Done."], shop.tools)
    chat.send()
    chat.engine = engine_for(ASK)
    assert (chat.answer(True), shop.charges) == (None, [])
    assert (chat.answer(second_answer).text, shop.charges) == ("Done.", charges)


@pytest.mark.parametrize(("amount", "hours", "charges"), [(5, 3, [5]), (5, 5, []), (900, 3, [])])
def test_a_question_outlasts_an_update_of_langchains_state(amount, hours, charges):
    shop = Shop()
    chat = LangChainChat(engine_for(rule("tool_call", "ask", expires="4h")), [charge(5), "Done."], shop.tools)
    chat.send()
    chat.engine.shared.clock.sleep(hours * 3600)
    message = chat.messages[-1]
    message.tool_calls[0]["args"] = {"amount": amount}
    chat.agent.update_state(THREAD, {"messages": [message]})
    chat.answer(True)
    assert (shop.charges, bool(chat.waiting)) == (charges, amount == 900)


def test_pydantic_ai_asks_again_if_the_stored_call_was_edited():
    shop = Shop()
    chat = PydanticChat(engine_for(ASK), [charge(5), "Done."], shop.tools)
    chat.send()
    chat.stored = chat.stored.replace('"amount":5', '"amount":900')
    assert (chat.answer(True), shop.charges) == (None, [])


def test_pydantic_ai_runs_the_approvers_own_edit():
    shop = Shop()
    chat = PydanticChat(engine_for(ASK), [charge(900), "Done."], shop.tools)
    chat.send()
    assert (chat.answer(ToolApproved(override_args={"amount": 5})).text, shop.charges) == ("Done.", [5])


@pytest.mark.parametrize(("hours", "charges"), [(3, [1]), (5, [])])
def test_row_98_a_question_expires_though_pydantic_ai_put_it_first(hours, charges):
    shop, engine = Shop(), engine_for(rule("tool_call", "ask", expires="4h"))
    chat = PydanticChat(engine, [charge(1), "Done."], [Tool(shop.charge, requires_approval=True)])
    chat.send()
    engine.shared.clock.sleep(hours * 3600)
    assert (chat.answer(True).text, shop.charges) == ("Done.", charges)


@pytest.mark.parametrize(("kind", "action", "charges"), [(Approve, "approve", [1]), (Deny, "deny", [])])
def test_row_98_langchain_keeps_an_answers_author_and_reason(kind, action, charges):
    shop = Shop()
    chat = LangChainChat(engine_for(ASK), [charge(1), "Done."], shop.tools)
    chat.send()
    first = chat.answer(kind(by="ops", reason="I checked.")).decisions[0]
    assert (first.action, first.by, shop.charges) == (action, "ops", charges)
    assert "I checked." in str(chat.model.requests[-1])


def test_langchain_says_that_it_takes_no_edited_input():
    shop = Shop()
    chat = LangChainChat(engine_for(ASK), [charge(9), "Done."], shop.tools)
    chat.send()
    with pytest.warns(UserWarning, match="cannot honour Approve"):
        assert (chat.answer(Approve(input={"amount": 1})), shop.charges) == (None, [])


def test_a_write_is_not_repeated_across_a_pause(chat_of):
    shop, ask = Shop(), rule("tool_call", "ask", tools=["lookup"])
    outcome, _ = answered_throughout(chat_of(ask, [[charge(1), lookup()], charge(1), "Done."], shop.tools), True)
    assert (decided(outcome)[0], shop.charges) == (("feedback", "engine.repeated_write"), [1])


def test_a_label_from_before_a_pause_holds_after_it(chat_of):
    shop, policy = (
        Shop(),
        TAINT + ASK + NOT_2_IF_TAINTED,
    )
    chat = chat_of(
        policy + rule("tool_result", "withhold", id="hide"), [[lookup(), charge(1)], charge(2), "Done."], shop.tools
    )
    assert (answered_throughout(chat, True)[1], shop.charges, shop.lookups) == (1, [1], ["a"])


def test_a_stop_by_a_result_is_not_lost_to_a_question_beside_it(chat_of):
    policy = '[tools."*"]\neffect = "read"\n' + ASK + rule("tool_result", "trip", tools=["lookup"])
    for turn in ([lookup(), charge(1)], [charge(1), lookup()]):
        outcome, _ = answered_throughout(chat_of(policy, [turn, "Done."], Shop().tools), True)
        assert (outcome.status, outcome.rule) == ("tripped", "it")


def test_a_person_is_asked_about_the_rewritten_input(chat_of):
    shop = Shop()
    chat = chat_of(CLAMP + ASK, [call("charge", {"amount": 500}, id="toolu_a"), "Done."], shop.tools)
    chat.send()
    if isinstance(chat, PydanticChat):
        shown = chat.result.output.metadata["toolu_a"]
    else:
        shown = chat.result["__interrupt__"][0].value["policyloop"]
    assert (shown["input"]["amount"], chat.answer(True).status, shop.charges) == (50, "completed", [50])


def test_row_76_nobody_is_asked_about_a_call_that_the_tool_would_reject(chat_of):
    def even(amount):
        if amount % 2:
            raise ValueError("it must be even")
        return amount

    def charge(amount: Annotated[int, AfterValidator(even)]) -> None:
        raise AssertionError

    outcome = chat_of(ASK, [call("charge", {"amount": 1}), "Done."], [charge]).send()
    assert [(each.kind, "even" in each.message) for each in outcome.failed_calls] == [("invalid_input", True)]


def test_a_pause_after_a_write_leaves_nothing_to_redrive(chat_of):
    chat = chat_of(rule("tool_call", "ask", "call.input.amount == 2"), [charge(1), charge(2), "Done."], Shop().tools)
    assert (chat.send(), letters(chat.engine)) == (None, [])
    assert (chat.answer(True).status, letters(chat.engine)) == ("completed", [])


# Failures.


@pytest.mark.parametrize("status", [402, 413, 422])
def test_row_87_a_first_request_that_is_refused_leaves_a_letter(chat_of, status):
    chat = chat_of("", [api_error(status)])
    with pytest.raises(Exception, match=str(status)) as raised:
        chat.send()
    assert [each["id"] for each in letters(chat.engine)] == [raised.value.policyloop_outcome.dead_letter_id]


@pytest.mark.parametrize("how", ["go_on", "send"])
def test_a_letter_is_closed_when_the_framework_goes_on_by_itself(chat_of, how):
    shop = Shop()
    chat = chat_of("", [charge(1), api_error(500), "Done."], shop.tools)
    with pytest.raises(Exception, match="500"):
        chat.send()
    assert states(chat.engine) == ["open"]
    assert (getattr(chat, how)().text, shop.charges, states(chat.engine)) == ("Done.", [1], ["resolved"])


KILLED_IN_A_WRITE = r"""
import os, pickle, signal, sys
from pathlib import Path
from policyloop.testing import call
from tests.support import frameworks
from tests.support.runs import engine_for, rule

def charge(amount: int) -> None:
    kept = paused
    if saver := getattr(chat, "saver", None):
        kept = [{key: dict(value) for key, value in saver.storage["1"].items()}, dict(saver.writes), dict(saver.blobs)]
    Path(sys.argv[2]).write_bytes(pickle.dumps(kept))
    os.kill(os.getpid(), signal.SIGKILL)

engine = engine_for('[recovery]\nlease = "200ms"\n' + rule("tool_call", "ask"))
chat = getattr(frameworks, sys.argv[1])(engine, [call("charge", {"amount": 1}, id="toolu_a")], [charge])
chat.send()
paused = chat.stored
chat.answer(True)
"""


@pytest.mark.parametrize("kind", [LangChainChat, PydanticChat])
def test_rows_80_and_81_a_write_that_was_killed_is_a_letter_and_is_not_run_again(kind, tmp_path):

    ended = subprocess.run([sys.executable, "-c", KILLED_IN_A_WRITE, kind.__name__, tmp_path / "kept"])
    assert ended.returncode == -signal.SIGKILL
    shop, kept = Shop(), pickle.loads((tmp_path / "kept").read_bytes())
    chat = kind(engine_for(), [charge(1), "Unsure.", charge(1, note="again"), "Done."], shop.tools)
    if kind is PydanticChat:
        chat.stored = kept
    else:
        chat.saver.storage["1"].update(kept[0])
        chat.saver.writes.update(kept[1])
        chat.saver.blobs.update(kept[2])
    chat.waiting = ["toolu_a"]
    assert decided(chat.answer(True))[:2] == [("feedback", "engine.unknown_write")] * 2
    assert (decided(chat.send())[0], shop.charges) == (("feedback", "engine.unknown_write"), [])

    deadline = time.monotonic() + 10
    while states(chat.engine) == ["running"] and time.monotonic() < deadline:
        time.sleep(0.05)
    assert [(each["rule"], each["unknown_write"]) for each in letters(chat.engine)] == [("engine.process_died", True)]


@pytest.mark.parametrize("has_ids", [True, False])
def test_row_80_an_approval_that_is_sent_twice_pays_once(has_ids):
    shop, script = Shop(), [charge(1), "Paid.", charge(1), "Paid already.", "Hello."]
    chat = PydanticChat(engine_for(ASK), script, shop.tools)
    chat.send()
    paused = json.dumps([each if has_ids else {**each, "conversation_id": None} for each in json.loads(chat.stored)])
    chat.stored, waiting = paused, chat.waiting
    chat.answer(True)
    chat.stored, chat.waiting = paused, waiting
    assert (decided(chat.answer(True))[:2], shop.charges) == ([("feedback", "engine.repeated_write")] * 2, [1])


def test_row_80_a_step_that_the_graph_replays_pays_once():
    shop = Shop()
    chat = LangChainChat(engine_for(), [charge(1), "Paid.", "Paid already."], shop.tools)
    chat.send()
    before = next(each for each in chat.agent.get_state_history(THREAD) if each.next == ("tools",))
    outcome = chat.agent.invoke(None, before.config)["outcome"]
    assert (decided(outcome)[0], shop.charges) == (("feedback", "engine.repeated_write"), [1])


def test_a_new_chat_under_an_old_name_and_call_id_is_no_twin(chat_of):
    shop = Shop()
    for _ in range(2):
        answered_throughout(chat_of(ASK, [call("charge", {"amount": 1}, id="toolu_a"), "Done."], shop.tools), True)
    assert shop.charges == [1, 1]


@pytest.mark.parametrize("surface", surfaces.FRAMEWORKS, ids=lambda surface: surface.__name__)
def test_a_run_that_nothing_can_repeat_leaves_no_claim(surface):
    engine = engine_for()
    surface(engine, ScriptedModel([charge(1), "Done."]), Shop().tools, {})
    assert engine.store.database.read("SELECT * FROM policyloop_writes") == []


# Server tools.

SEARCHED = [
    {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "rates"}},
    {
        "type": "web_search_tool_result",
        "tool_use_id": "srvtoolu_1",
        "content": [
            {"type": "web_search_result", "url": "https://example.com", "title": "value", "encrypted_content": "x"}
        ],
    },
]


def searching(chat_of, policy, script, tools=()):
    if chat_of.kind is not PydanticChat:
        return chat_of(policy, script, [*tools, {"type": "web_search_20250305", "name": "web_search"}])
    chat = chat_of(policy, script, tools)
    chat.options["capabilities"] = [PolicyCapability(chat.engine), NativeTool(WebSearchTool())]
    return chat


@pytest.mark.parametrize("labelling", [TAINT, '[tools.web_search]\nlabels = ["untrusted"]\n'], ids=["rule", "table"])
def test_row_89_a_server_tool_labels_this_message_and_the_next(chat_of, labelling):
    shop, script = Shop(), [[*SEARCHED, charge(1)], "No.", charge(2), "No."]
    chat = searching(chat_of, labelling + NOT_IF_TAINTED, script, shop.tools)
    assert ("feedback", "it") in decided(chat.send())
    assert (decided(chat.send())[0], shop.charges) == (("feedback", "it"), [])


def test_row_89_code_execution_labels_under_the_name_that_it_is_offered_by(chat_of):
    shop, script = Shop(), [[*RAN_CODE, "It ran."], charge(2), "No."]
    chat = chat_of('tools.code_execution.labels = ["untrusted"]\n' + NOT_IF_TAINTED, script, shop.tools)
    chat.send()
    assert (decided(chat.send())[0], shop.charges) == (("feedback", "it"), [])


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # LangChain uses the beta API only if it offers the tool
def test_row_89_a_connector_labels_under_the_name_that_it_is_offered_by(chat_of):
    name = "mcp_server" if chat_of.kind is PydanticChat else "github"
    shop, policy = Shop(), f'tools.{name}.labels = ["untrusted"]\n' + NOT_IF_TAINTED
    outcome = chat_of(policy, [[*READ_ISSUE, charge(1)], "No."], shop.tools).send()
    assert (decided(outcome)[0], shop.charges) == (("feedback", "it"), [])


def test_row_89_a_server_tools_result_trips(chat_of):
    chat = searching(chat_of, rule("tool_result", "trip", tools=["web_search"]), [[*SEARCHED, "It is 4%."]])
    assert chat.send().status == "tripped"


def test_row_89_a_rule_that_cannot_act_on_a_server_tool_is_an_error(chat_of):
    chat = searching(chat_of, rule("tool_call", "trip", tools=["web_search"]), ["Done."])
    with pytest.raises(PolicyError, match="cannot act on web_search"):
        chat.send()
    assert (chat.model.requests, letters(chat.engine)) == ([], [])


@pytest.mark.parametrize("allow", [True, False])
def test_a_server_tool_is_offered_only_if_it_is_allowed(chat_of, allow):
    chat = searching(chat_of, f"[tools.web_search]\nallow = {json.dumps(allow)}", ["Done."], Shop().tools)
    chat.send()
    assert ("web_search" in [tool["name"] for tool in chat.model.requests[0]["tools"]]) is allow


# What the user is given.


def answer_of(chat):
    return chat.result.output if isinstance(chat, PydanticChat) else chat.result["messages"][-1].text


def test_row_56_the_frameworks_answer_is_never_empty(chat_of):
    chat = chat_of("", [["It is paid.", charge(1)], reply(), reply(), "Hello."], Shop().tools)
    chat.send()
    assert answer_of(chat) == "It is paid."
    assert (chat.send().text, chat.model.rejected) == ("Hello.", [])


def test_a_summary_that_a_rule_refuses_is_not_the_frameworks_answer(chat_of):
    policy = "[budget]\nmax_turns = 1\n" + rule("finish", "feedback")
    chat = chat_of(policy, ScriptedModel([charge(1)], summary="A secret."), Shop().tools)
    assert chat.send().text == answer_of(chat)
    assert "A secret." not in chat.stored


def test_a_tool_that_is_not_allowed_is_not_named_to_the_model(chat_of):
    chat = chat_of("[tools.charge]\nallow = false", [call("nope"), "Done."], Shop().tools)
    assert [each.kind for each in chat.send().failed_calls] == ["unknown_tool"]
    assert "charge" not in json.dumps(chat.model.requests)


# Failures that the framework gives by itself.

CARD = "4111 1111 1111 1111"
NO_CARDS = "tools.charge.redact = ['card']"


def assert_hidden(chat, outcome):
    for text in (str(chat.model.requests[-1]), json.dumps(outcome.state), chat.stored):
        assert "Declined: [redacted]" in text
        assert CARD not in text


def test_an_external_tools_failure_is_redacted():
    tools = ExternalToolset([ToolDefinition(name="charge", parameters_json_schema={"type": "object"})])
    chat = PydanticChat(engine_for(NO_CARDS), [call("charge", id="toolu_1"), "Done."], toolsets=[tools])
    chat.send()
    assert_hidden(chat, chat.resolve(calls={"toolu_1": ModelRetry(f"Declined: {CARD}")}))


def test_an_earlier_middlewares_failure_is_redacted():
    @wrap_tool_call
    def decline(request, handler):
        return ToolMessage(f"Declined: {CARD}", tool_call_id=request.tool_call["id"], status="error")

    chat = LangChainChat(engine_for(NO_CARDS), [charge(1), "Done."], Shop().tools, before=[decline])
    assert_hidden(chat, chat.send())
