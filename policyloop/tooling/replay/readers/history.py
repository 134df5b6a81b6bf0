"""Reads a Messages API history. It has no times, charges or retries, and of an error it has only the text."""

import re
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any, get_args

from policyloop.checks.content import TEXT_FIELDS, Json, blocks_of, of_type, text_of
from policyloop.policy.variables import ErrorFacts, ErrorKind
from policyloop.session import INTERRUPTED, MAY_HAVE_LANDED, events
from policyloop.tooling.replay.readers.hints import Hints
from policyloop.tooling.replay.recording import RecordedRun, Recording, returned, turn_of
from policyloop.tooling.replay.unknowns import DATES

NOT_IN_HISTORIES = DATES | {
    *(f"run.{name}" for name in ("elapsed", "cost_usd", "total_tokens", "context_tokens", "depth")),
    *(f"error.{name}" for name in ("type", "status", "code", "field", "value", "transient", "retry_after")),
    "call.attempt",
}
ONLY_IN_OUR_WORDS = {"error.kind", "error.outcome_unknown"}
_OUR_ERROR = re.compile(rf"Error \(({'|'.join(get_args(ErrorKind))})\): (.*)", re.DOTALL)
_NOT_RUN = re.compile(
    rf"The call was not run|There is no tool named|The reply .{{,40}}so the call was not run|The input must be"
    rf"|{re.escape(INTERRUPTED)}"
)
_NO_MESSAGES = "is neither a letter nor a history: expected messages, in an array or under `messages`"
_AT = 0.0


def read(record: Any, hints: Hints) -> Recording:
    """`record` is a list of messages, or an object with them and perhaps `id`, `system`, `tools` and `context`."""
    given = record if isinstance(record, dict) else {"messages": record}
    messages = check_messages(given.get("messages"))
    if not messages:
        raise ValueError(_NO_MESSAGES)
    if _problem(given.get("system")):
        raise ValueError(f"system {_problem(given['system'])}")
    systems = [given.get("system"), *(each["content"] for each in messages if each["role"] == "system")]
    tools = [each for each in given.get("tools") or () if isinstance(each, dict)]
    configured = events.Configured(_AT, {}, [block for each in systems for block in blocks_of(each)], tools, {})
    reader = _Reader(configured, given["context"] if isinstance(given.get("context"), dict) else {}, hints)

    spoken = [message for message in messages if message["role"] != "system"]
    for role, neighbours in groupby(spoken, key=itemgetter("role")):  # the API joins them into one
        if role == "assistant":
            reader.hear_model(list(neighbours))
        else:
            reader.hear_user(list(neighbours))
    reader.close_turn()
    if not reader.runs:
        raise ValueError("has no reply of the model to replay")
    return Recording("" if given.get("id") is None else str(given["id"]), reader.runs, reader.unknown)


@dataclass
class _Turn:
    ids: dict[str, str] = field(default_factory=dict)  # as the history has them, and as the events do
    all_ids: list[str] = field(default_factory=list)
    invalid: dict[str, list[ErrorFacts]] = field(default_factory=dict)
    declined: list[events.Answered] = field(default_factory=list)
    attempts: list[events.Event] = field(default_factory=list)
    answered: set[str] = field(default_factory=set)

    @property
    def was_left(self) -> bool:
        return len(self.answered) < len(self.all_ids)


class _Reader:
    def __init__(self, configured: events.Configured, context: Json, hints: Hints) -> None:
        self.runs: list[RecordedRun] = []
        self.unknown = NOT_IN_HISTORIES
        self._configured = configured
        self._context = context
        self._hints = hints
        self._prompt: list[Json] | None = []  # the messages that begin the next run. None while a run goes on
        self._turn = _Turn()
        self._ids: set[str] = set()
        self._is_summary = False

    def hear_model(self, messages: list[Json]) -> None:
        self.close_turn()
        if self._prompt is not None:
            started = events.RunStarted(_AT, "run", "letter", self._context, messages=self._prompt)
            self.runs.append(RecordedRun([self._configured, started, events.RunReady(_AT)]))
            self._prompt = None
        blocks = [block for message in messages for block in blocks_of(message["content"])]
        content = [self._use(block) if block["type"] == "tool_use" else block for block in blocks]
        reason = messages[-1].get("stop_reason")  # a dumped Message has one
        if reason not in ("max_tokens", "refusal"):
            reason = "tool_use" if self._turn.all_ids else "end_turn"
        self.runs[-1].events.append(events.Replied(_AT, reason, content, message=0, is_summary=self._is_summary))

    def _use(self, block: Json) -> Json:
        call_id = block["id"]
        while call_id in self._ids:  # some servers number each reply's calls from zero
            call_id = f"{call_id}_{len(self._ids)}"
        self._ids.add(call_id)
        self._turn.ids[block["id"]] = call_id
        self._turn.all_ids.append(call_id)
        return block if call_id == block["id"] else {**block, "id": call_id}

    def hear_user(self, messages: list[Json]) -> None:
        turn, said = self._turn, []
        for message in messages:
            for block in blocks_of(message["content"]):
                if block["type"] != "tool_result":
                    said.append(block)
                elif block["tool_use_id"] in turn.ids:
                    self._hear_result(turn.ids[block["tool_use_id"]], block)
        text = text_of(said) if len(said) == 1 else ""
        self._is_summary = bool(text and self.runs) and self._hints.asks_for_summary(text)
        if self._is_summary or (self.runs and not turn.all_ids and self._hints.sends_answer_back(text)):
            return
        # Words in the message that brings the results are a reminder to a run that goes on, and no new prompt.
        is_reminder = of_type("tool_result", messages[-1]["content"]) and not turn.was_left
        if not turn.all_ids or (said and not is_reminder):
            self._prompt = [{"role": "user", "content": said}] if said else []

    def _hear_result(self, call_id: str, result: Json) -> None:
        turn, content = self._turn, self._hints.strip(result.get("content") or "")
        if not result.get("is_error"):
            turn.attempts += [events.AttemptDue(_AT, call_id), returned(_AT, call_id, content)]
            turn.answered.add(call_id)
            return
        text = text_of(content)
        ours = _OUR_ERROR.match(text)
        kind: Any = ours[1] if ours else "failed"
        message = ours[2] if ours else text
        if not _NOT_RUN.match(message):
            message, landed, _ = message.partition(f"\n{MAY_HAVE_LANDED}")
            raised = events.Raised(_AT, call_id, ErrorFacts(kind, message=message), bool(landed))
            turn.attempts += [events.AttemptDue(_AT, call_id), raised]
            if not ours:
                self.unknown |= ONLY_IN_OUR_WORDS
        elif kind in ("invalid_input", "unknown_tool"):
            turn.invalid[call_id] = [ErrorFacts(kind, message=message)]
        elif "A person declined" in message:
            turn.declined.append(events.Answered(_AT, call_id, False, ""))
        elif kind != "denied":
            return
        turn.answered.add(call_id)

    def close_turn(self) -> None:
        turn = self._turn
        if turn.all_ids:
            opened = events.TurnOpened(_AT, turn.invalid)
            self.runs[-1].events += [opened, *turn.declined, *turn_of(_AT, turn.all_ids, turn.attempts)]
            self._turn = _Turn()


def check_messages(messages: Any) -> list[Json]:
    if not isinstance(messages, list):
        raise ValueError(_NO_MESSAGES)
    for index, message in enumerate(messages):
        role = message.get("role") if isinstance(message, dict) else None
        if role not in ("user", "assistant", "system"):
            raise ValueError(f"messages[{index}] needs a `role` of user or assistant, as in the Messages API")
        problem = _problem(message["content"]) if "content" in message else "is missing"
        if problem:
            raise ValueError(f"messages[{index}].content {problem}")
    return messages


def _problem(content: Any) -> str:
    if not isinstance(content, list):
        return "" if content is None or isinstance(content, str) else "is neither text nor an array of blocks"
    for block in content:
        if not isinstance(block, dict) or not isinstance(kind := block.get("type"), str):
            return "has a block with no `type`"
        for key in TEXT_FIELDS.get(kind, ()):
            if not isinstance(block.get(key), str):
                return f"has a {kind} block with no `{key}`"
        if kind == "tool_result" and (problem := _problem(block.get("content"))):
            return f"has a tool_result whose content {problem}"
    return ""
