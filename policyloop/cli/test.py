"""`policyloop test`."""

import math
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import click

from policyloop.cli.common import Problem, echo, echo_json, output_format
from policyloop.cli.tools import effects_option, read_tools
from policyloop.policy.layers import BUILTINS
from policyloop.tooling.cases.junit import junit
from policyloop.tooling.cases.suite import Result, Suite


@click.command("test")
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option(
    "--coverage",
    type=click.IntRange(0, 100),
    metavar="PERCENT",
    help="Fail if the cases that pass cover a smaller share of the rules and retry classes.",
)
@click.option(
    "--junit", "junit_path", type=click.Path(dir_okay=False), metavar="FILE", help="Also write a JUnit XML report."
)
@click.option("-v", "--verbose", is_flag=True, help="List the cases that pass too.")
@effects_option
@output_format()
def command(
    paths: tuple[str, ...],
    coverage: int | None,
    junit_path: str | None,
    verbose: bool,
    tool_files: tuple[str, ...],
    output_format: str,
) -> None:
    """Run the tests of policies.

    NAME.test.toml tests the NAME.toml beside it. A PATH is a test file, a policy or a folder. The default is this
    folder.
    """
    paths = paths or (".",)
    for path in paths:
        if path not in BUILTINS and not os.path.lexists(path):
            raise Problem(f"{path} does not exist")
    suite = Suite(read_tools(tool_files).effects)
    suite.run(paths, count_untested=coverage is not None)
    counts = Counter(result.status for result in suite.results)
    if output_format == "json":
        uncovered = [{"rule": name, "file": place.file, "line": place.line} for name, place in suite.uncovered]
        cases = [{"status": result.status, **asdict(result)} for result in suite.results]
        echo_json({"cases": cases, "rules": suite.rule_count, "coverage": suite.coverage, "uncovered": uncovered})
    else:
        _print(suite, counts, verbose)
    results = suite.results
    if suite.coverage < (coverage or 0):
        echo(message := f"Coverage is under {coverage}%.", err=True)
        results = [*results, Result("coverage", 1, "coverage", error=message)]
    if junit_path:
        try:
            Path(junit_path).parent.mkdir(parents=True, exist_ok=True)
            Path(junit_path).write_bytes(junit(results))
        except OSError as error:
            raise Problem(f"cannot write {junit_path}: {error.strerror}") from None
    if any(result.status != "passed" for result in results):
        raise SystemExit(1)


def _print(suite: Suite, counts: Counter[str], verbose: bool) -> None:
    for result in suite.results:
        if result.status != "passed":
            echo(f"{result.file}:{result.line}: {result.status.upper()} {result.name}", fg="red", bold=True)
            echo(f"{result.report()}\n")
        elif verbose:
            echo(f"{result.file}:{result.line}: passed {result.name}")
    for name, place in suite.uncovered:
        echo(f"{place}: not covered: {name}", fg="yellow")
    errors = f", {counts['error']} could not be run" if counts["error"] else ""
    covered = f"{suite.rule_count - len(suite.uncovered)} of {suite.rule_count} ({math.floor(suite.coverage)}%)"
    echo(f"{counts['passed']} passed, {counts['failed']} failed{errors}. Rules covered: {covered}.")
