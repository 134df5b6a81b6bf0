"""One `tool_use` block on its way to a `tool_result`, and the words in which the model hears of a failure."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from policyloop.checks.schema import InputSchema
from policyloop.core.decision import Decision
from policyloop.policy import ToolPolicy
from policyloop.policy.variables import CallFacts, Effect, ErrorFacts, PastCall, ToolFacts

Json = dict[str, Any]
Content = str | list[Json]
Scrub = Callable[[str], str]

MAY_HAVE_LANDED = "The outcome is unknown: the call may have taken effect."
INTERRUPTED = "The call was interrupted before it gave a result."
_NEVER_BEGAN = "The call was not run, because the run was interrupted first."
MAX_BASE64_CHARS = {"image": 5 * 2**20, "document": 24 * 2**20}  # one larger would make the history unsendable


class Signature(NamedTuple):
    """What the core knows of a tool, beyond its policy."""

    schema: InputSchema | None = None
    defaults: Json | None = None  # the schema again, if it has any default
    effect: Effect | None = None  # what the tool says of itself, which counts only if the policy trusts it
    parse: Callable[[Json], Json] | None = None  # the input as the tool's own types read it
    wants_key: bool = False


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


def error_result(call_id: str, text: str) -> Json:
    return {"type": "tool_result", "tool_use_id": call_id, "content": text, "is_error": True}


def with_note(content: Content, note: str) -> Content:
    return f"{content}\n\n{note}" if isinstance(content, str) else [*content, {"type": "text", "text": note}]


def text_of(content: Content, separator: str = "\n") -> str:
    if isinstance(content, str):
        return content
    return separator.join(block["text"] for block in content if block["type"] == "text")


def sendable(text: str) -> str:
    """Text without lone surrogates, which no request can carry."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def capped(text: str, limit: int, missing: int = 0) -> str:
    """The head and tail of a text, in `limit` characters with the mark of the cut. `missing` were cut before."""
    if len(text) > limit or missing:
        mark, whole = "\n[... {} characters cut ...]\n", len(text) + missing
        kept = min(len(text), max(0, limit - len(mark.format(whole))))
        text = text[: kept - kept // 2] + mark.format(whole - kept) + text[len(text) - kept // 2 :]
    return sendable(text)


def capped_content(content: Content, limit: int) -> Content:
    if isinstance(content, str):
        return capped(content, limit)
    blocks = [_sendable_block(block) for block in content]
    texts = [_readable(block) for block in blocks]
    if sum(map(len, texts)) <= limit:
        return blocks
    others = [block for block, text in zip(blocks, texts, strict=True) if not text]
    return [{"type": "text", "text": capped("\n".join(filter(None, texts)), limit)}, *others]


def _readable(block: Json) -> str:
    """All the text in a block, a document's and a search result's too."""
    source = block["source"] if isinstance(block.get("source"), dict) else {}
    inner = source.get("data") if source.get("type") == "text" else source.get("content", block.get("content"))
    if isinstance(inner, list):
        return "\n".join(_readable(each) for each in inner if isinstance(each, dict))
    return str(block.get("text") or inner or "")


def _sendable_block(block: Json) -> Json:
    source = (block.get("source") or {}) if block["type"] in MAX_BASE64_CHARS else {}
    if source.get("type") == "base64" and len(source.get("data", "")) > MAX_BASE64_CHARS[block["type"]]:
        return {"type": "text", "text": f"[This {block['type']} was left out: it is larger than the API accepts.]"}
    return block
