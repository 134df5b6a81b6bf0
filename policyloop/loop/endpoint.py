"""Sends requests through an SDK client. Replies stay plain JSON, which is faster and keeps every block as it came."""

import inspect
import json
import math
from collections.abc import Callable
from typing import Any

import anthropic
import httpx2
import pydantic

from policyloop.checks.content import Json
from policyloop.loop.fallbacks import ATTEMPTS, AttemptRecorder, with_declined
from policyloop.loop.keywords import check_keywords, needs_beta
from policyloop.loop.plain import checked_reply
from policyloop.loop.runtime import Report, Runtime
from policyloop.loop.stream import Assembly, Delta

_LONGEST_REPLY_SECONDS = 3600
_LONG_REPLY_TOKENS = 21_333  # past this the SDK expects a reply to outlast its default timeout
_STREAM_IDLE_SECONDS = 300  # the SDK's own limit, which it drops when a request has a timeout
_BETA_MIDDLEWARE = (anthropic.BetaRefusalFallbackMiddleware, anthropic.BetaAutoResumeMiddleware)


class _AlreadyPlain(pydantic.BaseModel):
    """Spares the SDK its walk over a value, which for a long history costs more than all else in a turn.

    The SDK copies each dict and list of a request, but takes the dump of a model as it comes.
    """

    value: Any

    def model_dump(self, **options: Any) -> Any:
        return self.value

    def __iter__(self) -> Any:  # the beta endpoint goes over its arguments first
        return iter(self.value)


class Endpoint:
    """A client's Messages endpoint, set up for a run with these `keywords`."""

    def __init__(self, client: Any, keywords: Json, runtime: Runtime) -> None:
        _check_client(client, runtime.is_async)
        check_keywords(keywords)  # a letter's too, before the resumed run has done anything
        self._runtime = runtime
        self._timeout = _timeout(client, keywords)
        if client.max_retries:  # retries have one owner
            client = client.with_options(max_retries=0)
        if any(isinstance(each, anthropic.BetaRefusalFallbackMiddleware) for each in client.middleware):
            client = client.with_options(middleware=[*client.middleware, AttemptRecorder()])
        # The SDK's own middleware acts only on the beta endpoint.
        is_beta = needs_beta(keywords) or any(isinstance(each, _BETA_MIDDLEWARE) for each in client.middleware)
        self._may_share = not client.middleware  # middleware could change a request in place
        self._create = (client.beta if is_beta else client).messages.with_raw_response.create

    async def reply(self, request: Json, seconds: float, assembly: Assembly, on_delta: Report[Delta] | None) -> Json:
        """Raises TimeoutError after `seconds`. A reply that is not whole has no stop reason.

        A stream is built in `assembly`, which tells what it cost even if this raises. `on_delta` hears it as it comes.
        """
        request = {**request, "timeout": _at_most(self._timeout, seconds)}
        if self._may_share:
            for name in ("messages", "tools"):
                if name in request:
                    request[name] = _AlreadyPlain(value=list(request[name]))
        if not request.get("stream"):
            return checked_reply(await self._runtime.within(seconds, lambda _: self._whole(request), None))

        clock, is_over = self._runtime.clock, False
        deadline = clock.now() + seconds

        def must_stop() -> bool:
            return is_over or clock.now() >= deadline

        try:
            message = await self._runtime.within(
                seconds, lambda report: self._streamed(request, assembly, must_stop, report), on_delta
            )
        finally:
            is_over = True  # a worker that was left behind hangs up, so that the API stops writing
        return checked_reply(message)

    async def _whole(self, request: Json) -> Any:
        attempts: list[bytes] = []
        token = ATTEMPTS.set(attempts)
        try:
            response = await self._runtime.resolve(self._create(**request))
        finally:
            ATTEMPTS.reset(token)
        try:
            return with_declined(json.loads(response.http_response.content), attempts[:-1])
        except (ValueError, RecursionError):  # such as a proxy's page, under status 200
            return None

    async def _streamed(
        self, request: Json, assembly: Assembly, must_stop: Callable[[], bool], report: Report[Delta] | None
    ) -> Json:
        runtime = self._runtime
        response = await runtime.resolve(self._create(**request))
        _guard_chunks(response.http_response, must_stop, runtime.is_async)
        kind = anthropic.AsyncStream[object] if runtime.is_async else anthropic.Stream[object]
        stream = await runtime.resolve(response.parse(to=kind))
        try:
            async for event in runtime.iterate(stream):
                delta = assembly.take(event)
                if delta and report:
                    await report(delta)
            return assembly.message()
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError):  # events that make no message
            return assembly.broken()
        finally:
            await runtime.resolve(stream.close())


def _check_client(client: Any, is_async: bool) -> None:
    if not hasattr(client, "with_options"):
        raise TypeError(f"the first argument must be an Anthropic client, not {type(client).__name__}")
    if inspect.iscoroutinefunction(client.close) != is_async:
        wanted = "an async client; use run or resume" if is_async else "a sync client; use arun or aresume"
        raise TypeError(f"this method needs {wanted} with {type(client).__name__}")


def _timeout(client: Any, keywords: Json) -> httpx2.Timeout:
    """The caller's timeout or, if they set none, the one that suits the request."""
    timeout = httpx2.Timeout(keywords.get("timeout", client.timeout))
    if "timeout" in keywords or timeout != anthropic.DEFAULT_TIMEOUT:
        return timeout
    if keywords.get("stream"):
        return httpx2.Timeout(**{**timeout.as_dict(), "read": _STREAM_IDLE_SECONDS})
    if keywords.get("max_tokens", 0) > _LONG_REPLY_TOKENS:
        return httpx2.Timeout(_LONGEST_REPLY_SECONDS, connect=timeout.connect)
    return timeout


def _at_most(timeout: httpx2.Timeout, seconds: float) -> httpx2.Timeout:
    if seconds == math.inf:
        return timeout
    seconds = max(seconds, 0.001)
    limits = timeout.as_dict().items()
    return httpx2.Timeout(**{phase: seconds if limit is None else min(limit, seconds) for phase, limit in limits})


def _guard_chunks(response: httpx2.Response, must_stop: Callable[[], bool], is_async: bool) -> None:
    """End a stream between chunks. The SDK hides pings, so a stream of them would never come back to us."""
    chunks: Any = response.aiter_bytes if is_async else response.iter_bytes

    def guarded(*arguments: Any) -> Any:
        for chunk in chunks(*arguments):
            yield chunk
            if must_stop():
                return

    async def aguarded(*arguments: Any) -> Any:
        async for chunk in chunks(*arguments):
            yield chunk
            if must_stop():
                return

    setattr(response, chunks.__name__, aguarded if is_async else guarded)
