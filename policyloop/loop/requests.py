"""What a run's next request holds: the history, the tools, `tool_choice` and cache marks."""

from collections.abc import Iterator

from policyloop.checks.content import Json, blocks_of, of_type
from policyloop.loop.session import Session

_CACHE = {"type": "ephemeral"}


class Requests:
    def __init__(self, session: Session, provider: str) -> None:
        messages = session.conversation.messages
        self._session = session
        self._marks_blocks = provider != "anthropic"  # the clouds do not all take the top-level mark
        self._first_is_cached = any(message["role"] == "assistant" for message in messages)
        self._caches = session.policy.model.cache and not any(
            part.get("cache_control") for part in _markable(session.request, session.toolbox.definitions, messages)
        )

    def next(self) -> Json:
        session = self._session
        messages, tools = session.conversation.messages, session.toolbox.definitions
        is_first = not session.referee.meter.facts.turn
        request = {**session.request, "messages": messages, **({"tools": tools} if tools else {})}
        choice = request.get("tool_choice") or {}
        if session.wants_summary and tools:
            request["tool_choice"] = {"type": "none"}
        elif choice.get("type") in ("any", "tool") and not is_first:  # or the model could never answer
            request["tool_choice"] = {key: value for key, value in choice.items() if key != "name"} | {"type": "auto"}
        if self._caches and not session.wants_summary and (self._first_is_cached or not is_first):
            if not self._marks_blocks:
                request["cache_control"] = _CACHE
            elif messages[-1]["role"] == "user" and (blocks := blocks_of(messages[-1]["content"])):
                marked = [*blocks[:-1], {**blocks[-1], "cache_control": _CACHE}]
                request["messages"] = [*messages[:-1], {**messages[-1], "content": marked}]
        return request


def _markable(request: Json, tools: list[Json], messages: list[Json]) -> Iterator[Json]:
    yield from (request, request.get("extra_body") or {}, *tools, *blocks_of(request.get("system")))
    for message in messages:
        yield from blocks_of(message["content"])
        for result in of_type("tool_result", message["content"]):
            yield from blocks_of(result.get("content"))
