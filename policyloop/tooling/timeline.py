"""A letter as a story: its messages, with each decision where it was made."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from policyloop.dlq import Letter


class Entry(NamedTuple):
    kind: str  # turn, user, assistant, call, result, error, decision or deciding
    label: str
    text: str = ""


def timeline(letter: Letter) -> list[Entry]:
    decisions = letter["decisions"]
    deciding = next((made for made in reversed(decisions) if made.get("rule") == letter["rule"]), None)
    by_turn: defaultdict[object, list[dict[str, Any]]] = defaultdict(list)
    for made in decisions:
        by_turn[str(made.get("turn"))].append(made)
    entries = [Entry("user", "system", _text(letter["system"]))] if letter["system"] else []
    unplaced: list[dict[str, Any]] = []

    def place(chosen: list[dict[str, Any]]) -> None:
        for made in chosen:
            unplaced.remove(made)
            entries.append(_decision(made, made is deciding))

    turn = 0
    for index, message in enumerate(letter["messages"]):
        role = str(message.get("role"))
        if role == "assistant" and index >= letter["first_message"]:
            place(list(unplaced))
            turn += 1
            entries.append(Entry("turn", f"turn {turn}"))
            unplaced += by_turn.pop(str(turn), [])
            place([made for made in unplaced if made.get("action") == "retry" and not made.get("call_id")])
        for block in _blocks(message.get("content")):
            own = [made for made in unplaced if made.get("call_id") == block.get("tool_use_id", object())]
            place([made for made in own if made.get("action") in ("retry", "ask")])
            entries.append(_entry(role, block))
            place([made for made in own if made in unplaced])
    if letter["pending"]:
        place(list(unplaced))
        entries.append(Entry("turn", f"turn {turn + 1}, not yet answered"))
        entries += [_entry("assistant", block) for block in _blocks(letter["pending"].get("content"))]
    unplaced += [made for rest in by_turn.values() for made in rest]
    place(list(unplaced))
    if deciding is None:
        entries.append(Entry("deciding", letter["status"], f"{letter['rule']}: {letter['reason']}"))
    return entries


def facts(letter: Letter) -> dict[str, str]:
    """The letter's heading, without the facts that are empty."""
    run, policy = letter["run"], letter["policy"]
    spent = [f"{run[key]} {key.replace('_', ' ')}" for key in ("tool_calls", "total_tokens") if key in run]
    found = {
        "rule": letter["rule"],
        "reason": letter["reason"],
        "tool": letter["tool"],
        "last error": letter["diagnostic"],
        "warning": "a write may have taken effect; its outcome is unknown" if letter["unknown_write"] else "",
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
