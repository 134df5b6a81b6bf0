"""Plays recorded runs again under a policy, and says where it would have stepped in."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

from policyloop.checks.content import Content, Json
from policyloop.checks.fault import Fault
from policyloop.core.breaker import Breakers
from policyloop.core.call import Call, Turn
from policyloop.core.decision import ENDINGS, Decision
from policyloop.core.judge import Trace
from policyloop.core.usage import Charge
from policyloop.loop.prices import Prices
from policyloop.loop.session import Session
from policyloop.policy import Policy
from policyloop.tooling.recording import Break, Recording, Request, was_cut
from policyloop.tooling.rehearsal import Rehearsal
from policyloop.tooling.unknowns import CUT_SHORT, settings_not_judged, without


@dataclass
class Replayed:
    """One run. Its `status` is "unknown" if the record cannot tell how it would have ended."""

    status: str
    rule: str
    reason: str
    turn: int
    recorded_turns: int
    recorded_calls: int
    turns_saved: int
    decisions: list[Decision]
    not_judged: list[str]
    tools: list[str]  # those that it called, or tried to

    @property
    def is_stopped(self) -> bool:
        """By the policy, and not by the model or from outside."""
        is_ours = self.rule == "model.request_failed" or not self.rule.startswith(("model.", "engine."))
        return is_ours and self.status in ("summarized", "tripped")


class _Untold(Exception):
    """The policy asks for an attempt that was never made."""


class _NeverOpen(Breakers):
    """A breaker counts the calls of other runs too, so only the record can say when it was open."""

    def report(self, key: str, outage: bool, now: float) -> None: ...


class Replayer(Rehearsal):
    def __init__(self, policy: Policy, context: Json | None = None, trace: Trace | None = None) -> None:
        """`context` gives the values that a recording lacks."""
        super().__init__(trace, _NeverOpen())
        self.policy, self._context = policy, context or {}
        self._not_judged: set[str] = set()
        self._without = lru_cache(partial(without, policy, not_judged=self._not_judged))
        self._settings_not_judged = lru_cache(partial(settings_not_judged, policy))

    def replay(self, recording: Recording) -> Iterator[Replayed]:
        """Raises `PolicyError` if the recorded context is not of the policy's types."""
        declared, given, letter = self.policy.context, self._context | recording.context, recording.letter
        context = {name: given[name] for name in declared if name in given}
        model = str(letter["request"].get("model", "")) if letter else ""
        unknown = recording.unknown.union(
            [f"context.{name}" for name, each in declared.items() if each.default is None and name not in context],
            ["run.cost_usd"] if letter and not self._can_price(model) else [],
        )
        history, messages = recording.earlier, letter["messages"][: letter["first_message"]] if letter else []
        self._recording, self._charged = recording, 0
        for steps in recording.runs:
            self._not_judged.clear()
            self.open(self._without(unknown), context, recording.tools, model, history, messages)
            if letter:
                self.referee.run_id = letter["run_id"]  # which seeds the waits between attempts
            why = self.runtime.result(self._play(steps))
            history = self.referee.memory.history
            yield self._replayed(steps, why, unknown)

    def _replayed(self, steps: list[Request | Break], why: str, unknown: frozenset[str]) -> Replayed:
        ending, meter = self.session.judge.ending, self.referee.meter
        # A turn's questions come first, even if it was cancelled once they were answered.
        decisions = sorted(self.session.record.decisions(), key=lambda each: (each.turn, each.action != "ask"))
        turn, tools = meter.facts.turn, tuple(sorted(meter.calls_by_tool))
        turns = [step for step in steps if isinstance(step, Request) and step.stop_reason and not step.is_summary]
        if not ending and turn < len(turns):
            self._not_judged.add(CUT_SHORT)
        return Replayed(
            ENDINGS[ending.action] if ending else "unknown",
            ending.rule if ending else "",
            ending.reason if ending else why,
            turn,
            len(turns),
            sum(len(step.calls) for step in turns),
            max(0, len(turns) - turn - (ending.action == "summarize")) if ending else 0,
            decisions,
            sorted(self._not_judged | self._settings_not_judged(unknown, tools)),
            sorted({*tools, *(each.tool for each in decisions)} - {""}),
        )

    def _can_price(self, model: str) -> bool:
        try:
            if self.policy.uses_cost:
                Prices(self.policy.prices, "anthropic", model)(Charge(""))
        except LookupError:
            return False
        return True

    async def _play(self, steps: list[Request | Break]) -> str:
        """Returns why the record does not tell how the run ends, in case it does not."""
        why = ""
        for step in steps:
            judge = self.session.judge
            if isinstance(step, Break):
                if step.cause and not self.session.done:
                    judge.decide(step.cause["action"], step.cause["rule"], step.cause["reason"])
                    why = ""
                if step.grant is not None and judge.ending and judge.ending.action not in ("complete", "ask"):
                    await self.resume(step.grant)
            elif why or (judge.ending and not step.is_summary):
                break
            elif step.is_summary == self.session.wants_summary:
                try:
                    await self._request(step)
                except _Untold as untold:
                    why = str(untold)
        return why or "The record ends before the run does."

    async def _request(self, request: Request) -> None:
        self._calls = request.calls
        if request.at:
            self.runtime.reach(request.at)
        if isinstance(request.outcome, Fault):
            self._spend(request.charges)
            await self.session.request_failed(request.outcome)
            return
        usage = self._usage(request) if request.charges > self._charged else {}
        await self.session.step({"content": request.outcome, "stop_reason": request.stop_reason, **usage})
        if (pending := self.session.record.pending) and not request.is_pending:
            self.referee.meter.extend(request.grant or {})
            await self.approve({call.id: not self._by_id[call.id].declined for call in pending[1]})

    def _equip(self, session: Session) -> None:
        super()._equip(session)
        session.amend = self._as_recorded

    def _as_recorded(self, turn: Turn) -> None:
        """A call that was invalid still is: a tool's own schema can say more than the one that was sent."""
        self._by_id = {}
        for call, recorded in zip(turn.calls, self._calls, strict=True):
            self._by_id[call.id] = recorded
            if recorded.rejected and not recorded.rejected.breaker_open:
                call.status, call.error = "invalid", recorded.rejected

    async def attempt(self, call: Call, timeout: float) -> None:
        recorded, policy = self._by_id[call.id], call.policy
        if recorded.rejected and policy.breaker:
            self.referee.meter.count_call(call.tool.name, -1)
            call.attempt, call.status, call.error = 0, "failed", recorded.rejected
            return
        if call.attempt > len(recorded.attempts):
            last = max((attempt.at for each in self._calls for attempt in each.attempts), default=0)
            await self.runtime.sleep(last - self.runtime.clock.now() + 1e-6)  # the reads beside it end first
            raise _Untold(f"The record has no result for attempt {call.attempt} of {call.tool.name}.")
        attempt = recorded.attempts[call.attempt - 1]
        if attempt.at:
            await self.runtime.sleep(attempt.at - self.runtime.clock.now())
            self.session.tick()
            self._spend(attempt.charges)
        self._tell(call, attempt.outcome)

    def _tell(self, call: Call, outcome: Content | Fault) -> None:
        if isinstance(outcome, Fault):
            self.referee.raised(call, outcome)
            is_unsure = outcome.kind == "failed" and not outcome.type  # it may have been `failed_when`'s verdict
        else:
            self.referee.returned(call, outcome)
            is_unsure = bool(call.policy.failed_when) and was_cut(outcome)
        if is_unsure and call.policy.failed_when:
            self._not_judged.add("tools.failed_when")

    def _usage(self, request: Request) -> Json:
        """The fields of a reply that cost what the recorded one did."""
        charge = self._recording.ledger[self._charged]
        self._charged += 1
        self._spend(request.charges)
        usage = {
            "input_tokens": charge.input,
            "output_tokens": charge.output,
            "cache_read_input_tokens": charge.cache_read,
            "cache_creation_input_tokens": charge.cache_write,
            "cache_creation": {"ephemeral_1h_input_tokens": charge.cache_write_1h},
            "server_tool_use": {"web_search_requests": charge.web_searches},
            "speed": charge.speed,
            "inference_geo": charge.inference_geo,
            "service_tier": charge.service_tier,
            "iterations": [{"input_tokens": request.context_tokens}],
        }
        return {"model": charge.model, "usage": usage}

    def _spend(self, charges: int) -> None:
        """Charges that no reply brings: compaction, a reply that broke off, a run that a tool started."""
        for charge in self._recording.ledger[self._charged : charges]:
            self.referee.meter.ledger.append(charge)
            self.referee.meter.facts.total_tokens += charge.tokens
        self._charged = max(self._charged, charges)
