"""The `policyloop` command. Each subcommand is imported only when it is asked for, so that lint starts fast."""

from importlib import import_module

import click

COMMANDS = (
    "demo",
    "run",
    "init",
    "lint",
    "test",
    "explain",
    "replay",
    "schema",
    "dlq",
    "quota",
    "hook",
    "mcp-proxy",
    "worker",
)


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            raise click.NoSuchCommand(cmd_name, possibilities=COMMANDS, ctx=ctx)
        command: click.Command = import_module(f"{__name__}.{cmd_name.replace('-', '_')}").command
        return command


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="policyloop")
def main() -> None:
    """Run Claude tool-use loops under a declarative policy.

    Start with `policyloop demo`, which needs no API key. A command exits with 0 for success, 1 for findings or a
    failed run, and 2 for wrong usage.
    """
