"""Turns whatever a tool or a model request raised into the facts that a policy decides on."""

import re
from collections.abc import Iterator
from dataclasses import replace
from traceback import walk_tb

from policyloop.checks.fault import Fault, ToolError
from policyloop.checks.library_errors import LOST, attribute, is_wrapper, package_of, read, text_of

__all__ = ["Fault", "ToolError", "classify"]

_MAX_MEMBERS_TOLD = 5
_TRANSPORT = ("timeout", "unavailable")
_LOW_LEVEL = {"builtins", "socket", "ssl", "http", "asyncio", "concurrent", "anyio", "trio"}
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):(?:(?:\r?\n[ \t].*)+\n?|(?:\\n  (?:[^\\\n]|\\[^n])*)+)")


def classify(exc: BaseException, now: float) -> Fault:
    """Read an exception and its causes. `now` is epoch seconds, for a Retry-After given as a date. It never raises."""
    try:
        fault = _classify(exc, now, set())
    except Exception:  # nothing is known of it, not even that it had no effect
        fault = Fault(type=type(exc).__name__, message=text_of(exc), may_have_landed=True)
    message = _TRACEBACK.sub("", fault.message).strip() or fault.type
    return replace(fault, message=message.encode(errors="backslashreplace").decode())


def _classify(exc: BaseException, now: float, seen: set[int]) -> Fault:
    readings: list[tuple[BaseException, Fault]] = []
    disowned = False
    fault = Fault()
    for link, suppressed in _chain(exc, seen):
        disowned = not readings and (disowned or suppressed)
        reading = _group(link, now, seen) if isinstance(link, BaseExceptionGroup) else read(link, now)
        if reading is not None and (reading.may_have_landed or not disowned):
            # `raise ... from None` drops the cause's kind, but cannot undo what it may have done.
            readings.append((link, Fault(may_have_landed=True) if disowned else reading))
    if readings:
        stated, *causes = readings
        fault = _stated(stated[0], stated[1], causes) if isinstance(stated[0], ToolError) else _merged(readings)
    if isinstance(exc, BaseExceptionGroup):
        return fault
    message = fault.message
    if not readings or readings[0][0] is not exc:
        own = text_of(exc)
        message = own if message in own else f"{own} ({message})" if own else message
    return replace(fault, type=type(exc).__name__, message=message)


def _chain(exc: BaseException, seen: set[int]) -> Iterator[tuple[BaseException, bool]]:
    """The exception and what led to it, each with whether `from None` hid it."""
    frames: set[object] = set()
    link, suppressed = exc, False
    while isinstance(link, BaseException) and id(link) not in seen:
        seen.add(id(link))
        yield link, suppressed
        frames.update(frame for frame, _ in walk_tb(link.__traceback__))
        # urllib and urllib3 keep the cause in `reason`.
        causes = (link.__cause__, attribute(link, "reason"), *link.args[:2], link.__context__)
        cause = next((each for each in causes if isinstance(each, BaseException)), None)
        if cause is None:
            return
        implicit = not any(cause is each for each in causes[:-1])
        if implicit and cause.__traceback__ and cause.__traceback__.tb_frame not in frames:
            return  # the host was handling this one when it started the run
        link, suppressed = cause, implicit and link.__suppress_context__


def _merged(readings: list[tuple[BaseException, Fault]]) -> Fault:
    """The outermost reading, made more exact by those beneath it."""
    while len(readings) > 1 and is_wrapper(readings[0][0]) and readings[1][1].kind in _TRANSPORT:
        (_, outer), (link, inner), *rest = readings
        kind = "timeout" if outer.kind == "timeout" else inner.kind
        readings = [(link, replace(inner, kind=kind, message=inner.message or outer.message)), *rest]
    fault = replace(readings[0][1], may_have_landed=_may_have_landed(readings))
    if fault.kind in _TRANSPORT and not fault.status:
        fault.code = fault.code or next((each.code for _, each in readings if each.code), "")
        fault.transient &= fault.code != "CERTIFICATE_VERIFY_FAILED"
    return fault


def _may_have_landed(readings: list[tuple[BaseException, Fault]]) -> bool:
    """Any link counts: a tool may have timed out first, and then failed in some other way."""
    connecting = False
    for link, reading in readings:
        low_level = package_of(link) in _LOW_LEVEL
        if not reading.may_have_landed:
            # Under a library's "could not connect", a bare timeout or reset only says why.
            connecting = reading.kind in _TRANSPORT and not low_level
        elif not (connecting and (low_level or is_wrapper(link))):
            return True
    return False


def _stated(error: ToolError, fault: Fault, causes: list[tuple[BaseException, Fault]]) -> Fault:
    """A tool's own word stands, and its causes fill in what it left out."""
    cause = _merged(causes) if causes else Fault()
    landed = error.outcome_unknown
    if landed is None:
        landed = cause.may_have_landed or (fault.may_have_landed and not cause.transient)
    return replace(
        fault,
        status=fault.status or cause.status,
        code=fault.code or cause.code,
        retry_after=cause.retry_after if error.retry_after is None else fault.retry_after,
        may_have_landed=landed,
    )


def _group(group: BaseExceptionGroup[BaseException], now: float, seen: set[int]) -> Fault:
    """A retry must suit every member, and any member may have landed."""
    members = [_classify(member, now, seen) for member in group.exceptions if id(member) not in seen] or [LOST]
    messages = list(dict.fromkeys(member.message or member.type for member in members))
    return replace(
        min(members, key=lambda member: (not member.may_have_landed, member.transient)),
        message="; ".join(messages[:_MAX_MEMBERS_TOLD]),
        retry_after=max(member.retry_after for member in members),
        transient=all(member.transient for member in members),
    )
