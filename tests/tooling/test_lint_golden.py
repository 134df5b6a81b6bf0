"""Each file in lint_cases/ holds some input files and what lint prints. UPDATE_GOLDEN=1 rewrites the latter."""

import json
import os
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from policyloop.cli import main
from policyloop.policy import PolicyError, load
from policyloop.tooling.lint.silencing import SILENCEABLE

CASES = sorted(Path(__file__).with_name("lint_cases").glob("*.txt"))
SAVED_AS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "no-last-newline": lambda text: text.removesuffix("\n"),
    "blank-lines": lambda text: text + "\n \n\n",
}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sections(case):
    _, *parts = re.split(r"^-- (\S+) --\n", case.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def run_lint(case, *options, save=str):
    for name, text in sections(case).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(save(text).encode())
    tools = ["--tools", "tools.json"] if Path("tools.json").exists() else []
    return CliRunner().invoke(main, ["lint", ".", *tools, *options], catch_exceptions=False)


def printed(result):
    """Without the lines of the default policy, which move whenever it is edited."""
    return re.sub(r"(?<=builtin:default:)\d+", "LINE", result.output)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
class TestCase:
    def test_output(self, case):
        result = run_lint(case)
        if os.environ.get("UPDATE_GOLDEN"):
            inputs = case.read_text(encoding="utf-8").partition("-- expected --\n")[0]
            case.write_text(f"{inputs}-- expected --\n{printed(result)}", encoding="utf-8")
        assert printed(result) == sections(case)["expected"]
        assert result.exit_code == (": error[" in result.output)
        assert run_lint(case, "--strict").exit_code == 1

    @pytest.mark.parametrize("how", SAVED_AS)
    def test_the_way_a_file_is_saved_changes_nothing(self, case, how):
        assert printed(run_lint(case, save=SAVED_AS[how])) == sections(case)["expected"]

    def test_lines_above_move_only_the_line(self, case):
        def places(save):
            findings = json.loads(run_lint(case, "--output-format", "json", save=save).output)
            return [(found["name"], found["line"], found["column"]) for found in findings if found["key"]]

        moved = places(lambda text: "\n# größe 日本 🙂\u2028\n" + text if text[:1] != "[" else text)
        assert moved == [(name, line + 2, column) for name, line, column in places(str)]

    def test_loading_raises_the_same_errors(self, case):
        findings = json.loads(run_lint(case, "--output-format", "json").output)
        wanted = [
            (found["name"], found["line"], found["column"])
            for found in findings
            if found["file"] == "policy.toml" and found["name"] not in SILENCEABLE
        ]
        if not wanted:
            assert load("policy.toml").name
        elif case.stem != "extends-cycle":  # Which file closes a cycle depends on where one enters it.
            with pytest.raises(PolicyError) as caught:
                load("policy.toml")
            assert [(found.name, found.line, found.column) for found in caught.value.findings] == wanted
            assert "^" in str(caught.value)
        assert all(found["help"] for found in findings)


def test_every_finding_of_lint_has_a_case():
    shown = {name for case in CASES for name in re.findall(r"\w\[([a-z-]+)\] ", sections(case)["expected"])}
    assert set(SILENCEABLE) <= shown
