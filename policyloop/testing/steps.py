"""The steps of a script: replies, errors, and responses that break off."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from policyloop.checks.content import Json

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


@dataclass(frozen=True)
class Reply:
    """A message, perhaps one that breaks off with an error event or with nothing."""

    blocks: Sequence[Json]
    fields: Json = field(default_factory=dict)
    usage: Json = field(default_factory=dict)
    ending: Literal["whole", "cut", "error"] = "whole"
    error_type: str = ""


@dataclass(frozen=True)
class Raw:
    """An HTTP response, served as it is."""

    body: str | Json
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


Turn: TypeAlias = str | Json | Sequence[str | Json] | Reply
Step: TypeAlias = Turn | Raw | BaseException


def call(name: str, input: Json | None = None, *, id: str | None = None) -> Json:
    """A `tool_use` block. Without an `id` it gets a new one each time that it is served."""
    return {"type": "tool_use", "id": id, "name": name, "input": {} if input is None else input}


def thinking(text: str) -> Json:
    """A thinking block. It is signed when served, and may come back only after the same conversation."""
    return {"type": "thinking", "thinking": text}


def fallback(declined: str = "claude-opus-5-6", served: str = "claude-sonnet-5-6") -> Json:
    """The block at which a model that declined hands over to another."""
    return {"type": "fallback", "from": {"model": declined}, "to": {"model": served}, "trigger": {"type": "refusal"}}


def reply(*blocks: str | Json, stop_reason: str | None = None, usage: Json | None = None, **fields: Any) -> Reply:
    """A message. It stops for `tool_use` if it has a call, or else `end_turn`; `usage` overrides the estimate."""
    content = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
    natural_stop = "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn"
    return Reply(content, {"stop_reason": stop_reason or natural_stop, **fields}, usage or {})


def api_error(
    status: int,
    type: str | None = None,
    message: str = "A scripted error.",
    headers: Mapping[str, str] | None = None,
    **fields: Any,
) -> Raw:
    """An error response. An `error_code` is put under `details`, where the API has it."""
    if "error_code" in fields:
        fields["details"] = {**fields.get("details", {}), "error_code": fields.pop("error_code")}
    error = {"type": type or ERROR_TYPES.get(status, "api_error"), "message": message, **fields}
    return Raw({"type": "error", "error": error}, status, headers or {})


def stream_error(type: str = "overloaded_error") -> Reply:
    """An error event after some text, under status 200. A request that is not streamed gets the error's own status."""
    return replace(reply("Let me look into that."), ending="error", error_type=type)


def cut(step: Turn) -> Reply:
    """A stream that ends cleanly inside the last call's JSON (or the last block); not streamed, a truncated body."""
    return replace(as_reply(step), ending="cut")


def raw(body: str | Json, status: int = 200) -> Raw:
    """A body served as it is: recorded JSON, a recorded event stream, or a proxy's HTML page."""
    return Raw(body, status)


def as_reply(step: Turn) -> Reply:
    if isinstance(step, Reply):
        return step
    return reply(step) if isinstance(step, str | dict) else reply(*step)
