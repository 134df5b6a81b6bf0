"""Replicas of docs/examples/chat_service.py under uvicorn, with a model that does as each message says."""

import json
import socket
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import anthropic
import httpx2
import pytest
import uvicorn

from policyloop.cli.common import load_module
from policyloop.testing import ScriptedModel, call
from tests.support.proxy import wait_until

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "chat_service.py"
TENANTS = [f"tenant-{n}" for n in range(10)]


def obey(request):
    """`refund ORDER AMOUNT`, once or more, and `lookup ORDER` are calls. Else it says all that the user has said."""
    last = request["messages"][-1]["content"]
    if not isinstance(last, str):
        return "I hear: " + " ".join(str(block.get("content")) for block in last)
    match last.split():
        case ["refund", *words]:
            pairs = zip(words[::2], words[1::2], strict=True)
            return [call("refund_order", {"order_id": order, "amount_usd": float(usd)}) for order, usd in pairs]
        case ["lookup", order]:
            return call("lookup_order", {"order_id": order})
    return "|".join(each["content"] for each in request["messages"] if isinstance(each["content"], str))


class Service:
    """Its replicas share the working folder and the store. `before_reply` may return a step in place of the usual."""

    def __init__(self):
        self.before_reply = None
        self.model = ScriptedModel(obey)
        self.policy = Path("chat.toml")
        self._servers = []
        self._listeners = []

    def listen(self):
        self._listeners.append(socket.create_server(("127.0.0.1", 0), backlog=512))
        return self._listeners[-1]

    def server(self):
        async def answer(request):
            step = self.before_reply and await self.before_reply(json.loads(request.content))
            return (ScriptedModel([step]) if step else self.model).handler(request)

        http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
        client = anthropic.AsyncAnthropic(api_key="x", http_client=http)
        app = load_module(str(EXAMPLE)).create_app(client, self.policy, {f"key-{t}": f"ada@{t}" for t in TENANTS})
        return uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_keep_alive=120))

    def start(self, listener=None):
        """Start a replica, and return its URL."""
        listener, server = listener or self.listen(), self.server()
        thread = threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)
        thread.start()
        self._servers.append((server, thread))
        wait_until(lambda: server.started)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    def stop(self):
        for server, _ in self._servers:
            server.should_exit = True
        while self._servers:
            self._servers.pop()[1].join(60)

    def close(self):
        self.stop()
        for listener in self._listeners:
            listener.close()

    def refunds(self):
        if not Path("refunds.db").exists():
            return []
        with closing(sqlite3.connect("refunds.db")) as shop:
            return sorted(shop.execute("SELECT * FROM refunds"))


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    monkeypatch.chdir(tmp_path)
    with closing(Service()) as service:
        service.policy.write_text(EXAMPLE.with_suffix(".toml").read_text())
        yield service
    assert service.model.rejected == []
