"""Changes the state: first by the facts of an event, then by what was decided about it. No policy is needed."""

from collections.abc import Sequence

from policyloop.core import events
from policyloop.core.apply import calls, facts, messages, runs
from policyloop.core.changes import Change
from policyloop.core.state import State
from policyloop.core.trace import traced

_CHANGES = runs.APPLIERS | calls.APPLIERS | messages.APPLIERS


def apply(state: State, event: events.Event, decided: Sequence[Change]) -> None:
    if state.run.scope != "loop":  # there a pause is an event
        state.run.began = event.at - state.seconds_at(event.at)
    take_in = facts.APPLIERS.get(type(event))
    if take_in:
        take_in(state, event)
    run = state.run
    state.at = event.at
    run.seconds = round(event.at - run.began, 6)
    if run.scope in ("loop", "framework") and type(event) is not events.Configured:
        run.trace.append(traced(state, event, decided))
    for change in decided:
        _CHANGES[type(change)](state, change)


def apply_change(state: State, change: Change) -> None:
    _CHANGES[type(change)](state, change)
