"""What `run` and `demo` share: a client for Claude, and a view of a run as it happens."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from policyloop.checks.content import capped
from policyloop.checks.scrub import Scrubber, secret_values
from policyloop.cli.common import Problem, counted, echo
from policyloop.loop import events
from policyloop.loop.outcome import Outcome
from policyloop.policy import Policy
from policyloop.session import Decision
from policyloop.store import StoreError

MODEL = "claude-sonnet-5-6"
_COLOURS = {"retry": "cyan", "trip": "red", "summarize": "magenta", "truncate": "magenta", "completed": "green"}


def claude() -> Any:
    import anthropic

    try:
        client = anthropic.Anthropic()
    except anthropic.AnthropicError as error:
        raise Problem(str(error)) from error
    if not (client.api_key or client.auth_token or client.credentials):
        raise Problem("no API key: set ANTHROPIC_API_KEY, or try `policyloop demo`, which needs none")
    return client


@contextmanager
def setup_mistakes() -> Iterator[None]:
    """Say in a line what the engine raises before a run begins."""
    import anthropic

    try:
        yield
    except (ValueError, TypeError, StoreError, ImportError, OSError) as error:
        raise Problem(str(error)) from error
    except anthropic.APIStatusError as error:
        raise Problem(f"the API refused the first request: {error.message}") from error


class View:
    def __init__(self, policy: Policy, *, err: bool = False) -> None:
        self.scrubber = Scrubber(secret_values(os.environ), policy.redact)
        self._err = err
        self._mid_line = False

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.TextDelta):
            echo(event.text, nl=False, err=self._err, dim=True)
            self._mid_line = not event.text.endswith("\n")
        elif isinstance(event, events.StreamReset):
            self._line("  (the reply broke off, and is dropped)", dim=True)
        elif isinstance(event, events.Replied):
            self._line(f"  turn {event.turn}", bold=True)
        elif isinstance(event, events.AttemptStarted):
            again = f"  (attempt {event.attempt})" if event.attempt > 1 else ""
            shown = capped(json.dumps(self.scrubber.value(event.input), ensure_ascii=False), 300).replace("\n", " ")
            self._line(f"    call {event.tool} {shown}{again}")
        elif isinstance(event, Decision) and event.action != "complete":
            self._decision(event)
        elif isinstance(event, events.Finished):
            self._outcome(event.outcome)

    def _decision(self, decision: Decision) -> None:
        subject = f" {decision.tool}" if decision.tool else ""
        wait = f" in {decision.wait:.1f}s" if decision.action == "retry" else ""
        self._line(
            f"    {decision.action}{subject}{wait} [{decision.rule}]", fg=_COLOURS.get(decision.action, "yellow")
        )
        for line in capped(decision.error or decision.reason, 600).splitlines():
            self._line(f"      {line}")
        if decision.hint:
            self._line(f"      hint: {decision.hint}")

    def _outcome(self, outcome: Outcome) -> None:
        spent = f"{counted(outcome.turns, 'turn')}, {counted(outcome.usage.tool_calls, 'call')}"
        self._line(f"  {outcome.status} after {spent}", fg=_COLOURS.get(outcome.status, "magenta"), bold=True)
        if outcome.dead_letter_id:
            self._line(f"  dead letter: policyloop dlq show {outcome.dead_letter_id}")

    def _line(self, text: str, **style: Any) -> None:
        if self._mid_line:
            click.echo(err=self._err)
            self._mid_line = False
        echo(text, err=self._err, **style)
