import json
import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

from policyloop.store import (
    PROCESS_DIED,
    AlreadyResumed,
    LeaseLost,
    Store,
    StoreError,
    check,
    database,
    drivers,
    triage,
)
from tests.dlq.letters import awkward_letter, eventually, lapse, make_letter, python, save_live, states
from tests.support.postgres import free_port


@pytest.mark.parametrize("size", [0, 30_000_000])
def test_a_letter_comes_back_exactly(store, size):
    letter = awkward_letter(size)
    store.put(letter, None)
    store.put(letter, None)
    same = json.dumps(store.get(letter["id"])) == json.dumps(letter)
    assert same
    [listed] = triage.find(store, triage.Filter(rule=[letter["rule"]], context=list(letter["context"].items())))
    assert (listed.reason, listed.context) == (letter["reason"], letter["context"])


def test_an_absent_letter_is_named(store):
    with pytest.raises(KeyError, match="there is no letter"):
        store.get("dl_\x00\ud800")


def test_the_default_store_is_made_on_first_use_for_its_owner(local, tmp_path):
    folder = tmp_path / "state"
    assert not local.explicit
    assert not folder.exists()
    local.put(make_letter(), None)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
    assert modes == dict.fromkeys(["letters.db", "letters.db-wal", "letters.db-shm"], 0o600)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_many_first_users_make_the_tables_once(store_url):
    def put(_):
        with closing(Store(store_url)) as store:
            store.put(make_letter(), None)
            return store.database.identity()

    with ThreadPoolExecutor(12) as pool:
        assert len(set(pool.map(put, range(12)))) == 1
    with closing(Store(store_url)) as store:
        assert len(states(store)) == 12


def test_many_processes_make_one_store_at_once(store_url):
    program = """
        import multiprocessing
        context = multiprocessing.get_context("fork")
        together = context.Barrier(12)
        def put():
            together.wait()
            Store(sys.argv[1]).put(make_letter())
        children = [context.Process(target=put) for _ in range(12)]
        for step in (context.Process.start, context.Process.join):
            for child in children:
                step(child)"""
    python(program, store_url)
    with closing(Store(store_url)) as store:
        assert len(states(store)) == 12


def test_a_forked_child_has_its_own_connections(store):
    python("""
        store = Store()
        store.check()
        child = os.fork()
        for _ in range(30):
            store.put(make_letter(), None)
        os._exit(child and os.waitstatus_to_exitcode(os.wait()[1]))""")
    assert len(states(store)) == 60


def test_a_fork_in_the_middle_of_another_threads_transaction_locks_nobody_out(store):
    python("""
        import threading, time
        store, begun = Store(), threading.Event()
        threading.Thread(target=store.database.write, args=[lambda sql: begun.set() or time.sleep(0.3)]).start()
        begun.wait()
        child = os.fork()
        store.put(make_letter(), None)
        os._exit(child and os.waitstatus_to_exitcode(os.wait()[1]))""")
    assert len(states(store)) == 2


@pytest.mark.parametrize(
    ("typed", "file"),
    [
        ("sqlite:///{folder}/a/x.db", "a/x.db"),
        ("sqlite://{folder}/a/x.db", "a/x.db"),
        ("sqlite:{folder}/a/x.db", "a/x.db"),
        (" SQLite+aiosqlite:///{folder}/X y.db\n", "X y.db"),
        ("sqlite:x.db", "here/x.db"),
        ("sqlite://x.db", "here/x.db"),
        ("sqlite:///x.db", "here/x.db"),
        ("sqlite:///new-folder/x.db", "here/new-folder/x.db"),
        ("sqlite:///~/x.db", "x.db"),
        ("{folder}/x.sqlite3", "x.sqlite3"),
        ("x.DB", "here/x.DB"),
        (Path("letters"), "here/letters"),
    ],
)
def test_a_sqlite_url_leads_where_it_was_meant_to(tmp_path, monkeypatch, typed, file):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path))
    url = typed if isinstance(typed, Path) else typed.format(folder=tmp_path)
    assert Store(url).database.file == tmp_path / file


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg", "PostgreSQL"])
def test_a_postgresql_url_in_any_spelling(postgres, scheme):
    url, letter = postgres.new_database(), make_letter()
    with closing(Store(url.replace("postgresql", scheme, 1))) as typed, closing(Store(url)) as plain:
        typed.put(letter)
        assert plain.get(letter["id"]) == letter


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_database_in_another_encoding(postgres, encoding):
    with closing(Store(postgres.new_database(encoding))) as store:
        letter = awkward_letter()
        store.put(letter)
        assert (states(store), store.get(letter["id"])) == ({letter["id"]: "open"}, letter)


def test_a_newer_store_is_refused(store):
    store.database.change("UPDATE policyloop_format SET version = 99")
    with pytest.raises(StoreError, match="has format 99"):
        Store().check()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://ops:hunter2@127.0.0.1:{port}/db", "refused"),
        ("postgresql://127.0.0.1:{port}/db?password=hunter2", "refused"),
        ("postgresql://ops:hunter2%zz@127.0.0.1:{port}/db", "percent"),
        ("postgresql:/ops:hunter2@127.0.0.1:{port}/db", "must begin with postgresql://"),
        ("postgres:ops:hunter2@127.0.0.1:{port}/db", "must begin with postgres://"),
        ("host=127.0.0.1 password=hunter2 dbname=x.db", "no scheme"),
        ("sqlite:///{folder}/x.db?timeout=5", "no options"),
        ("amqp://ops:hunter2@127.0.0.1:{port}/", "only be a target"),
        ("sqlite:///{folder}/notes.txt", "not a database"),
        ("sqlite:///{folder}/notes.txt/x.db", "exists"),
    ],
)
def test_a_store_that_cannot_work_says_why_without_its_password(tmp_path, url, cause):
    (tmp_path / "notes.txt").write_text("my notes\n" * 100)
    with pytest.raises(StoreError, match=cause) as caught:
        Store(url.format(port=free_port(), folder=tmp_path)).check()
    assert "hunter2" not in str(caught.value)
    assert (tmp_path / "notes.txt").read_text() == "my notes\n" * 100


def test_the_store_outlives_a_server_restart(postgres):
    with closing(Store(postgres.new_database())) as store:
        lease, letter = store.lease(600), make_letter()
        save_live(lease, "dl_live")
        postgres.restart()
        lease.finish(letter, None)
        assert states(store) == {letter["id"]: "open"}


def test_an_idle_connection_that_went_silent_is_replaced(postgres, monkeypatch):
    with closing(Store(postgres.new_database())) as store:
        [(backend,)] = store.database.read("SELECT pg_backend_pid()")
        monkeypatch.setattr(drivers, "WAIT", 2)
        monkeypatch.setattr(database, "PATIENCE", 2.5)  # less than it takes to give up on the connection
        os.kill(backend, signal.SIGSTOP)
        try:
            store.put(make_letter(), None)
        finally:
            os.kill(backend, signal.SIGCONT)
        assert len(states(store)) == 1


def test_a_frozen_server_is_given_up_on(postgres, monkeypatch):
    with closing(Store(postgres.new_database())) as store:
        [(backend,)] = store.database.read("SELECT pg_backend_pid()")
        monkeypatch.setattr(drivers, "WAIT", -0.8)
        monkeypatch.setattr(database, "PATIENCE", 0)
        os.kill(backend, signal.SIGSTOP)
        try:
            with pytest.raises(StoreError):
                store.put(make_letter(), None)
        finally:
            os.kill(backend, signal.SIGCONT)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("{}", "json.loads"),
        ({"messages": []}, "version"),
        (make_letter(version=99), "upgrade policyloop"),
        ({"version": 1}, "'id' is missing"),
        (make_letter(messages="hello"), "'messages' cannot be of type str"),
        (make_letter(decisions=[1]), "'decisions' must be an object"),
        (make_letter(id="<b>"), "'id' must be"),
        (make_letter(created_at=1.8e12), "seconds"),
    ],
)
def test_what_is_not_a_letter(value, cause):
    with pytest.raises(ValueError, match=cause):
        check(value)


def test_of_many_claims_one_wins(store):
    pause = make_letter(status="paused")

    def claim(_):
        with closing(Store()) as own, suppress(AlreadyResumed):
            own.lease(600).claim(pause)
            return True

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(claim, range(8))).count(True) == 1


def test_a_claim_is_released_or_finished(store):
    letter, first, second = make_letter(), store.lease(600), store.lease(600)
    first.claim(letter)
    assert states(store) == {letter["id"]: "running"}
    first.undo()
    assert states(store) == {letter["id"]: "open"}
    second.claim(letter)
    pause = make_letter(status="paused")
    second.finish(pause, None)
    assert states(store) == {letter["id"]: "resumed", pause["id"]: "paused"}
    with pytest.raises(AlreadyResumed, match="resumed already"):
        store.lease(600).claim(letter)


def test_a_finished_run_leaves_no_checkpoint(store):
    lease = store.lease(600)
    save_live(lease, "dl_live")
    lease.finish(None, None)
    assert store.database.read("SELECT id FROM policyloop_letters UNION SELECT journal FROM policyloop_pages") == []


def test_a_checkpoint_takes_the_place_of_the_claimed_letter(store):
    letter, lease = make_letter(), store.lease(600)
    lease.claim(letter)
    save_live(lease, "dl_live")
    save_live(lease, "dl_live", unknown_write=True)
    lapse(store)
    assert states(store) == {letter["id"]: "resumed", "dl_live": "open"}
    assert triage.find(store, triage.Filter(id=["dl_live"]))[0].unknown_write
    assert store.get("dl_live")["rule"] == PROCESS_DIED


@pytest.mark.parametrize("held", ["claim", "checkpoint"])
@pytest.mark.parametrize("then", ["running", "finished", "resolved", "purged"])
def test_a_worker_that_was_taken_for_dead_is_fenced_off(store, held, then):
    slow, other = store.lease(600), store.lease(600)
    if held == "claim":
        slow.claim(taken := make_letter())
    else:
        taken = store.get(save_live(slow, "dl_live"))
    lapse(store)
    if then in ("running", "finished"):
        other.claim(taken)
        if then == "finished":
            other.finish(None, None)
    else:
        (triage.resolve if then == "resolved" else triage.purge)(store, triage.Filter())
    before = states(store)
    with pytest.raises(LeaseLost):
        save_live(slow, "dl_live")
    with pytest.raises(LeaseLost):
        slow.finish(make_letter(), None)
    slow.undo()
    assert states(store) == before


def test_a_lapse_that_nobody_used_stops_nothing_and_its_copies_go_stale(store):
    lease = store.lease(600)
    copy = store.get(save_live(lease, "dl_live"))
    lapse(store)
    save_live(lease, "dl_live")
    lapse(store)
    with pytest.raises(AlreadyResumed, match="later state"):
        store.lease(600).claim(copy)
    lease.finish(None, None)
    assert states(store) == {}
    with pytest.raises(AlreadyResumed):
        store.lease(600).claim(copy)


def test_the_heartbeat_renews_a_lease_until_it_is_dropped(store):
    def until():
        return store.database.read("SELECT lease_until FROM policyloop_letters")[0][0]

    lease = store.lease(0.4)
    save_live(lease, "dl_live")
    first = until()
    eventually(lambda: until() > first + 0.4)
    del lease
    eventually(lambda: states(store) == {"dl_live": "open"})


def test_a_purged_letter_cannot_be_resumed_a_second_time(store):
    letter, lease = make_letter(), store.lease(600)
    lease.claim(letter)
    assert triage.purge(store, triage.Filter()) == 0
    lease.finish(None, None)
    assert triage.purge(store, triage.Filter()) == 1
    assert "acme" not in str(store.database.read("SELECT * FROM policyloop_letters"))
    with pytest.raises(AlreadyResumed):
        store.lease(600).claim(letter)
