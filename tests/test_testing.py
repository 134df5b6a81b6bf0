import asyncio
import copy
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import pytest

from policyloop.testing import (
    ScriptedModel,
    VirtualClock,
    api_error,
    call,
    cut,
    raw,
    reply,
    request_problem,
    stream_error,
    thinking,
)

MODEL = "claude-sonnet-5-6"
USE = call("pay", id="a")
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "paid"}
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
PROGRAMMATIC = {**USE, "caller": {"type": "code_execution_20260120", "tool_id": "s"}}
MARK = {"cache_control": {"type": "ephemeral"}}
CLOSED = {"type": "object", "additionalProperties": False}


def text(words):
    return {"type": "text", "text": words}


def chat(*contents, **fields):
    """A request whose messages alternate, from the user's "hi"."""
    messages = [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(("hi", *contents))]
    return {"model": MODEL, "max_tokens": 100, "messages": messages, **fields}


def tool(name="pay", strict=False, **schema):
    return {"name": name, "strict": strict, "input_schema": {**CLOSED, **schema}}


def send(model, request=None, stream=False):
    messages = model.client().with_options(max_retries=0).messages
    if not stream:
        return messages.create(**request or chat())
    with messages.stream(**request or chat()) as events:
        return events.get_final_message()


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
def test_a_reply_arrives_whole(stream):
    step = reply(thinking("hm"), "Paying €5.", call("pay", {"to": ["é", 1]}), call("pay"), usage={"output_tokens": 9})
    model = ScriptedModel([step, "Done."])
    message = send(model, stream=stream)
    thought, words, first, second = message.content
    assert (thought.thinking, words.text, first.input, second.input) == ("hm", "Paying €5.", {"to": ["é", 1]}, {})
    assert first.id != second.id
    assert (message.stop_reason, message.model, message.usage.output_tokens) == ("tool_use", MODEL, 9)
    assert send(model, stream=stream).stop_reason == "end_turn"
    assert [request["messages"] for request in model.requests] == [chat()["messages"]] * 2


@both_ways
def test_message_fields_and_server_blocks(stream):
    model = ScriptedModel([reply(SEARCH, FOUND, stop_reason="stop_sequence", stop_sequence="END")])
    message = send(model, stream=stream)
    assert [block.to_dict() for block in message.content] == [SEARCH, FOUND]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "END")


def test_async_client():
    client = ScriptedModel([["One moment.", call("pay")]]).async_client()
    assert asyncio.run(client.messages.create(**chat())).content[1].name == "pay"


def test_a_vertex_client_names_its_model_in_the_url():
    http = httpx2.Client(transport=httpx2.MockTransport(ScriptedModel(["ok"]).handler))
    client = anthropic.AnthropicVertex(region="r", project_id="p", access_token="t", http_client=http)
    assert client.messages.create(**chat()).model == MODEL


def test_ids_are_deterministic_and_unique_across_threads():
    assert send(ScriptedModel([call("pay")])).content == send(ScriptedModel([call("pay")])).content
    step = call("pay")
    client = ScriptedModel(lambda request: step).client()
    with ThreadPoolExecutor(4) as pool:
        ids = set(pool.map(lambda _: client.messages.create(**chat()).content[0].id, range(40)))
    assert len(ids) == 40


def test_a_summary_takes_no_step():
    request = chat(tools=[tool()], tool_choice={"type": "none"})
    model = ScriptedModel(["step"], summary="so far")
    assert [send(model, request).content[0].text, send(model).content[0].text] == ["so far", "step"]
    assert send(ScriptedModel(["step"], summary=None), request).content[0].text == "step"


def test_a_script_that_has_run_out_says_so():
    with pytest.raises(anthropic.BadRequestError, match="script has run out"):
        send(ScriptedModel([]))


def test_api_error():
    step = api_error(429, headers={"retry-after": "7"}, error_code="enforced_spend_limit_reached")
    with pytest.raises(anthropic.RateLimitError) as caught:
        send(ScriptedModel([step]))
    assert (caught.value.type, caught.value.error_code) == ("rate_limit_error", "enforced_spend_limit_reached")
    assert caught.value.response.headers["retry-after"] == "7"


@both_ways
def test_stream_error(stream):
    with pytest.raises(anthropic.APIStatusError) as caught:
        send(ScriptedModel([stream_error()]), stream=stream)
    assert (caught.value.type, caught.value.status_code) == ("overloaded_error", 200 if stream else 529)


@pytest.mark.parametrize("input", [{}, {"amount": 1200}])
def test_a_cut_stream_ends_inside_the_json(input):
    client = ScriptedModel([cut([call("pay", input), "Paid."])]).client()
    events = list(client.messages.create(**chat(), stream=True))
    assert events[-1].type == "content_block_delta"
    sent = "".join(event.delta.partial_json for event in events if event.type == "content_block_delta")
    assert sent != json.dumps(input) and json.dumps(input).startswith(sent)


def test_transport_faults():
    model = ScriptedModel([cut("Hello"), raw("<html>Proxy</html>"), httpx2.ConnectError("refused")])
    with pytest.raises(ValueError):
        send(model)
    assert send(model) == "<html>Proxy</html>"
    with pytest.raises(anthropic.APIConnectionError):
        send(model)


ILLEGAL = [
    ("no tool_result", chat([USE], "and?")),
    ("no tool_result", chat([USE]) | {"model": "claude-haiku-4-5"}),
    ("must come first", chat([USE], [text("note"), RESULT])),
    ("no tool_use", chat("ok", [RESULT])),
    ("more than one", chat([USE], [RESULT, RESULT])),
    ("is repeated", chat([USE, USE], [RESULT])),
    ("is repeated", chat(*[[{**USE, "id": "toolu_1"}], [{**RESULT, "tool_use_id": "toolu_1"}]] * 2)),
    ("is_error", chat([USE], [{**RESULT, "is_error": True, "content": ""}])),
    ("is_error", chat([USE], [{**RESULT, "is_error": True, "content": [text("x"), {"type": "image"}]}])),
    ("blank", chat([USE], [{**RESULT, "content": [text("")]}])),
    ("blank", chat(" \n", "and?")),
    ("blank", chat(system=[text("")])),
    ("must not be empty", chat([], "and?")),
    ("at least one", chat(messages=[])),
    ("cache_control", chat("ok", [text("x") | MARK] * 2, system=[text("s") | MARK], tools=[tool() | MARK], **MARK)),
    ("forced", chat(tools=[tool()], tool_choice={"type": "any"})),
    ("prefill", chat("The answer is")),
    ("unresolved", chat([SEARCH, USE], [RESULT, text("note")])),
    ("unresolved", chat([SEARCH], "stop there")),
    ("programmatic", chat([PROGRAMMATIC], [RESULT, text("note")], container="c")),
    ("container", chat([PROGRAMMATIC], [RESULT])),
    ("name", chat(tools=[tool("files.read")])),
    ("unique", chat(tools=[tool(), tool()])),
    ("root", chat(tools=[tool(anyOf=[])])),
    ("at most 20", chat(tools=[tool(f"t{n}", strict=True) for n in range(21)])),
    ("minimum", chat(tools=[tool(strict=True, properties={"n": {"minimum": 1}})])),
    ("not closed", chat(tools=[tool(strict=True, additionalProperties=True)])),
    ("recursion", chat(tools=[tool(strict=True, properties={"next": {"$ref": "#"}})])),
]


@pytest.mark.parametrize(("reason", "body"), ILLEGAL)
def test_what_the_api_refuses_is_refused_and_takes_no_step(reason, body):
    model = ScriptedModel(["step"])
    with pytest.raises(anthropic.BadRequestError, match=reason):
        send(model, body)
    assert model.rejected == [request_problem(body)]
    assert send(model).content[0].text == "step"


@pytest.mark.parametrize(
    "body",
    [
        chat([USE], [RESULT, text("note")]),
        chat([USE], [{**RESULT, "content": ""}]),
        chat([SEARCH]),
        chat([SEARCH, FOUND], "thanks"),
        chat([PROGRAMMATIC], [RESULT], container="c"),
        chat(tools=[tool()], tool_choice={"type": "any"}, model="claude-sonnet-4-20250514"),
        chat(tools=[tool(strict=True, properties={"minimum": {"type": "integer"}})]),
    ],
)
def test_legal_neighbours_pass(body):
    assert request_problem(body) is None


def test_an_oversized_request_is_a_413():
    with pytest.raises(anthropic.APIStatusError) as caught:
        send(ScriptedModel(["ok"]), chat(system="x" * 2**25))
    assert caught.value.status_code == 413


@both_ways
def test_thinking_is_bound_to_what_came_before(stream):
    model = ScriptedModel(lambda request: [thinking("hm"), USE])
    settings = {"system": "Be brief.", "tools": [tool()]}
    content = [block.to_dict() for block in send(model, chat(**settings), stream).content]
    again = chat(content, [RESULT], **settings)

    marked = copy.deepcopy(again) | {"system": [text("Be brief.") | MARK], "tools": [tool() | MARK], "max_tokens": 5}
    marked["messages"][0]["content"] = [text("hi") | MARK]
    foreign = chat([{**content[0], "signature": "EqQBCg"}, USE], [RESULT])
    for body in (again, marked, foreign):
        assert send(model, body).stop_reason == "tool_use"

    edited = copy.deepcopy(again)
    edited["messages"][0]["content"] = "hello"
    rethought = chat([{**content[0], "thinking": "aha"}, USE], [RESULT], **settings)
    for body in (edited, rethought, again | {"system": "Be long."}, again | {"tools": []}):
        with pytest.raises(anthropic.BadRequestError, match="signature"):
            send(model, body)


def test_every_request_that_the_api_accepted_is_legal(shared_data):
    recordings = [json.loads(line) for line in (shared_data / "exchanges.jsonl").read_bytes().splitlines()]
    accepted = [e for recording in recordings for e in recording["exchanges"] if e["status"] == 200]
    assert len(accepted) > 100
    for exchange in accepted:
        model = ScriptedModel([raw(exchange["response"])])
        response = model.handler(httpx2.Request("POST", "http://127.0.0.1/v1/messages", json=exchange["request"]))
        assert model.rejected == []
        streamed = isinstance(exchange["response"], str)
        assert (response.text if streamed else response.json()) == exchange["response"]
        assert response.headers["content-type"] == ("text/event-stream" if streamed else "application/json")


def test_importing_leaves_the_sdk_unloaded():
    program = "import sys, policyloop.testing; sys.exit('anthropic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_virtual_clock():
    clock = VirtualClock()
    clock.sleep(2)
    clock.advance(10)
    asyncio.run(clock.asleep(0.5))
    assert (clock.now(), clock.sleeps) == (12.5, [2, 0.5])
    with pytest.raises(ValueError, match="cannot advance"):
        clock.advance(-1)
