"""The string functions, the string extension and `matches`."""

import operator
import time
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import re2

from policyloop.cel.errors import brief, fault
from policyloop.cel.functions.operators import char_width
from policyloop.cel.functions.registry import FUNCTIONS, Run, Shortcut, costing, declare
from policyloop.cel.lexer import ESCAPES
from policyloop.cel.limits import CHARS_SCANNED_PER_STEP, STEPS_PER_CPU_SECOND, Frame, reserve, spend, too_costly
from policyloop.cel.types import BOOL, INT, STRING, list_of
from policyloop.cel.values import mismatch

MAX_PATTERN_CHARS = 10_000
_QUICK_SEARCH = 4096  # characters times RE2 instructions: even the slowest search of this size is brief
_STEPS_PER_SEARCH = 40
# Unicode's White_Space. Python's own idea of it adds four control characters.
_SPACES = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_QUOTED = str.maketrans({char: f"\\{letter}" for letter, char in ESCAPES.items() if letter not in "'`?"})
_OPTIONS = re2.Options()
_OPTIONS.log_errors, _OPTIONS.never_capture, _OPTIONS.max_mem = False, True, 2 << 20


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


@lru_cache(maxsize=128)
def compile_regex(pattern: str) -> Any:
    if len(pattern) > MAX_PATTERN_CHARS:
        raise fault("bad-regex", f"the pattern is longer than {MAX_PATTERN_CHARS:,} characters", "use `in` and a list")
    try:
        return re2.compile(_utf8(pattern), _OPTIONS)
    except re2.error as error:
        reason = brief(error.args[0].decode(errors="replace"))
        help = "use RE2 syntax, which has no lookaround or backreferences"
        raise fault("bad-regex", f"the pattern is not valid: {reason}", help) from None


def _timed(frame: Frame, work: Run, *arguments: object) -> Any:
    """RE2's work varies a thousandfold for one size of input, so it pays by the CPU time that it took."""
    spend(frame, _STEPS_PER_SEARCH)
    started = time.thread_time()
    try:
        return work(*arguments)
    finally:
        spend(frame, int((time.thread_time() - started) * STEPS_PER_CPU_SECOND))


def _regex(frame: Frame, pattern: str) -> Any:
    return _timed(frame, compile_regex, pattern)


def _search(text: str, regex: Any) -> bool:
    return regex.search(_utf8(text)) is not None


def _matches(frame: Frame, text: str, pattern: str) -> bool:
    regex = _regex(frame, pattern)
    # A search cannot be interrupted, so ever longer samples show first whether the whole is affordable.
    for share in (4096, 512, 64, 8):
        if len(text) // share * regex.programsize > 64 * _QUICK_SEARCH:
            before = frame[0]
            _timed(frame, _search, text[: len(text) // share], regex)
            if 8 * (before - frame[0]) > frame[0]:
                raise too_costly()
    return bool(_timed(frame, _search, text, regex))


def _as_set(pattern: str) -> Any:
    """A set of one pattern says only whether it matches, in half the time of a search of a short text."""
    patterns = re2.Set.SearchSet(_OPTIONS)
    patterns.Add(_utf8(pattern))
    patterns.Compile()
    return patterns


def _in_set(text: str, patterns: Any) -> bool:
    return patterns.Match(_utf8(text)) is not None


def _match_constant(frame: Frame, pattern: object) -> Shortcut | None:
    if not isinstance(pattern, str):
        return None
    longest = _QUICK_SEARCH // _regex(frame, pattern).programsize
    try:
        return Shortcut((str,), _in_set, _timed(frame, _as_set, pattern), longest, _STEPS_PER_SEARCH)
    except re2.error:  # Too large for a set.
        return None


def _test_constant(test: Run, frame: Frame, part: object) -> Shortcut | None:
    return Shortcut((str,), test, part, steps=3) if isinstance(part, str) else None


def _affix(test: Run, frame: Frame, text: str, part: str) -> Any:
    spend(frame, 2 + len(part) // CHARS_SCANNED_PER_STEP)
    return test(text, part)


declare("matches .matches", (STRING, STRING), BOOL, _matches, metered=True)
for _name in ("matches", ".matches"):
    FUNCTIONS[_name].vet, FUNCTIONS[_name].shortcut = _regex, _match_constant
declare(".contains", (STRING, STRING), BOOL, costing(operator.contains), metered=True)
FUNCTIONS[".contains"].shortcut = partial(_test_constant, operator.contains)
for _name, _test in ((".startsWith", str.startswith), (".endsWith", str.endswith)):
    declare(_name, (STRING, STRING), BOOL, partial(_affix, _test), metered=True)
    FUNCTIONS[_name].shortcut = partial(_test_constant, _test)


def _position(text: str, index: int, lowest: int = 0) -> int:
    if lowest <= index <= len(text):
        return index
    message = f"position {brief(index)} is not between {lowest} and {len(text)}"
    raise fault("bad-index", message, "test `size(text)` first")


def _substring(frame: Frame, text: str, start: int, end: int | None = None) -> str:
    start = _position(text, start)
    end = len(text) if end is None else _position(text, end, start)
    reserve(frame, end - start)
    return text[start:end]


def _index_of(text: str, part: str, start: int = 0) -> int:
    return text.find(part, _position(text, start))


def _last_index_of(text: str, part: str, start: int | None = None) -> int:
    head = text if start is None else text[: _position(text, start) + len(part)]
    found = head[::-1].find(part[::-1])  # `rfind` can take quadratic time
    return -1 if found < 0 else len(head) - found - len(part)


def _occurrences(frame: Frame, text: str, part: str, most: int) -> int:
    spend(frame, 10 + len(text) // CHARS_SCANNED_PER_STEP)
    return text.count(part) if most < 0 else min(most, text.count(part))


def _replace(frame: Frame, text: str, old: str, new: str, most: int = -1) -> str:
    count = _occurrences(frame, text, old, most)
    spend(frame, count // 4)
    reserve(frame, max(len(text), count * (len(new) - len(old)) * char_width(text, new) + len(text)))
    return text.replace(old, new, count)


def _split(frame: Frame, text: str, separator: str, most: int = -1) -> list[str]:
    if most == 0:
        return []
    cuts = _occurrences(frame, text, separator, most - 1)
    reserve(frame, len(text))
    spend(frame, 3 * cuts)
    if separator:
        return text.split(separator, cuts)
    cuts = min(cuts, len(text) - 1)
    return [*text[:cuts], text[cuts:]]


def _join(frame: Frame, parts: Sequence[str], separator: str = "") -> str:
    spend(frame, 10 + 2 * len(parts))
    for part in parts:
        if not isinstance(part, str):
            raise mismatch("a string to join", part)
    reserve(frame, (sum(map(len, parts)) + len(separator) * len(parts)) * char_width(separator, *parts))
    return separator.join(parts)


def _trim(frame: Frame, text: str) -> str:
    # Stripping given characters is slow, so the quick kind first shows how many there are to pay for.
    spend(frame, 6 + len(text) // CHARS_SCANNED_PER_STEP)
    spend(frame, (len(text) - len(text.strip())) // 4)
    return text.strip(_SPACES)


def _change_case(change: str, frame: Frame, text: str) -> Any:
    reserve(frame, len(text))
    if text.isascii():
        return getattr(text, change)()
    spend(frame, 6 + len(text) // CHARS_SCANNED_PER_STEP)
    return getattr(_utf8(text), change)().decode("utf-8", "surrogatepass")


for _extra in ((), (INT,)):
    declare(".indexOf", (STRING, STRING, *_extra), INT, costing(_index_of), metered=True)
    declare(".lastIndexOf", (STRING, STRING, *_extra), INT, costing(_last_index_of, 10, 16), metered=True)
    declare(".replace", (STRING, STRING, STRING, *_extra), STRING, _replace, metered=True)
    declare(".split", (STRING, STRING, *_extra), list_of(STRING), _split, metered=True)
    declare(".substring", (STRING, INT, *_extra), STRING, _substring, metered=True)
declare(".join", (list_of(STRING),), STRING, _join, metered=True)
declare(".join", (list_of(STRING), STRING), STRING, _join, metered=True)
declare(".charAt", (STRING, INT), STRING, lambda text, index: text[_position(text, index) : index + 1])
declare(".lowerAscii", (STRING,), STRING, partial(_change_case, "lower"), metered=True)
declare(".upperAscii", (STRING,), STRING, partial(_change_case, "upper"), metered=True)
declare(".trim", (STRING,), STRING, _trim, metered=True)
declare(".reverse", (STRING,), STRING, costing(lambda text: text[::-1], chars_per_step=16), metered=True)
declare("strings.quote", (STRING,), STRING, costing(lambda text: f'"{text.translate(_QUOTED)}"', 10, 1), metered=True)
