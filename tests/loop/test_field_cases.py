"""Failures that users of other agent loops reported. The numbers are those of the design's list of field cases."""

import asyncio
import itertools
import json
import subprocess
import sys
import textwrap
import threading
import time

import pytest
from pydantic import BaseModel

from policyloop import CallContext, Engine, Tool, ToolError, events
from policyloop.core.call import MAY_HAVE_LANDED
from policyloop.store.triage import Filter, find
from policyloop.testing import ScriptedModel, api_error, call, cut, reply, stream_error, thinking
from tests.support.runs import MODEL, READS, TASK, Driver, Shop, assert_sendable, decided, engine_for, results, said

CHARGE, LOOKUP = call("charge", {"amount": 1200}), call("lookup", {"key": "a"})


def lookups(count):
    return [call("lookup", {"key": str(number)}) for number in range(count)]


@pytest.fixture
def gate():
    """What a hung tool waits on, opened when the test ends."""
    event = threading.Event()
    yield event
    event.set()


def assert_hinted_then_stopped(outcome, rule):
    actions = decided(outcome)
    assert actions.index(("warn", f"{rule}-hint")) < actions.index(("summarize", rule))
    assert outcome.status == "summarized"
    assert outcome.dead_letter_id


def test_01_a_failing_command_is_repeated(run):
    outcome = run([CHARGE] * 300, Shop(*[RuntimeError("no such package")] * 300).tools)
    assert_hinted_then_stopped(outcome, "repeated-failure")
    assert len(run.requests) == 4
    assert "failed in 2 turns" in said(outcome)[1]


@pytest.mark.parametrize("policy", ["", READS])
def test_02_a_search_returns_the_same_junk(run, policy):
    assert_hinted_then_stopped(run([LOOKUP] * 300, Shop().tools, policy), "repeated-success")
    assert len(run.requests) == 6


def test_03_an_invalid_call_is_repeated(run):
    shop = Shop()
    assert_hinted_then_stopped(run([call("charge", {"amount": "all"})] * 85, shop.tools), "repeated-failure")
    assert (len(run.requests), shop.charges) == (4, [])


@pytest.mark.parametrize("length", [2, 3, 7])
def test_04_a_cycle_with_nothing_new(run, length):
    assert_hinted_then_stopped(run(lookups(length) * 50, Shop().tools), "repeated-success")


def test_05_polling_is_ended_only_by_the_budget(run):
    outcome = run([LOOKUP] * 99, Shop().tools, "budget.max_turns = 20\n[tools.lookup]\npolling = true")
    assert decided(outcome) == [("summarize", "budget.max_turns")]


def test_06_a_growing_log_is_progress(run):
    lines = itertools.count(1)
    outcome = run([*[call("log")] * 20, "Built."], [Tool(lambda: "line\n" * next(lines), "log")], READS)
    assert decided(outcome) == [("complete", "model.end_turn")]


def test_07_test_edit_test(run):
    def pytest_():
        raise RuntimeError("1 failed")

    script = [step for number in range(5) for step in (call("pytest_"), call("charge", {"amount": number}))]
    outcome = run([*script, "Fixed."], [pytest_, Shop().charge])
    assert outcome.status == "completed"
    assert "warn" not in dict(decided(outcome))


def test_08_three_steps_for_each_of_25_files(run):
    tools = [Tool(lambda path: "ok", name) for name in ("search", "move", "edit")]
    script = [call(tool.name, {"path": f"{number}.py"}) for number in range(25) for tool in tools]
    assert decided(run([*script, "Done."], tools)) == [("complete", "model.end_turn")]


def test_09_not_found_leaves_the_breaker_closed(run):
    shop = Shop(*[ToolError("no such key", kind="not_found")] * 3)
    outcome = run([*lookups(4), "Found."], shop.tools, READS + 'breaker = { failures = 2, cooldown = "1m" }')
    assert said(outcome)[-1] == "value of 3"


def cancelled_in_a_write(script):
    """The letter of a run that is cancelled while `charge` runs."""
    engine, heard = engine_for(), []

    async def main():
        began = asyncio.Event()

        async def charge(amount: int):
            began.set()
            await asyncio.Event().wait()

        options = {"tools": [charge, Shop().lookup], "on_event": heard.append, "model": MODEL, "max_tokens": 9}
        task = asyncio.create_task(engine.arun(ScriptedModel(script).async_client(), messages=TASK, **options))
        await began.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert isinstance(heard[-1], events.Finished)
    return engine.store.get(heard[-1].outcome.dead_letter_id)


def test_10_cancelled_while_a_tool_runs(run):
    letter = cancelled_in_a_write([CHARGE])
    assert letter["rule"] == "engine.cancelled"
    assert_sendable(letter["messages"])
    assert run(["Hello."], previous=letter, messages=[{"role": "user", "content": "Still there?"}]).text == "Hello."


@pytest.mark.parametrize("after", [[], [{"role": "user", "content": "Well?"}]])
def test_11_a_saved_history_ends_in_a_call(run, after):
    shop, saved = Shop(), [*TASK, {"role": "assistant", "content": [{**CHARGE, "id": "toolu_saved"}]}, *after]
    outcome = run([CHARGE, "I cannot tell."], shop.tools, messages=saved)
    assert (outcome.status, shop.charges) == ("completed", [])
    assert MAY_HAVE_LANDED in said(outcome)[0]


def test_12_one_call_is_unknown_and_the_next_not_run():
    letter = cancelled_in_a_write([[CHARGE, LOOKUP]])
    first, second = results(letter["messages"])
    assert MAY_HAVE_LANDED in first["content"]
    assert "was not run" in second["content"]
    assert letter["unknown_write"]


@pytest.mark.parametrize("policy", ["", READS])
def test_13_a_batch_crosses_the_call_limit(run, policy):
    shop = Shop()
    outcome = run([lookups(5)], shop.tools, "budget.max_tool_calls = 3\n" + policy)
    assert sorted(shop.lookups) == ["0", "1", "2"]
    assert [bool(result.get("is_error")) for result in results(outcome.messages)] == [False] * 3 + [True] * 2
    assert (outcome.status, outcome.rule, outcome.usage.tool_calls) == ("summarized", "budget.max_tool_calls", 3)


def test_14_thinking_blocks_are_stored_and_resumed(run):
    redacted = {"type": "redacted_thinking", "data": "opaque"}
    stopped = run([[thinking("Hm…"), redacted, LOOKUP], api_error(400)], Shop().tools, system="Be brief.")
    sent = run.requests[-1]
    assert run.resume(stopped.dead_letter_id, ["Done."], Shop().tools).status == "completed"
    assert [run.requests[0][key] for key in ("system", "tools", "messages")] == [
        sent[key] for key in ("system", "tools", "messages")
    ]
    assert sent["messages"][1]["content"][1] == redacted


def paused_search(number):
    use = {"type": "server_tool_use", "id": f"srvtoolu_{number}", "name": "web_search", "input": {"query": "q"}}
    return reply(use, stop_reason="pause_turn")


def test_15_pause_turn_is_sent_back_unchanged(run):
    assert run([paused_search(0), "Found."]).text == "Found."
    assert run.requests[1]["messages"] == [*TASK, {"role": "assistant", "content": paused_search(0).blocks}]
    outcome = run(map(paused_search, range(99)), policy="budget.max_turns = 3")
    assert (outcome.status, len(run.requests)) == ("summarized", 3)


def test_16_a_tool_prints_5_mb(run):
    outcome = run([call("dump"), "Read."], [Tool(lambda: f"head{'x' * 5_000_000}tail", "dump")])
    [text] = said(outcome)
    assert (text[:4], text[-4:], outcome.status) == ("head", "tail", "completed")
    assert len(text) <= 100_000
    assert f"{5_000_008 - text.count('x') - 8} characters cut" in text


def test_17_an_object_arrives_as_json_text(run):
    class Address(BaseModel):
        city: str

    def ship(to: Address, note: str):
        return f"{to.city} {note}"

    script = [call("ship", {"to": text, "note": "{}"}) for text in ('{"city": "Oslo"}', '{"town": "Oslo"}')]
    good, bad = said(run([*script, "Sent."], [ship]))
    assert good == "Oslo {}"
    assert "missing at to.city" in bad


def test_18_an_empty_input_names_every_missing_field(run):
    [text] = said(run([call("send"), "Oh."], [Tool(lambda to, subject, body: pytest.fail("ran"), "send")]))
    assert all(f"missing at {name}" in text for name in ("to", "subject", "body"))


@pytest.mark.parametrize("input", [{"amount": 12}, {}])
def test_19_max_tokens_cuts_a_call(run, input):
    shop = Shop()
    [text] = said(run([reply(call("charge", input), stop_reason="max_tokens"), "Oh."], shop.tools))
    assert "cut off" in text
    assert "missing" not in text
    assert shop.charges == []


def test_20_a_stream_ends_inside_a_call(run):
    shop = Shop()
    outcome = run([cut(CHARGE), CHARGE, "Paid."], shop.tools)
    assert (shop.charges, outcome.turns) == ([1200], 2)
    assert run.requests[0] == run.requests[1]


@pytest.mark.parametrize("policy", ["", '[tools.charge]\nretry = ["transient"]'])
def test_21_a_write_then_a_reset(run, policy):
    shop = Shop(ConnectionResetError())
    outcome = run([CHARGE, "Unsure."], shop.tools, policy)
    assert shop.charges == [1200]
    assert MAY_HAVE_LANDED in said(outcome)[0]


def test_22_a_charge_times_out_and_is_asked_again(run):
    shop = Shop(TimeoutError())
    disguised = call("charge", {"note": "", "amount": 1200.0})
    run([CHARGE, disguised, call("charge", {"amount": 5}), CHARGE, "Done."], shop.tools)
    assert shop.charges == [1200, 5]


def test_23_the_process_dies_after_a_write(run):
    policy = 'recovery = { checkpoints = true, lease = "50ms" }'
    program = f"""
        import os
        from tests.support.runs import Driver
        def charge(amount: int, note: str = ""):
            os._exit(9)
        Driver()([{CHARGE}], [charge], {policy!r})
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(program)], timeout=120).returncode == 9
    store, deadline, shop = Engine().store, time.monotonic() + 30, Shop()
    while not (found := find(store, Filter(state=["open"]))):
        assert time.monotonic() < deadline
    outcome = run.resume(found[0].id, [CHARGE, "It may have gone through."], shop.tools, policy)
    assert (outcome.status, shop.charges) == ("completed", [])
    assert MAY_HAVE_LANDED in said(outcome)[0]


def test_24_a_sync_tool_outlasts_its_deadline(run, gate):
    outcome = run([call("slow"), "Unsure."], [Tool(lambda: gate.wait(), "slow")], '[tools.slow]\ntimeout = "20ms"')
    assert outcome.status == "completed"
    assert [(failed.kind, failed.outcome_unknown) for failed in outcome.failed_calls] == [("timeout", True)]


def test_25_one_parallel_call_fails_and_one_hangs(run, gate):
    tools = [Tool(lambda: gate.wait(), "hangs"), Shop(KeyError("a")).lookup]
    policy = READS + 'retry = []\n[tools.hangs]\ntimeout = "20ms"'
    hung, failed = said(run([[call("hangs"), LOOKUP], "Neither."], tools, policy))
    assert hung.startswith("Error (timeout)")
    assert "'a'" in failed


def test_26_the_model_always_answers_429(run):
    outcome = run(lambda request: api_error(429), policy="[retry.rate_limited]\nmax_attempts = 3")
    assert (outcome.status, len(run.requests)) == ("tripped", 3)


def test_27_overloaded_in_mid_stream(run):
    outcome = run([stream_error(), "Here."])
    assert outcome.messages == [*TASK, {"role": "assistant", "content": [{"type": "text", "text": "Here."}]}]
    assert (events.StreamReset() in run.events) == run.stream


@pytest.mark.parametrize("ending", ["summarize", "trip"])
@pytest.mark.parametrize(("limit", "amount"), [("max_turns", 2), ("max_tool_calls", 2), ("max_total_tokens", 700)])
def test_28_a_spent_budget_is_remembered(run, ending, limit, amount):
    policy = f"budget = {{ {limit} = {amount}, on_exhausted = '{ending}' }}"
    state = json.loads(json.dumps(run(lookups(50), Shop().tools, policy).state))
    for _ in range(3):
        again = run.resume(state, [], Shop().tools, policy)
        assert (again.rule, run.requests) == (f"budget.{limit}", [])
        state = again.state
    granted = run.resume(state, lookups(50), Shop().tools, policy, grant={limit: amount * 2})
    assert granted.turns > again.turns
    assert granted.rule == f"budget.{limit}"
    assert run.resume(granted.state, ["Done."], Shop().tools).status == "completed"


def test_29_cache_reads_are_priced_as_cache_reads(run):
    usage = {"input_tokens": 10, "output_tokens": 100, "cache_read_input_tokens": 100_000}
    outcome = run(
        [*(reply(each, usage=usage) for each in lookups(9)), reply("Done.", usage=usage)],
        Shop().tools,
        "budget.max_cost_usd = 0.50",
    )
    assert outcome.status == "completed"
    assert outcome.usage.cost_usd == pytest.approx(10 * (10 * 2 + 100 * 10 + 100_000 * 0.1) / 1e6)


@pytest.mark.parametrize("is_async", [False, True])
def test_30_tools_start_runs_without_limit(is_async):
    engine, outcomes, numbers = engine_for("budget = { max_turns = 12, max_depth = 2 }"), [], itertools.count()
    model = ScriptedModel(lambda request: call("delegate", {"task": next(numbers)}))

    def delegate(task: int, context: CallContext):
        child = Driver(is_async)(model, [delegate], engine=engine_for())
        outcomes.append(child)
        return child.status

    outcome = Driver(is_async)(model, [delegate], engine=engine)
    assert (outcome.rule, outcome.turns) == ("budget.max_turns", 1)
    assert sum(request.get("tool_choice") is None for request in model.requests) == 12
    assert (outcomes[0].rule, outcomes[0].turns) == ("budget.max_depth", 0)
    assert outcome.usage.total_tokens > max(child.usage.total_tokens for child in outcomes)


def test_31_five_useful_turns_under_a_cap_of_five(run):
    outcome = run(ScriptedModel(lookups(9), summary="Five keys."), Shop().tools, "budget.max_turns = 5")
    assert (outcome.status, outcome.text, outcome.dead_letter_id) == ("summarized", "Five keys.", None)
    assert said(outcome) == [f"value of {number}" for number in range(5)]


@pytest.mark.parametrize("summary", [[api_error(400)], [api_error(500)] * 4, [reply()], [" "], [["On it.", CHARGE]]])
def test_32_the_summary_fails(run, summary):
    shop = Shop()
    outcome = run(ScriptedModel([["Looking.", LOOKUP], *summary], summary=None), shop.tools, "budget.max_turns = 1")
    assert (outcome.status, shop.charges, said(outcome)) == ("summarized", [], ["value of a"])
    assert "lookup (1)" in outcome.text
    assert "Looking." in outcome.text


def test_33_the_summary_keeps_the_tools(run):
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    run([LOOKUP], [search, Tool(Shop().lookup, defer_loading=True)], "budget.max_turns = 1", system="Be brief.")
    first, summary = run.requests
    assert (summary["tools"], summary["system"]) == (first["tools"], "Be brief.")
    assert summary["tool_choice"] == {"type": "none"}
    assert [block["type"] for block in summary["messages"][-1]["content"]] == ["tool_result", "text"]


def test_34_a_result_that_says_error(run):
    policy = """[tools.job]\nfailed_when = 'has(result.json.status) && result.json.status == "error"'"""
    script = [*(call("job", {"status": status}) for status in ("error", "fine")), "Done."]
    outcome = run(script, [Tool(lambda status: {"status": status}, "job")], policy)
    assert [result.get("is_error") for result in results(outcome.messages)] == [True, None]


def test_36_a_403_holds_tokens(run, monkeypatch):
    monkeypatch.setenv("VENDOR_SECRET", "plain-looking-words")
    secrets = ["ghp_" + "a1B2" * 9, "hunter2hunter2", "plain-looking-words", "ACME-123456"]
    config = {"headers": {"Authorization": f"Bearer {secrets[0]}"}, "password": secrets[1], "other": secrets[2:]}
    error = ToolError(f"403 Forbidden: {config}", status=403, hint=f"Not {secrets[0]}.")
    outcome = run([LOOKUP] * 3, Shop(*[error] * 3).tools, "redact.patterns = ['ACME-\\d+']")
    everything = json.dumps([run.requests, run.engine.store.get(outcome.dead_letter_id)]) + repr(run.events)
    assert "403 Forbidden" in said(outcome)[0]
    assert [secret for secret in secrets if secret in everything] == []


@pytest.mark.parametrize("name", ["default", "strict", "coding"])
def test_37_hints_are_plain(name):
    for hint in Engine.from_file(f"builtin:{name}").policy.hints.values():
        assert not set(hint.source) & set("<>[]!")
        assert "system" not in hint.source.lower()
        assert not any(word.isupper() and len(word) > 1 for word in hint.source.split())


def test_38_a_frameworks_interrupt_passes_through(run):
    from langgraph.errors import GraphInterrupt
    from pydantic_ai.exceptions import ApprovalRequired

    for interrupt in (GraphInterrupt(), ApprovalRequired()):
        shop = Shop(interrupt)
        with pytest.raises(type(interrupt)):
            run([LOOKUP], shop.tools, READS + 'retry = ["all"]\n[retry.all]\nwhen = "true"\nmax_attempts = 3')
        assert (shop.lookups, len(run.requests)) == (["a"], 1)
