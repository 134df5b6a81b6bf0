"""Makes the host's answer from what the server sent and what the session made of it.

A resource and a prompt are put in the form of a tool's result first, so that all three are treated alike.
"""

import base64
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from policyloop.checks.content import Content, Json, blocks_of, text_block, text_of

# isort: split
from mcp import types

Hide = Callable[[str], str]

TOOL_CALL = "tools/call"
# The protocol's own words, and images and sound.
_NO_TEXT = ("type", "role", "mimeType", "data", "isError", "resultType", "ttlMs", "cacheScope")


def as_tool_result(method: str, result: Json) -> Json:
    """Raises pydantic's `ValidationError` if it is no result of this method."""
    if method == TOOL_CALL:
        types.CallToolResult.model_validate({"content": [], **result})
        return result
    if method == "resources/read":
        types.ReadResourceResult.model_validate(result)
        blocks = [{"type": "resource", "resource": each} for each in result["contents"]]
    else:
        types.GetPromptResult.model_validate(result)
        blocks = [{**message["content"], "role": message["role"]} for message in result["messages"]]
    return {**_without(result, "contents", "messages"), "content": blocks}


def as_result_of(method: str, params: Json, result: Json) -> Json:
    if method == TOOL_CALL:
        return result
    rest, blocks = _without(result, "content"), result["content"]
    if method == "prompts/get":
        messages = [{"role": block.get("role", "user"), "content": _without(block, "role")} for block in blocks]
        return {**rest, "messages": messages}
    ours = {"uri": params.get("uri"), "mimeType": "text/plain"}
    return {**rest, "contents": [block.get("resource") or {**ours, "text": block["text"]} for block in blocks]}


def delivered(result: Json, given: Sequence[str], content: Content, hide: Hide) -> Json:
    """A success. The session was `given` these of its texts, and answered with `content`."""
    returned = [block["text"] for block in blocks_of(content)] if given else []
    if len(returned) == len(given):
        return redacted(result, hide, dict(zip(given, returned, strict=True)))
    # The texts were joined, to be cut.
    rest = redacted({**result, "content": _media(result)}, hide)
    return {**rest, "content": [text_block(text_of(content)), *rest["content"]]}


def withheld(result: Json, content: Content) -> Json:
    kept: Json = {key: result[key] for key in ("resultType", "ttlMs", "cacheScope") if key in result}
    return {**kept, "content": blocks_of(content)}


def failed(result: Json, text: str, hide: Hide, scrub: Callable[[Any], Any]) -> Json:
    """`text` takes the place of the server's."""
    kept = scrub({key: result[key] for key in ("structuredContent", "_meta") if key in result})
    rest = redacted({**kept, "content": _media(result)}, hide)
    return {**rest, "content": [text_block(text), *rest["content"]], "isError": True}


def with_notes(result: Json, notes: Sequence[str]) -> Json:
    if not notes:
        return result
    return {**result, "content": [*result.get("content", ()), *map(text_block, notes)]}


def redacted_result(method: str, params: Json, result: Json, hide: Hide) -> Json:
    """A result that no rule sees. One that asks for input, or that the SDK could not read, is redacted as JSON."""
    if method in ("resources/read", "prompts/get"):
        with suppress(ValueError):
            return as_result_of(method, params, redacted(as_tool_result(method, result), hide))
    shown: Json = redacted_value(result, hide)
    return shown


def redacted(holder: Json, hide: Hide, texts: dict[str, str] | None = None) -> Json:
    """A result, a block or a resource with every part redacted. `texts` are those that have been already."""
    shown = dict(holder)
    for key, value in holder.items():
        if key == "content" and isinstance(value, list):
            shown[key] = [redacted(block, hide, texts) for block in value]
        elif key == "resource" and isinstance(value, dict):
            shown[key] = redacted(value, hide, texts)
        elif key == "text" and isinstance(value, str):
            shown[key] = texts[value] if texts and value in texts else hide(value)
        elif key == "blob":
            shown[key] = _redacted_blob(value, hide)
        elif key not in _NO_TEXT:
            shown[key] = redacted_value(value, hide)
    return shown


def redacted_value(value: Any, hide: Hide) -> Any:
    """It is redacted as JSON, since a key may be all that gives its value away."""
    text = json.dumps(value, ensure_ascii=False)
    hidden = hide(text)
    return value if hidden == text else json.loads(hidden)


def _redacted_blob(blob: Any, hide: Hide) -> Any:
    """Servers send text files this way too."""
    try:
        text = base64.b64decode(blob).decode()
    except (TypeError, ValueError):
        return blob
    hidden = hide(text)
    return blob if hidden == text else base64.b64encode(hidden.encode()).decode()


def _media(result: Json) -> list[Json]:
    return [block for block in result.get("content") or () if "text" not in block.get("resource", block)]


def _without(holder: Json, *keys: str) -> Json:
    return {key: value for key, value in holder.items() if key not in keys}
