"""`policyloop hook`. Whatever goes wrong, it answers in time, and that answer refuses the call."""

import argparse
import json
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

from policyloop.integrations.claude_code import failures, resident

SECONDS = 10.0

_ABOUT = """Judge one of Claude Code's hook events, which is read from stdin as JSON.
`policyloop init --claude-code` puts this command in a project's settings. Relative paths start from
CLAUDE_PROJECT_DIR. A process stays for five minutes after the last event, so that the next is answered fast."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exiting with 2 would hold back the user's prompt."""
        raise argparse.ArgumentError(None, message)


def run(arguments: Sequence[str]) -> int:
    """Returns the exit status, which is 2 only for what is no event. The host takes that for a refusal."""
    try:
        options, problem = vars(_parser().parse_args(arguments)), ""
    except argparse.ArgumentError as error:
        options, problem = {"timeout": SECONDS}, f"its command line in the settings is wrong: {error}."
    if sys.stdin.isatty():
        print("policyloop hook reads an event from stdin. See --help.", file=sys.stderr)
        return 2
    attempt = _Attempt(options, problem)
    # A thread, so that a stdin that never ends and a store that never answers cannot hold us.
    worker = threading.Thread(target=attempt.work, daemon=True)
    worker.start()
    worker.join(options["timeout"])
    is_late = worker.is_alive()
    status = _respond(attempt, failures.too_slow(options["timeout"]) if is_late else attempt.problem)
    if is_late:
        attempt.client.give_up()
        os._exit(status)
    return status


def _parser() -> _Parser:
    parser = _Parser(prog="policyloop hook", description=_ABOUT)
    add, setting = parser.add_argument, os.environ.get
    policy = setting("POLICYLOOP_POLICY")
    add("--policy", default=policy, required=not policy, help="a file, or builtin:NAME")
    add("--baseline", metavar="POLICY", help="a policy to put under it, locked")
    add("--shadow", metavar="POLICY", default=setting("POLICYLOOP_SHADOW"), help="a second policy, which only reports")
    add("--context", action="append", default=[], metavar="KEY=VALUE", help="a value for the policy's [context]")
    add("--store", metavar="URL", help="where the chats are kept, in place of POLICYLOOP_STORE or the default")
    add("--timeout", type=_seconds, default=SECONDS, metavar="SECONDS", help="then refuse the call (default: 10)")
    add("--no-resident", action="store_true", help="leave no process behind, and load everything for each event")
    return parser


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 3600:
        raise argparse.ArgumentTypeError("must be above 0, and at most 3600")
    return float(text)


class _Attempt:
    def __init__(self, options: dict[str, Any], problem: str) -> None:
        self.event: dict[str, Any] | None = None
        self.answer: dict[str, Any] | None = None
        self.problem = problem
        self.client = resident.Client(options)

    def work(self) -> None:
        try:
            text = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
            event = json.loads(text)
            if not isinstance(event, dict) or not isinstance(event.get("hook_event_name"), str):
                raise ValueError("it has no hook_event_name")
        except (ValueError, RecursionError, OSError) as error:
            self.problem = f"stdin does not hold a hook's event as JSON: {error}"
            return
        self.event = event
        try:
            self.answer = None if self.problem else self.client.answer(text)
        except BaseException as error:
            self.problem = failures.crashed(error)


def _respond(attempt: _Attempt, problem: str) -> int:
    if attempt.event is None:
        print(f"policyloop refuses the call: {problem}", file=sys.stderr, flush=True)
        return 2
    answer = failures.failed(attempt.event, problem) if attempt.answer is None else attempt.answer
    if answer:
        print(json.dumps(answer), flush=True)
    return 0
