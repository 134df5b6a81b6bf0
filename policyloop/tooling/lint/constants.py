"""The strings in an expression that are known before any run: its literals, and the params that it reads."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from policyloop.cel.tree import Node
from policyloop.policy import Finding
from policyloop.policy.draft import Draft
from policyloop.policy.expressions import Expression


class Text(NamedTuple):
    value: str
    finding: Callable[..., Finding]  # takes a name, a message, a way out and `severity`, and points at the string


class Constants:
    def __init__(self, expression: Expression, draft: Draft) -> None:
        self._expression, self._draft = expression, draft
        self._binders = dict(_binders(expression.program.tree, {}))

    def texts(self, node: Node) -> list[Text]:
        """The known strings that a node can be. A macro's variable can be each item of its list."""
        if node.is_text():
            return [Text(node.value, partial(self._expression.finding, node))]
        if binder := self._binders.get(node):
            return self.items(binder.children[0]) if binder.kind == "macro" else self.texts(binder.children[0])
        value = self._param(node)
        return [self._param_text(value, *node.path)] if isinstance(value, str) else []

    def items(self, node: Node) -> list[Text]:
        """The known strings in a list."""
        if node.kind == "list":
            return [text for child in node.children for text in self.texts(child)]
        if (binder := self._binders.get(node)) and binder.kind == "bind":
            return self.items(binder.children[0])
        values = self._param(node)
        numbered = enumerate(values if isinstance(values, list) else ())
        return [self._param_text(value, *node.path, index) for index, value in numbered if isinstance(value, str)]

    def comparisons(self, node: Node) -> Iterator[tuple[Node, list[Text]]]:
        """Each side of `==` or `!=`, or the left of `in`, with the known strings that it is compared with."""
        if node.kind == "call" and node.value in ("==", "!="):
            left, right = node.children
            yield left, self.texts(right)
            yield right, self.texts(left)
        elif node.kind == "call" and node.value == "in":
            yield node.children[0], self.items(node.children[1])

    def range_of(self, node: Node) -> Node | None:
        """What a macro's variable goes over."""
        binder = self._binders.get(node)
        return binder.children[0] if binder and binder.kind == "macro" else None

    def _param(self, node: Node) -> Any:
        if node.kind != "select" or node.path[:1] != ("params",) or node.unwind()[0] in self._binders:
            return None
        value: Any = self._draft.params
        for name in node.path[1:]:
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def _param_text(self, value: str, *key: str | int) -> Text:
        names = tuple(part for part in key if isinstance(part, str))
        sources = [layer.source for layer in self._draft.layers if names in layer.source.entries]
        place = sources[-1].at(*key) if sources else self._expression.place
        return Text(value, place.finding)


def _binders(node: Node, scope: Mapping[str, Node]) -> Iterator[tuple[Node, Node]]:
    """Each use of a local variable, with the macro or `cel.bind` that names it."""
    if node.kind == "name" and node.value in scope:
        yield node, scope[node.value]
    elif node.kind in ("macro", "bind"):
        source, variable, *bodies = node.children
        yield from _binders(source, scope)
        for body in bodies:
            yield from _binders(body, {**scope, variable.value: node})
    else:
        for child in node.children:
            yield from _binders(child, scope)
