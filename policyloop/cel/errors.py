"""The one exception that expressions raise."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Problem:
    """One fault. `offset` and `length` count characters of the source; `help` is a way out."""

    name: str
    message: str
    offset: int = 0
    length: int = 0
    help: str = ""

    def __str__(self) -> str:
        return f"{self.message} ({self.help})" if self.help else self.message


class CelError(Exception):
    """An expression could not be compiled or evaluated."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        return "; ".join(map(str, self.problems))


class LimitError(CelError):
    """An evaluation went past a cap. Unlike other errors, `&&` and `||` never absorb it."""


def fault(name: str, message: str, help: str = "") -> CelError:
    """An error whose place in the source is filled in by whoever knows it."""
    return CelError(Problem(name, message, help=help))


def brief(value: object) -> str:
    """A value as messages quote it: escaped, and never long."""
    if isinstance(value, str | bytes):
        return repr(value[:60]) + ("..." if len(value) > 60 else "")
    return "a huge number" if isinstance(value, int) and value.bit_length() > 128 else repr(value)
