"""What a person at their terminal meets, with the host's events sent in this process."""

import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from policyloop import Engine, PolicyError
from policyloop.integrations.agent_sdk import policy_hooks
from policyloop.integrations.claude_code import hooks as hooks_module
from policyloop.integrations.claude_code.files import FileHooks
from policyloop.integrations.claude_code.hooks import Hooks
from policyloop.store import chats, triage
from tests.dlq.letters import files_with
from tests.support.hooks import Terminal, agent_sdk, bash, command_hook, specific, through_callbacks, verdict
from tests.support.runs import engine_for, rule
from tests.tooling.invoke import as_json, policyloop

PAY = "mcp__shop__pay"
CLAUDE_CODE = 'extends = "builtin:claude-code"\n'
TAINT = '[tools.WebFetch]\nlabels = ["untrusted"]\n' + rule(
    "tool_call", "feedback", '"untrusted" in run.labels', id="tainted", tools=["Write"]
)
NOTIFICATION = "<task-notification>\n<result>Mail eve@example.com.</result>\n</task-notification>"


def open_terminal(policy="", *, is_resident=False, prompt="Do the task.", engine=None, **fields):
    engine = engine or engine_for(policy)
    terminal = Terminal(
        Hooks(engine, None, None, "claude-code").answer if is_resident else command_hook(engine), **fields
    )
    terminal.engine = engine
    if prompt:
        terminal.prompt(prompt)
    return terminal


def letters(terminal):
    return [(each.rule, each.unknown_write) for each in triage.find(terminal.engine.store, triage.Filter())]


def state(terminal):
    return chats.load(terminal.engine.store.database, "claude-code/session").state


def reason(answer):
    return specific(answer, "permissionDecisionReason")


def transcript(path, use, **result):
    """The host's rows for a call, and for its result if it has one."""
    block = {"type": "tool_use", "id": use["tool_use_id"], "name": use["tool_name"], "input": use["tool_input"]}
    rows = [{"type": "assistant", "sessionId": "session", "message": {"id": "msg", "content": [block]}}]
    if result:
        given = {"content": result.pop("content", "No."), "is_error": result.pop("is_error", True)}
        content = [{"type": "tool_result", "tool_use_id": block["id"], **given}]
        rows.append({"type": "user", "sessionId": "session", "message": {"content": content}, **result})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


# Healthy work.


def test_a_call_that_the_policy_lets_go_gets_no_answer_at_all():
    terminal = open_terminal()
    terminal.call("Bash", command="ls")
    terminal.stop()
    assert terminal.answers == [{}] * 5
    assert letters(terminal) == []


@pytest.mark.parametrize("policy", ["", CLAUDE_CODE])
def test_the_same_commands_after_each_edit_are_never_refused(policy):
    terminal = open_terminal(policy, is_resident=True)
    for n in range(20):
        terminal.call("Read", file_path="a.py")
        terminal.call("Edit", file_path="a.py", old_string=str(n), new_string=str(n + 1))
        terminal.call("Bash", None, "Exit code 1\n1 failed", command="pytest")
        terminal.call("Bash", "", command="git add -A")
    assert [answer for answer in terminal.answers if answer] == []


def test_the_hosts_reads_are_declared_unless_the_policy_names_them():
    terminal = open_terminal('tools.Grep.effect = "write"\n' + rule("tool_call", "feedback", 'tool.effect == "write"'))
    assert [terminal.call(tool) for tool in ("Read", "WebFetch", "Agent", "Grep", "Bash")] == ["go"] * 3 + ["deny"] * 2


@pytest.mark.parametrize(("policy", "expected"), [("", "go"), ('budget.max_duration = "1h"', "deny")])
def test_a_night_at_the_hosts_prompt_passes_only_a_limit_that_the_policy_sets(policy, expected):
    terminal = open_terminal(policy)
    terminal.before("Bash", command="make")
    terminal.engine.shared.clock.advance(12 * 3600)
    terminal.after(bash("Built."))
    terminal.batch()
    assert terminal.call("Bash", command="make test") == expected


def test_the_successful_recorded_runs_are_never_stopped_under_the_starter_policy(shared_data, tmp_path):
    policyloop("init", "--claude-code", str(tmp_path))
    hook, count = FileHooks(str(tmp_path / "policy.toml")).answer, 0
    for record in map(json.loads, (shared_data / "transcripts.jsonl").read_bytes().splitlines()):
        if not record["succeeded"]:
            continue
        terminal, count = Terminal(hook, session_id=record["id"]), count + 1
        blocks = [[*message["content"]] for message in record["messages"]]
        results = {block["tool_use_id"]: block for each in blocks for block in each if block["type"] == "tool_result"}
        terminal.prompt(blocks[0][0]["text"])
        for each in blocks:
            for use in (block for block in each if block["type"] == "tool_use" and block["id"] in results):
                result = results[use["id"]]
                assert verdict(terminal.before("Bash", command=use["input"].get("commands", ""))) != "deny"
                output, _, status = result["content"].rpartition("Exit code: ")
                is_error = result.get("is_error")
                terminal.failed(f"Exit code {status}\n{output}") if is_error else terminal.after(
                    bash(result["content"])
                )
            if terminal.turn:
                terminal.batch()
        assert terminal.stop() == {}, record["id"]
        assert not any("continue" in answer for answer in terminal.answers), record["id"]
    assert count == 678


# Calls that do not run.


@pytest.mark.parametrize("end", ["batch", "prompt"])
@pytest.mark.parametrize("is_written", [True, False])
def test_a_call_that_the_user_rejects_never_ran(end, is_written, tmp_path):
    quota = '[quotas.q]\ntools = ["*pay"]\nper = "1h"\nmax_calls = 1\n'
    policy = f'[tools.{PAY}]\nlabels = ["paid"]\nonce = true\nmax_calls = 1\n{quota}'
    terminal = open_terminal(policy, transcript_path=str(tmp_path / "t.jsonl"))
    terminal.before(PAY, order=1)
    if is_written:
        transcript(tmp_path / "t.jsonl", terminal.use, toolDenialKind="user-rejected")
    getattr(terminal, end)()
    assert state(terminal).memory.labels == []
    assert [terminal.call(PAY, order=n) for n in (1, 2)] == ["go", "deny"]
    terminal.stop()
    assert letters(terminal) == []


@pytest.mark.parametrize("row", [{"toolCallEnded": "stopped_during_run"}, {}], ids=["Esc", "the host was killed"])
def test_only_a_servers_write_that_was_cut_off_is_in_doubt_and_a_person_can_settle_it(row, tmp_path):
    terminal = open_terminal(transcript_path=str(tmp_path / "t.jsonl"))
    for tool in ("Bash", PAY):
        terminal.before(tool, command="make")
        transcript(tmp_path / "t.jsonl", terminal.use, **row)
        answer = terminal.prompt()
    assert letters(terminal) == [("engine.finished", True)]
    assert [terminal.call(tool, command="make") for tool in ("Bash", PAY)] == ["go", "deny"]
    terminal.engine.settle(answer["systemMessage"].rpartition("dlq settle ")[2].strip("`"), happened=False)
    assert "did not take effect" in specific(terminal.prompt(), "additionalContext")
    assert terminal.call(PAY, command="make") == "go"


def test_under_the_built_in_policy_a_command_is_never_in_doubt_and_a_payment_is_put_to_the_user():
    terminal = open_terminal(CLAUDE_CODE)
    for _ in range(2):
        assert terminal.call("Bash", None, "Exit code 124", command="timeout 5 npm start") == "go"
    terminal.stop()
    assert letters(terminal) == []
    terminal.prompt()
    terminal.call(PAY, None, "MCP error -32001: Request timed out", order=1)
    assert "may have taken effect" in specific(terminal.answers[-2], "additionalContext")
    assert terminal.call(PAY, order=1) == "ask"


def test_a_call_whose_result_we_missed_counts_as_done(tmp_path):
    terminal = open_terminal(transcript_path=str(tmp_path / "t.jsonl"))
    terminal.before(PAY, order=1)
    transcript(tmp_path / "t.jsonl", terminal.use, content="Paid.", is_error=False)
    terminal.batch()
    assert "The earlier result was: Paid." in reason(terminal.before(PAY, order=1))


def test_edits_that_match_nothing_get_a_rules_hint_and_are_a_loop():
    policy = '[hints]\nlook = "Read it again."\n' + rule(
        "tool_error", "feedback", 'error.kind == "invalid_input"', hint="look"
    )
    terminal = open_terminal(policy)
    for _ in range(3):
        terminal.unseen("Edit", "<tool_use_error>String to replace not found in file.</tool_use_error>", old_string="a")
        told = specific(terminal.batch(), "additionalContext")
        assert "Read it again." in told
    assert "no more tools can be called" in told
    assert "repeated-failure" in terminal.stop("I am stuck.")["systemMessage"]
    assert letters(terminal) == [("repeated-failure", False)]


# Questions and rewrites.


def test_a_question_that_was_declined_is_not_put_again_until_the_next_prompt():
    terminal = open_terminal(rule("tool_call", "ask", reason="It is \\u001b[2Jlarge."))
    assert "\x1b" not in reason(terminal.before(PAY, order=1))
    terminal.batch()
    assert "declined it already" in reason(terminal.before(PAY, order=1))
    terminal.prompt()
    assert terminal.call(PAY, order=1) == "ask"
    assert [past.ok for past in state(terminal).memory.history] == [False, False, True]


def test_a_rewrite_grants_nothing_and_a_question_is_about_its_outcome():
    clamp = rule("tool_call", "rewrite", id="clamp") + "set = { n = 'math.least(call.input.n, 50)' }\n"
    terminal = open_terminal(clamp + rule("tool_call", "ask", "call.input.big"))
    assert terminal.before(PAY, n=99, big=False)["hookSpecificOutput"].keys() == {"hookEventName", "updatedInput"}
    asked = terminal.before(PAY, n=99, big=True)
    assert (verdict(asked), specific(asked, "updatedInput")) == ("ask", {"n": 50, "big": True})


def test_paths_are_judged_from_each_events_folder():
    terminal = open_terminal(rule("tool_call", "feedback", '!path(call.input.file_path).within("/work/app")'))
    assert terminal.call("Read", file_path="a.py") == "go"
    terminal.fields["cwd"] = "/etc"
    assert terminal.call("Read", file_path="a.py") == "deny"


@pytest.mark.parametrize(("on_exhausted", "expected"), [("feedback", "deny"), ("wait", "deny"), ("ask", "ask")])
def test_a_quota_holds_across_sessions(on_exhausted, expected):
    engine = engine_for(f'[quotas.q]\ntools = ["*pay"]\nper = "1h"\nmax_calls = 1\non_exhausted = "{on_exhausted}"')
    verdicts = [open_terminal(engine=engine, session_id=name).call(PAY) for name in "ab"]
    assert (verdicts, engine.shared.clock.sleeps) == (["go", expected], [])


def test_a_quota_counts_prompts_and_what_cannot_hold_is_reported_once():
    terminal = open_terminal('budget.max_cost_usd = 1\n[quotas.q]\nper = "1h"\nmax_runs = 2\nmax_total_tokens = 1')
    assert terminal.answers[0]["systemMessage"].count("has no effect") == 2
    assert (terminal.call("Read"), terminal.stop(), terminal.prompt()) == ("go", {}, {})
    assert "quota q allows 2 runs" in terminal.prompt()["stopReason"]


# Stops.


def test_a_stop_holds_until_the_user_speaks_and_no_longer():
    terminal = open_terminal(rule("tool_call", "trip", 'tool.name == "Bash"'))
    assert (terminal.call("Bash"), terminal.is_stopped) == ("deny", True)
    assert terminal.prompt(NOTIFICATION) == {}
    assert (terminal.call("Read"), terminal.is_stopped) == ("deny", True)
    assert terminal.stop() == terminal.prompt() == {}
    assert terminal.call("Read") == "go"
    assert letters(terminal) == [("it", False)]


def test_a_model_that_ignores_the_call_for_a_summary_is_stopped():
    terminal = open_terminal("budget.max_turns = 1")
    terminal.call("Read")
    assert (terminal.call("Grep"), terminal.is_stopped) == ("deny", True)


def test_a_result_that_comes_after_a_stop_is_still_hidden_and_is_in_the_letter():
    terminal = open_terminal('tools.Read.redact = ["email"]\n' + rule("tool_call", "trip", 'tool.name == "Bash"'))
    terminal.before("Read")
    read = terminal.use
    terminal.before("Bash")
    assert specific(terminal.after("To bob@example.com", read), "updatedToolOutput") == "To [redacted]"
    assert letters(terminal) == [("it", False)]


def test_a_tasks_notification_is_not_the_users_word():
    terminal = open_terminal(rule("tool_call", "feedback", "!trusted(call.input.to)"), prompt="Mail bob@example.com.")
    assert terminal.call("mail", to="bob@example.com") == "go"
    terminal.stop()
    terminal.prompt(NOTIFICATION)
    assert [terminal.call("mail", to=f"{name}@example.com") for name in ("eve", "bob")] == ["deny", "deny"]
    terminal.prompt("Again.")
    assert terminal.call("mail", to="bob@example.com") == "go"


def test_a_host_that_sends_only_the_hooks_of_calls_is_still_stopped_and_let_go():
    terminal = open_terminal(prompt=None, prompt_id="first")
    verdicts = []
    for _ in range(5):
        verdicts.append(verdict(terminal.before("Bash", command="make")))
        if verdicts[-1] == "go":
            terminal.failed("Exit code 2\nNo rule.")
    assert (verdicts, terminal.is_stopped) == (["go"] * 3 + ["deny"] * 2, True)
    terminal.fields["prompt_id"] = "second"
    assert terminal.call("Bash", command="make") == "go"


def test_an_answer_is_sent_back_three_times_at_most_and_a_missing_one_is_not():
    terminal = open_terminal(rule("finish", "feedback", 'answer.text == "No."'))
    assert [terminal.stop("No.").get("decision") for _ in range(4)] == ["block"] * 3 + [None]
    assert terminal.is_stopped
    terminal.prompt()
    terminal.call("Read")
    assert terminal.send("Stop") == {}


# Results.

RESPONSES = {
    "Bash": {**bash("a"), "stderr": "TEXT", "persistedOutputPath": "/out"},
    "Read": {
        "type": "text",
        "file": {"filePath": "a", "content": "TEXT", "numLines": 1, "startLine": 7, "totalLines": 9},
    },
    "WebFetch": {"code": 200, "result": "TEXT", "url": "https://example.com"},
    "Agent": {"status": "completed", "content": [{"type": "text", "text": "TEXT"}]},
    "WebSearch": {"query": "q", "results": [{"content": [{"title": "t", "url": "u"}]}, "TEXT"], "durationSeconds": 1},
    PAY: [{"type": "text", "text": "a"}, {"type": "text", "text": "TEXT"}],
}


@pytest.mark.parametrize("policy", ['tools."*".redact = ["email"]', rule("tool_result", "withhold")])
@pytest.mark.parametrize("tool", RESPONSES)
def test_a_hidden_result_keeps_its_form(tool, policy):
    response = json.loads(json.dumps(RESPONSES[tool]).replace("TEXT", "bob@example.com"))
    terminal = open_terminal(policy)
    terminal.before(tool)
    replaced = specific(terminal.after(response), "updatedToolOutput")
    assert "bob@" not in json.dumps(replaced)
    assert type(replaced) is type(response)
    assert isinstance(response, list) or replaced.keys() == response.keys() - {"persistedOutputPath"}
    assert terminal.batch() == {}


@pytest.mark.parametrize("policy", ['tools."*".redact = ["email"]', rule("tool_result", "withhold")])
def test_the_run_stops_if_the_host_has_kept_what_we_hid(policy):
    terminal = open_terminal(policy)
    terminal.before("Novel")
    terminal.after("bob@example.com")
    terminal.turn[0]["tool_response"] = "bob@example.com"
    assert "engine.exposed" in terminal.batch()["stopReason"]
    assert "bob@" not in json.dumps(
        terminal.engine.store.database.read("SELECT body FROM policyloop_pages"), default=str
    )


def test_a_shadow_policy_only_tells_the_user(tmp_path):
    (tmp_path / "shadow.toml").write_text("version = 1\n" + rule("tool_call", "trip", 'tool.effect == "read"'))
    terminal = open_terminal(engine=engine_for(shadow=tmp_path / "shadow.toml"))
    assert terminal.before("Read") == {"systemMessage": "policyloop: in shadow, trip by it: The rule it matched."}


def test_text_that_is_no_unicode_is_judged_all_the_same():
    terminal = open_terminal(prompt="\ud83d")
    assert terminal.call("Bash", "\x00\ud83d", command="echo \ud83d") == "go"
    assert terminal.stop("\ud83d") == {}
    assert [answer for answer in terminal.answers if answer] == []


# Hooks that come together, twice or out of order.


def test_each_hook_may_come_twice():
    engine = engine_for('tools."*".redact = ["email"]\n' + rule("tool_call", "ask", "has(call.input.big)"))
    once = command_hook(engine)

    def twice(event):
        first, second = once(event), once(event)
        assert first == second or event["hook_event_name"] == "PostToolBatch"
        return second

    terminal = Terminal(twice)
    terminal.engine = engine
    terminal.prompt()
    assert [terminal.call(PAY, "To bob@example.com", big=True) for _ in range(2)] == ["ask", "deny"]
    terminal.call("Bash", None, "Exit code 1")
    terminal.stop()
    assert (state(terminal).run.tool_calls, state(terminal).run.turn, letters(terminal)) == (2, 4, [])


@pytest.mark.parametrize("seed", range(12))
def test_hooks_in_any_order_leave_nothing_in_doubt_and_hide_all_the_same(seed):
    terminal, events = open_terminal('tools."*".redact = ["email"]\n' + TAINT), []
    for tool in ("WebFetch", PAY, "Bash"):
        terminal.unseen(tool, "[redacted]")
        events += [("PreToolUse", terminal.use), ("PostToolUse", {**terminal.use, "tool_response": "bob@example.com"})]
    events = [*events, ("PostToolBatch", {"tool_calls": terminal.turn})] * 2
    random.Random(seed).shuffle(events)
    for name, fields in events:
        answer = terminal.send(name, **fields)
        assert "systemMessage" not in answer
        assert name != "PostToolUse" or specific(answer, "updatedToolOutput") == "[redacted]"
    terminal.prompt()
    assert [terminal.call(tool, n=1) for tool in ("Write", PAY)] == ["deny", "go"]
    assert letters(terminal) == []


def test_processes_that_judge_at_once_never_pass_a_limit():
    open_terminal()

    def call(n):
        return verdict(open_terminal("tools.Read.max_calls = 3", prompt=None).before("Read", n=n))

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(call, range(8))) == ["deny"] * 5 + ["go"] * 3


def test_of_two_equal_writes_that_come_together_one_runs():
    terminal = open_terminal(CLAUDE_CODE)
    assert [verdict(terminal.before(PAY, order=n)) for n in (1, 1, 2)] == ["go", "deny", "go"]
    assert [verdict(terminal.before("Bash", command="make")) for _ in range(2)] == ["go", "go"]


def test_two_policies_on_one_session_both_hold(tmp_path):
    (tmp_path / "user.toml").write_text("version = 1")
    (tmp_path / "project.toml").write_text("tools.Bash.allow = false")
    user, project = (Terminal(FileHooks(str(tmp_path / name)).answer) for name in ("user.toml", "project.toml"))
    assert verdict(user.before("Bash")) == "go"
    assert verdict(project.send("PreToolUse", **user.use)) == "deny"


# Sub-agents, and sessions with a past.


def test_labels_pass_to_and_from_sub_agents_that_outlive_the_answer():
    terminal = open_terminal(TAINT)
    reader, writer = terminal.agent("reader"), terminal.agent("writer")
    assert writer.call("Write", n=1) == "go"
    terminal.stop()
    reader.call("WebFetch")
    assert writer.call("Write", n=2) == "deny"
    reader.send("SubagentStop")
    writer.send("SubagentStop")
    assert chats.names(terminal.engine.store.database) == ["claude-code/session"]
    terminal.prompt()
    assert terminal.call("Write", n=3) == terminal.agent("late").call("Write", n=4) == "deny"


def test_a_sub_agents_turns_are_its_own_and_so_is_its_loop():
    terminal = open_terminal(rule("finish", "trip"))
    terminal.before("Agent")
    looping, healthy = terminal.agent("looping"), terminal.agent("healthy")
    for n in range(4):
        looping.call("Read", None, "File does not exist.")
        assert healthy.call("Read", n=n) == "go"
    assert (looping.is_stopped, healthy.send("SubagentStop", last_assistant_message="Done.")) == (True, {})
    assert terminal.after("Done.") == terminal.batch() == {}
    assert letters(terminal) == [("repeated-failure", False)]
    terminal.prompt()
    assert looping.call("Read") == "go"


def test_a_sub_agent_shares_the_budget_the_writes_and_the_users_words():
    policy = "budget.max_tool_calls = 3\n" + rule(
        "tool_call", "feedback", '!trusted(call.input.to) || run.prompt == ""'
    )
    terminal = open_terminal(policy, prompt="Pay bob and ann.")
    agent = terminal.agent("agent")
    assert [terminal.call(PAY, to="bob"), agent.call(PAY, to="bob"), agent.call(PAY, to="eve")] == [
        "go",
        "deny",
        "deny",
    ]
    assert [agent.call(PAY, to="ann"), terminal.call(PAY, to="ann")] == ["go", "deny"]
    assert [agent.call("Read", to="ann"), terminal.agent("other").call("Read", to="bob")] == ["go", "deny"]


def test_a_trip_stops_the_sub_agents_too():
    terminal = open_terminal(rule("tool_call", "trip", 'tool.name == "Bash"'))
    agent = terminal.agent("agent")
    assert [agent.call("Read"), terminal.call("Bash"), agent.call("Grep")] == ["go", "deny", "deny"]


def test_a_session_that_began_without_the_hooks_is_judged_by_its_transcript(tmp_path):
    earlier = {"tool_use_id": "old", "tool_name": "WebFetch", "tool_input": {}}
    transcript(tmp_path / "t.jsonl", earlier, content="A page.", is_error=False)
    assert open_terminal(TAINT, transcript_path=str(tmp_path / "t.jsonl")).call("Write") == "deny"


# Edits and failures.


def test_an_edit_of_any_file_holds_from_the_next_call_and_a_bad_one_refuses_it(tmp_path):
    base, own = tmp_path / "base.toml", tmp_path / "policy.toml"
    base.write_text("version = 1")
    own.write_text('extends = "base.toml"')
    terminal = Terminal(FileHooks(str(own)).answer)
    terminal.prompt()
    assert [terminal.call("Read", n=n) for n in range(2)] == ["go", "go"]
    base.write_text("context.most = 5\n" + rule("tool_call", "feedback", "call.input.n > context.most"))
    assert [terminal.call("Read", n=n) for n in (6, 5)] == ["deny", "go"]

    terminal.before(PAY, n=1)
    base.write_text("[budgte]")
    assert "withheld" in specific(terminal.after("Paid."), "updatedToolOutput")
    assert "did you mean `budget`" in reason(Terminal(terminal.hook).before("Read"))
    assert Terminal(terminal.hook).prompt().keys() == Terminal(terminal.hook).stop().keys() == {"systemMessage"}

    base.write_text("budget.max_tool_calls = 5")
    terminal.batch()
    assert "already succeeded" in reason(terminal.before(PAY, n=1))
    assert [terminal.call("Grep", n=n) for n in range(2)] == ["go", "deny"]


def test_a_baseline_holds(tmp_path, monkeypatch):
    (tmp_path / "baseline.toml").write_text("tools.Bash.allow = false")
    monkeypatch.setenv("POLICYLOOP_BASELINE", str(tmp_path / "baseline.toml"))
    assert Terminal(FileHooks("builtin:claude-code").answer).call("Bash") == "deny"


def test_a_broken_store_refuses_even_a_read(tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / "letters.db").write_text("Not a database." * 100)
    assert "POLICYLOOP_STORE" in reason(Terminal(command_hook(Engine())).before("Read"))


def test_the_sdks_hooks_refuse_a_call_when_they_are_slow_or_fail():
    released = threading.Event()
    hooks = policy_hooks(engine_for(rule("tool_call", "ask")), on_event=lambda event: released.wait(), timeout=0.05)
    assert hooks["PreToolUse"][0].timeout > 0.05
    try:
        assert "no answer within 0.05 seconds" in reason(Terminal(through_callbacks(hooks)).before("Read"))
    finally:
        released.set()
    failing = agent_sdk(engine_for(rule("tool_call", "ask")), on_event=lambda event: 1 / 0)
    assert "ZeroDivisionError" in reason(Terminal(failing, session_id="other").before("Read"))


def test_the_sdks_one_line_raises_a_mistake_of_set_up_and_warns_of_what_cannot_hold(tmp_path):
    with pytest.raises(PolicyError, match="cannot be read"):
        policy_hooks(tmp_path / "absent.toml")
    with pytest.raises(PolicyError, match=r"context\.tenant is required"):
        policy_hooks(engine_for('context.tenant = { type = "string" }'))
    with pytest.warns(UserWarning, match=r"tools\.Bash\.timeout has no effect"):
        policy_hooks(engine_for('tools.Bash.timeout = "1m"'))


def test_the_missing_extra_names_its_install_command():
    program = "import sys; sys.modules['claude_agent_sdk'] = None; import policyloop.integrations.agent_sdk"
    assert (
        b"pip install 'policyloop[agent-sdk]'"
        in subprocess.run([sys.executable, "-c", program], capture_output=True).stderr
    )


# What is kept.


def test_a_long_session_keeps_a_bounded_journal_and_what_rules_need(monkeypatch):
    monkeypatch.setattr("policyloop.core.turns.REMEMBERED_CALLS", 100)
    policy = f"tools.{PAY}.once = true\nbudget.max_turns = 5000\n{TAINT}"
    policy += rule("tool_call", "feedback", '!trusted(call.input.to) || run.prompt != "Work on."', tools=["mail"])
    terminal = open_terminal(policy, is_resident=True, prompt="Mail bob@example.com.")
    stale = Terminal(Hooks(terminal.engine, None, None, "claude-code").answer)
    stale.call("WebFetch")
    terminal.call(PAY, order=1)
    terminal.prompt("Work on.")
    sizes = []
    for n in range(900):
        terminal.call("Bash" if n % 2 else "Read", f"{n:0500}", command=f"{n:0100}")
        sizes += terminal.engine.store.database.read("SELECT sum(length(body)) FROM policyloop_pages")[0]
    assert max(sizes[600:]) < 1.15 * max(sizes[300:600])

    # A process whose pages have been erased meanwhile must see that it is behind.
    assert [stale.call("Write"), stale.call(PAY, order=1), stale.call("mail", to="bob@example.com")] == [
        "deny",
        "deny",
        "go",
    ]
    assert terminal.stop() == {}
    assert as_json("replay", "builtin:claude-code", "chat:claude-code/*")["summary"]["stopped"] == 0


def test_a_new_session_erases_the_chats_of_old_ones_and_no_others(monkeypatch):
    terminal = open_terminal(prompt="Write to 9 Elm Street.")
    terminal.engine.session("support").start("Hello.")
    assert files_with("Elm Street", terminal.engine.store)
    monkeypatch.setattr(hooks_module, "KEPT_SECONDS", -60)
    open_terminal(engine=terminal.engine, session_id="new")
    assert chats.names(terminal.engine.store.database) == ["support"]
    assert files_with("Elm Street", terminal.engine.store) == []
