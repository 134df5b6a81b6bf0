"""`policyloop dlq`: reading dead letters, and closing them."""

import sys
from dataclasses import replace

import click

from policyloop.cli.common import Problem, counted, echo, echo_json, output_format
from policyloop.cli.dlq_answers import approve, deny, settle
from policyloop.cli.dlq_next import next_steps
from policyloop.cli.dlq_options import (
    delivery_of,
    letters,
    limit_option,
    marks,
    moment,
    most_rows,
    private_file,
    table,
    with_filters,
    with_store,
)
from policyloop.cli.dlq_redrive import redrive
from policyloop.cli.dlq_report import report
from policyloop.store import Letter, Store, StoreError, answers, breakers, chats, claims, quotas, tasks, triage
from policyloop.store.database import NOT_WIPED
from policyloop.store.delivery import deliver
from policyloop.store.letter import encode
from policyloop.store.triage import Filter
from policyloop.store.urls import HIDDEN, redact
from policyloop.tooling.timeline import Timeline, clip, when

_COLOURS = {"call": "cyan", "error": "red", "decision": "yellow", "shadow": "blue", "deciding": "magenta"}
_SHOWN = 1500  # characters of one entry
_ALSO_PURGED = ("write claims", "answers", "breakers", "finished tasks", "quota keys")


@click.group("dlq", commands=[approve, deny, settle, redrive, report])
def command() -> None:
    """Read, deliver and resume dead letters.

    A letter is the whole state of a run that tripped or was cancelled. Its ID can be cut short, to four characters
    after dl_.
    """


@command.command("list")
@with_filters("open")
@click.option("--group-by", multiple=True, metavar="KEY", help=f"Count by {', '.join(triage.GROUPS)} or context.NAME.")
@limit_option
@output_format()
def list_letters(
    store: Store, chosen: Filter, group_by: tuple[str, ...], limit: int | None, output_format: str
) -> None:
    """List letters, newest first."""
    limit = most_rows(limit, output_format)
    keys = [key.strip() for option in group_by for key in option.split(",")]
    if keys:
        try:
            groups = triage.count(store, chosen, keys).most_common(limit)
        except ValueError as error:
            raise Problem(str(error)) from None
        found = [{"count": number, **dict(zip(keys, group, strict=True))} for group, number in groups]
        heading, rows = ["count", *keys], ([str(number), *group] for group, number in groups)
    else:
        listings = triage.find(store, chosen, limit)
        found = [listing._asdict() for listing in listings]
        heading, rows = ["id", "created (UTC)", "state", "rule", "tool", "reason"], (_row(one) for one in listings)
    if output_format == "json":
        echo_json(found)
        return
    if found:
        table(heading, rows)
    else:
        echo(f"No {' or '.join(chosen.state) or 'stored'} letters match in {store.database.name}.")
    if len(found) == limit:
        echo(f"The first {limit} are shown; --limit 0 shows all.", err=True, dim=True)
    if by_state := triage.count(store, replace(chosen, state=()), ["state"]):
        echo(f"By state: {', '.join(f'{n:,} {state}' for (state,), n in by_state.items())}.", err=True, dim=True)
    if owed := sum(triage.undelivered(store).values()):
        echo(f"Not yet delivered: {letters(owed)}; see `policyloop dlq flush`.", err=True, fg="yellow")


def _state(one: triage.Listing) -> str:
    return ", ".join([one.state, *marks(one)])


def _row(one: triage.Listing) -> list[str]:
    return [one.id, when(one.created_at), _state(one), one.rule, one.tool, one.reason]


@command.command()
@click.argument("letter_id", metavar="ID")
@click.option("--full", is_flag=True, help="Do not shorten long messages.")
@output_format()
@with_store
def show(store: Store, letter_id: str, full: bool, output_format: str) -> None:
    """Show a letter's turns, attempts and decisions, and what to type next."""
    letter = store.get(triage.full_id(store, letter_id))
    if output_format == "json":
        echo_json(letter)
        return

    def line(label: str, text: str, colour: str | None = None) -> None:
        # The bar runs down every line, so that a message cannot pass for an entry of its own.
        echo(f"{' '.join(label.split()):>12} | ", nl=False, fg=colour, bold=colour == "magenta", dim=not colour)
        echo((text if full else clip(text, _SHOWN)).replace("\r\n", "\n").replace("\n", f"\n{'':12} | "))

    timeline = Timeline(letter, store)
    chain = triage.find(store, Filter(first_id=[letter["first_id"]]))
    echo(letter["id"], bold=True)
    for name, value in _heading(letter, timeline, chain).items():
        if value:
            line(name, value, "red" if name == "warning" else None)
    echo()
    for entry in timeline.entries():
        if entry.kind == "turn":
            echo(entry.label, bold=True)
        else:
            line(f">> {entry.label}" if entry.kind == "deciding" else entry.label, entry.text, _COLOURS.get(entry.kind))
    for step in (step for one in chain if one.id == letter["id"] for step in next_steps(one, timeline)):
        echo(f"\n# {' '.join(step.why.split())}:", dim=True)
        echo(step.command)


def _heading(letter: Letter, timeline: Timeline, chain: list[triage.Listing]) -> dict[str, str]:
    """The letter's own facts, and what the store knows of it."""
    heading = {"created": f"{when(letter['created_at'])} UTC", **timeline.facts()}
    for one in chain:
        if one.id == letter["id"]:
            heading = {"state": _state(one), **heading, "note": one.note, "delivery": delivery_of(one)}
    if len(chain) > 1:
        heading["chain"] = "\n".join(f"{one.id} {one.state} {one.rule}" for one in reversed(chain))
    return heading


@command.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@with_filters("open")
@click.option("-o", "--output", default="-", metavar="FILE", help="Where to write.  [default: stdout]")
@output_format("jsonl", "json")
def export(store: Store, chosen: Filter, output: str, output_format: str) -> None:
    """Write whole letters as JSON, oldest first.

    As jsonl there is one on each line, and as json they are an array.
    """
    opening, between, closing = ("[", ",", "]\n") if output_format == "json" else ("", "", "")
    exported = 0
    with private_file(output) as file:
        file.write(opening)
        for _, letter in triage.read(store, triage.find(store, chosen)[::-1]):
            file.write(f"{between if exported else ''}{encode(letter)}\n")
            exported += 1
        file.write(closing)
    echo(f"Exported {letters(exported)}.", err=True)


@command.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@with_filters("open")
@click.option("--all", "everything", is_flag=True, help="Resolve every open letter.")
@click.option("--note", default="", help="What was done about them. `dlq show` prints it.")
@output_format()
def resolve(store: Store, chosen: Filter, everything: bool, note: str, output_format: str) -> None:
    """Mark letters as dealt with, so that nobody can resume them."""
    if not everything and replace(chosen, state=()) == Filter():
        raise Problem("say which letters: give ids, a filter or --all")
    resolved = triage.resolve(store, chosen, note)
    if output_format == "json":
        echo_json({"resolved": resolved})
    else:
        echo(f"Resolved {letters(len(resolved))}.")
    left = [one for one in triage.find(store, chosen) if one.state != "resolved"] if chosen.id else []
    if left:
        raise click.ClickException(f"not resolved: {', '.join(f'{one.id} is {one.state}' for one in left)}")


@command.command()
@click.option("--older-than", type=moment, required=True, metavar="AGE", help="An age (30d) or a UTC time.")
@with_filters("resumed", "resolved")
@click.option("--dry-run", is_flag=True, help="Only count them.")
@output_format()
def purge(store: Store, chosen: Filter, older_than: float, dry_run: bool, output_format: str) -> None:
    """Erase old letters, stored chats and write claims for good.

    Open and paused letters go only if --state says so.

    With no other filter, it also erases the stored chats that have had no message since; old answers, breakers and
    finished tasks; the keys of quotas with nothing left in their window; and the write claims of chats that have made
    no write since, so that an older state of such a chat can repeat a write.
    """
    covers_chats = replace(chosen, state=()) == Filter()
    states = [state for state in chosen.state or triage.STATES if state != "running"]
    if not states:
        raise Problem("a running letter cannot be purged")
    until = older_than if chosen.until is None else min(older_than, chosen.until)
    chosen = replace(chosen, until=until, state=states)
    old = triage.count(store, replace(chosen, state=())).total()
    purged = triage.count(store, chosen).total() if dry_run else triage.purge(store, chosen)
    kept = max(old - purged, 0)
    idle = chats.idle(store.database, older_than, spared={"open", "paused"} - set(states)) if covers_chats else []
    if covers_chats and not dry_run:
        idle = [name for name in idle if chats.delete(store.database, name, idle_since=older_than)]
        claims.purge(store.database, older_than)
        breakers.purge(store.database, older_than)
        quotas.purge(store.database)
        answers.purge(store, older_than)
        tasks.purge(store.database, older_than)
    if output_format == "json":
        more = {"chats": len(idle), "also": _ALSO_PURGED} if covers_chats else {}
        echo_json({"purged": purged, "kept": kept, "dry_run": dry_run, **more})
    else:
        also = f", {counted(len(idle), 'stored chat')}, and any old {', '.join(_ALSO_PURGED)}" if covers_chats else ""
        echo(f"{'Would purge' if dry_run else 'Purged'} {letters(purged)}{also}.")
        if kept:
            echo(f"Kept {letters(kept)} as old in other states; --state all purges those too, unless they are running.")
    if not dry_run and not store.database.wipe():
        raise click.ClickException(NOT_WIPED.format(store.database.name))


@command.command()
@click.option(
    "--url", "urls", multiple=True, metavar="URL", help="A target's URL with its password, which is never stored."
)
@output_format()
@with_store
def flush(store: Store, urls: tuple[str, ...], output_format: str) -> None:
    """Deliver the letters that have not reached their targets."""
    given = {redact(url.strip()): url for url in urls}
    delivered, errors = 0, []
    for target in triage.undelivered(store):
        if HIDDEN in target and target not in given:
            errors.append(f"the password of {target} is not stored: give the full URL with --url")
            continue
        try:
            for _ in deliver(store.database, given.get(target, target), everything=True):
                delivered += 1
        except StoreError as error:
            errors.append(str(error))
    waiting = sum(triage.undelivered(store).values())
    if output_format == "json":
        echo_json({"delivered": delivered, "waiting": waiting, "errors": errors})
    else:
        for problem in errors:
            echo(problem, err=True, fg="red")
        echo(f"Delivered {letters(delivered)}; {waiting:,} waiting.")
    sys.exit(1 if errors else 0)
