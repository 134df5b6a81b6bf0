"""What may enter a history of messages, so that at every moment it is one that the API accepts.

No function here changes its arguments. Those that a turn needs read only the history's end: what they must know of the
rest, its calls' ids and a tally of its attachments, is passed in.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby

from policyloop.checks.attachments import Tally, admitted
from policyloop.checks.content import (
    SERVER_CALLS,
    THINKING,
    Json,
    blocks_of,
    error_result,
    is_blank,
    of_type,
    text_block,
    text_of,
    unmixed,
    with_note,
)
from policyloop.checks.tool_types import offered_name
from policyloop.core.call import MAY_HAVE_LANDED, interrupted
from policyloop.core.events import Told
from policyloop.policy.variables import Effect

# How our own messages begin that can quote what the model wrote.
CORRECTION = "Your answer was not accepted."
FINDING = "A person has checked the call of"

_NOT_RUN = re.compile(r"(?:Error \(\w+\): )?The call was not run")
_MAX_SERVER_RESULT_CHARS = 100_000


def opened(messages: list[Json], effect_of: Callable[[str], Effect]) -> list[Json]:
    """The history that a run starts from. Calls that `messages` leaves unanswered are closed as interrupted."""
    return list(_closed(_without_stale_server_calls(messages), effect_of)) if messages else []


def call_ids(messages: Iterable[Json]) -> set[str]:
    return {use["id"] for message in messages for use in of_type("tool_use", message["content"])}


def calls_in(messages: list[Json]) -> Iterator[Told]:
    """The calls of a history that came with no state. Our own words are then the only evidence of an unknown outcome.

    An error that quotes those words cannot pass for them: see `attempts.cleaned`.
    """
    uses: dict[str, Json] = {}
    for block in (block for message in messages for block in blocks_of(message["content"])):
        if block["type"] in ("tool_use", *SERVER_CALLS):
            uses[block["id"]] = block
        elif block.get("tool_use_id") in uses:
            yield _told(uses[block["tool_use_id"]], block)


def _told(use: Json, result: Json) -> Told:
    call = (use["id"], use["name"], use.get("input"))
    content = result.get("content") or ""
    if use["type"] != "tool_use":
        return Told(*call, "ok", server_result_text(content), is_server=True, offered_as=offered_name(use))
    if not result.get("is_error"):
        return Told(*call, "ok", content)
    text = text_of(content)
    if says_unknown(text):
        return Told(*call, "unknown")
    return Told(*call, "not_run" if _NOT_RUN.match(text) else "failed")


def calls_in_doubt(messages: list[Json]) -> Iterator[Told]:
    return (call for call in calls_in(messages) if call.status == "unknown")


def server_result_text(body: object) -> str:
    text = body if isinstance(body, str) else json.dumps(_readable(body), ensure_ascii=False)
    return text[:_MAX_SERVER_RESULT_CHARS]


def _readable(value: object) -> object:
    if isinstance(value, dict):
        return {key: _readable(item) for key, item in value.items() if not key.startswith("encrypted_")}
    return [_readable(item) for item in value] if isinstance(value, list) else value


def says_unknown(text: str) -> bool:
    return text.startswith("Error (") and f"\n{MAY_HAVE_LANDED}" in text


def served(content: list[Json]) -> list[Json]:
    """A reply, less the calls and thinking of a model that declined and fell back to another. Its text stays."""
    handovers = [index for index, block in enumerate(content) if block["type"] == "fallback"]
    if not handovers:
        return content
    answered = {block.get("tool_use_id") for block in content}

    def is_kept(block: Json) -> bool:
        if block["type"] in SERVER_CALLS:
            return block["id"] in answered
        return block["type"] not in ("tool_use", "connector_text", *THINKING)

    return [*filter(is_kept, content[: handovers[-1]]), *content[handovers[-1] :]]


def acceptable(content: list[Json], ids: Collection[str], *, cut_off: bool = False) -> list[Json]:
    """A reply's blocks as the API will take them back. A sound reply is left as it is. `ids` are those in use."""
    blocks = list(served(content))
    if cut_off and blocks and (blocks[-1]["type"] in SERVER_CALLS or not blocks[-1].get("signature", True)):
        blocks.pop()
    blocks = well_formed(blocks)
    own: set[str] = set()
    for index, block in enumerate(blocks):
        if block["type"] == "tool_use":
            new_id = block["id"]
            while new_id in ids or new_id in own:  # compatible servers number each reply's calls from zero
                new_id = f"{new_id}_{len(ids) + len(own)}"
            own.add(new_id)
            blocks[index] = {**block, "id": new_id}
    return blocks


def well_formed(content: list[Json]) -> list[Json]:
    """An assistant's blocks with no empty text and no thinking at the end, or none if the rest says nothing."""
    # The API checks where each thinking block stands, so beside one an empty text must keep its place.
    has_thinking = any(block["type"] in THINKING for block in content)
    blocks = []
    for block in content:
        if block["type"] != "text" or block["text"]:
            blocks.append(block)
        elif has_thinking:
            blocks.append({**block, "text": " "})
    while blocks and blocks[-1]["type"] in THINKING:
        blocks.pop()
    says_nothing = all(is_blank(block) or block["type"] in ("fallback", *THINKING) for block in blocks)
    return [] if says_nothing else blocks


def answers(messages: list[Json], results: list[Json], tally: Tally) -> list[Json]:
    """The content of the message that answers the last of `messages`. `tally` counts their attachments."""
    if not results:
        return []
    uses = {use["id"]: use for use in of_type("tool_use", messages[-1]["content"])}
    answered: list[Json] = []
    words: list[Json] = []
    for result in results:
        result = paired(result, uses.get(result["tool_use_id"], {}))
        if isinstance(result["content"], list):
            blocks, tally = admitted(result["content"], tally)
            result, beside = separated({**result, "content": blocks})
            words += beside
        answered.append(result)
    if words and awaits_server(messages):
        return answered
    return [*answered, *words]


def paired(result: Json, use: Json) -> Json:
    """A result names the toolset of its call."""
    return {**result, "toolset_name": use["toolset_name"]} if use.get("toolset_name") else result


def separated(result: Json) -> tuple[Json, list[Json]]:
    """A result whose blocks may stand together, and the blocks that cannot stay in it and must follow the results."""
    references = of_type("tool_reference", result["content"])
    if not references:
        return {**result, "content": unmixed(result["content"])}, []
    others = [block for block in result["content"] if block["type"] != "tool_reference"]
    label = text_block(f"[What follows belongs to the result of {result['tool_use_id']}.]")
    return {**result, "content": references}, [label, *others] if others else []


def noted(results: list[Json], text: str) -> list[Json] | None:
    """The results with `text` inside the last one that can hold it, or None if none can."""
    for index in reversed(range(len(results))):
        result = results[index]
        if result["type"] == "tool_result" and not of_type("tool_reference", result["content"]):
            return [*results[:index], {**result, "content": with_note(result["content"], text)}, *results[index + 1 :]]
    return None


def instructed(messages: list[Json], unsent: list[Json], text: str) -> list[Json] | None:
    """The content of a next message that holds the `unsent` answers and says `text`, or None if nothing may be said."""
    if awaits_server(messages):
        return noted(unsent, text)
    return [*unsent, text_block(text)]


def awaits_server(messages: list[Json]) -> bool:
    """Whether a server tool or a program on the server is under way, so that no user text may follow."""
    resolved = set()
    latest = True
    for message in reversed(messages):
        if _is_prompt(message):
            return False
        for block in reversed(blocks_of(message["content"])):
            resolved.add(block.get("tool_use_id"))
            if block["type"] in SERVER_CALLS and block["id"] not in resolved:
                return True
            if latest and (block.get("caller") or {}).get("type", "direct") != "direct":
                return bool(block["type"] == "tool_use")
        latest = latest and message["role"] != "assistant"
    return False


def is_users_own(message: Json) -> bool:
    """Whether its text is the user's. Text beside a tool's result may be ours, or the tool's."""
    if not _is_prompt(message):
        return False
    blocks = blocks_of(message["content"])
    if any(block["text"].startswith((CORRECTION, FINDING)) for block in of_type("text", blocks)):
        return False
    return all(result.get("is_error") for result in of_type("tool_result", blocks))


def _is_prompt(message: Json) -> bool:
    return message["role"] == "user" and any(block["type"] != "tool_result" for block in blocks_of(message["content"]))


def _without_stale_server_calls(messages: list[Json]) -> list[Json]:
    """A run can end while a server tool is under way. The API takes no new prompt after such a call."""
    last = next((index for index in reversed(range(len(messages))) if _is_prompt(messages[index])), 0)
    blocks = [block for message in messages[:last] for block in blocks_of(message["content"])]
    stale = {block["id"] for block in blocks if block["type"] in SERVER_CALLS}
    if not (stale := stale - {block.get("tool_use_id") for block in blocks}):
        return messages

    def kept(block: Json) -> Json:
        is_orphan = (block.get("caller") or {}).get("tool_id") in stale
        return {key: value for key, value in block.items() if key != "caller" or not is_orphan}

    contents = (
        [kept(block) for block in blocks_of(each["content"]) if block.get("id") not in stale] for each in messages
    )
    return [{**each, "content": content} for each, content in zip(messages, contents, strict=True) if content]


def _closed(messages: list[Json], effect_of: Callable[[str], Effect]) -> Iterator[Json]:
    def closing(uses: Iterable[Json]) -> list[Json]:
        return [paired(error_result(use["id"], interrupted(effect_of(use["name"]))), use) for use in uses]

    asked: list[Json] = []
    for role, neighbours in groupby(messages, key=lambda message: message["role"]):  # the API joins them into one
        group = list(neighbours)
        answered = {result["tool_use_id"] for each in group for result in of_type("tool_result", each["content"])}
        if missing := closing(use for use in asked if use["id"] not in answered):
            if role == "user":
                group[0] = {**group[0], "content": [*missing, *blocks_of(group[0]["content"])]}
            else:
                yield {"role": "user", "content": missing}
        yield from group
        asked = [use for each in group for use in of_type("tool_use", each["content"])]
    if asked:
        yield {"role": "user", "content": closing(asked)}
