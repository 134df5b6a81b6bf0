"""The reference names every key and finding that the code declares."""

import re
from pathlib import Path

from policyloop.policy.shape import POLICY_FILE
from policyloop.tooling.lint.silencing import SILENCEABLE

DOCS = Path(__file__).parents[2] / "docs"


def test_every_key_is_named():
    text = "".join((DOCS / page).read_text(encoding="utf-8") for page in ("policy.md", "quotas.md"))
    code = re.findall(r"`([^`\n]+)`", text)
    tables = [POLICY_FILE.json_schema, *POLICY_FILE.json_schema["$defs"].values()]
    assert {key for table in tables for key in table["properties"]} <= set(re.findall(r"\w+", " ".join(code)))


def test_every_finding_of_lint_is_named():
    assert set(SILENCEABLE) <= set(re.findall(r"`([a-z-]+)`", (DOCS / "lint.md").read_text(encoding="utf-8")))
