"""Reads Claude Code's transcripts, as the hooks would have heard them.

A transcript has a row for each block of a reply and for each result, in the order in which they came about, among many
rows that are no part of the conversation. A sub-agent's rows are a chat of their own.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from policyloop.checks.content import Json, blocks_of, of_type, text_of
from policyloop.policy.claude_code import built_in_effects, is_relayed, refusal_kind
from policyloop.policy.variables import ErrorFacts
from policyloop.session import events
from policyloop.tooling.replay.readers.hints import Hints
from policyloop.tooling.replay.readers.history import NOT_IN_HISTORIES, ONLY_IN_OUR_WORDS
from policyloop.tooling.replay.recording import RecordedRun, Recording, returned

_MARKS = ("sessionId", "session_id", "parentUuid", "leafUuid", "isSnapshotUpdate")
_HOSTS_OWN = ("[Request interrupted by user", "<local-command-", "<bash-std")
# Older versions mark a call that did not run only by these words.
_REFUSED = ("<tool_use_error>", "The user doesn't want to ", "Claude requested permissions", "Permission to use ")
_AT = 0.0


class Result(NamedTuple):
    status: Literal["ok", "failed", "interrupted", "refused"]
    content: str


class Prompt(NamedTuple):
    text: str  # blank if it is not the user's
    cwd: str


@dataclass
class Transcript:
    """One conversation. Its replies are lists of blocks."""

    id: str
    is_sub_agent: bool
    items: list[Prompt | list[Json]] = field(default_factory=list)
    results: dict[str, Result] = field(default_factory=dict)
    origin: str = ""  # the session that it was forked from
    _rows: set[str] = field(default_factory=set)
    _reply_id: str | None = None

    def add(self, row: Json) -> None:
        if row.get("uuid") in self._rows:
            return
        if row.get("uuid"):
            self._rows.add(row["uuid"])
        self.origin = row.get("requestSessionId") or (row.get("forkedFrom") or {}).get("sessionId") or self.origin
        if row["type"] == "assistant":
            self._add_reply(row["message"])
        elif row["type"] == "user":
            self._add_users(row)
        elif row["type"] == "attachment" and row["attachment"].get("type") == "queued_command":
            self._add_prompt(row, row["attachment"].get("prompt"))

    def uses(self) -> Iterator[Json]:
        return (use for item in self.items if isinstance(item, list) for use in of_type("tool_use", item))

    def _add_reply(self, message: Json) -> None:
        if message.get("model") == "<synthetic>":  # the host's notice of a request that failed
            return
        last = self.items[-1] if self.items else None
        if not isinstance(last, list) or message.get("id") is None or message["id"] != self._reply_id:
            last = []
            self.items.append(last)
        self._reply_id = message.get("id")
        last += [block for block in blocks_of(message["content"]) if block["type"] in ("text", "tool_use")]

    def _add_users(self, row: Json) -> None:
        results = of_type("tool_result", row["message"]["content"])
        for block in results:
            self.results[block["tool_use_id"]] = _result(row, block)
        if not (results or row.get("isMeta") or row.get("isCompactSummary")):
            self._add_prompt(row, row["message"]["content"])

    def _add_prompt(self, row: Json, content: Any) -> None:
        text = text_of(blocks_of(content))
        if not text.startswith(_HOSTS_OWN):
            self.items.append(Prompt("" if is_relayed(text) or self.is_sub_agent else text, row.get("cwd") or ""))


def _result(row: Json, block: Json) -> Result:
    content = block.get("content") or ""
    if not isinstance(content, str):
        content = text_of(content)
    if not block.get("is_error"):
        return Result("ok", content)
    if row.get("toolCallEnded") == "stopped_during_run":
        return Result("interrupted", content)
    return Result("refused" if row.get("toolDenialKind") or content.startswith(_REFUSED) else "failed", content)


def gathered(values: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """A file's values, with the rows of each conversation put together as a `Transcript`. Those come last."""
    transcripts: dict[str, tuple[int, Transcript]] = {}
    is_transcript = False
    for line, value in values:
        is_typed = (
            isinstance(value, dict) and isinstance(value.get("type"), str) and not {"role", "messages"} & {*value}
        )
        is_transcript = is_transcript or (is_typed and any(mark in value for mark in _MARKS))
        if not (is_transcript and is_typed):
            yield line, value
        elif value["type"] in ("user", "assistant", "attachment"):
            agent = value.get("agentId") or value.get("parent_tool_use_id") or (value.get("isSidechain") and "agent")
            name = "/".join(str(part) for part in (value.get("sessionId") or value.get("session_id"), agent) if part)
            try:
                transcripts.setdefault(name, (line, Transcript(name, bool(agent))))[1].add(value)
            except (LookupError, TypeError, AttributeError) as error:
                yield line, ValueError(f"is a damaged row of a Claude Code transcript: {type(error).__name__}: {error}")
    for line, transcript in transcripts.values():
        if any(isinstance(item, list) for item in transcript.items):  # a session may end before the model says a word
            yield line, transcript


def read(record: Any, hints: Hints) -> Recording | None:
    if not isinstance(record, Transcript):
        return None
    runs: list[RecordedRun] = []
    prompts: list[str] = []
    cwd, is_open = "", False
    for item in record.items:
        if isinstance(item, Prompt):
            prompts += [item.text] if item.text else []
            cwd = item.cwd or cwd
            continue
        if is_open and prompts:
            runs[-1].events.append(events.HostEnded(_AT))
        if prompts or not is_open:
            runs.append(_run(prompts, cwd, record.is_sub_agent))
            prompts = []
        is_open = bool(of_type("tool_use", item))
        if is_open:
            runs[-1].events += _turn(item, record.results)
        elif record.is_sub_agent or not text_of(item).strip():
            runs[-1].events.append(events.HostEnded(_AT))
        else:
            runs[-1].events.append(events.Replied(_AT, "end_turn", item, message=0))
    return Recording(record.id, runs, NOT_IN_HISTORIES | ONLY_IN_OUR_WORDS)


def _run(prompts: list[str], cwd: str, is_sub_agent: bool) -> RecordedRun:
    messages = [{"role": "user", "content": "\n\n".join(prompts)}] if prompts else []
    configured = events.Configured(_AT, {}, None, [], built_in_effects())
    started = events.RunStarted(_AT, "run", "letter", {}, "hooks", messages, depth=int(is_sub_agent))
    return RecordedRun([configured, started, events.RunReady(_AT)], places={"cwd": cwd} if cwd else {})


def _turn(reply: list[Json], results: dict[str, Result]) -> Iterator[events.Event]:
    yield events.Replied(_AT, "tool_use", reply, message=0)
    yield events.TurnOpened(_AT)
    for use in of_type("tool_use", reply):
        yield from _call(use["id"], results.get(use["id"], Result("refused", "The transcript has no result.")))
        yield events.CallEnded(_AT, use["id"])
    yield events.TurnEnded(_AT)


def _call(call_id: str, result: Result) -> Iterator[events.Event]:
    text = result.content
    if result.status == "refused":
        kind = refusal_kind(text)
        if kind == "denied":  # the host shows no hook a call that it finds invalid
            yield events.CallDue(_AT, call_id)
        yield events.HostRefused(_AT, call_id, ErrorFacts(kind, message=text))
        return
    yield events.CallDue(_AT, call_id)
    yield events.AttemptDue(_AT, call_id)
    if result.status == "ok":
        yield returned(_AT, call_id, text)
    else:
        yield events.Raised(_AT, call_id, ErrorFacts(message=text))
