"""A policy in front of an MCP server. This routes the messages: calls go to the session, and the rest pass through."""

import asyncio
import json
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from policyloop.checks.classify import classify
from policyloop.checks.content import Json, text_of
from policyloop.engine import Engine
from policyloop.integrations.mcp import results
from policyloop.integrations.mcp.approvals import Approvals
from policyloop.integrations.mcp.calls import Calls, Ended
from policyloop.integrations.mcp.catalog import REQUESTS, Catalog
from policyloop.integrations.mcp.client import Server, address_of, secrets_of, words_of
from policyloop.integrations.mcp.exchange import FOR_THE_HOST, Exchange, NotACall
from policyloop.integrations.mcp.listings import Listings
from policyloop.integrations.mcp.results import TOOL_CALL
from policyloop.integrations.mcp.upstream import CANCELLED, Upstream, modern_meta
from policyloop.loop.events import Listener
from policyloop.loop.runner import Host
from policyloop.policy.mcp_requests import needs_result, speaks_of
from policyloop.session import Decision

# isort: split
from mcp import MCPError, types

DRAIN_SECONDS = 3
_EDIT_SECONDS = 0.5  # how often to look for an edit, of which an idle host must hear too
_CANNOT_ASK = "The call was not run. It needs a person's approval, and this host cannot ask for it."
# The fields of a notification or an error that hold a server's own words. The others are the protocol's.
_FREE_TEXT = ("message", "data", "logger", "statusMessage", "reason")


class Proxy:
    """Give `take` each line from the host. Messages for the host go to `to_host`."""

    def __init__(
        self,
        engine: Engine,
        server: Server,
        to_host: Callable[[Json], None],
        *,
        context: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        on_event: Listener | None = None,
        on_shadow: Callable[[Decision], None] | None = None,
        warn: Callable[[str], None],
    ) -> None:
        self._to_host = to_host
        address = address_of(server)
        host = Host(context=context, on_event=on_event, secrets=tuple(secrets_of(address, headers)))
        self._upstream = Upstream(address, headers, self._from_server)
        self._calls = Calls(engine, host, words_of(address), warn)
        self._calls.reporter.on_shadow = on_shadow
        self._session = self._calls.session
        self._catalog = Catalog(self._upstream, self._calls.offer)
        self._listings = Listings()
        self._approvals = Approvals(to_host, self._calls.now)
        self._requests: dict[str | int, asyncio.Task[None]] = {}  # those that have no response yet
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Raises `ToolError` if the server's command cannot be started."""
        self._tasks.add(asyncio.create_task(self._follow_edits()))
        await self._upstream.get()

    def scrub(self, text: str) -> str:
        return self._session.setup.scrub(text)

    async def drain(self) -> None:
        """Wait for the requests under way, for as long as answers keep coming."""
        while requests := set(self._requests.values()):
            done, _ = await asyncio.wait(requests, timeout=DRAIN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not done:
                return

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._calls.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._upstream.close()

    def take(self, line: bytes) -> None:
        try:
            message = types.jsonrpc_message_adapter.validate_json(line).model_dump(exclude_unset=True)
        except ValueError:
            id, code = None, types.PARSE_ERROR
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                value, code = json.loads(line), types.INVALID_REQUEST
                id = value["id"]
            self._reply(id, _error(code, "Each line must be one JSON-RPC message, in UTF-8."))
            return
        self._route(message)

    def _route(self, message: Json) -> None:
        id: Any = message.get("id")
        method, params = message.get("method"), message.get("params") or {}
        link = self._upstream.live
        if method is None:
            if not self._approvals.take(message) and link:
                link.answer(message)
        elif id in self._requests:
            self._reply(id, _error(types.INVALID_REQUEST, "A request with this id is under way."))
        elif id is not None:
            self._requests[id] = task = asyncio.create_task(self._respond(id, method, params))
            self._tasks.add(task)
            task.add_done_callback(partial(self._forget, id))
        elif method == CANCELLED:
            target = params.get("requestId")
            if isinstance(target, str | int) and target in self._requests:
                self._requests[target].cancel()
        elif link and method != TOOL_CALL and method not in REQUESTS:  # with no id, those would dodge the policy
            asyncio.get_running_loop().call_soon(link.send, message)  # after any request that came before it

    def _forget(self, id: str | int, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if self._requests.get(id) is task:  # it was cancelled
            del self._requests[id]

    def _from_server(self, message: Json) -> None:
        if message["method"] == "notifications/tools/list_changed":
            self._catalog.expire()
        elif message["method"] == "notifications/subscriptions/acknowledged":
            self._listings.acknowledged(message.get("params") or {})
        if "id" not in message and message.get("params"):
            message = {**message, "params": self._with_text_hidden(message["params"])}
        self._to_host(message)

    def _with_text_hidden(self, fields: Json) -> Json:
        """A notification or an error outside any call may be about any tool, so every tool's `redact` holds for it."""
        setup, scrubber = self._session.setup, self._calls.reporter.scrubber

        def hide(text: str) -> str:
            return text_of(setup.redact(text, setup.policy.redacted_kinds))

        shown = dict(fields)
        for name in fields.keys() & _FREE_TEXT:
            shown[name] = results.redacted_value(scrubber.value(fields[name]), hide)
        return shown

    def _reply(self, id: object, response: Json) -> None:
        self._to_host({"jsonrpc": "2.0", "id": id, **response})

    async def _follow_edits(self) -> None:
        while True:
            await asyncio.sleep(_EDIT_SECONDS)
            self._take_edit()

    def _take_edit(self) -> None:
        if self._calls.take_edit():
            for notification in self._listings.changes(self._requests):
                self._to_host(notification)

    async def _respond(self, id: str | int, method: str, params: Json) -> None:
        try:
            response = await self._response(id, method, params)
            del self._requests[id]
            self._reply(id, response)
        finally:
            await self._calls.end_claims()

    async def _response(self, id: str | int, method: str, params: Json) -> Json:
        try:
            self._take_edit()
            exchange = await self._exchange_for(method, params)
            if exchange:
                return await self._call(exchange)
            return {"result": await self._pass(id, method, params)}
        except NotACall as detour:
            return detour.response
        except MCPError as error:
            fields = error.error.model_dump(exclude_none=True)
            return {"error": fields if error.code in FOR_THE_HOST else self._with_text_hidden(fields)}
        except Exception as error:
            return _error(types.INTERNAL_ERROR, self.scrub(classify(error, time.time()).message))

    async def _exchange_for(self, method: str, params: Json) -> Exchange | None:
        """None for a request that is no call."""
        if method in REQUESTS and speaks_of(self._session.policy, REQUESTS[method]):
            return Exchange(self._upstream, method, params, self._catalog.requests[method].name)
        if method != TOOL_CALL:
            return None
        name = params.get("name")
        if not isinstance(name, str):
            raise MCPError(types.INVALID_PARAMS, "tools/call needs the name of a tool.")
        tool = await self._catalog.find(name, params)
        if tool is None:
            return Exchange(self._upstream, method, params, name)
        return Exchange(self._upstream, method, params, tool.name, tool.schema)

    async def _pass(self, id: str | int, method: str, params: Json) -> Json:
        if method == "initialize":
            self._upstream.handshake = None
        result = await self._upstream.send(lambda link: link.request(method, params, id), math.inf)
        if method == "initialize":
            self._upstream.handshake = params
        elif method == "tools/list":  # the host may now know of a change that we were not told of
            self._catalog.expire()
        elif method in REQUESTS or method.startswith("tasks/"):  # the environment's secrets are hidden all the same
            return results.redacted_result(method, params, result, partial(self._session.redacted, method))
        return self._listings.shown(self._session.policy, method, params, result, self._catalog.tools)

    async def _call(self, exchange: Exchange) -> Json:
        if needs_result(self._session.setup.policy_of(exchange.name)):
            exchange.forgo_task()
        answer = self._approvals.answer_in(exchange)
        try:
            ended = await self._calls.call(exchange, answer)
            while not isinstance(ended, Ended):
                answer = await self._approvals.ask(ended, exchange)
                if answer is None:
                    return self._failure(exchange, f"{_CANNOT_ASK} {ended.reason}")
                ended = await self._calls.call(exchange, answer)
        except NotACall:
            if answer:
                self._approvals.keep(exchange, answer)
            raise
        notice = [ended.notice] if ended.notice else []
        if ended.call.status != "ok":
            return self._failure(exchange, "\n\n".join([ended.call.result()["content"], *notice]))
        result = results.with_notes(self._success(exchange, ended), [*ended.call.notes, *notice])
        return {"result": results.as_result_of(exchange.method, exchange.params, result)}

    def _success(self, exchange: Exchange, ended: Ended) -> Json:
        if not ended.is_withheld:
            hide = partial(self._session.redacted, exchange.name)
            return results.delivered(exchange.result, exchange.texts, ended.call.content, hide)
        result = results.withheld(exchange.result, ended.call.content)
        if exchange.method == TOOL_CALL and exchange.params["name"] in self._listings.with_output_schema:
            result["isError"] = True  # or the host, with a list from before an edit, would drop our words
        return result

    def _failure(self, exchange: Exchange, text: str) -> Json:
        hide = partial(self._session.redacted, exchange.name)
        scrub = self._calls.reporter.scrubber.value
        if exchange.method == TOOL_CALL:
            result = results.failed(exchange.result, text, hide, scrub)
            return {"result": {**result, "resultType": "complete"} if modern_meta(exchange.params) else result}
        # Only a tool's result can be flagged as an error.
        response = _error(exchange.error.code if exchange.error else types.INTERNAL_ERROR, text)
        if exchange.error and exchange.error.data is not None:
            response["error"]["data"] = results.redacted_value(scrub(exchange.error.data), hide)
        return response


def _error(code: int, message: str) -> Json:
    return {"error": {"code": code, "message": message}}
