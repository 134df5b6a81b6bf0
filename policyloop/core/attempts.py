"""Decides what comes of an attempt: whether it may begin, whether it is made again, and what the model is told."""

import re
import zlib
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from policyloop.cel import CelError
from policyloop.checks.content import Content, capped_content, text_of
from policyloop.checks.credentials import REDACTED
from policyloop.checks.errors.wording import read_wording
from policyloop.checks.fault import Fault
from policyloop.checks.fingerprint import digest, value_at
from policyloop.checks.violation import as_text
from policyloop.core import budget, results, turns, writes
from policyloop.core.call import MAY_HAVE_LANDED, Answer, Call
from policyloop.core.changes import (
    Admit,
    Begin,
    Close,
    Drop,
    Fail,
    Hear,
    Label,
    Matched,
    Refuse,
    Remember,
    Settle,
    Succeed,
    Withdraw,
)
from policyloop.core.events import (
    AttemptDue,
    CallDeferred,
    CallDropped,
    CallEnded,
    HostAnswered,
    HostExposed,
    HostRefused,
    Raised,
    Returned,
)
from policyloop.core.rules import Evaluation
from policyloop.core.setup import Bindings, Setup
from policyloop.policy import ToolPolicy
from policyloop.policy.variables import OUTAGES, ErrorFacts, ErrorKind


def cleaned(setup: Setup, text: str, limit: int, kinds: Collection[str] = ()) -> str:
    text = text_of(setup.redact(text, kinds))
    # A history that comes with no state is read by this line, so an error that quotes it must not start a line with it.
    return setup.clean(text, limit).replace(f"\n{MAY_HAVE_LANDED}", f" {MAY_HAVE_LANDED}")


def error_facts(setup: Setup, fault: Fault, limit: int, kinds: Collection[str] = ()) -> ErrorFacts:
    """A fault as an event may hold it. Nothing that has not been scrubbed enters a journal."""
    return ErrorFacts(
        fault.kind,
        fault.type,
        fault.status,
        setup.clean(fault.code, limit),
        cleaned(setup, fault.message.strip(), limit, kinds) or fault.type or "The call failed.",
        cleaned(setup, fault.field, limit, kinds),
        cleaned(setup, fault.value, limit, kinds),
        fault.transient,
        retry_after_seconds=fault.retry_after,
    )


def on_attempt_due(ev: Evaluation, event: AttemptDue) -> None:
    """The budget may have run out while the call waited."""
    call = ev.state.calls[event.call_id]
    exhausted = budget.blocks_attempt(ev)
    if exhausted is None:
        ev.add(Begin(call.id))
    elif call.error:
        ev.add(Fail(call.id, call.error, call.advice))
    else:
        ev.add(Withdraw(call.id))
        budget.exhaust(ev, exhausted, call)


def on_returned(ev: Evaluation, event: Returned) -> None:
    call = ev.state.calls[event.call_id]
    policy = ev.setup.policy_of(call.tool)
    ev.known = event.matched
    content = ev.setup.redact(event.content or "", policy.redact)
    is_redacted = event.is_redacted or content != (event.content or "")
    is_read_by_policy = policy.failed_when or policy.fingerprint.result or policy.result_rules or policy.shadow_rules
    bindings = ev.about_call(call, result=results.facts_of(content)) if is_read_by_policy else {}
    if _is_failure(ev, call, policy, bindings):
        error = error_facts(ev.setup, Fault(message=text_of(content)), policy.max_result_chars)
        if error.message != content:
            ev.add(Matched({"tools.failed_when": ""}))
        _fail(ev, call, policy, _doubted(ev, call, error), "")
        return

    kept = capped_content(content, policy.max_result_chars)
    novelty = _novelty(ev, call, policy, bindings, kept, event.novelty)
    if bindings and results.follow(ev, call, results.matches(ev, call, policy, bindings, event), bindings):
        kept = results.WITHHELD
    if kept != content or (is_redacted and policy.unredacted_rules):
        ev.add(Matched(ev.matched))
    ev.add(Succeed(call.id, kept, novelty, is_redacted))


def _is_failure(ev: Evaluation, call: Call, policy: ToolPolicy, bindings: Bindings) -> bool:
    if policy.failed_when is None:
        return False
    if ev.known is not None:
        return ev.recalled("failed_when", call)
    return bool(ev.value("failed_when", policy.failed_when, bindings, call, False))


def _doubted(ev: Evaluation, call: Call, error: ErrorFacts) -> ErrorFacts:
    """A write that returns its failure is judged by its words, like one that raises it."""
    worded = read_wording(error.message, ev.policy.errors) if call.effect != "read" else None
    if worded is None:
        return error
    return replace(error, kind=worded.kind, outcome_unknown=_is_unknown(ev, call, worded.kind))


def _is_unknown(ev: Evaluation, call: Call, kind: ErrorKind) -> bool:
    """Whether a failure that may have landed leaves the call's outcome unknown."""
    if ev.run.scope == "hooks" and ev.setup.policy_of(call.tool).on_unknown == "warn":
        return False  # it may be run again anyway, and each command that timed out would leave a letter
    return call.effect == "write" and (kind in OUTAGES or not call.is_likely_read)


def _novelty(ev: Evaluation, call: Call, policy: ToolPolicy, bindings: Bindings, kept: Content, known: str) -> str:
    """What tells a result from the call's others, or "" if a new one is no progress. A trace may have it `known`."""
    if policy.fingerprint.result and known:
        ev.recalled("fingerprint.result", call)
        return known
    if policy.fingerprint.result:
        return digest(ev.value("fingerprint.result", policy.fingerprint.result, bindings, call, kept))[:16]
    if call.is_read:
        return known or (f"{zlib.crc32(kept.encode()):x}" if isinstance(kept, str) else digest(kept)[:16])
    return ""


def on_raised(ev: Evaluation, event: Raised) -> None:
    call = ev.state.calls[event.call_id]
    is_unknown = event.may_have_landed and _is_unknown(ev, call, event.error.kind)
    error = replace(event.error, outcome_unknown=is_unknown)
    if error.field and not error.value:
        value = value_at(call.input, re.findall(r"[^.\[\]]+", error.field))
        if value is not None:
            error.value = ev.setup.scrub(as_text(value))
    if error.kind == "unknown_tool":  # only the host knew, so the call never ran
        ev.add(Withdraw(call.id))
    _fail(ev, call, ev.setup.policy_of(call.tool), error, event.advice)


def _fail(ev: Evaluation, call: Call, policy: ToolPolicy, error: ErrorFacts, advice: str) -> None:
    backoff = None
    if policy.retry and not error.outcome_unknown and ev.run.scope != "hooks":  # a hook cannot run a tool
        backoff = ev.backoff(policy.retry, ev.about_call(call, error=error), f"{ev.run.id}/{call.id}", call)
    if backoff is None or backoff.wait >= budget.time_left(ev):
        ev.add(Fail(call.id, error, advice))
        return
    ev.add(Fail(call.id, error, advice, backoff.wait))
    reason = f"The attempt failed ({error.kind}), and is made again."
    ev.decide("retry", f"retry.{backoff.retry.name}", reason, call, error, wait=backoff.wait)


def on_call_ended(ev: Evaluation, event: CallEnded) -> None:
    call = ev.state.calls[event.call_id]
    if call.error and call.status in ("invalid", "failed"):
        _feed_back(ev, call, call.error)
    if call.stop:
        ev.end_with(call.stop)
    ev.add(Settle(call.id, keeps_content=ev.run.scope in ("loop", "framework") or _will_be_read(ev, call)))


def _will_be_read(ev: Evaluation, call: Call) -> bool:
    """Where the messages are not kept, a result is kept only for the rules, or for the refusal of a repeat."""
    if ev.policy.reads_results:
        return True
    policy = ev.setup.policy_of(call.tool)
    return call.effect != "read" and (policy.once or writes.holds_repeats(ev, policy))


def _feed_back(ev: Evaluation, call: Call, error: ErrorFacts) -> None:
    policy = ev.setup.policy_of(call.tool)
    if call.other_errors:
        error = _error_in_question(ev, call, policy, error)
        ev.add(Refuse(call.id, "invalid", error))
    bindings = ev.about_call(call, error=error)
    if error.outcome_unknown and policy.on_unknown != "warn":
        ev.hint("outcome-unknown", call, error)
    ev.shadow(policy.shadow_rules, "tool_error", bindings, call)
    match = ev.first_match(policy.error_rules, bindings, call)
    if match:
        ev.follow(match, bindings, call, error)
    elif error.outcome_unknown:
        ev.decide("feedback", "engine.unknown_write", "The write may have taken effect.", call, error)
    elif error.breaker_open:
        ev.decide("feedback", "tools.breaker", "The tool's breaker is open.", call, error)
    else:
        ev.decide("feedback", "engine.feedback", f"The model is told of the error: {error.kind}.", call, error)


def _error_in_question(ev: Evaluation, call: Call, policy: ToolPolicy, first: ErrorFacts) -> ErrorFacts:
    """The violation that the first rule is about, so that the order of the input's keys does not count."""
    errors = [first, *(replace(other, message=first.message) for other in call.other_errors)]
    for rule in policy.error_rules:
        for error in errors:
            with suppress(CelError):
                if rule.when is None or rule.when.evaluate(ev.about_call(call, error=error)):
                    return error
    return first


def on_call_deferred(ev: Evaluation, event: CallDeferred) -> None:
    ev.add(Withdraw(event.call_id))


def on_call_dropped(ev: Evaluation, event: CallDropped) -> None:
    call = ev.state.calls[event.call_id]
    if event.rule:
        ev.decide("skip", event.rule, event.reason, call)
    if call.attempt:
        ev.add(Settle(call.id, keeps_content=False))
        ev.add(Close(call.id))
    else:
        ev.add(Withdraw(call.id))
        ev.add(Drop(call.id))
    if ev.run.scope == "calls":
        turns.forget_if_due(ev, call)


def on_host_refused(ev: Evaluation, event: HostRefused) -> None:
    call, error = ev.state.calls[event.call_id], event.error
    ev.add(Withdraw(call.id))
    if error.kind != "denied":
        ev.add(Refuse(call.id, "invalid", error))
        return
    ev.add(Refuse(call.id, "refused", error))
    if call.answer:  # it was let go only for the host to put our question to its user
        ev.add(Hear(call.id, Answer(False, call.digest)))
    ev.decide("feedback", "engine.denied", "The host or its user declined it.", call, error, attempt=0)


def on_host_exposed(ev: Evaluation, event: HostExposed) -> None:
    reason = (
        "A result holds what the policy hides, and the host cannot change it. The model has not seen it, but would"
        " with your next prompt: rewind to before this call, or clear the conversation."
    )
    ev.decide("trip", "engine.exposed", reason, ev.state.calls[event.call_id])


def on_host_answered(ev: Evaluation, event: HostAnswered) -> None:
    told = event.call
    for other in told.others:
        ev.add(Remember(other))
    if told.has_run:
        ev.add(Admit(told.id))
        ev.add(Begin(told.id))
        ev.add(Label(told.id, told.labels or []))
    if told.status != "ok":
        is_unknown = told.status == "unknown" and ev.state.calls[told.id].effect == "write"
        message = text_of(told.content) or "The call failed."
        error = ErrorFacts("timeout" if is_unknown and told.is_outage else "failed", message=message)
        error.outcome_unknown = is_unknown
        ev.add(Refuse(told.id, "skipped", error))  # the host's words stand as they are, and no rule is tried
    elif told.labels is not None:
        ev.add(Succeed(told.id, told.content, told.gist, is_redacted=REDACTED in text_of(told.content)))
