"""Reads a `tool_use` block as a call: whether it is valid, what effect it has, and which other calls it equals."""

from collections.abc import Sequence
from typing import Any

from policyloop.cel.spelling import nearest
from policyloop.checks.schema_defaults import filled
from policyloop.checks.violation import Violation, as_json
from policyloop.core.call import Call
from policyloop.core.changes import Read
from policyloop.core.events import CallAdded
from policyloop.core.identity import fingerprint_of, identity_of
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
    message, hint = _NOT_RUN.get(stop_reason, ("", ""))
    if message:
        errors = [ErrorFacts("invalid_input", message=message)]
        call = described(ev, call_id, tool, written)
        call.fingerprint = fingerprint_of(ev, call, ev.setup.policy_of(tool))
    else:
        call, errors = understood(ev, call_id, tool, written)
    if known_errors and ev.setup.policy_of(tool).allow:
        errors = list(known_errors)
    ev.add(change_for(call, written, errors))
    if hint:
        ev.hint(hint, call, errors[0])


def understood(ev: Evaluation, call_id: str, tool: str, written: Any) -> tuple[Call, list[ErrorFacts]]:
    """A call with this input, and one error for each way in which it is invalid."""
    call, policy = described(ev, call_id, tool, written), ev.setup.policy_of(tool)
    errors = _validate(ev, call, policy)
    call.fingerprint = fingerprint_of(ev, call, policy)
    if call.effect != "read" and not errors:
        call.identity = identity_of(ev, call, policy)
    return call, errors


def described(ev: Evaluation, call_id: str, tool: str, written: Any) -> Call:
    policy = ev.setup.policy_of(tool)
    # Where a host calls a server directly, the server's word that a tool only reads is as good as a telling name.
    is_said_to_read = ev.run.scope == "calls" and ev.setup.signature(tool).claimed_effect == "read"
    return Call(
        id=call_id,
        tool=tool,
        turn=ev.turn,
        written=written,
        effect=policy.effect,
        is_likely_read=policy.is_likely_read or (is_said_to_read and policy.effect_source == "default"),
        is_polling=policy.polling,
        labels=list(policy.labels),
    )


def change_for(call: Call, written: Any, errors: list[ErrorFacts]) -> Read:
    return Read(
        call.id,
        call.fingerprint,
        call.effect,
        call.identity,
        None if call.given is written else call.given,
        None if call.input == call.given else call.input,
        call.is_likely_read,
        call.is_polling,
        errors,
        call.labels,
    )


def _validate(ev: Evaluation, call: Call, policy: ToolPolicy) -> list[ErrorFacts]:
    """Fills in the call's `given` and `input`. Returns one error for each violation."""
    signature, tools = ev.setup.signature(call.tool), ev.setup.tools
    if not policy.allow:  # it will be refused, and the model need not hear how to call it
        call.given = call.input = call.written if isinstance(call.written, dict) else {}
        return []
    given, violations = signature.schema.check(call.written) if signature.schema else (call.written, [])
    if isinstance(given, dict):
        call.given = call.input = given
    if tools is not None and call.tool not in tools:
        offered = [name for name, each in tools.items() if each.is_offered and ev.setup.policy_of(name).allow]
        return _errors(ev, policy, "unknown_tool", _no_such_tool(call.tool, offered))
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
