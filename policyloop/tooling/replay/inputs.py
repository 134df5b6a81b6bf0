"""Replays files, folders, stored letters and chats, one record at a time. A bad one is named, and the rest go on."""

import io
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from policyloop.policy import load
from policyloop.store import NoSuchLetter, Store, StoreError, chats
from policyloop.store.triage import full_id
from policyloop.tooling.replay.json_values import Values
from policyloop.tooling.replay.readers import claude_code, read
from policyloop.tooling.replay.readers.hints import Hints
from policyloop.tooling.replay.readers.letters import read_chat, read_messages
from policyloop.tooling.replay.recording import Recording
from policyloop.tooling.replay.replayer import Replayed, Replayer

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_CHAT = "chat:"
_SIDECARS = (".meta.json", "sessions-index.json", "tool-results")  # what Claude Code keeps beside its transcripts


class Run(NamedTuple):
    """A recorded run, under each policy. `number` counts the runs of a chat from 1, and is 0 for a lone run."""

    source: str
    id: str
    number: int
    under: Sequence[Replayed]

    def __str__(self) -> str:
        return " ".join([f"{self.source}:", *self.id.split(), *([f"(run {self.number})"] if self.number else [])])


class Unreadable(NamedTuple):
    source: str
    message: str


class _Chat(NamedTuple):
    store: Store
    name: str

    def read(self, hints: Hints) -> Recording:
        database = self.store.database
        recording = read_chat("", chats.runs(database, self.name))
        if recording and recording.runs:
            return recording
        state = chats.load(database, self.name).state
        if state is None:
            raise ValueError("has been deleted")
        return read_messages("", state, hints)


def is_input(name: str) -> bool:
    return name == "-" or name.startswith(("dl_", _CHAT)) or os.path.lexists(name)


def replay(
    replayers: Sequence[Replayer], inputs: Iterable[str], where: Mapping[str, str] | None = None
) -> Iterator[Run | Unreadable]:
    """`where` keeps the records whose fields have these values."""
    hints = Hints([load("builtin:default"), *(each.policy for each in replayers)])
    for source, value in (found for name in inputs for found in _some_values(name)):
        if isinstance(value, Exception):
            yield Unreadable(source, str(value))
        elif all(_has(value, key, wanted) for key, wanted in (where or {}).items()):
            try:
                recording = value.read(hints) if isinstance(value, _Chat) else read(value, hints)
                runs = zip(*(each.replay(recording) for each in replayers), strict=True)
                for number, under in enumerate(runs, 1):
                    yield Run(source, recording.id, number if len(recording.runs) > 1 else 0, under)
            except (ValueError, StoreError) as error:
                yield Unreadable(source, "; ".join(str(error).splitlines()))
            # A letter's inner parts are not checked.
            except (LookupError, TypeError, AttributeError, AssertionError, ArithmeticError) as error:
                yield Unreadable(source, f"is damaged: {type(error).__name__}: {error}")


def _has(value: Any, key: str, wanted: str) -> bool:
    found = value.get(key) if isinstance(value, dict) else None
    return found == wanted if isinstance(found, str) else json.dumps(found) == wanted.lower()


def _some_values(name: str) -> Iterator[tuple[str, Any]]:
    """An export that came out empty must not pass because another did not."""
    values = _values(name)
    yield next(values, (name, ValueError("has no run")))
    yield from values


def _values(name: str) -> Iterator[tuple[str, Any]]:
    if Path(name).is_dir():
        for parent, folders, files in os.walk(name):
            folders[:] = sorted(folder for folder in folders if _is_read(folder))
            for file in sorted(file for file in files if _is_read(file) and file.lower().endswith(_SUFFIXES)):
                yield from _values(str(Path(parent, file)))
        return
    try:
        if name.startswith("dl_") and not os.path.lexists(name):
            with closing(_store()) as store:
                yield "store", store.get(full_id(store, name))
            return
        if name.startswith(_CHAT) and not os.path.lexists(name):
            with closing(_store()) as store:
                yield from _chats(store, name.removeprefix(_CHAT))
            return
        binary = sys.stdin.buffer if name == "-" else Path(name).open("rb")  # noqa: SIM115 - closed with its wrapper
        with io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape") as stream:
            yield from ((f"{name}:{line}", value) for line, value in _records(claude_code.gathered(Values(stream))))
    except OSError as error:
        yield name, ValueError(f"cannot be read: {error.strerror}")
    except (NoSuchLetter, StoreError) as error:
        yield name, error


def _is_read(name: str) -> bool:
    return not name.startswith(".") and not name.endswith(_SIDECARS)


def _records(values: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """Messages that follow one another, one on each line, are one history."""
    for are_messages, group in groupby(values, key=lambda pair: isinstance(pair[1], dict) and "role" in pair[1]):
        if are_messages:
            lines, messages = zip(*group, strict=True)
            yield lines[0], list(messages)
        else:
            yield from group


def _store() -> Store:
    store = Store()
    path = store.database.file
    if path and not path.exists():
        raise StoreError(f"there is no such file, and no store at {path}")
    return store


def _chats(store: Store, pattern: str) -> Iterator[tuple[str, Any]]:
    """The chat with this id, or else those whose ids match it as a glob."""
    names = chats.names(store.database)
    found = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
    if not found:
        raise StoreError("the store has no such chat")
    for name in found:
        yield f"{_CHAT}{name}", _Chat(store, name)
