"""Compares what two policies make of one event. The same action by another rule is no difference."""

from collections.abc import Sequence
from dataclasses import replace

from policyloop.core.changes import Ask, Change, Decided, Fail, Label, Read, Succeed
from policyloop.core.decision import Action, Decision
from policyloop.core.rules import STOPS
from policyloop.core.state import State

_Effect = tuple[object, ...]  # what comes of a decision


def differences(state: State, live: Sequence[Change], shadow: Sequence[Change]) -> list[Decision]:
    """What only the shadow decides. Where it would just go on, that is `continue`, under the live rule's name."""
    ours, theirs = _decisions(state, shadow), _decisions(state, live)
    our_effects, their_effects = [effect for effect, _ in ours], [effect for effect, _ in theirs]
    found = [decision for effect, decision in ours if effect not in their_effects]
    for effect, decision in theirs:
        is_covered = any(each.call_id == decision.call_id for each in found)
        if effect not in our_effects and decision.action != "skip" and not is_covered:
            reason = f"The live policy decided `{decision.action}`, and the shadow policy would not."
            found.append(replace(decision, action="continue", reason=reason, dlq=None, wait=0.0))
    return found or _in_results(state, live, shadow)


def is_news(decision: Decision, recorded: Sequence[Decision]) -> bool:
    """A spent budget or a rule on turns would stop the run again at each step, and a question can be put twice."""
    is_lasting = decision.rule.startswith(("budget.", "shadow.")) or (decision.action in STOPS and not decision.call_id)
    here = decision.turn, decision.call_id, decision.attempt
    for earlier in reversed(recorded):
        is_same = (earlier.action, earlier.rule) == (decision.action, decision.rule)
        is_here = (earlier.turn, earlier.call_id, earlier.attempt) == here
        if is_same and (is_lasting or is_here):
            return False
        if is_here and (earlier.action, decision.action) == ("ask", "continue"):  # it was taken to be approved
            return False
    return True


def _decisions(state: State, changes: Sequence[Change]) -> list[tuple[_Effect, Decision]]:
    decisions = [change.decision for change in changes if isinstance(change, Decided)]
    asked = {decision.call_id for decision in decisions if decision.action == "ask"}
    for change in changes:
        if isinstance(change, Ask) and change.call_id not in asked:  # a framework's question is no decision yet
            call = state.calls[change.call_id]
            decisions.append(Decision("ask", change.rule, change.reason, call.turn, call.tool, call.id))
    return [(_effect(decision, changes), decision) for decision in decisions]


def _effect(decision: Decision, changes: Sequence[Change]) -> _Effect:
    made: object = None
    if decision.action == "rewrite":
        made = [change.given for change in changes if isinstance(change, Read) and change.call_id == decision.call_id]
    elif decision.action == "label":
        made = {label for change in changes if isinstance(change, Label) for label in change.labels}
    return decision.action, decision.call_id, decision.hint, decision.dlq, made


def _in_results(state: State, live: Sequence[Change], shadow: Sequence[Change]) -> list[Decision]:
    """A tool's settings change its result with no decision."""
    ours, theirs = _result(shadow), _result(live)
    if ours is None or theirs is None:
        return []
    call = state.calls[ours.call_id]

    def about(action: Action, setting: str, would: str) -> list[Decision]:
        reason = f"The shadow policy would {would}."
        return [Decision(action, f"tools.{setting}", reason, call.turn, call.tool, call.id, call.attempt)]

    if isinstance(ours, Succeed) and isinstance(theirs, Succeed):
        setting = "redact" if ours.is_redacted or theirs.is_redacted else "max_result_chars"
        return about("rewrite", setting, "show the model another text") if ours.content != theirs.content else []
    if isinstance(ours, Succeed):
        return about("continue", "failed_when", "take the result for a success")
    if isinstance(theirs, Succeed):
        return about("feedback", "failed_when", "take the result for a failure")
    return []


def _result(changes: Sequence[Change]) -> Succeed | Fail | None:
    return next((change for change in changes if isinstance(change, Succeed | Fail)), None)
