"""`redact`: what is hidden, what is left alone, and that it is hidden everywhere."""

import json
import random

import pytest
from loguru import logger

from policyloop import Engine, PolicyError, Tool, ToolError
from policyloop.policy import loads
from policyloop.testing import call
from tests.support.runs import Driver, decided, engine_for, rule, said

SECRET = "k9/Zq+81xYw&Lm3p"
CARD = "4111111111111111"
ALL = ["credentials", "email", "card", "iban", "phone", "ssn"]
MARK = "[redacted]"


def redacting(kinds, more=""):
    return f"{more}\ntools.read.effect = 'read'\n" + ("" if kinds is None else f"tools.read.redact = {kinds!r}\n")


def shown(result, kinds=None, more=""):
    """What the model gets of a result."""
    run = Driver()
    run([call("read"), "Done."], [Tool(lambda: result, "read")], redacting(kinds, more))
    return run.requests[-1]["messages"][-1]["content"][0]["content"]


def cases(table):
    return pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind, texts in table.items() for text in texts])


# What is to be hidden stands between « and ».
HIDDEN = {
    "email": [
        "Write to «bob@example.com».",
        "Bob <«bob.o+tag@mail.example.co.uk»>, '«o'neil@example.ie»'",
        "mailto:«BOB@EXAMPLE.COM»?subject=x",
        "/users?email=«bob%40example.com»&page=2",
        "«josé@exämple.de», 请联系«li@example.cn»获取",
    ],
    "card": [
        "Paid with «4111111111111111».",
        "«4111 1111 1111 1111» 123 12/29",
        "2026 «5555-5555-5555-4444»",
        "amex «3782 822463 10005», «378282246310005»",
        "7,«6011111111111117»,12.50",
        "«4242\u00a04242\u00a04242\u00a04242»",
        "The card for the order: «4111111111111111»",
    ],
    "iban": [
        "IBAN «DE89370400440532013000».",
        "«DE89 3704 0044 0532 0130 00» BIC COBADEFF",
        "to «gb82 west 1234 5698 7654 32» and «NO9386011117947» today",
    ],
    "phone": [
        "Call «+1 415 555 2671» or «+14155552671».",
        "«+44 (0)20 7946 0958», «+49 30 901820»",
        "«(415) 555-2671», «415-555-2671», «415.555.2671», «1-800-555-0199»",
        "«020 7946 0958»; «06 12 34 56 78»; «(02) 9876 5432»",
        "Tel: «4155552671», phone_number=«555-0100»",
        "(«+1 415 555 2671») 2027",
    ],
    "ssn": ["«078-05-1120», «536 90 4399».", "SSN: «536904399»"],
    "credentials": ["password=«hunter22»", "é «sk-ant-api03-abcdefghij» é", "postgres://app:«p4ssw0rd»@db/x"],
}
KEPT = {
    "email": ["@pytest.fixture", "react@18.2.0", "logo@2x.png", "git@github.com:a/b.git", "root@localhost", "a @ b.T"],
    "card": [
        "order 4111111111111112",
        "order 1234567812345670",  # it passes the checksum, and no issuer has it
        "order_id: 4111111111111111, ORD-4111111111111111",
        "at 1735689600004 ms",
        "0.4111111111111111 and 4111111111111111.25",
        "a4111111111111111f 41111111111111110000",
    ],
    "iban": ["DE89370400440532013001", "XX89370400440532013000", "de89370400440532013000ab12cd34ef56ab12cd"],
    "phone": [
        "2027-01-02 10:30:00 +01:00, 01.02.2027 10:30, 01/02/2027 09:15",
        "order 4155552671 at 1735689600",
        "192.168.100.200, 010.020.030.040, v1.415.555.2671",
        "+1500.00, +49301234.50, +12345",
        "ZIP 02134-1234, ISBN 978-0-306-40615-7",
        "4111 1111 1111 1111, 536-90-4399",
    ],
    "ssn": ["000-12-3456, 666-12-3456, 123-00-4567", "order 536904399", "1-536-90-4399, 536-90-4399-2", "415-555-2671"],
    "credentials": ['{"next_page_token": "abc123def456ghi", "max_tokens": 1024}'],
}


@cases(HIDDEN)
def test_each_kind_is_hidden(kind, text):
    given = text.replace("«", "").replace("»", "")
    parts = text.replace("»", "«").split("«")
    expected = MARK.join(parts[::2])
    assert shown(given, [kind]) == expected
    assert json.loads(shown(json.dumps({"a": f"x\n{given}\n"}), [kind])) == {"a": f"x\n{expected}\n"}
    assert shown(given) == given


@cases(KEPT)
def test_what_only_looks_like_it_is_kept(kind, text):
    assert shown(text, [kind]) == text
    assert shown(json.dumps([f"x\n{text}"]), [kind]) == json.dumps([f"x\n{text}"])


def test_json_stays_json():
    record = {"card": int(CARD), "password": 123456789, "phone": "4155552671", "n": 7, "ok": True}
    result = {"inner": json.dumps(record), **record}
    expected = {"card": MARK, "password": MARK, "phone": MARK, "n": 7, "ok": True}
    got = json.loads(shown(result, ALL))
    assert (json.loads(got.pop("inner")), got) == (expected, expected)
    lines = shown(f"{json.dumps(record)}\n{json.dumps(record)}\n", ALL).splitlines()
    assert list(map(json.loads, lines)) == [expected, expected]


def test_json_stays_json_whatever_a_pattern_matches():
    chance = random.Random(12)
    pieces = ["a", "é", "😀", '"', "\\", "\n", "n", "u", "0", " ", ":", "{", "bob@example.com"]

    def value(depth):
        text = "".join(chance.choices(pieces, k=chance.randrange(6)))
        if not depth:
            return chance.choice([text, text, 10, -0.5e20, None])
        inner = {text: value(depth - 1), "list": [value(depth - 1)]}
        return chance.choice([inner, json.dumps(inner, ensure_ascii=chance.random() < 0.5)])

    for pattern in (r"a.*", r"\\\\", r"n.", r"\\\\u.", r"0+", r'":', r"[^a]{3}", r"e.{9}"):
        for _ in range(8):
            text = shown(json.dumps([value(3)]), ["own", "email"], f"redact.named.own = '{pattern}'")
            assert isinstance(json.loads(text), list)
            assert "bob@example.com" not in text


@pytest.mark.parametrize(
    "spelt",
    [
        SECRET,
        SECRET.replace("/", "\\/"),
        SECRET.replace("+", "\\u002B").replace("&", "\\u0026"),
        SECRET.replace("/", "\\\\\\/"),
        "".join(f"\\u{ord(char):04x}" for char in SECRET),
        "k9%2FZq%2B81xYw%26Lm3p",
    ],
)
@pytest.mark.parametrize("kinds", [None, ["email"]])
def test_a_secret_of_the_environment_is_hidden_by_default_however_it_is_escaped(spelt, kinds, monkeypatch):
    monkeypatch.setenv("VENDOR_API_KEY", SECRET)
    assert shown(f'{{"a": "is\\n{spelt}."}}', kinds) == f'{{"a": "is\\n{MARK}."}}'
    assert shown(spelt, []) == spelt


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DB_PASSWORD", "orders"),
        ("DB_PASSWORD", "Warehouse"),
        ("DB_PASSWORD", "acme-shop"),
        ("AUTH", "oauth2"),
        ("PIN_TOKEN", "20270102"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/Users/Ada/key.json"),
    ],
)
def test_a_secret_that_is_ordinary_text_is_hidden_only_where_it_stands_as_one(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    healthy = f"import {value}\nSELECT * FROM {value}; name: {value}"
    assert shown(healthy) == healthy
    assert shown(f"{name}={value}\n") == f"{name}={MARK}\n"


def test_the_default_leaves_public_keys_and_the_shapes_of_credentials(monkeypatch):
    monkeypatch.setenv("STRIPE_PUBLISHABLE_KEY", "pk_live_51Habc123def456")
    source = 'Stripe("pk_live_51Habc123def456"); password = "example1"; token = get_token()'
    assert shown(source) == source


def test_patterns_and_named_kinds():
    more = "redact = { patterns = ['acct-\\d+'], named = { badge = 'B-\\d{4}' } }"
    assert shown("é acct-12 B-1234", ["credentials"], more) == f"é {MARK} B-1234"
    assert shown("é acct-12 B-1234", ["badge"], more) == f"é acct-12 {MARK}"


def test_documents_and_search_results_are_read():
    def blocks(address):
        text = {"type": "text", "text": address}
        return [
            [{"type": "search_result", "source": f"mailto:{address}", "title": address, "content": [text]}],
            [
                text,
                {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": address}},
                {"type": "document", "source": {"type": "content", "content": [text]}, "context": address},
            ],
        ]

    assert [shown(each, ["email"]) for each in blocks("bob@example.com")] == blocks(MARK)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tools.a.redact = ['email', 'crad']", ["2:28", "unknown-redaction", "did you mean `card`"]),
        ("redact.named.email = 'x'", ["is a built-in kind"]),
    ],
)
def test_a_kind_must_exist(text, words):
    with pytest.raises(PolicyError) as caught:
        loads(f"version = 1\n{text}")
    assert [word for word in words if word not in str(caught.value)] == []


def fails():
    raise ToolError(f"No account for bob@example.com, {SECRET}", hint="Try bob@example.com later.")


@pytest.mark.parametrize(
    ("read", "more"),
    [
        (lambda: f"bob@example.com {SECRET}", ""),
        (lambda: f"{'x ' * 47}bob@example.com {SECRET}{' x' * 500}", "tools.read.max_result_chars = 240\n"),
        (lambda: f"bob@example.com {SECRET}", "tools.read.failed_when = 'true'\n"),
        (lambda: {}["bob@example.com"], ""),
        (fails, ""),
    ],
)
def test_nothing_hidden_is_sent_stored_or_logged(read, more, tmp_path, monkeypatch, surface):
    monkeypatch.setenv("VENDOR_API_KEY", SECRET)
    policy = redacting(["email"], more) + "recovery.checkpoints = true\nhints.quote = 'It said {{ result.text }}'\n"
    policy += rule("tool_result", "warn", hint="quote") + rule("turn", "trip", "run.turn == 2", id="stop")
    logged = []
    logger.enable("policyloop")
    sink = logger.add(logged.append, serialize=True)
    try:
        with engine_for(policy, store=tmp_path / "store.db") as engine:
            outcome = surface([call("read"), call("read")], [Tool(read, "read")], engine=engine)
            stored = b"".join(path.read_bytes() for path in tmp_path.glob("store.db*")).decode("latin-1")
    finally:
        logger.remove(sink)
        logger.disable("policyloop")
    assert logged and outcome.dead_letter_id in stored and MARK in said(outcome)[0]
    everything = repr([surface.requests, surface.events, outcome.state, outcome.failed_calls, logged, stored])
    assert "bob@" not in everything and SECRET not in everything


class Files:
    def __init__(self, text):
        self.text = text
        self.tools = [self.read_file, self.write_file]

    def read_file(self):
        return self.text

    def write_file(self, text: str):
        self.text = text


def test_a_file_that_is_written_back_keeps_its_secret(surface, monkeypatch):
    monkeypatch.setenv("VENDOR_API_KEY", SECRET)
    files = Files(f"KEY={SECRET}\nDEBUG=0")
    back = call("write_file", {"text": f"KEY={MARK}\nDEBUG=1"})
    first = surface([call("read_file"), back, "I cannot."], files.tools)
    again = [{"role": "user", "content": "Try again."}]
    second = surface([back, "No."], files.tools, previous=json.loads(json.dumps(first.state)), messages=again)
    assert files.text == f"KEY={SECRET}\nDEBUG=0"
    assert decided(first)[0] == decided(second)[0] == ("feedback", "engine.redacted_input")


def test_the_mark_may_be_written_if_it_hides_nothing_or_the_user_asks_for_it(monkeypatch):
    monkeypatch.setenv("VENDOR_API_KEY", SECRET)
    script = [call("read_file"), call("write_file", {"text": f"{MARK}!"}), "Done."]
    for text, prompt in ((MARK, "Edit it."), (SECRET, f"Put {MARK} in place of the key.")):
        files = Files(text)
        Driver()(script, files.tools, engine=Engine(), messages=[{"role": "user", "content": prompt}])
        assert files.text == f"{MARK}!"


def test_a_tools_own_list_adds_to_that_of_a_wider_glob(monkeypatch):
    monkeypatch.setenv("VENDOR_API_KEY", SECRET)
    result, wider = f"{CARD}, bob@example.com, {SECRET}", "tools.'*'.redact = ['card']"
    assert shown(result, ["email"], wider) == f"{MARK}, {MARK}, {MARK}"
    assert shown(result, [], wider) == result
