"""Tries a policy's rules on one event, and collects the changes that come of it."""

import re
import zlib
from collections.abc import Iterable
from copy import copy
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from policyloop.cel import TRUSTED, CelError, Program
from policyloop.checks.content import Json, capped, sendable
from policyloop.core.call import Call
from policyloop.core.changes import Change, Decided, End, Hold, Note, Shadowed
from policyloop.core.decision import ENDINGS, Action, Decision
from policyloop.core.memory import Past
from policyloop.core.setup import Bindings, Setup
from policyloop.core.state import State
from policyloop.core.trust import is_trusted
from policyloop.policy import RetryClass, Rule, Template
from policyloop.policy.variables import CallFacts, ErrorFacts, Repeats, RunFacts, ToolFacts

STOPS = ("trip", "summarize")
_MAX_ERROR_CHARS = 2000  # in a decision; the model's copy has the tool's own cap
_QUOTED = re.compile(r"""(?<!\w)b?(?:'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)")|(\d[\d.e+]{3,})""")


class Match(NamedTuple):
    """A rule that takes effect. If that is because its condition could not be evaluated, `failure` says why."""

    rule: Rule
    failure: str = ""

    @property
    def reason(self) -> str:
        return self.failure or self.rule.reason or f"The rule {self.rule.id} matched."


class Backoff(NamedTuple):
    retry: RetryClass
    wait: float


class Evaluation:
    """One call of `decide`. It reads the state and never changes it."""

    __slots__ = ("at", "changes", "ending", "known", "matched", "policy", "run", "seconds", "setup", "state", "turn")

    def __init__(self, setup: Setup, state: State, at: float) -> None:
        self.setup = setup
        self.policy = setup.policy
        self.state = state
        self.run = state.run
        self.at = at
        self.seconds = state.seconds_at(at)
        self.turn = state.run.turn
        self.ending = state.run.ending  # as it will be once the changes so far are applied
        self.changes: list[Change] = []
        self.matched: dict[str, str] = {}  # see `Matched`
        self.known: dict[str, str] | None = None  # the same from a trace, in place of a result that it lacks

    def add(self, change: Change) -> None:
        self.changes.append(change)

    # What expressions see.

    def about_run(self, beside: Call | None = None) -> Bindings:
        run, memory, policy = self.run, self.state.memory, self.policy
        history: list[Any] = self._history(beside) if policy.reads_history else memory.history
        facts = RunFacts(
            self.turn,
            run.tool_calls,
            run.total_tokens,
            run.context_tokens,
            run.depth,
            history,
            self.seconds,
            run.dollars,
            memory.labels,
        )
        bindings = {"run": facts, "context": run.context, "params": policy.params}
        if policy.reads_more:
            facts.prompt = self.state.prompt
            bindings.update(self.setup.places, now=datetime.fromtimestamp(self.at, UTC))
            bindings[TRUSTED] = partial(is_trusted, self.state)
        return bindings

    def _history(self, beside: Call | None) -> list[Past]:
        history = self.state.memory.history
        if beside:
            under_way = [call for call in self.state.calls.values() if call.is_due and not call.is_settled]
            others = [call.past_so_far(self.at) for call in under_way if call.id != beside.id]
            history = [*history, *others] if others else history
        if self.policy.reads_ages:
            return [replace(past, seconds_ago=round(self.at - past.at, 6)) for past in history]
        return history

    def about_call(self, call: Call, *, beside: bool = False, **more: Any) -> Bindings:
        """With `beside`, the calls that are under way are in `run.history`, as calls that have not succeeded yet."""
        bindings = self.about_run(call if beside else None)
        bindings["tool"] = ToolFacts(call.tool, call.effect)
        bindings["call"] = CallFacts(call.id, call.input, call.attempt, call.fingerprint, call.prior_failures)
        bindings.update(more)
        return bindings

    # Decisions.

    def decide(
        self,
        action: Action,
        rule: str,
        reason: str,
        call: Call | None = None,
        error: ErrorFacts | None = None,
        *,
        may_end: bool = True,
        **fields: Any,
    ) -> Decision:
        """Record a decision. The first that ends the run stands, unless a trip comes after it."""
        decision = self._decision(action, rule, reason, call, error, fields)
        ends_run = may_end and action in ENDINGS and self._overrules(action)
        self.add(Decided(decision, ends_run))
        if ends_run:
            self._ended(decision)
        return decision

    def end_with(self, decision: Decision) -> None:
        """End the run by a decision that was recorded earlier."""
        if self._overrules(decision.action):
            self.add(End(decision))
            self._ended(decision)

    def _ended(self, decision: Decision) -> None:
        self.ending = decision
        if self.run.scope == "calls":
            self.add(Hold("", decision, self.at + self.policy.mcp.idle_reset))

    def _decision(
        self, action: Action, rule: str, reason: str, call: Call | None, error: ErrorFacts | None, fields: Json
    ) -> Decision:
        if call:
            fields = {"tool": sendable(call.tool), "call_id": call.id, "attempt": call.attempt, **fields}
        if error:
            fields.update(kind=error.kind, error=capped(error.message, _MAX_ERROR_CHARS))
        return Decision(action, rule, sendable(reason), call.turn if call else self.turn, **fields)

    def shadow(self, rules: Iterable[Rule], on: str, bindings: Bindings, call: Call | None = None) -> None:
        """Record each shadow rule of this event that matches. Nothing else comes of it."""
        for rule in rules:
            match = self._match_in_shadow(rule, bindings) if rule.on == on else None
            if match:
                action = "skip" if match.failure else rule.action
                self.add(Shadowed(self._decision(action, rule.id, match.reason, call, bindings.get("error"), {})))

    def _match_in_shadow(self, rule: Rule, bindings: Bindings) -> Match | None:
        """A run does not count dollars for a shadow rule's sake, so they are counted here."""
        if rule.reads("run", "cost_usd") and not self.run.counts_dollars:
            facts = copy(bindings["run"])
            try:
                facts.cost_usd += sum(map(self.setup.price, self.run.ledger[self.run.priced :]))
            except LookupError as error:
                return Match(rule, self.failure(error))
            bindings = {**bindings, "run": facts}
        return self.match(rule, bindings)

    def _overrules(self, action: Action) -> bool:
        return self.ending is None or (action == "trip" and self.ending.action != "trip")

    def still_counts(self, action: str) -> bool:
        """Once the run is ending, only a trip can change anything, and only in place of a summary."""
        return self.ending is None or (action == "trip" and self.ending.action == "summarize")

    def follow(
        self,
        match: Match,
        bindings: Bindings,
        call: Call | None = None,
        error: ErrorFacts | None = None,
        *,
        hinted: Call | None = None,
        action: Action | None = None,
        may_end: bool = True,
        has_result: bool = True,
    ) -> Decision:
        """Record what a rule decided, and add its hint to the result of `call`, or else of `hinted`.

        `action` is what is done in place of the rule's own, if that could not be evaluated.
        """
        rule, action = match.rule, action or match.rule.action
        hinted = (call or hinted) if has_result else None
        hint = self.render(rule.hint, bindings, call) if rule.hint and hinted and not match.failure else ""
        if hint and hinted:
            self.add(Note(hinted.id, hint))
        # A host that shows only its calls is sound without the one that it repeats, so the others may go on.
        holds_call = self.run.scope == "calls" and action in STOPS and self._is_about_repeats(rule, bindings)
        may_end = may_end and not holds_call
        decision = self.decide(action, rule.id, match.reason, call, error, may_end=may_end, hint=hint, dlq=rule.dlq)
        if holds_call and hinted and not self.state.stop_for(hinted, self.at):
            self.add(Hold(hinted.fingerprint, decision, self.at + self.policy.mcp.idle_reset))
        return decision

    def _is_about_repeats(self, rule: Rule, bindings: Bindings) -> bool:
        if rule.reads("repeats"):
            return self._holds(rule, {**bindings, "repeats": Repeats()}) is False
        return rule.reads("call", "prior_failures")

    def hint(self, name: str, call: Call, error: ErrorFacts) -> None:
        """Add one of the hints that the engine sends itself."""
        text = self.render(self.policy.hints[name], self.about_call(call, error=error), call)
        if text:
            self.add(Note(call.id, text))

    # Expressions. One that cannot be evaluated fails safe, and is recorded.

    def match(self, rule: Rule, bindings: Bindings) -> Match | None:
        if self.known is not None and rule.reads("result"):
            return Match(rule, self.known[rule.id]) if rule.id in self.known else None
        holds = self._holds(rule, bindings)
        if not holds:
            return None
        failure = self.failure(holds) if isinstance(holds, CelError) else ""
        if failure and rule.when and rule.reads("result"):
            failure = _without_values(failure, rule.when.source)
        self.matched[rule.id] = failure
        return Match(rule, failure)

    def first_match(self, rules: Iterable[Rule], bindings: Bindings, call: Call | None = None) -> Match | None:
        broken: Match | None = None
        for rule in rules:
            if broken and rule.action not in STOPS:
                break
            match = self.match(rule, bindings)
            if match is None:
                continue
            if not match.failure:
                return match
            if rule.action == "warn" or rule.on == "tool_error":  # nothing is let through by passing over it
                self.decide("skip", rule.id, match.failure, call, bindings.get("error"))
            elif rule.on == "tool_call":
                broken = broken or match  # the call is refused, unless a later rule stops the run
            else:
                return match
        return broken

    def render(self, template: Template, bindings: Bindings, call: Call | None = None) -> str:
        try:
            text = template.render(bindings).strip()
        except CelError as error:
            self.decide("skip", f"hints.{template.name}", self.failure(error), call, bindings.get("error"))
            return ""
        return text if text == template.source else sendable(self.setup.scrub(text))

    def value(self, name: str, program: Program, bindings: Bindings, call: Call, default: Any) -> Any:
        """The value of a tool's setting, or `default` if it cannot be evaluated."""
        try:
            return program.evaluate(bindings)
        except CelError as error:
            self.matched[f"tools.{name}"] = self.failure(error)
            self.decide("skip", f"tools.{name}", self.failure(error), call)
            return default

    def recalled(self, name: str, call: Call) -> bool:
        """Whether a tool's setting held for a result that the trace lacks."""
        failure = (self.known or {}).get(f"tools.{name}")
        if failure:
            self.decide("skip", f"tools.{name}", failure, call)
        return failure == ""

    def backoff(
        self, classes: Iterable[RetryClass], bindings: Bindings, seed: str, call: Call | None = None
    ) -> Backoff | None:
        """The class that retries a failed attempt, and how long to wait first."""
        attempt, error = bindings["call"].attempt, bindings["error"]
        for retry in classes:
            holds = self._holds(retry, bindings)
            if isinstance(holds, CelError):
                self.decide("skip", f"retry.{retry.name}", self.failure(holds), call, error if call else None)
            elif holds:
                if attempt >= retry.max_attempts or error.retry_after_seconds > retry.max_backoff:
                    return None
                return Backoff(retry, _wait(retry, attempt, error.retry_after_seconds, seed))
        return None

    def _holds(self, rule: Rule | RetryClass, bindings: Bindings) -> bool | CelError:
        holds: bool | CelError
        try:
            holds = rule.when is None or bool(rule.when.evaluate(bindings))
        except CelError as error:
            holds = error
        if self.setup.trace:
            self.setup.trace(rule, bindings, holds)
        return holds

    def failure(self, error: Exception) -> str:
        return f"The expression could not be evaluated: {self.setup.clean(str(error), _MAX_ERROR_CHARS)}"


def _without_values(failure: str, source: str) -> str:
    """A result may be withheld, so an error about it quotes only what the expression itself says."""
    return _QUOTED.sub(lambda quoted: quoted[0] if quoted[quoted.lastindex or 0] in source else "a value", failure)


def _wait(retry: RetryClass, attempt: int, retry_after: float, seed: str) -> float:
    """The jitter is a hash, so the core needs no random source and a replay waits as the run did."""
    jitter = zlib.crc32(f"{seed}/{attempt}".encode()) / 2**32
    ceiling: float = min(retry.max_backoff, retry.initial_backoff * 2 ** min(attempt - 1, 60))
    # Runs that were given the same Retry-After must not all come back at once.
    return max(ceiling * (1 + jitter) / 2, retry_after * (1 + jitter / 4))
