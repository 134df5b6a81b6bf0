"""Hint texts, with `{{ CEL }}` placeholders."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from policyloop import cel

MAX_VALUE_CHARS = 1000

_LEXEME = re.compile(r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'|[{}]""", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Template:
    name: str
    source: str
    parts: tuple[str | cel.Program, ...]

    def render(self, bindings: Mapping[str, Any]) -> str:
        """Fill the placeholders once: what they yield is never expanded. Raises `CelError`."""
        return "".join(part if isinstance(part, str) else _text(part.evaluate(bindings)) for part in self.parts)


def placeholders(text: str) -> Iterator[tuple[int, int | None]]:
    """The start and end of the CEL in each placeholder. One that is never closed has no end."""
    end: int | None = -2
    while end is not None and (start := text.find("{{", end + 2)) >= 0:
        end = _closing(text, start + 2)
        yield start + 2, end


def _closing(text: str, start: int) -> int | None:
    depth = 0
    for lexeme in _LEXEME.finditer(text, start):
        if depth <= 0 and text.startswith("}}", lexeme.start()):
            return lexeme.start()
        depth += (lexeme[0] == "{") - (lexeme[0] == "}")
    return None


def _text(value: object) -> str:
    if isinstance(value, str):
        text = value
    elif isinstance(value, timedelta):
        text = f"{value.total_seconds():g}s"
    else:
        text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= MAX_VALUE_CHARS else text[: MAX_VALUE_CHARS - 1] + "…"
