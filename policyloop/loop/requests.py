"""What a run's next request holds: the history as it has been mended, the tools, `tool_choice` and cache marks."""

from collections.abc import Iterator

from policyloop.checks.content import Json, blocks_of, of_type
from policyloop.core import mending
from policyloop.loop.session import Session

_CACHE = {"type": "ephemeral"}


class Requests:
    def __init__(self, session: Session, provider: str) -> None:
        messages = session.messages
        self._session = session
        self._mended: list[Json] = []  # the first `_reach` messages, after the first `_mends_applied` mends
        self._reach = self._mends_applied = 0
        self._marks_blocks = provider != "anthropic"  # the clouds do not all take the top-level mark
        self._first_is_cached = any(message["role"] == "assistant" for message in messages)
        self._caches = session.policy.model.cache and not any(
            part.get("cache_control") for part in _markable(session.request, session.toolbox.definitions, messages)
        )

    def next(self) -> Json:
        session = self._session
        messages, tools = session.messages, session.toolbox.definitions
        is_first = not session.referee.meter.facts.turn
        request = {**session.request, "messages": messages, **({"tools": tools} if tools else {})}
        choice = request.get("tool_choice") or {}
        if session.wants_summary and tools:
            request["tool_choice"] = {"type": "none"}
        elif choice.get("type") in ("any", "tool") and not is_first:  # or the model could never answer
            request["tool_choice"] = {key: value for key, value in choice.items() if key != "name"} | {"type": "auto"}
        if self._caches and not session.wants_summary and (self._first_is_cached or not is_first):
            request["cache_control"] = _CACHE
        session.last_request = request
        if session.mends:
            request = mending.with_cache_mends({**request, "messages": self._mended_messages()}, session.mends)
        return mending.with_mark_on_last_block(request) if self._caches and self._marks_blocks else dict(request)

    def _mended_messages(self) -> list[Json]:
        """A mend is about messages that have been sent, which never change. So each is worked out only once."""
        messages, mends = self._session.messages, self._session.mends
        if len(mends) > self._mends_applied:
            self._mends_applied, self._reach = len(mends), mending.reach(mends)
            self._mended = mending.mended_messages(messages[: self._reach], mends)
        return [*self._mended, *messages[self._reach :]]


def _markable(request: Json, tools: list[Json], messages: list[Json]) -> Iterator[Json]:
    yield from (request, request.get("extra_body") or {}, *tools, *blocks_of(request.get("system")))
    for message in messages:
        yield from blocks_of(message["content"])
        for result in of_type("tool_result", message["content"]):
            yield from blocks_of(result.get("content"))
