"""Row 71: a key that is not in the environment shows in a real library's error."""

import json
import subprocess
import urllib.request

import aiohttp
import httpx
import pydantic
import pytest
import requests
import sqlalchemy
from loguru import logger

from policyloop import Tool
from policyloop.testing import call
from tests.support.postgres import postgres  # noqa: F401 - a fixture
from tests.support.runs import Driver, rule
from tests.support.vendor import Answer, vendor

KEY = "q7Zp2Lw9Xc4Vb8Nm1Kd5Hs3J"


def command(*words, **options):
    subprocess.run(words, check=True, capture_output=True, **options)


def insert(url, table):
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
        connection.execute(sqlalchemy.text(f"CREATE TEMPORARY TABLE t ({table})"))
        connection.execute(sqlalchemy.text("INSERT INTO t (api_key) VALUES (:a), (:a)"), {"a": KEY})


async def with_aiohttp(url):
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await session.get(url, params={"consumer_key": KEY})


def misconfigured():
    try:
        pydantic.create_model("Settings", api_key=int)(api_key=KEY)
    except ValueError as error:
        raise RuntimeError(f"Bad settings: {error}") from None


def assert_hidden(work):
    raw, records = [], []

    async def connect():
        try:
            await work()
        except Exception as error:
            raw.append(str(error))
            raise

    sink = logger.add(records.append, serialize=True)
    logger.enable("policyloop")
    try:
        run = Driver()
        tripped = run([call("connect")], [Tool(connect)], rule("tool_error", "trip"))
        run([call("connect"), "Done."], [Tool(connect)])
    finally:
        logger.disable("policyloop")
        logger.remove(sink)
    assert KEY in raw[0]
    for place in (run.requests, tripped.dead_letter, records):
        assert "[redacted]" in json.dumps(place)
        assert KEY not in json.dumps(place)


@pytest.mark.parametrize(
    "work",
    [
        lambda url: httpx.get(url, headers={"x-acme": f"{KEY}\n"}),
        lambda url: requests.get(url, headers={"x-acme": f"{KEY}\n"}),
        lambda url: requests.get(url, headers={"authorization": f" Token {KEY}"}),
        lambda url: urllib.request.urlopen(urllib.request.Request(url, headers={"x-acme": f"{KEY}\r\n"})),
        lambda url: requests.get(url, {"consumer_key": KEY}).raise_for_status(),
        lambda url: httpx.get(url, params={"appid": KEY}).raise_for_status(),
        with_aiohttp,
        lambda url: command("curl", "-f", "-u", f"bob:{KEY}", url),
        lambda url: command(f"curl -f -u 'bob:{KEY}' {url}", shell=True),
        lambda url: command("false", "mysql", f"-p{KEY}"),
        lambda url: insert("sqlite://", "api_key UNIQUE"),
        lambda url: misconfigured(),
    ],
)
def test_71_it_reaches_neither_the_model_nor_a_letter_nor_the_log(work, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with vendor(Answer(401)) as server:
        assert_hidden(lambda: work(server.url))


@pytest.mark.parametrize("table", ["api_key text UNIQUE", "api_key text, n int NOT NULL"])
def test_71_postgres_quotes_the_row(postgres, table):  # noqa: F811
    assert_hidden(lambda: insert(postgres.url.replace("postgresql", "postgresql+psycopg"), table))
