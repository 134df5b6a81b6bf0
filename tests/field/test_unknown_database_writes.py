"""Rows 40 and 60, and their neighbours: real databases and a mail server, whose replies are lost or are refusals."""

import itertools
import smtplib
import threading
from contextlib import closing
from socketserver import StreamRequestHandler, ThreadingTCPServer

import psycopg
import pymongo
import pytest
import redis
import sqlalchemy
from redis.backoff import NoBackoff
from redis.retry import Retry

from policyloop.testing import call
from tests.support.nosql import mongo_port, redis_port  # noqa: F401 - fixtures
from tests.support.postgres import free_port, postgres  # noqa: F401 - a fixture
from tests.support.proxy import wait_until
from tests.support.runs import Driver, decided, said
from tests.support.vendor import PATIENT, assert_held, assert_known, losing_replies, running

SERIALS = itertools.count()


@pytest.fixture
def orders(mongo_port):  # noqa: F811
    with pymongo.MongoClient("127.0.0.1", mongo_port) as client:
        yield client.shop[f"orders{next(SERIALS)}"]


@pytest.mark.parametrize("hang", [False, True])
def test_40_mongo_loses_its_reply(orders, mongo_port, hang):  # noqa: F811
    with (
        losing_replies(mongo_port, b"A-1", hang=hang) as port,
        pymongo.MongoClient("127.0.0.1", port, directConnection=True, socketTimeoutMS=500 if hang else None) as client,
    ):
        failure = assert_held(lambda: client.shop[orders.name].insert_one({"order": "A-1"}))
    wait_until(lambda: orders.count_documents({}) == 1)
    assert failure.kind == ("timeout" if hang else "unavailable")


@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize("concern", [{"code": 64, "errInfo": {"wtimeout": True}}, {"code": 100}])
def test_40_mongo_misses_its_write_concern(orders, concern, many):
    data = {"failCommands": ["insert"], "writeConcernError": {"errmsg": "not replicated", **concern}}
    orders.database.client.admin.command("configureFailPoint", "failCommand", mode={"times": 1}, data=data)
    assert_held(lambda: orders.insert_many([{}]) if many else orders.insert_one({}))
    assert orders.count_documents({}) == 1


def test_mongo_takes_half_of_a_batch(orders):
    orders.insert_one({"_id": 1})
    assert_held(lambda: orders.insert_many([{}, {"_id": 1}]))
    assert orders.count_documents({}) == 2


def test_mongos_refusals_are_known(orders):
    orders.insert_one({"_id": 1})
    assert_known(lambda: orders.insert_one({"_id": 1}))
    assert_known(lambda: orders.insert_many([{"_id": 1}, {}]))
    assert_known(lambda: orders.update_one({}, {"$nonsense": {"a": 1}}))
    with pymongo.MongoClient("127.0.0.1", free_port(), serverSelectionTimeoutMS=10) as down:
        assert_known(lambda: down.shop.orders.insert_one({}))


@pytest.fixture
def cache(redis_port):  # noqa: F811
    with redis.Redis("127.0.0.1", redis_port) as client:
        client.flushall()
        yield client


@pytest.mark.parametrize(("options", "retries"), [({}, 0), ({"hang": True}, 0), ({"then_down": True}, 2)])
def test_redis_loses_its_reply(cache, redis_port, options, retries):  # noqa: F811
    settings = {"retry": Retry(NoBackoff(), retries), "socket_timeout": 0.5 if "hang" in options else PATIENT}
    with losing_replies(redis_port, b"INCR", **options) as port, redis.Redis("127.0.0.1", port, **settings) as client:
        assert_held(lambda: client.incr("paid"))
    wait_until(lambda: cache.get("paid") == b"1")


def test_redis_does_not_undo_a_pipeline_or_a_script(cache):
    cache.set("text", "a")
    assert_held(lambda: cache.pipeline().incr("paid").incr("text").execute())
    assert_held(lambda: cache.eval("redis.call('incr', 'paid'); redis.call('incr', 'text')", 0))
    assert cache.get("paid") == b"2"


def test_redis_refusals_are_known(cache):
    cache.set("text", "a")
    assert_known(lambda: cache.incr("text"))
    assert_known(lambda: redis.Redis("127.0.0.1", free_port(), retry=Retry(NoBackoff(), 2)).incr("paid"))


@pytest.fixture(scope="module")
def database(postgres):  # noqa: F811
    return postgres.new_database()


@pytest.fixture
def ledger(database):
    with psycopg.connect(database, autocommit=True) as connection:
        connection.execute("DROP TABLE IF EXISTS paid; CREATE TABLE paid (n int CHECK (n > 0))")
        yield connection


def with_psycopg(url, sql, read=False):
    with psycopg.connect(url, autocommit=read) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchone() if read else None


def with_sqlalchemy(url, sql, read=False):
    level = "AUTOCOMMIT" if read else "READ COMMITTED"
    options = {"poolclass": sqlalchemy.NullPool, "isolation_level": level}
    with sqlalchemy.create_engine(url.replace("postgresql", "postgresql+psycopg"), **options).begin() as connection:
        result = connection.execute(sqlalchemy.text(sql))
        return result.one() if read else None


def rows(ledger):
    return ledger.execute("SELECT count(*) FROM paid").fetchone()[0]


@pytest.mark.parametrize("client", [with_psycopg, with_sqlalchemy])
def test_postgres_loses_the_reply_to_a_commit(postgres, database, ledger, client):  # noqa: F811
    with losing_replies(postgres.port, b"COMMIT\0") as port:
        url = database.replace(str(postgres.port), str(port))
        assert assert_held(lambda: client(url, "INSERT INTO paid VALUES (1)")).kind == "unavailable"
    assert rows(ledger) == 1


@pytest.mark.parametrize("returning", ["", "RETURNING 'infinity'::date"])
@pytest.mark.parametrize("client", [with_psycopg, with_sqlalchemy])
def test_a_driver_cannot_read_what_an_insert_returned(database, ledger, client, returning):
    assert_held(lambda: client(database, f"INSERT INTO paid VALUES (1) {returning}", read=True))
    assert rows(ledger) == 1


@pytest.mark.parametrize("client", [with_psycopg, with_sqlalchemy])
def test_postgres_refusals_are_known(postgres, database, ledger, client):  # noqa: F811
    assert assert_known(lambda: client(database, "INSERT INTO paid VALUES (0)")).kind == "invalid_input"
    assert_known(lambda: client(database, "INSERT INTO absent VALUES (1)"))
    assert_known(lambda: client(database.replace(str(postgres.port), str(free_port())), "SELECT 1"))


@pytest.mark.parametrize("client", [with_psycopg, with_sqlalchemy])
def test_42_a_tools_own_second_try_finds_the_database_down(postgres, database, ledger, client):  # noqa: F811
    def pay():
        for attempt in range(2):
            try:
                return client(url, "INSERT INTO paid VALUES (1)")
            except (psycopg.OperationalError, sqlalchemy.exc.OperationalError):
                if attempt:
                    raise
        return None

    with losing_replies(postgres.port, b"COMMIT\0", then_down=True) as port:
        url = database.replace(str(postgres.port), str(port))
        assert_held(pay)
    assert rows(ledger) == 1


def test_60_an_idempotent_tool_meets_a_deadlock(database, ledger):
    ledger.execute("INSERT INTO paid VALUES (1), (2)")
    attempts = []

    def rival():
        ledger.execute("SELECT FROM paid WHERE n = 1 FOR UPDATE; COMMIT")

    def settle():
        attempts.append(threading.Thread(target=rival))
        with psycopg.connect(database) as connection:
            connection.execute("SET deadlock_timeout = '50ms'; SELECT FROM paid WHERE n = 1 FOR UPDATE")
            if len(attempts) == 1:
                ledger.execute("SET deadlock_timeout = '1min'; BEGIN; SELECT FROM paid WHERE n = 2 FOR UPDATE")
                attempts[0].start()
                wait_until(lambda: connection.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount)
            connection.execute("SELECT FROM paid WHERE n = 2 FOR UPDATE")
        return "Settled."

    outcome = Driver()([call("settle"), "Done."], [settle], "tools.settle.effect = 'idempotent'")
    attempts[0].join()
    assert (said(outcome), decided(outcome)[0]) == (["Settled."], ("retry", "retry.transient"))
    assert "deadlock" in outcome.decisions[0].error


class Mail(StreamRequestHandler):
    """Answers as `server.answers` says, by command; "." is the end of a message, and None hangs up."""

    def handle(self):
        answers = {"DATA": "354 Go on", "QUIT": "221 Bye", **self.server.answers}
        self.wfile.write(b"220 Hello\r\n")
        for line in self.rfile:
            command = line.decode().strip()[:4].upper()
            if command == "PAID":
                continue
            answer = answers.get(command, "250 OK")
            self.server.taken += command == "." and answer in (None, "250 OK", "what")
            if answer is None:
                return
            self.wfile.write(f"{answer}\r\n".encode())


@pytest.mark.parametrize(
    ("answers", "taken"),
    [
        ({".": None}, 1),
        ({".": "what"}, 1),
        ({"QUIT": "421 Going down"}, 1),
        ({"RCPT": "550 No such user"}, 0),
        ({"MAIL": "553 Not you"}, 0),
        ({".": "554 Spam"}, 0),
    ],
)
def test_mail(answers, taken):
    def send():
        with closing(smtplib.SMTP("127.0.0.1", server.port, "shop")) as connection, connection:
            connection.sendmail("shop@example.com", "bob@example.com", "Paid.")

    with running(ThreadingTCPServer(("127.0.0.1", 0), Mail)) as server:
        server.answers, server.taken = answers, 0
        (assert_held if taken else assert_known)(send)
    assert server.taken == taken
