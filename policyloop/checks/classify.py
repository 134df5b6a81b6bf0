"""Turns whatever a tool or a model request raised into the facts that a policy decides on.

A failure may have landed unless we can show that it did not. Each exception in the chain of causes must be one of:

- a refusal that we recognise (`errors/libraries.py`), with no request before it (`errors/earlier.py`);
- a `ToolError`, or the tool's own `raise` (`errors/origin.py`) in words that raise no doubt (`errors/wording.py`);
- a failure on the call's own input (`errors/own_input.py`).
"""

import re
from collections.abc import Iterator, Mapping
from contextvars import Context
from dataclasses import dataclass, field, replace
from typing import Any

from policyloop.checks.errors.commands import last_line
from policyloop.checks.errors.common import LOST, UNKNOWN, attribute, frames_of, package_of, text_of
from policyloop.checks.errors.earlier import earlier_tries, follows_a_write, has_retried, held_replies, may_have_retried
from policyloop.checks.errors.libraries import read, read_validation
from policyloop.checks.errors.network import is_wrapper
from policyloop.checks.errors.origin import FRAMEWORKS, ToolCode
from policyloop.checks.errors.own_input import is_about_input
from policyloop.checks.errors.wording import read_wording
from policyloop.checks.fault import Fault, ReportedError, ToolError
from policyloop.policy.model import ErrorWording
from policyloop.policy.variables import OUTAGES

_TRANSLATORS = FRAMEWORKS | {"sqlalchemy", "django"}
_MAX_MEMBERS_TOLD = 5
_LOW_LEVEL = {"builtins", "socket", "ssl", "http", "asyncio", "concurrent", "anyio", "trio"}
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):(?:(?:\r?\n[ \t].*)+\n?|(?:\\n  (?:[^\\\n]|\\[^n])*)+)")


def classify(
    exc: BaseException,
    now: float,
    *,
    tool: str = "",
    input: Mapping[str, Any] | None = None,
    is_write: bool = False,
    wording: ErrorWording | None = None,
    context: Context | None = None,
) -> Fault:
    """Read an exception and its causes. It never raises.

    `now` is epoch seconds, for a Retry-After given as a date. The keywords are for a tool's failure: its name, the
    input that it was given, the policy's `[errors]`, and the context variables as the attempt left them. The kind of
    a write that may have landed tells of the request in doubt, which need not be the one that failed last.
    """
    try:
        fault = _Classifier(now, ToolCode(exc, tool), input or {}, is_write, wording, context).classify(exc)
    except Exception:  # nothing is known of it, not even that it had no effect
        fault = Fault(type=type(exc).__name__, message=text_of(exc), may_have_landed=True)
    message = _TRACEBACK.sub("", fault.message).strip() or fault.type
    return replace(fault, message=message.encode(errors="backslashreplace").decode())


@dataclass
class _Link:
    """One exception of a chain."""

    error: BaseException
    is_hidden: bool  # by `raise ... from None`
    reading: Fault | None = None  # what it says by itself
    is_recognised: bool = False  # then the reading also says whether anything may have been done
    is_about_input: bool = False


@dataclass
class _Classifier:
    now: float
    code: ToolCode
    input: Mapping[str, Any]
    is_write: bool
    wording: ErrorWording | None
    context: Context | None
    seen: set[int] = field(default_factory=set)

    def classify(self, exc: BaseException) -> Fault:
        links = list(_chain(exc, self.seen))
        for link in links:
            self._read(link)
        fault = _described(links)
        if _states_outcome(exc):
            return fault
        doubts = [each for each in self._doubts(links) if each.may_have_landed]
        if not (doubts or fault.may_have_landed):
            return fault
        fault = replace(fault, may_have_landed=True)
        if not self.is_write or fault.kind in OUTAGES:
            return fault
        doubts += [link.reading for link in links if link.reading and link.reading.may_have_landed]
        if outage := next((each for each in doubts if each.kind in OUTAGES), None):
            return replace(fault, kind=outage.kind, field="")
        if fault.kind == "invalid_input":  # the model would correct the call, and send it again
            return replace(fault, kind="failed", field="")
        return fault

    def _read(self, link: _Link) -> None:
        error = link.error
        if isinstance(error, BaseExceptionGroup):
            link.reading, link.is_recognised = self._group(error), True
            return
        link.reading = read(error, self.now)
        link.is_recognised = link.reading is not None
        if not link.is_recognised:
            link.is_about_input = is_about_input(error, self.code, self.input)
            link.reading = read_validation(error, is_about_input=link.is_about_input)

    def _doubts(self, links: list[_Link]) -> Iterator[Fault]:
        """All that speaks against a known failure, beyond what the exceptions say by themselves."""
        is_inside = False  # among the causes that a library has caught, and summed up in its own error
        for link in links:
            error = link.error
            if _states_outcome(error):
                return
            is_own = isinstance(error, ToolError) or self.code.raised(error)
            yield from earlier_tries(error, self.context)
            yield from held_replies(error, self.code, is_explained=is_own)
            if is_inside and not self.code.caught(error):
                continue
            yield from self._worded(link)
            if is_own and has_retried(error, self.code, self.input):
                yield UNKNOWN
            is_translated = link is not links[-1] and link.reading is None and _is_translation(error)
            if is_translated and may_have_retried(error, self.code, self.input):
                yield UNKNOWN
            is_inside = not (is_own or is_translated)
            if is_inside and not self._is_shown(link, links[0].error):
                yield UNKNOWN

    def _is_shown(self, link: _Link, outermost: BaseException) -> bool:
        """Whether an exception that the tool did not raise itself leaves the failure known."""
        error = link.error
        if link.is_about_input:
            return True
        if link.is_recognised:
            return not (may_have_retried(error, self.code, self.input) or follows_a_write(error, self.code))
        if error is outermost:
            return False
        if isinstance(outermost, ToolError) and outermost.kind != "failed":  # the tool has said what this one meant
            return True
        # `except KeyError: raise ValueError("no such order")`, wherever the orders came from.
        return isinstance(error, KeyError) and any(key in self.input.values() for key in error.args)

    def _worded(self, link: _Link) -> Iterator[Fault]:
        error = link.error
        if self.wording is None or link.is_about_input:
            return
        if isinstance(error, ReportedError):
            texts = [error.message]
        elif link.reading is None:
            texts = [type(error).__name__, text_of(error)]
        else:
            texts = [last_line(attribute(error, "stderr"))]
        for text in texts:
            for value in self.input.values():  # an error that quotes the input does not mean its words
                text = text.replace(f"'{value}'", "''") if isinstance(value, str) else text
            if fault := read_wording(text, self.wording):
                yield fault

    def _group(self, group: BaseExceptionGroup[BaseException]) -> Fault:
        """A retry must suit every member, and any member may have landed."""
        members = [self.classify(member) for member in group.exceptions if id(member) not in self.seen] or [LOST]
        messages = list(dict.fromkeys(member.message or member.type for member in members))
        return replace(
            min(members, key=_gravity),
            message="; ".join(messages[:_MAX_MEMBERS_TOLD]),
            retry_after=max(member.retry_after for member in members),
            transient=all(member.transient for member in members),
        )


def _gravity(fault: Fault) -> tuple[bool, bool, bool]:
    """The gravest sorts first: an outage that may have landed, any other doubt, then what a retry will not mend."""
    is_lost = fault.may_have_landed and fault.kind in OUTAGES
    return not is_lost, not fault.may_have_landed, fault.transient


def _states_outcome(exc: BaseException) -> bool:
    return isinstance(exc, ToolError) and exc.outcome_unknown is not None


def _is_translation(exc: BaseException) -> bool:
    """Whether its class, or the code that raised it, is of a package that only hands errors on."""
    return any(package_of(each) in _TRANSLATORS for each in (exc, *frames_of(exc)[-1:]))


def _described(links: list[_Link]) -> Fault:
    """What the exceptions that we know say, together."""
    exc = links[0].error
    readings: list[tuple[BaseException, Fault]] = []
    disowned = False
    for link in links:
        disowned = not readings and (disowned or link.is_hidden)
        if link.reading is not None and (link.reading.may_have_landed or not disowned):
            # `raise ... from None` drops the cause's kind, but cannot undo what it may have done.
            readings.append((link.error, UNKNOWN if disowned else link.reading))
    fault = Fault()
    if readings:
        stated, *causes = readings
        fault = _stated(stated[0], stated[1], causes) if isinstance(stated[0], ToolError) else _merged(readings)
    if isinstance(exc, BaseExceptionGroup):
        return fault
    message = fault.message
    if not readings or readings[0][0] is not exc:
        own = text_of(exc)
        message = own if message in own else f"{own} ({message})" if own else message
    name = "ToolError" if isinstance(exc, ReportedError) else type(exc).__name__
    return replace(fault, type=name, message=message)


def _chain(exc: BaseException, seen: set[int]) -> Iterator[_Link]:
    """The exception and what led to it."""
    frames: set[object] = set()
    link, suppressed = exc, False
    while isinstance(link, BaseException) and id(link) not in seen:
        seen.add(id(link))
        yield _Link(link, suppressed)
        frames.update(frames_of(link))
        # urllib and urllib3 keep the cause in `reason`.
        causes = (link.__cause__, attribute(link, "reason"), *link.args[:2], link.__context__)
        cause = next((each for each in causes if isinstance(each, BaseException)), None)
        if cause is None:
            return
        implicit = not any(cause is each for each in causes[:-1])
        if implicit and cause.__traceback__ and cause.__traceback__.tb_frame not in frames:
            return  # the host was handling this one when it started the run
        link, suppressed = cause, implicit and link.__suppress_context__


def _is_wrapper(exc: BaseException, reading: Fault) -> bool:
    return is_wrapper(exc) and not reading.status


def _merged(readings: list[tuple[BaseException, Fault]]) -> Fault:
    """The outermost reading, made more exact by those beneath it."""
    while len(readings) > 1 and _is_wrapper(*readings[0]) and readings[1][1].kind in OUTAGES:
        (_, outer), (link, inner), *rest = readings
        kind = "timeout" if outer.kind == "timeout" else inner.kind
        readings = [(link, replace(inner, kind=kind, message=inner.message or outer.message)), *rest]
    fault = replace(readings[0][1], may_have_landed=_may_have_landed(readings))
    if fault.kind in OUTAGES and not fault.status:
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
            connecting = reading.kind in OUTAGES and not low_level
        elif not (connecting and (low_level or _is_wrapper(link, reading))):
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
