"""What any release has stored opens in this one. When a test here fails, fix the code and leave the sample."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
from click.testing import CliRunner

from policyloop import AlreadyResumed, Engine
from policyloop.cli import main
from policyloop.store import PROCESS_DIED, VERSION
from policyloop.store.schema import FORMAT
from policyloop.testing import ScriptedModel, VirtualClock, call
from tests.formats.samples import Till
from tests.support.runs import MODEL, Driver, results

HERE = Path(__file__).parent


@pytest.fixture(params=range(1, max(VERSION, FORMAT) + 1), ids="v{}".format)
def folder(request):
    return HERE / f"v{request.param}"


@pytest.fixture
def engine(folder):
    written = datetime.fromtimestamp(read(folder / "paused.json")["created_at"], UTC)  # or its question would expire
    with Engine.from_file(folder / "policy.toml", clock=VirtualClock(written)) as engine:
        yield engine


@pytest.fixture
def old_store(folder, tmp_path):
    """The sample, as the default store."""
    (tmp_path / "state").mkdir()
    with closing(sqlite3.connect(tmp_path / "state" / "letters.db")) as connection:
        connection.executescript((folder / "store.sql").read_text(encoding="utf-8"))


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def asks_again(order):
    return [call("refund", {"order": order, "cents": 500}), "Please check with your bank."]


def assert_refused(outcome, till):
    assert (outcome.status, till.refunds) == ("completed", [])
    assert results(outcome.messages)[-1]["is_error"]


def test_a_policy_and_its_tests(folder):
    command("lint", folder / "policy.toml")
    assert "2 passed" in command("test", folder / "policy.test.toml")


def test_a_letter_resumes_with_its_thinking_and_its_unknown_write(folder, engine):
    letter, till = read(folder / "letter.json"), Till()
    outcome = Driver().resume(letter, asks_again("A-1"), till.tools, engine=engine, adopt=True)
    assert_refused(outcome, till)
    assert outcome.messages[: len(letter["messages"])] == letter["messages"]
    assert outcome.messages[3]["content"][0]["type"] == "thinking"
    assert outcome.state["run"]["total_tokens"] > letter["run"]["total_tokens"] > 0


def test_a_chat_goes_on_from_a_letter(folder, engine):
    till = Till()
    assert_refused(Driver()(asks_again("A-1"), till.tools, engine=engine, previous=read(folder / "letter.json")), till)


def test_a_letter_replays(folder):
    assert "refund-unknown" in command("replay", folder / "policy.toml", folder / "letter.json")


def test_a_pause_is_approved_once(folder, engine):
    paused, till = read(folder / "paused.json"), Till()
    options = {"engine": engine, "adopt": True, "approvals": {paused["pending"]["calls"][0]["id"]: True}}
    assert Driver().resume(paused, ["It is refunded."], till.tools, **options).status == "completed"
    with pytest.raises(AlreadyResumed):
        Driver().resume(paused, ["It is refunded."], till.tools, **options)
    assert till.refunds == ["A-2"]


def test_a_store_is_listed_and_all_in_it_resumes(folder, old_store, engine):
    def listed():
        return json.loads(command("dlq", "list", "--state=all", "--context=tenant=acme", "--output-format=json"))

    died, paused, tripped = listed()
    assert [(one["state"], one["rule"], one["unknown_write"]) for one in (died, paused, tripped)] == [
        ("open", PROCESS_DIED, True),
        ("paused", "large-refund", False),
        ("open", "refund-unknown", True),
    ]
    assert engine.store.get(tripped["id"]) == read(folder / "letter.json")
    assert "hint: There is no order A-0" in command("dlq", "show", tripped["id"])

    till, [waiting] = Till(), read(folder / "paused.json")["pending"]["calls"]
    for one, order in ((tripped, "A-1"), (died, "A-3")):
        assert_refused(Driver().resume(one["id"], asks_again(order), till.tools, engine=engine), till)
    Driver().resume(paused["id"], ["It is refunded."], till.tools, engine=engine, approvals={waiting["id"]: True})
    assert till.refunds == ["A-2"]
    assert [one["state"] for one in listed()] == ["open", "open", "resumed"]  # the two with an unknown write stay


def test_a_stored_chat_goes_on(folder, old_store, engine):
    chat, till = engine.chat("ticket-81"), Till()
    earlier = chat.messages
    assert len(earlier) == (0 if folder.name == "v1" else 36)
    options = {"tools": till.tools, "context": {"tenant": "zenith"}, "model": MODEL, "max_tokens": 1024}
    outcome = chat.send(ScriptedModel(asks_again("C-9")).client(), "And this one.", **options)
    assert (outcome.messages[:-4], till.refunds) == (earlier, ["C-9"])
    if earlier:
        assert chat.send(ScriptedModel([]).client(), "Refund it.", key="m0").messages == earlier[:4]


@pytest.mark.parametrize("folder", [HERE / f"v{FORMAT}"], ids=["latest"])
def test_a_quota_goes_on_from_what_was_used(folder, old_store, engine):
    till, refunds = Till(), [call("refund", {"order": order, "cents": 500}) for order in ("D-1", "D-2")]
    Driver()([*refunds, "Done."], till.tools, engine=engine, context={"tenant": "zenith"})
    assert till.refunds == ["D-1"]  # the stored chat has made nine of its ten
