"""A framework's history in Messages API form, in which an assistant message also has its `model` and `usage`."""

from collections.abc import Iterator, Mapping
from typing import Any

from policyloop.checks.content import Json, blocks_of, of_type, sendable
from policyloop.loop.plain import plain

# Each provider has its own words. After any word but these, a framework runs the calls or takes the answer.
_STOP_REASONS = {
    **dict.fromkeys(("max_tokens", "length"), "max_tokens"),
    **dict.fromkeys(("refusal", "content_filter", "content_filtered", "guardrail_intervened", "safety"), "refusal"),
    "model_context_window_exceeded": "model_context_window_exceeded",
}


def text(text: str) -> Json:
    return {"type": "text", "text": sendable(text)}


def file(media_type: str, *, data: str = "", url: str = "") -> Json:
    source = {"type": "url", "url": url} if url else {"type": "base64", "media_type": media_type, "data": data}
    return {"type": "image" if media_type.startswith("image") else "document", "source": source}


def use(id: str, name: str, input: Json) -> Json:
    """It shares `input` with the framework. To be kept, it must go through `own`."""
    return {"type": "tool_use", "id": id, "name": name, "input": input}


def own(use: Json) -> Json:
    try:
        return {**use, "input": plain(use["input"])}
    except ValueError:  # such as NaN, which the frameworks let through. It is put as pydantic-ai puts broken JSON
        return {**use, "input": {"INVALID_JSON": str(use["input"])}}


def result(id: str, content: Any, *, is_error: bool) -> Json:
    return {"type": "tool_result", "tool_use_id": id, "content": content, **({"is_error": True} if is_error else {})}


def reply(content: list[Json], model: str | None, stop_reason: object, usage: Json) -> Json:
    ordinary = "tool_use" if of_type("tool_use", content) else "end_turn"
    reason = _STOP_REASONS.get(str(stop_reason).lower(), ordinary)
    content = [own(block) if block["type"] == "tool_use" else block for block in content]
    return {"role": "assistant", "content": content, "model": model, "stop_reason": reason, "usage": usage}


def usage(all_input: int, output: int, read: int, written: int, details: Mapping[str, Any]) -> Json:
    """The frameworks count cached tokens as input, and the API does not."""
    cached = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written, "cache_creation": details}
    return {"input_tokens": all_input - read - written, "output_tokens": output, "server_tool_use": details, **cached}


def sent(message: Json) -> Json:
    return {"role": message["role"], "content": message["content"]}


def said(message: Json) -> list[Json]:
    """What a user's message holds besides results."""
    blocks = blocks_of(message["content"]) if message["role"] == "user" else ()
    return [block for block in blocks if block["type"] != "tool_result"]


def answered(messages: list[Json]) -> Iterator[tuple[Json, Json]]:
    """Each call with its result. An id counts only within its turn: some servers number every reply's from zero."""
    uses: dict[str, Json] = {}
    for message in messages:
        uses.update((each["id"], each) for each in of_type("tool_use", message["content"]))
        for each in of_type("tool_result", message["content"]):
            if asked := uses.pop(each["tool_use_id"], None):
                yield asked, each
