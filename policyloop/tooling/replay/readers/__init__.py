"""The formats that replay reads. A reader returns None for a record of another shape, and the next one is tried.

A new format needs one function here. If it is a list of messages, convert them and call `history.read`.
"""

from collections.abc import Callable
from typing import Any

from policyloop.tooling.replay.readers import claude_code, history, letters, openai
from policyloop.tooling.replay.readers.hints import Hints
from policyloop.tooling.replay.recording import Recording

_READERS: list[Callable[[Any, Hints], Recording | None]] = [letters.read, claude_code.read, openai.read]


def read(record: Any, hints: Hints) -> Recording:
    """Raises ValueError for a record that cannot be replayed."""
    for reader in _READERS:
        recording = reader(record, hints)
        if recording:
            return recording
    return history.read(record, hints)
