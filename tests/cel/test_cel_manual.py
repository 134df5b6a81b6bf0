"""The manual page is held to the code. `python -m tests.cel.test_cel_manual` rewrites its table of variables."""

import re
from pathlib import Path

from policyloop import cel
from policyloop.cel.functions import FUNCTIONS
from policyloop.policy.variables import VARIABLES, PastCall

PAGE = Path(__file__).parents[2] / "docs" / "expressions.md"
TABLE = re.compile(r"(?<=<!-- variables -->\n).*(?=<!-- /variables -->)", re.DOTALL)


def refreshed(page):
    rows = ["| Variable | Type | Meaning |", "|---|---|---|"]
    for variable, cls in (VARIABLES | {"run.history[i]": PastCall}).items():
        for name, (kind, doc) in cel.fields(cls).items():
            choices = f" One of {', '.join(f'`{choice}`' for choice in kind.choices)}." if kind.choices else ""
            rows.append(f"| `{variable}.{name}` | `{kind}` | {doc}{choices} |")
    before, after = TABLE.split(page)
    return before + "\n".join(rows) + "\n" + after


def test_the_table_of_variables_is_current():
    page = PAGE.read_text(encoding="utf-8")
    assert page == refreshed(page), "run python -m tests.cel.test_cel_manual"


def test_every_function_is_on_the_page():
    page = PAGE.read_text(encoding="utf-8")
    names = {name.lstrip(".") for name in FUNCTIONS if name[-1].isalpha()}
    assert {name for name in names if not re.search(rf"[`.]{name}[`(]", page)} == set()


def test_the_recipes_pass_the_checker():
    section = PAGE.read_text(encoding="utf-8").split("## Recipes")[1].split("\n## ")[0]
    recipes = re.findall(r"^// .*\n((?:[^`\n].*\n)+)", section, re.MULTILINE)
    assert len(recipes) == section.count("\n// ") > 0
    for recipe in recipes:
        cel.compile(recipe, {name: cel.type_of(cls) for name, cls in VARIABLES.items()}, expect=cel.BOOL)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
