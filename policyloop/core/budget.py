"""What a run has spent, and whether it may spend more. A run started inside a tool is charged to its ancestors too."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from policyloop.core.usage import Charge, Price, charges
from policyloop.policy import Policy
from policyloop.policy.variables import RunFacts

UNITS = {
    "max_turns": "turns",
    "max_tool_calls": "tool calls",
    "max_total_tokens": "tokens",
    "max_cost_usd": "dollars",
    "max_duration": "seconds",
}
_COUNTS = ("turn", "tool_calls", "total_tokens", "context_tokens", "seconds")

Spent = tuple[str, str]  # the limit that was reached, and a sentence about it


class Meter:
    def __init__(self, policy: Policy, price: Price, parent: "Meter | None" = None, seconds: float = math.inf) -> None:
        """`seconds` is the time that the parent's tool call has left."""
        self.facts: RunFacts = RunFacts(cost=self.cost, depth=parent.facts.depth + 1 if parent else 0)
        self.turns = 0
        self.is_abandoned = False
        self.calls_by_tool: dict[str, int] = {}
        self.ledger: list[Charge] = []
        self.grant: dict[str, float] = {}
        self.limits = {name: _or_infinite(getattr(policy.budget, name)) for name in UNITS}
        self.limits["max_duration"] = min(self.limits["max_duration"], seconds)
        self.max_depth: float = min(_or_infinite(policy.budget.max_depth), parent.max_depth if parent else math.inf)
        self.needs_prices: bool = policy.uses_cost or bool(parent and parent.needs_prices)
        self._ancestors: tuple[Meter, ...] = (parent, *parent._ancestors) if parent else ()
        self._lock: threading.RLock = parent._lock if parent else threading.RLock()
        limits_spend = min(self.limits["max_total_tokens"], self.limits["max_cost_usd"]) < math.inf
        self._limits_spend: bool = limits_spend or bool(parent and parent._limits_spend)
        self._price = price
        self._dollars = 0.0
        self._priced = 0  # prices are slow to load, so the ledger is priced only when someone asks
        self._summary_tokens = policy.budget.summary_tokens
        self._summarizes = policy.budget.on_exhausted == "summarize"
        self._last = Charge("")
        self._growth = 0  # of the conversation, in the last turn

    def charge(self, reply: dict[str, Any]) -> None:
        before = self.facts.context_tokens
        made, self.facts.context_tokens = charges(reply)
        self._last = made[0]
        self._growth = self.facts.context_tokens - before if before else 0
        tokens = sum([charge.tokens for charge in made])
        dollars = sum(map(self._price, made)) if self.needs_prices else 0.0
        with self._lock:
            for meter in (self, *self._ancestors):
                if self.needs_prices and meter._priced == len(meter.ledger):
                    meter._dollars += dollars
                    meter._priced += len(made)
                meter.ledger += made
                meter.facts.total_tokens += tokens

    def count_turn(self) -> None:
        self.facts.turn += 1
        with self._lock:
            for meter in (self, *self._ancestors):
                meter.turns += 1

    def count_call(self, tool: str, step: int = 1) -> None:
        self.calls_by_tool[tool] = self.calls_by_tool.get(tool, 0) + step
        with self._lock:
            for meter in (self, *self._ancestors):
                meter.facts.tool_calls += step

    def cost(self) -> float:
        if self._priced < len(self.ledger):
            with self._lock:
                self._dollars = self.cost_later()()
                self._priced = len(self.ledger)
        return self._dollars

    def cost_later(self) -> Callable[[], float]:
        """The cost as it stands, priced on demand. Unlike the meter, it can be copied and pickled."""
        return partial(_cost, self._dollars, self._price, self.ledger[self._priced :])

    def time_left(self) -> float:
        return self.limits["max_duration"] - self.facts.seconds

    def overdrawn(self) -> Spent | None:
        """Time, tokens or dollars that are used up: nothing more may start."""
        if self.time_left() <= 0:
            return self._spent("max_duration")
        if self._ancestors and any(meter.is_abandoned for meter in self._ancestors):
            return "engine.cancelled", "The run that started this one was cancelled."
        for meter, name, left in self._balances() if self._limits_spend else ():
            if left <= 0:
                return meter._spent(name)
        return None

    def blocks_call(self) -> Spent | None:
        for meter in (self, *self._ancestors):
            if meter.facts.tool_calls >= meter.limits["max_tool_calls"]:
                return meter._spent("max_tool_calls")
        return self.overdrawn()

    def blocks_turn(self, new_tokens: int) -> Spent | None:
        """Whether there is room for a request that adds `new_tokens`, and for a summary after it."""
        for meter in (self, *self._ancestors):
            if meter.turns >= meter.limits["max_turns"]:
                return meter._spent("max_turns")
        return self.overdrawn() or (self._lacks_room(new_tokens, turn_first=True) if self._summarizes else None)

    def affords_summary(self, new_tokens: int) -> bool:
        if any(meter.turns >= meter.limits["max_turns"] for meter in self._ancestors):
            return False  # the one request more is the ancestor's own
        return not (self.overdrawn() or self._lacks_room(new_tokens, turn_first=False))

    def _lacks_room(self, new_tokens: int, *, turn_first: bool) -> Spent | None:
        for meter, name, left in self._balances() if self._limits_spend and self.facts.turn else ():
            measure: Price = self._price if name == "max_cost_usd" else lambda charge: charge.tokens
            last, size = self._last, self.facts.context_tokens + new_tokens
            cached = min(last.cache_read + last.cache_write, size)
            turn = measure(Charge(last.model, size - cached, last.output, cached)) if turn_first else 0
            size += max(last.output + new_tokens, self._growth) if turn_first else 0
            # The summary misses the cache. Its output may claim only a tenth of a small budget.
            output = min(measure(Charge(last.model, output=self._summary_tokens)), meter.limits[name] / 10)
            if turn + measure(Charge(last.model, size)) + output > left:
                return meter._spent(name)
        return None

    def _balances(self) -> Iterator[tuple["Meter", str, float]]:
        for meter in (self, *self._ancestors):
            if (limit := meter.limits["max_total_tokens"]) < math.inf:
                yield meter, "max_total_tokens", limit - meter.facts.total_tokens
            if (limit := meter.limits["max_cost_usd"]) < math.inf:
                yield meter, "max_cost_usd", limit - meter.cost()

    def _spent(self, name: str) -> Spent:
        return f"budget.{name}", f"The run has used its budget of {self.limits[name]:,.10g} {UNITS[name]}."

    def no_larger(self, rule: str, before: Mapping[str, float]) -> Spent | None:
        """The limit that stopped a run, if it has not been raised since."""
        name = rule.removeprefix("budget.")
        return self._spent(name) if name != rule and self.limits.get(name, 0) <= before.get(name, -1) else None

    def extend(self, grant: Mapping[str, float]) -> None:
        for name, amount in grant.items():
            self.grant[name] = self.grant.get(name, 0) + amount
            self.limits[name] += amount

    def dump(self) -> dict[str, Any]:
        return {
            **{name: getattr(self.facts, name) for name in _COUNTS},
            "depth": self.facts.depth,
            "limits": {name: limit for name, limit in self.limits.items() if limit < math.inf},
            "turns_charged": self.turns,
            "calls_by_tool": dict(self.calls_by_tool),
            "ledger": [list(charge) for charge in self.ledger],
            "priced": [self._priced, self._dollars],
            "grant": dict(self.grant),
            "growth": self._growth,
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        for name in _COUNTS:
            setattr(self.facts, name, saved[name])
        self.turns = saved["turns_charged"]
        self.calls_by_tool = dict(saved["calls_by_tool"])
        self.ledger = [Charge(*charge) for charge in saved["ledger"]]
        self._priced, self._dollars = saved["priced"]
        self._last = self.ledger[-1] if self.ledger else self._last
        self._growth = saved["growth"]
        self.extend(saved["grant"])


def _cost(dollars: float, price: Price, unpriced: list[Charge]) -> float:
    return dollars + sum(map(price, unpriced))


def _or_infinite(limit: float | None) -> float:
    return math.inf if limit is None else limit
