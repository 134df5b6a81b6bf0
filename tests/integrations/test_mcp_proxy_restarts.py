"""Row 80: what a proxy that is started again knows of the writes before it."""

import asyncio
import random
import re
import threading

import pytest
from click.testing import CliRunner

from policyloop import StoreError
from policyloop.cli import main
from policyloop.session import MAY_HAVE_LANDED
from policyloop.store.database import Database
from policyloop.testing import VirtualClock
from tests.support.proxy import BARE, hosting, in_loop, letters, serving, until
from tests.support.runs import Shop, assert_sendable, engine_for

DAY = 24 * 3600
SLOW = {"code": -32001, "message": "Slow."}


async def once(engine, server, tool="charge", /, *, context=None, **arguments):
    """One call, through a proxy of its own."""
    async with hosting(engine, server, context=context) as host:
        return await host.said(tool, **arguments)


def claims(engine):
    return [status for (status,) in engine.store.database.read("SELECT status FROM policyloop_writes")]


@in_loop
async def test_80_an_unknown_write_is_refused_for_a_day_however_it_is_worded():
    shop, clock = Shop(TimeoutError()), VirtualClock()
    with serving(shop.tools) as url:
        assert MAY_HAVE_LANDED in await once(engine_for(clock=clock), url, amount=1, note="try 1")
        for note in ("try 1", "try 2"):
            clock.advance(DAY / 2 - 1)
            assert "may already have taken effect" in await once(engine_for(clock=clock), url, amount=1, note=note)
        assert await once(engine_for(clock=clock), url, amount=2) == "charged 2"
        clock.advance(2)
        assert await once(engine_for(clock=clock), url, amount=1) == "charged 1"
    assert shop.charges == [1, 2, 1]


@in_loop
async def test_a_write_whose_end_is_known_leaves_nothing_in_the_store():
    engine, shop = engine_for(), Shop(None, ValueError("No such card."))
    with serving(shop.tools) as url:
        for _ in range(3):
            await once(engine, url, amount=1)
    assert (shop.charges, claims(engine), letters(engine)) == ([1, 1, 1], [], [])


@in_loop
async def test_a_read_touches_no_disk(tmp_path):
    with serving(Shop().tools) as url:
        assert await once(engine_for(), url, "lookup", key="a") == "value of a"
    assert not (tmp_path / "state").exists()


@in_loop
async def test_once_holds_for_a_day():
    engine, shop = engine_for("tools.charge.once = true"), Shop()
    with serving(shop.tools) as url:
        for pause, charges in ((0, 1), (DAY - 1, 1), (1, 2), (0, 2)):
            engine.shared.clock.advance(pause)
            await once(engine, url, amount=1)
            assert len(shop.charges) == charges


@pytest.mark.parametrize(
    ("words", "tenant", "is_refused"),
    [
        (["--api-key", "Zr2Lm8qX0pTn5Vb7"], "acme", True),
        (["--api-key", "q8Zr2LmX0pTn5Vb7"], "globex", False),
        (["--api-key", "q8Zr2LmX0pTn5Vb7", "--sandbox"], "acme", False),
    ],
    ids=["a new key", "another context", "another server"],
)
@in_loop
async def test_the_server_and_the_context_say_whose_write_it_was(words, tenant, is_refused):
    engine = engine_for("context.tenant = ''")
    await once(engine, [*BARE, "--api-key", "q8Zr2LmX0pTn5Vb7"], "says", context={"tenant": "acme"}, error=SLOW)
    said = await once(engine, [*BARE, *words], "says", context={"tenant": tenant}, error=SLOW)
    assert ("was not run" in said) == is_refused


@pytest.mark.parametrize("edit", ["effect = 'idempotent'", "on_unknown = 'warn'", "on_unknown = 'ask'"])
@in_loop
async def test_the_policy_can_let_it_through(edit):
    shop = Shop(TimeoutError())
    with serving(shop.tools) as url:
        await once(engine_for(), url, amount=1)
        async with hosting(engine_for(f"tools.charge.{edit}"), url, capabilities={"elicitation": {}}) as host:
            charging = asyncio.ensure_future(host.said("charge", amount=1))
            if "ask" in edit:
                await until(lambda: host.heard)
                assert shop.charges == [1]
                host.send(id=host.heard[0]["id"], result={"action": "accept"})
            assert await charging == "charged 1"


@in_loop
async def test_a_second_proxy_does_not_make_a_write_that_the_first_is_making():
    charges, release = [], threading.Event()

    def charge(amount: int):
        charges.append(amount)
        release.wait(30)

    with serving([charge]) as url:
        first = asyncio.ensure_future(once(engine_for(), url, amount=1))
        await until(lambda: charges)
        assert "is making the same call" in await once(engine_for(), url, amount=1)
        release.set()
        await first
        await once(engine_for(), url, amount=1)
    assert charges == [1, 1]


@in_loop
async def test_82_an_unknown_write_leaves_a_letter_at_once():
    engine, shop = engine_for(), Shop(TimeoutError())
    async with hosting(engine, shop.tools) as host:
        await host.call("charge", amount=1)
        [letter] = letters(engine)
        await host.call("charge", amount=1)
    assert (letter["tool"], letter["unknown_write"], letters(engine)) == ("charge", True, [letter])
    assert letter["id"] in host.warnings[0]
    assert_sendable(letter["messages"])


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("finding", "charges"), [("--did-not-happen", [1, 1]), ("--happened", [1])])
@in_loop
async def test_97_a_write_that_a_person_has_settled_is_made_once(finding, charges, restarts):
    engine, shop = engine_for(), Shop(TimeoutError())
    with serving(shop.tools) as url:
        async with hosting(engine, url) as host:
            await host.call("charge", amount=1)
            settle = re.search("`policyloop (.*)`", host.warnings[0])[1].split()
            assert CliRunner().invoke(main, [*settle, finding]).exit_code == 0
            said = await (once(engine, url, amount=1) if restarts else host.said("charge", amount=1))
    assert (shop.charges, "already succeeded" in said) == (charges, finding == "--happened")


@in_loop
async def test_a_settled_write_that_is_in_doubt_again_is_refused_again():
    engine, shop = engine_for(), Shop(TimeoutError(), TimeoutError())
    with serving(shop.tools) as url:
        await once(engine, url, amount=1)
        assert CliRunner().invoke(main, ["dlq", "settle", letters(engine)[0]["id"], "--did-not-happen"]).exit_code == 0
        for _ in range(2):
            await once(engine, url, amount=1)
    assert shop.charges == [1, 1]


@pytest.fixture
def outage(monkeypatch):
    """While it holds anything, the store takes no change."""
    down, batch = [], Database.batch

    def failing(*arguments, **options):
        if down:
            raise StoreError("the disk is full")
        batch(*arguments, **options)

    monkeypatch.setattr(Database, "batch", failing)
    return down


@in_loop
async def test_a_store_that_has_failed_is_tried_again_in_the_next_run(outage):
    engine, shop = engine_for(), Shop(None, None, TimeoutError())
    async with hosting(engine, shop.tools) as host:
        outage.append(True)
        with pytest.warns(RuntimeWarning, match="the disk is full") as warned:
            said = [await host.said("charge", amount=amount) for amount in (1, 2)]
        outage.clear()
        engine.shared.clock.advance(300)
        await host.call("charge", amount=3)
    assert (said, len(warned), claims(engine)) == (["charged 1", "charged 2"], 1, ["unknown"])


@pytest.mark.filterwarnings("ignore:policyloop:RuntimeWarning")
@in_loop
async def test_with_checkpoints_no_write_runs_unless_it_is_claimed(outage):
    shop = Shop()
    outage.append(True)
    with serving(shop.tools) as url:
        assert "could not be saved" in await once(engine_for("recovery.checkpoints = true"), url, amount=1)
        assert await once(engine_for("recovery.checkpoints = false"), url, amount=2) == "charged 2"
    assert shop.charges == [2]


@pytest.mark.parametrize("seed", range(4))
@in_loop
async def test_no_write_in_doubt_is_made_again_whatever_overlaps_is_cancelled_or_restarts(seed):
    chance, clock, made = random.Random(seed), VirtualClock(), []

    def charge(amount: int):
        made.append(amount)
        if amount % 2:
            raise TimeoutError

    policy = "writes.max_unknown_in_a_row = 99\nbudget.max_tool_calls = 12\ntools.lookup.effect = 'read'"
    with serving([charge, Shop().lookup]) as url:
        for _ in range(3):
            engine = engine_for(policy, clock=clock)
            async with hosting(engine, url) as host:
                responses = {}
                for _ in range(30):
                    name, arguments = chance.choice(
                        [("charge", {"amount": chance.randrange(8)}), ("lookup", {"key": "a"})]
                    )
                    response = host.request("tools/call", {"name": name, "arguments": arguments})
                    responses[host.last_id] = response
                    for _ in range(chance.randrange(40)):
                        await asyncio.sleep(0)
                    if chance.random() < 0.2:
                        host.send(method="notifications/cancelled", params={"requestId": host.last_id})
                        del responses[host.last_id]
                    elif chance.random() < 0.5:
                        await response
                    clock.advance(chance.choice([0, 0, 100, 400]))
            assert [each.result() for each in responses.values() if each.done() and "error" in each.result()] == []
            assert set(claims(engine)) <= {"unknown"}
    doubted = [amount for amount in made if amount % 2]
    assert doubted
    assert len(doubted) == len(set(doubted))
    for letter in letters(engine):
        assert_sendable(letter["messages"])
