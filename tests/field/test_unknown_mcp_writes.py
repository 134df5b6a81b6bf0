"""Rows 45 and 67: an MCP server over HTTP that takes a call and answers badly, or pages its tools oddly."""

import asyncio
import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import mcp
import pytest

from policyloop.integrations.mcp import mcp_tools
from policyloop.testing import call
from tests.support import mcp_bare
from tests.support.runs import Driver
from tests.support.vendor import assert_held, running

STREAM, JSON = "text/event-stream", "application/json"


def page(*names, **more):
    return {"result": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names], **more}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        method, params = request["method"], request.get("params", {})
        if "id" not in request:
            return self.send(202)
        if method == "tools/list":
            answer = self.server.pages[params.get("cursor")]
        elif method == "tools/call":
            self.server.writes += 1
            answer = self.server.answer
        else:
            answer = mcp_bare.respond(method, params)
        if isinstance(answer, dict):
            return self.send(200, JSON, json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}))
        if self.server.dies:
            self.server.shutdown()
            self.server.socket.close()
        return self.send(*answer)

    def do_GET(self):
        self.send(404)

    def send(self, status, kind=JSON, body=""):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(answer=None, dies=False, pages=None):
    with running(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        server.answer, server.dies, server.pages, server.writes = answer, dies, pages or {None: page("pay")}, 0
        server.url = f"http://127.0.0.1:{server.port}/mcp"
        yield server


def flagged(text):
    return {"result": {"content": [{"type": "text", "text": text}], "isError": True}}


def failure_of(server):
    with mcp_tools(server.url) as tools:
        return Driver()([call("pay"), call("pay"), "Done."], tools).failed_calls[0]


RESUMABLE = (200, STREAM, "id: 1\nretry: 1\ndata:\n\n")
BAD_ANSWERS = [
    (RESUMABLE, True),
    (RESUMABLE, False),
    ((200, STREAM), False),
    ((202,), False),
    ((200, "text/html", "<html>Paid.</html>"), False),
    ((200, JSON, "{"), False),
    ((303,), False),
    ((500,), False),
    ({"error": {"code": 1, "message": "Oops."}}, False),
]


@pytest.mark.parametrize(
    ("answer", "dies"),
    [
        *BAD_ANSWERS,
        (flagged("Error executing tool pay"), False),
        (flagged("Error executing tool pay: the bank timed out"), False),
        (flagged("Request failed with status code 502"), False),
    ],
)
def test_45_a_call_that_arrived_is_unknown(answer, dies):
    with serving(answer, dies) as server:
        assert (failure_of(server).outcome_unknown, server.writes) == (True, 1)


@pytest.mark.parametrize(("answer", "dies"), BAD_ANSWERS)
def test_45_through_a_tool_with_a_client_of_its_own(answer, dies):
    async def pay():
        async with mcp.Client(server.url) as client:
            return await asyncio.wait_for(client.call_tool("pay", {}), 20)

    with serving(answer, dies) as server:
        assert_held(pay)
    assert server.writes == 1


@pytest.mark.parametrize(
    "answer",
    [
        flagged("Error executing tool pay: no such order"),
        flagged("Error executing tool pay: 1 validation error for payArguments\ntimeout\n  Field required"),
        {"error": {"code": -32602, "message": "No such order."}},
        (403,),
    ],
)
def test_a_servers_refusal_is_known(answer):
    with serving(answer) as server:
        assert (failure_of(server).outcome_unknown, server.writes) == (False, 2)


@pytest.mark.parametrize(
    ("after", "names"),
    [
        ({"": page("b", nextCursor="x"), "x": page("c")}, ["a", "b", "c"]),
        ({"": page("a", nextCursor="")}, ["a"]),
        ({"": page(nextCursor="")}, ["a"]),
        ({"": {"error": {"code": -32602, "message": "Bad cursor."}}}, ["a"]),
    ],
)
def test_67_an_empty_cursor(after, names):
    with serving(pages={None: page("a", nextCursor=""), **after}) as server, mcp_tools(server.url) as tools:
        assert [tool.name for tool in tools] == names
