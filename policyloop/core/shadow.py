"""A second policy that hears a chat's events, and says where it would have decided otherwise. It changes nothing.

It has a state of its own, which follows what really happened: the live policy's changes, but with the shadow's limits,
prices and labels, and its reading of each call. So each difference stands alone, and none follows from an earlier one.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace as changed
from typing import Any

from msgspec.structs import replace

from policyloop.checks.content import Json
from policyloop.core import budget, events, reading
from policyloop.core.apply import apply, apply_change
from policyloop.core.call import Answer, Call
from policyloop.core.changes import Ask, Change, Count, Govern, Label, Price, Read, Remember, Settle, Shadowed, Succeed
from policyloop.core.decide import decide
from policyloop.core.decision import Decision
from policyloop.core.differences import differences, is_news
from policyloop.core.identity import fingerprint_of, identity_of
from policyloop.core.memory import Memory, Past
from policyloop.core.results import facts_of
from policyloop.core.rules import Evaluation
from policyloop.core.setup import Setup
from policyloop.core.state import State

_OWN = (Govern, Price, Label, Remember, Count)  # it makes these for itself, in place of the live ones


class Shadow:
    def __init__(self, setup: Setup, context: Mapping[str, Any] | None) -> None:
        """`context` is the caller's, without the live policy's defaults."""
        self.setup = setup
        self._given = context
        self._state: State | None = None
        self._has_failed = False

    def hear(self, live: Setup, state: State, event: events.Event, changes: Sequence[Change]) -> list[Shadowed]:
        """The differences at an event that has not been applied yet. It never raises."""
        if self._has_failed:
            return []
        try:
            self.setup.tools, self.setup.places = live.tools, live.places
            self.setup.effects = live.effects
            found = self._follow(state, event, changes)
        except Exception as error:
            self._has_failed = True
            reason = f"The shadow policy has stopped following the run. {type(error).__name__}: {error}"
            found = [Decision("skip", "shadow.failed", reason, state.run.turn)]
        recorded = [] if isinstance(event, events.RunStarted) else state.run.shadow_decisions
        return [Shadowed(_fit_to_keep(live, each)) for each in found if is_news(each, recorded)]

    def _follow(self, live: State, event: events.Event, changes: Sequence[Change]) -> list[Decision]:
        state = self._state = self._state or self._forked(live, event)
        if isinstance(event, events.RunStarted | events.RunResumed | events.Revised):
            event = replace(event, context=self._context())
        elif isinstance(event, events.Learnt):
            ev = Evaluation(self.setup, state, event.at)
            labels = [label for label in event.labels if label in self.setup.policy.labels]
            event = replace(event, calls=[_relabelled(ev, past) for past in event.calls], labels=labels)
        own = decide(self.setup, state, event)
        found = differences(state, changes, [*own, *self._instead_of_asking(state, event, changes, own)])

        apply(state, event, [])
        state.run.trace.clear()
        for change in own:
            if isinstance(change, _OWN):
                apply_change(state, change)
        for change in changes:
            if not isinstance(change, _OWN):
                apply_change(state, self._translated(state, change, own))
        for call_id in _asked(own) - _asked(changes):
            _approve(state.calls[call_id], own)
        return found

    def _context(self) -> Json:
        return self.setup.policy.check_context(self._given)

    def _forked(self, live: State, event: events.Event) -> State:
        """The live state, as this policy would have read its past."""
        state, policy = live.fork(), self.setup.policy
        run = state.run
        run.context = self._context()
        if not isinstance(event, events.RunResumed):  # which is judged by the limits that stopped the run
            run.limits = budget.limits_of(policy, run.grant, run.scope)
        run.counts_dollars = policy.uses_cost and budget.sees_tokens(run.scope)
        if run.counts_dollars:
            run.dollars, run.priced = sum(map(self.setup.price, run.ledger)), len(run.ledger)

        ev = Evaluation(self.setup, state, event.at)
        again = Memory.of([_relabelled(ev, past) for past in live.memory.history])
        explained = {label for past in live.memory.history for label in past.labels}
        state.memory.history, state.memory.done = again.history, again.done
        state.memory.labels = [*again.labels, *sorted(policy.labels.intersection(live.memory.labels) - explained)]
        for call in state.calls.values():
            if call.fingerprint:
                apply_change(state, self._read(state, call, call.given, []))
        return state

    def _instead_of_asking(
        self, state: State, event: events.Event, live: Sequence[Change], own: list[Change]
    ) -> Iterator[Change]:
        """Questions come before a turn begins. This policy may not ask because it will refuse."""
        unasked = _asked(live) - _asked(own) if isinstance(event, events.TurnOpened) else set()
        if unasked:
            trial = state.fork()
            apply(trial, event, own)
            trial.run.ending = None  # it may have asked about another call
            for call_id in sorted(unasked):
                yield from decide(self.setup, trial, events.CallDue(event.at, call_id))

    def _translated(self, state: State, change: Change, own: list[Change]) -> Change:
        if isinstance(change, Read):
            call = state.calls[change.call_id]
            return self._read(state, call, call.written if change.given is None else change.given, change.errors)
        if isinstance(change, Succeed):
            novelties = (each.novelty for each in own if isinstance(each, Succeed))
            return replace(change, novelty=next(novelties, change.novelty))
        if isinstance(change, Settle) and self.setup.policy.reads_results:
            return replace(change, keeps_content=True)
        return change

    def _read(self, state: State, call: Call, given: Any, errors: list[Any]) -> Read:
        understood, _ = reading.understood(Evaluation(self.setup, state, state.at), call.id, call.tool, given)
        return reading.change_for(understood, call.written, errors)


def _asked(changes: Sequence[Change]) -> set[str]:
    return {change.call_id for change in changes if isinstance(change, Ask)}


def _approve(call: Call, own: list[Change]) -> None:
    """Nobody answers this policy's question, so it goes on as if they had said yes to the call as it would run it."""
    shown = replace(call)
    for change in own:
        if isinstance(change, Read) and change.call_id == call.id:
            given = call.written if change.given is None else change.given
            shown.input = given if change.input is None else change.input
    call.answer = call.answer or Answer(True, shown.digest)


def _relabelled(ev: Evaluation, past: Past) -> Past:
    policy = ev.setup.policy_of(past.tool)
    call = Call.of(past)
    labels = list(policy.labels) if past.ok or past.labels else []
    for rule in policy.result_rules if past.ok else ():
        if rule.action != "label":
            continue
        if past.content is None:  # it was not kept, so the live policy's word is taken
            labels += [label for label in rule.labels if label in past.labels]
        elif ev.match(rule, ev.about_call(call, result=facts_of(past.content))):
            labels += rule.labels
    again = replace(past, labels=labels, effect="read" if past.is_server else policy.effect)
    again.is_likely_read = policy.is_likely_read
    if policy.once and again.has_effect:  # the one setting that looks a write up by the keys that it was given
        call.fingerprint = fingerprint_of(ev, call, policy)
        again.identity = identity_of(ev, call, policy)
    return again


def _fit_to_keep(live: Setup, decision: Decision) -> Decision:
    """The shadow may have seen what the live policy hides."""
    reason = live.redact(decision.reason, live.policy_of(decision.tool).redact)
    return changed(decision, reason=live.scrub(str(reason)), hint="", error="")
