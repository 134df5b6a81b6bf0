"""Quotas on calls and on their amounts."""

import random

import pytest

from policyloop import Approve, ToolError
from policyloop.testing import VirtualClock, call
from tests.quotas.helpers import TENANT, Bank, command, quota, refund, used
from tests.support.proxy import hosting, in_loop, through_proxy
from tests.support.runs import Driver, decided, engine_for, rule, said

FED, DONE = ("feedback", "quotas.q"), ("complete", "model.end_turn")
AMOUNTS = {"tools": ["refund"], "amount": "call.input.dollars"}


def pay(engine, bank, *amounts, **options):
    return Driver()([*map(refund, amounts), "Done."], bank.tools, engine=engine, **options)


def test_calls_are_counted_by_key_across_runs_and_engines(store, surface):
    policy, bank = TENANT + quota(tools=["ref*"], key="context.tenant", max_calls=2), Bank()
    script = [refund(), call("lookup", {"order": "A"}), "Done."]
    outcomes = [surface(script, bank.tools, policy) for _ in range(3)]
    assert [decided(each) for each in outcomes] == [[DONE], [DONE], [FED, DONE]]
    assert (len(bank.paid), len(bank.looked), outcomes[2].usage.tool_calls) == (2, 3, 1)
    assert "The quota q allows 2 calls in 1h" in said(outcomes[2])[0]
    assert "It can be tried again in 3" in said(outcomes[2])[0]
    assert decided(surface(script, bank.tools, policy, context={"tenant": "zenith"})) == [DONE]
    assert (used(), used("--key", "zenith")) == ([2, 1], [1])


def test_the_window_slides_and_admits_all_that_fits(store):
    """Against a plain list of what was paid, with times that fall on and beside the window's edge."""
    engine, dice, paid = engine_for(quota(per="10s", max_amount=10, **AMOUNTS)), random.Random(1), []
    clock = engine.shared.clock
    for _ in range(60):
        clock.advance(dice.choice([0, 0.25, 1, 2, 5, 9.75]))
        dollars, bank = dice.choice([0, 1, 2.5, 4, 10]), Bank()
        fits = dollars + sum(each for at, each in paid if at > clock.now() - 10) <= 10
        pay(engine, bank, dollars)
        assert bool(bank.paid) == fits
        paid += [(clock.now(), each) for each in bank.paid]


def test_amounts_add_up_exactly(store):
    engine, bank = engine_for(quota(max_amount=0.3, **AMOUNTS)), Bank()
    pay(engine, bank, 0.31, 0.1, 0.2, 1e-9, 0)
    assert bank.paid == [0.1, 0.2, 0]


def test_a_call_takes_from_all_of_its_quotas_or_from_none(store):
    engine, bank = engine_for(quota("a", max_calls=9) + quota("b", max_calls=5, max_amount=10, **AMOUNTS)), Bank()
    assert decided(pay(engine, bank, 8, 3, 2)) == [("feedback", "quotas.b"), DONE]
    assert (bank.paid, used("a"), used("b")) == ([8, 2], [2], [10, 2])


@pytest.mark.parametrize(
    "keys",
    [
        {"amount": "-call.input.dollars"},
        {"amount": "call.input.missing"},
        {"amount": "call.input.order"},
        {"amount": "true"},
        {"amount": "0.0 / 0.0"},
        {"amount": "1e300"},
        {"key": "call.input.missing"},
        {"key": "null"},
    ],
    ids=str,
)
def test_what_cannot_be_counted_is_refused(keys):
    bank = Bank()
    outcome = pay(engine_for(quota(**{**AMOUNTS, "max_amount": 9, "on_exhausted": "ask", **keys})), bank, 1)
    assert (bank.paid, decided(outcome), used()) == ([], [FED, DONE], [])
    assert "The quota q cannot count it" in said(outcome)[0]


def test_any_text_is_a_key_and_stays_text(store):
    keys = ["a\0'; --%s?\x1b[2J", "x" * 5000 + "1" + "x" * 5000, "x" * 5000 + "2" + "x" * 5000, "NOW", ""]
    engine, bank = engine_for(quota(key="call.input.order", max_calls=1)), Bank()
    for _ in range(2):
        Driver()([[call("lookup", {"order": key}) for key in keys], "Done."], bank.tools, engine=engine)
    assert bank.looked == keys
    assert "\x1b" not in command("quota")


@pytest.mark.parametrize(
    ("effect", "faults", "kept"),
    [
        ("write", [TimeoutError()], [1]),
        ("write", [ToolError("no such order")], []),
        ("idempotent", [TimeoutError(), None], [1]),
        ("idempotent", [TimeoutError(), ToolError("no such order")], [1]),
        ("idempotent", [ConnectionRefusedError()] * 4, []),
        ("read", [ToolError("wrong code")], [1]),
    ],
)
def test_only_a_write_that_surely_failed_gives_its_share_back(store, effect, faults, kept):
    pay(engine_for(f'tools.refund.effect = "{effect}"\n' + quota(max_calls=5)), Bank(*faults), 1)
    assert used() == kept


def test_what_is_given_back_is_free_for_the_next_call_of_the_turn():
    bank = Bank(ToolError("no such order"))
    Driver()([[refund(1), refund(2), refund(3)], "Done."], bank.tools, quota(max_calls=1))
    assert bank.paid == [1, 2]


def test_a_call_that_does_not_run_takes_nothing(local):
    engine, bank, same = (
        engine_for(quota(max_calls=9) + rule("tool_call", "feedback", "call.input.dollars > 5")),
        Bank(),
        refund(),
    )
    first = Driver()([refund(9), call("refund"), "Done."], bank.tools, engine=engine)
    for _ in range(2):  # the second is a branch, which meets the first one's claim
        Driver()([same, same, "Done."], bank.tools, engine=engine, previous=first.state)
    assert (bank.paid, used()) == ([1], [1])


@pytest.mark.parametrize("settings", ["", "recovery.checkpoints = false\n", 'tools."*".effect = "read"\n'])
def test_a_quota_that_cannot_be_checked_refuses(tmp_path, settings, recwarn):
    (tmp_path / "state").touch()  # where the store's folder should be
    bank = Bank()
    outcome = pay(engine_for(settings + quota(max_calls=9)), bank, 1, 2)
    assert (bank.paid, decided(outcome)) == ([], [FED, FED, DONE])
    assert "letters.db" in outcome.decisions[0].reason
    assert "letters.db" not in said(outcome)[0]


def test_trip_leaves_a_letter_that_resumes_once_there_is_room(surface):
    engine, bank = engine_for(quota(max_calls=1, on_exhausted="trip")), Bank()
    outcome = surface([refund(1), refund(2)], bank.tools, engine=engine)
    assert (outcome.status, outcome.rule, outcome.state["unknown_write"]) == ("tripped", "quotas.q", False)
    engine.shared.clock.advance(3600)
    assert surface.resume(outcome.dead_letter_id, [refund(2), "Done."], bank.tools, engine=engine).status == "completed"
    assert bank.paid == [1, 2]


def test_wait_sleeps_until_there_is_room(store, surface):
    bank = Bank()
    outcome = surface(
        [refund() for _ in range(5)] + ["Done."], bank.tools, quota(per="1m", max_calls=2, on_exhausted="wait")
    )
    assert (len(bank.paid), outcome.usage.tool_calls) == (5, 5)
    assert surface.sleeps == pytest.approx([60, 60], abs=0.01)
    assert decided(outcome) == [("retry", "quotas.q")] * 2 + [DONE]


@pytest.mark.parametrize(("per", "amounts"), [("1d", (5, 1)), ("1m", (5, 6))])
def test_a_wait_that_cannot_help_is_a_refusal(per, amounts):
    engine, bank = engine_for(quota(per=per, max_amount=5, on_exhausted="wait", **AMOUNTS)), Bank()
    assert decided(pay(engine, bank, *amounts)) == [FED, DONE]
    assert engine.shared.clock.sleeps == []


ASKS = quota(max_amount=10, on_exhausted="ask", **AMOUNTS)


@pytest.mark.parametrize(
    ("answer", "paid"), [(True, [11, 0]), (False, [0]), (Approve(input={"order": "A", "dollars": 4}), [4, 0])]
)
def test_ask_pauses_and_an_approved_call_is_counted_over_the_cap(surface, answer, paid):
    engine, bank = engine_for(ASKS), Bank()
    paused = surface([[call("lookup", {"order": "A"}), refund(11), refund(0)]], bank.tools, engine=engine)
    [question] = paused.pending
    assert (paused.status, question.rule, question.input["dollars"], bank.paid) == ("paused", "quotas.q", 11, [])
    outcome = surface.resume(paused.state, ["Done."], bank.tools, engine=engine, approvals={question.id: answer})
    assert (outcome.status, bank.paid, bank.looked, sum(used())) == ("completed", paid, ["A"], sum(paid))


@pytest.mark.parametrize("first", [True, Approve(input={"order": "A", "dollars": 11})])
def test_an_approval_for_a_rule_does_not_pass_a_quota(first):
    engine, bank, run = engine_for(ASKS + rule("tool_call", "ask")), Bank(), Driver()
    outcome = run([refund(11)], bank.tools, engine=engine)
    for asker, answer in (("it", first), ("quotas.q", True)):
        [question] = outcome.pending
        assert (question.rule, bank.paid) == (asker, [])
        outcome = run.resume(outcome.state, ["Done."], bank.tools, engine=engine, approvals={question.id: answer})
    assert (outcome.status, bank.paid) == ("completed", [11])


def test_a_turn_in_which_a_write_has_run_is_not_paused():
    bank = Bank()
    outcome = Driver()([[refund(8), refund(3)], refund(3)], bank.tools, ASKS)
    assert (bank.paid, decided(outcome)) == ([8], [FED, ("ask", "quotas.q")])
    assert "in a turn of its own" in said(outcome)[1]


def test_reads_side_by_side_share_a_quota(store, run):
    bank, policy = Bank(), 'tools.lookup.effect = "read"\n' + quota(max_calls=3, on_exhausted="ask")
    outcome = run([[call("lookup", {"order": str(n)}) for n in range(8)], "Done."], bank.tools, policy)
    assert (len(bank.looked), decided(outcome)) == (3, [FED] * 5 + [DONE])


def test_an_edit_of_the_policy_keeps_the_count(store):
    bank, clock = Bank(), VirtualClock()
    for keys in ({"max_calls": 2}, {"max_calls": 3, "per": "1d"}, {"max_calls": 1}):
        pay(engine_for(quota(**keys), clock=clock), bank, 1, 1)
    assert len(bank.paid) == 3


def test_a_stored_session_counts_and_gives_back_across_processes(store):
    clock = VirtualClock()

    def step():
        return engine_for(quota(per="1m", max_calls=1, on_exhausted="wait"), clock=clock).session("ticket")

    step().start("Refund them.")
    for call_id, result in (("a", ToolError("no such order")), ("b", "refunded")):
        assert step().before_call({**refund(), "id": call_id}).action == "run"
        step().after_attempt(call_id, result)
        step().end_turn()
    third = {**refund(), "id": "c"}
    verdict = step().before_call(third)
    assert (verdict.action, round(verdict.seconds)) == ("wait", 60)
    clock.advance(verdict.seconds)
    assert step().before_call(third).action == "run"


def test_a_stored_session_asks():
    session, use = engine_for(ASKS).session("ticket"), {**refund(11), "id": "a"}
    session.start("Refund it.")
    assert [session.before_call(use).question.rule for _ in range(2)] == ["quotas.q"] * 2
    session.answered("a", True)
    assert (session.before_call(use).action, used()) == ("run", [11])


def test_the_proxy_counts_and_gives_back():
    bank = Bank(ToolError("no such order"))
    decisions, _ = through_proxy(engine_for(quota(max_calls=2)), [refund(n) for n in range(4)], bank.tools)
    assert (bank.paid, decisions[-1], used()) == ([0, 1, 2], "feedback quotas.q", [2])


@pytest.mark.parametrize(("per", "paid"), [("1m", [0, 1]), ("1d", [0])])
def test_the_proxy_waits_no_longer_than_the_tools_timeout(per, paid):
    bank = Bank()
    through_proxy(engine_for(quota(per=per, max_calls=1, on_exhausted="wait")), [refund(0), refund(1)], bank.tools)
    assert bank.paid == paid


@in_loop
async def test_the_proxy_warns_of_a_quota_that_it_cannot_keep():
    async with hosting(engine_for(quota(max_runs=2)), Bank().tools) as host:
        assert "quotas.q has no effect" in host.warnings[0]
