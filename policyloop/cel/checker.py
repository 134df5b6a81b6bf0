"""Finds an expression's type, and every mistake that shows without running it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from itertools import product

from policyloop.cel.errors import CelError, LimitError, Problem, brief
from policyloop.cel.functions import FUNCTIONS, Function, Overload
from policyloop.cel.limits import MAX_PROBLEMS, Frame
from policyloop.cel.parser import MACROS
from policyloop.cel.spelling import suggest
from policyloop.cel.tree import Node, Span, problem_at
from policyloop.cel.types import BOOL, DYN, NUMBERS, STRING, TYPE, Type, list_of, map_of, members, parameters_of, union
from policyloop.cel.values import KEY_KINDS, TYPE_NAMES, kind_of

Scope = Mapping[str, Type]

_RANGES = {"int": (-(2**63), 2**63), "uint": (0, 2**64), "double": (0, math.inf)}
_HABITS = {
    "True": "true",
    "False": "false",
    "None": "null",
    "len": "size(x)",
    ".length": "x.size()",
    "str": "string(x)",
    "float": "double(x)",
    ".any": ".exists(x, ...)",
    ".includes": ".contains(x)",
    ".strip": ".trim()",
    ".lower": ".lowerAscii()",
    ".toLowerCase": ".lowerAscii()",
    "sum": "list.sum()",
    "min": "list.min()` or `math.least(a, b)",
    "max": "list.max()` or `math.greatest(a, b)",
    ".get": "has(a.b) ? a.b : default",
}


def check(tree: Node, variables: Scope | None, expect: Type | None, frame: Frame) -> None:
    checker = _Checker(variables is not None, frame)
    found = checker.type_of(tree, variables or {})
    if expect is not None:
        checker.require(expect, found, tree)
    if checker.problems:
        raise checker.failure()


def _comparable(a: Type, b: Type) -> bool:
    """Whether values of two types can ever be equal."""
    if "union" in (a.kind, b.kind):
        pairs = list(product(members(a), members(b)))
        return not pairs or any(_comparable(*pair) for pair in pairs)
    if "dyn" in (a.kind, b.kind) or (a.kind in NUMBERS and b.kind in NUMBERS):
        return True
    if a.kind == b.kind == "struct":
        return a.name == b.name
    return a.kind == b.kind and all(map(_comparable, parameters_of(a), parameters_of(b)))


def _is_known(found: Type) -> bool:
    return found.kind != "dyn" and all(map(_is_known, found.parameters))


def _substitute(declared: Type, bound: Mapping[str, Type]) -> Type:
    if declared.kind == "parameter":
        return bound.get(declared.name, DYN)
    if not declared.parameters:
        return declared
    parameters = tuple(_substitute(parameter, bound) for parameter in declared.parameters)
    return union(parameters) if declared.kind == "union" else Type(declared.kind, parameters)


class _Checker:
    """With declarations it is strict. Without, it leaves alone what the specification gives a value."""

    def __init__(self, strict: bool, frame: Frame) -> None:
        self.strict = strict
        self.frame = frame
        self.problems: list[Problem] = []
        self.results: dict[tuple[object, ...], Type | None] = {}
        self.guards = 0  # how many enclosing operators may skip this subexpression or absorb its error

    def failure(self) -> CelError:
        return CelError(*sorted(dict.fromkeys(self.problems), key=lambda problem: problem.offset))

    def add(self, problem: Problem) -> Type:
        """Record a problem. What is at fault counts as dynamic, so that one mistake is reported once."""
        self.problems.append(problem)
        if len(self.problems) == MAX_PROBLEMS:
            raise self.failure()
        return DYN

    @property
    def excused(self) -> bool:
        return not self.strict and self.guards > 0

    def mismatch(self, span: Span, message: str, help: str) -> Type:
        return DYN if self.excused else self.add(problem_at(span, "type-mismatch", message, help))

    def require(self, wanted: Type, found: Type, node: Node) -> None:
        if self.accepts(wanted, found, {}):
            return
        if wanted != BOOL:
            self.mismatch(node.span, f"expected {wanted}, found {found}", f"make it a value of type {wanted}")
        elif not self.excused:
            message = f"a condition must be a bool, and this is of type {found}"
            self.add(problem_at(node.span, "not-boolean", message, "compare it with something"))

    def accepts(self, wanted: Type, found: Type, bound: dict[str, Type]) -> bool:
        """Whether a value fits a parameter. Type parameters that this settles go into `bound`."""
        if wanted.kind == "parameter":
            earlier = bound.setdefault(wanted.name, found)
            return earlier is found or not self.strict or _comparable(earlier, found)
        if found.kind == "union":
            return all(self.accepts(wanted, member, bound) for member in found.parameters)
        if "dyn" in (wanted.kind, found.kind):
            return True
        if wanted.kind == "union":
            return any(self.accepts(member, found, bound) for member in wanted.parameters)
        if wanted.kind == found.kind == "struct":
            return wanted.name == found.name
        pairs = zip(wanted.parameters, parameters_of(found), strict=False)
        return wanted.kind == found.kind and all(self.accepts(*pair, bound) for pair in pairs)

    def either(self, types: list[Type]) -> Type:
        merged = union(types)
        return merged if self.strict or not merged.parameters else DYN

    def guarded(self, node: Node, scope: Scope, wanted: Type = DYN) -> Type:
        self.guards += 1
        found = self.type_of(node, scope)
        self.require(wanted, found, node)
        self.guards -= 1
        return found

    def type_of(self, node: Node, scope: Scope) -> Type:
        found: Type = getattr(self, f"_{node.kind}")(node, scope)
        return found

    def _invalid(self, node: Node, scope: Scope) -> Type:
        return self.add(node.value)

    def _literal(self, node: Node, scope: Scope) -> Type:
        kind = kind_of(node.value)
        if kind in _RANGES and not _RANGES[kind][0] <= node.value < _RANGES[kind][1]:
            help = "write a large number as a double, such as 1e20"
            self.add(problem_at(node.token, "bad-number", f"this number is out of range for {kind}", help))
        return Type(kind)

    def _name(self, node: Node, scope: Scope) -> Type:
        if node.value in scope or not self.strict:
            return scope.get(node.value, DYN)
        if node.value in TYPE_NAMES:
            return TYPE
        help = f"write `{_HABITS[node.value]}`" if node.value in _HABITS else suggest(node.value, sorted(scope))
        return self.add(problem_at(node.token, "unknown-variable", f"unknown variable `{node.value}`", help))

    def _select(self, node: Node, scope: Scope) -> Type:
        return union([self.field_of(owner, node) for owner in members(self.type_of(node.children[0], scope))])

    def _has(self, node: Node, scope: Scope) -> Type:
        self._select(node, scope)
        return BOOL

    def field_of(self, owner: Type, node: Node) -> Type:
        if owner.fields is not None:
            if node.value in owner.fields:
                return owner.fields[node.value]
            parent = node.children[0]
            message = f"`{parent.value if parent.kind == 'name' else owner}` has no field {brief(node.value)}"
            return self.add(problem_at(node.token, "unknown-field", message, suggest(node.value, owner.fields)))
        if owner.kind == "map" and (not self.strict or _comparable(owner.parameters[0], STRING)):
            return owner.parameters[1]
        if owner.kind == "dyn":
            return DYN
        help = "call `.size()`" if node.value in ("size", "length") else "only a map with string keys has fields"
        return self.mismatch(node.token, f"a value of type {owner} has no field {brief(node.value)}", help)

    def _list(self, node: Node, scope: Scope) -> Type:
        return list_of(self.either([self.type_of(element, scope) for element in node.children]))

    def _map(self, node: Node, scope: Scope) -> Type:
        types = [self.type_of(child, scope) for child in node.children]
        keys = [self.as_key(found, key) for found, key in zip(types[::2], node.children[::2], strict=True)]
        return map_of(self.either(keys), self.either(types[1::2]))

    def as_key(self, found: Type, node: Node, kinds: tuple[str, ...] = KEY_KINDS) -> Type:
        if all(member.kind in (*kinds, "dyn") for member in members(found)):
            return found
        return self.mismatch(node.span, f"a value of type {found} cannot be a key", "use a string, an int or a bool")

    def _logic(self, node: Node, scope: Scope) -> Type:
        for term in node.children:
            self.guarded(term, scope, BOOL)
        return BOOL

    def _conditional(self, node: Node, scope: Scope) -> Type:
        condition, *branches = node.children
        self.require(BOOL, self.type_of(condition, scope), condition)
        a, b = [self.guarded(branch, scope) for branch in branches]
        if self.strict and not _comparable(a, b) and "null_type" not in (a.kind, b.kind):
            return self.mismatch(node.token, f"one branch is {a} and the other is {b}", "give them one type")
        return self.either([a, b])

    def _bind(self, node: Node, scope: Scope) -> Type:
        value, variable, body = node.children
        return self.type_of(body, {**scope, variable.value: self.guarded(value, scope)})

    def _macro(self, node: Node, scope: Scope) -> Type:
        source, variable, *conditions = node.children
        element = union([self.element_of(each, node) for each in members(self.type_of(source, scope))])
        scope = {**scope, variable.value: element}
        transform = conditions.pop() if node.value == "map" else None
        for condition in conditions:
            self.guarded(condition, scope, BOOL)
        if transform:
            return list_of(self.guarded(transform, scope))
        return list_of(element) if node.value == "filter" else BOOL

    def element_of(self, container: Type, node: Node) -> Type:
        if container.kind in ("list", "map"):
            return parameters_of(container)[0]
        if container.kind == "dyn":
            return DYN
        return self.mismatch(node.token, f"`{node.value}` cannot go over {container}", "give it a list or a map")

    def _call(self, node: Node, scope: Scope) -> Type:
        types = [self.type_of(argument, scope) for argument in node.children]
        function = FUNCTIONS.get(node.value)
        if function is None:
            return DYN if self.excused else self.add(unknown_function(node))
        if function.extra and find_spec(function.extra[0]) is None:
            module, extra = function.extra
            message, help = f"`{function.name}` needs {module}", f"pip install 'policyloop[{extra}]'"
            return self.add(problem_at(node.token, "missing-extra", message, help))
        if node.value in ("==", "!=", "in"):
            self.check_choices(node, types)
        if node.value in ("in", "[]"):
            key, container = (0, 1) if node.value == "in" else (1, 0)
            if any(member.kind == "map" for member in members(types[container])):
                types[key] = self.as_key(types[key], node.children[key], (*KEY_KINDS, "double"))
        call = (function.name, *types)
        if call not in self.results:
            self.results[call] = self.result_of_every_mix(function, types)
        if result := self.results[call]:
            for argument in node.children[function.vetted]:
                self.vet(function, argument)
            if function.by_element:
                node.overload = next((overload for overload, _ in self.fitting(function, types)), None)
            return result
        problem = function.refuse(types).problems[0]
        return self.mismatch(node.token, problem.message, problem.help)

    def vet(self, function: Function, argument: Node) -> None:
        """Report a literal, such as a regex or a duration, that the function cannot read."""
        if function.vet and argument.is_text():
            try:
                function.vet(self.frame, argument.value)
            except LimitError as error:
                raise argument.blame(error) from None
            except CelError as error:
                self.add(argument.blame(error).problems[0])

    def result_of_every_mix(self, function: Function, types: list[Type]) -> Type | None:
        """A call must work for each member of a union, except that equality takes a union whole."""
        whole = {"==": 2, "!=": 2, "in": 1}.get(function.name, 0)
        results = []
        for mix in product(*[(each,) if index < whole else members(each) for index, each in enumerate(types)]):
            if (result := self.result_of(function, mix)) is None:
                return None
            results.append(result)
        return union(results)

    def result_of(self, function: Function, types: tuple[Type, ...]) -> Type | None:
        results = [result for _, result in self.fitting(function, types)]
        if not results:
            return None
        is_settled = all(map(_is_known, types)) or results.count(results[0]) == len(results)
        return results[0] if is_settled else DYN

    def fitting(self, function: Function, types: Sequence[Type]) -> Iterator[tuple[Overload, Type]]:
        """The overloads that take these types, each with its result."""
        for overload in function.overloads:
            bound: dict[str, Type] = {}
            if len(overload.parameters) == len(types) and all(
                self.accepts(wanted, found, bound) for wanted, found in zip(overload.parameters, types, strict=True)
            ):
                yield overload, _substitute(overload.result, bound)

    def check_choices(self, node: Node, types: list[Type]) -> None:
        """Report a literal that is compared with an enumerated string, which can never hold it."""
        left, right = node.children
        if node.value != "in":
            pairs = [(types[0], right), (types[1], left)]
        elif right.kind in ("list", "map"):
            pairs = [(types[0], element) for element in right.children[:: 2 if right.kind == "map" else 1]]
        else:
            pairs = [(element, left) for element in types[1].parameters[:1]]
        for enumerated, literal in pairs:
            if enumerated.choices and literal.is_text() and literal.value not in enumerated.choices:
                message = f"the other side is never {brief(literal.value)}"
                help = suggest(literal.value, enumerated.choices)
                self.add(problem_at(literal.token, "impossible-value", message, help))


def unknown_function(node: Node, *, search: bool = True) -> Problem:
    name = node.value.lstrip(".")
    if node.value in _HABITS:
        help = f"write `{_HABITS[node.value]}`"
    elif name in FUNCTIONS or name == "has":
        help = f"write `{name}(x)`"
    elif f".{name}" in FUNCTIONS or name in MACROS:
        help = f"write `x.{name}(...)`"
    else:
        known = [*MACROS, "has", *(each.lstrip(".") for each in FUNCTIONS if each[-1].isalpha() and each != "in")]
        help = suggest(name, known if search else (), "see the list of functions in docs/expressions.md")
    return problem_at(node.token, "unknown-function", f"unknown function `{name}`", help)
