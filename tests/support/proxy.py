"""Drives the proxy in this process, as a host would, and starts servers for it to stand in front of."""

import asyncio
import functools
import itertools
import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from policyloop import Decision, Engine
from policyloop.checks.classify import classify
from policyloop.checks.content import text_of
from policyloop.integrations.mcp.proxy import Proxy
from policyloop.loop.tools import as_tool
from policyloop.store import triage
from tests.support import mcp_bare

BARE = [sys.executable, mcp_bare.__file__]
SHOP = [sys.executable, str(Path(__file__).with_name("mcp_shop.py"))]  # then the journal's path
REFERENCE = [sys.executable, "-m", "mcp_server_time", "--local-timezone", "UTC"]
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


class Host:
    """`decisions` are "ACTION RULE", and `heard` is every message that no request of ours waited for."""

    def __init__(self, engine, server, **options):
        self.decisions, self.heard, self._waiting, self._ids = [], [], {}, itertools.count(1)
        self.warnings = []
        self.proxy = Proxy(engine, server, self._receive, on_event=self._hear, warn=self.warnings.append, **options)

    def send(self, **message):
        self.proxy.take(json.dumps({"jsonrpc": "2.0", **message}).encode())

    def request(self, method, params):
        """A future of the response. It is sent at once, under the id `last_id`."""
        self.last_id = next(self._ids)
        self._waiting[self.last_id] = future = asyncio.get_running_loop().create_future()
        self.send(id=self.last_id, method=method, params=params)
        return future

    async def call(self, name, /, **arguments):
        return (await self.request("tools/call", {"name": name, "arguments": arguments}))["result"]

    async def said(self, name, /, **arguments):
        return text_of((await self.call(name, **arguments))["content"])

    def _receive(self, message):
        if "method" not in message and message["id"] in self._waiting:
            self._waiting.pop(message["id"]).set_result(message)
        else:
            self.heard.append(message)

    def _hear(self, event):
        if isinstance(event, Decision):
            self.decisions.append(f"{event.action} {event.rule}")


@asynccontextmanager
async def hosting(engine, server, *, capabilities=None, **options):
    """`server` may also be a list of functions."""
    if callable(server[0]):
        with serving(server) as url:
            async with hosting(engine, url, capabilities=capabilities, **options) as host:
                yield host
        return
    host = Host(engine, server, **options)
    try:
        async with asyncio.timeout(90):
            await host.proxy.start()
            host.greeting = await host.request("initialize", {**HELLO, "capabilities": capabilities or {}})
            host.send(method="notifications/initialized")
            yield host
    finally:
        await host.proxy.close()


def in_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


@contextmanager
def watching(folder, policy="", **options):
    """An engine that follows a file, and a way to rewrite the file and wait until that is seen."""
    path = folder / "policy.toml"
    path.write_text(f"version = 1\n{policy}")
    with Engine.from_file(path, watch=True, **options) as engine:

        async def edit(text):
            before = engine.policy, engine.reload_error
            path.write_text(text)
            await until(lambda: engine.policy is not before[0] or engine.reload_error is not before[1])

        yield engine, edit


def letters(engine):
    return [engine.store.get(each.id) for each in triage.find(engine.store, triage.Filter())]


def through_proxy(engine, turns, tools, context=None):
    """The decisions, and the text of each result. A turn is a `testing.call`, or a list of them sent together."""

    async def drive():
        said = []
        async with hosting(engine, tools, context=context) as host:
            for turn in turns:
                calls = turn if isinstance(turn, list) else [turn]
                said += await asyncio.gather(*(host.said(call["name"], **call["input"]) for call in calls))
        return host.decisions, said

    return asyncio.run(drive())


class Status(Exception):
    """From a function that `serving` serves: answer with this HTTP status."""


@contextmanager
def serving(functions, on_notification=lambda method: None):
    """Functions as an MCP server on loopback. A timeout or an outage is a protocol error; any other is flagged."""
    tools = {tool.name: tool for tool in map(as_tool, functions)}

    def respond(method, params):
        if method == "tools/list":
            described = [{"name": name, "inputSchema": each.definition["input_schema"]} for name, each in tools.items()]
            return {"result": {"tools": described}}
        if method != "tools/call":
            return mcp_bare.respond(method, params)
        try:
            text, flagged = str(tools[params["name"]].invoke(params["arguments"], None)), False
        except Status:
            raise
        except Exception as error:
            fault = classify(error, 0)
            if code := {"timeout": -32001, "unavailable": -32000}.get(fault.kind):
                return {"error": {"code": code, "message": fault.message}}
            text, flagged = fault.message, True
        return {"result": {"content": [{"type": "text", "text": text}], "isError": flagged}}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            status, body = 202, b""
            threading.current_thread().headers = self.headers
            try:
                if "id" in request:
                    response = respond(request["method"], request.get("params", {}))
                    status, body = 200, json.dumps({"jsonrpc": "2.0", "id": request["id"], **response}).encode()
                else:
                    on_notification(request["method"])
            except Status as refusal:
                status = refusal.args[0]
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/mcp"
        finally:
            server.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def shop_on(port, journal):
    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*SHOP, journal, str(port)], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(is_up)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            process.kill()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def lines_of(journal):
    return journal.read_text().splitlines() if journal.exists() else []
