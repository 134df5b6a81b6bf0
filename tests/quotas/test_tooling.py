"""Quotas in a policy's tests, in explain and in replay. None of them touches the user's store."""

import json

import pytest

from policyloop import ToolError
from policyloop.testing import call
from tests.quotas.helpers import TENANT, Bank, command, costing, quota, refund, used
from tests.support.runs import Driver, engine_for

CASES = """
[[cases]]
name = "the third is refused, and an hour later there is room"
turns = [
  { calls = [{ tool = "refund", input = { n = 0 }, error = { kind = "not_found" } }] },
  { calls = [{ tool = "refund", input = { n = 1 } }, { tool = "refund", input = { n = 2 } }] },
  { calls = [{ tool = "refund", input = { n = 3 } }] },
  { takes = "1m", calls = [{ tool = "refund", input = { n = 4 } }] },
]
expect = { inputs = [{ n = 0 }, { n = 1 }, { n = 2 }, { n = 4 }], feedback = "allows 2 calls in 1m" }

[[cases]]
name = "one call, with room"
on = "tool_call"
tool = "refund"
expect = { action = "continue" }

[[cases]]
name = "one call, without"
quotas_spent = ["refunds"]
on = "tool_call"
tool = "refund"
expect = { action = "feedback", rule = "quotas.refunds" }

[[cases]]
name = "a person lets a call pass"
quotas_spent = ["mail"]
turns = [{ calls = [{ tool = "mail", approve = true }] }]
expect = { status = "completed", ran = ["mail"], decisions = ["ask quotas.mail"] }

[[cases]]
name = "tokens run out"
turns = [{ calls = [{ tool = "look" }], usage = { input_tokens = 99_000 } }]
expect = { status = "tripped", rule = "quotas.daily", turns = 1 }

[[cases]]
name = "tokens have run out"
quotas_spent = ["daily"]
turns = [{ answer = "Hello." }]
expect = { status = "tripped", turns = 0 }
"""
POLICY = (
    quota("refunds", "1m", tools=["refund"], max_calls=2)
    + quota("mail", tools=["mail"], max_calls=2, on_exhausted="ask")
    + quota("daily", "1d", max_total_tokens=100_000)
)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy.toml").write_text(POLICY)


def test_a_policys_tests_count_its_quotas(tmp_path):
    (tmp_path / "policy.test.toml").write_text(CASES)
    assert "6 passed" in command("test", ".")
    assert not (tmp_path / "state").exists()
    (tmp_path / "policy.test.toml").write_text(CASES.replace('["daily"]', '["dialy"]'))
    assert "did you mean `daily`" in command("test", ".", code=1)


def test_explain_shows_a_tools_quotas_and_what_comes_of_one():
    assert 'max_calls = 2, per = "1m"' in command("explain", "policy.toml", "--tool=refund")
    assert "feedback refund [quotas.refunds]" in command(
        "explain", "policy.toml", "--tool=refund", "--quota-spent=refunds"
    )


def replayed(tmp_path, policy, outcome):
    (tmp_path / "policy.toml").write_text(f"version = 1\n{policy}")
    (tmp_path / "run.json").write_text(json.dumps(outcome.state))
    return json.loads(command("explain", "policy.toml", "run.json", "--output-format=json"))["runs"][0]


def steps(decisions):
    return [(each["action"], each["rule"], each["call_id"], each["reason"], each["wait"]) for each in decisions]


@pytest.mark.parametrize("answer", [True, False])
@pytest.mark.parametrize("on_exhausted", ["feedback", "wait", "ask", "trip"])
@pytest.mark.parametrize(
    "limit", [{"tools": ["refund"], "max_calls": 1}, {"max_total_tokens": 5000}], ids=["calls", "spend"]
)
def test_a_run_replays_to_its_own_decisions(tmp_path, limit, on_exhausted, answer):
    policy = TENANT + quota(per="1m", key="context.tenant", on_exhausted=on_exhausted, **limit)
    engine, run, tools = engine_for(policy), Driver(), Bank().tools
    outcome = run([costing(4900, refund()), [call("lookup", {"order": "A"}), refund()], "Done."], tools, engine=engine)
    for question in outcome.pending:
        outcome = run.resume(outcome.state, ["Done."], tools, engine=engine, approvals={question.id: answer})
    before, again = used(), replayed(tmp_path, policy, outcome)
    assert any(each.rule == "quotas.q" for each in outcome.decisions)
    assert (again["status"], steps(again["decisions"])) == (outcome.status, steps(outcome.state["decisions"]))
    assert (again["not_judged"], used()) == ([], before)


def test_a_shared_breaker_replays(tmp_path):
    policy = '[tools.lookup]\neffect = "read"\nretry = []\nbreaker = { failures = 1, cooldown = "1m" }\n'
    script = [call("lookup", {"order": "A"}), call("lookup", {"order": "B"}), "Done."]
    outcome = Driver()(
        script, Bank(ToolError("down", kind="unavailable")).tools, engine=engine_for(policy, store=tmp_path / "a.db")
    )
    assert outcome.decisions[1].rule == "tools.breaker"
    assert steps(replayed(tmp_path, policy, outcome)["decisions"]) == steps(outcome.state["decisions"])


def test_under_another_policy_a_quota_is_not_judged(tmp_path):
    outcome = Driver()([refund(), refund(), "Done."], Bank().tools, quota(max_calls=1))
    other = "context.who.type = 'string'\n" + quota(max_calls=5) + quota("new", key="context.who", max_runs=1)
    assert replayed(tmp_path, other + quota("idle", tools=["mail"], max_calls=1), outcome)["not_judged"] == [
        "quotas.new",
        "quotas.q",
    ]
    assert replayed(tmp_path, "", outcome)["status"] == "unknown"
