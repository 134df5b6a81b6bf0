"""Decides what the model sees of a result, and what the run learns from it."""

from policyloop.checks.content import Content, of_type, text_of
from policyloop.core.call import Call
from policyloop.core.changes import Label, Matched, StopAfter
from policyloop.core.rules import STOPS, Evaluation, Match
from policyloop.core.setup import Bindings
from policyloop.policy import Rule, ToolPolicy
from policyloop.policy.variables import ResultFacts

WITHHELD = "The call succeeded, and the policy withholds its result. Do not make it again."


def facts_of(content: Content) -> ResultFacts:
    texts = [block["text"] for block in of_type("text", content)]
    return ResultFacts(text_of(content), texts[-1] if len(texts) > 1 else "")


def matches(ev: Evaluation, call: Call, policy: ToolPolicy, bindings: Bindings, known: list[str] | None) -> list[Match]:
    """Every label rule that matches, and then the first other. `known` are those that did, for a result not kept."""
    if known is not None:
        return [Match(rule) for rule in policy.result_rules if rule.id in known]
    ev.shadow(policy.shadow_rules, "tool_result", bindings, call)
    found: list[Match] = []
    for actions in (("label",), STOPS, ("withhold",), ("warn",)):
        for rule in policy.result_rules:
            # A result that is to be withheld stays so, though a stop comes first: a summary would show it.
            is_decided = rule.action == "warn" and any(each.rule.action != "label" for each in found)
            match = _tried(ev, rule, call, bindings) if rule.action in actions and not is_decided else None
            if match:
                found.append(match)
                if rule.action != "label":
                    break
    return found


def _tried(ev: Evaluation, rule: Rule, call: Call, bindings: Bindings) -> Match | None:
    match = ev.match(rule, bindings)
    if match and match.failure and rule.action == "warn":
        ev.decide("skip", rule.id, match.failure, call)
        return None
    return match


def follow(ev: Evaluation, call: Call, found: list[Match], bindings: Bindings) -> bool:
    """Returns whether the result is withheld. It is if a rule that could stop or withhold it cannot be evaluated."""
    is_withheld = False
    for match in found:
        rule = match.rule
        if rule.action == "label":
            ev.add(Label(call.id, list(rule.labels)))
            ev.follow(match, bindings, call)
        elif match.failure or rule.action == "withhold":
            is_withheld = True
            ev.follow(match, bindings, call, action="withhold")
        else:
            # A stop takes effect when the call ends, so that it does not matter which read is faster.
            decision = ev.follow(match, bindings, call, may_end=False)
            if rule.action in STOPS:
                ev.add(StopAfter(call.id, decision))
    if found:
        ev.add(Matched([match.rule.id for match in found]))
    return is_withheld
