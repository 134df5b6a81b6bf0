"""A rule that asks before a tool which the run does not have."""

import warnings

import pytest

from policyloop import Tool
from tests.support.runs import rule


def warned(surface, policy):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert surface(["Done."], [Tool(lambda: "ok", "refund")], policy).status == "completed"
    return [str(each.message) for each in caught if "policyloop" in str(each.message)]


def test_row_96_a_misspelt_tool_is_a_warning_when_the_run_starts(surface):
    [text] = warned(surface, rule("tool_call", "ask", tools=["refnud"]))
    assert text.endswith("the rule it asks before `refnud`, but this run has no such tool: did you mean `refund`?")


@pytest.mark.parametrize(
    ("tools", "is_inherited", "count"),
    [
        (["refund", "ref*"], False, 0),
        (["refund", "wire_*"], False, 1),
        (["bash"], True, 0),
        (["Refund"], True, 1),
    ],
)
def test_a_shared_file_may_name_a_tool_that_a_team_lacks(surface, tmp_path, tools, is_inherited, count):
    policy = rule("tool_call", "ask", tools=tools)
    if is_inherited:
        (tmp_path / "base.toml").write_text(policy, encoding="utf-8")
        policy = f"extends = ['{tmp_path / 'base.toml'}', 'builtin:safe-shell']"
    assert len(warned(surface, policy)) == count
