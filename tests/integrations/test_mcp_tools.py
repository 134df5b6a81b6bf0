import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys
import threading

import pytest

from policyloop import ToolError
from policyloop.integrations.mcp import mcp_tools
from policyloop.integrations.mcp.translation import content_of
from policyloop.testing import ScriptedModel, call
from tests.support.proxy import (
    BARE,
    REFERENCE,
    SHOP,
    Status,
    free_port,
    lines_of,
    serving,
    shop_on,
    wait_until,
)
from tests.support.runs import MODEL, TASK, Driver, decided, engine_for, said

TRUSTING = "[mcp]\ntrust_annotations = true\n"


@pytest.fixture(scope="module")
def journal(tmp_path_factory):
    return tmp_path_factory.mktemp("shop") / "journal"


@pytest.fixture(scope="module")
def shop_server(journal):
    return mcp_tools([*SHOP, journal])


@pytest.fixture(scope="module")
def open_shop(shop_server):
    with shop_server as tools:
        yield tools


@pytest.fixture
def shop(open_shop, journal):
    journal.write_text("")
    return open_shop


def kill(server, pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not server._connection.live)


def failures(outcome):
    return [(each.kind, each.outcome_unknown) for each in outcome.failed_calls]


def test_images_and_structured_content_are_kept(run, shop):
    script = [call("orders_get", {"id": 7}), call("photo"), call("report"), call("echo", {"text": ""}), "Done."]
    order, photo, report, nothing = said(run(script, shop))
    assert json.loads(order) == {"id": 7, "total": 9.5}
    assert photo[1] == {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw=="}}
    assert [block["text"] for block in report] == ["Two rows.", '{"rows": [1, 2]}']
    assert nothing == "(no output)"


def test_failed_when_sees_structured_content(shop):
    outcome = Driver()([call("report"), "Done."], shop, "[tools.report]\nfailed_when = 'has(result.json.rows)'")
    assert failures(outcome) == [("failed", False)]


def test_a_flagged_result_is_a_failure_and_is_counted(run, shop):
    """Field case 35."""
    outcome = run(lambda request: call("flagged"), shop)
    assert (outcome.status, outcome.rule, failures(outcome)) == (
        "summarized",
        "repeated-failure",
        [("failed", False)] * 3,
    )
    assert "No such customer." in said(outcome)[0]


@pytest.mark.parametrize(
    ("policy", "attempts"), [("", 1), (TRUSTING, 2), (TRUSTING + "[tools.flaky]\neffect = 'write'", 1)]
)
def test_annotations_count_only_when_trusted(shop, journal, policy, attempts):
    Driver()([call("flaky", {"how": "time_out"}), "Done."], shop, policy)
    assert len(lines_of(journal)) == attempts


def test_a_death_in_mid_call_leaves_a_write_unknown_and_the_next_call_reconnects(shop, journal):
    fatal = call("charge", {"amount": 1, "then": "die"})
    outcome = Driver(is_async=True)([fatal, fatal, call("charge", {"amount": 2}), "Done."], shop)
    assert failures(outcome) == [("unavailable", True), ("denied", False)]
    assert lines_of(journal) == ["charge 1", "charge 2"]


def test_a_read_is_retried_on_a_new_server(shop):
    assert said(Driver()([call("flaky", {"how": "die"}), "Done."], shop, TRUSTING)) == ["Fine."]


def test_a_server_that_died_earlier_leaves_nothing_unknown(shop, shop_server):
    kill(shop_server, int(said(Driver()([call("pid"), "Done."], shop))[0]))
    assert said(Driver()([call("charge", {"amount": 1}), "Done."], shop)) == ["Charged."]


def test_a_timeout_cancels_the_call_at_the_server(shop, journal):
    outcome = Driver()([call("charge", {"amount": 1, "then": "hang"}), "Done."], shop, "[tools.charge]\ntimeout = '3s'")
    assert failures(outcome) == [("timeout", True)]
    wait_until(lambda: "cancelled" in lines_of(journal))


def test_a_server_that_is_slow_to_start_again_leaves_nothing_unknown(tmp_path):
    once = f"mkdir {tmp_path}/started 2>/dev/null || exec sleep 60; echo $$ >{tmp_path}/pid; exec {shlex.join(BARE)}"
    server = mcp_tools(["sh", "-c", once])
    with pytest.warns(RuntimeWarning), server as tools:
        kill(server, int((tmp_path / "pid").read_text()))
        outcome = Driver()([call("echo"), "Done."], tools, "[tools.echo]\ntimeout = '5s'")
    assert failures(outcome) == [("unavailable", False)]


def test_pages_names_and_noise(caplog):
    with pytest.warns(RuntimeWarning, match="odd has no usable"), mcp_tools(shlex.join([*BARE, "noisy"])) as tools:
        names = [tool.name for tool in tools if tool.name not in ("says", "count")]
        outcome = Driver()([[call(name) for name in names], "Done."], tools)
    reached = dict(zip(said(outcome), names, strict=True))
    assert reached.keys() == {"a.b", "a_b", "echo", "long/" * 20}
    assert reached["a_b"] == "a_b"
    assert ("Failed to parse" in caplog.text, "Traceback" in caplog.text, "hunter2" in caplog.text) == (
        True,
        False,
        False,
    )
    assert "closed" in said(Driver()([call("echo"), "Done."], tools))[0]


def test_an_unreadable_answer_leaves_a_write_unknown():
    with pytest.warns(RuntimeWarning), mcp_tools(BARE) as tools:
        outcome = Driver()([call("says", {"result": {"content": 5}}), "Done."], tools)
    assert failures(outcome) == [("failed", True)]


def test_async_with_and_a_reference_server():
    async def main():
        model = ScriptedModel([call("get_current_time", {"timezone": "Asia/Tokyo"}), "Done."])
        async with mcp_tools(REFERENCE) as tools:
            return await engine_for().arun(model.async_client(), tools=tools, model=MODEL, max_tokens=9, messages=TASK)

    assert "+09:00" in said(asyncio.run(main()))[0]


def test_http_that_is_down_and_comes_back(tmp_path):
    port, journal, script = free_port(), tmp_path / "journal", [call("charge", {"amount": 1}), "Done."]
    first = shop_on(port, journal)
    with mcp_tools(first.__enter__()) as tools:
        dying = Driver()([call("charge", {"amount": 9, "then": "die"}), "Done."], tools)
        first.__exit__(None, None, None)
        assert failures(dying) == [("unavailable", True)]
        assert failures(Driver()(script, tools)) == [("unavailable", False)]
        with shop_on(port, journal):
            assert said(Driver()(script, tools)) == ["Charged."]


@pytest.mark.parametrize(
    ("status", "failure"), [(401, ("denied", False)), (429, ("rate_limited", False)), (504, ("timeout", True))]
)
def test_an_http_status_is_classified(status, failure):
    def pay():
        assert threading.current_thread().headers["x-tenant"] == "acme"
        raise Status(status)

    with serving([pay]) as url, mcp_tools(url, headers={"x-tenant": "acme"}) as tools:
        outcome = Driver()([call("pay"), "Done."], tools)
    assert failures(outcome) == [failure]
    assert decided(outcome)[0][0] == "feedback"


@pytest.mark.parametrize("server", ["no-such-command --flag", [sys.executable, "-c", ""], "http://127.0.0.1:{}/mcp"])
def test_a_server_that_is_not_there(server):
    server = server.format(free_port()) if isinstance(server, str) else server
    with pytest.raises(ConnectionError, match="could not be reached"), mcp_tools(server):
        pass


@pytest.mark.parametrize(
    ("block", "text"),
    [
        ({"type": "audio", "mimeType": "audio/wav", "data": "AAAA"}, "audio/wav content of 3 bytes"),
        ({"type": "image", "mimeType": "image/svg+xml", "data": "AAAA"}, "image/svg+xml content"),
        ({"type": "resource", "resource": {"uri": "a:b", "text": "Hello."}}, "Hello."),
        ({"type": "resource_link", "uri": "file:///a", "name": "a"}, "file:///a"),
    ],
)
def test_what_the_api_would_refuse_becomes_text(block, text):
    assert text in content_of({"content": [block]})[0]["text"]


def test_a_flag_with_no_text_still_says_something():
    with pytest.raises(ToolError, match="gave no reason"):
        content_of({"content": [], "isError": True})


@pytest.mark.parametrize(
    ("package", "module", "extra"),
    [("mcp", "mcp", "mcp"), ("mcp", "mcp.proxy", "mcp"), ("opentelemetry", "otel", "otel")],
)
def test_a_missing_extra_names_its_install_command(package, module, extra):
    program = f"import sys; sys.modules['{package}'] = None; import policyloop.integrations.{module}"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert f"pip install 'policyloop[{extra}]'" in ended.stderr
