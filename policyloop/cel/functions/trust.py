"""`trusted`, which asks the run where a value came from."""

from collections.abc import Callable
from typing import Any

from policyloop.cel.errors import fault
from policyloop.cel.functions.registry import FUNCTIONS, declare
from policyloop.cel.limits import Frame, spend
from policyloop.cel.types import BOOL, DOUBLE, INT, STRING, UINT, list_of, union
from policyloop.cel.values import export, kind_of, mismatch

# The key of the bindings under which a run gives its test: a function from one str, int or float to a bool.
TRUSTED = "trusted"

_VALUES = (STRING, INT, UINT, DOUBLE)
_KINDS = [each.kind for each in _VALUES]


def _trusted(frame: Frame, test: Callable[[Any], bool] | None, value: Any) -> bool:
    if test is None:
        raise fault("no-run", "`trusted` has no chat to look in", "use it in a rule of a run")
    items = value if kind_of(value) == "list" else [value]
    spend(frame, 20 * len(items))
    for item in items:
        if kind_of(item) not in _KINDS:
            raise mismatch("a string or a number", item)
    return all(test(export(frame, item)) for item in items)


_DOC = "The value, or each item of a list, stands whole in the system prompt, a user's message or an unlabelled read."
for _value in (*_VALUES, list_of(union(_VALUES))):
    declare("trusted", (_value,), BOOL, _trusted, metered=True, doc=_DOC)
FUNCTIONS["trusted"].given = (TRUSTED,)
