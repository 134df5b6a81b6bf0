"""`policyloop init`."""

import os
import shlex
from pathlib import Path

import click

from policyloop.cli.common import Problem, echo
from policyloop.cli.lint import read_tools, tools_option
from policyloop.tooling.lint_files import is_test_file
from policyloop.tooling.starter import TEST, starter_policy


@click.command("init")
@click.argument("path", default=".", type=click.Path(path_type=Path))
@tools_option
def command(path: Path, tools: str | None) -> None:
    """Write a starter policy and its test. PATH is a .toml file, or a folder for policy.toml."""
    policy = path if path.suffix.lower() == ".toml" else path / "policy.toml"
    if is_test_file(policy):
        raise Problem(f"{policy} is the name of a test: give the policy's")
    names = [name for name, schema in read_tools(tools).items() if schema is not None] if tools else []
    files = {policy: starter_policy(names), policy.with_suffix(".test.toml"): TEST}
    if taken := [str(file) for file in files if os.path.lexists(file)]:
        raise Problem(f"nothing was written, so as not to overwrite {' and '.join(taken)}")
    try:
        policy.parent.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            with file.open("x", encoding="utf-8") as stream:
                stream.write(text)
            echo(f"Wrote {file}")
    except OSError as error:
        raise Problem(f"cannot write {error.filename or policy}: {error.strerror}") from error
    folder = shlex.quote(str(policy.parent))
    echo(f"Next, set each tool's effect, then run: policyloop lint {folder} && policyloop test {folder}")
