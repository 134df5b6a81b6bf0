"""What one exception says by itself, by the conventions of the library that raised it."""

import re
from dataclasses import replace
from typing import Any

from policyloop.checks.errors.commands import read_command
from policyloop.checks.errors.common import (
    DENIED,
    FAILED,
    INVALID,
    LIMITED,
    LOST,
    NOT_FOUND,
    REFUSED,
    TIMED_OUT,
    UNKNOWN,
    attribute,
    class_names,
    table,
    text_of,
)
from policyloop.checks.errors.databases import read_database
from policyloop.checks.errors.http import by_status, read_http
from policyloop.checks.errors.network import read_network
from policyloop.checks.fault import Fault, ToolError
from policyloop.checks.violation import field_path

_GRPC = table(
    (INVALID, "INVALID_ARGUMENT OUT_OF_RANGE"),
    (NOT_FOUND, "NOT_FOUND"),
    (FAILED, "ALREADY_EXISTS FAILED_PRECONDITION ABORTED UNIMPLEMENTED"),
    (DENIED, "PERMISSION_DENIED UNAUTHENTICATED"),
    (LIMITED, "RESOURCE_EXHAUSTED"),
    (TIMED_OUT, "DEADLINE_EXCEEDED"),
    (LOST, "UNAVAILABLE"),
)
# -32600 is not a refusal: the SDK makes one up when a server has answered 202, or 200 with a page.
_MCP = table((TIMED_OUT, "-32001"), (LOST, "-32000"), (INVALID, "-32602"), (NOT_FOUND, "-32601 -32002"))


def read(exc: BaseException, now: float) -> Fault | None:
    """None if the exception is not one that we know."""
    if isinstance(exc, ToolError):
        return _tool_error(exc)
    fault = _rpc(exc) or read_database(exc) or read_command(exc) or read_http(exc, now) or read_network(exc)
    return fault and replace(fault, message=fault.message or text_of(exc))


def read_validation(exc: Any, *, is_about_input: bool) -> Fault | None:
    """pydantic's error, less the values that it quotes: they may be the tool's own, and secret."""
    if not {"pydantic_core.ValidationError", "pydantic.ValidationError"} & set(class_names(exc)):
        return None
    errors = exc.errors()
    whole = "input" if is_about_input else "value"
    message = "; ".join(f"{field_path(each['loc']) or whole}: {each['msg']}" for each in errors[:20])
    if is_about_input:
        return replace(INVALID, code=errors[0]["type"], message=message, field=field_path(errors[0]["loc"]))
    model = attribute(exc, "title") or "expected"
    return Fault(code=errors[0]["type"], message=f"The tool could not read data as {model}: {message}")


def _tool_error(error: ToolError) -> Fault:
    fault = {"rate_limited": LIMITED, "timeout": TIMED_OUT, "unavailable": LOST}.get(error.kind, Fault(error.kind))
    if error.status >= 400:
        implied = by_status(error.status)
        landed = fault.may_have_landed or implied.may_have_landed
        fault = implied if error.kind == "failed" else replace(fault, may_have_landed=landed)
    fault = replace(fault, status=error.status, code=error.code, message=error.message, field=error.field)
    transient = fault.transient or error.retry_after is not None
    return replace(fault, hint=error.hint, retry_after=error.retry_after or 0.0, transient=transient)


def _rpc(exc: Any) -> Fault | None:
    names = set(class_names(exc))
    if names & {"MCPError", "McpError"}:
        code = str(attribute(exc, "error.code") or "")
        return replace(_MCP.get(code, UNKNOWN), code=code)
    if "grpc.RpcError" not in names or not hasattr(exc, "details"):
        return None
    code, details = exc.code().name, exc.details() or ""
    fault = _GRPC.get(code, UNKNOWN)
    if code == "UNAVAILABLE" and re.match(
        "failed to connect to all addresses|DNS resolution|errors resolving", details
    ):
        fault = REFUSED
    elif code == "RESOURCE_EXHAUSTED" and "larger than max" in details:  # it may be the reply that was too large
        fault = UNKNOWN
    return replace(fault, code=code, message=f"{code}: {details}")
