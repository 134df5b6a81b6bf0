"""What people have said in the store: answers to a pause's questions, and findings about writes in doubt.

Each is recorded once and cannot be changed, so whoever resumes the run acts on what its author was told is final.
Only an edited input that its tool refuses is withdrawn.
"""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from policyloop.checks.content import Json, sendable
from policyloop.checks.schema import InputSchema
from policyloop.core.events import Settled
from policyloop.core.state import State
from policyloop.store import chats, claims
from policyloop.store.database import Transaction, escape, unescape
from policyloop.store.errors import CannotAnswer
from policyloop.store.letter import Letter
from policyloop.store.pages import Read
from policyloop.store.rows import STATE
from policyloop.store.store import Store
from policyloop.store.view import state_of


@dataclass(frozen=True, kw_only=True)
class Approve:
    """`by` is kept with the decision, and the model hears the `reason`. An `input` takes the place of the call's."""

    by: str = ""
    reason: str = ""
    input: Json | None = None

    def __post_init__(self) -> None:
        _check_words(self.by, self.reason)
        if not isinstance(self.input, dict | None):
            raise TypeError(f"input must be the call's whole input, as a dict, not {self.input!r:.80}")


@dataclass(frozen=True, kw_only=True)
class Deny:
    """`by` is kept with the decision, and the model hears the `reason`."""

    by: str = ""
    reason: str = ""

    def __post_init__(self) -> None:
        _check_words(self.by, self.reason)


Approval = bool | Approve | Deny


class Given(NamedTuple):
    """An answer in one form, whichever way it came."""

    approved: bool
    by: str = ""
    reason: str = ""
    input: Json | None = None
    at: float | None = None  # if it was recorded earlier


def _check_words(*words: object) -> None:
    for each in words:
        if not isinstance(each, str):
            raise TypeError(f"by, reason and result must be text, not {each!r:.80}")


def given(approval: object, name: str = "an approval") -> Given:
    if isinstance(approval, bool):
        return Given(approval)
    if isinstance(approval, Deny):
        return Given(False, sendable(approval.by), sendable(approval.reason))
    if isinstance(approval, Approve):
        input = json.loads(sendable(json.dumps(approval.input, ensure_ascii=False, allow_nan=False)))
        return Given(True, sendable(approval.by), sendable(approval.reason), input)
    raise TypeError(f"{name} must be True, False, Approve or Deny, not {approval!r}")  # a form's "false" is no answer


def record_answer(store: Store, letter_id: str, approval: Approval, call_ids: Collection[str], at: float) -> list[Json]:
    """Answer these calls of a pause, or its only one. Returns the calls that were answered. Raises ValueError."""
    letter, answer = store.get(letter_id), given(approval)._replace(at=at)
    waiting = {call["id"]: call for call in letter["pending"]["calls"]} if letter["pending"] else {}
    if not waiting:
        raise CannotAnswer(f"{letter_id} waits for no approval: it is {letter['status']}")
    calls = [waiting[call_id] for call_id in _chosen(letter_id, {id: waiting[id]["tool"] for id in waiting}, call_ids)]
    for call in calls:
        if answer.approved and at >= (call.get("expires_at") or math.inf):
            raise CannotAnswer(
                f"the question about {call['id']} of {letter_id} has expired: deny it, or resolve the letter"
            )
        if answer.input is not None:
            _check_input(letter, call["tool"], answer.input)

    def record(sql: Transaction) -> None:
        _lock(sql, letter_id, ("paused",))
        for call in calls:
            _insert(sql, letter_id, call["id"], answer._asdict(), ("approved", "input"))
        is_answered = answers_to(sql, letter_id).keys() >= waiting.keys()
        note = f"{'Approved' if answer.approved else 'Denied'}{f' by {answer.by}' if answer.by else ''}."
        change = "UPDATE policyloop_letters SET is_answered = ?, note = ? WHERE id = ?"
        sql(change, int(is_answered), escape(note), letter_id)

    store.database.write(record)
    return calls


def withdraw_answer(store: Store, letter_id: str, call_id: str, why: str) -> None:
    """For an edited input that the tool's own code refuses. The question is open again."""
    delete = "DELETE FROM policyloop_answers WHERE subject = ? AND item = ?"
    reopen = "UPDATE policyloop_letters SET is_answered = 0, note = ? WHERE id = ?"
    store.database.batch([(delete, (escape(letter_id), escape(call_id))), (reopen, (escape(why), letter_id))])


def answers_to(read: Read, letter_id: str) -> dict[str, Given]:
    return {call_id: Given(**body) for call_id, body in _recorded(read, letter_id).items()}


def record_finding(
    store: Store, letter_id: str, call_ids: Collection[str], at: float, *, happened: bool, result: str, by: str
) -> list[Json]:
    """Settle these unknown writes of a letter, or its only one. Returns the writes. Raises ValueError."""
    if not isinstance(happened, bool):
        raise TypeError(f"happened must be True or False, not {happened!r}")
    _check_words(result, by)
    letter = store.get(letter_id)
    state = state_of(letter)
    writes = {past.id: past for past in state.memory.unknown_writes if not past.is_twin}
    if not writes:
        raise CannotAnswer(f"{letter_id} has no write whose outcome is unknown")
    done = {event.write_id for event in findings_for(store.database.read, state, at)}
    choices = {id: past.tool for id, past in writes.items() if call_ids or id not in done or done >= writes.keys()}
    chosen = [writes[call_id] for call_id in _chosen(letter_id, choices, call_ids)]
    finding = {"happened": happened, "result": sendable(result), "by": sendable(by)}
    name = letter.get("chat")
    current = chats.load(store.database, name).state if name else None
    has_gone_on = current is not None and current.letter_id != letter_id

    def record(sql: Transaction) -> None:
        _lock(sql, letter_id, ("open", "paused", "resumed", "resolved"))
        for past in chosen:
            _insert(sql, state.chat_id, f"{past.run_id} {past.id}", finding, ("happened",))
            if past.claim:  # for a branch that has not seen the write, such as a proxy that is started again
                sql.each([claims.conclude(state.chat_id, past.claim, "done" if happened else "void")])
        if {event.write_id for event in findings_for(sql, state, at)} >= writes.keys():
            note = f"Settled{f' by {by}' if by else ''}."
            sql("UPDATE policyloop_letters SET unknown_write = 0, note = ? WHERE id = ?", escape(note), letter_id)
            if has_gone_on:  # there is nothing to resume, and the model hears of it with the chat's next message
                sql("UPDATE policyloop_letters SET state = 'resolved' WHERE id = ? AND state = 'open'", letter_id)

    store.database.write(record)
    return [{"id": past.id, "tool": past.tool, "input": past.input} for past in chosen]


def findings_for(read: Read, state: State, at: float) -> list[Settled]:
    """They are kept by chat, so that a resume, a redrive and the chat's next message all hear of them."""
    found = _recorded(read, state.chat_id)
    findings = []
    for past in state.memory.unknown_writes:
        finding = found.get(f"{past.run_id} {past.id}")
        if finding:
            findings.append(Settled(at, past.run_id, past.id, **finding))
        elif past.is_twin and past.claim:  # all that this branch knows of it is its claim
            happened = claims.has_happened(read, state.chat_id, past.claim)
            if happened is not None:
                findings.append(Settled(at, past.run_id, past.id, happened))
    return findings


def _chosen(letter_id: str, tools: dict[str, str], call_ids: Collection[str]) -> list[str]:
    listing = ", ".join(f"{call_id} ({tool})" for call_id, tool in tools.items())
    for call_id in call_ids:
        if call_id not in tools:
            raise CannotAnswer(f"{letter_id} has no such call as {call_id!r}: it has {listing}")
    if not call_ids and len(tools) > 1:
        raise CannotAnswer(f"{letter_id} has several calls, so name the one that you mean: {listing}")
    return list(call_ids or tools)


def _check_input(letter: Letter, tool: str, input: Json) -> None:
    if not tool:
        raise CannotAnswer("the question is about a quota and no call, so it has no input to edit")
    schema = next((each.get("input_schema") for each in letter["tools"] if each.get("name") == tool), None)
    violations = InputSchema(schema).check(input)[1] if schema else []
    if violations:
        raise CannotAnswer(f"the edited input does not fit {tool}: {' '.join(map(str, violations))}")


def _lock(sql: Transaction, letter_id: str, states: Collection[str]) -> None:
    found = sql(f"UPDATE policyloop_letters SET note = note WHERE id = ? RETURNING {STATE}, is_copy", letter_id)
    state, is_copy = found[0] if found else ("purged", False)
    if is_copy:
        raise CannotAnswer(f"{letter_id} is a copy: answer it in the store where its run is resumed")
    if state not in states:
        raise CannotAnswer(f"{letter_id} is {state}, so it takes no answer now")


def _insert(sql: Transaction, subject: str, item: str, body: Json, decisive: tuple[str, ...]) -> None:
    insert = "INSERT INTO policyloop_answers VALUES (?, ?, NOW, ?) ON CONFLICT (subject, item) DO NOTHING"
    sql(insert, escape(subject), escape(item), json.dumps(body))
    first = _recorded(sql, subject)[item]
    if any(first[name] != body[name] for name in decisive):
        raise CannotAnswer(f"{first['by'] or 'someone'} has answered otherwise for {item.split()[-1]}, and that stands")


def _recorded(read: Read, subject: str) -> dict[str, Any]:
    rows = read("SELECT item, body FROM policyloop_answers WHERE subject = ?", escape(subject))
    return {unescape(item): json.loads(body) for item, body in rows}


def purge(store: Store, before: float) -> None:
    """An answer goes with its letter. A finding stays while any letter from before it can be resumed."""
    waiting = "SELECT 1 FROM policyloop_letters WHERE state IN ('open', 'paused') AND created_at <= given_at"
    store.database.change(f"DELETE FROM policyloop_answers WHERE given_at < ? AND NOT EXISTS ({waiting})", before)
