"""Decides what a call or a request takes from each quota, and what comes of a refusal.

Only the store knows what other runs have used. So the core names the shares, the store takes all of them or none, and
a refusal comes back as `QuotaSpent` or `QuotaUnchecked`. `spending.py` has the part that is about requests.
"""

import math
import zlib

from policyloop.cel import CelError, Program
from policyloop.checks.content import sendable
from policyloop.checks.fingerprint import digest
from policyloop.checks.violation import as_json
from policyloop.core import budget, people
from policyloop.core.accounts import MILLION, OVER_QUOTA, Account, Share, millionths
from policyloop.core.call import Call
from policyloop.core.changes import Ask, Postpone, Refuse, Withdraw
from policyloop.core.events import QuotaSpent, QuotaUnchecked
from policyloop.core.rules import Evaluation
from policyloop.core.setup import Bindings
from policyloop.policy import Quota, ToolPolicy
from policyloop.policy.quotas import duration_text, number_text
from policyloop.policy.shape import MAX_QUOTA
from policyloop.policy.variables import ErrorFacts

_MAX_KEY_CHARS = 200  # as it is shown. Keys that differ further on are still counted apart
_UNITS = {"max_calls": " calls", "max_runs": " runs", "max_total_tokens": " tokens", "max_cost_usd": " dollars"}
_BY_WEIGHT = ("allow", "ask", "wait", "feedback", "trip")  # so that nobody approves what is then refused
_SHORTEST_POLL, _LONGEST_POLL = 0.1, 30.0
_TOO_LATE_TO_ASK = "To pass it, the call needs a person's approval. Ask for it in a turn of its own."


class Uncountable(Exception):
    """A quota's key or amount has no usable value."""

    def __init__(self, rule: str, reason: str) -> None:
        super().__init__(reason)
        self.rule = rule


def accounts_of(ev: Evaluation, quota: Quota, bindings: Bindings, *, is_excused: bool) -> list[Account]:
    """One for each of the quota's limits. They have a `problem` if the key cannot be evaluated."""
    key: object = ""
    problem = ""
    try:
        key = _key(ev, quota, bindings)
    except Uncountable as error:
        problem = str(error)
    shown = sendable(ev.setup.clean(key if isinstance(key, str) else as_json(key), _MAX_KEY_CHARS))
    return [
        Account(
            digest(quota.name, limit, key)[:24],
            quota.name,
            limit,
            shown,
            millionths(cap),
            quota.per,
            "allow" if is_excused and quota.on_exhausted == "ask" else quota.on_exhausted,
            problem=problem,
        )
        for limit, cap in quota.limits.items()
    ]


def _key(ev: Evaluation, quota: Quota, bindings: Bindings) -> object:
    """7, 7.0 and "7" are one key."""
    value = _evaluated(ev, quota, quota.key, bindings) if quota.key else ""
    if value is None:
        raise _uncountable(quota, "Its key is null.")
    if isinstance(value, list | dict):
        return value
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _amount(ev: Evaluation, quota: Quota, bindings: Bindings) -> int:
    assert quota.amount
    value = _evaluated(ev, quota, quota.amount, bindings)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= MAX_QUOTA:
        raise _uncountable(quota, f"Its amount must be a number from 0 to {MAX_QUOTA:,}.")
    return millionths(value)


def _evaluated(ev: Evaluation, quota: Quota, program: Program, bindings: Bindings) -> object:
    try:
        return program.evaluate(bindings)
    except CelError as error:
        raise _uncountable(quota, ev.failure(error)) from None


def _uncountable(quota: Quota, why: str) -> Uncountable:
    return Uncountable(quota.rule, f"The quota {quota.name} cannot count it. {why}")


def shares_of(ev: Evaluation, call: Call, policy: ToolPolicy) -> list[Share]:
    """What a call must take before its first attempt. Raises Uncountable."""
    bindings, shares = ev.about_call(call), []
    use_id = digest(ev.run.letter_id, call.id, len(ev.run.trace))[:24]  # another, if it is admitted again
    for quota in policy.quotas:
        for account in accounts_of(ev, quota, bindings, is_excused=call.may_pass_quotas):
            if account.problem:
                raise Uncountable(account.rule, account.problem)
            amount = MILLION if account.limit == "max_calls" else _amount(ev, quota, bindings)
            if amount:
                shares.append(Share(account, use_id, amount))
    return shares


def on_spent(ev: Evaluation, event: QuotaSpent) -> None:
    call = ev.state.calls[event.call_id]
    refused = weightiest(call.shares, event)
    if refused is None:
        return
    share, seconds = refused
    account, reason = share.account, reason_for(share)
    wait = wait_for(ev, share, seconds, 0.0)
    # A host that shows only its calls has no `max_duration` by default, and would be kept waiting for days.
    longest = ev.setup.policy_of(call.tool).timeout if ev.run.scope == "calls" else math.inf
    if account.on_exhausted == "wait" and wait is not None and wait <= longest and ev.run.scope != "hooks":
        ev.add(Postpone(call.id, wait))
        ev.decide("retry", account.rule, f"{reason} The call waits.", call, attempt=0, wait=wait)
    elif account.on_exhausted == "ask" and _can_ask(ev, call):
        ev.add(Withdraw(call.id))
        ev.add(Ask(call.id, account.rule, reason, people.expiry(ev, call, None), call.digest + OVER_QUOTA))
        if ev.run.scope != "framework":  # whose questions are recorded if it does pause
            ev.decide("ask", account.rule, reason, call, attempt=0, may_end=ev.run.scope == "loop")
    elif account.on_exhausted == "ask" and ev.run.scope == "loop" and ev.run.counts.declined.isdisjoint(call.keys):
        _refuse(ev, call, account, f"{reason} {_TOO_LATE_TO_ASK}")
    else:
        _refuse(ev, call, account, reason, seconds if share.amount <= account.cap else 0.0)


def on_unchecked(ev: Evaluation, event: QuotaUnchecked) -> None:
    call = ev.state.calls[event.call_id]
    if call.shares:
        strictest = max(call.shares, key=lambda share: share.account.on_exhausted == "trip").account
        _refuse(ev, call, strictest, f"The quota {strictest.quota} cannot be checked now.", why=event.reason)


def _can_ask(ev: Evaluation, call: Call) -> bool:
    if not ev.run.counts.declined.isdisjoint(call.keys):
        return False
    if ev.run.scope in ("calls", "hooks"):
        return True
    if ev.run.scope == "framework":  # which could not tell a call's two answers apart
        return call.answer is None
    # A pause that nobody answers drops its turn from the history, so no write of the turn may have run.
    others = [other for other in ev.state.calls.values() if other.is_due and other is not call]
    return not ev.ending and all(other.is_settled and (other.is_read or not other.attempt) for other in others)


def _refuse(ev: Evaluation, call: Call, account: Account, reason: str, seconds: float = 0.0, why: str = "") -> None:
    """The model is not told `why`, which names the store."""
    error = ErrorFacts("denied", message=f"The call was not run. {reason}", retry_after_seconds=seconds)
    ev.add(Withdraw(call.id))
    ev.add(Refuse(call.id, "refused", error))
    action = account.on_exhausted
    ev.decide(
        "trip" if action == "trip" else "feedback", account.rule, f"{reason} {why}".strip(), call, error, attempt=0
    )


def weightiest(shares: list[Share], event: QuotaSpent) -> tuple[Share, float] | None:
    """The refused share that decides, and the seconds until it fits. None only in a replay under another policy."""
    waits = {(each.quota, each.limit): each.seconds for each in event.shortfalls}
    refused = [(share, waits.get((share.account.quota, share.account.limit))) for share in shares]

    def weight(pair: tuple[Share, float]) -> tuple[bool, int, float]:
        share, seconds = pair
        is_used_up = seconds > 0 or share.amount > share.account.cap
        return is_used_up, _BY_WEIGHT.index(share.account.on_exhausted), seconds

    return max(((share, seconds) for share, seconds in refused if seconds is not None), key=weight, default=None)


def reason_for(share: Share) -> str:
    account = share.account
    cap = number_text(account.cap / MILLION)
    allows = f"The quota {account.quota} allows {cap}{_UNITS.get(account.limit, '')} in {duration_text(account.per)}"
    return f"{allows}, and {'this needs more' if share.amount > account.cap else 'too little of that is left'}."


def wait_for(ev: Evaluation, share: Share, seconds: float, waited: float) -> float | None:
    """How long to wait before trying a share again. None if waiting cannot help in the time that the run has."""
    if share.amount > share.account.cap:
        return None
    if not seconds:  # nobody knows when the requests that are in its way will end
        jitter = zlib.crc32(share.use_id.encode()) / 2**32
        seconds = min(max(waited / 2, _SHORTEST_POLL), _LONGEST_POLL) * (1 + jitter / 2)
    seconds = round(seconds + 0.001, 3)  # so that rounding cannot wake it a moment early
    return seconds if seconds < budget.time_left(ev) else None
