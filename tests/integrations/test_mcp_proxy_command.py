"""`policyloop mcp-proxy` as a process, between the official client and real servers."""

import asyncio
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from mcp import Client, MCPError, StdioServerParameters, types

from policyloop.session import MAY_HAVE_LANDED, WITHHELD
from tests.support.proxy import (
    BARE,
    HELLO,
    REFERENCE,
    SHOP,
    free_port,
    lines_of,
    shop_on,
    until,
    wait_until,
)
from tests.support.runs import rule

POLICYLOOP = [sys.executable, "-m", "policyloop"]
eras = pytest.mark.parametrize("mode", ["legacy", "auto"])


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"


@pytest.fixture
def proxy(tmp_path):
    def command(server, policy="", *options):
        (tmp_path / "policy.toml").write_text(f"version = 1\n{policy}")
        return list(map(str, [*POLICYLOOP, "mcp-proxy", "--policy", tmp_path / "policy.toml", *options, "--", *server]))

    return command


@asynccontextmanager
async def client_of(command, **options):
    server = StdioServerParameters(command=command[0], args=command[1:], env={**os.environ, "FOR_THE_SERVER": "set"})
    async with asyncio.timeout(90), Client(server, **options) as client:
        yield client


async def said(client, tool, **arguments):
    return "\n".join(block.text for block in (await client.call_tool(tool, arguments)).content)


def lines(*messages):
    return b"".join(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\r\n" for message in messages)


def opening(name, **arguments):
    call = {"id": 2, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
    return lines({"id": 1, "method": "initialize", "params": HELLO}), lines(
        {"method": "notifications/initialized"}, call
    )


@eras
def test_in_front_of_a_reference_server(proxy, mode):
    policy = "mcp.stop_repeats = true\n[context]\nbanned = ''\n" + rule(
        "tool_call", "feedback", "call.input.timezone == context.banned"
    )

    async def main():
        async with client_of(REFERENCE, mode=mode) as direct:
            expected = await direct.list_tools(), direct.protocol_version
        async with client_of(proxy(REFERENCE, policy, "--context", "banned=UTC"), mode=mode) as client:
            assert (await client.list_tools(), client.protocol_version) == expected
            assert "+09:00" in await said(client, "get_current_time", timezone="Asia/Tokyo")
            assert "invalid_input" in await said(client, "get_current_time", timezone=9)
            assert "denied" in await said(client, "get_current_time", timezone="UTC")
            for _ in range(3):
                last = await said(client, "get_current_time", timezone="Mars/Olympus")
            assert "repeated-failure" in last

    asyncio.run(main())


@eras
@pytest.mark.parametrize("over", ["stdio", "http"])
@pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")
def test_everything_else_passes_both_ways(proxy, journal, mode, over):
    progress, notices, asked = [], [], []

    async def elicit(context, params):
        asked.append(params.message)
        return types.ElicitResult(action="decline" if "13" in params.message else "accept", content={"name": "Ada"})

    async def sample(context, params):
        return types.CreateMessageResult(role="assistant", content=types.TextContent(text="Tea."), model="m")

    async def on_progress(*report):
        progress.append(report)

    async def on_message(message):
        notices.append(message.method)

    async def main(server):
        policy = "[tools.greet]\nmax_calls = 1\n" + rule("tool_call", "ask", tools=["charge", "greet"], reason="Sure?")
        callbacks = {"elicitation_callback": elicit, "sampling_callback": sample, "message_handler": on_message}
        async with client_of(proxy(server, policy), mode=mode, **callbacks) as client:
            assert (client.instructions, client.protocol_version > "2026") == ("A shop.", mode == "auto")
            assert (await client.read_resource("shop://hours")).contents[0].text == "9 to 5"
            assert (await client.get_prompt("welcome", {"name": "Bo"})).messages[0].content.text == "Welcome Bo."
            assert (await client.call_tool("orders.get", {"id": 7})).structured_content == {"id": 7, "total": 9.5}
            assert (await client.call_tool("photo")).content[1].data == "iVBORw=="
            await client.call_tool("slow", progress_callback=on_progress)
            await until(lambda: progress == [(1, 2, None)])
            assert await said(client, "greet") == "Hello, Ada."
            assert await said(client, "charge", amount=1) == "Charged."
            assert "A person declined it." in await said(client, "charge", amount=13)
            assert asked[:2] == ["Sure?\n\nAllow greet with {}?", "Who is it?"]
            assert (len(asked), lines_of(journal)) == (4, ["get 7", "charge 1"])
            assert await said(client, "grow") == "Grew."
            assert await said(client, "grown") == "New."
            if mode == "legacy":
                assert await said(client, "sample") == "Tea."
                await until(lambda: "notifications/tools/list_changed" in notices)
            hung = asyncio.create_task(said(client, "charge", amount=2, then="hang"))
            await until(lambda: "charge 2" in lines_of(journal))
            hung.cancel()
            await until(lambda: "cancelled" in lines_of(journal))

    if over == "stdio":
        asyncio.run(main([*SHOP, journal]))
    else:
        with shop_on(free_port(), journal) as url:
            asyncio.run(main([url]))


@eras
def test_a_server_that_hangs_and_dies(proxy, journal, mode):
    policy = "[mcp]\ntrust_annotations = true\n[tools.charge]\ntimeout = '3s'\n" + rule(
        "tool_call", "ask", tools=["pid"]
    )

    async def main():
        async with client_of(proxy([*SHOP, journal], policy), mode=mode) as client:
            assert await said(client, "variable", name="FOR_THE_SERVER") == "set"
            assert "this host cannot ask" in await said(client, "pid")
            for amount, then in ((1, "hang"), (3, "die")):
                assert MAY_HAVE_LANDED in await said(client, "charge", amount=amount, then=then)
                assert "was not run" in await said(client, "charge", amount=amount, then=then)
                assert await said(client, "charge", amount=amount + 1) == "Charged."
            assert await said(client, "flaky", how="die") == "Fine."

    asyncio.run(main())
    assert [line for line in lines_of(journal) if "charge" in line] == [f"charge {n}" for n in (1, 2, 3, 4)]


def test_stdout_is_only_the_protocol_with_a_noisy_server(proxy):
    policy = "[budget]\nmax_cost_usd = 1.0\nmax_turns = 1\n" + rule("tool_call", "trip", mode="shadow")
    given = b"\xef\xbb\xbf" + b"\n".join(opening("echo", text="é" * 500))
    ended = subprocess.run(proxy([*BARE, "noisy"], policy), input=given, capture_output=True, timeout=60)
    first, second = map(json.loads, ended.stdout.splitlines())
    assert (ended.returncode, first["id"], second["result"]["content"][0]["text"]) == (0, 1, "é" * 500)
    assert b"warning: budget.max_cost_usd has no effect" in ended.stderr
    assert b"[budget.max_turns]" in ended.stderr
    assert b"in shadow: turn 1: trip echo [it]" in ended.stderr
    assert b"Traceback" not in ended.stderr


@pytest.mark.parametrize("leave", [lambda host: host.stdin.close(), subprocess.Popen.terminate], ids=["eof", "signal"])
def test_a_host_that_leaves_in_mid_call_leaves_a_letter(proxy, journal, leave):
    with subprocess.Popen(proxy([*SHOP, journal]), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        hello, call = opening("charge", amount=1, then="hang")
        process.stdin.write(hello)
        process.stdout.readline()
        process.stdin.write(call)
        wait_until(lambda: lines_of(journal))
        leave(process)
        assert process.wait(30) == 0
    listing = subprocess.run([*POLICYLOOP, "dlq", "list", "--output-format", "json"], capture_output=True, check=True)
    assert [(each["rule"], each["unknown_write"]) for each in json.loads(listing.stdout)] == [
        ("engine.cancelled", True)
    ]


def test_80_a_proxy_that_is_killed_in_mid_write_does_not_make_it_again(proxy, journal):
    command, (hello, call) = proxy([*SHOP, journal]), opening("charge", amount=1, then="hang")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(hello)
        process.stdout.readline()
        process.stdin.write(call)
        wait_until(lambda: lines_of(journal))
        process.kill()

    async def main():
        async with client_of(command) as client:
            assert "may already have taken effect" in await said(client, "charge", amount=1, then="hang")
            assert await said(client, "charge", amount=2) == "Charged."

    asyncio.run(main())
    assert [line for line in lines_of(journal) if "charge" in line] == ["charge 1", "charge 2"]


@eras
def test_100_default_deny_holds_for_resources_and_prompts_until_an_edit_of_which_the_host_hears(proxy, journal, mode):
    denied, heard = "[tools.'*']\nallow = false\n[tools.echo]\nallow = true\n", []
    template = types.ResourceTemplateReference(uri="shop://customers/{id}")

    async def on_message(message):
        heard.append(message)

    async def hear_of_edit(client, policy):
        if mode == "legacy":
            proxy([], policy)
            await until(lambda: len(heard) == 3)
            return
        async with client.listen(tools_list_changed=True) as changes:
            proxy([], policy)
            await anext(changes)

    async def main():
        async with client_of(proxy([*SHOP, journal], denied), mode=mode, message_handler=on_message) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["echo"]
            assert "does not allow" in await said(client, "charge", amount=1)
            assert (await client.list_resources()).resources == (await client.list_prompts()).prompts == []
            assert (await client.list_resource_templates()).resource_templates == []
            assert (await client.complete(template, {"name": "id", "value": ""})).completion.values == []
            for request in (client.read_resource("shop://customers/7"), client.get_prompt("welcome", {"name": "Bo"})):
                with pytest.raises(MCPError, match="does not allow"):
                    await request
            assert lines_of(journal) == []

            await hear_of_edit(client, denied + "[tools.'resources/read']\nallow = true\nredact = ['email']")
            assert (await client.read_resource("shop://customers/7")).contents[0].text == "Customer 7 is [redacted]."
            assert (await client.complete(template, {"name": "id", "value": ""})).completion.values == ["7"]

    asyncio.run(main())


@eras
def test_the_official_client_takes_withheld_results_and_asks_before_a_resource(proxy, journal, mode):
    policy = rule("tool_result", "withhold", tools=["orders.get", "prompts/get"])
    policy += rule("tool_call", "ask", "call.input.uri.contains('customers')", "private", tools=["resources/*"])

    async def elicit(context, params):
        return types.ElicitResult(action="decline" if "13" in params.message else "accept")

    async def main():
        async with client_of(proxy([*SHOP, journal], policy), mode=mode, elicitation_callback=elicit) as client:
            order = await client.call_tool("orders.get", {"id": 7})
            assert (order.is_error, order.structured_content, order.content[0].text) == (False, None, WITHHELD)
            assert (await client.get_prompt("welcome", {"name": "Bo"})).messages[0].content.text == WITHHELD
            assert "bob@" in (await client.read_resource("shop://customers/7")).contents[0].text
            with pytest.raises(MCPError, match="declined"):
                await client.read_resource("shop://customers/13")

    asyncio.run(main())
    assert lines_of(journal) == ["get 7", "customer 7"]


def test_a_store_that_fails_is_one_warning_among_the_json_lines(proxy, journal, monkeypatch):
    journal.write_text("a file, where a folder should be")
    monkeypatch.setenv("POLICYLOOP_STATE_DIR", str(journal))
    command, given = proxy(BARE, "", "--output-format", "json"), b"".join(opening("echo", text="Done."))
    ended = subprocess.run(command, input=given, capture_output=True, timeout=60)
    [warning] = map(json.loads, ended.stderr.splitlines())
    assert ("the store failed" in warning["warning"], b"Done." in ended.stdout) == (True, True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_even_a_server_that_will_not_go(proxy, journal, number):
    server = ["sh", "-c", f"trap '' TERM; echo $$ >{journal}; exec sleep 60"]
    with subprocess.Popen(proxy(server), stdin=subprocess.PIPE) as process:
        wait_until(lambda: lines_of(journal))
        process.send_signal(number)
        assert process.wait(30) == 0
    with pytest.raises(ProcessLookupError):
        os.kill(int(journal.read_text()), 0)


def test_piped_requests_are_answered_by_a_server_that_is_slow_to_start(proxy):
    server, given = ["sh", "-c", f"sleep 1.1; exec {shlex.join(BARE)}"], b"".join(opening("echo"))
    ended = subprocess.run(proxy(server), input=given, capture_output=True, timeout=60)
    assert [json.loads(line)["id"] for line in ended.stdout.splitlines()] == [1, 2]


def test_an_edit_of_the_policy_needs_no_restart(proxy):
    async def main():
        async with client_of(proxy(BARE)) as client:
            proxy(BARE, rule("tool_call", "feedback", reason="Closed."))
            for n in itertools.count():
                if "Closed." in await said(client, "echo", text=str(n)):
                    return
                await asyncio.sleep(0.1)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("server", "policy", "options", "message"),
    [
        (["no-such-command"], "", [], "no-such-command"),
        (["no-such-command --flag"], "", [], "'no-such-command'"),
        (["http://"], "", [], "no host"),
        (BARE, "[budgte]", [], "budgte"),
        (BARE, "[context]\ntenant = { type = 'string' }", [], "tenant"),
        (["http://127.0.0.1:{}/mcp"], "", ["--header", "Authorization: Bearer ${NOT_SET}"], "not set"),
    ],
)
def test_a_mistake_of_set_up_is_one_message(proxy, server, policy, options, message):
    server = [word.format(free_port()) for word in server]
    ended = subprocess.run(proxy(server, policy, *options), input="", capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert message in ended.stderr
    assert "Traceback" not in ended.stderr
