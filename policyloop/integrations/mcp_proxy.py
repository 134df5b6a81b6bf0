"""A policy in front of an MCP server. Tool calls go through the engine, and every other message passes as it is."""

import asyncio
import json
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from policyloop.checks.classify import classify
from policyloop.checks.content import Content, Json, blocks_of, text_of
from policyloop.checks.fault import ToolError
from policyloop.core.call import Call
from policyloop.core.decision import PendingCall
from policyloop.engine import Engine
from policyloop.integrations.mcp.client import Server, address_of, content_of, effect_of, listed, secrets_of
from policyloop.integrations.mcp.upstream import CANCELLED, Link, Upstream, modern_meta, new_id
from policyloop.integrations.mcp_run import NotACall, Stopped
from policyloop.integrations.mcp_runs import Runs
from policyloop.loop.events import Listener
from policyloop.loop.functions import CallContext
from policyloop.loop.tools import Tool

# isort: split
from mcp import MCPError, types

_LISTING_SECONDS = 30
PARTING_SECONDS = 3
_CANNOT_ASK = "The call was not run. It needs a person's approval, and this host cannot ask for it."
_APPROVAL = "policyloop-approval-"
# Errors by which a server asks something of the host, such as a login, before it will act.
_FOR_THE_HOST = (
    types.URL_ELICITATION_REQUIRED,
    types.MISSING_REQUIRED_CLIENT_CAPABILITY,
    types.UNSUPPORTED_PROTOCOL_VERSION,
)


@dataclass
class _Exchange:
    """One `tools/call`: what the host sent, and what the server last answered."""

    params: Json
    result: Json | None = None
    text: str = ""


_EXCHANGE: ContextVar[_Exchange] = ContextVar("policyloop.exchange")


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
        warn: Callable[[str], None],
    ) -> None:
        self._to_host = to_host
        address = address_of(server)
        self._upstream = Upstream(address, headers, self._from_server)
        self._runs = Runs(engine, context, on_event, warn, secrets_of(address, headers))
        self._requests: dict[str | int, asyncio.Task[None]] = {}
        self._questions: dict[str, asyncio.Future[Json]] = {}
        self._approved: dict[str, tuple[str, bool]] = {}  # by tool: the answer for a call that the host will send again
        self._names: dict[str, str] = {}  # the server's for each tool, and the policy's
        self._listed_by: Link | None = None
        self._listing = asyncio.Lock()

    async def start(self) -> None:
        """Raises `ToolError` if the server's command cannot be started."""
        await self._upstream.get()

    def scrub(self, text: str) -> str:
        return self._runs.scrubber.text(text)

    async def drain(self) -> None:
        """Wait for the requests under way, for as long as answers keep coming."""
        while requests := set(self._requests.values()):
            done, _ = await asyncio.wait(requests, timeout=PARTING_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not done:
                return

    async def close(self) -> None:
        await self._runs.close()
        for task in self._requests.values():
            task.cancel()
        await asyncio.gather(*self._requests.values(), return_exceptions=True)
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
        if method is None:
            if question := self._questions.pop(str(id), None):
                question.set_result(message.get("result", {}))
            elif link := self._upstream.live:
                link.answer(message)
        elif id in self._requests:
            self._reply(id, _error(types.INVALID_REQUEST, "A request with this id is under way."))
        elif id is not None:
            self._requests[id] = asyncio.create_task(self._respond(id, method, params))
            self._requests[id].add_done_callback(lambda _: self._requests.pop(id))
        elif method == CANCELLED:
            if isinstance(target := params.get("requestId"), str | int) and target in self._requests:
                self._requests[target].cancel()
        elif method != "tools/call" and (link := self._upstream.live):  # with no id, a call would dodge the policy
            asyncio.get_running_loop().call_soon(link.send, message)  # after any request that came before it

    def _from_server(self, message: Json) -> None:
        if message["method"] == "notifications/tools/list_changed":
            self._listed_by = None
        self._to_host(message)

    def _reply(self, id: object, response: Json) -> None:
        self._to_host({"jsonrpc": "2.0", "id": id, **response})

    async def _respond(self, id: str | int, method: str, params: Json) -> None:
        try:
            result = await (self._call(params) if method == "tools/call" else self._pass(id, method, params))
            response = {"result": result}
        except NotACall as detour:
            response = detour.response
        except MCPError as error:
            response = {"error": error.error.model_dump(exclude_none=True)}
        except Exception as error:
            response = _error(types.INTERNAL_ERROR, self.scrub(classify(error, time.time()).message))
        self._reply(id, response)

    async def _pass(self, id: str | int, method: str, params: Json) -> Json:
        if method == "initialize":
            self._upstream.handshake = None
        result = await self._upstream.send(lambda link: link.request(method, params, id), math.inf)
        if method == "initialize":
            self._upstream.handshake = params
        elif method == "tools/list":  # the host may now know of a change that we were not told of
            self._listed_by = None
        return result

    async def _call(self, params: Json) -> Json:
        if not isinstance(name := params.get("name"), str):
            raise MCPError(types.INVALID_PARAMS, "tools/call needs the name of a tool.")
        await self._know_tools(params)
        arguments = params.get("arguments")
        use: Json = {"type": "tool_use", "id": new_id(), "name": self._names.get(name, name)}
        use["input"] = {} if arguments is None else arguments
        answer = self._answer_in(params)
        _EXCHANGE.set(exchange := _Exchange(params))
        try:
            while isinstance(call := await self._runs.call(use, {use["id"]: answer} if answer else {}), PendingCall):
                if not (answer := await self._ask(call, params)):
                    return _refusal(f"{_CANNOT_ASK} {call.reason}", params)
        except Stopped as stop:
            return _refusal(str(stop), params)
        except NotACall:
            if answer:
                self._approved[name] = answer
            raise
        return self._result(call, exchange)

    def _result(self, call: Call, exchange: _Exchange) -> Json:
        result = exchange.result or {}
        content = result.get("content") or []
        media = [block for block in content if "text" not in block.get("resource", block)]
        if call.status != "ok":
            refusal = _refusal(call.result()["content"], exchange.params)
            kept = {key: result[key] for key in ("structuredContent", "_meta") if key in result}
            return {**self._runs.scrubber.value(kept), **refusal, "content": refusal["content"] + media}
        if (text := text_of(call.content)) != exchange.text and len(exchange.text) > call.policy.max_result_chars:
            content = [*blocks_of(text), *media]
        elif not call.notes:
            return result
        return {**result, "content": [*content, *({"type": "text", "text": note} for note in call.notes)]}

    def _knows(self, name: str) -> bool:
        return self._listed_by is not None and self._listed_by is self._upstream.live and name in self._names

    async def _know_tools(self, params: Json) -> None:
        """A server that has died is started here, where the wait is not charged to the tool's timeout."""
        if self._knows(params["name"]):
            return
        meta = {"_meta": modern_meta(params)} if modern_meta(params) else {}

        async def list_from(link: Link) -> Json:
            tools = await listed(lambda at: link.request("tools/list", meta if at is None else {**meta, "cursor": at}))
            self._runs.offer({name: self._tool(name, each) for name, each in tools.items()})
            self._names, self._listed_by = {each["name"]: name for name, each in tools.items()}, link
            return tools

        try:
            async with asyncio.timeout(_LISTING_SECONDS), self._listing:
                if not self._knows(params["name"]):  # another call may have listed them meanwhile
                    await self._upstream.send(list_from, math.inf)
        except Exception as error:
            if isinstance(error, TimeoutError) and not self._names:
                raise ToolError(f"The MCP server did not list its tools in {_LISTING_SECONDS} seconds.") from None
            if not self._names:
                raise
            self._listed_by = self._upstream.live  # go on with the last list: the policy will deal with the outage

    def _tool(self, name: str, described: Json) -> Tool:
        async def forward(*, _policyloop: CallContext, **input: Any) -> Content:
            exchange = _EXCHANGE.get()
            exchange.result = None
            request = partial(self._attempt, {**exchange.params, "arguments": input}, described.get("inputSchema"))
            return await self._upstream.send(request, _policyloop.deadline)

        try:
            tool = Tool(forward, name, described.get("description") or "", described.get("inputSchema") or {})
        except ValueError:  # the host can call it, so the rules must still see it
            tool = Tool(forward, name, described.get("description") or "", {})
        tool.claimed_effect = effect_of(described)
        return tool

    async def _attempt(self, params: Json, schema: Json | None, link: Link) -> Content:
        try:
            result = await link.request("tools/call", params, schema=schema)
        except MCPError as error:
            if error.code in _FOR_THE_HOST:
                raise NotACall({"error": error.error.model_dump(exclude_none=True)}) from None
            raise
        if result.get("resultType") == "input_required":
            raise NotACall({"result": result})
        types.CallToolResult.model_validate({"content": [], **result})
        exchange = _EXCHANGE.get()
        exchange.result = result
        # The host gets images as they came. The run has no use for them, and would keep them.
        texts = [block for block in content_of(result) if block["type"] == "text"]
        exchange.text = text_of(texts)
        return texts or ""

    def _answer_in(self, params: Json) -> tuple[str, bool] | None:
        """Take a person's answer out of a call that is sent again. It names the exact call that it is for."""
        responses = params.get("inputResponses")
        for key in responses if isinstance(responses, dict) else ():
            if key.startswith(_APPROVAL):
                return key.removeprefix(_APPROVAL), _accepts(params.pop("inputResponses")[key])
        return self._approved.pop(params["name"], None) if responses or params.get("requestState") else None

    async def _ask(self, call: PendingCall, params: Json) -> tuple[str, bool] | None:
        """None if the host has no way to ask."""
        meta = modern_meta(params)
        can = meta.get(types.CLIENT_CAPABILITIES_META_KEY) or (self._upstream.handshake or {}).get("capabilities") or {}
        if (modes := can.get("elicitation")) is None or (modes and "form" not in modes):
            return None
        text = f"{call.reason}\n\nAllow {call.tool} with {json.dumps(call.input)}?"
        form = {"message": text, "requestedSchema": {"type": "object", "properties": {}}}
        request = {"method": "elicitation/create", "params": form}
        if meta:
            raise NotACall(
                {"result": {"resultType": "input_required", "inputRequests": {_APPROVAL + call.digest: request}}}
            )
        id = new_id()
        self._questions[id] = question = asyncio.get_running_loop().create_future()
        self._to_host({"jsonrpc": "2.0", "id": id, **request})
        try:
            return call.digest, _accepts(await asyncio.shield(question))
        finally:
            if self._questions.pop(id, None):
                self._to_host({"jsonrpc": "2.0", "method": CANCELLED, "params": {"requestId": id}})


def _accepts(answer: object) -> bool:
    return isinstance(answer, dict) and answer.get("action") == "accept"


def _error(code: int, message: str) -> Json:
    return {"error": {"code": code, "message": message}}


def _refusal(text: str, params: Json) -> Json:
    return {"content": blocks_of(text), "isError": True, **({"resultType": "complete"} if modern_meta(params) else {})}
