"""A policy for a recording that cannot tell some variables. What hangs on one is named, and never guessed."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, cast

from policyloop.cel import CelError, Program
from policyloop.core.judge import Bindings
from policyloop.policy import Policy, RetryClass, Template
from policyloop.policy.model import Setting

LIMITS = {"run.elapsed": "max_duration", "run.total_tokens": "max_total_tokens", "run.cost_usd": "max_cost_usd"}
_KEPT_AS = {"elapsed": "seconds", "cost_usd": "cost", "retry_after": "retry_after_seconds"}


@dataclass
class Partial:
    """An expression with unknown variables taken away. CEL's logic still decides `false && unknown`."""

    program: Program
    name: str
    hidden: list[tuple[str, str]]
    neutral: Callable[[Bindings], Any]  # the value that has no effect on the run
    not_judged: set[str]
    never_holds: bool = False
    was_judged: bool = True  # the last time

    def __getattr__(self, name: str) -> Any:
        return getattr(self.program, name)

    def evaluate(self, bindings: Bindings) -> Any:
        try:
            value = self.program.evaluate(self._known(bindings))
            self.was_judged = not (value and self.never_holds)
        except CelError:
            self.was_judged = False
        if self.was_judged:
            return value
        self.not_judged.add(self.name)
        return self.neutral(bindings)

    def explain(self, bindings: Bindings) -> list[tuple[str, object]]:
        values = self.program.explain(self._known(bindings))
        return [(text, ... if isinstance(value, CelError) else value) for text, value in values]

    def _known(self, bindings: Bindings) -> Bindings:
        known = bindings | {variable: copy(bindings[variable]) for variable in dict(self.hidden)}
        for variable, name in self.hidden:
            if variable != "context":  # which lacks it already
                delattr(known[variable], _KEPT_AS.get(name, name))
        return known


def without(policy: Policy, unknown: frozenset[str], not_judged: set[str]) -> Policy:
    """The policy, with expressions that add their name to `not_judged` when they need what is `unknown`."""
    paths = [cast(tuple[str, str], tuple(name.split(".", 1))) for name in unknown]

    def partial(program: Any, name: str, neutral: Any = lambda _: False, *, never_holds: bool = False) -> Any:
        if not isinstance(program, Program):
            return program
        read = {reference.path[:2] for reference in program.references}
        hidden = [path for path in paths if path in read or path[:1] in read]
        names = not_judged if name else set()
        return Partial(program, name, hidden, neutral, names, never_holds) if hidden or never_holds else program

    def hint(template: Template) -> Template:
        return replace(template, parts=tuple(partial(part, "", lambda _: "(unknown)") for part in template.parts))

    def retry(each: RetryClass) -> RetryClass:  # a history has only a call's last attempt
        return replace(each, when=partial(each.when, f"retry.{each.name}", never_holds="call.attempt" in unknown))

    def settings(table: Mapping[str, Setting]) -> dict[str, Setting]:
        def neutral(name: str) -> Callable[[Bindings], Any]:  # as a key, its id makes a call unlike any other
            return lambda bindings: name != "failed_when" and bindings["call"].id

        return {n: replace(each, value=partial(each.value, f"tools.{n}", neutral(n))) for n, each in table.items()}

    lifted: dict[str, Any] = {LIMITS[name]: None for name in LIMITS.keys() & unknown}
    return replace(
        policy,
        context={name: value for name, value in policy.context.items() if f"context.{name}" not in unknown},
        budget=replace(policy.budget, **lifted),
        uses_cost=policy.uses_cost and "run.cost_usd" not in unknown,
        rules=tuple(
            replace(rule, when=partial(rule.when, rule.id), hint=rule.hint and hint(rule.hint)) for rule in policy.rules
        ),
        retry={name: retry(each) for name, each in policy.retry.items()},
        model=replace(policy.model, retry=tuple(map(retry, policy.model.retry))),
        hints={name: hint(template) for name, template in policy.hints.items()},
        patterns={pattern: settings(table) for pattern, table in policy.patterns.items()},
    )
