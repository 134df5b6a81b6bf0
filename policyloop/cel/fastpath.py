"""Turns an expression that runs often into one Python function, which spares the calls from step to step.

The function handles only evaluations in which nothing fails. At any surprise it raises, and the steps run instead, so
they alone define errors, how `&&` absorbs them, and the limits. It never pays less than the steps would.

No text of the expression enters the generated source. Names, fields and constants are all passed in as values.
"""

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from policyloop.cel import values
from policyloop.cel.functions import Function
from policyloop.cel.functions.operators import is_among
from policyloop.cel.functions.registry import Shortcut
from policyloop.cel.planner import Planner
from policyloop.cel.steps import Step
from policyloop.cel.tree import Node, variable_paths
from policyloop.cel.types import BOOL

MAX_LINES = 5000
# A loop pays for its whole list at once, at this many times its weight. That covers the small charges left out here.
_OVERPAY = 5


class _Case(NamedTuple):
    """For arguments of exactly these classes that pass `test`, Python's `result` is CEL's."""

    classes: tuple[type, ...]
    result: str
    test: str = ""


_SMALL_A, _SMALL_B = "-1000000000 < {0} < 1000000000", "-1000000000 < {1} < 1000000000"  # so that nothing overflows
_DIVISIBLE = "0 <= {0} < 1000000000 and 0 < {1} < 1000000000"  # Python rounds down, and CEL towards zero.
_SHORT = "len({0}) < 100 and len({1}) < 100"
# What the shortcuts do, as Python source. `removeprefix` takes a third of the time of `startswith`.
_SOURCE: dict[object, str] = {
    operator.eq: "{0} == {1}",
    operator.ne: "{0} != {1}",
    operator.lt: "{0} < {1}",
    operator.le: "{0} <= {1}",
    operator.gt: "{0} > {1}",
    operator.ge: "{0} >= {1}",
    operator.contains: "{1} in {0}",
    is_among: "{0} in {1}",
    str.startswith: "{0}.removeprefix({1}) != {0} or not {1}",
    str.endswith: "{0}.removesuffix({1}) != {0} or not {1}",
}
_CASES: dict[str, list[_Case]] = {
    "!": [_Case((bool,), "not {0}")],
    "/": [_Case((int, int), "{0} // {1}", _DIVISIBLE), _Case((float, float), "{0} / {1}", "{1}")],
    "%": [_Case((int, int), "{0} % {1}", _DIVISIBLE)],
    "double": [_Case((int,), "{0} + 0.0", _SMALL_A), _Case((float,), "{0}")],
    "string": [_Case((int,), "str({0})", _SMALL_A), _Case((str,), "{0}")],
    "in": [
        _Case((str, list), "{0} in {1}", "len({0}) < 100 and len({1}) < 50"),
        _Case((str, dict), "{0} in {1}", "len({0}) < 100"),
    ],
    ".contains": [_Case((str, str), _SOURCE[operator.contains], _SHORT)],
    ".startsWith": [_Case((str, str), _SOURCE[str.startswith], _SHORT)],
    ".endsWith": [_Case((str, str), _SOURCE[str.endswith], _SHORT)],
    "[]": [_Case((list, int), "{0}[{1}]", "{1} >= 0")],
    **{name: [_Case((cls,), "len({0})") for cls in (str, list, dict)] for name in ("size", ".size")},
    ".lowerAscii": [_Case((str,), "{0}.lower()", "len({0}) < 100 and {0}.isascii()")],
}
for _symbol in "+-*":
    _result = f"{{0}} {_symbol} {{1}}"
    _CASES[_symbol] = [_Case((int, int), _result, f"{_SMALL_A} and {_SMALL_B}"), _Case((float, float), _result)]
_CASES["+"].append(_Case((str, str), "{0} + {1}", _SHORT))
for _symbol in ("==", "!=", "<", "<=", ">", ">="):
    _result = f"{{0}} {_symbol} {{1}}"
    _CASES[_symbol] = [_Case((int, int), _result), _Case((str, str), _result, _SHORT), _Case((float, float), _result)]


class _Unsupported(Exception):
    pass


class _Deferred(NamedTuple):
    """A variable of `cel.bind`, which is computed where it is first read."""

    variable: str
    node: Node
    scope: "Scope"


Scope = Mapping[str, str | _Deferred]


def generate(tree: Node, planner: Planner) -> Step | None:
    """The function for a tree that `planner` has planned, unless it is too large or has a part that is not handled."""
    writer = _Writer(planner)
    try:
        writer.line(f"return {writer.value(tree, {})}")
        start = [f" {variable} = True" for variable in writer.stale]
        exec("\n".join(["def run(bindings, frame):", *start, *writer.lines]), writer.namespace)
    except (_Unsupported, SyntaxError, RecursionError, MemoryError):  # Python limits how deeply blocks nest.
        return None
    run: Step = writer.namespace["run"]
    return run


class _Writer:
    """Each method writes the statements for one kind of node, and returns the variable that then holds its value."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"MISSING": values.MISSING, "VISIBLE": values.VISIBLE, "values": values}
        self.stale: list[str] = []  # the flags of `_once`, which start as true
        self.bools: set[str] = set()  # variables that are sure to hold one
        self.numbers = count()
        self.indent = 1
        self.loops = 0

    def line(self, text: str) -> None:
        if len(self.lines) >= MAX_LINES:
            raise _Unsupported
        self.lines.append(" " * self.indent + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self.indent += 1
        yield
        self.indent -= 1

    def variable(self) -> str:
        return f"v{next(self.numbers)}"

    def store(self, expression: str) -> str:
        variable = self.variable()
        self.line(f"{variable} = {expression}")
        return variable

    def constant(self, value: object) -> str:
        name = f"k{next(self.numbers)}"
        self.namespace[name] = value
        return name

    def give_up_if(self, test: str) -> None:
        self.line(f"if {test}: raise ValueError")

    def value(self, node: Node, scope: Scope) -> str:
        if node in self.planner.folded:
            return self.constant(self.planner.folded[node])
        write = getattr(self, f"_{node.kind}", None)
        if write is None:
            raise _Unsupported
        if self.loops and not any(each.path[0] in scope for each in variable_paths(node, frozenset())):
            return self._once(node)
        return str(write(node, scope))

    def _once(self, node: Node) -> str:
        """A part of a loop that is the same at each pass. It is kept, unless it paid and so must pay again."""
        is_stale, result = self.variable(), self.variable()
        self.stale.append(is_stale)
        loops, self.loops = self.loops, 0
        with self.block(f"if {is_stale}:"):
            before = self.store("frame[0]")
            self.line(f"{result} = {self.value(node, {})}")
            self.line(f"{is_stale} = frame[0] != {before}")
        self.loops = loops
        return result

    def _select(self, node: Node, scope: Scope) -> str:
        root, selections = node.unwind()
        owner = self._root(root.value, scope) if root.kind == "name" else self.value(root, scope)
        for selection in selections:
            name, field = self.constant(selection.value), self.variable()
            self.line(f"if type({owner}) is dict: {field} = {owner}[{name}]")
            self.line(f"elif {name} in VISIBLE.get(type({owner}), ()): {field} = getattr({owner}, {name})")
            self.line(f"else: {field} = values.select({owner}, {name})")
            owner = field
        return owner

    _name = _select

    def _root(self, name: str, scope: Scope) -> str:
        local = scope.get(name)
        if isinstance(local, _Deferred):
            with self.block(f"if {local.variable} is MISSING:"):
                self.line(f"{local.variable} = {self.value(local.node, local.scope)}")
            return local.variable
        if local:
            return local
        if name in self.planner.type_names:
            return self.store(f"bindings.get({self.constant(name)}, {self.constant(values.TYPE_NAMES[name])})")
        return self.store(f"bindings[{self.constant(name)}]")

    def _has(self, node: Node, scope: Scope) -> str:
        owner, name = self.value(node.children[0], scope), self.constant(node.value)
        return self.store(f"{name} in {owner} if type({owner}) is dict else values.has({owner}, {name})")

    def _list(self, node: Node, scope: Scope) -> str:
        return self.store(f"[{', '.join([self.value(child, scope) for child in node.children])}]")

    def _bind(self, node: Node, scope: Scope) -> str:
        value, name, body = node.children
        self._pay(str(self.planner.weights[node] * _OVERPAY))
        return self.value(body, {**scope, name.value: _Deferred(self.store("MISSING"), value, scope)})

    def _pay(self, steps: str) -> None:
        self.line(f"frame[0] -= {steps}")
        self.give_up_if("frame[0] < 0")

    def _logic(self, node: Node, scope: Scope) -> str:
        first, *others = node.children
        terms = [self.value(first, scope)]
        result = self.store(terms[0])
        for term in others:
            with self.block(f"if {result} is {node.value == '&&'}:"):
                terms.append(self.value(term, scope))
                self.line(f"{result} = {terms[-1]}")
        if not self.bools.issuperset(terms):
            self.give_up_if(f"{result} is not False and {result} is not True")
        self.bools.add(result)
        return result

    def _conditional(self, node: Node, scope: Scope) -> str:
        condition, result = self.value(node.children[0], scope), self.variable()
        with self.block(f"if {condition} is True:"):
            self.line(f"{result} = {self.value(node.children[1], scope)}")
        with self.block("else:"):
            self.give_up_if(f"{condition} is not False")
            self.line(f"{result} = {self.value(node.children[2], scope)}")
        return result

    def _macro(self, node: Node, scope: Scope) -> str:
        source, name, *bodies = node.children
        elements, element = self.value(source, scope), self.variable()
        self.give_up_if(f"type({elements}) is not list and values.kind_of({elements}) not in ('list', 'map')")
        self._pay(f"len({elements}) * {self.planner.weights[node] * _OVERPAY}")
        is_quantifier = node.value in ("all", "exists")
        result = self.store(str(node.value == "all") if is_quantifier else "[]")
        scope = {**scope, name.value: element}
        self.loops += 1
        with self.block(f"for {element} in {elements}:"):
            transform = bodies.pop() if node.value == "map" else None
            for condition in bodies:
                passed, counts = self.value(condition, scope), node.value != "all"
                self.line(f"if {passed} is {not counts}: continue")
                if passed not in self.bools:
                    self.give_up_if(f"{passed} is not {counts}")
            if is_quantifier:
                self.line(f"{result} = not {result}")
                self.line("break")
            else:
                self.line(f"{result}.append({self.value(transform, scope) if transform else element})")
        self.loops -= 1
        return self.store(f"len({result}) == 1") if node.value == "exists_one" else result

    def _call(self, node: Node, scope: Scope) -> str:
        function = self.planner.functions.get(node)
        if function is None:
            raise _Unsupported
        arguments, result = [self.value(child, scope) for child in node.children], self.variable()
        shortcut = self.planner.shortcuts.get(node)
        keyword = "if"
        for test, expression in self._shortcut(shortcut, arguments[0]) if shortcut else self._cases(node, arguments):
            self.line(f"{keyword} {test}: {result} = {expression}")
            keyword = "elif"
        with self.block("else:" if keyword == "elif" else "if True:"):
            self.line(f"{result} = {self._dispatch(function, arguments)}")
        if all(overload.result == BOOL for overload in function.overloads):
            self.bools.add(result)
        return result

    def _shortcut(self, shortcut: Shortcut, first: str) -> Iterator[tuple[str, str]]:
        source = _SOURCE.get(shortcut.run, self.constant(shortcut.run) + "({0}, {1})")
        expression = source.format(first, self.constant(shortcut.operand))
        for cls in shortcut.classes:
            is_short = f" and len({first}) <= {shortcut.longest}" if cls is str else ""
            yield f"type({first}) is {cls.__name__}{is_short}", expression

    def _cases(self, node: Node, arguments: list[str]) -> Iterator[tuple[str, str]]:
        """The test and the expression of each case. What concerns only a constant is settled here."""
        for case in _CASES.get(node.value, ()):
            if len(case.classes) != len(arguments):
                continue
            tests = [f"type({{{index}}}) is {cls.__name__}" for index, cls in enumerate(case.classes)]
            tests += case.test.split(" and ") if case.test else []
            open_tests = []
            for test in tests:
                name = arguments["{1}" in test]
                if name not in self.namespace:
                    open_tests.append(test.format(*arguments))
                elif not eval(test.format(*arguments), self.namespace):
                    break
            else:
                yield " and ".join(open_tests) or "True", case.result.format(*arguments)

    def _dispatch(self, function: Function, arguments: list[str]) -> str:
        listed = "".join(f"{each}, " for each in arguments)
        classes = "".join(f"type({each}), " for each in arguments)
        given = "".join(f"bindings.get({self.constant(key)}), " for key in function.given)
        known, resolve = self.constant(function.by_classes.get), self.constant(function.resolve)
        overload = self.store(f"{known}(({classes})) or {resolve}(frame, {listed})")
        return f"{overload}.run(frame, {given}{listed}) if {overload}.metered else {overload}.run({listed})"
