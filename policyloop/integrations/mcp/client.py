"""The client of an MCP server: how to reach it, and what a failure to reach it means."""

import asyncio
import logging
import os
import re
import shlex
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

import httpx2
from pydantic import ValidationError

from policyloop.checks.classify import classify
from policyloop.checks.content import Json
from policyloop.checks.errors.common import attribute
from policyloop.checks.fault import ToolError
from policyloop.checks.scrub import secret_values

try:
    from mcp import MCPError, StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared.exceptions import SessionNotFoundError
    from mcp.types import PARSE_ERROR
except ImportError as error:
    raise ImportError("MCP needs the mcp package: pip install 'policyloop[mcp]'") from error

T = TypeVar("T")
R = TypeVar("R")
Address = str | StdioServerParameters
Server = Address | Sequence[str]

START_SECONDS = 120  # `npx` and `uvx` may have a download to do
NOTICE_SECONDS = 5
_MAX_EVENT_BYTES = 64 * 2**20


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
