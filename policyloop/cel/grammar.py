"""cel-python's grammar as a Lark parser. Importing celpy itself would be slow, and would raise the recursion limit."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import lark

from policyloop.cel import lexer

_TRAILING_COMMAS = """
%override list_lit: "[" (expr ",")* [expr] "]"
%override map_lit: "{" (expr ":" expr ",")* [expr ":" expr] "}"
"""


class _Lexer(lark.lexer.Lexer):
    def __init__(self, configuration: Any) -> None:
        self.symbols = {terminal.pattern.value: terminal.name for terminal in configuration.terminals}

    def lex(self, source: str) -> Iterator[lark.Token]:  # type: ignore[override]
        for group, text, offset in lexer.tokens(source):
            yield lark.Token(self.symbols[text] if group == "symbol" else group, text, offset)


def parser_with(transformer: object) -> Any:
    package: Any = find_spec("celpy")
    grammar = Path(package.origin).with_name("cel.lark").read_text(encoding="utf-8") + _TRAILING_COMMAS
    options = {"lexer": _Lexer, "transformer": transformer, "keep_all_tokens": True, "maybe_placeholders": False}
    return lark.Lark(grammar, parser="lalr", start="expr", cache=_table_file() or False, **options)


def _table_file() -> str | None:
    """Where the parse table is kept, since it is slow to work out. It is a pickle, so nobody else may write there."""
    folder = Path(os.environ.get("POLICYLOOP_CACHE_DIR", ""))
    with suppress(OSError):
        if folder.is_absolute():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            found = folder.stat()
            if os.name != "posix" or (found.st_uid == os.geteuid() and not found.st_mode & 0o022):
                return str(folder / f"cel-{sys.implementation.cache_tag}-lark-{lark.__version__}.pickle")
    return None
