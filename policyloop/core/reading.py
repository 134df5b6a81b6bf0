"""Reads a `tool_use` block as a call: whether it is valid, what effect it has, and which other calls it equals."""

from collections.abc import Sequence
from typing import Any

from policyloop.cel.spelling import nearest
from policyloop.checks.schema_defaults import filled
from policyloop.checks.violation import Violation, as_json
from policyloop.core import writes
from policyloop.core.call import Call
from policyloop.core.changes import HearUser, Read, Remember
from policyloop.core.events import CallAdded, Recalled, Told
from policyloop.core.memory import Past
from policyloop.core.rules import Evaluation
from policyloop.policy import ToolPolicy
from policyloop.policy.variables import ErrorFacts, ErrorKind

_MAX_TOOLS_NAMED = 30
_MIN_DIAGNOSTIC_CHARS = 10_000  # a tool's small cap is for its results, and must not hide a violation
# The calls of a reply that stopped for any reason but "tool_use" never run. Each has a message and perhaps a hint.
_NOT_RUN = {
    "max_tokens": ("The reply was cut off at max_tokens, so the call was not run.", "cut-off"),
    "end_turn": ("The reply ended the turn, so the call was not run. Make it again.", ""),
    "stop_sequence": ("The reply reached a stop sequence, so the call was not run. Make it again.", ""),
}


def read(ev: Evaluation, call_id: str, tool: str, written: Any, known_errors: Sequence[ErrorFacts] = ()) -> None:
    stop_reason = ev.state.reply.stop_reason if ev.state.reply else "tool_use"
    policy = ev.setup.policy_of(tool)
    call = Call(id=call_id, tool=tool, turn=ev.turn, written=written, effect=policy.effect)
    hint = ""
    if stop_reason in _NOT_RUN:
        message, hint = _NOT_RUN[stop_reason]
        errors = [ErrorFacts("invalid_input", message=message)]
    else:
        errors = _validate(ev, call, policy)
    errors = list(known_errors) or errors
    call.fingerprint = writes.fingerprint_of(ev, call, policy)
    is_write = policy.effect != "read" and not errors
    ev.add(
        Read(
            call_id,
            call.fingerprint,
            policy.effect,
            writes.identity_of(ev, call, policy) if is_write else None,
            None if call.given is written else call.given,
            None if call.input == call.given else call.input,
            policy.is_likely_read,
            policy.polling,
            errors,
        )
    )
    if hint:
        ev.hint(hint, call, errors[0])


def _validate(ev: Evaluation, call: Call, policy: ToolPolicy) -> list[ErrorFacts]:
    """Fills in the call's `given` and `input`. Returns one error for each violation."""
    signature, tools = ev.setup.signature(call.tool), ev.setup.tools
    given, violations = signature.schema.check(call.written) if signature.schema else (call.written, [])
    if isinstance(given, dict):
        call.given = call.input = given
    if tools is not None and call.tool not in tools:
        return _errors(ev, policy, "unknown_tool", _no_such_tool(call.tool, list(tools)))
    if not violations and not isinstance(given, dict):
        return _errors(ev, policy, "invalid_input", f"The input must be an object, and is {as_json(given)}.")
    # A person must not be asked about a call that the tool's own validators would then reject.
    if not violations and signature.validate and policy.may_ask:
        violations = signature.validate(given)
    if violations:
        lines = ["The call was not run, because its input is invalid.", *(f"- {each}" for each in violations)]
        return _errors(ev, policy, "invalid_input", "\n".join(lines), violations)
    if signature.defaults:
        call.input = filled(given, signature.defaults, signature.defaults)
    return []


def _errors(
    ev: Evaluation, policy: ToolPolicy, kind: ErrorKind, message: str, violations: Sequence[Violation] = ()
) -> list[ErrorFacts]:
    message = ev.setup.clean(message, max(policy.max_result_chars, _MIN_DIAGNOSTIC_CHARS))
    if not violations:
        return [ErrorFacts(kind, message=message)]
    errors = [ErrorFacts(kind, field=each.field, value=ev.setup.scrub(each.value)) for each in violations]
    errors[0].message = message  # it lists every violation, so it is kept once
    return errors


def _no_such_tool(name: str, known: list[str]) -> str:
    text = f"There is no tool named {as_json(name)}."
    guess = nearest(name, known)
    if guess:
        text += f" The nearest is {as_json(guess)}."
    if 0 < len(known) <= _MAX_TOOLS_NAMED:
        text += f" The tools are: {', '.join(known)}."
    return text


def on_call_added(ev: Evaluation, event: CallAdded) -> None:
    if event.is_listed and ev.state.begins_turn(event.call_id):
        ev.turn += 1
    read(ev, event.call_id, event.tool, event.input, event.invalid.get(event.call_id, ()))


def on_recalled(ev: Evaluation, event: Recalled) -> None:
    for told in event.calls:
        is_charged = not event.are_earlier and told.status != "not_run"
        ev.add(Remember(_past(ev, told, "" if event.are_earlier else ev.run.id), is_charged))
    if event.are_earlier:
        ev.add(HearUser())


def _past(ev: Evaluation, told: Told, run_id: str) -> Past:
    policy = ev.setup.policy_of(told.tool)
    call = Call(id=told.id, tool=told.tool, turn=0, written=told.input, effect=policy.effect)
    if isinstance(told.input, dict):
        defaults = ev.setup.signature(told.tool).defaults
        call.given = told.input
        call.input = filled(told.input, defaults, defaults) if defaults else told.input
    call.is_likely_read = policy.is_likely_read
    if told.status == "ok":
        call.status, call.content = "ok", told.content
    elif told.status == "unknown":
        call.error = ErrorFacts("timeout" if told.is_outage else "failed", outcome_unknown=policy.effect == "write")
    if policy.effect != "read" and told.status in ("ok", "unknown"):
        # A failure to evaluate the fingerprint was recorded when the call was made.
        call.fingerprint = writes.fingerprint_of(Evaluation(ev.setup, ev.state, ev.at), call, policy)
        call.identity = writes.identity_of(ev, call, policy)
    return call.past(run_id, ev.at)
