"""A mistake with its place in a file, and how it is shown."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning"]

_WIDTH = 160
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)(?!\$\{)([^\s/]+)(?=@)")


@dataclass(frozen=True, slots=True)
class Finding:
    """`line` and `column` count characters from 1; `text` is the source line, and `length` stays within it."""

    name: str
    message: str
    file: str
    line: int = 1
    column: int = 1
    length: int = 1
    key: str = ""
    help: str = ""
    text: str = ""
    severity: Severity = "error"

    @property
    def end_column(self) -> int:
        return self.column + self.length

    @property
    def summary(self) -> str:
        return f"{self.key}: {self.message}" if self.key else self.message

    def concise(self) -> str:
        return _visible(f"{self.file}:{self.line}:{self.column}: {self.severity}[{self.name}] {self.summary}")

    def render(self) -> str:
        """The finding with its source line, carets and way out."""
        lines, gutter = [self.concise()], " " * len(str(self.line))
        if self.text:
            first = max(0, self.column - 1 - _WIDTH // 2) if len(self.text) > _WIDTH else 0
            shown = _visible(_hide_password(self.text)[first : first + _WIDTH])
            start = self.column - 1 - first
            carets = "^" * max(1, _cells(shown[start : start + self.length]))
            lines += [f" {self.line} | {shown}", f" {gutter} | {' ' * _cells(shown[:start])}{carets}"]
        if self.help:
            lines.append(f" {gutter} = help: {_visible(self.help)}")
        return "\n".join(lines)


class PolicyError(ValueError):
    """A policy, or the context given for one, is wrong. `findings` holds each mistake that has a place in a file."""

    def __init__(self, problem: str | Sequence[Finding]) -> None:
        super().__init__(problem)
        self.findings = () if isinstance(problem, str) else tuple(problem)

    def __str__(self) -> str:
        return "\n\n".join(finding.render() for finding in self.findings) or super().__str__()


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Sort by place, and say each thing once."""
    return sorted(dict.fromkeys(findings), key=lambda finding: (finding.file, finding.line, finding.column))


def _hide_password(text: str) -> str:
    return _URL_PASSWORD.sub(lambda match: match[1] + "*" * len(match[2]), text)


def _visible(text: str) -> str:
    """One character for each, so that carets stay aligned, and none that a terminal would obey."""
    return "".join(char if char.isprintable() else " " if char.isspace() else "\ufffd" for char in text)


def _cells(text: str) -> int:
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
