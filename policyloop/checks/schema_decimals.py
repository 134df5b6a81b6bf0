"""A `Decimal` field takes a number or its text. Rules are to see a number either way, so such text is marked."""

import re
from decimal import Decimal

from policyloop.checks.content import Json
from policyloop.checks.schema_tree import rewritten

MARK = "x-decimal"  # on the `string` alternative of a field. It is never sent

_NUMBER = re.compile(r"[+-]?(?!0\d)(\d{1,40}\.?\d{0,40}|\.\d{1,40})([eE][+-]?\d{1,2})?", re.ASCII)


def with_marks(schema: Json) -> Json:
    """For a schema whose types are not known: marks each field that has the shape which pydantic gives a `Decimal`."""

    def mark(node: Json) -> Json:
        kinds = [each.get("type") if isinstance(each, dict) else None for each in node.get("anyOf", ())]
        if kinds in (["number", "string"], ["number", "string", "null"]):
            node["anyOf"][1][MARK] = True
        return node

    return rewritten(schema, mark)


def without_marks(schema: Json) -> Json:
    return rewritten(schema, lambda node: {key: value for key, value in node.items() if key != MARK})


def number_in(text: str) -> int | float | None:
    """None if the text is no number, or has more digits than a rule's number holds: two amounts must not become one."""
    if not _NUMBER.fullmatch(text.strip()):
        return None
    exact = Decimal(text)
    if text.strip().lstrip("+-").isdecimal() and abs(exact) < 2**63:
        return int(exact)
    number = float(exact)
    return number if Decimal(repr(number)) == exact else None
