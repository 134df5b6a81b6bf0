"""Decides on the quotas that count runs, tokens and dollars: each request is reserved by an estimate, then settled.

The estimate has two parts. The prompt is paid for as soon as it is sent, so it stays if nothing more is heard. Room for
the reply is a spare, which lapses. A sub-agent reserves for the runs above it too, so they count none of it again.
"""

import math

from msgspec.structs import replace

from policyloop.checks.content import of_type
from policyloop.checks.fingerprint import digest
from policyloop.core import budget, events, mending, people, quotas, shrinking
from policyloop.core.accounts import MILLION, Account, Share, Spending, millionths
from policyloop.core.changes import Abort, Conclude, Reserve
from policyloop.core.decision import PendingCall
from policyloop.core.rules import Evaluation
from policyloop.core.usage import Charge

_REPLY_TOKENS = 4096  # for a host that does not tell us its `max_tokens`
_REPLY_SHARE = 1 / 10  # of the cap, at most. Or a large `max_tokens` would shut every request out of a small quota
_LONGEST_REQUEST = 3600.0
_WAIT_FOR_RESERVED = 30.0  # seconds that any run waits for room which is only reserved, and likely to come free


def accounts_of(ev: Evaluation) -> list[Account]:
    """The run's own and those of the runs above it. One that is both is counted once, by the tighter terms."""
    spending = ev.run.spending or Spending()
    accounts = {account.id: account for account in spending.inherited}
    for quota in ev.policy.request_quotas:
        for own in quotas.accounts_of(ev, quota, ev.about_run(), is_excused=spending.is_excused):
            above = accounts.get(own.id)
            accounts[own.id] = (
                replace(above, cap=min(own.cap, above.cap), per=max(own.per, above.per)) if above else own
            )
    return list(accounts.values())


def for_sub_agent(ev: Evaluation) -> list[Account]:
    return [replace(account, levels_up=account.levels_up + 1) for account in accounts_of(ev)]


def on_inherited(ev: Evaluation, event: events.QuotasInherited) -> None:
    ev.add(Reserve(replace(ev.run.spending or Spending(), inherited=event.accounts)))


def on_request_due(ev: Evaluation, event: events.RequestDue) -> None:
    spending, accounts = ev.run.spending or Spending(), accounts_of(ev)
    if spending.reserved and spending.messages == len(ev.state.messages):
        return  # the request that was reserved for has not been made yet
    if spending.reserved:  # its host has not shown us the reply
        spending = _settled(ev, spending, None)
    broken = next((account for account in accounts if account.problem), None)
    if spending.is_declined:
        ev.add(Reserve(replace(spending, is_declined=False)))
        _stop(ev, "engine.denied", "A person declined to let the run pass its quota.", summarizes=True)
        return
    if broken:
        ev.add(Reserve(spending))
        _stop(ev, broken.rule, broken.problem)
        return

    # A framework begins the run anew after each of its pauses.
    is_new = not (spending.is_counted or ev.run.turn)
    use_id = digest(ev.run.letter_id, spending.requests)[:24]
    shares = [Share(each, use_id, MILLION) for each in accounts if each.limit == "max_runs" and is_new]
    shares = [share for share in shares if not share.account.levels_up]
    if budget.sees_tokens(ev.run.scope):
        shares += _estimates(ev, [account for account in accounts if account.limit != "max_runs"], use_id)
    ev.add(Reserve(replace(spending, requests=spending.requests + 1, reserved=shares, messages=len(ev.state.messages))))


def _estimates(ev: Evaluation, accounts: list[Account], use_id: str) -> list[Share]:
    if not accounts:
        return []
    request = ev.state.request
    model = ev.run.fallbacks[-1] if ev.run.fallbacks else str(request.get("model") or "")
    prompt = Charge(model, cache_write=_prompt_tokens(ev))  # the dearest way in which a prompt is charged
    reply = Charge(model, output=request.get("max_tokens") or _REPLY_TOKENS)
    shares = []
    for account in accounts:
        amount = max(_cost(ev, account, [prompt]), 1)  # or a model that is free would pass a quota that is spent
        spare = min(_cost(ev, account, [reply]), int(account.cap * _REPLY_SHARE), max(account.cap - amount, 0))
        seconds = min(account.per, budget.time_left(ev), _LONGEST_REQUEST)
        shares.append(Share(account, use_id, amount, spare, seconds))
    return shares


def _prompt_tokens(ev: Evaluation) -> int:
    """What the API last said of the conversation's size, and an estimate for what has been added since."""
    state, known = ev.state, ev.run.context_tokens
    messages = state.messages
    if known and not ev.run.mends_in_a_row:
        start = shrinking.count_seen(messages)
        return known + shrinking.estimated_tokens({"messages": messages[start:]})
    messages = mending.mended_messages(messages, state.mends)
    # The API reads nothing from before its last compaction.
    start = max((at for at, message in enumerate(messages) if of_type("compaction", message["content"])), default=0)
    return shrinking.estimated_tokens({"system": state.system, "tools": state.tools, "messages": messages[start:]})


def _cost(ev: Evaluation, account: Account, charges: list[Charge]) -> int:
    if account.limit == "max_cost_usd":
        return millionths(sum(map(ev.setup.price, charges)))
    return sum(charge.tokens for charge in charges) * MILLION


def after(ev: Evaluation, event: events.Event) -> None:
    """Settle the request that is under way, if this event ends it."""
    spending = ev.run.spending
    assert spending
    if isinstance(event, events.RunResumed):  # what a dead process had reserved lapses by itself
        is_counted = spending.is_counted or bool(spending.reserved)
        ev.add(Reserve(Spending(is_counted=is_counted, is_excused=spending.is_excused, question=spending.question)))
    elif isinstance(event, events.RunReady) and spending.question:  # it has expired, so the quota is tried again
        ev.add(Reserve(replace(spending, question=None)))
    elif not spending.reserved:
        return
    elif any(isinstance(change, Abort) for change in ev.changes):  # it was set up wrongly, and is no run
        given_back = [Share(share.account, share.use_id, 0) for share in spending.reserved]
        ev.add(Reserve(replace(spending, reserved=[], settled=given_back)))
    elif isinstance(event, events.Spent) and event.context_tokens is not None:
        ev.add(Reserve(_settled(ev, spending, event.charges)))
    elif isinstance(event, events.RequestFailed):
        ev.add(Reserve(_settled(ev, spending, None if event.may_be_charged else [])))
    elif isinstance(event, events.Interrupted | events.HostEnded):
        ev.add(Reserve(_settled(ev, spending, None)))


def _settled(ev: Evaluation, spending: Spending, charges: list[Charge] | None) -> Spending:
    """With None for `charges`, nobody knows what came of the request."""
    settled = []
    for share in spending.reserved:
        if share.account.limit == "max_runs":
            continue
        if charges is None:
            amount = share.amount
        elif charges and not any(charge.tokens for charge in charges):  # a gateway has left the usage out
            amount = share.amount + share.spare
        else:
            amount = _cost(ev, share.account, charges)
        settled.append(Share(share.account, share.use_id, amount))
    return replace(spending, reserved=[], settled=settled, is_counted=True, waiting_since=None)


def on_spent(ev: Evaluation, event: events.QuotaSpent) -> None:
    if event.call_id:
        quotas.on_spent(ev, event)
        return
    spending = ev.run.spending or Spending()
    refused = quotas.weightiest(spending.reserved, event)
    if refused is None:
        return
    share, seconds = refused
    account, reason = share.account, quotas.reason_for(share)
    since = ev.at if spending.waiting_since is None else spending.waiting_since
    spending = replace(spending, reserved=[], waiting_since=since)
    wait = quotas.wait_for(ev, share, seconds, ev.at - since)
    may_wait = account.on_exhausted == "wait" or (not seconds and ev.at - since < _WAIT_FOR_RESERVED)
    if may_wait and wait is not None and ev.run.scope != "hooks":  # a hook must answer at once
        ev.decide("retry", account.rule, f"{reason} The request waits.", wait=wait)
    elif account.on_exhausted == "ask" and ev.run.scope == "loop" and not account.levels_up and not ev.ending:
        facts = {"quota": account.quota, "key": account.key, "limit": account.limit}
        expires_at = ev.at + ev.policy.approvals.expires
        question = PendingCall(account.rule, "", facts, account.rule, reason, digest("", facts), expires_at)
        spending = replace(spending, question=question)
        ev.decide("ask", account.rule, reason)
    else:
        _stop(ev, account.rule, reason, summarizes=account.on_exhausted == "feedback")
    ev.add(Reserve(spending))


def on_answered(ev: Evaluation, event: events.Answered) -> None:
    """An approval lets the rest of the run pass the quotas that ask. They still count it."""
    spending = ev.run.spending
    if event.call_id in ev.state.calls or spending is None or spending.question is None:
        people.on_answered(ev, event)
        return
    at = ev.at if event.given_at is None else event.given_at
    if event.approved and at >= (spending.question.expires_at or math.inf):
        ev.decide("deny", "engine.expired", f"{event.by or 'A person'} approved it, but too late.", by=event.by)
        return
    ev.add(Reserve(replace(spending, question=None, is_excused=event.approved, is_declined=not event.approved)))
    people.put_on_record(ev, event, None)


def on_unchecked(ev: Evaluation, event: events.QuotaUnchecked) -> None:
    spending = ev.run.spending
    if event.call_id:
        quotas.on_unchecked(ev, event)
    elif spending and spending.reserved:
        account = spending.reserved[0].account
        ev.add(Reserve(replace(spending, reserved=[])))
        _stop(ev, account.rule, f"The quota {account.quota} cannot be checked now. {event.reason}")


def _stop(ev: Evaluation, rule: str, reason: str, *, summarizes: bool = False) -> None:
    """There is to be no request, so a summary is made here."""
    if ev.ending:
        ev.decide("skip", rule, f"The model is not asked for a summary. {reason}")
        ev.add(Conclude(None))
    else:
        ev.decide("summarize" if summarizes else "trip", rule, reason)
