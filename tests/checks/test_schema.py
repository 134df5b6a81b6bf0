import copy
import json
import socket
import uuid
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from policyloop.checks.schema import MAX_VIOLATIONS, InputSchema
from policyloop.checks.schema_strict import strict_problems


class Closed(BaseModel, extra="forbid"):
    pass


class Item(Closed):
    sku: str = Field(pattern="^[A-Z]+$")
    count: int = Field(1, ge=1)
    tags: list[str] | None = None


class Card(Closed):
    method: Literal["card"]
    number: str


class Transfer(Closed):
    method: Literal["transfer"]
    iban: str
    bank: str


class Order(Closed):
    record_id: uuid.UUID
    environment: Literal["staging", "production"]
    items: list[Item] = []
    gift: Item | None = None
    payment: Annotated[Card | Transfer, Field(discriminator="method")] | None = None
    speed: Literal["slow", "express"] | None = None
    note: Annotated[str, Field(max_length=3)] | dict = ""
    extras: dict[str, list[int]] = {}


ORDER = InputSchema(Order.model_json_schema())
GOOD = {"record_id": "550e8400-e29b-41d4-a716-446655440999", "environment": "staging"}


def lines(input, schema=ORDER):
    return [str(violation) for violation in schema.check(input)[1]]


def holding(field):
    return InputSchema({"type": "object", "properties": {"x": field}})


def test_valid_input_is_returned_itself():
    input, violations = ORDER.check(GOOD)
    assert input is GOOD and violations == []


def test_every_violation_is_told():
    _, violations = ORDER.check({"record_id": "legacy-user-999", "environment": "prod"})
    by_field = {each.field: (each.kind, each.value, each.nearest) for each in violations}
    assert by_field == {
        "record_id": ("bad_format", "legacy-user-999", ""),
        "environment": ("not_allowed", "prod", "production"),
    }


def test_every_missing_field_is_named():
    assert lines({}) == [
        "missing at record_id: expected a UUID (8-4-4-4-12 hexadecimal digits).",
        'missing at environment: expected one of "staging", "production".',
    ]


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"environment": 5}, 'wrong_type at environment: received 5; expected one of "staging", "production".'),
        ({"items": [{"sku": "a\nb"}]}, 'bad_format at items[0].sku: received "a\\nb"; expected a string that matches'),
        ({"items": [{"sku": "A", "count": "5"}]}, 'wrong_type at items[0].count: received "5"; expected an integer.'),
        ({"gift": {"sku": "A", "count": 0}}, "out_of_range at gift.count: received 0; expected at least 1."),
        ({"gift": {}}, "missing at gift.sku: expected a string that matches ^[A-Z]+$."),
        ({"gift": ""}, 'wrong_type at gift: received ""; expected an object or null.'),
        ({"gift": {"sku": "A", "cuont": 1}}, 'only the fields "sku", "count", "tags". The nearest is "count".'),
        ({"speed": "Express"}, 'expected one of "slow", "express". The nearest is "express".'),
        ({"payment": {"method": "transfer", "iban": "X"}}, "missing at payment.bank: expected a string."),
        ({"payment": {"method": "crad", "number": "1"}}, 'one of "card", "transfer". The nearest is "card".'),
        ({"extras": {"a.b": [None]}}, 'wrong_type at extras["a.b"][0]: received null; expected an integer.'),
        ({"extras": {"7": 1}}, "wrong_type at extras.7: received 1; expected an array."),
        ({"record_id": "x" * 9999}, f'received "{"x" * 200}... (9999 characters)"; expected a UUID'),
    ],
)
def test_one_mistake_is_one_line(change, line):
    (told,) = lines(GOOD | change)
    assert line in told and "\n" not in told


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        ({"uniqueItems": True}, [1, 1], "no repeated items"),
        ({"not": {"const": 1}}, 1, 'a value that satisfies {"not": {"const": 1}}'),
        ({"oneOf": [{"minimum": 0}, {"maximum": 9}]}, 1, "a value that fits exactly one of the alternatives"),
        ({"anyOf": [{"const": "a"}, {"const": "b"}]}, "c", 'one of "a", "b"'),
        ({"type": ["string", "null"], "format": "date"}, 1, "a date (YYYY-MM-DD) or null"),
        ({"multipleOf": 0.5}, 0.3, "a multiple of 0.5"),
        ({"additionalProperties": False}, {"a": 1}, "no such field"),
        ({"properties": {"a": False}}, {"a": 1}, "no value here"),
    ],
)
def test_other_keywords(field, value, expected):
    assert [each.expected for each in holding(field).check({"x": value})[1]] == [expected]


def test_violations_are_bounded():
    told = lines(GOOD | {"items": [{}] * 500})
    assert len(told) == MAX_VIOLATIONS + 1 and "450 more" in told[-1]


def test_json_text_is_decoded_into_a_copy():
    item = {"sku": "A", "tags": ["x"]}
    sent = GOOD | {
        "items": json.dumps([json.dumps(item | {"tags": '["x"]'})]),
        "gift": " " + json.dumps(item),
        "extras": {"7": "[1]"},
        "payment": '{"method": "card", "number": "[1]"}',
        "note": "{}",
    }
    before = copy.deepcopy(sent)
    decoded = {"items": [item], "gift": item, "extras": {"7": [1]}, "payment": {"method": "card", "number": "[1]"}}
    assert ORDER.check(sent) == (sent | decoded, [])
    assert sent == before


def test_decoded_text_is_then_validated():
    assert lines(GOOD | {"gift": '{"sku": 1}'})[0].startswith("wrong_type at gift.sku: received 1;")


@pytest.mark.parametrize(
    "change",
    [
        *({"gift": text} for text in ('{"sku": "A"', "[]", "null", "{'sku': 'A'}", '{"sku": "A", "sku": "B"}')),
        {"gift": '{"sku": "A", "count": NaN}'},
        {"items": "[" * 100_000},
        {"note": '{"a": 1}'},
    ],
)
def test_other_text_is_left_alone(change):
    input, (violation,) = ORDER.check(GOOD | change)
    assert input == GOOD | change and violation.field in change


@pytest.mark.parametrize("text", ["[1e999]", "[NaN]", '["\\ud800"]'])
def test_text_is_not_decoded_into_what_cannot_be_sent(text):
    assert lines({"x": text}, holding({"type": "array"}))[0].startswith("wrong_type at x:")


def nested(depth, leaf, wrap=lambda inner: {"x": inner}):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


@pytest.mark.parametrize("value", [float("nan"), 10**5000, "\ud800", {"\ud800": 1}, {1: 2}, b"x", {3}], ids=type)
def test_odd_values(value):
    for input in (value, GOOD | {"environment": value}):
        assert "".join(lines(input)).encode()


def test_deep_input_under_a_recursive_schema():
    schema = holding({"anyOf": [{"$ref": "#"}, {"type": "null"}]})
    assert lines(nested(99, None), schema) == []
    assert lines(nested(99, 1), schema)[0].endswith("received 1; expected an object or null.")
    assert "levels of nesting" in lines(nested(200_000, None), schema)[0]


def test_a_mistake_deep_in_a_recursive_union_is_found():
    """Explaining every branch would take 3**30 steps."""
    operands = {"type": "array", "items": {"$ref": "#/properties/x"}}
    branches = [{"type": "object", "properties": {"of": operands, "op": {"const": op}}} for op in ("and", "or", "not")]
    tree = nested(30, 1, lambda inner: {"of": [inner], "op": "or"})
    (violation,) = holding({"anyOf": branches}).check({"x": tree})[1]
    assert (violation.field, violation.value) == ("x" + ".of[0]" * 30, "1")


KEYS = st.sampled_from([*Order.model_fields, *Item.model_fields, "method", "number", "0", ""])
LEAVES = st.sampled_from([None, True, 0, 1, 1.5, "", "A", "card", "slow", "[]", "{}", '{"sku": "A"}', "[1]"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3))


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_the_verdict_agrees_with_another_validator(change):
    input, violations = ORDER.check(GOOD | change)
    checker = jsonschema.Draft202012Validator(ORDER.schema, format_checker=jsonschema.FormatChecker())
    assert checker.is_valid(input) == (not violations)
    assert all(each.field and each.expected for each in violations)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"type": "str"}}}, r"properties\.a\.type.*str"),
        ({"pattern": "("}, "regex"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"default": object()}, "object"),
        ("{}", "must be a dict"),
    ],
)
def test_a_bad_schema(schema, cause):
    with pytest.raises(ValueError, match=cause):
        InputSchema(schema)


def test_references_are_not_fetched(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for url in (f"http://127.0.0.1:{server.getsockname()[1]}/other.json", (tmp_path / "other.json").as_uri()):
            with pytest.raises(ValueError, match=r"other\.json"):
                InputSchema({"$ref": url})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_strict_problems():
    assert strict_problems(Card.model_json_schema()) == []
    assert strict_problems(Order.model_json_schema()) == [
        "minimum at items[0].count",
        "oneOf at payment",
        "maxLength at note",
        "an object that is not closed at note",
        "an object that is not closed at extras",
    ]

    class Tree(Closed):
        children: list["Tree"]

    assert strict_problems(Tree.model_json_schema()) == ["recursion at children[0]"]
