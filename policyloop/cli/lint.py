"""`policyloop lint`."""

import os

import click

from policyloop.cli.common import Problem, counted, echo, output_format
from policyloop.cli.tools import mcp_option, read_tools, tools_option
from policyloop.tooling.lint.files import find_policies
from policyloop.tooling.lint.output import FORMATS
from policyloop.tooling.lint.policies import lint
from policyloop.tooling.lint.silencing import SILENCEABLE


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
    findings = lint(policies, read_tools(tool_files, servers) if tool_files or servers else None, ignore, baseline)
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
