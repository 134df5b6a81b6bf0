"""Whether a tool failed on its own input, as in `int(amount)` or `ORDERS[order]`, and not on what came back.

The exception cannot tell: a bad argument and a bad reply raise the same `ValueError`, and a reply may echo the
input. So we read the tool's source. The expression that failed must be made from the tool's arguments, with
nothing in it that a call of unknown effect has returned. Without the source, nothing is shown.
"""

import ast
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from policyloop.checks.errors.common import attribute, names, package_of
from policyloop.checks.errors.origin import FRAMEWORKS, ToolCode
from policyloop.checks.errors.source import SENDING_CALLS, Function, callee, end_of, place_of, start_of

# Packages that read values, and have no effect.
_PARSERS = names(
    "json ast csv re decimal fractions uuid enum datetime _strptime _pydatetime calendar zoneinfo importlib ipaddress"
    " base64 binascii encodings shlex string pathlib tomllib xml collections os argparse pydantic pydantic_core"
    " dateutil pytz pendulum yaml jsonschema email_validator phonenumbers"
)
_PURE_CALLS = names(
    "int float str bool bytes len list tuple set dict sorted sum min max abs round zip enumerate range divmod loads"
    " Decimal Fraction UUID Path ZoneInfo date time datetime timedelta fromisoformat fromtimestamp strptime fromhex"
    " fromstring b64decode safe_load model_validate model_validate_json validate_python validate_json index remove pop"
)
_PURE_METHODS = frozenset([*dir(str), *dir(dict), "decode"])
_ADDING_METHODS = names("update setdefault append extend insert add write")
_COMPREHENSIONS = names("<listcomp> <setcomp> <dictcomp> <genexpr>")
_CALLERS = FRAMEWORKS | {"pydantic", "asyncio", "concurrent", "contextlib", "anyio"}


def is_about_input(exc: BaseException, code: ToolCode, input: Mapping[str, Any]) -> bool:
    is_parse_error = isinstance(exc, ValueError | LookupError | ArithmeticError | TypeError)
    if not is_parse_error and package_of(exc) not in _PARSERS:
        return False
    entries = code.path_to(exc)
    frames = [entry.tb_frame for entry in entries]
    if any(map(_validates_result, frames)):
        return False
    own = [index for index, frame in enumerate(frames) if code.owns(frame)]
    if not own:
        return all(package_of(frame) in _CALLERS for frame in frames) and _rejects_arguments(exc, input)
    beneath = frames[own[-1] + 1 :]
    if not all(package_of(frame) in _PARSERS for frame in beneath):
        return False

    is_passed_input = False  # whether the caller gave this frame nothing but the input
    for index in own:
        is_last = index == own[-1]
        if not is_last and frames[index + 1].f_code.co_name in _COMPREHENSIONS:
            continue  # the next frame is a part of the same function
        if not is_last and package_of(frames[index + 1]) in FRAMEWORKS:
            is_passed_input = False
            continue  # a middleware of the application's, on the way to the tool
        place = place_of(entries[index])
        if place is None or _has_sent(*place):
            return False
        function, failed = place
        flow = _Flow(function, None if is_passed_input else input)
        # Nothing can have come back before a tool's first step. A task or a callback has parameters of its own.
        is_the_tool = len(own) == 1 and all(each.arg in input for each in function.args.args)
        is_first_step = is_the_tool and _is_first_statement(failed, function)
        if not flow.has_no_effects(failed) or not (is_first_step or flow.reads_input(failed)):
            return False
        if is_last and not beneath and isinstance(failed, ast.Call) and not flow.is_pure(failed):
            return False  # compiled code, which may be a client
        is_passed_input = index + 1 in own
    return True


def _validates_result(frame: FrameType) -> bool:
    """pydantic's `validate_call` checks what a function returned in the frame in which it checks the arguments."""
    return frame.f_globals.get("__name__") == "pydantic._internal._validate_call" and "res" in frame.f_locals


def _rejects_arguments(exc: Any, input: Mapping[str, Any]) -> bool:
    """For an error that was raised on the way to the tool, or back from it."""
    if not callable(attribute(exc, "errors")):
        return isinstance(exc, TypeError) and "argument" in str(exc)
    return all(not each["loc"] or each["loc"][0] in input or "argument" in each["type"] for each in exc.errors())


class _Flow:
    """Where a function's variables get their values. With no `input`, every parameter holds a part of it."""

    def __init__(self, function: Function, input: Mapping[str, Any] | None) -> None:
        signature = function.args
        named = {each.arg for each in (*signature.posonlyargs, *signature.args, *signature.kwonlyargs)}
        self._input = named - {"self", "cls"} if input is None else named & input.keys()
        self._input |= {each.arg for each in (signature.vararg, signature.kwarg) if each}
        self._values: dict[str, list[ast.AST]] = {}
        for name, value in _assignments(function):
            self._values.setdefault(name, []).append(value)

    def has_no_effects(self, failed: ast.AST) -> bool:
        """Whether all that went into the expression was worked out by calls that we know."""
        nodes = [node for node in self._sources(failed) if node is not failed]
        if any(isinstance(node, ast.Await | ast.Yield) for node in nodes):
            return False
        return all(self.is_pure(node) for node in nodes if isinstance(node, ast.Call))

    def is_pure(self, call: ast.Call) -> bool:
        if callee(call) in _PURE_CALLS:
            return True
        is_method = isinstance(call.func, ast.Attribute) and call.func.attr in _PURE_METHODS
        return is_method and self.reads_input(call.func)

    def reads_input(self, expression: ast.AST) -> bool:
        return any(isinstance(node, ast.Name) and node.id in self._input for node in self._sources(expression))

    def _sources(self, expression: ast.AST) -> Iterator[ast.AST]:
        """The expression's nodes, and those of every value that its variables are given."""
        pending, followed = [expression], set()
        while pending:
            for node in ast.walk(pending.pop()):
                yield node
                if isinstance(node, ast.Name) and node.id not in followed:
                    followed.add(node.id)
                    pending += self._values.get(node.id, ())


def _assignments(function: Function) -> Iterator[tuple[str, ast.AST]]:
    """Each variable with each value that it is given. `a[b] = c` and `a.append(c)` count as giving `c` to `a`."""
    for node in ast.walk(function):
        targets: list[ast.AST]
        match node:
            case ast.Assign(value=value):
                targets = [*node.targets]
            case ast.AnnAssign(value=ast.expr() as value) | ast.AugAssign(value=value) | ast.NamedExpr(value=value):
                targets = [node.target]
            case ast.For(iter=value) | ast.AsyncFor(iter=value) | ast.comprehension(iter=value):
                targets = [node.target]
            case ast.withitem(context_expr=value, optional_vars=ast.expr() as variable):
                targets = [variable]
            case ast.Call(func=ast.Attribute(value=holder, attr=method)) if method in _ADDING_METHODS:
                targets, value = [holder], ast.Tuple([*node.args, *(each.value for each in node.keywords)])
            case ast.Match(subject=value):
                targets = [each for case in node.cases for each in ast.walk(case.pattern)]
            case _:
                continue
        for target in targets:
            yield from ((name, value) for name in _bound_names(target))


def _bound_names(target: ast.AST) -> list[str]:
    match target:
        case ast.Name(id=name) | ast.MatchAs(name=str() as name):
            return [name]
        case ast.Tuple() | ast.List():
            return [name for each in target.elts for name in _bound_names(each)]
        case ast.Subscript() | ast.Attribute() | ast.Starred():
            return _bound_names(target.value)
    return []


def _is_first_statement(failed: ast.AST, function: Function) -> bool:
    if isinstance(function, ast.Lambda):
        return function.body is failed
    statements = function.body[1:] if ast.get_docstring(function) else function.body
    return getattr(statements[0], "value", None) is failed


def _has_sent(function: Function, failed: Any) -> bool:
    """Then even a failure on the input comes too late."""
    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call) and callee(node) in SENDING_CALLS)
    return any(end_of(call) <= start_of(failed) for call in calls)
