"""Reads a request's blocks as the API does."""

from collections.abc import Iterator

from policyloop.checks.content import SERVER_CALLS, THINKING, Json


def blocks_in(content: str | list[Json] | None) -> list[Json]:
    """A string is one text block, even if it is blank."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return list(content or ())


def inner_blocks(block: Json) -> list[Json]:
    return blocks_in(block.get("content")) if block.get("type") == "tool_result" else []


def placed_blocks(request: Json) -> Iterator[tuple[str, Json]]:
    """Every block of every message with its path, those inside results included."""
    for index, message in enumerate(request["messages"]):
        for position, block in enumerate(blocks_in(message.get("content"))):
            path = f"messages.{index}.content.{position}"
            yield path, block
            if block["type"] == "tool_result" and isinstance(block.get("content"), list):
                for number, inner in enumerate(block["content"]):
                    yield f"{path}.tool_result.content.{number}", inner


def declined_positions(blocks: list[Json]) -> list[int]:
    """The blocks before the last `fallback` that may not be sent back."""
    last = max((position for position, block in enumerate(blocks) if block["type"] == "fallback"), default=0)
    if not last:
        return []
    answered = {block.get("tool_use_id") for block in blocks}
    return [
        position
        for position, block in enumerate(blocks[:last])
        if block["type"] in ("tool_use", "connector_text", *THINKING)
        or (block["type"] in SERVER_CALLS and block["id"] not in answered)
    ]
