"""The one way in which a state, and the entries that change it, become JSON and come back."""

from copy import copy
from typing import Any

import msgspec
from msgspec.structs import replace

from policyloop.checks.content import Content, Json
from policyloop.core.apply import apply
from policyloop.core.changes import Change
from policyloop.core.events import Event, Replied, Returned
from policyloop.core.state import State

Entry = tuple[Event, list[Change]]


class Page(msgspec.Struct, omit_defaults=True):
    """A piece of a journal: entries, and perhaps the state that they start from."""

    state: State | None = None
    entries: list[Entry] = []


def _plain_text(value: object) -> str:
    """Users' text may be of a subclass of str, such as a template library's."""
    if isinstance(value, str):
        return str.__str__(value)
    raise TypeError(f"{type(value).__name__} is not JSON")


# Nothing checks a field's type when it is written, so a 1 for a True must not make a chat unreadable.
_encode = msgspec.json.Encoder(enc_hook=_plain_text).encode
_decode = msgspec.json.Decoder(Page, strict=False).decode


def encode_state(state: State) -> bytes:
    return _encode(Page(state=without_copies(state)))


def encode_entries(entries: list[Entry]) -> bytes:
    return _encode(Page(entries=entries))


def decode_page(data: bytes) -> Page:
    """Raises ValueError."""
    page = _decode(data)
    if page.state:
        restore_copies(page.state)
    return page


def fold(state: State | None, data: bytes) -> State:
    """The state after one more page."""
    page = decode_page(data)
    state = page.state or state
    if state is None:
        raise ValueError("the journal does not begin with a state")
    for event, changes in page.entries:
        apply(state, event, changes)
    return state


def to_json(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=_plain_text)


def state_from_json(value: Json) -> State:
    """Raises ValueError. The caller puts the messages in, and then calls `restore_copies`."""
    return msgspec.convert(value, State, strict=False)


def without_copies(state: State) -> State:
    """In memory, the history of calls and the trace share content with the messages. In JSON it is written once."""
    results, messages = _results(state), state.messages
    slim = copy(state)
    slim.memory = copy(state.memory)
    slim.memory.history = [
        replace(past, content=None, is_in_messages=True)
        if past.ok and _is_among(results, past.id, past.content)
        else past
        for past in state.memory.history
    ]
    slim.run = copy(state.run)
    slim.run.trace = trace = list(state.run.trace)
    for index, event in enumerate(trace):
        is_result = type(event) is Returned and _is_among(results, event.call_id, event.content)
        if is_result or (type(event) is Replied and _reply(messages, event) == event.content):
            trace[index] = replace(event, content=None)
    return slim


def restore_copies(state: State) -> None:
    results = _results(state)
    for past in state.memory.history:
        if past.is_in_messages:
            past.content = results.get(past.id)
            past.is_in_messages = False
    trace = state.run.trace
    for index, event in enumerate(trace):
        if type(event) is Returned and event.content is None:
            trace[index] = replace(event, content=results.get(event.call_id))
        elif type(event) is Replied and event.content is None:
            trace[index] = replace(event, content=_reply(state.messages, event))


def _results(state: State) -> dict[str, Content]:
    return {
        block["tool_use_id"]: block.get("content", "")
        for message in state.messages
        if message["role"] == "user" and type(message["content"]) is list
        for block in message["content"]
        if "tool_use_id" in block
    }


def _is_among(results: dict[str, Content], call_id: str, content: Content | None) -> bool:
    return content is not None and results.get(call_id) == content


def _reply(messages: list[Json], event: Replied) -> list[Json] | None:
    if event.message is None or event.message >= len(messages):
        return None
    content: list[Json] = messages[event.message]["content"]
    return content
