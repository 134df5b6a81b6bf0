"""Changes the state: first by the facts of an event, then by what was decided about it. No policy is needed."""

from collections.abc import Callable, Sequence
from typing import Any

from policyloop.checks.attachments import Tally
from policyloop.checks.content import SERVER_CALLS, Json, blocks_of, error_result, of_type
from policyloop.core import changes, events, mending, transcript
from policyloop.core.call import NEVER_BEGAN, Call
from policyloop.core.changes import Change
from policyloop.core.decision import FailedCall, PendingCall, Stop
from policyloop.core.repeats import Counts, tally
from policyloop.core.state import Reply, Run, State
from policyloop.core.trace import traced


def apply(state: State, event: events.Event, decided: Sequence[Change]) -> None:
    if state.run.scope != "loop":  # there a pause is an event
        state.run.began = event.at - state.seconds_at(event.at)
    take_in = _FACTS.get(type(event))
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


# The facts of events.


def _configured(state: State, event: events.Configured) -> None:
    state.request = event.request
    state.system = event.system
    state.tools = event.tools
    state.effects = event.effects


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
    _append(state, "user", event.content)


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
        _admit(state, changes.Admit(call.id))
        call.status, call.attempt = "running", event.attempt


_FACTS: dict[type, Callable[[State, Any], None]] = {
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


# Changes to the run.


def _decided(state: State, change: changes.Decided) -> None:
    decision = change.decision
    call = state.calls.get(decision.call_id)
    if call and decision.action not in ("ask", "approve", "deny"):
        call.decisions.append(decision)
    else:
        state.run.decisions.append(decision)
    if change.ends_run:
        state.run.ending = decision


def _shadowed(state: State, change: changes.Shadowed) -> None:
    state.run.shadow_decisions.append(change.decision)


def _end(state: State, change: changes.End) -> None:
    state.run.ending = change.decision


def _abort(state: State, change: changes.Abort) -> None:
    state.run.is_aborted = True


def _govern(state: State, change: changes.Govern) -> None:
    run = state.run
    run.policy = {"name": change.name, "revision": change.revision}
    run.limits = change.limits
    run.counts_dollars = change.counts_dollars
    run.has_finish_rules = change.has_finish_rules


def _price(state: State, change: changes.Price) -> None:
    state.run.dollars += change.dollars
    state.run.priced = len(state.run.ledger)


def _reserve(state: State, change: changes.Reserve) -> None:
    state.run.spending = change.spending


def _take(state: State, change: changes.Take) -> None:
    run = state.run
    state.reply = Reply(change.content, change.stop_reason)
    run.failed_requests = run.mends_in_a_row = 0
    run.has_acted = True
    run.correction = ""
    if not change.is_summary:
        run.turn += 1
        run.tree_turns += 1
        run.told_to_stop = False


def _mend(state: State, change: changes.Mend) -> None:
    state.mends.append(change.mend)
    state.run.mends_in_a_row += 1
    state.run.failed_requests -= 1  # a mend has its own count


def _fall_back(state: State, change: changes.FallBack) -> None:
    state.run.fallbacks.append(change.model)
    state.run.failed_requests = 0


def _resolve(state: State, change: changes.Resolve) -> None:
    past = state.memory.settle(change.run_id, change.write_id, change.happened, change.result)
    if past.run_id == state.run.id and not change.happened:  # or a cap would keep it from ever taking effect
        _count(state.run, past.tool, -1)
    state.run.counts.outages = {}
    state.run.notices.append(change.notice)


def _correct(state: State, change: changes.Correct) -> None:
    state.run.corrections += 1
    state.run.correction = change.hint


def _conclude(state: State, change: changes.Conclude) -> None:
    state.run.text = change.text
    state.run.wants_summary = False


def _hold(state: State, change: changes.Hold) -> None:
    state.run.stops[change.fingerprint] = Stop(change.decision, change.until)


def _remember(state: State, change: changes.Remember) -> None:
    state.memory.remember(change.past)
    if change.is_charged:
        _count(state.run, change.past.tool, 1)


def _count_turn(state: State, change: changes.Count) -> None:
    counts = state.run.counts
    for call in change.calls:
        counts.note(call, call.past(state.run.id, state.at))
    counts.add(tally(counts, change.calls))


def _hear_user(state: State, change: changes.HearUser) -> None:
    state.memory.hear_user()


def _forget(state: State, change: changes.Forget) -> None:
    run = state.run
    of_this_run = len(state.memory.history) - run.first_call
    state.memory = state.memory.latest(change.calls, change.since)
    run.first_call = max(0, len(state.memory.history) - of_this_run)
    run.counts.keep_latest(change.calls)
    run.stops = {key: stop for key, stop in run.stops.items() if not key or state.at < stop.until}
    del run.decisions[: -change.calls]
    del run.shadow_decisions[: -change.calls]
    del run.failed_calls[: -change.calls]
    if len(state.messages) > change.messages:
        _keep_latest_messages(state, change)


def _keep_latest_messages(state: State, change: changes.Forget) -> None:
    messages, prompts, first_message = state.messages, set(state.prompts), state.run.first_message
    start = len(messages) - change.messages
    if of_type("tool_result", messages[start]["content"]):
        start -= 1
    earlier = []
    if change.prompts and start:  # a history must begin with a message in the user's role
        earlier = [index for index in state.prompts if index < start][-change.prompts :] or [0]
    kept = [*earlier, *range(start, len(messages))]
    _extend(state, changes.Extend(0, [messages[index] for index in kept]))
    state.prompts = [new for new, old in enumerate(kept) if old in prompts]
    state.run.first_message = sum(old < first_message for old in kept)


# Changes to a call.


def _read(state: State, change: changes.Read) -> None:
    call = state.calls[change.call_id]
    call.given = call.written if change.given is None else change.given
    call.input = call.given if change.input is None else change.input
    call.effect = change.effect
    call.is_likely_read = change.is_likely_read
    call.is_polling = change.is_polling
    call.fingerprint = change.fingerprint
    call.identity = change.identity
    call.labels = change.labels
    if change.errors:
        call.status = "invalid"
        call.error, *call.other_errors = change.errors


def _ask(state: State, change: changes.Ask) -> None:
    call = state.calls[change.call_id]
    facts = (change.rule, change.reason, change.digest or call.digest, change.expires_at)
    call.question = PendingCall(call.id, call.tool, call.input, *facts)


def _hear(state: State, change: changes.Hear) -> None:
    call = state.calls[change.call_id]
    call.answer = change.answer
    call.question = None
    if change.edit is not None:
        call.written = change.edit
        call.is_edited = True


def _admit(state: State, change: changes.Admit) -> None:
    call = state.calls[change.call_id]
    call.status = "admitted"
    call.is_charged = True
    call.question = None
    call.idempotency_key = change.idempotency_key
    call.breaker_key = change.breaker_key
    call.claim = change.claim
    call.shares = change.shares
    _count(state.run, call.tool, 1)
    state.run.has_acted = True


def _withdraw(state: State, change: changes.Withdraw) -> None:
    call = state.calls[change.call_id]
    if call.is_charged:
        _count(state.run, call.tool, -1)
    call.status = "new"
    call.is_charged = False
    call.attempt = 0
    call.error = call.retry_in = call.claim = None
    call.shares = []


def _postpone(state: State, change: changes.Postpone) -> None:
    call = state.calls[change.call_id]
    call.status = "admitted"
    call.attempt = 0
    call.retry_in = change.seconds


def _count(run: Run, tool: str, step: int) -> None:
    run.tool_calls += step
    run.calls_by_tool[tool] = run.calls_by_tool.get(tool, 0) + step


def _refuse(state: State, change: changes.Refuse) -> None:
    call = state.calls[change.call_id]
    call.status = change.status
    call.error = change.error
    call.question = None


def _begin(state: State, change: changes.Begin) -> None:
    call = state.calls[change.call_id]
    call.status = "running"
    call.attempt += 1
    call.began_at = state.at
    call.error = call.retry_in = None
    call.advice = ""


def _succeed(state: State, change: changes.Succeed) -> None:
    call = state.calls[change.call_id]
    call.status = "ok"
    call.content = change.content
    call.is_redacted = change.is_redacted
    call.novelty = change.novelty


def _label(state: State, change: changes.Label) -> None:
    call = state.calls[change.call_id]
    call.labels = [*call.labels, *change.labels]


def _stop_after(state: State, change: changes.StopAfter) -> None:
    state.calls[change.call_id].stop = change.decision


def _fail(state: State, change: changes.Fail) -> None:
    call = state.calls[change.call_id]
    call.status = "failed"
    call.error = change.error
    call.advice = change.advice
    call.retry_in = change.retry_in


def _note(state: State, change: changes.Note) -> None:
    state.calls[change.call_id].notes.append(change.text)


def _settle(state: State, change: changes.Settle) -> None:
    run, call = state.run, state.calls[change.call_id]
    call.is_settled = True
    call.retry_in = None
    past = call.past(run.id, state.at)
    if not change.keeps_content:
        past.content = None
    if not call.keeps_claim:
        past.claim = None
    state.memory.remember(past)
    run.counts.note(call, past)
    run.turn_has_unknown |= past.outcome_unknown and run.scope != "calls"
    if run.scope == "calls" and call.status != "skipped":
        run.idle_since = state.at
    if call.error and call.is_failure:
        error = call.error
        failure = FailedCall(call.id, call.tool, call.input, error.kind, error.message, call.attempt, call.is_unknown)
        run.failed_calls.append(failure)


def _drop(state: State, change: changes.Drop) -> None:
    state.run.decisions += state.calls.pop(change.call_id).decisions


# Changes to the messages.


def _close(state: State, change: changes.Close) -> None:
    run, calls = state.run, state.turn_calls(change.call_id)
    if calls:
        counted = tally(run.counts, calls)
        run.counts.add(counted)
        if counted.progress and run.stops:  # it frees the other calls that were held as loops
            run.stops = {key: stop for key, stop in run.stops.items() if key in ("", calls[0].fingerprint)}
    content = state.reply.content if state.reply else [call.use() for call in calls]
    results = []
    for use in of_type("tool_use", content):
        call = state.calls.get(use["id"])
        results.append(call.result() if call else error_result(use["id"], change.unanswered or NEVER_BEGAN))
    _append(state, "assistant", content)
    _append(state, "user", transcript.answers(state.messages, results, state.attachments))

    for call_id in [change.call_id] if change.call_id else list(state.calls):
        run.decisions += state.calls.pop(call_id).decisions
    state.reply = None
    run.turn_has_unknown = False
    run.has_acted |= bool(calls)


def _instruct(state: State, change: changes.Instruct) -> None:
    messages = state.messages
    earlier, unsent = (messages[:-1], messages[-1]["content"]) if change.unsent else (messages, [])
    content = transcript.instructed(earlier, unsent, change.text)
    if content is None:
        return
    if change.unsent:
        messages.pop()
    messages.append({"role": "user", "content": content})
    state.run.wants_summary = state.run.told_to_stop = change.asks_for_summary
    if change.has_notices:
        state.run.notices = []


def _extend(state: State, change: changes.Extend) -> None:
    added = change.messages
    new = [change.keep + index for index, message in enumerate(added) if transcript.is_users_own(message)]
    state.prompts = [*(index for index in state.prompts if index < change.keep), *new]
    if change.keep < len(state.messages):
        before, added = state.messages, [*state.messages[: change.keep], *added]
        state.mends = mending.carried_over(state.mends, before, added)
        state.messages = []
        state.call_ids = set()
        state.attachments = Tally()
        state.has_server_calls = state.has_cache_marks = False
    for message in added:
        _index(state, message["content"])
    state.messages += added
    state.run.first_message = len(state.messages)


def _append(state: State, role: str, content: list[Json]) -> None:
    if content:
        state.messages.append({"role": role, "content": content})
        _index(state, content)


def _index(state: State, content: Any) -> None:
    has_attachments = False
    for block in blocks_of(content):
        kind = block.get("type")
        if kind == "tool_use":
            state.call_ids.add(block["id"])
        elif kind in SERVER_CALLS:
            state.has_server_calls = True
        elif kind == "tool_result" and isinstance(block.get("content"), list):
            has_attachments = True
            state.has_cache_marks |= any(part.get("cache_control") for part in block["content"])
        elif kind in ("image", "document"):
            has_attachments = True
        if block.get("cache_control"):
            state.has_cache_marks = True
    if has_attachments:
        state.attachments = state.attachments.plus(content)


_CHANGES: dict[type, Callable[[State, Any], None]] = {
    changes.Decided: _decided,
    changes.Shadowed: _shadowed,
    changes.End: _end,
    changes.Abort: _abort,
    changes.Govern: _govern,
    changes.Price: _price,
    changes.Take: _take,
    changes.Mend: _mend,
    changes.Correct: _correct,
    changes.Conclude: _conclude,
    changes.Hold: _hold,
    changes.Remember: _remember,
    changes.Count: _count_turn,
    changes.HearUser: _hear_user,
    changes.Forget: _forget,
    changes.Read: _read,
    changes.Ask: _ask,
    changes.Hear: _hear,
    changes.Resolve: _resolve,
    changes.FallBack: _fall_back,
    changes.Admit: _admit,
    changes.Postpone: _postpone,
    changes.Reserve: _reserve,
    changes.Withdraw: _withdraw,
    changes.Refuse: _refuse,
    changes.Begin: _begin,
    changes.Succeed: _succeed,
    changes.Label: _label,
    changes.StopAfter: _stop_after,
    changes.Matched: lambda state, change: None,
    changes.Fail: _fail,
    changes.Note: _note,
    changes.Settle: _settle,
    changes.Drop: _drop,
    changes.Close: _close,
    changes.Instruct: _instruct,
    changes.Extend: _extend,
}
