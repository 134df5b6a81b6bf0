"""Carries out the changes to the run and to the chat's memory."""

from collections.abc import Callable
from typing import Any

from policyloop.core import changes
from policyloop.core.apply.calls import count_call
from policyloop.core.apply.messages import keep_latest_messages
from policyloop.core.decision import Stop
from policyloop.core.repeats import tally
from policyloop.core.state import Reply, State


def _decided(state: State, change: changes.Decided) -> None:
    decision = change.decision
    call = state.calls.get(decision.call_id)
    if call and decision.action not in ("ask", "approve", "deny"):
        call.decisions.append(decision)
    else:
        state.run.decisions.append(decision)
    if change.ends_run:
        state.run.ending = decision


def _shadowed(state: State, change: changes.Shadowed) -> None:
    state.run.shadow_decisions.append(change.decision)


def _end(state: State, change: changes.End) -> None:
    state.run.ending = change.decision


def _abort(state: State, change: changes.Abort) -> None:
    state.run.is_aborted = True


def _govern(state: State, change: changes.Govern) -> None:
    run = state.run
    run.policy = {"name": change.name, "revision": change.revision}
    run.limits = change.limits
    run.counts_dollars = change.counts_dollars
    run.has_finish_rules = change.has_finish_rules


def _price(state: State, change: changes.Price) -> None:
    state.run.dollars += change.dollars
    state.run.priced = len(state.run.ledger)


def _reserve(state: State, change: changes.Reserve) -> None:
    state.run.spending = change.spending


def _take(state: State, change: changes.Take) -> None:
    run = state.run
    state.reply = Reply(change.content, change.stop_reason)
    run.failed_requests = run.mends_in_a_row = 0
    run.has_acted = True
    run.correction = ""
    if not change.is_summary:
        run.turn += 1
        run.tree_turns += 1
        run.told_to_stop = False


def _mend(state: State, change: changes.Mend) -> None:
    state.mends.append(change.mend)
    state.run.mends_in_a_row += 1
    state.run.failed_requests -= 1  # a mend has its own count


def _fall_back(state: State, change: changes.FallBack) -> None:
    state.run.fallbacks.append(change.model)
    state.run.failed_requests = 0


def _resolve(state: State, change: changes.Resolve) -> None:
    past = state.memory.settle(change.run_id, change.write_id, change.happened, change.result)
    if past.run_id == state.run.id and not change.happened:  # or a cap would keep it from ever taking effect
        count_call(state.run, past.tool, -1)
    state.run.counts.outages = {}
    state.run.notices.append(change.notice)


def _correct(state: State, change: changes.Correct) -> None:
    state.run.corrections += 1
    state.run.correction = change.hint


def _conclude(state: State, change: changes.Conclude) -> None:
    state.run.text = change.text
    state.run.wants_summary = False


def _hold(state: State, change: changes.Hold) -> None:
    state.run.stops[change.fingerprint] = Stop(change.decision, change.until)


def _remember(state: State, change: changes.Remember) -> None:
    state.memory.remember(change.past)
    if change.is_charged:
        count_call(state.run, change.past.tool, 1)


def _count_turn(state: State, change: changes.Count) -> None:
    counts = state.run.counts
    for call in change.calls:
        counts.note(call, call.past(state.run.id, state.at))
    counts.add(tally(counts, change.calls))


def _hear_user(state: State, change: changes.HearUser) -> None:
    state.memory.hear_user()


def _forget(state: State, change: changes.Forget) -> None:
    run = state.run
    of_this_run = len(state.memory.history) - run.first_call
    state.memory = state.memory.latest(change.calls, change.since)
    run.first_call = max(0, len(state.memory.history) - of_this_run)
    run.counts.keep_latest(change.calls)
    run.stops = {key: stop for key, stop in run.stops.items() if not key or state.at < stop.until}
    del run.decisions[: -change.calls]
    del run.shadow_decisions[: -change.calls]
    del run.failed_calls[: -change.calls]
    if len(state.messages) > change.messages:
        keep_latest_messages(state, change)


APPLIERS: dict[type, Callable[[State, Any], None]] = {
    changes.Decided: _decided,
    changes.Shadowed: _shadowed,
    changes.End: _end,
    changes.Abort: _abort,
    changes.Govern: _govern,
    changes.Price: _price,
    changes.Take: _take,
    changes.Mend: _mend,
    changes.Correct: _correct,
    changes.Conclude: _conclude,
    changes.Hold: _hold,
    changes.Remember: _remember,
    changes.Count: _count_turn,
    changes.HearUser: _hear_user,
    changes.Forget: _forget,
    changes.Resolve: _resolve,
    changes.FallBack: _fall_back,
    changes.Reserve: _reserve,
}
