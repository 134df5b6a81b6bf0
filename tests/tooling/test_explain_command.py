import json

import pytest

from policyloop import Tool
from policyloop.testing import call
from tests.support.runs import Driver, rule
from tests.tooling.invoke import SUPPORT, as_json, policyloop, write


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_setting_has_the_file_and_line_that_it_came_from():
    write("base.toml", 'version = 1\n[tools."get_*"]\neffect = "read"\ntimeout = "1s"')
    write("p.toml", 'version = 1\nextends = "base.toml"\ntools.get_order.timeout = "5s"')
    report = as_json("explain", "p.toml", "--tool", "get_order")
    settings = {each["name"]: (each["value"], each["file"], each["line"]) for each in report["settings"]}
    assert settings["effect"] == ("read", "base.toml", 3)
    assert settings["timeout"] == ("5s", "p.toml", 3)
    assert settings["retry"][:2] == (["transient", "rate_limited"], "builtin:default")
    assert [each["rule"] for each in report["rules"]][:3] == [
        "retry.transient",
        "retry.rate_limited",
        "repeated-failure",
    ]
    assert "base.toml:3" in policyloop("explain", "p.toml", "--tool", "get_order").output


def test_an_event_shows_each_rule_once_with_its_values():
    rules = rule("tool_call", "trip", "call.input.note != null", id="noted") + rule("tool_call", "ask", "run.turn > 2")
    write("p.toml", f"version = 1\n{rules}")
    assert policyloop("explain", "p.toml", "--tool", "pay", "--input", '{"note": null}').output.splitlines() == [
        "turn 1, on tool_call pay call_1",
        "  no match    noted (trip)  p.toml:2",
        "      call.input.note != null is false",
        "      call.input.note is null",
        "  no match    it (ask)  p.toml:7",
        "      run.turn > 2 is false",
        "      run.turn is 1",
        "=> continue: no rule or limit steps in.",
    ]
    assert as_json("explain", "p.toml", "--on", "tool_call", "--tool", "pay")["tried"][0]["result"] == "error"


@pytest.mark.parametrize(
    ("options", "decider"),
    [
        (["--tool", "lookup_order", "--error", '{"status": 503}'], "retry.transient"),
        (["--tool", "lookup_order", "--error", '{"status": 503}', "--attempt", "4"], "engine.feedback"),
        (["--run", '{"cost_usd": 0.2}'], "free-tier-cap"),
        (["--run", '{"cost_usd": 0.2}', "--context", "tier=pro"], ""),
        (["--repeats", '{"failures": 3}'], "repeated-failure"),
    ],
)
def test_the_options_imply_the_event(options, decider):
    assert as_json("explain", SUPPORT, *options)["rule"] == decider


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "give one of"),
        (["--input", "{}"], "has no `tool`"),
        (["--tool", "a", "--input", "{"], "not JSON"),
        (["--tool", "a", "--error", '{"staus": 1}'], "did you mean `status`?"),
        (["--run", '{"turn": null}'], "no null"),
        (["absent.json"], "does not exist"),
    ],
)
def test_wrong_usage_names_its_cause(options, message):
    result = policyloop("explain", SUPPORT, *options)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_stored_run_shows_the_values_of_each_turn():
    outcome = Driver()([call("pay")] * 9, [Tool(lambda: 1 / 0, "pay")])
    [run] = as_json("explain", "builtin:default", outcome.dead_letter_id)["runs"]
    tried = [each for each in run["tried"] if each["rule"] == "repeated-failure"]
    seen = [(each["result"], each["values"]["repeats.failures"]) for each in tried]
    assert seen == [("no match", 1), ("no match", 2), ("matched", 3)]

    write("p.toml", "version = 1\n" + rule("tool_error", "trip", "error.status == 500"))
    output = policyloop("explain", "p.toml", write("h.json", json.dumps(outcome.messages)), "--turn", "2").output
    assert "not judged  it (trip)" in output
    assert "error.status is unknown" in output
    assert "turn 1" not in output
    assert "reaches turn 3" in policyloop("explain", "p.toml", "h.json", "--turn", "9").output


def test_a_decision_follows_the_rules_that_led_to_it():
    outcome = Driver()([[call("pay"), call("read")], "Done."], [Tool(lambda: "ok", name) for name in ("pay", "read")])
    write("p.toml", rule("tool_call", "feedback", "tool.name == 'pay'"))
    lines = policyloop("explain", "p.toml", write("h.json", json.dumps(outcome.state))).output.splitlines()
    starts = ["turn 1, on tool_call pay", "=> turn 1: feedback pay", "turn 1, on tool_call read", "turn 1, on turn"]
    unindented = [line for line in lines[1:] if line[0] != " "]
    assert [line[: len(start)] for line, start in zip(unindented, starts, strict=False)] == starts


EVERY_ACTION = (
    'tools.poll.polling = true\nhints.it = "Say more."\n'
    + rule("tool_call", "rewrite", "trusted(call.input.n)", id="clamp")
    + "set.n = '1'\n"
    + rule("tool_call", "trip", "now.getFullYear() < 2000", id="trial", mode="shadow")
    + rule("tool_result", "label", "result.text.contains('x')", id="mark", labels=["web"])
    + rule("finish", "feedback", "size(answer.text) < 9", id="short", hint="it")
)


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        (["--tool", "a"], ["  clamp (rewrite)  p.toml:3", "      sets n = 1", "  trial (trip, in shadow)  p.toml:9"]),
        (["--tool", "a"], ["On tool_result, in this order", "  mark (label web)  p.toml:15", "On finish, in this"]),
        (["--tool", "get_a"], ["  No effect is declared, and by its name it is likely a read"]),
        (["--tool", "poll"], ['  on_repeat = "allow"']),
        (["--tool", "a", "--input", '{"n": 7}', "--system", "Use 7."], ['The input becomes {"n": 1}']),
        (
            ["--tool", "a", "--input", '{"n": 7}', "--now", "1999-01-01T00:00:00Z"],
            ['      now is "1999-01-01T00:00:00+00:00"', "=> turn 1: trip a [trial] (in shadow)", "=> continue"],
        ),
        (["--tool", "a", "--result", "xyz"], ['      result.text is "xyz"', "The chat's labels are: web."]),
        (["--answer", "Done."], ["turn 1, on finish", "=> turn 1: feedback [short]", "  Say more."]),
    ],
)
def test_every_event_and_action_is_explained(options, lines):
    shown = policyloop("explain", write("p.toml", EVERY_ACTION), *options).output.splitlines()
    assert [line for line in lines if not any(each.startswith(line) for each in shown)] == []


@pytest.mark.parametrize(
    ("options", "starts"),
    [
        (["--run", '{"turn": 1}'], []),
        (["--run", '{"cost_usd": 0.2}'], ["This run has reached a limit"]),
        (["--repeats", '{"failures": 2}'], ["The same call has now failed"]),
    ],
)
def test_after_a_turn_the_model_is_told_only_what_the_policy_says(options, starts):
    _, *told = policyloop("explain", SUPPORT, *options).stdout.split("The model is told:\n  ")
    assert len(told) == len(starts)
    assert all(map(str.startswith, told, starts))
