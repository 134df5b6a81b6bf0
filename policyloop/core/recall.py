"""For a host that keeps the history itself: what it must keep of a call, and what the core makes of that later."""

from msgspec.structs import replace

from policyloop.checks.content import text_of
from policyloop.checks.credentials import REDACTED
from policyloop.checks.schema_defaults import filled
from policyloop.core import reading
from policyloop.core.call import Answer, Call, CallStatus
from policyloop.core.changes import Count, HearUser, Remember
from policyloop.core.events import Recalled, Told, ToldStatus
from policyloop.core.identity import fingerprint_of, identity_of
from policyloop.core.memory import Past
from policyloop.core.repeats import error_key
from policyloop.core.results import facts_of
from policyloop.core.rules import Evaluation
from policyloop.policy.variables import OUTAGES, ErrorFacts

_STATUSES: dict[ToldStatus, CallStatus] = {
    "ok": "ok",
    "failed": "failed",
    "unknown": "failed",
    "refused": "refused",
    "declined": "refused",
    "not_run": "skipped",
}


def told_of(call: Call, at: float, others: list[Past]) -> Told:
    """A call that has ended, without its result. `others` are the calls that the chat learnt of meanwhile."""
    return Told(
        call.id,
        call.tool,
        call.given,
        _status_of(call),
        is_outage=call.error is None or call.error.kind in OUTAGES,
        labels=call.labels,
        at=at,
        gist=error_key(call) if call.is_failure else call.novelty,
        others=[replace(past, content=None) for past in others],
    )


def _status_of(call: Call) -> ToldStatus:
    if call.status == "ok":
        return "ok"
    if call.is_unknown:
        return "unknown"
    if call.attempt:
        return "failed"
    if call.is_declined:
        return "declined"
    return "refused" if call.is_failure else "not_run"


def on_recalled(ev: Evaluation, event: Recalled) -> None:
    turn: list[Call] = []
    for told in event.calls:
        for other in told.others:
            ev.add(Remember(other))
        call = _call(ev, told, is_counted=not event.are_earlier)
        past = call.past("" if event.are_earlier else ev.run.id, ev.at if told.at is None else told.at)
        past.is_server = told.is_server
        is_own = not event.are_earlier and not told.is_server
        ev.add(Remember(past, is_charged=is_own and told.has_run))
        if is_own:
            turn.append(replace(call, content=""))
    if event.are_earlier:
        ev.add(HearUser())
    elif turn:
        ev.add(Count(turn))


def _call(ev: Evaluation, told: Told, *, is_counted: bool) -> Call:
    policy = ev.setup.policy_of(told.tool)
    call = reading.described(ev, told.id, told.tool, told.input)
    call.status = _STATUSES[told.status]
    call.attempt = int(told.has_run)
    call.novelty = told.id if told.labels is None else told.gist  # what we did not see happen is taken for new
    if told.is_server:
        call.effect = "read"
    if told.offered_as:
        call.labels += ev.setup.policy_of(told.offered_as).labels
    if isinstance(told.input, dict):
        defaults = ev.setup.signature(told.tool).defaults
        call.given = told.input
        call.input = filled(told.input, defaults, defaults) if defaults else told.input
    if told.status == "ok":
        call.content = told.content
        call.is_redacted = REDACTED in text_of(told.content)
    else:
        is_unknown = told.status == "unknown" and call.effect == "write"
        call.error = ErrorFacts("timeout" if told.is_outage else "failed", outcome_unknown=is_unknown)
    if told.status == "declined":
        call.answer = Answer(False, call.digest)

    is_compared = call.effect != "read" and told.status in ("ok", "unknown", "declined")
    if is_counted or is_compared:
        # A failure to evaluate the fingerprint was recorded when the call was made.
        call.fingerprint = fingerprint_of(Evaluation(ev.setup, ev.state, ev.at), call, policy)
    if is_compared:
        call.identity = identity_of(ev, call, policy)
    call.labels = list(dict.fromkeys([*call.labels, *_labels(ev, call, told)]))
    return call


def _labels(ev: Evaluation, call: Call, told: Told) -> list[str]:
    """The labels that rules gave a result. If its host has not kept them, the rules are tried again."""
    names = dict.fromkeys([call.tool, told.offered_as or call.tool])
    rules = [rule for name in names for rule in ev.setup.policy_of(name).result_rules if rule.action == "label"]
    if told.labels is not None or told.status != "ok" or not rules:
        return told.labels or []
    bindings = ev.about_call(call, result=facts_of(told.content))
    return [label for rule in rules if ev.match(rule, bindings) for label in rule.labels]
