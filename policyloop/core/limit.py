"""One limit of a budget."""

from typing import Literal

from msgspec import Struct

# Each is a field of `Run`. "turn" counts a run's own turns, and "tree_turns" those of its sub-agents too.
Measure = Literal["turn", "tree_turns", "tool_calls", "total_tokens", "dollars", "seconds", "depth"]

UNITS = {
    "max_turns": "turns",
    "max_tree_turns": "turns",
    "max_tool_calls": "tool calls",
    "max_total_tokens": "tokens",
    "max_cost_usd": "dollars",
    "max_duration": "seconds",
}


class Limit(Struct, frozen=True, array_like=True):
    """The run may go on until its `measure` reaches `amount`. For a sub-agent that is less than the `stated` budget."""

    name: str
    measure: Measure
    amount: float
    stated: float

    @property
    def rule(self) -> str:
        return f"budget.{self.name}"

    @property
    def reason(self) -> str:
        if self.measure == "depth":
            return f"Runs may nest {self.stated:.0f} deep at most."
        return f"The run has used its budget of {self.stated:,.10g} {UNITS[self.name]}."
