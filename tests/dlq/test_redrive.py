import signal
import threading
import time

import pytest

from policyloop import Engine
from policyloop.store import PROCESS_DIED, triage
from policyloop.testing import ScriptedModel, call
from policyloop.tooling.redrive import Redrive
from tests.dlq import shop
from tests.dlq.letters import eventually, lapse, make_letter, save_live, states
from tests.support.runs import MODEL, TASK

APP = ("redrive", "--app", "tests.dlq.shop:resume")


@pytest.fixture
def ids(local, tmp_path, monkeypatch):
    """Five orders that tripped in an outage, which is now over."""
    shop.set_up(tmp_path, monkeypatch, lease="600s")
    tripped = [shop.run(order).dead_letter_id for order in range(5)]
    shop.file("outage").unlink()
    return tripped


def oldest_first(store):
    return triage.find(store, triage.Filter(state=["open"]))[::-1]


@pytest.mark.parametrize("function", ["resume", "aresume"])
def test_letters_are_finished_once(local, ids, dlq, function):
    assert dlq.json("redrive", "--dry-run")["counts"] == {"would_resume": 5}
    assert "5 letters: 5 completed." in dlq("redrive", "--app", f"tests.dlq.shop:{function}").output
    assert states(local) == dict.fromkeys(ids, "resumed")
    assert "it is resumed" in dlq(*APP, ids[0]).output
    assert sorted(shop.lines("ledger")) == [f"{write} {order}" for write in ("charge", "mail") for order in range(5)]


def test_a_sub_agents_letter_is_skipped_unless_asked_for(local, dlq, tmp_path, monkeypatch):
    shop.set_up(tmp_path, monkeypatch, lease="600s")

    def delegate() -> str:
        return shop.run(1).status

    client = ScriptedModel([call("delegate"), "I did it another way."]).client()
    assert Engine().run(client, tools=[delegate], model=MODEL, max_tokens=256, messages=TASK).status == "completed"
    shop.file("outage").unlink()
    assert "open, nested" in dlq("list").output
    for arguments in (["redrive", "--dry-run"], APP):
        [skipped] = dlq.json(*arguments)["letters"]
        assert skipped["result"] == "skipped"
        assert "--include-nested" in skipped["detail"]
    assert shop.lines("ledger") == ["charge 1"]
    assert dlq.json(*APP, "--include-nested")["counts"] == {"completed": 1}


@pytest.mark.parametrize(
    "fields", [{"request": {}}, {"run": {"scope": "framework"}}, {"run": {"hosted": True}, "version": 1}]
)
def test_a_letter_of_someone_elses_loop_is_skipped_too(local, dlq, fields):
    local.put(make_letter(**fields))
    assert dlq.json("redrive", "--dry-run")["counts"] == {"skipped": 1}
    assert dlq.json("redrive", "--dry-run", "--include-nested")["counts"] == {"would_resume": 1}


def test_a_letter_is_not_redriven_again_from_its_database_target(local, dlq, make_target, tmp_path, monkeypatch):
    target = make_target("sqlite")
    shop.set_up(tmp_path, monkeypatch, {"ops": target.url}, lease="600s")
    ids = [shop.run(order, "ops").dead_letter_id for order in range(2)]
    eventually(lambda: len(target.arrived()) == 2)
    shop.file("outage").unlink()
    assert dlq.json(*APP, ids[0])["counts"] == {"completed": 1}
    monkeypatch.setenv("POLICYLOOP_STORE", target.url)
    shop.engine.cache_clear()
    assert dlq.json(*APP)["counts"] == {"skipped": 2}
    assert dlq.json(*APP, ids[1], "--include-copies")["counts"] == {"completed": 1}
    assert shop.lines("ledger") == ["charge 0", "charge 1", "mail 0", "mail 1"]


def test_a_checkpoint_that_gains_an_unknown_write_after_it_was_listed_is_left(local):
    saved, lease, resumed = make_letter(rule=PROCESS_DIED), local.lease(600), []
    save_live(lease, saved["id"])
    lapse(local)
    listed = oldest_first(local)
    save_live(lease, saved["id"], unknown_write=True)
    lapse(local)
    job = Redrive(local, resumed.append)
    job.run(listed)
    assert ([result.result for result in job.results], resumed) == (["taken"], [])


def test_what_the_app_raises_is_scrubbed(local, ids):
    def app(letter):
        raise ConnectionError("cannot reach postgresql://shop:hunter2hunter2@db/orders")

    job = Redrive(local, app)
    job.run(oldest_first(local)[:1])
    assert "cannot reach" in job.results[0].detail
    assert "hunter2" not in job.results[0].detail


def test_what_the_app_prints_stays_out_of_the_json(ids, dlq, tmp_path):
    app = tmp_path / "chatty.py"
    app.write_text("from tests.dlq import shop\nprint('hello')\ngo = lambda letter: print('.') or shop.resume(letter)")
    assert dlq.json("redrive", "--app", f"{app}:go")["counts"] == {"completed": 5}


def test_a_letter_that_trips_again_stays_linked_to_its_first(local, ids, dlq):
    shop.file("outage").touch()
    [second] = dlq.json(*APP, "--limit", 1, code=1)["letters"]
    [third] = dlq.json(*APP, second["next_id"], code=1)["letters"]
    assert local.get(third["next_id"])["first_id"] == ids[0]
    assert f"{third['next_id']} open" in dlq("show", ids[0]).output


def test_it_gives_up_while_the_cause_is_not_fixed(ids, dlq):
    shop.file("outage").touch()
    done = dlq.json(*APP, "--concurrency", 1, "--give-up-after", 2, code=1)
    assert (done["counts"], done["untried"]) == ({"tripped": 2}, 3)


def test_a_spent_budget_leaves_the_letter_open(local, ids, dlq):
    with shop.file("shop.toml").open("a") as policy:
        policy.write('[budget]\nmax_turns = 1\non_exhausted = "trip"\n')
    shop.engine.cache_clear()
    assert dlq.json(*APP, code=1)["counts"] == {"over_budget": 5}
    assert states(local) == dict.fromkeys(ids, "open")


def test_an_engine_with_another_store_runs_nothing(local, ids, dlq, monkeypatch, tmp_path):
    elsewhere = Engine.from_file(shop.file("shop.toml"), store=f"sqlite:///{tmp_path}/other.db")
    monkeypatch.setattr(shop, "engine", lambda: elsewhere)
    assert "give both the same store" in dlq(*APP, code=1).output
    assert len(shop.lines("ledger")) == 5
    assert states(local) == dict.fromkeys(ids, "open")


@pytest.mark.parametrize("app", [lambda letter: None, lambda letter: shop.run("another")])
def test_a_function_that_does_not_resume_stops_the_redrive(local, ids, app):
    job = Redrive(local, app, concurrency=1)
    job.run(oldest_first(local))
    assert "must return the outcome of engine.resume" in job.stopped
    assert len(job.results) == 1


def test_one_letter_that_raises_or_is_taken_stops_no_other(local, ids):
    def app(letter):
        if letter["id"] == ids[0]:
            raise SystemExit("no such tenant")
        if letter["id"] == ids[1]:
            local.lease(60).claim(letter)
        return shop.resume(letter)

    job = Redrive(local, app, concurrency=1)
    job.run(oldest_first(local))
    assert [result.result for result in job.results] == ["error", "taken", *["completed"] * 3]
    assert states(local)[ids[0]] == "open"


def test_letters_overlap_and_keep_to_the_rate(local, ids):
    together, began = threading.Barrier(5), time.monotonic()

    def app(letter):
        together.wait(120)
        assert time.monotonic() - began >= 4 / 20
        return shop.resume(letter)

    job = Redrive(local, app, concurrency=5, rate=20)
    job.run(oldest_first(local))
    assert [result.result for result in job.results] == ["completed"] * 5


def test_an_interrupt_lets_the_letter_under_way_finish(local, ids):
    def app(letter):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        eventually(lambda: job.stopped)
        return shop.resume(letter)

    job = Redrive(local, app, concurrency=1)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        job.run(oldest_first(local))
    finally:
        signal.signal(signal.SIGINT, usual)
    assert (job.stopped, [result.result for result in job.results]) == ("interrupted", ["completed"])
