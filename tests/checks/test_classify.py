"""Every library's exception here is raised by that library, against a server on loopback."""

import asyncio
import contextlib
import http.client
import ipaddress
import json
import pickle
import socket
import sqlite3
import ssl
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from email.utils import formatdate
from urllib.parse import urlsplit

import aiohttp
import anthropic
import botocore.config
import botocore.session
import grpc
import httpx
import httpx2
import mcp
import psycopg
import pydantic
import pytest
import requests
import urllib3
from anthropic.lib.tools import ToolError as SdkToolError
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from policyloop.checks.classify import classify
from policyloop.checks.fault import Fault, ToolError
from policyloop.testing import ScriptedModel, api_error, stream_error
from tests.support.postgres import free_port, postgres  # noqa: F401
from tests.support.vendor import HASTY, PATIENT, Answer, vendor

NOW = 1_800_000_000.0

# kind, transient, may_have_landed
REFUSED = ("unavailable", True, False)
LOST = ("unavailable", True, True)
NEVER_BEGAN = ("timeout", True, False)
TIMED_OUT = ("timeout", True, True)
LIMITED = ("rate_limited", True, False)
INVALID = ("invalid_input", False, False)
DENIED = ("denied", False, False)
NOT_FOUND = ("not_found", False, False)
FAILED = ("failed", False, False)
ROLLED_BACK = ("failed", True, False)
BROKE_OFF = ("failed", False, True)


def raised(action, *args, **kwargs):
    with pytest.raises(BaseException) as caught:
        action(*args, **kwargs)
    return caught.value


def fault_of(action, *args, **kwargs):
    return classify(raised(action, *args, **kwargs), NOW)


def verdict(fault):
    return fault.kind, fault.transient, fault.may_have_landed


@pytest.fixture
def serve():
    """Starts a server that gives one answer to everything, and returns its URL."""

    def start(status, headers=None, body="", tls=None):
        if status == "refuse":
            return f"http://127.0.0.1:{free_port()}"
        return servers.enter_context(vendor(Answer(status, body, headers or {}), tls=tls)).url

    with contextlib.ExitStack() as servers:
        yield start


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def with_httpx(url, timeout):
    httpx.post(url, timeout=timeout).raise_for_status()


def with_httpx2(url, timeout):
    httpx2.post(url, timeout=timeout).raise_for_status()


def with_async_httpx(url, timeout):
    async def post():
        async with httpx.AsyncClient(timeout=timeout) as client:
            (await client.post(url)).raise_for_status()

    asyncio.run(post())


def with_requests(url, timeout):
    requests.post(url, timeout=timeout).raise_for_status()


def with_aiohttp(url, timeout):
    async def post():
        limits = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
        async with aiohttp.ClientSession(timeout=limits, raise_for_status=True) as session:
            await (await session.post(url)).read()

    asyncio.run(post())


def with_urllib(url, timeout):
    urllib.request.urlopen(url, b"x", timeout).read()


def with_urllib3(url, timeout):
    urllib3.request("POST", url, timeout=timeout, retries=0)


def with_http_client(url, timeout):
    kind = http.client.HTTPSConnection if url.startswith("https") else http.client.HTTPConnection
    with contextlib.closing(kind(urlsplit(url).netloc, timeout=timeout)) as connection:
        connection.request("POST", "/")
        connection.getresponse().read()


def ask(client, **options):
    return client.with_options(max_retries=0).messages.create(
        model="claude-sonnet-5-6", max_tokens=9, messages=[{"role": "user", "content": "hi"}], **options
    )


def with_anthropic(url, timeout):
    ask(anthropic.Anthropic(api_key="none", base_url=url, timeout=timeout))


AWS = botocore.session.Session()


def with_botocore(url, timeout, **parameters):
    config = botocore.config.Config(connect_timeout=timeout, read_timeout=timeout, retries={"total_max_attempts": 1})
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    AWS.create_client("sqs", "us-east-1", endpoint_url=url, config=config, **keys).list_queues(**parameters)


CHECK_STATUS = [with_httpx, with_httpx2, with_requests, with_aiohttp, with_urllib, with_anthropic, with_botocore]
CLIENTS = [*CHECK_STATUS, with_async_httpx, with_urllib3, with_http_client]


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(
    ("behaviour", "expected"),
    [("refuse", REFUSED), ("reset", LOST), ("close", LOST), ("cut", LOST), ("hang", TIMED_OUT), ("stall", TIMED_OUT)],
)
def test_transport_failures(serve, client, behaviour, expected):
    fault = fault_of(client, serve(behaviour), HASTY if expected is TIMED_OUT else PATIENT)
    assert verdict(fault) == expected
    assert fault.message
    assert fault.code == "ECONNREFUSED" or behaviour != "refuse"


@pytest.mark.parametrize("client", CLIENTS)
def test_a_garbled_reply_may_have_landed(serve, client):
    assert fault_of(client, serve("garbage"), PATIENT).may_have_landed


@pytest.mark.parametrize("client", CLIENTS)
def test_a_connect_timeout_never_landed(client):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        assert verdict(fault_of(client, f"http://127.0.0.1:{full.getsockname()[1]}", HASTY)) == NEVER_BEGAN


@pytest.mark.parametrize("client", CLIENTS)
def test_a_failed_name_lookup_never_landed(client, monkeypatch):
    resolve = socket.getaddrinfo  # the real resolver, told to send no query
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, port, *_, **__: resolve(host, port, flags=socket.AI_NUMERICHOST)
    )
    assert verdict(fault_of(client, "http://nowhere.invalid", PATIENT)) == REFUSED


@pytest.fixture(scope="module")
def self_signed(tmp_path_factory):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    today = datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, today, today + timedelta(1))
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem, path = serialization.Encoding.PEM, tmp_path_factory.mktemp("tls") / "server.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + builder.add_extension(names, False).sign(key, hashes.SHA256()).public_bytes(pem))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


@pytest.mark.parametrize("client", CLIENTS)
def test_a_bad_certificate_will_not_clear(serve, self_signed, client):
    fault = fault_of(client, serve(200, tls=self_signed), PATIENT)
    assert (*verdict(fault), fault.code) == ("unavailable", False, False, "CERTIFICATE_VERIFY_FAILED")


def test_a_pool_timeout_never_landed(serve):
    url, limits = serve("stall"), httpx.Limits(max_connections=1)
    with httpx.Client(limits=limits, timeout=httpx.Timeout(PATIENT, pool=0.01)) as client, client.stream("POST", url):
        assert verdict(fault_of(client.post, url)) == NEVER_BEGAN


@pytest.mark.parametrize("client", CHECK_STATUS)
@pytest.mark.parametrize(
    ("status", "expected"),
    [(400, INVALID), (403, DENIED), (404, NOT_FOUND), (429, LIMITED), (501, BROKE_OFF), (503, LOST), (504, TIMED_OUT)],
)
def test_statuses(serve, client, status, expected):
    fault = fault_of(client, serve(status, {"Retry-After": 7} if status != 403 else {}, "{}"), PATIENT)
    assert (verdict(fault), fault.status, fault.retry_after) == (expected, status, 7 if status != 403 else 0)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": formatdate(NOW + 90, usegmt=True)}, 90),
        ({"Retry-After": formatdate(NOW + 90)}, 90),
        ({"Retry-After": formatdate(NOW - 90, usegmt=True)}, 0),
        ({"Retry-After": "1.5"}, 1.5),
        ({"Retry-After": 1, "retry-after-ms": 250}, 0.25),
        ({"Retry-After": "9" * 400}, 365 * 86400),
        *(({"Retry-After": junk}, 0) for junk in ("soon", "-5", "nan", "inf", "")),
    ],
)
def test_retry_after(serve, headers, seconds):
    fault = fault_of(with_requests, serve(429, headers), PATIENT)
    assert (verdict(fault), fault.retry_after) == (LIMITED, seconds)


def test_a_post_that_was_redirected_may_have_landed(serve):
    fault = fault_of(with_requests, serve(303, {"Location": serve(404)}), PATIENT)
    assert verdict(fault) == ("not_found", False, True)


def test_a_403_that_is_a_rate_limit(serve):
    assert verdict(fault_of(with_requests, serve(403, {"X-RateLimit-Remaining": 0}), PATIENT)) == LIMITED


@pytest.mark.parametrize("client", [with_httpx, with_requests, with_anthropic])
def test_the_body_is_told_once_and_cut_between_words(serve, client):
    assert fault_of(client, serve(422, body='{"detail": "no such plan"}'), PATIENT).message.count("no such plan") == 1
    message = fault_of(client, serve(500, body="unbroken-word " * 9999), PATIENT).message
    assert len(message) < 1200 and message.endswith("word ...")


def test_pages_and_tracebacks_are_left_out(serve):
    assert "<" not in fault_of(with_httpx, serve(502, body="<!DOCTYPE html><p>Oops"), PATIENT).message
    trace = subprocess.run([sys.executable, "-c", "1/0"], capture_output=True, text=True).stderr
    for body in (trace, json.dumps({"error": trace})):
        message = fault_of(with_httpx, serve(500, body=body), PATIENT).message
        assert "ZeroDivisionError" in message and "Traceback" not in message and "line 1" not in message


def test_a_body_that_is_not_loaded_is_not_read(serve):
    response = requests.post(serve(500, body="unread"), stream=True, timeout=PATIENT)
    assert "unread" not in fault_of(response.raise_for_status).message
    assert response.raw.read() == b"unread"


def test_a_success_that_cannot_be_read_may_have_landed(serve):
    assert verdict(fault_of(requests.post(serve(200, body="ok"), timeout=PATIENT).json)) == BROKE_OFF


@pytest.mark.parametrize(
    ("code", "expected"),
    [("ThrottlingException", LIMITED), ("AccessDeniedException", DENIED), ("QueueDoesNotExist", NOT_FOUND)],
)
def test_aws_says_it_with_a_400(serve, code, expected):
    fault = fault_of(with_botocore, serve(400, body=json.dumps({"__type": code, "message": "No."})), PATIENT)
    assert (verdict(fault), fault.code) == (expected, code)


def test_aws_parameters(serve):
    assert verdict(fault_of(with_botocore, serve(200), PATIENT, MaxResults="many")) == INVALID


@pytest.mark.parametrize(
    ("step", "expected", "code"),
    [
        (api_error(529), LOST, "overloaded_error"),
        (api_error(409), REFUSED, "api_error"),
        (api_error(429, error_code="enforced_spend_limit_reached"), ("rate_limited", False, False), None),
        (api_error(500, headers={"x-should-retry": "false"}), ("unavailable", False, True), "api_error"),
        (api_error(400, headers={"x-should-retry": "true"}), ("invalid_input", True, False), "invalid_request_error"),
        (stream_error(), LOST, "overloaded_error"),
        (stream_error("rate_limit_error"), LIMITED, "rate_limit_error"),
        (stream_error("invalid_request_error"), INVALID, "invalid_request_error"),
    ],
)
def test_the_messages_api(step, expected, code):
    fault = fault_of(lambda: list(ask(ScriptedModel([step]).client(), stream=True)))
    assert (verdict(fault), fault.code) == (expected, code or "enforced_spend_limit_reached")
    assert fault.message == "A scripted error."


def test_the_sdks_tool_error():
    fault = classify(SdkToolError([{"type": "text", "text": "No such order."}]), NOW)
    assert fault == Fault(type="ToolError", message="No such order.")


def test_grpc():
    done = threading.Event()

    def handle(request, context):
        return done.wait(PATIENT) if request == b"hang" else context.abort(grpc.StatusCode[request.decode()], "No.")

    server = grpc.server(ThreadPoolExecutor(2))
    methods = {"Call": grpc.unary_unary_rpc_method_handler(handle)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()

    def send(request, timeout=PATIENT, address=address):
        with grpc.insecure_channel(address) as channel:
            channel.unary_unary("/Test/Call")(request.encode(), timeout=timeout)

    async def send_async(request):
        async with grpc.aio.insecure_channel(address) as channel:
            await channel.unary_unary("/Test/Call")(request.encode(), timeout=PATIENT)

    expected = {"NOT_FOUND": NOT_FOUND, "UNAVAILABLE": LOST, "RESOURCE_EXHAUSTED": LIMITED, "INTERNAL": BROKE_OFF}
    try:
        for code in expected:
            for fault in (fault_of(send, code), fault_of(asyncio.run, send_async(code))):
                assert (verdict(fault), fault.code, fault.message) == (expected[code], code, f"{code}: No.")
        assert verdict(fault_of(send, "hang", HASTY)) == TIMED_OUT
        assert verdict(fault_of(send, "", address=f"127.0.0.1:{free_port()}")) == REFUSED
    finally:
        done.set()
        server.stop(0).wait()


@pytest.mark.parametrize(
    ("sql", "expected", "code"),
    [
        ("SELECT 'x'::uuid", INVALID, "22P02"),
        ("SELECT * FROM absent", NOT_FOUND, "42P01"),
        ("SELEC", FAILED, "42601"),
        ("SET statement_timeout = 10; SELECT pg_sleep(20)", NEVER_BEGAN, "57014"),
        ("SELECT pg_terminate_backend(pg_backend_pid())", LOST, "57P01"),
        ("DO $$ BEGIN RAISE deadlock_detected; END $$", ROLLED_BACK, "40P01"),
    ],
)
def test_postgres_statements(postgres, sql, expected, code):  # noqa: F811
    with contextlib.closing(psycopg.connect(postgres.url)) as connection:
        fault = fault_of(connection.execute, sql)
    assert (verdict(fault), fault.code) == (expected, code)


def test_a_serialization_failure_may_clear(postgres):  # noqa: F811
    url = postgres.new_database()
    with psycopg.connect(url, autocommit=True) as first, psycopg.connect(url, autocommit=True) as second:
        first.execute("CREATE TABLE t AS SELECT 1 AS n")
        second.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT * FROM t")
        first.execute("UPDATE t SET n = 2")
        fault = fault_of(second.execute, "UPDATE t SET n = 3")
    assert (verdict(fault), fault.code) == (ROLLED_BACK, "40001")


def test_postgres_connections(postgres):  # noqa: F811
    assert verdict(fault_of(psycopg.connect, postgres.url, port=free_port())) == REFUSED
    assert verdict(fault_of(psycopg.connect, postgres.url, user="stranger")) == DENIED
    assert verdict(fault_of(psycopg.connect, postgres.url, dbname="absent")) == NOT_FOUND
    with contextlib.closing(psycopg.connect(postgres.url)) as connection:
        with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as wire:
            wire.shutdown(socket.SHUT_RDWR)
        assert verdict(fault_of(connection.execute, "SELECT 1")) == LOST


def test_sqlite(tmp_path):
    first, second = (sqlite3.connect(tmp_path / "db", timeout=0) for _ in range(2))
    with contextlib.closing(first), contextlib.closing(second):
        first.executescript("CREATE TABLE t (n UNIQUE); BEGIN IMMEDIATE; INSERT INTO t VALUES (1)")
        busy, repeated = (fault_of(each.execute, "INSERT INTO t VALUES (1)") for each in (second, first))
    assert (verdict(busy), busy.code) == (REFUSED, "SQLITE_BUSY")
    assert (verdict(repeated), repeated.code) == (INVALID, "SQLITE_CONSTRAINT_UNIQUE")


MCP_SERVER = """
import os, anyio, mcp, mcp.server, mcp.server.stdio

async def call(context, params):
    if params.name == "die":
        os._exit(1)
    if params.name == "hang":
        await anyio.sleep(60)
    raise mcp.MCPError(-32602, "Bad arguments.")

async def main():
    server = mcp.server.Server("test", on_call_tool=call)
    async with mcp.server.stdio.stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())

anyio.run(main)
"""


def test_mcp():
    async def faults():
        async with mcp.Client(mcp.StdioServerParameters(command=sys.executable, args=["-c", MCP_SERVER])) as client:
            for name, timeout in (("refuse", PATIENT), ("hang", HASTY), ("die", PATIENT)):
                with pytest.raises(mcp.MCPError) as caught:
                    await client.call_tool(name, {}, read_timeout_seconds=timeout)
                found.append(classify(caught.value, NOW))

    found = []
    asyncio.run(faults())
    assert [(verdict(f), f.code) for f in found] == [(INVALID, "-32602"), (TIMED_OUT, "-32001"), (LOST, "-32000")]


def test_pydantic():
    class Order(pydantic.BaseModel):
        counts: list[int]
        name: str

    fault = fault_of(Order, counts=[1, "many"])
    assert (verdict(fault), fault.field, fault.value) == (INVALID, "counts[1]", "")  # the value may be a secret
    assert "name: Field required" in fault.message and "http" not in fault.message
    assert fault_of(Order, counts=[]).value == ""


def test_files_and_processes(tmp_path):
    absent = fault_of((tmp_path / "absent").read_text)
    assert (verdict(absent), absent.code, absent.type) == (NOT_FOUND, "ENOENT", "FileNotFoundError")
    assert verdict(fault_of(subprocess.run, [tmp_path])) == DENIED
    assert verdict(fault_of(subprocess.run, ["sleep", "20"], timeout=0.01)) == TIMED_OUT
    exited = fault_of(subprocess.run, "printf 'no %s' disk >&2; exit 3", shell=True, check=True, capture_output=True)
    assert (verdict(exited), exited.code) == (FAILED, "3") and exited.message.endswith("no disk")
    assert verdict(fault_of(subprocess.run, "kill -9 $$", shell=True, check=True)) == BROKE_OFF
    assert verdict(fault_of(asyncio.run, asyncio.wait_for(asyncio.Event().wait(), 0.001))) == TIMED_OUT


def refuse():
    raise ValueError("No.")


def test_an_ordinary_exception_is_known_only_if_the_tool_raised_it():
    assert fault_of(refuse) == Fault(type="ValueError", message="No.")
    assert verdict(fault_of(int, "x")) == BROKE_OFF


def rethrow(url, error, how="cause"):
    try:
        with_httpx(url, PATIENT)
    except httpx.HTTPError as cause:
        if how == "context":
            raise error  # noqa: B904
        raise error from (cause if how == "cause" else None)


@pytest.mark.parametrize("how", ["cause", "context"])
def test_a_cause_is_read_through_its_wrapper(serve, how):
    fault = fault_of(rethrow, serve(503, {"Retry-After": 2}), RuntimeError("Billing failed"), how)
    assert (verdict(fault), fault.type, fault.status, fault.retry_after) == (LOST, "RuntimeError", 503, 2)
    assert fault.message.startswith("Billing failed (Server error '503")


def test_from_none_hides_the_cause_but_not_the_doubt(serve):
    assert verdict(fault_of(rethrow, serve(404), RuntimeError("No."), "none")) == FAILED
    fault = fault_of(rethrow, serve("reset"), RuntimeError("No."), "none")
    assert (verdict(fault), fault.message) == (BROKE_OFF, "No.")


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("behaviours", [("reset", "refuse"), ("refuse", "reset")])
def test_a_fallback_does_not_hide_what_may_have_landed(serve, client, behaviours):
    def charge():
        try:
            client(serve(behaviours[0]), PATIENT)
        except Exception:
            client(serve(behaviours[1]), PATIENT)

    assert fault_of(charge).may_have_landed


def test_what_the_host_was_handling_is_not_the_tools_fault():
    try:
        raise TimeoutError
    except TimeoutError:
        assert verdict(fault_of(refuse)) == FAILED


def test_groups(serve):
    refused, lost = (raised(with_httpx, serve(behaviour), PATIENT) for behaviour in ("refuse", "reset"))
    assert classify(ExceptionGroup("", [ExceptionGroup("", [refused])]), NOW) == classify(refused, NOW)
    assert verdict(classify(ExceptionGroup("", [refused, lost]), NOW)) == LOST
    mixed = classify(ExceptionGroup("", [ValueError("Bad."), lost]), NOW)
    assert verdict(mixed) == ("unavailable", False, True) and "Bad." in mixed.message
    assert verdict(classify(ExceptionGroup("", [refused, refused]), NOW)) == REFUSED


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, FAILED),
        ({"kind": "not_found"}, NOT_FOUND),
        ({"kind": "rate_limited"}, LIMITED),
        ({"kind": "timeout"}, TIMED_OUT),
        ({"kind": "unavailable", "outcome_unknown": False}, REFUSED),
        ({"outcome_unknown": True}, BROKE_OFF),
        ({"status": 503}, LOST),
        ({"kind": "timeout", "status": 404}, TIMED_OUT),
        ({"retry_after": 1}, ("failed", True, False)),
    ],
)
def test_a_tools_own_word(options, expected):
    assert verdict(classify(ToolError("No.", **options), NOW)) == expected


def test_a_tool_error_keeps_its_fields():
    error = ToolError("No.", kind="denied", field="id", hint="Ask.", retry_after=timedelta(minutes=1), code="E1")
    expected = Fault("denied", "ToolError", 0, "E1", "No.", "id", "", "Ask.", 60, True)
    assert classify(error, NOW) == classify(pickle.loads(pickle.dumps(error)), NOW) == expected
    with pytest.raises(ValueError, match=r"not_found.*not 'missing'"):
        ToolError("No.", kind="missing")
    with pytest.raises(ValueError, match="seconds or a timedelta"):
        ToolError("No.", retry_after="soon")


def test_a_tool_errors_cause_fills_in_the_rest(serve):
    fault = fault_of(rethrow, serve(503), ToolError("No."))
    assert (verdict(fault), fault.status, fault.message) == (BROKE_OFF, 503, "No.")
    assert verdict(fault_of(rethrow, serve("refuse"), ToolError("No.", kind="unavailable"))) == REFUSED
    assert verdict(fault_of(rethrow, serve("reset"), ToolError("No.", outcome_unknown=False))) == FAILED


def test_broken_exceptions():
    class Broken(Exception):
        def __str__(self):
            raise RuntimeError

        def __getattr__(self, name):
            raise RuntimeError

    assert classify(Broken(), NOW) == Fault(type="Broken", message="Broken")
    first, second = ValueError("\ud800"), ValueError()
    first.__cause__, second.__cause__ = second, first
    assert classify(first, NOW) == Fault(type="ValueError", message="\\ud800")
    deep = TimeoutError()
    for _ in range(3000):
        deep = ExceptionGroup("deep", [deep])
    assert classify(deep, NOW).may_have_landed
