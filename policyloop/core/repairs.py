"""The mends for blocks that the API will not take. Each takes a span of messages, and returns as many."""

import json
import re
from itertools import groupby

from policyloop.checks import attachments
from policyloop.checks.content import (
    SERVER_CALLS,
    THINKING,
    Json,
    blocks_of,
    capped,
    is_blank,
    of_type,
    readable,
    text_block,
    with_blocks,
)
from policyloop.core import transcript

_NOTHING = "(empty)"
_MAX_INPUT_CHARS = 500


def without_thinking(messages: list[Json], mend: Json) -> list[Json]:
    def edited(message: Json) -> Json:
        blocks = _without(THINKING, message)
        had_none = len(blocks) == len(blocks_of(message["content"]))
        return message if had_none else with_blocks(message, transcript.well_formed(blocks))

    return list(map(edited, messages))


def without_blanks(messages: list[Json], mend: Json) -> list[Json]:
    """Users disagree on whether the API takes blank text beside other blocks, so it is sent until it is refused."""

    def edited(message: Json) -> Json:
        blocks = [block for block in blocks_of(message["content"]) if not is_blank(block)]
        return with_blocks(message, blocks) if blocks else message

    return list(map(edited, messages))


def without_marks(messages: list[Json], mend: Json) -> list[Json]:
    return list(map(unmarked, messages))


def unmarked(holder: Json) -> Json:
    """A message or a result with no cache mark on its blocks."""
    blocks = []
    for block in blocks_of(holder.get("content")):
        block = {key: value for key, value in block.items() if key != "cache_control"}
        blocks.append(unmarked(block) if block["type"] == "tool_result" else block)
    return with_blocks(holder, blocks)


def restructured(messages: list[Json], mend: Json) -> list[Json]:
    """A history as it would be if it had come through `transcript`. A caller's own may not have."""
    edited: list[Json] = []
    ids: set[str] = set()
    asked: dict[str, list[Json]] = {}  # the calls that wait for a result, by the id that they came with
    for role, neighbours in groupby(messages, key=lambda message: message["role"]):  # the API joins them into one
        group = list(neighbours)
        if role == "assistant":
            asked = {}
            group = [_restructured_reply(message, ids, asked) for message in group]
        elif role == "user":
            group = _restructured_answers(group, asked)
        edited += group
    return edited


def _restructured_reply(message: Json, ids: set[str], asked: dict[str, list[Json]]) -> Json:
    """Adds the reply's calls to `ids` and `asked`."""
    blocks = blocks_of(message["content"])
    calls = of_type("tool_use", blocks)
    if calls != of_type("tool_use", transcript.served(blocks)):
        blocks = _without(("fallback", *THINKING), message)  # the declined calls have results, so they must stay
    blocks = transcript.acceptable(list(map(_with_legal_id, blocks)), ids)
    for before, after in zip(calls, of_type("tool_use", blocks), strict=True):
        asked.setdefault(before["id"], []).append(after)
        ids.add(after["id"])
    return _holding(message, blocks)


def _restructured_answers(group: list[Json], asked: dict[str, list[Json]]) -> list[Json]:
    """Neighbouring user messages with one result for each call, and all of those first."""
    results, beside = [], []
    for message in group:
        for result in of_type("tool_result", message["content"]):
            if uses := asked.get(result["tool_use_id"]):
                result, words = _restructured_result(result, uses.pop(0))
                results.append(result)
                beside += words
    contents = list(map(_words, group))
    contents[0] = [*results, *beside, *contents[0]]
    if not any(contents) and any(message["content"] for message in group):
        contents[0] = [text_block(_NOTHING)]
    return list(map(_holding, group, contents))


def _restructured_result(result: Json, use: Json) -> tuple[Json, list[Json]]:
    result = {key: value for key, value in result.items() if key != "toolset_name" or value is None}
    result = transcript.paired({**result, "tool_use_id": use["id"]}, use)
    blocks = [attachments.relabelled(block) for block in blocks_of(result.get("content")) if not is_blank(block)]
    if result.get("is_error"):
        blocks = [block if block["type"] == "text" else _plain_part(block) for block in blocks]
        return with_blocks(result, blocks or [text_block("The call failed.")]), []
    result = with_blocks(result, blocks)
    return transcript.separated(result) if isinstance(result.get("content"), list) else (result, [])


def as_plain_text(messages: list[Json], mend: Json) -> list[Json]:
    """The last resort, for a refusal that we do not know. What the user wrote is never touched."""
    edited = []
    for message in messages:
        blocks = blocks_of(message["content"])
        if message["role"] == "assistant":
            blocks = [plain for block in blocks for plain in _plain_reply(block)]
        else:
            blocks = [_plain_result(block) if block["type"] == "tool_result" else block for block in blocks]
        edited.append(with_blocks(message, blocks))
    return edited


def _plain_reply(block: Json) -> list[Json]:
    if block["type"] == "text":
        return [] if is_blank(block) else [text_block(block["text"])]
    if block["type"] == "tool_use":
        kept: Json = {key: block[key] for key in ("type", "id", "name", "toolset_name") if key in block}
        return [{**kept, "input": block["input"] if isinstance(block["input"], dict) else {}}]
    if block["type"] in SERVER_CALLS:  # the model must still know that it made the call
        input = capped(json.dumps(block["input"], ensure_ascii=False), _MAX_INPUT_CHARS)
        return [text_block(f"[{block['name']} was called with {input}. Its result is left out.]")]
    return []


def _plain_result(result: Json) -> Json:
    fields = ("type", "tool_use_id", "content", "is_error", "toolset_name")
    kept = {key: value for key, value in result.items() if key in fields}
    return with_blocks(kept, [_plain_part(block) for block in blocks_of(result.get("content"))])


def _plain_part(block: Json) -> Json:
    text = readable(block)
    return text_block(text) if text.strip() else attachments.left_out(block, "the API refused it")


def _without(kinds: tuple[str, ...], message: Json) -> list[Json]:
    return [block for block in blocks_of(message["content"]) if block["type"] not in kinds]


def _with_legal_id(block: Json) -> Json:
    """Another vendor's model may have made the call."""
    return {**block, "id": re.sub(r"[^a-zA-Z0-9_-]", "_", block["id"])} if block["type"] == "tool_use" else block


def _words(message: Json) -> list[Json]:
    """What a user's message holds besides results and empty text, unless all that is blank."""
    blocks = [attachments.relabelled(block) for block in _without(("tool_result",), message) if not _is_empty(block)]
    return [] if all(map(is_blank, blocks)) else blocks


def _holding(message: Json, blocks: list[Json]) -> Json:
    """Unlike `with_blocks`, this takes a blank string for a change."""
    return with_blocks(message, blocks) if blocks else {**message, "content": []}


def _is_empty(block: Json) -> bool:
    return block["type"] == "text" and not block["text"]
