"""Run state + event -> decision. Every surface drives this one class, so they cannot disagree.

It does no I/O and reads no clock: the driver says what time it is. A turn goes:

    open_turn       each `tool_use` block is validated and fingerprinted
    pause           a call that needs a person ends the run here, before any call has run
    for each batch:
        admit       in order: the budget, `tool_call` rules, limits, the breaker
        attempts    concurrently: `begin`, then `returned` or `raised`, then perhaps `retry`
        settle      in order: `tool_error` rules, and the call joins `run.history`
    close_turn      loops are counted, `turn` rules are tried, and the budget is asked for one more request

An attempt changes nothing but its own call, so the decisions do not depend on which read ends first.
"""

import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from policyloop.checks.content import Content, Json, capped_content, of_type, text_of
from policyloop.checks.fault import Fault
from policyloop.checks.fingerprint import digest, value_at
from policyloop.checks.violation import as_text
from policyloop.core.breaker import Breakers
from policyloop.core.budget import Meter
from policyloop.core.call import Call, Scrub, Signature, Turn
from policyloop.core.decision import FailedCall, PendingCall
from policyloop.core.gate import Gate
from policyloop.core.judge import Judge
from policyloop.core.memory import Loops, Memory, keep_last
from policyloop.policy import Policy, RetryClass
from policyloop.policy.variables import CallFacts, ErrorFacts, Repeats, ResultFacts, ToolFacts

_CHARS_PER_TOKEN = 4
_BLOCK_TOKENS = 1600  # the most that an image costs
_MAX_MODEL_ERROR_CHARS = 4000


class Referee:
    def __init__(
        self,
        policy: Policy,
        *,
        run_id: str,
        context: Json,
        meter: Meter,
        memory: Memory,
        tools: Mapping[str, Signature] | None,
        breakers: Breakers,
        scrub: Scrub,
        now: float,
    ) -> None:
        meter.facts.history = memory.history
        self.policy, self.run_id, self.meter, self.memory = policy, run_id, meter, memory
        self.judge = Judge(policy, meter.facts, context, scrub)
        self.failed_calls: list[FailedCall] = []
        self.journal: list[Json] = []  # what replay needs, and the messages do not tell
        self.unsent_tokens = 0  # an estimate for the results that the model has not seen yet
        self.loops = Loops()
        self._breakers = breakers
        self.gate = Gate(self.judge, meter, memory, self.loops, breakers, tools)
        self._now, self._began = now, now - meter.facts.seconds

    def tick(self, now: float) -> None:
        self._now = now
        self.meter.facts.seconds = now - self._began

    def skip_to(self, now: float) -> None:
        """As `tick`, but the time that has passed is not charged to the run."""
        self._began += now - self._now
        self.tick(now)

    def log(self, **entry: Any) -> None:
        self.journal.append({"at": self.meter.facts.seconds, "charges": len(self.meter.ledger), **entry})

    def time_is_up(self) -> None:
        """A wait for all the time that was left has ended, perhaps a moment early by the clock."""
        self._began = min(self._began, self._now - self.meter.limits["max_duration"] - 1e-6)

    def check_budget(self) -> None:
        """End the run if it cannot have another turn."""
        if self.meter.facts.depth > self.meter.max_depth:
            self.judge.decide("trip", "budget.max_depth", f"Runs may nest {self.meter.max_depth} deep at most.")
        elif self._could_end(self.policy.budget.on_exhausted) and (spent := self.meter.blocks_turn(self.unsent_tokens)):
            self.gate.exhaust(spent)

    def request_failed(self, fault: Fault, attempt: int) -> float | None:
        """The seconds to wait before the model is asked again, or None to give up."""
        error = self._error(fault, _MAX_MODEL_ERROR_CHARS)
        self.log(error=_fields(error), summary=self.judge.ending is not None)
        spent = self.meter.overdrawn()
        bindings = {**self.judge.run, "tool": ToolFacts("", "read"), "call": CallFacts(attempt=attempt), "error": error}
        retry = None if spent else self.judge.backoff(self.policy.model.retry, bindings, self.run_id)
        if retry and retry[1] < self.meter.time_left():
            return self._retry(*retry, None, error, attempt=attempt)
        reason = f"The model request failed: {error.message}"
        if self.judge.ending:
            self.judge.decide("skip", "model.summary_failed", reason, None, error, attempt=attempt)
        elif spent:
            self.gate.exhaust(spent)
        else:
            self.judge.decide("trip", "model.request_failed", reason, None, error, attempt=attempt)
        return None

    def open_turn(self, blocks: list[Json], cut_off: bool = False) -> Turn:
        return Turn([self.gate.read(block, cut_off) for block in blocks])

    def pause(self, turn: Turn, answers: Mapping[str, tuple[str, bool]]) -> list[PendingCall]:
        """The calls to put to a person, unless all are answered. An answer is the call's digest and a yes or no."""
        for call in turn.calls if answers else ():
            exact, approved = answers.get(call.id, ("", False))
            if exact and (not approved or exact == digest(call.tool.name, call.input)):
                turn.answers[call.id] = approved
        questions = self.gate.questions(turn)
        if all(question.id in turn.answers for question in questions):
            return []
        for question in questions:
            call = next(call for call in turn.calls if call.id == question.id)
            self.judge.decide("ask", question.rule, question.reason, call)
            self.judge.decisions.append(call.decisions[-1])
        return questions

    def admit(self, batch: list[Call], turn: Turn) -> list[Call]:
        """The calls of a batch that may run. Each sees those before it in `run.history`."""
        history, admitted = self.memory.history, []
        for call in batch:
            if self.gate.admit(call, turn, self._now):
                admitted.append(call)
            history.append(call.past())
        del history[-len(batch) :]
        return admitted

    def may_begin(self, call: Call) -> bool:
        """Whether the budget still allows an attempt, after any wait for it."""
        if (spent := self.meter.overdrawn()) and not call.attempt:
            self.meter.count_call(call.tool.name, -1)
            self.gate.exhaust(spent, call)
        return not spent

    def withdraw(self, call: Call, rule: str, why: str) -> None:
        """Take back a call that was admitted and has not begun."""
        self.meter.count_call(call.tool.name, -1)
        self.gate.skip(call, rule, why)

    def begin(self, call: Call) -> None:
        call.attempt += 1
        call.status, call.error, call.advice = "running", None, ""

    def returned(self, call: Call, content: Content) -> None:
        policy = call.policy
        if policy.failed_when or policy.fingerprint.result:
            bindings = self.judge.about(call, result=_result(content))
            if policy.failed_when and self.judge.value("failed_when", policy.failed_when, bindings, call, False):
                self.raised(call, Fault(message=text_of(content)))
                return
        call.status, call.content = "ok", capped_content(content, policy.max_result_chars)
        if program := policy.fingerprint.result:
            call.novelty = digest(self.judge.value("fingerprint.result", program, bindings, call, call.content))
        elif policy.effect == "read":
            call.novelty = hash(call.content) if isinstance(call.content, str) else digest(call.content)
        self.log(call=call.id, size=len(call.content))

    def raised(self, call: Call, fault: Fault) -> None:
        error = self._error(fault, call.policy.max_result_chars)
        error.outcome_unknown = fault.may_have_landed and call.tool.effect == "write"
        if error.field and not error.value and (value := value_at(call.input, _steps(error.field))) is not None:
            error.value = self.judge.scrub(as_text(value))
        call.status, call.error = "failed", error
        call.advice = self.judge.clean(fault.hint, call.policy.max_result_chars)
        self.log(call=call.id, error=_fields(error), may_have_landed=fault.may_have_landed)

    def retry(self, call: Call) -> float | None:
        """The seconds to wait before the next attempt, or None if there is to be none."""
        if (error := call.error) is None or error.outcome_unknown or error.breaker_open:
            return None
        bindings = self.judge.about(call, error=error)
        retry = self.judge.backoff(call.policy.retry, bindings, f"{self.run_id}/{call.id}", call)
        return self._retry(*retry, call, error) if retry and retry[1] < self.meter.time_left() else None

    def settle(self, batch: list[Call], turn: Turn) -> None:
        for call in batch:
            if call.other_errors:
                self.judge.focus(call)
            error = call.error
            if call.attempt and call.policy.breaker:
                outage = error is not None and error.kind in ("timeout", "unavailable")
                self._breakers.report(self.gate.breaker_key(call), outage, self._now)
            if error and call.status in ("invalid", "failed"):
                if not call.attempt:
                    self.log(call=call.id, rejected=_fields(error))
                self._feed_back(call, error)
                turn.write_unknown |= error.outcome_unknown
            if error and call.status != "skipped":
                facts = (error.kind, error.message, call.attempt, error.outcome_unknown)
                self.failed_calls.append(FailedCall(call.id, call.tool.name, call.input, *facts))
            self.memory.remember(call)
            self.loops.note(call)
            call.settled = True

    def close_turn(self, turn: Turn, repeats: Repeats | None = None) -> list[Json]:
        """The turn's `tool_result` blocks. A test may give the `repeats`."""
        calls = turn.calls
        for call in calls:
            self.judge.decisions += call.decisions
            call.decisions = []
        bindings = {**self.judge.run, "repeats": repeats or self.loops.count(calls)}
        if self._could_end("trip") and (match := self.judge.first_match(self.policy.turn_rules, bindings)):
            action = match[0].action
            if self._could_end(action) and (calls or action != "warn"):
                self.judge.apply(match, bindings, None, calls[-1] if calls else None)
        results = [call.result() for call in calls]
        self.unsent_tokens = sum(_tokens(result["content"]) for result in results)
        self.check_budget()
        return results

    def forget(self, keep: int) -> None:
        """Keep only the latest of all that grows with each call, for a run with no end in sight."""
        memory = self.memory
        reads: list[int] = []
        others: list[int] = []  # counted apart, so that reads cannot push a write out of `run.history`
        for index, past in enumerate(memory.history):
            (reads if self.gate.policy_of(past.tool).effect == "read" else others).append(index)
        memory.history[:] = [memory.history[index] for index in sorted(reads[-keep:] + others[-keep:])]
        for log in (memory.unknown_writes, memory.open_keys, self.judge.decisions, self.failed_calls, self.journal):
            del log[:-keep]
        keep_last(memory.writes_done, keep)
        self.loops.forget(keep)
        self.gate.twins.clear()

    def _could_end(self, action: str) -> bool:
        """Whether an action still counts: once the run is ending, only a trip can overrule a summary."""
        ending = self.judge.ending
        return ending is None or (ending.action, action) == ("summarize", "trip")

    def _feed_back(self, call: Call, error: ErrorFacts) -> None:
        bindings = self.judge.about(call, error=error)
        if error.outcome_unknown and call.policy.on_unknown != "warn":
            self.gate.note(call, "outcome-unknown")
        if match := self.judge.first_match(call.policy.error_rules, bindings, call):
            self.judge.apply(match, bindings, call, call)
        elif error.outcome_unknown:
            self.judge.decide("feedback", "engine.unknown_write", "The write may have taken effect.", call)
        elif error.breaker_open:
            self.judge.decide("feedback", "tools.breaker", "The tool's breaker is open.", call)
        else:
            self.judge.decide("feedback", "engine.feedback", f"The model is told of the error: {error.kind}.", call)

    def _retry(self, retry: RetryClass, wait: float, call: Call | None, error: ErrorFacts, **more: int) -> float:
        reason = f"The attempt failed ({error.kind}), and is made again."
        self.judge.decide("retry", f"retry.{retry.name}", reason, call, error, wait=wait, **more)
        return wait

    def _error(self, fault: Fault, limit: int) -> ErrorFacts:
        def clean(text: str) -> str:
            return self.judge.clean(text, limit)

        return ErrorFacts(
            fault.kind,
            fault.type,
            fault.status,
            clean(fault.code),
            clean(fault.message.strip()) or fault.type or "The call failed.",
            clean(fault.field),
            clean(fault.value),
            fault.transient,
            retry_after_seconds=fault.retry_after,
        )


def _result(content: Content) -> ResultFacts:
    texts = [block["text"] for block in of_type("text", content)]
    return ResultFacts(text_of(content), texts[-1] if len(texts) > 1 else "")


def _fields(error: ErrorFacts) -> Json:
    return {each.name: getattr(error, each.name) for each in fields(error)}


def _steps(path: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", path)


def _tokens(content: Content) -> int:
    others = 0 if isinstance(content, str) else sum(block["type"] != "text" for block in content)
    return len(text_of(content)) // _CHARS_PER_TOKEN + others * _BLOCK_TOKENS
