"""What in a policy a recording cannot judge. It is named, takes no effect, and is never guessed."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from policyloop.cel import TRUSTED, CelError, Program
from policyloop.cel.errors import fault
from policyloop.checks.fingerprint import value_at
from policyloop.policy import Policy, Quota, RetryClass, Rule, Template
from policyloop.policy.model import Setting
from policyloop.session import Bindings

UNKNOWN = "(unknown)"
CUT_SHORT = "(turns after a missing result)"
SUB_AGENTS = "budget.shared"  # as an unknown: the run shared a budget with a parent or a sub-agent
OTHER_RUNS = "quotas.used"  # as an unknown: what other runs would have used under this policy
EARLIER_RESULTS = "run.history.result"
_AGES = "run.history.age"
DATES = frozenset({"now", _AGES})
_LIMITS = {"run.elapsed": "max_duration", "run.total_tokens": "max_total_tokens", "run.cost_usd": "max_cost_usd"}
_KEPT_AS = {"elapsed": "seconds", "retry_after": "retry_after_seconds"}


@dataclass
class Partial:
    """An expression with unknown variables taken away. CEL's logic still decides `false && unknown`."""

    program: Program
    name: str
    hidden: list[str]
    neutral: Callable[[Bindings], Any]  # the value that has no effect on the run
    not_judged: set[str]
    was_judged: bool = True  # the last time

    def __getattr__(self, name: str) -> Any:
        return getattr(self.program, name)

    def evaluate(self, bindings: Bindings) -> Any:
        try:
            self.was_judged = True
            return self.program.evaluate(self._known(bindings))
        except CelError:
            self.was_judged = False
            self.not_judged.add(self.name)
            return self.neutral(bindings)

    def explain(self, bindings: Bindings) -> list[tuple[str, object]]:
        values = self.program.explain(self._known(bindings))
        return [(text, ... if isinstance(value, CelError) else value) for text, value in values]

    def _known(self, bindings: Bindings) -> Bindings:
        variables = {name.partition(".")[0] for name in self.hidden}
        known = bindings | {variable: copy(bindings[variable]) for variable in variables}
        for name in self.hidden:
            _hide(known, name)
        return known


def _hide(known: Bindings, name: str) -> None:
    """Make it an error to read this."""
    variable, _, field = name.partition(".")
    facts = known[variable]
    if variable == "now":
        del known["now"]
    elif name == _AGES:
        facts.history = [msgspec.structs.replace(past, seconds_ago=math.nan) for past in facts.history]
    elif name == EARLIER_RESULTS:
        facts.history = [msgspec.structs.replace(past, content=past.content or None) for past in facts.history]
        if TRUSTED in known:
            known[TRUSTED] = _only_if_true(known[TRUSTED])
    elif variable != "context":  # which lacks it already
        delattr(facts, _KEPT_AS.get(field, field))


def _only_if_true(is_trusted: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def test(value: Any) -> bool:
        if not is_trusted(value):
            raise fault("no-run", "the value may stand in a result that the record lacks", "replay the stored chat")
        return True

    return test


def _reads(program: Program, name: str) -> bool:
    variable, *fields = name.split(".")
    if name == EARLIER_RESULTS and TRUSTED in program.given:
        return True
    if not any(each.path[:2] in ((variable,), (variable, *fields[:1])) for each in program.references):
        return False
    return len(fields) < 2 or any(node.value == fields[1] for node in program.tree.walk())


def without(policy: Policy, unknown: frozenset[str], not_judged: set[str]) -> Policy:
    """The policy, with expressions that add their name to `not_judged` when they need what is `unknown`."""

    def partial(program: Any, name: str, neutral: Callable[[Bindings], Any] = lambda _: False) -> Any:
        hidden = [each for each in unknown if _reads(program, each)] if isinstance(program, Program) else []
        return Partial(program, name, hidden, neutral, not_judged if name else set()) if hidden else program

    def hint(template: Template) -> Template:
        return replace(template, parts=tuple(partial(part, "", lambda _: UNKNOWN) for part in template.parts))

    def rule(each: Rule) -> Rule:
        sets = tuple((path, partial(program, each.id, _as_given(path))) for path, program in each.sets)
        return replace(each, when=partial(each.when, each.id), hint=each.hint and hint(each.hint), sets=sets)

    def retry(each: RetryClass) -> RetryClass:
        return replace(each, when=partial(each.when, f"retry.{each.name}"))

    def setting(name: str, each: Setting) -> Setting:
        if name == "retry" and "call.attempt" in unknown:  # a history has only a call's last attempt
            return replace(each, value=())
        # As a key, its id makes a call unlike any other.
        value = partial(each.value, f"tools.{name}", lambda seen: name != "failed_when" and seen["call"].id)
        return replace(each, value=value)

    def is_known(quota: Quota) -> bool:
        return not any(_reads(program, each) for program in quota.programs for each in unknown)

    lifted: dict[str, Any] = {_LIMITS[name]: None for name in _LIMITS.keys() & unknown}
    return replace(
        policy,
        context={name: value for name, value in policy.context.items() if f"context.{name}" not in unknown},
        budget=replace(policy.budget, **lifted),
        quotas=tuple(filter(is_known, policy.quotas)),
        uses_cost=policy.uses_cost and "run.cost_usd" not in unknown,
        rules=tuple(map(rule, policy.rules)),
        retry={name: retry(each) for name, each in policy.retry.items()},
        model=replace(policy.model, retry=tuple(map(retry, policy.model.retry))),
        hints={name: hint(template) for name, template in policy.hints.items()},
        effects={effect: setting("retry", each) for effect, each in policy.effects.items()},
        patterns={glob: {n: setting(n, each) for n, each in table.items()} for glob, table in policy.patterns.items()},
    )


def _as_given(path: str) -> Callable[[Bindings], Any]:
    return lambda seen: value_at(seen["call"].input, path.split("."))


def settings_not_judged(policy: Policy, unknown: frozenset[str], tools: Collection[str]) -> set[str]:
    """The limits and settings whose effect on a run, which called these tools, its record does not show."""
    limits = {_LIMITS[name] for name in _LIMITS.keys() & unknown} | policy.own_budget & {"max_depth"}
    if SUB_AGENTS in unknown:
        limits |= {"max_turns", "max_tool_calls", "max_total_tokens", "max_cost_usd"}
    names = {f"budget.{name}" for name in limits if getattr(policy.budget, name) is not None}
    if policy.mcp.trust_annotations:
        names.add("mcp.trust_annotations")
    if "call.attempt" in unknown and policy.model.retry:
        names.add("model.retry")
    if "call.attempt" in unknown and policy.model.fallback:
        names.add("model.fallback")
    if OTHER_RUNS in unknown:
        names |= {each.rule for each in policy.quotas if not each.counts_calls or any(map(each.applies_to, tools))}
    hidden = {"timeout", "inline", "breaker", *(["on_unknown"] if "error.outcome_unknown" in unknown else [])}
    for tool in map(policy.tool, tools):
        own = {name.partition(".")[0] for name, each in tool.settings.items() if each.place.file != policy.files[0]}
        names |= {f"tools.{name}" for name in own & hidden}
        if "call.attempt" in unknown and tool.retry:
            names.add("tools.retry")
    return names


def edited(names: Iterable[str], new: Policy, old: Policy, tools: Collection[str]) -> list[str]:
    """Of what was not judged in runs that called these tools, what the two policies define differently."""
    return sorted(name for name in names if _definition(new, name, tools) != _definition(old, name, tools))


def could_stop(names: Iterable[str], policy: Policy) -> list[str]:
    """Of what was not judged, the policy's stop rules and the limits that it sets itself."""
    stops = {rule.id for rule in _enforced(policy) if rule.action in ("trip", "summarize") or rule.on == "finish"}
    stops |= {quota.rule for quota in policy.quotas if quota.on_exhausted == "trip" or not quota.counts_calls}
    return sorted({*stops, *(f"budget.{name}" for name in policy.own_budget), CUT_SHORT}.intersection(names))


def _enforced(policy: Policy) -> list[Rule]:
    return [rule for rule in policy.rules if rule.mode == "enforce"]


def _definition(policy: Policy, name: str, tools: Collection[str]) -> object:
    def meaning(value: Any) -> object:
        if isinstance(value, Program):  # with the constants and prices that it reads
            defaults = {name: each.default for name, each in policy.context.items()}
            tables: dict[str, Mapping[str, Any]] = {"params": policy.params, "context": defaults}
            paths = [reference.path for reference in value.references]
            read = [tables[top].get(rest[0]) if rest else tables[top] for top, *rest in paths if top in tables]
            return value.source.split(), read, ("run", "cost_usd") in paths and policy.prices
        if isinstance(value, RetryClass):
            return meaning(value.when), value.max_attempts, value.initial_backoff, value.max_backoff
        if isinstance(value, Template):
            return meaning(value.parts)
        return [meaning(each) for each in value] if isinstance(value, tuple) else value

    def of_tool(tool: str) -> object:
        settings = {each: meaning(setting.value) for each, setting in policy.tool(tool).settings.items()}
        settings["retry"] = meaning(policy.tool(tool).retry)
        return {each: value for each, value in settings.items() if each.startswith(key)}

    table, _, key = name.partition(".")
    if name == CUT_SHORT:
        return policy.revision
    if not key:
        rules = [rule for rule in _enforced(policy) if rule.id == name]
        return [meaning((r.on, r.action, r.tools, r.when, r.hint, r.dlq, r.labels, r.sets, r.expires)) for r in rules]
    if table == "tools":
        return {tool: of_tool(tool) for tool in tools}
    if table == "quotas":
        quotas = [quota for quota in policy.quotas if quota.name == key]
        return [meaning((q.limits, q.per, q.tools, q.key, q.amount, q.on_exhausted)) for q in quotas]
    if table == "retry":
        return meaning(policy.retry.get(key))
    value, budget = meaning(getattr(getattr(policy, table), key)), policy.budget
    if table == "budget":
        return value, budget.on_exhausted, budget.summary_tokens, budget.dlq, key == "max_cost_usd" and policy.prices
    return value
