"""The design of the core.

A chat is a list of events. An event is a fact from outside: the model replied, a tool raised, a person said yes. For
each event the core makes a list of changes, and the event and its changes are one entry of the chat's journal:

    changes = decide(setup, state, event)    # reads the policy; changes nothing, reads no clock, does no I/O
    apply(state, event, changes)             # changes the state; needs no policy

So the state is a function of the journal. Any process can rebuild it, and an edit of the policy cannot change the past.
Some changes are decisions, which users see. The rest say how a call was read or what its result is.

A run goes like this. `loop/session.py` turns each step into its events, and every surface drives that one class.

    RunStarted or RunResumed, then RunReady     runs.py       is there budget for a request?
    for each turn:
        Spent, then Replied or RequestFailed    replies.py    take the reply, ask again, or end the run
        TurnOpened                              admission.py  read each call; pause if one needs a person
        for each call:
            CallDue                             admission.py  the budget, the rules, earlier writes
            AttemptDue, then Returned or Raised attempts.py   perhaps again, after a wait
            CallEnded                           attempts.py   rules on errors; the call joins the chat's memory
        TurnEnded                               turns.py      loops, rules on turns, budget for one more request

Reads run side by side. An attempt changes nothing but its own call, and calls end in the order in which they were
asked for, so no decision depends on which read is faster.

What the core cannot know by itself comes as an event too. It admits a write, and the store may answer `TwinFound` or
`QuotaSpent`. A sub-agent hears what its parent has left in `Inherited`, and the parent hears of its calls in `Learnt`.
That is why a journal is all that a replay needs.
"""

from collections.abc import Callable
from typing import Any

from policyloop.core import admission, attempts, budget, events, people, reading, recall, replies, runs, spending, turns
from policyloop.core.changes import Change
from policyloop.core.rules import Evaluation
from policyloop.core.setup import Setup
from policyloop.core.state import State

# An event that is not here only informs: `apply` takes it in, and nothing is decided.
_DECIDERS: dict[type, Callable[[Evaluation, Any], None]] = {
    events.RunStarted: runs.on_run_started,
    events.RunResumed: runs.on_run_resumed,
    events.Revised: runs.on_revised,
    events.RunReady: runs.on_run_ready,
    events.Recalled: recall.on_recalled,
    events.Spent: budget.on_spent,
    events.Replied: replies.on_replied,
    events.RequestFailed: replies.on_request_failed,
    events.TurnOpened: admission.on_turn_opened,
    events.CallAdded: reading.on_call_added,
    events.Answered: spending.on_answered,
    events.Settled: people.on_settled,
    events.CallDue: admission.on_call_due,
    events.BreakerOpen: admission.on_breaker_open,
    events.TwinFound: admission.on_twin_found,
    events.QuotasInherited: spending.on_inherited,
    events.RequestDue: spending.on_request_due,
    events.QuotaSpent: spending.on_spent,
    events.QuotaUnchecked: spending.on_unchecked,
    events.AttemptDue: attempts.on_attempt_due,
    events.Returned: attempts.on_returned,
    events.Raised: attempts.on_raised,
    events.CallEnded: attempts.on_call_ended,
    events.CallDeferred: attempts.on_call_deferred,
    events.CallDropped: attempts.on_call_dropped,
    events.HostAnswered: attempts.on_host_answered,
    events.HostRefused: attempts.on_host_refused,
    events.HostExposed: attempts.on_host_exposed,
    events.TurnEnded: turns.on_turn_ended,
    events.HostEnded: runs.on_host_ended,
    events.Interrupted: runs.on_interrupted,
}


def decide(setup: Setup, state: State, event: events.Event) -> list[Change]:
    decider = _DECIDERS.get(type(event))
    if decider is None:
        return []
    evaluation = Evaluation(setup, state, event.at)
    decider(evaluation, event)
    if state.run.spending:
        spending.after(evaluation, event)
    return evaluation.changes
