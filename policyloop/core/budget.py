"""Whether a run may spend more. A run that a tool starts spends the budget of every run above it too."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from policyloop.core.call import Call
from policyloop.core.changes import Govern, Price, Refuse
from policyloop.core.events import Inherited, Scope, Spent
from policyloop.core.limit import Limit, Measure
from policyloop.core.rules import Evaluation
from policyloop.core.state import Run
from policyloop.core.usage import Charge
from policyloop.policy import Policy
from policyloop.policy.variables import ErrorFacts

_MEASURES: dict[str, Measure] = {
    "max_tool_calls": "tool_calls",
    "max_total_tokens": "total_tokens",
    "max_cost_usd": "dollars",
    "max_duration": "seconds",
    "max_depth": "depth",
}
_SPEND: tuple[Measure, ...] = ("total_tokens", "dollars")


class Exhausted(NamedTuple):
    rule: str
    reason: str


def limits_of(policy: Policy, grant: Mapping[str, float], scope: Scope = "loop") -> list[Limit]:
    """The run's own limits."""
    budget, own = policy.budget, policy.own_budget
    # A cap on turns that the user has set covers the sub-agents. The built-in one leaves them to a wider cap.
    measures: dict[str, Measure] = {"max_turns": "tree_turns" if "max_turns" in own else "turn"}
    if "max_turns" not in own or "max_tree_turns" in own:
        measures["max_tree_turns"] = "tree_turns"
    limits = []
    for name, measure in (measures | _MEASURES).items():
        amount = getattr(budget, name)
        if amount is None or (measure in _SPEND and not sees_tokens(scope)):
            continue
        # A host that shows only its calls works all day. Under hooks, time runs on while the host waits for its user.
        if name not in own and (scope == "calls" or (scope == "hooks" and measure == "seconds")):
            continue
        amount += grant.get(name, 0)
        if name == "max_tree_turns":
            amount += grant.get("max_turns", 0)
        limits.append(Limit(name, measure, amount, amount))
    return limits


def sees_tokens(scope: Scope) -> bool:
    return scope in ("loop", "framework")


def govern(ev: Evaluation, limits: list[Limit], scope: Scope = "loop") -> None:
    policy = ev.policy
    counts_dollars = policy.uses_cost and sees_tokens(scope)
    ev.add(Govern(policy.name, policy.revision, limits, counts_dollars, bool(policy.finish_rules)))


def price_so_far(ev: Evaluation) -> None:
    """Prices are slow to load, so a ledger is priced only once something counts dollars."""
    unpriced = ev.run.ledger[ev.run.priced :]
    if unpriced:
        ev.add(Price(sum(map(ev.setup.price, unpriced))))


def on_spent(ev: Evaluation, event: Spent) -> None:
    if not event.charges:
        return
    if event.dollars is not None and ev.run.priced == len(ev.run.ledger):
        ev.add(Price(event.dollars))
    elif ev.run.counts_dollars:
        ev.add(Price(sum(map(ev.setup.price, [*ev.run.ledger[ev.run.priced :], *event.charges]))))


def left_for(child: Run, parent: Run, at: float, deadline: float, is_abandoned: bool) -> Inherited:
    """What a parent has left for a sub-agent, whose tool call must end by `deadline`."""
    limits = []
    for limit in (*parent.limits, *parent.inherited):
        if limit.measure == "depth":
            limits.append(limit)
        elif limit.measure not in ("turn", "seconds"):
            # The parent's count includes the child's, which the child counts for itself.
            spent_by_others = getattr(parent, limit.measure) - getattr(child, limit.measure)
            limits.append(Limit(limit.name, limit.measure, round(limit.amount - spent_by_others, 9), limit.stated))
    if deadline < math.inf:
        seconds = round(deadline - child.began, 6)
        limits.append(Limit("max_duration", "seconds", seconds, seconds))
    return Inherited(at, limits, parent.counts_dollars, is_abandoned or parent.is_abandoned)


def seconds_allowed(run: Run) -> float:
    allowed = math.inf
    for limit in (*run.limits, *run.inherited):
        if limit.measure == "seconds":
            allowed = min(allowed, limit.amount)
    return allowed


def time_left(ev: Evaluation) -> float:
    return seconds_allowed(ev.run) - ev.seconds


def blocks_attempt(ev: Evaluation) -> Exhausted | None:
    """Time, tokens or dollars that are used up: nothing more may start."""
    if ev.run.is_abandoned:
        return Exhausted("engine.cancelled", "The run that started this one was cancelled.")
    return _reached(ev, ("seconds", *_SPEND))


def blocks_call(ev: Evaluation) -> Exhausted | None:
    return _reached(ev, ("tool_calls",)) or blocks_attempt(ev)


def blocks_turn(ev: Evaluation, new_tokens: int) -> Exhausted | None:
    """Whether there is room for a request that adds `new_tokens`, and for a summary after it."""
    exhausted = _reached(ev, ("turn", "tree_turns")) or blocks_attempt(ev)
    if exhausted is None and ev.policy.budget.on_exhausted == "summarize":
        return _lacks_room(ev, new_tokens, has_turn_first=True)
    return exhausted


def affords_summary(ev: Evaluation, new_tokens: int) -> bool:
    for limit in ev.run.inherited:
        if limit.measure == "tree_turns" and ev.run.tree_turns >= limit.amount:
            return False  # the one request more belongs to the run whose limit it is
    return not (blocks_attempt(ev) or _lacks_room(ev, new_tokens, has_turn_first=False))


def check_before_request(ev: Evaluation, new_tokens: int) -> None:
    """End the run if it cannot have another turn."""
    for limit in (*ev.run.limits, *ev.run.inherited):
        if limit.measure == "depth" and ev.run.depth > limit.amount:
            ev.decide("trip", limit.rule, limit.reason)
            return
    if ev.still_counts(ev.policy.budget.on_exhausted):
        exhausted = blocks_turn(ev, new_tokens)
        if exhausted:
            exhaust(ev, exhausted)


def exhaust(ev: Evaluation, exhausted: Exhausted, call: Call | None = None) -> None:
    budget = ev.policy.budget
    ev.decide(budget.on_exhausted, exhausted.rule, exhausted.reason, call, dlq=budget.dlq)
    if call:
        ev.add(Refuse(call.id, "skipped", ErrorFacts(message=f"The call was not run. {exhausted.reason}")))


def _reached(ev: Evaluation, measures: tuple[Measure, ...]) -> Exhausted | None:
    run = ev.run
    for limit in (*run.limits, *run.inherited):
        if limit.measure in measures:
            spent = ev.seconds if limit.measure == "seconds" else getattr(run, limit.measure)
            if spent >= limit.amount:
                return Exhausted(limit.rule, limit.reason)
    return None


def _lacks_room(ev: Evaluation, new_tokens: int, *, has_turn_first: bool) -> Exhausted | None:
    """Whether a summary, perhaps after one more turn, is likely to pass a limit on tokens or dollars."""
    run = ev.run
    last = run.last_charge
    if last is None or not run.turn:
        return None
    for limit in (*run.limits, *run.inherited):
        if limit.measure not in _SPEND:
            continue
        cost = ev.setup.price if limit.measure == "dollars" else _tokens
        size = run.context_tokens + new_tokens
        needed = 0.0
        if has_turn_first:
            cached = min(last.cache_read + last.cache_write, size)
            needed += cost(_like(last, input=size - cached, output=last.output, cache_read=cached))
            size += max(last.output + new_tokens, run.growth)
        # The summary misses the cache. Its output may claim only a tenth of a small budget.
        needed += cost(_like(last, input=size))
        needed += min(cost(_like(last, output=ev.policy.budget.summary_tokens)), limit.stated / 10)
        if needed > limit.amount - getattr(run, limit.measure):
            return Exhausted(limit.rule, limit.reason)
    return None


def _like(last: Charge, *, input: int = 0, output: int = 0, cache_read: int = 0) -> Charge:
    return Charge(last.model, input, output, cache_read)


def _tokens(charge: Charge) -> float:
    return charge.tokens
