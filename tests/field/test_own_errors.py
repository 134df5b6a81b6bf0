"""Rows 39, 44 and 46: a tool's own errors let the model correct itself, and nothing else passes for one."""

import base64
import enum
import importlib
import json
import re
import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from unittest.mock import Mock
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from anthropic import beta_tool
from anthropic.lib.tools import ToolError as SdkToolError
from langchain.agents.middleware import wrap_tool_call
from langchain_core.tools import StructuredTool, ToolException
from pydantic_ai import ModelRetry
from pydantic_ai.exceptions import ToolFailed

from policyloop import Tool, ToolError
from policyloop.testing import ScriptedModel, call
from tests.support import surfaces
from tests.support.runs import TASK, Driver, engine_for, said
from tests.support.vendor import asked_twice, assert_held, assert_known

ORDERS = {"7": {"total": 5}}
Size = enum.Enum("Size", {"small": "7"})


class Line(pydantic.BaseModel):
    count: int
    at: datetime | None = None


class NoSuchOrder(LookupError):
    pass


def raises(text):
    if text not in ORDERS:
        raise NoSuchOrder(f"no such order: {text}")


def asserts(text):
    assert text in ORDERS


def looks_up(text):
    key = text.strip().upper()
    return ORDERS[key]["total"]


def delegates(text):
    return looks_up(text=text.lower())


def rewords(text):
    loaded = json.loads(Path(__file__).with_name("__init__.py").read_text() or json.dumps(ORDERS))
    try:
        return loaded[text]
    except KeyError:
        raise ValueError("no such order") from None


def in_two_steps(text):
    fields = json.loads(text)
    return Line(**fields)


def unpacks(text):
    first, second = text.split("-")
    return first + second


async def awaits(text):
    async def parse(value):
        return int(value)

    return await parse(text)


def wraps(text):
    try:
        return Decimal(text.replace(",", ""))
    except ArithmeticError as error:
        raise ToolError("That is no amount.") from error


# Each with an input that it fails on, and one that it takes.
OWN_FAILURES = [
    *((tool, "x", "7") for tool in (raises, asserts, looks_up, delegates, rewords, awaits, wraps)),
    (in_two_steps, '{"count": "x"}', '{"count": 1}'),
    (unpacks, "x", "a-b"),
    (lambda text: int(text), "timed out", "7"),
    (lambda text: [float(each) for each in text.split(",")], "1,x", "1,2"),
    (lambda text: json.loads(text), "{", "{}"),
    (lambda text: json.loads(text)["count"], "{}", '{"count": 1}'),
    (lambda text: Line(count=text), "x", "7"),
    (lambda text: Line.model_validate({"count": text}), "x", "7"),
    (lambda text: date.fromisoformat(text), "2027-13-01", "2027-12-01"),
    (lambda text: datetime.strptime(text, "%Y"), "x", "2027"),
    (lambda text: str(ZoneInfo(text)), "Mars/Base", "UTC"),
    (lambda text: UUID(text), "x", "0" * 32),
    (lambda text: Size(text).name, "x", "7"),
    (lambda text: re.compile(text).pattern, "(", "a"),
    (lambda text: len(base64.b64decode(text)), "a", "aa=="),
    (lambda text: 100 / int(text), "0", "7"),
    (lambda text: ["a"][int(text)], "7", "0"),
    (lambda text: len(Path(text).read_text()), "/absent/file", __file__),
    (lambda text: len(Path(text).read_text()), "/", __file__),
    (lambda text: subprocess.run(["test", text, "=", "7"], check=True).returncode, "x", "7"),
]


@pytest.mark.parametrize(("function", "bad", "good"), OWN_FAILURES)
def test_46_the_model_corrects_its_call(function, bad, good):
    script = [*(call("pay", {"text": text}) for text in (bad, good)), "Done."]
    outcome = Driver()(script, [Tool(function, "pay")])
    assert [(each.input, each.outcome_unknown) for each in outcome.failed_calls] == [({"text": bad}, False)]
    assert (outcome.status, outcome.dead_letter) == ("completed", None)


def test_a_tool_that_fails_in_its_first_step_has_done_nothing():
    def pay():
        """Pay."""
        return ORDERS["absent"]

    assert failures_on(surfaces.run, pay, {}) == [("failed", False)]


def positive(count):
    if count < 1:
        raise ValueError("it must be positive")
    return count


class Count(pydantic.BaseModel):
    count: int
    _check = pydantic.field_validator("count")(positive)


def failures_on(surface, tool, input):
    outcome = surface(engine_for(), ScriptedModel([call("pay", input), "Done."]), [tool], {})
    return [(each.kind, each.outcome_unknown) for each in outcome.failed_calls]


SURFACES = [surfaces.run, surfaces.arun, surfaces.pydantic_ai, surfaces.langchain, surfaces.langchain_async]


@pytest.mark.parametrize("surface", SURFACES)
def test_46_and_39_on_every_surface(surface):
    def pay(order: Count, key: str):
        total = ORDERS[key]["total"]
        body = Mock(return_value={"count": "many", "total": total})()
        return Count.model_validate(body)

    [(_, unknown)] = failures_on(surface, pay, {"order": {"count": 0}, "key": "7"})
    assert not unknown
    assert failures_on(surface, pay, {"order": {"count": 1}, "key": "8"}) == [("failed", False)]
    assert failures_on(surface, pay, {"order": {"count": 1}, "key": "7"}) == [("failed", True)]


def test_46_behind_the_applications_own_middleware():
    def pay(key: str):
        return ORDERS[key]

    passing = wrap_tool_call(lambda request, handler: handler(request))
    model = ScriptedModel([call("pay", {"key": "8"}), "Done."])
    agent = surfaces.langchain_agent(engine_for(), model, [pay], after=[passing])
    assert not agent.invoke({"messages": TASK})["outcome"].failed_calls[0].outcome_unknown


@pytest.mark.parametrize("wrap", [beta_tool, lambda fn: pydantic.validate_call(fn, validate_return=True)])
def test_a_wrapper_validates_the_arguments_and_the_reply_alike(wrap):
    def pay(order: Count) -> Count:
        return Count(**Mock(return_value={"order": 1})()) if order.count > 1 else {"order": 1}

    assert failures_on(surfaces.run, wrap(pay), {"order": {"count": 0}}) == [("invalid_input", False)]
    assert failures_on(surfaces.run, wrap(pay), {"order": {"count": 2}}) == [("failed", True)]
    if wrap is not beta_tool:
        assert failures_on(surfaces.run, wrap(pay), {"order": {"count": 1}}) == [("failed", True)]


@pytest.mark.parametrize(("message", "unknown"), [("No such order.", False), ("The vendor timed out.", True)])
@pytest.mark.parametrize(
    ("surface", "error", "handled"),
    [
        (surfaces.pydantic_ai, ModelRetry, None),
        (surfaces.pydantic_ai, ToolFailed, None),
        (surfaces.langchain, ToolException, False),
        (surfaces.langchain, ToolException, True),
        (surfaces.run, SdkToolError, None),
    ],
)
def test_a_frameworks_way_to_refuse(surface, error, handled, message, unknown):
    def pay():
        """Pay."""
        raise error(message)

    tool = pay if handled is None else StructuredTool.from_function(pay, handle_tool_error=handled)
    assert failures_on(surface, tool, {}) == [("timeout" if unknown else "failed", unknown)]


VENDOR = Mock(**{"charge.return_value": {"order": "A-1"}, "text.return_value": "A-1"})


def echoed(order):
    body = VENDOR.charge(order)
    return Line.model_validate(body)


def rebound(order):
    order = VENDOR.text(order)
    return int(order)


def keyed_by_input(order):
    results = VENDOR.charge(order)
    return results[order]


def by_a_helper(order):
    def parse(order):
        return int(order)

    return parse(VENDOR.text(order))


def filled_in(order):
    fields = {"at": None, "order": order}
    fields["count"] = VENDOR.text(order)
    return Line(**fields)


def updated(order):
    fields = {"order": order}
    fields.update(VENDOR.charge(order))
    return Line(**fields)


def too_late(order):
    VENDOR.post(order)
    return ORDERS[order]


def by_a_task(order):
    async def parse(text):
        return int(text)

    return parse(VENDOR.text(order))


def constant(order):
    VENDOR.charge(order)
    return json.loads("<html>")


@pytest.mark.parametrize(
    "function", [echoed, rebound, keyed_by_input, by_a_helper, filled_in, updated, too_late, by_a_task, constant]
)
def test_39_what_came_back_is_not_the_input_however_like_it(function):
    outcome = Driver()([call("pay", {"order": "A-1"})] * 2 + ["Done."], [Tool(function, "pay")])
    first = outcome.failed_calls[0]
    assert (first.kind, first.outcome_unknown, outcome.failed_calls[1].attempts) == ("failed", True, 0)
    assert "input" not in said(outcome)[0].partition("\n")[0]


def failing_with(error):
    def work():
        raise error

    return work


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("vendor returned 504", "unavailable"),
        ("HTTP 503", "unavailable"),
        ("charge failed (status_code=500)", "unavailable"),
        ("charge failed: 502", "unavailable"),
        ("502: try later", "unavailable"),
        ("got a 503 from the bank", "unavailable"),
        ("Bad Gateway", "unavailable"),
        ("Connection reset by peer", "unavailable"),
        ("vendor returned 502: <html>" + "<p>Sorry</p>" * 99, "unavailable"),
        ("request timed out", "timeout"),
        ("upstream timeout", "timeout"),
        ("gateway_timeout", "timeout"),
        ("ReadTimeout", "timeout"),
        ("ETIMEDOUT", "timeout"),
        ("context deadline exceeded", "timeout"),
        ("deploy exited with status 124", "timeout"),
        ("unexpected response from the bank", "failed"),
        ("gave up after 3 attempts", "failed"),
    ],
    ids=lambda text: text[:30],
)
def test_44_a_message_that_names_a_timeout_or_a_5xx(message, kind):
    assert assert_held(failing_with(RuntimeError(message))).kind == kind


@pytest.mark.parametrize(
    "message",
    [
        "no such order 504",
        "no such order: 503",
        "order A-502 is closed",
        "500 is more than the balance",
        "invalid amount: 500",
        "amount must be under 500",
        "the search returned 500 rows",
        "postal code 50210 is not served",
        "vendor returned 404",
        "timeout must be positive",
        "invalid timeout: -1",
        "test_timeout_handling failed",
        "2 tests failed\n" + "collecting\n" * 50 + "E  TimeoutError: HTTP 503",
    ],
    ids=lambda text: text[:30],
)
def test_46_a_message_that_only_looks_like_one(message):
    assert assert_known(failing_with(ValueError(message))).kind == "failed"


def test_the_class_counts_as_words_and_a_tool_error_is_taken_at_its_word():
    assert_held(failing_with(type("VendorTimeoutError", (Exception,), {})()))
    assert_known(failing_with(ToolError("The offer has timed out.")))
    assert_known(Mock(side_effect=ValueError("no such order")))


def test_the_policy_has_the_words():
    work = failing_with(RuntimeError("Zeitüberschreitung"))
    assert (asked_twice(work)[0], asked_twice(work, "errors.timeouts = ['zeitüber']")[0]) == (2, 1)


@pytest.mark.parametrize(("complaint", "check"), [("no such file", assert_known), ("i/o timeout", assert_held)])
def test_a_commands_last_words(complaint, check):
    script = f"echo 'timeout: 5s' >&2; echo {complaint} >&2; exit 1"
    check(lambda: subprocess.run(script, shell=True, check=True, capture_output=True))


LIBRARY = """
class Trouble(Exception):
    pass

def pay(order):
    raise Trouble("code 17")

def check(order):
    raise ValueError(order)

def connect(order):
    try:
        raise ConnectionRefusedError
    except OSError as error:
        raise Trouble("code 18") from error
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "acme.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("acme")
    del sys.modules["acme"]


@pytest.mark.parametrize("name", ["pay", "check", "connect"])
def test_a_library_that_we_do_not_know(installed, name):
    function = getattr(installed, name)
    assert failures_on(surfaces.run, Tool(lambda order: function(order), "pay"), {"order": "7"})[0][1]


def test_a_tool_that_is_installed_has_its_own_errors(installed):
    assert failures_on(surfaces.run, installed.pay, {"order": "7"}) == [("failed", False)]
