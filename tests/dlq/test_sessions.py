"""`engine.session`, on both databases."""

import pytest

from policyloop import Tool, ToolError
from policyloop.store import triage
from policyloop.testing import ScriptedModel, VirtualClock, call
from tests.dlq.letters import states
from tests.support.runs import MODEL, Driver, Shop, engine_for, rule

ASK = rule("tool_call", "ask", expires="4h")
HOUR = 3600


def step(policy="", **options):
    """The session as a new process would open it."""
    return engine_for(policy).session("terminal", **options)


def use(id, name="charge", **input):
    return {"type": "tool_use", "id": id, "name": name, "input": input}


def test_a_process_may_exit_between_any_two_steps_of_a_session(store):
    policy = "tools.lookup.effect = 'read'\n" + rule("tool_call", "ask", "call.input.amount > 100", tools=["charge"])
    assert step(policy).start("Pay my bill.").step == "continue"
    reply = {"content": [use("a", "lookup"), use("b", amount=1200)], "stop_reason": "tool_use"}
    lookup, charge = step(policy).replied(reply).calls
    assert step(policy).before_call(lookup).action == "run"
    assert step(policy).after_attempt("a", ToolError("Down.", status=503)).seconds > 0
    assert step(policy).before_call(lookup).action == "run"
    assert step(policy).after_attempt("a", {"due": 1200}).result["content"] == '{"due": 1200}'
    assert step(policy).before_call(charge).question.rule == "it"
    step(policy).answered("b", True)
    assert step(policy).before_call(charge).input == {"amount": 1200}
    assert step(policy).after_attempt("b", "paid").action == "answer"
    assert step(policy).end_turn().step == "continue"
    assert "already succeeded" in step(policy).before_call(use("c", amount=1200)).result["content"]
    outcome = step(policy).finish("It is paid.").outcome
    assert (outcome.status, outcome.text, outcome.turns) == ("completed", "It is paid.", 3)
    assert outcome.messages == engine_for().chat("terminal").messages == step().messages


def test_a_write_that_a_session_never_heard_the_end_of_is_not_run_again(store):
    step().start("Pay.")
    assert step().before_call(use("a", amount=5)).action == "run"
    assert "may have taken effect" in step().before_call(use("a", amount=5)).result["content"]
    assert step().before_call(use("b", "mail")).action == "answer"
    step().end_turn()
    with pytest.raises(ValueError, match="must not run twice"):
        step().before_call(use("a", amount=5))
    assert step().before_call(use("c", amount=6)).action == "run"
    step().start("Well?")
    assert [step().before_call(use(f"d{amount}", amount=amount)).action for amount in (5, 6)] == ["answer"] * 2
    assert [one.unknown_write for one in triage.find(store, triage.Filter())] == [True]


def test_two_sessions_that_take_turns_see_each_others_steps(store):
    definition = {"name": "charge", "input_schema": {"type": "object", "required": ["amount"]}}
    one, other = (step("tools.charge.max_calls = 2", tools=[definition]) for _ in range(2))
    one.start("Pay.")
    assert "invalid" in other.before_call(use("x")).result["content"]
    for number, (first, second) in enumerate([(one, other), (other, one)]):
        assert first.before_call(use(str(number), amount=number)).action == "run"
        second.after_attempt(str(number), "paid")
    assert one.before_call(use("2", amount=2)).action == "answer"


def test_a_write_waits_for_the_one_before_it_and_a_read_does_not(store):
    step().start("Pay.")
    actions = [step().before_call(each).action for each in (use("a", amount=5), use("b", amount=5), use("c", "get_x"))]
    assert actions == ["run", "wait", "run"]
    step().after_attempt("a", "paid")
    assert "already succeeded" in step().before_call(use("b", amount=5)).result["content"]


def test_a_write_does_not_wait_for_ever_for_a_host_that_has_gone(store):
    clock = VirtualClock()
    session = engine_for(clock=clock).session("terminal")
    session.start("Pay.")
    session.before_call(use("a", amount=5))
    clock.advance(601)
    assert "earlier write in this turn is unknown" in session.before_call(use("b", amount=6)).result["content"]


@pytest.mark.parametrize(("hours", "action"), [(3, "run"), (5, "answer")])
def test_a_wait_for_a_person_costs_the_run_no_time_and_asking_again_does_not_renew_it(store, hours, action):
    clock = VirtualClock()
    session = engine_for(ASK, clock=clock).session("terminal")
    session.start("Pay.")
    expires_at = session.before_call(use("a")).question.expires_at
    clock.advance(2 * HOUR)
    assert session.before_call(use("a")).question.expires_at == expires_at
    clock.advance((hours - 2) * HOUR)
    session.answered("a", True)
    verdict = session.before_call(use("a"))
    assert (verdict.action, verdict.stop) == (action, None)


def test_a_question_that_nobody_answers_expires(store):
    clock = VirtualClock()
    session = engine_for(ASK, clock=clock).session("terminal")
    session.start("Pay.")
    session.before_call(use("a"))
    clock.advance(5 * HOUR)
    assert "No approval came in time" in session.before_call(use("a")).result["content"]


def test_an_approval_does_not_cover_a_repeat_that_came_up_later(store):
    session = step("tools.charge.on_repeat = 'ask'\n" + ASK)
    session.start("Pay.")
    for each in "ab":
        session.before_call(use(each, amount=5))
        session.answered(each, True)
    session.before_call(use("a", amount=5))
    session.after_attempt("a", "paid")
    assert session.before_call(use("b", amount=5)).question.rule == "engine.repeated_write"
    session.answered("b", True)
    assert session.before_call(use("b", amount=5)).action == "run"


@pytest.mark.parametrize(("ending", "charges"), [("paid", []), (TimeoutError(), []), (ToolError("Declined."), [5])])
def test_a_branch_sees_a_sessions_write(store, ending, charges):
    step().start("Hello.")
    old = step().finish("Hello.").outcome.state
    step().start("Pay.")
    step().before_call(use("a", amount=5))
    step().after_attempt("a", ending)
    shop, pay = Shop(), [{"role": "user", "content": "Pay."}]
    Driver()(
        [call("charge", {"amount": 5}), "."],
        [Tool(lambda amount: shop.charge(amount), "charge")],
        previous=old,
        messages=pay,
    )
    assert shop.charges == charges


def test_a_session_sees_a_branchs_write(store):
    step().start("Hello.")
    old, pay = step().finish("Hello.").outcome.state, [{"role": "user", "content": "Pay."}]
    Driver()([call("charge", {"amount": 5}), "."], [Tool(lambda amount: "paid", "charge")], previous=old, messages=pay)
    step().start("Pay.")
    assert "another run of this chat" in step().before_call(use("a", amount=5)).result["content"]


def test_a_letter_is_closed_by_the_next_message_and_is_not_opened_again_by_a_late_step(store):
    session = step(rule("finish", "trip"))
    session.start("Hello.")
    first = session.finish("Hello.").outcome.dead_letter_id
    session.start("Hello?")
    second = session.finish("Hello.").outcome.dead_letter_id
    triage.resolve(store, triage.Filter(id=[second]))
    assert session.finish("Hello.").outcome.dead_letter_id == second
    assert states(store) == {first: "resolved", second: "resolved"}


def test_a_write_that_a_session_left_under_way_is_reported_when_the_chat_goes_on(store):
    step().start("Pay.")
    step().before_call(use("a", amount=5))
    engine_for().chat("terminal").send(ScriptedModel(["Unsure."]).client(), "Well?", model=MODEL, max_tokens=9)
    assert [(one.state, one.unknown_write) for one in triage.find(store, triage.Filter())] == [("open", True)]
