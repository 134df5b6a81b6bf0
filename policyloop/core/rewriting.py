"""Applies a tool's `rewrite` rules to a call's input."""

import math
from typing import Any, NamedTuple

from policyloop.cel import CelError
from policyloop.checks.content import Json, sendable
from policyloop.core import reading
from policyloop.core.call import Call
from policyloop.core.changes import Read
from policyloop.core.rules import Evaluation, Match
from policyloop.policy import ToolPolicy


class Rewritten(NamedTuple):
    call: Call  # as it would run
    matches: list[Match]  # the rules that changed it
    read: Read | None = None
    failure: Match | None = None  # a rule that could not be evaluated, or that left the input invalid


def rewrite(ev: Evaluation, due: Call, policy: ToolPolicy) -> Rewritten:
    """Each rule sees what those before it made. It starts from what the model wrote, so it can be done again."""
    if not policy.rewrite_rules:
        return Rewritten(due, [])
    call, errors = reading.understood(ev, due.id, due.tool, due.written)
    changed: list[Match] = []
    for rule in policy.rewrite_rules:
        call.prior_failures = due.prior_failures
        bindings = ev.about_call(call, beside=True)
        match = ev.match(rule, bindings)
        if match is None:
            continue
        if match.failure:
            return Rewritten(due, [], failure=match)
        given = call.given
        try:
            for path, program in rule.sets:
                given = _with(given, path.split("."), _as_json(program.evaluate(bindings)))
        except (CelError, ValueError) as error:
            return Rewritten(due, [], failure=Match(rule, ev.failure(error)))
        earlier = call.input
        call, errors = reading.understood(ev, due.id, due.tool, given)
        if errors:
            violations = errors[0].message.partition("\n")[2]
            why = f"The rule made the input invalid. {violations}"
            return Rewritten(due, [], failure=Match(rule, why))
        if call.input != earlier:
            changed.append(match)
    call.turn = due.turn
    call.answer = due.answer
    call.is_edited = due.is_edited
    call.prior_failures = due.prior_failures
    return Rewritten(call, changed, reading.change_for(call, due.written, []))


def _with(value: Any, steps: list[str], new: Any) -> Json:
    """A copy with one field set. A null takes the field out."""
    if not isinstance(value, dict):
        raise ValueError(f"`{steps[0]}` cannot be set in what is not an object")
    name, *deeper = steps
    if deeper:
        return {**value, name: _with(value.get(name, {}), deeper, new)}
    if new is None:
        return {key: item for key, item in value.items() if key != name}
    return {**value, name: new}


def _as_json(value: Any) -> Any:
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, str):
        return sendable(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return value
    raise ValueError(f"an input must be JSON, and {type(value).__name__} {value} is not: convert it with string()")
