"""Quotas where a framework or an MCP host owns the loop."""

import asyncio

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic_ai import DeferredToolRequests, DeferredToolResults, ExternalToolset, ToolDefinition

from policyloop import PolicyError, ToolError
from policyloop.testing import ScriptedModel
from tests.quotas.helpers import Bank, costing, quota, refund, used
from tests.support import surfaces
from tests.support.proxy import hosting, in_loop, until
from tests.support.runs import TASK, decided, engine_for, rule

ASKS = quota(amount="call.input.dollars", max_amount=10, on_exhausted="ask")


@pytest.mark.parametrize("loop", surfaces.LOOPS, ids=lambda loop: loop.__name__)
def test_every_loop_counts_calls_and_tokens(loop):
    engine = engine_for(quota("calls", max_calls=1) + quota("tokens", max_total_tokens=9000))
    bank = Bank(ToolError("no such order"))
    script = [costing(1000, refund(1)), costing(1000, refund(2)), costing(1000, refund(3)), costing(5900)]
    outcome = loop(engine, ScriptedModel(script), bank.tools, None)
    assert (bank.paid, decided(outcome)[-2], used("tokens")) == ([1, 2], ("feedback", "quotas.calls"), [8900])
    model = ScriptedModel([])
    assert (loop(engine, model, bank.tools, None).rule, model.requests) == ("quotas.tokens", [])


def test_a_quota_on_a_tool_that_the_caller_runs_is_an_error():
    options = {
        "toolsets": [ExternalToolset([ToolDefinition(name="refund")])],
        "output_type": [str, DeferredToolRequests],
    }
    agent = surfaces.pydantic_agent(engine_for(quota(max_calls=1)), ScriptedModel([refund()]), [], **options)
    with pytest.raises(PolicyError, match="a quota cannot count refund"):
        asyncio.run(agent.run("Refund it."))


def pydantic_ai(engine, model, tools, answer):
    """The outcome of each invocation, where every question gets this answer."""
    agent = surfaces.pydantic_agent(engine, model, tools, output_type=[str, DeferredToolRequests])
    result = asyncio.run(agent.run("Refund it."))
    yield result.metadata["outcome"]
    while isinstance(result.output, DeferredToolRequests):
        answers = DeferredToolResults(approvals={each.tool_call_id: answer for each in result.output.approvals})
        result = asyncio.run(agent.run(message_history=result.all_messages(), deferred_tool_results=answers))
        yield result.metadata["outcome"]


def langchain(engine, model, tools, answer):
    agent = surfaces.langchain_agent(engine, model, tools, checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "1"}}
    state = agent.invoke({"messages": TASK}, config)
    while "__interrupt__" in state:
        yield None
        state = agent.invoke(Command(resume={state["__interrupt__"][0].value["policyloop"]["id"]: answer}), config)
    yield state["outcome"]


@pytest.mark.parametrize("framework", [pydantic_ai, langchain])
@pytest.mark.parametrize(
    ("rules", "answer", "paid"),
    [("", True, [11]), ("", False, []), (rule("tool_call", "ask"), True, [])],
    ids=["yes", "no", "a rule's"],
)
def test_a_framework_asks_once_and_a_rules_approval_passes_no_quota(framework, rules, answer, paid):
    engine, bank = engine_for(ASKS + quota("run", max_runs=1, max_total_tokens=99_000) + rules), Bank()
    _, outcome = framework(engine, ScriptedModel([costing(1000, refund(11)), costing(200)]), bank.tools, answer)
    assert (outcome.status, bank.paid, used("q"), used("run")) == ("completed", paid, paid, [1, 1200])
    assert (outcome.usage.total_tokens, outcome.new_usage.total_tokens) == (1200, 200)


@pytest.mark.parametrize(
    ("rules", "questions"), [("", 1), (rule("tool_call", "ask"), 2)], ids=["alone", "after a rule"]
)
@in_loop
async def test_the_proxy_asks(rules, questions):
    bank = Bank()
    async with hosting(engine_for(ASKS + rules), bank.tools, capabilities={"elicitation": {}}) as host:
        response = host.request("tools/call", {"name": "refund", "arguments": {"order": "A", "dollars": 11}})
        for _ in range(questions):
            await until(lambda: host.heard)
            assert bank.paid == []
            host.send(id=host.heard.pop()["id"], result={"action": "accept"})
        await response
    assert (bank.paid, used()) == ([11], [11])
