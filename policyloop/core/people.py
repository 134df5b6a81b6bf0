"""Decides what comes of a person's word: an answer to a question, or a finding about a write in doubt."""

import json
import math
from collections.abc import Collection

from policyloop.checks.content import capped, of_type
from policyloop.core import reading, transcript
from policyloop.core.call import Answer, Call
from policyloop.core.changes import Hear, Resolve
from policyloop.core.events import Answered, Settled
from policyloop.core.rules import Evaluation
from policyloop.core.state import State
from policyloop.policy import Rule

EXPIRED = Answer(approved=False, digest="", is_expired=True)

_MAX_QUOTED_CHARS = 2000


def expiry(ev: Evaluation, call: Call, rule: Rule | None) -> float:
    """When a question that is asked now can no longer be approved."""
    approvals = ev.policy.approvals
    at = ev.at + (rule.expires if rule and rule.expires else approvals.expires)
    if _is_programs(ev, call):  # the program stops waiting, and the model then tends to make the call again
        return min(at, ev.at + approvals.program_waits, ev.run.container_expires_at or math.inf)
    return at


def is_waiting(state: State, answered: Collection[str], at: float) -> bool:
    """Whether a question is still open, once these calls have been answered."""
    return any(each.id not in answered and at < (each.expires_at or math.inf) for each in state.questions)


def on_answered(ev: Evaluation, event: Answered) -> None:
    call = ev.state.calls[event.call_id]
    question, by, reason = call.question, event.by, capped(event.reason, _MAX_QUOTED_CHARS)
    # A program does not wait for an answer that was given in time and used late.
    at = ev.at if event.given_at is None or _is_programs(ev, call) else event.given_at
    expires_at = event.expires_at or (question.expires_at if question else None)
    if event.approved and expires_at and at >= expires_at:
        expire(ev, call, by)
        return
    edit = event.input if event.approved else None
    earlier = [*call.answer.earlier_rules, call.answer.rule] if call.answer and call.answer.approved else []
    answer = Answer(event.approved, event.digest, question.rule if question else "", by, reason, earlier_rules=earlier)
    ev.add(Hear(call.id, answer, edit))
    if edit is not None:
        reading.read(ev, call.id, call.tool, edit)
    put_on_record(ev, event, call)


def put_on_record(ev: Evaluation, event: Answered, call: Call | None) -> None:
    by, reason, edit = event.by, capped(event.reason, _MAX_QUOTED_CHARS), event.input if event.approved else None
    if by or reason or edit is not None:  # a bare yes or no tells nothing that the decisions after it do not
        verb = "approved" if event.approved else "declined"
        words = f"{by or 'A person'} {verb} it{' with another input' if edit is not None else ''}. {reason}".strip()
        if event.approved:
            ev.decide("approve", "engine.approved", words, call, by=by)
        else:
            ev.decide("deny", "engine.denied", words, call, by=by)


def _is_programs(ev: Evaluation, call: Call) -> bool:
    """Whether a program in the API's container made the call."""
    uses = of_type("tool_use", ev.state.reply.content) if ev.state.reply else []
    return any(use["id"] == call.id and (use.get("caller") or {}).get("type", "direct") != "direct" for use in uses)


def expire(ev: Evaluation, call: Call, by: str = "") -> None:
    ev.add(Hear(call.id, EXPIRED))
    if by:
        ev.decide("deny", "engine.expired", f"{by} approved it, but too late.", call, by=by)


def refusal(answer: Answer) -> tuple[str, str, str]:
    """For a call that was not approved: the rule, what the model is told, and the hint."""
    if answer.is_expired:
        return "engine.expired", "No approval came in time. If it is still wanted, ask for it again.", ""
    because = f" Their reason: {answer.reason}" if answer.reason else ""
    return "engine.denied", f"A person declined it.{because}", "call-declined"


def note_of(call: Call) -> str:
    """What the model hears beside the result of a call that was approved."""
    parts = []
    if call.is_edited:
        parts.append(f"A person changed the input, and it was run with: {_quoted(call.given)}")
    if call.answer and call.answer.reason:
        parts.append(f"The person who approved it said: {call.answer.reason}")
    return "\n".join(parts)


def on_settled(ev: Evaluation, event: Settled) -> None:
    for past in ev.state.memory.unknown_writes:
        if (past.run_id, past.id) != (event.run_id, event.write_id):
            continue
        policy = ev.setup.policy_of(past.tool)
        result = capped(str(ev.setup.redact(event.result, policy.redact)), policy.max_result_chars)
        found = "it did take effect" if event.happened else "it did not take effect"
        then = "Do not make it again." if event.happened else "Make it again if it is still needed."
        if result:
            then += f" {'Its result' if event.happened else 'They said'}: {result}"
        notice = f"{transcript.FINDING} {past.tool} with {_quoted(past.input)}, and {found}. {then}"
        ev.add(Resolve(past.run_id, past.id, event.happened, result, notice))
        reason = f"{event.by or 'A person'} found that {found}."
        ev.decide("settle", "engine.settled", reason, tool=past.tool, call_id=past.id, by=event.by)
        return


def _quoted(input: object) -> str:
    return capped(json.dumps(input, ensure_ascii=False), _MAX_QUOTED_CHARS)
