"""`@tool`: says what a tool is where it is written. It marks the function, and leaves it callable as it was."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any, TypeVar, get_args, overload

from policyloop.policy.variables import Effect

F = TypeVar("F")

MARK = "__policyloop_tool__"
# Where partials, static methods, and the tool objects of the SDK and of frameworks keep their function.
_HOLDERS = ("__func__", "func", "coroutine", "function", "_run", "_arun")


@overload
def tool(fn: F, /, *, effect: Effect | None = None, **keywords: Any) -> F: ...
@overload
def tool(*, effect: Effect | None = None, **keywords: Any) -> Callable[[F], F]: ...
def tool(fn: Any = None, /, *, effect: Effect | None = None, **keywords: Any) -> Any:
    """Declare a tool's `effect`, and any other keyword of `Tool`: `@tool(effect="read")`.

    A policy's table with the tool's exact name beats this effect, and this effect beats a glob.
    """
    check_effect(effect)
    if fn is None:
        return partial(tool, effect=effect, **keywords)
    if inspect.ismethod(fn) or inspect.isbuiltin(fn):  # these take no attributes
        fn = update_wrapper(partial(fn), fn)
    marked = fn.__func__ if isinstance(fn, staticmethod | classmethod) else fn
    if not callable(marked) and not _held(marked):
        raise TypeError(f'tool takes a function and keywords, as in @tool(effect="read", name="find"), not {fn!r}')
    given = keywords if effect is None else {**keywords, "effect": effect}
    if _own_mark(marked) not in (None, given):  # the first declaration would silently change too
        raise ValueError(f"{fn!r} is already declared as a tool: make a second tool of it with Tool(fn, ...)")
    setattr(marked, MARK, given)
    return fn


def check_effect(effect: object) -> None:
    if effect is not None and effect not in get_args(Effect):
        raise ValueError(f'effect must be "read", "idempotent" or "write", not {effect!r}')


def declared(value: object) -> Mapping[str, Any]:
    """The keywords that `@tool` gave a function, or the function inside a tool object."""
    for each in (value, *_held(value), type(value).__call__):
        if isinstance(mark := getattr(each, MARK, None), dict):
            return mark
    return {}


def _held(value: object) -> list[object]:
    if inspect.isroutine(value) and not isinstance(value, partial):  # from Python 3.14 a partial counts as a routine
        return []
    return [inner for name in _HOLDERS if inspect.isroutine(inner := getattr(value, name, None))]


def _own_mark(fn: object) -> object:
    """`functools.wraps` copies a mark to the wrapper, which may then be declared anew."""
    mark = vars(fn).get(MARK)
    return None if mark is getattr(getattr(fn, "__wrapped__", None), MARK, None) else mark
