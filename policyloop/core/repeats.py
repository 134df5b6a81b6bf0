"""Tells a loop from progress, by counting what happens turn after turn."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from policyloop.checks.fingerprint import digest
from policyloop.core.call import Call
from policyloop.core.memory import Past
from policyloop.policy.variables import ErrorFacts, Repeats


class Counts(Struct, omit_defaults=True):
    """They last through a pause for approval, and start afresh when a letter is resumed."""

    seen: dict[str, None] = {}  # each success that was progress, oldest first
    failures: dict[str, int] = {}  # by fingerprint: the turns in which it failed since the last progress
    successes: dict[str, int] = {}
    errors: dict[str, int] = {}  # by tool and error: the turns in a row that had it
    failed_turns: int = 0
    prior_failures: dict[str, int] = {}  # by fingerprint: the failures since its last success
    outages: dict[str, list[float]] = {}  # by tool: the times of its latest calls, if all have an unknown outcome
    declined: set[str] = set()  # the keys of calls that a person has declined

    def note(self, call: Call, past: Past) -> None:
        """Count a call that has ended."""
        if call.status == "ok":
            self.prior_failures.pop(call.fingerprint, None)
        elif call.is_failure:
            self.prior_failures[call.fingerprint] = self.prior_failures.get(call.fingerprint, 0) + 1
        if past.outcome_unknown and past.is_outage:
            self.outages[call.tool] = [*self.outages.get(call.tool, ()), past.at]
        elif call.attempt:
            self.outages.pop(call.tool, None)
        if call.is_declined:
            self.declined.update(call.keys)

    def add(self, tally: "Tally") -> None:
        """Count a turn that has ended."""
        if tally.progress:
            self.seen.update(dict.fromkeys(tally.progress))
            self.failures = {}
            self.successes = {}
        self.failures.update(tally.failures)
        self.successes.update(tally.successes)
        self.errors = tally.errors
        self.failed_turns = tally.failed_turns

    def keep_latest(self, count: int) -> None:
        tables: list[dict[str, Any]] = [self.seen, self.failures, self.successes, self.prior_failures]
        for table in tables:
            for key in list(table)[: max(0, len(table) - count)]:
                del table[key]
        self.outages = {tool: times[-count:] for tool, times in self.outages.items()}


class Tally(NamedTuple):
    """One turn's calls, with the counts that they reach."""

    progress: list[str]
    failures: dict[str, int]
    successes: dict[str, int]
    errors: dict[str, int]
    failed_turns: int

    def repeats(self) -> Repeats:
        counts = (self.failures, self.successes, self.errors)
        failures, successes, errors = [max(each.values()) if each else 0 for each in counts]
        return Repeats(failures, successes, errors, self.failed_turns)


def tally(counts: Counts, calls: Sequence[Call]) -> Tally:
    succeeded = [call for call in calls if call.status == "ok"]
    failed = [call for call in calls if call.is_failure]
    if not succeeded and not failed:
        return Tally([], {}, {}, counts.errors, counts.failed_turns)

    results = [call.fingerprint[:24] + call.novelty for call in succeeded]
    progress = [result for result in results if result not in counts.seen]
    failures_before = {} if progress else counts.failures
    successes_before = {} if progress else counts.successes
    failures = {call.fingerprint: failures_before.get(call.fingerprint, 0) + 1 for call in failed}
    successes = {
        call.fingerprint: successes_before.get(call.fingerprint, 0) + 1 for call in succeeded if not call.is_polling
    }

    errors = {}
    for call in failed:
        if call.error and not any(other.tool == call.tool for other in succeeded):
            key = error_key(call)
            errors[key] = counts.errors.get(key, 0) + 1
    return Tally(progress, failures, successes, errors, 0 if succeeded else counts.failed_turns + 1)


def error_key(call: Call) -> str:
    """The same for two calls of a tool that fail alike. A call that was recalled brings its own."""
    assert call.error
    return call.novelty or digest(call.tool, call.error.kind, _essence(call.error))[:24]


def _essence(error: ErrorFacts) -> str:
    """A failed command's error begins by quoting the command. What the command printed is the error itself."""
    if error.type == "CalledProcessError":
        return error.message.partition("\n")[2] or error.message
    return error.message
