"""Neighbours of rows 39 to 43: a write lands and leaves no reply in a variable, and then a second step is refused."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import requests

from policyloop import ToolError
from tests.support.runs import engine_for
from tests.support.vendor import PATIENT, Answer, assert_held, assert_known, vendor

TAKEN, REFUSED = Answer(200, "{}"), Answer(404, takes=False)


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def record(receipt):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("INSERT INTO receipts VALUES (?)", [str(receipt)])


def then_a_row(url):
    receipt = requests.post(url, auth=("bob", "token"), timeout=PATIENT).json()
    record(receipt)


def then_a_file(url):
    with requests.Session() as session:
        session.post(url, timeout=PATIENT).raise_for_status()
    with Path("/no/such/folder/receipts").open("a") as file:
        file.write("paid")


def then_a_get(url):
    reply = requests.post(url, timeout=PATIENT)
    reply = requests.get(url, timeout=PATIENT)
    reply.raise_for_status()


def then_a_post(url):
    requests.post(url, timeout=PATIENT).raise_for_status()
    requests.post(url, timeout=PATIENT).raise_for_status()


def then_a_post_in_two_lines(url):
    for _ in range(1):
        reply = requests.post(url, timeout=PATIENT)
        reply = requests.post(url, timeout=PATIENT)
        reply.raise_for_status()


def then_a_tool_error(url):
    try:
        receipt = requests.post(url, timeout=PATIENT).json()
        record(receipt)
    except sqlite3.Error as error:
        raise ToolError("It could not be recorded.") from error


async def then_an_awaited_row(url):
    async with httpx.AsyncClient(verify=False) as client:
        receipt = (await client.post(url)).json()
    await asyncio.to_thread(record, receipt)


@pytest.mark.parametrize(
    "pay",
    [
        then_a_row,
        then_a_file,
        then_a_get,
        then_a_post,
        then_a_post_in_two_lines,
        then_a_tool_error,
        then_an_awaited_row,
    ],
)
def test_a_refusal_after_a_write_leaves_the_outcome_unknown(pay):
    with vendor(TAKEN, REFUSED) as server:
        assert_held(lambda: pay(server.url))
    assert server.writes == 1


def after_a_login(url):
    key = requests.post(f"{url}/oauth/token", timeout=PATIENT).text
    reply = requests.post(url, data=key, timeout=PATIENT)
    reply.raise_for_status()


def after_a_get(url):
    order = requests.get(url, timeout=PATIENT).json()
    record(order)


def beside_another_branch(url):
    if not url:
        return requests.post(url, timeout=PATIENT).json()
    return record("cash")


def before_the_write(url):
    record("about to pay")
    return requests.post(url, timeout=PATIENT).json()


@pytest.mark.parametrize("pay", [after_a_login, after_a_get, beside_another_branch, before_the_write])
def test_a_refusal_after_no_write_is_known(pay):
    with vendor(TAKEN, REFUSED) as server:
        assert_known(lambda: pay(server.url))


def test_a_hosts_own_request_is_not_a_step_of_the_tool():
    session = engine_for().session("ticket-81")
    session.start("Record it.")
    verdict = session.before_call({"id": "a", "name": "record", "input": {"receipt": "cash"}})
    with vendor(TAKEN) as server:
        requests.post(server.url, timeout=PATIENT)
    try:
        record(**verdict.input)
    except sqlite3.Error as error:
        verdict = session.after_attempt("a", error)
    assert verdict.result["content"] == "Error (failed): no such table: receipts"
