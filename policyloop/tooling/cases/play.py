"""Plays a test's case, one event or a scripted run, and says what came of it."""

from dataclasses import dataclass

from policyloop.cel import CelError
from policyloop.checks.content import Json
from policyloop.loop.prices import no_price
from policyloop.policy import Policy, RetryClass, Rule
from policyloop.session import Bindings, Decision, Price, Signature, Trace, new_state
from policyloop.tooling.cases.event import play_event
from policyloop.tooling.cases.file import DEFAULT_NOW
from policyloop.tooling.cases.quotas import case_quotas
from policyloop.tooling.cases.script import Script
from policyloop.tooling.offline import OfflineSession, free, prices_of


@dataclass
class Played:
    """`actual` has the keys that a case can expect; its `feedback` is all that the model was told."""

    actual: Json
    decisions: list[Decision]
    shadow_decisions: list[Decision]


def play(
    policy: Policy, case: Json, tools: dict[str, Signature] | None, model: str = "", trace: Trace | None = None
) -> Played:
    """Raises `PolicyError` if the policy counts dollars and the model has no price."""
    broken: set[str] = set()

    def hear(rule: Rule | RetryClass, bindings: Bindings, holds: bool | CelError) -> None:
        if isinstance(holds, CelError):
            broken.add(rule.id if isinstance(rule, Rule) else f"retry.{rule.name}")
        if trace:
            trace(rule, bindings, holds)

    session = OfflineSession(policy, tools, _price(policy, model), new_state(), hear)
    session.clock.at = case.get("now", DEFAULT_NOW)
    session.configure({}, case.get("system"), [], {})
    context = policy.check_context(case.get("context"))
    with case_quotas(session, case.get("quotas_spent", ())) as quotas:
        if "on" in case:
            actual, decisions, shadowed = play_event(session, quotas, case, context)
        else:
            actual, decisions, shadowed = Script(session, quotas, context).play(case["turns"])
    actual |= {
        "decisions": [f"{each.action} {each.rule}" for each in decisions if each.action != "complete"],
        "shadow": [f"{each.action} {each.rule}" for each in shadowed],
        "labels": sorted(session.state.memory.labels),
        "dlq": session.state.target,
        "unevaluable": sorted(broken | _broken_besides_conditions(policy, decisions)),
    }
    return Played(actual, decisions, shadowed)


def _price(policy: Policy, model: str) -> Price:
    try:
        return prices_of(policy, model) if model else free
    except LookupError as error:
        raise no_price(model, error) from None


def _broken_besides_conditions(policy: Policy, decisions: list[Decision]) -> set[str]:
    """A hint or a setting that cannot be evaluated is skipped, and a rewrite that cannot be made refuses the call."""
    rewrites = {rule.id for rule in policy.rules if rule.action == "rewrite"}
    skipped = {each.rule for each in decisions if each.action == "skip" and each.rule.startswith(("hints.", "tools."))}
    return skipped | {each.rule for each in decisions if each.action == "feedback" and each.rule in rewrites}
