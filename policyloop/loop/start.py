"""How a session begins: afresh, as a chat's next message, or from a letter or a pause."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from policyloop import dlq
from policyloop.checks.content import Json
from policyloop.core import transcript
from policyloop.core.budget import UNITS, Spent
from policyloop.core.decision import PendingCall
from policyloop.loop.plain import plain_messages, plain_request
from policyloop.loop.runtime import Runtime
from policyloop.loop.session import Host, Session, Shared
from policyloop.policy import Policy
from policyloop.policy.shape import parse_duration
from policyloop.policy.variables import Repeats
from policyloop.store import Letter

State = Mapping[str, Any]
Grant = Mapping[str, float | str | timedelta]

_SPEND = {("run", "cost_usd"), ("run", "total_tokens")}


@dataclass
class Start:
    """A session, and what it must do before its first request."""

    session: Session
    begin: Callable[[], Awaitable[None]]


def fresh(
    shared: Shared, policy: Policy, runtime: Runtime, host: Host, messages: Iterable[Any], previous: State | None
) -> Start:
    history, earlier = plain_messages(messages), None if previous is None else dlq.check(previous)
    host.request = plain_request(host.request)
    if earlier:
        known = earlier["messages"]
        if history[: len(known)] != known and all(message["role"] != "assistant" for message in history):
            history = [*known, *history]  # only the new messages were given
        host.request = {**_stored_request(earlier, ("model", "max_tokens")), **host.request}
        host.context = earlier["context"] if host.context is None else host.context
    session = Session(shared, policy, runtime, host, history, earlier)
    if earlier and (earlier["pending"] or earlier["target"]):
        session.record.keeper.superseded = earlier

    async def begin() -> None:
        await session.require_price()
        session.has_begun = True
        session.referee.check_budget()

    return Start(session, begin)


def resumed(
    shared: Shared,
    policy: Policy,
    runtime: Runtime,
    host: Host,
    state: State,
    approvals: Mapping[str, bool] | None,
    grant: Grant | None,
) -> Start:
    letter = dlq.check(state)
    if letter["status"] == "completed":
        raise ValueError("this run has completed: to go on with its conversation, pass the state as previous=")
    if "messages" in host.request:
        raise TypeError("resume takes no messages: to add one, pass the state to run as previous=")
    host.request = {**_stored_request(letter, letter["request"]), **plain_request(host.request)}
    host.context = {**letter["context"], **(host.context or {})}
    session = Session(shared, policy, runtime, host, plain_messages(letter["messages"]), letter, resumes=True)
    record, meter, pending = session.record, session.referee.meter, letter["pending"]
    questions = [PendingCall(**call) for call in pending["calls"]] if pending else []
    answers = _answers(questions, approvals or {})
    _keep_definitions(session, letter)
    meter.extend({name: _amount(name, amount) for name, amount in (grant or {}).items()})

    async def begin() -> None:
        await session.require_price()
        if pending and len(answers) < len(questions):
            record.pending = pending["content"], questions
            session.judge.decide("ask", letter["rule"], letter["reason"])
        elif not pending and (spent := _still_spent(session, letter, has_grant=bool(grant))):
            session.judge.decide("summarize" if letter["status"] == "summarized" else "trip", *spent)
        if session.done:  # it would stop again at once, so it stays unclaimed and can still be resumed
            record.conclude(letter, letter["id"] if letter["target"] else None, None)
            return
        await runtime.blocking(partial(record.keeper.claim, letter))
        record.source, session.has_begun = letter, True
        if pending:
            await session.answer(transcript.acceptable(pending["content"], session.call_ids), answers=answers)
        elif letter["run"]["told_to_stop"] or (session.messages or [{}])[-1].get("role") == "assistant":
            hint = session.judge.render(policy.hints["resume"], session.judge.run)
            # A history cannot end in the model's own words.
            session.add("user", transcript.instructed(session.messages, [], hint or "Go on.") or [])

    return Start(session, begin)


def _still_spent(session: Session, letter: Letter, *, has_grant: bool) -> Spent | None:
    meter, judge = session.referee.meter, session.judge
    if spent := meter.no_larger(letter["rule"], letter["run"]["limits"]) or meter.blocks_turn(0):
        return spent
    # A cap on spend may be written as a rule too.
    rule = next((each for each in session.policy.turn_rules if each.id == letter["rule"]), None)
    if has_grant or not rule or not rule.when or _SPEND.isdisjoint(each.path for each in rule.when.references):
        return None
    return (rule.id, letter["reason"]) if judge.first_match([rule], {**judge.run, "repeats": Repeats()}) else None


def _stored_request(letter: Letter, names: Iterable[str]) -> Json:
    system = {} if letter["system"] is None else {"system": letter["system"]}
    return {name: letter["request"][name] for name in names if name in letter["request"]} | system


def _answers(questions: list[PendingCall], approvals: Mapping[str, bool]) -> dict[str, tuple[str, bool]]:
    digests = {question.id: question.digest for question in questions}
    for call_id, approved in approvals.items():
        if call_id not in digests:
            raise ValueError(
                f"approvals names {call_id!r}, but the calls that wait are: {', '.join(digests) or 'none'}"
            )
        if not isinstance(approved, bool):  # or a form's "false" would approve
            raise TypeError(f"approvals[{call_id!r}] must be True or False, not {approved!r}")
    return {call_id: (digests[call_id], approved) for call_id, approved in approvals.items()}


def _keep_definitions(session: Session, letter: Letter) -> None:
    """Send the definitions exactly as before if they mean the same. Any other costs the run its thinking."""

    def by_name(definitions: list[Json]) -> Json:
        return {each.get("name") or each.get("mcp_server_name", ""): {**each, "strict": None} for each in definitions}

    now, before = by_name(session.toolbox.definitions), by_name(letter["tools"])
    if now == before:
        session.toolbox.definitions[:] = letter["tools"]


def _amount(name: str, amount: float | str | timedelta) -> float:
    if name not in UNITS:
        raise ValueError(f"grant names {name!r}, which is not one of {', '.join(UNITS)}")
    if name == "max_duration" and isinstance(amount, str | timedelta):
        return amount.total_seconds() if isinstance(amount, timedelta) else parse_duration(amount)
    if not isinstance(amount, int | float) or not 0 <= amount < float("inf"):
        raise ValueError(f"grant[{name!r}] must be a number of {UNITS[name]} to add, not {amount!r}")
    return amount
