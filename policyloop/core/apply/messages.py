"""Carries out the changes to the messages, and keeps the facts about them up to date."""

from collections.abc import Callable
from typing import Any

from policyloop.checks.attachments import Tally
from policyloop.checks.content import SERVER_CALLS, Json, blocks_of, error_result, of_type
from policyloop.core import changes, mending, transcript
from policyloop.core.call import NEVER_BEGAN
from policyloop.core.repeats import tally
from policyloop.core.state import State


def _close(state: State, change: changes.Close) -> None:
    run, calls = state.run, state.turn_calls(change.call_id)
    if calls:
        counted = tally(run.counts, calls)
        run.counts.add(counted)
        if counted.progress and run.stops:  # it frees the other calls that were held as loops
            run.stops = {key: stop for key, stop in run.stops.items() if key in ("", calls[0].fingerprint)}
    content = state.reply.content if state.reply else [call.use() for call in calls]
    results = []
    for use in of_type("tool_use", content):
        call = state.calls.get(use["id"])
        results.append(call.result() if call else error_result(use["id"], change.unanswered or NEVER_BEGAN))
    append(state, "assistant", content)
    append(state, "user", transcript.answers(state.messages, results, state.attachments))

    for call_id in [change.call_id] if change.call_id else list(state.calls):
        run.decisions += state.calls.pop(call_id).decisions
    state.reply = None
    run.turn_has_unknown = False
    run.has_acted |= bool(calls)


def _instruct(state: State, change: changes.Instruct) -> None:
    messages = state.messages
    earlier, unsent = (messages[:-1], messages[-1]["content"]) if change.unsent else (messages, [])
    content = transcript.instructed(earlier, unsent, change.text)
    if content is None:
        return
    if change.unsent:
        messages.pop()
    messages.append({"role": "user", "content": content})
    state.run.wants_summary = state.run.told_to_stop = change.asks_for_summary
    if change.has_notices:
        state.run.notices = []


def _extend(state: State, change: changes.Extend) -> None:
    added = change.messages
    new = [change.keep + index for index, message in enumerate(added) if transcript.is_users_own(message)]
    state.prompts = [*(index for index in state.prompts if index < change.keep), *new]
    if change.keep < len(state.messages):
        before, added = state.messages, [*state.messages[: change.keep], *added]
        state.mends = mending.carried_over(state.mends, before, added)
        state.messages = []
        state.call_ids = set()
        state.attachments = Tally()
        state.has_server_calls = state.has_cache_marks = False
    for message in added:
        _index(state, message["content"])
    state.messages += added
    state.run.first_message = len(state.messages)


def append(state: State, role: str, content: list[Json]) -> None:
    if content:
        state.messages.append({"role": role, "content": content})
        _index(state, content)


def _index(state: State, content: Any) -> None:
    has_attachments = False
    for block in blocks_of(content):
        kind = block.get("type")
        if kind == "tool_use":
            state.call_ids.add(block["id"])
        elif kind in SERVER_CALLS:
            state.has_server_calls = True
        elif kind == "tool_result" and isinstance(block.get("content"), list):
            has_attachments = True
            state.has_cache_marks |= any(part.get("cache_control") for part in block["content"])
        elif kind in ("image", "document"):
            has_attachments = True
        if block.get("cache_control"):
            state.has_cache_marks = True
    if has_attachments:
        state.attachments = state.attachments.plus(content)


def keep_latest_messages(state: State, change: changes.Forget) -> None:
    messages, prompts, first_message = state.messages, set(state.prompts), state.run.first_message
    start = len(messages) - change.messages
    if of_type("tool_result", messages[start]["content"]):
        start -= 1
    earlier = []
    if change.prompts and start:  # a history must begin with a message in the user's role
        earlier = [index for index in state.prompts if index < start][-change.prompts :] or [0]
    kept = [*earlier, *range(start, len(messages))]
    _extend(state, changes.Extend(0, [messages[index] for index in kept]))
    state.prompts = [new for new, old in enumerate(kept) if old in prompts]
    state.run.first_message = sum(old < first_message for old in kept)


APPLIERS: dict[type, Callable[[State, Any], None]] = {
    changes.Close: _close,
    changes.Instruct: _instruct,
    changes.Extend: _extend,
}
