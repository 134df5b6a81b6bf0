"""Evaluates a policy's expressions, fails safe when one cannot be evaluated, and keeps the record of decisions."""

import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from policyloop.cel import CelError, Program
from policyloop.checks.content import capped, sendable
from policyloop.core.call import Call, Scrub
from policyloop.core.decision import ENDINGS, Action, Decision
from policyloop.policy import Policy, RetryClass, Rule, Template
from policyloop.policy.variables import ErrorFacts, RunFacts

Bindings = dict[str, Any]
Match = tuple[Rule, str]  # a rule that takes effect, and why its `when` failed, if that is the cause
# Hears of each rule or retry class tried, with what it saw and what came of it.
Trace = Callable[[Rule | RetryClass, Bindings, bool | CelError], None]

_STOPS = ("trip", "summarize")
_MAX_ERROR_CHARS = 2000  # in a decision; the model's copy has the tool's own cap
_LONGEST_SECRET = 16_000


class Judge:
    def __init__(self, policy: Policy, facts: RunFacts, context: dict[str, Any], scrub: Scrub) -> None:
        self.policy = policy
        self.scrub = scrub
        self.decisions: list[Decision] = []
        self.ending: Decision | None = None
        self.listener: Callable[[Decision, Call | None], None] | None = None
        self.trace: Trace | None = None
        self.unevaluable: set[str] = set()  # the ids of the expressions that have failed
        self.run: Bindings = {"run": facts, "context": context, "params": policy.params}
        self._facts = facts

    def clean(self, text: str, limit: int) -> str:
        """Error text, fit for history. It is scrubbed before it is capped, or the cut could disguise a secret."""
        if len(text) > 2 * (reach := limit // 2 + _LONGEST_SECRET):  # the middle will go, so it need not be read
            head, tail = self.scrub(text[:reach])[:-_LONGEST_SECRET], self.scrub(text[-reach:])[_LONGEST_SECRET:]
            return capped(head + tail, limit, missing=len(text) - len(head) - len(tail))
        return text and capped(self.scrub(text), limit)

    def about(self, call: Call, **more: Any) -> Bindings:
        return {**self.run, "tool": call.tool, "call": call, **more}

    def decide(
        self,
        action: Action,
        rule: str,
        reason: str,
        call: Call | None = None,
        error: ErrorFacts | None = None,
        **more: Any,
    ) -> None:
        more = {"turn": self._facts.turn, **more}
        if call:
            more.update(turn=call.turn, tool=sendable(call.tool.name), call_id=call.id, attempt=call.attempt)
        if error := error or (call.error if call else None):
            more.update(kind=error.kind, error=capped(error.message, _MAX_ERROR_CHARS))
        decision = Decision(action, rule, reason, **more)
        # A call keeps its own until its turn closes, so that the order does not depend on which read was faster.
        (call.decisions if call else self.decisions).append(decision)
        if action in ENDINGS and (self.ending is None or action == "trip" != self.ending.action):
            self.ending = decision
        if self.listener:
            self.listener(decision, call)

    def first_match(self, rules: Iterable[Rule], bindings: Bindings, call: Call | None = None) -> Match | None:
        broken: Match | None = None
        for rule in rules:
            if broken and rule.action not in _STOPS:
                break
            holds = self._holds(rule, bindings)
            if holds is True:
                return rule, ""
            if holds is False:
                continue
            why = self._failure(rule.id, holds)
            if rule.on == "turn" and rule.action in _STOPS:
                return rule, why
            if rule.on == "tool_call":
                broken = broken or (rule, why)  # the call is refused, unless a later rule stops the run
            else:
                self.decide("skip", rule.id, why, call)
        return broken

    def focus(self, call: Call) -> None:
        """Make `error` tell of the violation that the first rule is about, so that the order of keys cannot count."""
        for rule in call.policy.error_rules:
            for error in (call.error, *call.other_errors):
                with suppress(CelError):
                    if rule.when is None or rule.when.evaluate(self.about(call, error=error)):
                        call.error = error
                        return

    def apply(self, match: Match, bindings: Bindings, call: Call | None, hinted: Call | None) -> None:
        """Record what a rule decided, and add its hint to the result of `hinted`."""
        rule, why = match
        action = "feedback" if why and rule.on == "tool_call" else rule.action
        hint = self.render(rule.hint, bindings, call) if rule.hint and hinted and not why else ""
        if hint and hinted:
            hinted.notes.append(hint)
        self.decide(
            action, rule.id, why or rule.reason or f"The rule {rule.id} matched.", call, hint=hint, dlq=rule.dlq
        )

    def render(self, template: Template, bindings: Bindings, call: Call | None = None) -> str:
        try:
            text = template.render(bindings).strip()
        except CelError as error:
            self._skip(f"hints.{template.name}", error, call)
            return ""
        return text if text == template.source else sendable(self.scrub(text))

    def value(self, name: str, program: Program, bindings: Bindings, call: Call, default: Any) -> Any:
        """A tool setting's value, or `default` if it cannot be evaluated."""
        try:
            return program.evaluate(bindings)
        except CelError as error:
            self._skip(f"tools.{name}", error, call)
            return default

    def backoff(
        self, classes: Iterable[RetryClass], bindings: Bindings, seed: str, call: Call | None = None
    ) -> tuple[RetryClass, float] | None:
        """The class that retries a failed attempt, and how long to wait first."""
        attempt, asked = bindings["call"].attempt, bindings["error"].retry_after_seconds
        for retry in classes:
            holds = self._holds(retry, bindings)
            if isinstance(holds, CelError):
                self._skip(f"retry.{retry.name}", holds, call)
            elif holds:
                if attempt >= retry.max_attempts or asked > retry.max_backoff:
                    return None
                ceiling = min(retry.max_backoff, retry.initial_backoff * 2 ** min(attempt - 1, 60))
                jitter = zlib.crc32(f"{seed}/{attempt}".encode()) / 2**32
                return retry, max(asked, ceiling * (1 + jitter) / 2)
        return None

    def _holds(self, rule: Rule | RetryClass, bindings: Bindings) -> bool | CelError:
        holds: bool | CelError
        try:
            holds = rule.when is None or bool(rule.when.evaluate(bindings))
        except CelError as error:
            holds = error
        if self.trace:
            self.trace(rule, bindings, holds)
        return holds

    def _skip(self, name: str, error: CelError, call: Call | None) -> None:
        self.decide("skip", name, self._failure(name, error), call)

    def _failure(self, name: str, error: CelError) -> str:
        self.unevaluable.add(name)
        return f"The expression could not be evaluated: {self.clean(str(error), _MAX_ERROR_CHARS)}"
