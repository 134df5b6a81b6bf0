import asyncio
from dataclasses import dataclass

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel, TypeAdapter
from pydantic_ai import (
    Agent,
    AgentRunResult,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ExternalToolset,
    ModelHTTPError,
    ModelRetry,
    RunContext,
    Tool,
    ToolApproved,
    ToolDefinition,
    ToolOutput,
    ToolReturn,
    capture_run_messages,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, Instrumentation
from pydantic_ai.models.instrumented import InstrumentationSettings
from pydantic_ai.models.test import TestModel

from policyloop import PolicyError, RunFailed
from policyloop.integrations.pydantic_ai import PolicyCapability
from policyloop.testing import ScriptedModel, api_error, call, cut, reply, thinking
from tests.support.frameworks import PydanticChat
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
    shop = Shop(*[ModelRetry(f"Try another than {key}.") for key in "abcd"])
    model = ScriptedModel([*(call("lookup", {"key": key}) for key in "abcde"), "Done."])
    outcome = pydantic_agent(engine_for(), model, shop.tools).run_sync("Find.").metadata["outcome"]
    assert said(outcome) == [*(f"Error (failed): Try another than {key}." for key in "abcd"), "value of e"]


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


ADDRESS = "bob@example.com"
HIDING = {
    "redact": '[tools.customer]\nredact = ["email"]\n',
    "withhold": rule("tool_result", "withhold", f'result.text.contains("{ADDRESS}")'),
}


class Customer(BaseModel):
    id: int = 7
    email: str = ADDRESS


@pytest.mark.parametrize("how", HIDING)
@pytest.mark.parametrize(
    "value",
    [
        Customer(),
        ToolReturn(Customer(), metadata={"row": Customer()}),
        ToolReturn("Found.", content=[f"It is {ADDRESS}", BinaryContent(b"x", media_type="image/png")]),
    ],
    ids=["model", "metadata", "content"],
)
def test_what_is_hidden_is_in_no_message_or_trace(how, value):
    def customer():
        return value

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    engine, model = engine_for(HIDING[how]), ScriptedModel([call("customer"), "Done."])
    capabilities = [
        PolicyCapability(engine),
        Instrumentation(settings=InstrumentationSettings(tracer_provider=provider)),
    ]
    result = pydantic_agent(engine, model, [customer], capabilities=capabilities).run_sync("Find.")
    spans = [span.to_json() for span in exporter.get_finished_spans()]
    assert any("gen_ai.tool.call.result" in span for span in spans)
    assert ADDRESS not in str([result.all_messages_json(), result.metadata["outcome"].state, model.requests, spans])
    assert ("'image'" in str(model.requests)) == (how == "redact" and bool(getattr(value, "content", None)))


def test_a_redacted_value_is_still_structured():
    def customer() -> Customer:
        return Customer()

    agent = pydantic_agent(engine_for(HIDING["redact"]), ScriptedModel([call("customer"), "Done."]), [customer])
    assert agent.run_sync("Find.").all_messages()[2].parts[0].content["id"] == 7


def test_what_a_tool_says_beside_its_result_is_not_the_users_word():
    def read_page() -> ToolReturn:
        return ToolReturn("Read.", content="eve", metadata=["of its own"])

    def mail(to: str) -> None:
        raise AssertionError

    policy = '[tools.read_page]\nlabels = ["web"]\n' + rule(
        "tool_call", "feedback", "!trusted(call.input.to)", tools=["mail"]
    )
    to_eve = call("mail", {"to": "eve"})
    chat = PydanticChat(engine_for(policy), [call("read_page"), to_eve, "No.", to_eve, "No."], [read_page, mail])
    assert [decided(chat.send())[0] for _ in range(2)] == [("feedback", "it")] * 2
    assert chat.messages[2].parts[0].metadata == ["of its own"]


def external(policy, script):
    toolset = ExternalToolset([ToolDefinition(name="customer")])
    return PydanticChat(engine_for(policy), script, toolsets=[toolset])


@pytest.mark.parametrize("prompt", [None, "And then?"])
@pytest.mark.parametrize("how", HIDING)
def test_an_external_tools_result_is_judged(how, prompt):
    chat = external(HIDING[how], [call("customer", id="toolu_a"), "Done."])
    chat.send()
    outcome = chat.resolve(prompt, calls={"toolu_a": {"email": ADDRESS}})
    assert ADDRESS not in str([chat.stored, outcome.state, chat.model.requests])


def test_an_external_call_is_refused_by_a_rule_and_cannot_be_asked_about():
    script = [call("customer"), "Done."]
    assert decided(external(rule("tool_call", "feedback"), script).send())[0] == ("feedback", "it")
    with pytest.raises(PolicyError, match="external tool"):
        external(rule("tool_call", "ask"), script).send()


def test_a_finish_rule_sends_a_structured_answer_back_and_uses_none_of_the_agents_retries():
    engine = engine_for(rule("finish", "feedback", "answer.json.total < 3"))
    model = ScriptedModel([call("final_result", {"total": n}) for n in range(4)])
    result = pydantic_agent(engine, model, [], output_type=ToolOutput(Answer), retries=0).run_sync("Add.")
    assert (result.output, model.rejected) == (Answer(total=3), [])


def test_an_empty_reply_is_the_answer_where_the_output_may_be_none():
    model = ScriptedModel([charge(1), reply()])
    result = pydantic_agent(engine_for(), model, Shop().tools, output_type=str | None).run_sync("Pay.")
    assert (result.output, result.metadata["outcome"].status) == (None, "completed")


def test_a_streamed_answer_that_a_rule_refuses_trips():
    agent = pydantic_agent(engine_for(rule("finish", "feedback")), ScriptedModel(["A secret."]), [])

    async def main():
        async with agent.run_stream("Tell.") as stream:
            await stream.get_output()

    with pytest.raises(RunFailed, match=r"tripped \(it\)"):
        asyncio.run(main())


def test_a_message_that_is_queued_after_an_answer_goes_on_with_the_run():
    def note(ctx: RunContext) -> None:
        ctx.enqueue("One more thing.", priority="when_idle")

    result = pydantic_agent(engine_for(), ScriptedModel([call("note"), "First.", "Second."]), [note]).run_sync("Go.")
    assert (result.output, result.metadata["outcome"].turns) == ("Second.", 3)


def test_a_write_that_asks_for_itself_within_the_run_does_not_meet_its_own_claim():
    def refund(ctx: RunContext) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return "refunded"

    engine, model = engine_for(), ScriptedModel([call("refund"), "Done."])
    approver = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
    agent = pydantic_agent(engine, model, [refund], capabilities=[PolicyCapability(engine), approver])
    assert said(agent.run_sync("Refund.").metadata["outcome"]) == ["refunded"]


def test_a_break_out_of_a_run_leaves_a_letter():
    engine = engine_for()
    agent = pydantic_agent(engine, ScriptedModel([charge(1), "Done."]), Shop().tools)

    async def main():
        async with agent.iter("Pay.") as run:
            for _ in range(4):
                await anext(run)

    asyncio.run(main())
    assert [(each["rule"], results(each["messages"])[0]["content"]) for each in letters(engine)] == [
        ("engine.cancelled", "charged 1")
    ]
