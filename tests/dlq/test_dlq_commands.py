import json
import os
import re
import stat
import subprocess
import sys
import time

import pytest

from policyloop.testing import api_error, call
from policyloop.tooling.timeline import Timeline
from tests.dlq.letters import ESCAPES, awkward_letter, hostile, make_letter, states
from tests.support.runs import Driver, Shop, rule


@pytest.fixture
def filled(store):
    now = time.time()
    for letter in (
        make_letter(id="old", created_at=now - 86400 * 40, context={"tenant": "Acme", "user": {"vip": True}}),
        make_letter(id="mail", created_at=now - 7200, rule="loop", tool="mail", context={"tenant": "acme%", "n": 3}),
        make_letter(id="new", policy={"name": "billing"}),
        make_letter(id="pause", status="paused"),
    ):
        store.put(letter, None)
    return store


def test_list_filters(filled, dlq):
    for arguments, expected in {
        "": "new mail old",
        "--rule loop": "mail",
        "--tool mail --tool lookup --policy support": "mail old",
        "--since 3h": "new mail",
        "--since 1D12H --until 1h": "mail",
        "--until 2001-01-01T00:00Z": "",
        "--context tenant=acme": "new",
        "--context tenant=acme% --context n=3": "mail",
        "--context user.vip=true": "old",
        "--state PAUSED": "pause",
        "--state all --limit 2": "pause new",
    }.items():
        assert [one["id"] for one in dlq.json("list", *arguments.split())] == expected.split(), arguments


def test_list_groups(filled, dlq):
    assert dlq.json("list", "--group-by", "rule,state")[0] == {"count": 2, "rule": "vendor-down", "state": "open"}
    groups = dlq.json("list", "--state", "all", "--group-by", "context.tenant")
    assert {one["context.tenant"]: one["count"] for one in groups} == {"acme": 2, "Acme": 1, "acme%": 1}
    assert "1 paused" in dlq("list").output


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("list --since 5", 2, "neither an age"),
        ("list --context tenant", 2, "not KEY=VALUE"),
        ("list --group-by body", 2, "cannot group by 'body'"),
        ("list --store sqlite:///{folder}/typo.db", 2, "there is no store at"),
        ("list --store mysql://127.0.0.1", 2, "unknown URL scheme"),
        ("list --store=", 2, "--store is empty"),
        ("purge --older-than 6M", 2, "minutes or months"),
        ("report -o - --output-format json", 2, "give -o FILE"),
        ("show nothing", 1, "there is no letter 'nothing'"),
        ("resolve", 2, "say which letters"),
        ("purge", 2, "--older-than"),
        ("purge --older-than 1d --state running", 2, "cannot be purged"),
        ("report -o {folder}/absent/page.html", 2, "cannot write"),
        ("redrive", 2, "--app"),
        ("redrive --app json", 2, "MODULE:FUNCTION"),
        ("redrive --app json:absent", 2, "no function 'absent'"),
        ("redrive --app absent_module:go", 2, "cannot import"),
    ],
)
def test_wrong_usage_names_its_cause(dlq, tmp_path, arguments, code, cause):
    assert cause in dlq(*arguments.format(folder=tmp_path).split(), code=code).output


def test_an_id_may_be_cut_short(store, dlq):
    for letter_id in ("dl_abcd12", "dl_abcd34", "dl_ef0123", "dl_ef01"):
        store.put(make_letter(id=letter_id))
    for typed, found in {"dl_abcd1": "dl_abcd12", " ABCD3\n": "dl_abcd34", "dl_ef01": "dl_ef01"}.items():
        assert dlq.json("show", typed)["id"] == found
    assert "several ids" in dlq("resolve", "abcd", code=1).output
    assert dlq.json("resolve", "ef012") == {"resolved": ["dl_ef0123"]}
    assert [one["id"] for one in dlq.json("redrive", "--dry-run", "abcd1")["letters"]] == ["dl_abcd12"]


@pytest.mark.parametrize("typed", ["", "dl_", "a", "%%%%", "\x00\ud800aa"])
def test_next_to_no_id_is_not_the_only_letters(local, dlq, typed):
    local.put(make_letter(id="dl_abcd12"))
    assert "there is no letter" in dlq("resolve", typed, code=1).output


def test_a_letter_of_a_later_release_is_named(local, dlq):
    local.put(make_letter(id="later"))
    local.database.change("UPDATE policyloop_bodies SET body = ?", '{"version": 99}')
    assert "later cannot be read: the letter has format 99" in dlq("export", code=2).output


@pytest.mark.parametrize("arguments", ["list", "show one", "export", "report -o -"])
def test_a_closed_pipe_is_no_traceback(local, arguments):
    local.put(make_letter(id="one"))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "policyloop", "dlq", *arguments.split()]
    with os.fdopen(writer) as closed:
        assert subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, timeout=300).stderr == b""


def test_the_report_says_what_it_leaves_out(filled, dlq, tmp_path):
    page = tmp_path / "page.html"
    done = dlq.json("report", "-o", page, "--tool", "lookup", "--tool", "<mail>", "--limit", 1)
    assert done == {"path": str(page), "letters": 3, "conversations": 1}
    assert "state: open or paused · tool: lookup or \\u003cmail> · written" in page.read_text(encoding="utf-8")


def test_a_real_run_is_told_in_order(dlq):
    policy = "[hints]\ncheck = 'Check the amount.'\n" + rule("tool_error", "feedback", "run.turn == 1", hint="check")
    script = [
        api_error(529),
        call("lookup", {"key": "a"}),
        api_error(529),
        call("charge", {"amount": 5}),
        api_error(402),
    ]
    outcome = Driver()(script, Shop(KeyError("a"), TimeoutError()).tools, policy)
    turns = [[f"turn {number}", "retry", "call", "error", "feedback"] for number in (1, 2)]
    assert [entry.label for entry in Timeline(outcome.state).entries()] == ["user", *turns[0], *turns[1], "trip"]
    for output in (dlq("show", outcome.dead_letter_id).output, dlq("report", "-o", "-").output):
        assert "hint: Check the amount." in output
        assert re.search(r"its outcome is unknown([\s|]+|\\n)charge ", output)


def test_an_empty_store_is_no_error(dlq):
    assert dlq.json("export") == []
    assert dlq.json("flush") == {"delivered": 0, "waiting": 0, "errors": []}
    assert dlq.json("redrive", "--dry-run")["letters"] == dlq.json("resolve", "--all")["resolved"] == []
    assert dlq.json("list") == []
    assert "No open letters" in dlq("list").output


def test_export_and_show_give_the_letter_exactly(local, dlq, tmp_path):
    letter, path = awkward_letter(), tmp_path / "letters.jsonl"
    local.put(letter, None)
    dlq("export", "-o", path)
    assert json.loads(path.read_text()) == json.loads(dlq("export").stdout) == dlq.json("show", letter["id"]) == letter
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    later = make_letter()
    local.put(later)
    assert dlq.json("export") == [letter, later]


def test_resolve_leaves_a_running_letter(filled, dlq):
    filled.lease(600).claim(filled.get("new"))
    assert "new is running" in dlq("resolve", "new", "pause", "--note", "refunded by phone", code=1).output
    assert dlq.json("resolve", "--rule", "loop") == {"resolved": ["mail"]}
    assert states(filled) == {"old": "open", "mail": "resolved", "new": "running", "pause": "resolved"}
    assert "refunded by phone" in dlq("show", "pause").output


def test_purge_spares_unfinished_work_unless_told(filled, dlq):
    dlq("resolve", "mail", "new")
    counts = dlq.json("purge", "--older-than", "1h", "--dry-run")
    assert (counts["purged"], counts["kept"], counts["dry_run"]) == (1, 1, True)
    assert len(states(filled)) == 4
    dlq("purge", "--older-than", "1h")
    assert set(states(filled)) == {"old", "new", "pause"}
    dlq("purge", "--older-than", "30d", "--state", "all")
    assert set(states(filled)) == {"new", "pause"}
    dlq("show", "mail", code=1)


def test_the_timeline_puts_decisions_where_they_were_made():
    letter = make_letter(first_message=3)
    letter["messages"][:0] = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello."}]
    letter["decisions"].append({"action": "retry", "rule": "overloaded", "turn": 2, "attempt": 1, "wait": 2})
    letter["decisions"][1]["hint"] = "Try later."
    entries = Timeline(letter).entries()
    assert entries[-2].text == "vendor-down: The vendor is down.\nhint: Try later."
    labels = ["user", "assistant", "user", "turn 1", "assistant", "call", "retry", "error", "trip", "retry"]
    assert [entry.label for entry in entries] == labels
    assert [entry.label for entry in entries if entry.kind == "deciding"] == ["trip"]


def test_the_timeline_shows_a_paused_turn():
    content = [{"type": "tool_use", "id": "toolu_2", "name": "refund", "input": {"cents": 900}}]
    entries = Timeline(make_letter(status="paused", rule="big", pending={"content": content, "calls": []})).entries()
    assert [entry.kind for entry in entries[-3:]] == ["turn", "call", "deciding"]
    assert entries[-2].text == 'refund {"cents": 900}'


def test_terminal_escapes_show_as_text(local, dlq):
    letter = hostile(f"{ESCAPES}\nturn 9")
    local.put(letter, None)
    for arguments in (["show", letter["id"]], ["list"], ["list", "--group-by", "tool"], ["redrive", "--dry-run"]):
        output = dlq(*arguments).output
        assert "\\x1b[2J" in output
        assert not re.search("[\x1b\x07\x9b\r\u202e]|^turn 9", output, re.M)
