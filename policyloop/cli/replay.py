"""`policyloop replay`."""

import json
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import click

from policyloop.cel.spelling import suggest
from policyloop.cli.common import Problem, counted, echo, output_format, parse_context
from policyloop.cli.tools import effects_option, read_tools
from policyloop.policy import Policy, PolicyError, load
from policyloop.tooling.replay.inputs import Run, Unreadable, is_input, replay
from policyloop.tooling.replay.replayer import Replayed, Replayer
from policyloop.tooling.replay.unknowns import could_stop, edited
from policyloop.tooling.timeline import clip

_MAX_CHANGES_SHOWN = 6
_MAX_SOURCES_SHOWN = 3
_ERASE = "\r\x1b[K"


@click.command("replay")
@click.argument("policy_path", metavar="POLICY")
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@click.option("--against", metavar="OLD", help="Show only the runs that the policy OLD treats differently.")
@click.option("--check", is_flag=True, help="Exit 1 if a run is stopped (with --against: changed), or may be.")
@click.option("--context", multiple=True, metavar="KEY=VALUE", help="A [context] value, for records that lack it.")
@click.option("--where", multiple=True, metavar="KEY=VALUE", help="Only records with this top-level field.")
@effects_option
@output_format()
def command(
    policy_path: str,
    inputs: tuple[str, ...],
    against: str | None,
    check: bool,
    context: tuple[str, ...],
    where: tuple[str, ...],
    tool_files: tuple[str, ...],
    output_format: str,
) -> None:
    """Show what a policy would have done to recorded runs.

    An INPUT is a JSON or JSON Lines file, a folder of them, a letter's full id, chat:ID for a stored chat (chat:*
    for all), or - for stdin. A file holds letters, histories in Anthropic's or OpenAI's format, or a transcript of
    Claude Code.
    """
    require_inputs(inputs)
    if not all("=" in pair for pair in where):
        raise Problem("--where takes KEY=VALUE")
    effects = read_tools(tool_files).effects
    policies = [replace(load_policy(path), declared_effects=effects) for path in (policy_path, against) if path]
    require_declared(context, *policies)
    replayers = [Replayer(policy, parse_context(context, policy)) for policy in policies]
    totals, as_json = Totals(), output_format == "json"
    if as_json:
        click.echo('{"runs": [', nl=False)
    comma, tools = "", set[str]()
    problems: dict[str, list[str]] = {}  # the sources that have each
    for run in _with_progress(replay(replayers, inputs, dict(pair.split("=", 1) for pair in where))):
        if isinstance(run, Unreadable):
            totals.unreadable += 1
            problem = re.sub(r"\d+", "", run.message)
            if problem not in problems:
                _say(f"{run.source}: {run.message}", err=True)
            problems.setdefault(problem, []).append(run.source)
            continue
        is_notable = totals.add(run)
        tools.update(run.under[0].tools, run.under[-1].tools)
        if as_json and (is_notable or not against):
            click.echo(f"{comma}\n{json.dumps(_as_json(run))}", nl=False)
            comma = ","
        elif is_notable:
            _say(_change(run) if against else f"{run} {ending(run.under[0])}")
    for first, *others in problems.values():
        if others:
            named = ", ".join(others[:_MAX_SOURCES_SHOWN]) + (", ..." if len(others) > _MAX_SOURCES_SHOWN else "")
            _say(f"The same as {first} holds for {len(others):,} more: {named}", err=True)
    new, old = policies[0], policies[-1]
    totals.in_doubt = edited(totals.not_judged, new, old, tools) if against else could_stop(totals.not_judged, new)
    if as_json:
        click.echo(f'\n], "summary": {json.dumps(vars(totals))}}}')
    elif totals.runs:
        _print_totals(totals, against)
    if totals.in_doubt and (against or check):
        what = "Edited, but not judged" if against else "Could stop a run, but not judged"
        echo(f"{what}: {', '.join(totals.in_doubt)}.", err=as_json, fg="red")
    if not totals.runs and not totals.unreadable:
        echo(f"No run has {' and '.join(where)}.", err=True)
    has_findings = totals.in_doubt or (totals.changed if against else totals.stopped)
    if totals.unreadable or not totals.runs or (check and has_findings):
        raise SystemExit(1)


def load_policy(path: str) -> Policy:
    try:
        return load(path)
    except PolicyError as error:
        raise Problem(str(error)) from None


def require_inputs(inputs: Iterable[str]) -> None:
    for name in inputs:
        if not is_input(name):
            raise Problem(f"{name} does not exist")


def require_declared(context: Iterable[str], *policies: Policy) -> None:
    """A misspelt key would leave the default silently in force."""
    declared = [name for policy in policies for name in policy.context]
    for key in (pair.partition("=")[0] for pair in context):
        if key not in declared:
            raise Problem(f"--context {key} is not declared: {suggest(key, declared, 'see [context] in the policy')}")


def ending(run: Replayed) -> str:
    how = f"{run.status} by {run.rule}" if run.rule and run.status != "completed" else run.status
    told = f"{'outcome unknown' if run.status == 'unknown' else how} in turn {run.turn} of {run.recorded_turns}"
    return f"{told}, {run.turns_saved} saved" if run.turns_saved else told


@dataclass
class Totals:
    """Under the first policy. The three tables count runs."""

    chats: int = 0
    runs: int = 0
    turns: int = 0
    calls: int = 0
    stopped: int = 0
    turns_saved: int = 0
    unknown: int = 0
    changed: int = 0
    unreadable: int = 0
    decisions: Counter[str] = field(default_factory=Counter)
    shadow_decisions: Counter[str] = field(default_factory=Counter)
    not_judged: Counter[str] = field(default_factory=Counter)
    in_doubt: list[str] = field(default_factory=list)  # what was not judged, and would matter to `--check`

    def add(self, run: Run) -> bool:
        """Returns whether the run is stopped or, under two policies, changed."""
        new, old = run.under[0], run.under[-1]
        self.chats += run.number <= 1
        self.runs += 1
        self.turns += new.recorded_turns
        self.calls += new.recorded_calls
        self.stopped += new.is_stopped
        self.turns_saved += new.turns_saved
        self.unknown += new.status == "unknown"
        self.decisions.update({f"{each.action} {each.rule}" for each in new.decisions if each.action != "complete"})
        self.shadow_decisions.update({f"{each.action} {each.rule}" for each in new.shadow_decisions})
        self.not_judged.update({*new.not_judged, *old.not_judged})
        if new is old:
            return new.is_stopped
        has_changed = (new.status, new.turn, _decided(new)) != (old.status, old.turn, _decided(old))
        self.changed += has_changed
        return has_changed


def _decided(run: Replayed) -> list[tuple[int, str, str, str, str, str | None, str]]:
    return [(d.turn, d.call_id, d.action, d.tool, d.rule, d.dlq, d.hint) for d in run.decisions]


def _change(run: Run) -> str:
    new, old = run.under
    now, before = Counter(_decided(new)), Counter(_decided(old))
    signed = [(each, "-") for each in before - now if each[0] <= new.turn] + [(each, "+") for each in now - before]
    lines = []
    for (turn, _, action, tool, rule, dlq, hint), sign in sorted(signed, key=lambda pair: pair[0][0]):
        words = f"{sign} turn {turn}: {action} {tool} [{rule}] {f'dlq={dlq}' if dlq else ''} {clip(hint, 200)}"
        lines.append("  " + " ".join(words.split()))
    if len(lines) > _MAX_CHANGES_SHOWN:
        lines[_MAX_CHANGES_SHOWN:] = [f"  and {len(lines) - _MAX_CHANGES_SHOWN} more"]
    return "\n".join([f"{run} {ending(new)}; was {ending(old)}", *lines])


def _as_json(run: Run) -> dict[str, Any]:
    def under(each: Replayed) -> dict[str, Any]:
        decisions = {key: list(map(vars, getattr(each, key))) for key in ("decisions", "shadow_decisions")}
        return {**vars(each), **decisions, "stopped": each.is_stopped}

    new, *old = map(under, run.under)
    return {"source": run.source, "id": run.id, "run": run.number or 1, **new, **({"was": old[0]} if old else {})}


def _print_totals(totals: Totals, against: str | None) -> None:
    runs, turns, calls = (counted(getattr(totals, f"{noun}s"), noun) for noun in ("run", "turn", "call"))
    chats = f" in {counted(totals.chats, 'chat')}" if totals.chats != totals.runs else ""
    echo(f"Replayed {runs}{chats}: {turns}, {calls}.", bold=True)
    if against:
        echo(f"Changed from {against}: {totals.changed:,}.")
    echo(f"Stopped: {totals.stopped:,}. Turns saved: {totals.turns_saved:,}.")
    if totals.unknown:
        echo(f"Outcome unknown, since the record ends first: {totals.unknown:,}.")
    if totals.unreadable:
        echo(f"Could not be read: {totals.unreadable:,}.", fg="red")
    tables = {
        "Runs by decision:": Counter() if against else totals.decisions,
        "Runs by shadow decision:": totals.shadow_decisions,
        "Not judged, since the record cannot tell (runs):": totals.not_judged,
    }
    for heading, counts in tables.items():
        if counts:
            rows = sorted(counts.items(), key=lambda row: (-row[1], row[0]))
            echo("\n".join([heading, *(f"{count:>9,}  {name}" for name, count in rows)]))


def _say(text: str, *, err: bool = False) -> None:
    if sys.stderr.isatty():
        click.echo(_ERASE, err=True, nl=False)
    echo(text, err=err)


def _with_progress(runs: Iterator[Run | Unreadable]) -> Iterator[Run | Unreadable]:
    """A line that keeps changing on a terminal, and a line now and then in a log."""
    is_terminal = sys.stderr.isatty()
    interval, last = 0.2 if is_terminal else 10, time.monotonic()
    for count, run in enumerate(runs, 1):
        yield run
        if time.monotonic() - last > interval:
            last = time.monotonic()
            click.echo(f"{_ERASE * is_terminal}{count:,} runs so far", err=True, nl=not is_terminal)
    if is_terminal:
        click.echo(_ERASE, err=True, nl=False)
