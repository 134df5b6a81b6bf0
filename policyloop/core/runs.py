"""Decides how a run starts, how it is resumed, and how something outside the policy ends it."""

from dataclasses import replace

from policyloop.checks.content import sendable
from policyloop.core import admission, budget, people, transcript, turns
from policyloop.core.apply import apply_change
from policyloop.core.changes import Abort, Change, Close, Decided, End, Extend, HearUser, Instruct, Settle, Withdraw
from policyloop.core.decision import Action, Decision
from policyloop.core.events import HostEnded, Interrupted, Revised, RunReady, RunResumed, RunStarted
from policyloop.core.replies import is_mistake, passes
from policyloop.core.rules import Evaluation
from policyloop.core.state import State
from policyloop.policy import Policy
from policyloop.policy.variables import Repeats

# A letter's messages must begin with the user's, and a host that shows only its calls has given us none.
_OPENING = {"role": "user", "content": "(The latest tool calls of an MCP host. The proxy sees no other messages.)"}


def on_run_started(ev: Evaluation, event: RunStarted) -> None:
    budget.govern(ev, budget.limits_of(ev.policy, {}, event.scope), event.scope)
    if event.scope == "calls":
        turns.forget(ev)
    if event.scope == "hooks" and event.messages:  # without one, the host has gone on by itself
        ev.add(HearUser())
    if not event.messages and not event.is_whole:
        return
    earlier = [] if event.is_whole else ev.state.messages
    # Our own messages are sound, unless a server tool was left under way: then a new prompt cannot follow them.
    keep = 0 if ev.state.has_server_calls else len(earlier)
    messages = transcript.opened([*earlier[keep:], *event.messages], lambda name: ev.setup.policy_of(name).effect)
    same = 0
    for old, new in zip(ev.state.messages[keep:], messages, strict=False):
        if old != new:
            break
        same += 1
    ev.add(Extend(keep + same, messages[same:]))


def on_revised(ev: Evaluation, event: Revised) -> None:
    budget.govern(ev, budget.limits_of(ev.policy, ev.run.grant, ev.run.scope), ev.run.scope)


def has_lapsed(policy: Policy, state: State, at: float) -> bool:
    """Whether the next call begins a new run, where a host shows nothing but its calls."""
    run = state.run
    if run.policy.get("revision") != policy.revision:
        return True
    if "" in run.stops:
        return at >= run.stops[""].until
    return not state.calls and at >= (run.idle_since or run.began) + policy.mcp.idle_reset


def on_run_resumed(ev: Evaluation, event: RunResumed) -> None:
    run = ev.run
    grant = {name: run.grant.get(name, 0) + event.grant.get(name, 0) for name in run.grant | event.grant}
    limits = budget.limits_of(ev.policy, grant)
    budget.govern(ev, limits)
    if ev.policy.uses_cost:
        budget.price_so_far(ev)
    stopped, ev.ending = run.ending, None
    if stopped is None or stopped.action == "ask":
        return
    # A run whose budget has not been raised would only stop again.
    before = {limit.name: limit.amount for limit in run.limits}
    for limit in limits:
        if limit.rule == stopped.rule and limit.measure != "depth" and limit.amount <= before.get(limit.name, -1):
            ev.decide(_as_before(stopped), limit.rule, limit.reason)


def on_run_ready(ev: Evaluation, event: RunReady) -> None:
    run, messages = ev.run, ev.state.messages
    turns.forget_if_long(ev)
    for call in ev.state.calls.values():
        if call.question and run.scope == "loop":  # a run is not resumed while one of its questions is open
            people.expire(ev, call)
    if ev.ending or ev.state.reply:
        return
    if run.resumed_from is None:
        budget.check_before_request(ev, 0)
        _tell(ev, event.instruction)
        return
    exhausted = budget.blocks_turn(ev, 0) or (None if event.has_grant else _spending_rule(ev, run.resumed_from))
    if exhausted:
        ev.decide(_as_before(run.resumed_from), exhausted.rule, exhausted.reason)
    elif run.told_to_stop or (messages and messages[-1]["role"] == "assistant"):
        # A history cannot end in the model's own words.
        _tell(ev, ev.render(ev.policy.hints["resume"], ev.about_run()) or "Go on.")
    else:
        _tell(ev, "")


def _tell(ev: Evaluation, text: str) -> None:
    words = "\n\n".join(filter(None, [*ev.run.notices, text]))
    if words:
        ev.add(Instruct(words, has_notices=True))


def _spending_rule(ev: Evaluation, stopped: Decision) -> budget.Exhausted | None:
    """A cap on spend may be written as a rule, which still holds when the run is resumed."""
    rule = next((each for each in ev.policy.turn_rules if each.id == stopped.rule), None)
    if rule is None or not (rule.reads("run", "cost_usd") or rule.reads("run", "total_tokens")):
        return None
    if ev.first_match([rule], {**ev.about_run(), "repeats": Repeats()}):
        return budget.Exhausted(rule.id, stopped.reason)
    return None


def _as_before(stopped: Decision) -> Action:
    return "summarize" if stopped.action == "summarize" else "trip"


def on_host_ended(ev: Evaluation, event: HostEnded) -> None:
    if not event.is_paused:
        if ev.ending:
            return
        if event.answer is not None:
            ev.add(Close())  # a correction must follow the turn's results
        if event.answer is None or passes(ev, event.answer, may_correct=True):
            ev.decide("complete", "engine.finished", "The framework ended the run.")
        return
    for call in ev.state.calls.values():
        if call.question:
            ev.decide("ask", call.question.rule, call.question.reason, call)
    if not ev.ending:
        ev.decide("ask", "engine.deferred", "The framework has paused the run.")


def on_interrupted(ev: Evaluation, event: Interrupted) -> None:
    if event.error and is_mistake(ev.run, event.error):
        ev.add(Abort())
    elif event.call_id:
        call = ev.state.calls[event.call_id]
        ev.add(Withdraw(call.id))
        ev.decide("trip", event.rule, event.reason, call, attempt=0)
        admission.skip(ev, call, event.rule, "the run could not be saved first")
    else:
        ev.changes += interruption(ev.state, event)


def interruption(state: State, event: Interrupted) -> list[Change]:
    """It needs no policy, so whoever finds the journal of a dead process can end its run."""
    run = state.run
    decision = Decision("trip", event.rule, sendable(event.reason), run.turn)
    return [*_cut_short(state), Decided(decision, ends_run=run.ending is None or run.ending.action != "trip")]


def _cut_short(state: State) -> list[Change]:
    changes: list[Change] = []
    for call in state.calls.values():
        if not call.is_settled and call.status not in ("new", "admitted"):
            changes.append(Settle(call.id))
    return [*changes, Close()]


def ended_copy(state: State, letter_id: str, stop: Decision | None) -> State:
    """A run that its host goes on with, as if it had ended now: by `stop`, or else with an unknown write.

    Nobody is handed an outcome there, so the copy is always a letter. Calls under way are in it as interrupted.
    """
    copy = state.fork()
    for change in _cut_short(copy):
        apply_change(copy, change)
    apply_change(copy, Extend(0, [_OPENING, *copy.messages[-2 * turns.CALLS_IN_A_LETTER :]]))
    if stop:
        apply_change(copy, End(replace(stop, dlq=stop.dlq or "default")))
    else:
        went_on = Decision("complete", "engine.unknown_write", "A write may have taken effect.", copy.run.turn)
        apply_change(copy, Decided(went_on, ends_run=True))
    copy.run.first_message = 1
    copy.run.letter_id = copy.run.first_letter_id = letter_id
    return copy
