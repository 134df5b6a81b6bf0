"""Feeds a run's recorded events to a session whose policy may be another than the run had.

Under the same policy every event applies. Under another, the player passes over an event that does not, such as an
attempt that was not admitted. It supplies the few that the record could not have, such as the answer to a new question.
Where the policy wants what only a tool or the model could give, the replay ends, and its outcome is unknown.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from msgspec.structs import replace

from policyloop.checks.content import Json
from policyloop.checks.fault import Fault
from policyloop.session import Call, Decision, events
from policyloop.tooling.offline import OfflineSession
from policyloop.tooling.replay.order import Times, ends_turn, in_order
from policyloop.tooling.replay.recording import turn_of


class Player:
    def __init__(self, session: OfflineSession, context: Callable[[Json], Json], *, is_own_policy: bool) -> None:
        """`context` makes a recorded context fit the policy. With `is_own_policy`, the run was made under it."""
        self.why_unknown = "The record ends before the run does."
        self.not_judged: set[str] = set()
        self.questions: list[Decision] = []  # for which a framework would have paused
        self._session = session
        self._state = session.state
        self._context = context
        self._is_own_policy = is_own_policy
        self._queue: deque[events.Event] = deque()
        self._edited: set[str] = set()  # the calls whose recorded attempts had an input that nobody gives now
        self._unmade: set[str] = set()  # the calls whose recorded attempt is being passed over
        self._opened = events.TurnOpened(0.0)  # of the turn that is open
        self._times = Times()
        self._is_arranged = False  # the open turn's events are in the order that this policy gives them
        self._is_stopped = False

    def play(self, recorded: list[events.Event]) -> None:
        self._play(recorded)
        # The record ends in a pause that this policy does not make. It may still refuse the calls.
        is_left_open = type(recorded[-1]) is events.TurnOpened and self._state.run.scope == "loop"
        if is_left_open and not self._is_paused and not self._is_stopped:
            self._play(turn_of(recorded[-1].at, list(self._state.calls)))

    def _play(self, recorded: Iterable[events.Event]) -> None:
        queue, clock = self._queue, self._session.clock
        queue.extend(recorded)
        while queue:
            event = queue.popleft()
            kind = type(event)
            if kind is events.CallDue and not self._is_arranged:
                queue.appendleft(event)
                self._begin_calls()
                continue
            event = self._times.next(event)
            clock.at = event.at
            handler = self._HANDLERS.get(kind)
            if handler:
                handler(self, event)
            else:
                self._session.record(event)

    def _stop(self) -> None:
        self._queue.clear()
        self._is_stopped = True

    def _pass_over(self) -> None:
        """An attempt that is not made takes no time, unless the run is waiting for another."""
        if not any(call.status == "running" or call.retry_in is not None for call in self._state.calls.values()):
            self._times.take_back()

    @property
    def _is_paused(self) -> bool:
        ending = self._state.run.ending
        return ending is not None and ending.action == "ask"

    # The run.

    def _run_started(self, event: events.RunStarted) -> None:
        self._session.record(replace(event, context=self._context(event.context)))

    def _run_resumed(self, event: events.RunResumed) -> None:
        ending = self._state.run.ending
        if ending and ending.action == "complete" and not self._state.memory.unknown_writes:
            self._stop()
            return
        # A run that this policy has not stopped needs no grant, and the time that it lay still is not charged to it.
        self._session.record(replace(event, context=self._context(event.context), grant=event.grant if ending else {}))

    def _run_ready(self, event: events.RunReady) -> None:
        """A question that is still open counts as approved in time, unless the record let it lapse."""
        for question in self._state.questions:
            is_late = question.expires_at is not None and event.at >= question.expires_at
            attempted = (each.call_id for each in self._queue if type(each) is events.AttemptDue)
            if not is_late or question.id in attempted:
                self._session.answered(question.id, True, question.digest, given_at=0.0)
        self._session.record(event)

    def _spent_or_learnt(self, event: events.Spent | events.Learnt) -> None:
        """The sub-agent of an attempt that is not made spends nothing, and makes no call."""
        is_from_parent = isinstance(event, events.Learnt) and any(past.is_inherited for past in event.calls)
        if is_from_parent or not self._unmade or any(map(self._is_running, self._state.calls)):
            self._session.record(event)
        else:
            self._pass_over()

    def _request(self, event: events.Replied | events.RequestFailed) -> None:
        run = self._state.run
        if event.is_summary and not run.wants_summary:
            return
        if not event.is_summary and (run.ending or run.is_over):
            self._stop()
            return
        turn = run.turn
        self._session.record(event)
        if run.turn > turn and not self._state.reply and not run.ending:  # a turn with no call
            self._session.end_turn()

    def _request_due(self, event: events.RequestDue) -> None:
        if not self._session.is_over:
            self._session.record(event)

    def _stopped_from_outside(self, event: events.QuotaSpent | events.QuotaUnchecked | events.Interrupted) -> None:
        """Only the record can say when that happened. A quota, for one, counts other runs too."""
        if not event.call_id or self._is_running(event.call_id):
            self._session.record(event)

    def _host_ended(self, event: events.HostEnded) -> None:
        admitted = [call for call in self._state.calls.values() if call.status == "admitted"]
        if event.is_paused and admitted:
            self._end_unknown(admitted[0])
        else:
            self._session.record(event)

    # A turn.

    def _turn_opened(self, event: events.TurnOpened) -> None:
        if self._state.reply and not self._is_paused:
            self._is_arranged = False
            self._session.record(event)
            self._opened = event

    def _begin_calls(self) -> None:
        """The recorded calls went ahead, so any question counts as answered. The policy says which run together."""
        self._is_arranged = True
        run = self._state.run
        if run.scope != "loop":
            return
        while self._is_paused:
            limits, now = run.inherited, self._session.now()
            self._session.resume(run.context, {})
            self._session.record(events.Inherited(now, limits))
            self._run_ready(events.RunReady(now))
            self._session.record(replace(self._opened, at=now))
        if len(self._state.calls) > 1:
            turn = []
            while self._queue and not ends_turn(self._queue[0]):
                turn.append(self._queue.popleft())
            self._queue.extendleft(reversed(in_order(turn, self._state.batches())))

    def _turn_ended(self, event: events.TurnEnded) -> None:
        self._unmade.clear()
        if self._state.reply or self._state.calls:
            self._session.record(event)

    # A call.

    def _call_added(self, event: events.CallAdded) -> None:
        if self._state.run.ending and self._state.begins_turn(event.call_id):
            self._stop()
        else:
            self._session.record(event)

    def _answered(self, event: events.Answered) -> None:
        """In our own loop an answer needs its question. A framework may have asked of its own accord."""
        call = self._state.calls.get(event.call_id)
        if call is None:
            self._session.record(event)  # which counts only if a quota on requests has asked
        elif call.question or self._state.run.scope != "loop":
            shown = call.question or self._session.question(call) or call
            self._session.record(replace(event, digest=shown.digest))
        elif event.input is not None:
            self._edited.add(call.id)

    def _approve_for_host(self, call: Call) -> None:
        """The host would have asked a person about a call that it went on with."""
        question = call.question
        if question is None:
            return
        if self._state.run.scope == "framework":  # whose questions are recorded only if it pauses
            self.questions.append(Decision("ask", question.rule, question.reason, call.turn, call.tool, call.id))
        self._session.answered(call.id, True, question.digest)
        self._session.record(events.CallDue(self._session.now(), call.id))

    def _breaker_open(self, event: events.BreakerOpen) -> None:
        """A breaker counts the calls of other runs too, so only the record can say when it was open."""
        call = self._state.calls.get(event.call_id)
        if call and call.status in ("admitted", "running") and call.breaker_key:
            self._session.record(event)

    def _attempt_due(self, event: events.AttemptDue) -> None:
        call = self._state.calls.get(event.call_id)
        if call:
            self._approve_for_host(call)
        if call and call.may_begin and call.id not in self._edited:
            self._session.record(event)
        else:
            self._pass_over()
        if not self._is_running(event.call_id):
            self._unmade.add(event.call_id)

    def _is_running(self, call_id: str) -> bool:
        call = self._state.calls.get(call_id)
        return call is not None and call.status == "running"

    def _if_admitted(self, event: events.TwinFound | events.CallDeferred) -> None:
        call = self._state.calls.get(event.call_id)
        if call and call.status in ("admitted", "running"):
            self._session.record(event)

    def _returned(self, event: events.Returned) -> None:
        self._unmade.discard(event.call_id)
        if not self._is_running(event.call_id):
            self._pass_over()
            return
        if event.matched is not None and not self._is_own_policy:
            policy = self._session.setup.policy_of(self._state.calls[event.call_id].tool)
            self.not_judged.update(
                rule.id for rule in (*policy.result_rules, *policy.shadow_rules) if rule.reads("result")
            )
            self.not_judged.update(["tools.failed_when"] if policy.failed_when else [])
        self._session.record(event)

    def _raised(self, event: events.Raised) -> None:
        self._unmade.discard(event.call_id)
        if not self._is_running(event.call_id):
            self._pass_over()
            return
        call, error = self._state.calls[event.call_id], event.error
        # With no exception, it may have been a result that `failed_when` took for a failure.
        if error.kind == "failed" and not error.type and self._session.setup.policy_of(call.tool).failed_when:
            self.not_judged.add("tools.failed_when")
        self._session.after_attempt(call, _fault(event))  # which scrubs and caps it as this policy says

    def _call_ended(self, event: events.CallEnded) -> None:
        call = self._state.calls.get(event.call_id)
        if call is None or call.is_settled:
            return
        self._approve_for_host(call)
        if (call.may_begin and not event.is_given_up) or call.status in ("new", "running"):
            self._end_unknown(call)
        else:
            self._session.record(event)

    def _host_answered(self, event: events.HostAnswered) -> None:
        call = self._state.calls.get(event.call.id)
        if call and not call.is_settled:
            self._session.record(event)

    def _host_refused(self, event: events.HostRefused) -> None:
        call = self._state.calls.get(event.call_id)
        if call and call.status in ("new", "admitted"):
            self._session.record(event)

    def _end_unknown(self, call: Call) -> None:
        attempt = call.attempt + (call.status != "running")
        self.why_unknown = f"The record has no result for attempt {attempt} of {call.tool}."
        self._stop()

    _HANDLERS: ClassVar[dict[type, Callable[["Player", Any], None]]] = {
        events.RunStarted: _run_started,
        events.RunResumed: _run_resumed,
        events.RunReady: _run_ready,
        events.Spent: _spent_or_learnt,
        events.Learnt: _spent_or_learnt,
        events.Replied: _request,
        events.RequestFailed: _request,
        events.RequestDue: _request_due,
        events.QuotaSpent: _stopped_from_outside,
        events.QuotaUnchecked: _stopped_from_outside,
        events.Interrupted: _stopped_from_outside,
        events.HostEnded: _host_ended,
        events.TurnOpened: _turn_opened,
        events.TurnEnded: _turn_ended,
        events.CallAdded: _call_added,
        events.Answered: _answered,
        events.BreakerOpen: _breaker_open,
        events.AttemptDue: _attempt_due,
        events.TwinFound: _if_admitted,
        events.CallDeferred: _if_admitted,
        events.Returned: _returned,
        events.Raised: _raised,
        events.CallEnded: _call_ended,
        events.HostAnswered: _host_answered,
        events.HostRefused: _host_refused,
    }


def _fault(event: events.Raised) -> Fault:
    error = event.error
    return Fault(
        error.kind,
        error.type,
        error.status,
        error.code,
        error.message,
        error.field,
        error.value,
        event.advice,
        error.retry_after_seconds,
        error.transient,
        event.may_have_landed,
    )
