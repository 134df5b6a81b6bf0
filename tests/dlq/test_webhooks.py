"""Webhooks and notices of pauses. The receiver checks each request with the Standard Webhooks project's library."""

import ipaddress
import json
import logging
import ssl
import threading
from base64 import b64encode
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from standardwebhooks import Webhook, WebhookVerificationError

from policyloop import Engine, PolicyError
from policyloop.cli import main
from policyloop.dlq import check
from policyloop.store import delivery, triage
from policyloop.testing import api_error, call
from tests.dlq.letters import awkward_letter, eventually, make_letter
from tests.support.runs import Driver, Shop, engine_for, rule

SECRET = "whsec_" + b64encode(b"\xfb\xff a key of thirty-two bytes ...").decode()
OTHER = "whsec_" + b64encode(b"another key, of as many bytes ..").decode()
ASK = rule("tool_call", "ask", id="large", tools=["charge"], reason="Large: it needs a person.")
PRIVATE = "PRIVATE"


class Receiver(ThreadingHTTPServer):
    def __init__(self, tls=None):
        self.requests, self.statuses = [], []  # it answers with each status in turn, and then with 204

        class Handler(BaseHTTPRequestHandler):
            def do_POST(handler):
                body = handler.rfile.read(int(handler.headers.get("content-length", 0)))
                self.requests.append((handler.path, {k.lower(): v for k, v in handler.headers.items()}, body))
                handler.send_response(self.statuses.pop(0) if self.statuses else 204, SECRET)
                handler.send_header("location", "/elsewhere")
                handler.end_headers()

            do_GET = do_POST

            def log_message(*arguments):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/hook"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def verified(self, count=1, secret=SECRET):
        eventually(lambda: len(self.requests) >= count)
        return [Webhook(secret).verify(body, headers) for _, headers, body in self.requests]


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    monkeypatch.setattr(delivery, "POLL", 0.04)
    with Receiver() as receiver:
        yield receiver


def target(url, name="default", secret="${HOOK_SECRET}", pauses=False):
    signed = f"secret = '{secret}'\n" if secret else ""
    return f"[dlq.{name}]\nurl = '{url}'\n{signed}pauses = {str(pauses).lower()}\n"


def trip(policy, **options):
    script = [[PRIVATE, call("lookup", {"key": PRIVATE})], api_error(402, message=PRIVATE)]
    messages = [{"role": "user", "content": PRIVATE}]
    return Driver()(script, Shop(KeyError(PRIVATE)).tools, policy, messages=messages, system=PRIVATE, **options)


def pause(policy, shop=None, **options):
    return Driver()([call("charge", {"amount": 900, "note": PRIVATE})], (shop or Shop()).tools, policy, **options)


def delivery_error(store):
    return eventually(lambda: triage.find(store, triage.Filter())[0].delivery_error)


def test_a_letter_is_announced_signed_and_without_its_conversation(hook, store):
    outcome = trip("[context]\ntenant = ''\n" + target(hook.url), context={"tenant": "Ærø 🧾"})
    [notice] = hook.verified()
    assert notice["type"] == "letter.created"
    assert datetime.fromisoformat(notice["timestamp"]).timestamp() == pytest.approx(outcome.state["created_at"], abs=1)
    expected = {"id": outcome.dead_letter_id, "rule": "model.request_failed", "reason": "The model request failed"}
    assert notice["data"].items() >= (expected | {"context": {"tenant": "Ærø 🧾"}, "in_store": True}).items()
    assert PRIVATE not in json.dumps(notice)
    assert PRIVATE in json.dumps(store.get(notice["data"]["id"]))
    with pytest.raises(WebhookVerificationError):
        hook.verified(secret=OTHER)


def test_a_rule_that_cannot_be_evaluated_quotes_no_value(hook):
    outcome = trip(rule("turn", "trip", "int(run.prompt) > 0") + target(hook.url))
    assert PRIVATE in outcome.reason
    assert PRIVATE not in json.dumps(hook.verified())


def test_a_huge_and_awkward_letter_has_a_short_notice(hook, local):
    letter = awkward_letter(2_000_000) | {"context": {"profile": "x" * 100_000}}
    local.put(letter, f"{hook.url}#secret={SECRET}")
    assert hook.verified()[0]["data"]["rule"] == letter["rule"]
    assert len(hook.requests[0][2]) < 2000


def test_while_a_secret_is_replaced_either_verifies(hook, monkeypatch):
    monkeypatch.setenv("NEXT_SECRET", f"{OTHER.rstrip('=')}\r\n")
    trip(target(hook.url, secret="${HOOK_SECRET} ${NEXT_SECRET}"))
    assert hook.verified() == hook.verified(secret=OTHER)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308, 401, 429, 500])
def test_only_a_2xx_delivers_and_no_redirect_is_followed(hook, local, status):
    hook.statuses = [status]
    trip(target(hook.url))
    first, second = hook.verified(2)
    eventually(lambda: not triage.undelivered(local))
    assert first == second
    assert [path for path, _, _ in hook.requests] == ["/hook", "/hook"]
    assert len({headers["webhook-id"] for _, headers, _ in hook.requests}) == 1


def test_a_later_state_of_a_letter_is_another_message(hook, local):
    letter = make_letter()
    for age in (0, 1):
        local.lease(60).finish(letter | {"created_at": letter["created_at"] + age}, f"{hook.url}#secret={SECRET}")
        hook.verified(age + 1)
    assert len({headers["webhook-id"] for _, headers, _ in hook.requests}) == 2


@pytest.mark.parametrize("is_written_out", [False, True])
def test_no_secret_is_stored_or_shown(hook, local, dlq, monkeypatch, caplog, is_written_out):
    caplog.set_level(logging.DEBUG)
    url = hook.url.replace("//", "//ops:hunter2@") + "?token=hunter3"
    monkeypatch.setenv("HOOK_URL", url)
    hook.statuses = [500] * 10_000
    engine = engine_for(target(url, secret=SECRET) if is_written_out else target("${HOOK_URL}"))
    letter_id = trip("", engine=engine).dead_letter_id
    assert "it answered 500" in delivery_error(local)
    engine.close()
    seen = [dlq("flush", code=1), dlq("show", letter_id), dlq("export"), dlq("report", "-o", "-")]
    text = "".join(each.output for each in seen) + caplog.text + local.database.file.read_bytes().decode("latin-1")
    text += str(local.database.read("SELECT * FROM policyloop_letters"))
    assert not [secret for secret in (SECRET[6:20], "hunter2", "hunter3") if secret in text]

    hook.statuses = []
    assert dlq.json("flush", *(["--url", f"{url}#secret={SECRET}"] if is_written_out else []))["delivered"] == 1
    path, headers, _ = hook.requests[-1]
    assert (path, headers["authorization"]) == ("/hook?token=hunter3", f"Basic {b64encode(b'ops:hunter2').decode()}")
    hook.verified()


def test_with_no_store_a_person_hears_but_the_letter_does_not_count_as_kept(hook, tmp_path):
    (tmp_path / "state").touch()
    with pytest.warns(RuntimeWarning, match="the store failed"):
        outcome = trip(target(hook.url))
    assert hook.verified()[0]["data"]["in_store"] is False
    assert outcome.dead_letter_id is None
    assert "a webhook is sent no conversation" in outcome.dead_letter_error


def test_https_needs_a_certificate_that_is_trusted(hook, local, dlq, tmp_path, monkeypatch):
    key, now, pem = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC), tmp_path / "hook.pem"
    name = x509.Name.from_rfc4514_string("CN=hook")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = builder.add_extension(hosts, critical=False).sign(key, hashes.SHA256())
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    pem.write_bytes(certificate.public_bytes(serialization.Encoding.PEM) + private)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    monkeypatch.setattr(local, "deliver_to", lambda url: None)
    with Receiver(tls) as secure:
        local.put(make_letter(), secure.url + "#secret=${HOOK_SECRET}")
        assert "certificate" in dlq("flush", code=1).output
        assert not secure.requests
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        dlq("flush")
        assert len(secure.verified()) == 1


def test_a_pause_is_announced_only_to_the_target_that_asks(hook, store):
    shop = Shop()
    with Receiver() as other, engine_for(ASK + target(other.url) + target(hook.url, "oncall", pauses=True)) as engine:
        paused = pause("", shop, engine=engine)
        [notice] = hook.verified()
        data, [question] = notice["data"], paused.pending
        assert (notice["type"], data["id"], data["reason"]) == ("run.paused", paused.state["id"], question.reason)
        assert [(each["id"], each["tool"]) for each in data["calls"]] == [(question.id, "charge")]
        assert PRIVATE not in json.dumps(notice)
        assert (paused.dead_letter_id, paused.dead_letter) == (None, None)
        for copy in (notice, data):
            with pytest.raises(ValueError, match="only a notice"):
                Driver().resume(copy, [], shop.tools, engine=engine, approvals={question.id: True}, adopt=True)
        Driver().resume(data["id"], ["Done."], shop.tools, engine=engine, approvals={question.id: True})
    assert (shop.charges, other.requests, len(hook.requests)) == ([900], [], 1)


def test_a_pause_goes_nowhere_unasked(hook, local):
    with engine_for(ASK + target(hook.url)) as engine:
        pause("", engine=engine)
    assert (hook.requests, triage.undelivered(local)) == ([], {})


def test_a_pause_that_was_dealt_with_is_not_announced_late(hook, local, dlq):
    hook.statuses = [503] * 10_000
    with engine_for(ASK + target(hook.url, pauses=True)) as engine:
        resolved, approved, waiting = (pause("", engine=engine).state["id"] for _ in range(3))
    dlq("resolve", resolved)
    dlq("approve", approved)
    hook.statuses, hook.requests = [], []
    assert dlq.json("flush")["waiting"] == 0
    assert [notice["data"]["id"] for notice in hook.verified()] == [waiting]


@pytest.mark.parametrize("kind", ["rabbitmq", "sqs"])
def test_a_queue_gets_a_notice_of_a_pause_and_never_its_state(make_target, request, kind):
    url = make_target(kind).url
    with engine_for(ASK + target(url, secret="", pauses=True)) as engine:
        paused = pause("", engine=engine)
        [(message_id, body)] = eventually(lambda: request.getfixturevalue(kind).take(url))
    notice = json.loads(body)
    assert message_id == notice["data"]["id"] == paused.state["id"]
    assert PRIVATE not in json.dumps(notice)
    with pytest.raises(ValueError, match="only a notice"):
        check(notice)


def test_a_database_never_gets_a_pause(local, make_target):
    database = make_target("sqlite")
    local.put(make_letter(status="paused"), database.url)
    assert "tells nobody" in delivery_error(local)
    assert database.arrived() == {}


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (target("https://hooks.example.com/x", secret=""), "a webhook, with a `secret`"),
        (target("https://hooks.example.com/x", secret="hunter2!hunter2!"), "whsec_ and then base64"),
        (target("https://hooks.example.com/x", secret="whsec_hunter2hunter2hunter"), "24 bytes or more"),
        (target("http://hooks.example.com/x"), "must be https:"),
        (target("https://hooks.example.com/a b"), "percent-encode"),
        (target("https://hooks.example.com:port/x"), "Port could not"),
        (target("https:///x"), "https://HOST/PATH"),
        (target("https://sqs.eu-west-1.amazonaws.com/123/letters"), "takes no `secret`"),
        (target("sqlite:copies.db"), "only a webhook takes"),
        (target("sqlite:copies.db", secret="", pauses=True), "tells nobody"),
        (target("amqp://a/", "a", "", True) + target("amqp://b/", "b", "", True), "already go to `a`"),
    ],
)
def test_a_target_that_can_never_work_stops_the_engine_and_lint(hook, tmp_path, policy, cause):
    path = tmp_path / "policy.toml"
    path.write_text(policy)
    with pytest.raises(PolicyError, match=cause) as caught:
        Engine.from_file(path)
    linted = CliRunner().invoke(main, ["lint", str(path)])
    assert (linted.exit_code, cause in linted.output) == (1, True)
    assert "hunter2" not in str(caught.value) + linted.output


def test_lint_needs_no_secret_and_an_engine_does(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text("version = 1\n" + target("https://hooks.example.com/123/letters", "oncall", pauses=True))
    linted = CliRunner().invoke(main, ["lint", "--strict", str(path)])
    assert linted.exit_code == 0, linted.output
    with pytest.raises(PolicyError, match="HOOK_SECRET is not set"):
        Engine.from_file(path)
