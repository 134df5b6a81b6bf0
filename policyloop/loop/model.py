"""Makes a run's requests through the SDK. Replies stay plain JSON, which is faster and keeps every block as it came."""

import inspect
import json
import math
from collections.abc import Callable
from typing import Any

import anthropic
import httpx2

from policyloop.checks.content import Json
from policyloop.loop.events import StreamReset, TextDelta
from policyloop.loop.plain import checked_reply
from policyloop.loop.prices import provider_of
from policyloop.loop.requests import Requests
from policyloop.loop.session import Session
from policyloop.loop.stream import Assembly

_STANDARD = frozenset(inspect.signature(anthropic.resources.Messages.create).parameters)
_BETA_ONLY = frozenset(inspect.signature(anthropic.resources.beta.Messages.create).parameters) - _STANDARD
_CLOCK_SLACK = 0.01  # so that a request cut off by the time budget finds it spent
_LONGEST_REPLY_SECONDS = 3600
_LONG_REPLY_TOKENS = 21_333  # past this the SDK expects a reply to outlast its default timeout


def _check_client(client: Any, is_async: bool) -> None:
    if not hasattr(client, "with_options"):
        raise TypeError(f"the first argument must be an Anthropic client, not {type(client).__name__}")
    if inspect.iscoroutinefunction(client.close) != is_async:
        wanted = "an async client; use run or resume" if is_async else "a sync client; use arun or aresume"
        raise TypeError(f"this method needs {wanted} with {type(client).__name__}")


class Model:
    def __init__(self, client: Any, session: Session) -> None:
        self._session = session
        _check_client(client, session.runtime.is_async)
        request = session.request
        if unknown := request.keys() - _STANDARD - _BETA_ONLY:  # now, before a resumed run has done anything
            raise TypeError(f"neither policyloop nor the Messages API takes the keyword {', '.join(sorted(unknown))}")
        self._timeout = httpx2.Timeout(request.get("timeout", client.timeout))
        is_long = request.get("max_tokens", 0) > _LONG_REPLY_TOKENS and not request.get("stream")
        if is_long and self._timeout == anthropic.DEFAULT_TIMEOUT:
            self._timeout = httpx2.Timeout(_LONGEST_REPLY_SECONDS, connect=self._timeout.connect)
        client = client.with_options(max_retries=0) if client.max_retries else client  # retries have one owner
        self._create = (client.beta if request.keys() & _BETA_ONLY else client).messages.with_raw_response.create
        self._requests = Requests(session, provider_of(client))

    async def ask(self) -> Json:
        """The next reply. One that is not whole has no stop reason."""
        seconds = self._session.referee.meter.time_left() + _CLOCK_SLACK
        return await self._session.runtime.within(seconds, self._ask(seconds))

    async def _ask(self, seconds: float) -> Json:
        session, request = self._session, self._requests.next()
        request["timeout"] = _within(self._timeout, seconds)
        response = await session.runtime.resolve(self._create(**request))
        if request.get("stream"):
            return checked_reply(await self._streamed(response))
        try:
            return checked_reply(json.loads(response.http_response.content))
        except (ValueError, RecursionError):  # such as a proxy's page, under status 200
            return checked_reply(None)

    async def _streamed(self, response: Any) -> Json:
        session, assembly, message, has_spoken = self._session, Assembly(), None, False
        runtime, herald = session.runtime, session.herald
        deadline = runtime.clock.now() + session.referee.meter.time_left()
        _guard_chunks(response.http_response, lambda: runtime.clock.now() >= deadline, runtime.is_async)
        kind = anthropic.AsyncStream[object] if runtime.is_async else anthropic.Stream[object]
        stream = await runtime.resolve(response.parse(to=kind))
        try:
            async for event in runtime.iterate(stream):
                if (text := assembly.take(event)) and herald.listener:
                    has_spoken = True
                    herald.emit(TextDelta(text))
                    await herald.flush()
            message = assembly.message()
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError):  # events that make no message
            message = assembly.broken()
        finally:
            if message is None:
                session.referee.meter.charge(assembly.broken())
            if has_spoken and (message or {}).get("stop_reason") in (None, "schema_enforcement_failed"):
                herald.emit(StreamReset())
            await runtime.resolve(stream.close())
        return message


def _guard_chunks(response: httpx2.Response, is_late: Callable[[], bool], is_async: bool) -> None:
    """End a stream at the deadline. The SDK hides pings, so a stream of them would never come back to us."""
    chunks: Any = response.aiter_bytes if is_async else response.iter_bytes

    def guarded(*arguments: Any) -> Any:
        for chunk in chunks(*arguments):
            yield chunk
            if is_late():
                return

    async def aguarded(*arguments: Any) -> Any:
        async for chunk in chunks(*arguments):
            yield chunk
            if is_late():
                return

    setattr(response, chunks.__name__, aguarded if is_async else guarded)


def _within(timeout: httpx2.Timeout, seconds: float) -> httpx2.Timeout:
    phases = {
        phase: min(math.inf if limit is None else limit, max(seconds, 0.001))
        for phase, limit in timeout.as_dict().items()
    }
    return httpx2.Timeout(**{phase: None if limit == math.inf else limit for phase, limit in phases.items()})
