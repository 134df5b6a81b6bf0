"""Puts one event to a policy, in a run that is as its case describes."""

from policyloop.checks.content import Json, blocks_of, of_type
from policyloop.loop.values import result_content
from policyloop.policy.variables import Repeats
from policyloop.session import Charge, Decision, events
from policyloop.tooling.cases.quotas import CaseQuotas
from policyloop.tooling.cases.values import outcome_of, prompted, texts_in, use_of
from policyloop.tooling.offline import OfflineSession

_CALL_ID = "call_1"


def play_event(
    session: OfflineSession, quotas: CaseQuotas, case: Json, context: Json
) -> tuple[Json, list[Decision], list[Decision]]:
    """What the case can expect of it, the decisions, and those of shadow rules."""
    _suppose(session, case, context)
    if case["on"] == "turn":
        actual = _end_turn(session, case)
        quotas.before_request()
    else:
        actual = _finish(session, case) if case["on"] == "finish" else _call(session, quotas, case)
    state = session.state
    decisions = list(dict.fromkeys(state.decisions))  # a call is read twice, and what was skipped is recorded twice
    if case["on"] == "turn":
        decisions = [each for each in decisions if not each.call_id]
    steps_in = [each for each in decisions if each.action not in ("skip", "complete")]
    deciding = state.run.ending if state.run.ending in steps_in else next(reversed(steps_in), None)
    actual |= {"action": deciding.action if deciding else "continue", "rule": deciding.rule if deciding else ""}
    return actual, decisions, state.run.shadow_decisions


def _suppose(session: OfflineSession, case: Json, context: Json) -> None:
    """Bring the run to the moment before the reply of the event's turn."""
    run, now = case.get("run", {}), session.now()
    began, messages = now - run.get("elapsed", 0), prompted(run.get("prompt"))
    session.record(events.RunStarted(began, "run_1", "dl_1", context, messages=messages, depth=run.get("depth", 0)))
    history = [_told(f"earlier_{number}", past, now) for number, past in enumerate(run.get("history", ()), 1)]
    session.recall(history, are_earlier=False)
    session.record(events.Supposed(now, run.get("labels", [])))

    other_calls = 0
    if "tool_calls" in run:  # which counts the event's own call too, if that has begun
        other_calls = run["tool_calls"] - len(history) - (case["on"] in ("tool_error", "tool_result"))
    session.record(
        events.Spent(
            now,
            [Charge(""), Charge("", run.get("total_tokens", 0))],  # the first stands for the latest reply
            context_tokens=run.get("context_tokens", 0),
            dollars=run.get("cost_usd", 0.0),
            own_turns=run.get("turn", 1) - 1,
            sub_calls=other_calls,
        )
    )


def _told(call_id: str, past: Json, now: float) -> events.Told:
    tool, input, at = past["tool"], past.get("input", {}), now - past.get("age", 0)
    if past.get("outcome_unknown"):
        return events.Told(call_id, tool, input, "unknown", at=at)
    if not past.get("ok", True):
        return events.Told(call_id, tool, input, "failed", at=at)
    return events.Told(call_id, tool, input, "ok", result_content(past.get("result", "ok")), at=at)


def _end_turn(session: OfflineSession, case: Json) -> Json:
    carrier = session.add_call(_CALL_ID, "", {})  # a hint needs a result, whose own text is no part of the case
    session.record(events.TurnEnded(session.now(), repeats=Repeats(**case.get("repeats", {}))))
    instructions = of_type("text", session.state.messages[-1]["content"])
    return {"feedback": [*carrier.notes, *(block["text"] for block in instructions)]}


def _finish(session: OfflineSession, case: Json) -> Json:
    session.record(events.Replied(session.now(), "end_turn", blocks_of(case["answer"])))
    correction = session.state.run.correction
    return {"feedback": [correction] if correction else []}


def _call(session: OfflineSession, quotas: CaseQuotas, case: Json) -> Json:
    now, use = session.now(), use_of(_CALL_ID, case)
    session.record(events.Replied(now, "tool_use", [use]))
    call = session.add_call(_CALL_ID, use["name"], use["input"])
    has_run = case["on"] != "tool_call" and call.status == "new"
    attempt = case.get("attempt", 1) if has_run else 0
    session.record(events.Supposed(now, [], call.id, case.get("prior_failures", 0), attempt))
    if has_run:
        session.after_attempt(call, outcome_of(case, session, call))
    else:
        session.record(events.TurnOpened(now))
        call = session.state.calls[call.id]
        if not call.question and session.admit(call) and call.shares:
            quotas.begin_attempt(call)
    if call.question or call.may_begin or call.status == "running":
        return {"input": call.given, "feedback": call.notes}
    return {"input": call.given, "feedback": list(texts_in([session.end_call(call)]))}
