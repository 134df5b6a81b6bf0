"""Real engines in real processes, killed at random, with their targets going down."""

import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from policyloop.store import PROCESS_DIED, Store, check, triage
from tests.dlq import shop
from tests.dlq.letters import eventually, lapse

TRIPS, LETTERS = (1000, 3000) if os.environ.get("POLICYLOOP_FULL_TESTS") else (200, 200)  # the full size takes minutes
REDRIVE_ALL = ("redrive", "--app", "tests.dlq.shop:resume", "--include-unknown-writes")


@pytest.fixture
def spawn():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([shop.__name__])
    started = []

    def start(function, *arguments):
        started.append(context.Process(target=function, args=(dict(os.environ), *arguments)))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


def wait_for_leases(store):
    eventually(lambda: not triage.find(store, triage.Filter(state=["running"])))


def test_trips_with_writers_killed_and_targets_down(local, make_target, spawn, dlq, tmp_path, monkeypatch):
    targets = {kind: make_target(kind) for kind in ("sqlite", "postgres", "rabbitmq", "sqs")}
    shop.set_up(tmp_path, monkeypatch, {kind: target.url for kind, target in targets.items()})
    chance, serials = random.Random(5), itertools.count()

    def outage(kind):
        if kind != "sqlite":
            eventually(lambda: len(shop.lines("returned")) >= TRIPS * 0.2, seconds=300)
            targets[kind].stop()
        try:
            eventually(lambda: len(shop.lines("returned")) >= TRIPS * 0.6, seconds=300)
        finally:
            targets[kind].start()

    targets["sqlite"].stop()
    workers = [spawn(shop.take_orders, next(serials), list(targets)) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        outages = [pool.submit(outage, kind) for kind in targets]
        for goal in range(20, TRIPS + 1, 20):  # paced by progress, so that a slow machine is not starved by kills
            eventually(lambda goal=goal: len(shop.lines("returned")) >= goal, seconds=120)
            time.sleep(chance.uniform(0, 0.03))
            victim = chance.randrange(4)
            assert workers[victim].is_alive()
            workers[victim].kill()
            workers[victim] = spawn(shop.take_orders, next(serials), list(targets))
        for worker in workers:
            worker.kill()
            worker.join()
    for done in outages:
        done.result()

    wait_for_leases(local)
    assert dlq.json("flush")["waiting"] == 0
    returned = [line.split() for line in shop.lines("returned")]
    arrived = {kind: target.arrived() for kind, target in targets.items()}
    assert len(returned) >= TRIPS
    for kind, letter_id in returned:
        assert arrived[kind][letter_id] == local.get(letter_id)

    died = triage.find(local, triage.Filter(rule=[PROCESS_DIED]))
    orders = {letter["messages"][0]["content"] for _, letter in triage.read(local, triage.find(local, triage.Filter()))}
    assert died
    assert {line.split()[1] for line in shop.lines("ledger")} <= orders  # no charge without a letter
    shop.file("outage").unlink()
    unknown = sum(one.unknown_write for one in died)
    counts = dlq.json(*REDRIVE_ALL, "--rule", PROCESS_DIED)["counts"]
    assert (counts.get("completed", 0), counts.get("unsettled", 0)) == (len(died) - unknown, unknown)
    assert not shop.repeated_writes()
    print(f"{len(returned)} trips, {next(serials)} kills, {len(died)} runs recovered, {unknown} of them in a write")


def test_four_workers_redrive_while_one_is_killed(postgres, spawn, dlq, tmp_path, monkeypatch):
    monkeypatch.setenv("POLICYLOOP_STORE", postgres.new_database())
    shop.set_up(tmp_path, monkeypatch, checkpoints=False, lease="1h")  # so that no slow worker is taken for dead
    first_ids = {shop.run(order).dead_letter_id for order in range(LETTERS)}
    shop.file("outage").unlink()
    workers = [spawn(shop.redrive) for _ in range(4)]
    eventually(lambda: len(shop.lines("ledger")) > LETTERS * 1.3, seconds=300)
    workers[0].kill()
    for worker in workers:
        worker.join(1200)
    assert [worker.exitcode for worker in workers] == [-9, 0, 0, 0]

    with closing(Store()) as store:
        lapse(store)
        last = dlq.json(*REDRIVE_ALL)["counts"]
        assert set(last) <= {"completed", "unsettled"}
        assert all(one.unknown_write for one in triage.find(store, triage.Filter()) if one.state != "resumed")
        assert {one.first_id for one in triage.find(store, triage.Filter())} == first_ids
        in_doubt = [one for one in triage.find(store, triage.Filter()) if one.unknown_write]
    assert not shop.repeated_writes()
    # A write that was about to start when its worker died is never made: that is the price of never repeating one.
    assert 2 * LETTERS - len(in_doubt) <= len(shop.lines("ledger")) <= 2 * LETTERS
    print(f"left by the killed worker: {last}, {len(in_doubt)} in a write")


def python(program, **environment):
    command = [sys.executable, "-c", f"from tests.dlq import shop\n{program}"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)


def test_a_write_that_its_process_did_not_outlive_is_not_redone(store, dlq, tmp_path, monkeypatch):
    shop.set_up(tmp_path, monkeypatch, lease="300ms")
    shop.file("outage").unlink()
    assert python("shop.run(7)", DIE_AFTER="charge 7").returncode == -9
    wait_for_leases(store)
    [letter] = dlq.json("list")
    assert (letter["rule"], letter["unknown_write"]) == (PROCESS_DIED, True)
    assert dlq.json(*REDRIVE_ALL[:-1])["counts"] == {"skipped": 1}
    assert dlq.json(*REDRIVE_ALL)["counts"] == {"unsettled": 1}
    assert shop.lines("ledger") == ["charge 7", "mail 7"]


FULL = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
READ_ONLY = """
folder = os.environ["POLICYLOOP_STATE_DIR"]
os.chmod(folder, 0o555)
os.geteuid() or os.seteuid(65534)  # root can write anywhere
"""


@pytest.mark.parametrize("fault", [FULL, READ_ONLY], ids=["full", "read-only"])
def test_a_disk_that_takes_nothing_leaves_the_letter_on_the_outcome(tmp_path, monkeypatch, fault):
    shop.set_up(tmp_path, monkeypatch, checkpoints=False)
    program = f"""
import json, os
def lookup(order: str) -> str:
    raise OSError("the vendor is down")
shop.TOOLS[1], shop.write = lookup, str
shop.run(1)
shop.engine.cache_clear()
shop.engine()
{fault}
outcome = shop.run(2)
print(json.dumps([outcome.status, outcome.dead_letter_id, str(outcome.dead_letter_error), outcome.dead_letter]))
"""
    done = python(program)
    assert done.returncode == 0, done.stderr
    status, letter_id, error, letter = json.loads(done.stdout)
    assert (status, letter_id) == ("tripped", None)
    assert "letters.db" in error
    assert check(letter)["messages"][0]["content"] == "2"
