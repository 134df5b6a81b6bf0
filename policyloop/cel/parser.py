"""Tokens to a tree, by cel-python's grammar. Macros are recognised here."""

from collections.abc import Callable
from functools import cache
from typing import Any

from policyloop.cel import lexer
from policyloop.cel.errors import CelError, Problem
from policyloop.cel.functions import FUNCTIONS
from policyloop.cel.limits import MAX_SOURCE_CHARS
from policyloop.cel.tree import Node, Span, problem_at
from policyloop.cel.values import TYPE_NAMES

MACROS = {"all": (2,), "exists": (2,), "exists_one": (2,), "filter": (2,), "map": (2, 3)}  # how many arguments
_NAMESPACES = ("lists.", "math.", "sets.", "strings.")
_KEYWORDS = {"true": True, "false": False, "null": None}
_RESERVED = {
    *("as", "break", "const", "continue", "else", "for", "function", "if", "import"),
    *("let", "loop", "namespace", "package", "return", "var", "void", "while"),
}

Parts = list[Any]  # the tokens and finished nodes that a grammar rule matched


def parse(source: str) -> Node:
    if len(source) > MAX_SOURCE_CHARS:
        message = f"the expression is longer than {MAX_SOURCE_CHARS:,} characters"
        raise CelError(Problem("too-long", message, MAX_SOURCE_CHARS, 1, "pass long lists as variables"))
    return _parser()(source)


@cache
def _parser() -> Callable[[str], Node]:
    # Lark is loaded on first use.
    import lark

    from policyloop.cel.grammar import parser_with

    parser = parser_with(_Builder())

    def run(source: str) -> Node:
        try:
            tree: Node = parser.parse(source)
        except lark.UnexpectedToken as error:
            span = _span(error.token)
            if error.token.type != "$END":
                raise lexer.unexpected(source, span) from None
            span = span[0], min(span[0] + 1, len(source))
            help = "look for a missing value or closing bracket"
            raise CelError(problem_at(span, "syntax-error", "the expression ends too soon", help)) from None
        return tree

    return run


def _span(part: Any) -> Span:
    return part.span if isinstance(part, Node) else (part.start_pos, part.start_pos + len(part))


def _cover(parts: Parts) -> Span:
    return _span(parts[0])[0], _span(parts[-1])[1]


def _inside(span: Span) -> Span:
    return span[0] + 1, max(span[1] - 1, span[0] + 2)


def _arguments(parts: Parts) -> tuple[Node, ...]:
    """The arguments among a rule's parts."""
    return next((part for part in parts if isinstance(part, tuple)), ())


def _is_method(name: str) -> bool:
    return name in MACROS or f".{name}" in FUNCTIONS


def _invalid(token: Span, span: Span, name: str, message: str, help: str) -> Node:
    return Node("invalid", problem_at(token, name, message, help), token, span)


class _Builder:
    """A method for each rule of the grammar. Lark calls them bottom up, so no depth of nesting recurses."""

    def _only(self, parts: Parts) -> Any:
        return parts[0]

    def _pair(self, parts: Parts) -> Parts:
        return parts

    def _separated(self, parts: Parts) -> tuple[Node, ...]:
        return tuple(parts[::2])

    def _logic(self, parts: Parts) -> Any:
        if len(parts) == 1:
            return parts[0]
        left, symbol, right = parts
        terms = left.children if left.kind == "logic" and left.value == symbol else [left]
        terms.append(right)
        if len(terms) > 2 and right.depth < left.depth:  # A chain grows in place, so a long one takes linear time.
            left.span = _cover(parts)
            return left
        return Node("logic", symbol.value, _span(symbol), _cover(parts), terms)

    def _binary(self, parts: Parts) -> Any:
        if len(parts) == 1:
            return parts[0]
        (left, symbol), right = parts
        return Node("call", symbol.value, _span(symbol), _cover([left, right]), (left, right))

    member = primary = unary_not = unary_neg = _only
    relation_lt = relation_le = relation_gt = relation_ge = relation_eq = relation_ne = relation_in = _pair
    addition_add = addition_sub = multiplication_mul = multiplication_div = multiplication_mod = _pair
    exprlist = _separated
    conditionalor = conditionaland = _logic
    relation = addition = multiplication = _binary

    def expr(self, parts: Parts) -> Any:
        if len(parts) == 1:
            return parts[0]
        return Node("conditional", None, _span(parts[1]), _cover(parts), tuple(parts[::2]))

    def unary(self, parts: Parts) -> Any:
        if len(parts) == 1:
            return parts[0]
        (symbol, operand), span = parts, _cover(parts)
        is_bare_int = operand.kind == "literal" and type(operand.value) is int and operand.token == operand.span
        if symbol == "-" and is_bare_int and operand.value > 0:
            return Node("literal", -operand.value, span, span)
        return Node("call", symbol.value, _span(symbol), span, (operand,))

    def paren_expr(self, parts: Parts) -> Any:
        parts[1].span = _cover(parts)
        return parts[1]

    def literal(self, parts: Parts) -> Node:
        token, span = parts[0], _span(parts[0])
        try:
            return Node("literal", lexer.literal(token.type, token.value), span, span)
        except CelError as error:
            problem = error.problems[0]
            return _invalid(span, span, problem.name, problem.message, problem.help)

    def list_lit(self, parts: Parts) -> Node:
        return Node("list", None, _span(parts[0]), _cover(parts), parts[1:-1:2])

    def map_lit(self, parts: Parts) -> Node:
        return Node("map", None, _span(parts[0]), _cover(parts), parts[1:-1:2])

    def ident(self, parts: Parts) -> Node:
        name, span = parts[0].value, _span(parts[0])
        if name in _RESERVED:
            return _invalid(span, span, "reserved-word", f"`{name}` is a reserved word", "choose another name")
        return Node("literal", _KEYWORDS[name], span, span) if name in _KEYWORDS else Node("name", name, span, span)

    def member_dot(self, parts: Parts) -> Node:
        operand, _, token = parts
        name, span = token.strip("`"), _cover(parts)
        if operand.kind == "select" and operand.children[0].kind == "name":
            qualified = f"{operand.children[0].value}.{operand.value}.{name}"
            if qualified in TYPE_NAMES:
                return Node("literal", TYPE_NAMES[qualified], span, span)
        return Node("select", name, _span(token) if name == token else _inside(_span(token)), span, (operand,))

    def member_index(self, parts: Parts) -> Node:
        operand, bracket, index, _ = parts
        if index.is_text():
            return Node("select", index.value, _inside(index.token), _cover(parts), (operand,))
        return Node("call", "[]", _span(bracket), _cover(parts), (operand, index))

    def ident_arg(self, parts: Parts) -> Node:
        name, arguments, token, span = parts[0].value, _arguments(parts), _span(parts[0]), _cover(parts)
        if name != "has":
            return Node("call", name, token, span, arguments)
        if len(arguments) != 1 or arguments[0].kind != "select":
            return _invalid(token, span, "bad-macro", "`has` takes one field", "write `has(a.b)`, or `key in a`")
        return Node("has", arguments[0].value, arguments[0].token, span, arguments[0].children)

    def member_dot_arg(self, parts: Parts) -> Node:
        target, name, arguments, token, span = (
            parts[0],
            parts[2].value,
            _arguments(parts),
            _span(parts[2]),
            _cover(parts),
        )
        qualified = f"{target.value}.{name}" if target.kind == "name" else ""
        names_variable = bool(arguments) and arguments[0].kind == "name"
        if qualified in ("math.least", "math.greatest") and len(arguments) > 2:
            arguments = (Node("list", None, token, _cover(list(arguments)), arguments),)
        if qualified in FUNCTIONS or (qualified.startswith(_NAMESPACES) and not _is_method(name)):
            return Node("call", qualified, token, span, arguments)
        if qualified == "cel.bind":
            if names_variable and len(arguments) == 3:
                return Node("bind", name, token, span, (arguments[1], arguments[0], arguments[2]))
            usage = "cel.bind(x, value, expression)"
        elif name in MACROS:
            if names_variable and len(arguments) in MACROS[name]:
                return Node("macro", name, token, span, (target, *arguments))
            usage = f"items.{name}(x, expression)"
        else:
            return Node("call", f".{name}", token, span, (target, *arguments))
        if arguments and arguments[0].kind == "invalid":
            return arguments[0]
        return _invalid(token, span, "bad-macro", f"`{name}` cannot take these arguments", f"write `{usage}`")

    def member_object(self, parts: Parts) -> Node:
        help = 'write a map, such as {"key": 1}'
        return _invalid(_span(parts[1]), _cover(parts), "syntax-error", "there are no message types", help)

    def dot_ident(self, parts: Parts) -> Node:
        return _invalid(_span(parts[0]), _cover(parts), "syntax-error", "a name cannot start with a dot", "remove it")

    dot_ident_arg = dot_ident
