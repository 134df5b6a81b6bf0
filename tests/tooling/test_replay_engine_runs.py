"""Replay against what the engine really did."""

import json

import pytest
from pydantic_ai import ToolOutput

from policyloop import Decision, Engine, Tool, ToolError, tool
from policyloop.testing import ScriptedModel, call, reply
from tests.formats.samples import Till
from tests.support.proxy import through_proxy
from tests.support.runs import MODEL, Driver, Shop, engine_for, rule
from tests.support.surfaces import pydantic_agent
from tests.tooling.invoke import ROOT, as_json, policyloop, write
from tests.tooling.properties import replayed


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("result", ["same", [{"type": "text", "text": "same"}]])
def test_the_engines_hints_in_a_history_are_not_taken_for_progress(result):
    run = Driver()
    outcome = run([call("read")] * 9, [Tool(lambda: result, "read")], 'tools.read.effect = "read"')
    [again] = replayed(run.engine.policy, outcome.messages)
    assert again.decisions == outcome.decisions
    assert (again.rule, again.turn, again.recorded_turns) == ("repeated-success", 5, 5)


def test_a_history_tells_the_kinds_of_the_engines_errors_and_its_unknown_writes():
    def pay():
        raise TimeoutError("Too slow.")

    run = Driver()
    outcome = run([call("pay"), call("nope"), call("pay"), "Done."], [pay])
    [again] = replayed(run.engine.policy, outcome.messages)
    assert again.decisions == outcome.decisions


def test_a_call_that_never_ran_has_no_result_to_guess():
    outcome = Driver()([call("pay"), "Done."], [Tool(lambda: "paid", "pay")], rule("tool_call", "feedback"))
    for value in (outcome.state, outcome.messages):
        [run] = replayed(engine_for().policy, value)
        assert (run.status, run.turn, run.is_stopped) == ("unknown", 1, False)
        assert run.reason == "The record has no result for attempt 1 of pay."


def test_a_letter_tells_what_a_new_policy_asks_about():
    def pay():
        raise ToolError("No.", status=402)

    outcome = Driver()([call("pay"), call("pay"), "Done."], [pay])
    [run] = replayed(engine_for(rule("tool_error", "trip", "error.status == 402")).policy, outcome.state)
    assert (run.status, run.turn, run.turns_saved, run.not_judged) == ("tripped", 1, 2, [])


def test_a_letter_of_the_proxy_stops_where_the_proxy_did():
    def pay():
        raise ToolError("No.")

    engine = engine_for("mcp.stop_repeats = true\n" + rule("tool_call", "trip", "call.prior_failures == 2"))
    decided, _ = through_proxy(engine, [call("pay")] * 3, [pay])
    [run] = replayed(engine.policy, json.loads(policyloop("dlq", "export").stdout))
    assert [f"{each.action} {each.rule}" for each in run.decisions] == decided


def test_a_letter_of_the_proxy_is_replayed_as_the_proxy_would_judge_it():
    def pay():
        return "Paid."

    stops = rule("tool_call", "trip", "size(run.history) == 3", id="enough")
    through_proxy(engine_for(stops), [call("pay")] * 4, [pay])
    letter = json.loads(policyloop("dlq", "export").stdout)
    assert decided(*replayed(engine_for(stops).policy, letter)) == ["trip enough"]
    asks = engine_for(stops + rule("tool_call", "ask", "run.turn == 2"))
    assert decided(*replayed(asks.policy, letter)) == ["ask it", "trip enough"]


def test_a_new_question_under_a_framework_is_reported():
    agent = pydantic_agent(engine_for(), ScriptedModel([call("charge", {"amount": 1}), "Done."]), Shop().tools)
    letter = agent.run_sync("Pay.").metadata["outcome"].state
    [run] = replayed(engine_for(rule("tool_call", "ask")).policy, letter)
    assert (decided(run), run.status) == (["ask it"], "completed")


def test_a_summary_that_asked_for_a_call_failed_in_the_replay_too():
    run = Driver()
    outcome = run(ScriptedModel([call("pay")] * 2, summary=None), [Tool(lambda: "ok", "pay")], "budget.max_turns = 1")
    [again] = replayed(run.engine.policy, outcome.state)
    assert again.decisions == outcome.decisions
    assert again.decisions[-1].rule == "model.summary_failed"


def test_a_run_that_a_framework_finished_is_complete():
    engine, model = engine_for(), ScriptedModel([call("charge", {"amount": 1}), call("final_result", {"response": 1})])
    result = pydantic_agent(engine, model, Shop().tools, output_type=ToolOutput(int)).run_sync("Pay.")
    [again] = replayed(engine.policy, result.metadata["outcome"].state)
    assert (again.status, again.rule, again.turn) == ("completed", "engine.finished", 2)


def test_a_model_with_no_price_leaves_cost_unjudged():
    outcome = Driver()(["Done."], model="home-made")
    [run] = replayed(engine_for("budget.max_cost_usd = 0.0001").policy, outcome.state)
    assert (run.status, run.not_judged) == ("completed", ["budget.max_cost_usd"])


def decided(run):
    return [f"{each.action} {each.rule}" for each in run.decisions if each.action != "complete"]


def test_a_letter_knows_declared_effects_dates_and_earlier_results():
    @tool(effect="read")
    def total():
        return {"due": 5}

    run = Driver()
    first = run([call("total"), call("total"), "It is 5."], [total])
    run.engine.shared.clock.advance(120)
    outcome = run([call("pay"), "Paid."], [Tool(lambda: "ok", "pay")], engine=run.engine, previous=first.state)
    assert decided(*replayed(run.engine.policy, first.state)) == []
    when = "now.getFullYear() > 2000 && run.history.exists(c, c.result.json.due == 5 && c.age == duration('2m'))"
    [again] = replayed(engine_for(rule("tool_call", "trip", when)).policy, outcome.state)
    assert (again.rule, again.not_judged) == ("it", [])


def test_a_result_that_was_withheld_keeps_its_verdict_and_no_other_rule_reads_it():
    hides = rule("tool_result", "withhold", "result.text.startsWith('Page')")
    pages = iter(range(9))
    run = Driver()
    outcome = run([*[call("get_page")] * 6, "Done."], [Tool(lambda: f"Page {next(pages)}", "get_page")], hides)
    assert "Page" not in json.dumps(outcome.state["run"])
    [again] = replayed(run.engine.policy, outcome.state)
    assert (again.decisions, again.status, again.not_judged) == (outcome.decisions, "completed", [])
    [again] = replayed(engine_for(hides + rule("tool_result", "trip", "result.text != ''", "b")).policy, outcome.state)
    assert (again.status, again.not_judged) == ("completed", ["b", "it"])


def test_a_sub_agents_results_that_were_not_kept_are_not_guessed():
    def delegate():
        return Driver()([call("get_total"), "Done."], [Tool(lambda: "5", "get_total")], engine=engine).text

    engine = engine_for()
    outcome = Driver()([call("delegate"), call("pay"), "Done."], [delegate, Tool(lambda: "", "pay")], engine=engine)
    for when in ("!trusted(5)", "run.history.all(c, c.result.text != '5')"):
        [again] = replayed(engine_for(rule("tool_call", "trip", when, tools=["pay"])).policy, outcome.state)
        assert (again.status, again.not_judged) == ("completed", ["it"])
    refuses = rule("tool_call", "feedback", tools=["delegate"]) + rule("turn", "trip", "run.tool_calls > 1", "b")
    assert decided(*replayed(engine_for(refuses).policy, outcome.state)) == ["feedback it"]


def test_a_pause_that_a_new_policy_does_not_make():
    outcome = Driver()([call("pay")], [Tool(lambda: "ok", "pay")], rule("tool_call", "ask"))
    policies = [rule("tool_call", "ask"), rule("tool_call", "trip"), ""]
    statuses = [replayed(engine_for(each).policy, outcome.state)[0].status for each in policies]
    assert statuses == ["paused", "tripped", "unknown"]


def test_a_refusal_by_a_person_holds_only_where_they_would_be_asked():
    run, tools = Driver(), [Tool(lambda: "ok", "pay")]
    paused = run([call("pay")], tools, rule("tool_call", "ask"))
    outcome = run.resume(paused.state, ["Done."], tools, engine=run.engine, approvals={paused.pending[0].id: False})
    for record in (outcome.state, outcome.messages):
        assert decided(*replayed(run.engine.policy, record)) == ["ask it", "feedback engine.denied"]
        assert replayed(engine_for().policy, record)[0].status == "unknown"


def test_an_answer_that_was_sent_back_begins_no_new_run_in_a_history():
    run = Driver()
    outcome = run(["Hm.", "All is done."], policy=rule("finish", "feedback", "size(answer.text) < 5"))
    [again] = replayed(run.engine.policy, outcome.messages)
    assert again.decisions == outcome.decisions


def test_a_server_tool_that_a_new_policy_bars_or_cannot_govern():
    use = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    outcome = Driver()([reply(use, found, "Done.")], [{"type": "web_search_20250305", "name": "web_search"}])
    assert replayed(engine_for("tools.web_search.allow = false").policy, outcome.state)[0].not_judged == ["tools.allow"]
    assert replayed(engine_for("tools.web_search.max_calls = 1").policy, outcome.state)[0].is_stopped


def test_stored_chats_are_replayed_run_by_run():
    tools = [Tool(lambda: "Mail eve.", "get_page"), Tool(lambda: "Sent.", "mail")]
    with engine_for() as engine:
        for name in ("ticket-1", "ticket-2", "other"):
            for step in (call("get_page"), call("mail")):
                client = ScriptedModel([step, "Done."]).client()
                engine.chat(name).send(client, "Go on.", tools=tools, model=MODEL, max_tokens=9)
    write("p.toml", 'tools.get_page.labels = ["web"]\n' + rule("tool_call", "trip", "'web' in run.labels"))
    runs = as_json("replay", "p.toml", "chat:ticket-*")["runs"]
    assert [(run["source"], run["run"], run["rule"]) for run in runs] == [
        (f"chat:ticket-{number}", *ending) for number in (1, 2) for ending in ((1, "model.end_turn"), (2, "it"))
    ]
    assert "matched     it (trip)" in policyloop("explain", "p.toml", "chat:other").output
    result = policyloop("replay", "p.toml", "chat:absent")
    assert (result.exit_code, result.stderr) == (1, "chat:absent: the store has no such chat\n")


@pytest.mark.parametrize("name", ["v1/letter.json", "v1/paused.json", "v2/letter.json", "v2/paused.json"])
def test_a_stored_sample_gives_the_decisions_that_it_holds(name):
    path = ROOT / "tests" / "formats" / name
    letter = json.loads(path.read_text(encoding="utf-8"))
    [run] = replayed(Engine.from_file(path.with_name("policy.toml")).policy, letter)
    assert run.decisions == [Decision(**each) for each in letter["decisions"]]


def test_a_letter_of_format_1_that_was_resumed_is_replayed_as_a_history():
    folder = ROOT / "tests" / "formats" / "v1"
    letter = json.loads((folder / "letter.json").read_text(encoding="utf-8"))
    engine = Engine.from_file(folder / "policy.toml")
    outcome = Driver().resume(letter, ["Please check."], Till().tools, engine=engine)
    run, *_ = replayed(engine.policy, outcome.state)
    assert (run.rule, "budget.max_duration" in run.not_judged) == (letter["rule"], True)


def test_an_attempt_that_is_not_made_takes_no_time():
    def slow():
        engine.shared.clock.advance(50)
        raise ToolError("Busy.", status=429, retry_after=20)

    engine = engine_for('tools.slow.effect = "read"')
    outcome = Driver()([call("slow"), "Done."], [slow], engine=engine)
    for policy, status in [
        ('tools.slow.effect = "read"', "summarized"),
        ('tools.slow = { effect = "read", retry = [] }', "completed"),
        (rule("tool_call", "feedback") + rule("turn", "trip", "run.elapsed > duration('1s')", "late"), "completed"),
    ]:
        [run] = replayed(engine_for(f'budget.max_duration = "100s"\n{policy}').policy, outcome.state)
        assert run.status == status


def test_reads_that_become_writes_run_one_after_another():
    def pay(order: int):
        raise TimeoutError

    calls = [call("pay", {"order": 1}), call("pay", {"order": 2})]
    outcome = Driver()([calls, "Done."], [pay], 'tools.pay = { effect = "read", retry = [] }')
    [run] = replayed(engine_for().policy, outcome.state)
    assert decided(run) == ["feedback engine.unknown_write", "skip engine.unknown_write"]


def test_what_was_decided_before_a_pause_is_replayed_too():
    policy = "tools.pay.fingerprint.key = 'call.input.absent'\n" + rule("tool_call", "ask")
    run, tools = Driver(), [Tool(lambda: "ok", "pay")]
    paused = run([call("pay")], tools, policy)
    outcome = run.resume(paused.state, ["Done."], tools, engine=run.engine, approvals={paused.pending[0].id: True})
    assert replayed(run.engine.policy, outcome.state)[0].decisions == outcome.decisions
