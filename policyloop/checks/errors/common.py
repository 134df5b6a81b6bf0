"""The usual readings of an error, and ways to look at an exception that cannot raise."""

import re
from collections.abc import Iterator
from traceback import walk_tb
from types import FrameType
from typing import Any

from policyloop.checks.fault import Fault

_MAX_BODY_CHARS = 1000

# Nothing was done.
FAILED = Fault()
INVALID = Fault("invalid_input")
NOT_FOUND = Fault("not_found")
DENIED = Fault("denied")
LIMITED = Fault("rate_limited", transient=True)
REFUSED = Fault("unavailable", transient=True)
NEVER_BEGAN = Fault("timeout", transient=True)
ROLLED_BACK = Fault(transient=True)

# Something may have been done.
LOST = Fault("unavailable", transient=True, may_have_landed=True)
TIMED_OUT = Fault("timeout", transient=True, may_have_landed=True)
UNKNOWN = Fault(may_have_landed=True)


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def table(*rows: tuple[Fault, str]) -> dict[str, Fault]:
    return {name: fault for fault, text in rows for name in names(text)}


def attribute(holder: object, path: str) -> Any:
    """The attribute (or key, in a dict) at a dotted path, or None if it is absent or raises."""
    try:
        for name in path.split("."):
            holder = holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)
    except Exception:
        return None
    return holder


def text_of(exc: BaseException) -> str:
    try:
        return str(exc)
    except Exception:
        return ""


def first_text(*values: object) -> str:
    return next((value for value in values if isinstance(value, str) and value), "")


def package_of(value: object) -> str:
    """The top-level package of a frame's code, or of any other value's class."""
    module = value.f_globals.get("__name__") if type(value) is FrameType else type(value).__module__
    return str(module).partition(".")[0]


def class_names(exc: BaseException) -> Iterator[str]:
    """Each class of the exception, with its package and without, the most exact first."""
    for cls in type(exc).__mro__:
        yield f"{cls.__module__.partition('.')[0]}.{cls.__name__}"
        yield cls.__name__


def frames_of(exc: BaseException) -> list[FrameType]:
    """From the frame that caught the exception to the one that raised it."""
    return [frame for frame, _ in walk_tb(exc.__traceback__)]


def with_body(message: str, body: object) -> str:
    if isinstance(body, bytes):
        body = body[: _MAX_BODY_CHARS * 8].decode(errors="replace")
    if not isinstance(body, str) or "\0" in body or re.match(r"(?i)\s*<(!doctype html|html)", body):
        return message
    text = shortened(body.strip())
    return message if text in message else f"{message}\n{text}"


def shortened(text: str) -> str:
    """Cut between words: half a credential would get past the scrubber."""
    if len(text) <= _MAX_BODY_CHARS:
        return text
    return text[: max(text.rfind(mark, 0, _MAX_BODY_CHARS) for mark in " \n\"',") + 1] + "..."
