"""Rows 39 and 41 to 44: a vendor takes a write, and a real client then fails in some way."""

import asyncio
import functools
import json
import subprocess
import urllib.request
from xml.etree import ElementTree

import aiohttp
import anthropic
import botocore.config
import botocore.session
import httpx
import httpx2
import pydantic
import pytest
import requests
import stripe
import tenacity
import urllib3

from policyloop import ToolError
from tests.support.postgres import free_port
from tests.support.proxy import wait_until
from tests.support.vendor import HASTY, PATIENT, Answer, assert_held, assert_known, vendor

AWS = botocore.session.Session()
ERROR = json.dumps({"error": {"message": "No.", "type": "invalid_request_error"}})


@pytest.fixture(autouse=True)
def loopback_and_no_waits(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(stripe.HTTPClient, "INITIAL_DELAY", 0)
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)


def with_requests(url, timeout=PATIENT, retry=0):
    with requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        reply = session.post(url, timeout=timeout)
    reply.raise_for_status()
    return reply.json()["id"]


def with_httpx(url, timeout=PATIENT, httpx=httpx):
    return httpx.post(url, timeout=timeout, follow_redirects=True, verify=False).raise_for_status().json()["id"]


def with_httpx2(url, timeout=PATIENT):
    return with_httpx(url, timeout, httpx2)


async def with_async_httpx(url, timeout=PATIENT):
    async with httpx.AsyncClient(timeout=timeout, follow_redirects=True, verify=False) as client:
        return (await client.post(url)).raise_for_status().json()["id"]


async def with_aiohttp(url, timeout=PATIENT):
    async with aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(sock_read=timeout), raise_for_status=True
    ) as session:
        return (await (await session.post(url)).json())["id"]


def with_urllib(url, timeout=PATIENT):
    with urllib.request.urlopen(url, b"x", timeout) as reply:
        return json.load(reply)["id"]


def with_urllib3(url, timeout=PATIENT, retry=None):
    reply = urllib3.request("POST", url, timeout=timeout, retries=retry)
    if reply.status >= 400:
        raise RuntimeError("The vendor did not take it.")
    return reply.json()["id"]


def with_botocore(url, timeout=PATIENT, tries=1):
    config = botocore.config.Config(read_timeout=timeout, retries={"total_max_attempts": tries, "mode": "standard"})
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    client = AWS.create_client("sqs", "us-east-1", endpoint_url=url, config=config, **keys)
    return client.send_message(QueueUrl=url, MessageBody="pay")["MessageId"]


def with_stripe(url, timeout=PATIENT, retries=0):
    options = {"http_client": stripe.RequestsClient(timeout=timeout), "max_network_retries": retries}
    return stripe.StripeClient("sk_test_x", base_addresses={"api": url}, **options).v1.charges.create({"amount": 5}).id


def with_anthropic(url, timeout=PATIENT, retries=0):
    client = anthropic.Anthropic(api_key="none", base_url=url, timeout=timeout, max_retries=retries)
    return client.messages.batches.create(requests=[]).request_counts.processing


def with_curl(url, timeout=PATIENT, *options):
    command = ["curl", "-sSf", "--max-time", str(timeout), *options, "-d", "x", url]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["id"]


def with_wget(url, timeout=PATIENT):
    command = ["wget", "-qO-", "--tries=1", f"--read-timeout={timeout}", "--post-data=x", url]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["id"]


FOLLOW_REDIRECTS = [with_requests, with_httpx, with_httpx2, with_async_httpx, with_aiohttp, with_urllib, with_urllib3]
CLIENTS = [*FOLLOW_REDIRECTS, with_botocore, with_stripe, with_anthropic, with_curl]
JSON = {"content-type": "application/json"}
FAILURES = {
    **{how: Answer(how) for how in ("hang", "stall", "reset", "close", "cut", "garbage")},
    **{str(status): Answer(status, ERROR, JSON) for status in (500, 502, 504)},
    "a page": Answer(200, "<html>Paid.</html>", {"content-type": "text/html"}),
    "no body": Answer(200, "", JSON),
    "no id": Answer(200, '{"order": "A-1"}', JSON),
    "bad gzip": Answer(200, "not gzip", {"content-encoding": "gzip"}),
}


def held(server, work):
    failure = assert_held(work)
    wait_until(lambda: server.writes)
    assert server.writes == 1
    return failure


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("client", [*CLIENTS, with_wget])
def test_whatever_follows_a_write_it_is_made_once(client, failure):
    with vendor(FAILURES[failure]) as server:
        held(server, lambda: client(server.url, HASTY if failure in ("hang", "stall") else PATIENT))


@pytest.mark.parametrize("status", [402, 422, 429, None])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_refusal_on_the_first_try_is_known(client, status):
    with vendor(Answer(status, ERROR, JSON, takes=False)) as server:
        assert_known(lambda: client(server.url if status else f"http://127.0.0.1:{free_port()}"))


class Receipt(pydantic.BaseModel):
    order: int
    id: str


def reported_as_tool_error(text):
    try:
        return json.loads(text)
    except ValueError as error:
        raise ToolError("The vendor's text is odd.") from error


def reported_as_own_error(text):
    try:
        return json.loads(text)["id"]
    except KeyError:
        raise ValueError("no receipt") from None


@pytest.mark.parametrize(
    ("body", "parse"),
    [
        ('{"status": "paid"}', lambda text: Receipt.model_validate(json.loads(text))),
        ('{"order": "A-1"}', lambda text: Receipt(**json.loads(text))),  # an echo of the input
        ('{"order": "A-1", "id": "7"}', Receipt.model_validate_json),
        ("[1]", pydantic.TypeAdapter(list[Receipt]).validate_json),
        ("OK", json.loads),
        ("A-1", int),
        ("{}", lambda text: json.loads(text)["A-1"]),
        ("[]", lambda text: json.loads(text)[0]),
        ("null", lambda text: json.loads(text).get("id")),
        ("<a>", ElementTree.fromstring),
        ("OK", reported_as_tool_error),
        ("{}", reported_as_own_error),
    ],
)
def test_39_a_reply_that_cannot_be_read(body, parse):
    with vendor(Answer(200, body)) as server:
        assert held(server, lambda: parse(requests.post(server.url).text)).kind == "failed"


def refusal(status, body=ERROR):
    return Answer(status, body, JSON, takes=False)


IN_USE = json.dumps({"error": {"code": "idempotency_key_in_use", "message": "Wait.", "type": "invalid_request_error"}})


@pytest.mark.parametrize("telemetry", [True, False])
@pytest.mark.parametrize("second", [refusal(409, IN_USE), refusal(429)], ids=["409", "429"])
def test_41_stripes_own_retry_is_refused(second, telemetry, monkeypatch):
    monkeypatch.setattr(stripe, "enable_telemetry", telemetry)
    with vendor(Answer("hang"), second) as server:
        held(server, lambda: with_stripe(server.url, HASTY * 2, retries=1))


def test_41_any_conflict_over_an_idempotency_key():
    with vendor(Answer(409, IN_USE)) as server:
        held(server, lambda: with_requests(server.url))
    with vendor(refusal(409)) as server:
        assert_known(lambda: with_requests(server.url))


def by_hand(url):
    for attempt in range(2):
        try:
            return with_httpx(url)
        except httpx.TransportError:
            if attempt:
                raise
        except httpx.HTTPStatusError as error:
            if error.response.status_code < 500:
                raise
    return None


def with_tenacity(url, client=with_httpx, **options):
    def may_clear(error):
        return getattr(getattr(error, "response", None), "status_code", 500) >= 500

    again = {"stop": tenacity.stop_after_attempt(2), "retry": tenacity.retry_if_exception(may_clear)}
    return tenacity.retry(**again, **options)(client)(url)


RETRY = urllib3.Retry(1, allowed_methods=None, status_forcelist=[503])
RETRYING = {
    "botocore": functools.partial(with_botocore, tries=2),
    "urllib3": functools.partial(with_urllib3, retry=RETRY),
    "requests": functools.partial(with_requests, retry=RETRY),
    "stripe": functools.partial(with_stripe, retries=1),
    "anthropic": functools.partial(with_anthropic, retries=1),
    "tenacity": with_tenacity,
    "tenacity, reraise": functools.partial(with_tenacity, reraise=True),
    "tenacity, async": functools.partial(with_tenacity, client=with_async_httpx, reraise=True),
    "by hand": by_hand,
}
THROTTLED = json.dumps({"__type": "ThrottlingException", "error": {"message": "Slow down."}})


@pytest.mark.parametrize("second", [refusal(400, THROTTLED), refusal(429), None], ids=["400", "429", "down"])
@pytest.mark.parametrize("first", ["close", 503])
@pytest.mark.parametrize("client", RETRYING)
def test_42_the_librarys_own_retry_is_refused(client, first, second):
    with vendor(Answer(first, ERROR, {"retry-after-ms": 1}, then_down=not second), second) as server:
        failure = held(server, lambda: RETRYING[client](server.url))
    assert failure.kind == "unavailable" or client == "by hand"  # so that a reworded call is held too


@pytest.mark.parametrize("client", RETRYING)
def test_42_a_library_that_could_retry_and_did_not(client):
    with vendor(refusal(422)) as server:
        assert_known(lambda: RETRYING[client](server.url))


def following_curl(url):
    return with_curl(url, PATIENT, "-L")


@pytest.mark.parametrize("then", [404, 403, "down"])
@pytest.mark.parametrize("status", [302, 303])
@pytest.mark.parametrize("client", [*FOLLOW_REDIRECTS, following_curl])
def test_43_the_next_address_fails(client, status, then):
    location = f"http://127.0.0.1:{free_port()}/" if then == "down" else "/receipt"
    with vendor(Answer(status, headers={"location": location}), refusal(then)) as server:
        held(server, lambda: client(server.url))


def test_a_second_request_is_refused_after_the_first_was_taken():
    def pay_and_mail():
        paid = requests.post(f"{server.url}/charges")
        requests.post(f"{server.url}/mail", data=paid.text).raise_for_status()

    def log_in_and_pay():
        token = requests.post(f"{server.url}/oauth/token")
        requests.post(f"{server.url}/charges", data=token.text).raise_for_status()

    with vendor(Answer(200), refusal(422)) as server:
        held(server, pay_and_mail)
        assert_known(log_in_and_pay)


def test_a_fallback_is_refused_after_a_timeout():
    def pay():
        try:
            with_requests(server.url, HASTY)
        except requests.Timeout:
            with_requests(server.url)

    with vendor(Answer("hang"), refusal(422)) as server:
        assert held(server, pay).kind == "timeout"


@pytest.mark.parametrize("error", [RuntimeError, ToolError])
def test_44_the_tool_sees_a_5xx_and_does_not_say_so(error):
    def pay():
        reply = httpx.post(server.url, verify=False)
        raise error(reply.text)

    with vendor(Answer(502, "Sorry.")) as server:
        assert held(server, pay).kind == "unavailable"
    with vendor(Answer(200, "Declined.", takes=False)) as server:
        assert_known(pay)


@pytest.mark.parametrize(
    "script",
    ["timeout 0.3 curl -sd x {}", "curl -sd x --max-time 0.2 {}", "timeout -s KILL 0.3 curl -sd x {}; exit $?"],
)
@pytest.mark.parametrize("check", [True, False])
def test_44_a_command_is_cut_short(script, check):
    def pay():
        done = subprocess.run(script.format(server.url), shell=True, check=check, capture_output=True)
        raise RuntimeError(f"It failed. {done.stdout}")

    with vendor(Answer("hang")) as server:
        assert_held(pay)


def test_one_task_of_a_group_cannot_read_its_reply():
    async def pay():
        async with asyncio.TaskGroup() as group:
            group.create_task(with_aiohttp(server.url))

    with vendor(FAILURES["no id"]) as server:
        held(server, pay)
