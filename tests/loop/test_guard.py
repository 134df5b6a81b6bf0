import asyncio

import anthropic
import pytest

from policyloop import AlreadyResumed, Engine, Tool, ToolError
from policyloop.store import triage
from policyloop.testing import ScriptedModel, VirtualClock, api_error, call, thinking
from tests.support.runs import Shop

REQUEST = {"model": "claude-sonnet-5-6", "max_tokens": 100}
ASKS = 'version = 1\n[[rules]]\nid = "check"\non = "tool_call"\naction = "ask"'


def hello():
    return [{"role": "user", "content": "Hello."}]


def lookup(id: int) -> str:
    if id < 0:
        raise ToolError("No such record.", kind="not_found")
    return f"record {id}"


def finish(guard, model):
    while not guard.done:
        guard.step(model.client().messages.create(**guard.request))
    assert not model.rejected
    return guard.outcome


@pytest.mark.parametrize("form", [lambda message: message, lambda message: message.to_dict()], ids=["sdk", "dict"])
def test_a_host_that_keeps_its_own_history_ends_with_the_runs(form):
    model, messages = ScriptedModel([[thinking("Hm."), call("lookup", {"id": 7}, id="toolu_1")], "Found."]), hello()
    with Engine().guard(tools=[lookup], messages=messages, **REQUEST) as guard:
        steps, tools = [], guard.request["tools"]
        while not guard.done:
            steps.append(guard.step(form(model.client().messages.create(messages=messages, tools=tools, **REQUEST))))
            messages += steps[-1].messages
    assert [(step.next, step.done) for step in steps] == [("continue", False), ("stop", True)]
    assert steps[0].results == [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "record 7"}]
    assert (steps[1].outcome.status, steps[1].outcome.text) == ("completed", "Found.")
    assert messages == guard.outcome.messages


def test_a_streamed_message_is_taken():
    model = ScriptedModel([["Looking.", call("lookup", {"id": 7})], "Found."])
    with Engine().guard(tools=[lookup], messages=hello(), **REQUEST) as guard:
        while not guard.done:
            with model.client().messages.stream(**guard.request) as stream:
                guard.step(stream.get_final_message())
    assert guard.outcome.text == "Found."
    assert model.requests[1]["messages"][1]["content"][0] == {"type": "text", "text": "Looking."}


def test_a_forced_summary_is_asked_for_without_tools():
    model = ScriptedModel(lambda request: call("lookup", {"id": -1}))
    with Engine().guard(tools=[lookup], messages=hello(), **REQUEST) as guard:
        steps = [guard.step(model.client().messages.create(**guard.request)) for _ in range(4)]
    assert [step.next for step in steps] == ["continue", "continue", "summarize", "stop"]
    assert model.requests[3]["tool_choice"] == {"type": "none"}
    assert (guard.outcome.status, guard.outcome.rule) == ("summarized", "repeated-failure")


def test_a_failed_request_waits_by_the_policy_and_then_trips():
    clock = VirtualClock()
    client = ScriptedModel(lambda request: api_error(500)).client().with_options(max_retries=0)
    with Engine(clock=clock).guard(messages=hello(), **REQUEST) as guard:
        while not guard.done:
            with pytest.raises(anthropic.APIError) as raised:
                client.messages.create(**guard.request)
            guard.failed(raised.value)
    assert (guard.outcome.rule, len(clock.sleeps)) == ("model.request_failed", 3)


def test_an_exception_that_leaves_the_block_stores_a_letter_that_can_be_resumed():
    engine, model = Engine(), ScriptedModel([call("lookup", {"id": 7}), "Found."])
    with pytest.raises(KeyError) as raised, engine.guard(tools=[lookup], messages=hello(), **REQUEST) as guard:
        guard.step(model.client().messages.create(**guard.request))
        raise KeyError("a bug of the host")
    letter_id = guard.outcome.dead_letter_id
    assert letter_id in raised.value.__notes__[0]
    assert len(engine.store.get(letter_id)["messages"]) == 3
    with engine.guard(tools=[lookup], resume=letter_id) as guard:
        assert finish(guard, model).text == "Found."


def test_leaving_early_stores_the_run_and_says_so():
    engine = Engine()
    with pytest.warns(RuntimeWarning, match="every reply"), engine.guard(messages=hello(), **REQUEST) as guard:
        pass
    assert engine.store.get(guard.outcome.dead_letter_id)["rule"] == "engine.cancelled"


def test_a_pause_is_resumed_once():
    engine, model = Engine.from_toml(ASKS), ScriptedModel([call("lookup", {"id": 7}), "Found."])
    with engine.guard(tools=[lookup], messages=hello(), **REQUEST) as guard:
        paused = finish(guard, model)
    assert (paused.status, paused.messages) == ("paused", hello())
    answer = {"tools": [lookup], "resume": paused.state, "approvals": {paused.pending[0].id: True}}
    with engine.guard(**answer) as guard:
        assert guard.messages[-1]["content"][0]["content"] == "record 7"
        assert finish(guard, model).status == "completed"
    with pytest.raises(AlreadyResumed), engine.guard(**answer):
        pass


def test_a_cancelled_step_stores_the_write_as_unknown():
    engine = Engine()

    async def main():
        async def pay() -> None:
            task.cancel()
            await asyncio.Event().wait()

        task = asyncio.current_task()
        with pytest.raises(asyncio.CancelledError):
            async with engine.aguard(tools=[pay], messages=hello(), **REQUEST) as guard:
                await guard.step(await ScriptedModel([call("pay")]).async_client().messages.create(**guard.request))
        return guard.outcome

    assert engine.store.get(asyncio.run(main()).dead_letter_id)["unknown_write"]


def test_misuse_is_named():
    engine, message = Engine(), ScriptedModel(["Hi."]).client().messages.create(messages=hello(), **REQUEST)
    guard = engine.guard(messages=hello(), **REQUEST)
    with pytest.raises(RuntimeError, match="enter the guard first"):
        guard.step(message)
    with guard:
        with pytest.raises(RuntimeError, match="has not ended"):
            _ = guard.outcome
        with pytest.raises(TypeError, match="the whole Message"):
            guard.step(message.content)
        assert guard.step(message).done
        with pytest.raises(RuntimeError, match=r"has ended \(completed"):
            guard.step(message)
    with pytest.raises(RuntimeError, match="one run"), guard:
        pass
    with pytest.raises(TypeError, match="either messages="), engine.guard(**REQUEST):
        pass


def test_the_results_alone_do_for_a_host_that_appends_its_own_replies():
    engine, sent = Engine.from_toml("[budget]\nmax_turns = 2"), []
    with engine.guard(tools=[lookup], messages=hello()) as guard:
        for id in (1, 2):  # from a server that numbers every reply's calls from zero
            reply = {"content": [call("lookup", {"id": id}, id="call_0")], "stop_reason": "tool_use"}
            sent += guard.step(reply).results
        guard.step({"content": [{"type": "text", "text": "Two found."}], "stop_reason": "end_turn"})
    assert [(each["type"], each["tool_use_id"]) for each in sent] == [("tool_result", "call_0")] * 2
    assert sent[1]["content"].startswith("record 2\n\n") and "no more tools can be called" in sent[1]["content"]
    assert (guard.outcome.status, guard.outcome.text) == ("summarized", "Two found.")


def test_a_reply_that_is_given_twice_runs_once():
    shop, client = Shop(), ScriptedModel([call("charge", {"amount": 1}), "Done."]).client()
    with Engine().guard(tools=shop.tools, messages=hello(), **REQUEST) as guard:
        guard.step(reply := client.messages.create(**guard.request))
        with pytest.raises(ValueError, match="must not run twice"):
            guard.step(reply)
        guard.step(client.messages.create(**guard.request))
    assert (shop.charges, guard.outcome.status) == ([1], "completed")


def test_a_hosts_edits_to_a_request_reach_neither_the_run_nor_another():
    tool, model = Tool(lookup), ScriptedModel([*(call("lookup", {"id": n}) for n in range(6)), "Found."])
    system = [{"type": "text", "text": "Be brief."}]
    with Engine().guard(tools=[tool], messages=hello(), system=system, **REQUEST) as guard:
        while not guard.done:
            request = guard.request
            last = request["messages"][-1]["content"]
            for block in (request["tools"][-1], request["system"][-1], *(last if isinstance(last, list) else ())):
                block["cache_control"] = {"type": "ephemeral"}
            guard.step(model.client().messages.create(**request))
    assert "cache_control" not in str([tool.definition, guard.outcome.state])


@pytest.mark.parametrize("is_handed_over", [False, True])
def test_a_mistake_of_set_up_is_raised_and_leaves_no_letter(is_handed_over):
    engine, client = Engine(), ScriptedModel([api_error(401)]).client()
    with pytest.raises(anthropic.AuthenticationError), engine.guard(messages=hello(), **REQUEST) as guard:
        try:
            client.messages.create(**guard.request)
        except anthropic.APIError as error:
            if not is_handed_over:
                raise
            guard.failed(error)
    assert triage.find(engine.store, triage.Filter()) == []
