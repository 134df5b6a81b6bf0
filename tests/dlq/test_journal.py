"""The default journal under processes that are killed at random, and the store's migration."""

import multiprocessing
import os
import random
import signal
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from policyloop import ChatBusy, Engine
from policyloop.store import Store, StoreError, triage
from policyloop.store.rows import Prepared
from policyloop.store.schema import FORMAT, MIGRATIONS
from policyloop.testing import ScriptedModel, api_error, call
from tests.dlq.letters import Outage, eventually, lapse, make_letter, states
from tests.support.runs import MODEL, engine_for, results

KILLS = 1000 if os.environ.get("POLICYLOOP_FULL_TESTS") else 40
STEPS = ("charge", "ship", "mail")
REQUEST = {"model": MODEL, "max_tokens": 1024}


def note(path, line):
    with Path(path).open("a") as file:
        file.write(f"{line}\n")


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def model(request):
    """It asks twice for a step that is not confirmed, in other words the second time."""
    order, answers = request["messages"][0]["content"], results(request["messages"])
    asked = [block["input"] for each in request["messages"][1::2] for block in each["content"] if "input" in block]
    for step in STEPS:
        tries = [answer for input, answer in zip(asked, answers, strict=True) if input["step"] == step]
        if len(tries) < 2 and all(answer.get("is_error") for answer in tries):
            return call("work", {"order": order, "step": step, "memo": f"try {len(tries)}"})
    return "Done."


def work_in(folder):
    def work(order: str, step: str, memo: str = ""):
        note(folder / "effects", f"{order} {step}")

    return work


def take_orders(folder, name):
    """A timer kills the process at a random moment of its second run or later."""
    engine, client = Engine(), ScriptedModel(model).client()
    for number in range(10_000):
        order = f"{name}-{number}"
        if number == 1:
            delay = random.Random(name).uniform(0, 0.02)
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        messages = [{"role": "user", "content": order}]
        if number % 2:
            engine.run(client, tools=[work_in(folder)], messages=messages, **REQUEST)
        else:
            engine.chat(order).send(client, messages, tools=[work_in(folder)], **REQUEST)
        note(folder / "returned", order)


def in_processes(target, arguments, at_once):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "tests.dlq.shop", "anthropic.resources"])

    processes = [context.Process(target=with_environment, args=(dict(os.environ), target, each)) for each in arguments]
    codes = []
    for start in range(0, len(processes), at_once):
        for process in processes[start : start + at_once]:
            process.start()
        for process in processes[start : start + at_once]:
            process.join()
            codes.append(process.exitcode)
            process.close()
    return codes


def with_environment(environment, target, arguments):
    os.environ.update(environment)
    target(*arguments)


def test_no_write_is_made_twice_and_no_run_is_lost_when_processes_are_killed(store, tmp_path):
    store.check()
    assert set(in_processes(take_orders, [(tmp_path, f"w{number}") for number in range(KILLS)], 2)) == {-9}
    lapse(store)
    died = [letter for _, letter in triage.read(store, triage.find(store, triage.Filter(state=["open"])))]
    kept = {letter["messages"][0]["content"] for letter in died} | set(lines(tmp_path / "returned"))
    for order, steps in Counter(line.split()[0] for line in lines(tmp_path / "effects")).items():
        assert order in kept or steps == len(STEPS), "only a run that had just completed may leave no letter"

    with engine_for() as engine:
        for letter in died:
            outcome = engine.resume(ScriptedModel(model).client(), letter["id"], tools=[work_in(tmp_path)])
            assert outcome.status == "completed"
    effects = Counter(lines(tmp_path / "effects"))
    assert set(effects.values()) == {1}
    for letter in died:
        done = sum(f"{letter['messages'][0]['content']} {step}" in effects for step in STEPS)
        assert done >= len(STEPS) - letter["unknown_write"]
    unknown = sum(letter["unknown_write"] for letter in died)
    assert len(triage.find(store, triage.Filter(state=["open"]))) == unknown
    assert 0 < unknown < len(died)
    print(f"{KILLS} kills, {len(died)} runs recovered, {unknown} of them in a write")


def talk(name):
    def echo(request):
        said = [each["content"] for each in request["messages"] if isinstance(each["content"], str)][-1]
        return said if results(request["messages"][-1:]) else call("post", {"words": said})

    def post(words: str):
        return words

    chat, client = Engine().chat("shared"), ScriptedModel(echo).client()
    for number in range(15):
        while True:
            try:
                chat.send(client, f"{name}-{number}", tools=[post], **REQUEST)
                break
            except ChatBusy:
                time.sleep(0.002)


def test_one_chat_driven_from_four_processes_never_interleaves(store):
    assert in_processes(talk, [(name,) for name in "abcd"], 4) == [0] * 4
    with engine_for() as engine:
        messages = engine.chat("shared").messages
    prompts = [message["content"] for message in messages[::4]]
    assert sorted(prompts) == sorted(f"{name}-{number}" for name in "abcd" for number in range(15))
    assert [message["content"][0]["content"] for message in messages[2::4]] == prompts
    assert [message["content"][0]["text"] for message in messages[3::4]] == prompts


def as_format_1(connection, letter):
    for statement in MIGRATIONS[1]:
        connection.execute(statement)
    connection.execute("INSERT INTO policyloop_format VALUES (1, 'the-identity')")
    columns = "id, first_id, created_at, state, rule, tool, policy, reason, context, unknown_write, nested, is_copy"
    values = f"'{letter['id']}', '{letter['id']}', 1, 'open', 'r', 't', 'p', '', '', 0, 0, 0"
    connection.execute(f"INSERT INTO policyloop_letters ({columns}, holder) VALUES ({values}, '')")
    [(_, (_, body, _)), _] = Prepared(letter).insert()
    connection.execute(f"INSERT INTO policyloop_bodies VALUES ('{letter['id']}', '{body}')")
    connection.commit()


def open_store():
    with closing(Store()) as store:
        store.put(make_letter())


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_processes_that_start_at_once_migrate_a_store_once(kind, postgres, tmp_path, monkeypatch):
    url, letter = postgres.new_database() if kind == "postgres" else str(tmp_path / "old.db"), make_letter(version=1)
    with closing(psycopg.connect(url) if kind == "postgres" else sqlite3.connect(url)) as connection:
        as_format_1(connection, letter)
    monkeypatch.setenv("POLICYLOOP_STORE", url)
    assert in_processes(open_store, [()] * 6, 6) == [0] * 6
    with closing(Store()) as store:
        assert store.database.read("SELECT version, identity FROM policyloop_format") == [(FORMAT, "the-identity")]
        assert (len(states(store)), store.get(letter["id"])) == (7, letter)


def test_a_role_that_may_not_migrate_is_told_what_to_do(postgres):
    url = postgres.new_database()
    with closing(psycopg.connect(url)) as owner:
        as_format_1(owner, make_letter(version=1))
        grant = "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO app"
        owner.execute(f"DROP ROLE IF EXISTS app; CREATE ROLE app LOGIN PASSWORD 'app-password'; {grant}")
        owner.commit()
        as_app = f"postgresql://app:app-password@{url.partition('@')[2]}"
        with pytest.raises(StoreError, match=r"has format 1 and needs format 2.*as a user who may"):
            Engine(store=as_app)
        Engine(store=url).close()
        owner.execute(grant)
        owner.commit()
    with Engine(store=as_app) as engine:
        assert engine.chat("c").send(ScriptedModel(["Hello."]).client(), "Hi.", **REQUEST).text == "Hello."


def through_an_outage(monkeypatch, ending):
    """The store fails during the first of two writes, and is back once the run has ended."""
    engine = engine_for("recovery.lease = '200ms'")
    outage = Outage(engine.store, monkeypatch)

    def work(step: int):
        outage.is_down = True

    client = ScriptedModel([call("work", {"step": 1}), call("work", {"step": 2}), ending]).client()
    with pytest.warns(RuntimeWarning, match="disk is full"):
        outcome = engine.run(client, tools=[work], messages=[{"role": "user", "content": "Go."}], **REQUEST)
    assert len(states(engine.store)) == 1
    outage.is_down = False
    return outcome


def test_a_run_that_outlived_a_failure_of_the_store_leaves_no_stale_letter(store, monkeypatch):
    assert through_an_outage(monkeypatch, "Done.").status == "completed"
    eventually(lambda: not states(store))


def test_a_run_that_trips_while_the_store_is_down_replaces_its_stale_letter_later(store, monkeypatch):
    outcome = through_an_outage(monkeypatch, api_error(413))
    eventually(lambda: store.get(outcome.state["id"])["messages"] == outcome.messages)
    assert states(store) == {outcome.state["id"]: "open"}
