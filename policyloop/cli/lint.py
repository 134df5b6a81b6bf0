"""`policyloop lint`."""

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import click

from policyloop.cli.common import Problem, echo, load_tools, output_format
from policyloop.tooling.lint import SILENCEABLE, lint
from policyloop.tooling.lint_files import find_policies
from policyloop.tooling.lint_output import FORMATS
from policyloop.tooling.lint_tools import Schemas, schemas_of

tools_option = click.option(
    "--tools",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False),
    help="The tools: a Python file, which is imported, or their definitions as JSON.",
)


@click.command("lint")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@tools_option
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option(
    "--ignore",
    multiple=True,
    metavar="NAME",
    type=click.Choice(SILENCEABLE, case_sensitive=False),
    help="Silence the findings of this name. May be repeated.",
)
@output_format(*FORMATS)
def command(
    paths: tuple[str, ...], tools: str | None, strict: bool, ignore: tuple[str, ...], output_format: str
) -> None:
    """Check policies, in files and folders, for mistakes."""
    for path in paths:
        if not path.startswith("builtin:") and not os.path.lexists(path):
            raise Problem(f"{path} does not exist")
    policies = find_policies(paths)
    findings = lint(policies, read_tools(tools) if tools else None, ignore)
    if report := FORMATS[output_format](findings):
        echo(report)
    errors = sum(finding.severity == "error" for finding in findings)
    if not policies:
        echo(f"Found no policy in {', '.join(paths)}.", err=True)
    elif output_format in ("full", "concise"):
        checked = "1 policy" if len(policies) == 1 else f"{len(policies)} policies"
        echo(f"Checked {checked}: {_count(errors, 'error')}, {_count(len(findings) - errors, 'warning')}.")
    if errors or not policies or (strict and findings):
        raise SystemExit(1)


def read_tools(path: str) -> Schemas:
    try:
        if not path.lower().endswith(".py"):
            return schemas_of(json.loads(Path(path).read_text(encoding="utf-8-sig")))
        from policyloop.loop.tools import definitions

        with redirect_stdout(sys.stderr):  # What the user's module prints must not end up in the report.
            return schemas_of(definitions(load_tools(path)))
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise Problem(f"cannot read tools from {path}: {error}") from error


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'' if number == 1 else 's'}"
