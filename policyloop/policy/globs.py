"""Tool name patterns: `*`, `?` and `[abc]`, in the letter case given."""

import re
from fnmatch import fnmatchcase
from functools import lru_cache
from string import printable

_PART = re.compile(r"\[!?+\]?+[^]]*\]|.", re.DOTALL)


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def api_name(name: str) -> str:
    """The API allows no dot or slash in a name, so MCP's `orders.get` is `orders_get` everywhere."""
    return name.replace(".", "_").replace("/", "_")


def matches(pattern: str, name: str) -> bool:
    pattern, name = api_name(pattern), api_name(name)
    return fnmatchcase(name, pattern) if is_glob(pattern) else name == pattern


def specificity(pattern: str) -> tuple[bool, int]:
    """A name beats a glob, and more literal characters beat fewer."""
    return not is_glob(pattern), sum(not is_glob(part) for part in _PART.findall(pattern))


def covers(pattern: str, other: str) -> bool:
    """Whether `pattern` surely matches every name that `other` does."""
    if is_glob(other) and ("?" in pattern or "[" in pattern + other):
        return pattern in ("*", other)
    return matches(pattern, other)


def overlap(first: str, second: str) -> str | None:
    """A name that both patterns match, if there is one."""
    (head, tail), (other_head, other_tail) = _ends(first), _ends(second)
    if not (head.startswith(other_head) or other_head.startswith(head)):
        return None
    if not (tail.endswith(other_tail) or other_tail.endswith(tail)):
        return None
    left, right = [*_PART.findall(first), ""], [*_PART.findall(second), ""]
    names = {(0, 0): ""}
    reached = [(0, 0)]
    for i, j in reached:
        a, b = left[i], right[j]
        if not a and not b:
            return names[i, j]
        steps = {(i + (a == "*"), j): "", (i, j + (b == "*")): ""}
        if a and b and (char := _shared_character(a, b)):
            steps.setdefault((i + (a != "*"), j + (b != "*")), char)
        for step, char in steps.items():
            if step not in names:
                names[step] = names[i, j] + char
                reached.append(step)
    return None


@lru_cache(maxsize=4096)
def _ends(pattern: str) -> tuple[str, str]:
    literals = re.split(r"[][*?]", pattern)
    return literals[0], literals[-1]


@lru_cache(maxsize=4096)
def _shared_character(a: str, b: str) -> str:
    return next(
        (char for char in (a[0], b[0], *printable) if char != "*" and matches(a, char) and matches(b, char)), ""
    )
