"""Decides whether a call may run: the budget, the rules, earlier writes, a person's word."""

import math
from copy import copy
from typing import NamedTuple

from msgspec.structs import replace

from policyloop.checks.content import capped, of_type, text_of
from policyloop.checks.fingerprint import digest
from policyloop.core import budget, people, quotas, reading, turns, writes
from policyloop.core.apply import apply, apply_change
from policyloop.core.call import Call
from policyloop.core.changes import Admit, Ask, Note, Refuse, Remember, Settle, Succeed, Withdraw
from policyloop.core.decision import Action
from policyloop.core.events import BreakerOpen, CallDue, TurnOpened, TwinFound
from policyloop.core.memory import Claim, Past
from policyloop.core.rewriting import Rewritten, rewrite
from policyloop.core.rules import STOPS, Evaluation, Match
from policyloop.policy import ToolPolicy
from policyloop.policy.variables import ErrorFacts

_MAX_EARLIER_CHARS = 2000
_TOO_LATE_TO_ASK = "It needs a person's approval. Ask for it in a turn of its own."
_EDIT_REWRITTEN = "engine.edit_rewritten"


class Verdict(NamedTuple):
    """Why a call does not simply run."""

    action: Action
    rule: str
    message: str
    remedy: str = ""  # the line of policy that would allow the call. The model is not told of it
    hint: str = ""
    earlier: Past | None = None
    match: Match | None = None

    @property
    def reason(self) -> str:
        return f"{self.message} {self.remedy}".strip()


def on_turn_opened(ev: Evaluation, event: TurnOpened) -> None:
    assert ev.state.reply
    may_ask = False
    for use in of_type("tool_use", ev.state.reply.content):
        known = ev.state.calls.get(use["id"])
        if known is None or not known.is_settled:
            written = known.written if known and known.is_edited else use.get("input")
            reading.read(ev, use["id"], use["name"], written, event.invalid.get(use["id"], ()))
            may_ask = may_ask or ev.setup.policy_of(use["name"]).may_ask
    if may_ask and ev.run.scope == "loop" and not ev.ending:
        _ask_first(ev, event)


def _ask_first(ev: Evaluation, event: TurnOpened) -> None:
    """Pause before any call of the turn runs, if one needs a person. A trial assumes that each call succeeds."""
    trial = ev.state.fork()
    apply(trial, event, ev.changes)
    questions: list[tuple[Rewritten, Verdict]] = []
    for call in trial.calls.values():
        if call.is_settled:
            continue
        on_trial = Evaluation(ev.setup, trial, ev.at)
        runs = False
        if call.status == "new":
            rewritten, verdict = _judged(on_trial, _when_due(on_trial, call))
            if rewritten.read:
                apply_change(trial, rewritten.read)
            if verdict and verdict.action in STOPS:
                break
            if verdict and verdict.action == "ask":
                questions.append((rewritten, verdict))
            runs = verdict is None or verdict.action in ("ask", "warn")
        if runs:
            apply_change(trial, Admit(call.id))
            apply_change(trial, Succeed(call.id, ""))
        apply_change(trial, Settle(call.id))
    if all(_is_approved(rewritten.call, verdict) for rewritten, verdict in questions):
        return
    for rewritten, verdict in questions:
        _ask(ev, rewritten, verdict)
        ev.decide("ask", verdict.rule, verdict.reason, rewritten.call)


def _ask(ev: Evaluation, rewritten: Rewritten, verdict: Verdict) -> None:
    """The person is shown the call as it would run."""
    if rewritten.read:
        ev.add(rewritten.read)
    expires_at = people.expiry(ev, rewritten.call, verdict.match.rule if verdict.match else None)
    known = ev.state.calls.get(rewritten.call.id)
    asked = known.question if known else None
    if asked and asked.expires_at and (asked.rule, asked.digest) == (verdict.rule, rewritten.call.digest):
        expires_at = asked.expires_at  # a host that brings the call again does not renew the question
    ev.add(Ask(rewritten.call.id, verdict.rule, verdict.reason, expires_at))


def on_call_due(ev: Evaluation, event: CallDue) -> None:
    call = _when_due(ev, ev.state.calls[event.call_id])
    if ev.run.scope == "calls":
        if ev.state.stop_for(call, ev.at):
            ev.add(Refuse(call.id, "skipped", ErrorFacts(message="The call was not run.")))
            return
        for limit in ev.run.limits:  # calls that overlap can pass it before any of their turns ends
            if limit.name == "max_turns" and call.turn > limit.amount:
                budget.exhaust(ev, budget.Exhausted(limit.rule, limit.reason), call)
                return
    if call.status != "new":
        return
    if ev.ending:
        skip(ev, call, ev.ending.rule, "the run has ended")
        return
    if ev.run.turn_has_unknown and call.effect != "read":
        skip(ev, call, "engine.unknown_write", "the outcome of an earlier write in this turn is unknown")
        return
    if call.question and ev.at >= (call.question.expires_at or math.inf):
        people.expire(ev, call)
        call = replace(call, answer=people.EXPIRED)

    rewritten, verdict = _judged(ev, call)
    call = rewritten.call
    if verdict and verdict.action == "ask" and not _is_approved(call, verdict):
        if ev.run.scope != "loop":
            _ask(ev, rewritten, verdict)
            if ev.run.scope != "framework":  # whose questions are recorded if it does pause
                ev.decide("ask", verdict.rule, verdict.reason, call, may_end=False)
            return
        verdict = Verdict("feedback", verdict.rule, _TOO_LATE_TO_ASK)  # it came up only once the turn had begun

    policy = ev.setup.policy_of(call.tool)
    if rewritten.read:
        ev.add(rewritten.read)
    for match in rewritten.matches:
        ev.follow(match, ev.about_call(call, beside=True), call)
    if policy.shadow_rules:
        ev.shadow(policy.shadow_rules, "tool_call", ev.about_call(call, beside=True), call)
    if verdict is None or verdict.action in ("ask", "warn"):
        _admit(ev, call, policy, verdict)
    else:
        _refuse(ev, call, verdict)


def _judged(ev: Evaluation, call: Call) -> tuple[Rewritten, Verdict | None]:
    policy = ev.setup.policy_of(call.tool)
    if not policy.allow:
        remedy = f"To allow it, set tools.{call.tool}.allow = true"
        message = "The policy does not allow this tool. Use another, or tell the user."
        return Rewritten(call, []), Verdict("feedback", "tools.allow", message, remedy)
    rewritten = rewrite(ev, call, policy)
    if rewritten.failure:
        return rewritten, Verdict("feedback", rewritten.failure.rule.id, "", match=rewritten.failure)
    verdict = _verdict(ev, rewritten.call, policy)
    if (verdict is None or verdict.action in ("ask", "warn")) and _is_edit_rewritten(ev, rewritten, policy):
        return rewritten, Verdict("ask", _EDIT_REWRITTEN, "A rule has rewritten the input that a person gave.")
    return rewritten, verdict


def _is_edit_rewritten(ev: Evaluation, rewritten: Rewritten, policy: ToolPolicy) -> bool:
    """A person edits an input that has been rewritten. A clamp can apply to it again, but a prefix would double."""
    call = rewritten.call
    if not (call.is_edited and rewritten.matches) or call.may_pass_quotas:
        return False
    if call.answer and call.answer.digest == call.digest:
        return False
    return bool(rewrite(ev, replace(call, written=call.given), policy).matches)


def skip(ev: Evaluation, call: Call, rule: str, why: str) -> None:
    reason = f"The call was not run, because {why}."
    ev.decide("skip", rule, reason, call)
    ev.add(Refuse(call.id, "skipped", ErrorFacts(message=reason)))


def _when_due(ev: Evaluation, call: Call) -> Call:
    failures = ev.run.counts.prior_failures.get(call.fingerprint, 0)
    if failures != call.prior_failures:
        call = copy(call)
        call.prior_failures = failures
    return call


def _is_approved(call: Call, verdict: Verdict) -> bool:
    """An approval holds for the input that the person was shown. An input of their own answers only the same rule."""
    answer = call.answer
    if answer is None or not answer.approved or verdict.rule == _EDIT_REWRITTEN:
        return False
    # Whoever approved a call has not approved its repeat. A host that keeps the question does not tell us its rule.
    if verdict.rule.startswith("engine.") and answer.rule and verdict.rule not in (answer.rule, *answer.earlier_rules):
        return False
    if call.may_pass_quotas:  # a quota asks only about a call that has every other approval
        return True
    return answer.digest == call.digest or (call.is_edited and answer.rule == verdict.rule)


def _verdict(ev: Evaluation, call: Call, policy: ToolPolicy) -> Verdict | None:
    """The weightiest reason not to run a call. A question comes last, so nobody approves what is then refused."""
    if call.answer and not call.answer.approved:
        rule, message, hint = people.refusal(call.answer)
        return Verdict("feedback", rule, message, hint=hint)
    exhausted = budget.blocks_call(ev)
    if exhausted:
        return Verdict(ev.policy.budget.on_exhausted, exhausted.rule, exhausted.reason)

    ruled = _ruled(ev, call, policy)
    if ruled and ruled.action not in ("ask", "warn"):
        return ruled
    if policy.max_calls is not None and ev.run.calls_by_tool.get(call.tool, 0) >= policy.max_calls:
        message = f"A run may call this tool {policy.max_calls} times at most."
        return Verdict("feedback", "tools.max_calls", message, f"To allow it, raise tools.{call.tool}.max_calls")

    objected = _objected(ev, call, policy)
    verdict = objected or ruled
    if objected and ruled and ruled.action == "ask":
        if objected.action == "warn":
            verdict = ruled
        elif objected.action == "ask":  # one question stands for both
            verdict = objected._replace(message=f"{objected.message} {ruled.message}", match=ruled.match)
    if verdict and verdict.action == "ask" and not ev.run.counts.declined.isdisjoint(call.keys):
        return Verdict("feedback", "engine.denied", "A person has declined it already.", hint="call-declined")
    return verdict


def _ruled(ev: Evaluation, call: Call, policy: ToolPolicy) -> Verdict | None:
    match = ev.first_match(policy.call_rules, ev.about_call(call, beside=True)) if policy.call_rules else None
    if match is None:
        return None
    rule = match.rule
    if match.failure:
        return Verdict("feedback", rule.id, "", match=match)
    if rule.action == "ask":
        return Verdict("ask", rule.id, rule.reason or f"The rule {rule.id} asks for approval.", match=match)
    return Verdict(rule.action, rule.id, rule.reason, match=match)


def _objected(ev: Evaluation, call: Call, policy: ToolPolicy) -> Verdict | None:
    objection = writes.objection(ev, call, policy)
    if objection is None:
        return None
    if objection.action == "refuse":
        return Verdict(
            "feedback", objection.rule, objection.message, objection.remedy, objection.hint, objection.earlier
        )
    return Verdict("ask" if objection.action == "ask" else "warn", objection.rule, objection.message)


def _refuse(ev: Evaluation, call: Call, verdict: Verdict) -> None:
    if verdict.rule.startswith("budget.") or verdict.rule == "engine.cancelled":
        budget.exhaust(ev, budget.Exhausted(verdict.rule, verdict.message), call)
        return
    message = f"The call was not run. {verdict.message or 'The policy does not allow it.'}"
    error = ErrorFacts("denied", message=message)
    ev.add(Refuse(call.id, "refused", error))
    if verdict.earlier and verdict.earlier.content:  # in a note, since an error's text is logged
        result = capped(text_of(verdict.earlier.content), _MAX_EARLIER_CHARS)
        ev.add(Note(call.id, f"The earlier result was: {result}"))
    if verdict.match:
        ev.follow(verdict.match, ev.about_call(call, beside=True), call, error, action=verdict.action)
    else:
        ev.decide(verdict.action, verdict.rule, verdict.reason, call, error)
    if verdict.hint:
        ev.hint(verdict.hint, call, error)


def _admit(ev: Evaluation, call: Call, policy: ToolPolicy, verdict: Verdict | None) -> None:
    key = ""
    if policy.idempotency_key:
        value = ev.value("idempotency_key", policy.idempotency_key, ev.about_call(call), call, "")
        key = value if isinstance(value, str) else digest(value)[:32]
        if not key:
            _refuse(ev, call, Verdict("feedback", "tools.idempotency_key", "It has no idempotency key."))
            return
    elif ev.setup.signature(call.tool).wants_key:
        key = writes.idempotency_key_for(ev, call, policy)

    try:
        shares = quotas.shares_of(ev, call, policy) if policy.quotas else []
    except quotas.Uncountable as error:
        _refuse(ev, call, Verdict("feedback", error.rule, str(error)))
        return

    breaker_key = ""
    if policy.breaker:
        program = policy.breaker.key
        value = ev.value("breaker.key", program, ev.about_call(call), call, None) if program else None
        breaker_key = digest(call.tool, value)[:24]
    if verdict and verdict.action == "warn" and verdict.match:
        ev.follow(verdict.match, ev.about_call(call, beside=True), call)
    elif verdict and verdict.action == "warn":
        ev.decide("warn", verdict.rule, verdict.reason, call)
        ev.add(Note(call.id, verdict.message))
    note = people.note_of(call)
    if note:
        ev.add(Note(call.id, note))
    ev.add(Admit(call.id, key, breaker_key, writes.claim_for(ev, call, policy), shares))


def on_breaker_open(ev: Evaluation, event: BreakerOpen) -> None:
    message = "The call was not run, because this tool keeps failing."
    error = ErrorFacts("unavailable", message=message, breaker_open=True, retry_after_seconds=event.seconds)
    ev.add(Withdraw(event.call_id))
    ev.add(Refuse(event.call_id, "failed", error))


def on_twin_found(ev: Evaluation, event: TwinFound) -> None:
    """A twin that has ended joins the memory, and the call is then judged again like any repeat."""
    call = ev.state.calls[event.call_id]
    ev.add(Withdraw(call.id))
    if call.claim is None:
        return
    # A framework's claim is by call id, so only the memory can hold the same write under another id.
    if event.status == "running" and not ev.state.is_kept_by_framework:
        message = "Another run of this chat is making the same call, which may already have taken effect."
        _refuse(ev, call, Verdict("feedback", "engine.twin_write", message, hint="outcome-unknown"))
        return
    twin = call.past("", event.made_at)
    twin.ok = event.status == "done"
    twin.outcome_unknown = twin.is_outage = event.status in ("unknown", "running")
    twin.is_twin = True
    twin.idempotency_key = ""
    twin.claim = Claim(call.claim.key, event.count - 1)
    ev.add(Remember(twin))
    if ev.run.scope == "calls":  # the store keeps a claim for longer than such a chat remembers a write
        turns.forget(ev)
