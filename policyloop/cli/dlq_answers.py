"""`policyloop dlq approve`, `deny` and `settle`."""

import getpass
import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from policyloop.checks.content import Json
from policyloop.cli.common import Problem, echo, echo_json, output_format
from policyloop.cli.dlq_options import with_store
from policyloop.store import NoSuchLetter, Store, answers, triage
from policyloop.tooling.timeline import asked_for, clip

Command = Callable[..., None]


def _user() -> str:
    with suppress(OSError, KeyError):
        return getpass.getuser()
    return ""


def _shared_options(function: Command) -> Command:
    for decorate in (
        with_store,
        output_format(),
        click.option("--by", default=_user, metavar="NAME", help="Who says so.  [default: your user name]"),
        click.option("--call", "calls", multiple=True, metavar="CALL_ID", help="Which call, if a letter has several."),
        click.argument("ids", metavar="ID...", nargs=-1, required=True),
    ):
        function = decorate(function)
    return function


@click.command()
@_shared_options
@click.option("--reason", default="", help="The model hears it.")
@click.option("--input", "edited", metavar="JSON", help="The whole input to run the call with, in place of its own.")
def approve(store: Store, ids: tuple[str, ...], calls: tuple[str, ...], edited: str | None, **options: Any) -> None:
    """Approve a call that waits. It runs at the next resume or redrive."""
    try:
        input = None if edited is None else json.loads(edited)
        approval = answers.Approve(by=options["by"], reason=options["reason"], input=input)
    except (TypeError, ValueError) as error:
        raise Problem(f"--input must be a JSON object: {error}") from None
    if input is not None and (len(ids) > 1 or len(calls) > 1):
        raise Problem("--input is for one call")
    _each(store, ids, "approved", lambda id: answers.record_answer(store, id, approval, calls, time.time()), options)


@click.command()
@_shared_options
@click.option("--reason", default="", help="The model hears it.")
def deny(store: Store, ids: tuple[str, ...], calls: tuple[str, ...], **options: Any) -> None:
    """Decline a call that waits. The model is told at the next resume or redrive."""
    denial = answers.Deny(by=options["by"], reason=options["reason"])
    _each(store, ids, "denied", lambda id: answers.record_answer(store, id, denial, calls, time.time()), options)


@click.command()
@_shared_options
@click.option("--happened", is_flag=True, help="It took effect, so it is done.")
@click.option("--did-not-happen", is_flag=True, help="It had no effect, so it may run once more.")
@click.option("--result", default="", metavar="TEXT", help="What the model is told of it, such as a receipt's number.")
def settle(
    store: Store, ids: tuple[str, ...], calls: tuple[str, ...], happened: bool, did_not_happen: bool, **options: Any
) -> None:
    """Say what you found of a write whose outcome is unknown. The next resume or redrive tells the model."""
    if happened == did_not_happen:
        raise Problem("give either --happened or --did-not-happen")
    finding = {"happened": happened, "result": options["result"], "by": options["by"]}
    verb = "happened" if happened else "did not happen"
    _each(store, ids, verb, lambda id: answers.record_finding(store, id, calls, time.time(), **finding), options)


def _each(store: Store, ids: tuple[str, ...], verb: str, record: Callable[[str], list[Json]], options: Json) -> None:
    """A letter that cannot be answered is named, and the rest go on."""
    recorded, errors = [], []
    for typed in ids:
        try:
            letter_id = triage.full_id(store, typed)
            for call in record(letter_id):
                recorded.append({"id": letter_id, "call_id": call["id"], "tool": call["tool"], "input": call["input"]})
        except (NoSuchLetter, ValueError) as error:
            errors.append(str(error))
    if options["output_format"] == "json":
        echo_json({"recorded": recorded, "errors": errors})
    else:
        for each in recorded:
            echo(f"{each['id']}: {verb}: {clip(asked_for(each), 250)}")
        for message in errors:
            echo(f"Error: {message}", err=True, fg="red")
        if recorded:
            echo("To go on with them: policyloop dlq redrive --app MODULE:FUNCTION")
    sys.exit(1 if errors else 0)
