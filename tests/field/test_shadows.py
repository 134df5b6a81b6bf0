"""Shadow rules and a shadow policy: they are recorded, and they change nothing."""

import json
import random
import tomllib

import pytest
import tomli_w
from loguru import logger

from policyloop import Engine, PolicyError, Tool, ToolError
from policyloop.policy import loads
from policyloop.testing import ScriptedModel, call
from tests.support import random_policies, surfaces
from tests.support.runs import MODEL, Driver, Shop, decided, engine_for, rule

SMALL, BIG, LOOKUP = call("charge", {"amount": 5}), call("charge", {"amount": 500}), call("lookup", {"key": "a"})
SHADOW = "mode = 'shadow'\n"
READ = "tools.lookup.effect = 'read'\n"
HINT = "hints.mind = 'Mind.'\n"
LABEL = "tools.lookup.labels = ['untrusted']\n"
MORE = [{"role": "user", "content": "Go on."}]


def on_big(action, id="it", **more):
    return rule("tool_call", action, "call.input.amount > 100", id=id, tools=["charge"], **more)


def after_untrusted(action):
    return rule("tool_call", action, "'untrusted' in run.labels", tools=["charge"])


def shadowed(outcome):
    return [(decision.turn, decision.action, decision.rule) for decision in outcome.shadow_decisions]


def beside(live, shadow, **options):
    return engine_for(live, shadow=loads(f"version = 1\n{shadow}"), **options)


RULES = [
    (on_big("trip"), (3, "trip")),
    (on_big("feedback"), (3, "feedback")),
    (on_big("ask"), (3, "ask")),
    (HINT + on_big("warn", hint="mind"), (3, "warn")),
    (on_big("rewrite") + "set.amount = '100'\n", (3, "rewrite")),
    (rule("tool_result", "withhold", tools=["lookup"]), (1, "withhold")),
    (rule("tool_result", "label", tools=["lookup"], labels=["x"]), (1, "label")),
    (rule("turn", "summarize", "run.turn == 2"), (2, "summarize")),
    (rule("turn", "summarize", "run.turn == 2 && run.cost_usd > 0.0"), (2, "summarize")),
    (rule("finish", "feedback"), (4, "feedback")),
]


@pytest.mark.parametrize(("text", "expected"), RULES)
def test_a_shadow_is_recorded_once_and_changes_nothing(surface, text, expected):
    for engine in (engine_for(text + SHADOW), beside("", text)):
        shop = Shop()
        outcome = surface([LOOKUP, SMALL, BIG, "Done."], shop.tools, engine=engine)
        assert (shop.charges, decided(outcome)) == ([5, 500], [("complete", "model.end_turn")])
        assert shadowed(outcome) == [(*expected, "it")]


@pytest.mark.parametrize(
    ("live", "shadow", "expected"),
    [
        (on_big("feedback"), "", [(3, "continue", "it")]),
        (on_big("feedback"), on_big("feedback", id="renamed"), []),
        (on_big("feedback"), on_big("ask", id="new"), [(3, "ask", "new")]),
        (on_big("ask"), on_big("feedback", id="new"), [(3, "feedback", "new")]),
        (on_big("ask"), "", [(3, "continue", "it")]),
        (on_big("rewrite") + "set.amount = '1'", on_big("rewrite") + "set.amount = '2'", [(3, "rewrite", "it")]),
        (
            "",
            on_big("rewrite", id="a") + "set.amount = '200'\n" + on_big("ask"),
            [(3, "ask", "it"), (3, "rewrite", "a")],
        ),
        ("", "budget.max_turns = 1", [(1, "summarize", "budget.max_turns")]),
        ("budget = { max_turns = 2, on_exhausted = 'trip' }", "", [(2, "continue", "budget.max_turns")]),
        ("", "budget = { max_cost_usd = 1e-6, on_exhausted = 'trip' }", [(1, "trip", "budget.max_cost_usd")]),
        ("", "tools.lookup.allow = false", [(1, "feedback", "tools.allow")]),
        ("", "tools.charge.max_calls = 1", [(3, "feedback", "tools.max_calls")]),
        ("", "tools.charge.fingerprint.only = ['note']", [(3, "feedback", "engine.repeated_write")]),
        ("", "tools.lookup.failed_when = 'true'", [(1, "feedback", "tools.failed_when")]),
        ("", "redact.named.a = 'value'\ntools.lookup.redact = ['a']", [(1, "rewrite", "tools.redact")]),
        ("", LABEL + after_untrusted("ask"), [(2, "ask", "it"), (3, "ask", "it")]),
        (LABEL, after_untrusted("ask"), []),
        ("context.on = false", "context.on = true\n" + rule("finish", "trip", "context.on"), [(4, "trip", "it")]),
    ],
)
def test_each_difference_is_recorded_either_way(live, shadow, expected):
    assert shadowed(Driver()([LOOKUP, SMALL, BIG, "Done."], Shop().tools, engine=beside(live, shadow))) == expected


@pytest.mark.parametrize("host", surfaces.ALL, ids=lambda each: each.__name__)
def test_a_shadow_policy_works_on_every_surface(host):
    shop, model = Shop(), ScriptedModel([LOOKUP, SMALL, BIG, "Done."])
    engine = beside(on_big("feedback", id="old"), LABEL + after_untrusted("ask") + rule("finish", "trip", id="last"))
    outcome = host(engine, model, shop.tools, {})
    assert (shop.charges, outcome.text) == ([5], "Done.")
    assert shadowed(outcome) == [(2, "ask", "it"), (3, "ask", "it"), (4, "trip", "last")]


def test_a_retry_that_only_one_policy_makes():
    for live, shadow, action in (("", READ, "retry"), (READ, "", "continue")):
        shop = Shop(ToolError("slow down", status=429))
        outcome = Driver()([LOOKUP, "Done."], shop.tools, engine=beside(live, shadow))
        assert shadowed(outcome) == [(1, action, "retry.rate_limited")]


def test_a_shadow_policy_follows_a_pause():
    engine, run, shop = beside(on_big("ask"), rule("tool_call", "ask", "call.input.amount < 9")), Driver(), Shop()
    paused = run([[SMALL, BIG]], shop.tools, engine=engine)
    approvals = {paused.pending[0].id: True}
    done = run.resume(json.loads(json.dumps(paused.state)), ["Done."], shop.tools, engine=engine, approvals=approvals)
    assert (shop.charges, shadowed(done)) == ([5, 500], [(1, "ask", "it"), (1, "continue", "it")])


@pytest.mark.parametrize(
    "labelling", [LABEL, rule("tool_result", "label", tools=["lookup"], labels=["untrusted"], id="l")]
)
def test_a_shadow_policy_has_its_own_labels_in_a_stored_chat(labelling):
    chat, shop = beside("", labelling + after_untrusted("ask")).chat("c"), Shop()
    for script in ([LOOKUP, "Found."], [SMALL, "Done."]):
        chat.send(ScriptedModel(script).client(), "Go.", tools=shop.tools, model=MODEL, max_tokens=99)
    assert shadowed(Engine().chat("c").outcome) == [(1, "ask", "it")]  # from the journal


def test_a_resume_under_a_larger_budget_is_no_difference():
    run, shop = Driver(), Shop()
    stopped = run([SMALL, "Summary."], shop.tools, "budget.max_turns = 1")
    assert shadowed(run.resume(stopped.state, ["Done."], shop.tools, engine=beside("", ""))) == []


def test_a_shadow_policy_knows_a_write_of_an_earlier_message():
    engine, run, shop = beside("", "tools.charge = { once = true, fingerprint.only = ['note'] }"), Driver(), Shop()
    first = run([SMALL, "Done."], shop.tools, engine=engine)
    second = run([BIG, "Done."], shop.tools, engine=engine, previous=first.state, messages=MORE)
    assert shadowed(second) == [(1, "feedback", "tools.once")]


def test_a_shadow_policy_learns_from_a_sub_agent():
    engine, shop = beside("", LABEL + after_untrusted("ask")), Shop()
    helper = Tool(lambda: Driver()([LOOKUP, "Found."], shop.tools, engine=engine).text, "helper")
    outcome = Driver()([call("helper"), SMALL, "Done."], [helper, *shop.tools], engine=engine)
    assert shadowed(outcome) == [(2, "ask", "it")]


def test_a_shadow_policy_follows_a_session_from_process_to_process():
    def session():
        return beside("", LABEL + after_untrusted("ask")).session("c")

    session().start("Go.")
    for number, use in enumerate((LOOKUP, SMALL)):
        assert session().before_call({**use, "id": f"toolu_{number}"}).action == "run"
        session().after_attempt(f"toolu_{number}", "ok")
        session().end_turn()
    assert shadowed(session().finish("Done.").outcome) == [(2, "ask", "it")]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("live", "shadow", "rule_id"),
    [
        ("", "context.tenant.type = 'string'", "shadow.failed"),
        ("", "budget.max_cost_usd = 1", "shadow.failed"),
        ("", rule("finish", "trip", "run.turn / 0 == 1") + SHADOW, None),
        (rule("finish", "trip", "run.cost_usd > 1.0") + SHADOW, "", "it"),
        (rule("finish", "trip", "answer.json.absent") + SHADOW, "", "it"),
    ],
)
def test_a_shadow_that_cannot_be_evaluated_breaks_nothing(live, shadow, rule_id):
    outcome = Driver()([SMALL, "Done."], Shop().tools, engine=beside(live, shadow), model="unpriced")
    assert outcome.text == "Done."
    assert [each[1:] for each in shadowed(outcome)] == ([("skip", rule_id)] if rule_id else [])


def test_a_shadow_policy_keeps_nothing_that_the_live_one_hides():
    shadow = "hints.quote = '{{ result.text }}'\n" + rule("tool_result", "warn", hint="quote")
    shadow += rule("tool_result", "label", "int(result.text) > 1", id="broken", labels=["x"])
    engine = beside("tools.read.redact = ['email']", shadow)
    outcome = Driver()([call("read"), "Done."], [Tool(lambda: "bob@example.com", "read")], engine=engine)
    assert len(outcome.shadow_decisions) == 2
    assert "bob@" not in repr(outcome.state)


def test_shadow_decisions_are_logged_and_not_told_to_the_listener(tmp_path):
    (tmp_path / "next.toml").write_text(on_big("ask"))
    records, run = [], Driver()
    logger.enable("policyloop")
    sink = logger.add(lambda message: records.append(message.record["extra"]))
    try:
        outcome = run([BIG, "Done."], Shop().tools, engine=Engine(shadow=tmp_path / "next.toml"))
    finally:
        logger.remove(sink)
        logger.disable("policyloop")
    assert [(each["action"], each["rule"]) for each in records if each.get("shadow")] == [("ask", "it")]
    assert outcome.shadow_decisions[0] not in run.events


def test_a_shadow_policy_stands_on_the_baseline_too(tmp_path):
    (tmp_path / "org.toml").write_text(on_big("feedback"))
    engine = beside("", "", baseline=tmp_path / "org.toml")
    assert shadowed(Driver()([BIG, "No."], Shop().tools, engine=engine)) == []


def random_run(seed, live, shadow=None):
    """All that anyone can see of a random run with its approvals, and its shadow decisions."""
    chance, shop = random.Random(seed), random_policies.Shop()
    calls = random_policies.random_calls(chance, 8)
    turns = [calls[0], calls[1], calls[2:4], *calls[4:]]
    engine, seen = engine_for(live, shadow=shadow), []
    options = {"messages": MORE, "model": MODEL, "max_tokens": 9}
    while True:
        with engine.guard(tools=shop.tools, **options) as guard:
            while not guard.done:
                seen.append(json.dumps(guard.request))
                turn = (
                    turns.pop(0) if turns and "tool_choice" not in guard.request else {"type": "text", "text": "Done."}
                )
                content = turn if isinstance(turn, list) else [turn]
                reason = "tool_use" if "input" in content[0] else "end_turn"
                guard.step({"role": "assistant", "content": content, "stop_reason": reason, "usage": {}})
        outcome = guard.outcome
        if outcome.status != "paused":
            ran = sorted(map(str, shop.ran))  # reads run side by side
            return (seen, ran, outcome.status, outcome.text, outcome.decisions), outcome.shadow_decisions
        options = {"resume": outcome.state, "approvals": {each.id: chance.random() < 0.7 for each in outcome.pending}}


def loadable(chance):
    while True:
        text = random_policies.random_policy(chance, [("budget.max_turns", 3), ("budget.max_tool_calls", 2)])
        try:
            return text, loads(text)
        except PolicyError:
            continue


@pytest.mark.parametrize("seed", range(40))
def test_no_shadow_changes_a_random_run(seed):
    chance = random.Random(seed)
    (live, same), (_, other) = loadable(chance), loadable(chance)
    plain, _ = random_run(seed, live)
    assert random_run(seed, live, same) == (plain, [])

    seen, differences = random_run(seed, live, other)
    assert seen == plain
    assert "shadow.failed" not in [decision.rule for decision in differences]

    policy = tomllib.loads(live)
    rules = [{**random_policies.random_rule(chance, 10 + number), "mode": "shadow"} for number in range(6)]
    rules.append({"id": "always", "on": "tool_call", "action": "trip", "mode": "shadow"})
    policy["rules"] = [*rules, *policy.get("rules", [])]
    seen, recorded = random_run(seed, tomli_w.dumps(policy))
    assert seen == plain
    assert recorded or not plain[1]
