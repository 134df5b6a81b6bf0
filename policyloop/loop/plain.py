"""Turns what users hand us into plain JSON that a request can carry and a letter can hold."""

import base64
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from pydantic_core import to_jsonable_python

from policyloop.checks.content import TEXT_FIELDS, Json, sendable
from policyloop.checks.schema import too_deep
from policyloop.loop.keywords import check_keywords

_NOT_JSON = ("timeout", "extra_headers", "extra_query", "extra_body")
_MAX_REPLY_DEPTH = 200  # well short of what would stop a history from being encoded


def plain(value: Any) -> Any:
    """A deep copy, with SDK objects as the SDK would send them."""
    return json.loads(sendable(_encode(value)))


def copied(value: Json) -> Json:
    """A deep copy of what is plain already. It shares the strings, so their length costs nothing."""
    copy: Json = msgspec.to_builtins(value)
    return copy


def plain_messages(messages: Iterable[Any]) -> list[Json]:
    result = plain(messages)
    if not isinstance(result, list) or not all(map(_is_message, result)):
        raise TypeError('messages must be a list such as [{"role": "user", "content": "..."}]')
    for message in result:
        message.setdefault("content", [])  # which the API takes as it takes none
        if not isinstance(message["content"], str):
            _check_blocks(message["content"])
    return result


def _check_blocks(content: Any) -> None:
    """Only what the engine itself reads is checked. The rest is for the API to judge."""
    if not isinstance(content, list):
        raise TypeError(f"a message's content must be text or a list of blocks, not {content!r:.80}")
    for block in content:
        if not isinstance(block, dict) or not isinstance(block.get("type"), str):
            raise TypeError(f"a content block must be a dict with a type, not {block!r:.80}")
        for key in TEXT_FIELDS.get(block["type"], ()):
            if not isinstance(block.get(key), str):
                raise TypeError(f"a {block['type']} block needs {key} as text: {block!r:.80}")
        if block["type"] == "tool_result" and not isinstance(block.get("content") or "", str):
            _check_blocks(block["content"])


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or "role" not in value:
        return False
    return "content" in value or (value["role"] == "system" and bool(value.get("output_config")))


def user_messages(message: Any) -> list[Json]:
    """A chat's next message, given as text, as content blocks, or as one or more whole messages."""
    given = plain(message)
    items = given if isinstance(given, list) else [given]
    if items and all(isinstance(item, dict) and "role" in item for item in items):
        return plain_messages(items)
    if isinstance(given, str) and given.strip():
        return [{"role": "user", "content": given}]
    if items and all(isinstance(item, dict) and "type" in item for item in items):
        _check_blocks(items)
        return [{"role": "user", "content": items}]
    raise ValueError(f"a message is text that is not blank, or content blocks, not {message!r:.80}")


def plain_request(keywords: Json) -> Json:
    given = {name: value for name, value in keywords.items() if type(value).__name__ not in ("Omit", "NotGiven")}
    check_keywords(given)
    as_given = {name: given.pop(name) for name in _NOT_JSON if name in given}
    return {**plain(given), **as_given}


def checked_reply(reply: Any) -> Json:
    """A reply in plain JSON, with content that can be sent back, or else as one that broke off."""
    reply = reply if isinstance(reply, dict) else {}
    try:
        content, text = reply["content"], _encode(reply["content"])
        if (mended := sendable(text)) != text:
            content = json.loads(mended)
        if text.count("{") + text.count("[") > _MAX_REPLY_DEPTH and too_deep(content, _MAX_REPLY_DEPTH):
            raise RecursionError
        if not isinstance(content, list):
            raise TypeError(content)
        for block in content:
            if block["type"] == "tool_use":
                block.setdefault("input", {})
            if not all(isinstance(block[key], str) for key in TEXT_FIELDS.get(block["type"], ())):
                raise TypeError(block["type"])
    except (KeyError, TypeError, ValueError, RecursionError):
        return {**reply, "content": [], "stop_reason": None}
    return {**reply, "content": content}


def as_sent(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        hidden = getattr(value, "__api_exclude__", None)
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=hidden)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Path) or hasattr(value, "read"):  # the SDK takes a file for a base64 source
        return base64.b64encode(value.read_bytes() if isinstance(value, Path) else value.read()).decode()
    return list(value) if isinstance(value, Iterable) and not isinstance(value, bytes) else to_jsonable_python(value)


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=as_sent).encode
