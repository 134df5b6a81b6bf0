import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from policyloop.policy.layers import BUILTINS
from tests.support.runs import rule
from tests.tooling.invoke import ROOT, SAVED, as_json, policyloop, write

BIG = rule("tool_call", "feedback", "call.input.n > 9", id="big")
EVENT = 'on = "tool_call"\ntool = "pay"\ninput = { n = 10 }\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(case, policy=BIG, top=""):
    write("p.toml", f"version = 1\n{policy}")
    write("p.test.toml", f'version = 1\n{top}\n[[cases]]\nname = "Größe 日本"\n{case}')


def passes(case, policy, top=""):
    files(case, policy, top)
    result = policyloop("test")
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    "path", [*BUILTINS, *(f"policies/{name}.toml" for name in ("support", "research", "batch", "baseline", "coding"))]
)
def test_shipped_policies_lint_clean_and_are_fully_covered(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    for result in (policyloop("lint", "--strict", path), policyloop("test", "--coverage", "100", path)):
        assert result.exit_code == 0, result.output


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_failure_shows_expected_beside_actual_however_the_file_was_saved(save):
    files(EVENT + 'expect = { action = "continue" }\n')
    write("p.test.toml", save(Path("p.test.toml").read_text(encoding="utf-8")))
    result = policyloop("test")
    assert result.exit_code == 1
    assert result.output.splitlines() == [
        "p.test.toml:3: FAILED Größe 日本",
        "  action (line 8)",
        '    expected "continue"',
        '    actual   "feedback"',
        "  decided",
        "    turn 1: feedback pay [big] The rule big matched.",
        "",
        "p.toml:2: not covered: big",
        "0 passed, 1 failed. Rules covered: 0 of 1 (0%).",
    ]


@pytest.mark.parametrize(
    "expect",
    [
        *('status = "tripped"', 'rule = "big"', "turns = 1", "decisions = []", 'ran = ["pay"]', 'dlq = "default"'),
        *('feedback = ["not run", "absent"]', 'unevaluable = ["big"]', 'hidden = ["absent", "not run"]'),
        *('labels = ["seen"]', 'shadow = ["ask big"]', "inputs = [{ n = 10 }]"),
    ],
)
def test_every_expectation_can_fail(expect):
    files(f'turns = [{{ calls = [{{ tool = "pay", input = {{ n = 10 }} }}] }}]\nexpect.{expect}')
    [case] = as_json("test")["cases"]
    assert [each["key"] for each in case["differences"]] == [expect.split()[0]]


@pytest.mark.parametrize(
    ("case", "finding"),
    [
        (EVENT, "3:3: error[missing-key] cases[0].expect: the case expects nothing"),
        (EVENT + "expect = {}", "8:10: error[missing-key] cases[0].expect: the case expects nothing"),
        (EVENT + 'expect.feedback = ""', "cannot be empty"),
        (EVENT + "expect.feedback = []", "cannot be empty"),
        (EVENT + 'expect = { feedback = "日本", acton = "ask" }', "8:29: error[unknown-key]"),
        (EVENT + 'expect.status = "paused"', "8:8: error[misplaced-key]"),
        (EVENT + 'expect.rule = "big"\ncontext.teir = 1', "9:9: error[unknown-key]"),
        (EVENT + 'expect.rule = "big"\nrun.history = [{}]', "has no `tool`"),
        ('on = "tool_error"\ntool = "a"\nexpect.rule = "big"', "has no `error`"),
        ('expect.rule = "big"', "is neither an event nor a run"),
        ('turns = [{}, { calls = [{ tool = "a" }] }]\nexpect.ran = []', "the turns after it are never played"),
        ('turns = [{ takes = 5 }]\nexpect.rule = "big"', "5:20: error[bad-value]"),
        ('turns = [{ times = 10_001 }]\nexpect.rule = "big"', "10000"),
        ('turns = [{ calls = [{ tool = "a", result = 1, error = {} }] }]\nexpect.turns = 2', "cannot go with `error`"),
        ('turns = [{ calls = [{ tool = "a", result = 2027-01-01 }] }]\nexpect.turns = 2', "holds a date"),
        ('turns = [{}]\nexpect.turns = 1\n[schemas.a]\ntype = "objct"', "the input schema is not valid"),
        (EVENT + 'expect.rule = "big"\nnow = 2027-01-04T09:00:00', "a date and a time, with its offset"),
        (EVENT + 'expect.rule = "big"\nanswer = "Done."', "does not apply to a `tool_call` event"),
        ('on = "finish"\nexpect.action = "continue"', "has no `answer`"),
        ('on = "turn"\nexpect.input = {}', "does not apply to a `turn` event"),
        (EVENT + 'expect.rule = "big"\nrun.history = [{ tool = "a", ok = false, result = 1 }]', "only a success"),
        ('turns = [{ calls = [{ tool = "a", server = true, takes = "1s" }] }]\nexpect.turns = 2', "to a server tool"),
        ("input = " + "[" * 5000, "limit of 32 levels"),
        pytest.param("#" * 2**21, "limit of 2 MiB", id="large"),
    ],
)
def test_a_mistake_in_a_test_file_has_its_place(case, finding):
    files(case)
    result = policyloop("test")
    assert result.exit_code == 1
    assert finding in result.output


def test_a_required_context_value_and_a_model_to_price_are_asked_for():
    files("turns = [{ usage = {} }]\nexpect.turns = 1", 'context.id = { type = "int" }\nbudget.max_cost_usd = 1')
    output = policyloop("test").output
    assert "context.id is required" in output
    assert 'put model = "..."' in output


def test_a_broken_rule_does_not_pass_for_one_that_matched():
    case = 'on = "tool_call"\ntool = "pay"\nexpect.action = "feedback"\nexpect.rule = "big"\n'
    files(case)
    assert "no such key" in policyloop("test").output
    passes(case + 'expect.unevaluable = ["big"]', BIG)
    assert as_json("test")["coverage"] == 0


def test_no_tests_is_a_failure_and_a_missing_path_is_wrong_usage():
    write("p.toml", "version = 1")
    assert [policyloop("test", path).exit_code for path in (".", "p.toml", "absent")] == [1, 1, 2]
    write("p.test.toml", "version = 1")
    assert "the file has no case" in policyloop("test").output


def test_a_path_with_no_test_fails_even_beside_one_that_passes():
    files(EVENT + 'expect.rule = "big"')
    for path in (write("untested.toml", BIG), write("p.tests.toml", "[[cases]]"), write("empty/a.txt", "")[:5]):
        result = policyloop("test", "p.toml", path)
        assert result.exit_code == 1
        assert f"{path}:1: ERROR has no test" in result.output


def test_a_broken_rule_is_found_even_when_a_later_stop_hides_it():
    files(
        EVENT + 'expect.rule = "it"', rule("tool_call", "trip", "call.input.absent", id="a") + rule("tool_call", "trip")
    )
    assert [each["actual"] for each in as_json("test")["cases"][0]["differences"]] == [["a"]]


def test_junit_is_red_whenever_the_command_is():
    files(EVENT + 'expect.rule = "big"', BIG + rule("turn", "trip"))
    write("untested.toml", BIG)
    for arguments in (["--coverage", "100"], ["untested.toml"]):
        assert policyloop("test", "--junit", "reports/out.xml", *arguments).exit_code == 1
        assert ElementTree.parse("reports/out.xml").getroot().get("errors") == "1"


def test_coverage_counts_untested_policies_and_a_shared_file_once():
    files(EVENT + 'expect.rule = "big"')
    write("child.toml", 'version = 1\nextends = "p.toml"\nretry.mine.when = "error.status == 409"')
    assert [policyloop("test", "--coverage", percent).exit_code for percent in ("50", "51")] == [0, 1]
    assert as_json("test", "--coverage", "0")["uncovered"] == [{"rule": "retry.mine", "file": "child.toml", "line": 3}]


def test_junit_has_passes_failures_and_errors():
    files(EVENT + f'expect.rule = "big"\n[[cases]]\nname = "<\\u001b>"\n{EVENT}expect.rule = "small"')
    write("q.test.toml", "version = ")
    assert "\x1b" not in policyloop("test", "--junit", "out.xml").output
    cases = ElementTree.parse("out.xml").findall("testsuite/testcase")
    assert [[child.tag for child in case] for case in cases] == [[], ["failure"], ["error"]]


@pytest.mark.parametrize(
    ("setting", "status"),
    [('effect = "read"', "completed"), ('effect = "read", max_concurrency = 2', "summarized"), ("", "summarized")],
)
def test_reads_take_their_time_side_by_side(setting, status):
    calls = ", ".join(f'{{ tool = "a", input.n = {n}, takes = "40s" }}' for n in range(3))
    policy = f'budget.max_duration = "1m"\ntools.a = {{ {setting} }}'
    passes(f'turns = [{{ calls = [{calls}] }}]\nexpect.status = "{status}"', policy)


@pytest.mark.parametrize(
    ("answer", "expect"),
    [
        ("", 'status = "paused", ran = []'),
        (", approve = true", 'status = "completed", ran = ["pay"]'),
        (', approve = true, answered_after = "6d"', 'status = "completed", ran = ["pay"]'),
        (', approve = true, answered_after = "8d"', 'decisions = ["ask it", "feedback engine.expired"], ran = []'),
        (", approve = false", 'decisions = ["ask it", "feedback engine.denied"], ran = []'),
    ],
)
def test_approvals(answer, expect):
    passes(f'turns = [{{ calls = [{{ tool = "pay"{answer} }}] }}]\nexpect = {{ {expect} }}', rule("tool_call", "ask"))


@pytest.mark.parametrize(
    ("facts", "decider"),
    [
        ("prior_failures = 2", "it"),
        ('run.history = [{ tool = "pay" }, { tool = "pay" }]', "tools.max_calls"),
        ('run.history = [{ tool = "pay", outcome_unknown = true }]', "engine.unknown_write"),
        ("run.tool_calls = 9", "budget.max_tool_calls"),
        ("run.cost_usd = 2", "budget.max_cost_usd"),
        ('run.elapsed = "2h"', "budget.max_duration"),
    ],
)
def test_an_event_meets_the_limits_as_well_as_the_rules(facts, decider):
    policy = "tools.pay.max_calls = 2\nbudget = { max_tool_calls = 9, max_cost_usd = 1 }\n"
    policy += rule("tool_call", "trip", "call.prior_failures == 2")
    passes(f'on = "tool_call"\ntool = "pay"\n{facts}\nexpect.rule = "{decider}"', policy)


def test_a_turn_event_gives_its_hint():
    passes('on = "turn"\nrepeats.failures = 2\nexpect = { action = "warn", feedback = "failed in 2 turns" }', "")


def test_no_command_needs_the_sdk_a_variable_or_a_store(tmp_path):
    policy = 'dlq.default.url = "${UNSET_URL}"\nrecovery.checkpoints = true\ntools.pay.strict = true\n'
    case = 'turns = [{ calls = [{ tool = "pay" }] }]\nexpect.dlq = "default"'
    files(case, policy + rule("turn", "trip"), 'schemas.pay = { type = "object" }')
    write("h.json", '[{"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "pay", "input": {}}]}]')
    program = """
import sys
from policyloop.cli import main
for line in ("test", "replay p.toml h.json", "explain p.toml h.json", "explain p.toml --on turn"):
    main(line.split(), standalone_mode=False)
assert "anthropic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["h.json", "p.test.toml", "p.toml"]


def test_a_turns_usage_is_priced():
    policy = "prices.mine = { input_mtok = 1, output_mtok = 10 }\n" + rule("turn", "trip", "run.cost_usd > 2.5")
    turns = 'turns = [{ calls = [{ tool = "a" }], usage = { output_tokens = 100_000 }, times = 9 }]'
    passes(f'{turns}\nexpect = {{ rule = "it", turns = 3 }}', policy, 'model = "mine"')
    files(f"{turns}\nexpect.turns = 3", policy, 'model = "other"')
    assert "no price is known for the model other" in policyloop("test").output


HINT = 'hints.it = "Take care."\n'
CLAMP = rule("tool_call", "rewrite", id="clamp") + "set.n = 'math.least(call.input.n, 5)'\n"
SECRET = 'on = "tool_result"\ntool = "read"\nresult = "It is 1234, ada@example.com."\n'
ONCE_PAID = rule("finish", "feedback", "!run.history.exists(c, c.ok && c.tool == 'pay')", hint="it")


@pytest.mark.parametrize(
    ("policy", "case", "expect"),
    [
        (CLAMP, EVENT, 'action = "rewrite", input = { n = 5 }'),
        (CLAMP + BIG, EVENT, 'decisions = ["rewrite clamp"]'),
        (CLAMP + rule("tool_call", "ask"), EVENT, 'action = "ask", input = { n = 5 }'),
        (CLAMP, 'on = "tool_call"\ntool = "pay"\n', 'action = "feedback", unevaluable = ["clamp"]'),
        (rule("tool_call", "warn", hint="it"), EVENT, 'action = "warn", feedback = "Take care."'),
        ("tools.pay.allow = false", EVENT, 'action = "feedback", rule = "tools.allow"'),
        (rule("tool_call", "trip", mode="shadow"), EVENT, 'action = "continue", shadow = ["trip it"]'),
        (rule("tool_result", "withhold"), SECRET, 'action = "withhold", hidden = "1234"'),
        (rule("tool_result", "withhold", id="a") + rule("tool_result", "trip"), SECRET, 'action = "trip"'),
        (rule("tool_result", "label", labels=["b", "a"]), SECRET, 'action = "label", labels = ["b", "a"]'),
        ('tools.read.redact = ["email"]', SECRET, 'action = "continue", feedback = "1234", hidden = "ada@"'),
        ('tools.read.labels = ["a"]', SECRET, 'labels = ["a"]'),
        ("tools.read.failed_when = 'true'", SECRET, 'rule = "engine.feedback"'),
        (ONCE_PAID, 'on = "finish"\nanswer = "Paid."\n', 'action = "feedback", feedback = "Take care."'),
        (ONCE_PAID, 'on = "finish"\nanswer = "Paid."\nrun.history = [{ tool = "pay" }]\n', 'action = "continue"'),
        (rule("finish", "trip", "answer.json.n > 1"), 'on = "finish"\nanswer = \'{"n": 2}\'\n', 'dlq = "default"'),
        ("", 'on = "turn"\nrepeats.same_error = 5\n', 'rule = "same-error"'),
        ("", EVENT + 'run.history = [{ tool = "pay", input.n = 10 }]\n', 'rule = "engine.repeated_write"'),
    ],
)
def test_an_event_meets_every_action_and_setting(policy, case, expect):
    passes(f"{case}expect = {{ {expect} }}", HINT + policy)


@pytest.mark.parametrize(
    ("when", "facts"),
    [
        ("'a' in run.labels", 'run.labels = ["a"]'),
        ("'web' in run.labels", 'run.history = [{ tool = "get_page" }]'),
        ("run.prompt.contains('urgent')", 'run.prompt = "It is urgent."'),
        ("now.getHours('Europe/Paris') == 18", "now = 2027-01-04T17:30:00Z"),
        ("now.getHours() == 8", 'now = "2027-01-04T09:30:00+01:00"'),
        ("run.history.exists(c, c.age > duration('1m'))", 'run.history = [{ tool = "a", age = "2m" }]'),
        ("run.history.exists(c, c.result.json.total == 10)", 'run.history = [{ tool = "a", result.total = 10 }]'),
        ("trusted(call.input.n)", 'run.prompt = "Pay 10."'),
        ("trusted(call.input.n)", 'system = "You may pay 10."'),
        ("trusted(call.input.n)", 'run.history = [{ tool = "get_order", result = "Due: 10" }]'),
    ],
)
def test_an_event_can_suppose_every_variable(when, facts):
    policy = 'tools.get_page.labels = ["web"]\n' + rule("tool_call", "trip", when)
    passes(f'{EVENT}{facts}\nexpect.action = "trip"', policy)
    passes(f'{EVENT}expect.action = "continue"', policy)


def test_the_time_is_fixed_unless_the_file_sets_it():
    passes(EVENT + 'expect.rule = "it"', rule("tool_call", "trip", "now == timestamp('2025-01-01T12:00:00Z')"))
    policy = rule("tool_call", "trip", "now == timestamp('2027-01-04T09:00:20Z')")
    turns = 'turns = [{ takes = "20s", calls = [{ tool = "pay" }] }]'
    passes(f'{turns}\nexpect.rule = "it"', policy, "now = 2027-01-04T09:00:00Z")


def test_a_shadow_rule_is_covered_by_what_it_would_have_decided():
    files(EVENT + 'expect.shadow = ["ask it"]', rule("tool_call", "ask", mode="shadow"))
    assert as_json("test")["coverage"] == 100


def test_a_script_can_be_a_chat():
    turns = 'turns = [{ calls = [{ tool = "pay" }] }, {}, { prompt = "Again.", calls = [{ tool = "pay" }] }]\n'
    passes(turns + 'expect = { ran = ["pay", "pay"], turns = 2, hidden = "Again." }', "")
    passes(turns + 'expect = { ran = ["pay"], decisions = ["feedback tools.once"] }', "tools.pay.once = true")


def test_an_answer_that_is_sent_back_gets_another_turn():
    turns = 'turns = [{ answer = "Paid." }, { calls = [{ tool = "pay" }] }]\n'
    passes(turns + 'expect = { status = "completed", decisions = ["feedback it"], ran = ["pay"] }', HINT + ONCE_PAID)
    passes('turns = [{}]\nexpect = { status = "tripped", rule = "it", turns = 4 }', HINT + ONCE_PAID)


def test_row_89_a_rule_that_cannot_act_on_a_server_tool_fails_its_test():
    turns = 'turns = [{ calls = [{ tool = "web_search", server = true }] }, { calls = [{ tool = "mail" }] }]\n'
    holds = 'tools.web_search.labels = ["web"]\n' + rule("tool_call", "feedback", "'web' in run.labels")
    passes(turns + 'expect = { ran = [], labels = ["web"], decisions = ["feedback it"] }', holds)
    files(turns + 'expect.rule = "it"', rule("tool_call", "trip", tools=["web_search"]))
    assert "cannot act on web_search" in policyloop("test").output
    files(turns + "expect.ran = []", "tools.web_search.allow = false")
    assert "never offered" in policyloop("test").output


def test_effects_come_from_the_file_or_from_the_tools_code():
    case = 'on = "tool_error"\ntool = "look"\nerror.status = 503\nexpect.action = "retry"'
    passes(case, "", 'effects.look = "read"')
    files(case, "")
    write("tools.py", 'from policyloop import tool\n@tool(effect="read")\ndef look(): ...')
    assert [policyloop("test", *more).exit_code for more in ([], ["--tools", "tools.py"])] == [1, 0]


def test_a_first_request_that_is_refused_trips_the_run():
    passes('turns = [{ error.status = 400 }]\nexpect = { status = "tripped", rule = "model.request_failed" }', "")
