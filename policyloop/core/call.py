"""One `tool_use` block on its way to a `tool_result`, and the words in which the model hears of a failure."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from policyloop.checks.content import Content, Json, error_result, with_note
from policyloop.checks.schema import InputSchema
from policyloop.checks.violation import Violation
from policyloop.core.decision import Decision
from policyloop.policy import ToolPolicy
from policyloop.policy.variables import CallFacts, Effect, ErrorFacts, PastCall, ToolFacts

Scrub = Callable[[str], str]

MAY_HAVE_LANDED = "The outcome is unknown: the call may have taken effect."
INTERRUPTED = "The call was interrupted before it gave a result."
_NEVER_BEGAN = "The call was not run, because the run was interrupted first."


class Signature(NamedTuple):
    """What the core knows of a tool, beyond its policy."""

    schema: InputSchema | None = None
    defaults: Json | None = None  # the schema again, if it has any default
    effect: Effect | None = None  # what the tool's own code declares
    parse: Callable[[Json], Json] | None = None  # the input as the tool's own types read it
    wants_key: bool = False
    claimed_effect: Effect | None = None  # what an MCP server says, which counts only if the policy trusts it
    validate: Callable[[Json], list[Violation]] | None = None  # the tool's own validators, for input that fits `schema`


@dataclass(slots=True, kw_only=True)
class Call(CallFacts):
    """`input` is what rules see. `given` is what the tool gets: the same, with defaults left for it to apply."""

    tool: ToolFacts
    policy: ToolPolicy
    turn: int
    given: Json
    # "invalid" and "failed" go to `tool_error` rules. They and "refused" count as failures; "skipped" does not.
    status: Literal["new", "running", "ok", "invalid", "failed", "refused", "skipped"] = "new"
    content: Content = ""
    novelty: Hashable = None  # a success is progress unless the run has seen this before
    error: ErrorFacts | None = None
    other_errors: list[ErrorFacts] = field(default_factory=list)  # `error` again, about each further violation
    advice: str = ""  # the hint of the tool's own `ToolError`
    notes: list[str] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    idempotency_key: str = ""
    settled: bool = False

    @property
    def unknown(self) -> bool:
        """Whether this is a write that may have taken effect, were the run to end now."""
        if self.status == "running":
            return self.tool.effect == "write"
        return self.error is not None and self.error.outcome_unknown

    def past(self) -> PastCall:
        return PastCall(self.tool.name, self.input, self.status == "ok", self.unknown)

    def diagnostic(self) -> str:
        if self.status == "running":
            return interrupted(self.tool.effect)
        if self.error is None or self.status == "skipped":
            return self.error.message if self.error else _NEVER_BEGAN
        lines = [f"Error ({self.error.kind}): {self.error.message}"]
        if self.error.field and self.status == "failed":
            received = f"; received {self.error.value}" if self.error.value else ""
            lines.append(f"Field: {self.error.field}{received}")
        if self.error.retry_after_seconds and not self.error.outcome_unknown:
            lines.append(f"It can be tried again in {math.ceil(self.error.retry_after_seconds)} seconds.")
        return "\n".join([*lines, MAY_HAVE_LANDED] if self.error.outcome_unknown else lines)

    def result(self) -> Json:
        """The `tool_result`. It is true at every moment, so a run can be stored in mid-call."""
        if self.status != "ok":
            return error_result(self.id, "\n\n".join(filter(None, [self.diagnostic(), self.advice, *self.notes])))
        content = self.content
        for note in self.notes:
            content = with_note(content, note)
        return {"type": "tool_result", "tool_use_id": self.id, "content": content}


@dataclass(slots=True)
class Turn:
    calls: list[Call]
    write_unknown: bool = False
    answers: dict[str, bool] = field(default_factory=dict)  # what a person said of each call

    def batches(self) -> list[list[Call]]:
        """Reads that follow one another run together. Any other call runs alone, in the order asked."""
        batches: list[list[Call]] = []
        for call in self.calls:
            if batches and call.tool.effect == "read" == batches[-1][0].tool.effect:
                batches[-1].append(call)
            else:
                batches.append([call])
        return batches


def interrupted(effect: Effect) -> str:
    return f"Error (failed): {INTERRUPTED}" + (f"\n{MAY_HAVE_LANDED}" if effect == "write" else "")
