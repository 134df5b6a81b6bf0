"""What people say to a run: approvals, and findings about writes in doubt."""

import json
import random
from collections import Counter
from datetime import UTC, datetime

import pytest

from policyloop import AlreadyResumed, Approve, Deny, Engine, ToolError
from policyloop.testing import ScriptedModel, api_error, call, reply
from tests.dlq.letters import states
from tests.support.runs import MODEL, Driver, Shop, decided, engine_for, results, rule, said

CHARGE = call("charge", {"amount": 1200})
MORE = [{"role": "user", "content": "Well?"}]
ASK = rule("tool_call", "ask", "call.input.amount > 100", tools=["charge"])
DAY = 86_400


def answer(paused, approval):
    return {each.id: approval for each in paused.pending}


def test_98_each_answer_is_a_decision_with_its_author(surface):
    shop = Shop()
    paused = surface([[CHARGE, call("charge", {"amount": 900})]], shop.tools, ASK)
    yes, no = paused.pending
    approvals = {yes.id: Approve(by="ada", reason="Checked."), no.id: Deny(by="bo", reason="Too old.")}
    outcome = surface.resume(paused.state, ["Done."], shop.tools, ASK, approvals=approvals)
    assert [(each.action, each.by, each.call_id) for each in outcome.decisions if each.by] == [
        ("approve", "ada", yes.id),
        ("deny", "bo", no.id),
    ]
    assert (shop.charges, "Checked." in said(outcome)[0], "Too old." in said(outcome)[1]) == ([1200], True, True)


@pytest.mark.parametrize(("setting", "late", "runs"), [("", 30 * DAY, False), ("", DAY, True), ("4h", 4 * 3600, False)])
def test_98_a_late_approval_has_expired(setting, late, runs):
    run, shop, engine = Driver(), Shop(), engine_for(ASK + (f"expires = '{setting}'" if setting else ""))
    paused = run([CHARGE], shop.tools, engine=engine)
    engine.shared.clock.advance(late)
    outcome = run.resume(
        paused.state, ["Done."], shop.tools, engine=engine, approvals=answer(paused, Approve(by="ada"))
    )
    assert shop.charges == [1200] * runs
    assert outcome.decisions[1].rule == ("engine.approved" if runs else "engine.expired")
    assert outcome.decisions[1].by == "ada"


def test_a_question_that_has_expired_needs_no_answer_and_may_be_asked_again():
    run, shop, engine = Driver(), Shop(), engine_for(ASK)
    paused = run([CHARGE], shop.tools, engine=engine)
    engine.shared.clock.advance(8 * DAY)
    again = run.resume(paused.state, [CHARGE], shop.tools, engine=engine)
    assert ("No approval came in time" in said(again)[0], again.status) == (True, "paused")
    assert again.pending[0].expires_at == pytest.approx(paused.pending[0].expires_at + 8 * DAY)


@pytest.mark.parametrize(("lives", "late", "runs"), [(100, 90, True), (100, 110, False), (3600, 300, False)])
def test_98_an_approval_after_a_programs_container_has_gone(lives, late, runs):
    run, shop, engine = Driver(), Shop(), engine_for(ASK)
    program = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {"code": "..."}}
    use = {**CHARGE, "caller": {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}}
    ends = datetime.fromtimestamp(engine.shared.clock.time() + lives, UTC).isoformat()
    paused = run([reply(program, use, container={"id": "container_1", "expires_at": ends})], shop.tools, engine=engine)
    engine.answer(paused.state["id"], Approve(by="ada"))
    engine.shared.clock.advance(late)
    result = {"type": "code_execution_tool_result", "tool_use_id": "srvtoolu_1", "content": {"type": "result"}}
    run.resume(paused.state, [[result, "Done."]], shop.tools, engine=engine)
    assert shop.charges == [1200] * runs


def test_an_approval_that_came_second_is_not_announced():
    run, shop = Driver(), Shop()
    paused = run([CHARGE], shop.tools, ASK)
    run.resume(paused.state, ["Done."], shop.tools, ASK, approvals=answer(paused, Approve(by="ada")))
    assert run.events[0].by == "ada"
    with pytest.raises(AlreadyResumed):
        run.resume(paused.state, [], shop.tools, ASK, approvals=answer(paused, Approve(by="bo")))
    assert run.events == []


def test_an_edited_input_runs_and_the_model_is_told(surface):
    shop = Shop()
    paused = surface([CHARGE], shop.tools, ASK)
    edit = answer(paused, Approve(by="ada", input={"amount": 600}))
    outcome = surface.resume(json.loads(json.dumps(paused.state)), ["Done."], shop.tools, ASK, approvals=edit)
    assert (shop.charges, 'run with: {"amount": 600}' in said(outcome)[0]) == ([600], True)
    assert outcome.messages[1]["content"][0]["input"] == {"amount": 1200}


def test_an_edited_input_is_validated_and_put_to_the_rules_again():
    policy = rule("tool_call", "ask", "call.input.amount > 5000", id="manager") + ASK
    policy += rule("tool_call", "feedback", "call.input.amount > 9000", id="never")
    run, shop = Driver(), Shop()

    def edited(paused, amount):
        return run.resume(paused.state, ["Done."], shop.tools, policy, approvals=answer(paused, Approve(input=amount)))

    paused = run([CHARGE], shop.tools, policy)
    with pytest.raises(ValueError, match="does not fit charge"):
        edited(paused, {"amount": "a lot"})
    assert ("feedback", "never") in decided(edited(paused, {"amount": 9500}))
    higher = edited(run([CHARGE], shop.tools, policy), {"amount": 6000})
    assert ([(each.rule, each.input["amount"]) for each in higher.pending], shop.charges) == ([("manager", 6000)], [])
    run.resume(higher.state, ["Done."], shop.tools, policy, approvals=answer(higher, True))
    assert shop.charges == [6000]


def test_an_answer_in_the_store_is_used_by_the_next_resume_and_is_final(dlq):
    run, shop = Driver(), Shop()
    paused = run([[CHARGE, call("charge", {"amount": 900})]], shop.tools, ASK)
    letter, (first, second) = paused.state["id"], paused.pending
    assert "name the one" in dlq("approve", letter, code=1).output
    assert "does not fit" in dlq("approve", letter, "--call", first.id, "--input", '{"amount": []}', code=1).output
    dlq("approve", letter[3:9], "--call", first.id, "--by", "ada", "--input", '{"amount": 5}')
    assert run.resume(letter, [], shop.tools, ASK).status == "paused"
    assert dlq.json("redrive", "--dry-run")["counts"] == {}
    assert "ada has answered otherwise" in dlq("deny", letter, "--call", first.id, code=1).output
    dlq("deny", letter, "--call", second.id, "--reason", "No.")
    assert dlq.json("redrive", "--dry-run")["counts"] == {"would_resume": 1}
    with pytest.raises(ValueError, match="answered otherwise"):
        run.resume(letter, [], shop.tools, ASK, approvals={second.id: True})
    assert run.resume(letter, ["Done."], shop.tools, ASK).status == "completed"
    assert (shop.charges, "is resumed" in dlq("deny", letter, "--call", second.id, code=1).output) == ([5], True)


@pytest.mark.parametrize("ending", ["I cannot tell.", api_error(402)], ids=["completed", "tripped"])
def test_97_a_write_that_did_not_happen_is_made_once(run, ending):
    shop = Shop(TimeoutError())
    letter = run([CHARGE, ending], shop.tools).dead_letter_id
    run.engine.settle(letter, happened=False, by="ada")
    outcome = run.resume(letter, [CHARGE, CHARGE, "Paid."], shop.tools)
    assert "it did not take effect" in json.dumps(run.requests[0]["messages"][-1])
    assert (shop.charges, states(run.engine.store)) == ([1200] * 2, {letter: "resumed"})
    assert [(each.action, each.by) for each in outcome.decisions if each.by] == [("settle", "ada")]


def test_97_a_write_that_happened_is_done():
    run, shop = Driver(), Shop(TimeoutError())
    letter = run([CHARGE, "I cannot tell."], shop.tools).dead_letter_id
    run.engine.settle(letter, happened=True, result="receipt 81")
    with pytest.raises(ValueError, match="answered otherwise"):
        run.engine.settle(letter, happened=False)
    outcome = run.resume(letter, [call("charge", {"amount": 1200, "note": "again"}), "Paid."], shop.tools)
    assert (shop.charges, "receipt 81" in said(outcome)[1], outcome.dead_letter_id) == ([1200], True, None)


def test_97_unsettled_the_letter_stays_open():
    run, shop = Driver(), Shop(TimeoutError())
    tripped = run([CHARGE, api_error(402)], shop.tools)
    letter = tripped.dead_letter_id
    assert run.resume(letter, [CHARGE, "I cannot tell."], shop.tools).dead_letter_id == letter
    assert (shop.charges, states(run.engine.store)) == ([1200], {letter: "open"})
    for same in (letter, tripped.state):
        with pytest.raises(AlreadyResumed):
            run.resume(same, [], shop.tools)
    run.engine.settle(letter, happened=False)
    assert run.resume(letter, [CHARGE, "Paid."], shop.tools).dead_letter_id is None
    assert shop.charges == [1200] * 2


def test_a_redrive_and_the_chats_next_message_do_not_both_make_the_write():
    run, shop = Driver(), Shop(TimeoutError())
    unsure = run([CHARGE, "I cannot tell."], shop.tools)
    run.engine.settle(unsure.dead_letter_id, happened=False)
    run.resume(unsure.dead_letter_id, [CHARGE, "Paid."], shop.tools)
    run([CHARGE, "Paid."], shop.tools, previous=unsure.state, messages=MORE)
    assert shop.charges == [1200] * 2


def test_a_stored_chat_that_has_gone_on_hears_of_it_with_its_next_message():
    engine, shop = engine_for(), Shop(TimeoutError())

    def send(*script):
        client = ScriptedModel(script).client()
        return engine.chat("c").send(client, "Pay.", tools=shop.tools, model=MODEL, max_tokens=99)

    letter = send(CHARGE, "I cannot tell.").dead_letter_id
    send(CHARGE, "I still cannot.")
    engine.settle(letter, happened=False)
    assert (states(engine.store), send(CHARGE, "Paid.").dead_letter_id) == ({letter: "resolved"}, None)
    assert shop.charges == [1200] * 2


def test_a_finding_made_during_a_pause_is_told_after_its_turn():
    run, shop = Driver(), Shop(TimeoutError())
    paused = run([call("charge", {"amount": 5}), CHARGE], shop.tools, ASK)
    run.engine.settle(paused.state["id"], happened=True)
    run.resume(paused.state, ["Done."], shop.tools, ASK, approvals=answer(paused, True))
    assert "it did take effect" in run.requests[0]["messages"][-1]["content"][-1]["text"]


class Outage:
    """A bank that is down, and a model that refunds until it hears that the refund is made."""

    paid: Counter = Counter()  # noqa: RUF012
    fates: dict = {}  # noqa: RUF012
    policy = rule("tool_call", "ask", "call.input.cents > 900") + rule(
        "tool_error", "trip", "error.status == 429", "busy"
    )

    @classmethod
    def refund(cls, customer: str, cents: int):
        fate = cls.fates.pop(customer, "paid")
        cls.paid[customer] += fate in ("paid", "lost reply")
        if fate != "paid":
            raise ToolError("Busy.", status=429) if fate == "refused" else TimeoutError()
        return "refunded"

    @staticmethod
    def model(request):
        customer, cents = request["messages"][0]["content"].split()
        heard, last = json.dumps(request["messages"]), json.dumps(request["messages"][-1])
        if "refunded" in heard or "it did take effect" in heard:
            return "Done."
        if len(results(request["messages"])) % 2 == 0 and "may already have" in last:
            return "I cannot tell."
        return call("refund", {"customer": customer, "cents": int(cents)})


def resume(letter):
    return Outage.engine.resume(ScriptedModel(Outage.model).client(), letter, tools=[Outage.refund])


def test_an_outage_is_worked_from_the_command_line(dlq):
    dice, customers = random.Random(7), [f"c{number}" for number in range(500)]
    Outage.paid, Outage.engine = Counter(), Engine.from_toml(Outage.policy)
    Outage.fates = {each: dice.choice(["refused", "lost request", "lost reply"]) for each in customers}
    client = ScriptedModel(Outage.model).client()
    for customer in customers:
        messages = [{"role": "user", "content": f"{customer} {dice.randrange(1000)}"}]
        options = {"tools": [Outage.refund], "context": {}, "model": MODEL, "max_tokens": 99}
        Outage.engine.run(client, messages=messages, **options)
    groups = dlq.json("list", "--state", "all", "--group-by", "state")
    assert (sum(each["count"] for each in groups), len(groups)) == (500, 2)

    def work():
        if waiting := [one["id"] for one in dlq.json("list", "--state", "paused")]:
            dlq("approve", *waiting, "--by", "ada")
        in_doubt = {True: [], False: []}
        for letter in dlq.json("export"):
            if letter["unknown_write"]:
                in_doubt[Outage.paid[letter["messages"][0]["content"].split()[0]] > 0].append(letter["id"])
        for happened, ids in in_doubt.items():
            if ids:
                dlq("settle", *ids, "--happened" if happened else "--did-not-happen")
        return dlq.json("redrive", "--app", f"{__name__}:resume", "--give-up-after", 0, code=None)["counts"]

    assert set(work()) == {"completed", "tripped", "unsettled"}  # the approved ones meet the outage only now
    assert set(work()) == {"completed", "paused"}  # an approval holds for one call, so making it again needs another
    assert set(work()) == {"completed"}
    assert Outage.paid == Counter(customers)
    assert set(states(Outage.engine.store).values()) == {"resumed"}
    Outage.engine.close()
