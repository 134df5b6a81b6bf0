"""Both adapters with the frameworks' own test models, which behave as other providers' do."""

import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ModelResponse, TextPart, Tool, ToolCallPart
from pydantic_ai.messages import UserPromptPart
from pydantic_ai.models.function import FunctionModel

from policyloop.integrations.langchain import PolicyMiddleware
from policyloop.integrations.pydantic_ai import PolicyCapability
from tests.support.runs import TASK, Shop, assert_sendable, decided, engine_for, rule, said

ID = "call_0"  # of every call, as from a server that numbers each reply's calls from zero


class FakeChat(GenericFakeChatModel):
    choices: list = []  # noqa: RUF012 - pydantic copies it

    def bind_tools(self, tools, *, tool_choice=None, **options):
        self.choices.append(tool_choice)
        return self


def ai(step, **facts):
    if isinstance(step, str):
        return AIMessage(step, response_metadata=facts)
    return AIMessage("", tool_calls=[{"name": step[0], "args": step[1], "id": ID}], response_metadata=facts)


def langchain_agent(policy, model, tools):
    tools = [StructuredTool.from_function(fn, name=name, description="A tool.") for name, fn in tools.items()]
    return create_agent(model, tools, middleware=[PolicyMiddleware(engine_for(policy))], checkpointer=InMemorySaver())


def pydantic_agent(policy, steps, tools, **options):
    parts = (TextPart(step) if isinstance(step, str) else ToolCallPart(*step, ID) for step in steps)
    model = FunctionModel(lambda messages, info: ModelResponse([next(parts)]))
    tools = [Tool(fn, name=name) for name, fn in tools.items()]
    return Agent(model, tools=tools, capabilities=[PolicyCapability(engine_for(policy))], **options)


def ask(agent):
    return agent.invoke({"messages": TASK}, {"configurable": {"thread_id": "1"}})["outcome"]


def langchain_chat(policy, steps, tools):
    agent = langchain_agent(policy, FakeChat(messages=map(ai, steps)), tools)
    while True:
        yield ask(agent)


def pydantic_chat(policy, steps, tools):
    agent, history = pydantic_agent(policy, steps, tools), None
    while True:
        result = agent.run_sync("Go.", message_history=history)
        history = result.all_messages()
        yield result.metadata["outcome"]


def charge(amount):
    return "charge", {"amount": amount}


each_framework = pytest.mark.parametrize("chat", [langchain_chat, pydantic_chat])


@each_framework
def test_calls_that_share_an_id_are_remembered_apart(chat):
    shop = Shop(None, TimeoutError())
    steps = [charge(1), charge(2), charge(3), "Unsure.", charge(2), charge(1), "Done."]
    outcomes = chat("", steps, {"charge": shop.charge})
    assert_sendable(next(outcomes).messages)
    assert (decided(next(outcomes))[0], shop.charges) == (("feedback", "engine.unknown_write"), [1, 2, 3, 1])


@each_framework
def test_a_rule_sees_which_of_them_failed(chat):
    shop, once = Shop(ValueError()), "run.history.exists(c, c.ok && c.input == call.input)"
    steps = [charge(1), charge(2), "Half.", charge(1), charge(2), "Done."]
    outcomes = chat(rule("tool_call", "feedback", once), steps, {"charge": shop.charge})
    next(outcomes), next(outcomes)
    assert shop.charges == [1, 2, 1]


@each_framework
def test_unknown_tools_that_share_an_id_are_each_fed_back(chat):
    outcome = next(chat("", [*(("nope", {"n": n}) for n in range(4)), "Done."], {"charge": Shop().charge}))
    assert (outcome.status, [each.kind for each in outcome.failed_calls]) == ("completed", ["unknown_tool"] * 4)


@each_framework
@pytest.mark.unsendable_history
def test_a_tool_may_have_a_name_that_only_other_providers_take(chat):
    outcome = next(chat("", [("shop.charge", {"amount": 1}), "Done."], {"shop.charge": Shop().charge}))
    assert said(outcome) == ["charged 1"]


@each_framework
def test_an_input_that_is_not_json_is_fed_back(chat):
    def scale(by: float) -> float:
        return by

    outcome = next(chat("", [("scale", {"by": float("nan")}), "Done."], {"scale": scale}))
    assert (outcome.status, [each.kind for each in outcome.failed_calls]) == ("completed", ["invalid_input"])


@pytest.mark.parametrize(
    ("facts", "charges"),
    [
        ({"finish_reason": "length"}, []),
        ({"finish_reason": "MAX_TOKENS"}, []),
        ({"stopReason": "max_tokens"}, []),
        ({"done_reason": "length"}, []),
        ({"finish_reason": "tool_calls"}, [1]),
        ({"stop_reason": "stop"}, [1]),
    ],
)
def test_each_providers_stop_reason_is_read(facts, charges):
    shop, model = Shop(), FakeChat(messages=iter([ai(charge(1), **facts), ai("Done.", stop_reason="stop")]))
    assert (ask(langchain_agent("", model, {"charge": shop.charge})).status, shop.charges) == ("completed", charges)


def test_a_summary_is_asked_for_in_langchains_own_words():
    model = FakeChat(messages=iter([ai(charge(1)), "So far."]))
    outcome = ask(langchain_agent("[budget]\nmax_turns = 1", model, {"charge": Shop().charge}))
    assert (outcome.text, model.choices) == ("So far.", [None, "none"])


def test_a_pending_call_has_the_id_that_the_framework_wants_answered():
    shop, policy = Shop(), rule("tool_call", "ask", "call.input.amount > 1")
    steps, outputs = [charge(1), charge(2), "Done."], [str, DeferredToolRequests]
    agent = pydantic_agent(policy, steps, {"charge": shop.charge}, output_type=outputs)
    paused = agent.run_sync("Pay.")
    answers = DeferredToolResults(approvals={paused.metadata["outcome"].pending[0].id: True})
    result = agent.run_sync(message_history=paused.all_messages(), deferred_tool_results=answers)
    assert shop.charges == [1, 2]
    assert_sendable(result.metadata["outcome"].messages)


def test_a_prompt_in_one_message_with_results_has_a_fresh_budget():
    steps = [charge(1), charge(2), "So far.", charge(3), "Done."]
    agent = pydantic_agent("[budget]\nmax_turns = 2", steps, {"charge": Shop().charge})
    history = agent.run_sync("Pay.").all_messages()[:-1]
    history[-1].parts = [*history[-1].parts, UserPromptPart("Once more.")]
    assert agent.run_sync(message_history=history).metadata["outcome"].status == "completed"
