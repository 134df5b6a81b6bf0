"""Why the Messages API would refuse a request, in the API's own words where users have reported them."""

import itertools
import re
from collections.abc import Iterator

from policyloop.checks.content import SERVER_CALLS, THINKING, Json, of_type
from policyloop.testing.blocks import blocks_in, declined_positions, inner_blocks, placed_blocks
from policyloop.testing.media import media_problems
from policyloop.testing.tools import tool_problems

_UNANSWERED = "`tool_use` ids were found without `tool_result` blocks immediately after"
_EMPTY_TEXT = "text content blocks must be non-empty"
_BLANK_TEXT = "text content blocks must contain non-whitespace text"


def request_problem(request: Json) -> str | None:
    """Why the Messages API would answer this request with a 400, or None if it would not."""
    if not request.get("messages"):
        return "messages: at least one message is required"
    checks = (
        _model_problems,
        tool_problems,
        _message_problems,
        _block_problems,
        _pairing_problems,
        _server_call_problems,
        _id_problems,
        media_problems,
    )
    return next((problem for check in checks for problem in check(request)), None)


def tool_choice(request: Json) -> str | None:
    return (request.get("tool_choice") or {}).get("type")


def _model_problems(request: Json) -> Iterator[str]:
    """What only the newest models refuse."""
    version = re.search(r"claude-[a-z]+-(\d+)(?:-(\d\d?)\b)?", request.get("model", ""))
    if not version or (int(version[1]), int(version[2] or 0)) <= (5, 0):
        return
    if tool_choice(request) in ("any", "tool"):
        yield 'tool_choice: type "tool" and "any" are not supported for this model.'
    last = request["messages"][-1]
    paused = any(block["type"] in (*SERVER_CALLS, "compaction") for block in blocks_in(last.get("content")))
    if last["role"] == "assistant" and not paused:
        yield "This model does not support assistant message prefill. The conversation must end with a user message."


def _message_problems(request: Json) -> Iterator[str]:
    if any(_is_blank(block) for block in blocks_in(request.get("system"))):
        yield f"system: {_BLANK_TEXT}"
    for index, message in enumerate(request["messages"]):
        blocks = blocks_in(message.get("content"))
        if not blocks:
            if not (message["role"] == "system" and message.get("output_config")):
                yield f"messages.{index}: all messages must have non-empty content"
            continue
        if any(block["type"] == "text" and not block["text"] for block in blocks):
            yield f"messages: {_EMPTY_TEXT}"
        if all(map(_is_blank, blocks)):
            yield f"messages: {_BLANK_TEXT}"
        if blocks[-1]["type"] in THINKING:
            yield f"messages.{index}: The final block in an assistant message cannot be `thinking`."
        for position in declined_positions(blocks):
            kind = blocks[position]["type"]
            yield f"messages.{index}.content.{position}: this `{kind}` block cannot precede a `fallback` block"


def _block_problems(request: Json) -> Iterator[str]:
    parts = (request, *(request.get("tools") or ()), *blocks_in(request.get("system")))
    marks = sum(bool(part.get("cache_control")) for part in parts)
    for path, block in placed_blocks(request):
        marks += bool(block.get("cache_control"))
        if block["type"] == "tool_result":
            yield from (f"{path}.tool_result: {problem}" for problem in _result_problems(block))
    if marks > 4:
        yield f"A maximum of 4 blocks with cache_control may be provided. Found {marks}."


def _result_problems(result: Json) -> Iterator[str]:
    inner = inner_blocks(result)
    kinds = {block["type"] for block in inner}
    if result.get("is_error") and all(map(_is_blank, inner)):
        yield "content cannot be empty if `is_error` is true"
    if result.get("is_error") and kinds != {"text"}:
        yield "all content must be type `text` if `is_error` is true"
    if not isinstance(result.get("content"), list):
        return  # a plain string is no text block, so it may be blank
    if any(block["type"] == "text" and not block["text"] for block in inner):
        yield _EMPTY_TEXT
    if inner and all(map(_is_blank, inner)):
        yield _BLANK_TEXT
    if "search_result" in kinds and len(kinds) > 1:
        yield "if any blocks in a tool result are of type `search_result`, all blocks must be of that type"
    if "tool_reference" in kinds and len(kinds) > 1:
        yield "Tool definitions/code execution functions cannot be mixed with other content"


def _is_blank(block: Json) -> bool:
    return block["type"] == "text" and not block["text"].strip()


def _turns(request: Json) -> Iterator[tuple[int, str, list[Json]]]:
    """Each turn's first index, role and blocks. The API joins neighbouring messages of one role."""
    for role, group in itertools.groupby(enumerate(request["messages"]), key=lambda pair: pair[1]["role"]):
        messages = list(group)
        yield messages[0][0], role, [block for _, message in messages for block in blocks_in(message.get("content"))]


def _pairing_problems(request: Json) -> Iterator[str]:
    asked: dict[str, Json] = {}
    for index, role, blocks in _turns(request):
        leading = itertools.takewhile(lambda block: block["type"] == "tool_result", blocks if role == "user" else ())
        answered = {result["tool_use_id"] for result in leading}
        if missing := [id for id in asked if id not in answered]:
            yield f"messages.{index - 1}: {_UNANSWERED}: {', '.join(missing)}."
        seen = set()
        for result in of_type("tool_result", blocks):
            id = result["tool_use_id"]
            if id not in asked:
                yield f"messages.{index}: unexpected `tool_use_id` found in `tool_result` blocks: {id}."
            elif id in seen:
                yield f"messages.{index}: each tool_use must have a single result. Found multiple with id: {id}"
            elif result.get("toolset_name") != asked[id].get("toolset_name"):
                rule = "a tool_result answering a member tool_use must carry the paired tool_use's toolset_name"
                yield f"messages.{index}: {rule}"
            seen.add(id)
        asked = {use["id"]: use for use in of_type("tool_use", blocks)}
    if asked:
        yield f"messages.{len(request['messages']) - 1}: {_UNANSWERED}: {', '.join(asked)}."


def _server_call_problems(request: Json) -> Iterator[str]:
    unresolved: set[str] = set()  # server tools' calls that have no result yet
    programmatic = answers_program = False
    for index, role, blocks in _turns(request):
        has_words = role == "user" and any(block["type"] != "tool_result" for block in blocks)
        if has_words and (unresolved or programmatic):
            yield f"messages.{index}: only tool_result blocks may follow an unresolved server tool or programmatic call"
        callers = [(use.get("caller") or {}).get("type", "direct") for use in of_type("tool_use", blocks)]
        answers_program, programmatic = programmatic, any(caller != "direct" for caller in callers)
        for block in blocks:
            if block["type"] in SERVER_CALLS:
                unresolved.add(block["id"])
            unresolved.discard(block.get("tool_use_id", ""))
    if answers_program and not request.get("container"):
        yield "container: required while a programmatic call is pending"


def _id_problems(request: Json) -> Iterator[str]:
    seen: set[str] = set()
    for index, _, blocks in _turns(request):
        in_turn: set[str] = set()
        for id in (block["id"] for block in blocks if block["type"] in ("tool_use", *SERVER_CALLS)):
            # Recordings show the API taking another vendor's id again in a later turn.
            if id in (seen if "toolu_" in id else in_turn):
                yield f"messages.{index}: `tool_use` ids must be unique"
            seen.add(id)
            in_turn.add(id)
