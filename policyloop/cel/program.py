"""A compiled expression."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

from policyloop.cel.checker import check
from policyloop.cel.errors import CelError, fault
from policyloop.cel.limits import MAX_STEPS, Frame
from policyloop.cel.parser import parse
from policyloop.cel.planner import Planner
from policyloop.cel.steps import Step
from policyloop.cel.tree import Node, variable_paths
from policyloop.cel.types import DYN, Type
from policyloop.cel.values import TYPE_NAMES, conforms, export, kind_of

_NO_BINDINGS: Mapping[str, Any] = MappingProxyType({})

# The work, in steps, after which a program has earned its fast path. Each evaluation counts for at least 50.
WARM_UP_STEPS = 10_000


def compile(source: str, variables: Mapping[str, Type] | None = None, *, expect: Type | None = None) -> "Program":
    """Compile an expression, or raise a CelError with every problem. Without `variables`, any name is dynamic."""
    if not isinstance(source, str):
        raise fault("syntax-error", f"an expression is text, not {type(source).__name__}", "put it in quotes")
    try:
        tree, frame = parse(source), [MAX_STEPS]
        check(tree, variables, expect, frame)
        return Program(source, tree, frozenset(TYPE_NAMES).difference(variables or ()), expect or DYN, frame)
    except RecursionError:
        raise fault("too-deep", "the expression nests too deeply", "split it into several rules") from None


class Program:
    """An expression that is ready to run. Its meaning never changes, so threads may share it."""

    def __init__(self, source: str, tree: Node, type_names: frozenset[str], expect: Type, frame: Frame) -> None:
        self.source = source
        self.tree, self._type_names, self._expect = tree, type_names, expect
        planner = Planner(type_names, frame)
        self._run = planner.plan(tree, {})
        self._frame: Frame = [MAX_STEPS] + [None] * planner.slots
        self._planner: Planner | None = planner  # until the fast path is made
        self._fast: Step | None = None
        self._work = 0
        # Results of these classes need no conversion and no check.
        self._ready = tuple(cls for cls in (bool, int, float, str) if conforms(cls(), expect) and not expect.choices)
        self.references = tuple(variable_paths(tree, type_names))
        # The keys of the bindings that its functions read, such as `TRUSTED`.
        self.given = frozenset(planner.given)
        reads_nothing = not self.given and not any(variable_paths(tree, frozenset()))
        self.is_constant = self._run in planner.constants or reads_nothing

    def __repr__(self) -> str:
        return f"Program({self.source!r})"

    def evaluate(self, bindings: Mapping[str, Any] = _NO_BINDINGS) -> Any:
        """The expression's value. Nothing but CelError is raised."""
        if self._fast:
            frame = [MAX_STEPS // 2]
            try:
                value = self._fast(bindings, frame)
                return value if type(value) in self._ready else self._finish(frame, value)
            except Exception:  # The steps find the error, or the value in spite of it.
                pass
        elif (planner := self._planner) and self._work >= WARM_UP_STEPS:
            from policyloop.cel import fastpath  # A short process never needs it.

            self._planner = None
            self._fast = fastpath.generate(self.tree, planner)
            return self.evaluate(bindings)
        frame = self._frame.copy()
        try:
            value = self._run(bindings, frame)
            self._work += 50 + MAX_STEPS - frame[0]
            return value if type(value) in self._ready else self._finish(frame, value)
        except Exception as error:
            raise self.tree.blame(error) from error.__cause__ or error

    def _finish(self, frame: Frame, value: object) -> Any:
        result = export(frame, value)
        if not conforms(result, self._expect):
            message = f"expected {self._expect}, found {kind_of(value)}"
            raise fault("type-mismatch", message, f"make it a value of type {self._expect}")
        return result

    def explain(self, bindings: Mapping[str, Any] = _NO_BINDINGS) -> list[tuple[str, object]]:
        """The text and value of each term and variable path that was evaluated, in source order.

        The value of one that failed is its CelError.
        """
        wanted, seen = {*_terms(self.tree), *self.references}, dict[Node, object]()

        def watch(node: Node, step: Step) -> Step:
            def watched(bindings: Any, frame: Frame) -> Any:
                try:
                    seen[node] = step(bindings, frame)
                except CelError as error:
                    seen[node] = error
                    raise
                return seen[node]

            return watched if node in wanted else step

        with suppress(Exception):  # What failed is in `seen`.
            run = Planner(self._type_names, [MAX_STEPS], watch).plan(self.tree, {})
            value = run(bindings, self._frame.copy())
            if not seen:
                seen[self.tree] = value
        explained, frame = dict[str, object](), [MAX_STEPS]
        for node in sorted(seen, key=lambda node: (node.span[0], -node.span[1])):
            text, value = self.source[slice(*node.span)], seen[node]
            try:
                explained[text] = value if isinstance(value, CelError) else export(frame, value)
            except Exception as error:
                explained[text] = node.blame(error)
        return list(explained.items())


def _terms(node: Node) -> Iterator[Node]:
    """The parts that `&&`, `||` and `? :` join."""
    if node.kind in ("logic", "conditional"):
        for child in node.children:
            yield from _terms(child)
    else:
        yield node
