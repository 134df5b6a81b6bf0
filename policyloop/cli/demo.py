"""`policyloop demo`: four short runs under demo.toml."""

import itertools
from pathlib import Path
from typing import Any, Literal
from uuid import UUID

import click

from policyloop.checks.fault import ToolError
from policyloop.cli.common import echo, echo_json, output_format
from policyloop.cli.live import MODEL, View, claude, setup_mistakes
from policyloop.engine import Engine
from policyloop.testing import ScriptedModel, Step, call

POLICY = Path(__file__).with_suffix(".toml")
RECORD = "550e8400-e29b-41d4-a716-446655440999"


def _tools() -> list[Any]:
    outages = itertools.chain([True], itertools.repeat(False))

    def lookup_database_record(record_id: UUID, environment: Literal["staging", "production"]) -> dict[str, str]:
        """Fetch a user's record."""
        if str(record_id) != RECORD:
            raise ToolError("There is no such record.", kind="not_found", field="record_id")
        return {"name": "Test User", "plan": "enterprise", "environment": environment}

    def get_exchange_rate(currency: str) -> float:
        """Units of a currency to the dollar."""
        if next(outages):
            raise ToolError("503 Service Unavailable", status=503)
        return 0.92

    def read_log(page: int) -> str:
        """One page of the deploy log, from page 1."""
        return f"Page {page}: no errors. More on page {page + 1}."

    def install_package(name: str) -> str:
        """Install a package."""
        raise ToolError(f"No release of {name} was found.", kind="not_found")

    return [lookup_database_record, get_exchange_rate, read_log, install_package]


_RUNS: list[tuple[str, str, list[Step]]] = [
    (
        "An invalid call is explained, and mended",
        "Look up legacy-user-999 in prod. Pass both values exactly as I gave them.",
        [
            call("lookup_database_record", {"record_id": "legacy-user-999", "environment": "prod"}),
            call("lookup_database_record", {"record_id": RECORD, "environment": "production"}),
            "legacy-user-999 is Test User, on the enterprise plan.",
        ],
    ),
    (
        "A 503 is retried, with no model request",
        "How many euros does a dollar buy?",
        [call("get_exchange_rate", {"currency": "EUR"}), "A dollar buys 0.92 euros."],
    ),
    (
        "A turn budget forces a summary",
        "Read the deploy log, one page at a time, until you find the error.",
        [*(call("read_log", {"page": page}) for page in range(1, 5)), "Pages 1 to 4 hold no error. Page 5 is next."],
    ),
    (
        "A repeated failing call trips, and leaves a letter",
        "Install the package libwidget. If that fails, try the same again.",
        [call("install_package", {"name": "libwidget"})] * 2,
    ),
]


@click.command("demo")
@click.option("--live", is_flag=True, help="Ask Claude, with ANTHROPIC_API_KEY, in place of the script.")
@output_format()
def command(live: bool, output_format: str) -> None:
    """Show a hint, a retry, a forced summary and a dead letter. Needs no API key."""
    client, quiet, results = claude() if live else None, output_format == "json", []
    who = (
        f"The model is {MODEL}."
        if live
        else "The model is scripted: no request leaves this machine. --live uses Claude."
    )
    echo(f"{who}\nThe policy is {POLICY}", err=quiet)
    with setup_mistakes(), Engine.from_file(POLICY) as engine:
        for number, (title, prompt, script) in enumerate(_RUNS, 1):
            if not quiet:
                echo(f"\n{number}. {title}", bold=True)
                echo(f"  user: {prompt}")
            outcome = engine.run(
                client or ScriptedModel(script, summary=None).client(),
                tools=_tools(),
                on_event=None if quiet else View(engine.policy),
                model=MODEL,
                max_tokens=2048,
                messages=[{"role": "user", "content": prompt}],
            )
            results.append({"title": title, **{name: outcome.state[name] for name in ("status", "rule", "decisions")}})
            if outcome.text and not quiet:
                echo(f"  answer: {outcome.text}")
    if quiet:
        echo_json({"scripted": not live, "runs": results})
