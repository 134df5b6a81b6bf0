"""What the host gets of a result, a resource, a prompt and a list."""

import base64
import json
import re

import pytest
from click.testing import CliRunner

from policyloop.cli import main
from policyloop.session import WITHHELD
from tests.support.proxy import BARE, hosting, in_loop, letters, until, watching
from tests.support.runs import Shop, engine_for, rule

EMAIL, SECRET = "bob@example.com", "q8Zr2LmX0pTn5Vb7"
IMAGE = {"type": "image", "mimeType": "image/png", "data": "AAAA"}
REDACT = "[tools.'*']\nredact = ['email']\n"
WITHHOLD = rule("tool_result", "withhold")


def text(words):
    return {"type": "text", "text": words}


def resources(word):
    blob = base64.b64encode(f"Mail {word}".encode()).decode()
    return [{"uri": "shop://a", "text": f"Mail {word}", "_meta": {"by": word}}, {"uri": "shop://b", "blob": blob}]


def result_with(word):
    link = {"type": "resource_link", "uri": "shop://c", "name": "c", "description": f"Of {word}"}
    embedded = [{"type": "resource", "resource": each} for each in resources(word)]
    return {
        "content": [{**text(f"To {word}"), "_meta": {"to": word}}, text(""), IMAGE, *embedded, link],
        "structuredContent": {"rows": [{"to": f"Hi,\n{word}", "total": 5}], word: None},
        "_meta": {"raw": json.dumps({"to": word})},
    }


def prompt_with(word):
    messages = [{"role": "assistant", "content": text(f"To {word}")}, {"role": "user", "content": IMAGE}]
    return {"description": f"Of {word}", "messages": messages}


async def read(host, uri="shop://a", **says):
    return await host.request("resources/read", {"uri": uri, "_meta": {"says": says}})


async def prompt(host, **says):
    return await host.request("prompts/get", {"name": "welcome", "_meta": {"says": says}})


async def listed(host):
    tools, page = {}, {"nextCursor": "0"}
    while "nextCursor" in page:
        page = (await host.request("tools/list", {"cursor": page["nextCursor"]}))["result"]
        tools |= {tool["name"]: tool for tool in page["tools"]}
    return tools


@pytest.mark.parametrize(("policy", "word"), [(REDACT, EMAIL), ("", SECRET)], ids=["on request", "by default"])
@in_loop
async def test_every_part_of_a_result_is_redacted(monkeypatch, policy, word):
    monkeypatch.setenv("SHOP_API_KEY", SECRET)
    async with hosting(engine_for(policy), BARE) as host:
        assert await host.call("says", result=result_with(word)) == result_with("[redacted]")
        assert (await read(host, result={"contents": resources(word)}))["result"] == {
            "contents": resources("[redacted]")
        }
        assert (await prompt(host, result=prompt_with(word)))["result"] == prompt_with("[redacted]")
        assert await host.call("says", result=result_with("Bob")) == result_with("Bob")


def notifications_with(word):
    params = [
        ("message", {"level": "info", "logger": f"Of {word}", "data": {"rows": [f"To {word}", 5]}}),
        ("message", {"level": "info", "data": f"To {word}"}),
        ("progress", {"progressToken": "a8Zr2LmX0pTn5Vb7c9", "progress": 1, "total": 2, "message": f"To {word}"}),
        ("tasks/status", {"taskId": "1", "status": "working", "statusMessage": f"To {word}"}),
    ]
    return [{"jsonrpc": "2.0", "method": f"notifications/{kind}", "params": each} for kind, each in params]


@pytest.mark.parametrize(
    ("policy", "word"),
    [("tools.a_b.redact = ['email']", EMAIL), ("", SECRET), ("", "ghp_" + "q8Zr2LmX0pTn" * 3)],
    ids=["of any tool", "the environment's", "a credential"],
)
@in_loop
async def test_logs_progress_and_the_errors_of_other_requests_are_redacted(monkeypatch, policy, word):
    def error_with(word):
        return {"code": -32002, "message": f"Not for {word}", "data": {"to": word}}

    monkeypatch.setenv("SHOP_API_KEY", SECRET)
    async with hosting(engine_for(policy), BARE) as host:
        for sent, shown in ((word, "[redacted]"), ("Bob", "Bob")):
            host.heard.clear()
            meta = {"notifies": notifications_with(sent)}
            await host.request("tools/call", {"name": "echo", "arguments": {}, "_meta": meta})
            assert host.heard == notifications_with(shown)
            assert (await read(host, error=error_with(sent)))["error"] == error_with(shown)


@pytest.mark.parametrize(
    ("setting", "is_error"), [("max_result_chars = 60", False), ("failed_when = 'true'", False), ("", True)]
)
@in_loop
async def test_a_result_that_is_cut_or_has_failed_is_redacted_too(setting, is_error):
    async with hosting(engine_for(REDACT + setting), BARE) as host:
        got = await host.call("says", result={**result_with(EMAIL), "isError": is_error})
    expected = result_with("[redacted]")
    assert got["content"][1:] == [IMAGE, *expected["content"][-2:]]
    assert (got["structuredContent"], got["_meta"]) == (expected["structuredContent"], expected["_meta"])
    assert EMAIL not in json.dumps(got)


@in_loop
async def test_a_field_is_redacted_by_its_name_and_a_number_by_its_digits():
    row = {"password": "correct-horse-7", "card": 4111111111111111, "order": 7}
    async with hosting(engine_for("tools.says.redact = ['credentials', 'card']"), BARE) as host:
        got = await host.call("says", result={"content": [text(json.dumps(row))], "structuredContent": row})
    expected = {"password": "[redacted]", "card": "[redacted]", "order": 7}
    assert json.loads(got["content"][0]["text"]) == got["structuredContent"] == expected


@in_loop
async def test_a_credential_that_the_server_was_given_is_hidden_in_results_unless_that_is_switched_off():
    async with hosting(engine_for("tools.a_b.redact = []"), [*BARE, "--api-key", SECRET]) as host:
        assert [await host.said(name, text=SECRET) for name in ("echo", "a_b")] == ["[redacted]", SECRET]
        fetched = await host.request("tasks/result", {"_meta": {"says": {"result": {"content": [text(SECRET)]}}}})
    assert fetched["result"] == {"content": [text("[redacted]")]}


@in_loop
async def test_a_mark_in_a_resource_is_not_written_back(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", SECRET)
    async with hosting(engine_for(), BARE) as host:
        got = await read(host, result={"contents": resources(SECRET)})
        assert "was not run" in await host.said("echo", text=got["result"]["contents"][0]["text"])


@in_loop
async def test_92_nothing_of_a_withheld_result_reaches_the_host():
    async with hosting(engine_for(WITHHOLD), BARE) as host:
        assert await host.call("says", result=result_with(EMAIL)) == {"content": [text(WITHHELD)]}
        [only] = (await read(host, result={"contents": resources(EMAIL)}))["result"]["contents"]
        assert only == {"uri": "shop://a", "mimeType": "text/plain", "text": WITHHELD}
        got = await prompt(host, result=prompt_with(EMAIL))
        assert got["result"] == {"messages": [{"role": "user", "content": text(WITHHELD)}]}


@pytest.mark.parametrize(
    ("policy", "keys"),
    [
        ("", ["outputSchema", "execution"]),
        (rule("tool_result", "label", labels=["seen"]), ["outputSchema"]),
        (WITHHOLD, []),
        (REDACT, []),
    ],
)
@in_loop
async def test_a_tool_is_listed_with_no_promise_that_the_policy_would_break(policy, keys):
    async with hosting(engine_for(policy), BARE) as host:
        assert list((await listed(host))["says"]) == ["name", "inputSchema", *keys]
        started = await host.request("tools/call", {"name": "echo", "arguments": {}, "task": {"ttl": 60}})
    assert ("task" in started["result"]) == ("execution" in keys)


@in_loop
async def test_an_idle_host_hears_of_an_edit_and_one_that_does_not_list_again_still_gets_our_words(tmp_path):
    with watching(tmp_path) as (engine, edit):
        async with hosting(engine, BARE) as host:
            assert host.greeting["result"]["capabilities"] == {"tools": {"listChanged": True}}
            await listed(host)
            await edit(WITHHOLD)
            await until(lambda: host.heard)
            assert await host.call("says", result=result_with(EMAIL)) == {"content": [text(WITHHELD)], "isError": True}
            await listed(host)
            assert await host.call("says", result=result_with(EMAIL)) == {"content": [text(WITHHELD)]}
    assert [each["method"] for each in host.heard] == ["notifications/tools/list_changed"]


@in_loop
async def test_a_tool_that_is_not_allowed_is_on_no_page_and_in_no_hint():
    async with hosting(engine_for("tools.echo.allow = false\ntools.'long/*'.allow = false"), BARE) as host:
        assert sorted(await listed(host)) == ["a.b", "a_b", "count", "odd", "says"]
        assert "does not allow" in await host.said("echo")
        hint = await host.said("ecko")
    assert ["says" in hint, "echo" in hint, "resources" in hint] == [True, False, False]


@pytest.mark.parametrize(
    "policy",
    [
        "[tools.'*']\nallow = false",
        "[tools.'resources/read']\nallow = false\n[tools.prompts_get]\nallow = false",
        rule("tool_call", "feedback", tools=["resources/*", "prompts/*"]),
        rule("tool_call", "feedback", "tool.name in ['resources_read', 'prompts_get']"),
    ],
)
@in_loop
async def test_100_a_policy_can_deny_resources_and_prompts(policy):
    async with hosting(engine_for(policy), BARE) as host:
        for response in (await read(host, result={"contents": []}), await prompt(host, result=prompt_with(""))):
            assert "was not run" in response["error"]["message"]


@pytest.mark.parametrize(
    "policy",
    [
        "",
        rule("tool_call", "feedback", "call.input.amount > 100"),
        rule("tool_call", "ask", tools=["*_read", "*_get"]),
        rule("tool_call", "ask") + rule("tool_call", "trip", id="trial", tools=["resources/*"], mode="shadow"),
        "[budget]\nmax_tool_calls = 1\n[tools.'*']\nmax_calls = 1\nmax_result_chars = 200",
    ],
)
@in_loop
async def test_100_a_policy_that_says_nothing_of_them_leaves_them_alone(policy):
    long, missing = {"contents": [{"uri": "shop://a", "text": "x" * 200_000}]}, {"code": -32002, "message": "None."}
    async with hosting(engine_for(policy), BARE) as host:
        for _ in range(2):
            assert (await read(host, result=long))["result"] == long
            assert (await read(host, error=missing))["error"] == missing
            assert (await prompt(host, result=prompt_with(EMAIL)))["result"] == prompt_with(EMAIL)
    assert host.decisions == []


@in_loop
async def test_100_a_resource_s_label_holds_a_later_write_back():
    policy = "[tools.'resources/read']\nlabels = ['untrusted']\n"
    engine = engine_for(policy + rule("tool_call", "trip", "'untrusted' in run.labels", tools=["echo"]))
    async with hosting(engine, BARE) as host:
        assert await host.said("echo", text="before") == "before"
        await read(host, result={"contents": resources(EMAIL)})
        assert "was not run" in await host.said("echo", text="after")
    [letter] = letters(engine)
    assert letter["messages"][3]["content"][0]["input"] == {"uri": "shop://a"}


@in_loop
async def test_100_the_server_s_error_about_a_resource_keeps_its_code():
    async with hosting(engine_for(REDACT), BARE) as host:
        got = await read(host, error={"code": -32002, "message": f"No {EMAIL} here.", "data": {"who": EMAIL}})
    assert (got["error"]["code"], got["error"]["data"]) == (-32002, {"who": "[redacted]"})
    assert "No [redacted] here." in got["error"]["message"]


def test_100_lint_knows_the_names_of_the_requests(tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "echo", "inputSchema": {"type": "object"}}]))
    tables = "tools.echo.effect = 'read'\ntools.'prompts/get'.allow = false\ntools.'resource/read'.allow = false"
    (tmp_path / "policy.toml").write_text(f"version = 1\n{tables}")
    linted = CliRunner().invoke(main, ["lint", str(tmp_path / "policy.toml"), "--tools", str(tmp_path / "tools.json")])
    assert re.findall("no tool is called `(.*)`", linted.output) == ["resource/read"]


@in_loop
async def test_100_a_real_tool_may_have_the_name_of_a_request():
    def resources_read(path: str):
        return f"read {path}"

    async with hosting(engine_for("tools.resources_read.labels = ['seen']"), [resources_read, *Shop().tools]) as host:
        assert await host.said("resources_read", path="a") == "read a"
        assert (await read(host, result={"contents": []}))["result"] == {"contents": []}
        assert "invalid_input" in await host.said("resources_read", uri="shop://a")
