"""The proxy's side of the conversation with the server: plain messages, so that any protocol version passes."""

import asyncio
import itertools
import json
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from policyloop.checks.content import Json
from policyloop.integrations.mcp.client import Address, Connection, transport

# isort: split
from mcp import MCPError, types
from mcp.shared import inbound
from mcp.shared.message import ClientMessageMetadata, SessionMessage

CANCELLED = "notifications/cancelled"
_OWN = f"policyloop-{secrets.token_hex(4)}-"  # so that no id of ours is also the host's, or another proxy's
_serials = itertools.count()


def new_id() -> str:
    return f"{_OWN}{next(_serials)}"


def modern_meta(params: Json) -> Json:
    """What a request says of its client, in the protocol versions that have no handshake; else nothing."""
    meta = params.get("_meta")
    keys = (types.PROTOCOL_VERSION_META_KEY, types.CLIENT_INFO_META_KEY, types.CLIENT_CAPABILITIES_META_KEY)
    return {key: meta[key] for key in keys if key in meta} if isinstance(meta, dict) else {}


class Link:
    """One connection, until the server goes."""

    def __init__(self, is_http: bool) -> None:
        self.version = ""  # agreed in the handshake
        self._is_http = is_http
        self._name = new_id()
        self._outbox: asyncio.Queue[SessionMessage] = asyncio.Queue()
        self._waiting: dict[str | int, asyncio.Future[Json | MCPError]] = {}
        self._is_closed = False

    def send(self, message: Json, schema: Json | None = None) -> None:
        parsed = types.jsonrpc_message_adapter.validate_python({"jsonrpc": "2.0", **message})
        metadata = ClientMessageMetadata(headers=self._headers(message, schema)) if self._is_http else None
        self._outbox.put_nowait(SessionMessage(parsed, metadata))

    async def request(self, method: str, params: Json, id: str | int | None = None, schema: Json | None = None) -> Json:
        """If this is cancelled, so is the request at the server. `schema` is that of a tool's input."""
        id = new_id() if id is None else id
        self.send({"id": id, "method": method, **({"params": params} if params else {})}, schema)
        self._waiting[id] = future = asyncio.get_running_loop().create_future()
        if self._is_closed:
            self._close()
        try:
            answer: Json | MCPError = await future
        except asyncio.CancelledError:
            self.send({"method": CANCELLED, "params": {"requestId": id}})
            raise
        finally:
            self._waiting.pop(id, None)
        if isinstance(answer, MCPError):
            raise answer
        if method == "initialize":
            self.version = answer.get("protocolVersion", "")
        return answer

    def answer(self, response: Json) -> None:
        """Hand on the host's response, unless the server that asked has since been replaced."""
        with suppress(ValueError, TypeError):
            name, id = json.loads(response["id"])
            if name == self._name:
                self.send({**response, "id": id})

    async def write_to(self, stream: Any) -> None:
        while True:
            await stream.send(await self._outbox.get())

    async def read_from(self, stream: Any, to_host: Callable[[Json], None]) -> None:
        try:
            async for item in stream:
                if not isinstance(item, Exception):  # which is a line of noise, and has been logged
                    self._take(item, to_host)
        finally:
            self._close()

    def _take(self, item: SessionMessage, to_host: Callable[[Json], None]) -> None:
        message = item.message
        if isinstance(message, types.JSONRPCRequest | types.JSONRPCNotification):
            plain = message.model_dump(exclude_unset=True)
            if message.method == CANCELLED:
                params = plain.get("params") or {}
                if "requestId" in params and params["requestId"] not in self._waiting:
                    params["requestId"] = self._id_for_host(params["requestId"])
            elif "id" in plain:
                plain["id"] = self._id_for_host(plain["id"])
            to_host(plain)
        elif message.id is not None and (future := self._waiting.get(message.id)) and not future.done():
            if isinstance(message, types.JSONRPCResponse):
                future.set_result(message.result)
            else:
                error = getattr(item.metadata, "error_type", MCPError).from_error_data(message.error)
                error.__cause__ = getattr(item.metadata, "cause", None)
                future.set_result(error)

    def _id_for_host(self, id: str | int) -> str:
        """The id of a request of the server's, with this connection's name. `answer` takes the two apart."""
        return json.dumps([self._name, id])

    def _close(self) -> None:
        self._is_closed = True
        for future in self._waiting.values():
            if not future.done():
                future.set_result(MCPError(types.CONNECTION_CLOSED, "The MCP server closed the connection."))

    def _headers(self, message: Json, schema: Json | None) -> dict[str, str]:
        params = message.get("params") or {}
        if not (modern := modern_meta(params).get(types.PROTOCOL_VERSION_META_KEY)):
            return {inbound.MCP_PROTOCOL_VERSION_HEADER: self.version} if self.version else {}
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: str(modern), inbound.MCP_METHOD_HEADER: message["method"]}
        if isinstance(name := params.get(inbound.NAME_BEARING_METHODS.get(message["method"])), str):
            headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(name)
        if schema:
            headers |= inbound.mcp_param_headers(inbound.x_mcp_header_map(schema), params["arguments"])
        return headers


class Upstream(Connection[Link]):
    """A server that is started again is greeted as the host greeted the first."""

    def __init__(self, address: Address, headers: Mapping[str, str] | None, to_host: Callable[[Json], None]) -> None:
        super().__init__(self._relay)
        self.handshake: Json | None = None
        self._address, self._headers, self._to_host = address, headers, to_host

    async def _relay(self, opened: Callable[[Link], None]) -> None:
        link = Link(isinstance(self._address, str))
        async with transport(self._address, self._headers) as (read, write):
            reading = asyncio.create_task(link.read_from(read, self._to_host))
            writing = asyncio.create_task(link.write_to(write))
            try:
                if self.handshake is not None:
                    await link.request("initialize", self.handshake)
                    link.send({"method": "notifications/initialized"})
                opened(link)
                await asyncio.wait([reading, writing], return_when=asyncio.FIRST_COMPLETED)
            finally:
                self.drop(link)
                reading.cancel()
                writing.cancel()
                await asyncio.gather(reading, writing, return_exceptions=True)
