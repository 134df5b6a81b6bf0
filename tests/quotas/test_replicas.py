"""Quotas and breakers between processes, some of which die, and the size of their tables."""

import multiprocessing
import os
import signal
from datetime import UTC, datetime, timedelta

import pytest

from policyloop import Engine, ToolError
from policyloop.store.database import Database
from policyloop.testing import ScriptedModel, VirtualClock, call
from tests.quotas.helpers import REQUEST, TENANT, Bank, command, costing, quota, refund, used
from tests.support.runs import Driver, decided, engine_for

FORK = multiprocessing.get_context("fork")
CAP = 60


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def race(path, barrier, dies_at):
    """Asks for 20 refunds. `dies_at` is the number of the batch, or of the payment, just after which it is killed."""
    counts = {"batch": 0, "payment": 0}

    def count(what):
        counts[what] += 1
        if dies_at == (what, counts[what]):
            die()

    def refund(order: str, dollars: float):
        with path.open("a") as file:
            file.write("paid\n")
        count("payment")

    batch = Database.batch
    Database.batch = lambda *arguments, **options: (batch(*arguments, **options), count("batch"))
    engine = Engine.from_toml(quota(max_calls=CAP))
    uses = [call("refund", {"order": str(number), "dollars": 1}, id=f"toolu_{number}") for number in range(20)]
    with engine.guard(tools=[refund], **REQUEST) as guard:
        barrier.wait()
        guard.step({"content": uses, "stop_reason": "tool_use"})
        guard.step({"content": [{"type": "text", "text": "Done."}], "stop_reason": "end_turn"})


@pytest.mark.parametrize(
    "deaths", [[], [("batch", 1), ("batch", 2), ("payment", 1), ("payment", 2)]], ids=["live", "killed"]
)
def test_eight_processes_admit_exactly_the_cap(store, tmp_path, deaths):
    path, barrier = tmp_path / "paid", FORK.Barrier(8)
    workers = [FORK.Process(target=race, args=(path, barrier, each)) for each in [*deaths, *[None] * 8][:8]]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
    killed = [worker.exitcode == -signal.SIGKILL for worker in workers]
    assert [worker.exitcode for worker in workers].count(0) == 8 - sum(killed)
    unpaid = sum(is_killed and death[0] == "batch" for is_killed, death in zip(killed, deaths, strict=False))
    assert (used(), any(killed)) == ([CAP], bool(deaths))
    assert CAP - unpaid <= len(path.read_text().split()) <= CAP


def test_the_room_that_a_killed_process_held_for_a_reply_comes_free(store):
    policy = 'budget.max_duration = "10m"\n' + quota(per="30d", max_total_tokens=10_000)
    worker = FORK.Process(target=lambda: engine_for(policy).run(ScriptedModel(die).client(), **REQUEST))
    worker.start()
    worker.join(60)
    assert used(field="reserved") == [1000]
    engine, run = engine_for(policy), Driver()
    run([costing(8500)], engine=engine)
    assert run([], engine=engine).status == "tripped"
    assert 30 <= sum(run.sleeps) < 60
    engine.shared.clock.advance(600)
    assert run([costing(100)], engine=engine).status == "completed"
    assert 8600 < used()[0] < 8700  # its prompt was sent, so that stays


@pytest.mark.parametrize("settings", ["", "recovery.checkpoints = false\n"])
def test_a_batch_that_is_sent_twice_counts_once(store, monkeypatch, settings):
    """As when the answer to a commit is lost, and the connection is made again."""
    engine = engine_for(settings + quota(max_calls=2) + quota("r", max_total_tokens=100_000, max_runs=1))
    driver = engine.store.database.driver
    send = driver.batch
    monkeypatch.setattr(driver, "batch", lambda *arguments: send(*arguments) and send(*arguments))
    bank = Bank(ToolError("no such order"))
    outcome = Driver()([refund(), refund(), refund(), "Done."], bank.tools, engine=engine)
    assert (len(bank.paid), used("q"), used("r")) == (3, [2], [1, outcome.usage.total_tokens])


def batches_for(policy, monkeypatch):
    engine, trips = engine_for(policy), []
    run = engine.store.database._run
    monkeypatch.setattr(engine.store.database, "_run", lambda work: (trips.append(work), run(work))[1])
    Driver()([refund(), refund(), "Done."], Bank().tools, engine=engine)
    return len(trips)


def test_a_quota_and_a_breaker_add_no_round_trip_to_a_journalled_write(store, monkeypatch):
    policy = 'tools.refund.breaker = { failures = 2, cooldown = "1m" }\n' + quota(max_calls=9)
    assert batches_for(policy, monkeypatch) == batches_for("", monkeypatch) > 0


def rows(store):
    tables = ("quotas", "uses", "breakers")
    return [store.database.read(f"SELECT count(*) FROM policyloop_{table}")[0][0] for table in tables]


def test_a_key_in_use_sweeps_itself_and_purge_takes_the_idle_ones(store, dlq):
    policy = TENANT + 'tools.lookup.breaker = { failures = 2, cooldown = "1m" }\n'
    policy += quota(tools=["refund"], key="context.tenant", max_calls=1000)
    engine = engine_for(policy, clock=VirtualClock(datetime.now(UTC) - timedelta(hours=5.5)))
    script = [refund(), call("lookup", {"order": "A"}), "Done."]
    Driver()(script, Bank(None, TimeoutError()).tools, engine=engine, context={"tenant": "idle"})
    for _ in range(5):
        engine.shared.clock.advance(3600)
        Driver()([refund(), refund(), "Done."], Bank().tools, engine=engine)
    assert (rows(store), used(field="key")) == ([2, 3, 1], ["acme"])
    dlq("purge", "--older-than=1m")
    assert (rows(store), used()) == ([1, 2, 0], [2])


def test_the_command_shows_each_key(store):
    assert command("quota").startswith("No quota has been used")
    Driver()(
        [refund(2.5), "Done."],
        Bank().tools,
        TENANT + quota(key="context.tenant", amount="call.input.dollars", max_amount=1000),
    )
    assert [line.split() for line in command("quota", "q").splitlines()] == [
        ["QUOTA", "KEY", "LIMIT", "USED", "RESERVED", "CAP", "PER"],
        ["q", "acme", "max_amount", "2.5", "0", "1,000", "1h"],
    ]
    assert command("quota", "other").startswith("No such quota")


BREAKER = '[tools.lookup]\neffect = "read"\nretry = []\nbreaker = { failures = 2, cooldown = "1m" }\n'


def look(engine, *faults, at_once=1):
    """How many of the calls ran."""
    bank = Bank(*faults)
    Driver()([[call("lookup", {"order": str(n)}) for n in range(at_once)], "Done."], bank.tools, engine=engine)
    return len(bank.looked)


def test_replicas_share_a_breaker_and_its_one_probe(store):
    clock = VirtualClock()
    first, second, third = (engine_for(BREAKER, clock=clock) for _ in range(3))
    assert [look(first, TimeoutError()), look(second, TimeoutError()), look(third)] == [1, 1, 0]
    refused = Driver()([call("lookup", {"order": "A"}), "Done."], Bank().tools, engine=third)
    assert (decided(refused)[0], refused.usage.tool_calls) == (("feedback", "tools.breaker"), 0)
    clock.advance(60)
    assert [look(third, TimeoutError(), at_once=3), look(first)] == [1, 0]
    clock.advance(60)
    assert [look(second), look(first, at_once=3)] == [1, 3]


def test_breakers_stay_in_the_engine_unless_a_store_is_named(tmp_path):
    first, second = engine_for(BREAKER), engine_for(BREAKER)
    assert [look(first, TimeoutError()), look(first, TimeoutError()), look(first), look(second)] == [1, 1, 0, 1]
    assert not (tmp_path / "state").exists()


def test_the_engines_own_breaker_stands_in_for_a_store_that_fails(store):
    engine = engine_for(BREAKER)
    store.database.change("DROP TABLE policyloop_breakers")
    with pytest.warns(RuntimeWarning, match="own breakers stand in"):
        assert [look(engine, TimeoutError()), look(engine, TimeoutError()), look(engine)] == [1, 1, 0]
