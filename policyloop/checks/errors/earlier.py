"""Signs that a request went out before the one that failed: a retry, a redirect, a held reply or an earlier step.

A refusal speaks only for the last request. Libraries seldom say in their errors that there were others, but the
frames of the traceback still have their counters.
"""

import ast
import re
from collections.abc import Container, Iterator
from contextvars import Context
from types import FrameType
from typing import Any

from policyloop.checks.errors.commands import by_exit
from policyloop.checks.errors.common import LOST, UNKNOWN, attribute, class_names, frames_of, package_of
from policyloop.checks.errors.http import by_status, status_of
from policyloop.checks.errors.origin import FRAMEWORKS, ToolCode
from policyloop.checks.errors.source import SENDING_CALLS, callee, end_of, place_of, start_of
from policyloop.checks.fault import Fault

# By package: the local variable that counts tries, and its value during the first.
_COUNTERS = {
    "tenacity": ("retry_state.attempt_number", 1),
    "botocore": ("attempts", 1),
    "aiobotocore": ("attempts", 1),
    "stripe": ("num_retries", 0),
    "redis": ("failures", 0),
    "anthropic": ("retries_taken", 0),
    "openai": ("retries_taken", 0),
}
_ACCOUNTED_FOR = {*_COUNTERS, *FRAMEWORKS, "urllib3", "pymongo", "mcp"}  # the last two hide no failed try
_COUNTER_NAME = re.compile(r"_?(attempt|retry|try)(_?(no|num|number|count|index))?|retries_taken")
_RETRY_NAME = re.compile(r"(?i)retry|retrie|backoff")
_HTTP_CLIENTS = {"requests", "httpx", "httpx2", "aiohttp", "urllib3", "http"}
_POSTS_THAT_READ = re.compile(r"(?i)token|auth|login|search|query")
_READING_METHODS = ("GET", "HEAD", "OPTIONS")
_WRITING_CALLS = SENDING_CALLS - {"put", "delete"}  # queues, caches and ORMs have these two, and send nothing


def earlier_tries(exc: BaseException, context: Context | None) -> Iterator[Fault]:
    """Those that a library tells of. It tries again only after a timeout or an outage, so each counts as one."""
    frames = frames_of(exc)
    if attribute(exc, "response.ResponseMetadata.RetryAttempts") or any(map(_counts_a_retry, frames)):
        is_connecting = any(package_of(each) == "redis" and each.f_code.co_name == "get_connection" for each in frames)
        if not is_connecting:
            yield LOST
    if package_of(exc) == "stripe":
        yield from _stripe_tries(exc, context)
    yield from _before_reply(attribute(exc, "response"))
    if package_of(exc) == "aiohttp" and attribute(exc, "history"):
        yield UNKNOWN
    for frame in frames:
        if package_of(frame) == "urllib3":
            yield from _urllib3_tries(frame.f_locals.get("retries"))
        if _follows_a_redirect(frame):
            yield UNKNOWN


def may_have_retried(exc: BaseException, code: ToolCode, input: Container[str]) -> bool:
    """Whether it came through a retry loop that we do not know, and that does not show its first try."""
    for frame in (entry.tb_frame for entry in code.path_to(exc)):
        if package_of(frame) in _ACCOUNTED_FOR:
            continue
        name = frame.f_code.co_name
        if not code.owns(frame):
            name = f"{frame.f_globals.get('__name__')}.{name}"
        counts = _counts(frame, input)
        if any(counts) or (not counts and name != code.tool and _RETRY_NAME.search(name)):
            return True
    return False


def has_retried(exc: BaseException, code: ToolCode, input: Container[str]) -> bool:
    """Whether a loop of the tool's own is past its first try, be it counted from 0 or from 1."""
    return any(count > 1 for frame in filter(code.owns, frames_of(exc)) for count in _counts(frame, input))


def held_replies(exc: BaseException, code: ToolCode, *, is_explained: bool) -> Iterator[Fault]:
    """What the responses and finished commands in the tool's variables say.

    A write that was accepted raises no doubt if the tool has explained the failure itself: it has read the reply.
    """
    for frame in filter(code.owns, frames_of(exc)):
        for name, value in frame.f_locals.items():
            if name in frame.f_code.co_freevars:
                continue
            kind = type(value).__name__
            if kind == "CompletedProcess" and value.returncode:
                yield by_exit(value.args, value.returncode, value.stderr)
            elif kind.endswith("Response") and package_of(value) in _HTTP_CLIENTS:
                status = attribute(value, "status_code") or attribute(value, "status") or 0
                if status >= 300:
                    yield by_status(status)
                    yield from _before_reply(value)
                elif not is_explained and _is_write(value):
                    yield UNKNOWN


def follows_a_write(exc: BaseException, code: ToolCode) -> bool:
    """Whether the tool's source shows a write in a step before the one that was refused."""
    may_be_its_reply = bool(status_of(exc)) and attribute(exc, "response.request.method") not in _READING_METHODS
    entries = code.path_to(exc)
    # A host that runs the tool itself is in the traceback too, and its requests are not the tool's.
    first = next((index for index, each in enumerate(entries) if each.tb_frame.f_code.co_name == code.tool), 0)
    for entry in entries[first:]:
        place = place_of(entry) if code.owns(entry.tb_frame) else None
        if place is None:
            continue
        function, failed = place
        writes = [call for step in _steps_before(function, failed) for call in _writes_in(step)]
        if may_be_its_reply and not _writes_in(failed):
            writes = writes[:-1]  # as in `reply.raise_for_status()`
        if writes:
            return True
    return False


def _steps_before(holder: ast.AST, failed: ast.AST) -> Iterator[ast.AST]:
    """The statements that have surely begun before it. Those of another branch or an earlier loop need not have."""
    for _, block in ast.iter_fields(holder):
        steps = block if isinstance(block, list) else []
        for index, step in enumerate(steps):
            if isinstance(step, ast.stmt | ast.ExceptHandler) and start_of(step) <= start_of(failed) < end_of(step):
                yield from _unconditional(steps[:index])
                yield from _steps_before(step, failed)


def _unconditional(steps: list[ast.AST]) -> Iterator[ast.AST]:
    for step in steps:
        if isinstance(step, ast.With | ast.AsyncWith):
            yield from (item.context_expr for item in step.items)
        if isinstance(step, ast.With | ast.AsyncWith | ast.Try):
            yield from _unconditional([*step.body])
        elif isinstance(step, ast.Expr | ast.Assign | ast.AnnAssign):
            yield step


def _writes_in(node: ast.AST) -> list[ast.Call]:
    calls = [each for each in ast.walk(node) if isinstance(each, ast.Call) and callee(each) in _WRITING_CALLS]
    return [call for call in calls if not (call.args and _POSTS_THAT_READ.search(ast.unparse(call.args[0])))]


def _counts(frame: FrameType, input: Container[str]) -> list[int]:
    names = (name for name in frame.f_code.co_varnames if _COUNTER_NAME.fullmatch(name) and name not in input)
    return [count for count in map(frame.f_locals.get, names) if type(count) is int]


def _counts_a_retry(frame: FrameType) -> bool:
    if package_of(frame) not in _COUNTERS:
        return False
    path, first = _COUNTERS[package_of(frame)]
    count = attribute(dict(frame.f_locals), path)
    return isinstance(count, int) and count > first


def _stripe_tries(exc: BaseException, context: Context | None) -> Iterator[Fault]:
    """Its count outlives the request only in its telemetry.

    Without that, most refusals still stand, since a retry has the first try's idempotency key and would be given
    its answer. A conflict and a rate limit are answered before the key is looked up.
    """
    variables = {variable.name: value for variable, value in (context or Context()).items()}
    count = attribute(variables, "stripe_current_request_metrics.retry_count")
    if count:
        yield LOST
    elif count is None and status_of(exc) in (409, 429):
        yield UNKNOWN


def _before_reply(response: object) -> Iterator[Fault]:
    if attribute(response, "history"):
        yield UNKNOWN
    yield from _urllib3_tries(attribute(response, "raw.retries") or attribute(response, "retries"))


def _urllib3_tries(retries: object) -> Iterator[Fault]:
    """It keeps what each try met. One that could not connect, or was refused, did nothing."""
    for each in attribute(retries, "history") or ():
        if each.status:
            yield by_status(each.status)
        elif "ConnectTimeoutError" not in class_names(each.error):
            yield LOST


def _follows_a_redirect(frame: FrameType) -> bool:
    package, name = package_of(frame), frame.f_code.co_name
    if package in ("httpx", "httpx2", "aiohttp"):
        return bool(frame.f_locals.get("history"))
    return (package, name) in (("requests", "resolve_redirects"), ("urllib", "http_error_302"))


def _is_write(response: Any) -> bool:
    method = attribute(response, "request.method") or attribute(response, "method") or attribute(response, "_method")
    return method not in _READING_METHODS and not _POSTS_THAT_READ.search(str(attribute(response, "url")))
