"""Source text to tokens, and the values of literals.

The grammar's own terminals backtrack exponentially on an unclosed string and cannot read quoted field names.
"""

import re
from collections.abc import Iterator

from policyloop.cel.errors import CelError, brief, fault
from policyloop.cel.tree import Span, problem_at
from policyloop.cel.values import UInt

# Each group is named after the grammar's terminal, but for the first and the last two.
_TOKEN = re.compile(
    r"""(?P<space>[\t\n\f\r ]+|//[^\n]*)
    |(?P<STRING_LIT>[bB]?(?:
        [rR](?:"{3}.*?"{3}|'{3}.*?'{3}|"(?!"")[^"\r\n]*+"|'(?!'')[^'\r\n]*+')
        |"{3}(?:\\.|[^\\])*?"{3}|'{3}(?:\\.|[^\\])*?'{3}
        |"(?!"")(?:\\.|[^\\"\r\n])*+"|'(?!'')(?:\\.|[^\\'\r\n])*+'))
    |(?P<FLOAT_LIT>\d*+\.\d+(?:[eE][+-]?\d+)?|\d++[eE][+-]?\d+)
    |(?P<INT_LIT>(?:0[xX][0-9a-fA-F]+|\d+)[uU]?)
    |(?P<IDENT>(?!in\b)[_a-zA-Z]\w*|(?<=\.)(?:in|`[\w./ -]+`))
    |(?P<symbol>in|&&|\|\||[<>=!]=|[-+*/%!<>?:.,()\[\]{}])
    |(?P<stray>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_ESCAPE = re.compile(r"\\([0-3][0-7]{2}|[xX][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
ESCAPES = dict(zip("abfnrtv\\\"'`?", "\a\b\f\n\r\t\v\\\"'`?", strict=True))

# What people type out of habit from other languages.
_HABITS = {
    "=": "compare with `==`",
    "is": "compare with `==`",
    "not": "negate with `!`, as in `!(a in b)`",
    "if": "write `condition ? a : b`",
    "#": "a comment starts with `//`",
    **dict.fromkeys(("&", "and"), "write `&&`"),
    **dict.fromkeys(("|", "or"), "write `||`"),
    **dict.fromkeys("\u2018\u2019\u201c\u201d`", "quote text with \" or '"),
}


def tokens(source: str) -> Iterator[tuple[str, str, int]]:
    """The group, text and offset of each token."""
    for match in _TOKEN.finditer(source):
        if match.lastgroup == "stray":
            raise unexpected(source, match.span())
        if match.lastgroup != "space":
            yield str(match.lastgroup), match[0], match.start()


def unexpected(source: str, span: Span) -> CelError:
    text = source[slice(*span)]
    if text in ('"', "'"):
        return CelError(problem_at(span, "syntax-error", "this string is never closed", f"end it with {text}"))
    previous = "".join(source[: span[0]].lower().split()[-1:])
    help = _HABITS.get(text.lower()) or _HABITS.get(previous) or "look for a missing operator, value or bracket"
    return CelError(problem_at(span, "syntax-error", f"unexpected {brief(text)}", help))


def literal(group: str, text: str) -> object:
    """A literal's value. The checker holds an int to its range, since a minus sign may yet join it."""
    if group == "STRING_LIT":
        return _text(text)
    if group == "FLOAT_LIT":
        return float(text)
    digits = text.lower().removesuffix("u")
    base = 16 if digits.startswith("0x") else 10
    # Thirty digits are out of range already, and Python refuses to read thousands.
    number = int(digits.removeprefix("0x").lstrip("0")[:30] or "0", base)
    return UInt(number) if text[-1] in "uU" else number


def _text(token: str) -> str | bytes:
    quoted = token.lstrip("bBrR")
    prefix = token[: -len(quoted)].lower()
    quotes = 3 if quoted[:3] in ('"""', "'''") else 1
    body, is_bytes = quoted[quotes:-quotes].replace("\r\n", "\n"), "b" in prefix
    if is_bytes:  # One character for each byte, so that escapes work as they do in a string.
        body = body.encode(errors="surrogatepass").decode("latin-1")
    if "r" not in prefix:
        body = _ESCAPE.sub(lambda match: _unescape(match[1], is_bytes), body)
    return body.encode("latin-1") if is_bytes else body


def _unescape(escape: str, is_bytes: bool) -> str:
    if escape in ESCAPES:
        return ESCAPES[escape]
    if len(escape) > 1 and not (is_bytes and escape[0] in "uU"):
        code = int(escape, 8) if escape.isdigit() else int(escape[1:], 16)
        if code < 0xD800 or 0xDFFF < code <= 0x10FFFF:
            return chr(code)
    help = 'double the backslash, or write a raw string such as r"\\d+"'
    raise fault("bad-escape", f"`\\{repr(escape)[1:-1]}` is not a valid escape", help)
