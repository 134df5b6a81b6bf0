"""`policyloop hook`, for the list of commands. It reads its own options: see `integrations/claude_code/command.py`."""

import click

from policyloop.integrations.claude_code.command import run


@click.command("hook", add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(arguments: tuple[str, ...]) -> None:
    """Judge one of Claude Code's hook events."""
    raise SystemExit(run(arguments))
