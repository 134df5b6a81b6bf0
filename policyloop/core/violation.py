"""How a mistake in a call's input is put into words."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice

MAX_VALUE_CHARS = 200
_MAX_WORD_CHARS = 100
_MAX_CANDIDATES = 10_000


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


def nearest(word: str, candidates: Iterable[str]) -> str:
    """The candidate that `word` most likely meant, or "" if none is close."""
    if len(word) > _MAX_WORD_CHARS or not (wanted := _bare(word)):
        return ""
    known = {_bare(each): each for each in islice(candidates, _MAX_CANDIDATES) if len(each) <= _MAX_WORD_CHARS}
    if wanted in known:
        return known[wanted]
    close = get_close_matches(wanted, _most_alike(wanted, known), n=1, cutoff=0.7)
    starts = [each for each in known if len(wanted) > 1 and each.startswith(wanted)]
    parts = [each for each in known if min(len(each), len(wanted)) > 2 and (each in wanted or wanted in each)]
    best = min(starts or close or parts, key=lambda each: abs(len(each) - len(wanted)), default=None)
    return "" if best is None else known[best]


def _bare(word: str) -> str:
    return re.sub(r"[\s_.-]", "", word.casefold())


def _most_alike(word: str, candidates: Iterable[str]) -> list[str]:
    """The few that share most pairs of letters with `word`: a full comparison is too slow for thousands."""
    pairs = {word[at : at + 2] for at in range(len(word) - 1)}
    return sorted(candidates, key=lambda each: len(each) - 3 * sum(pair in each for pair in pairs))[:50]
