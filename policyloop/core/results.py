"""Decides what the model sees of a result, and what the run learns from it."""

from contextlib import suppress

from policyloop.cel import CelError
from policyloop.checks.content import Content, of_type, text_of
from policyloop.core.call import Call
from policyloop.core.changes import Label, StopAfter
from policyloop.core.events import Returned
from policyloop.core.rules import STOPS, Evaluation, Match
from policyloop.core.setup import Bindings
from policyloop.policy import Rule, ToolPolicy
from policyloop.policy.variables import ResultFacts

WITHHELD = "The call succeeded, and the policy withholds its result. Do not make it again."


def facts_of(content: Content) -> ResultFacts:
    texts = [block["text"] for block in of_type("text", content)]
    return ResultFacts(text_of(content), texts[-1] if len(texts) > 1 else "")


def matches(ev: Evaluation, call: Call, policy: ToolPolicy, bindings: Bindings, event: Returned) -> list[Match]:
    """Every label rule that matches, and then the first of each other kind."""
    ev.shadow(policy.shadow_rules, "tool_result", bindings, call)
    unredacted = {**bindings, "result": facts_of(event.content or "")} if policy.unredacted_rules else {}
    found: list[Match] = []
    for actions in (("label",), STOPS, ("withhold",), ("warn",)):
        for rule in policy.result_rules:
            # A result that is to be withheld stays so, though a stop comes first: a summary would show it.
            is_decided = rule.action == "warn" and any(each.rule.action != "label" for each in found)
            if rule.action not in actions or is_decided:
                continue
            match = _tried(ev, rule, call, bindings)
            if match is None and ev.known is None and rule.id in policy.unredacted_rules and _holds(rule, unredacted):
                match = Match(rule)
                ev.matched[rule.id] = ""
            if match:
                found.append(match)
            # A stop that could not be evaluated only withholds, so a later stop must still be tried.
            if match and rule.action != "label" and not (match.failure and rule.action in STOPS):
                break
    return found


def _tried(ev: Evaluation, rule: Rule, call: Call, bindings: Bindings) -> Match | None:
    match = ev.match(rule, bindings)
    if match and match.failure and rule.action == "warn":
        ev.decide("skip", rule.id, match.failure, call)
        return None
    return match


def _holds(rule: Rule, unredacted: Bindings) -> bool:
    """Nothing is recorded, not even an error, since that could quote what is hidden."""
    with suppress(CelError):
        return rule.when is None or bool(rule.when.evaluate(unredacted))
    return False


def follow(ev: Evaluation, call: Call, found: list[Match], bindings: Bindings) -> bool:
    """Returns whether the result is withheld. It is if a rule that could stop or withhold it cannot be evaluated."""
    is_withheld = any(map(_withholds, found))
    # Only the rule that withholds a result may quote it in its hint.
    shown = {**bindings, "result": facts_of(WITHHELD)} if is_withheld else bindings
    for match in found:
        rule = match.rule
        if rule.action == "label":
            ev.add(Label(call.id, list(rule.labels)))
            ev.follow(match, shown, call)
        elif _withholds(match):
            ev.follow(match, bindings, call, action="withhold")
        else:
            # A stop takes effect when the call ends, so that it does not matter which read is faster.
            decision = ev.follow(match, shown, call, may_end=False)
            if rule.action in STOPS:
                ev.add(StopAfter(call.id, decision))
    return is_withheld


def _withholds(match: Match) -> bool:
    return match.rule.action == "withhold" or (bool(match.failure) and match.rule.action != "label")
