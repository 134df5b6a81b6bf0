"""The closures that a program is made of. This is the hot path, so the common case of each is written inline."""

from collections.abc import Callable, Sequence
from typing import Any

from policyloop.cel import values
from policyloop.cel.errors import CelError, LimitError, Problem, brief, fault
from policyloop.cel.functions.registry import Function, Shortcut
from policyloop.cel.limits import STEPS_PER_ERROR, Frame, spend, too_costly
from policyloop.cel.tree import Node
from policyloop.cel.values import KEY_KINDS, MISSING, VISIBLE, kind_of, mismatch

Step = Callable[[Any, Frame], Any]  # takes the bindings and the frame


def constant(value: object) -> Step:
    return lambda bindings, frame: value


def failure(problem: Problem) -> Step:
    def step(bindings: Any, frame: Frame) -> Any:
        raise CelError(problem)

    return step


def path(root: Node, start: str | int | Step, selections: Sequence[Node]) -> Step:
    """`a.b.c`, where `start` is a variable's name, a slot of the frame or any other step."""
    segments = [(node.value, node) for node in selections]
    key: Any = start
    is_variable, is_slot = isinstance(start, str), isinstance(start, int)

    def step(bindings: Any, frame: Frame) -> Any:
        node = root
        try:
            value = bindings[key] if is_variable else frame[key] if is_slot else key(bindings, frame)
            for name, node in segments:  # noqa: B007 - the handlers blame the node
                if type(value) is dict:
                    value = value[name]
                elif name in VISIBLE.get(type(value), ()):
                    value = getattr(value, name)
                else:
                    frame[0] -= 4
                    value = values.select(value, name)
        except KeyError:
            unbound = fault("unknown-variable", f"no value was given for `{key}`", "add it to the bindings")
            raise node.blame(unbound if node is root else values.no_such_key(node.value)) from None
        except Exception as error:
            raise node.blame(error) from error
        return value

    return step


def has(node: Node, operand: Step) -> Step:
    name = node.value

    def step(bindings: Any, frame: Frame) -> Any:
        value = operand(bindings, frame)
        try:
            return name in value if type(value) is dict else values.has(value, name)
        except Exception as error:
            raise node.blame(error) from error

    return step


def call(node: Node, function: Function, arguments: Sequence[Step]) -> Step:
    known, resolve = function.by_classes.get, function.resolve

    def unary(bindings: Any, frame: Frame) -> Any:
        a = first(bindings, frame)
        try:
            overload = known((type(a),)) or resolve(frame, a)
            return overload.run(frame, a) if overload.metered else overload.run(a)
        except Exception as error:
            raise node.blame(error) from error

    def binary(bindings: Any, frame: Frame) -> Any:
        a, b = first(bindings, frame), last(bindings, frame)
        try:
            overload = known((type(a), type(b))) or resolve(frame, a, b)
            return overload.run(frame, a, b) if overload.metered else overload.run(a, b)
        except Exception as error:
            raise node.blame(error) from error

    if len(arguments) in (1, 2):
        first, last = arguments[0], arguments[-1]
        return unary if len(arguments) == 1 else binary
    return lambda bindings, frame: _apply(node, function, frame, *[each(bindings, frame) for each in arguments])


def call_with_constant(node: Node, function: Function, first: Step, second: object, shortcut: Shortcut) -> Step:
    classes, run, operand, longest, _ = shortcut

    def on_text(bindings: Any, frame: Frame) -> Any:
        a = first(bindings, frame)
        if type(a) is str and len(a) <= longest:
            return run(a, operand)
        return _apply(node, function, frame, a, second)

    def on_others(bindings: Any, frame: Frame) -> Any:
        a = first(bindings, frame)
        return run(a, operand) if type(a) in classes else _apply(node, function, frame, a, second)

    return on_text if str in classes else on_others


def call_with_given(node: Node, function: Function, arguments: Sequence[Step]) -> Step:
    """A call whose answer depends on the run, as well as on its arguments."""

    def step(bindings: Any, frame: Frame) -> Any:
        values = [each(bindings, frame) for each in arguments]
        try:
            overload = function.by_classes.get(tuple(map(type, values))) or function.resolve(frame, *values)
            return overload.run(frame, *map(bindings.get, function.given), *values)
        except Exception as error:
            raise node.blame(error) from error

    return step


def _apply(node: Node, function: Function, frame: Frame, *arguments: Any) -> Any:
    frame[0] -= 10
    try:
        overload = function.by_classes.get(tuple(map(type, arguments))) or function.resolve(frame, *arguments)
        return overload.run(frame, *arguments) if overload.metered else overload.run(*arguments)
    except Exception as error:
        raise node.blame(error) from error


def make_list(elements: Sequence[Step]) -> Step:
    return lambda bindings, frame: [element(bindings, frame) for element in elements]


def make_map(node: Node, parts: Sequence[Step]) -> Step:
    entries = list(zip(node.children[::2], parts[::2], parts[1::2], strict=True))

    def step(bindings: Any, frame: Frame) -> Any:
        made = {}
        for key_node, key_step, value_step in entries:
            key = key_step(bindings, frame)
            try:
                if kind_of(key) not in KEY_KINDS:
                    raise mismatch("a string, an int or a bool as a key", key)
                if key in made:
                    raise fault("repeated-key", f"the key {brief(key)} is repeated", "remove one")
            except Exception as error:
                raise key_node.blame(error) from error
            made[key] = value_step(bindings, frame)
        return made

    return step


def _wrong_type(node: Node, wanted: str, value: object) -> CelError:
    try:
        return node.blame(mismatch(wanted, value))
    except CelError as error:  # It is no CEL value at all.
        return node.blame(error)


def _put_off(node: Node, frame: Frame, error: CelError, earlier: CelError | None) -> CelError:
    """Hold an error back, in case a later term decides the result without it."""
    frame[0] -= STEPS_PER_ERROR * node.depth
    if isinstance(error, LimitError):
        raise error
    if frame[0] < 0:
        raise node.blame(too_costly())
    return earlier or error


def logic(node: Node, terms: Sequence[Step]) -> Step:
    """`&&` or `||`: a deciding term wins over an error on either side of it."""
    deciding, neutral = node.value == "||", node.value != "||"
    nodes = dict(zip(terms, node.children, strict=True))

    def step(bindings: Any, frame: Frame) -> Any:
        pending = None
        for term in terms:
            try:
                value = term(bindings, frame)
                if value is deciding:
                    return deciding
                if value is not neutral:
                    raise _wrong_type(nodes[term], "a bool", value)
            except CelError as error:
                pending = _put_off(nodes[term], frame, error, pending)
        if pending:
            raise pending
        return neutral

    return step


def conditional(node: Node, condition: Step, if_true: Step, if_false: Step) -> Step:
    def step(bindings: Any, frame: Frame) -> Any:
        value = condition(bindings, frame)
        if value is True:
            return if_true(bindings, frame)
        if value is False:
            return if_false(bindings, frame)
        raise _wrong_type(node.children[0], "a bool", value)

    return step


def bind(slot: int, body: Step) -> Step:
    def step(bindings: Any, frame: Frame) -> Any:
        frame[slot] = MISSING
        return body(bindings, frame)

    return step


def bound_value(slot: int, compute: Step, weight: int) -> Step:
    """A variable of `cel.bind`, computed when it is first read."""

    def step(bindings: Any, frame: Frame) -> Any:
        if frame[slot] is MISSING:
            spend(frame, weight)
            frame[slot] = compute(bindings, frame)
        return frame[slot]

    return step


def _elements(node: Node, value: Any) -> Any:
    try:
        if kind_of(value) not in ("list", "map"):
            raise mismatch("a list or a map", value)
        return iter(value)
    except Exception as error:
        raise node.blame(error) from error


def quantify(node: Node, source: Step, slot: int, weight: int, condition: Step) -> Step:
    """`all` or `exists`, which treat errors as `&&` and `||` do."""
    deciding, neutral, body = node.value == "exists", node.value != "exists", node.children[2]

    def step(bindings: Any, frame: Frame) -> Any:
        elements, pending = source(bindings, frame), None
        for frame[slot] in elements if type(elements) is list else _elements(node, elements):
            frame[0] = left = frame[0] - weight
            if left < 0:
                raise node.blame(too_costly())
            try:
                value = condition(bindings, frame)
                if value is deciding:
                    return deciding
                if value is not neutral:
                    raise _wrong_type(body, "a bool", value)
            except CelError as error:
                pending = _put_off(body, frame, error, pending)
        if pending:
            raise pending
        return neutral

    return step


def collect(node: Node, source: Step, slot: int, weight: int, condition: Step | None, transform: Step | None) -> Step:
    """`filter`, `map` or `exists_one`, which visit every element and fail at the first error."""
    wants_one = node.value == "exists_one"

    def step(bindings: Any, frame: Frame) -> Any:
        elements, kept = source(bindings, frame), []
        for frame[slot] in elements if type(elements) is list else _elements(node, elements):
            frame[0] = left = frame[0] - weight
            if left < 0:
                raise node.blame(too_costly())
            value = condition(bindings, frame) if condition else True
            if value is True:
                kept.append(transform(bindings, frame) if transform else frame[slot])
            elif value is not False:
                raise _wrong_type(node.children[2], "a bool", value)
        return len(kept) == 1 if wants_one else kept

    return step
