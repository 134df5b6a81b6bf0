"""What an error of a connection or of the operating system says, by its class and its errno."""

import errno
from dataclasses import replace

from policyloop.checks.errors.common import (
    DENIED,
    FAILED,
    INVALID,
    LOST,
    NEVER_BEGAN,
    NOT_FOUND,
    REFUSED,
    TIMED_OUT,
    UNKNOWN,
    attribute,
    class_names,
    first_text,
    frames_of,
    names,
    package_of,
    table,
)
from policyloop.checks.fault import Fault

# They say that the transport failed, and leave the rest to their cause.
_WRAPPERS = table(
    (LOST, "ConnectionError APIConnectionError URLError MaxRetryError ProxyError ClientOSError ServiceResponseError"),
    (LOST, "requests.SSLError urllib3.SSLError botocore.SSLError HTTPClientError"),
    (TIMED_OUT, "APITimeoutError"),
)
_CLASSES = _WRAPPERS | table(
    (REFUSED, "ConnectError ClientConnectorError NewConnectionError EndpointConnectionError ConnectionRefusedError"),
    (REFUSED, "gaierror herror SSLCertVerificationError RetryableError"),
    (NEVER_BEGAN, "ConnectTimeout ConnectTimeoutError ConnectionTimeout ConnectionTimeoutError PoolTimeout"),
    (NEVER_BEGAN, "EmptyPoolError sqlalchemy.TimeoutError"),
    (TIMED_OUT, "TimeoutError Timeout TimeoutException TimeoutExpired ReadTimeoutError ServerTimeoutError"),
    (LOST, "ConnectionResetError ConnectionAbortedError BrokenPipeError SSLError NetworkError ProtocolError"),
    (LOST, "ClientConnectionError ClientPayloadError ChunkedEncodingError ConnectionClosedError ConnectionClosed"),
    (LOST, "IncompleteRead IncompleteReadError BadStatusLine SMTPServerDisconnected RetryError"),
    (LOST, "BrokenResourceError ClosedResourceError EndOfStream"),
    (UNKNOWN, "CancelledError KeyboardInterrupt BrokenExecutor TooManyRedirects DecodingError ContentDecodingError"),
    (UNKNOWN, "requests.JSONDecodeError LineTooLong"),
    (FAILED, "LocalProtocolError UnsupportedProtocol InvalidURL MissingSchema InvalidSchema LocationValueError"),
    (FAILED, "NonHttpUrlClientError requests.InvalidHeader"),
    (FAILED, "FileExistsError IsADirectoryError NotADirectoryError SameFileError"),
    # Not `SMTPResponseException` itself, which a failed QUIT raises after the mail has gone.
    (FAILED, "SMTPRecipientsRefused SMTPSenderRefused SMTPDataError SMTPHeloError SMTPNotSupportedError"),
    (DENIED, "SMTPAuthenticationError"),
    (REFUSED, "SMTPConnectError"),
    (NOT_FOUND, "FileNotFoundError"),
    (DENIED, "PermissionError NoCredentialsError CredentialsError"),
    (INVALID, "ParamValidationError"),
)
_ERRNOS = table(
    (REFUSED, "ENETUNREACH EHOSTUNREACH ENETDOWN EHOSTDOWN EADDRNOTAVAIL"),
    (LOST, "ENETRESET ENOTCONN"),
    (FAILED, "ENOTEMPTY ENAMETOOLONG EROFS ELOOP EXDEV ENOEXEC E2BIG"),
)
# The libraries whose own retries we can see, so that their wrapper's cause is the whole story.
_UNDERSTOOD = names("builtins urllib urllib3 requests aiohttp botocore anthropic openai stripe redis")


def read_network(exc: BaseException) -> Fault | None:
    name, number = _known_class(exc), attribute(exc, "errno")
    code = errno.errorcode.get(number, "") if isinstance(exc, OSError) and isinstance(number, int) else ""
    if "ssl.SSLError" in class_names(exc):  # its errno is OpenSSL's
        code = first_text(attribute(exc, "reason"))
    if name == "URLError" and not isinstance(attribute(exc, "reason"), OSError):
        return FAILED
    if attribute(exc, "smtp_code") == -1:  # the server's answer could not be read
        return UNKNOWN
    fault = _CLASSES.get(name) or _ERRNOS.get(code)
    if fault is None:
        return replace(UNKNOWN, code=code) if code else None
    last = [(package_of(frame), frame.f_code.co_name) for frame in frames_of(exc)[-1:]]
    connecting = last in ([("socket", "create_connection")], [("ssl", "do_handshake")])
    return replace(fault, code=code, may_have_landed=fault.may_have_landed and not connecting)


def is_wrapper(exc: BaseException) -> bool:
    return package_of(exc) in _UNDERSTOOD and _known_class(exc) in _WRAPPERS


def _known_class(exc: BaseException) -> str:
    return next((name for name in class_names(exc) if name in _CLASSES), "")
