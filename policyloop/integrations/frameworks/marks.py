"""The mark on each result in a framework's history, from which a later run learns how the call ended.

It is the call's `Told` as JSON, less what the messages show, with the chat's labels and the id of the run's letter.
"""

from typing import Any, TypeVar

import msgspec

from policyloop.checks.content import Json, text_of
from policyloop.integrations.frameworks.messages import Result
from policyloop.session import events, says_unknown

T = TypeVar("T")

KEY = "policyloop"  # in the result's metadata
VERSION = 1


class Header(msgspec.Struct):
    version: int
    letter: str = ""
    chat_labels: list[str] = []


def mark_of(told: events.Told, use: Json, letter_id: str, chat_labels: list[str]) -> Json:
    """`use` is the call as the framework's history has it."""
    mark: Json = {"version": VERSION, **msgspec.to_builtins(told), "letter": letter_id}
    del mark["id"]
    if told.tool == use["name"]:
        del mark["tool"]
    if told.input == use["input"]:
        del mark["input"]
    if chat_labels:
        mark["chat_labels"] = list(chat_labels)
    return mark


def header_of(mark: Any) -> Header:
    header = _converted(mark, Header)
    if header.version > VERSION:
        raise ValueError(f"a result in this history has a mark of version {header.version}: upgrade policyloop")
    return header


def told_of(use: Json, result: Result | None) -> events.Told:
    """A call with no result was interrupted."""
    if result is None:
        return events.Told(use["id"], use["name"], use["input"], "unknown")
    if result.mark is not None:
        header_of(result.mark)
        fields = {"tool": use["name"], "input": use["input"], **result.mark, "id": use["id"]}
        return msgspec.structs.replace(_converted(fields, events.Told), content=result.content)
    is_unknown = result.status == "failed" and says_unknown(text_of(result.content))
    status = "unknown" if is_unknown else result.status
    return events.Told(use["id"], use["name"], use["input"], status, result.content)


def _converted(mark: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(mark, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"the {KEY!r} metadata of a result in this history is damaged: {error}") from None
