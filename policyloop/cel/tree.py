"""The syntax tree that the parser makes and the later stages read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from policyloop.cel.errors import CelError, LimitError, Problem
from policyloop.cel.limits import MAX_DEPTH

Span = tuple[int, int]
Kind = Literal[
    "literal",  # value: the value
    "invalid",  # value: a Problem, which the checker reports among its own
    "name",  # value: the name
    "select",  # value: the field; children: the operand. `a["b"]` is one too
    "has",  # as select
    "call",  # value: the function or operator, with a leading dot for a method; children: the arguments
    "list",
    "map",  # children: key, value, key, value...
    "logic",  # value: && or ||; children: every term of the chain
    "conditional",
    "macro",  # value: its name; children: the range, the variable, the bodies
    "bind",  # children: the value, the variable, the body
]


@dataclass(slots=True, eq=False)
class Node:
    kind: Kind
    value: Any
    token: Span  # what an error points at
    span: Span  # the whole subexpression
    children: Sequence["Node"] = ()
    depth: int = field(init=False, default=1)
    overload: Any = field(init=False, default=None)  # of a call, where only the checker can tell which is meant

    def __post_init__(self) -> None:
        if self.children:
            self.depth = 1 + max([child.depth for child in self.children])
            if self.depth > MAX_DEPTH:
                message = f"the expression nests more than {MAX_DEPTH} levels deep"
                raise CelError(problem_at(self.token, "too-deep", message, "split it into several rules"))

    def is_text(self) -> bool:
        return self.kind == "literal" and isinstance(self.value, str)

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def path(self) -> tuple[str, ...]:
        """The names in `a.b.c` or `has(a.b.c)`. Anything else has none."""
        root, selections = self.unwind()
        return tuple(each.value for each in (root, *selections)) if root.kind == "name" else ()

    def unwind(self) -> tuple["Node", list["Node"]]:
        """Split `a.b.c` into `a` and the selections made from it, in order."""
        root, selections = self, list[Node]()
        while root.kind == "select" or (root is self and root.kind == "has"):
            selections.insert(0, root)
            root = root.children[0]
        return root, selections

    def blame(self, error: Exception) -> CelError:
        """Whatever was raised here, as a CelError that has a place in the source."""
        if isinstance(error, RecursionError | MemoryError):
            message = "a value is nested too deeply or is too large to handle"
            return LimitError(problem_at(self.token, "value-too-large", message, "work on a part of the value"))
        if not isinstance(error, CelError):
            # The exception's own text stays out: it is the host's, and may hold anything.
            message = f"reading a value raised {type(error).__name__}"
            return CelError(problem_at(self.token, "bad-value", message, "pass a mapping of plain Python values"))
        start, end = self.token
        return type(error)(*[p if p.length else replace(p, offset=start, length=end - start) for p in error.problems])


def problem_at(span: Span, name: str, message: str, help: str) -> Problem:
    return Problem(name, message, span[0], span[1] - span[0], help)


def variable_paths(node: Node, hidden: frozenset[str]) -> Iterator[Node]:
    """The longest paths that start at a variable, in source order. `hidden` names are not variables."""
    root, _ = node.unwind()
    if root.kind == "name":
        if root.value not in hidden:
            yield node
    elif root.kind in ("macro", "bind"):
        source, variable, *bodies = root.children
        yield from variable_paths(source, hidden)
        for body in bodies:
            yield from variable_paths(body, hidden | {variable.value})
    else:
        for child in root.children:
            yield from variable_paths(child, hidden)
