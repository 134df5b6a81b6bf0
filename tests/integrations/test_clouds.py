"""Runs through the Bedrock and Vertex clients, on a mock transport and with dummy credentials."""

import asyncio
import base64
import json
import struct
import zlib

import anthropic
import httpx2
import pytest

from policyloop.testing import ScriptedModel, api_error, call, reply, stream_error
from tests.support.runs import TASK, Shop, decided, engine_for

AWS = {"aws_access_key": "AKIDDUMMY", "aws_secret_key": "dummy-secret", "aws_region": "us-east-1"}
GOOGLE = {"project_id": "dummy", "region": "us-east5", "access_token": "dummy-token"}
CLOUDS = {
    "Bedrock": (AWS, "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "AWS4-HMAC-SHA256 Credential=AKIDDUMMY/"),
    "Vertex": (GOOGLE, "claude-sonnet-4-5@20250929", "Bearer dummy-token"),
}


def aws_frame(event):
    error = json.loads(event).get("error")
    named = {":message-type": "event", ":event-type": "chunk", ":content-type": "application/json"}
    payload = json.dumps({"bytes": base64.b64encode(event.encode()).decode()}).encode()
    if error:
        named = {":message-type": "exception", ":exception-type": error["type"], ":content-type": "application/json"}
        payload = json.dumps({"message": error["message"]}).encode()
    headers = b"".join(
        struct.pack(f">B{len(k)}sBH", len(k), k.encode(), 7, len(v)) + v.encode() for k, v in named.items()
    )
    frame = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


class Cloud:
    def __init__(self, name, script):
        self.name, self.model, self.seen = name, ScriptedModel(script), []
        self.credentials, self.model_id, self.authorization = CLOUDS[name]
        self.task = {"model": self.model_id, "max_tokens": 100, "messages": TASK}

    def client(self, is_async=False):
        http = (httpx2.AsyncClient if is_async else httpx2.Client)(transport=httpx2.MockTransport(self._handler))
        return getattr(anthropic, f"{'Async' * is_async}Anthropic{self.name}")(**self.credentials, http_client=http)

    def _handler(self, request):
        self.seen.append(request)
        if not request.url.path.endswith("invoke-with-response-stream"):
            return self.model.handler(request)
        body = {**json.loads(request.read()), "stream": True}
        response = self.model.handler(httpx2.Request("POST", request.url, json=body))
        if response.is_error:
            return response
        events = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
        media = {"content-type": "application/vnd.amazon.eventstream"}
        return httpx2.Response(200, headers=media, content=b"".join(map(aws_frame, events)))


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("name", CLOUDS)
def test_a_run_is_signed_retried_cached_and_priced(name, is_async, stream):
    usage = {"input_tokens": 100_000, "output_tokens": 0}
    cloud = Cloud(name, [reply(call("charge", {"amount": 5}), usage=usage), api_error(503), "Done."])
    shop, engine = Shop(), engine_for("[budget]\nmax_cost_usd = 5.0")
    task = {**cloud.task, "tools": shop.tools, "stream": stream}
    outcome = asyncio.run(engine.arun(cloud.client(True), **task)) if is_async else engine.run(cloud.client(), **task)

    assert (outcome.text, shop.charges, cloud.model.rejected) == ("Done.", [5], [])
    assert decided(outcome) == [("retry", "retry.overloaded"), ("complete", "model.end_turn")]
    assert [each.headers["authorization"].startswith(cloud.authorization) for each in cloud.seen] == [True] * 3
    last = cloud.model.requests[-1]
    assert "cache_control" not in last
    assert last["messages"][-1]["content"][-1]["cache_control"] == {"type": "ephemeral"}
    assert 0.3 <= outcome.usage.cost_usd < 0.34
    assert "dummy" not in json.dumps(outcome.state).lower()


@pytest.mark.parametrize("name", CLOUDS)
def test_a_guard_makes_requests_that_the_cloud_takes(name):
    cloud = Cloud(name, [call("charge", {"amount": 5}), "Done."])
    client = cloud.client()
    with engine_for("[budget]\nmax_cost_usd = 5.0").guard(client=client, tools=Shop().tools, **cloud.task) as guard:
        while not guard.done:
            guard.step(client.messages.create(**guard.request))
    assert (guard.outcome.text, "cache_control" in cloud.model.requests[-1]) == ("Done.", False)
    assert guard.outcome.usage.cost_usd > 0


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("throttlingException", "retry.overloaded"),
        ("serviceUnavailableException", "retry.overloaded"),
        ("internalServerException", "retry.transient"),
        ("modelStreamErrorException", "retry.transient"),
        ("modelTimeoutException", "retry.transient"),
    ],
)
def test_60_bedrock_fails_in_mid_stream(name, rule):
    cloud = Cloud("Bedrock", [stream_error(name), "Done."])
    outcome = engine_for().run(cloud.client(), stream=True, **cloud.task)
    assert (outcome.text, decided(outcome)[0]) == ("Done.", ("retry", rule))
