"""The letter: a run's whole state as plain JSON."""

import json
import re
import secrets
from typing import Any, NotRequired, TypedDict, cast, get_origin

VERSION = 2
DEMO_POLICY = "policyloop-demo"
PROCESS_DIED = "engine.process_died"
HANDED_OVER = "engine.handed_over"  # as the message of a cancellation, it says that another process is to go on
_ID = re.compile(r"[A-Za-z0-9_.:-]{1,80}")
_LAST_DATE = 253_370_764_800  # the year 9999


class Letter(TypedDict):
    version: int
    id: str
    first_id: str
    created_at: float
    store: NotRequired[str | None]  # the identity of the store that holds it
    chat: NotRequired[str | None]  # the name of its stored chat
    run_id: str
    status: str
    rule: str
    reason: str
    tool: str
    diagnostic: str
    target: str
    unknown_write: bool
    policy: dict[str, Any]
    context: dict[str, Any]
    messages: list[dict[str, Any]]
    system: Any
    tools: list[dict[str, Any]]
    request: dict[str, Any]
    decisions: list[dict[str, Any]]
    first_message: int
    pending: dict[str, Any] | None
    run: dict[str, Any]


_KINDS: dict[str, Any] = {
    name: get_origin(kind) or kind for name, kind in Letter.__annotations__.items() if name in Letter.__required_keys__
} | {
    "created_at": (int, float),
    "system": object,
    "pending": (dict, type(None)),
}


def new_letter_id() -> str:
    return f"dl_{secrets.token_hex(10)}"


def check(value: object) -> Letter:
    """The value as a letter, or a ValueError that says why it is none."""
    if not isinstance(value, dict):
        advice = "; decode it with json.loads" if isinstance(value, str | bytes) else ""
        advice = "; pass its `state`" if hasattr(value, "state") else advice
        raise ValueError(f"not a letter: expected a JSON object, got {type(value).__name__}{advice}")
    if "notice" in value or (isinstance(value.get("data"), dict) and "notice" in value["data"]):
        raise ValueError("this is only a notice, and cannot be resumed: its `id` names the run in the store")
    version = value.get("version")
    if not isinstance(version, int) or version < 1:
        raise ValueError("not a letter: it has no valid 'version'")
    if version > VERSION:
        raise ValueError(f"the letter has format {version}, and this policyloop reads {VERSION}: upgrade policyloop")
    if value.get("body_in_store"):
        raise ValueError(f"this is only the summary of a large letter: fetch it with Store().get({value.get('id')!r})")
    for name, kind in _KINDS.items():
        if name not in value:
            raise ValueError(f"not a letter: {name!r} is missing")
        if not isinstance(value[name], kind):
            raise ValueError(f"not a letter: {name!r} cannot be of type {type(value[name]).__name__}")
    for name in ("messages", "tools", "decisions"):
        if not all(isinstance(item, dict) for item in value[name]):
            raise ValueError(f"not a letter: every item of {name!r} must be an object")
    for name in ("store", "chat"):
        if not isinstance(value.get(name), str | None):
            raise ValueError(f"not a letter: {name!r} must be text or null")
    for name in ("id", "first_id"):
        if not _ID.fullmatch(value[name]):
            raise ValueError(f"not a letter: {name!r} must be 1 to 80 letters, digits or any of _.:-")
    if not 0 <= value["created_at"] < _LAST_DATE:
        raise ValueError("not a letter: 'created_at' must be in seconds since 1970")
    return cast(Letter, value)


def encode(value: object) -> str:
    """ASCII-only JSON, in which NUL and lone surrogates pass through every database and broker."""
    return json.dumps(value, separators=(",", ":"))


def encode_within(letter: Letter, limit: int) -> str:
    """The letter or, past a queue's limit, a summary that refers to the store."""
    whole = encode(letter)
    if len(whole) <= limit:
        return whole
    fields = cast(dict[str, Any], letter)
    summary = {name: fields[name] for name in ("version", "id", "first_id", "created_at", "status", "unknown_write")}
    summary["body_in_store"] = True
    for name in ("rule", "tool", "run_id", "target", "policy", "reason", "context", "diagnostic"):
        if len(encode(summary | {name: fields[name]})) <= limit:
            summary[name] = fields[name]
    return encode(summary)
