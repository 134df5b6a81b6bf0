"""Signs thinking blocks as the API does: a signature covers the system prompt, the tools and all earlier blocks."""

import hashlib
import json
from collections.abc import Iterator

from policyloop.checks.content import Json, of_type
from policyloop.testing.blocks import blocks_in, declined_positions, inner_blocks

_SIGNED = "scripted:"


def sign(request: Json, content: list[Json]) -> None:
    """Give a signature to each of a reply's thinking blocks that has none."""
    if not of_type("thinking", content):
        return
    declined = declined_positions(content)
    sent_back = [block for position, block in enumerate(content) if position not in declined]
    for _, block, signature in _signatures(request, {"role": "assistant", "content": sent_back}):
        block.setdefault("signature", signature)
    for block in of_type("thinking", content):
        block.setdefault("signature", _SIGNED + "declined")


def signature_problem(request: Json) -> str | None:
    """A signature that we did not make, such as a recorded one, is taken on trust."""
    if not any(of_type("thinking", message.get("content")) for message in request["messages"]):
        return None
    for path, block, signature in _signatures(request):
        given = block.get("signature")
        if not given:
            return f"{path}: Invalid `signature` in `thinking` block"
        if given.startswith(_SIGNED) and given != signature:
            return f"{path}: Invalid `signature` in `thinking` block. The block is bound to a different conversation."
    return None


def _signatures(request: Json, *more: Json) -> Iterator[tuple[str, Json, str]]:
    """Each thinking block with its path, and the hash of its text and all that precedes it."""
    preamble = [[_essence(part) for part in blocks_in(request.get(key))] for key in ("system", "tools")]
    digest = hashlib.sha256(json.dumps(preamble, sort_keys=True).encode())
    for index, message in enumerate((*request["messages"], *more)):
        for position, block in enumerate(blocks_in(message.get("content"))):
            if block["type"] != "fallback":  # which is no part of the prompt
                digest.update(json.dumps([message["role"], _essence(block)], sort_keys=True).encode())
            if block["type"] == "thinking":
                yield f"messages.{index}.content.{position}", block, _SIGNED + digest.hexdigest()[:32]


def _essence(block: Json) -> Json:
    kept = {key: value for key, value in block.items() if key not in ("cache_control", "signature")}
    if block.get("type") == "tool_result":
        kept["content"] = [_essence(part) for part in inner_blocks(block)]
    if block.get("type") == "text" and not block["text"].strip():
        kept["text"] = " "  # only its position counts
    return {key: value for key, value in kept.items() if value is not None}
