"""`policyloop dlq redrive`."""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import click

from policyloop.cli.common import Problem, echo, echo_json, load_object, output_format
from policyloop.cli.dlq_options import letters, table, with_filters
from policyloop.store import Letter, Store, triage


@click.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option(
    "--app",
    metavar="MODULE:FUNCTION",
    help="Your function from a letter to engine.resume's outcome, or the App whose workers are to resume it.",
)
@with_filters("open", "paused", choose_state=False)
@click.option("--dry-run", is_flag=True, help="List what would be resumed.")
@click.option("--limit", type=click.IntRange(1), help="Resume at most this many.")
@click.option(
    "--concurrency", type=click.IntRange(1, 256), default=4, show_default=True, help="Letters to resume at once."
)
@click.option("--rate", type=click.FloatRange(0.001), help="The most letters to start in a second.")
@click.option("--include-unknown-writes", is_flag=True, help="Also letters in which a write may have taken effect.")
@click.option("--include-nested", is_flag=True, help="Also letters of sub-agents, frameworks and the MCP proxy.")
@click.option("--include-copies", is_flag=True, help="Also letters that were delivered here from another store.")
@click.option(
    "--give-up-after",
    type=click.IntRange(0),
    default=20,
    show_default=True,
    help="Stop after this many failures in a row; 0 never stops.",
)
@output_format()
def redrive(
    store: Store,
    chosen: triage.Filter,
    app: str | None,
    dry_run: bool,
    limit: int | None,
    include_unknown_writes: bool,
    include_nested: bool,
    include_copies: bool,
    output_format: str,
    **pace: Any,
) -> None:
    """Resume open letters and answered pauses, oldest first. Several of these commands can share a store."""
    from policyloop.tooling.redrive import FAILURES, Redrive, Result, is_due, reason_to_skip

    if not (app or dry_run):
        raise Problem("give --app MODULE:FUNCTION, or --dry-run")
    app_output = redirect_stdout(sys.stderr if output_format == "json" else sys.stdout)  # it may print
    with app_output:
        function = _load(app, store, adopt=include_copies) if app else None
    included = {"unknown_writes": include_unknown_writes, "nested": include_nested, "copies": include_copies}
    results, due = [], []
    for one in reversed(triage.find(store, chosen)):
        if not chosen.id and not is_due(one):  # a pause that still waits
            continue
        if reason := reason_to_skip(one, **included):
            results.append(Result(one.id, "skipped", reason))
        else:
            due.append(one)
    due, stopped, untried = due[:limit], "", 0
    if dry_run or function is None:
        results += [Result(one.id, "would_resume", f"{one.rule}: {one.reason}") for one in due]
    else:
        job = Redrive(store, function, **pace)
        bar: Any = click.progressbar(length=len(due), show_pos=True, file=sys.stderr, hidden=not sys.stderr.isatty())
        with bar, app_output:
            job.run(due, lambda result: bar.update(1))
        results += job.results
        stopped, untried = job.stopped, len(due) - len(job.results)

    counts = Counter(result.result for result in results)
    if output_format == "json":
        listed = [result._asdict() for result in results]
        echo_json({"counts": counts, "untried": untried, "stopped": stopped, "letters": listed})
    else:
        if dry_run and results:
            table(["id", "plan", "detail"], (result[:3] for result in results))
        causes = Counter(result[1:3] for result in results if result.result in (*FAILURES, "skipped", "unsettled"))
        for (kind, detail), number in causes.most_common(10):
            echo(f"{number:,} {kind}: {' '.join(detail.split())}")
        summary = ", ".join(f"{number:,} {kind.replace('_', ' ')}" for kind, number in counts.most_common())
        echo(f"{letters(len(results))}: {summary}." if results else "No open letters match.", bold=True)
        if stopped:
            echo(f"Stopped with {letters(untried)} untried: {stopped}", err=True, fg="red")
    sys.exit(1 if stopped or any(counts[kind] for kind in FAILURES) else 0)


def _load(name: str, store: Store, *, adopt: bool) -> Callable[[Letter], Any]:
    """A function resumes each letter in this process, and a Temporal `App` has its workers do it."""
    app = load_object(name, "function")
    if callable(app):
        function: Callable[[Letter], Any] = app
        return function
    if not hasattr(app, "redrive"):
        raise Problem(f"{name} is neither a function nor an App of policyloop.integrations.temporal")
    theirs = app.engine.store.database
    if theirs.identity() != store.database.identity():
        raise Problem(f"the letters are in {store.database.name}, but the app's engine uses {theirs.name}")
    return partial(app.redrive, adopt=adopt)
