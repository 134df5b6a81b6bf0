"""How a call ended, from the text of the host's error or, where no hook has told us, from its transcript."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from policyloop.checks.errors.commands import by_exit
from policyloop.checks.fault import Fault, ReportedError
from policyloop.integrations.claude_code.failures import UNJUDGED
from policyloop.integrations.claude_code.responses import SHELLS
from policyloop.loop.hooks import Ending, Use
from policyloop.policy.claude_code import refusal_kind
from policyloop.session import INTERRUPTED, events
from policyloop.tooling.replay.readers.claude_code import Transcript, gathered

_EXIT = re.compile(r"Exit code (\d{1,4})\b")
_LAST_TURN_BYTES = 8 * 2**20
_HISTORY_BYTES = 64 * 2**20
_PATIENCE_SECONDS = 0.5
_ID = itemgetter("id")
_NOT_RUN = Ending(False, Fault("denied", message="The host did not run the call."))


def failure(use: Use, text: str, *, is_interrupt: bool = False, is_servers: bool = False) -> Fault | Exception:
    """An MCP server's error may leave a write in doubt. Of the host's own tools, only a command's exit status can."""
    if is_servers or use.tool.startswith("mcp__"):
        return Fault("unavailable", message=text, may_have_landed=True) if is_interrupt else ReportedError(text)
    if use.tool in ("WebFetch", "WebSearch"):
        return ReportedError(text)
    status = _EXIT.match(text) if use.tool in SHELLS and not is_interrupt else None
    if status:
        fault = by_exit(use.input.get("command", ""), int(status[1]), text)
        return replace(fault, type="CalledProcessError", code=status[1], message=text, transient=False)
    return Fault("not_found" if "does not exist" in text[:100] else "failed", message=text)


class Endings:
    """For one event. `shown` has the results of a turn that has just ended, by call."""

    def __init__(self, path: Path | None, shown: dict[str, str]) -> None:
        self._path = path
        self._shown = shown
        self._has_looked = False
        self._transcript: Transcript | None = None

    def of(self, use: Use) -> Ending:
        shown = self._shown.get(use.id)
        if shown is not None and UNJUDGED in shown:
            return Ending(True, UNJUDGED)
        if shown is not None and refusal_kind(shown) != "denied":
            return Ending(False, Fault(refusal_kind(shown), message=shown))
        transcript = self._transcript_with(use.id)
        result = transcript.results.get(use.id) if transcript else None
        if result is None and shown is None and transcript and use.id in map(_ID, transcript.uses()):
            return Ending(True, failure(use, INTERRUPTED, is_interrupt=True))  # the host died
        if result is None or result.status == "refused":
            return Ending(False, Fault("denied", message=shown)) if shown else _NOT_RUN
        if result.status == "ok":
            return Ending(True, result.content)
        if result.status == "interrupted":
            return Ending(True, failure(use, INTERRUPTED, is_interrupt=True))
        return Ending(True, failure(use, result.content))

    def _transcript_with(self, call_id: str) -> Transcript | None:
        if self._path and self._path.is_file() and not self._has_looked:
            self._has_looked = True
            self._transcript = _awaited(self._path, _LAST_TURN_BYTES, lambda found: call_id in found.results)
        elif self._path and self._transcript and call_id not in self._transcript.results:
            self._transcript = _read(self._path, _LAST_TURN_BYTES)
        return self._transcript


def earlier(path: Path | None, call_id: str = "") -> tuple[str, list[events.Told]]:
    """The session that a conversation was forked from, if any, and the calls that have run in it before this one."""
    if path is None or not any(path.parent.glob("*.jsonl")):  # a fork's own may not be there yet, but its origin's is
        return "", []
    transcript = _awaited(path, _HISTORY_BYTES, lambda found: not call_id or call_id in map(_ID, found.uses()))
    if transcript is None:
        return "", []
    calls = []
    for use in transcript.uses():
        result = transcript.results.get(use["id"])
        if result and result.status == "ok":
            calls.append(events.Told(use["id"], use["name"], use.get("input"), "ok", result.content))
        elif result and result.status != "refused":
            is_unknown = result.status == "interrupted" and use["name"].startswith("mcp__")
            calls.append(events.Told(use["id"], use["name"], use.get("input"), "unknown" if is_unknown else "failed"))
    return transcript.origin, calls


def _awaited(path: Path, last_bytes: int, is_current: Callable[[Transcript], bool]) -> Transcript | None:
    """The host writes its transcript a moment after the fact."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        transcript = _read(path, last_bytes)
        if (transcript and is_current(transcript)) or time.monotonic() > deadline:
            return transcript
        time.sleep(_PATIENCE_SECONDS / 10)


def _read(path: Path, last_bytes: int) -> Transcript | None:
    found = [value for _, value in gathered(_rows(path, last_bytes)) if isinstance(value, Transcript)]
    return found[0] if found else None


def _rows(path: Path, last_bytes: int) -> Iterator[tuple[int, Any]]:
    with suppress(OSError), path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - last_bytes))
        for line in stream:
            with suppress(ValueError, RecursionError):  # the first and the last may be partial
                yield 0, json.loads(line)
