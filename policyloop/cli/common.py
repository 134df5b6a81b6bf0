"""What the subcommands share: safe output, the format option, and loading a user's Python."""

import json
import sys
from collections.abc import Callable
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import click

from policyloop.terminal import printable

if TYPE_CHECKING:
    from policyloop.policy import Policy

F = TypeVar("F", bound=Callable[..., Any])


class Problem(click.ClickException):
    """Wrong usage, said in one line with no help text after it."""

    exit_code = 2

    def format_message(self) -> str:
        return printable(self.message)


def echo(text: str = "", *, err: bool = False, nl: bool = True, **style: Any) -> None:
    """Print text from anywhere as text; `style` goes to `click.style`."""
    click.secho(printable(text), err=err, nl=nl, **style)


def counted(number: int, noun: str, *, zero: str = "0") -> str:
    amount = f"{number:,}" if number else zero
    return f"{amount} {noun}{'' if number == 1 else 's'}"


def echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def output_format(*choices: str) -> Callable[[F], F]:
    """The `--output-format` option; the first choice is the default."""
    choices = choices or ("text", "json")
    kind = click.Choice(choices, case_sensitive=False)
    return click.option("--output-format", type=kind, default=choices[0], show_default=True)


def parse_context(pairs: tuple[str, ...], policy: "Policy") -> dict[str, Any]:
    """`--context KEY=VALUE` options, each read as the type that the policy declares."""
    from policyloop.policy import PolicyError
    from policyloop.policy.context import read_pairs

    try:
        return read_pairs(pairs, policy.context)
    except PolicyError as error:
        raise Problem(str(error)) from None


def load_module(name: str) -> ModuleType:
    """Import a user's module, by its dotted name or the path of its file."""
    path = Path(name).resolve()
    is_file = path.suffix.lower() == ".py"
    sys.path.insert(0, str(path.parent if is_file else Path.cwd()))
    try:
        spec = util.spec_from_file_location(f"_policyloop_user_{path.stem}", path) if is_file else None
        if spec is None or spec.loader is None:
            return import_module(name)
        module = sys.modules[spec.name] = util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:
        raise Problem(f"cannot import {name}: {type(error).__name__}: {error}") from error
    return module


def load_object(app: str, kind: str) -> Any:
    """What `--app MODULE:NAME` names. `kind` is the word for it in a message."""
    module, _, name = app.strip().rpartition(":")
    if not (module and name):
        raise Problem(f"--app takes MODULE:{kind.upper()} or FILE.py:{kind.upper()}, not {app!r}")
    found = getattr(load_module(module), name, None)
    if found is None:
        raise Problem(f"{module} has no {kind} {name!r}")
    return found


def load_tools(path: str) -> list[Any]:
    """A Python file's `TOOLS` or `tools` list, or else its public functions and tool objects."""
    module = load_module(path)
    names = vars(module)
    for listed in ("TOOLS", "tools"):
        if isinstance(names.get(listed), list | tuple):
            return list(names[listed])

    from policyloop.loop.tools import is_tool_of

    found = [value for name, value in names.items() if name != "main" and name[0] != "_" and is_tool_of(module, value)]
    if not found:
        raise Problem(f"{path} has no tools: define public functions, or a list named TOOLS")
    return found
