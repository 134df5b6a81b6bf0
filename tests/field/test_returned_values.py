"""The model gets all the data that a tool returned, or a note that names what it could not get."""

import dataclasses
import datetime
import itertools
import json
import sqlite3
from collections import UserString, namedtuple
from contextlib import closing
from decimal import Decimal
from types import SimpleNamespace

import anthropic
import attrs
import django
import httpx2
import numpy
import pandas
import pytest
from django.conf import settings
from django.db import connection, models
from pydantic import BaseModel, SecretStr
from sqlalchemy import ForeignKey, StaticPool, create_engine, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, joinedload, mapped_column, relationship

from policyloop import Tool
from policyloop.testing import call
from tests.support.runs import Driver, said


def shown(fn, run=None):
    outcome = (run or Driver())([call("give"), "Done."], [Tool(fn, "give")])
    assert outcome.failed_calls == []  # or a write that was done would be asked for again
    return said(outcome)[0]


def data(value):
    return json.loads(shown(lambda: value))


class Base(DeclarativeBase): ...


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    placed: Mapped[datetime.date]
    scan: Mapped[bytes | None] = mapped_column(deferred=True)
    lines: Mapped[list["Line"]] = relationship(back_populates="order")


class Line(Base):
    __tablename__ = "lines"
    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"))
    order: Mapped[Order] = relationship(back_populates="lines")


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    password_hash: Mapped[str]

    def to_dict(self):
        return {"id": self.id}


ORDER = {"id": 7, "placed": "2027-01-02"}


@pytest.fixture
def session():
    database = create_engine("sqlite://", poolclass=StaticPool, connect_args={"check_same_thread": False})
    Base.metadata.create_all(database)
    with Session(database) as session:
        session.add(Order(id=7, placed=datetime.date(2027, 1, 2), lines=[Line(id=1)]))
        session.commit()
        yield session
    database.dispose()


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda db: db.get(Order, 7), ORDER),
        (lambda db: {"found": db.scalars(select(Order))}, {"found": [ORDER]}),
        (lambda db: db.query(Order), [ORDER]),
        (
            lambda db: db.get(Order, 7, options=[joinedload(Order.lines)]),
            {**ORDER, "lines": [{"id": 1, "order_id": 7}]},
        ),
        (lambda db: db.execute(select(Order.id, Order.placed)).one(), ORDER),
        (lambda db: db.execute(select(Order.id, Order.placed)), [ORDER]),
        (lambda db: db.execute(select(Order.id, Order.placed)).mappings().all(), [ORDER]),
        (lambda db: db.execute(select(Order)).one(), {"Order": ORDER}),
        (lambda db: db.execute(text("SELECT o.id, l.id FROM orders o, lines l")).one(), [["id", 7], ["id", 1]]),
    ],
)
def test_70_what_sqlalchemy_returns(session, read, expected):
    assert json.loads(shown(lambda: read(session))) == expected


def test_objects_that_refer_to_each_other_are_shown_once():
    order = Order(id=7, placed=datetime.date(2027, 1, 2), lines=[Line(id=1, order_id=7)])
    assert data(order) == {**ORDER, "lines": [{"id": 1, "order_id": 7}]}


def test_an_object_is_read_again_after_its_commit_or_else_is_named(session):
    def place(number, closes):
        session.add(order := Order(id=number, placed=datetime.date(2027, 1, 2)))
        session.commit()
        if closes:
            session.close()
        return order

    assert json.loads(shown(lambda: place(8, closes=False))) == {**ORDER, "id": 8}
    note = shown(lambda: place(9, closes=True))
    assert all(part in note for part in ("type Order", "DetachedInstanceError", "The call itself succeeded"))


def test_a_lazy_django_query_is_read_whole_and_off_the_event_loop():
    settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
    django.setup()

    class Ticket(models.Model):
        title = models.TextField()

        class Meta:
            app_label = "desk"

    def tickets():
        with connection.schema_editor() as editor:
            editor.create_model(Ticket)
        Ticket.objects.bulk_create(Ticket(title="Help") for _ in range(30))
        return Ticket.objects.order_by("id")

    assert json.loads(shown(tickets, Driver(is_async=True))) == [{"id": n, "title": "Help"} for n in range(1, 31)]


def test_70_a_wide_frame_with_a_missing_date():
    columns = {f"c{number}": [number, None] for number in range(30)}
    frame = pandas.DataFrame({**columns, "paid": pandas.to_datetime(["2027-01-02", None])})
    first = {f"c{number}": number for number in range(30)}
    assert data(frame) == [{**first, "paid": "2027-01-02T00:00:00"}, dict.fromkeys(frame.columns)]


SALES = pandas.DataFrame({"shop": ["a", "a"], "sold": pandas.array([2, None], dtype="Int64")})
Point = namedtuple("Point", "x y")
with closing(sqlite3.connect(":memory:")) as database:
    database.row_factory = sqlite3.Row
    TWIN_COLUMNS = database.execute("SELECT 1 AS id, 2 AS id").fetchone()


@dataclasses.dataclass
class Report:
    at: Point


@attrs.define
class Price:
    amount: Decimal


class Account(BaseModel, arbitrary_types_allowed=True):
    key: SecretStr
    sales: pandas.DataFrame


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (SALES.groupby("shop").sum(), [{"shop": "a", "sold": 2}]),
        (SALES[["shop", "shop"]][:1], [[["shop", "a"], ["shop", "a"]]]),
        (SALES["sold"], {"0": 2, "1": None}),
        (SALES.set_index("shop")["sold"], [["a", 2], ["a", None]]),
        (SALES.columns, ["shop", "sold"]),
        ({"total": SALES["sold"].sum(), "any": numpy.True_}, {"total": 2, "any": True}),
        (numpy.arange(2000).reshape(2, -1), [list(range(1000)), list(range(1000, 2000))]),
        (numpy.array(["2027-01-02"], dtype="datetime64[ns]"), ["2027-01-02T00:00:00.000000000"]),
        (numpy.array([(1, 2.5)], dtype=[("id", int), ("sum", float)]), [{"id": 1, "sum": 2.5}]),
        ([Point(1, 2)], [{"x": 1, "y": 2}]),
        (Report(Point(1, 2)), {"at": {"x": 1, "y": 2}}),
        (SimpleNamespace(price=Price(Decimal("1.10"))), {"price": {"amount": "1.10"}}),
        (Account(key="hidden", sales=SALES[:1]), {"key": "**********", "sales": [{"shop": "a", "sold": 2}]}),
        (TWIN_COLUMNS, [["id", 1], ["id", 2]]),
        ({(1, 2): {3}, "name": b"caf\xe9"}, {"[1, 2]": [3], "name": "caf\\xe9"}),
        ([UserString("ab")], ["ab"]),
        (User(id=1, password_hash="hidden"), {"id": 1}),
        (httpx2.URL("https://shop.example/a"), "https://shop.example/a"),
    ],
)
def test_data_keeps_its_names_and_all_its_values(value, expected):
    assert data(value) == expected


class Receipt:
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (object, "type object"),
        (Receipt, "type Receipt"),
        (lambda: httpx2.Response(200), "type Response"),
        (lambda: anthropic.Anthropic(api_key="hidden"), "type Anthropic"),
        (lambda: b"\x89PNG\r\n\x1a\n\0\0", "10 bytes that are not text"),
    ],
)
def test_70_what_cannot_be_shown_is_named_and_spoils_nothing_else(make, name):
    assert name in shown(make)
    result = data({"id": 7, "it": make()})
    assert (result["id"], name in result["it"], "hidden" in result["it"]) == (7, True, False)


def test_a_value_without_an_end_ends(monkeypatch):
    monkeypatch.setattr("policyloop.loop.values.MAX_LAZY_ITEMS", 2)
    assert data({"ids": itertools.count()}) == {"ids": [0, 1, "(the rest of this count is not shown)"]}
    deep = Point(0, 0)
    for _ in range(5000):
        deep = Point(deep, 0)
    assert "type Point" in shown(lambda: deep)


@pytest.mark.parametrize(("count", "rest"), [(2, []), (1000, ["(the rest of this {} is not shown)"])])
def test_a_generator_is_read_only_up_to_the_limit_and_then_closed(monkeypatch, count, rest):
    monkeypatch.setattr("policyloop.loop.values.MAX_LAZY_ITEMS", 2)
    closed_at = []

    def numbers():
        try:
            for number in range(count):
                yield number
        finally:
            closed_at.append(number)

    async def async_numbers():
        with closing(numbers()) as source:
            for number in source:
                yield number

    for fn, kind in ((numbers, "generator"), (async_numbers, "async_generator")):
        assert json.loads(shown(fn)) == [0, 1, *(note.format(kind) for note in rest)]
    assert closed_at == [min(count - 1, 2)] * 2
