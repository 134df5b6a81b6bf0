"""Hides kinds of data in what a tool returns.

A text is searched as it stands, and again each time that its JSON escapes are read. `hiding.py` then puts the marks in.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from policyloop.checks.content import Content
from policyloop.checks.credentials import Span, credentials_in, decode, encode
from policyloop.checks.hiding import Unescaped, hidden
from policyloop.checks.personal import FINDERS
from policyloop.checks.scrub import MAX_PASSES, compiled, spellings

_MAX_ESCAPINGS = 4  # JSON within JSON
_NOT_TEXT = ("type", "media_type", "cache_control", "file_id", "tool_name", "url")  # the API acts on these
_ESCAPED_LETTER = re.compile(r"\\u00(?:3[0-9]|[46][1-9a-fA-F]|[57][0-9aA])")
# A secret that healthy text may hold by chance: a short one, a word or two, a number, the path of a file.
_ORDINARY = re.compile(
    r".{,7}|[A-Z]{,12}|[A-Za-z][a-z]{,11}(?:[ ._-][a-z]{1,12})?|[0-9.]{,11}|[~.]*(?:/[\w .-]+)+\.[a-z0-9]{1,5}"
)
_BEFORE_A_SECRET = re.compile(
    r"""(?i)(?:pass|pwd|secret|token|key|auth|credential)\w{0,12}["']?[ \t]{0,8}[:=][ \t]{0,8}["']?\Z|://[^\s/:]*:\Z"""
)
_GOES_ON = re.compile(r"[.-]?\w")


class Redactor:
    def __init__(self, secrets: Sequence[str], patterns: Sequence[str], named: Mapping[str, str]) -> None:
        """`secrets` are the environment's, `patterns` count as credentials, and `named` are the policy's own kinds."""
        self._secrets = [_Secret(secret) for secret in secrets]
        self._patterns = patterns
        self._named = named

    def content(self, content: Content, kinds: Collection[str]) -> Content:
        """The same object if there is nothing to hide. Images and PDFs are not read."""
        redacted: Content = self._value(content, kinds)
        return redacted

    def _value(self, value: Any, kinds: Collection[str]) -> Any:
        if isinstance(value, str):
            return self.text(value, kinds)
        redacted = value
        if isinstance(value, list):
            redacted = [self._value(item, kinds) for item in value]
        elif isinstance(value, dict) and value.get("type") != "base64":
            redacted = {key: item if key in _NOT_TEXT else self._value(item, kinds) for key, item in value.items()}
        return value if redacted == value else redacted

    def text(self, text: str, kinds: Collection[str]) -> str:
        if not kinds:
            return text
        secrets = self._secrets_in(text)
        if not secrets and all(kind == "environment" for kind in kinds):
            return text
        # Hiding one credential can lay bare the start of the next.
        for _ in range(MAX_PASSES if "credentials" in kinds else 1):
            spans = self._spans(text, kinds, secrets, [], _MAX_ESCAPINGS)
            redacted = hidden(text, spans) if spans else text
            if redacted == text:
                break
            text = redacted
        return text

    def _secrets_in(self, text: str) -> list["_Secret"]:
        """Those that the text may hold, in any spelling. Under the default policy, most results cost only this."""
        if self._secrets and "\\" in text and _ESCAPED_LETTER.search(text):
            return self._secrets
        return [secret for secret in self._secrets if secret.longest_word in text]

    def _spans(
        self, text: str, kinds: Collection[str], secrets: list["_Secret"], found: list[Span], escapings: int
    ) -> list[Span]:
        """`found` are the spans that were found before the last escapes were read."""
        found = [*found, *(span for secret in secrets for span in secret.spans(text)), *self._matches(text, kinds)]
        inner = Unescaped(text) if escapings and "\\" in text else None
        if inner and len(inner.text) < len(text):
            return inner.outwards(self._spans(inner.text, kinds, secrets, inner.inwards(found), escapings - 1))
        # These are looked for only now, or the `n` of a line break would be read as part of what follows it.
        return [*found, *(span for kind in kinds if kind in FINDERS for span in FINDERS[kind](text))]

    def _matches(self, text: str, kinds: Collection[str]) -> list[Span]:
        patterns = [self._named[kind] for kind in kinds if kind in self._named]
        if not patterns and "credentials" not in kinds:
            return []
        data = encode(text)
        spans: list[Span] = []
        if "credentials" in kinds:
            patterns += self._patterns
            spans += credentials_in(data)
        spans += [match.span() for pattern in patterns for match in compiled(pattern).finditer(data)]
        return spans if len(data) == len(text) else _in_characters(data, spans)


class _Secret:
    """One that could be ordinary text is hidden only where it stands as a secret: after a name for one, or in a URL."""

    def __init__(self, value: str) -> None:
        self.longest_word: str = max(re.split("[^A-Za-z0-9]", value), key=len)  # no spelling changes it
        self._spellings = spellings(value)
        self._is_ordinary = bool(_ORDINARY.fullmatch(value))

    def spans(self, text: str) -> Iterator[Span]:
        for spelling in self._spellings:
            end = 0
            while (start := text.find(spelling, end)) >= 0:
                end = start + len(spelling)
                if not self._is_ordinary or _stands_as_secret(text, start, end):
                    yield start, end


def _stands_as_secret(text: str, start: int, end: int) -> bool:
    return not _GOES_ON.match(text, end) and bool(_BEFORE_A_SECRET.search(text, max(0, start - 64), start))


def _in_characters(data: bytes, spans: list[Span]) -> list[Span]:
    """Spans of UTF-8 bytes, as spans of their text."""
    characters, count, done = {}, 0, 0
    for offset in sorted({offset for span in spans for offset in span}):
        boundary = offset
        while boundary < len(data) and data[boundary] & 0xC0 == 0x80:  # within a character
            boundary += 1
        count += len(decode(data[done:boundary]))
        characters[offset], done = count, boundary
    return [(characters[start], characters[end]) for start, end in spans]
