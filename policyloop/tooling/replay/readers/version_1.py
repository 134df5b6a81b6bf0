"""Reads a letter of format 1. Its `run.journal` tells what its messages do not: times, charges and attempts."""

from collections import defaultdict
from collections.abc import Iterator

from policyloop.checks.content import Json, blocks_of, of_type, text_of
from policyloop.policy.variables import ErrorFacts
from policyloop.session import ENDINGS, INTERRUPTED, Charge, calls_in_doubt, events
from policyloop.store import Letter
from policyloop.tooling.replay.recording import RecordedRun, Recording, returned, turn_of, was_cut
from policyloop.tooling.replay.unknowns import DATES, EARLIER_RESULTS, SUB_AGENTS

_PARENT_CANCELLED = "The run that started this one was cancelled."


def read(letter: Letter) -> Recording | None:
    """None if the journal lacks turns, as it does after a framework's pause."""
    run = letter["run"]
    journal = run.get("journal", [])
    if sum("reply" in entry for entry in journal) < run["turn"]:
        return None
    earlier = _earlier_calls(letter, journal)
    unknown = {*DATES, "run.depth"}
    if run["turns_charged"] > run["turn"] or run["depth"]:
        unknown.add(SUB_AGENTS)
    if earlier:
        unknown.add(EARLIER_RESULTS)
    opening = letter["messages"][: letter["first_message"]]
    recorded = [
        events.Configured(0.0, letter["request"], letter["system"], letter["tools"], {}),
        events.RunStarted(0.0, letter["run_id"], letter["first_id"], letter["context"], messages=opening),
        events.Recalled(0.0, earlier, are_earlier=True),
        events.RunReady(0.0),
        *_Journal(letter).read(),
    ]
    return Recording(letter["id"], [RecordedRun(recorded)], frozenset(unknown))


def _earlier_calls(letter: Letter, journal: list[Json]) -> list[events.Told]:
    count = next((entry["history"] for entry in journal if "reply" in entry), None)
    calls = []
    for number, (tool, input, ok, is_unknown) in enumerate(letter["run"]["history"][:count]):
        if is_unknown:
            calls.append(events.Told(f"earlier_{number}", tool, input, "unknown"))
        else:
            calls.append(events.Told(f"earlier_{number}", tool, input, "ok" if ok else "failed", labels=[]))
    # A run that began with messages and no state learnt of its unknown writes from them.
    return calls or list(calls_in_doubt(letter["messages"][: letter["first_message"]]))


class _Journal:
    def __init__(self, letter: Letter) -> None:
        self._letter = letter
        self._entries: list[Json] = letter["run"]["journal"]
        self._ledger = [Charge(*charge) for charge in letter["run"]["ledger"]]
        self._charged = 0
        self._at = 0.0
        decisions = letter["decisions"]
        self._asked = {each["turn"] for each in decisions if each["action"] == "ask"}
        self._declined = {each["call_id"] for each in decisions if each["rule"] == "engine.denied"}
        self._ended = {each["call_id"] for each in decisions if each["action"] not in ("ask", "retry")}
        self._causes = {each["turn"]: each for each in decisions if _is_from_outside(each)}
        results = (result for message in letter["messages"] for result in of_type("tool_result", message["content"]))
        self._contents = {result["tool_use_id"]: result.get("content") or "" for result in results}
        self._writers = {entry["message"]: entry for entry in self._entries if "reply" in entry}
        self._by_call: dict[str, list[tuple[int, Json]]] = defaultdict(list)
        for index, entry in enumerate(self._entries):
            if "call" in entry:
                self._by_call[entry["call"]].append((index, entry))

    def read(self) -> Iterator[events.Event]:
        turn, granted = 0, dict[str, float]()
        paused: list[str] = []  # the calls of a turn that waits for its answers
        for entry in self._entries:
            if "resumed" in entry:
                grant = {name: total - granted.get(name, 0) for name, total in entry["resumed"].items()}
                granted = entry["resumed"]
                yield from [] if paused else self._ending(turn)
                yield events.RunResumed(self._at, self._letter["id"], self._letter["context"], grant)
                yield from (events.Answered(self._at, each, each not in self._declined, "") for each in paused)
                yield events.RunReady(self._at, has_grant=any(grant.values()))
                yield from [self._opened(paused), *self._calls(turn, paused)] if paused else []
                paused = []
            elif "reply" in entry:
                self._at, turn = entry["at"], turn + (not entry["summary"])
                reply = self._reply(entry)
                yield self._spent(entry, entry["context_tokens"])
                yield reply
                call_ids = [use["id"] for use in of_type("tool_use", reply.content)]
                if not call_ids:
                    continue
                yield self._opened(call_ids)
                if turn not in self._asked:
                    yield from self._calls(turn, call_ids)
                elif entry["message"] < len(self._letter["messages"]):
                    paused = call_ids
                else:
                    break  # the letter is this pause
            elif "call" not in entry:
                self._at = entry["at"]
                yield self._spent(entry)
                yield events.RequestFailed(self._at, ErrorFacts(**entry["error"]), is_summary=entry["summary"])
        yield from self._ending(turn)

    def _reply(self, entry: Json) -> events.Replied:
        messages, index = self._letter["messages"], entry["message"]
        message = messages[index] if index < len(messages) else {"role": "assistant", **(self._letter["pending"] or {})}
        is_own = self._writers[index] is entry and message["role"] == "assistant"  # an empty reply leaves no message
        content = blocks_of(message.get("content")) if is_own else []
        # The calls of a summary, or of a reply that a cancellation cut in on, never joined the messages.
        reason = "pause_turn" if entry["reply"] == "tool_use" and not of_type("tool_use", content) else entry["reply"]
        return events.Replied(self._at, reason, content, message=index, is_summary=entry["summary"])

    def _spent(self, entry: Json, context_tokens: int | None = None) -> events.Spent:
        charges = self._ledger[self._charged : entry["charges"]]
        self._charged = max(self._charged, entry["charges"])
        return events.Spent(entry["at"], charges, context_tokens)

    def _opened(self, call_ids: list[str]) -> events.TurnOpened:
        entries = [entry for call_id in call_ids for _, entry in self._by_call[call_id] if "rejected" in entry]
        errors = {entry["call"]: ErrorFacts(**entry["rejected"]) for entry in entries}
        return events.TurnOpened(self._at, {key: [error] for key, error in errors.items() if not error.breaker_open})

    def _calls(self, turn: int, call_ids: list[str]) -> list[events.Event]:
        began, cause = self._at, self._causes.get(turn)
        attempts = self._attempts(call_ids)
        if cause and cause["reason"] == _PARENT_CANCELLED:
            del self._causes[turn]
            steps = turn_of(began, call_ids, attempts)
            before = call_ids.index(cause["call_id"]) if cause["call_id"] else -1
            steps.insert(before, events.Inherited(began, [], is_abandoned=True))
            return steps
        if cause and cause["call_id"]:  # the save before a write failed
            del self._causes[turn]
            interrupted = events.Interrupted(self._at, cause["rule"], cause["reason"], cause["call_id"])
            attempts += [events.AttemptDue(self._at, cause["call_id"]), interrupted]
            return turn_of(began, call_ids, attempts)
        unended = {call_id for call_id in call_ids if not self._has_ended(call_id)} if cause else set()
        if not unended:
            return turn_of(began, call_ids, attempts)

        # The run was ended from outside in mid-turn.
        running = [
            each for each in call_ids if each in unended and INTERRUPTED in text_of(self._contents.get(each, ""))
        ]
        reached = [each for each in call_ids if each not in unended or each in running or self._by_call[each]]
        attempts += [events.AttemptDue(self._at, call_id) for call_id in running]
        ended = [events.CallEnded(began, call_id) for call_id in reached if call_id not in unended]
        return [*(events.CallDue(began, call_id) for call_id in reached), *attempts, *ended]

    def _has_ended(self, call_id: str) -> bool:
        return call_id in self._ended or any("size" in entry for _, entry in self._by_call[call_id])

    def _attempts(self, call_ids: list[str]) -> list[events.Event]:
        due_at = dict.fromkeys(call_ids, self._at)  # an attempt's start is not recorded
        attempts: list[events.Event] = []
        for _, entry in sorted(pair for call_id in call_ids for pair in self._by_call[call_id]):
            call_id, self._at = entry["call"], entry["at"]
            if "rejected" not in entry:
                attempts += [events.AttemptDue(due_at[call_id], call_id), self._spent(entry), self._outcome(entry)]
                due_at[call_id] = self._at
            elif entry["rejected"]["breaker_open"]:
                attempts.append(events.BreakerOpen(due_at[call_id], call_id, entry["rejected"]["retry_after_seconds"]))
        return attempts

    def _outcome(self, entry: Json) -> events.Event:
        at, call_id = entry["at"], entry["call"]
        if "size" in entry:  # which leaves out the hints that were added to the result
            return returned(at, call_id, self._contents[call_id][: entry["size"]])
        error = ErrorFacts(**entry["error"])
        if error.type or was_cut(error.message):
            return events.Raised(at, call_id, error, entry["may_have_landed"])
        return events.Returned(at, call_id, error.message)  # a result that `failed_when` took for a failure

    def _ending(self, turn: int) -> Iterator[events.Event]:
        cause = self._causes.pop(turn, None)
        if cause and cause["action"] in ("complete", "ask"):
            yield events.HostEnded(self._at, is_paused=cause["action"] == "ask")
        elif cause:
            yield events.Interrupted(self._at, cause["rule"], cause["reason"])


def _is_from_outside(decision: Json) -> bool:
    """An ending that no policy chose: a cancellation, say, or a framework's own."""
    is_ending = decision["action"] in ENDINGS and decision["rule"] != "engine.unknown_write"
    return is_ending and bool(decision["rule"].startswith("engine."))
