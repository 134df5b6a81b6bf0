"""Decides what comes of a request to the model: a reply to take, a failure to retry, or the end of the run."""

from policyloop.checks.content import Json, blocks_of, of_type, text_of
from policyloop.checks.markup import tools_written
from policyloop.core import budget, mending, server_calls, transcript
from policyloop.core.apply import apply_change
from policyloop.core.changes import Abort, Close, Conclude, Correct, FallBack, Instruct, Mend, Remember, Take
from policyloop.core.decision import Action
from policyloop.core.events import Replied, RequestFailed
from policyloop.core.rules import Evaluation
from policyloop.core.setup import Bindings
from policyloop.core.state import Run, State
from policyloop.policy import Template
from policyloop.policy.variables import OUTAGES, AnswerFacts, CallFacts, ErrorFacts, ToolFacts

_FINAL = ("end_turn", "stop_sequence")
_GOES_ON = ("pause_turn", "compaction")
_ENDS: dict[str, tuple[Action, str]] = {
    "end_turn": ("complete", "The model finished."),
    "stop_sequence": ("complete", "The model reached a stop sequence."),
    "max_tokens": ("truncate", "The reply was cut off at max_tokens."),
    "model_context_window_exceeded": ("truncate", "The conversation has filled the model's context window."),
    "refusal": ("trip", "The model declined to go on."),
}
_SETUP_STATUSES = (400, 401, 403, 404)


def on_replied(ev: Evaluation, event: Replied) -> None:
    reason, written = event.stop_reason, event.content or []
    has_calls = bool(of_type("tool_use", transcript.served(written)))
    if reason is None or reason == "schema_enforcement_failed" or (reason == "tool_use" and not has_calls):
        message = f"The reply is unusable, with stop reason {reason}." if reason else "The reply broke off."
        _retry_or_end(ev, ErrorFacts("unavailable", code=reason or "", message=message, transient=True))
        return
    is_window_full = mending.is_worth_asking_again({"stop_reason": reason, "content": written})
    if is_window_full and _mend(ev, event, 400, mending.WINDOW_FULL):
        return

    is_cut = reason not in ("tool_use", *_GOES_ON, *_FINAL)
    content = transcript.acceptable(written, ev.state.call_ids, cut_off=is_cut)
    text = text_of(written, "")
    if ev.run.wants_summary:
        _take_summary(ev, content, reason, "" if has_calls else text)
        return
    ev.turn += 1
    ev.add(Take(content, reason))
    server_calls.take_in(ev, content, event.server_calls)
    if has_calls and reason in ("tool_use", "max_tokens", *_FINAL):
        return  # the turn stays open for its calls
    ev.add(Close(unanswered=f"The call was not run, because the reply stopped with {reason}." if has_calls else ""))
    if reason in _GOES_ON or ev.ending:
        return
    if reason in _FINAL:
        _finish(ev, reason, text, event.output_problem)
        return
    action, _ = _ending_for(reason)
    if action == "trip" or passes(ev, text, may_correct=False):
        _end(ev, reason, text)


def _take_summary(ev: Evaluation, content: list[Json], reason: str, text: str) -> None:
    if text.strip() and reason in (*_FINAL, "max_tokens") and passes(ev, text, may_correct=False):
        ev.add(Take(content, reason, is_summary=True))
        ev.add(Close())
        ev.add(Conclude(text))
    else:
        ev.decide("skip", "model.summary_failed", "The model wrote no summary, so one is made here.")
        ev.add(Conclude(None))


def _finish(ev: Evaluation, reason: str, text: str, output_problem: str) -> None:
    """The model has given its last word, which must be an answer."""
    tools = ev.setup.tools or ()
    if any(name in tools for name in tools_written(text)):
        why = "The model wrote a tool call as text, so it was not run."
        if not _correct(ev, "model.call_as_text", why, ev.policy.hints["call-as-text"]):
            ev.decide("trip", "model.call_as_text", why)
        return
    if output_problem:
        why = f"The answer is not of the type that was asked for. Give it again, as JSON alone.\n{output_problem}"
        if not _correct(ev, "model.invalid_output", why, None):
            ev.decide("trip", "model.invalid_output", f"The answer is not of the type asked for.\n{output_problem}")
        return
    # A run that has done nothing yet is simply made again by its caller. A stored chat has spent the message's key.
    needs_words = ev.turn > 1 or (ev.run.scope == "loop" and bool(ev.state.name))
    if not text.strip() and reason == "end_turn" and needs_words:
        why = "The model's last reply was empty."
        if not ev.run.corrections and _correct(ev, "model.empty_reply", why, ev.policy.hints["empty-reply"]):
            return
        text = last_words(ev.state)  # it may have answered beside its last call
        if not text:
            ev.decide("summarize", "model.empty_reply", why)
            return
    if passes(ev, text, may_correct=True):
        _end(ev, reason, text)


def passes(ev: Evaluation, text: str, *, may_correct: bool) -> bool:
    """Try the `finish` rules on an answer. One that they refuse is sent back, or else never reaches the user."""
    if not (ev.policy.finish_rules or ev.policy.shadow_rules):
        return True
    seen = Evaluation(ev.setup, _with_server_calls(ev), ev.at)
    seen.turn = ev.turn
    bindings = {**seen.about_run(), "answer": AnswerFacts(text)}
    ev.shadow(ev.policy.shadow_rules, "finish", bindings)
    match = ev.first_match(ev.policy.finish_rules, bindings)
    if match is None:
        return True
    rule = match.rule
    if rule.action == "feedback" and ev.run.wants_summary:
        ev.decide("skip", rule.id, f"The model's summary is not used. {match.reason}")
    elif rule.action == "trip" or match.failure or not may_correct:
        ev.decide("trip", rule.id, match.reason, dlq=rule.dlq)
    elif not _correct(ev, rule.id, match.reason, rule.hint, bindings):
        ev.decide("trip", rule.id, f"The model did not correct its answer. {match.reason}")
    return False


def _with_server_calls(ev: Evaluation) -> State:
    """The server calls of a reply came before its answer, so a rule on the answer must see them."""
    made = [change for change in ev.changes if isinstance(change, Remember)]
    state = ev.state.fork() if made else ev.state
    for change in made:
        apply_change(state, change)
    return state


def _correct(ev: Evaluation, rule: str, reason: str, template: Template | None, seen: Bindings | None = None) -> bool:
    """Send a final reply back to the model, if there is room for another turn. Returns whether it is sent back."""
    if ev.run.corrections >= ev.policy.model.max_corrections or budget.blocks_turn(ev, 0):
        return False
    hint = ev.render(template, seen or ev.about_run()) if template else ""
    hint = hint or f"{transcript.CORRECTION} {reason}"
    ev.decide("feedback", rule, reason, hint=hint)
    ev.add(Correct(hint))
    ev.add(Instruct(hint))
    return True


def _ending_for(reason: str) -> tuple[Action, str]:
    return _ENDS.get(reason) or ("trip", f"The model stopped for a reason that is not known: {reason}.")


def _end(ev: Evaluation, reason: str, text: str) -> None:
    action, sentence = _ending_for(reason)
    ev.decide(action, f"model.{reason}", sentence)
    ev.add(Conclude(text))


def last_words(state: State) -> str:
    """The latest text that the model wrote in this run."""
    for message in reversed(state.messages[state.run.first_message :]):
        text = text_of(blocks_of(message["content"]), "") if message["role"] == "assistant" else ""
        if text.strip():
            return text
    return ""


def on_request_failed(ev: Evaluation, event: RequestFailed) -> None:
    if _mend(ev, event, event.error.status, event.error.message):
        return
    if is_mistake(ev.run, event.error):
        ev.add(Abort())
    else:
        _retry_or_end(ev, event.error)


def is_mistake(run: Run, error: ErrorFacts) -> bool:
    """Whether this is a mistake of set-up, such as a wrong key. It is raised, and leaves no letter."""
    if run.has_acted or error.transient:
        return False
    if error.status:
        return error.status in _SETUP_STATUSES
    return error.kind not in OUTAGES


def _mend(ev: Evaluation, event: Replied | RequestFailed, status: int, text: str) -> bool:
    """Mend a request that the API has refused. Returns whether it is worth making again."""
    if ev.run.mends_in_a_row >= ev.policy.model.max_mends or budget.blocks_attempt(ev):
        return False
    mend, state = event.mend, ev.state
    if event.is_mendable:
        request = {**state.request, "system": state.system, "tools": state.tools, "messages": state.messages}
        if ev.policy.model.cache and not state.has_cache_marks:
            request.setdefault("cache_control", {"type": "ephemeral"})
        mend = mending.next_mend(status, text, request, state.mends, ev.run.earlier_messages)
    if mend is None:
        return False
    ev.add(Mend(mend))
    attempt = ev.run.mends_in_a_row + 1
    ev.decide("retry", "model.mend", mending.reason(mend), None, ErrorFacts(message=text), attempt=attempt)
    return True


def _retry_or_end(ev: Evaluation, error: ErrorFacts) -> None:
    attempt = ev.run.failed_requests + 1
    exhausted = budget.blocks_attempt(ev)
    bindings = {**ev.about_run(), "tool": ToolFacts("", "read"), "call": CallFacts(attempt=attempt), "error": error}
    backoff = None if exhausted else ev.backoff(ev.policy.model.retry, bindings, ev.run.id)
    if backoff and backoff.wait < budget.time_left(ev):
        reason = f"The attempt failed ({error.kind}), and is made again."
        ev.decide("retry", f"retry.{backoff.retry.name}", reason, None, error, attempt=attempt, wait=backoff.wait)
        return
    fallback = None if exhausted else _fallback(ev, error)
    if fallback:
        ev.add(FallBack(fallback))
        ev.decide("retry", "model.fallback", f"The run goes on with {fallback}.", None, error, attempt=attempt)
        return
    reason = f"The model request failed: {error.message}"
    if ev.ending:
        ev.decide("skip", "model.summary_failed", reason, None, error, attempt=attempt)
        ev.add(Conclude(None))
    elif exhausted:
        budget.exhaust(ev, exhausted)
    else:
        ev.decide("trip", "model.request_failed", reason, None, error, attempt=attempt)


def _fallback(ev: Evaluation, error: ErrorFacts) -> str | None:
    """Another model can help only if this one is down or busy, and the requests are ours."""
    if not error.transient or ev.run.scope != "loop":
        return None
    tried = {ev.state.request.get("model"), *ev.run.fallbacks}
    return next((model for model in ev.policy.model.fallback if model not in tried), None)
