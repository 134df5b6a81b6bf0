"""How a run ended."""

from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from typing import Any

from policyloop.core.budget import Meter
from policyloop.core.decision import Decision, FailedCall, PendingCall, Status
from policyloop.store import Letter


@dataclass(frozen=True)
class Usage:
    """What a run spent, with its summary and the runs that its tools started."""

    input_tokens: int
    output_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    total_tokens: int
    tool_calls: int
    pricer: InitVar[Callable[[], float] | None] = None  # not a field, so that serializers pass it by

    def __post_init__(self, pricer: Callable[[], float] | None) -> None:
        vars(self)["_pricer"] = pricer

    @classmethod
    def of(cls, meter: Meter) -> "Usage":
        buckets = ("input", "output", "cache_read", "cache_write")
        read, written, hits, misses = (sum([getattr(each, name) for each in meter.ledger]) for name in buckets)
        return cls(read, written, hits, misses, meter.facts.total_tokens, meter.facts.tool_calls, meter.cost_later())

    @property
    def cost_usd(self) -> float | None:
        """None if a model has no known price."""
        try:
            pricer: Callable[[], float] | None = vars(self)["_pricer"]
            return pricer() if pricer else None
        except LookupError:
            return None


@dataclass(frozen=True)
class Outcome:
    status: Status
    text: str | None  # None when tripped or paused
    rule: str
    reason: str
    run_id: str
    turns: int
    usage: Usage
    messages: list[dict[str, Any]] = field(repr=False)
    decisions: list[Decision] = field(repr=False)
    failed_calls: list[FailedCall] = field(repr=False)
    pending: list[PendingCall] = field(repr=False)
    state: Letter = field(repr=False)  # plain JSON, for `previous=` and `resume`
    dead_letter_id: str | None = None
    dead_letter_error: str | None = None

    @property
    def dead_letter(self) -> Letter | None:
        """The letter, whether or not anything could take it."""
        return self.state if self.state["target"] else None

    def raise_for_status(self) -> "Outcome":
        if self.status != "completed":
            raise RunFailed(self)
        return self


class RunFailed(Exception):
    """From `Outcome.raise_for_status()`."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        return f"the run is {self.outcome.status} ({self.outcome.rule}): {self.outcome.reason}"
