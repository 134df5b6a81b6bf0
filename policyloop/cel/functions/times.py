"""Timestamps and durations. They are Python's own, so they count in microseconds."""

import operator
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from policyloop.cel.errors import CelError, brief, fault
from policyloop.cel.functions.operators import quotient
from policyloop.cel.functions.registry import FUNCTIONS, Run, costing, declare
from policyloop.cel.limits import Frame, spend
from policyloop.cel.types import DURATION, INT, STRING, TIMESTAMP, Type
from policyloop.cel.values import to_utc

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_LONGEST = 2**63 // 1000 * _MICROSECOND
_NANOSECONDS = {"ns": 1, "us": 10**3, "\xb5s": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_AMOUNT = re.compile(rf"(?=\.?\d)(\d{{0,30}})(?:\.(\d{{0,30}}))?({'|'.join(_NANOSECONDS)})", re.ASCII)
_DURATION = re.compile(rf"[+-]?(0|({_AMOUNT.pattern}){{1,16}})", re.ASCII)
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT([01]\d|2[0-3]):\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:[0-5]\d)", re.ASCII)
_OFFSET = re.compile(r"([+-]?)([01]\d|2[0-3]):([0-5]\d)", re.ASCII)


def _out_of_range() -> CelError:
    help = "timestamps run from year 1 to 9999, and durations to 292 years"
    return fault("overflow", "the time is out of range", help)


def _read_duration(text: str) -> timedelta:
    if not _DURATION.fullmatch(text):
        raise fault("bad-duration", f"{brief(text)} is not a duration", 'use h, m, s, ms, us or ns, as in "1h30m"')
    nanoseconds = sum(
        int(whole + fraction) * _NANOSECONDS[unit] // 10 ** len(fraction)
        for whole, fraction, unit in _AMOUNT.findall(text)
    )
    return timedelta(microseconds=nanoseconds // 1000 * (-1 if text[0] == "-" else 1))


def _read_timestamp(text: str) -> datetime:
    try:
        if _TIMESTAMP.fullmatch(text.upper()):
            return to_utc(datetime.fromisoformat(text.upper()))
    except ValueError:
        pass
    raise fault("bad-timestamp", f"{brief(text)} is not a timestamp", 'write it as "2030-01-31T12:00:00Z"')


def _read_zone(frame: Frame, name: str) -> tzinfo:
    if offset := _OFFSET.fullmatch(name):
        ahead = timedelta(hours=int(offset[2]), minutes=int(offset[3]))
        return timezone(-ahead if offset[1] == "-" else ahead)
    if name not in _zones:
        try:
            _zones[name] = ZoneInfo(name[:100])
        except (KeyError, ValueError, OSError, ImportError, TypeError):
            spend(frame, 20_000)  # It searched the disk.
            help = 'give a name such as "Europe/Paris", or an offset such as "+02:00"'
            raise fault("bad-time-zone", f"{brief(name)} is not a time zone", help) from None
    return _zones[name]


_zones: dict[str, tzinfo] = {"UTC": UTC}  # ZoneInfo itself keeps only eight


def _fraction(microseconds: int) -> str:
    return f".{microseconds:06}".removesuffix("000") if microseconds else ""


def _spell_duration(span: timedelta) -> str:
    seconds, microseconds = divmod(abs(span) // _MICROSECOND, 10**6)
    return f"{'-' if span.days < 0 else ''}{seconds}{_fraction(microseconds)}s"


def _spell_timestamp(moment: datetime) -> str:
    return f"{moment.isoformat()[:19]}{_fraction(moment.microsecond)}Z"


def _declare(name: str, parameters: tuple[Type, ...], result: Type, run: Run, steps: int = 24) -> Run:
    """Declare a function that gets its timestamps in UTC, and whose result is held to CEL's range."""

    def in_range(*arguments: Any) -> Any:
        try:
            value = run(*[to_utc(each) if isinstance(each, datetime) else each for each in arguments])
        except OverflowError:
            raise _out_of_range() from None
        if result is DURATION and abs(value) > _LONGEST:
            raise _out_of_range()
        return value

    metered = costing(in_range, steps, chars_per_step=1)
    declare(name, parameters, result, metered, metered=True)
    return metered


def _read_field(read: Callable[[datetime], int], frame: Frame, moment: datetime, zone: str = "UTC") -> int:
    spend(frame, 50)
    try:
        return read(to_utc(moment).astimezone(_read_zone(frame, zone)))
    except OverflowError:
        raise _out_of_range() from None


def _count_units(microseconds: int, span: timedelta) -> int:
    return quotient(span // _MICROSECOND, microseconds)


_declare("duration", (DURATION,), DURATION, lambda span: span)
_declare("timestamp", (TIMESTAMP,), TIMESTAMP, lambda moment: moment)
FUNCTIONS["duration"].vet = _declare("duration", (STRING,), DURATION, _read_duration, 80)
FUNCTIONS["timestamp"].vet = _declare("timestamp", (STRING,), TIMESTAMP, _read_timestamp)
_declare("timestamp", (INT,), TIMESTAMP, lambda seconds: _EPOCH + timedelta(seconds=seconds))
_declare("int", (TIMESTAMP,), INT, lambda moment: (moment - _EPOCH) // timedelta(seconds=1))
_declare("string", (DURATION,), STRING, _spell_duration, 50)
_declare("string", (TIMESTAMP,), STRING, _spell_timestamp, 50)
_declare("+", (DURATION, DURATION), DURATION, operator.add)
_declare("+", (TIMESTAMP, DURATION), TIMESTAMP, operator.add)
_declare("+", (DURATION, TIMESTAMP), TIMESTAMP, operator.add)
_declare("-", (DURATION, DURATION), DURATION, operator.sub)
_declare("-", (TIMESTAMP, DURATION), TIMESTAMP, operator.sub)
_declare("-", (TIMESTAMP, TIMESTAMP), DURATION, operator.sub)

_FIELDS: dict[str, Callable[[datetime], int]] = {
    ".getFullYear": lambda moment: moment.year,
    ".getMonth": lambda moment: moment.month - 1,
    ".getDayOfYear": lambda moment: moment.timetuple().tm_yday - 1,
    ".getDayOfMonth": lambda moment: moment.day - 1,
    ".getDate": lambda moment: moment.day,
    ".getDayOfWeek": lambda moment: moment.isoweekday() % 7,
    ".getHours": lambda moment: moment.hour,
    ".getMinutes": lambda moment: moment.minute,
    ".getSeconds": lambda moment: moment.second,
    ".getMilliseconds": lambda moment: moment.microsecond // 1000,
}
for _name, _read in _FIELDS.items():
    declare(_name, (TIMESTAMP,), INT, partial(_read_field, _read), metered=True)
    declare(_name, (TIMESTAMP, STRING), INT, partial(_read_field, _read), metered=True)
    FUNCTIONS[_name].vet = _read_zone
for _name, _unit in {".getHours": "h", ".getMinutes": "m", ".getSeconds": "s"}.items():
    _declare(_name, (DURATION,), INT, partial(_count_units, _NANOSECONDS[_unit] // 1000))
_declare(".getMilliseconds", (DURATION,), INT, lambda span: _count_units(1000, span) - 1000 * _count_units(10**6, span))
