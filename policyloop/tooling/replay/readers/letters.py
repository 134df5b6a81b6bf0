"""Reads letters and stored chats. A run of ours keeps a trace, which is its events as a replay needs them."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from policyloop.checks.content import Json, of_type
from policyloop.session import State, events
from policyloop.store import check
from policyloop.store.view import before_run, state_of
from policyloop.tooling.replay.readers import history, version_1
from policyloop.tooling.replay.readers.hints import Hints
from policyloop.tooling.replay.recording import RecordedRun, Recording, calls_in
from policyloop.tooling.replay.unknowns import EARLIER_RESULTS


def read(record: Any, hints: Hints) -> Recording | None:
    if not isinstance(record, dict) or not {"first_id", "version"} <= record.keys():
        return None
    letter = check(record)
    history.check_messages(letter["messages"])
    if letter["version"] == 1:
        return version_1.read(letter) or history.read(letter, hints)
    state = state_of(letter)
    state.name = letter.get("chat") or ""
    return read_chat(letter["id"], [state]) or read_messages(letter["id"], state, hints)


def read_messages(name: str, state: State, hints: Hints) -> Recording:
    """For a chat whose trace is not whole."""
    record = {"messages": state.messages, "system": state.system, "tools": state.tools, "context": state.run.context}
    recording = history.read({**record, "id": name}, hints)
    for run in recording.runs:
        run.events[0] = replace(run.events[0], effects=state.effects)
        if state.run.scope == "calls":
            run.events = list(_as_calls(run.events))
    return recording


def _as_calls(run: list[events.Event]) -> Iterator[events.Event]:
    """The proxy sees no replies. Each of its calls is a turn, and has a message of its own."""
    use: Json = {}
    for event in run:
        if isinstance(event, events.RunStarted):
            yield replace(event, scope="calls")
        elif isinstance(event, events.Replied):
            use = next(iter(of_type("tool_use", event.content)), {})
        elif isinstance(event, events.TurnOpened):
            yield events.CallAdded(event.at, use["id"], use["name"], use.get("input"), invalid=event.invalid)
        elif isinstance(event, events.TurnEnded):
            yield replace(event, call_id=use["id"])
        else:
            yield event


def read_chat(name: str, states: Iterable[State]) -> Recording | None:
    """`states` are the chat's at the end of each run. None if a run's trace is not whole, as the proxy keeps none."""
    recording, known = Recording(name, []), 0
    for state in states:
        trace = state.run.trace
        if not trace or not isinstance(trace[0], events.RunStarted):
            return None
        if recording.start is None:
            recording.start, known = before_run(state), state.run.first_message
        else:
            known = min(known, max(0, state.run.first_message - 1))  # a server call that never ended is taken out
        started = replace(trace[0], messages=state.messages[known : state.run.first_message], is_whole=False)
        recording.runs.append(RecordedRun([_configured(state), started, *trace[1:]], state.run.policy["revision"]))
        known = len(state.messages)
    if recording.runs and any(past.ok and past.content is None for past in state.memory.history):
        recording.unknown_to_others = frozenset({EARLIER_RESULTS})
    return recording


def _configured(state: State) -> events.Configured:
    """A tool may exist with no definition: one that was not allowed, or that a resume or a host left out."""
    trace = state.run.trace
    reading = (event for event in trace if isinstance(event, events.TurnOpened | events.CallAdded))
    invalid = {call_id for event in reading for call_id in event.invalid}
    existing = {tool for call_id, tool in calls_in(trace).items() if call_id not in invalid} | state.effects.keys()
    undefined = [{"name": name} for name in sorted(existing - {each.get("name") for each in state.tools})]
    tools = [*state.tools, *undefined]
    return events.Configured(trace[0].at, state.request, state.system, tools, state.effects, state.keyed_tools)
