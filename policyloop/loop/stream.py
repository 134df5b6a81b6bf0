"""Builds a message from stream events, and never passes a part for the whole as the SDK's helper would."""

import json
from collections import defaultdict
from typing import Any

from policyloop.checks.content import Json
from policyloop.loop.events import TextDelta, ThinkingDelta

_PIECES = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_DELTAS: dict[str, type[TextDelta] | type[ThinkingDelta]] = {"text": TextDelta, "thinking": ThinkingDelta}

Delta = TextDelta | ThinkingDelta


class Assembly:
    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._is_whole = False
        self.has_dropped_text = False  # text that `take` returned is not in the message

    @property
    def has_begun(self) -> bool:
        return bool(self._message)

    def take(self, event: Json) -> Delta | None:
        """Returns the text or thinking that the event adds, if any."""
        kind = event.get("type")
        if kind == "content_block_delta":
            delta, block = event["delta"], self._blocks[event["index"]]
            if key := _PIECES.get(delta["type"]):
                self._pieces[event["index"], key].append(delta[key])
                return _DELTAS[key](str(delta[key])) if key in _DELTAS and delta[key] else None
            if delta["type"] == "citations_delta":
                block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
            elif delta["type"] in ("signature_delta", "compaction_delta"):
                block.update((name, value) for name, value in delta.items() if name != "type")
        elif kind == "content_block_start":
            self._blocks[event["index"]] = event["content_block"]
            if event["content_block"].get("type") == "fallback":
                self._message["model"] = event["content_block"]["to"]["model"]
        elif kind == "content_block_stop" and event.get("incomplete"):
            self._drop(event["index"])
        elif kind == "message_start":
            self._message = event["message"]
            self._blocks = dict(enumerate(self._message.get("content") or ()))
        elif kind == "message_delta":
            self._message.update(_given(event["delta"]))
            self._message["usage"] = {**(self._message.get("usage") or {}), **_given(event.get("usage") or {})}
        elif kind == "message_stop":
            self._is_whole = True
        return None

    def _drop(self, index: int) -> None:
        """Leave out a block that was cut. The next block takes its index."""
        self.has_dropped_text |= self._blocks.pop(index).get("type") == "text"
        for key in _PIECES.values():
            self._pieces.pop((index, key), None)

    def broken(self) -> Json:
        """The message as one that was cut: there is nothing to use, but what it cost."""
        return {**self._message, "content": [], "stop_reason": None}

    def message(self) -> Json:
        if not self._is_whole:
            return self.broken()
        # What comes before a fallback is the declining model's. It may be cut, and none of its calls is run.
        handover = max((index for index, block in self._blocks.items() if block.get("type") == "fallback"), default=0)
        for (index, key), pieces in self._pieces.items():
            block, text = self._blocks[index], "".join(pieces)
            if key != "partial_json":
                block[key] = (block.get(key) or "") + text
            elif text.strip():
                try:
                    block["input"] = json.loads(text)
                except ValueError:
                    if index < handover:
                        del self._blocks[index]
                    elif self._message.get("stop_reason") == "tool_use":
                        return self.broken()
        return {**self._message, "content": [self._blocks[index] for index in sorted(self._blocks)]}


def _given(fields: dict[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
