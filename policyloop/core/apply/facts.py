"""Takes in what an event says by itself, before anything that was decided about it."""

from collections.abc import Callable
from typing import Any

from policyloop.checks.content import of_type
from policyloop.core import changes, events
from policyloop.core.apply.calls import admit
from policyloop.core.apply.messages import append
from policyloop.core.call import Call
from policyloop.core.repeats import Counts
from policyloop.core.state import Run, State


def _configured(state: State, event: events.Configured) -> None:
    state.request = event.request
    state.system = event.system
    state.tools = event.tools
    state.effects = event.effects
    state.keyed_tools = event.keyed_tools


def _run_started(state: State, event: events.RunStarted) -> None:
    memory = state.memory
    if event.scope == "hooks":
        memory.to_check = []  # the last run's letter has them
    elif event.scope != "calls":  # there a run begins with a call, and others may be under way
        unreported = [] if state.target else memory.to_check  # a pause is closed, so this run must report them
        if not event.is_retry:
            memory.hear_user()
        memory.to_check = [past.id for past in memory.unknown_writes if past.id in unreported]
        state.reply = None  # a pause that nobody answered
        state.calls = {}
    if event.key and event.scope != "hooks":
        state.keys.add(event.key)
    state.run = Run(
        id=event.run_id,
        key=event.key,
        scope=event.scope,
        depth=event.depth,
        context=event.context,
        first_message=len(state.messages),
        earlier_messages=0 if event.is_whole else len(state.messages),
        first_call=len(memory.history),
        claims_writes=event.claims_writes,
        letter_id=event.letter_id,
        first_letter_id=event.letter_id,
        began=event.at,
        output_schema=event.output_schema,
    )


def _run_resumed(state: State, event: events.RunResumed) -> None:
    run = state.run
    if run.ending and run.ending.action != "ask":
        run.counts = Counts()
    if state.target and state.memory.to_check:
        run.unchecked_letter_id = state.letter_id
    run.target = state.target or run.target
    for call in state.calls.values():  # as a letter has them, so that a stored chat and a letter go on alike
        run.decisions += call.decisions
        call.decisions = []
    run.resumed_from = run.ending
    run.ending = run.text = None
    run.wants_summary = run.has_acted = run.is_abandoned = False
    run.failed_requests = run.mends_in_a_row = run.corrections = 0
    run.inherited = []
    run.fallbacks = []
    run.interrupted_tool = ""
    run.scope = "loop"
    run.claims_writes = True
    run.letter_id = event.letter_id
    run.context = event.context
    run.began = event.at - run.seconds
    for name, amount in event.grant.items():
        run.grant[name] = run.grant.get(name, 0) + amount


def _revised(state: State, event: events.Revised) -> None:
    state.run.context = event.context


def _inherited(state: State, event: events.Inherited) -> None:
    state.run.inherited = event.limits
    state.run.counts_dollars |= event.counts_dollars
    state.run.is_abandoned = event.is_abandoned


def _learnt(state: State, event: events.Learnt) -> None:
    for past in event.calls:
        state.memory.remember(past)
    state.inherited_words += event.words
    state.memory.labels = list(dict.fromkeys([*state.memory.labels, *event.labels]))
    call = state.calls.get(event.within)
    if call:
        labels = [*call.labels, *event.labels, *(label for past in event.calls for label in past.labels)]
        call.labels = list(dict.fromkeys(labels))
        call.has_inner_calls |= bool(event.calls)
    if event.are_earlier:
        state.memory.hear_user()


def _spent(state: State, event: events.Spent) -> None:
    run = state.run
    run.ledger += event.charges
    run.total_tokens += sum([charge.tokens for charge in event.charges])
    run.turn += event.own_turns
    run.tree_turns += event.own_turns + event.sub_turns
    run.tool_calls += event.sub_calls
    if event.context_tokens is not None:
        run.growth = event.context_tokens - run.context_tokens if run.context_tokens else 0
        run.context_tokens = event.context_tokens
        run.last_charge = event.charges[0] if event.charges else run.last_charge


def _replied(state: State, event: events.Replied) -> None:
    state.run.failed_requests += 1  # until it is taken
    state.run.reply_key = event.key
    if event.container:
        state.run.container_expires_at = event.container_expires_at
        given = state.request.get("container")
        container = {**given, "id": event.container} if isinstance(given, dict) else event.container
        state.request = {**state.request, "container": container}


def _request_failed(state: State, event: events.RequestFailed) -> None:
    state.run.failed_requests += 1


def _turn_opened(state: State, event: events.TurnOpened) -> None:
    assert state.reply
    for use in of_type("tool_use", state.reply.content):
        _open_call(state, use["id"], use["name"], use.get("input"), is_listed=True)


def _call_added(state: State, event: events.CallAdded) -> None:
    run = state.run
    if event.is_listed and state.begins_turn(event.call_id):
        run.turn += 1
        run.tree_turns += 1
    _open_call(state, event.call_id, event.tool, event.input, is_listed=event.is_listed)


def _open_call(state: State, call_id: str, tool: str, written: Any, *, is_listed: bool) -> None:
    """A call that is read again keeps only what a person said of it."""
    known = state.calls.get(call_id)
    if known is None or not known.is_settled:
        call = state.calls[call_id] = Call(
            id=call_id, tool=tool, turn=state.run.turn, written=written, is_listed=is_listed
        )
        call.answer = known.answer if known else None
        if known and known.is_edited:
            call.written, call.is_edited = known.written, True


def _call_due(state: State, event: events.CallDue) -> None:
    call = state.calls[event.call_id]
    call.is_due = True
    call.question = None
    call.prior_failures = state.run.counts.prior_failures.get(call.fingerprint, 0)


def _raised(state: State, event: events.Raised) -> None:
    state.calls[event.call_id].may_have_landed |= event.may_have_landed


def _turn_ended(state: State, event: events.TurnEnded) -> None:
    for call in [state.calls[event.call_id]] if event.call_id else state.calls.values():
        state.run.decisions += call.decisions
        call.decisions = []


def _host_redacted(state: State, event: events.HostRedacted) -> None:
    state.memory.has_redactions = True


def _host_said(state: State, event: events.HostSaid) -> None:
    if event.content and event.is_users:
        state.prompts.append(len(state.messages))
    append(state, "user", event.content)


def _ended_from_outside(state: State, event: events.HostEnded | events.Interrupted) -> None:
    state.run.wants_summary = False
    state.run.interrupted_tool = next((call.tool for call in state.running_calls()), "")


def _supposed(state: State, event: events.Supposed) -> None:
    state.run.has_acted = True
    state.memory.labels = list(dict.fromkeys([*state.memory.labels, *event.labels]))
    if not event.call_id:
        return
    call = state.calls[event.call_id]
    call.prior_failures = state.run.counts.prior_failures[call.fingerprint] = event.prior_failures
    if event.attempt:
        admit(state, changes.Admit(call.id))
        call.status, call.attempt = "running", event.attempt


APPLIERS: dict[type, Callable[[State, Any], None]] = {
    events.Configured: _configured,
    events.RunStarted: _run_started,
    events.RunResumed: _run_resumed,
    events.Revised: _revised,
    events.Inherited: _inherited,
    events.Learnt: _learnt,
    events.Spent: _spent,
    events.Replied: _replied,
    events.RequestFailed: _request_failed,
    events.TurnOpened: _turn_opened,
    events.CallAdded: _call_added,
    events.CallDue: _call_due,
    events.Raised: _raised,
    events.TurnEnded: _turn_ended,
    events.HostRedacted: _host_redacted,
    events.HostSaid: _host_said,
    events.HostEnded: _ended_from_outside,
    events.Interrupted: _ended_from_outside,
    events.Supposed: _supposed,
}
