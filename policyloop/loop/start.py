"""How a run begins: afresh, as a chat's next message, or from a letter or a pause."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from policyloop.checks.content import Json, blocks_of, of_type, text_of
from policyloop.checks.fingerprint import digest
from policyloop.core import transcript
from policyloop.core.accounts import OVER_QUOTA
from policyloop.core.decision import PendingCall
from policyloop.core.limit import UNITS
from policyloop.core.state import State
from policyloop.loop.keywords import carried_over, resumed_with
from policyloop.loop.output import Output, output_for
from policyloop.loop.plain import plain, plain_messages, plain_request
from policyloop.loop.runner import Host, Runner, Shared
from policyloop.loop.runtime import Runtime
from policyloop.loop.session import Session, new_state
from policyloop.policy import Policy
from policyloop.policy.shape import parse_duration
from policyloop.store import AlreadyResumed, Letter, chats, check
from policyloop.store.answers import Approval, Given, answers_to, given
from policyloop.store.view import state_of

Saved = Mapping[str, Any]  # an outcome's `state`
Grant = Mapping[str, float | str | timedelta]


@dataclass
class Start:
    """A runner, and what it must do before its first request."""

    runner: Runner
    begin: Callable[[], Awaitable[None]]


@dataclass
class Resumption:
    """What the caller says on resuming a run."""

    approvals: Mapping[str, Approval] | None = None
    grant: Grant | None = None
    adopt: bool = False


def fresh(
    shared: Shared, policy: Policy, runtime: Runtime, host: Host, messages: Iterable[Any], previous: Saved | None
) -> Start:
    told = plain_messages(messages)
    output = host.request.pop("output", None)
    host.request = plain_request(host.request)
    if previous is None:
        return _next_run(Runner(shared, policy, runtime, host), told, output)
    letter = _own_copy(previous)
    state = state_of(letter)
    _carry_over(host, state)
    runner = Runner(shared, policy, runtime, host, state)
    runner.journal.keeps_claims = True
    if letter["pending"] or letter["target"]:
        runner.journal.superseded = letter["id"], letter["first_id"]
    known = state.messages
    if told[: len(known)] == known:
        return _next_run(runner, told[len(known) :], output)
    return _next_run(runner, told, output, is_whole=_retells(told, known))


def in_chat(
    shared: Shared,
    policy: Policy,
    runtime: Runtime,
    host: Host,
    name: str,
    loaded: chats.Loaded,
    messages: list[Json],
    key: str,
) -> Start:
    """The next message of a stored chat."""
    state = loaded.state or new_state(name)
    output = host.request.pop("output", None)
    host.request = plain_request(host.request)
    _carry_over(host, state)
    runner = Runner(shared, policy, runtime, host, state)
    runner.journal.continue_chat(loaded)
    if state.run.id and not state.run.is_over:  # a stepwise session has left it in mid-run
        runner.session.interrupt("engine.interrupted", "The chat's next message came first.")
        runner.journal.keep_unknown_writes()
    runner.journal.will_supersede()
    return _next_run(runner, messages, output, key=key)


def _next_run(runner: Runner, messages: list[Json], output: Any, *, is_whole: bool = False, key: str = "") -> Start:
    session = runner.session
    _expect_output(runner, output)
    known = set(session.state.call_ids) if is_whole else ()
    count = 0 if is_whole else len(session.state.messages)
    is_retry = not any(map(transcript.is_users_own, messages[-1:] if is_whole else messages))
    claims_writes = runner.journal.keeps_claims
    session.start(messages, runner.context, is_whole=is_whole, key=key, claims_writes=claims_writes, is_retry=is_retry)
    runner.configure()
    find = transcript.calls_in if session.policy.looks_back else transcript.calls_in_doubt
    earlier = [call for call in find(session.state.messages[count:]) if call.id not in known]
    # A sub-agent may be handed its parent's messages, and has learnt of those calls already.
    learnt = {(past.id, past.tool) for past in session.state.memory.history if past.ok} if earlier else ()
    news = [call for call in earlier if call.status != "ok" or (call.id, call.tool) not in learnt]
    session.recall(news, are_earlier=True)

    async def begin() -> None:
        await runner.require_price()
        for finding in await runner.findings():
            session.record(finding)
        session.ready()
        if session.state.name:
            await runner.runtime.blocking(runner.journal.save)  # which takes the chat, or raises ChatBusy
        runner.begin()

    return Start(runner, begin)


def _own_copy(saved: Saved) -> Letter:
    """A run's state is made of a letter's values, and the caller must not see them change."""
    letter = check(saved)
    return {**letter, "messages": plain_messages(letter["messages"]), "pending": plain(letter["pending"])}


def _carry_over(host: Host, state: State) -> None:
    host.request = {**carried_over(state.request, state.system), **host.request}
    if host.context is None and state.run.id:
        host.context = state.run.context


def _retells(told: list[Json], known: list[Json]) -> bool:
    """Whether `told` is the caller's own version of the whole history, and not just the new messages."""

    def marks(messages: list[Json]) -> set[str]:
        replies = [message["content"] for message in messages if message["role"] == "assistant"]
        ids = {use["id"] for content in replies for use in of_type("tool_use", content)}
        return ids | {text_of(blocks_of(content), "").strip() for content in replies} - {""}

    if all(message["role"] != "assistant" for message in told):
        return False
    has_same_opening = bool(known) and blocks_of(told[0]["content"]) == blocks_of(known[0]["content"])
    return has_same_opening or not marks(told).isdisjoint(marks(known))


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
    letter = _own_copy(saved)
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

    _expect_output(runner, output, state.run.output_schema)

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
            _tell_answers(session, answers)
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
    for call_id in approvals.keys() - questions.keys():
        raise ValueError(f"approvals names {call_id!r}, but the calls that wait are: {', '.join(questions) or 'none'}")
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


def _tell_answers(session: Session, answers: dict[str, Given]) -> None:
    for question in session.state.questions:
        if question.id in answers:
            tell_answer(session, question, answers[question.id])


def _expect_output(runner: Runner, kind: Any, schema: Json | None = None) -> None:
    """A run that is resumed without its type is still held to the schema that it began with."""
    if kind is not None and (runner.request.get("output_config") or {}).get("format"):
        raise TypeError("give either output= or a format in output_config=, not both")
    if kind is not None:
        runner.session.output = output_for(kind)
    elif schema:
        runner.session.output = Output(schema)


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
