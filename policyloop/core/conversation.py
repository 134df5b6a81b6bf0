"""The history of messages: append-only, and at every moment one that the API accepts."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from policyloop.checks.content import Json, blocks_of, error_result, of_type, with_note
from policyloop.core.call import MAY_HAVE_LANDED, interrupted
from policyloop.policy.variables import Effect

_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")


def has_thinking(messages: list[Json]) -> bool:
    return any(of_type(kind, each.get("content")) for each in messages for kind in ("thinking", "redacted_thinking"))


class Conversation:
    def __init__(self, messages: list[Json], effect_of: Callable[[str], Effect]) -> None:
        """Calls that `messages` leaves unanswered are closed as interrupted."""
        self.messages = list(_closed(_without_stale_server_calls(messages), effect_of)) if messages else []
        self._ids = {use["id"] for message in self.messages for use in of_type("tool_use", message["content"])}

    def doubtful_writes(self) -> Iterator[Json]:
        """The `tool_use` blocks whose results say that their outcome is unknown."""
        uses: dict[str, Json] = {}
        for message in self.messages:
            uses.update((use["id"], use) for use in of_type("tool_use", message["content"]))
            for result in of_type("tool_result", message["content"]):
                texts = of_type("text", blocks_of(result.get("content"))) if result.get("is_error") else ()
                if any(MAY_HAVE_LANDED in part["text"] for part in texts) and result["tool_use_id"] in uses:
                    yield uses[result["tool_use_id"]]

    def acceptable(self, content: list[Json], cut_off: bool) -> list[Json]:
        """A reply's blocks, less what the API would refuse to take back. A sound reply is left as it is."""
        kept = [block for block in content if block["type"] != "text" or block["text"].strip()]
        if cut_off and kept and (kept[-1]["type"] in _SERVER_CALLS or not kept[-1].get("signature", True)):
            kept.pop()
        for index, block in enumerate(kept):
            if block["type"] == "tool_use":
                while block["id"] in self._ids:  # compatible servers number each reply's calls from zero
                    block = kept[index] = {**block, "id": f"{block['id']}_{len(self._ids)}"}
                self._ids.add(block["id"])
        return kept

    def add(self, role: str, content: list[Json]) -> None:
        if content:
            self.messages.append({"role": role, "content": content})

    def awaits_server(self) -> bool:
        """Whether a server tool or a program on the server is under way, so that no user text may follow."""
        resolved = set()
        latest = True
        for message in reversed(self.messages):
            blocks = blocks_of(message["content"])
            if _is_prompt(message):
                return False
            for block in reversed(blocks):
                resolved.add(block.get("tool_use_id"))
                if block["type"] in _SERVER_CALLS and block["id"] not in resolved:
                    return True
                if latest and (block.get("caller") or {}).get("type", "direct") != "direct":
                    return bool(block["type"] == "tool_use")
            latest = latest and message["role"] != "assistant"
        return False

    def instruct(self, text: str, *, unsent: bool) -> bool:
        """Say something to the model, if anything may follow. `unsent` lets it join the last message's results."""
        block = {"type": "text", "text": text}
        if not self.awaits_server():
            if unsent:
                self.messages[-1]["content"].append(block)
            else:
                self.add("user", [block])
            return True
        if unsent:
            result = self.messages[-1]["content"][-1]
            result["content"] = with_note(result["content"], text)
        return unsent


def _is_prompt(message: Json) -> bool:
    return message["role"] == "user" and any(block["type"] != "tool_result" for block in blocks_of(message["content"]))


def _without_stale_server_calls(messages: list[Json]) -> list[Json]:
    """A run can end while a server tool is under way. The API takes no new prompt after such a call."""
    last = next((index for index in reversed(range(len(messages))) if _is_prompt(messages[index])), 0)
    blocks = [block for message in messages[:last] for block in blocks_of(message["content"])]
    stale = {block["id"] for block in blocks if block["type"] in _SERVER_CALLS}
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
        return [error_result(use["id"], interrupted(effect_of(use["name"]))) for use in uses]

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
