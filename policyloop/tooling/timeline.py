"""A letter as a person reads it: its facts, and its messages with each decision where it was made."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from policyloop.checks.content import Json
from policyloop.store import Letter, Store, answers
from policyloop.store.view import state_of

_BEFORE_THE_RESULT = ("retry", "ask", "approve", "deny", "rewrite")
_LABELS = {"model.mend": "mend", "model.fallback": "fallback"}  # each is a kind of retry


class Entry(NamedTuple):
    kind: str  # turn, user, assistant, call, result, error, decision, shadow or deciding
    label: str
    text: str = ""


class Timeline:
    def __init__(self, letter: Letter, store: Store | None = None) -> None:
        """With its `store`, it also tells what people have said of the letter since."""
        self._letter = letter
        try:
            state = state_of(letter)
        except ValueError:  # its `run` was cut before it was shared, and the rest can still be read
            state = None
        self._state = state
        self._past = {past.id: past for past in state.memory.history} if state else {}

        pending = letter["pending"] or {}
        self._questions: list[Json] = pending.get("calls") or []
        self._answers = answers.answers_to(store.database.read, letter["id"]) if store and pending else {}
        self.waiting = [call for call in self._questions if call.get("id") not in self._answers]

        self._doubted = [past for past in state.memory.unknown_writes if not past.is_twin] if state else []
        found = answers.findings_for(store.database.read, state, 0) if store and state and self._doubted else []
        self._findings = {finding.write_id: finding for finding in found}
        self.unsettled = [past for past in self._doubted if past.id not in self._findings]

        self._messages = list(letter["messages"])
        if pending.get("content"):  # a quota asks before a request, when there is no reply
            self._messages.append({"role": "assistant", "content": pending.get("content")})
        self._names = _parallel_calls(self._messages)

    def facts(self) -> dict[str, str]:
        """The letter's heading, without the facts that are empty."""
        letter, state = self._letter, self._state
        run, policy = letter["run"], letter["policy"]
        spent = [f"{key.replace('_', ' ')}: {run[key]}" for key in ("tool_calls", "total_tokens") if key in run]
        done = [past for past in state.memory.history if past.ok and past.effect != "read"] if state else []
        found = {
            "rule": letter["rule"],
            "reason": letter["reason"],
            "tool": letter["tool"],
            "last error": letter["diagnostic"],
            "warning": self._warning(),
            "settled": "\n".join(self._settled()),
            "waiting": "\n".join(map(_question, self.waiting)),
            "answered": "\n".join(self._answered()),
            "writes done": "\n".join(_call(past.tool, past.input) for past in done if not past.is_likely_read),
            "labels": ", ".join(state.memory.labels) if state else "",
            "policy": f"{policy.get('name', '')} {str(policy.get('revision', ''))[:12]}",
            "model": str(letter["request"].get("model", "")),
            "context": _json(letter["context"]) if letter["context"] else "",
            "chat": letter.get("chat") or "",
            "run": ", ".join([letter["run_id"], letter["status"], *spent]),
            "first letter": letter["first_id"] if letter["first_id"] != letter["id"] else "",
        }
        return {name: value for name, value in found.items() if value.strip()}

    def entries(self) -> list[Entry]:
        letter = self._letter
        entries = [Entry("user", "system", _text(letter["system"]))] if letter["system"] else []
        decisions = list(self._decisions())
        # A decision belongs to a call or else to a turn, and comes before or after its result.
        places: defaultdict[tuple[str, bool], list[int]] = defaultdict(list)
        for index, (made, _, is_before) in enumerate(decisions):
            places[str(made.get("call_id") or made.get("turn")), is_before].append(index)

        def add(indexes: Iterable[int]) -> None:
            entries.extend(decisions[index][1] for index in indexes)

        def place(owner: object, *, before: bool) -> None:
            add(places.pop((str(owner), before), []))

        turn = 0
        for index, message in enumerate(self._messages):
            role = str(message.get("role"))
            if role == "assistant" and index >= letter["first_message"]:
                place(turn, before=False)
                entries.append(Entry("turn", f"turn {turn + 1}"))
                place(turn, before=True)  # a request is retried before its turn is counted
                turn += 1
            for block in _blocks(message.get("content")):
                call_id = block.get("tool_use_id", "") if turn else ""
                place(call_id, before=True)
                entries.append(self._block(role, block))
                place(call_id, before=False)
        add(sorted(index for rest in places.values() for index in rest))
        if not any(entry.kind == "deciding" for entry in entries):
            entries.append(Entry("deciding", letter["status"], f"{letter['rule']}: {letter['reason']}"))
        return entries

    def _warning(self) -> str:
        if not self._letter["unknown_write"] or (self._findings and not self.unsettled):
            return ""
        lines = ["a write may have taken effect; its outcome is unknown"]
        for past in self.unsettled:
            key = f", with the idempotency key {past.idempotency_key}" if past.idempotency_key else ""
            ended = f", at {when(past.at)} UTC" if past.at else ""
            lines.append(f"{_call(past.tool, past.input)}{ended}{key}")
        return "\n".join(lines)

    def _settled(self) -> Iterator[str]:
        for past in self._doubted:
            finding = self._findings.get(past.id)
            if finding:
                verb = "happened" if finding.happened else "did not happen"
                who = finding.by or "someone"
                yield f"{who} found that it {verb}: {_call(past.tool, past.input)} {finding.result}".strip()

    def _answered(self) -> Iterator[str]:
        for call in self._questions:
            answer = self._answers.get(str(call.get("id")))
            if answer:
                verb = "approved" if answer.approved else "denied"
                edit = "" if answer.input is None else f", with the input {_json(answer.input)}"
                yield f"{answer.by or 'someone'} {verb} {asked_for(call)}{edit}. {answer.reason}".strip()

    def _decisions(self) -> Iterator[tuple[Json, Entry, bool]]:
        """Each with its entry, and whether it was made before the result or the reply that it is about."""
        decisions = self._letter["decisions"]
        deciding = next((made for made in reversed(decisions) if made.get("rule") == self._letter["rule"]), None)
        for made in decisions:
            label = _LABELS.get(str(made.get("rule")), str(made.get("action")))
            text = self._about(made.get("call_id")) + self._said(made)
            entry = Entry("deciding" if made is deciding else "decision", label, text)
            yield made, entry, made.get("action") in _BEFORE_THE_RESULT
        if self._state:
            for shadow in self._state.run.shadow_decisions:
                made = vars(shadow)
                text = f"{self._about(shadow.call_id)}{shadow.rule}: would {shadow.action}. {shadow.reason}"
                yield made, Entry("shadow", "shadow", text), bool(shadow.call_id) and not shadow.attempt

    def _about(self, call_id: object) -> str:
        name = self._names.get(str(call_id))
        return f"{name}: " if name else ""

    def _said(self, made: Json) -> str:
        action, rule = made.get("action"), made.get("rule")
        past = self._past.get(str(made.get("call_id")))
        lines = [f"{rule}: {made['reason']}" if made.get("reason") else str(rule)]
        if rule in _LABELS:
            lines.append(f"the API said: {made.get('error')}")
        elif action == "retry":
            wait = made.get("wait")
            waited = f", waited {wait:.3g} s" if isinstance(wait, int | float) else ""
            lines = [f"{rule}: attempt {made.get('attempt')} failed{waited}: {made.get('error') or ''}"]
        elif action == "rewrite" and past:
            lines.append(f"the input became: {_json(past.input)}")
        elif action == "label" and past:
            lines.append(f"labels: {', '.join(past.labels)}")
        if made.get("hint"):
            lines.append(f"hint: {made['hint']}")
        return "\n".join(lines)

    def _block(self, role: str, block: Json) -> Entry:
        kind = str(block.get("type"))
        if kind.endswith("tool_use"):
            name = self._names.get(str(block.get("id")), block.get("name"))
            return Entry("call", "call", _call(name, block.get("input")))
        if kind.endswith("tool_result"):
            label = "error" if block.get("is_error") else "result"
            return Entry(label, label, self._about(block.get("tool_use_id")) + _text(block.get("content")))
        if kind == "thinking":
            return Entry("assistant", "thinking", str(block.get("thinking")))
        return Entry("assistant" if role == "assistant" else "user", role, _text([block]))


def clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters left out ...] {text[-half:]}"


def when(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")


def asked_for(question: Json) -> str:
    """A call, or else what a quota's question about a request is for."""
    given = question.get("input")
    if question.get("tool") or not isinstance(given, dict):
        return _call(question.get("tool"), given)
    key = f" for {given['key']}" if given.get("key") else ""
    return f"the rest of the run, past {given.get('limit')} of the quota {given.get('quota')}{key}"


def _question(call: Json) -> str:
    deadline = f", until {when(call['expires_at'])} UTC" if call.get("expires_at") else ""
    return asked_for(call) + deadline


def _parallel_calls(messages: list[Json]) -> dict[str, str]:
    """By its id, the name of each call that shares its turn. The number tells one tool's calls apart."""
    names: dict[str, str] = {}
    for message in messages:
        calls = [block for block in _blocks(message.get("content")) if str(block.get("type")).endswith("tool_use")]
        if len(calls) > 1:
            names |= {str(call.get("id")): f"#{number} {call.get('name')}" for number, call in enumerate(calls, 1)}
    return names


def _blocks(content: object) -> Iterator[Json]:
    for block in content if isinstance(content, list) else [content or ""]:
        yield block if isinstance(block, dict) else {"type": "text", "text": block}


def _text(content: object) -> str:
    return "\n".join(map(_block_text, _blocks(content)))


def _block_text(block: Json) -> str:
    """A block that is not text is named, and followed by the text that it holds: a document's, a search result's."""
    if "text" in block:
        return str(block["text"])
    parts = [block.get(name) for name in ("title", "url", "content", "stdout", "stderr", "error_code")]
    source = block.get("source")
    if isinstance(source, dict):
        source = source.get("data") if source.get("type") == "text" else source.get("content") or source.get("url")
    return " ".join([f"[{block.get('type')}]", *(_text(part) for part in [source, *parts] if part)])


def _call(tool: object, given: object) -> str:
    return f"{tool} {_json(given)}"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
