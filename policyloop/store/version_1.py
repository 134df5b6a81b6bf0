"""Reads the `run` of a letter of format 1, which kept a chat's memory in lists of its own."""

from typing import Any

from policyloop.checks.fingerprint import digest
from policyloop.store.letter import Letter

_ACTIONS = {"completed": "complete", "summarized": "summarize", "truncated": "truncate", "paused": "ask"}
_MEASURES = {
    "max_turns": "tree_turns",
    "max_tool_calls": "tool_calls",
    "max_total_tokens": "total_tokens",
    "max_cost_usd": "dollars",
    "max_duration": "seconds",
}
_KEPT = ("turn", "tool_calls", "total_tokens", "context_tokens", "seconds", "depth", "calls_by_tool", "ledger", "grant")


def migrated(letter: Letter) -> dict[str, Any]:
    """Its `run`, as format 2 has it. Its journal is left out: `policyloop replay` reads that from the letter itself."""
    old = letter["run"]
    priced, dollars = old["priced"]
    ending = {"action": _ACTIONS.get(letter["status"], "trip"), "rule": letter["rule"], "reason": letter["reason"]}
    return {
        **{name: old[name] for name in _KEPT},
        "id": letter["run_id"],
        "first_letter_id": letter["first_id"],
        "first_message": letter["first_message"],
        "first_call": len(old["history"]),
        "target": letter["target"],
        "tree_turns": old["turns_charged"],
        "growth": old["growth"],
        "priced": priced,
        "dollars": dollars,
        "last_charge": old["ledger"][-1] if old["ledger"] else None,
        "limits": [[name, _MEASURES[name], amount, amount] for name, amount in old["limits"].items()],
        "told_to_stop": old["told_to_stop"],
        "ending": {**ending, "turn": old["turn"], "dlq": letter["target"] or None},
        "chat": {"chat_id": old["conversation_id"], "memory": _memory(letter), **_paused_turn(letter)},
    }


def _memory(letter: Letter) -> dict[str, Any]:
    old = letter["run"]
    # It does not say why an outcome is unknown, so each is held as strictly as a timeout.
    unknown = [
        {**write, "id": _call_id(letter, write) or f"unknown_{index}", "outcome_unknown": True, "is_outage": True}
        for index, write in enumerate(old["unknown_writes"])
    ]
    history = [dict(zip(("tool", "input", "ok", "outcome_unknown"), past, strict=True)) for past in old["history"]]
    # Its history does not say which calls were writes. Those that succeeded are counted by their fingerprints.
    writes = [past for past in history if past["ok"] and digest(past["tool"], past["input"]) in old["writes_done"]]
    return {
        "history": history,
        "last_writes": writes[-1:],
        "unknown_writes": unknown,
        "to_check": [write["id"] for write in unknown],
        "open_keys": [
            {"tool": key["tool"], "input": key["input"], "idempotency_key": key["key"]} for key in old["open_keys"]
        ],
        "done": {fingerprint[:24]: count for fingerprint, count in old["writes_done"].items()},
    }


def _call_id(letter: Letter, write: dict[str, Any]) -> str:
    """The first call that asked for this write. The write's input has the schema's defaults too."""
    for message in letter["messages"]:
        for block in message["content"] if isinstance(message["content"], list) else ():
            is_call = block.get("type") == "tool_use" and block["name"] == write["tool"]
            if is_call and isinstance(block["input"], dict) and {**write["input"], **block["input"]} == write["input"]:
                return str(block["id"])
    return ""


def _paused_turn(letter: Letter) -> dict[str, Any]:
    pending = letter["pending"]
    if not pending:
        return {}
    calls = {
        question["id"]: {
            "id": question["id"],
            "tool": question["tool"],
            "turn": letter["run"]["turn"],
            "written": question["input"],
            "input": question["input"],
            "question": question,
        }
        for question in pending["calls"]
    }
    return {"reply": {"content": pending["content"], "stop_reason": "tool_use"}, "calls": calls}
