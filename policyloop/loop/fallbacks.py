"""Counts the attempts that the SDK's fallback middleware hides: unless streamed, it reports only the last one."""

import json
from contextvars import ContextVar
from typing import Any

import anthropic

from policyloop.checks.content import Json

# The body of each reply to the request that is under way.
ATTEMPTS: ContextVar[list[bytes]] = ContextVar("policyloop.attempts")


class AttemptRecorder(anthropic.Middleware):
    """Placed beneath the fallback middleware, it sees each model's reply."""

    def handle(self, request: anthropic.APIRequest, call_next: Any) -> Any:
        return _noted(request, call_next(request))

    async def handle_async(self, request: anthropic.APIRequest, call_next: Any) -> Any:
        return _noted(request, await call_next(request))


def _noted(request: anthropic.APIRequest, response: Any) -> Any:
    if not request.stream and response.http_response.is_success:
        ATTEMPTS.get().append(response.http_response.content)
    return response


def with_declined(reply: Any, declined: list[bytes]) -> Any:
    """The reply with every attempt in `usage.iterations`, as the API's own fallbacks report them."""
    if not declined or not isinstance(reply, dict):
        return reply
    earlier = [each for body in declined for each in _passes(json.loads(body), "message")]
    iterations = [*earlier, *_passes(reply, "fallback_message")]
    return {**reply, "usage": {**(reply.get("usage") or {}), "iterations": iterations}}


def _passes(reply: Json, kind: str) -> list[Json]:
    usage = reply.get("usage") or {}
    passes = usage.get("iterations") or [{**usage, "type": kind}]
    return [{**each, "model": each.get("model") or reply.get("model")} for each in passes]
