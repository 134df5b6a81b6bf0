"""What travels to a queue or a webhook. A notice tells of a letter or a pause, and holds too little to be resumed."""

from datetime import UTC, datetime
from typing import Any

from policyloop.store.letter import Letter, encode, encode_within

VERSION = 1
LIMIT = 16 * 2**10  # bytes
_TEXT_CHARS = 300
_CALL_FIELDS = ("id", "tool", "rule", "expires_at")


def message(letter: Letter, limit: int, *, stored: bool) -> str:
    """For a queue. A letter that no store has goes whole, whatever its size."""
    if letter["status"] == "paused":
        return notice(letter, min(limit, LIMIT), stored=stored)
    return encode_within(letter, limit) if stored else encode(letter)


def notice(letter: Letter, limit: int = LIMIT, *, stored: bool) -> str:
    """It has no message, input, result or tool's error. A field for which there is no room is left out."""
    data: dict[str, Any] = {
        "notice": VERSION,
        "id": letter["id"],
        "first_id": letter["first_id"],
        "created_at": letter["created_at"],
        "status": letter["status"],
        "unknown_write": letter["unknown_write"],
        "in_store": stored,
    }
    whole = {
        "type": "run.paused" if letter["status"] == "paused" else "letter.created",
        "timestamp": datetime.fromtimestamp(letter["created_at"], UTC).isoformat().replace("+00:00", "Z"),
        "data": data,
    }
    calls = letter["pending"]["calls"] if letter["pending"] else []
    for name, value in {
        "rule": letter["rule"],
        "tool": letter["tool"][:_TEXT_CHARS],
        "reason": _reason(letter),
        "run_id": letter["run_id"],
        "chat": letter.get("chat"),
        "policy": letter["policy"],
        "calls": [{field: call.get(field) for field in _CALL_FIELDS} for call in calls],
        "context": letter["context"],
    }.items():
        data[name] = value
        if len(encode(whole)) > limit:
            del data[name]
    return encode(whole)


def _reason(letter: Letter) -> str:
    """What follows a colon or the first line may quote an error or a value, so it is left out."""
    first_line = letter["reason"].partition("\n")[0]
    is_own_words = "." not in letter["rule"] and not first_line.startswith("The expression could not be evaluated")
    return (first_line if is_own_words else first_line.partition(": ")[0])[:_TEXT_CHARS]
