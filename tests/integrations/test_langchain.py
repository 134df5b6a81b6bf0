import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass
from itertools import islice

import anthropic
import pytest
from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    ModelRetryMiddleware,
    SummarizationMiddleware,
    after_model,
    wrap_tool_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime, tool
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models.fake_chat_models import FakeListChatModel
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from policyloop.checks.content import text_of
from policyloop.integrations.frameworks import order
from policyloop.integrations.langchain import PolicyMiddleware
from policyloop.store import triage
from policyloop.testing import ScriptedModel, api_error, call, cut, thinking
from tests.support.runs import READS, TASK, Shop, assert_sendable, decided, engine_for, results, rule, said
from tests.support.surfaces import langchain_agent, letters

THREAD = {"configurable": {"thread_id": "1"}}
START_STATE = {"messages": TASK}
REPEATS = '[tools.charge]\non_repeat = "allow"\n'
BIG = rule("tool_call", "ask", "call.input.amount > 100", tools=["charge"])


def charge(amount, id=None):
    return call("charge", {"amount": amount}, id=id)


@pytest.fixture(params=["sync", "async"])
def invoke(request, monkeypatch):
    monkeypatch.setattr(order, "ABSENT_SECONDS", 600)  # a test that waits for an absent call must say so
    if request.param == "sync":
        return lambda agent, input, config=THREAD, **options: agent.invoke(input, config, **options)
    return lambda agent, input, config=THREAD, **options: asyncio.run(agent.ainvoke(input, config, **options))


def test_an_interrupt_passes_through_and_later_writes_wait_for_it(invoke):
    shop, attempts = Shop(), []

    def refund() -> str:
        attempts.append(len(shop.charges))
        return f"refunded: {interrupt('Sure?')}"

    engine = engine_for('[recovery]\ncheckpoints = true\n[tools.refund]\neffect = "idempotent"')
    model = ScriptedModel([[charge(1), call("refund"), charge(2)], "Done."])
    agent = langchain_agent(engine, model, [*shop.tools, refund], checkpointer=InMemorySaver())
    assert [each.value for each in invoke(agent, START_STATE)["__interrupt__"]] == ["Sure?"]
    assert (attempts, shop.charges, len(model.requests), letters(engine)) == ([1], [1], 1, [])
    outcome = invoke(agent, Command(resume="yes"))["outcome"]
    assert said(outcome) == ["charged 1", "refunded: yes", "charged 2"]
    assert (shop.charges, outcome.turns, outcome.usage.tool_calls, letters(engine)) == ([1, 2], 2, 3, [])
    assert decided(outcome) == [("complete", "model.end_turn")]


@pytest.mark.parametrize(("answer", "charges"), [(True, [500, 2]), (False, [2])])
def test_ask_is_an_interrupt_that_another_process_can_answer(invoke, answer, charges):
    policy = BIG + rule("tool_call", "feedback", "!run.history.exists(c, c.ok)", id="look-first", tools=["charge"])
    shop, saver = Shop(), InMemorySaver()
    model = ScriptedModel([[call("lookup", {"key": "a"}), charge(500, "toolu_a"), charge(2)], "Done."])

    def agent():
        return langchain_agent(engine_for(policy), model, shop.tools, checkpointer=saver)

    [question] = invoke(agent(), START_STATE)["__interrupt__"]
    assert (question.value["policyloop"]["id"], question.value["policyloop"]["rule"]) == ("toolu_a", "it")
    for unsound in ("false", {"toolu_a": "false"}, {"toolu_other": True}):
        assert invoke(agent(), Command(resume=unsound))["__interrupt__"][0].value == question.value
    assert shop.charges == []
    assert invoke(agent(), Command(resume={"toolu_a": answer}))["outcome"].status == "completed"
    assert (shop.charges, shop.lookups, model.rejected) == (charges, ["a"], [])


def test_each_question_needs_its_own_answer_in_a_subgraph_too(invoke):
    shop = Shop()
    model = ScriptedModel([[charge(500, "toolu_a"), charge(600, "toolu_b")], "Done."])
    graph = StateGraph(MessagesState).add_node("agent", langchain_agent(engine_for(BIG), model, shop.tools))
    graph = graph.add_edge(START, "agent").compile(checkpointer=InMemorySaver())
    invoke(graph, START_STATE)
    [second] = invoke(graph, Command(resume={"toolu_a": True}))["__interrupt__"]
    assert (second.value["policyloop"]["id"], shop.charges) == ("toolu_b", [500])
    assert invoke(graph, Command(resume={"toolu_b": True}))["messages"][-1].text == "Done."
    assert shop.charges == [500, 600]


def test_a_refusal_stands_though_the_rule_no_longer_asks(invoke):
    shop, saver, model = Shop(), InMemorySaver(), ScriptedModel([charge(500, "toolu_a"), "Done."])
    invoke(langchain_agent(engine_for(BIG), model, shop.tools, checkpointer=saver), START_STATE)
    result = invoke(
        langchain_agent(engine_for(), model, shop.tools, checkpointer=saver), Command(resume={"toolu_a": False})
    )
    assert (shop.charges, decided(result["outcome"])[0]) == ([], ("feedback", "engine.denied"))


@pytest.mark.parametrize("place", ["before", "after"])
def test_it_works_beside_the_frameworks_own_approvals(invoke, place):
    shop, engine = Shop(), engine_for(rule("tool_call", "feedback", "call.input.amount > 1000"))
    model, review = (
        ScriptedModel([[charge(1), charge(2), charge(3)], "Done."]),
        HumanInTheLoopMiddleware({"charge": True}),
    )
    agent = langchain_agent(engine, model, shop.tools, **{place: [review]}, checkpointer=InMemorySaver())
    invoke(agent, START_STATE)
    edit = {"type": "edit", "edited_action": {"name": "charge", "args": {"amount": 5000}}}
    outcome = invoke(agent, Command(resume={"decisions": [{"type": "reject"}, edit, {"type": "approve"}]}))["outcome"]
    assert (shop.charges, decided(outcome)[0], letters(engine)) == ([3], ("feedback", "it"), [])
    assert_sendable(outcome.messages)


def test_commands_and_artifacts_pass_through(invoke):
    def note(runtime: ToolRuntime) -> Command:
        return Command(update={"messages": [ToolMessage("x" * 999, tool_call_id=runtime.tool_call_id, artifact=7)]})

    def hand_over() -> Command:
        return Command(graph=Command.PARENT, goto="other")

    engine = engine_for('[recovery]\ncheckpoints = true\n[tools."*"]\nmax_result_chars = 200')
    model, events = ScriptedModel([call("note"), call("hand_over")]), []
    graph = StateGraph(MessagesState).add_node("agent", langchain_agent(engine, model, [note, hand_over]))
    graph.add_node("other", lambda state: events.append("other")).add_edge(START, "agent")
    invoke(graph.compile(), START_STATE)
    assert (events, letters(engine)) == (["other"], [])
    assert len(results(model.requests[-1]["messages"])[0]["content"]) <= 200


def test_the_threads_next_message_refuses_an_unknown_write_and_keeps_hints(invoke):
    shop = Shop(TimeoutError())
    model = ScriptedModel([charge(1), [thinking("Hm."), charge(1)], [thinking("So."), "Unsure."], charge(1), "Done."])
    agent = langchain_agent(engine_for(), model, shop.tools, checkpointer=InMemorySaver())
    invoke(agent, START_STATE)
    outcome = invoke(agent, START_STATE)["outcome"]
    assert (shop.charges, decided(outcome)[0], outcome.turns) == ([1], ("feedback", "engine.unknown_write"), 2)
    assert model.rejected == []  # thinking is signed, so the hint must have stayed in the thread as it was sent


@pytest.mark.parametrize("policy", ["", "[recovery]\ncheckpoints = false"])
def test_a_cancelled_write_is_stored_and_is_not_run_again_by_the_graph(policy):
    engine, charges = engine_for(policy), []

    async def main():
        async def charge(amount: int) -> None:
            charges.append(amount)
            task.cancel()
            await asyncio.Event().wait()

        model = ScriptedModel([call("charge", {"amount": 1}), "Done."])
        agent = langchain_agent(engine, model, [charge], checkpointer=InMemorySaver())
        task = asyncio.create_task(agent.ainvoke(START_STATE, THREAD))
        await asyncio.wait([task])
        assert [(each["rule"], each["unknown_write"]) for each in letters(engine)] == [("engine.cancelled", True)]
        return await asyncio.wait_for(agent.ainvoke(None, THREAD), 10)

    assert ("outcome is unknown" in asyncio.run(main())["messages"][2].text, charges) == (True, [1])


def test_one_agent_serves_many_threads_each_with_its_own_context():
    @dataclass
    class Context:
        limit: int

    policy = '[context]\nlimit = { type = "int" }\n' + rule(
        "tool_call", "feedback", "call.input.amount > context.limit"
    )
    policy += REPEATS
    model = ScriptedModel(lambda request: "Done." if results(request["messages"]) else [charge(10), charge(10)])
    agent = langchain_agent(engine_for(policy), model, Shop().tools, context_schema=Context)
    with ThreadPoolExecutor(8) as pool:
        ended = pool.map(lambda limit: agent.invoke(START_STATE, context=Context(limit))["outcome"], range(20))
    assert [outcome.usage.tool_calls for outcome in ended] == [0] * 10 + [2] * 10


def test_one_task_at_a_time_does_not_deadlock(invoke):
    shop, model = (
        Shop(),
        ScriptedModel([[charge(1), *(call("lookup", {"key": key}) for key in "ab"), charge(2)], "Done."]),
    )
    agent = langchain_agent(engine_for('[tools.lookup]\neffect = "read"'), model, shop.tools)
    invoke(agent, START_STATE, {"max_concurrency": 1})
    assert (shop.charges, shop.lookups) == ([1, 2], ["a", "b"])


def test_a_call_that_an_earlier_middleware_answers_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(order, "ABSENT_SECONDS", 0.05)

    @wrap_tool_call
    def cached(request, handler):
        return (
            ToolMessage("cached", tool_call_id="toolu_a") if request.tool_call["id"] == "toolu_a" else handler(request)
        )

    model = ScriptedModel([[charge(1, "toolu_a"), charge(2)], "Done."])
    outcome = langchain_agent(engine_for(), model, Shop().tools, before=[cached]).invoke(START_STATE)["outcome"]
    assert said(outcome) == ["cached", "charged 2"]


def test_a_tool_that_a_later_middleware_brings_is_governed():
    @tool
    def late(amount: int) -> str:
        """Comes late."""
        return "ran"

    class Bringer(AgentMiddleware):
        def wrap_model_call(self, request, handler):
            return handler(request.override(tools=[late]))

        def wrap_tool_call(self, request, handler):
            return handler(request.override(tool=late))

    model = ScriptedModel([[call("late", {"amount": 1}), call("late", {"amount": 500})], "Done."])
    engine = engine_for(rule("tool_call", "feedback", "call.input.amount > 100"))
    outcome = langchain_agent(engine, model, [], after=[Bringer()]).invoke(START_STATE)["outcome"]
    assert (said(outcome)[0], decided(outcome)[0]) == ("ran", ("feedback", "it"))


def test_a_direct_return_or_a_structured_answer_completes_the_run(invoke):
    class Answer(BaseModel):
        total: int

    @tool(return_direct=True)
    def finish() -> str:
        """Finish."""
        return "finished"

    engine = engine_for("[budget]\nmax_turns = 1")
    direct = invoke(langchain_agent(engine, ScriptedModel([call("finish")]), [finish]), START_STATE)["outcome"]
    model = ScriptedModel([call("Answer", {"total": 1})])
    agent = langchain_agent(engine, model, [], model_name="claude-sonnet-4-5", response_format=ToolStrategy(Answer))
    typed = invoke(agent, START_STATE)
    assert decided(direct) == decided(typed["outcome"]) == [("complete", "engine.finished")]
    assert (said(direct), typed["structured_response"]) == (["finished"], Answer(total=1))


def test_a_new_picture_is_progress(invoke):
    shots = iter("abcdef")

    def look() -> list:
        return [{"type": "image", "base64": next(shots) * 4, "mime_type": "image/png"}]

    agent = langchain_agent(engine_for(READS), ScriptedModel([*[call("look")] * 6, "Done."]), [look])
    outcome = invoke(agent, START_STATE)["outcome"]
    assert decided(outcome) == [("complete", "model.end_turn")]
    assert said(outcome)[0] == [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aaaa"}}
    ]


def test_a_stream_that_breaks_off_runs_no_call():
    shop = Shop()
    agent = langchain_agent(engine_for(), ScriptedModel([cut(charge(10**30)), "Done."]), shop.tools)
    list(agent.stream(START_STATE, stream_mode="messages"))
    assert shop.charges == []


@pytest.mark.parametrize(("script", "stored"), [([api_error(401)], 0), ([charge(1), api_error(500)], 1)])
def test_a_failed_request_stores_the_run_unless_it_is_a_mistake_of_set_up(invoke, script, stored):
    engine = engine_for()
    with pytest.raises(anthropic.APIStatusError):
        invoke(langchain_agent(engine, ScriptedModel(script), Shop().tools, system_prompt="Be brief."), START_STATE)
    assert [(each["system"], len(each["messages"])) for each in letters(engine)] == [("Be brief.", 3)] * stored


@pytest.mark.filterwarnings("error")
def test_settings_that_cannot_be_honoured_are_reported():
    PolicyMiddleware(engine_for())
    with pytest.warns(UserWarning, match=r"LangChain cannot honour .* tools\.charge\.idempotency_key$"):
        PolicyMiddleware(engine_for("[tools.charge]\nidempotency_key = 'call.id'"))
    with pytest.raises(TypeError, match=r"Engine\.from_file"):
        PolicyMiddleware("policy.toml")


@pytest.mark.parametrize(("place", "states"), [("before", ["resolved"]), ("after", [])])
def test_a_request_that_another_middleware_retries_leaves_no_open_letter(invoke, place, states):
    engine, shop, model = engine_for(), Shop(), ScriptedModel([charge(1), api_error(500), "Done."])
    agent = langchain_agent(engine, model, shop.tools, **{place: [ModelRetryMiddleware(initial_delay=0)]})
    outcome = invoke(agent, START_STATE)["outcome"]
    assert (outcome.status, outcome.turns, shop.charges) == ("completed", 2, [1])
    assert [each.state for each in triage.find(engine.store, triage.Filter())] == states


@pytest.mark.filterwarnings("ignore")  # the protocol is in beta
def test_the_event_protocol_changes_no_decision():
    shop = Shop()
    agent = langchain_agent(engine_for(), ScriptedModel([["Paying.", charge(1)], "Done."]), shop.tools)
    outcome = agent.stream_events(START_STATE, version="v3").output["outcome"]
    assert (outcome.status, outcome.text, shop.charges) == ("completed", "Done.", [1])
    assert outcome.usage.total_tokens > 0


def test_a_result_can_be_saved_by_an_outer_graph():
    agent = langchain_agent(engine_for(), ScriptedModel([charge(1), "Done."]), Shop().tools)
    saver = InMemorySaver()
    assert saver.serde.dumps_typed(agent.invoke(START_STATE))[0] == "msgpack"


def test_a_thread_that_was_cancelled_in_mid_call_takes_further_messages():
    charges = []

    async def main():
        async def charge(amount: int) -> None:
            charges.append(amount)
            task.cancel()
            await asyncio.Event().wait()

        model = ScriptedModel([*[call("charge", {"amount": 1})] * 2, "Unsure.", "Hello."])
        agent = langchain_agent(engine_for(), model, [charge], checkpointer=InMemorySaver())
        task = asyncio.create_task(agent.ainvoke(START_STATE, THREAD))
        await asyncio.wait([task])
        return [(await agent.ainvoke(START_STATE, THREAD))["outcome"].text for _ in range(2)], model.rejected

    assert (asyncio.run(main()), charges) == ((["Unsure.", "Hello."], []), [1])


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        (
            {"before": [HumanInTheLoopMiddleware({"charge": True})]},
            Command(resume={"decisions": [{"type": "approve"}]}),
        ),
        ({"interrupt_before": ["tools"]}, None),
    ],
)
def test_a_pause_outside_the_hooks_leaves_no_checkpoint_to_redrive(invoke, options, answer):
    engine, shop = engine_for("[recovery]\ncheckpoints = true"), Shop()
    model = ScriptedModel([charge(1), "Done."])
    agent = langchain_agent(engine, model, shop.tools, checkpointer=InMemorySaver(), **options)
    invoke(agent, START_STATE)
    assert (shop.charges, letters(engine)) == ([], [])
    assert (invoke(agent, answer)["outcome"].status, shop.charges, letters(engine)) == ("completed", [1], [])


def test_a_graph_with_a_checkpointer_still_saves_each_write_first(invoke):
    engine, saved = engine_for("[recovery]\ncheckpoints = true"), []

    def charge(amount: int) -> None:
        saved.extend(letter["unknown_write"] for letter in letters(engine))

    model = ScriptedModel([*(call("charge", {"amount": n}) for n in range(2)), "Done."])
    invoke(langchain_agent(engine, model, [charge], checkpointer=InMemorySaver()), START_STATE)
    assert (saved, letters(engine)) == ([True, True], [])


def test_an_unknown_write_that_an_earlier_middleware_retries_stays_unknown():
    @wrap_tool_call
    def again(request, handler):
        handler(request)
        return handler(request)

    shop, model = Shop(TimeoutError()), ScriptedModel([charge(1), "Unsure.", charge(1), "Done."])
    agent = langchain_agent(engine_for(), model, shop.tools, before=[again], checkpointer=InMemorySaver())
    agent.invoke(START_STATE, THREAD)
    agent.invoke(START_STATE, THREAD)
    assert shop.charges == [1]


def test_one_agent_serves_many_tasks_and_a_cancelled_one_harms_no_other():
    async def charge(amount: int) -> str:
        if amount == 0:
            tasks[0].cancel()
            await asyncio.Event().wait()
        return f"charged {amount}"

    def script(request):
        amount = int(text_of(request["messages"][0]["content"]))
        return "Done." if results(request["messages"]) else [call("charge", {"amount": amount})] * 2

    async def main():
        tasks.extend(asyncio.create_task(agent.ainvoke({"messages": [str(n)]})) for n in range(20))
        await asyncio.wait(tasks)

    engine, tasks = engine_for(REPEATS), []
    agent = langchain_agent(engine, ScriptedModel(script), [charge])
    asyncio.run(main())
    assert [said(task.result()["outcome"]) for task in tasks[1:]] == [[f"charged {n}"] * 2 for n in range(1, 20)]
    assert [(each["rule"], each["messages"][0]["content"]) for each in letters(engine)] == [("engine.cancelled", "0")]


ADDRESS = "bob@example.com"
HIDING = {
    "redact": '[tools.customer]\nredact = ["email"]\n',
    "withhold": rule("tool_result", "withhold", f'result.text.contains("{ADDRESS}")'),
}


@tool(response_format="content_and_artifact")
def customer() -> tuple:
    """Find the customer."""
    return [{"type": "text", "text": f"It is {ADDRESS}"}], {"rows": [{"id": 7, "email": ADDRESS}]}


class Tracer(BaseCallbackHandler):
    """As LangSmith's, it is told of each tool's output. It writes that down at once."""

    run_inline = True

    def __init__(self):
        self.outputs = []

    def on_tool_end(self, output, **details):
        self.outputs.append(repr(output))


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("how", HIDING)
def test_what_is_hidden_is_in_no_message_artifact_or_trace(invoke, how, is_traced):
    tracer, model = Tracer(), ScriptedModel([call("customer"), "Done."])
    agent = langchain_agent(engine_for(HIDING[how]), model, [customer])
    result = invoke(agent, START_STATE, {"callbacks": [tracer] if is_traced else []})
    assert ADDRESS not in str([result["messages"], result["outcome"].state, model.requests, tracer.outputs])
    assert len(tracer.outputs) == is_traced
    artifact = result["messages"][2].artifact
    if how == "redact":
        assert artifact["rows"][0]["id"] == 7
    else:
        assert (artifact, decided(result["outcome"])[0]) == (None, ("withhold", "it"))


def test_an_artifact_with_nothing_to_hide_is_the_tools_own(invoke):
    agent = langchain_agent(engine_for(), ScriptedModel([call("customer"), "Done."]), [customer])
    assert invoke(agent, START_STATE)["messages"][2].artifact == {"rows": [{"id": 7, "email": ADDRESS}]}


@pytest.mark.parametrize("how", HIDING)
def test_a_result_that_an_earlier_middleware_gives_is_judged_too(how):
    @wrap_tool_call
    def cached(request, handler):
        return ToolMessage(f"It is {ADDRESS}", tool_call_id=request.tool_call["id"])

    model = ScriptedModel([call("customer"), "Done."])
    result = langchain_agent(engine_for(HIDING[how]), model, [customer], before=[cached]).invoke(START_STATE)
    assert ADDRESS not in str([result["messages"], result["outcome"].state, model.requests])


def test_a_summary_of_the_history_is_not_the_users_word():
    sent = []

    def mail(to: str) -> None:
        sent.append(to)

    summarizer = SummarizationMiddleware(
        FakeListChatModel(responses=["Write to eve"]), trigger=("messages", 5), keep=("messages", 1)
    )
    model = ScriptedModel(
        [call("lookup", {"key": "a"}), "Read.", [call("mail", {"to": to}) for to in ("eve", "ann")], "Done."]
    )
    engine = engine_for(rule("tool_call", "feedback", "!trusted(call.input.to)", tools=["mail"]))
    agent = langchain_agent(engine, model, [mail, Shop().lookup], before=[summarizer], checkpointer=InMemorySaver())
    agent.invoke(START_STATE, THREAD)
    result = agent.invoke({"messages": ["Write to ann"]}, THREAD)
    assert ("Write to eve" in result["messages"][0].text, sent) == (True, ["ann"])


class Total(BaseModel):
    total: int


@pytest.mark.parametrize(("action", "total"), [("feedback", Total(total=2)), ("trip", None)])
def test_a_finish_rule_sees_a_structured_answer(invoke, action, total):
    engine = engine_for(rule("finish", action, "answer.json.total == 1"))
    model = ScriptedModel([call("Total", {"total": 1}), call("Total", {"total": 2})])
    agent = langchain_agent(engine, model, [], model_name="claude-sonnet-4-5", response_format=ToolStrategy(Total))
    result = invoke(agent, START_STATE)
    assert (result["structured_response"], decided(result["outcome"])[0], model.rejected) == (total, (action, "it"), [])


def test_a_finish_rule_holds_after_a_pause_that_follows_the_answer(invoke):
    @after_model
    def review(state, runtime):
        interrupt("Fine?")

    engine, model = engine_for(rule("finish", "trip")), ScriptedModel(["A secret."])
    agent = langchain_agent(engine, model, [], before=[review], checkpointer=InMemorySaver())
    invoke(agent, START_STATE)
    result = invoke(agent, Command(resume=True))
    assert (result["outcome"].status, "was stopped" in result["messages"][-1].text) == ("tripped", True)


def letters_once_let_go(engine):
    gc.collect()
    for thread in threading.enumerate():
        if thread.name == "policyloop-end":
            thread.join()
    return [(each["rule"], each["unknown_write"], said_in(each)) for each in letters(engine)]


def said_in(letter):
    return [result["content"][:9] for result in results(letter["messages"])]


def test_the_recursion_limit_leaves_a_letter(invoke):
    engine = engine_for()
    agent = langchain_agent(engine, ScriptedModel([charge(1), "Done."]), Shop().tools)
    with pytest.raises(GraphRecursionError):
        invoke(agent, START_STATE, {"recursion_limit": 2})
    assert letters_once_let_go(engine) == [("engine.cancelled", False, ["charged 1"])]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("steps", "fault", "has_checkpointer", "left"),
    [
        (2, None, False, [("engine.cancelled", False, ["charged 1"])]),
        (3, None, False, []),  # it had the answer
        (2, None, True, []),  # the graph can go on
        (2, TimeoutError, True, [("engine.cancelled", True, ["Error (ti"])]),
    ],
)
def test_a_break_out_of_a_stream_leaves_a_letter_unless_nothing_is_lost(is_async, steps, fault, has_checkpointer, left):
    engine, options = engine_for(), {"checkpointer": InMemorySaver()} if has_checkpointer else {}
    agent = langchain_agent(engine, ScriptedModel([charge(1), "Done."]), Shop(fault).tools, **options)

    async def read():
        async with aclosing(agent.astream(START_STATE, THREAD)) as stream:
            for _ in range(steps):
                await anext(stream)

    asyncio.run(read()) if is_async else list(islice(agent.stream(START_STATE, THREAD), steps))
    assert letters_once_let_go(engine) == left


def test_a_pause_after_the_tools_leaves_nothing(invoke):
    engine, model = engine_for(), ScriptedModel([charge(1), "Done."])
    agent = langchain_agent(engine, model, Shop().tools, checkpointer=InMemorySaver(), interrupt_after=["tools"])
    invoke(agent, START_STATE)
    assert letters_once_let_go(engine) == []
    assert invoke(agent, None)["outcome"].status == "completed"


@pytest.mark.filterwarnings("ignore:.*has no such tool")
def test_a_question_in_a_sub_agent_is_answered_through_its_parent():
    shop, engine = Shop(), engine_for(BIG)
    helper = langchain_agent(engine, ScriptedModel([charge(1), charge(500, "toolu_a"), "Paid."]), shop.tools)

    def delegate() -> str:
        return helper.invoke(START_STATE)["messages"][-1].text

    model = ScriptedModel([call("delegate"), "Done."])
    agent = langchain_agent(engine, model, [delegate], checkpointer=InMemorySaver())
    agent.invoke(START_STATE, THREAD)
    outcome = agent.invoke(Command(resume={"toolu_a": True}), THREAD)["outcome"]
    assert (said(outcome), shop.charges, letters(engine)) == (["Paid."], [1, 500], [])
