"""The reference names every key and variable that the code declares."""

import re
from pathlib import Path

from policyloop import cel
from policyloop.policy.shape import POLICY_FILE
from policyloop.policy.variables import VARIABLES, PastCall
from policyloop.tooling.lint import SILENCEABLE

DOCS = Path(__file__).parents[2] / "docs"


def variable_rows():
    for variable, struct in {**VARIABLES, "run.history[i]": PastCall}.items():
        for name, (kind, description) in cel.fields(struct).items():
            shown = " ".join(f'`"{choice}"`' for choice in kind.choices) or kind
            yield f"| `{variable}.{name}` | {shown} | {description.removesuffix('.')} |"


def test_every_variable_is_described_as_declared():
    lines = (DOCS / "policy.md").read_text(encoding="utf-8").splitlines()
    assert [row for row in variable_rows() if row not in lines] == []


def test_every_key_is_named():
    code = re.findall(r"`([^`\n]+)`", (DOCS / "policy.md").read_text(encoding="utf-8"))
    tables = [POLICY_FILE.json_schema, *POLICY_FILE.json_schema["$defs"].values()]
    assert {key for table in tables for key in table["properties"]} <= set(re.findall(r"\w+", " ".join(code)))


def test_every_finding_of_lint_is_named():
    assert set(SILENCEABLE) <= set(re.findall(r"`([a-z-]+)`", (DOCS / "lint.md").read_text(encoding="utf-8")))
