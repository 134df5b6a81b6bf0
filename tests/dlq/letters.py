"""Letters for tests, and waiting on other threads."""

import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

from policyloop.core.serialiser import encode_state
from policyloop.core.state import Run, State
from policyloop.store import VERSION, StoreError, new_letter_id, triage
from policyloop.store.rows import Header

ROOT = Path(__file__).parents[2]
ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b31m\r\u202e[red]\ud800"


def make_letter(**fields):
    letter_id = fields.get("id") or new_letter_id()
    call = {"type": "tool_use", "id": "toolu_1", "name": "lookup", "input": {"order": "A-17"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True, "content": "503 from the vendor"}
    decision = {"turn": 1, "tool": "lookup", "call_id": "toolu_1", "kind": "unavailable", "error": "503", "wait": 0}
    return {
        "version": VERSION,
        "id": letter_id,
        "first_id": letter_id,
        "created_at": time.time(),
        "run_id": "run_1",
        "status": "tripped",
        "rule": "vendor-down",
        "reason": "The vendor is down.",
        "tool": "lookup",
        "diagnostic": "503 from the vendor",
        "target": "default",
        "unknown_write": False,
        "policy": {"name": "support", "revision": "1f3a9c"},
        "context": {"tenant": "acme"},
        "messages": [
            {"role": "user", "content": "Where is order A-17?"},
            {"role": "assistant", "content": [{"type": "text", "text": "Let me look."}, call]},
            {"role": "user", "content": [result]},
        ],
        "system": None,
        "tools": [{"name": "lookup", "input_schema": {"type": "object"}}],
        "request": {"model": "claude-sonnet-5-6", "max_tokens": 1024},
        "decisions": [
            decision | {"action": "retry", "rule": "transient", "reason": "It may pass.", "attempt": 1, "wait": 0.5},
            decision | {"action": "trip", "rule": "vendor-down", "reason": "The vendor is down.", "attempt": 2},
        ],
        "first_message": 1,
        "pending": None,
        "run": {"turn": 1, "tool_calls": 1, "total_tokens": 420, "seconds": 1.5},
    } | fields


def save_live(lease, letter_id, target_url=None, *, created_at=None, unknown_write=False):
    """Save a run as its engine would. It turns up as a letter once the lease lapses."""
    state = State(chat_id="chat_1", messages=make_letter()["messages"], request={"model": "claude-sonnet-5-6"})
    state.run = Run(id="run_1", letter_id=letter_id, first_letter_id=letter_id, policy={"name": "support"})
    facts = {"tool": "", "policy": "support", "context": {}, "unknown_write": unknown_write, "nested": False}
    header = Header(letter_id, letter_id, created_at or time.time(), chat="", target_url=target_url, **facts)
    lease.save(encode_state(state), header)
    return letter_id


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return found


def python(program, *arguments, **options):
    """Run a program in a process of its own, with `Store` and `make_letter` at hand, and return what it prints."""
    opening = "import os, sys\nfrom policyloop.store import Store\nfrom tests.dlq.letters import make_letter\n"
    command = [sys.executable, "-c", opening + dedent(program), *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def awkward_letter(size=0):
    """All that databases and brokers are known to refuse or to change."""
    text = 'nul \x00 lone \ud83d low \udc00 emoji 🧾 quote " \\u0000 %s ? NOW \uffff \x1b[2J'
    thinking = [
        {"type": "thinking", "thinking": text, "signature": "EqQBCkgIARAB+/=="},
        {"type": "redacted_thinking", "data": "EmwKAhgB"},
        {"type": "tool_use", "id": "toolu_1", "name": "lookup", "input": {"z": 1.0, "a": 2**70, text: 1e-300}},
    ]
    letter = make_letter(rule=text, tool=text, reason=text, policy={"name": text}, context={text: text})
    letter["messages"][1]["content"] = thinking
    letter["messages"] += [{"role": "user", "content": "x" * 100_000 + text}] * (size // 100_000)
    return letter


def hostile(text):
    letter = make_letter(rule=text, tool=text, reason=text, diagnostic=text, system=text, context={text: text})
    letter["messages"].append({"role": text, "content": [{"type": text}, {"type": "text", "text": text}]})
    letter["decisions"].append({"action": text, "rule": text, "reason": text})
    return letter


def words_of(command):
    """What a shell passes to `policyloop dlq` for this line."""
    script = f"""policyloop() {{ shift; printf '%s\\0' "$@"; }}\n{command}"""
    return subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout.decode().split("\0")[:-1]


def states(store):
    return {one.id: one.state for one in triage.find(store, triage.Filter())}


def lapse(store):
    """As if every lease had run out."""
    store.database.change("UPDATE policyloop_letters SET lease_until = 1 WHERE lease_until > 0")


def files_with(text, store):
    """Read by another process, since closing a file here would drop this one's locks on the database."""
    found = subprocess.run(["grep", "-rlF", text, store.database.file.parent], capture_output=True, text=True)
    return found.stdout.split()


class Outage:
    """While it `is_down`, no batch of statements reaches the store."""

    def __init__(self, store, monkeypatch):
        self.is_down = False
        self._batch = store.database.batch
        monkeypatch.setattr(store.database, "batch", self._failing)

    def _failing(self, *arguments, **options):
        if self.is_down:
            raise StoreError("the disk is full")
        self._batch(*arguments, **options)
