"""What a failure comes down to, and the exception with which a tool says so itself."""

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import get_args

from policyloop.policy.variables import ErrorKind


@dataclass(slots=True)
class Fault:
    kind: ErrorKind = "failed"
    type: str = ""
    status: int = 0
    code: str = ""
    message: str = ""
    field: str = ""
    value: str = ""
    hint: str = ""
    retry_after: float = 0.0
    transient: bool = False
    may_have_landed: bool = False  # if the call was a write, its outcome is unknown


class ToolError(Exception):
    """Raise it from a tool to say what went wrong.

    The kinds `rate_limited`, `timeout` and `unavailable` are transient, and so is an error with a `retry_after`.
    After a write, `timeout`, `unavailable`, a 5xx status or a cause like them leaves the outcome unknown,
    unless `outcome_unknown` says otherwise.
    """

    def __init__(
        self,
        message: str,
        *,
        kind: ErrorKind = "failed",
        field: str = "",
        hint: str = "",
        retry_after: float | timedelta | None = None,
        status: int = 0,
        code: str = "",
        outcome_unknown: bool | None = None,
    ) -> None:
        if kind not in get_args(ErrorKind):
            raise ValueError(f"kind must be one of {', '.join(get_args(ErrorKind))}, not {kind!r}")
        seconds = retry_after.total_seconds() if isinstance(retry_after, timedelta) else retry_after
        if seconds is not None and not (isinstance(seconds, int | float) and math.isfinite(seconds)):
            raise ValueError(f"retry_after must be a number of seconds or a timedelta, not {retry_after!r}")
        super().__init__(message)
        self.message = str(message)
        self.kind = kind
        self.field = str(field or "")
        self.hint = str(hint or "")
        self.retry_after = None if seconds is None else max(0.0, float(seconds))
        self.status = int(status or 0)
        self.code = str(code or "")
        self.outcome_unknown = None if outcome_unknown is None else bool(outcome_unknown)


class ReportedError(ToolError):
    """A failure that reached us only as text, from an MCP server or a framework. Its wording is all that we know."""
