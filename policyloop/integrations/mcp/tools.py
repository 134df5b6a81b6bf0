"""An MCP server's tools, for `run` and `arun`."""

import asyncio
import threading
import warnings
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from policyloop.checks.content import Content, Json, text_of
from policyloop.checks.fault import ToolError
from policyloop.integrations.mcp.client import START_SECONDS, Connection, Server, address_of, transport
from policyloop.integrations.mcp.translation import content_of, effect_of, listed
from policyloop.loop.functions import CallContext
from policyloop.loop.tools import Tool

# isort: split
import anyio
from mcp import Client

T = TypeVar("T")


class mcp_tools:
    """`with` or `async with` it for a list of tools. Entering raises `ConnectionError` if the server is not there.

    `server` is a URL, a command (a list, or one string) or `StdioServerParameters`. `headers` go to a URL.
    The connection has a thread of its own, so that runs on any thread or event loop can share it.
    """

    def __init__(self, server: Server, *, headers: Mapping[str, str] | None = None) -> None:
        self._address, self._headers = address_of(server), headers
        self._connection: Connection[Client] = Connection(self._serve)
        self._loop: asyncio.AbstractEventLoop | None = None

    def __enter__(self) -> list[Tool]:
        opening = self._open()
        try:
            return opening.result()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        self._close().join()

    async def __aenter__(self) -> list[Tool]:
        opening = self._open()
        try:
            return await asyncio.wrap_future(opening)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self._close().join)

    def _open(self) -> Future[list[Tool]]:
        if self._loop:
            raise RuntimeError("this mcp_tools is already open")
        self._loop = loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()

        def work() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(self._closing.wait())
                runner.run(self._connection.close())

        self._thread = threading.Thread(target=work, name="policyloop-mcp", daemon=True)
        self._thread.start()
        return self._submit(self._tools)

    def _close(self) -> threading.Thread:
        loop, self._loop = self._loop, None
        if loop:
            loop.call_soon_threadsafe(self._closing.set)
        return self._thread

    def _submit(self, job: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        if not (loop := self._loop):
            raise ToolError("The MCP connection is closed: use its tools inside the `with` block.")
        return asyncio.run_coroutine_threadsafe(job(), loop)

    async def _serve(self, opened: Callable[[Client], None]) -> None:
        gone = asyncio.Event()
        # An output that misses its schema must not turn a write that was done into a failure.
        async with Client(self._watched(gone), cache=None, validate_tool_results=False) as client:
            opened(client)
            await gone.wait()
            self._connection.drop(client)

    @asynccontextmanager
    async def _watched(self, gone: asyncio.Event) -> AsyncIterator[Any]:
        """The SDK's client does not tell a server that died earlier from one that dies in mid-call."""
        inlet, outlet = anyio.create_memory_object_stream[Any]()

        async def relay() -> None:
            with inlet:
                async for message in read:
                    await inlet.send(message)
                gone.set()

        async with transport(self._address, self._headers) as (read, write):
            relaying = asyncio.create_task(relay())
            try:
                yield outlet, write
            finally:
                relaying.cancel()
                await asyncio.gather(relaying, return_exceptions=True)

    async def _tools(self) -> list[Tool]:
        async def page_at(cursor: str | None) -> Json:
            return _plain(await client.list_tools(cursor=cursor))

        try:
            client = await self._connection.get()
            async with asyncio.timeout(START_SECONDS):
                described = await listed(page_at)
        except ToolError as error:
            raise ConnectionError(error.message) from None
        except Exception as error:
            raise ConnectionError(f"The MCP server did not list its tools: {error!r}") from error
        tools = []
        for name, each in described.items():
            try:
                tools.append(self._tool(name, each))
            except ValueError as error:
                warnings.warn(f"policyloop: {error}; it is left out", RuntimeWarning, stacklevel=1)
        return tools

    def _tool(self, name: str, described: Json) -> Tool:
        async def call(*, _policyloop: CallContext, **input: Any) -> Content:
            async def request(client: Client) -> Json:
                return _plain(await client.call_tool(described["name"], input))

            sending = self._submit(lambda: self._connection.send(request, _policyloop.deadline))
            blocks = content_of(await asyncio.wrap_future(sending))
            return text_of(blocks) if len(blocks) == 1 and blocks[0]["type"] == "text" else blocks

        tool = Tool(call, name, described.get("description") or described.get("title") or "", described["inputSchema"])
        tool.claimed_effect = effect_of(described)
        return tool


def _plain(result: Any) -> Json:
    plain: Json = result.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return plain
