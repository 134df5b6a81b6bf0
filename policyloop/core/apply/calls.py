"""Carries out the changes to one call."""

from collections.abc import Callable
from typing import Any

from policyloop.core import changes
from policyloop.core.decision import FailedCall, PendingCall
from policyloop.core.state import Run, State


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


def admit(state: State, change: changes.Admit) -> None:
    call = state.calls[change.call_id]
    call.status = "admitted"
    call.is_charged = True
    call.question = None
    call.idempotency_key = change.idempotency_key
    call.breaker_key = change.breaker_key
    call.claim = change.claim
    call.shares = change.shares
    count_call(state.run, call.tool, 1)
    state.run.has_acted = True


def _withdraw(state: State, change: changes.Withdraw) -> None:
    call = state.calls[change.call_id]
    if call.is_charged:
        count_call(state.run, call.tool, -1)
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


def count_call(run: Run, tool: str, step: int) -> None:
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


APPLIERS: dict[type, Callable[[State, Any], None]] = {
    changes.Read: _read,
    changes.Ask: _ask,
    changes.Hear: _hear,
    changes.Admit: admit,
    changes.Postpone: _postpone,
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
}
