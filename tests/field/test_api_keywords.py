"""Each thing that the SDK takes either works in a run, or is refused before any request."""

import asyncio
import inspect
import json

import anthropic
import httpx2
import pytest
from anthropic.tools.computer import BetaAbstractComputerToolset20260801
from anthropic.types.beta import BetaWebSearchTool20250305

from policyloop import Tool, events
from policyloop.testing import ScriptedModel, call, raw, reply
from tests.integrations.test_clouds import CLOUDS, Cloud
from tests.support.runs import MODEL, TASK, Driver, Shop, engine_for

LOOKUP = call("lookup", {"key": "a"})
REQUEST = {"model": MODEL, "max_tokens": 1024, "messages": TASK}
OTHER = "claude-opus-5-6"

IN_THE_BODY = {
    "billing_policy": {"type": "billing_policy", "bill_to": "self"},
    "cache_control": {"type": "ephemeral", "ttl": "1h"},
    "container": "box_1",
    "context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]},
    "diagnostics": {"previous_message_id": None},
    "fallbacks": [{"model": OTHER}],
    "inference_geo": "us",
    "max_tokens": 99,
    "mcp_servers": [{"type": "url", "name": "shop", "url": "https://shop.example/mcp"}],
    "metadata": {"user_id": "ada"},
    "model": OTHER,
    "output_config": {"effort": "low"},
    "server_timeout_minutes": 15,
    "service_tier": "standard_only",
    "speed": "fast",
    "stop_sequences": ["END"],
    "stream": False,
    "system": "Be brief.",
    "thinking": {"type": "adaptive"},
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
}
# Each with the text that shows it in a request.
ELSEWHERE = {
    "betas": (["some-beta"], "'anthropic-beta': 'some-beta'"),
    "user_profile_id": ("uprof_1", "'anthropic-user-profile-id': 'uprof_1'"),
    "workspace_id": ("wrkspc_1", "'anthropic-workspace-id': 'wrkspc_1'"),
    "extra_headers": ({"x-team": "ops"}, "'x-team': 'ops'"),
    "extra_query": ({"team": "ops"}, "team=ops"),
    "extra_body": ({"team": "ops"}, '"team":"ops"'),
    "timeout": (12.5, "'read': 12.5"),
}
REFUSED = {
    "compaction": {"type": "summarize"},
    "thread": {"type": "create"},
    "fallback_credit_token": "token",
    "resumption": {"type": "enabled"},
}


class Api:
    """A scripted model that keeps the HTTP requests."""

    def __init__(self, script, **options):
        self.model, self.seen, self._options = ScriptedModel(script), [], options

    def client(self, is_async=False):
        kind, http = (anthropic.Anthropic, httpx2.Client)
        if is_async:
            kind, http = (anthropic.AsyncAnthropic, httpx2.AsyncClient)
        return kind(api_key="x", http_client=http(transport=httpx2.MockTransport(self._handler)), **self._options)

    def _handler(self, request):
        self.seen.append(request)
        return self.model.handler(request)


def by_run(api, **options):
    return engine_for().run(api.client(), **{**REQUEST, "tools": Shop().tools, **options})


def by_arun(api, **options):
    return asyncio.run(engine_for().arun(api.client(True), **{**REQUEST, "tools": Shop().tools, **options}))


def by_guard(api, **options):
    with engine_for().guard(**{**REQUEST, "tools": Shop().tools, **options}) as guard:
        while not guard.done:
            guard.step(api.client().beta.messages.create(**guard.request))
    return guard.outcome


surfaces = pytest.mark.parametrize("surface", [by_run, by_guard])


def test_74_every_keyword_of_the_sdk_is_accounted_for():
    creates = (anthropic.resources.Messages.create, anthropic.resources.beta.Messages.create)
    keywords = {name for create in creates for name in inspect.signature(create).parameters}
    assert keywords == {"self", "messages", "tools", *IN_THE_BODY, *ELSEWHERE, *REFUSED}


@surfaces
@pytest.mark.parametrize("name", [*IN_THE_BODY, *ELSEWHERE])
def test_74_a_keyword_reaches_every_request(surface, name):
    api = Api([LOOKUP, "Done."])
    value, trace = ELSEWHERE.get(name) or (IN_THE_BODY[name], "")
    assert (surface(api, **{name: value}).text, len(api.seen)) == ("Done.", 2)
    for request in api.seen:
        if trace:
            assert trace in f"{request.url} {dict(request.headers)} {request.extensions} {request.content}"
        else:
            assert json.loads(request.content)[name] == value


@surfaces
@pytest.mark.parametrize(
    ("options", "why"),
    [
        *(({name: value}, f"cannot take {name}=") for name, value in REFUSED.items()),
        *(({"extra_body": {name: value}}, f"cannot take {name}=") for name, value in REFUSED.items()),
        ({"extra_body": {"tools": []}}, "pass tools= as a keyword"),
        ({"output_format": Shop}, "output_format: use output="),
        ({"temperature": 0}, "keyword temperature"),
    ],
)
def test_74_what_cannot_work_is_refused_before_any_request(surface, options, why):
    api = Api([])
    with pytest.raises(TypeError, match=why):
        surface(api, **options)
    assert api.seen == []


def test_a_refused_keyword_that_is_switched_off_is_taken():
    assert by_run(Api(["Done."]), thread=None, compaction=anthropic.omit, resumption={"type": "disabled"}).text


def test_a_resume_is_refused_before_it_runs_a_call():
    shop, run, ask = Shop(), Driver(), "[[rules]]\nid = 'it'\non = 'tool_call'\naction = 'ask'"
    paused = run([call("charge", {"amount": 5})], shop.tools, ask)
    approvals = {paused.pending[0].id: True}
    with pytest.raises(TypeError, match="thread"):
        run.resume(paused.state, [], shop.tools, ask, approvals=approvals, thread={"type": "create"})
    assert shop.charges == []


class Desktop(BetaAbstractComputerToolset20260801):
    def screenshot(self, context, input): ...


@surfaces
@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: {"type": "browser_toolset_20260801"}, "toolset browser_toolset_20260801"),
        (Desktop, "toolset computer_toolset_20260801"),
        (lambda: Tool(print, type="computer_toolset_20260801"), "toolset computer_toolset_20260801"),
        (lambda: {"type": "bash_20250124", "name": "bash"}, "bash has no function"),
        (lambda: {"type": "wait_20261101", "name": "wait"}, "wait has no function"),
    ],
)
def test_74_tools_that_nothing_would_run_are_refused(surface, make, why):
    api = Api([])
    with pytest.raises(ValueError, match=why):
        surface(api, tools=[make()])
    assert api.seen == []


def test_tools_that_the_api_runs_are_sent_as_they_are():
    api, search = Api(["Done."]), {"type": "web_search_20250305", "name": "web_search"}
    connector = {"type": "mcp_toolset", "mcp_server_name": "shop"}
    by_run(api, tools=[BetaWebSearchTool20250305(**search), connector], mcp_servers=IN_THE_BODY["mcp_servers"])
    assert api.model.requests[0]["tools"] == [search, connector]


@surfaces
@pytest.mark.parametrize("content", [{}, {"content": []}])
def test_74_a_system_message_with_only_an_output_config(surface, content):
    api, effort = Api([LOOKUP, "Done.", "Again."]), {"role": "system", "output_config": {"effort": "low"}}
    outcome = surface(api, messages=[*TASK, {**effort, **content}], betas=["effort"])
    assert surface(api, previous=outcome.state, messages=TASK, betas=["effort"]).text == "Again."
    assert [request["messages"][1] for request in api.model.requests] == [{**effort, "content": []}] * 3


def declining(request):
    """The first model declines. The other looks a key up, and then answers."""
    usage = {"input_tokens": 100_000, "output_tokens": 1000}
    if request["model"] == MODEL:
        details = {"type": "refusal", "category": "bio", "fallback_credit_token": "credit"}
        return reply("I can", stop_reason="refusal", stop_details=details, usage=usage)
    return reply("Done." if len(request["messages"]) > 2 else LOOKUP, usage=usage)


@pytest.mark.parametrize("surface", [by_run, by_arun])
@pytest.mark.parametrize("stream", [False, True])
def test_74_the_fallback_middleware_acts_and_each_attempt_is_paid_for(surface, stream):
    api = Api(declining, middleware=[anthropic.BetaRefusalFallbackMiddleware([{"model": OTHER}])])
    with anthropic.BetaFallbackState():
        outcome = surface(api, stream=stream)
    assert (outcome.text, api.model.rejected) == ("Done.", [])
    assert [request["model"] for request in api.model.requests] == [MODEL, OTHER, OTHER]
    assert outcome.usage.cost_usd == pytest.approx(0.21 + 2 * 0.42)


def test_the_middleware_that_resumes_a_turn_acts():
    details = {"type": "max_tokens", "resumption": {"type": "available", "token": "go-on"}}
    script = [reply("One,", stop_reason="max_tokens", stop_details=details), " two."]
    api = Api(script, middleware=[anthropic.BetaAutoResumeMiddleware(max_resumes=1)])
    outcome = by_run(api, model="claude-sonnet-4-5")
    assert (outcome.status, outcome.text) == ("completed", "One, two.")


@pytest.mark.parametrize("name", CLOUDS)
def test_a_beta_keyword_works_on_the_clouds(name):
    cloud, edits = Cloud(name, [LOOKUP, "Done."]), IN_THE_BODY["context_management"]
    outcome = engine_for().run(cloud.client(), tools=Shop().tools, context_management=edits, **cloud.task)
    assert (outcome.text, cloud.model.requests[1]["context_management"]) == ("Done.", edits)


def block_events(index, block, delta=None, **stop):
    yield {"type": "content_block_start", "index": index, "content_block": block}
    if delta:
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    yield {"type": "content_block_stop", "index": index, **stop}


def text_events(index, text, **stop):
    return block_events(index, {"type": "text", "text": ""}, {"type": "text_delta", "text": text}, **stop)


def charge_events(index, input, **stop):
    use = {"type": "tool_use", "id": f"toolu_{index}", "name": "charge", "input": {}}
    return block_events(index, use, {"type": "input_json_delta", "partial_json": input}, **stop)


def fallback_events(index):
    return block_events(index, {"type": "fallback", "from": {"model": MODEL}, "to": {"model": OTHER}})


def stream_of(stop_reason, *blocks):
    start = {"model": MODEL, "content": [], "usage": {"input_tokens": 1_000_000, "output_tokens": 0}}
    sent = [{"type": "message_start", "message": start}, *(event for block in blocks for event in block)]
    sent += [{"type": "message_delta", "delta": {"stop_reason": stop_reason}}, {"type": "message_stop"}]
    return raw("".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in sent))


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_call_that_a_fallback_cut_is_left_out_of_a_stream(is_marked):
    shop, seam = Shop(), 0 if is_marked else 1
    cut = charge_events(0, '{"amount": 12', incomplete=is_marked)
    stream = stream_of("tool_use", cut, fallback_events(seam), charge_events(seam + 1, '{"amount": 1200}'))
    outcome = Driver(stream=True)([stream, "Done."], shop.tools)
    assert shop.charges == [1200]
    assert outcome.messages[1]["content"][0].keys() == {"type", "from", "to"}
    assert outcome.usage.cost_usd == pytest.approx(4, abs=0.01)


@pytest.mark.parametrize("is_async", [False, True])
def test_text_that_a_fallback_cut_is_taken_back(is_async):
    run = Driver(is_async, stream=True)
    blocks = text_events(0, "First, mix", incomplete=True), fallback_events(0), text_events(1, "Hello.")
    assert run([stream_of("end_turn", *blocks)]).text == "Hello."
    after_reset = run.events[run.events.index(events.StreamReset()) :]
    assert [each.text for each in after_reset if isinstance(each, events.TextDelta)] == ["Hello."]
