"""What the `dlq` commands share: the store, the filters, and tables."""

import functools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from typing import IO, Any

import click

from policyloop import settings_files
from policyloop.cli.common import Problem, counted, echo
from policyloop.store import NoSuchLetter, Store, StoreError
from policyloop.store.triage import STATES, Filter, Listing, full_id
from policyloop.terminal import printable

Command = Callable[..., None]
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_CELL = 60
_ROWS = 50


def moment(text: str) -> float:
    """An age such as 90m or 1d12h, or an ISO date or time, which is UTC unless it says otherwise."""
    if re.fullmatch(r"\s*[\d.]+ ?M\s*", text):  # as minutes, it would purge far more than was meant
        raise ValueError(f"{text!r} could be minutes or months: write minutes as 90m, and months as 30d")
    text = text.strip().lower()
    part = r"(\d+(?:\.\d+)?) ?([smhdw]) ?"
    if re.fullmatch(f"({part})+", text):
        return max(time.time() - sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, text)), 0)
    try:
        parsed = datetime.fromisoformat(text.upper())
    except ValueError:
        raise ValueError(f"{text!r} is neither an age (90m, 12h, 30d) nor a date (2027-01-31T09:00)") from None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not KEY=VALUE")
    return key.strip().removeprefix("context."), value


def letters(number: int) -> str:
    return counted(number, "letter")


def marks(one: Listing) -> list[str]:
    """Why a redrive leaves the letter to a person or, if it is an answered pause, takes it."""
    found = {
        "answered": one.is_answered and one.state == "paused",
        "unknown write": one.unknown_write,
        "nested": one.nested,
        "copy": one.is_copy,
    }
    return [mark for mark, holds in found.items() if holds]


def delivery_of(one: Listing) -> str:
    return f"owed to {one.deliver_to}\n{one.delivery_error}".strip() if one.deliver_to else ""


def with_store(function: Command) -> Command:
    @click.option(
        "--store", "store_url", metavar="URL", help="The store.  [default: POLICYLOOP_STORE, or local SQLite]"
    )
    @functools.wraps(function)
    def command(store_url: str | None, **options: Any) -> None:
        if store_url is not None:
            if not store_url.strip():  # as from an unset variable; the local store is not what was meant
                raise Problem("--store is empty")
            os.environ["POLICYLOOP_STORE"] = store_url  # an app's engine follows it too
        elif not os.environ.get("POLICYLOOP_STORE", "").strip():
            _follow_settings()
        try:
            with closing(Store()) as store:
                path = store.database.file
                if store_url and path and not os.path.exists(path):  # noqa: PTH110 (never raises)
                    raise Problem(f"there is no store at {path}")
                function(store=store, **options)
        except NoSuchLetter as error:
            raise click.ClickException(printable(str(error))) from None
        except StoreError as error:
            raise Problem(str(error)) from None

    return command


def _follow_settings() -> None:
    """Use the store that `Engine.from_settings` would find in a file."""
    try:
        if "POLICYLOOP_STORE" in settings_files.names_in_env_file() | settings_files.names_of_secrets():
            from policyloop.settings import read_settings

            os.environ["POLICYLOOP_STORE"] = read_settings().store or ""
    except ValueError as error:
        raise Problem(str(error)) from None


def with_filters(*states: str, choose_state: bool = True) -> Callable[[Command], Command]:
    """Passes on the `store`, and the filter options as `chosen`. `states` is the default of `--state`."""
    kind = click.Choice([*STATES, "all"], case_sensitive=False)
    state = click.option(
        "--state", type=kind, multiple=True, help=f"Only in this state.  [default: {', '.join(states)}]"
    )
    declared = [
        click.option(
            "--rule", multiple=True, metavar="ID", help="The rule that ended the run. Filters can be repeated."
        ),
        click.option("--tool", multiple=True, metavar="NAME", help="The tool at fault."),
        click.option("--policy", multiple=True, metavar="NAME", help="The policy's name."),
        click.option("--context", type=pair, multiple=True, metavar="KEY=VALUE", help="A value of the run's context."),
        click.option(
            "--since", type=moment, metavar="WHEN", help="No older than an age (12h) or a UTC time (2027-01-31T09:00)."
        ),
        click.option("--until", type=moment, metavar="WHEN", help="No newer than an age or a UTC time."),
        *([state] if choose_state else []),
    ]

    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def command(store: Store, state: Sequence[str] = (), ids: Sequence[str] = (), **options: Any) -> None:
            fields = {name: options.pop(name) for name in ("rule", "tool", "policy", "context", "since", "until")}
            state = state or (() if ids else states)
            chosen = Filter(
                id=tuple(full_id(store, typed) for typed in ids), state=() if "all" in state else state, **fields
            )
            function(store=store, chosen=chosen, **options)

        decorated = with_store(command)
        for option in reversed(declared):
            decorated = option(decorated)
        return decorated

    return decorate


@contextmanager
def private_file(path: str) -> Iterator[IO[str]]:
    """A file for conversations, readable by its owner only; `-` is standard output."""
    if path == "-":
        stdout = click.open_file("-", "w", encoding="utf-8")
        yield stdout
        stdout.flush()  # now, while click is there to take a closed pipe quietly
        return
    try:
        with open(path, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
    except OSError as error:
        raise Problem(f"cannot write {path}: {error.strerror}") from None


limit_option = click.option(
    "--limit",
    type=click.IntRange(0, 10**9),
    metavar="N",
    help=f"The most rows; 0 for all.  [default: {_ROWS} as text, all as JSON]",
)


def most_rows(limit: int | None, output_format: str) -> int | None:
    """What `--limit` comes to. None is no limit."""
    if limit is None and output_format == "text":
        return _ROWS
    return limit or None


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    cells = [list(heading), *([_cell(text) for text in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    head, *lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    echo(head.upper(), bold=True)
    echo("\n".join(lines))


def _cell(text: str) -> str:
    text = printable(" ".join(text.split())) or "-"
    return text if len(text) <= _CELL else f"{text[: _CELL - 3]}..."
