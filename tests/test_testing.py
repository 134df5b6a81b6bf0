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
    fallback,
    raw,
    reply,
    request_problem,
    stream_error,
    thinking,
)
from tests.support.blocks import SEARCH_RESULT, TOOL_REFERENCE, document, image, text

MODEL = "claude-sonnet-5-6"
USE = call("pay", id="a")
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "paid"}
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
PROGRAMMATIC = {**USE, "caller": {"type": "code_execution_20260120", "tool_id": "s"}}
MARK = {"cache_control": {"type": "ephemeral"}}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
CLOSED = {"type": "object", "additionalProperties": False}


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


def giving(*blocks):
    return chat([USE], [{**RESULT, "content": list(blocks)}])


def strict(*fields):
    """A request with one strict tool for each table of fields. None is required."""
    return chat(tools=[tool(f"t{n}", strict=True, properties=each) for n, each in enumerate(fields)])


def fields(count, **schema):
    return {f"f{n}": schema for n in range(count)}


THOUGHT = {"type": "thinking", "thinking": "hm", "signature": "EqQBCg"}
MEMBER = {**USE, "toolset_name": "browser"}

ILLEGAL = [
    ("without `tool_result`", chat([USE], "and?")),
    ("without `tool_result`", chat([USE]) | {"model": "claude-haiku-4-5"}),
    ("immediately after", chat([USE], [text("note"), RESULT])),
    ("unexpected `tool_use_id`", chat("ok", [RESULT])),
    ("single result", chat([USE], [RESULT, RESULT])),
    ("must be unique", chat([USE, USE], [RESULT])),
    ("must be unique", chat(*[[{**USE, "id": "toolu_1"}], [{**RESULT, "tool_use_id": "toolu_1"}]] * 2)),
    ("is_error", chat([USE], [{**RESULT, "is_error": True, "content": ""}])),
    ("is_error", chat([USE], [{**RESULT, "is_error": True, "content": [text("x"), {"type": "image"}]}])),
    ("non-empty", giving(text(""))),
    ("non-whitespace", giving(text(" "))),
    ("non-empty", chat([THOUGHT, text(""), THOUGHT, text("so")], "and?")),
    ("non-whitespace", chat(" \n", "and?")),
    ("non-whitespace", chat(system=[text("")])),
    ("non-empty content", chat([], "and?")),
    ("at least one", chat(messages=[])),
    ("final block", chat([text("so"), THOUGHT], "and?")),
    ("final block", chat([{"type": "redacted_thinking", "data": "x"}], "and?")),
    ("search_result", giving(SEARCH_RESULT, text("note"))),
    ("cannot be mixed", giving(TOOL_REFERENCE, text("note"))),
    ("toolset_name", chat([MEMBER], [RESULT])),
    ("toolset_name", chat([USE], [{**RESULT, "toolset_name": "browser"}])),
    ("`tool_use` block cannot precede", chat([USE, fallback(), text("so")], [RESULT])),
    ("`thinking` block cannot precede", chat([fallback(), THOUGHT, fallback(), text("so")], "and?")),
    ("`server_tool_use` block cannot precede", chat([SEARCH, fallback(), text("so")], "and?")),
    ("8000 pixels", giving(image(10, 8001))),
    ("8000 pixels", chat("ok", [image(8001, 10, "jpeg")])),
    ("2000 pixels", giving(image(2001, 10), *[image()] * 20)),
    ("too many images", giving(*[image()] * 101)),
    ("Input should be 'image/jpeg'", giving(image(media_type="image/bmp"))),
    ("does not match", giving(image(format="jpeg", media_type="image/png"))),
    ("exceeds 5 MB", giving(image(size=4 * 2**20))),
    ("application/pdf", giving(document(media_type="text/csv"))),
    ("cache_control", chat("ok", [text("x") | MARK] * 2, system=[text("s") | MARK], tools=[tool() | MARK], **MARK)),
    ("not supported for this model", chat(tools=[tool()], tool_choice={"type": "any"})),
    ("prefill", chat("The answer is")),
    ("unresolved", chat([SEARCH, USE], [RESULT, text("note")])),
    ("unresolved", chat([SEARCH], "stop there")),
    ("programmatic", chat([PROGRAMMATIC], [RESULT, text("note")], container="c")),
    ("container", chat([PROGRAMMATIC], [RESULT])),
    ("name", chat(tools=[tool("files.read")])),
    ("unique", chat(tools=[tool(), tool()])),
    ("top level", chat(tools=[tool(anyOf=[])])),
    ("Property keys", chat(tools=[tool(properties={"$filter": {}})])),
    ("Property keys", chat(tools=[tool(properties={"a": {"items": {"properties": {"b" * 65: {}}}}})])),
    ("2020-12", chat(tools=[tool(properties={"pair": {"items": [{}, {}]}}, **{"$schema": DRAFT_7})])),
    ("2020-12", chat(tools=[tool(properties={"n": {"minimum": 0, "exclusiveMinimum": True}})])),
    ("Too many strict tools", strict(*[{}] * 21)),
    ("optional parameters", strict(fields(12, type="string"), fields(13, type="string"))),
    ("union types", strict(fields(8, type=["string", "null"]), fields(9, anyOf=[{"type": "null"}]))),
    ("minimum", strict({"n": {"minimum": 1}})),
    ("uniqueItems", strict({"tags": {"type": "array", "uniqueItems": True}})),
    ("format", strict({"file": {"type": "string", "format": "path"}})),
    ("type", strict({"anything": {}})),
    ("not closed", chat(tools=[tool(strict=True, additionalProperties=True)])),
    ("recursion", strict({"next": {"$ref": "#"}})),
]


@pytest.mark.parametrize(("reason", "body"), ILLEGAL, ids=[reason for reason, _ in ILLEGAL])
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
        chat(tools=[tool(properties={"a.b-c": {"default": {"properties": {"$": 1}}}}, **{"$schema": DRAFT_7})]),
        chat(tools=[{"type": "browser_toolset_20260801"}, {"type": "computer_toolset_20260801"}]),
        strict(fields(16, type=["string", "null"]), fields(8, type="string", format="date")),
        chat([MEMBER], [{**RESULT, "toolset_name": "browser"}]),
        chat([text(" "), USE], [RESULT]),
        chat([THOUGHT, text(" "), THOUGHT, text("so")], "and?"),
        chat([text("Well"), SEARCH, FOUND, fallback(), THOUGHT, USE], [RESULT]),
        giving(SEARCH_RESULT, SEARCH_RESULT),
        giving(*[image(8000, 8000)] * 20),
        giving(*[image(2000, 2000, format) for format in ("png", "jpeg", "gif", "webp")] * 25),
    ],
)
def test_legal_neighbours_pass(body):
    assert request_problem(body) is None


def test_an_oversized_request_is_a_413():
    with pytest.raises(anthropic.APIStatusError) as caught:
        send(ScriptedModel(["ok"]), chat(system="x" * 2**25))
    assert caught.value.status_code == 413


def test_a_gateway_has_its_own_limits():
    model = ScriptedModel(["ok"], max_request_bytes=1000, top_level_cache=False)
    with pytest.raises(anthropic.APIStatusError, match="maximum size"):
        send(model, chat(system="x" * 1000))
    with pytest.raises(anthropic.BadRequestError, match="cache_control: Extra inputs"):
        send(model, chat(**MARK))
    assert send(model, chat(system=[text("s") | MARK])).content[0].text == "ok"


@both_ways
def test_a_context_window_bounds_the_prompt_and_the_reply(stream):
    model = ScriptedModel(["ok", "long " * 2000], context_window=2000)
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 20\d\d tokens > 2000 maximum"):
        send(model, chat(system="x" * 8000), stream)
    assert send(model, chat("ok", [image(size=100_000)]), stream).stop_reason == "end_turn"
    assert send(model, stream=stream).stop_reason == "model_context_window_exceeded"


@both_ways
def test_a_blank_block_between_thoughts_must_keep_its_place(stream):
    model = ScriptedModel(lambda request: [thinking("a"), "", thinking("b"), USE])
    first, _, second, use = [block.to_dict() for block in send(model, stream=stream).content]
    assert send(model, chat([first, text(" "), second, use], [RESULT])).stop_reason == "tool_use"
    assert send(model, chat([use], [RESULT])).stop_reason == "tool_use"
    with pytest.raises(anthropic.BadRequestError, match=r"messages\.1\.content\.1: Invalid `signature`"):
        send(model, chat([first, second, use], [RESULT]))


def test_thinking_after_a_fallback_is_good_without_what_was_declined():
    model = ScriptedModel(lambda request: [thinking("a"), call("pay"), fallback(), thinking("b"), USE])
    content = [block.to_dict() for block in send(model).content]
    assert send(model, chat(content[2:], [RESULT])).stop_reason == "tool_use"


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
