"""A letter as a story: its messages, with each decision where it was made."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from policyloop.store import Letter


class Entry(NamedTuple):
    kind: str  # turn, user, assistant, call, result, error, decision or deciding
    label: str
    text: str = ""


def timeline(letter: Letter) -> list[Entry]:
    decisions = letter["decisions"]
    deciding = next((made for made in reversed(decisions) if made.get("rule") == letter["rule"]), None)
    entries = [Entry("user", "system", _text(letter["system"]))] if letter["system"] else []
    # A decision belongs to a call or else to a turn, and comes before or after its result.
    places: defaultdict[tuple[str, bool], list[int]] = defaultdict(list)
    for index, made in enumerate(decisions):
        places[str(made.get("call_id") or made.get("turn")), made.get("action") in ("retry", "ask")].append(index)

    def add(indexes: list[int]) -> None:
        entries.extend(_decision(decisions[index], decisions[index] is deciding) for index in indexes)

    def place(owner: object, *, before: bool) -> None:
        add(places.pop((str(owner), before), []))

    turn = 0
    waiting = [{"role": "assistant", "content": letter["pending"].get("content")}] if letter["pending"] else []
    for index, message in enumerate([*letter["messages"], *waiting]):
        role = str(message.get("role"))
        if role == "assistant" and index >= letter["first_message"]:
            place(turn, before=False)
            entries.append(Entry("turn", f"turn {turn + 1}"))
            place(turn, before=True)  # a request is retried before its turn is counted
            turn += 1
        for block in _blocks(message.get("content")):
            call_id = block.get("tool_use_id", "") if turn else ""
            place(call_id, before=True)
            entries.append(_entry(role, block))
            place(call_id, before=False)
    add(sorted(index for rest in places.values() for index in rest))
    if deciding is None:
        entries.append(Entry("deciding", letter["status"], f"{letter['rule']}: {letter['reason']}"))
    return entries


def facts(letter: Letter) -> dict[str, str]:
    """The letter's heading, without the facts that are empty."""
    run, policy = letter["run"], letter["policy"]
    spent = [f"{key.replace('_', ' ')}: {run[key]}" for key in ("tool_calls", "total_tokens") if key in run]
    doubted = "".join(f"\n{write['tool']} {_json(write['input'])}" for write in run.get("unknown_writes", ()))
    found = {
        "rule": letter["rule"],
        "reason": letter["reason"],
        "tool": letter["tool"],
        "last error": letter["diagnostic"],
        "warning": f"a write may have taken effect; its outcome is unknown{doubted}" if letter["unknown_write"] else "",
        "policy": f"{policy.get('name', '')} {str(policy.get('revision', ''))[:12]}",
        "model": str(letter["request"].get("model", "")),
        "context": _json(letter["context"]) if letter["context"] else "",
        "run": ", ".join([letter["run_id"], letter["status"], *spent]),
        "first letter": letter["first_id"] if letter["first_id"] != letter["id"] else "",
    }
    return {name: value for name, value in found.items() if value.strip()}


def clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters left out ...] {text[-half:]}"


def _decision(made: dict[str, Any], deciding: bool) -> Entry:
    text = f"{made.get('rule')}: {made['reason']}" if made.get("reason") else str(made.get("rule"))
    if made.get("action") == "retry":
        wait = made.get("wait")
        waited = f", waited {wait:.3g} s" if isinstance(wait, int | float) else ""
        text = f"{made.get('rule')}: attempt {made.get('attempt')} failed{waited}: {made.get('error') or ''}"
    if made.get("hint"):
        text += f"\nhint: {made['hint']}"
    return Entry("deciding" if deciding else "decision", str(made.get("action")), text)


def _blocks(content: object) -> Iterator[dict[str, Any]]:
    for block in content if isinstance(content, list) else [content or ""]:
        yield block if isinstance(block, dict) else {"type": "text", "text": block}


def _entry(role: str, block: dict[str, Any]) -> Entry:
    kind = str(block.get("type"))
    if kind.endswith("tool_use"):
        return Entry("call", "call", f"{block.get('name')} {_json(block.get('input'))}")
    if kind.endswith("tool_result"):
        label = "error" if block.get("is_error") else "result"
        return Entry(label, label, _text(block.get("content")))
    if kind == "thinking":
        return Entry("assistant", "thinking", str(block.get("thinking")))
    return Entry("assistant" if role == "assistant" else "user", role, _text([block]))


def _text(content: object) -> str:
    return "\n".join(str(block.get("text", f"[{block.get('type')}]")) for block in _blocks(content))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
