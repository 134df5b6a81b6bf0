"""What an error with an HTTP status says, whichever client or vendor's SDK raised it."""

import re
from dataclasses import replace
from datetime import UTC
from email.utils import parsedate_to_datetime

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
    first_text,
    package_of,
    shortened,
    table,
    text_of,
    with_body,
)
from policyloop.checks.errors.network import read_network
from policyloop.checks.fault import Fault

_MAX_RETRY_AFTER = 365 * 86400.0
_STATUSES = table(
    (INVALID, "400 413 414 415 422"),
    (DENIED, "401 402 403 407 451"),
    (NOT_FOUND, "404 410"),
    (LIMITED, "429"),
    (REFUSED, "425"),
    (TIMED_OUT, "408 504 524"),
    (UNKNOWN, "499 501 505"),
)
_VENDOR_CODES = table(
    (LIMITED, "Throttling ThrottlingException ThrottledException RequestThrottled RequestThrottledException SlowDown"),
    (LIMITED, "TooManyRequestsException ProvisionedThroughputExceededException RequestLimitExceeded ratelimited"),
    (Fault("rate_limited"), "enforced_spend_limit_reached contract_spend_limit_reached insufficient_quota"),
    (DENIED, "AccessDenied AccessDeniedException UnrecognizedClientException ExpiredToken ExpiredTokenException"),
    (NOT_FOUND, "ResourceNotFoundException QueueDoesNotExist AWS.SimpleQueueService.NonExistentQueue NoSuchEntity"),
    (FAILED, "ConditionalCheckFailedException"),
)
_STREAM_ERRORS = table(
    (LOST, "overloaded_error api_error"),
    (TIMED_OUT, "timeout_error"),
    (LIMITED, "rate_limit_error"),
    (INVALID, "invalid_request_error request_too_large"),
    (DENIED, "authentication_error permission_error billing_error"),
    (NOT_FOUND, "not_found_error"),
    # Bedrock keeps AWS's names.
    (LOST, "serviceUnavailableException internalServerException modelStreamErrorException"),
    (TIMED_OUT, "modelTimeoutException"),
    (LIMITED, "throttlingException"),
    (INVALID, "validationException"),
)
# A conflict with an earlier request that had the same idempotency key: that one has arrived.
_TWIN_ARRIVED = re.compile(r"(?i)idempoten|duplicate.?request|request.{,20}in.?progress")


def read_http(exc: BaseException, now: float) -> Fault | None:
    status = status_of(exc)
    if not status:
        return None
    headers = _headers(exc)
    codes = ("error_code", "response.Error.Code", "code", "type")
    # aiohttp's `code` is the status again, and warns when read.
    code = "" if package_of(exc) == "aiohttp" else first_text(*(attribute(exc, path) for path in codes))
    message = _message(exc)
    fault = by_status(status)
    if status < 300:
        fault = _STREAM_ERRORS.get(first_text(attribute(exc, "type"))) or read_network(exc) or fault
    elif status == 403 and ("retry-after" in headers or headers.get("x-ratelimit-remaining") == "0"):
        fault = LIMITED
    elif status == 409 and package_of(exc) == "anthropic":  # a lock timeout, by that API's convention
        fault = REFUSED
    elif status == 409 and _TWIN_ARRIVED.search(f"{code} {message}"):
        fault = UNKNOWN
    fault = _VENDOR_CODES.get(code, fault)
    advice = headers.get("x-should-retry") if status >= 400 and code not in _VENDOR_CODES else None
    transient = {"true": True, "false": False}.get(advice or "", fault.transient)
    retry_after = _retry_after(headers, now)
    return replace(fault, status=status, code=code, message=message, retry_after=retry_after, transient=transient)


def status_of(exc: BaseException) -> int:
    paths = ("status_code", "http_status", "response.status_code", "response.ResponseMetadata.HTTPStatusCode")
    spoke_http = any(attribute(exc, name) is not None for name in ("headers", "response"))  # or it is an exit status
    vague = ("status", "code") if spoke_http else ()
    statuses = (attribute(exc, path) for path in (*paths, "response.status", *vague))
    return next((int(status) for status in statuses if isinstance(status, int) and 200 <= status < 600), 0)


def by_status(status: int) -> Fault:
    """Only a 4xx is a refusal. A form's handler redirects once it has done the work."""
    if str(status) in _STATUSES:
        return _STATUSES[str(status)]
    if status >= 500:
        return LOST
    return FAILED if status >= 400 else UNKNOWN


def _message(exc: BaseException) -> str:
    if message := first_text(attribute(exc, "api_message")):
        return message
    message = shortened(text_of(exc).partition("\nFor more information check:")[0])
    if attribute(exc, "body") is not None:
        return message
    # `_content` is the body only where it is loaded: reading `text` could wait on the network.
    return with_body(message, attribute(exc, "response._content"))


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
