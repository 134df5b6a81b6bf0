"""How a run is taken up again, from a letter or a pause."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from policyloop.checks.content import Json
from policyloop.checks.fingerprint import digest
from policyloop.core.accounts import OVER_QUOTA
from policyloop.core.decision import PendingCall
from policyloop.core.limit import UNITS
from policyloop.core.state import State
from policyloop.loop.keywords import resumed_with
from policyloop.loop.plain import plain_request
from policyloop.loop.runner import Host, Runner, Shared
from policyloop.loop.runtime import Runtime
from policyloop.loop.session import Session
from policyloop.loop.start import Saved, Start, expect_output, own_copy
from policyloop.policy import Policy
from policyloop.policy.shape import parse_duration
from policyloop.store import AlreadyResumed, Letter, Store, chats
from policyloop.store.answers import Approval, Given, answers_to, given, withdraw_answer
from policyloop.store.view import state_of

Grant = Mapping[str, float | str | timedelta]


@dataclass
class Resumption:
    """What the caller says on resuming a run."""

    approvals: Mapping[str, Approval] | None = None
    grant: Grant | None = None
    adopt: bool = False


def resumed(
    shared: Shared,
    policy: Policy,
    runtime: Runtime,
    host: Host,
    saved: Saved,
    resumption: Resumption,
    loaded: chats.Loaded | None = None,
) -> Start:
    """`loaded` is the stored chat that the letter belongs to, whose journal the run then goes on with."""
    letter = own_copy(saved)
    state = loaded.state if loaded and loaded.state else state_of(letter)
    _check_resumable(letter, state, loaded)
    if "messages" in host.request:
        raise TypeError("resume takes no messages: to add one, pass the state to run as previous=")
    output = host.request.pop("output", None)
    host.request = resumed_with(letter["request"], letter["system"], plain_request(host.request))
    host.context = {**letter["context"], **(host.context or {})}
    answers = _answers(letter, resumption.approvals or {})
    grant = {name: _amount(name, amount) for name, amount in (resumption.grant or {}).items()}
    runner = Runner(shared, policy, runtime, host, state)
    session = runner.session
    if loaded:
        runner.journal.continue_chat(loaded)
    _keep_definitions(runner, letter)

    expect_output(runner, output, state.run.output_schema)

    async def take_up() -> None:
        await runner.require_price()
        findings = await runner.findings()
        if letter["status"] == "completed" and not findings:
            raise _has_completed(letter, state)
        if state.questions:
            _add_recorded(answers, await runtime.blocking(lambda: answers_to(shared.store.database.read, letter["id"])))
        is_waiting = session.is_waiting(answers)
        if not is_waiting:
            session.resume(runner.context, grant)
            runner.configure()
            for finding in findings:
                session.record(finding)
            await _tell_answers(runner, shared.store, letter["id"], answers)
            session.ready(has_grant=bool(grant))
        if is_waiting or (session.is_over and not state.questions):
            runner.conclude(letter)  # nothing has changed, so it stays unclaimed and can still be resumed
            return
        await runtime.blocking(partial(runner.journal.claim, letter, adopt=resumption.adopt))
        if loaded:
            await runtime.blocking(runner.journal.save)
        runner.begin()

    async def begin() -> None:
        with runner.reporter.holding_back():  # of two who resume at once, only one may be heard to have approved
            await take_up()
        if runner.has_begun:
            await runner.run_turn()

    return Start(runner, begin)


def _check_resumable(letter: Letter, state: State, loaded: chats.Loaded | None) -> None:
    if loaded and loaded.is_busy:
        raise AlreadyResumed(f"the chat {state.name!r} is being run by another worker")
    if loaded and state.letter_id != letter["id"]:
        raise AlreadyResumed(f"the chat {letter.get('chat')!r} has gone on since {letter['id']}")
    if letter["status"] == "completed" and not letter["target"]:
        raise _has_completed(letter, state)


def _has_completed(letter: Letter, state: State) -> Exception:
    advice = "settle its unknown write first" if letter["target"] else "to go on with it, pass its state as previous="
    if state.run.resumed_from:
        return AlreadyResumed(f"{letter['id']} was resumed already, and has completed: {advice}")
    return ValueError(f"this run has completed: {advice}")


def _answers(letter: Letter, approvals: Mapping[str, Approval]) -> dict[str, Given]:
    questions = {call["id"]: call for call in letter["pending"]["calls"]} if letter["pending"] else {}
    for call in questions.values():
        if call["digest"].removesuffix(OVER_QUOTA) != digest(call["tool"], call["input"]):
            raise ValueError(f"the waiting call {call['id']} was edited in the state: use Approve(input=...) for that")
    strays = [call_id for call_id in approvals if call_id not in questions]
    if strays:
        waiting = ", ".join(questions) or "none"
        raise ValueError(f"approvals names {strays[0]!r}, but the calls that wait are: {waiting}")
    return {call_id: given(approval, f"approvals[{call_id!r}]") for call_id, approval in approvals.items()}


def _add_recorded(answers: dict[str, Given], recorded: dict[str, Given]) -> None:
    """An answer in the store came first, and its author was told that it stands."""
    for call_id, first in recorded.items():
        later = answers.get(call_id, first)
        if later.approved != first.approved:
            raise ValueError(f"{first.by or 'someone'} has answered otherwise for {call_id}, and that stands")
        if later is first or later.input is None:
            answers[call_id] = first


def tell_answer(session: Session, question: PendingCall, answer: Given) -> None:
    """Raises ValueError for an edited input that is invalid. That is the person's mistake, and not the model's."""
    details = {"by": answer.by, "reason": answer.reason, "input": answer.input, "given_at": answer.at}
    session.answered(question.id, answer.approved, question.digest, **details)
    call = session.state.calls.get(question.id)
    if call is None and answer.input is not None:
        raise ValueError(f"{question.id} is about no call, so it has no input to edit")
    if call and call.is_edited and call.error:
        raise ValueError(f"the edited input of {call.id} does not fit {call.tool}. {call.error.message}")


async def _tell_answers(runner: Runner, store: Store, letter_id: str, answers: dict[str, Given]) -> None:
    for question in runner.session.state.questions:
        answer = answers.get(question.id)
        if answer is None:
            continue
        try:
            tell_answer(runner.session, question, answer)
        except ValueError as error:
            if answer.at is not None:  # it is in the store, where it would stand in the way of a better one
                await runner.runtime.blocking(partial(withdraw_answer, store, letter_id, question.id, str(error)))
            raise


def _keep_definitions(runner: Runner, letter: Letter) -> None:
    """Send the definitions exactly as before if they mean the same. Any other costs the run its thinking."""

    def by_name(definitions: list[Json]) -> Json:
        return {each.get("name") or each.get("mcp_server_name", ""): {**each, "strict": None} for each in definitions}

    if by_name(runner.toolbox.definitions) == by_name(letter["tools"]):
        runner.toolbox.definitions[:] = letter["tools"]


def _amount(name: str, amount: float | str | timedelta) -> float:
    if name not in UNITS:
        raise ValueError(f"grant names {name!r}, which is not one of {', '.join(UNITS)}")
    if name == "max_duration" and isinstance(amount, str | timedelta):
        return amount.total_seconds() if isinstance(amount, timedelta) else parse_duration(amount)
    if not isinstance(amount, int | float) or not 0 <= amount < float("inf"):
        raise ValueError(f"grant[{name!r}] must be a number of {UNITS[name]} to add, not {amount!r}")
    return amount
