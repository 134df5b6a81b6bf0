"""The proxy's runs and its handling of messages, in this process and on a virtual clock."""

import asyncio
import gc
import os
import signal
import threading
from datetime import UTC, datetime

import pytest
from mcp.types import CLIENT_CAPABILITIES_META_KEY

from policyloop.core import turns
from policyloop.core.call import MAY_HAVE_LANDED
from policyloop.integrations.mcp import client as mcp_client
from policyloop.testing import ScriptedModel, VirtualClock
from tests.support.proxy import (
    BARE,
    SHOP,
    Host,
    free_port,
    hosting,
    in_loop,
    letters,
    lines_of,
    serving,
    shop_on,
    until,
    watching,
)
from tests.support.runs import READS, Shop, assert_sendable, engine_for, results, rule

IDLE = 300
STOPS = "mcp.stop_repeats = true\n"
SECRET = "q8Zr2LmX0pTn5Vb7"
ONCE = rule("tool_call", "feedback", "run.history.exists(c, c.ok && c.tool == 'charge' && c.input == call.input)")


def letter_in(engine, text):
    return engine.store.get(text.rpartition("The record is ")[2].rstrip("."))


def held_shop():
    """A shop whose charges wait for `release`, and then time out."""
    shop, release = Shop(TimeoutError()), threading.Event()

    def charge(amount: int):
        shop.charges.append(amount)
        release.wait(30)
        return shop._or_fault("charged")

    shop.tools[0] = charge
    return shop, release


@in_loop
async def test_a_trip_stops_every_call_and_lapses_however_often_the_host_calls():
    engine, shop = engine_for(rule("tool_call", "trip", tools=["charge"])), Shop()
    async with hosting(engine, shop.tools) as host:
        assert "called again in 300 seconds" in await host.said("charge", amount=1)
        for left in (200, 100):
            engine.shared.clock.advance(100)
            assert f"again in {left} seconds" in await host.said("lookup", key="b")
        engine.shared.clock.advance(100)
        assert await host.said("lookup", key="a") == "value of a"
    assert (shop.charges, shop.lookups) == ([], ["a"])


@in_loop
async def test_a_loop_leaves_a_letter_and_is_held_until_there_is_progress_or_time_has_passed():
    """With field case 35: the failures are flagged results."""
    engine, shop = engine_for(STOPS), Shop(*[ValueError("No such key.")] * 3)
    async with hosting(engine, shop.tools) as host:
        said = [await host.said("lookup", key="a") for _ in range(4)]
        assert ("failed in 2 turns" in said[1], "held for 300 seconds" in said[2]) == (True, True)
        letter = letter_in(engine, said[3])
        assert (letter["rule"], len(results(letter["messages"]))) == ("repeated-failure", 3)
        assert_sendable(letter["messages"])
        assert await host.said("lookup", key="b") == "value of b"
        said = [await host.said("lookup", key="a") for _ in range(6)]
        assert (said[0], letter_in(engine, said[5])["rule"]) == ("value of a", "repeated-success")
        for left in (200, 100):
            engine.shared.clock.advance(100)
            assert f"held for {left} seconds" in await host.said("lookup", key="a")
        engine.shared.clock.advance(100)
        assert await host.said("lookup", key="a") == "value of a"
    assert shop.lookups == [*"aaab", *"a" * 6]


@in_loop
async def test_a_cycle_is_held_in_each_of_its_calls():
    shop = Shop()
    async with hosting(engine_for(STOPS), shop.tools) as host:
        for key in "ab" * 20:
            await host.call("lookup", key=key)
    assert (shop.lookups.count("a"), shop.lookups.count("b")) == (6, 5)


@pytest.mark.parametrize(
    ("policy", "goes_on"),
    [
        ('extends = "builtin:strict"\nbudget.max_turns = 50', True),
        (rule("turn", "trip", "repeats.failures >= 2"), True),
        (rule("turn", "trip", "repeats.failures >= 9 || run.turn >= 2"), False),
        ("[budget]\nmax_tool_calls = 3", False),
    ],
)
@in_loop
async def test_a_loop_spares_other_calls_and_renews_no_budget(policy, goes_on):
    async with hosting(engine_for(policy), BARE) as host:
        for _ in range(4):
            last = await host.said("says", result={"isError": True})
        assert "The policy has stopped" in last
        assert (await host.said("echo", text="new") == "new") == goes_on


@in_loop
async def test_a_changing_answer_is_no_loop_if_the_server_says_that_the_tool_only_reads():
    async with hosting(engine_for(STOPS), BARE) as host:
        assert [await host.said("count") for _ in range(9)] == [str(n) for n in range(9)]
    assert host.decisions == []


@in_loop
async def test_a_held_call_neither_prolongs_its_stop_nor_leaves_more_letters():
    engine, shop = engine_for(STOPS), Shop(*[ValueError("No such key.")] * 5)
    async with hosting(engine, shop.tools) as host:
        for key in "abcde":
            await host.call("lookup", key=key)
        for left in (200, 100):
            engine.shared.clock.advance(100)
            assert f"held for {left} seconds" in await host.said("lookup", key="e")
    assert [letter["rule"] for letter in letters(engine)] == ["same-error"]


@in_loop
async def test_reads_that_loop_side_by_side_leave_one_letter():
    engine, barrier = engine_for(STOPS + READS), threading.Barrier(8, timeout=30)

    def meet():
        barrier.wait()

    async with hosting(engine, [meet]) as host:
        await asyncio.gather(*(host.call("meet") for _ in range(8)))
    assert [letter["rule"] for letter in letters(engine)] == ["repeated-success"]
    assert host.decisions.count("summarize repeated-success") == 1


@pytest.mark.parametrize("base", ["default", "coding"])
@in_loop
async def test_99_a_write_is_repeated_after_each_of_the_host_s_own_edits(base):
    async with hosting(engine_for(f'extends = "builtin:{base}"'), BARE) as host:
        assert {await host.said("echo", text="Files staged.") for _ in range(30)} == {"Files staged."}
    assert (host.decisions, host.warnings) == ([], [])


@pytest.mark.parametrize("error", ["No such file.", "Error executing tool count"], ids=["reported", "crashed"])
@in_loop
async def test_99_a_missing_file_is_polled_until_it_is_there(error):
    missing = {"isError": True, "content": [{"type": "text", "text": error}]}
    async with hosting(engine_for(), BARE) as host:
        for _ in range(20):
            assert await host.said("count", result=missing) == f"Error (failed): {error}"
        assert await host.said("count") == "0"


@pytest.mark.parametrize("policy", [STOPS, "tools.charge.on_repeat = 'refuse'"])
@in_loop
async def test_a_repeated_write_is_refused_on_request_and_only_for_a_time(policy):
    engine, shop = engine_for(policy), Shop()
    async with hosting(engine, shop.tools) as host:
        await host.call("charge", amount=1)
        assert "The earlier result was: charged 1" in await host.said("charge", amount=1)
        engine.shared.clock.advance(IDLE)
        assert await host.said("charge", amount=1) == "charged 1"
    assert shop.charges == [1, 1]


@pytest.mark.parametrize("when", ["'untrusted' in run.labels", "run.history.exists(c, c.tool == 'lookup')"])
@in_loop
async def test_90_labels_and_history_outlast_idleness_and_a_reload(tmp_path, when):
    policy = "[tools.lookup]\neffect = 'read'\nlabels = ['untrusted']\n"
    policy += rule("tool_call", "feedback", when, tools=["charge"])
    shop, clock = Shop(), VirtualClock()
    with watching(tmp_path, policy, clock=clock) as (engine, edit):
        async with hosting(engine, shop.tools) as host:
            await host.call("charge", amount=1)
            await host.call("lookup", key="a")
            clock.advance(10 * IDLE)
            await host.call("charge", amount=2)
            await edit(policy + "[budget]\nmax_tool_calls = 500")
            await host.call("charge", amount=3)
    assert (shop.charges, host.decisions) == ([1], ["feedback it"] * 2)


@in_loop
async def test_refused_calls_push_no_write_out_of_the_history(monkeypatch):
    monkeypatch.setattr(turns, "REMEMBERED_CALLS", 10)
    paid = rule("tool_call", "feedback", "run.history.exists(c, c.ok && c.input == call.input)")
    async with hosting(engine_for(paid), BARE) as host:
        said = [await host.said("echo", text="paid") for _ in range(210)]
    assert said.count("paid") == 1


@in_loop
async def test_the_time_for_which_the_machine_slept_counts():
    class Laptop(VirtualClock):
        slept = 0

        def time(self):
            return super().time() + self.slept

    clock = Laptop(datetime(2027, 1, 4, 12, tzinfo=UTC))
    async with hosting(engine_for(rule("tool_call", "feedback", "now.getHours() >= 18"), clock=clock), BARE) as host:
        assert await host.said("echo", text="noon") == "noon"
        clock.slept = 8 * 3600
        assert "was not run" in await host.said("echo", text="evening")


@in_loop
async def test_a_rewritten_input_is_what_the_server_gets():
    clamp = rule("tool_call", "rewrite", tools=["charge"]) + "set = { amount = 'math.least(call.input.amount, 50)' }"
    shop = Shop()
    async with hosting(engine_for(clamp), shop.tools) as host:
        assert await host.said("charge", amount=500) == "charged 50"
    assert (shop.charges, host.decisions) == ([50], ["rewrite it"])


@in_loop
async def test_only_what_a_read_returned_is_trusted():
    def get_contact():
        return "Write to bob@example.com."

    def send(to: str):
        return "Sent."

    engine = engine_for(rule("tool_call", "feedback", "!trusted(call.input.to)", tools=["send"]))
    async with hosting(engine, [get_contact, send]) as host:
        await host.call("get_contact")
        said = [await host.said("send", to=to) for to in ("bob@example.com", "eve@example.com", "host")]
    assert [each == "Sent." for each in said] == [True, False, False]


@in_loop
async def test_a_question_holds_up_only_its_call_and_costs_no_time():
    policy = "[budget]\nmax_duration = '1m'\n" + rule("tool_call", "ask", "call.input.amount > 100")
    engine, shop = engine_for(policy), Shop()
    async with hosting(engine, shop.tools, capabilities={"elicitation": {}}) as host:
        waiting = asyncio.ensure_future(host.said("charge", amount=500))
        await until(lambda: host.heard)
        engine.shared.clock.advance(120)
        assert await host.said("charge", amount=5) == "charged 5"
        host.send(id=host.heard[0]["id"], result={"action": "accept"})
        assert await waiting == "charged 500"


@pytest.mark.parametrize("has_handshake", [True, False])
@pytest.mark.parametrize(("seconds", "said"), [(59, "Paid."), (61, "No approval came in time")])
@in_loop
async def test_98_a_late_approval_has_expired(seconds, said, has_handshake):
    engine, call = engine_for(rule("tool_call", "ask", expires="1m")), {"name": "echo", "arguments": {"text": "Paid."}}
    async with hosting(engine, BARE, capabilities={"elicitation": {}}) as host:
        if has_handshake:
            response = host.request("tools/call", call)
            await until(lambda: host.heard)
            engine.shared.clock.advance(seconds)
            host.send(id=host.heard[0]["id"], result={"action": "accept"})
        else:
            call["_meta"] = {CLIENT_CAPABILITIES_META_KEY: {"elicitation": {}}}
            [key] = (await host.request("tools/call", call))["result"]["inputRequests"]
            engine.shared.clock.advance(seconds)
            response = host.request("tools/call", {**call, "inputResponses": {key: {"action": "accept"}}})
        assert said in (await response)["result"]["content"][0]["text"]


@in_loop
async def test_a_shadow_policy_is_heard_and_changes_nothing():
    engine, heard = engine_for(shadow=engine_for(rule("tool_call", "trip", tools=["echo"])).policy), []
    async with hosting(engine, BARE, on_shadow=heard.append) as host:
        assert [await host.said(name, text="Hi.") for name in ("a_b", "echo", "a_b")] == ["Hi."] * 3
    assert [(each.action, each.rule, each.tool) for each in heard] == [("trip", "it", "echo")]


@pytest.mark.parametrize("base", ["default", "coding", "strict"])
@in_loop
async def test_the_built_in_budgets_leave_a_day_long_session_alone(base):
    engine = engine_for(f'extends = "builtin:{base}"')
    async with hosting(engine, BARE) as host:
        for n in range(400):
            assert await host.said("echo", text=str(n)) == str(n)
            engine.shared.clock.advance(IDLE - 1)
    assert host.decisions == []


@pytest.mark.parametrize(
    ("budget", "allowed"), [("max_tool_calls = 2", 2), ("max_turns = 20", 20), ("max_duration = '3m'", 3)]
)
@in_loop
async def test_a_budget_of_the_policy_s_own_holds_and_pauses_cost_no_time(budget, allowed):
    engine = engine_for(f"[budget]\n{budget}")

    def work(n: int):
        engine.shared.clock.advance(60)

    async with hosting(engine, [work]) as host:
        answers = []
        for n in range(allowed + 2):
            answers.append(await host.call("work", n=n))
            engine.shared.clock.advance(100)
    assert [bool(each.get("isError")) for each in answers] == [False] * allowed + [True] * 2
    assert letter_in(engine, answers[-1]["content"][0]["text"])["rule"] == f"budget.{budget.split()[0]}"


@in_loop
async def test_idleness_resets_counts_and_writes_are_remembered_for_a_day():
    engine, shop = engine_for("[tools.lookup]\neffect = 'read'\nmax_calls = 1\n" + ONCE), Shop(TimeoutError())
    async with hosting(engine, shop.tools) as host:
        for pause, charges in ((0, 1), (IDLE, 1), (23 * 3600, 1), (3600, 2)):
            engine.shared.clock.advance(pause)
            for amount in (1, 2):
                await host.call("charge", amount=amount)
            await host.call("lookup", key="a")
            assert shop.charges == [1, 2] * charges
    assert shop.lookups == ["a"] * 4
    assert 'tools.charge.effect = "read"' in host.warnings[0]


@in_loop
async def test_a_call_that_the_server_calls_harmless_is_doubted_only_briefly():
    engine = engine_for()
    async with hosting(engine, BARE) as host:
        assert MAY_HAVE_LANDED in await host.said("count", error={"code": -32001, "message": "Slow."})
        for ran in (False, True):  # the pauses are too short to end the run
            engine.shared.clock.advance(IDLE / 2)
            assert ("Slow." in await host.said("count", error={"code": -32001, "message": "Slow."})) == ran


@pytest.fixture
def watched(tmp_path):
    with watching(tmp_path) as engine_and_edit:
        yield engine_and_edit


@in_loop
async def test_an_edit_takes_effect_and_a_bad_one_is_reported_once(watched):
    (engine, edit), shop = watched, Shop(TimeoutError(), TimeoutError())
    async with hosting(engine, shop.tools) as host:
        await host.call("charge", amount=1)
        await host.call("lookup", key="a")
        await edit("[tools.lookup]\neffect = 'read'\nstrict = true\n" + rule("tool_call", "trip", "run.turn == 3"))
        assert await host.said("lookup", key="a") == "value of a"
        assert "may already have taken effect" in await host.said("charge", amount=1)
        assert "tools.lookup.strict has no effect" in host.warnings[-1]
        host.warnings.clear()
        for bad in ("[budgte]", "[context]\ntenant = { type = 'string' }"):
            await edit(bad)
            for key in "bc":
                assert "The policy has stopped" in await host.said("lookup", key=key)
        assert ["budgte" in host.warnings[0], "tenant" in host.warnings[1], len(host.warnings)] == [True, True, 2]
        await edit("version = 1")
        assert await host.said("lookup", key="b") == "value of b"


@pytest.mark.parametrize("faults", [[], [TimeoutError()]])
@in_loop
async def test_a_write_under_way_during_an_edit_is_not_made_again(watched, faults):
    (engine, edit), (shop, release) = watched, held_shop()
    async with hosting(engine, shop.tools) as host:
        first = asyncio.ensure_future(host.said("charge", amount=1))
        await until(lambda: shop.charges)
        await edit("[tools.lookup]\neffect = 'read'\n" + ONCE)
        shop.faults[:] = [None, *faults]
        await host.call("lookup", key="a")  # which begins the new run
        second = asyncio.ensure_future(host.said("charge", amount=1))
        release.set()
        await first
        assert "was not run" in await second
    assert shop.charges == [1]


@in_loop
async def test_a_hung_call_holds_up_no_other_tool():
    shop, release = held_shop()
    shop.faults.clear()
    async with hosting(engine_for(), shop.tools) as host:
        hung = asyncio.ensure_future(host.said("charge", amount=1))
        await until(lambda: shop.charges)
        assert (await host.said("lookup", key="a"), hung.done()) == ("value of a", False)
        release.set()
        await hung


@in_loop
async def test_a_rule_on_history_sees_how_another_tool_s_write_ended():
    shop = Shop()
    async with hosting(engine_for(rule("tool_call", "feedback", "run.history.exists(c, c.ok)")), shop.tools) as host:
        await asyncio.gather(host.call("charge", amount=1), host.call("lookup", key="a"))
    assert (shop.charges, shop.lookups) == ([1], [])


@pytest.mark.parametrize(
    ("words", "headers"),
    [
        (["--api-key", SECRET], {}),
        ([f"--token={SECRET}"], {}),
        ([f"postgresql://shop:{SECRET}@db/shop"], {}),
        ([], {"Authorization": f"Bearer {SECRET}"}),
        ([], {"X-Api-Key": SECRET}),
    ],
)
@in_loop
async def test_a_credential_that_the_server_was_given_is_scrubbed_from_its_errors(words, headers):
    async with hosting(engine_for(), [*BARE, *words], headers={**headers, "X-Tenant": "acme-corp"}) as host:
        said = await host.said("says", error={"code": 1, "message": f"acme-corp cannot use {SECRET} here"})
    assert (SECRET in said, "acme-corp cannot use" in said) == (False, True)


@in_loop
async def test_two_identical_writes_in_flight_charge_once():
    shop, release = held_shop()
    async with hosting(engine_for("[tools.lookup]\neffect = 'read'"), shop.tools) as host:
        both = asyncio.gather(host.said("charge", amount=1), host.said("charge", amount=1))
        await until(lambda: shop.charges)
        shop.faults.insert(0, None)
        assert await host.said("lookup", key="a") == "value of a"
        release.set()
        first, second = await both
    assert (MAY_HAVE_LANDED in first, "was not run" in second, shop.charges) == (True, True, [1])


@in_loop
async def test_reads_overlap():
    barrier = threading.Barrier(3, timeout=30)

    def meet(n: int):
        return barrier.wait()

    async with hosting(engine_for(READS), [meet]) as host:
        assert sorted(await asyncio.gather(*(host.said("meet", n=n) for n in range(3)))) == ["0", "1", "2"]


@in_loop
async def test_a_cancelled_write_is_unknown_only_if_it_was_sent():
    shop, release = held_shop()
    async with hosting(engine_for(), shop.tools) as host:
        sent = [host.request("tools/call", {"name": "charge", "arguments": {"amount": n}}) for n in (1, 2)]
        await until(lambda: shop.charges)
        for id in (host.last_id, host.last_id - 1):
            host.send(method="notifications/cancelled", params={"requestId": id})
        assert "may already have taken effect" in await host.said("charge", amount=1)
        shop.faults.clear()
        release.set()
        assert await host.said("charge", amount=2) == "charged"
    assert (shop.charges, [each.done() for each in sent]) == ([1, 2], [False, False])


@in_loop
async def test_a_stop_records_the_calls_under_way_and_its_letter_can_be_resumed():
    shop, release = held_shop()
    engine = engine_for("[tools.lookup]\neffect = 'read'\n" + rule("tool_call", "trip", tools=["lookup"]))
    async with hosting(engine, shop.tools) as host:
        charging = asyncio.ensure_future(host.said("charge", amount=1))
        await until(lambda: shop.charges)
        letter = letter_in(engine, await host.said("lookup", key="a"))
        release.set()
        assert MAY_HAVE_LANDED in await charging
        engine.shared.clock.advance(IDLE)
        assert "may already have taken effect" in await host.said("charge", amount=1)
    assert letter["unknown_write"]
    model = ScriptedModel(["Done."])
    assert engine.resume(model.client(), letter, tools=shop.tools, model="m", max_tokens=9).status == "completed"


@pytest.mark.parametrize("policy", ["", "tools.says.on_unknown = 'warn'", rule("tool_call", "ask")])
@in_loop
async def test_memory_is_bounded_within_one_run(monkeypatch, policy):
    monkeypatch.setattr(turns, "REMEMBERED_CALLS", 10)

    def held():
        gc.collect()
        return sum(len(each) + 1 for each in gc.get_objects() if type(each) in (list, dict, set))

    async with hosting(engine_for(policy), BARE) as host:
        sizes = []
        for start in (0, 1000):
            for n in range(start, start + 1000, 2):
                await host.call("echo", text=str(n))
                await host.call("says", error={"code": -32001, "message": str(n)})
            host.decisions.clear()
            host.warnings.clear()
            sizes.append(held())
    assert sizes[1] - sizes[0] < 300


@in_loop
async def test_results_keep_their_parts_under_a_cap_and_on_failure(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", SECRET)
    image = {"type": "image", "mimeType": "image/png", "data": "AAAA"}
    whole = {
        "content": [{"type": "text", "text": "Hi", "_meta": {"a": 1}}, image],
        "structuredContent": {},
        "new": None,
    }
    async with hosting(engine_for("[tools.says]\nmax_result_chars = 200"), BARE) as host:
        assert await host.call("says", result=whole) == whole
        long = await host.call("says", result={**whole, "content": [{"type": "text", "text": "x" * 999}, image]})
        failed = await host.call("says", result={**whole, "structuredContent": {"why": SECRET}, "isError": True})
        assert MAY_HAVE_LANDED in await host.said("says", result={"content": [5]})
    assert 150 < len(long["content"][0]["text"]) <= 200
    assert (long["content"][1:], long["structuredContent"]) == ([image], {})
    assert (failed["isError"], failed["content"][1:], list(failed["structuredContent"])) == (True, [image], ["why"])
    assert SECRET not in str(failed)


@in_loop
async def test_the_policy_sees_mapped_names_and_tools_whose_schema_is_unusable():
    async with hosting(engine_for(rule("tool_call", "feedback", tools=["odd", "long_*"])), BARE) as host:
        assert [await host.said(name) for name in ("a.b", "a_b")] == ["a.b", "a_b"]
        for name in ("odd", "long/" * 20):
            assert "denied" in await host.said(name)


@in_loop
async def test_a_request_for_a_login_reaches_the_host_and_costs_no_call():
    login = {"code": -32042, "message": "Sign in.", "data": {"elicitations": []}}
    async with hosting(engine_for("[tools.says]\nmax_calls = 1"), BARE) as host:
        for _ in range(4):
            assert (await host.request("tools/call", {"name": "says", "arguments": {"error": login}}))["error"] == login


@in_loop
async def test_no_malformed_message_reaches_a_tool():
    shop, call = Shop(), '"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "charge", "arguments": %s}'
    good, surrogate = call % '{"amount": 1}', call % r'{"amount": 1, "note": "\ud800"}'
    async with hosting(engine_for(), shop.tools) as host:
        for line in ("\xff", "[" * 9999, f'[{{"id": 7, {good}}}]', f"{{{good}}}", f'{{"id": "s", {surrogate}}}'):
            host.proxy.take(line.encode("latin-1"))
        assert (await host.request("tools/call", {"name": 5}))["error"]["code"] == -32602
        assert (await host.request("tools/call", {"name": "charge", "arguments": [1]}))["result"]["isError"]
        assert (await host.request("no/such", {}))["error"]["data"] == "no/such"
    expected = [(None, -32700), (None, -32700), (None, -32600), ("s", -32600)]
    assert [(each["id"], each["error"]["code"]) for each in host.heard] == expected
    assert shop.charges == []


@in_loop
async def test_a_server_that_died_earlier_is_started_again_and_greeted(tmp_path):
    async with hosting(engine_for(), [*SHOP, tmp_path / "journal"]) as host:
        os.kill(int(await host.said("pid")), signal.SIGKILL)
        await until(lambda: not host.proxy._upstream.live)
        assert await host.said("charge", amount=1) == "Charged."
    assert host.decisions == []


@in_loop
async def test_an_http_server_that_lost_our_session(tmp_path):
    port, journal = free_port(), tmp_path / "journal"
    async with hosting(engine_for(), f"http://127.0.0.1:{port}/mcp") as host:  # it is not there yet
        assert "error" in await host.request("ping", {})
    first = shop_on(port, journal)
    async with hosting(engine_for(), first.__enter__()) as host:
        try:
            await host.call("charge", amount=1)
        finally:
            first.__exit__(None, None, None)
        down = await host.said("charge", amount=2)
        assert ("unavailable" in down, MAY_HAVE_LANDED in down) == (True, False)
        with shop_on(port, journal):
            assert await host.said("charge", amount=2) == "Charged."
    assert lines_of(journal) == ["charge 1", "charge 2"]


@in_loop
async def test_an_http_server_that_never_answers_a_cancellation_holds_up_no_later_call(monkeypatch):
    monkeypatch.setattr(mcp_client, "NOTICE_SECONDS", 2)
    (shop, release), heard = held_shop(), threading.Event()

    def ignore(method):
        if "cancelled" in method:
            heard.set()
            release.wait(60)

    with serving(shop.tools, ignore) as url:
        async with hosting(engine_for("[tools.charge]\ntimeout = '2s'\n[tools.lookup]\ntimeout = '20s'"), url) as host:
            assert MAY_HAVE_LANDED in await host.said("charge", amount=1)
            await until(heard.is_set)
            shop.faults.clear()
            assert await host.said("lookup", key="a") == "value of a"
        release.set()


@in_loop
async def test_a_policy_may_spell_a_name_as_the_server_does():
    async with hosting(engine_for(rule("tool_call", "feedback", tools=["a.b*", "long/*"])), BARE) as host:
        for name in ("a.b", "long/" * 20):
            assert "denied" in await host.said(name)


@pytest.mark.parametrize(
    ("policy", "warning"),
    [
        ("budget.max_cost_usd = 1.0", "budget.max_cost_usd has no effect"),
        ("budget.max_total_tokens = 9", "budget.max_total_tokens has no effect"),
        ("budget.max_turns = 9", "budget.max_turns counts calls"),
        ("tools.a.strict = true", "tools.a.strict has no effect"),
        ("tools.a.idempotency_key = 'call.id'", "tools.a.idempotency_key has no effect"),
        ("params.max_repeated_failures = 2", "unless mcp.stop_repeats = true"),
        (rule("turn", "trip", "run.cost_usd > 1.0"), "the rule it reads tokens or dollars"),
        (rule("finish", "trip"), "the rule it has no effect"),
        (rule("tool_call", "ask", "!run.prompt.contains('refund')"), "the rule it reads run.prompt"),
        (rule("tool_call", "rewrite") + "set = { why = 'run.prompt' }", "the rule it reads run.prompt"),
        (rule("tool_call", "ask", "!trusted(call.input.to)"), "the rule it uses trusted()"),
        (rule("tool_call", "ask", "tool.name == 'prompts/get'"), "expressions see as prompts_get"),
        (rule("tool_call", "ask", tools=["resources/*"], mode="shadow"), "sees no resources_read until"),
    ],
)
def test_what_cannot_hold_is_named_when_the_policy_is_attached(policy, warning):
    [said] = Host(engine_for(policy), BARE).warnings
    assert warning in said


@pytest.mark.parametrize("policy", ["", STOPS + "params.max_repeated_failures = 2", "extends = 'builtin:coding'"])
def test_a_policy_that_holds_gets_no_warning(policy):
    assert Host(engine_for(policy), BARE).warnings == []
