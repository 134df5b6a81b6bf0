"""`policyloop init`."""

import os
import shlex
import shutil
from pathlib import Path

import click
import tomli_w

from policyloop.cli.common import Problem, echo
from policyloop.cli.tools import mcp_option, read_tools, tools_option
from policyloop.tooling.lint.files import is_test_file

_POLICY = """\
# This rests on builtin:default, which retries reads, stops loops and caps results. Set here only what differs.
version = 1

[budget]
max_turns = 25
max_duration = "15m"
# max_cost_usd = 1.00

# A "write" is not retried, nor sent again once its outcome is unknown. Say effect = "read" for a tool that
# changes nothing, or "idempotent" for one that can safely run twice, and its transient failures are retried.
# A write that has just succeeded is not repeated either: on_repeat = "allow" lets it be, and once = true never does.
@TOOLS@
[hints]
not-found = "Do not guess another value for {{ tool.name }}. Look it up, or ask the user."

[[rules]]
id = "not-found"
on = "tool_error"
when = 'error.kind == "not_found"'
action = "feedback"
hint = "not-found"
"""

_NO_TOOLS = """\
# [tools."get_*"]
# effect = "read"
# timeout = "30s"
"""

_TEST = """\
# Run these with `policyloop test`. A case is one event, or a scripted run.
version = 1

[[cases]]
name = "the model is told not to guess"
on = "tool_error"
tool = "example"
error = { status = 404 }
expect = { action = "feedback", rule = "not-found", feedback = "Do not guess" }

[[cases]]
name = "a call that keeps failing ends the run"
turns = [{ calls = [{ tool = "example", error = { message = "The disk is full." } }], times = 10 }]
expect = { status = "summarized", rule = "repeated-failure", turns = 3 }
"""


@click.command("init")
@click.argument("path", default=".", type=click.Path(path_type=Path))
@click.option("--claude-code", is_flag=True, help="A policy for Claude Code, and its hooks in .claude/settings.json.")
@tools_option
@mcp_option
def command(path: Path, claude_code: bool, tool_files: tuple[str, ...], servers: tuple[str, ...]) -> None:
    """Write a starter policy and its test. PATH is a .toml file, or a folder for policy.toml."""
    policy = path if path.suffix.lower() == ".toml" else path / "policy.toml"
    if is_test_file(policy):
        raise Problem(f"{policy} is the name of a test: give the policy's")
    tools = read_tools(tool_files, servers)
    # A table with a tool's name would overrule the effect that its code declares.
    names = [name for name, schema in tools.schemas.items() if schema is not None and name not in tools.effects]
    # Every tool starts as a write: its name does not prove that it is safe to run twice.
    tables = tomli_w.dumps({"tools": {name: {"effect": "write"} for name in names}}) if names else ""
    if claude_code:
        _for_claude_code(policy, tables)
        return
    _write_new({policy: _POLICY.replace("@TOOLS@", tables or _NO_TOOLS), policy.with_suffix(".test.toml"): _TEST})
    folder = shlex.quote(str(policy.parent))
    echo(f"Next, set each tool's effect, then run: policyloop lint {folder} && policyloop test {folder}")


def _for_claude_code(policy: Path, tables: str) -> None:
    """A policy that is there already is kept, so this can be run again."""
    from policyloop.cli import init_claude_code as starter

    settings = starter.project_of(policy) / ".claude" / "settings.json"
    text = starter.with_hooks(settings, policy)
    if os.path.lexists(policy):
        echo(f'Kept {policy}. For Claude Code\'s tools, it should extend "builtin:claude-code".')
    else:
        _write_new({policy: starter.starter(policy, tables), policy.with_suffix(".test.toml"): starter.TEST})
    if text is None:
        echo(f"{settings} has policyloop's hooks already, and was left as it is.")
        return
    try:
        _replace(settings.resolve(), text)
    except OSError as error:
        raise Problem(f"cannot write {settings}: {error.strerror}") from error
    echo(f"Added the hooks to {settings}. They hold from Claude Code's next start.")
    echo(f"To try the policy on earlier work, run: policyloop replay {shlex.quote(str(policy))} ~/.claude/projects")


def _write_new(files: dict[Path, str]) -> None:
    if taken := [str(file) for file in files if os.path.lexists(file)]:
        raise Problem(f"nothing was written, so as not to overwrite {' and '.join(taken)}")
    for file, text in files.items():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("x", encoding="utf-8") as stream:
                stream.write(text)
        except OSError as error:
            raise Problem(f"cannot write {error.filename or file}: {error.strerror}") from error
        echo(f"Wrote {file}")


def _replace(file: Path, text: str) -> None:
    """All at once, so that a full disk cannot cost the user their settings."""
    new = file.with_name(f".{file.name}.new")
    file.parent.mkdir(parents=True, exist_ok=True)
    new.touch()
    if file.exists():
        shutil.copymode(file, new)
    new.write_text(text, encoding="utf-8")
    new.replace(file)
