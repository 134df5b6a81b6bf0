"""What a conversation remembers of its calls, and how a run tells a loop from progress."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, fields
from typing import Any

from policyloop.checks.content import Json
from policyloop.checks.fingerprint import digest
from policyloop.core.call import Call
from policyloop.policy.variables import PastCall, Repeats


@dataclass(slots=True)
class Memory:
    """Outlives a run: it crosses `previous=` and `resume`."""

    conversation_id: str
    history: list[PastCall] = field(default_factory=list)
    # Kept as inputs and not as fingerprints, which a later policy may compute differently.
    unknown_writes: list[Json] = field(default_factory=list)
    open_keys: list[Json] = field(default_factory=list)  # given to calls that have not succeeded yet
    writes_done: Counter[str] = field(default_factory=Counter)

    def remember(self, call: Call) -> None:
        self.history.append(call.past())
        if call.unknown:
            self.doubt(call.tool.name, call.input)
        if call.tool.effect == "read":
            return
        if key := call.idempotency_key:
            self.open_keys[:] = [each for each in self.open_keys if each["key"] != key]
        if call.status == "ok":
            self.writes_done[call.fingerprint] += 1
        elif key:
            self.open_keys.append({"tool": call.tool.name, "input": call.input, "key": key})

    def doubt(self, tool: str, input: Json) -> None:
        if (write := {"tool": tool, "input": input}) not in self.unknown_writes:
            self.unknown_writes.append(write)

    def join(self, parent: "Memory") -> None:
        """A sub-agent's writes are its parent's, or one that is started twice could repeat them."""
        for write in self.unknown_writes:
            parent.doubt(**write)
        self.unknown_writes = parent.unknown_writes
        if not self.history:
            self.conversation_id = parent.conversation_id
            self.open_keys, self.writes_done = parent.open_keys, parent.writes_done

    def new_key(self, call: Call) -> str:
        return digest(self.conversation_id, call.fingerprint, self.writes_done[call.fingerprint])[:32]

    def dump(self, unsettled: Iterable[Call] = ()) -> Json:
        after = Memory(**{each.name: copy(getattr(self, each.name)) for each in fields(self)})
        for call in unsettled:
            after.remember(call)
        return {
            "conversation_id": after.conversation_id,
            "history": [[past.tool, past.input, past.ok, past.outcome_unknown] for past in after.history],
            "unknown_writes": after.unknown_writes,
            "open_keys": after.open_keys,
            "writes_done": dict(after.writes_done),
        }

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> "Memory":
        history = [PastCall(*past) for past in saved["history"]]
        lists = list(saved["unknown_writes"]), list(saved["open_keys"])
        return cls(saved["conversation_id"], history, *lists, Counter(saved["writes_done"]))


class Loops:
    """Counts the turns in which each call failed or succeeded since the run last made progress."""

    def __init__(self) -> None:
        self.prior_failures: dict[str, int] = {}
        self._seen: dict[Hashable, None] = {}
        self._failures: dict[str, int] = {}
        self._successes: dict[str, int] = {}

    def note(self, call: Call) -> None:
        if call.status == "ok":
            self.prior_failures.pop(call.fingerprint, None)
        elif call.status != "skipped":
            _bump(self.prior_failures, call.fingerprint)

    def is_counted(self, fingerprint: str) -> bool:
        """Whether the call has been made since the run last made progress."""
        return fingerprint in self._failures or fingerprint in self._successes

    def forget(self, keep: int) -> None:
        for counts in (self.prior_failures, self._seen, self._failures, self._successes):
            keep_last(counts, keep)

    def count(self, calls: list[Call]) -> Repeats:
        known = len(self._seen)
        failed, succeeded = set(), set()
        for call in calls:
            if call.status == "ok":
                self._seen[call.fingerprint, call.novelty] = None
                if not call.policy.polling:
                    succeeded.add(call.fingerprint)
            elif call.status != "skipped":
                failed.add(call.fingerprint)
        if len(self._seen) > known:
            self._failures.clear()
            self._successes.clear()
        return Repeats(
            max([_bump(self._failures, each) for each in failed]) if failed else 0,
            max([_bump(self._successes, each) for each in succeeded]) if succeeded else 0,
        )


def keep_last(table: dict[Any, Any], keep: int) -> None:
    for key in list(table)[: max(0, len(table) - keep)]:
        del table[key]


def _bump(counts: dict[str, int], key: str) -> int:
    counts[key] = count = counts.get(key, 0) + 1
    return count
