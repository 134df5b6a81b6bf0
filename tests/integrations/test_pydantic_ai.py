import asyncio
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, TypeAdapter
from pydantic_ai import (
    Agent,
    AgentRunResult,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ModelHTTPError,
    ModelRetry,
    RunContext,
    Tool,
    ToolApproved,
    ToolOutput,
    ToolReturn,
    capture_run_messages,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models.test import TestModel

from policyloop import PolicyError, RunFailed
from policyloop.integrations.pydantic_ai import PolicyCapability
from policyloop.testing import ScriptedModel, api_error, call, cut, thinking
from tests.support.runs import READS, Shop, assert_sendable, decided, engine_for, results, rule, said
from tests.support.surfaces import letters, pydantic_agent

MAY_PAUSE = {"output_type": [str, DeferredToolRequests]}
BIG = rule("tool_call", "ask", "call.input.amount > 100", reason="It is large.")


def charge(amount, id=None):
    return call("charge", {"amount": amount}, id=id)


def answered(agent, paused, **answers):
    return agent.run_sync(message_history=paused.all_messages(), deferred_tool_results=DeferredToolResults(**answers))


@pytest.mark.parametrize("signal", [ApprovalRequired, CallDeferred])
def test_control_flow_passes_through(signal):
    attempts = []

    def refund(ctx: RunContext) -> str:
        attempts.append(ctx.tool_call_approved)
        if not ctx.tool_call_approved:
            raise signal from ConnectionResetError()
        return "refunded"

    engine, model = engine_for(READS), ScriptedModel([call("refund", id="toolu_1"), "Done."])
    agent = pydantic_agent(engine, model, [refund], **MAY_PAUSE)
    paused = agent.run_sync("Refund.")
    assert (attempts, len(model.requests), letters(engine)) == ([False], 1, [])
    assert decided(paused.metadata["outcome"]) == [("ask", "engine.deferred")]
    answer = {"approvals": {"toolu_1": True}} if signal is ApprovalRequired else {"calls": {"toolu_1": "refunded"}}
    outcome = answered(agent, paused, **answer).metadata["outcome"]
    assert (said(outcome), outcome.turns, outcome.usage.tool_calls) == (["refunded"], 2, 1)


@pytest.mark.parametrize(("answer", "charges"), [(True, [1, 500, 2]), (False, [1, 2])])
def test_ask_is_the_frameworks_approval_and_later_writes_wait_for_it(answer, charges):
    shop, engine = Shop(), engine_for(BIG)
    model = ScriptedModel([[charge(1), charge(500, "toolu_a"), charge(2, "toolu_b")], "Done."])
    paused = pydantic_agent(engine, model, shop.tools, **MAY_PAUSE).run_sync("Pay.")
    assert paused.output.metadata["toolu_a"] == {"rule": "it", "reason": "It is large."}
    assert ([each.id for each in paused.metadata["outcome"].pending], shop.charges) == (["toolu_a"], [1])
    another = pydantic_agent(engine_for(BIG), model, shop.tools, **MAY_PAUSE)
    outcome = answered(another, paused, approvals={"toolu_a": answer, "toolu_b": True}).metadata["outcome"]
    assert (outcome.status, shop.charges, model.rejected, letters(engine)) == ("completed", charges, [], [])
    assert_sendable(outcome.messages)


def test_an_input_that_the_approver_edits_is_judged_again():
    shop, engine = Shop(), engine_for(BIG + rule("tool_call", "feedback", "call.input.amount > 1000", id="cap"))
    agent = pydantic_agent(engine, ScriptedModel([charge(500, "toolu_a"), "Done."]), shop.tools, **MAY_PAUSE)
    edited = {"toolu_a": ToolApproved(override_args={"amount": 5000})}
    result = answered(agent, agent.run_sync("Pay."), approvals=edited)
    assert (shop.charges, decided(result.metadata["outcome"])[0]) == ([], ("feedback", "cap"))


def test_an_approval_given_within_the_run():
    shop, engine = Shop(), engine_for(BIG)
    approver = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
    model, capabilities = ScriptedModel([[charge(500), charge(2)], "Done."]), [PolicyCapability(engine), approver]
    outcome = pydantic_agent(engine, model, shop.tools, capabilities=capabilities).run_sync("Pay.").metadata["outcome"]
    assert (outcome.status, shop.charges, outcome.usage.tool_calls) == ("completed", [500, 2], 2)


def test_model_retry_is_feedback_however_often_it_is_raised():
    shop = Shop(*[ModelRetry("Try another key.")] * 4)
    model = ScriptedModel([*(call("lookup", {"key": key}) for key in "abcde"), "Done."])
    outcome = pydantic_agent(engine_for(), model, shop.tools).run_sync("Find.").metadata["outcome"]
    assert said(outcome) == ["Error (failed): Try another key."] * 4 + ["value of e"]


def test_the_chats_next_message_remembers_calls_and_has_a_fresh_budget():
    policy = "[budget]\nmax_tool_calls = 2\n" + rule("tool_call", "feedback", "size(run.history) >= 4")
    shop = Shop(None, TimeoutError())
    model = ScriptedModel([[charge(1), charge(2)], "Unsure.", [charge(2), charge(3), charge(4)], "Done."])
    agent = pydantic_agent(engine_for(policy), model, shop.tools)
    outcome = agent.run_sync("Again.", message_history=agent.run_sync("Pay.").all_messages()).metadata["outcome"]
    assert (shop.charges, decided(outcome)[:2]) == (
        [1, 2, 3],
        [("feedback", "engine.unknown_write"), ("feedback", "it")],
    )


def test_a_cancelled_write_is_stored_and_refused_in_the_next_message():
    engine, charges = engine_for(), []

    async def main():
        async def charge(amount: int) -> None:
            charges.append(amount)
            task.cancel()
            await asyncio.Event().wait()

        agent = pydantic_agent(engine, ScriptedModel([call("charge", {"amount": 1})] * 2 + ["Done."]), [charge])
        with capture_run_messages() as messages:
            task = asyncio.create_task(agent.run("Pay."))
            await asyncio.wait([task])
        assert task.cancelled()
        await agent.run("Again.", message_history=messages)

    asyncio.run(main())
    assert ([(each["rule"], each["unknown_write"]) for each in letters(engine)], charges) == (
        [("engine.cancelled", True)],
        [1],
    )


def test_one_agent_serves_many_runs_each_with_its_own_deps():
    @dataclass
    class Deps:
        limit: int
        database: object = object()

    policy = '[context]\nlimit = { type = "int" }\n' + rule(
        "tool_call", "feedback", "call.input.amount > context.limit"
    )
    model = ScriptedModel(lambda request: "Done." if results(request["messages"]) else charge(10))
    agent = pydantic_agent(engine_for(policy), model, Shop().tools)

    async def main():
        return await asyncio.gather(*(agent.run("Pay.", deps=Deps(limit)) for limit in range(20)))

    assert [each.metadata["outcome"].usage.tool_calls for each in asyncio.run(main())] == [0] * 10 + [1] * 10
    with pytest.raises(PolicyError, match=r"context\.limit is required"):
        agent.run_sync("Pay.")


class Answer(BaseModel):
    total: int


@pytest.mark.parametrize(("policy", "status"), [("", "completed"), ("[budget]\nmax_turns = 1", "summarized")])
def test_an_output_tool_ends_the_run(policy, status):
    model = ScriptedModel([charge(1), call("final_result", {"total": 1})], summary=None)
    result = pydantic_agent(engine_for(policy), model, Shop().tools, output_type=ToolOutput(Answer)).run_sync("Pay.")
    outcome = result.metadata["outcome"]
    assert (result.output, outcome.status, len(outcome.decisions)) == (Answer(total=1), status, 1)
    assert_sendable(outcome.messages)


def test_an_answer_that_a_validator_rejects_does_not_end_the_run():
    agent = pydantic_agent(engine_for(), ScriptedModel(["Bad.", charge(1), "Good."]), Shop().tools)

    @agent.output_validator
    def check(text: str) -> str:
        if text == "Bad.":
            raise ModelRetry("Do better.")
        return text

    outcome = agent.run_sync("Pay.").metadata["outcome"]
    assert (outcome.text, outcome.turns, decided(outcome)) == ("Good.", 3, [("complete", "model.end_turn")])
    assert [message["role"] for message in outcome.messages] == ["user", "assistant"] * 3


def test_values_and_files_are_kept_and_a_new_picture_is_progress():
    shots = iter(range(6))

    def look() -> ToolReturn:
        return ToolReturn(Answer(total=1), content=[BinaryContent(bytes([next(shots)]), media_type="image/png")])

    model = ScriptedModel([*[[thinking("Hm."), call("look")]] * 6, "Done."])
    result = pydantic_agent(engine_for(READS), model, [look]).run_sync("Look.")
    assert (decided(result.metadata["outcome"]), model.rejected) == ([("complete", "model.end_turn")], [])
    assert result.all_messages()[2].parts[0].content == Answer(total=1)


def test_a_streamed_run_has_its_outcome():
    agent = pydantic_agent(engine_for(), ScriptedModel([charge(1), "Done."]), Shop().tools)

    async def main():
        async with agent.run_stream("Pay.", metadata={"mine": 1}) as stream:
            await stream.get_output()
        return stream.metadata

    metadata = asyncio.run(main())
    assert (metadata["mine"], metadata["outcome"].text) == (1, "Done.")


def test_a_stream_that_breaks_off_runs_no_call():
    shop = Shop()
    agent = pydantic_agent(engine_for(), ScriptedModel([cut(charge(1234567)), "Done."]), shop.tools)

    async def drain(ctx, events):
        async for _ in events:
            pass

    agent.run_sync("Pay.", event_stream_handler=drain)
    assert shop.charges == []


def test_a_result_can_still_be_serialized():
    result = pydantic_agent(engine_for(), ScriptedModel(["Done."]), []).run_sync("Hello.")
    assert b"Done." in TypeAdapter(AgentRunResult).dump_json(result)


@pytest.mark.parametrize(("script", "stored"), [([api_error(401)], 0), ([charge(1), api_error(500)], 1)])
def test_a_failed_request_stores_the_run_unless_it_is_a_mistake_of_set_up(script, stored):
    engine = engine_for()
    with pytest.raises(ModelHTTPError):
        pydantic_agent(engine, ScriptedModel(script), Shop().tools, instructions="Be brief.").run_sync("Pay.")
    assert [(each["system"], len(each["messages"])) for each in letters(engine)] == [("Be brief.", 3)] * stored


def test_a_trip_raises_with_the_outcome():
    agent = pydantic_agent(engine_for(rule("tool_call", "trip")), ScriptedModel([charge(1)]), Shop().tools)
    with pytest.raises(RunFailed) as raised:
        agent.run_sync("Pay.")
    assert raised.value.outcome.dead_letter["tools"][0]["name"] == "charge"


@pytest.mark.filterwarnings("error")
def test_settings_that_cannot_be_honoured_are_reported():
    PolicyCapability(engine_for())
    with pytest.warns(UserWarning, match=r"tools\.charge\.strict, tools\.charge\.inline, model\.retry$") as caught:
        PolicyCapability(engine_for("[model]\nretry = []\n[tools.charge]\nstrict = true\ninline = true"))
    assert caught[0].filename == __file__


def test_a_tool_that_is_withdrawn_does_not_seem_to_succeed():
    shop = Shop()
    once = Tool(shop.charge, prepare=lambda ctx, definition: None if shop.charges else definition)
    agent = pydantic_agent(engine_for(), ScriptedModel([charge(1), charge(2), "Done."]), [once, shop.lookup])
    outcome = agent.run_sync("Pay.").metadata["outcome"]
    assert ([each.kind for each in outcome.failed_calls], shop.charges) == (["unknown_tool"], [1])


def test_a_tool_that_always_needs_approval_is_still_judged():
    shop, engine = Shop(), engine_for(rule("tool_call", "feedback", "call.input.amount > 100"))
    model = ScriptedModel([[charge(500, "toolu_a"), charge(5, "toolu_b")], "Done."])
    agent = pydantic_agent(engine, model, [Tool(shop.charge, requires_approval=True)], **MAY_PAUSE)
    result = answered(agent, agent.run_sync("Pay."), approvals={"toolu_a": True, "toolu_b": True})
    assert (shop.charges, decided(result.metadata["outcome"])[0]) == ([5], ("feedback", "it"))


def test_a_sub_agent_draws_on_its_parents_budget():
    engine, shop = engine_for("[budget]\nmax_tool_calls = 3"), Shop()
    helper = pydantic_agent(engine, ScriptedModel([[charge(1), charge(2), charge(3)]]), shop.tools)

    async def delegate() -> str:
        return (await helper.run("Pay.")).output

    result = pydantic_agent(engine, ScriptedModel([call("delegate"), "Done."]), [delegate]).run_sync("Go.")
    assert (shop.charges, result.metadata["outcome"].usage.tool_calls) == ([1, 2], 3)


def test_the_frameworks_own_test_model_works():
    result = Agent(TestModel(), tools=Shop().tools, capabilities=[PolicyCapability(engine_for())]).run_sync("Go.")
    assert (result.metadata["outcome"].status, said(result.metadata["outcome"])) == (
        "completed",
        ["charged 0", "value of a"],
    )
