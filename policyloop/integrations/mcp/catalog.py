"""The server's tools as the session knows them. The proxy lists them itself, since a host need not."""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from policyloop.checks.content import Json
from policyloop.checks.fault import ToolError
from policyloop.integrations.mcp.translation import effect_of, listed
from policyloop.integrations.mcp.upstream import Link, Upstream, modern_meta
from policyloop.loop.tools import Tool, declared_tools
from policyloop.policy.mcp_requests import PROMPTS, RESOURCES
from policyloop.session import Signature

REQUESTS = {"resources/read": RESOURCES, "prompts/get": PROMPTS}
_REQUEST = Signature(effect="read", is_offered=False)
_LISTING_SECONDS = 30


class Known(NamedTuple):
    name: str  # the policy's for it
    signature: Signature
    definition: Json  # for a letter
    schema: Json | None = None  # as the server gave it


class Catalog:
    def __init__(self, upstream: Upstream, on_change: Callable[[Mapping[str, Known]], None]) -> None:
        self._upstream = upstream
        self._on_change = on_change
        self._listed_by: Link | None = None
        self._listing = asyncio.Lock()
        self.tools: dict[str, Known] = {}  # by the server's name
        self.requests: dict[str, Known] = {}  # by method
        self._take({})

    def expire(self) -> None:
        self._listed_by = None

    async def find(self, name: str, params: Json) -> Known | None:
        """A server that has died is started here, where the wait is not charged to the tool's timeout."""
        if not self._knows(name):
            await self._list(name, modern_meta(params))
        return self.tools.get(name)

    def _knows(self, name: str) -> bool:
        return self._listed_by is not None and self._listed_by is self._upstream.live and name in self.tools

    async def _list(self, name: str, meta: Json) -> None:
        params = {"_meta": meta} if meta else {}

        async def list_from(link: Link) -> None:
            async def page_at(cursor: str | None) -> Json:
                return await link.request("tools/list", params if cursor is None else {**params, "cursor": cursor})

            self._take(await listed(page_at))
            self._listed_by = link

        try:
            async with asyncio.timeout(_LISTING_SECONDS), self._listing:
                if not self._knows(name):  # another call may have listed them meanwhile
                    await self._upstream.send(list_from, math.inf)
        except Exception as error:
            if isinstance(error, TimeoutError) and not self.tools:
                raise ToolError(f"The MCP server did not list its tools in {_LISTING_SECONDS} seconds.") from None
            if not self.tools:
                raise
            self._listed_by = self._upstream.live  # go on with the last list: the policy will deal with the outage

    def _take(self, described: Mapping[str, Json]) -> None:
        self.tools = {each["name"]: _known(name, each) for name, each in described.items()}
        # If a real tool has a request's name, the request goes by its method, which the same patterns match.
        self.requests = {
            method: Known(method if name in described else name, _REQUEST, {}) for method, name in REQUESTS.items()
        }
        self._on_change({each.name: each for each in (*self.tools.values(), *self.requests.values())})


def _known(name: str, described: Json) -> Known:
    definition = {"name": name, "description": described.get("description") or ""}
    schema = described.get("inputSchema")
    tool: Tool
    try:
        [tool] = declared_tools([{**definition, "input_schema": schema or {}}])
    except ValueError:  # the host can call it, so the rules must still see it
        [tool] = declared_tools([{**definition, "input_schema": {}}])
    tool.claimed_effect = effect_of(described)
    return Known(name, tool.signature, tool.definition, schema)
