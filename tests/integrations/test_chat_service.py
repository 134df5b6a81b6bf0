"""docs/examples/chat_service.py under uvicorn, with a model that does as each message says."""

import asyncio
import json
import shutil
import socket
import ssl
import subprocess
import threading
import uuid
from pathlib import Path
from types import SimpleNamespace

import anthropic
import httpx2
import pytest
import uvicorn
from click.testing import CliRunner
from fastapi.responses import HTMLResponse

from policyloop.cli import main
from policyloop.cli.common import load_module
from policyloop.testing import ScriptedModel, call
from tests.support.proxy import until, wait_until
from tests.support.runs import rule

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "chat_service.py"
TLS = ssl.create_default_context()  # slow to make, so the clients share it
TENANTS = [f"tenant-{n}" for n in range(20)]


def obey(request):
    """`refund ORDER AMOUNT` and `lookup ORDER` are calls, whose result is then told. Else, all the user has said."""
    last = request["messages"][-1]["content"]
    if not isinstance(last, str):
        return last[-1]["content"]
    match last.split():
        case ["refund", order, amount]:
            return call("refund_order", {"order_id": order, "amount_usd": float(amount)})
        case ["lookup", order]:
            return call("lookup_order", {"order_id": order})
    return "|".join(each["content"] for each in request["messages"] if isinstance(each["content"], str))


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    model, service = ScriptedModel(obey), SimpleNamespace(before_reply=None)

    async def answer(request):
        if service.before_reply:
            await service.before_reply(json.loads(request.content))
        return model.handler(request)

    client = anthropic.AsyncAnthropic(
        api_key="x", http_client=httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
    )
    service.policy = Path(shutil.copy(EXAMPLE.with_suffix(".toml"), tmp_path))
    service.app = load_module(str(EXAMPLE)).create_app(client, service.policy, {f"key-{t}": t for t in TENANTS})
    service.tenants = service.app.state.tenants
    server = uvicorn.Server(uvicorn.Config(service.app, log_level="error", timeout_keep_alive=120))
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        service.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        yield service
        server.should_exit = True
        thread.join(30)
    assert model.rejected == []


class Browser:
    def __init__(self, service, tenant=TENANTS[0], chat=None):
        self.url, self.tenant = f"{service.url}/chats/{chat or uuid.uuid4()}", tenant

    def open(self, path, **body):
        return self.http.stream("POST", f"{self.url}/{path}", json=body)

    async def post(self, path, **body):
        """The last line, with the streamed text; or the status of a refusal."""
        async with self.open(path, **body) as response:
            if response.status_code != 200:
                return response.status_code
            lines = [json.loads(line) async for line in response.aiter_lines()]
        return {**lines[-1], "streamed": "".join(line.get("text", "") for line in lines)}

    async def say(self, text):
        return await self.post("messages", text=text)

    async def __aenter__(self):
        self.http = httpx2.AsyncClient(headers={"authorization": f"Bearer key-{self.tenant}"}, timeout=120, verify=TLS)
        return self

    async def __aexit__(self, *exception):
        await self.http.aclose()


def test_200_chats_at_once_keep_to_their_tenants(service):
    ids, everyone = [uuid.uuid4() for _ in range(10)], asyncio.Barrier(200)  # every tenant uses the same ids

    async def all_in_flight(request):
        if len(request["messages"]) == 1:
            await everyone.wait()

    service.before_reply = all_in_flight
    for index, name in enumerate(TENANTS):
        service.tenants[name].orders = {f"O-{n}": 1000.0 + index for n in range(10)}
        service.tenants[name].approval_above_usd = 100.0 if index % 2 else 900.0

    async def chat(index, n):
        async with Browser(service, TENANTS[index], ids[n]) as browser:
            await browser.say(hello := f"I am {index}/{n}")
            assert json.loads((await browser.say(f"lookup O-{n}"))["answer"])["total_usd"] == 1000 + index
            end = await browser.say(refund := f"refund O-{n} {500 + index}")
            assert (end["status"] == "paused") == bool(index % 2)
            if end["pending"]:
                end = await browser.post("approvals", approvals={end["pending"][0]["id"]: True})
            assert end["answer"] == "Refunded."
            assert (await browser.say("bye"))["streamed"] == f"{hello}|lookup O-{n}|{refund}|bye"

    async def everybody():
        await asyncio.gather(*(chat(index, n) for index in range(20) for n in range(10)))

    asyncio.run(everybody())
    for index, name in enumerate(TENANTS):
        assert service.tenants[name].refunds == {f"O-{n}": 500 + index for n in range(10)}


def test_an_approval_is_the_tenant_s_own_and_counts_once(service):
    async def scene(chat):
        async with Browser(service, chat=chat) as owner, Browser(service, TENANTS[1], chat) as other:
            approvals = {(await owner.say("refund A-2 800"))["pending"][0]["id"]: False}
            assert await other.post("approvals", approvals=approvals) == 409
            assert await owner.say("hello") == 409
            assert await owner.post("approvals", approvals=dict.fromkeys(approvals, "false")) == 422
            assert "declined" in (await owner.post("approvals", approvals=approvals))["answer"]
            approvals = {(await owner.say("refund A-2 700"))["pending"][0]["id"]: True}
            both = await asyncio.gather(*(owner.post("approvals", approvals=approvals) for _ in range(2)))
            assert both.count(409) == 1
        async with Browser(service, "nobody") as stranger:
            assert await stranger.say("hello") == 401

    asyncio.run(scene(uuid.uuid4()))
    assert service.tenants[TENANTS[0]].refunds == {"A-2": 700}


def test_a_disconnect_leaves_a_letter_and_the_chat_goes_on(service):
    waiting = threading.Event()

    async def hang_after_the_refund(request):
        if len(request["messages"]) == 3:
            waiting.set()
            await asyncio.Event().wait()

    def open_letters():
        listing = CliRunner().invoke(main, ["dlq", "list", "--context", "tenant=tenant-0", "--output-format", "json"])
        return [letter["rule"] for letter in json.loads(listing.output)]

    async def scene(chat):
        service.before_reply = hang_after_the_refund
        async with Browser(service, chat=chat) as browser:
            async with browser.open("messages", text="refund A-1 40"):
                await until(waiting.is_set)
                assert await browser.say("hello") == 409
            await until(lambda: not service.tenants[TENANTS[0]].chats[chat].run)
            assert open_letters() == ["engine.cancelled"]
            assert (await browser.say("and?"))["answer"] == "refund A-1 40|and?"
            assert open_letters() == []  # or a redrive would take the chat up a second time

    asyncio.run(scene(uuid.uuid4()))


def test_an_edit_of_the_policy_takes_effect(service):
    service.policy.write_text(service.policy.read_text() + rule("tool_call", "feedback", reason="Closed."))

    async def ask():
        async with Browser(service) as browser:
            return (await browser.say("lookup A-1"))["answer"]

    wait_until(lambda: "Closed." in asyncio.run(ask()))


def test_the_page_shows_markup_as_text_and_takes_an_approval(service, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    user = """<script async src="/held"></script><script>
    const when = async holds => { while (!holds()) await new Promise(resolve => setTimeout(resolve, 20)); };
    const idle = () => when(() => !$("controls").disabled);
    const type = text => { $("text").value = text; $("form").requestSubmit(); };
    (async () => {
      $("token").value = "key-tenant-0";
      type("\\x3cimg src=x>");
      await idle();
      type("refund A-2 800");
      for (const token of ["expired", "key-tenant-0"]) {  // an answer that is lost is asked for again
        await when(() => document.querySelector(".approve"));
        $("token").value = token;
        document.querySelector(".approve").click();
        await idle();
        $("token").value = "key-tenant-0";
        if (token === "expired") type("hello?");
      }
      fetch("/done");
    })();
    </script>"""
    done = threading.Event()  # the browser prints the page once it has loaded, which /held puts off
    service.app.get("/held")(lambda: done.wait(60))
    service.app.get("/done")(lambda: done.set())
    service.app.get("/used")(lambda: HTMLResponse(httpx2.get(service.url).text + user))
    flags = ["--headless", "--no-sandbox", "--disable-background-networking"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={tmp_path}/profile"]
    command = [browser, *flags, "--dump-dom", f"{service.url}/used"]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "<img" not in dom
    assert '<p class="notice">Unknown token.</p>' in dom
    assert dom.count('<p class="model">&lt;img src=x&gt;</p>') == dom.count('<p class="model">Refunded.</p>') == 1
