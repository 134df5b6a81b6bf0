"""How a run ended."""

from collections import Counter
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from functools import partial
from typing import Any, NamedTuple

from policyloop.checks.content import capped
from policyloop.core.decision import ENDINGS, Decision, FailedCall, PendingCall, Status
from policyloop.core.replies import last_words
from policyloop.core.state import Run, State
from policyloop.core.usage import Charge, Price
from policyloop.loop.output import Output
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

    @property
    def cost_usd(self) -> float | None:
        """None if a model has no known price."""
        try:
            pricer: Callable[[], float] | None = vars(self)["_pricer"]
            return pricer() if pricer else None
        except LookupError:
            return None


_NO_USAGE = Usage(0, 0, 0, 0, 0, 0, float)


class SpentBefore(NamedTuple):
    """How much of a run's ledger and of its calls a caller has been told of already."""

    charges: int = 0
    tool_calls: int = 0
    dollars: float | None = 0.0  # of those charges, if they had been priced

    @classmethod
    def of(cls, run: Run) -> "SpentBefore":
        return cls(len(run.ledger), run.tool_calls, run.dollars if run.priced == len(run.ledger) else None)


@dataclass(frozen=True)
class Outcome:
    status: Status
    text: str | None  # None when tripped or paused
    rule: str
    reason: str
    run_id: str
    turns: int
    usage: Usage  # of the whole run, through its pauses and resumes
    messages: list[dict[str, Any]] = field(repr=False)
    decisions: list[Decision] = field(repr=False)
    failed_calls: list[FailedCall] = field(repr=False)
    pending: list[PendingCall] = field(repr=False)
    state: Letter = field(repr=False)  # plain JSON, for `previous=` and `resume`
    dead_letter_id: str | None = None
    dead_letter_error: str | None = None
    output: Any = None  # the answer as the type given in `output=`. None unless the run completed
    shadow_decisions: list[Decision] = field(default_factory=list, repr=False)
    new_usage: Usage = field(default=_NO_USAGE, repr=False)  # the part of `usage` that this call spent: bill this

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


def outcome_of(
    state: State,
    letter: Letter,
    price: Price,
    problem: str | None = None,
    output: Output | None = None,
    before: SpentBefore | None = None,
) -> Outcome:
    """`problem` says why the letter could not be stored, if it could not. With no `before`, nothing is new."""
    run, ending = state.run, state.run.ending
    assert ending is not None
    status = ENDINGS[ending.action]
    text = None if status in ("tripped", "paused") else run.text
    if status == "summarized" and text is None:
        text = _summary(state, ending)
    usage = _usage(run, price, SpentBefore())
    return Outcome(
        status=status,
        text=text,
        rule=ending.rule,
        reason=ending.reason,
        run_id=run.id,
        turns=run.turn,
        usage=usage,
        new_usage=usage if before == SpentBefore() else _usage(run, price, before or SpentBefore.of(run)),
        messages=list(letter["messages"]),
        decisions=state.decisions,
        failed_calls=list(run.failed_calls),
        pending=state.questions if status == "paused" else [],
        state=letter,
        dead_letter_id=letter["id"] if letter["target"] and not problem else None,
        dead_letter_error=problem,
        output=output.read(text) if output and text is not None and status == "completed" else None,
        shadow_decisions=list(run.shadow_decisions),
    )


def _usage(run: Run, price: Price, before: SpentBefore) -> Usage:
    ledger = run.ledger[before.charges :]
    if before.dollars is None:
        dollars, unpriced = 0.0, ledger
    else:
        dollars, unpriced = run.dollars - before.dollars, run.ledger[run.priced :]
    return Usage(
        input_tokens=sum([charge.input for charge in ledger]),
        output_tokens=sum([charge.output for charge in ledger]),
        cache_read_input_tokens=sum([charge.cache_read for charge in ledger]),
        cache_creation_input_tokens=sum([charge.cache_write for charge in ledger]),
        total_tokens=run.total_tokens - sum([charge.tokens for charge in run.ledger[: before.charges]]),
        tool_calls=run.tool_calls - before.tool_calls,
        pricer=partial(_cost, dollars, price, unpriced),  # not a closure, so that it can be pickled
    )


def _cost(dollars: float, price: Price, unpriced: list[Charge]) -> float:
    return dollars + sum(map(price, unpriced))


def _summary(state: State, ending: Decision) -> str:
    """For a run that was stopped, where the model wrote no summary."""
    lines = [f"The task was not finished. {ending.reason}"]
    own = [past for past in state.memory.history[state.run.first_call :] if past.run_id == state.run.id]
    for verb, ok in (("succeeded", True), ("did not succeed", False)):
        counts = Counter(past.tool for past in own if past.ok is ok and not past.outcome_unknown)
        if counts:
            lines.append(f"Calls that {verb}: {', '.join(f'{tool} ({n})' for tool, n in counts.items())}.")
    doubted = dict.fromkeys(past.tool for past in state.memory.unknown_writes)
    if doubted:
        lines.append(f"Calls that may or may not have taken effect: {', '.join(doubted)}.")
    may_be_refused = state.run.corrections or state.run.has_finish_rules
    said = "" if may_be_refused else last_words(state)
    if said:
        lines.append(f"The model last said: {capped(said, 2000)}")
    return "\n".join(lines)
