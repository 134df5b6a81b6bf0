"""Every operator and function. Each is declared once, for both the checker and the evaluator."""

from policyloop.cel.functions import conversions, operators, strings, times
from policyloop.cel.functions.registry import FUNCTIONS, Function, Overload

__all__ = ["FUNCTIONS", "Function", "Overload", "conversions", "operators", "strings", "times"]
