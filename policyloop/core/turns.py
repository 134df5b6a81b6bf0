"""Decides what follows a turn: another one, a hint, a summary or a stop."""

from policyloop.core import budget
from policyloop.core.call import Call
from policyloop.core.changes import Close, Forget, Instruct
from policyloop.core.events import TurnEnded
from policyloop.core.repeats import tally
from policyloop.core.rules import Evaluation
from policyloop.policy import Rule
from policyloop.policy.variables import Repeats

# A host that shows only its calls has no end in sight, so its chat keeps only the latest of them.
REMEMBERED_CALLS = 1000
CALLS_IN_A_LETTER = 50
_FORGET_EVERY = 100  # calls
_REMEMBERED_PROMPTS = 50  # under hooks

_CHARS_PER_TOKEN = 4
_BLOCK_TOKENS = 1600  # the most that an image costs


def on_turn_ended(ev: Evaluation, event: TurnEnded) -> None:
    calls = ev.state.turn_calls(event.call_id)
    is_held = ev.run.scope == "calls" and all(call.status == "skipped" for call in calls)
    if ev.still_counts("trip") and not is_held:  # or each call that is held would renew its stop
        _try_rules(ev, calls, event.repeats or _repeats(ev, calls))
    ev.add(Close(event.call_id))

    unsent = sum(map(_tokens, calls))
    budget.check_before_request(ev, unsent)
    if ev.run.scope == "calls":
        for call in calls:
            forget_if_due(ev, call)
    elif ev.ending and ev.ending.action == "summarize" and budget.affords_summary(ev, unsent):
        _ask_for_summary(ev, has_results=bool(calls))
    elif ev.run.notices and calls:  # they came while the turn was paused
        ev.add(Instruct("\n\n".join(ev.run.notices), unsent=True, has_notices=True))
    forget_if_long(ev)


def forget(ev: Evaluation) -> None:
    ev.add(Forget(ev.at - ev.policy.mcp.remember_writes, REMEMBERED_CALLS, 2 * CALLS_IN_A_LETTER))


def forget_if_due(ev: Evaluation, ended: Call) -> None:
    if ended.turn % _FORGET_EVERY == 0:
        forget(ev)


def forget_if_long(ev: Evaluation) -> None:
    """Under hooks the host keeps the conversation, and we keep its end."""
    kept = 2 * CALLS_IN_A_LETTER
    if ev.run.scope == "hooks" and len(ev.state.messages) > 2 * kept + _REMEMBERED_PROMPTS:
        ev.add(Forget(-1.0, REMEMBERED_CALLS, kept, _REMEMBERED_PROMPTS))


def _repeats(ev: Evaluation, calls: list[Call]) -> Repeats:
    if any(call.fingerprint in ev.run.stops and ev.state.stop_for(call, ev.at) for call in calls):
        return Repeats()  # a rule has stopped this loop already
    return tally(ev.run.counts, calls).repeats()


def _try_rules(ev: Evaluation, calls: list[Call], repeats: Repeats) -> None:
    bindings = ev.about_run()
    bindings["repeats"] = repeats
    ev.shadow(ev.policy.shadow_rules, "turn", bindings)
    match = ev.first_match(_rules(ev), bindings)
    if match is None or not ev.still_counts(match.rule.action):
        return
    if calls or match.rule.action != "warn":  # a hint needs a result to carry it
        ev.follow(match, bindings, hinted=calls[-1] if calls else None)


def _rules(ev: Evaluation) -> tuple[Rule, ...]:
    rules = ev.policy.turn_rules
    if ev.run.scope == "calls" and not ev.policy.mcp.stop_repeats:
        # The default rules stop a repeat that made no progress, and such a host makes progress that we cannot see.
        return tuple(rule for rule in rules if rule.place.file != ev.policy.files[0])
    return rules


def _ask_for_summary(ev: Evaluation, *, has_results: bool) -> None:
    if ev.run.scope == "framework" and not has_results:  # only a result can carry our words into its history
        return
    instruction = ev.render(ev.policy.hints["summary"], ev.about_run())
    if instruction:
        ev.add(Instruct(instruction, unsent=has_results, asks_for_summary=True))


def _tokens(call: Call) -> int:
    """An estimate for a result that the model has not seen yet."""
    content = call.result()["content"]
    if isinstance(content, str):
        return len(content) // _CHARS_PER_TOKEN
    texts = [block["text"] for block in content if block["type"] == "text"]
    return sum(map(len, texts)) // _CHARS_PER_TOKEN + (len(content) - len(texts)) * _BLOCK_TOKENS
