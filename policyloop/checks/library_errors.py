"""What one exception says, by the conventions of the library that raised it. No such library is imported."""

import errno
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC
from email.utils import parsedate_to_datetime
from traceback import walk_tb
from typing import Any

from policyloop.checks.fault import Fault, ToolError
from policyloop.checks.violation import field_path

_MAX_BODY_CHARS = 1000
_MAX_RETRY_AFTER = 365 * 86400.0
_HTTP_CLIENTS = ("httpx", "aiohttp", "urllib3")

FAILED = Fault()
INVALID = Fault("invalid_input")
NOT_FOUND = Fault("not_found")
DENIED = Fault("denied")
LIMITED = Fault("rate_limited", transient=True)
REFUSED = Fault("unavailable", transient=True)
LOST = Fault("unavailable", transient=True, may_have_landed=True)
NEVER_BEGAN = Fault("timeout", transient=True)
TIMED_OUT = Fault("timeout", transient=True, may_have_landed=True)
BROKE_OFF = Fault(may_have_landed=True)


def _table(*rows: tuple[Fault, str]) -> dict[str, Fault]:
    return {name: fault for fault, names in rows for name in names.split()}


# They say that the transport failed, and leave the rest to their cause.
_WRAPPERS = _table(
    (LOST, "ConnectionError APIConnectionError URLError MaxRetryError ProxyError ClientOSError ServiceResponseError"),
    (LOST, "requests.SSLError urllib3.SSLError botocore.SSLError HTTPClientError"),
    (TIMED_OUT, "APITimeoutError"),
)
_CLASSES = _WRAPPERS | _table(
    (REFUSED, "ConnectError ClientConnectorError NewConnectionError EndpointConnectionError ConnectionRefusedError"),
    (REFUSED, "gaierror herror SSLCertVerificationError RetryableError"),
    (NEVER_BEGAN, "ConnectTimeout ConnectTimeoutError ConnectionTimeout ConnectionTimeoutError PoolTimeout"),
    (NEVER_BEGAN, "EmptyPoolError sqlalchemy.TimeoutError"),
    (TIMED_OUT, "TimeoutError Timeout TimeoutException TimeoutExpired ReadTimeoutError ServerTimeoutError"),
    (LOST, "ConnectionResetError ConnectionAbortedError BrokenPipeError SSLError NetworkError ProtocolError"),
    (LOST, "ClientConnectionError ClientPayloadError ChunkedEncodingError ConnectionClosedError ConnectionClosed"),
    (LOST, "IncompleteRead IncompleteReadError BadStatusLine SMTPServerDisconnected RetryError"),
    (LOST, "BrokenResourceError ClosedResourceError EndOfStream"),
    (BROKE_OFF, "CancelledError KeyboardInterrupt BrokenExecutor TooManyRedirects DecodingError ContentDecodingError"),
    (BROKE_OFF, "requests.JSONDecodeError LineTooLong"),
    (FAILED, "LocalProtocolError UnsupportedProtocol"),
    (NOT_FOUND, "FileNotFoundError"),
    (DENIED, "PermissionError NoCredentialsError CredentialsError"),
    (INVALID, "ParamValidationError"),
)
_ERRNOS = _table((REFUSED, "ENETUNREACH EHOSTUNREACH ENETDOWN EHOSTDOWN EADDRNOTAVAIL"), (LOST, "ENETRESET ENOTCONN"))
_STATUSES = _table(
    (INVALID, "400 413 414 415 422"),
    (DENIED, "401 402 403 407 451"),
    (NOT_FOUND, "404 410"),
    (LIMITED, "429"),
    (REFUSED, "425"),
    (TIMED_OUT, "408 504 524"),
    (BROKE_OFF, "302 303 499 501 505"),  # a form's handler redirects once it has done the work
)
_VENDOR_CODES = _table(
    (LIMITED, "Throttling ThrottlingException ThrottledException RequestThrottled RequestThrottledException SlowDown"),
    (LIMITED, "TooManyRequestsException ProvisionedThroughputExceededException RequestLimitExceeded ratelimited"),
    (Fault("rate_limited"), "enforced_spend_limit_reached contract_spend_limit_reached insufficient_quota"),
    (DENIED, "AccessDenied AccessDeniedException UnrecognizedClientException ExpiredToken ExpiredTokenException"),
    (NOT_FOUND, "ResourceNotFoundException QueueDoesNotExist AWS.SimpleQueueService.NonExistentQueue NoSuchEntity"),
    (FAILED, "ConditionalCheckFailedException"),
)
_STREAM_ERRORS = _table(
    (LOST, "overloaded_error api_error"),
    (TIMED_OUT, "timeout_error"),
    (LIMITED, "rate_limit_error"),
    (INVALID, "invalid_request_error request_too_large"),
    (DENIED, "authentication_error permission_error billing_error"),
    (NOT_FOUND, "not_found_error"),
)
_GRPC = _table(
    (INVALID, "INVALID_ARGUMENT OUT_OF_RANGE"),
    (NOT_FOUND, "NOT_FOUND"),
    (DENIED, "PERMISSION_DENIED UNAUTHENTICATED"),
    (LIMITED, "RESOURCE_EXHAUSTED"),
    (TIMED_OUT, "DEADLINE_EXCEEDED"),
    (LOST, "UNAVAILABLE"),
    (BROKE_OFF, "UNKNOWN INTERNAL DATA_LOSS CANCELLED"),
)
_MCP = _table(
    (TIMED_OUT, "-32001"), (LOST, "-32000"), (INVALID, "-32602"), (NOT_FOUND, "-32601 -32002"), (BROKE_OFF, "-32603")
)
# By SQLSTATE, by its two-character class, or by SQLite's primary code.
_DATABASE = _table(
    (INVALID, "22 23 SQLITE_CONSTRAINT SQLITE_MISMATCH"),
    (DENIED, "28 42501 25006 SQLITE_READONLY SQLITE_PERM SQLITE_AUTH"),
    (NOT_FOUND, "42P01 42703 3D000 3F000 P0002"),
    (REFUSED, "08001 08004 53300 55P03 57P03 SQLITE_BUSY SQLITE_LOCKED"),
    (NEVER_BEGAN, "57014"),  # the server rolled the statement back
    (LOST, "08 40003 57P01 57P02 57P05 25P03"),
)


def read(exc: BaseException, now: float) -> Fault | None:
    """What this exception says by itself, or None if it is an ordinary one."""
    if isinstance(exc, ToolError):
        return _tool_error(exc)
    fault = _validation(exc) or _rpc(exc) or _database(exc) or _process(exc) or _http(exc, now) or _transport(exc)
    return fault and replace(fault, message=fault.message or text_of(exc))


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


def package_of(exc: BaseException) -> str:
    return type(exc).__module__.partition(".")[0]


def is_wrapper(exc: BaseException) -> bool:
    return _known_class(exc) in _WRAPPERS and not _status(exc)


def _class_names(exc: BaseException) -> Iterator[str]:
    for cls in type(exc).__mro__:
        yield f"{cls.__module__.partition('.')[0]}.{cls.__name__}"
        yield cls.__name__


def _known_class(exc: BaseException) -> str:
    return next((name for name in _class_names(exc) if name in _CLASSES), "")


def _first_text(*values: object) -> str:
    return next((value for value in values if isinstance(value, str) and value), "")


def _tool_error(error: ToolError) -> Fault:
    fault = {"rate_limited": LIMITED, "timeout": TIMED_OUT, "unavailable": LOST}.get(error.kind, Fault(error.kind))
    if error.status >= 400:
        by_status = _by_status(error.status)
        landed = fault.may_have_landed or by_status.may_have_landed
        fault = by_status if error.kind == "failed" else replace(fault, may_have_landed=landed)
    fault = replace(fault, status=error.status, code=error.code, message=error.message, field=error.field)
    transient = fault.transient or error.retry_after is not None
    return replace(fault, hint=error.hint, retry_after=error.retry_after or 0.0, transient=transient)


def _validation(exc: Any) -> Fault | None:
    if not {"pydantic_core.ValidationError", "pydantic.ValidationError"} & set(_class_names(exc)):
        return None
    errors = exc.errors()
    message = "; ".join(f"{field_path(each['loc']) or 'input'}: {each['msg']}" for each in errors[:20])
    # The value is left for the referee to read from the call: here it may be the tool's own, and secret.
    return replace(INVALID, code=errors[0]["type"], message=message, field=field_path(errors[0]["loc"]))


def _rpc(exc: Any) -> Fault | None:
    names = set(_class_names(exc))
    if names & {"MCPError", "McpError"}:
        code = str(attribute(exc, "error.code") or "")
        return replace(_MCP.get(code, FAILED), code=code)
    if "grpc.RpcError" not in names or not hasattr(exc, "details"):
        return None
    code, details = exc.code().name, exc.details() or ""
    fault = _GRPC.get(code, FAILED)
    if code == "UNAVAILABLE" and re.match(
        "failed to connect to all addresses|DNS resolution|errors resolving", details
    ):
        fault = REFUSED
    elif code == "RESOURCE_EXHAUSTED" and "larger than max" in details:  # it may be the reply that was too large
        fault = BROKE_OFF
    return replace(fault, code=code, message=f"{code}: {details}")


def _database(exc: BaseException) -> Fault | None:
    if code := _first_text(attribute(exc, "sqlstate"), attribute(exc, "pgcode")):
        return replace(_DATABASE.get(code) or _DATABASE.get(code[:2], FAILED), code=code)
    if code := _first_text(attribute(exc, "sqlite_errorname")):
        return replace(_DATABASE.get("_".join(code.split("_")[:2]), FAILED), code=code)
    if not package_of(exc).startswith("psycopg") or type(exc).__name__ != "OperationalError":
        return None
    text = text_of(exc)  # libpq gives no SQLSTATE for a failed connection
    if not re.match("connection (failed|is bad|to server at)|failed to resolve|could not (connect|translate)", text):
        return LOST
    if re.search("authentication failed|no password supplied|pg_hba|role .* does not exist", text):
        return DENIED
    return NOT_FOUND if "does not exist" in text else REFUSED


def _process(exc: Any) -> Fault | None:
    if "subprocess.CalledProcessError" not in _class_names(exc):
        return None
    fault = BROKE_OFF if exc.returncode < 0 else FAILED
    return replace(fault, code=str(exc.returncode), message=_with_body(text_of(exc), exc.stderr or exc.output))


def _status(exc: BaseException) -> int:
    paths = ("status_code", "http_status", "response.status_code", "response.ResponseMetadata.HTTPStatusCode")
    spoke_http = any(attribute(exc, name) is not None for name in ("headers", "response"))  # or it is an exit status
    vague = ("status", "code") if spoke_http else ()
    statuses = (attribute(exc, path) for path in (*paths, "response.status", *vague))
    return next((int(status) for status in statuses if isinstance(status, int) and 200 <= status < 600), 0)


def _by_status(status: int) -> Fault:
    return _STATUSES.get(str(status)) or (LOST if status >= 500 else BROKE_OFF if status < 300 else FAILED)


def _http(exc: BaseException, now: float) -> Fault | None:
    if not (status := _status(exc)):
        return None
    response, headers = attribute(exc, "response"), _headers(exc)
    codes = ("error_code", "response.Error.Code", "code", "type")
    # aiohttp's `code` is the status again, and warns when read.
    code = "" if package_of(exc) == "aiohttp" else _first_text(*(attribute(exc, path) for path in codes))
    fault = _by_status(status)
    if status < 300:
        fault = _STREAM_ERRORS.get(_first_text(attribute(exc, "type"))) or _transport(exc) or fault
    elif status == 403 and ("retry-after" in headers or headers.get("x-ratelimit-remaining") == "0"):
        fault = LIMITED
    elif status == 409 and package_of(exc) == "anthropic":  # a lock timeout, by that API's convention
        fault = REFUSED
    fault = _VENDOR_CODES.get(code, fault)
    hops = (attribute(each, "status_code") for each in attribute(response, "history") or ())
    fault = replace(fault, may_have_landed=fault.may_have_landed or any(hop in (302, 303) for hop in hops))
    advice = headers.get("x-should-retry") if status >= 400 and code not in _VENDOR_CODES else None
    transient = {"true": True, "false": False}.get(advice or "", fault.transient)
    message = _first_text(attribute(exc, "api_message"))
    if not message:  # `_content` is the body only where it is loaded: reading `text` could wait on the network
        message = _shortened(text_of(exc).partition("\nFor more information check:")[0])
        if attribute(exc, "body") is None:
            message = _with_body(message, attribute(response, "_content"))
    retry_after = _retry_after(headers, now)
    return replace(fault, status=status, code=code, message=message, retry_after=retry_after, transient=transient)


def _headers(exc: BaseException) -> dict[str, str]:
    for path in ("response.headers", "response.ResponseMetadata.HTTPHeaders", "headers"):
        if hasattr(headers := attribute(exc, path), "items"):
            return {str(name).lower(): str(value).strip() for name, value in headers.items()}
    return {}


def _retry_after(headers: dict[str, str], now: float) -> float:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", headers.get(name, "")):
            return min(float(headers[name]) * unit, _MAX_RETRY_AFTER)
    try:
        date = parsedate_to_datetime(headers.get("retry-after", ""))
    except (ValueError, OverflowError):
        return 0.0
    return min(max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now), _MAX_RETRY_AFTER)


def _with_body(message: str, body: object) -> str:
    if isinstance(body, bytes):
        body = body[: _MAX_BODY_CHARS * 8].decode(errors="replace")
    if not isinstance(body, str) or "\0" in body or re.match(r"(?i)\s*<(!doctype html|html)", body):
        return message
    text = _shortened(body.strip())
    return message if text in message else f"{message}\n{text}"


def _shortened(text: str) -> str:
    """Cut between words: half a credential would get past the scrubber."""
    if len(text) <= _MAX_BODY_CHARS:
        return text
    return text[: max(text.rfind(mark, 0, _MAX_BODY_CHARS) for mark in " \n\"',") + 1] + "..."


def _transport(exc: BaseException) -> Fault | None:
    name, number = _known_class(exc), attribute(exc, "errno")
    code = errno.errorcode.get(number, "") if isinstance(exc, OSError) and isinstance(number, int) else ""
    if any(each == "ssl.SSLError" for each in _class_names(exc)):  # its errno is OpenSSL's
        code = _first_text(attribute(exc, "reason"))
    fault = _CLASSES.get(name) or _ERRNOS.get(code)
    if name == "URLError" and not isinstance(attribute(exc, "reason"), OSError):
        return FAILED
    frames = [(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in walk_tb(exc.__traceback__)]
    if fault is None and isinstance(exc, ValueError):  # `response.json()` on a gateway's error page
        is_reply = any(each == "json" and str(module).startswith(_HTTP_CLIENTS) for module, each in frames)
        return BROKE_OFF if is_reply else None
    if fault is None:
        return replace(FAILED, code=code) if code else None
    connecting = frames[-1:] in ([("socket", "create_connection")], [("ssl", "do_handshake")])
    return replace(fault, code=code, may_have_landed=fault.may_have_landed and not connecting)
