"""Puts a question to the user through the host, by MCP elicitation."""

import asyncio
import json
import re
from collections.abc import Callable
from typing import NamedTuple

from policyloop.checks.content import Json
from policyloop.integrations.mcp.exchange import Exchange, NotACall
from policyloop.integrations.mcp.upstream import CANCELLED, modern_meta, new_id
from policyloop.session import PendingCall

# isort: split
from mcp import types

_KEY = "policyloop-approval-"
_OUR_KEY = re.compile(rf"{_KEY}(?P<digest>\w+)-(?P<expiry>\d+)")


class Answer(NamedTuple):
    digest: str  # of the exact call that it is for
    approved: bool
    expires_at: float | None
    given_at: float


class Approvals:
    def __init__(self, to_host: Callable[[Json], None], now: Callable[[], float]) -> None:
        self._to_host = to_host
        self._now = now
        self._questions: dict[str, asyncio.Future[Json]] = {}
        self._kept: dict[str, Answer] = {}  # by tool

    async def ask(self, call: PendingCall, exchange: Exchange) -> Answer | None:
        """None if the host cannot ask. With no handshake, the question is the response, and `NotACall` is raised."""
        meta, handshake = modern_meta(exchange.params), exchange.upstream.handshake or {}
        capabilities = meta.get(types.CLIENT_CAPABILITIES_META_KEY) or handshake.get("capabilities") or {}
        modes = capabilities.get("elicitation")
        if modes is None or (modes and "form" not in modes):
            return None
        text = f"{call.reason}\n\nAllow {call.tool} with {json.dumps(call.input)}?"
        form = {"message": text, "requestedSchema": {"type": "object", "properties": {}}}
        request = {"method": "elicitation/create", "params": form}
        if meta:
            key = f"{_KEY}{call.digest}-{round((call.expires_at or 0) * 1000)}"
            raise NotACall({"result": {"resultType": "input_required", "inputRequests": {key: request}}})
        id = new_id()
        self._questions[id] = question = asyncio.get_running_loop().create_future()
        self._to_host({"jsonrpc": "2.0", "id": id, **request})
        try:
            response = await asyncio.shield(question)
            return Answer(call.digest, _accepts(response), call.expires_at, self._now())
        finally:
            if self._questions.pop(id, None):
                self._to_host({"jsonrpc": "2.0", "method": CANCELLED, "params": {"requestId": id}})

    def take(self, response: Json) -> bool:
        """Returns whether a response of the host's is to a question of ours."""
        question = self._questions.pop(str(response.get("id")), None)
        if question:
            question.set_result(response.get("result", {}))
        return question is not None

    def answer_in(self, exchange: Exchange) -> Answer | None:
        """Take a person's answer out of a request that is made again."""
        params = exchange.params
        responses = params.get("inputResponses")
        for key in responses if isinstance(responses, dict) else ():
            ours = _OUR_KEY.fullmatch(key)
            if ours:
                response = params.pop("inputResponses")[key]
                return Answer(ours["digest"], _accepts(response), int(ours["expiry"]) / 1000, self._now())
        return self._kept.pop(exchange.name, None) if responses or params.get("requestState") else None

    def keep(self, exchange: Exchange, answer: Answer) -> None:
        """The server has a question too, so the request will come once more."""
        self._kept[exchange.name] = answer


def _accepts(answer: object) -> bool:
    return isinstance(answer, dict) and answer.get("action") == "accept"
