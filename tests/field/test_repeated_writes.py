"""A write that the model asks for again, in the same words or in others."""

import json
import random
from collections import Counter

import pytest
from pydantic import BaseModel

from policyloop import CallContext, Tool, ToolError
from policyloop.testing import call
from tests.support.runs import Driver, decided, engine_for, rule, said

MORE = [{"role": "user", "content": "Again, please."}]


class Bank:
    """`faults` are raised in turn, after the charge is made."""

    def __init__(self, *faults):
        self.charged, self.faults = [], list(faults)
        self.tools = [self.charge, self.get_balance, self.send_receipt]

    def charge(self, order: str, cents: int, note: str = ""):
        self.charged.append(order)
        if self.faults and (fault := self.faults.pop(0)):
            raise fault
        return f"receipt {len(self.charged)}"

    def get_balance(self):
        return len(self.charged)

    def send_receipt(self, order: str):
        return "sent"


def charge(order="A-1", **more):
    return call("charge", {"order": order, "cents": 500, **more})


def for_ever(step):
    """A model that asks again whatever it is told."""
    return lambda request: step(len(request["messages"]) // 2)


def test_47_a_reworded_write_is_the_same_write(surface):
    bank = Bank(TimeoutError())
    outcome = surface(for_ever(lambda n: charge(note=f"try {n}")), bank.tools)
    assert (bank.charged, outcome.status) == (["A-1"], "summarized")
    assert "Do not send it again" in said(outcome)[1]
    assert 'tools.charge.on_unknown = "warn"' in outcome.decisions[1].reason
    assert "on_unknown" not in said(outcome)[1]


def test_47_another_order_still_runs(run):
    bank = Bank(TimeoutError())
    run([charge(note="try 1"), charge(note="try 2"), charge("A-2"), "Done."], bank.tools)
    assert bank.charged == ["A-1", "A-2"]


class Line(BaseModel):
    sku: str
    Memo: str
    gift: bool = False


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ({"why": "The customer asked for it."}, {"why": "As was agreed on the phone"}, True),
        ({"why": "お客様からのご依頼により返金いたします"}, {"why": "電話で合意したとおりに返金を実行します"}, True),
        ({"why": "The customer asked for it."}, {"why": "ticket-81"}, False),
        ({"why": "DELETE FROM a WHERE id = 1"}, {"why": "DELETE FROM b WHERE id = 2"}, False),
        ({"requestId": "a"}, {"requestId": "b"}, True),
        ({"lines": [{"sku": "x", "Memo": "a"}]}, {"lines": [{"sku": "x", "Memo": "b", "gift": True}]}, True),
        ({"lines": [{"sku": "x", "Memo": "a"}]}, {"lines": [{"sku": "y", "Memo": "a"}]}, False),
    ],
)
def test_what_identifies_a_write(first, second, is_same):
    made = []

    def order(customer: int, why: str, requestId: str, lines: list[Line]):
        made.append(customer)
        if len(made) == 1:
            raise TimeoutError

    usual = {"customer": 7, "why": "x", "requestId": "r", "lines": []}
    Driver()([call("order", usual | first), call("order", usual | second), "Done."], [order])
    assert len(made) == (1 if is_same else 2)


def test_prose_alone_identifies_nothing_so_another_text_runs():
    posted = []

    def post(words: str):
        posted.append(words)
        if len(posted) == 1:
            raise TimeoutError

    texts = ["The shop is closed today.", "The shop is closed today.", "We open again on Monday."]
    Driver()([*(call("post", {"words": text}) for text in texts), "Done."], [post])
    assert posted == texts[1:]


def test_a_fingerprint_replaces_the_guess():
    bank = Bank(TimeoutError())
    Driver()([charge(note="a"), charge(note="b"), "."], bank.tools, "tools.charge.fingerprint.only = ['order', 'note']")
    assert bank.charged == ["A-1", "A-1"]


def test_a_reworded_call_keeps_its_idempotency_key():
    keys = []

    def pay(order: str, context: CallContext, note: str = ""):
        keys.append(context.idempotency_key)
        raise TimeoutError

    script = [call("pay", {"order": order, "note": note}) for order, note in ("Aa", "Ab", "Bb")]
    Driver()([*script, "."], [pay], "tools.pay = { effect = 'idempotent', retry = [] }")
    assert [keys.index(key) for key in keys] == [0, 0, 2]


def test_two_outages_in_a_row_close_the_tool_for_the_run(run):
    bank = Bank(TimeoutError(), ToolError("Down.", status=503))
    outcome = run([charge("A-1"), charge("A-2"), charge("A-3"), "Sorry."], bank.tools)
    assert (bank.charged, outcome.decisions[2].rule) == (["A-1", "A-2"], "engine.tool_closed")
    run([charge("A-3"), "Done."], bank.tools, previous=outcome.state, messages=MORE)
    assert bank.charged[2:] == ["A-3"]


def test_a_success_between_two_outages_keeps_the_tool_open():
    bank = Bank(TimeoutError(), None, TimeoutError())
    Driver()([*(charge(order) for order in "abcd"), "Done."], bank.tools)
    assert bank.charged == list("abcd")


@pytest.mark.parametrize(
    "step",
    [lambda n: [charge(), charge()], lambda n: charge(), lambda n: call("get_balance") if n % 2 else charge()],
    ids=["in one reply", "each turn", "with a read between"],
)
def test_48_a_write_that_succeeded_is_not_run_again(surface, step):
    bank = Bank()
    outcome = surface(for_ever(step), bank.tools)
    assert bank.charged == ["A-1"]
    refusal = next(each for each in outcome.decisions if each.rule == "engine.repeated_write")
    assert 'tools.charge.on_repeat = "allow"' in refusal.reason
    assert "receipt 1" not in refusal.reason + refusal.error
    assert any("earlier result was: receipt 1" in text for text in said(outcome))


def test_another_write_or_a_new_message_lets_it_run_again(run):
    bank = Bank()
    first = run([charge(), call("send_receipt", {"order": "A-1"}), charge(), "Done."], bank.tools)
    run([charge(), "Done."], bank.tools, previous=first.state, messages=MORE)
    assert bank.charged == ["A-1"] * 3


def test_a_failed_write_or_a_resume_does_not():
    bank, run = Bank(None, ValueError("no such order")), Driver()
    stopped = run([charge(), charge("A-0"), charge()], bank.tools, "budget.max_turns = 3")
    run.resume(stopped.state, [charge(), "Done."], bank.tools)
    assert bank.charged == ["A-1", "A-0"]


@pytest.mark.parametrize("setting", ["on_repeat = 'allow'", "polling = true", "effect = 'idempotent'"])
def test_a_policy_may_allow_repeats(setting):
    bank = Bank()
    Driver()([charge(), charge(), "Done."], bank.tools, f"tools.charge.{setting}")
    assert bank.charged == ["A-1"] * 2


def test_on_repeat_ask(run):
    bank, policy = Bank(), "tools.charge.on_repeat = 'ask'"
    paused = run([[charge(), charge()]], bank.tools, policy)
    [question] = paused.pending
    assert (bank.charged, question.rule) == ([], "engine.repeated_write")
    run.resume(paused.state, ["Done."], bank.tools, policy, approvals={question.id: True})
    assert bank.charged == ["A-1"] * 2


def test_50_once_holds_for_the_chat(run):
    bank, policy = Bank(), "tools.charge.once = true"
    first = run([charge(), "Done."], bank.tools, policy)
    script = [charge(), charge(note="again"), charge("A-2"), charge(), "Done."]
    second = run(script, bank.tools, policy, previous=json.loads(json.dumps(first.state)), messages=MORE)
    assert bank.charged == ["A-1", "A-2"]
    assert decided(second)[:2] == [("feedback", "tools.once")] * 2


def test_once_holds_for_what_ran_before_it_was_set():
    bank, run = Bank(), Driver()
    first = run([charge(), "Done."], bank.tools)
    policy = "tools.charge = { once = true, fingerprint.ignore = ['note'] }"
    run([charge(), "Done."], bank.tools, policy, previous=first.state, messages=MORE)
    assert bank.charged == ["A-1"]


@pytest.mark.parametrize("name", ["get_job", "next_page", "GetJob", "LIST_ROWS", "mcp__jobs__get_status"])
def test_52_a_likely_read_with_new_results_is_no_loop(name):
    progress = iter(range(10, 101, 10))
    outcome = Driver()([*[call(name)] * 10, "Done."], [Tool(lambda: f"{next(progress)}%", name)])
    assert (decided(outcome), said(outcome)[-1]) == ([("complete", "model.end_turn")], "100%")


def test_a_likely_read_with_the_same_result_is_still_a_loop():
    assert Driver()(for_ever(lambda n: call("get_job")), [Tool(lambda: "10%", "get_job")]).rule == "repeated-success"


@pytest.mark.parametrize(("name", "policy"), [("get_or_create", ""), ("get_label", "tools.get_label.effect = 'write'")])
def test_what_is_declared_or_named_as_a_write_is_no_likely_read(name, policy):
    made = []
    Driver()([call(name), call(name), "Done."], [Tool(lambda: made.append(1), name)], policy)
    assert made == [1]


def test_53_a_likely_read_that_met_an_outage_works_at_the_next_message(run):
    faults = [ToolError("Down.", status=503)]

    def lookup_order(order: str):
        if faults:
            raise faults.pop()
        return "paid"

    lookup = call("lookup_order", {"order": "A-1"})
    first = run([lookup, lookup, "It is down."], [lookup_order])
    assert (run.sleeps, "was not run" in said(first)[1]) == ([], True)
    assert said(run([lookup, "Paid."], [lookup_order], previous=first.state, messages=MORE))[-1] == "paid"


def test_only_an_outage_leaves_a_likely_read_unknown():
    lookup = Tool(lambda: json.loads("<html>"), "lookup_order")
    outcome = Driver()([call("lookup_order"), "Sorry."], [lookup])
    assert (outcome.failed_calls[0].outcome_unknown, outcome.dead_letter_id) == (False, None)


OUTAGES = [TimeoutError, ConnectionResetError, lambda: RuntimeError("vendor returned 504")]
OTHER_FAULTS = [lambda: ToolError("Lost track.", outcome_unknown=True)]
NOTES = ["", "try 2", "Please charge the customer now."]


def test_no_effect_that_is_held_is_made_twice():
    """The model repeats, rewords and duplicates its calls, across messages, pauses and resumes."""
    seen = Counter()
    for seed in range(120):
        dice, log = random.Random(seed), []

        def pay(order: str, cents: int, note: str = "", dice=dice, log=log):
            kind = dice.choices(["ok", "outage", "other", "unread"], [6, 2, 1, 1])[0]
            log.append((order, note, kind))
            if kind == "unread":
                json.loads("<html>Paid</html>")
            if kind != "ok":
                raise dice.choice(OUTAGES if kind == "outage" else OTHER_FAULTS)()

        def model(request, dice=dice):
            calls = [call("pay", {"order": dice.choice("ABCDE"), "cents": 5, "note": dice.choice(NOTES)})]
            calls += dice.choice([[], [], calls, [call("get_balance")]])
            return calls if dice.random() < 0.85 else "Done."

        is_once = dice.random() < 0.3
        policy = f"budget.max_turns = 6\ntools.pay.once = {str(is_once).lower()}\n"
        policy += rule("tool_call", "ask", "call.input.order == 'C'", tools=["pay"])
        run, tools, engine = Driver(), [pay, Tool(lambda: 5, "get_balance")], engine_for(policy)
        outcome = run(model, tools, engine=engine)
        for _ in range(5):
            state = json.loads(json.dumps(outcome.state))
            if outcome.status != "completed" and dice.random() < 0.7:
                approvals = {each.id: True for each in outcome.pending}
                outcome = run.resume(state, model, tools, engine=engine, approvals=approvals, grant={"max_turns": 3})
            else:
                log.append(None)
                outcome = run(model, tools, engine=engine, previous=state, messages=MORE)
            seen.update(decision.rule for decision in outcome.decisions)
        engine.close()

        for index, effect in enumerate(log):
            for earlier in filter(None, log[:index] if effect else ()):
                assert not (earlier[2] != "ok" and earlier[0] == effect[0]), seed
                assert not (is_once and earlier[2] == "ok" and earlier[0] == effect[0]), seed
            assert not (effect and index and log[index - 1] == (*effect[:2], "ok")), seed
    assert seen.keys() >= {"engine.unknown_write", "engine.repeated_write", "engine.tool_closed", "tools.once"}
