"""A framework's messages in the one form that both adapters translate them to. Content is in Messages API blocks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from policyloop.checks.content import Content, Json, of_type, sendable
from policyloop.loop.plain import plain
from policyloop.session import events

# Each provider has its own words. After any word but these, a framework runs the calls or takes the answer.
_STOP_REASONS = {
    **dict.fromkeys(("max_tokens", "length"), "max_tokens"),
    **dict.fromkeys(("refusal", "content_filter", "content_filtered", "guardrail_intervened", "safety"), "refusal"),
    "model_context_window_exceeded": "model_context_window_exceeded",
}


class Use(NamedTuple):
    """A call, under the framework's id. It shares `input` with the framework."""

    id: str
    tool: str
    input: Any
    offered_as: str = ""  # for a server call: the name of its tool, as it was offered

    def block(self) -> Json:
        try:
            input = plain(self.input)
        except ValueError:  # such as NaN, which the frameworks let through. It is put as pydantic-ai puts broken JSON
            input = {"INVALID_JSON": str(self.input)}
        return {"type": "tool_use", "id": self.id, "name": self.tool, "input": input}


class Result(NamedTuple):
    id: str
    content: Content
    status: events.ToldStatus  # as far as the framework knows
    mark: Any = None  # see `marks.py`


class Said(NamedTuple):
    """Words in the user's role. They are not the user's if they are a tool's, or feedback on an answer."""

    content: Content
    is_users: bool = True


class Reply(NamedTuple):
    """Its content is text and calls. Thinking is signed for the exact request, which a letter cannot make again."""

    content: list[Json]
    model: str | None
    finish_reason: object  # in the provider's words
    usage: Json
    server: list[Use | Result]  # the calls that the provider ran
    key: str = ""  # tells it from any other reply with the same call ids

    @property
    def uses(self) -> list[Json]:
        return of_type("tool_use", self.content)

    def message(self) -> Json:
        ordinary = "tool_use" if self.uses else "end_turn"
        reason = _STOP_REASONS.get(str(self.finish_reason).lower(), ordinary)
        return {"content": self.content, "model": self.model, "stop_reason": reason, "usage": self.usage}


Item = Reply | Result | Said


def text(text: str) -> Json:
    return {"type": "text", "text": sendable(text)}


def file(media_type: str, *, data: str = "", url: str = "") -> Json:
    source = {"type": "url", "url": url} if url else {"type": "base64", "media_type": media_type, "data": data}
    return {"type": "image" if media_type.startswith("image") else "document", "source": source}


def usage(all_input: int, output: int, read: int, written: int, details: Mapping[str, Any]) -> Json:
    """The frameworks count cached tokens as input, and the API does not."""
    cached = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written, "cache_creation": details}
    return {"input_tokens": all_input - read - written, "output_tokens": output, "server_tool_use": details, **cached}
