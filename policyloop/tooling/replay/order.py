"""When recorded events happen under another policy, which may run other calls side by side and leave some out."""

from msgspec.structs import replace

from policyloop.session import Call, events

_ATTEMPTS = (events.AttemptDue, events.Returned, events.Raised)


class Times:
    def __init__(self) -> None:
        self._latest = self._before = self._last_due = 0.0
        self._saved = 0.0

    def next(self, event: events.Event) -> events.Event:
        """The event at its time in the replay. Only attempts overlap, so no other may turn the clock back."""
        kind = type(event)
        at = max(event.at - self._saved, self._last_due if kind in _ATTEMPTS else self._latest)
        self._before, self._latest = self._latest, max(self._latest, at)
        if kind is events.CallDue:
            self._last_due = at
        return event if at == event.at else replace(event, at=at)

    def take_back(self) -> None:
        """The run did not have to wait for the last event."""
        self._saved += self._latest - self._before
        self._latest = self._before


def ends_turn(event: events.Event) -> bool:
    if type(event) is events.RunResumed:  # a quota has paused it in mid-turn
        return True
    return type(event) is events.TurnEnded or (type(event) is events.Interrupted and not event.call_id)


def in_order(turn: list[events.Event], batches: list[list[Call]]) -> list[events.Event]:
    """Batch by batch: its calls fall due, make their attempts, and end. Any other event stays before its successor."""
    batch_of = {call.id: number for number, batch in enumerate(batches) for call in batch}
    begun: set[str] = set()
    keys: list[tuple[int, int]] = []
    for index, event in enumerate(turn):
        call_id = getattr(event, "call_id", "")
        if call_id not in batch_of:
            continue
        if type(event) in (events.CallDue, events.BreakerOpen, events.Answered) and call_id not in begun:
            phase = 0
        else:
            phase = 2 if type(event) is events.CallEnded else 1
            begun.add(call_id)
        keys += [(batch_of[call_id], phase)] * (index + 1 - len(keys))
    keys += [(len(batches), 0)] * (len(turn) - len(keys))
    return [turn[index] for index in sorted(range(len(turn)), key=keys.__getitem__)]
