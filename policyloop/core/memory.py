"""What a chat remembers of its calls. All of it follows from the list of past calls, which sub-agents share."""

from collections import Counter

from msgspec import Struct, field
from msgspec.structs import replace

from policyloop.policy.variables import Effect, PastCall


class Identity(Struct, frozen=True, omit_defaults=True):
    """What makes two calls the same write. `identity.py` works it out."""

    exact: list[str] = []  # two spellings of one call share at least one of these
    loose: str = ""  # a reworded call shares this too
    revision: str = ""  # of the policy; under another one the keys are worked out again


class Claim(Struct, frozen=True, omit_defaults=True):
    """A write's place in the store: it is the chat's write number `number` with this key, counted from 0."""

    key: str
    number: int
    only_in_doubt: bool = False  # it is given up if the write succeeds


class Past(PastCall, omit_defaults=True):
    """A call that has ended. Rules see the fields of `PastCall`."""

    id: str = ""
    run_id: str = ""
    at: float = 0.0
    effect: Effect = "write"
    fingerprint: str = ""
    identity: Identity | None = None  # a read has none
    labels: list[str] = field(default_factory=list)
    idempotency_key: str = ""
    claim: Claim | None = None
    is_likely_read: bool = False
    is_outage: bool = False  # it ended in a timeout, an outage or an interruption
    is_redacted: bool = False  # something in its result was hidden
    is_server: bool = False  # the API ran it
    has_inner_calls: bool = False  # a sub-agent made calls within it
    is_twin: bool = False  # another branch of the chat made it
    is_inherited: bool = False  # a sub-agent learnt of it from its parent
    is_in_messages: bool = False  # only while it is serialised: `content` is left out, as a message has it

    @property
    def has_effect(self) -> bool:
        """Whether it has changed something, or may have."""
        return self.effect != "read" and (self.ok or self.outcome_unknown)


class Memory(Struct, omit_defaults=True):
    history: list[Past] = []
    labels: list[str] = []
    has_redactions: bool = False
    unknown_writes: list[Past] = []
    to_check: list[str] = []  # the ids of those that no earlier run has left a letter for
    # A success with no other write or user message since. The calls whose sub-agents came after it are listed too.
    last_writes: list[Past] = []
    # Successes learnt of since the user's last message: another branch's, or one that was in doubt.
    held: list[Past] = []
    done: dict[str, int] = {}  # how often a write has succeeded, by each of its keys
    open_keys: list[Past] = []  # calls that were given an idempotency key, and have not succeeded yet
    claims: dict[str, int] = {}  # the number of the next claim, by its key

    def remember(self, past: Past) -> None:
        self.history.append(past)
        self.has_redactions |= past.is_redacted
        if past.labels:
            self.labels = list(dict.fromkeys([*self.labels, *past.labels]))
        if past.outcome_unknown:
            self.unknown_writes.append(past)
            if not (past.is_twin or past.is_inherited):
                self.to_check.append(past.id)
        if past.effect == "read":
            return
        if past.idempotency_key:
            self.open_keys = [each for each in self.open_keys if each.idempotency_key != past.idempotency_key]
            if not past.ok:
                self.open_keys.append(past)
        if past.claim:
            self.claims[past.claim.key] = max(past.claim.number + 1, self.claims.get(past.claim.key, 0))
        if not past.has_effect:
            return
        if past.ok:
            self._count_done(past)
        if past.is_twin:
            if past.ok:
                self.held.append(past)
        elif not past.is_likely_read:
            inner = self.last_writes if past.has_inner_calls else []
            self.last_writes = [*inner, past] if past.ok else inner

    def settle(self, run_id: str, write_id: str, happened: bool, result: str) -> Past:
        """A write is now done, and held like one that has just succeeded, or else free to run again."""
        doubted = next(past for past in self.unknown_writes if (past.run_id, past.id) == (run_id, write_id))
        known = replace(doubted, ok=happened, outcome_unknown=False, content=result if happened else None)
        self.unknown_writes = [past for past in self.unknown_writes if past is not doubted]
        self.to_check = [each for each in self.to_check if each != write_id]
        self.history[:] = [known if (past.run_id, past.id) == (run_id, write_id) else past for past in self.history]
        if happened:
            self.open_keys = [past for past in self.open_keys if (past.run_id, past.id) != (run_id, write_id)]
            self.held.append(known)
            self._count_done(known)
        return known

    def _count_done(self, past: Past) -> None:
        if past.identity:
            for key in {*past.identity.exact, past.identity.loose} - {""}:
                self.done[key] = self.done.get(key, 0) + 1

    def hear_user(self) -> None:
        """The user has spoken, and may want something done again."""
        self.last_writes = []
        self.held = []
        self.to_check = []
        self.unknown_writes = [past for past in self.unknown_writes if not past.is_likely_read]

    def latest(self, count: int, since: float) -> "Memory":
        """With only the latest calls. Each tool's writes are counted apart, so that no other call can push one out."""
        kept: list[Past] = []
        counts: Counter[tuple[str, str]] = Counter()
        for past in reversed(self.history):
            kind = ("unknown" if past.outcome_unknown else "done", past.tool) if past.has_effect else ("other", "")
            if counts[kind] < count and past.at > since:
                counts[kind] += 1
                kept.append(past)
        if len(kept) == len(self.history):
            return self
        memory = Memory.of(kept[::-1])
        memory.labels = self.labels
        # What a user's message has cleared stays so.
        doubted = {(past.run_id, past.id) for past in self.unknown_writes}
        memory.unknown_writes = [past for past in memory.unknown_writes if (past.run_id, past.id) in doubted]
        memory.to_check = [each for each in memory.to_check if each in self.to_check]
        memory.last_writes = memory.last_writes if self.last_writes else []
        memory.held = [past for past in self.held[-count:] if past.at > since]
        memory.has_redactions = self.has_redactions
        memory.claims = dict(list(self.claims.items())[-count:])  # the store keeps a claim for longer
        return memory

    @classmethod
    def of(cls, history: list[Past]) -> "Memory":
        memory = cls()
        for past in history:
            memory.remember(past)
        return memory
