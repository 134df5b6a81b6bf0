"""`shell` and `isShell`. The reader is in `cel.shell`."""

from functools import lru_cache

from policyloop.cel.errors import CelError, Problem, fault
from policyloop.cel.functions.registry import A, declare, succeeds
from policyloop.cel.limits import Frame, spend
from policyloop.cel.shell.facts import Command
from policyloop.cel.types import BOOL, STRING, list_of, type_of

MAX_SHELL_CHARS = 1_000_000
_STEPS_PER_PIECE = 10


@lru_cache(maxsize=16)  # Several rules read the same command.
def _read(text: str) -> tuple[list[Command] | Problem, int]:
    """The commands or the problem, and the work that it took."""
    from policyloop.cel.shell import commands, words

    reading = words.Reading()
    try:
        return commands.read(text, reading), reading.pieces
    except CelError as error:
        return error.problems[0], reading.pieces


def _shell(frame: Frame, text: str) -> list[Command]:
    if len(text) > MAX_SHELL_CHARS:
        raise fault("too-long", f"the command is longer than {MAX_SHELL_CHARS:,} characters", "split it")
    found, pieces = _read(text)
    spend(frame, 20 + pieces * _STEPS_PER_PIECE)
    if isinstance(found, Problem):
        raise CelError(found)
    return found


_DOC = "Every [command](#shell-commands) that bash could run for the text."
declare("shell", (STRING,), list_of(type_of(Command)), _shell, metered=True, doc=_DOC)
declare("isShell", (A,), BOOL, succeeds(_shell), metered=True, doc="It is text that `shell` can read for certain.")
