"""The client of an MCP server: how to reach it, and what its tools, results and failures mean."""

import asyncio
import hashlib
import json
import logging
import os
import re
import shlex
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

import httpx2
from pydantic import ValidationError

from policyloop.checks.classify import classify
from policyloop.checks.content import Json, text_of
from policyloop.checks.errors.common import attribute
from policyloop.checks.fault import ReportedError, ToolError
from policyloop.checks.scrub import secret_values
from policyloop.policy.variables import Effect

try:
    from mcp import MCPError, StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared.exceptions import SessionNotFoundError
    from mcp.types import CONNECTION_CLOSED, PARSE_ERROR, REQUEST_TIMEOUT
except ImportError as error:
    raise ImportError("MCP needs the mcp package: pip install 'policyloop[mcp]'") from error

T = TypeVar("T")
R = TypeVar("R")
Address = str | StdioServerParameters
Server = Address | Sequence[str]

START_SECONDS = 120  # `npx` and `uvx` may have a download to do
NOTICE_SECONDS = 5
MAX_PAGES = 1000
_MAX_EVENT_BYTES = 64 * 2**20
# All that a server on the Python SDK says when its tool has raised an exception that it did not expect.
_CRASHED = re.compile(r"(Error executing tool [^\s:]+: )*Error executing tool [^\s:]+")
_IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")


def _without_the_line(record: logging.LogRecord) -> bool:
    """The SDK logs a traceback for each line of noise from a server, which quotes the line and any secret in it."""
    if record.exc_info and isinstance(record.exc_info[1], ValidationError):
        record.exc_info = None
    return True


for _transport in ("stdio", "streamable_http"):
    logging.getLogger(f"mcp.client.{_transport}").addFilter(_without_the_line)


def address_of(server: Server) -> Address:
    """A URL, or a command to start."""
    if isinstance(server, StdioServerParameters):
        return server
    words = shlex.split(server, posix=os.name == "posix") if isinstance(server, str) else list(map(os.fspath, server))
    if not words:
        raise ValueError("an MCP server is a URL or a command, and this one is empty")
    if len(words) == 1 and re.match("https?://", words[0], re.IGNORECASE):
        if not (url := urlsplit(words[0])).hostname or url.port == 0:  # a port out of range raises
            raise ValueError("the MCP server's URL has no host and port to connect to")
        return words[0]
    return StdioServerParameters(command=words[0], args=words[1:])


def secrets_of(address: Address, headers: Mapping[str, str] | None) -> list[str]:
    """The credentials that a server is given, and may quote in an error."""
    words = [address] if isinstance(address, str) else address.args
    # Each word is named by the one before it, as in `--api-key VALUE`; a header's value is what follows "Bearer".
    named = [*zip(["", *words], words, strict=False), *(headers or {}).items()]
    return [secret for name, value in named for secret in secret_values({name.strip("-"): value.rpartition(" ")[2]})]


def words_of(address: Address) -> list[str]:
    """What tells a server from others. Its credentials are left out, since they are renewed."""
    words = [address] if isinstance(address, str) else [address.command, *address.args]
    for secret in secrets_of(address, None):
        words = [word.replace(secret, "") for word in words]
    return words


@asynccontextmanager
async def transport(address: Address, headers: Mapping[str, str] | None) -> AsyncIterator[Any]:
    """The streams to read from and write to. Timeouts are the policy's to set, so a read has none."""
    if not isinstance(address, str):
        async with stdio_client(address, errlog=sys.__stderr__ or sys.stderr) as streams:
            yield streams
        return
    timeout = httpx2.Timeout(None, connect=30)
    hooks: Json = {"request": [_limit_wait], "response": [_keep_status]}
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)
    async with (
        httpx2.AsyncClient(headers=headers, timeout=timeout, limits=limits, event_hooks=hooks) as http,
        streamable_http_client(
            address, http_client=http, max_sse_event_size=_MAX_EVENT_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


async def _limit_wait(request: httpx2.Request) -> None:
    """The SDK sends nothing while a notification is unanswered, and does not close while its goodbye is."""
    if request.method == "DELETE" or b'"method":"notifications/' in request.content[:50]:
        request.extensions["timeout"] = httpx2.Timeout(NOTICE_SECONDS).as_dict()


async def _keep_status(response: httpx2.Response) -> None:
    """The SDK reports every status as an internal error, which would make a refused write an unknown one."""
    if response.request.method == "POST" and response.status_code in (401, 403, 429, 502, 503, 504):
        message = f"The MCP server answered {response.status_code} {response.reason_phrase}."
        raise _Refused(message) from httpx2.HTTPStatusError(message, request=response.request, response=response)


class _Refused(httpx2.RequestError):
    """The one kind of exception that the SDK hands on to the request that caused it."""


class Connection(Generic[T]):
    """Connects on first use, and again once the server has gone."""

    def __init__(self, serve: Callable[[Callable[[T], None]], Awaitable[None]]) -> None:
        """`serve` connects, hands what it has to its argument, and calls `drop` as soon as that is dead."""
        self._serve = serve
        self._ready: asyncio.Future[T | Exception] | None = None
        self._task: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def live(self) -> T | None:
        link = self._ready.result() if self._ready and self._ready.done() else None
        return None if isinstance(link, Exception) else link

    async def get(self, seconds: float = START_SECONDS) -> T:
        if self._ready is None:
            self._ready = asyncio.get_running_loop().create_future()
            self._task = asyncio.create_task(self._hold(self._ready))
            self._tasks.add(self._task)
            self._task.add_done_callback(self._tasks.discard)
        ready = self._ready
        if not ready.done():
            await asyncio.wait([ready], timeout=seconds)
        link = ready.result() if ready.done() else TimeoutError(f"no answer in {seconds:.3g} seconds")
        if isinstance(link, Exception):
            fault = classify(_cause(link), time.time())
            message = f"The MCP server could not be reached: {fault.message}"
            kind = fault.kind if fault.status in (401, 403, 429) else "unavailable"
            raise ToolError(message, kind=kind, retry_after=fault.retry_after or None, outcome_unknown=False)
        return link

    async def send(self, request: Callable[[T], Awaitable[R]], deadline: float) -> R:
        """Connecting gives up just before `deadline`: were the attempt to time out, a write would seem to be sent."""
        failure: BaseException = ToolError("The MCP session is lost.", kind="unavailable", outcome_unknown=False)
        for _ in range(2):
            link = await self.get(min(START_SECONDS, (deadline - time.monotonic()) * 0.9))
            try:
                return await request(link)
            except SessionNotFoundError:  # a restarted HTTP server, which has not looked at the request
                self.drop(link)
            except (MCPError, ValidationError) as error:
                if isinstance(error, ValidationError) or error.code == PARSE_ERROR:
                    raise ToolError("The MCP server's answer could not be read.", outcome_unknown=True) from None
                failure = _cause(error)
                break
        raise failure  # out here, or "connection closed" would be its context, and count as a lost write

    def drop(self, link: T) -> None:
        if link is self.live:
            self._forget()

    def _forget(self) -> None:
        task, self._task, self._ready = self._task, None, None
        if task and task is not asyncio.current_task():
            task.cancel()

    async def close(self) -> None:
        self._forget()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _hold(self, ready: asyncio.Future[T | Exception]) -> None:
        failure: Exception = ConnectionError("it closed the connection")
        try:
            async with asyncio.timeout(START_SECONDS) as starting:

                def opened(link: T) -> None:
                    starting.reschedule(None)
                    ready.set_result(link)

                await self._serve(opened)
        except Exception as error:
            failure = error
        finally:
            if not ready.done():
                ready.set_result(failure)
            if ready is self._ready:
                self._forget()


def _cause(error: BaseException) -> BaseException:
    """What happened, from under the SDK's "connection closed"."""
    if isinstance(error, BaseExceptionGroup):
        return _cause(error.exceptions[0])
    cause = error.__cause__
    # A GET takes up a stream that broke off. That it was refused says nothing of the call.
    is_of_the_post = isinstance(cause, httpx2.RequestError) and attribute(cause, "request.method") == "POST"
    if cause and (is_of_the_post or isinstance(error, _Refused) or isinstance(cause, _Refused)):
        return _cause(cause)
    return error


async def listed(page_at: Callable[[str | None], Awaitable[Json]]) -> dict[str, Json]:
    """A server's tools, by the names that a policy knows them by."""
    tools = await _all_pages(page_at)
    return {plain: tools[name] for name, plain in policy_names(tools).items()}


def policy_names(names: Collection[str]) -> dict[str, str]:
    """For each of a server's names, one that the Messages API accepts. One that it accepts already is never changed."""
    named: dict[str, str] = {}
    for name in sorted(names):
        plain = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
        if not 0 < len(plain) <= 64 or (plain != name and (plain in names or plain in named)):
            plain = f"{plain[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        named[plain] = name
    return {name: plain for plain, name in named.items()}


async def _all_pages(page_at: Callable[[str | None], Awaitable[Json]]) -> dict[str, Json]:
    """An empty cursor is a cursor. Some servers mean the end by it: asked, they refuse it or have nothing new."""
    tools: dict[str, Json] = {}
    cursor = None
    for _ in range(MAX_PAGES):
        try:
            page = await page_at(cursor)
        except MCPError as error:
            if cursor == "" and error.code not in (CONNECTION_CLOSED, REQUEST_TIMEOUT):
                return tools
            raise
        if cursor == "" and all(tool["name"] in tools for tool in page["tools"]):
            return tools
        tools.update((tool["name"], tool) for tool in page["tools"])
        cursor = page.get("nextCursor")
        if cursor is None:
            return tools
    raise ToolError(f"The MCP server's list of tools has more than {MAX_PAGES} pages.")


def effect_of(tool: Json) -> Effect | None:
    hints = tool.get("annotations") or {}
    return (
        "read" if hints.get("readOnlyHint") is True else "idempotent" if hints.get("idempotentHint") is True else None
    )


def content_of(result: Json) -> list[Json]:
    """A result as blocks that the Messages API takes. One that is flagged as an error is raised."""
    blocks = [_block(each) for each in result.get("content") or ()]
    if (structured := result.get("structuredContent")) is not None and not _repeats(structured, blocks):
        blocks.append(_text(json.dumps(structured, ensure_ascii=False)))
    if result.get("isError"):
        text = text_of(blocks).strip()
        outcome_unknown = True if _CRASHED.fullmatch(text) else None
        raise ReportedError(text or "The tool reported an error, and gave no reason.", outcome_unknown=outcome_unknown)
    return blocks or [_text("")]


def _block(block: Json) -> Json:
    part = block["resource"] if block["type"] == "resource" else block
    media, data = part.get("mimeType"), part.get("data") or part.get("blob")
    if "text" in part:
        return _text(part["text"])
    if data and media in _IMAGES:
        return {"type": "image", "source": {"type": "base64", "media_type": media, "data": data}}
    if data:
        return _text(f"[{media or 'Binary'} content of {len(data) * 3 // 4:,} bytes, which cannot be shown]")
    return _text(json.dumps(block, ensure_ascii=False))  # such as a link to a resource


def _repeats(structured: Any, blocks: list[Json]) -> bool:
    """Servers are asked to send structured content as text too, and the SDKs wrap a bare value as `result`."""
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    values = []
    for text in texts:
        with suppress(ValueError, RecursionError):
            values.append(json.loads(text))
    bare = structured["result"] if isinstance(structured, dict) and structured.keys() == {"result"} else structured
    return bool(texts) and (structured in values or bare in (*values, *texts, values, texts))


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
