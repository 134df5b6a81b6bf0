"""The manual page is held to the code. `python -m tests.cel.test_cel_manual` rewrites its tables."""

import re
from pathlib import Path

from policyloop import cel
from policyloop.cel.functions import FUNCTIONS
from policyloop.cel.functions.queries import SQL
from policyloop.cel.shell.facts import Command, Redirect
from policyloop.cel.types import NUMBERS
from policyloop.policy.variables import VARIABLES, PastCall

PAGE = Path(__file__).parents[2] / "docs" / "expressions.md"


def variables():
    yield from ("| Variable | Type | Meaning |", "|---|---|---|")
    for variable, cls in (VARIABLES | {"run.history[i]": PastCall}).items():
        yield from field_rows(variable, cls)


def field_rows(owner, cls):
    for name, (kind, doc) in cel.fields(cls).items():
        choices = f" One of {', '.join(f'`{choice}`' for choice in kind.choices)}." if kind.choices else ""
        meaning = doc.replace("|", r"\|")  # which would end the cell
        yield f"| `{owner}.{name}` | `{kind}` | {meaning}{choices} |"


def functions():
    """A row for each function that is declared with a description."""
    yield from ("| Function | Gives |", "|---|---|")
    rows = {}
    for function in FUNCTIONS.values():
        for overload in function.overloads:
            if overload.doc:
                types = [general(each, function) for each in overload.parameters]
                rows.setdefault((function.name, overload.doc), []).append(function.spell(types))
    for (_, doc), calls in rows.items():
        yield f"| {' '.join(dict.fromkeys(calls))} | {doc} |"


def general(kind, function):
    if kind.kind in NUMBERS and any(cel.DOUBLE in overload.parameters for overload in function.overloads):
        return "number"
    return {"list": "list", "parameter": "value"}.get(kind.kind, kind)


def commands():
    yield from ("| Field | Type | Meaning |", "|---|---|---|")
    yield from field_rows("c", Command)
    yield from field_rows("c.redirects[i]", Redirect)


def queries():
    yield from ("| Field | Type | Meaning |", "|---|---|---|")
    yield from field_rows("sql(text)", SQL)


TABLES = {"variables": variables, "functions": functions, "commands": commands, "queries": queries}


def refreshed(page):
    for name, rows in TABLES.items():
        before, after = re.split(rf"(?s)(?<=<!-- {name} -->\n).*(?=<!-- /{name} -->)", page)
        page = before + "\n".join(rows()) + "\n" + after
    return page


def test_the_tables_are_current():
    page = PAGE.read_text(encoding="utf-8")
    assert page == refreshed(page), "run python -m tests.cel.test_cel_manual"


def test_every_function_is_on_the_page():
    page = PAGE.read_text(encoding="utf-8")
    names = {name.lstrip(".") for name in FUNCTIONS if name[-1].isalpha()}
    assert {name for name in names if not re.search(rf"[`.]{name}[`(]", page)} == set()


def test_the_examples_pass_the_checker():
    section = PAGE.read_text(encoding="utf-8").split("\n## ")[0]
    examples = re.findall(r"^// .*\n((?:[^`\n].*\n)+)", section, re.MULTILINE)
    assert len(examples) == section.count("\n// ") > 0
    for example in examples:
        cel.compile(example, {name: cel.type_of(cls) for name, cls in VARIABLES.items()}, expect=cel.BOOL)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
