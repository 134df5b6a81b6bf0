"""What `dlq show` tells of real runs, and that the commands it offers work when a shell is given them."""

import json
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest

from policyloop import Approve, Deny
from policyloop.testing import VirtualClock, api_error, call, thinking
from policyloop.tooling.timeline import Timeline
from tests.dlq.letters import make_letter, words_of
from tests.support.runs import Driver, Shop, engine_for, rule

ASK = rule("tool_call", "ask", id="large", tools=["charge"])
READS = "[tools.lookup]\neffect = 'read'\n"


def told(outcome):
    return [f"{entry.label} | {entry.text}" for entry in Timeline(outcome.state).entries()]


def offered(dlq, *arguments):
    """The arguments of each command that `dlq show` prints, as a shell reads them."""
    return [words_of(line) for line in re.findall(r"^policyloop dlq .*", dlq("show", *arguments).output, re.M)]


def test_parallel_results_and_their_decisions_name_their_calls():
    calls = [call("lookup", {"key": "a"}), call("lookup", {"key": "b"}), call("charge", {"amount": 5})]
    policy = READS + rule("tool_call", "feedback", tools=["charge"], reason="No.")
    lines = told(Driver()([calls, "Done."], Shop().tools, policy))
    assert lines[3] == 'call | #2 lookup {"key": "b"}'
    assert lines[5:7] == ["result | #1 lookup: value of a", "result | #2 lookup: value of b"]
    assert lines[7].startswith("error | #3 charge: Error (denied)")
    assert lines[8] == "feedback | #3 charge: it: No."


def test_a_rewrite_a_label_a_withheld_result_and_a_shadow_rule():
    policy = rule("tool_call", "warn", id="trial", mode="shadow", hint="h", reason="Careful.")
    policy += rule("tool_result", "label", id="mark", labels=["untrusted"]) + rule("tool_result", "withhold", id="hide")
    policy += rule("tool_call", "rewrite", id="clamp") + "set = { amount = '50' }\n[hints]\nh = 'H.'"
    outcome = Driver()([call("charge", {"amount": 900}), "Done."], Shop().tools, policy)
    lines = told(outcome)
    assert [line.split()[0] for line in lines[2:8]] == ["call", "rewrite", "shadow", "result", "label", "withhold"]
    assert '\nthe input became: {"note": "", "amount": 50}' in lines[3]
    assert lines[4] == "shadow | trial: would warn. Careful."
    assert lines[6].endswith("labels: untrusted")
    facts = Timeline(outcome.state).facts()
    assert (facts["labels"], facts["writes done"]) == ("untrusted", 'charge {"note": "", "amount": 50}')


def test_a_mend_and_a_fallback_come_before_the_reply_that_they_won():
    script = [[thinking("Hm."), call("lookup", {"key": "a"})], api_error(400, message="Invalid signature")]
    policy = "[model]\nretry = []\nfallback = ['claude-haiku-5-5']"
    lines = told(Driver()([*script, api_error(529), "Done."], Shop().tools, policy))
    mend, fallback, answer = lines[lines.index("turn 2 | ") + 1 :][:3]
    assert re.match(r"mend \| .*thinking is left out.*\nthe API said: .*Invalid signature", mend)
    assert fallback.startswith("fallback | model.fallback: The run goes on with claude-haiku-5-5.")
    assert answer == "assistant | Done."


def test_answers_have_their_authors():
    shop = Shop()
    paused = Driver()([[call("charge", {"amount": 1}), call("charge", {"amount": 2})]], shop.tools, ASK)
    one, two = paused.pending
    approvals = {one.id: Approve(by="ada"), two.id: Deny(by="bob", reason="Too old.")}
    lines = told(Driver().resume(paused.state, ["Done."], shop.tools, ASK, approvals=approvals))
    approved = lines.index("approve | #1 charge: engine.approved: ada approved it.")
    assert lines[approved + 1] == "result | #1 charge: charged 1"
    assert "deny | #2 charge: engine.denied: bob declined it. Too old." in lines


def test_the_commands_for_a_pause_answer_the_call_that_they_name(dlq):
    shop, engine = Shop(), engine_for(ASK)
    calls = [call("charge", {"amount": 1, "note": "\npolicyloop dlq purge"}, id="-a"), call("charge", {"amount": 2})]
    letter_id = Driver()([calls], shop.tools, engine=engine).state["id"]
    steps = offered(dlq, letter_id)
    assert [step[0] for step in steps] == ["approve", "deny", "approve", "deny", "redrive", "resolve"]
    dlq(*steps[1], "--by", "bob")
    assert 'bob denied charge {"amount": 1' in dlq("show", letter_id).output
    assert offered(dlq, letter_id) == steps[2:]
    dlq(*steps[2])
    Driver().resume(letter_id, ["Done."], shop.tools, engine=engine)
    assert (shop.charges, offered(dlq, letter_id)) == ([2], [])


def test_a_question_that_has_expired_can_only_be_denied(dlq):
    clock = VirtualClock(datetime(2020, 1, 1, tzinfo=UTC))
    paused = Driver()([call("charge", {"amount": 1})], Shop().tools, engine=engine_for(ASK, clock=clock))
    assert [step[0] for step in offered(dlq, paused.state["id"])] == ["deny", "redrive", "resolve"]


def test_each_unknown_write_is_settled_by_its_own_command(dlq):
    script = [call("charge", {"amount": 1}), call("charge", {"amount": 2}), "Done."]
    letter_id = Driver()(script, Shop(TimeoutError(), TimeoutError()).tools).dead_letter_id
    dlq(*offered(dlq, letter_id)[3], "--by", "ada")
    shown = dlq("show", letter_id).output
    assert 'ada found that it did not happen: charge {"note": "", "amount": 2' in shown
    assert re.search(r'is unknown[\s|]+charge {"note": "", "amount": 1', shown)
    dlq(*offered(dlq, letter_id)[0])
    assert " warning | " not in dlq("show", letter_id).output
    assert [step[0] for step in offered(dlq, letter_id)] == ["redrive", "resolve"]


def test_commands_keep_to_the_store_that_was_named_and_never_show_its_password(dlq, store, store_url):
    store.put(make_letter(id="--all"))
    store.put(make_letter(id="other"))
    url = store_url if store_url.startswith("sqlite") else f"{store_url}?password=hunter2"
    assert "hunter2" not in dlq("show", "--store", url, "other").output
    resolve = offered(dlq, "--store", url, "--", "--all")[-1]
    assert resolve[resolve.index("--store") + 1] == url
    assert dlq(*resolve).output == "Resolved 1 letter.\n"


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("formats/v*/*.json")), ids=lambda path: path.name
)
def test_the_letters_of_every_release_are_told(dlq, local, path):
    letter = json.loads(path.read_text())
    local.put(letter)
    assert offered(dlq, letter["id"])[-1][:2] == ["resolve", letter["id"]]
    assert letter["id"] in dlq("report", "-o", "-").output


def test_a_quotas_question_about_a_request_is_put_in_words():
    quota = "quotas.daily = { per = '1d', key = '\"acme\"', max_runs = 0, on_exhausted = 'ask' }"
    timeline = Timeline(Driver()([], policy=quota).state)
    waiting = timeline.facts()["waiting"]
    assert waiting.startswith("the rest of the run, past max_runs of the quota daily for acme, until")
    assert [entry.kind for entry in timeline.entries()] == ["user", "deciding"]
