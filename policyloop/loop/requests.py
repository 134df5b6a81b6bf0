"""What a run's next request holds: the history as it has been mended, the tools, `tool_choice` and cache marks."""

from policyloop.checks.content import Json, blocks_of
from policyloop.core import mending
from policyloop.loop.runner import Runner

_CACHE = {"type": "ephemeral"}


class Requests:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._mended: list[Json] = []  # the first `_reach` messages, after the first `_mends_applied` mends
        self._reach = self._mends_applied = 0
        self._marks_blocks = runner.provider != "anthropic"  # the clouds do not all take the top-level mark
        request, state = runner.request, runner.session.state
        parts = (
            request,
            request.get("extra_body") or {},
            *runner.toolbox.definitions,
            *blocks_of(request.get("system")),
        )
        has_own_marks = state.has_cache_marks or any(part.get("cache_control") for part in parts)
        self._caches = runner.session.policy.model.cache and not has_own_marks
        self._first_is_cached = any(message["role"] == "assistant" for message in state.messages)

    def next(self) -> Json:
        runner = self._runner
        state, tools = runner.session.state, runner.toolbox.definitions
        is_first, wants_summary = not state.run.turn, state.run.wants_summary
        request = {**runner.request, "messages": state.messages}
        if tools:
            request["tools"] = tools
        if "container" in state.request:  # a reply may have named one
            request["container"] = state.request["container"]
        if state.run.fallbacks:
            request["model"] = state.run.fallbacks[-1]
        output = runner.session.output
        if output and output.format and not wants_summary:
            request["output_config"] = {**(request.get("output_config") or {}), "format": output.format}
        choice = request.get("tool_choice") or {}
        if wants_summary and tools:
            request["tool_choice"] = {"type": "none"}
        elif choice.get("type") in ("any", "tool") and not is_first:  # or the model could never answer
            request["tool_choice"] = {key: value for key, value in choice.items() if key != "name"} | {"type": "auto"}
        if self._caches and not wants_summary and (self._first_is_cached or not is_first):
            request["cache_control"] = _CACHE
        if state.mends:
            request = mending.with_cache_mends({**request, "messages": self._mended_messages()}, state.mends)
        return mending.with_mark_on_last_block(request) if self._caches and self._marks_blocks else request

    def _mended_messages(self) -> list[Json]:
        """A mend is about messages that have been sent, which never change. So each is worked out only once."""
        state = self._runner.session.state
        messages, mends = state.messages, state.mends
        if len(mends) > self._mends_applied:
            self._mends_applied, self._reach = len(mends), mending.reach(mends)
            self._mended = mending.mended_messages(messages[: self._reach], mends)
        return [*self._mended, *messages[self._reach :]]
