"""`Engine.from_settings`: a deployment names its policy, baseline and store without code."""

import json
import os
import typing
from pathlib import Path

import pydantic
import pytest
from click.testing import CliRunner

from policyloop import Engine, PolicyError, StoreError
from policyloop.cli import main
from policyloop.settings import read_settings
from policyloop.testing import VirtualClock, api_error, call
from tests.support.proxy import wait_until
from tests.support.runs import Driver, Shop, decided, rule

SETTINGS = {"POLICY": "team.toml", "STORE": "shop.db", "BASELINE": "org.toml", "SHADOW": "next.toml"}
LINES = "".join(f"POLICYLOOP_{name}={value}\n" for name, value in SETTINGS.items())


@pytest.fixture(autouse=True)
def deployment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("POLICYLOOP_ENV_FILE")
    monkeypatch.setenv("POLICYLOOP_SECRETS_DIR", "secrets")
    monkeypatch.setenv("POLICYLOOP_STORE", "")  # a command sets it, and this has it put back
    Path("secrets").mkdir()
    Path("team.toml").write_text("version = 1\n")
    Path("org.toml").write_text(rule("tool_call", "feedback", id="org", tools=["charge"]))
    Path("next.toml").write_text(rule("tool_call", "feedback", id="next", tools=["lookup"]))


def assert_all_hold():
    with Engine.from_settings(clock=VirtualClock()) as engine:
        script = [call("charge", {"amount": 5}), call("lookup", {"key": "a"}), "Done."]
        outcome = Driver()(script, Shop().tools, engine=engine)
    assert (engine.policy.name, engine.store.database.file) == ("team", Path("shop.db").absolute())
    assert ("feedback", "org") in decided(outcome)
    assert [decision.rule for decision in outcome.shadow_decisions] == ["next"]


def test_from_the_environment(monkeypatch):
    for name, value in SETTINGS.items():
        monkeypatch.setenv(f"POLICYLOOP_{name}", f" {value}\n")
    monkeypatch.setenv("POLICYLOOP_WATCH", " ")
    for name in ("PORT", "SERVICE_HOST", "STORE_PORT", "STORE_SERVICE_HOST"):  # Kubernetes sets these
        monkeypatch.setenv(f"POLICYLOOP_{name}", "1")
    Path(".env").mkdir()
    assert_all_hold()


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
        LINES.lower().rstrip(),
        LINES.replace("POLICYLOOP", "export POLICYLOOP").replace("=", ' = "').replace("\n", '"  # ours\n'),
        f"POLICY=other\nSTORE=other\n# POLICYLOOP_POLCY=x\nPOLICYLOOP_WATCH=\nPOLICYLOOP_TEAM=ours\n{LINES}",
    ],
)
def test_from_a_dotenv_file_however_it_is_saved(text):
    Path(".env").write_bytes(text.encode())
    assert_all_hold()


@pytest.mark.parametrize("spelt", [str.lower, str.upper])
def test_from_secret_files(spelt):
    for name, value in SETTINGS.items():
        Path("secrets", spelt(f"POLICYLOOP_{name}")).write_bytes(f"\ufeff{value}\r\n".encode())
    assert_all_hold()


def test_a_keyword_comes_first_then_the_environment_then_the_file_then_a_secret(monkeypatch):
    def store(**options):
        with Engine.from_settings(policy="team.toml", **options) as engine:
            return engine.store.database.file.name

    Path("secrets/policyloop_store").write_text("secret.db")
    assert store() == "secret.db"
    Path("prod.env").write_text("POLICYLOOP_STORE=file.db")
    monkeypatch.setenv("POLICYLOOP_ENV_FILE", "prod.env")
    assert store() == "file.db"
    monkeypatch.setenv("POLICYLOOP_STORE", "environment.db")
    assert (store(), store(store="keyword.db")) == ("environment.db", "keyword.db")


@pytest.mark.parametrize("watch", [False, True])
def test_every_baseline_that_is_named_holds(monkeypatch, watch):
    names = ["secret.toml", "file.toml", "environment.toml", "keyword.toml"]
    for name in names:
        Path(name).write_text("version = 1\n")
    Path("secrets/policyloop_baseline").write_text("secret.toml\n")
    Path(".env").write_text("POLICYLOOP_BASELINE=file.toml\nPOLICYLOOP_SHADOW=next.toml")

    def held(baseline):
        with Engine.from_settings(policy="team.toml", baseline=baseline, watch=watch) as engine:
            live, shadow = (
                {Path(lock.place.file).name for lock in each.locks} for each in (engine.policy, engine.shared.shadow)
            )
        assert live == shadow
        return live

    assert held(None) == set(names[:2])
    monkeypatch.setenv("POLICYLOOP_BASELINE", "environment.toml")
    assert held(Path("keyword.toml")) == set(names)


def test_watch():
    Path(".env").write_text(f"{LINES}POLICYLOOP_WATCH=Yes\n")
    with Engine.from_settings() as engine:
        Path("team.toml").write_text("name = 'edited'\n")
        wait_until(lambda: engine.policy.name == "edited")


def test_with_no_policy_the_default_holds_and_that_is_said():
    with pytest.warns(RuntimeWarning, match="POLICYLOOP_POLICY is not set"):
        assert Engine.from_settings().policy.revision == Engine().policy.revision


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        (".env", b"POLICYLOOP_POLCY=team.toml", "did you mean POLICYLOOP_POLICY"),
        (".env", b"POLICYLOOP_BASE_LINE=org.toml", "did you mean POLICYLOOP_BASELINE"),
        (".env", b"POLICYLOOP_STORE_URL=hunter2", "did you mean POLICYLOOP_STORE"),
        ("secrets/policyloop_store.txt", b"hunter2", "did you mean POLICYLOOP_STORE"),
        (".env", b"POLICYLOOP_BASELINE: org.toml", "the line for POLICYLOOP_BASELINE in .env cannot be read"),
        (".env", b'POLICYLOOP_STORE="hunter2', "the line for POLICYLOOP_STORE"),
        (".env", b"POLICYLOOP_STORE=hunter2\nPOLICYLOOP_WATCH=maybe", "POLICYLOOP_WATCH: .* boolean"),
        (".env", b"POLICYLOOP_STATE_DIR=state", "only from the environment"),
        (".env", LINES.encode("utf-16"), "save it as UTF-8"),
        ("secrets/policyloop_store", "hunter2".encode("utf-16"), "cannot be read"),
    ],
)
def test_a_setting_that_would_be_passed_over_is_an_error(monkeypatch, file, content, cause):
    monkeypatch.delenv("POLICYLOOP_STATE_DIR")
    Path(file).write_bytes(content)
    with pytest.raises(ValueError, match=cause) as caught:
        read_settings()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "error"),
    [("POLICY", PolicyError), ("BASELINE", PolicyError), ("ENV_FILE", ValueError), ("SECRETS_DIR", ValueError)],
)
def test_a_file_that_is_named_must_be_there(monkeypatch, name, error):
    monkeypatch.setenv(f"POLICYLOOP_{name}", "absent")
    with pytest.raises(error, match="absent"):
        Engine.from_settings()


def test_the_password_of_the_store_is_not_shown():
    Path(".env").write_text("POLICYLOOP_STORE=postgresql://ops:hunter2@127.0.0.1/db?sslmod=require")
    with pytest.raises(StoreError, match="sslmod") as caught:
        Engine.from_settings(policy="team.toml")
    assert "hunter2" not in f"{caught.value} {read_settings()!r}"


def test_the_dlq_commands_find_the_same_store():
    Path(".env").write_text(LINES)
    with Engine.from_settings() as engine:
        outcome = Driver()([call("lookup", {"key": "a"}), api_error(402)], Shop().tools, engine=engine)
    assert not os.environ["POLICYLOOP_STORE"]
    listed = CliRunner().invoke(main, ["dlq", "list", "--output-format", "json"])
    assert [one["id"] for one in json.loads(listed.stdout)] == [outcome.dead_letter_id]


def test_the_engine_is_declared_to_take_the_baselines_that_it_is_given(monkeypatch):
    declared = pydantic.TypeAdapter(typing.get_type_hints(Engine.__init__)["baseline"])
    monkeypatch.setattr(Engine, "from_file", lambda path, **options: options["baseline"])
    given = Engine.from_settings(baseline="org.toml")
    assert declared.validate_python(given, strict=True) == ("org.toml",)
