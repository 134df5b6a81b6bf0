"""How a mistake in a call's input is put into words."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

MAX_VALUE_CHARS = 200


@dataclass(frozen=True, slots=True)
class Violation:
    kind: str
    field: str = ""
    value: str = ""
    expected: str = ""
    nearest: str = ""
    quoted: bool = False  # the value was a string, so "5" can be told from 5

    def __str__(self) -> str:
        value = json.dumps(self.value, ensure_ascii=False) if self.quoted else self.value
        received = f"received {value}; " if value else ""
        advice = f" The nearest is {json.dumps(self.nearest, ensure_ascii=False)}." if self.nearest else ""
        return f"{self.kind} at {self.field or 'the top level'}: {received}expected {self.expected}.{advice}"


def field_path(steps: Iterable[str | int]) -> str:
    """`items[0].sku`, with keys that are not plain words in quotes."""
    parts = (
        f".{step}" if isinstance(step, str) and re.fullmatch(r"[\w$@-]+", step) else f"[{as_json(step)}]"
        for step in steps
    )
    return _cut("".join(parts).removeprefix("."))


def as_text(value: object) -> str:
    """A short text for any value. A string is left unquoted."""
    return _cut(value) if isinstance(value, str) else as_json(value)


def as_json(value: object) -> str:
    try:
        return _cut(json.dumps(value, ensure_ascii=False, default=str))
    except (ValueError, TypeError, RecursionError):
        return f"<{type(value).__name__}>"


def _cut(text: str) -> str:
    if len(text) > MAX_VALUE_CHARS:
        text = f"{text[:MAX_VALUE_CHARS]}... ({len(text)} characters)"
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate cannot be sent
