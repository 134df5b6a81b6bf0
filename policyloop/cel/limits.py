"""The limits on an expression, and the meter that holds an evaluation to them."""

from typing import Any

from policyloop.cel.errors import LimitError, Problem

MAX_SOURCE_CHARS = 50_000
MAX_DEPTH = 100
MAX_PROBLEMS = 100
MAX_STEPS = 5_000_000
MAX_VALUE_BYTES = 100_000_000

# A step is about one operator's work. These rates put other work on the same scale.
CHARS_COMPARED_PER_STEP = 512
CHARS_SCANNED_PER_STEP = 64
BYTES_BUILT_PER_STEP = 32
STEPS_PER_ERROR = 100
STEPS_PER_CPU_SECOND = 7_000_000

# One evaluation's own state: the steps left, then a slot for each macro variable. A list is the cheapest to make.
Frame = list[Any]


def too_costly() -> LimitError:
    message = f"the expression takes more than {MAX_STEPS:,} steps"
    return LimitError(Problem("too-costly", message, help="nest fewer comprehensions, or filter the list first"))


def spend(frame: Frame, steps: int) -> None:
    frame[0] -= steps
    if frame[0] < 0:
        raise too_costly()


def reserve(frame: Frame, size: int) -> None:
    """Pay for a value of `size` bytes before it is built."""
    if size > MAX_VALUE_BYTES:
        message = f"the expression builds a value of more than {MAX_VALUE_BYTES:,} bytes"
        raise LimitError(Problem("value-too-large", message, help="work on a part of the value"))
    spend(frame, 4 + size // BYTES_BUILT_PER_STEP)
