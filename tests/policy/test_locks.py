"""`locked` and baselines: what a team's file may do over the organisation's, and what it may not."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from policyloop import Engine, PolicyError, Tool
from policyloop.cli import main
from policyloop.policy import Watcher, load, loads
from policyloop.testing import call
from tests.support.runs import Driver, decided, rule, said


def on_call(when, action="feedback", **more):
    return rule("tool_call", action, when, id="org", **more)


def rewrite(field, tool="refund"):
    return rule("tool_call", "rewrite", id="team", tools=[tool]) + f"set.{field} = '1'\n"


ONCE = "tools.refund.once = true"
CAP = "params.cap = 100\n" + on_call("call.input.usd > params.cap", tools=["refund"])
WRITES = on_call("'untrusted' in run.labels && tool.effect == 'write'", "ask")
TOTAL = on_call("run.history.filter(c, c.ok && c.tool == 'refund').size() > 2", tools=["refund"])
TRUST = on_call("!trusted(call.input.to)", tools=["mail"])
VERIFIED = on_call("!('verified' in run.labels)", tools=["refund"])
UNKNOWN = rule("tool_error", "trip", "error.outcome_unknown", id="org", tools=["refund"])
FLAGGED = on_call("run.history.exists(c, c.tool == 'look' && c.result.text.contains('FRAUD'))", tools=["refund"])
ANY_FLAGGED = on_call("run.history.exists(c, c.tool == 'look' || c.result.text.contains('FRAUD'))", tools=["refund"])
DOUBTED = on_call("run.history.exists(c, c.tool == tool.name && c.outcome_unknown)", tools=["refund"])
ANY_DOUBTED = on_call("run.history.exists(c, c.outcome_unknown)", tools=["refund"])
WORDING = rule("tool_error", "trip", "error.message.contains('FRAUD')", id="org", tools=["refund"])
PRICE = "prices.m = {{ input_mtok = {}, output_mtok = 5 }}\n"
GETS = "tools.'*'.allow = false\ntools.'get_*'.allow = true\ntools.get_key.allow = false"
BREAKER = "tools.a.breaker = { failures = 3, cooldown = '1m' }"
QUOTA = "quotas.q = { per = '1h', tools = ['refund'], amount = 'call.input.usd', max_amount = 9 }\n"
SPEND = "params.pool = 'a'\nquotas.q = { per = '1h', key = 'params.pool', max_cost_usd = 9 }\n"

# The locked file, the team's, and the key of the team's at which the error is.
LOOSENINGS = [
    (QUOTA, "quotas.q.max_amount = 10", "quotas.q.max_amount"),
    (QUOTA, "quotas.q.per = '59m'", "quotas.q.per"),
    (QUOTA, "quotas.q.tools = ['other']", "quotas.q.tools"),
    (QUOTA, "quotas.q.key = 'call.id'", "quotas.q.key"),
    (QUOTA, "quotas.q.amount = '0'", "quotas.q.amount"),
    (QUOTA, "quotas.q.on_exhausted = 'ask'", "quotas.q.on_exhausted"),
    (QUOTA, "tools.refund.failed_when = 'true'", "tools.refund.failed_when"),
    (QUOTA, "errors.timeouts = []", "errors.timeouts"),
    (QUOTA, rewrite("usd"), "rules[0].set.usd"),
    ("quotas.q = { per = '1h', max_calls = 9 }", "quotas.q.tools = ['a']", "quotas.q.tools"),
    (SPEND, PRICE.format(0), "prices.m.input_mtok"),
    (SPEND, "params.pool = 'b'", "params.pool"),
    (CAP, "disable = ['org']", "disable[0]"),
    (CAP, "disable = ['org']\n" + on_call("false", mode="shadow"), "disable[0]"),
    (CAP, "params.cap = 5", "params.cap"),
    (CAP, rewrite("usd"), "rules[0].set.usd"),
    ("params.caps = { a = 1 }", "params.caps.b = 2", "params.caps"),
    (on_call("run.turn > params.max_same_error"), "params.max_same_error = 50", "params.max_same_error"),
    ("extends = 'builtin:safe-shell'", "disable = ['shell-wipe']", "disable[0]"),
    ("extends = 'builtin:safe-shell'", "params.shell_private_files = ['x']", "params.shell_private_files"),
    ("extends = 'builtin:safe-shell'", rewrite("command", "Bash"), "rules[0].set.command"),
    ("extends = 'builtin:default'", "disable = ['same-error']", "disable[0]"),
    ("extends = 'builtin:default'", "budget.max_turns = 101", "budget.max_turns"),
    ("extends = 'builtin:default'", "tools.a.polling = true", "tools.a.polling"),
    ("context.tier = 'free'", "context.tier = 'gold'", "context.tier"),
    ("context.tier.type = 'string'", "context.tier = 'gold'", "context.tier"),
    ("budget.max_turns = 20", "locked = false\nbudget.max_turns = 21", "budget.max_turns"),
    ("budget.max_duration = '1m'", "budget.max_duration = '61s'", "budget.max_duration"),
    ("budget.on_exhausted = 'trip'", "budget.on_exhausted = 'summarize'", "budget.on_exhausted"),
    ("budget.max_cost_usd = 1", "prices.m = { input_mtok = 0, output_mtok = 0 }", "prices.m.input_mtok"),
    (rule("turn", "trip", "run.cost_usd > 1.0"), PRICE.format(0), "prices.m.input_mtok"),
    (PRICE.format(3), "prices.m.input_mtok = 2", "prices.m.input_mtok"),
    (PRICE.format(3), "prices.m.cache_read_mtok = 0", "prices.m.cache_read_mtok"),
    ("recovery.checkpoints = true", "recovery.checkpoints = 'writes'", "recovery.checkpoints"),
    ("dlq.default.url = 'sqlite:a.db'", "dlq.default.url = 'sqlite:b.db'", "dlq.default.url"),
    (WRITES, "approvals.expires = '30d'", "approvals.expires"),
    ("model.fallback = []", "model.fallback = ['other']", "model.fallback"),
    ("hints.summary = 'Stop.'", "hints.summary = 'Go on.'", "hints.summary"),
    ("redact.named.id = 'B-\\d+'", "redact.named.id = 'never'", "redact.named.id"),
    ("tools.a.max_calls = 1", "mcp.idle_reset = '1ms'", "mcp.idle_reset"),
    (TOTAL, "mcp.remember_writes = '1s'", "mcp.remember_writes"),
    ("tools.'*'.redact = ['card']", "tools.'a*'.redact = []\ntools.a.redact = ['email']", 'tools."a*".redact'),
    ("tools.'*'.redact = ['card']", "tools.'*'.redact = []", 'tools."*".redact'),
    ("tools.'*'.redact = ['environment']", "tools.a.redact = []", "tools.a.redact"),
    ("tools.'read_*'.labels = ['untrusted']", "tools.'*_ticket'.labels = []", 'tools."*_ticket".labels'),
    ("tools.'*_all'.allow = false", "tools.'orders.delete_all'.allow = true", 'tools."orders.delete_all".allow'),
    (GETS, "tools.'*_order'.allow = true", 'tools."*_order".allow'),
    (GETS, "tools.get_key.allow = true", "tools.get_key.allow"),
    ("tools.'*'.max_calls = 3", "tools.'a*'.max_calls = 4", 'tools."a*".max_calls'),
    ("tools.'*'.effect = 'write'", "tools.a.effect = 'idempotent'", "tools.a.effect"),
    ("tools.a.timeout = '5s'", "tools.'*'.inline = true", 'tools."*".inline'),
    ("tools.a.on_unknown = 'refuse'", "tools.a.on_unknown = 'ask'", "tools.a.on_unknown"),
    ("tools.a.retry = []", "tools.a.retry = ['transient']", "tools.a.retry"),
    ("tools.a.retry = ['transient']", "retry.transient.max_attempts = 9", "retry.transient.max_attempts"),
    ("effects.write.retry = []", "tools.a.retry = ['transient']", "tools.a.retry"),
    (BREAKER, "tools.a.breaker.key = 'call.id'", "tools.a.breaker.key"),
    ("tools.a.fingerprint.only = ['id']", "tools.a.fingerprint.ignore = ['id']", "tools.a.fingerprint.ignore"),
    (ONCE, "tools.refund.once = false", "tools.refund.once"),
    (ONCE, "tools.'*'.effect = 'read'", 'tools."*".effect'),
    (ONCE, "tools.'re*'.fingerprint.key = 'call.id'", 'tools."re*".fingerprint.key'),
    (ONCE, "tools.refund.failed_when = 'true'", "tools.refund.failed_when"),
    (ONCE, rewrite("nonce"), "rules[0].set.nonce"),
    (ONCE, "writes.incidental_fields = []", "writes.incidental_fields"),
    (ONCE, "recovery.checkpoints = false", "recovery.checkpoints"),
    (ONCE, "mcp.trust_annotations = true", "mcp.trust_annotations"),
    (UNKNOWN, "errors.timeouts = ['never']", "errors.timeouts"),
    (UNKNOWN, "errors.harmless = ['.']", "errors.harmless"),
    (UNKNOWN, "effects.likely_reads = ['*']", "effects.likely_reads"),
    (UNKNOWN, "tools.refund.effect = 'idempotent'", "tools.refund.effect"),
    (WRITES, "tools.mail.effect = 'read'", "tools.mail.effect"),
    ("tools.a.effect = 'read'\n" + on_call("tool.effect == 'read'"), "tools.a.effect = 'write'", "tools.a.effect"),
    (TOTAL, "tools.refund.failed_when = 'true'", "tools.refund.failed_when"),
    (TRUST, "tools.scrape.effect = 'read'", "tools.scrape.effect"),
    (VERIFIED, "tools.a.labels = ['verified']", "tools.a.labels"),
    (VERIFIED, rule("tool_result", "label", labels=["verified"]), "rules[0].labels"),
    (on_call("run.labels == []"), "tools.a.labels = ['any']", "tools.a.labels"),
    (rule("tool_result", "withhold"), "tools.a = { effect = 'read', failed_when = 'true' }", "tools.a.failed_when"),
    (FLAGGED, rule("tool_result", "withhold", tools=["look"]), "rules[0].action"),
    (FLAGGED, rule("tool_result", "trip", "int(result.text) > 1"), "rules[0].action"),
    (FLAGGED, "tools.look.redact = ['email']", "tools.look.redact"),
    ("tools.look.redact = ['card']\n" + FLAGGED, "tools.'*'.redact = ['email']", 'tools."*".redact'),
    (FLAGGED, "tools.'*'.max_result_chars = 10", 'tools."*".max_result_chars'),
    (FLAGGED, "tools.look = { effect = 'read', failed_when = 'true' }", "tools.look.failed_when"),
    ("tools.look.redact = ['credentials']\n" + FLAGGED, "redact.patterns = ['FRAUD']", "redact.patterns"),
    (ANY_FLAGGED, "tools.a = { effect = 'read', failed_when = 'true' }", "tools.a.failed_when"),
    (DOUBTED, "tools.refund.effect = 'read'", "tools.refund.effect"),
    (ANY_DOUBTED, "tools.a.effect = 'read'", "tools.a.effect"),
    (WORDING, "redact.patterns = ['FRAUD']", "redact.patterns"),
    (WORDING, "redact.named.word = 'FRAUD'\ntools.refund.redact = ['word']", "tools.refund.redact"),
    (WORDING, "tools.refund.max_result_chars = 10", "tools.refund.max_result_chars"),
]
ADDITIONS = [
    (DOUBTED, "tools.a.effect = 'read'"),
    (FLAGGED, "redact.patterns = ['a+']\ntools.a.redact = ['email']\n" + rule("tool_result", "withhold", tools=["a"])),
    (FLAGGED, rule("tool_result", "label", labels=["seen"])),
    (WORDING, "tools.a = { redact = ['email'], max_result_chars = 10 }"),
    (
        QUOTA,
        "quotas.q = { per = '1d', tools = ['refund', 'pay'], max_amount = 5, max_calls = 2, on_exhausted = 'trip' }",
    ),
    (SPEND, "quotas.mine = { per = '1m', max_runs = 5, on_exhausted = 'ask' }"),
    (
        CAP,
        "params.mine = 1\ncontext.mine = 1\nhints.summary = 'Sum up.'\n" + rule("tool_call", "trip", "params.mine > 0"),
    ),
    (CAP, "params.cap = 100\ndisable = ['same-error-hint']\nparams.max_same_error = 9\nbudget.max_turns = 500"),
    (CAP, "tools.'*'.effect = 'read'\nerrors.harmless = ['x']\n" + PRICE.format(0) + rewrite("note")),
    (CAP, rewrite("usd", "charge")),
    (CAP, rewrite("usd") + "mode = 'shadow'"),
    (
        "budget = { max_turns = 20, max_cost_usd = 1 }",
        "budget = { max_turns = 5, on_exhausted = 'trip', max_depth = 0 }",
    ),
    (PRICE.format(3) + "budget.max_cost_usd = 1", "prices.m.input_mtok = 4"),
    ("redact = { patterns = ['a+'], named.id = 'b+' }", "redact = { patterns = ['c+'], named.mine = 'd+' }"),
    ("tools.'*'.redact = ['card']", "tools.a.redact = ['email', 'card']"),
    ("tools.'*'.redact = ['card']", "tools.a.redact = ['email']\ntools.'*'.redact = ['ssn']"),
    ("tools.'a*'.redact = ['card']\ntools.b.redact = ['ssn']", "tools.'*'.redact = []"),
    ("tools.'*'.redact = ['card']\ntools.a.redact = []", "tools.a.redact = []"),
    ("tools.'read_*'.labels = ['untrusted']", "tools.'*_ticket'.labels = ['mine']"),
    ("tools.'read_*'.labels = ['untrusted']", "tools.read_a.labels = ['untrusted', 'b']\ntools.'*'.labels = ['b']"),
    (GETS, "tools.get_order.allow = true\ntools.'get_o*'.allow = true\ntools.get_a.allow = false"),
    ("tools.refund.max_calls = 3", "tools.'*'.max_calls = 50\ntools.other.max_calls = 50"),
    ("tools.'*'.timeout = '1m'", "tools.a = { timeout = '5s', effect = 'read', polling = true }"),
    (ONCE, "tools.'get_*'.effect = 'read'\ntools.a.fingerprint.only = ['id']\n" + rewrite("nonce", "a")),
    (ONCE + "\ntools.refund.effect = 'write'", "tools.'*'.effect = 'read'\nwrites.max_unknown_in_a_row = 1"),
    (BREAKER, "tools.a.breaker = { failures = 1, cooldown = '1h' }"),
    ("tools.'get_*'.effect = 'read'\n" + WRITES, "tools.get_label.effect = 'write'\ntools.get_a.effect = 'read'"),
    (WRITES, "tools.page.labels = ['untrusted']\n" + rule("tool_result", "label", labels=["untrusted"])),
    (TOTAL, "tools.look = { effect = 'read', failed_when = 'true' }"),
    (TRUST, "tools.'lookup_*'.effect = 'read'\ntools.scrape = { effect = 'read', labels = ['untrusted'] }"),
    (VERIFIED, "tools.a.labels = ['untrusted']"),
    ("extends = 'builtin:safe-shell'\ndisable = ['shell-wipe']", "extends = ['builtin:coding', 'builtin:safe-shell']"),
]


@pytest.fixture
def org(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="org.toml", locked=True):
        (tmp_path / name).write_text(f"locked = {str(locked).lower()}\n{text}\n")
        return name

    return write


def findings(action, *arguments, **options):
    with pytest.raises(PolicyError) as caught:
        action(*arguments, **options)
    return [(finding.name, finding.file, finding.key) for finding in caught.value.findings]


@pytest.mark.parametrize(("locked", "team", "key"), LOOSENINGS)
def test_a_loosening_is_an_error_in_the_teams_file(org, locked, team, key):
    text = f"extends = '{org(locked)}'\n{team}"
    assert findings(loads, text)[0] == ("locked", "<policy>", key)
    org(locked, locked=False)
    assert loads(text)
    assert findings(loads, team, baseline="org.toml")[0] == ("locked", "<policy>", key)


@pytest.mark.parametrize(("locked", "team"), ADDITIONS)
def test_a_team_may_tighten_and_add(org, locked, team):
    assert "org.toml" in loads(team, baseline=org(locked)).files


def test_the_error_names_both_places(org):
    with pytest.raises(PolicyError) as caught:
        loads("\nbudget.max_turns = 30", baseline=org("budget.max_turns = 20"))
    assert str(caught.value).startswith(
        "<policy>:2:20: error[locked] budget.max_turns: loosens the value at org.toml:2, which is locked"
    )


@pytest.mark.parametrize("order", [["org.toml", "other.toml"], ["other.toml", "org.toml"]])
def test_a_file_beside_the_locked_one_is_held_too(org, order):
    org("extends = 'builtin:safe-shell'\ntools.'*'.max_calls = 1")
    org("extends = 'builtin:safe-shell'\ndisable = ['shell-wipe']\ntools.a.max_calls = 2", "other.toml", False)
    keys = [key for _, file, key in findings(loads, f"extends = {order}") if file == "other.toml"]
    assert keys == ["disable[0]", "tools.a.max_calls"]


@pytest.mark.parametrize("order", [["org.toml", "other.toml"], ["other.toml", "org.toml"]])
def test_a_list_is_judged_in_its_own_file_though_another_adds_to_it(org, order):
    org("tools.'*'.redact = ['card']\ntools.a = { redact = ['ssn'], labels = ['seen'] }\n" + VERIFIED)
    org("tools.a = { redact = [], labels = ['verified'] }", "other.toml", False)
    found = findings(loads, f"extends = {order}\ntools.a = {{ redact = ['email'], labels = ['mine'] }}")
    assert found == [("locked", "other.toml", "tools.a.redact"), ("locked", "other.toml", "tools.a.labels")]


def test_a_built_in_policy_that_loosens_can_be_set_back(org):
    baseline = org("budget.max_turns = 50")
    expected = [("locked", "builtin:coding", "budget.max_turns")]
    assert findings(loads, "extends = 'builtin:coding'", baseline=baseline) == expected
    assert loads("extends = 'builtin:coding'\nbudget.max_turns = 50", baseline=baseline).budget.max_turns == 50


def test_a_built_in_glob_gives_way_for_the_tools_that_are_locked(org):
    policy = loads("extends = 'builtin:coding'", baseline=org("tools.'pay*'.on_unknown = 'refuse'"))
    held, free = policy.tool("pay_shell_company"), policy.tool("shell")
    assert (held.on_unknown, held.fingerprint.ignore, held.max_result_chars) == ("refuse", (), 30_000)
    assert (free.on_unknown, free.fingerprint.ignore) == ("warn", ("description", "timeout"))


def test_each_of_two_locks_holds(org):
    org("budget.max_turns = 50\nbudget.max_depth = 1")
    org("extends = 'org.toml'\nbudget.max_turns = 20", "unit.toml")
    team = "extends = 'unit.toml'\nbudget = { max_turns = 30, max_depth = 2 }"
    assert [key for _, _, key in findings(loads, team)] == ["budget.max_turns", "budget.max_depth"]


def test_a_locked_file_cannot_leave_a_param_to_others(org):
    org(on_call("call.input.usd > params.cap"))
    assert {file for _, file, _ in findings(loads, "extends = 'org.toml'\nparams.cap = 5")} == {"org.toml"}


def run_over(baseline, team, script, tools):
    return Driver()(script, tools, engine=Engine.from_toml(f"version = 1\n{team}", baseline=baseline))


def test_a_teams_rule_cannot_take_a_locked_rules_place(org, tmp_path):
    target = f"dlq.security.url = 'sqlite:{tmp_path}/security.db'\n"
    baseline = org(target + on_call("true", "trip", dlq="security"))
    outcome = run_over(baseline, rule("tool_call", "trip"), [call("a")], [Tool(lambda: "", "a")])
    assert (outcome.rule, outcome.dead_letter["target"]) == ("org", "security")


def test_a_locked_rewrite_has_the_last_word(org):
    org(on_call("true", "rewrite") + "set.n = 'math.least(call.input.n, 50)'")
    org(rule("tool_call", "rewrite") + "set.n = '500'", "other.toml", False)
    engine = Engine.from_toml("extends = ['other.toml', 'org.toml']")
    assert said(Driver()([call("a", {"n": 1}), "Done."], [Tool(lambda n: n, "a")], engine=engine)) == ["50"]


@pytest.mark.parametrize(
    "team",
    [
        "redact.named.mark = 'PRIVATE'\ntools.a.redact = ['mark']",
        "hints.leak = '{{ result.text }}'\n" + rule("tool_result", "label", labels=["x"], hint="leak"),
        "hints.leak = '{{ result.text }}'\n" + rule("tool_result", "withhold", hint="leak"),
        "hints.leak = '{{ result.text }}'\n" + rule("tool_result", "summarize", hint="leak"),
        "hints.leak = '{{ run.history[0].result.text }}'\n" + rule("turn", "warn", hint="leak"),
    ],
)
def test_what_a_locked_rule_withholds_stays_withheld(org, team):
    baseline = org(rule("tool_result", "withhold", "result.text.contains('PRIVATE')", id="org"))
    outcome = run_over(baseline, team, [call("a"), "Done."], [Tool(lambda: "PRIVATE: the plan", "a")])
    assert ("withhold", "org") in decided(outcome)
    assert "the plan" not in repr(outcome.state)


def test_a_broken_rule_does_not_switch_off_a_locked_stop(org):
    baseline = org(rule("tool_result", "summarize", id="org"))
    team = rule("tool_result", "trip", "result.json.absent")
    assert run_over(baseline, team, [call("a"), "Sum."], [Tool(lambda: "x", "a")]).rule == "org"


@pytest.mark.parametrize(
    ("locked", "team", "declared", "effect"),
    [
        ("tools.'*'.effect = 'write'", "", "read", "write"),
        ("tools.'re*'.once = true", "", "read", "write"),
        ("tools.'re*'.effect = 'read'", "", "write", "write"),
        ("tools.'re*'.effect = 'read'", "tools.refund.effect = 'read'", "write", "write"),
        ("tools.other.once = true", "", "read", "read"),
        ("tools.'*'.on_unknown = 'refuse'", "", "read", "read"),
        (WRITES, "", "read", "read"),
    ],
)
def test_code_may_tighten_a_locked_effect_and_not_loosen_it(org, locked, team, declared, effect):
    seen = "hints.seen = '{{ tool.effect }}'\n" + rule("tool_call", "warn", hint="seen")
    outcome = run_over(
        org(locked), f"{team}\n{seen}", [call("refund"), "Done."], [Tool(lambda: "", "refund", effect=declared)]
    )
    assert outcome.decisions[0].hint == effect


def test_every_way_to_make_an_engine_takes_a_baseline(org, monkeypatch):
    org("budget.max_turns = 7", locked=False)
    org("budget.max_depth = 1", "more.toml")
    team = org("name = 'team'\nextends = 'builtin:safe-shell'", "team.toml", False)
    loaded, text = load(team), loads("name = 'team'")

    def engines(**options):
        made = [Engine(each, **options) for each in (loaded, text, None)]
        made += [Engine.from_toml("version = 1", **options), Engine.from_file(team, watch=True, **options)]
        made[-1].close()
        assert made[0].policy.name == made[1].policy.name == "team"
        return {(engine.policy.budget.max_turns, engine.policy.budget.max_depth) for engine in made}

    assert engines(baseline="org.toml") == {(7, 3)}
    monkeypatch.setenv("POLICYLOOP_BASELINE", "")
    assert engines() == {(100, 3)}
    looser = loads("budget.max_turns = 8")
    monkeypatch.setenv("POLICYLOOP_BASELINE", "org.toml")
    assert engines() == {(7, 3)}
    assert engines(baseline="more.toml") == {(7, 1)}
    assert findings(Engine, looser) == [("locked", "<policy>", "budget.max_turns")]


def test_a_baseline_that_cannot_be_read_is_an_error(org):
    assert findings(Engine, baseline="absent.toml") == [("unreadable-file", "absent.toml", "")]


def test_a_reload_stays_over_the_baseline_and_follows_it(org):
    team = org("budget.max_turns = 5", "team.toml", False)
    watcher = Watcher(team, baseline=org("budget.max_turns = 7"), settle=0)
    watcher.close()
    org("budget.max_turns = 8", "team.toml", False)
    watcher.poll()
    assert (watcher.policy.budget.max_turns, watcher.error.findings[0].name) == (5, "locked")
    org("budget.max_turns = 9")
    watcher.poll()
    assert (watcher.policy.budget.max_turns, watcher.error) == (8, None)


@pytest.mark.parametrize(
    "command",
    ["lint {}", "test {}", "explain {} --tool a", "replay {} run.json", "run --policy {} a", "mcp-proxy --policy {} a"],
)
def test_every_command_loads_the_environments_baseline(org, monkeypatch, tmp_path, command):
    monkeypatch.setenv("POLICYLOOP_BASELINE", org("budget.max_turns = 7"))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:9")
    org("budget.max_turns = 8", "team.toml", False)
    (tmp_path / "team.test.toml").write_text("[[cases]]\nname = 'a'\non = 'turn'\nexpect.action = 'continue'")
    (tmp_path / "run.json").write_text("[]")
    result = CliRunner().invoke(main, command.format("team.toml").split())
    assert result.exit_code != 0
    assert "error[locked]" in result.output


@pytest.mark.parametrize("name", ["coding", "support", "research"])
def test_shipped_policies_stand_on_the_shipped_baseline(name):
    folder = Path(__file__).parents[2] / "policies"
    assert "card" in load(folder / f"{name}.toml", baseline=folder / "baseline.toml").tool("any").redact


def test_lint_takes_a_baseline_and_its_error_cannot_be_silenced(org):
    org("budget.max_turns = 7")
    org("budget.max_turns = 8  # policyloop: ignore[locked]", "team.toml", False)
    assert CliRunner().invoke(main, ["lint", "."]).exit_code == 0
    result = CliRunner().invoke(main, ["lint", "--baseline", "org.toml", "."])
    assert (result.exit_code, result.output.count("error[locked]")) == (1, 1)
