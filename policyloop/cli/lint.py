"""`policyloop lint`."""

import json
import os
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path

import click

from policyloop.cli.common import Problem, counted, echo, load_tools, output_format
from policyloop.policy.variables import Effect
from policyloop.tooling.lint.files import find_policies
from policyloop.tooling.lint.output import FORMATS
from policyloop.tooling.lint.policies import SILENCEABLE, lint
from policyloop.tooling.lint.tools import Schemas, schemas_of

tools_option = click.option(
    "--tools",
    "tool_files",
    multiple=True,
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False),
    help="The tools: a Python file, which is imported, or their definitions as JSON.",
)
mcp_option = click.option(
    "--mcp", "servers", multiple=True, metavar="SERVER", help="The tools of an MCP server: its URL or command line."
)


@click.command("lint")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@tools_option
@mcp_option
@click.option("--baseline", metavar="FILE", help="A locked policy to put under each, as POLICYLOOP_BASELINE does.")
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
    paths: tuple[str, ...],
    tool_files: tuple[str, ...],
    servers: tuple[str, ...],
    baseline: str | None,
    strict: bool,
    ignore: tuple[str, ...],
    output_format: str,
) -> None:
    """Check policies, in files and folders, for mistakes."""
    for path in paths:
        if not path.startswith("builtin:") and not os.path.lexists(path):
            raise Problem(f"{path} does not exist")
    policies = find_policies(paths)
    schemas, effects = read_tools(tool_files, servers)
    findings = lint(policies, schemas if tool_files or servers else None, ignore, effects, baseline)
    if report := FORMATS[output_format](findings):
        echo(report)
    errors = sum(finding.severity == "error" for finding in findings)
    if not policies:
        echo(f"Found no policy in {', '.join(paths)}.", err=True)
    elif output_format in ("full", "concise"):
        checked = "1 policy" if len(policies) == 1 else f"{len(policies)} policies"
        warnings = counted(len(findings) - errors, "warning", zero="no")
        echo(f"Checked {checked}: {counted(errors, 'error', zero='no')}, {warnings}.")
    if errors or not policies or (strict and findings):
        raise SystemExit(1)


def read_tools(files: Iterable[str], servers: Iterable[str]) -> tuple[Schemas, dict[str, Effect]]:
    """The tools' schemas, and the effects that their code declares."""
    schemas: Schemas = {}
    effects: dict[str, Effect] = {}
    for path in files:
        try:
            listed, declared = _in_file(path)
            schemas |= schemas_of(listed)
            effects |= declared
        except (OSError, TypeError, ValueError, RecursionError) as error:
            raise Problem(f"cannot read tools from {path}: {error}") from error
    for server in servers:
        try:
            from policyloop.integrations.mcp import mcp_tools
            from policyloop.loop.tools import definitions

            with mcp_tools(server) as tools:
                schemas |= schemas_of(definitions(tools))
        except (ImportError, ValueError, ConnectionError) as error:  # Its address may hold a key, so is not shown.
            raise Problem(f"cannot read tools from the MCP server: {error}") from error
    return schemas, effects


def _in_file(path: str) -> tuple[object, dict[str, Effect]]:
    if not path.lower().endswith(".py"):
        return json.loads(Path(path).read_text(encoding="utf-8-sig")), {}
    from policyloop.loop.tools import declared_effects, definitions

    with redirect_stdout(sys.stderr):  # What the user's module prints must not end up in the report.
        tools = load_tools(path)
    return definitions(tools), declared_effects(tools)
