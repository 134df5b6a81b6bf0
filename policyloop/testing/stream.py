"""A message as the events of a stream."""

import json
from collections.abc import Iterator

from policyloop.checks.content import SERVER_CALLS, Json
from policyloop.testing.steps import Reply


def events_of(message: Json, turn: Reply) -> Iterator[Json]:
    content = message["content"]
    stop = {key: value for key, value in message.items() if key.startswith("stop_") or key == "container"}
    unfinished: Json = {"content": [], "usage": {**message["usage"], "output_tokens": 1}, **dict.fromkeys(stop)}
    yield {"type": "message_start", "message": {**message, **unfinished}}
    calls = [index for index, block in enumerate(content) if block["type"] == "tool_use"]
    breaks_at = None if turn.ending == "whole" else max(calls, default=len(content) - 1)
    for index, block in enumerate(content):
        opening, deltas = _fragments(block)
        yield {"type": "content_block_start", "index": index, "content_block": opening}
        for delta in deltas[:-1] if index == breaks_at else deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        if index == breaks_at:
            break
        yield {"type": "content_block_stop", "index": index}
    if turn.ending == "error":
        yield {"type": "error", "error": {"type": turn.error_type, "message": "A scripted error."}}
    elif turn.ending == "whole":
        yield {"type": "message_delta", "delta": stop, "usage": message["usage"]}
        yield {"type": "message_stop"}


def _fragments(block: Json) -> tuple[Json, list[Json]]:
    """A block as a stream opens it, and the deltas that complete it."""

    def thirds(kind: str, key: str, text: str) -> list[Json]:
        size = len(text) // 3 + 1
        return [{"type": kind, key: text[start : start + size]} for start in range(0, len(text), size)]

    if block["type"] == "text":
        return {**block, "text": ""}, thirds("text_delta", "text", block["text"])
    if block["type"] == "thinking":
        deltas = thirds("thinking_delta", "thinking", block["thinking"])
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
        return {**block, "thinking": "", "signature": ""}, deltas
    if block["type"] in ("tool_use", *SERVER_CALLS):
        return {**block, "input": {}}, thirds("input_json_delta", "partial_json", json.dumps(block["input"]))
    return block, []
