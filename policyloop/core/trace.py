"""The forms in which events are kept. What a model or a tool sent is kept only as the policy let it in."""

from collections.abc import Sequence

from msgspec.structs import replace

from policyloop.core.changes import Change, Fail, Matched, Mend, Read, Remember, Resolve, Succeed, Take
from policyloop.core.events import (
    CallAdded,
    CallEnded,
    Event,
    Recalled,
    Replied,
    RequestFailed,
    Returned,
    RunStarted,
    Settled,
    TurnOpened,
)
from policyloop.core.state import State


def journalled(event: Event, decided: Sequence[Change]) -> Event:
    """An event without the content that its changes hold."""
    if isinstance(event, Returned) or (isinstance(event, Replied) and Take in map(type, decided)):
        return replace(event, content=None)
    if isinstance(event, RunStarted):
        return replace(event, messages=[])
    if isinstance(event, Recalled):
        return replace(event, calls=[replace(call, content="") for call in event.calls])
    if isinstance(event, Settled):
        return replace(event, result=next((each.result for each in decided if isinstance(each, Resolve)), ""))
    return event


def traced(state: State, event: Event, decided: Sequence[Change]) -> Event:
    """An event as a replay needs it: with what was let in, and with the verdicts that it could not reach by itself."""
    kind = type(event)
    if kind not in _REWRITTEN:
        return event
    if isinstance(event, CallEnded):
        return replace(event, is_given_up=True) if state.calls[event.call_id].may_begin else event
    if isinstance(event, Returned):
        return _result(event, decided)
    if isinstance(event, TurnOpened | CallAdded):
        invalid = {change.call_id: change.errors for change in decided if isinstance(change, Read) and change.errors}
        return replace(event, invalid=invalid) if invalid else event
    if isinstance(event, Replied | RequestFailed):
        return _request(state, event, decided)
    if isinstance(event, Recalled):
        return _recalled(event, decided)
    return journalled(event, decided)


_REWRITTEN = {Returned, CallEnded, TurnOpened, CallAdded, Replied, RequestFailed, Recalled, RunStarted, Settled}


def _result(event: Returned, decided: Sequence[Change]) -> Returned:
    matched = None
    for change in decided:
        if type(change) is Matched:
            matched = change.rules
        elif type(change) is Fail:  # by `failed_when`
            return Returned(event.at, event.call_id, change.error.message, matched)
        elif type(change) is Succeed:
            novelty = "" if matched is None else change.novelty
            return Returned(event.at, event.call_id, change.content, matched, novelty, change.is_redacted)
    return event


def _recalled(event: Recalled, decided: Sequence[Change]) -> Recalled:
    pasts = [change.past for change in decided if isinstance(change, Remember)]
    calls, index = [], -1
    for call in event.calls:
        index += len(call.others) + 1  # which are remembered first
        calls.append(replace(call, content=pasts[index].content or ""))
    return replace(event, calls=calls)


def _request(state: State, event: Replied | RequestFailed, decided: Sequence[Change]) -> Event:
    is_summary = state.run.wants_summary
    for change in decided:
        if isinstance(change, Take) and isinstance(event, Replied):
            index = len(state.messages)
            return replace(event, content=change.content, message=index, is_mendable=False, is_summary=is_summary)
        if isinstance(change, Mend):
            event = replace(event, mend=change.mend)
    return replace(event, is_mendable=False, is_summary=is_summary)
