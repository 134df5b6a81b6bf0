"""Takes credentials out of error text and logs."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

import re2

from policyloop.checks.credentials import (
    MARK,
    NO_SECRET,
    REDACTED,
    Span,
    credentials_in,
    decode,
    encode,
    is_opaque,
    is_secret_name,
    snake_case,
)

_MAX_DEPTH = 100
MAX_PASSES = 5
_STOCK_PASSWORDS = re.compile(
    r"(?i)password|postgres(?:ql)?|secret|testing|example|default|localhost|rabbitmq|mongodb|docker|development"
    r"|production|placeholder|unused|database|private|public|\d{,7}"
)


@lru_cache(maxsize=256)
def compiled(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(encode(pattern), options)
    except re2.error as error:
        raise ValueError(f"{pattern!r} is not a valid RE2 pattern: {decode(error.args[0])}") from None


class Scrubber:
    """Hides credential shapes, the given `secrets` (as they are, escaped or URL-encoded), and matches of `patterns`."""

    def __init__(self, secrets: Iterable[str] = (), patterns: Iterable[str] = ()) -> None:
        self._secrets = {encode(form) for secret in secrets if secret.strip() for form in spellings(secret)}
        self._patterns = [compiled(pattern) for pattern in patterns]

    def text(self, text: str) -> str:
        data = encode(text)
        for _ in range(MAX_PASSES):  # hiding one credential can lay bare the start of the next
            spans = list(credentials_in(data))
            spans += [span for secret in self._secrets if secret in data for span in _occurrences(secret, data)]
            spans += [match.span() for pattern in self._patterns for match in pattern.finditer(data)]
            if (hidden := _hide(data, [(start, end) for start, end in spans if start < end])) == data:
                break
            data = hidden
        return decode(data)

    def value(self, value: Any, _depth: int = 0) -> Any:
        """A scrubbed copy of a JSON value, in which the values of secret-named keys are hidden as well."""
        if value is None or isinstance(value, int | float):
            return value
        if not isinstance(value, Mapping | list | tuple):
            return self.text(str(value))
        if _depth >= _MAX_DEPTH:
            return "[nested too deeply]"
        if not isinstance(value, Mapping):
            return self._words(value) or [self.value(item, _depth + 1) for item in value]
        return {
            self.text(str(key)): REDACTED if _is_secret_field(str(key), item) else self.value(item, _depth + 1)
            for key, item in value.items()
        }

    def _words(self, items: list[Any] | tuple[Any, ...]) -> list[str] | None:
        """A list of strings may be a command, in which the word before a credential is what gives it away."""
        if not all(isinstance(item, str) for item in items) or not any(item.startswith("-") for item in items):
            return None
        text = json.dumps([self.text(item) for item in items])
        try:
            words: list[str] = json.loads(self.text(text))
        except ValueError:  # what was hidden took a quote with it
            return [REDACTED]
        return words


def find_credential(text: str) -> Span | None:
    """Where the first credential in the text starts and ends."""
    data = encode(text)
    span = min(credentials_in(data), default=None)
    return span and (len(decode(data[: span[0]])), len(decode(data[: span[1]])))


def secret_values(environ: Mapping[str, str]) -> list[str]:
    """The secrets in an environment, less those so short or common that hiding them would mangle ordinary text."""
    found = []
    for variable, value in environ.items():
        name, value = snake_case(variable), value.strip()
        is_path = re.fullmatch(r"(?:~|\.*)(?:/[a-z0-9_.-]+)+/?|[A-Za-z]:\\.*", value)
        maybe = re.search(r"(?:^|_)(?:key|pass|pat|tokens?|secret|password|salt|webhook)(?:_|$)", name)
        surely = (is_secret_name(name) and not name.endswith("tokens")) or name.endswith("_pass")
        is_pointer = is_path or re.search(r"^(?:old)?pwd$|_(?:file|path|dir|name|id|url|uri|endpoint|sock)$", name)
        is_public = re.search(r"(?:^|_)(?:public|publishable)_", name)
        if not is_pointer and (surely or (maybe and is_opaque(value) and not is_public)):
            found.append(value)
        if "=" in value or "://" in value:  # a URL or a connection string
            data = encode(value)
            inside = [decode(data[start:end]) for start, end in credentials_in(data)]
            found += [*inside, *map(unquote, inside)]
    usable = (v for v in found if len(v) >= 6 and not NO_SECRET.fullmatch(v) and not _STOCK_PASSWORDS.fullmatch(v))
    return list(dict.fromkeys(usable))


def spellings(secret: str) -> set[str]:
    data = encode(secret)
    return {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(data), quote(data, safe=""), quote_plus(data)}


def _occurrences(part: bytes, data: bytes) -> Iterator[Span]:
    end = 0
    while (start := data.find(part, end)) >= 0:
        yield start, (end := start + len(part))


def _hide(data: bytes, spans: list[Span]) -> bytes:
    if not spans:
        return data
    kept: list[bytes] = []
    position = 0
    for start, end in sorted((*spans, *_occurrences(MARK, data))):  # a match within a mark leaves the mark as it is
        if start > position or not kept:
            kept.append(data[position:start])
        position = max(position, end)
    return MARK.join([*kept, data[position:]])


def _is_secret_field(key: str, value: object) -> bool:
    name = snake_case(key)
    if value is None or isinstance(value, bool) or (name.endswith("tokens") and isinstance(value, int | float)):
        return False
    return is_secret_name(name)
