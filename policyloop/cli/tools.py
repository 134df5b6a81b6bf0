"""The `--tools` and `--mcp` options, and reading the tools' definitions without running any."""

import json
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from policyloop.cli.common import Problem, load_tools
from policyloop.tooling.known_tools import KnownTools


def _tools_option(help: str) -> Callable[[Any], Any]:
    kind = click.Path(exists=True, dir_okay=False)
    return click.option("--tools", "tool_files", multiple=True, metavar="FILE", type=kind, help=help)


tools_option = _tools_option("The tools: a Python file, which is imported, or their definitions as JSON.")
effects_option = _tools_option("A Python file of tools, which is imported for the effects that they declare.")
mcp_option = click.option(
    "--mcp", "servers", multiple=True, metavar="SERVER", help="The tools of an MCP server: its URL or command line."
)


def read_tools(files: Iterable[str], servers: Iterable[str] = ()) -> KnownTools:
    known = KnownTools()
    for path in files:
        try:
            _read_file(path, known)
        except (OSError, TypeError, ValueError, RecursionError) as error:
            raise Problem(f"cannot read tools from {path}: {error}") from error
    for server in servers:
        try:
            from policyloop.integrations.mcp import mcp_tools
            from policyloop.loop.tools import definitions

            with mcp_tools(server) as tools:
                known.add(definitions(tools))
        except (ImportError, ValueError, ConnectionError) as error:  # Its address may hold a key, so is not shown.
            raise Problem(f"cannot read tools from the MCP server: {error}") from error
    return known


def _read_file(path: str, known: KnownTools) -> None:
    if not path.lower().endswith(".py"):
        known.add(json.loads(Path(path).read_text(encoding="utf-8-sig")))
        return
    from policyloop.loop.tools import declared_effects, definitions

    with redirect_stdout(sys.stderr):  # What the user's module prints must not end up in the report.
        tools = load_tools(path)
    known.add(definitions(tools))
    known.effects |= declared_effects(tools)
