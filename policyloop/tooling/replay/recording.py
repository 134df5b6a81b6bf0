"""What a reader makes of a record: a chat's runs as events, and what they cannot tell."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from policyloop.checks.content import Content, of_type, text_of
from policyloop.session import WITHHELD, State, events

_CUT = re.compile(r"\n\[\.\.\. \d+ characters cut \.\.\.\]\n")


@dataclass
class RecordedRun:
    """Its events begin with `Configured` and `RunStarted`. `revision` is that of the policy that it ran under."""

    events: list[events.Event]
    revision: str = ""
    places: Mapping[str, str] = field(default_factory=dict)  # from which paths are judged, if the record has them


@dataclass
class Recording:
    id: str
    runs: list[RecordedRun]
    unknown: frozenset[str] = frozenset()  # the variables that it cannot tell
    unknown_to_others: frozenset[str] = frozenset()  # those that it lacks, since its own policy did not read them
    start: State | None = None  # what the chat knew before its first run


def turn_of(at: float, call_ids: Sequence[str], attempts: Iterable[events.Event] = ()) -> list[events.Event]:
    """The events of a turn's calls, for a record that has only their attempts. The player puts them in order."""
    due = [events.CallDue(at, call_id) for call_id in call_ids]
    ended = [events.CallEnded(at, call_id) for call_id in call_ids]
    return [*due, *attempts, *ended, events.TurnEnded(at)]


def returned(at: float, call_id: str, content: Content) -> events.Returned:
    """A result as the model got it. If that is not all that the tool returned, no rule may read it."""
    is_partial = was_cut(content) or content == WITHHELD
    return events.Returned(at, call_id, content, matched={} if is_partial else None)


def was_cut(content: Content) -> bool:
    return bool(_CUT.search(text_of(content)))


def calls_in(run: Iterable[events.Event]) -> dict[str, str]:
    """The tool of each call, by its id."""
    tools = {}
    for event in run:
        if type(event) is events.Replied and _is_turn(event):
            tools.update({use["id"]: use["name"] for use in of_type("tool_use", event.content)})
        elif type(event) is events.CallAdded:
            tools[event.call_id] = event.tool
    return tools


def turns_in(run: Iterable[events.Event]) -> int:
    turns, is_open = 0, False
    for event in run:
        has_no_reply = type(event) is events.CallAdded and event.is_listed and not is_open
        if has_no_reply or (type(event) is events.Replied and _is_turn(event)):
            turns, is_open = turns + 1, True
        elif type(event) is events.TurnEnded:
            is_open = False
        elif type(event) is events.Spent:
            turns += event.own_turns
    return turns


def _is_turn(reply: events.Replied) -> bool:
    return reply.message is not None and not reply.is_summary
