"""Bash's words: quotes, escapes, expansions and substitutions."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from policyloop.cel.errors import CelError, brief, fault

MAX_DEPTH = 50
MAX_PIECES = 100_000
CHARS_PER_PIECE = 50

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*+(?:#[^\n]*+)?")
_PLAIN_WORD = re.compile(r"""[^ \t\n|&;()<>'"\\$`*?\[{]++(?![(<>'"\\$`*?\[{])""")
_UNQUOTED = re.compile(r"""[^ \t\n|&;()<>'"\\$`]+""")
_QUOTED = re.compile(r"""[^"\\$`]+""")
_ENCLOSED = re.compile(r"""[^(){}<>'"\\$`]+""")
_VARIABLE = re.compile(r"\$(?:[A-Za-z_][A-Za-z0-9_]*|[0-9@*#?$!-])")
_UNTIL = {"'": r"(?s)'([^']*+)'", "$'": r"(?s)\$'((?:[^'\\]|\\.)*+)'", "`": r"(?s)`((?:[^`\\]|\\.)*+)`"}
_ESCAPES = dict(zip("abeEfnrtv\\'\"?", "\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))


class Word(NamedTuple):
    text: str  # with quotes removed, and expansions as they were written
    head: str  # the text before its first expansion
    tail: str  # the text after its last
    is_literal: bool = True  # it has no expansion
    splits: bool = False  # it may become any number of words


def literal(text: str) -> Word:
    return Word(text, text, text)


def uncertain(why: str) -> CelError:
    return fault("bad-shell", f"cannot tell what the command runs: {why}", "write out each command plainly")


class Reading:
    """What all the stages share while one text is read: its limits, and the values that it gives to variables."""

    def __init__(self) -> None:
        self.pieces = 0
        self.depth = 0
        self.values: dict[str, list[str]] = {}

    def count(self, pieces: int = 1) -> None:
        self.pieces += pieces
        if self.pieces > MAX_PIECES:
            self.pieces = MAX_PIECES  # The rest is never done, so it is not paid for.
            raise fault("too-long", "the command is too long to read", "split it, or put it in a script file")

    @contextmanager
    def deeper(self) -> Iterator[None]:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise fault("too-deep", f"the command nests more than {MAX_DEPTH} levels deep", "split it")
        yield
        self.depth -= 1

    def assign(self, name: str, value: str) -> None:
        self.values.setdefault(name, []).append(value)


class _Pieces:
    """A word while it is read."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.expansions: list[int] = []  # indexes of parts
        self.unquoted: list[int] = []
        self.splits = False

    def add_unquoted(self, text: str) -> None:
        self.unquoted.append(len(self.parts))
        self.parts.append(text)

    def add_expansion(self, text: str, *, splits: bool) -> None:
        self.expansions.append(len(self.parts))
        self.parts.append(text)
        self.splits |= splits

    def word(self) -> Word:
        text = "".join(self.parts)
        head = tail = text
        if self.expansions:
            head, tail = "".join(self.parts[: self.expansions[0]]), "".join(self.parts[self.expansions[-1] + 1 :])
        if _is_pattern("".join([self.parts[index] for index in self.unquoted])):
            return Word(text, re.split(r"[*?\[{]", head, maxsplit=1)[0], "", False, True)
        return Word(text, head, tail, not self.expansions, self.splits)

    def hides_subscript(self) -> bool:
        """Arithmetic and some builtins run the substitution in a quoted `a[$(...)]`."""
        expansions = set(self.expansions)
        text = "".join([part for index, part in enumerate(self.parts) if index not in expansions])
        return re.search(r"\w\[[^][]*(\$\(|`)", text) is not None


def _is_pattern(unquoted: str) -> bool:
    """Whether bash would expand it as a glob or as braces."""
    if "*" in unquoted or "?" in unquoted or "]" in unquoted.partition("[")[2]:
        return True
    braced = unquoted.partition("{")[2].rpartition("}")[0]
    return "," in braced or ".." in braced


def _unescape(match: re.Match[str]) -> str:
    escape = match[1]
    if escape in _ESCAPES:
        return _ESCAPES[escape]
    if len(escape) == 1 and escape not in "c01234567":
        return match[0]
    code = 0 if escape == "c" else int(escape, 8) if escape.isdigit() else int(escape[1:], 16)
    if not 0 < code < 128:  # It ends the string, or depends on the locale.
        raise uncertain(f"it has the escape {brief(match[0])}")
    return chr(code)


class WordReader(ABC):
    """Reads a text from left to right. Every method starts at `at`, and leaves it after what it has read."""

    def __init__(self, text: str, reading: Reading) -> None:
        self.text, self.reading = text, reading
        self.at = 0

    @abstractmethod
    def substitution(self) -> None:
        """Read commands, up to and including a closing parenthesis."""

    @abstractmethod
    def script(self, text: str) -> None:
        """Read the commands of another text."""

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self.text, self.at)
        if match:
            self.at = match.end()
        return match

    def accept(self, symbol: str) -> bool:
        found = self.text.startswith(symbol, self.at)
        if found:
            self.at += len(symbol)
        return found

    def peek(self, length: int = 1) -> str:
        return self.text[self.at : self.at + length]

    def skip_blanks(self) -> None:
        """Pass over spaces, and a comment after them."""
        self.take(_BLANKS)

    def unexpected(self) -> CelError:
        rest = self.peek(30).partition("\n")[0] or self.peek()
        return uncertain(f"bash does not expect {brief(rest)}" if rest else "it ends too soon")

    def word(self, *, is_regex: bool = False) -> Word:
        self.reading.count()
        if not is_regex and (plain := self.take(_PLAIN_WORD)):
            return literal(plain[0])
        start, pieces = self.at, _Pieces()
        while self._piece(pieces, start, is_regex):
            self.reading.count()
        if self.at == start:
            raise self.unexpected()
        word = pieces.word()
        if "[" in word.text and pieces.hides_subscript():
            raise uncertain(f"{brief(word.text)} may be run as arithmetic")
        return word

    def _piece(self, pieces: _Pieces, word_start: int, is_regex: bool) -> bool:
        """Read the next piece of a word, if it has one."""
        start, char = self.at, self.peek()
        if unquoted := self.take(_UNQUOTED):
            pieces.add_unquoted(unquoted[0])
        elif char == "'":
            pieces.parts.append(self._until("'"))
        elif self.accept('"') or self.accept('$"'):
            self._quoted(pieces, '"')
        elif self.peek(2) == "$'":
            pieces.parts.append(self._escaped_string())
        elif char in ("$", "`"):
            self._expansion(pieces, "")
        elif self.accept("\\\n"):
            if self.peek() not in " \t\n":
                raise uncertain("a backslash joins two lines in the middle of a word")
        elif self.accept("\\"):
            if not self.peek():
                raise self.unexpected()
            pieces.parts.append(self.peek())
            self.at += 1
        elif self.accept("<(") or self.accept(">("):
            self.substitution()
            pieces.add_expansion(self.text[start : self.at], splits=False)
        elif is_regex and self.accept("|"):
            pieces.parts.append("|")
        elif char == "(" and (is_regex or self.text.endswith(tuple("?*+@!"), word_start, start)):
            self.at += 1
            self.enclosed("(", ")")
            pieces.add_expansion(self.text[start : self.at], splits=True)
        else:
            return False
        return True

    def _until(self, opening: str) -> str:
        """The text between a pair of quotes."""
        if match := self.take(re.compile(_UNTIL[opening])):
            return match[1]
        raise uncertain(f"a {opening[-1]} is never closed")

    def _escaped_string(self) -> str:
        text = self._until("$'")
        self.reading.count(text.count("\\"))
        return re.sub(r"(?s)\\([0-7]{1,3}|x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{1,4}|U[0-9a-fA-F]{1,8}|.)", _unescape, text)

    def document(self) -> Word:
        """Read the whole text as the body of a here-document."""
        pieces = _Pieces()
        self._quoted(pieces, "")
        return pieces.word()

    def _quoted(self, pieces: _Pieces, quote: str) -> None:
        """Read up to and including the closing quote or, with none, to the end."""
        while (char := self.peek()) != quote:
            self.reading.count()
            if plain := self.take(_QUOTED):
                pieces.parts.append(plain[0])
            elif char in ("$", "`"):
                self._expansion(pieces, quote or "document")
            elif not char:
                raise uncertain('a " is never closed')
            elif char == "\\" and self.peek(2)[1:] in ("$", "`", "\\", "\n", quote or "\\"):
                pieces.parts.append(self.peek(2)[1:].strip("\n"))
                self.at += 2
            else:
                pieces.parts.append(char)
                self.at += 1
        self.at += len(quote)

    def _expansion(self, pieces: _Pieces, within: str) -> None:
        """Read what starts with `$` or a backtick. `within` is the quoting around it, if any."""
        start = self.at
        if self.peek() == "`":
            # Inside backticks, a backslash quotes only these characters, and it joins lines.
            escaped = r'\\(?:([$`\\"])|\n)' if within == '"' else r"\\(?:([$`\\])|\n)"
            self.script(re.sub(escaped, r"\1", self._until("`")))
        elif self.accept("$(("):
            self.arithmetic()
        elif self.accept("$("):
            self.substitution()
        elif self.accept("${"):
            self.enclosed("", "}")
            # `${ a; }` is a substitution from bash 5.3 on, and `${a@P}` runs those in the value of `a`.
            if self.text[start + 2] in " \t\n|(" or self.text.endswith("@P}", start, self.at):
                raise uncertain(f"it has {brief(self.text[start : self.at])}")
        elif self.peek(2) == "$[":
            raise self.unexpected()
        elif not self.take(_VARIABLE):
            self.at += 1
            pieces.parts.append("$")
            return
        written = self.text[start : self.at]
        is_list = "@" in written and written.startswith(("$@", "${"))
        pieces.add_expansion(written, splits=is_list or not within)

    def arithmetic(self) -> None:
        """Read up to and including the `))`."""
        self.enclosed("(", ")")
        if not self.accept(")"):
            raise uncertain("`((` may start arithmetic or two subshells")

    def enclosed(self, opening: str, closing: str) -> None:
        """Read an expression or a pattern for its substitutions, up to and including the bracket that ends it."""
        start = self.at
        with self.reading.deeper():
            while not self.accept(closing):
                self.reading.count()
                char, pair = self.peek(), self.peek(2)
                if not char or pair in ("\\`", "\\\n") or self.peek(3) == "\\$(":
                    raise self.unexpected()
                if pair in ("<(", ">("):  # A substitution in a pattern, and a comparison in arithmetic.
                    raise self.unexpected()
                if char == "'" or pair == "$'":
                    quoted = self._until("'") if char == "'" else self._escaped_string()
                    # Single quotes protect what is in them only in some places.
                    if "$(" in quoted or "`" in quoted or "}" in quoted:
                        raise uncertain(f"{brief(quoted)} may be expanded in spite of its quotes")
                elif char in ("$", "`"):
                    self._expansion(_Pieces(), "")
                elif self.accept('"'):
                    self._quoted(_Pieces(), '"')
                elif char == opening:
                    self.at += 1
                    self.enclosed(opening, closing)
                elif not self.take(_ENCLOSED):
                    self.at += len(pair) if char == "\\" else 1
        written = self.text[start : self.at]
        if "`" in written and '\\"' in written:  # Whether it is an escape depends on all the quotes around it.
            raise uncertain(f"it has {brief(written)}")
