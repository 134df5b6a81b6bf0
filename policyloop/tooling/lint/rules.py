"""Find the rules that can never decide anything.

A condition is read as terms joined by `&&`. Comparisons of a field with constants are reasoned about, and any other
term is known only by its form. So some dead rules go unreported, but a live one is never called dead.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from math import inf, nextafter
from typing import Any, NamedTuple

from policyloop import cel
from policyloop.cel.tree import Node
from policyloop.policy import Finding, Policy, Rule, globs
from policyloop.policy.source import dotted

_ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}

Constant = float | str  # A string is held in quotes, and a bool by its name, since Python takes True for 1.


class Comparison(NamedTuple):
    """A field against some operands. `in` a written list counts as `==`, which one of them must meet."""

    path: tuple[str, ...]
    op: str
    operands: Sequence[Node]


def comparison(node: Node) -> Comparison | None:
    if node.kind != "call" or node.value not in (*_MIRRORED, "in"):
        return None
    op, (left, right) = node.value, node.children
    if op == "in":
        return Comparison(left.path, "==", right.children) if _is_field(left) and right.kind == "list" else None
    if _is_field(left):
        return Comparison(left.path, op, [right])
    return Comparison(right.path, _MIRRORED[op], [left]) if _is_field(right) else None


def conjuncts(node: Node) -> Iterator[Node]:
    """The terms that must all hold."""
    if (node.kind, node.value) == ("logic", "&&"):
        for child in node.children:
            yield from conjuncts(child)
    else:
        yield node


def _is_field(node: Node) -> bool:
    return node.kind == "select" and node.path[:1] not in ((), ("params",))


class _Test(NamedTuple):
    op: str
    constants: frozenset[Constant]

    def admits(self, value: Constant) -> bool:
        if self.op in _ORDERINGS:
            return not isinstance(value, str) and _ORDERINGS[self.op](value, *self.constants)
        return (value in self.constants) == (self.op == "==")


@dataclass
class _Condition:
    terms: set[str] = field(default_factory=set)
    tests: dict[str, list[_Test]] = field(default_factory=dict)

    @cached_property
    def samples(self) -> dict[str, list[Constant]]:
        """For each field, values that pass its tests, the least and the greatest among them."""
        return {
            name: [value for value in _edges(tests) if all(test.admits(value) for test in tests)]
            for name, tests in self.tests.items()
        }

    def implies(self, other: "_Condition") -> bool:
        for name, wanted in other.tests.items():
            if name not in self.tests or not all(test.admits(each) for test in wanted for each in self.samples[name]):
                return False
            excluded = (value for test in wanted if test.op == "!=" for value in test.constants)
            if any(all(test.admits(value) for test in self.tests[name]) for value in excluded):
                return False
        return other.terms <= self.terms

    def marks(self) -> list[object]:
        """What a condition shares with any that implies it, the most telling first. It spares comparing all pairs."""
        tests = ((name, test) for name, each in self.tests.items() for test in each)
        equalities = [(name, test) for name, test in tests if test.op == "==" and len(test.constants) == 1]
        return [*equalities, *sorted(self.terms, key=len, reverse=True), *self.tests, None]


def dead_rules(policy: Policy) -> Iterator[Finding]:
    earlier: dict[object, list[tuple[Rule, _Condition]]] = {}
    for rule in policy.rules:
        condition = _read(rule, policy.params)
        if why := _why_never(rule, condition, policy):
            yield rule.place.at("when").finding("never-matches", why, "fix or remove the rule", severity="warning")
            continue
        if rule.action in ("rewrite", "label") or rule.mode == "shadow":  # each that matches takes effect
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
    if rule.action == "withhold" and wider.action != "withhold":  # a result is withheld though the run stops
        return False
    if not wider.tools:
        return True
    return all(any(globs.covers(pattern, tool) for pattern in wider.tools) for tool in rule.tools or ["*"])


def _why_never(rule: Rule, condition: _Condition, policy: Policy) -> str | None:
    with suppress(cel.CelError):
        if rule.when and rule.when.is_constant and not rule.when.evaluate({}):
            return "is always false"
    if rule.tools and all(_is_barred(tool, rule, policy) for tool in rule.tools):
        return "the policy allows none of the rule's tools"
    for name, values in condition.samples.items():
        if not values:
            return f"no value of {name} meets every condition"
        limit = policy.budget.max_turns
        if name == "run.turn" and limit and all(isinstance(value, float) and value > limit for value in values):
            return f"a run ends at max_turns = {limit}"
        is_named = name == "tool.name" and inf not in values
        if is_named and not any(rule.applies_to(str(value)[1:-1]) for value in values):
            return f"`{str(min(values))[1:-1]}` is not among the rule's tools"
    return None


def _is_barred(tool: str, rule: Rule, policy: Policy) -> bool:
    """By the rule's own file. An inherited rule is not at fault if a team does without its tool."""
    allow = policy.settings(tool)["allow"]
    return not globs.is_glob(tool) and not allow.value and allow.place.file == rule.place.file


def _read(rule: Rule, params: dict[str, Any]) -> _Condition:
    condition = _Condition()
    if rule.when:
        for term in conjuncts(rule.when.tree):
            if found := _as_test(term, params):
                condition.tests.setdefault(dotted(found[0]), []).append(found[1])
            elif term.kind != "literal":
                condition.terms.add(repr([(node.kind, node.value, len(node.children)) for node in term.walk()]))
    return condition


def _as_test(term: Node, params: dict[str, Any]) -> tuple[tuple[str, ...], _Test] | None:
    negated = (term.kind, term.value) == ("call", "!")
    if _is_field(flag := term.children[0] if negated else term):
        return flag.path, _Test("==", frozenset([str(not negated)]))
    if not (found := comparison(term)):
        return None
    constants = [_constant(operand, params) for operand in found.operands]
    known = frozenset(each for each in constants if each is not None)
    if None in constants or (found.op in _ORDERINGS and isinstance(constants[0], str)):
        return None
    return found.path, _Test(found.op, known)


def _constant(node: Node, params: dict[str, Any]) -> Constant | None:
    value = node.value if node.kind == "literal" else None
    if node.kind == "select" and node.path == ("params", node.value):
        value = params.get(node.value)
    if isinstance(value, str | bool):
        return f'"{value}"' if isinstance(value, str) else str(value)
    return float(value) if isinstance(value, int | float) and abs(value) < 2**53 else None


def _edges(tests: list[_Test]) -> Iterator[Constant]:
    for value in {constant for test in tests for constant in test.constants}:
        yield from [value] if isinstance(value, str) else [value, nextafter(value, -inf), nextafter(value, inf)]
    yield from (-inf, inf)
