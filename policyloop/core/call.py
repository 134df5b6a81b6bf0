"""One `tool_use` block on its way to a `tool_result`."""

import math
from typing import Any, Literal

from msgspec import Struct

from policyloop.checks.content import Content, Json, error_result, with_note
from policyloop.checks.fingerprint import digest
from policyloop.core.accounts import OVER_QUOTA, Share
from policyloop.core.decision import Decision, PendingCall
from policyloop.core.memory import Claim, Identity, Past
from policyloop.policy.variables import OUTAGES, Effect, ErrorFacts

MAY_HAVE_LANDED = "The outcome is unknown: the call may have taken effect."
INTERRUPTED = "The call was interrupted before it gave a result."
NEVER_BEGAN = "The call was not run, because the run was interrupted first."

# A call goes from "new" through "admitted" and "running" to "ok" or "failed". It may be answered without running:
# "invalid" and "refused" count as failures, and "skipped" does not.
CallStatus = Literal["new", "admitted", "running", "ok", "failed", "invalid", "refused", "skipped"]


class Answer(Struct, frozen=True, omit_defaults=True):
    """What a person said of a call."""

    approved: bool
    digest: str  # of the call that they were shown
    rule: str = ""  # that asked
    by: str = ""
    reason: str = ""
    is_expired: bool = False
    earlier_rules: list[str] = []  # whose questions about the call were approved before this one


class Call(Struct, kw_only=True, omit_defaults=True):
    id: str
    tool: str
    turn: int
    written: Any  # the input as the model wrote it
    is_edited: bool = False  # a person has put another in its place
    is_listed: bool = True  # false for a call that another tool made, which no message shows

    given: Json = {}  # what the tool gets
    input: Json = {}  # what rules see: the same, with the schema's defaults filled in
    effect: Effect = "write"
    is_likely_read: bool = False
    is_polling: bool = False
    fingerprint: str = ""
    identity: Identity | None = None
    labels: list[str] = []  # they join the chat's if it runs

    status: CallStatus = "new"
    is_due: bool = False  # its turn to run has come, so later calls see it in `run.history`
    is_charged: bool = False  # it counts against the budget
    is_settled: bool = False  # its result is final
    prior_failures: int = 0
    question: PendingCall | None = None
    answer: Answer | None = None
    idempotency_key: str = ""
    breaker_key: str = ""
    claim: Claim | None = None
    shares: list[Share] = []  # of quotas, to be taken before its first attempt

    attempt: int = 0
    began_at: float = 0.0  # of its latest attempt
    may_have_landed: bool = False  # one of its attempts that failed
    has_inner_calls: bool = False  # a sub-agent made calls within it
    retry_in: float | None = None  # seconds until the next attempt, if there is to be one
    content: Content = ""
    is_redacted: bool = False
    novelty: str = ""  # a success is progress unless the run has seen this before
    error: ErrorFacts | None = None
    other_errors: list[ErrorFacts] = []  # `error` again, about each further violation of the schema
    stop: Decision | None = None  # a rule on its result ends the run, once the call has ended
    advice: str = ""  # the hint of the tool's own `ToolError`
    notes: list[str] = []
    decisions: list[Decision] = []  # kept here until the turn closes, so that a faster read does not change their order

    @property
    def is_unknown(self) -> bool:
        """Whether this is a write that may have taken effect, were the run to end now."""
        if self.status == "running":
            return self.effect == "write"
        return self.error is not None and self.error.outcome_unknown

    @property
    def is_read(self) -> bool:
        return self.effect == "read" or self.is_likely_read

    @property
    def is_declined(self) -> bool:
        """Whether a person said no. A question that has expired does not count."""
        return self.answer is not None and not (self.answer.approved or self.answer.is_expired)

    @property
    def may_pass_quotas(self) -> bool:
        return self.answer is not None and self.answer.approved and self.answer.digest == self.digest + OVER_QUOTA

    def gives_back(self, shares: list[Share]) -> bool:
        """Whether shares that it took are free again: it did not run after all, or is a write that surely failed."""
        has_failed = self.is_settled and self.status == "failed" and not self.is_read
        return (has_failed or self.shares != shares) and not self.may_have_landed

    @property
    def is_failure(self) -> bool:
        return self.status in ("failed", "invalid", "refused")

    @property
    def may_begin(self) -> bool:
        """Whether its next step is an attempt."""
        return self.status == "admitted" or self.retry_in is not None

    @property
    def digest(self) -> str:
        return digest(self.tool, self.input)

    @property
    def keys(self) -> list[str]:
        """Another spelling of this call shares one of these."""
        return self.identity.exact if self.identity else [self.fingerprint]

    @property
    def keeps_claim(self) -> bool:
        if self.claim is None:
            return False
        return self.is_unknown or self.status == "running" or (self.status == "ok" and not self.claim.only_in_doubt)

    @classmethod
    def of(cls, past: Past) -> "Call":
        """A call that has ended, to be read again under another policy."""
        return cls(id=past.id, tool=past.tool, turn=0, written=past.input, given=past.input, input=past.input)

    def use(self) -> Json:
        return {"type": "tool_use", "id": self.id, "name": self.tool, "input": self.written}

    def past(self, run_id: str, at: float) -> Past:
        is_outage = self.error.kind in OUTAGES if self.error else self.status == "running"
        return Past(
            self.tool,
            self.input,
            self.status == "ok",
            self.is_unknown,
            id=self.id,
            run_id=run_id,
            at=at,
            effect=self.effect,
            fingerprint=self.fingerprint,
            identity=self.identity,
            labels=self.labels if self.attempt or self.status == "ok" else [],
            content=self.content if self.status == "ok" else None,
            is_redacted=self.is_redacted,
            idempotency_key=self.idempotency_key,
            claim=self.claim,
            is_likely_read=self.is_likely_read,
            is_outage=is_outage,
            has_inner_calls=self.has_inner_calls,
        )

    def past_so_far(self, at: float) -> Past:
        """As a call beside it sees it: not yet a success, whichever of the two ends first."""
        return Past(self.tool, self.input, id=self.id, at=at, effect=self.effect)

    def result(self) -> Json:
        """The `tool_result`. It is true at every moment, so a run can end in mid-call."""
        if self.status != "ok":
            parts = [self._diagnostic(), self.advice, *self.notes]
            return error_result(self.id, "\n\n".join(part for part in parts if part))
        content = self.content
        for note in self.notes:
            content = with_note(content, note)
        return {"type": "tool_result", "tool_use_id": self.id, "content": content}

    def _diagnostic(self) -> str:
        error = self.error
        if self.status == "running":
            return interrupted(self.effect)
        if error is None:
            return NEVER_BEGAN
        if self.status == "skipped":
            return error.message
        lines = [f"Error ({error.kind}): {error.message}"]
        if error.field and self.status == "failed":
            received = f"; received {error.value}" if error.value else ""
            lines.append(f"Field: {error.field}{received}")
        if error.outcome_unknown:
            lines.append(MAY_HAVE_LANDED)
        elif error.retry_after_seconds:
            lines.append(f"It can be tried again in {math.ceil(error.retry_after_seconds)} seconds.")
        return "\n".join(lines)


def interrupted(effect: Effect) -> str:
    """The result of a call that began and never ended."""
    text = f"Error (failed): {INTERRUPTED}"
    return f"{text}\n{MAY_HAVE_LANDED}" if effect == "write" else text
