"""Every operator and function. Each is declared once, for the checker, the evaluator and the manual."""

from policyloop.cel.functions import (  # noqa: F401 - importing a module declares its functions
    addresses,
    conversions,
    lists,
    maths,
    operators,
    paths,
    queries,
    shells,
    strings,
    times,
    trust,
    urls,
)
from policyloop.cel.functions.registry import FUNCTIONS, Function, Overload

__all__ = ["FUNCTIONS", "Function", "Overload"]
