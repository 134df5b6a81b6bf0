"""`max_duration` holds whatever the server does. These servers never finish, so a run that waits for one hangs."""

import asyncio
import json
import socket
import threading
from contextlib import suppress
from contextvars import ContextVar

import anthropic
import httpx2
import pytest

from policyloop import Engine, events
from policyloop.testing import ScriptedModel
from tests.support.runs import MODEL, TASK, Driver, engine_for

REQUEST = {"model": MODEL, "max_tokens": 9, "messages": TASK}
OK = b"HTTP/1.1 200 OK\r\nconnection: close\r\n"
START = {"type": "message_start", "message": {"model": MODEL, "usage": {"input_tokens": 77}}}
STREAM = OK + f"content-type: text/event-stream\r\n\r\nevent: message_start\ndata: {json.dumps(START)}\n\n".encode()
PING = b'event: ping\ndata: {"type": "ping"}\n\n'


@pytest.fixture
def serve():
    """A server that sends `head`, and then `drip` over and over. Gives its URL, and an event for a hang-up."""
    is_over, hung_up = threading.Event(), threading.Event()

    def answer(head, drip):
        with suppress(OSError), listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(head)
            while not is_over.wait(0.02):
                connection.sendall(drip)
        hung_up.set()

    def start(head, drip):
        threading.Thread(target=answer, args=(head, drip), daemon=True).start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}", hung_up

    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield start
        is_over.set()


def run_against(url, is_async=False, **options):
    engine = Engine.from_toml('version = 1\nbudget.max_duration = "300ms"')
    if is_async:
        return asyncio.run(engine.arun(anthropic.AsyncAnthropic(api_key="x", base_url=url), **REQUEST, **options))
    return engine.run(anthropic.Anthropic(api_key="x", base_url=url), **REQUEST, **options)


@pytest.mark.parametrize(
    ("head", "drip", "options"),
    [
        pytest.param(OK + b"content-type: application/json\r\n\r\n", b" ", {}, id="body"),
        pytest.param(OK + b"content-type: application/json\r\n\r\n", b" ", {"is_async": True}, id="body, async"),
        pytest.param(OK + b"x-slow: ", b"a", {}, id="headers"),
        pytest.param(OK + b"x-slow: ", b"a", {"stream": True}, id="a stream's headers"),
        pytest.param(b"", b"HTTP/1.1 102 Processing\r\n\r\n", {}, id="interim replies"),
        pytest.param(b"HTTP/1.1 529 Overloaded\r\n\r\n", b" ", {"stream": True}, id="an error's body"),
        pytest.param(STREAM, b"", {"stream": True, "timeout": None}, id="a silent stream"),
    ],
)
def test_61_a_server_that_drips(serve, head, drip, options):
    url, _ = serve(head, drip)
    assert run_against(url, **options).rule == "budget.max_duration"


def test_a_stream_that_is_left_is_paid_for_and_closed(serve):
    url, hung_up = serve(STREAM, PING)
    engine = Engine.from_toml('version = 1\nbudget.max_duration = "1s"')
    client = anthropic.Anthropic(api_key="x", base_url=url)
    outcome = engine.run(client, **REQUEST, stream=True)
    assert (outcome.rule, outcome.usage.input_tokens) == ("budget.max_duration", 77)
    assert hung_up.wait(30)


def test_a_request_has_the_callers_context_and_its_text_is_heard_on_the_callers_thread():
    tenant, threads = ContextVar("tenant"), set()
    tenant.set("acme")

    def listen(event):
        if isinstance(event, events.TextDelta):
            threads.add(threading.current_thread())

    assert Driver(stream=True)(lambda request: tenant.get(), on_event=listen).text == "acme"
    assert threads == {threading.current_thread()}


def test_a_request_is_made_even_if_no_thread_can_start(monkeypatch):
    def refuse(job):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("policyloop.loop.workers.WORKERS.submit", refuse)
    assert Driver(stream=True)(["Done."]).text == "Done."


@pytest.mark.parametrize(
    ("client_options", "options", "seconds"),
    [
        ({}, {"stream": True}, 300),
        ({}, {}, 600),
        ({}, {"stream": True, "timeout": 900}, 900),
        ({"timeout": 900}, {"stream": True}, 900),
    ],
)
def test_a_stream_keeps_the_sdks_idle_limit_unless_the_caller_set_a_timeout(client_options, options, seconds):
    model, limits = ScriptedModel(["Done."]), []

    def handler(request):
        limits.append(request.extensions["timeout"]["read"])
        return model.handler(request)

    http = httpx2.Client(transport=httpx2.MockTransport(handler))
    engine_for().run(anthropic.Anthropic(api_key="x", http_client=http, **client_options), **REQUEST, **options)
    assert limits == [seconds]
