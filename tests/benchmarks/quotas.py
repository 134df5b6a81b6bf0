"""What a quota costs: round trips and CPU in a run, and the rate of one hot key on PostgreSQL.

Run it with `python -m tests.benchmarks.quotas`. Replies are handed to a guard as JSON, so no request is made.
"""

import multiprocessing
import secrets
import time
from contextlib import closing
from functools import partial
from statistics import median

import psycopg
from msgspec.structs import replace

from policyloop import Engine, tool
from policyloop.testing import call
from tests.benchmarks.common import MESSAGES, REQUEST, interleaved, scratch_store, table
from tests.support.postgres import Postgres

TURNS, PROCESSES, SECONDS, ROUNDS = 50, 8, 2.0, 5
CALLS = "quotas.calls = {{ per = '{per}', max_calls = 1e12 }}\n"
POLICIES = {
    "none": "",
    "on calls": CALLS.format(per="1h"),
    "on tokens": "quotas.tokens = { per = '1h', max_total_tokens = 1e12 }",
}
FORK = multiprocessing.get_context("fork")


def save_record(record_id: int) -> str:
    return "saved"


@tool(effect="read")
def read_record(record_id: int) -> str:
    return str(record_id)


def run(engine, function):
    usage = {"input_tokens": 100, "output_tokens": 10}
    with engine.guard(tools=[function], messages=MESSAGES, **REQUEST) as guard:
        for turn in range(TURNS):
            use = call(function.__name__, {"record_id": turn}, id=f"toolu_{turn:06}")
            guard.step({"content": [use], "stop_reason": "tool_use", "usage": usage})
        guard.step({"content": [{"type": "text", "text": "Done."}], "stop_reason": "end_turn", "usage": usage})


def round_trips(engine, function):
    """Each use of a connection is one batch, and so one round trip."""
    database, trips = engine.store.database, []
    use = database._run
    database._run = lambda work: (trips.append(work), use(work))[1]
    run(engine, function)
    del database._run
    return len(trips)


def in_a_run(name, url, function):
    engines = {quota: Engine.from_toml(f"version = 1\n{text}", store=url) for quota, text in POLICIES.items()}
    times = interleaved({quota: partial(run, engine, function) for quota, engine in engines.items()}, 9)
    cells = [f"{round_trips(each, function)}, {times[quota] / TURNS * 1000:.2f} ms" for quota, each in engines.items()]
    return [name, "write" if function is save_record else "read", *cells]


def bare_update(url, is_flushed):
    connection = psycopg.connect(url, autocommit=True)
    connection.execute(f"SET synchronous_commit = {is_flushed}")
    update = "UPDATE counter SET used = used + %s WHERE id = %s AND used + %s <= cap"
    return partial(connection.execute, update, (1, "hot", 1))


def reservation(per, url, is_flushed):
    """What a run does before a call, sweeps included, with nothing else in its batch."""
    engine = Engine.from_toml(CALLS.format(per=per), store=url)
    database = engine.store.database
    database.batch = partial(database.batch, durable=is_flushed)
    runner = engine.guard(tools=[save_record], messages=MESSAGES, **REQUEST).__enter__()._runner
    admitted = runner.session.add_call("toolu_1", "save_record", {"record_id": 1})
    runner.session.admit(admitted)
    return lambda: runner.limiter.commit([replace(admitted.shares[0], use_id=secrets.token_hex(12))])


def rate(make_job, *arguments):
    barrier, counts = FORK.Barrier(PROCESSES), FORK.Queue()

    def work():
        job, count = make_job(*arguments), 0
        job()
        barrier.wait()
        until = time.monotonic() + SECONDS
        while time.monotonic() < until:
            job()
            count += 1
        counts.put(count)

    workers = [FORK.Process(target=work) for _ in range(PROCESSES)]
    for worker in workers:
        worker.start()
    total = sum(counts.get(timeout=60) for _ in workers)
    for worker in workers:
        worker.join()
    return total / SECONDS


def hot_key(url, is_flushed, per):
    rounds = [(rate(bare_update, url, is_flushed), rate(reservation, per, url, is_flushed)) for _ in range(ROUNDS)]
    rates = (f"{median(each):,.0f}" for each in zip(*rounds, strict=True))
    return ["yes" if is_flushed else "no", per, *rates, f"{median(ours / bare for bare, ours in rounds):.2f}"]


def main():
    with scratch_store() as folder, closing(Postgres()) as postgres:
        postgres.start(fsync=True)
        stores = {"SQLite": f"sqlite:{folder}/quotas.db", "PostgreSQL": postgres.url}
        rows = [in_a_run(*store, function) for store in stores.items() for function in (save_record, read_record)]
        table(f"Round trips in {TURNS} turns, and CPU a turn", ["Store", "Calls", *POLICIES], rows)

        url = postgres.new_database()
        with psycopg.connect(url) as connection:
            connection.execute("CREATE TABLE counter (id text PRIMARY KEY, used bigint, cap bigint)")
            connection.execute("INSERT INTO counter VALUES ('hot', 0, 1e12)")
        rows = [hot_key(url, is_flushed, per) for per in ("1s", "1h") for is_flushed in (True, False)]
        table(
            f"One key, {PROCESSES} processes",
            ["Flushed", "per", "Bare UPDATEs a second", "Reservations", "Ratio"],
            rows,
        )


if __name__ == "__main__":
    main()
