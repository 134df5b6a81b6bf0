"""Finds where a frame of a traceback stopped, in the syntax tree of its file."""

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from types import TracebackType
from typing import Any

from policyloop.checks.errors.common import names

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

SENDING_CALLS = names("post put patch delete commit sendall sendmail send_message publish insert_one insert_many")


def callee(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def place_of(entry: TracebackType) -> tuple[Function, ast.AST] | None:
    """The function in which a frame stopped, and the smallest node that holds the operation."""
    frame = entry.tb_frame
    line, end_line, column, end_column = next(islice(frame.f_code.co_positions(), entry.tb_lasti // 2, None))
    if line is None or end_line is None or column is None or end_column is None:
        return None
    node: ast.AST = _parsed("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    function = None
    start, end = (line, column), (end_line, end_column)
    while inner := next((each for each in _parts(node) if start_of(each) <= start and end <= end_of(each)), None):
        if isinstance(node, Function):
            function = node
        node = inner
    if function is None:
        return None
    return function, node.value if isinstance(node, ast.Await) else node


def _parts(node: ast.AST) -> Iterator[ast.AST]:
    """Its children that have a place in the source. A `with` item, for one, has none, but its own children do."""
    for child in ast.iter_child_nodes(node):
        if hasattr(child, "lineno"):
            yield child
        else:
            yield from _parts(child)


def start_of(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def end_of(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


@lru_cache(maxsize=32)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # the file has changed since it was loaded
        return ast.parse("")
