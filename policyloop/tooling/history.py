"""Reads a Messages API history, alone or in a letter, as a recording."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any, get_args

from policyloop import dlq
from policyloop.checks.content import Content, Json, blocks_of, of_type, text_of
from policyloop.checks.fault import Fault
from policyloop.core.call import INTERRUPTED, MAY_HAVE_LANDED, Signature
from policyloop.policy import Policy, Template
from policyloop.policy.expressions import MAX_VALUE_CHARS
from policyloop.policy.variables import ErrorFacts, ErrorKind
from policyloop.tooling.journal import read_journal
from policyloop.tooling.recording import NEVER_TOLD, Attempt, Break, RecordedCall, Recording, Request
from policyloop.tooling.rehearsal import signatures

_NOT_IN_HISTORIES = NEVER_TOLD | {
    *(f"run.{name}" for name in ("elapsed", "cost_usd", "total_tokens", "context_tokens")),
    *(f"error.{name}" for name in ("type", "status", "code", "field", "value", "transient", "retry_after")),
    "call.attempt",
}
_ONLY_IN_OUR_WORDS = {"error.kind", "error.outcome_unknown"}
_OUR_ERROR = re.compile(rf"Error \(({'|'.join(get_args(ErrorKind))})\): (.*)", re.DOTALL)
_NOT_RUN = ("The call was not run", "There is no tool named", "The reply was cut off", "The input must be", INTERRUPTED)
_BLOCK_TEXTS = {"text": ("text",), "tool_use": ("id", "name"), "tool_result": ("tool_use_id",)}


class Hints:
    """Knows the engine's own words in a history, by the hints of the policies at hand."""

    def __init__(self, policies: Iterable[Policy]) -> None:
        hints = [hint for policy in policies for hint in policy.hints.values()]
        # One with no words of its own could be taken for any last line of a result.
        worded = (hint for hint in hints if any(isinstance(part, str) and part.strip() for part in hint.parts))
        known = dict.fromkeys(map(_pattern, worded))
        self._longest = max(len(hint.source) + MAX_VALUE_CHARS * (len(hint.parts) // 2) for hint in hints) + 2
        self._note = re.compile(rf"\n\n(?:{'|'.join(known) or '(?!)'})\Z")
        self._summary = re.compile("|".join(_pattern(hint) for hint in hints if hint.name == "summary"), re.DOTALL)

    def strip(self, content: Content) -> Content:
        if not isinstance(content, str):
            return [part for part in content if part["type"] != "text" or not self._note.match(f"\n\n{part['text']}")]
        while note := self._note.search(content, len(content) - self._longest):
            content = content[: note.start()]
        return content

    def asks_for_summary(self, text: str) -> bool:
        return bool(self._summary.fullmatch(text))


def _pattern(hint: Template) -> str:
    parts = list(hint.parts)
    parts[0] = str(parts[0]).lstrip()
    parts[-1] = str(parts[-1]).rstrip()
    return "".join(re.escape(part) if isinstance(part, str) else f".{{0,{MAX_VALUE_CHARS}}}?" for part in parts)


def read(value: Any, hints: Hints) -> Recording:
    """Raises ValueError for what is neither a history nor a letter."""
    given = value if isinstance(value, dict) else {"messages": value}
    letter = dlq.check(given) if {"first_id", "version"} <= given.keys() else None
    messages = _checked(given.get("messages"))
    context = given["context"] if isinstance(given.get("context"), dict) else {}
    tools = _tools(given.get("tools") or [], [*messages, (letter and letter["pending"]) or {}])
    recording = Recording("" if given.get("id") is None else str(given["id"]), [], _NOT_IN_HISTORIES, context, tools)
    journal = letter["run"].get("journal", []) if letter else []
    if letter and sum("reply" in entry for entry in journal) >= letter["run"]["turn"]:
        read_journal(recording, letter, journal)
    else:
        _read_history(recording, messages, hints)
    return recording


def _tools(definitions: list[Any], messages: list[Json]) -> dict[str, Signature] | None:
    """Only the schemas of tools that were called are compiled: most records list many more."""
    schemas = {
        each["name"]: each.get("input_schema") for each in definitions if isinstance(each, dict) and "name" in each
    }
    if not schemas:
        return None
    called = {use["name"] for message in messages for use in of_type("tool_use", message.get("content"))}
    return dict.fromkeys(schemas, Signature()) | signatures((name, schemas[name]) for name in called & schemas.keys())


def _checked(messages: Any) -> list[Json]:
    if not isinstance(messages, list) or not messages:
        raise ValueError("is neither a letter nor a history: expected messages, in an array or under `messages`")
    for index, message in enumerate(messages):
        role = message.get("role") if isinstance(message, dict) else None
        if role in ("tool", "function", "developer") or (role and message.get("tool_calls")):
            raise ValueError(f"messages[{index}] is in OpenAI's format: replay reads tool_use and tool_result blocks")
        if role not in ("user", "assistant", "system"):
            raise ValueError(f"messages[{index}] needs a `role` of user or assistant, as in the Messages API")
        if problem := "is missing" if "content" not in message else _problem(message["content"]):
            raise ValueError(f"messages[{index}].content {problem}")
    return messages


def _problem(content: Any) -> str:
    if not isinstance(content, list):
        return "" if content is None or isinstance(content, str) else "is neither text nor an array of blocks"
    for block in content:
        if not isinstance(block, dict) or not isinstance(kind := block.get("type"), str):
            return "has a block with no `type`"
        for key in _BLOCK_TEXTS.get(kind, ()):
            if not isinstance(block.get(key), str):
                return f"has a {kind} block with no `{key}`"
        if kind == "tool_result" and (problem := _problem(block.get("content"))):
            return f"has a tool_result whose content {problem}"
    return ""


def _read_history(recording: Recording, messages: list[Json], hints: Hints) -> None:
    run: list[Request | Break] = []
    asked: dict[str, RecordedCall] = {}
    is_summary = False
    spoken = [message for message in messages if message["role"] != "system"]
    for role, neighbours in groupby(spoken, key=itemgetter("role")):  # the API joins them into one
        blocks: list[Json] = []
        for message in neighbours:
            blocks += (last := blocks_of(message["content"]))
        if role == "assistant":
            asked = defaultdict(RecordedCall)
            calls = [asked[block["id"]] for block in blocks if block["type"] == "tool_use"]
            if (reason := message.get("stop_reason")) not in ("max_tokens", "refusal"):  # a dumped Message has one
                reason = "tool_use" if calls else "end_turn"
            if not run:
                recording.runs.append(run)
            run.append(Request(blocks, reason, calls, is_summary=is_summary))
            continue
        said = []
        for block in blocks:
            if block["type"] != "tool_result":
                said.append(block)
            elif (call := asked.get(block["tool_use_id"])) and not _read_result(call, block, hints):
                recording.unknown |= _ONLY_IN_OUR_WORDS
        is_summary = len(said) == 1 and hints.asks_for_summary(text_of(said))
        # Words in the message that brings the results are a reminder to a run that goes on, and no new prompt.
        if not asked or (said and not is_summary and (not of_type("tool_result", last) or _was_left(asked.values()))):
            run = []
    if not recording.runs:
        raise ValueError("has no reply of the model to replay")


def _was_left(calls: Iterable[RecordedCall]) -> bool:
    return any(not (call.attempts or call.rejected or call.declined) for call in calls)


def _read_result(call: RecordedCall, result: Json, hints: Hints) -> bool:
    """Returns whether it tells the kind of its error, if it has one."""
    content = hints.strip(result.get("content") or "")
    if not result.get("is_error"):
        call.attempts.append(Attempt(content))
        return True
    text = text_of(content)
    ours = _OUR_ERROR.match(text)
    kind: Any = ours[1] if ours else "failed"
    message = ours[2] if ours else text
    if not message.startswith(_NOT_RUN):
        message, landed, _ = message.partition(f"\n{MAY_HAVE_LANDED}")
        call.attempts.append(Attempt(Fault(kind, message=message, may_have_landed=bool(landed))))
        return bool(ours)
    call.declined = "A person declined" in message
    if kind in ("invalid_input", "unknown_tool"):
        call.rejected = ErrorFacts(kind, message=message)
    return True
