"""What a history or a letter tells of its runs, as steps to play again, and what it cannot tell."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from itertools import groupby
from operator import itemgetter
from typing import Any, get_args

from policyloop import dlq
from policyloop.core.call import INTERRUPTED, MAY_HAVE_LANDED, Content, Json, Signature, text_of
from policyloop.core.conversation import blocks_of, of_type
from policyloop.core.decision import ENDINGS
from policyloop.core.fault import Fault
from policyloop.core.usage import Charge
from policyloop.policy import Policy, Template
from policyloop.policy.expressions import MAX_VALUE_CHARS
from policyloop.policy.variables import ErrorFacts, ErrorKind, PastCall
from policyloop.tooling.rehearsal import signatures
from policyloop.tooling.unknowns import SUB_AGENTS

_NEVER_TOLD = frozenset({"run.depth"})
_NOT_IN_HISTORIES = _NEVER_TOLD | {
    *(f"run.{name}" for name in ("elapsed", "cost_usd", "total_tokens", "context_tokens")),
    *(f"error.{name}" for name in ("type", "status", "code", "field", "value", "transient", "retry_after")),
    "call.attempt",
}
_ONLY_IN_OUR_WORDS = {"error.kind", "error.outcome_unknown"}
_OUR_ERROR = re.compile(rf"Error \(({'|'.join(get_args(ErrorKind))})\): (.*)", re.DOTALL)
_NOT_RUN = ("The call was not run", "There is no tool named", "The reply was cut off", "The input must be", INTERRUPTED)
_CUT = re.compile(r"\n\[\.\.\. \d+ characters cut \.\.\.\]\n")
_BLOCK_TEXTS = {"text": ("text",), "tool_use": ("id", "name"), "tool_result": ("tool_use_id",)}
_FAULT_FIELDS = [each.name for each in fields(Fault)]


@dataclass(slots=True)
class Attempt:
    outcome: Content | Fault
    at: float = 0.0  # when it ended
    charges: int = 0  # how much of the ledger was spent by then


@dataclass(slots=True)
class RecordedCall:
    attempts: list[Attempt] = field(default_factory=list)
    rejected: ErrorFacts | None = None  # it was invalid, or met an open breaker
    declined: bool = False


@dataclass(slots=True)
class Request:
    """A request to the model: its reply's content, or how it failed."""

    outcome: list[Json] | Fault
    stop_reason: str = ""
    calls: list[RecordedCall] = field(default_factory=list)
    at: float = 0.0
    charges: int = 0
    context_tokens: int = 0
    is_summary: bool = False
    is_pending: bool = False  # nobody has answered its questions yet
    grant: dict[str, float] | None = None  # what came with the answers


@dataclass(slots=True)
class Break:
    """Where the recorded run ended. `cause` is a decision that no policy made; a `grant` says that it was resumed."""

    cause: Json | None
    grant: dict[str, float] | None


@dataclass
class Recording:
    """A conversation. `unknown` names the variables that it cannot tell."""

    id: str
    runs: list[list[Request | Break]]
    unknown: frozenset[str]
    context: Json
    tools: dict[str, Signature] | None
    letter: dlq.Letter | None = None
    earlier: list[PastCall] = field(default_factory=list)  # the calls that a letter's run began with
    ledger: list[Charge] = field(default_factory=list)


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
    named = [each for each in given.get("tools") or () if isinstance(each, dict) and "name" in each]
    tools = signatures((each["name"], each.get("input_schema")) for each in named) or None
    recording = Recording("" if given.get("id") is None else str(given["id"]), [], _NOT_IN_HISTORIES, context, tools)
    journal = letter["run"].get("journal", []) if letter else []
    if letter and sum("reply" in entry for entry in journal) >= letter["run"]["turn"]:
        _read_journal(recording, letter, journal)
    else:
        _read_history(recording, messages, hints)
    return recording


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


def _read_journal(recording: Recording, letter: dlq.Letter, journal: list[Json]) -> None:
    shares_budget = letter["run"]["turns_charged"] > letter["run"]["turn"] or letter["run"]["depth"]
    recording.letter, recording.unknown = letter, _NEVER_TOLD | {SUB_AGENTS} if shares_budget else _NEVER_TOLD
    recording.runs = [list(_steps(letter, journal))]
    recording.ledger = [Charge(*charge) for charge in letter["run"]["ledger"]]
    known = next((entry["history"] for entry in journal if "reply" in entry), None)
    recording.earlier = [PastCall(*past) for past in letter["run"]["history"][:known]]


def _steps(letter: dlq.Letter, journal: list[Json]) -> Iterator[Request | Break]:
    messages, decisions, calls = letter["messages"], letter["decisions"], _calls(letter, journal)
    asks = {each["turn"] for each in decisions if each["action"] == "ask"}
    causes = {each["turn"]: each for each in decisions if _is_from_outside(each)}
    writers = {entry["message"]: entry for entry in journal if "reply" in entry}  # an empty reply leaves no message
    turn, granted, paused = 0, dict[str, float](), None
    for entry in journal:
        if "resumed" in entry:
            grant = {name: total - granted.get(name, 0) for name, total in entry["resumed"].items()}
            if paused:
                paused.grant = grant
            else:
                yield Break(causes.pop(turn, None), grant)
            granted, paused = entry["resumed"], None
        elif "reply" in entry:
            index, turn = entry["message"], turn + (not entry["summary"])
            waiting = letter["pending"] if index == len(messages) else None
            message = waiting or (messages[index] if index < len(messages) else {})
            is_own = writers[index] is entry and (waiting or message.get("role") == "assistant")
            content = blocks_of(message["content"]) if is_own else []
            own = [calls[use["id"]] for use in of_type("tool_use", content)]
            spent = (entry["at"], entry["charges"], entry["context_tokens"])
            # The calls of a summary, or of a reply that a cancellation cut in on, never joined the messages.
            reason = "pause_turn" if entry["reply"] == "tool_use" and not own else entry["reply"]
            request = Request(content, reason, own, *spent, entry["summary"], bool(waiting))
            paused = request if turn in asks and not entry["summary"] else None
            yield request
        elif "call" not in entry:
            yield Request(_fault(entry), at=entry["at"], charges=entry["charges"], is_summary=entry["summary"])
    yield Break(causes.get(turn), None)


def _is_from_outside(decision: Json) -> bool:
    """An ending that no policy chose: a cancellation, say, or a framework's own."""
    is_ending = decision["action"] in ENDINGS and decision["rule"] != "engine.unknown_write"
    return is_ending and bool(decision["rule"].startswith("engine."))


def _calls(letter: dlq.Letter, journal: list[Json]) -> dict[str, RecordedCall]:
    calls: dict[str, RecordedCall] = defaultdict(RecordedCall)
    results = (result for message in letter["messages"] for result in of_type("tool_result", message["content"]))
    contents = {result["tool_use_id"]: result.get("content") or "" for result in results}
    for entry in journal:
        if "rejected" in entry:
            calls[entry["call"]].rejected = ErrorFacts(**entry["rejected"])
        elif "call" in entry:
            # `size` leaves out the hints that were added to the result.
            outcome = contents[entry["call"]][: entry["size"]] if "size" in entry else _fault(entry)
            if isinstance(outcome, Fault) and not (outcome.type or was_cut(outcome.message)):
                outcome = outcome.message  # with no exception, it was a result that `failed_when` took for a failure
            calls[entry["call"]].attempts.append(Attempt(outcome, entry["at"], entry["charges"]))
    for decision in letter["decisions"]:
        if decision["rule"] == "engine.denied":
            calls[decision["call_id"]].declined = True
    return calls


def was_cut(content: Content) -> bool:
    return bool(_CUT.search(text_of(content)))


def _fault(entry: Json) -> Fault:
    facts = {**entry["error"], **entry, "retry_after": entry["error"]["retry_after_seconds"]}
    return Fault(**{name: facts[name] for name in _FAULT_FIELDS if name in facts})
