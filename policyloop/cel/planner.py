"""Turns a checked tree into steps, and works out whatever is constant."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from policyloop.cel import steps
from policyloop.cel.checker import unknown_function
from policyloop.cel.errors import CelError
from policyloop.cel.functions import FUNCTIONS, Function
from policyloop.cel.functions.registry import Shortcut
from policyloop.cel.limits import Frame
from policyloop.cel.steps import Step
from policyloop.cel.tree import Node
from policyloop.cel.values import TYPE_NAMES

Scope = Mapping[str, int | Step]  # a macro's variable is a slot of the frame; one of `cel.bind` is a step

# The steps that a node costs each time that a comprehension passes it, besides what its function pays.
_WEIGHTS = {"call": 2, "list": 6, "map": 6, "macro": 6, "has": 3, "logic": 3, "bind": 3, "name": 2}


class Planner:
    def __init__(
        self, type_names: frozenset[str], frame: Frame, watch: Callable[[Node, Step], Step] | None = None
    ) -> None:
        self.type_names = type_names  # those that no declared variable hides
        self.frame = frame  # pays for the work done here
        self.watch = watch
        self.constants: dict[Step, Any] = {}
        self.given: set[str] = set()
        # What was settled for each node, which the fast path uses too.
        self.folded: dict[Node, Any] = {}
        self.functions: dict[Node, Function] = {}
        self.shortcuts: dict[Node, Shortcut] = {}
        self.weights: dict[Node, int] = {}
        self.slots = 0
        self.weight = 0

    def plan(self, node: Node, scope: Scope) -> Step:
        before = self.weight
        step: Step = getattr(self, f"_{node.kind}")(node, scope)
        if step in self.constants:
            self.weight = before + 1
            self.folded[node] = self.constants[step]
            return step
        self.weight += _WEIGHTS.get(node.kind, 1)
        return self.watch(node, step) if self.watch else step

    def plan_children(self, node: Node, scope: Scope) -> list[Step]:
        return [self.plan(child, scope) for child in node.children]

    def constant(self, value: object) -> Step:
        step = steps.constant(value)
        self.constants[step] = value
        return step

    def fold(self, step: Step, inputs: list[Step]) -> Step:
        """Run a step now if its inputs are constant. An error waits for run time, where it may be absorbed."""
        if all(each in self.constants for each in inputs):
            with suppress(CelError):
                return self.constant(step({}, self.frame))
        return step

    def _literal(self, node: Node, scope: Scope) -> Step:
        return self.constant(node.value)

    def _select(self, node: Node, scope: Scope) -> Step:
        root, selections = node.unwind()
        self.weight += len(selections)
        if root.kind != "name":
            operand = self.plan(root, scope)
            return self.fold(steps.path(root, operand, selections), [operand])
        name = root.value
        if name in self.type_names and name not in scope:
            return steps.path(root, lambda bindings, frame: bindings.get(name, TYPE_NAMES[name]), selections)
        return steps.path(root, scope.get(name, name), selections)

    _name = _select

    def _has(self, node: Node, scope: Scope) -> Step:
        operand = self.plan(node.children[0], scope)
        return self.fold(steps.has(node, operand), [operand])

    def _list(self, node: Node, scope: Scope) -> Step:
        elements = self.plan_children(node, scope)
        return self.fold(steps.make_list(elements), elements)

    def _map(self, node: Node, scope: Scope) -> Step:
        parts = self.plan_children(node, scope)
        self.weight += 2 * len(parts)
        return self.fold(steps.make_map(node, parts), parts)

    def _call(self, node: Node, scope: Scope) -> Step:
        function = FUNCTIONS.get(node.value)
        if function is None:
            return steps.failure(unknown_function(node, search=False))
        arguments = self.plan_children(node, scope)
        if node.overload:
            function = replace(function, overloads=[node.overload], by_classes={})
        self.functions[node] = function
        if function.given:
            self.given.update(function.given)
            self.weight += 2 * len(arguments)
            return steps.call_with_given(node, function, arguments)
        if function.shortcut and len(arguments) == 2 and arguments[1] in self.constants:
            second = self.constants[arguments[1]]
            with suppress(CelError):
                if shortcut := function.shortcut(self.frame, second):
                    self.weight += shortcut.steps - 2
                    self.shortcuts[node] = shortcut
                    return self.fold(
                        steps.call_with_constant(node, function, arguments[0], second, shortcut), arguments
                    )
        self.weight += 2 * len(arguments)
        return self.fold(steps.call(node, function, arguments), arguments)

    def _logic(self, node: Node, scope: Scope) -> Step:
        terms, deciding = self.plan_children(node, scope), node.value == "||"
        if any(self.constants.get(term) is deciding for term in terms):
            return self.constant(deciding)
        return self.fold(steps.logic(node, terms), terms)

    def _conditional(self, node: Node, scope: Scope) -> Step:
        condition, if_true, if_false = self.plan_children(node, scope)
        if isinstance(known := self.constants.get(condition), bool):
            return if_true if known else if_false
        return steps.conditional(node, condition, if_true, if_false)

    def _bind(self, node: Node, scope: Scope) -> Step:
        value, variable, body = node.children
        self.slots += 1
        slot, before = self.slots, self.weight
        compute = self.plan(value, scope)
        self.weights[node] = self.weight - before + 2
        read = steps.bound_value(slot, compute, self.weights[node])
        self.weight = before
        return steps.bind(slot, self.plan(body, {**scope, variable.value: read}))

    def _macro(self, node: Node, scope: Scope) -> Step:
        source, variable = self.plan(node.children[0], scope), node.children[1]
        self.slots += 1
        slot, before = self.slots, self.weight
        bodies = [self.plan(body, {**scope, variable.value: slot}) for body in node.children[2:]]
        weight, self.weight = self.weight - before + 1, before
        self.weights[node] = weight
        if node.value in ("all", "exists"):
            return steps.quantify(node, source, slot, weight, bodies[0])
        transform = bodies.pop() if node.value == "map" else None
        return steps.collect(node, source, slot, weight, bodies[0] if bodies else None, transform)
