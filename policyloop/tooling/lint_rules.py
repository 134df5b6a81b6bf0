"""Find the rules that can never decide anything.

A condition is read as terms joined by `&&`. Comparisons of a field with a constant are reasoned about, and any other
term is known only by its text. So some dead rules go unreported, but a live one is never called dead.
"""

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from math import inf, nextafter
from typing import Any

from policyloop import cel
from policyloop.policy import Finding, Policy, Rule, globs

_LEXEME = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|//.*|&&|\|\||[<>=!]=|[\w.]+|\S""")
_UNREAD_QUOTES = re.compile(r"""\b[rR][bB]?["']|'''|\"\"\"""")
_FIELD = re.compile(r"[a-z]\w*(\.\w+)+")
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}

Comparison = tuple[str, float | str]


@dataclass
class _Condition:
    terms: set[str] = field(default_factory=set)
    comparisons: dict[str, list[Comparison]] = field(default_factory=dict)

    @cached_property
    def samples(self) -> dict[str, list[float | str]]:
        """For each field, values that meet its comparisons, the least and the greatest among them."""
        return {
            name: [value for value in _edges(comparisons) if _holds(value, comparisons)]
            for name, comparisons in self.comparisons.items()
        }

    def implies(self, other: "_Condition") -> bool:
        for name, wanted in other.comparisons.items():
            if name not in self.samples or not all(_holds(value, wanted) for value in self.samples[name]):
                return False
            if any(op == "!=" and _holds(value, self.comparisons[name]) for op, value in wanted):
                return False
        return other.terms <= self.terms

    def marks(self) -> list[object]:
        """What a condition shares with any that implies it, the most telling first. It spares comparing all pairs."""
        equalities = [(name, value) for name, each in self.comparisons.items() for op, value in each if op == "=="]
        return [*equalities, *sorted(self.terms, key=len, reverse=True), *self.comparisons, None]


def dead_rules(policy: Policy) -> Iterator[Finding]:
    earlier: dict[object, list[tuple[Rule, _Condition]]] = {}
    for rule in policy.rules:
        condition = _read(rule, policy.params)
        if why := _why_never(rule, condition, policy):
            yield rule.place.at("when").finding("never-matches", why, "fix or remove the rule", severity="warning")
            continue
        marks = [(rule.on, mark) for mark in condition.marks()]
        candidates = (entry for mark in marks for entry in earlier.get(mark, ()))
        shadows = (other for other, wider in candidates if _covers(other, rule) and condition.implies(wider))
        if other := next(shadows, None):
            message = f"`{other.id}` ({other.place}) is tried first, and matches whenever this rule would"
            way_out = "put this rule above it" if other.action == rule.action else "drop this rule"
            help = f"narrow or disable `{other.id}`, or {way_out}"
            yield rule.place.at("id").finding("shadowed-rule", message, help, severity="warning")
        else:
            earlier.setdefault(marks[0], []).append((rule, condition))


def _covers(wider: Rule, rule: Rule) -> bool:
    if not wider.tools:
        return True
    return all(any(globs.covers(pattern, tool) for pattern in wider.tools) for tool in rule.tools or ["*"])


def _why_never(rule: Rule, condition: _Condition, policy: Policy) -> str | None:
    with suppress(cel.CelError):
        if "false" in condition.terms or (rule.when and rule.when.is_constant and not rule.when.evaluate({})):
            return "is always false"
    for name, comparisons in condition.comparisons.items():
        if not (values := condition.samples[name]):
            return f"no value of {name} meets every condition"
        limit = policy.budget.max_turns
        if name == "run.turn" and limit and all(_holds(value, [(">", limit)]) for value in values):
            return f"a run ends at max_turns = {limit}"
        if name == "tool.name" and any(op == "==" for op, _ in comparisons) and not rule.applies_to(str(values[0])):
            return f"`{values[0]}` is not among the rule's tools"
    return None


def _read(rule: Rule, params: dict[str, Any]) -> _Condition:
    condition = _Condition()
    for term in _terms(rule.when.source) if rule.when else ():
        is_comparison = len(term) == 3 and term[1] in _OPERATORS and _FIELD.fullmatch(term[0])
        value = _constant(term[2], params) if is_comparison and not term[0].startswith("params.") else None
        if value is not None and (term[1] in ("==", "!=") or not isinstance(value, str)):
            condition.comparisons.setdefault(term[0], []).append((term[1], value))
        elif term != ["true"]:
            condition.terms.add(" ".join(term))
    return condition


def _terms(source: str) -> list[list[str]]:
    if _UNREAD_QUOTES.search(source):
        return [[source]]
    lexemes = [lexeme for lexeme in _LEXEME.findall(source) if not lexeme.startswith("//")]
    terms: list[list[str]] = [[]]
    depth = 0
    for lexeme in lexemes:
        depth += (lexeme in "([{") - (lexeme in ")]}")
        if not depth and lexeme in ("||", "?"):
            return [lexemes]
        if not depth and lexeme == "&&":
            terms.append([])
        else:
            terms[-1].append(lexeme)
    return terms


def _constant(lexeme: str, params: dict[str, Any]) -> float | str | None:
    if lexeme[0] in "\"'":
        return None if "\\" in lexeme else lexeme[1:-1]
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", lexeme):
        return float(lexeme)
    value = params.get(lexeme.removeprefix("params.")) if lexeme.startswith("params.") else None
    return value if type(value) is str or (type(value) in (int, float) and abs(value or 0) < 1e12) else None


def _edges(comparisons: list[Comparison]) -> Iterator[float | str]:
    for _, value in comparisons:
        yield from [value] if isinstance(value, str) else [value, nextafter(value, -inf), nextafter(value, inf)]
    yield from (-inf, inf)


def _holds(value: float | str, comparisons: list[Comparison]) -> bool:
    for op, constant in comparisons:
        alike = isinstance(value, str) == isinstance(constant, str)
        if not (_OPERATORS[op](value, constant) if alike else op == "!="):
            return False
    return True
