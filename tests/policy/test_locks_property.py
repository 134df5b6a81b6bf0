"""No team's policy loads over a locked file and lets through what that file alone refuses.

`python -m tests.policy.test_locks_property 5000` tries more of them.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from policyloop import Engine, PolicyError
from policyloop.policy import loads
from policyloop.testing import VirtualClock
from tests.support.random_policies import CARD, PLAN, Shop, random_calls, random_policy
from tests.support.runs import rule

# A locked file is a few of these, each under the name of the rule by which it refuses.
SETTINGS = {
    "defaults": "extends = 'builtin:default'",
    "budget.max_tool_calls": "budget.max_tool_calls = 9",
    "redact": "tools.'*'.redact = ['card']",
    "tools.allow": "tools.'*_all'.allow = false",
    "tools.once": "tools.refund.once = true",
    "engine.unknown_write": "tools.'*fund'.on_unknown = 'refuse'",
    "engine.repeated_write": "tools.verify.on_repeat = 'refuse'",
    "tools.max_calls": "tools.'se*'.max_calls = 1",
}
RULES = {
    "cap": ("tool_call", "feedback", "refund", "call.input.usd > params.cap && context.role != 'boss'"),
    "total": ("tool_call", "feedback", "refund", "run.history.exists(c, c.tool == 'refund' && c.ok)"),
    "verified": ("tool_call", "feedback", "refund", "!('verified' in run.labels)"),
    "mail": ("tool_call", "feedback", "send_*", "!trusted(call.input.to)"),
    "writes": ("tool_call", "feedback", "*", "'untrusted' in run.labels && tool.effect == 'write'"),
    "doubt": ("tool_error", "trip", "refund", "error.outcome_unknown"),
    "private": ("tool_result", "withhold", "read_*", "result.text.startsWith('PRIVATE')"),
    "clamp": ("tool_call", "rewrite", "search", "true"),
}
ALWAYS = """
params.cap = 100
context.role = "agent"
tools."read_p*".labels = ["untrusted"]
tools."verif?".labels = ["verified"]
"""
OTHERS = [
    *(("disable", [name]) for name in (*RULES, "same-error")),
    ("params.cap", 1000),
    ("context.role", "boss"),
    ("budget.max_tool_calls", 3),
    ("budget.max_tool_calls", 99),
    ("errors.timeouts", ["never"]),
    ("errors.harmless", ["timed out"]),
    ("effects.likely_reads", ["*"]),
    ("writes.incidental_fields", []),
    ("writes.max_unknown_in_a_row", 9),
    ("recovery.checkpoints", False),
]


def organisation(parts):
    text = "\n".join(SETTINGS[name] for name in parts if name in SETTINGS) + ALWAYS
    for name in (name for name in parts if name in RULES):
        on, action, tool, when = RULES[name]
        text += rule(on, action, f"({when})", id=name, tools=[tool])
        text += "set.limit = 'math.least(call.input.limit, 50)'\n" if name == "clamp" else ""
    return text


def what_ran(policy, calls):
    """The calls that ran, each with the input that its tool got, and the outcome."""
    shop, ran = Shop(), []
    engine = Engine(policy, clock=VirtualClock())
    messages = [{"role": "user", "content": "Help ada@example.com."}]
    with engine.guard(tools=shop.tools, messages=messages, model="m", max_tokens=9) as guard:
        for call in calls:
            if guard.done:
                break
            before = len(shop.ran)
            guard.step({"role": "assistant", "content": [call], "stop_reason": "tool_use", "usage": {}})
            ran += [(call, given) for _, given in shop.ran[before : before + 1]]
        while not guard.done:
            guard.step({"role": "assistant", "content": [{"type": "text", "text": "Done."}], "stop_reason": "end_turn"})
    return ran, guard.outcome


def let_through(parts, alone, team, calls):
    ran, outcome = what_ran(team, calls)
    told = json.dumps(outcome.messages)
    yield from (text for part, text in (("redact", CARD), ("private", PLAN)) if part in parts and text in told)
    yield from (given for call, given in ran if "clamp" in parts and call["name"] == "search" and given["limit"] > 50)

    # A call that the team refused may change what follows, so the file alone is given only those that ran.
    allowed, outcome = what_ran(alone, [call for call, _ in ran])
    allowed = [call for call, _ in allowed]
    refused = next((call for call, _ in ran if call not in allowed), None)
    if refused:
        by = next((each.rule for each in outcome.decisions if each.call_id == refused["id"]), outcome.rule)
        is_by_default = by == "engine.repeated_write" and refused["name"] != "verify"
        if "defaults" in parts or (by in parts and not is_by_default):
            yield by, refused


def breaches(folder, seeds, locked):
    """For each team's policy that loads: what it lets through."""
    path = folder / "org.toml"
    for seed in seeds:
        chance = random.Random(seed)
        parts = chance.sample([*SETTINGS, *RULES], chance.randint(1, 4))
        path.write_text(f"locked = {locked}\n{organisation(parts)}")
        text = random_policy(chance, OTHERS)
        try:
            team = loads(f"extends = '{path}'\n{text}")
        except PolicyError:
            continue
        found = let_through(parts, loads(f"extends = '{path}'"), team, random_calls(chance, 16))
        yield [(seed, parts, text, each) for each in found]


def test_no_team_gets_past_a_locked_file(tmp_path):
    found = list(breaches(tmp_path, range(120), "true"))
    assert list(filter(None, found)) == []
    assert len(found) > 50


def test_the_same_teams_do_get_past_one_that_is_not_locked(tmp_path):
    assert any(breaches(tmp_path, range(120), "false"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tried = list(breaches(Path(scratch), range(int(sys.argv[1])), "true"))
    print(f"{len(tried)} loaded, {sum(map(bool, tried))} got past", *filter(None, tried), sep="\n")
