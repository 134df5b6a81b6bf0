"""Kinds of tools, their results, and the threads that they run on."""

import asyncio
import contextvars
import datetime
import enum
import math
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal
from functools import partial
from typing import Annotated

import pytest
from anthropic import beta_async_tool, beta_tool
from pydantic import BaseModel, Field, NaiveDatetime, SecretStr

from policyloop import CallContext, PolicyError, Tool
from policyloop.testing import call
from tests.support.runs import READS, Driver, Shop, engine_for, said


class Size(enum.Enum):
    SMALL = "small"


class Item(BaseModel):
    sku: str
    size: Size


def test_a_typed_function_gives_a_closed_schema_and_gets_its_types(run):
    def order(items: list[Item], schema: datetime.date, context: "CallContext", _count: int = Field(1, ge=1)):
        """Place an order.

        Args:
            items: What to buy.
        """
        return [items[0].size is Size.SMALL, schema.year, _count, context.deps, context.context["tenant"]]

    input = {"items": [{"sku": "a", "size": "small"}], "schema": "2027-01-02"}
    outcome = run([call("order", input), "Done."], [order], deps="db", context={"tenant": "acme"})
    assert said(outcome) == ['[true, 2027, 1, "db", "acme"]']
    [definition] = run.requests[0]["tools"]
    schema = definition["input_schema"]
    assert (definition["description"], schema["properties"]["items"]["description"]) == (
        "Place an order.",
        "What to buy.",
    )
    assert list(schema["properties"]) == ["items", "schema", "_count"]
    assert schema["additionalProperties"] is schema["$defs"]["Item"]["additionalProperties"] is False


def test_every_kind_of_tool_runs_in_every_flavour(run):
    async def coroutine(x: int):
        await asyncio.sleep(0)
        return x

    def generator(x: int):
        yield x

    class Callable:
        async def __call__(self, x: int):
            return x

    @beta_tool
    def decorated(x: int) -> str:
        return str(x)

    @beta_async_tool
    async def decorated_async(x: int) -> str:
        return str(x)

    def scoped(tenant: str, x: int):
        return x

    schema = {"type": "object", "properties": {"x": {"type": "integer"}}, "anyOf": [{"required": ["x"]}]}
    tools = [coroutine, generator, Callable(), decorated, decorated_async, partial(scoped, tenant="acme")]
    tools.append(Tool(lambda **input: coroutine(**input), "wrapped", input_schema=schema))
    names = ["coroutine", "generator", "Callable", "decorated", "decorated_async", "scoped", "wrapped"]
    bad = [call("scoped", {"x": 7, "tenant": "other"}), call("wrapped")]
    outcome = run([[*(call(name, {"x": 7}) for name in names), *bad], "Done."], tools)
    assert said(outcome)[:7] == ["7", "[7]", "7", "7", "7", "7", "7"]
    assert [failed.kind for failed in outcome.failed_calls] == ["invalid_input"] * 2


def untypable(connection: threading.Thread): ...


@pytest.mark.parametrize(
    ("tools", "why"),
    [
        ([lambda: 1], "cannot name a tool"),
        ([Shop().charge, Shop().charge], "two tools are named charge"),
        ([untypable], "untypable has no usable input schema"),
        ([{"name": "x", "input_schema": {}}], "has no function"),
        (["charge"], "a tool is a function"),
    ],
)
def test_a_bad_tool_is_named(tools, why):
    with pytest.raises((ValueError, TypeError), match=why):
        Driver()([], tools)


def test_strict_moves_bounds_out_and_still_checks_them():
    def bounded(count: Annotated[int, Field(le=5)]): ...

    def mapped(labels: dict[str, str]): ...

    run = Driver()
    outcome = run([call("bounded", {"count": 9}), "Oh."], [bounded], "tools.'*'.strict = true")
    assert (run.requests[0]["tools"][0]["strict"], outcome.failed_calls[0].kind) == (True, "invalid_input")
    with pytest.raises(PolicyError, match=r"tools\.mapped\.strict"):
        run([], [mapped], "tools.'*'.strict = true")


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
with closing(sqlite3.connect(":memory:")) as database:
    database.row_factory = sqlite3.Row
    ROW = database.execute("SELECT 7 AS id").fetchone()
LOOPED = []
LOOPED.append(LOOPED)


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (None, "(no output)"),
        (" \n", "(no output)"),
        (0, "0"),
        ([], "[]"),
        (b"caf\xc3\xa9", "café"),
        ("lone \udc80", "lone \ufffd"),
        ({"at": datetime.date(2027, 1, 2), "sum": Decimal("1.10")}, '{"at": "2027-01-02", "sum": "1.10"}'),
        (Item(sku="é", size=Size.SMALL), '{"sku": "é", "size": "small"}'),
        ({datetime.date(2027, 1, 2): range(2)}, '{"2027-01-02": [0, 1]}'),
        (ROW, '{"id": 7}'),
        ([{"type": "search_result", "content": "a"}], '[{"type": "search_result", "content": "a"}]'),
        (LOOPED, '["(the list that holds this)"]'),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": ""}, IMAGE], [{"type": "text", "text": "a"}, IMAGE]),
        ([{"type": "image", "source": "scan.png"}], '[{"type": "image", "source": "scan.png"}]'),
    ],
)
def test_any_value_makes_a_result(value, content):
    assert said(Driver()([call("give"), "Done."], [Tool(lambda: value, "give")])) == [content]


def test_blocks_are_capped_together():
    blocks = [{"type": "text", "text": "x" * 90}] * 50 + [IMAGE]
    [[text, image]] = said(
        Driver()([call("give"), "."], [Tool(lambda: blocks, "give")], "tools.give.max_result_chars = 100")
    )
    assert (len(text["text"]), image) == (100, IMAGE)


def test_a_tool_cannot_alter_history_or_its_next_attempt(run):
    seen = []

    def mutate(**input):
        seen.append(list(input["items"]))
        input["items"].clear()
        raise ConnectionRefusedError

    outcome = run([call("mutate", {"items": [1]}), "Oh."], [Tool(mutate, input_schema={"type": "object"})], READS)
    assert (seen, outcome.messages[1]["content"][0]["input"]) == ([[1]] * 4, {"items": [1]})


@pytest.mark.parametrize("error", [StopIteration(), asyncio.CancelledError()])
def test_exceptions_that_confuse_futures_are_plain_failures(run, error):
    async def cancelled():
        raise error

    def stopped():
        raise StopIteration

    assert len(run([[call("cancelled")], [call("stopped")], "Oh."], [cancelled, stopped]).failed_calls) == 2


def test_reads_overlap_and_writes_keep_their_order(run):
    meeting, order = threading.Barrier(3, timeout=30), []

    def read(n: int):
        meeting.wait()
        order.append("read")

    script = [[call("write", {"n": 1}), *(call("read", {"n": n}) for n in range(3)), call("write", {"n": 2})], "Done."]
    run(script, [read, Tool(lambda n: order.append(n), "write")], "tools.read.effect = 'read'")
    assert order == [1, "read", "read", "read", 2]


def test_threads_and_contextvars(run):
    user, caller = contextvars.ContextVar("user"), threading.current_thread()
    user.set("acme")

    async def awaited():
        return user.get()

    tools = [Tool(lambda: [user.get(), threading.current_thread() is caller], name) for name in ("away", "here")]
    outcome = run(
        [[call("away"), call("here"), call("awaited")], "."], [*tools, awaited], READS + "[tools.here]\ninline = true"
    )
    assert said(outcome) == ['["acme", false]', '["acme", true]', "acme"]


def test_an_async_tool_that_blocks_its_loop_is_left_behind():
    gate = threading.Event()

    async def blocks():
        gate.wait()

    async def fine():
        return "fine"

    outcome = Driver()([call("blocks"), call("fine"), "Done."], [blocks, fine], "tools.blocks.timeout = '20ms'")
    gate.set()
    assert said(outcome)[1] == "fine"


def test_a_hung_tool_does_not_hold_up_exit():
    program = """if True:
        import threading
        from policyloop import Tool, testing
        from tests.support.runs import Driver
        hang = Tool(lambda: threading.Event().wait(), "hang")
        Driver(is_async=True)([testing.call("hang"), "."], [hang], "tools.hang.timeout = '9ms'")
    """
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


def test_max_concurrency_spans_runs_of_both_flavours():
    engine, pair, inside, most = engine_for(READS + "max_concurrency = 2"), threading.Barrier(2, timeout=30), [], []

    def work(n: int):
        inside.append(n)
        pair.wait()
        most.append(len(inside))
        pair.wait()
        inside.pop()

    def one_run(number):
        return Driver(number % 2 == 1)([[call("work", {"n": n}) for n in range(4)], "."], [work], engine=engine)

    with ThreadPoolExecutor(6) as pool:
        assert [outcome.failed_calls for outcome in pool.map(one_run, range(6))] == [[]] * 6
    assert (len(most), max(most)) == (24, 2)


def test_the_wait_for_a_slot_is_outside_the_timeout(run):
    policy = READS + "max_concurrency = 1\ntimeout = '400ms'\nretry = []"

    async def work(hangs: bool, n: int):
        if hangs:
            await asyncio.Event().wait()
        return "done"

    script = [[call("work", {"hangs": n < 3, "n": n}) for n in range(4)], "."]
    assert said(run(script, [work], policy))[3] == "done"


class Service:
    class Slot(BaseModel, strict=True):
        day: datetime.date
        at: datetime.time
        made: NaiveDatetime

    async def book(self, slot: "Slot", from_: str = Field(alias="from"), limit: float = math.inf, **rest):
        """Book a slot.

        Args:
            slot: When.

        Never book twice.
        """
        yield [slot.day.year, slot.at.hour, from_, limit > 1e99, rest]


def test_tools_as_people_write_them(run):
    slot = {"day": "2030-01-02", "at": "10:00:00", "made": "2030-01-01T09:00:00"}
    script = [call("book", {"slot": slot, "from": "Oslo", "tenant": "other"}), "."]
    outcome = run(script, [partial(Service().book, tenant="acme")])
    assert said(outcome) == ['[[2030, 10, "Oslo", true, {"tenant": "acme"}]]']
    assert run.requests[0]["tools"][0]["description"] == "Book a slot.\n\nNever book twice."


def test_a_tools_own_validation_error_shows_no_value_of_its_own():
    class Settings(BaseModel):
        password: SecretStr = Field(min_length=99)

    outcome = Driver()([call("connect"), "."], [Tool(lambda: Settings(password="horse-battery"), "connect")])
    assert (outcome.failed_calls[0].kind, "horse" in str(outcome.state)) == ("invalid_input", False)


def test_documents_are_capped_and_a_huge_image_is_left_out():
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "x" * 500_000}}
    image = {**IMAGE, "source": {**IMAGE["source"], "data": "A" * 6_000_000}}
    [[text]] = said(Driver()([call("give"), "."], [Tool(lambda: [document, image], "give")]))
    assert len(text["text"]) <= 100_000
    assert text["text"].endswith("larger than the API accepts.]")
