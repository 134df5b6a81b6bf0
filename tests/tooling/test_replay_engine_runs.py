"""Replay against what the engine really did, on random scripts."""

import json
import random

import pytest
from pydantic_ai import ToolOutput

from policyloop import Decision, Tool, ToolError
from policyloop.testing import ScriptedModel, api_error, call, reply
from policyloop.tooling.replay.readers import read
from policyloop.tooling.replay.readers.hints import Hints
from policyloop.tooling.replay.replayer import Replayer
from tests.support.proxy import through_proxy
from tests.support.runs import Driver, Shop, engine_for, rule
from tests.support.surfaces import pydantic_agent
from tests.tooling.invoke import policyloop

TOOLS = """
context.tenant = { type = "string" }
prices.claude-sonnet-5-6 = { input_mtok = 3, output_mtok = 15 }
hints.it = "Turn {{ run.turn }}: take care."
retry.locked = { when = 'error.code == "40001"', max_attempts = 3 }
tools.read = { effect = "read", max_result_chars = 80, failed_when = 'has(result.json.error)' }
tools.put = { effect = "idempotent", retry = ["locked", "transient"], breaker = { failures = 1, cooldown = "20s" } }
"""
SETTINGS = [
    "budget.max_turns = 5",
    "budget.max_tool_calls = 7",
    "budget.max_total_tokens = 9000",
    "budget.max_cost_usd = 0.04",
    'budget.max_duration = "20s"',
    'budget.on_exhausted = "trip"',
    'tools.pay.on_unknown = "ask"',
    "tools.pay.max_calls = 2",
    "tools.pay.strict = true",
]
RULES = [
    rule("tool_call", "ask", "call.input.n > 1", id="big", tools=["pay"]),
    rule(
        "tool_call", "feedback", "run.history.exists(c, c.ok && c.tool == 'pay')", id="once", tools=["pay"], hint="it"
    ),
    rule("tool_call", "trip", "call.prior_failures > 1", id="again"),
    rule("tool_call", "feedback", "call.input.absent", id="broken", tools=["put"]),
    rule("tool_error", "trip", "error.status == 403 && context.tenant == 'acme'", id="locked-out"),
    rule("tool_error", "summarize", "error.type == 'KeyError' && run.turn > 2", id="bug"),
    rule("tool_error", "feedback", "error.field == 'n' || error.retry_after > duration('1s')", id="field", hint="it"),
    rule("turn", "warn", "run.turn % 2 == 0", id="even", hint="it"),
    rule("turn", "summarize", "run.cost_usd > 0.05 || run.context_tokens > 2400", id="dear"),
    rule("turn", "trip", "run.elapsed > duration('18s')", id="slow"),
]
FAULTS = [
    ToolError("Down.", status=503),
    ToolError("Slow down.", status=429, retry_after=7),
    ToolError("Locked.", code="40001"),
    ToolError("No.", status=403, hint="Ask someone."),
    ToolError("Bad.", kind="invalid_input", field="n"),
    TimeoutError("Too slow."),
    KeyError("n"),
]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 3, "default": 0}}}
RESULTS = ["same", "same", "same", "x" * 200, {"error": "no"}, [{"type": "text", "text": "blocks"}], None]


def record(seed):
    """The policy, and each state of a conversation that is paused, resumed and chatted with."""
    rng = random.Random(seed)
    text = "\n".join([*rng.sample(SETTINGS, rng.randint(0, 3)), TOOLS, *rng.sample(RULES, rng.randint(0, 5))])
    engine, run = engine_for(text), Driver()

    def tool(name):
        fate = random.Random(f"{seed}{name}")

        def work(n=0):
            if name != "read":  # concurrent calls cannot share a virtual clock
                engine.shared.clock.advance(fate.choice([0, 1, 15]))
            if name == "pay" and fate.random() < 0.04:
                raise KeyboardInterrupt
            if fate.random() < 0.35:
                raise fate.choice(FAULTS)
            return fate.choice(RESULTS)

        return Tool(work, name, input_schema=SCHEMA)

    def model(request):
        names = rng.choices(["read", "put", "pay", "nope"], [8, 4, 4, 1], k=rng.choice([1, 1, 2, 3]))
        calls = [call(name, rng.choice([{}, {"n": 0}, {"n": 0}, {"n": 2}, {"n": 9}])) for name in names]
        steps = [reply(*calls), reply(*calls, stop_reason="max_tokens"), api_error(529), api_error(400), "Done."]
        steps += [reply("No.", stop_reason="refusal"), reply(stop_reason="max_tokens")]
        return rng.choices(steps, [80, 3, 8, len(request["messages"]) > 20, 7, 1, 1])[0]

    def outcome_of(start, *arguments, **options):
        try:
            return start(*arguments, model, tools, engine=engine, context={"tenant": "acme"}, **options)
        except KeyboardInterrupt:
            return run.events[-1].outcome

    tools = [tool(name) for name in ("read", "put", "pay")]
    outcomes = [outcome_of(run)]
    while len(outcomes) < 4 and len((last := outcomes[-1]).messages) < 20:
        if last.status == "completed":
            outcomes.append(outcome_of(run, previous=last.state, messages=[{"role": "user", "content": "More."}]))
        else:
            approvals = {each.id: rng.random() < 0.7 for each in last.pending}
            grant = rng.choice([None, {"max_turns": 3, "max_duration": 40}])
            outcomes.append(outcome_of(run.resume, last.state, approvals=approvals, grant=grant))
    engine.close()
    return engine.policy, [json.loads(json.dumps(outcome.state)) for outcome in outcomes]


def replayed(policy, value):
    return list(Replayer(policy).replay(read(value, Hints([policy]))))


def check(seed):
    policy, letters = record(seed)
    for letter in letters:
        [run] = replayed(policy, letter)
        assert run.decisions == [Decision(**each) for each in letter["decisions"]], f"seed {seed}"
        assert (run.status, run.rule, run.turns_saved) == (letter["status"], letter["rule"], 0), f"seed {seed}"
    return {each["rule"] for letter in letters for each in letter["decisions"]}


def test_the_same_policy_gives_the_same_decisions():
    rules = set().union(*map(check, [*range(100), 172]))  # the last is cancelled just after an approval
    budgets = {f"budget.max_{name}" for name in ("turns", "tool_calls", "total_tokens", "cost_usd", "duration")}
    engine = {"engine.denied", "engine.cancelled", "engine.unknown_write", "tools.breaker", "retry.locked"}
    assert rules >= {"big", "once", "broken", "locked-out", "field", "dear", "slow", *budgets, *engine}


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
