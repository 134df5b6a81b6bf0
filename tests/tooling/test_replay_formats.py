"""Replays of what other programs recorded. The real program's own transcripts are in `test_claude_code_program.py`."""

import json

import pytest

from tests.support.runs import rule
from tests.tooling.invoke import SAVED, as_json, policyloop, write


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


def decided(policy, name):
    runs = as_json("replay", write("p.toml", f"version = 1\n{policy}"), name)["runs"]
    return [[f"{each['action']} {each['rule']}" for each in run["decisions"]] for run in runs]


def test_no_successful_run_of_the_airline_agent_is_stopped(shared_data):
    path = str(shared_data / "openai-runs.jsonl")
    assert (
        "Replayed 1,341 runs in 200 chats: 2,454 turns, 1,164 calls."
        in policyloop("replay", "builtin:default", path).output
    )
    summary = as_json("replay", "builtin:default", path, "--where", "succeeded=true")["summary"]
    assert (summary["chats"], summary["stopped"], summary["unreadable"]) == (84, 0, 0)


def asks(call_id, arguments):
    call = {"id": call_id, "type": "function", "function": {"name": "pay", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def test_openais_parts_errors_schemas_and_older_form_are_read():
    messages = [
        {"role": "developer", "content": "Pay 7 or 8."},
        {
            "role": "user",
            "content": [{"type": "text", "text": "Go."}, {"type": "image_url", "image_url": {"url": "x"}}],
        },
        *(asks("a", '{"n": 7}'), {"role": "tool", "tool_call_id": "a", "content": "Error: no card"}),
        *(asks("b", '{"n": '), {"role": "tool", "tool_call_id": "b", "content": "Bad JSON."}),
        *(asks("c", '{"n": 9}'), {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "Paid."}]}),
        {"role": "assistant", "content": None, "function_call": {"name": "pay", "arguments": '{"n": 8}'}},
        {"role": "function", "name": "pay", "content": "Paid."},
        *(asks("d", "{}"), {"role": "tool", "tool_call_id": "d", "content": "Paid."}),
        {"role": "assistant", "content": "Done."},
    ]
    tools = [{"type": "function", "function": {"name": "pay", "parameters": {"type": "object", "required": ["n"]}}}]
    name = write("h.json", lines({"messages": messages, "tools": tools}))
    fed = "feedback engine.feedback"
    assert decided(rule("tool_call", "feedback", "!trusted(call.input.n)"), name) == [
        [fed, fed, "feedback it", fed, "complete model.end_turn"]
    ]


def test_a_format_that_cannot_be_read_is_named_once():
    result = policyloop("replay", "builtin:default", write("h.jsonl", lines(*[{"contents": []}] * 500)))
    assert (result.exit_code, result.output.count("neither a letter nor a history")) == (1, 1)
    assert "holds for 499 more" in result.output


def row(kind, content, message_id=None, **fields):
    message = {"role": kind, "content": content, "id": message_id}
    return {"type": kind, "sessionId": "s", "cwd": "/work/app", "message": message, **fields}


def use(call_id, tool, message_id, **input):
    return row("assistant", [{"type": "tool_use", "id": call_id, "name": tool, "input": input}], message_id)


def result(call_id, text="Fine.", is_error=False, **fields):
    return row(
        "user", [{"type": "tool_result", "tool_use_id": call_id, "content": text, "is_error": is_error}], **fields
    )


TRANSCRIPT = lines(
    {"type": "summary", "summary": "Work", "leafUuid": "u"},
    row("user", "Look around."),
    row("assistant", [{"type": "thinking", "thinking": "", "signature": "x"}], "m1"),
    *(use("a", "Read", "m1", file_path="a.py"), result("a"), use("b", "Read", "m1", file_path="../b.py"), result("b")),
    row("user", "A sub-agent's task.", isSidechain=True),
    row("assistant", "Its report.", "m9", isSidechain=True),
    *(use("c", "Read", "m2", file_path="a.py"), result("c")),
    use("d", "Bash", "m3", command="make"),
    result("d", "The user doesn't want to proceed with this tool use.", True),
    row("user", [{"type": "text", "text": "[Request interrupted by user for tool use]"}]),
    {"type": "system", "subtype": "compact_boundary", "sessionId": "s"},
    row("user", "A summary, which says make.", isCompactSummary=True),
    row("user", "Do it after all."),
    *(use("e", "Bash", "m4", command="make"), result("e")),
    row("assistant", "Done.", "m5"),
)


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_transcript_is_replayed_as_the_hooks_would_have_heard_it(saved):
    outside = rule("tool_call", "feedback", '!path(call.input.file_path).within("/work/app")', id="out", tools=["Read"])
    told = rule("tool_call", "ask", "!trusted(call.input.command)", tools=["Bash"])
    name = write("session.jsonl", saved(TRANSCRIPT))
    assert decided(outside + told, name) == [
        ["feedback out", "ask it", "feedback engine.denied", "complete engine.finished"],
        ["ask it", "complete model.end_turn"],
        ["complete engine.finished"],
    ]
    assert "Replayed 3 runs in 2 chats: 5 turns, 5 calls." in policyloop("replay", "p.toml", name).output


def test_a_damaged_row_is_named_and_the_rest_is_replayed():
    name = write("session.jsonl", TRANSCRIPT + lines({"type": "assistant", "sessionId": "s"}) + '{"type": "us')
    result = policyloop("replay", "builtin:default", name)
    assert "is a damaged row of a Claude Code transcript" in result.output
    assert (result.exit_code, "Replayed 3 runs" in result.output) == (1, True)
