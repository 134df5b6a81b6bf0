"""Makes a run's requests through the SDK. Replies stay plain JSON, which is faster and keeps every block as it came."""

import inspect
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import anthropic
import httpx2

from policyloop.core.call import Json
from policyloop.core.conversation import blocks_of, of_type
from policyloop.loop.events import StreamReset, TextDelta
from policyloop.loop.plain import plain
from policyloop.loop.prices import provider_of
from policyloop.loop.session import Session
from policyloop.loop.stream import Assembly

_CACHE = {"type": "ephemeral"}
_STANDARD = frozenset(inspect.signature(anthropic.resources.Messages.create).parameters)
_BETA_ONLY = frozenset(inspect.signature(anthropic.resources.beta.Messages.create).parameters) - _STANDARD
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
        request, conversation = session.request, session.conversation
        self._timeout = httpx2.Timeout(request.get("timeout", client.timeout))
        is_long = request.get("max_tokens", 0) > _LONG_REPLY_TOKENS and not request.get("stream")
        if is_long and self._timeout == anthropic.DEFAULT_TIMEOUT:
            self._timeout = httpx2.Timeout(_LONGEST_REPLY_SECONDS, connect=self._timeout.connect)
        client = client.with_options(max_retries=0) if client.max_retries else client  # retries have one owner
        self._create = (client.beta if request.keys() & _BETA_ONLY else client).messages.with_raw_response.create
        self._marks_blocks = provider_of(client) != "anthropic"  # the clouds do not all take the top-level mark
        self._first_is_cached = any(message["role"] == "assistant" for message in conversation.messages)
        self._caches = session.policy.model.cache and not any(
            part.get("cache_control") for part in _markable(request, session.toolbox.definitions, conversation.messages)
        )

    async def ask(self) -> Json:
        """The next reply. One that is not whole has no stop reason."""
        session, request = self._session, self._request()
        response = await session.runtime.resolve(self._create(**request))
        if request.get("stream"):
            return _checked(await self._streamed(response))
        try:
            return _checked(json.loads(response.http_response.content))
        except (ValueError, RecursionError):  # such as a proxy's page, under status 200
            return _checked(None)

    def _request(self) -> Json:
        session = self._session
        messages, tools, is_first = (
            session.conversation.messages,
            session.toolbox.definitions,
            not session.referee.meter.facts.turn,
        )
        request = {
            **session.request,
            "messages": messages,
            "timeout": _within(self._timeout, session.referee.meter.time_left()),
        }
        if tools:
            request["tools"] = tools
        choice = request.get("tool_choice") or {}
        if session.wants_summary and tools:
            request["tool_choice"] = {"type": "none"}
        elif choice.get("type") in ("any", "tool") and not is_first:  # or the model could never answer
            request["tool_choice"] = {key: value for key, value in choice.items() if key != "name"} | {"type": "auto"}
        if self._caches and not session.wants_summary and (self._first_is_cached or not is_first):
            if not self._marks_blocks:
                request["cache_control"] = _CACHE
            elif messages[-1]["role"] == "user" and (blocks := blocks_of(messages[-1]["content"])):
                marked = [*blocks[:-1], {**blocks[-1], "cache_control": _CACHE}]
                request["messages"] = [*messages[:-1], {**messages[-1], "content": marked}]
        return request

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


def _checked(reply: Any) -> Json:
    """The reply with content that can be sent back, or else as one that broke off."""
    reply = reply if isinstance(reply, dict) else {}
    try:
        content = plain(reply["content"])
        for block in content:
            if block["type"] == "tool_use":
                block.setdefault("input", {})
            if not all(isinstance(block[key], str) for key in _REQUIRED.get(block["type"], ())):
                raise TypeError(block["type"])
    except (KeyError, TypeError, ValueError, RecursionError):
        return {**reply, "content": [], "stop_reason": None}
    return {**reply, "content": content}


_REQUIRED = {"text": ("text",), "tool_use": ("id", "name")}


def _within(timeout: httpx2.Timeout, seconds: float) -> httpx2.Timeout:
    phases = {
        phase: min(math.inf if limit is None else limit, max(seconds, 0.001))
        for phase, limit in timeout.as_dict().items()
    }
    return httpx2.Timeout(**{phase: None if limit == math.inf else limit for phase, limit in phases.items()})


def _markable(request: Json, tools: list[Json], messages: list[Json]) -> Iterator[Json]:
    yield from (request, request.get("extra_body") or {}, *tools, *blocks_of(request.get("system")))
    for message in messages:
        yield from blocks_of(message["content"])
        for result in of_type("tool_result", message["content"]):
            yield from blocks_of(result.get("content"))
