import json
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policyloop.checks.credentials import REDACTED
from policyloop.checks.scrub import Scrubber, find_credential, secret_values

scrub = Scrubber().text
RANDOM = "q7Zp2Lw9Xc4Vb8Nm1Kd5Hs3Jf6Gt0Ry2Ue7A"
PEM = "-----BEGIN RSA " + f"PRIVATE KEY-----\n{RANDOM}\n{RANDOM}=="

# The credential stands where the § is.
LEAKS = [
    *(
        ("key § was refused", prefix + RANDOM)
        for prefix in ("sk-ant-api03-", "sk-", "sk_live_", "ghp_", "xoxb-", "AIza")
    ),
    ("as\n§.", "AKIA" + "A2B3C4D5E6F7G8H9"),
    ("got § back", f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{RANDOM}"),
    ("bad key: § (RSA)", PEM + "\n-----END RSA PRIVATE KEY-----"),
    ("cut short: §...", PEM),
    ("Authorization: Bearer §\nAccept: */*", "abc"),
    ("Proxy-Authorization: Basic §", "dXNlcjpwYXNz"),
    ("authorization: §", f"AWS4-HMAC-SHA256 Credential=a/b, Signature={RANDOM}"),
    ("sent Bearer § today", RANDOM),
    ("Cookie: §\nHost: a", "sid=abc; theme=dark"),
    ("{'Set-Cookie': '§', 'Age': '3'}", "sid=abc; Path=/"),
    ("[(b'x-api-key', b'§'), (b'accept', b'json')]", "abc123"),
    ("postgresql://app:§@db:5432/shop", "p@ss:w#rd"),
    ("redis://:§@cache", "hunter2"),
    ("https://§@git.example.com/a.git", RANDOM),
    ("https://a.example/f?X-Amz-Signature=§&X-Amz-Expires=60", RANDOM),
    ("https://a.example/f?sv=1&sig=§", "abc%2Bdef%3D"),
    ("for url: https://a.example/?key=§&q=1", RANDOM),
    ("for url 'https://a.example/?access_token=§'", "abc"),
    ("https://hooks.slack.com/services/§", f"T01/B02/{RANDOM}"),
    ("host=db password=§ user=app", "swordfish"),
    ("Server=db;Pwd=§;Uid=app", "hunter2"),
    ("AccountKey=§;Suffix=a", RANDOM + "=="),
    ("export DB_PASS=§", "hunter2"),
    ("AWS_SECRET_ACCESS_KEY = §", "a/b+c1"),
    ("password: §\nuser: app", "swordfish"),
    ("token: § has expired", "abc123def"),
    ("Incorrect API key: §.", "abc123"),
    ("Incorrect API key provided: §.", RANDOM),
    ("login --password § --verbose", "hunter2"),
    ("Command '['login', '--token', '§']' failed", "hunter2"),
    ("curl -u app:§ localhost", "hunter2"),
    ('{"clientSecret": "§", "id": 7}', "two words"),
    ('{"password":§,"id":7}', "123456"),
    ("Config(api_key='§', retries=3)", "abc"),
    ("Config(token=§)", "abc123"),
    ("{ refreshToken: '§', id: 7 }", "swordfish"),
    ("{ token: '§', id: 7 }", "swordfish"),
    ("{'tokens': {'access': '§', 'type': 'bearer'}}", RANDOM),
    ("auth=('app', '§')", "hunter2"),
    ("<Password>§</Password>", "hunter2"),
    ("é😀 \ud800 secret=§ é", "pä\udfffss"),
    ("password=§", "hunter2[x]!"),
    ("password=§ user=app", "{hunter2"),
    ("Illegal header value b'§\\n'", RANDOM),
    ("in header value: '§\\r\\n'", f"Token {RANDOM}"),
    ("sent Basic § today", "Ym9iOmh1bnRlcjI="),
    ("https://§:@api.example.com/", RANDOM[:14]),
    ("app:§@tcp(db:3306)/shop", "hunter2"),
    ("https://node.example/v3/§ failed", RANDOM[:32]),
    ("https://shop.example/orders?consumer_key=§&page=2", "abc123"),
    ("https://a.example/?q=1&appid=§", RANDOM),
    ("https://a.example/?partnerKey=§", RANDOM),
    ("X-Acme-Key: §\nHost: a", RANDOM),
    ("ACME_KEY=§ ./pay", RANDOM),
    ("Invalid API key §.", RANDOM),
    ("the token '§' has expired", RANDOM),
    ("Command '['curl', '-sS', '-u', 'bob:§', 'https://a.example']' failed", "hunter2"),
    ("curl -H 'Accept: */*' " + "-d a=b " * 20 + "-su bob:§", "hunter2"),
    ("curl 'localhost/?a=1&b=2' \\\n  -u bob:§", "hunter2"),
    ("curl --user=bob:§ localhost", "hunter2"),
    ("curl -u §: localhost", RANDOM),
    ("Command '['/bin/false', '-u', 'bob:§']' failed", RANDOM),
    ("Command '['/bin/false', '-p§']' failed", RANDOM),
    ("Command '['mysql', '-uroot', '-p§', 'shop']' failed", "hunter2"),
    ("mysqldump -u root -p'§' shop", "hunter2"),
    ("sshpass -p § ssh -p 22 host", "hunter2"),
    ("['docker', 'login', '-u', 'bob', '-p', '§']", "hunter2"),
    ("redis-cli -h cache -a § ping", "hunter2"),
    ("sqlcmd -U sa -P § -Q x", "hunter2"),
    ("sqlplus app/§@db", "hunter2"),
    ("[SQL: INSERT INTO t VALUES (?, ?)]\n[parameters: §]\n(Background on this error", "('bob', 'hunter2')"),
    ("DETAIL:  Failing row contains (§).", "bob, hunter2"),
    ("DETAIL:  Key (api_key)=(§) already exists.", "hunter2"),
    ("password\n  Too short [type=too_short, input_value='§', input_type=str]", "hunter2"),
]


@pytest.mark.parametrize(("template", "secret"), LEAKS, ids=lambda text: ascii(text)[:30])
def test_a_credential_is_hidden_and_nothing_else(template, secret):
    text, clean = template.replace("§", secret), template.replace("§", REDACTED)
    assert scrub(text) == scrub(clean) == clean
    assert text[slice(*find_credential(text))] == secret
    assert find_credential(clean) is None


@pytest.mark.parametrize("escape", [json.dumps, repr, lambda text: json.dumps(json.dumps(text))])
@pytest.mark.parametrize(("template", "secret"), [leak for leak in LEAKS if leak[1].isascii()])
def test_escaping_hides_nothing_from_the_scrubber(template, secret, escape):
    assert secret[-6:] not in scrub(escape(template.replace("§", secret)))


def test_a_quote_inside_a_value():
    text = json.dumps({"password": 'ab"cd\\', "user": "app"})
    assert json.loads(scrub(text)) == {"password": REDACTED, "user": "app"}
    assert json.loads(json.loads(scrub(json.dumps(text)))) == {"password": REDACTED, "user": "app"}


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens: 100, input_tokens=5, token_count=12",
        "invalid token: expected X",
        "Unexpected token: '}' at 3",
        "unexpected token: 'while'",
        "missing api_key: provide one in the settings",
        "password: required",
        "password authentication failed for user app",
        "Bearer token is missing; Authorization: required",
        "550e8400-e29b-41d4-a716-446655440999 toolu_014GCYfojaMqnKdSP6tKLhLm",
        "commit da39a3ee5e6b4b0d3255bfef95601890afd80709",
        "task-0123456789abcdefghijklmnop disk-usage sk-learn",
        '{"key": "a1b2c3", "sort_key": "b2", "idempotency_key": "c3", "nextPageToken": "a1b2c3d4", "password": null}',
        '{"required": ["password", "username"], "author": "Ada", "token_type": "bearer"}',
        "{'password': ['This field is required.']}",
        "https://example.com:8080/a@b ssh://git@example.com:22/a https://example.com:443?to=a@b.example",
        "PWD=/home/app PASS: test_login bypass=1",
        "postgresql://app:${DB_PASSWORD}@db password=$PASSWORD token=<your token> secret={{ secret }}",
        "if token == other: pass",
        "/app/auth:12: error",
        "mkdir -p build2/x86 && ssh -p 2222 host; gcc -pthread -pedantic-errors; docker run -u 1000:1000 -p 80:80 app",
        "mysql -u root -p shop; mysql -P3306 --port=3306; curl -a http://a.example:8080/ && sort -u a:b",
        f"https://a.example/v1/orders/{RANDOM[:32]}?sort_key={RANDOM}&idempotency_key={RANDOM}&key=created_at",
        f"X-Idempotency-Key: {RANDOM} SORT_KEY=created_at",
        "Basic authentication failed; Basic information; the token endpoint; password confirmation_required",
        "cannot read secret /run/secrets/db2password or token tests/oauth2client.json",
        "DETAIL:  Key (email)=(bob@example.com) already exists.",
        "count\n  Not a number [type=int_parsing, input_value='many', input_type=str]",
    ],
)
def test_ordinary_text_stays(text):
    assert scrub(text) == text
    assert find_credential(text) is None


def test_real_tool_results_lose_only_their_one_secret(shared_data):
    runs = map(json.loads, (shared_data / "transcripts.jsonl").read_bytes().splitlines())
    blocks = (block for run in runs for message in run["messages"] for block in message["content"])
    results = [block["content"] for block in blocks if block["type"] == "tool_result"]
    assert len(results) > 3000
    changed = [(before, after) for before in results if (after := scrub(before)) != before]
    assert changed and all(after.replace(REDACTED, "s3cret123") == before for before, after in changed)


def test_known_secrets_in_any_spelling():
    secret = 'p/ä "ss'
    scrubber = Scrubber([secret, "", "abcdef", "defghi"])
    for spelling in (secret, quote(secret, safe=""), json.dumps(secret)[1:-1], "abcdefghi"):
        assert scrubber.text(f"a {spelling} z") == f"a {REDACTED} z"


def test_a_policys_patterns(capfd):
    assert Scrubber([], [r"\d{3}-\d\d", "(?i)É+", "x*"]).text("\ud800 123-45 éé") == f"\ud800 {REDACTED} {REDACTED}"
    with pytest.raises(ValueError, match="not a valid RE2 pattern"):
        Scrubber([], ["(?<=a)b"])
    assert capfd.readouterr().err == ""


PIECES = ["password", "token", "Bearer ", "Cookie: ", "=", ": ", '"', "'", "\\", " ", "\n", "[", "]", "://", "@", "é"]


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.lists(st.sampled_from([*PIECES, "\ud800", "abc123", "ghp_" + RANDOM, REDACTED]), max_size=14).map("".join))
def test_scrubbing_twice_changes_nothing(text):
    for scrubber in (Scrubber(), Scrubber(["redact"], ["c1|ed"])):
        assert scrubber.text(scrubber.text(text)) == scrubber.text(text)


def test_a_value_is_scrubbed_as_a_copy():
    value = {"apiKey": 7, "max_tokens": 9, "has_password": True, "rows": [{"auth": {"a": "b"}, "url": "a://b:c@d"}]}
    before = json.dumps(value)
    rows = [{"auth": REDACTED, "url": f"a://b:{REDACTED}@d"}]
    assert Scrubber().value(value) == value | {"apiKey": REDACTED, "rows": rows}
    assert json.dumps(value) == before
    value["rows"] = value
    assert "nested too deeply" in json.dumps(Scrubber().value(value))


def test_a_command_that_is_a_list():
    words = ["curl", "-u", "bob:hunter2", "--token", "abc123", "-d", 'é "a"\n']
    assert Scrubber().value(words) == ["curl", "-u", f"bob:{REDACTED}", "--token", REDACTED, *words[-2:]]


def test_secret_values():
    secrets = {"ANTHROPIC_API_KEY": "abcdefgh", "PGPASSWORD": "swordfish", "STRIPE_KEY": RANDOM, "MQ_PASS": "hunter2"}
    others = {
        "PWD": "/home/App",
        "SSH_AUTH_SOCK": "/tmp/ssh-a1B2c3D4e5/agent.1",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/gcp/key.json",
        "TOKENIZERS_PARALLELISM": "disabled",
        "MAX_TOKENS": "10000000",
        "SORT_KEY": "created_at",
        "POSTGRES_PASSWORD": "postgres",
        "API_TOKEN": "test",
        "TOKEN_URL": "https://login.example.com/oauth2/token",
        "BROKER": "amqp://guest:guest@mq",
    }
    environ = secrets | others | {"DATABASE_URL": "postgresql://app:p%40ssw0rd@db/shop"}
    assert secret_values(environ) == [*secrets.values(), "p%40ssw0rd", "p@ssw0rd"]
