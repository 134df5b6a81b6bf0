"""Requests, stop reasons, API errors and streams."""

import json

import anthropic
import anyio
import httpx2
import pytest

from policyloop import Engine, events
from policyloop.testing import ScriptedModel, api_error, call, cut, raw, reply
from tests.support.runs import MODEL, TASK, Driver, Shop, decided, engine_for, said

CHARGE, LOOKUP = call("charge", {"amount": 1200}), call("lookup", {"key": "a"})
SERVER_CALL = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {}}


@pytest.mark.parametrize(
    ("reason", "status"),
    [
        ("model_context_window_exceeded", "truncated"),
        ("refusal", "tripped"),
        ("something_new", "tripped"),
    ],
)
def test_only_tool_use_runs_a_call(run, reason, status):
    shop = Shop()
    outcome = run([reply("So.", CHARGE, stop_reason=reason)], shop.tools)
    assert (outcome.status, outcome.rule, shop.charges) == (status, f"model.{reason}", [])
    assert "was not run" in said(outcome)[0]


def test_a_cut_answer_is_truncated_and_an_empty_one_is_complete(run):
    outcome = run([reply("Half", stop_reason="max_tokens")])
    assert (outcome.status, outcome.text) == ("truncated", "Half")
    outcome = run([reply()])
    assert (outcome.status, outcome.text, outcome.messages) == ("completed", "", TASK)


def test_compaction_is_kept(run):
    block = {"type": "compaction", "content": "So far."}
    assert run([reply(block, stop_reason="compaction"), "Done."], betas=["compact"]).text == "Done."
    assert run.requests[1]["messages"][1]["content"] == [block]


def test_a_failed_schema_is_resent_a_bounded_number_of_times(run):
    shop = Shop()
    outcome = run(lambda request: reply(CHARGE, stop_reason="schema_enforcement_failed"), shop.tools)
    assert (outcome.status, outcome.messages, len(run.requests), shop.charges) == ("tripped", TASK, 4, [])


@pytest.mark.parametrize(
    "bad",
    [
        raw("<html>Gateway</html>"),
        raw(""),
        raw({"content": "text", "stop_reason": "end_turn"}),
        raw('event: content_block_delta\ndata: {"type": "content_block_delta", "index": 4, "delta": {}}\n\n'),
        raw("event: message_start\ndata: {\n\n"),
        reply(call("charge", {"amount": float("nan")})),
        httpx2.ConnectError("refused"),
        httpx2.ReadTimeout("slow"),
        api_error(500),
    ],
)
def test_a_bad_reply_is_asked_for_again(run, bad):
    outcome = run([bad, "Done."], Shop().tools)
    assert decided(outcome) == [("retry", "retry.transient"), ("complete", "model.end_turn")]


def test_unclosed_json_in_a_whole_stream_never_runs():
    shop, scripted = Shop(), ScriptedModel([CHARGE])
    request = httpx2.Request("POST", "http://x/", json={"model": MODEL, "messages": TASK, "stream": True})
    stream = scripted.handler(request).text
    assert stream.count('0}"') == 1
    Driver(stream=True)([raw(stream.replace('0}"', '"')), "Done."], shop.tools)
    assert shop.charges == []


@pytest.mark.parametrize("status", [400, 401, 403, 404])
def test_a_refused_first_request_raises_and_a_later_one_trips(run, status):
    with pytest.raises(anthropic.APIStatusError):
        run([api_error(529), api_error(status)])
    assert run([LOOKUP, api_error(status)], Shop().tools).dead_letter_id


@pytest.mark.parametrize(
    "final",
    [api_error(429, error_code="enforced_spend_limit_reached"), api_error(500, headers={"x-should-retry": "false"})],
)
def test_what_will_not_clear_is_not_retried(run, final):
    assert (run([final]).rule, len(run.requests)) == ("model.request_failed", 1)


def test_caching_begins_with_the_second_request(run):
    def marks(policy="", **options):
        run([LOOKUP, "Done."], Shop().tools, policy, **options)
        return ["cache_control" in request for request in run.requests]

    assert marks() == [False, True]
    assert marks("model.cache = false") == [False, False]
    assert marks(system=[{"type": "text", "text": "Long.", "cache_control": {"type": "ephemeral"}}]) == [False, False]


def test_a_forced_tool_choice_holds_for_the_first_turn(run):
    forced = {"type": "tool", "name": "lookup", "disable_parallel_tool_use": True}
    run([LOOKUP, "Done."], Shop(ValueError()).tools, tool_choice=forced, model="claude-sonnet-4-6")
    assert [each["tool_choice"] for each in run.requests] == [
        forced,
        {"type": "auto", "disable_parallel_tool_use": True},
    ]


def test_a_programmatic_call_gets_its_container_and_no_text(run):
    asked = {**LOOKUP, "caller": {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}}
    outcome = run([reply(SERVER_CALL, asked, container={"id": "box_1"})], Shop().tools, "budget.max_turns = 1")
    assert run.requests[1]["container"] == "box_1"
    assert "no more tools" in said(outcome)[0]


def test_odd_replies_are_made_sendable(run):
    twin = {**LOOKUP, "id": "call_0"}
    outcome = run([[" ", twin, twin], ["lone \ud83d", twin], "Done."], Shop().tools, max_tokens=64_000)
    assert said(outcome) == ["value of a"] * 3
    assert outcome.messages[3]["content"][0]["text"] == "lone \ufffd"


def test_sdk_objects_are_taken_and_the_callers_list_is_left_alone(run):
    earlier = ScriptedModel(["Hello."]).client().messages.create(model=MODEL, max_tokens=9, messages=TASK)
    messages = [*TASK, {"role": "assistant", "content": earlier.content}, *TASK]
    outcome = run(["Done."], messages=messages, system=anthropic.omit)
    assert len(messages) == 3
    assert json.loads(json.dumps(outcome.state))["messages"][1]["content"] == [{"type": "text", "text": "Hello."}]


@pytest.mark.parametrize("is_async", [False, True])
def test_deltas_add_up_to_the_answer_after_a_reset(is_async):
    shown = []

    async def show(event):
        if isinstance(event, events.TextDelta):
            shown.append(event.text)
        elif isinstance(event, events.StreamReset):
            shown.clear()

    outcome = Driver(is_async, stream=True)([cut("A first try, cut."), "The whole answer."], on_event=show)
    assert "".join(shown) == outcome.text == "The whole answer."
    assert len(outcome.state["run"]["ledger"]) == 2  # the dropped stream is paid for too


def test_a_stream_of_pings_ends_with_the_run():
    engine = engine_for("budget.max_duration = '1m'")

    def pings():
        while True:
            engine.shared.clock.advance(10)
            yield b'event: ping\ndata: {"type": "ping"}\n\n'

    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=pings()))
    client = anthropic.Anthropic(api_key="x", http_client=httpx2.Client(transport=transport))
    assert engine.run(client, model=MODEL, max_tokens=9, messages=TASK, stream=True).rule == "budget.max_duration"


def test_a_failing_listener_does_not_harm_the_run(run):
    with pytest.warns(RuntimeWarning, match="on_event raised ZeroDivisionError"):
        assert run([LOOKUP, "Done."], Shop().tools, on_event=lambda event: 1 / 0).text == "Done."


def test_mistakes_of_set_up_raise_at_once():
    request, model = {"model": MODEL, "max_tokens": 9, "messages": TASK}, ScriptedModel([])
    for client, options, why in [
        (model.async_client(), {}, "use arun"),
        ("key", {}, "Anthropic client"),
        (model.client(), {"temperature": 0}, "temperature"),
        (model.client(), {"messages": "Hello"}, "messages must be a list"),
    ]:
        with pytest.raises(TypeError, match=why):
            Engine().run(client, **{**request, **options})


@pytest.mark.parametrize(
    "last",
    [
        reply(SERVER_CALL, stop_reason="pause_turn"),
        reply(SERVER_CALL, {**LOOKUP, "caller": {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}}),
        reply("So.", SERVER_CALL, stop_reason="refusal"),
        reply({"type": "thinking", "thinking": "Hm", "signature": ""}, stop_reason="refusal"),
    ],
)
def test_a_chat_can_go_on_after_any_ending(run, last):
    ended = run([last], Shop().tools, "budget = { max_turns = 1, on_exhausted = 'trip' }", container="box")
    assert run(["Hello."], Shop().tools, previous=ended.state, messages=[{"role": "user", "content": "Well?"}]).text


def test_an_async_listener_hears_the_end_under_an_anyio_scope():
    heard = []

    async def listen(event):
        await anyio.lowlevel.checkpoint()
        heard.append(event)

    async def main():
        with anyio.CancelScope() as scope:

            async def hang():
                scope.cancel()
                await anyio.sleep_forever()

            client = ScriptedModel([call("hang")]).async_client()
            await Engine().arun(client, tools=[hang], on_event=listen, model=MODEL, max_tokens=9, messages=TASK)

    anyio.run(main)
    assert heard[-1].outcome.dead_letter_id
