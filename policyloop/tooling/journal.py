"""Reads a letter's journal, which tells what its messages do not: times, charges, attempts and approvals."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields

from policyloop import dlq
from policyloop.checks.content import Json, blocks_of, of_type
from policyloop.checks.fault import Fault
from policyloop.core.decision import ENDINGS
from policyloop.core.usage import Charge
from policyloop.policy.variables import ErrorFacts, PastCall
from policyloop.tooling.recording import NEVER_TOLD, Attempt, Break, RecordedCall, Recording, Request, was_cut
from policyloop.tooling.unknowns import SUB_AGENTS

_FAULT_FIELDS = [each.name for each in fields(Fault)]


def read_journal(recording: Recording, letter: dlq.Letter, journal: list[Json]) -> None:
    shares_budget = letter["run"]["turns_charged"] > letter["run"]["turn"] or letter["run"]["depth"]
    recording.letter, recording.unknown = letter, NEVER_TOLD | {SUB_AGENTS} if shares_budget else NEVER_TOLD
    recording.runs = [list(_steps(letter, journal))]
    recording.ledger = [Charge(*charge) for charge in letter["run"]["ledger"]]
    known = next((entry["history"] for entry in journal if "reply" in entry), None)
    recording.earlier = [PastCall(*past) for past in letter["run"]["history"][:known]]


def _steps(letter: dlq.Letter, journal: list[Json]) -> Iterator[Request | Break]:
    messages, decisions, calls = letter["messages"], letter["decisions"], _calls(letter, journal)
    asks = {each["turn"] for each in decisions if each["action"] == "ask"}
    causes = {each["turn"]: each for each in decisions if _is_from_outside(each)}
    writers = {entry["message"]: entry for entry in journal if "reply" in entry}  # an empty reply leaves no message
    turn, granted, paused = 0, dict[str, float](), None
    for entry in journal:
        if "resumed" in entry:
            grant = {name: total - granted.get(name, 0) for name, total in entry["resumed"].items()}
            if paused:
                paused.grant = grant
            else:
                yield Break(causes.pop(turn, None), grant)
            granted, paused = entry["resumed"], None
        elif "reply" in entry:
            index, turn = entry["message"], turn + (not entry["summary"])
            waiting = letter["pending"] if index == len(messages) else None
            message = waiting or (messages[index] if index < len(messages) else {})
            is_own = writers[index] is entry and (waiting or message.get("role") == "assistant")
            content = blocks_of(message["content"]) if is_own else []
            own = [calls[use["id"]] for use in of_type("tool_use", content)]
            spent = (entry["at"], entry["charges"], entry["context_tokens"])
            # The calls of a summary, or of a reply that a cancellation cut in on, never joined the messages.
            reason = "pause_turn" if entry["reply"] == "tool_use" and not own else entry["reply"]
            request = Request(content, reason, own, *spent, entry["summary"], bool(waiting))
            paused = request if turn in asks and not entry["summary"] else None
            yield request
        elif "call" not in entry:
            yield Request(_fault(entry), at=entry["at"], charges=entry["charges"], is_summary=entry["summary"])
    yield Break(causes.get(turn), None)


def _is_from_outside(decision: Json) -> bool:
    """An ending that no policy chose: a cancellation, say, or a framework's own."""
    is_ending = decision["action"] in ENDINGS and decision["rule"] != "engine.unknown_write"
    return is_ending and bool(decision["rule"].startswith("engine."))


def _calls(letter: dlq.Letter, journal: list[Json]) -> dict[str, RecordedCall]:
    calls: dict[str, RecordedCall] = defaultdict(RecordedCall)
    results = (result for message in letter["messages"] for result in of_type("tool_result", message["content"]))
    contents = {result["tool_use_id"]: result.get("content") or "" for result in results}
    for entry in journal:
        if "rejected" in entry:
            calls[entry["call"]].rejected = ErrorFacts(**entry["rejected"])
        elif "call" in entry:
            # `size` leaves out the hints that were added to the result.
            outcome = contents[entry["call"]][: entry["size"]] if "size" in entry else _fault(entry)
            if isinstance(outcome, Fault) and not (outcome.type or was_cut(outcome.message)):
                outcome = outcome.message  # with no exception, it was a result that `failed_when` took for a failure
            calls[entry["call"]].attempts.append(Attempt(outcome, entry["at"], entry["charges"]))
    for decision in letter["decisions"]:
        if decision["rule"] == "engine.denied":
            calls[decision["call_id"]].declined = True
    return calls


def _fault(entry: Json) -> Fault:
    facts = {**entry["error"], **entry, "retry_after": entry["error"]["retry_after_seconds"]}
    return Fault(**{name: facts[name] for name in _FAULT_FIELDS if name in facts})
