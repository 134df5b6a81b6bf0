"""How a run begins: afresh, or as a chat's next message."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from policyloop.checks.content import Json, blocks_of, of_type, text_of
from policyloop.core import transcript
from policyloop.core.state import State
from policyloop.loop.keywords import carried_over
from policyloop.loop.output import Output, output_for
from policyloop.loop.plain import plain, plain_messages, plain_request
from policyloop.loop.runner import Host, Runner, Shared
from policyloop.loop.runtime import Runtime
from policyloop.loop.session import new_state
from policyloop.policy import Policy
from policyloop.store import Letter, chats, check
from policyloop.store.view import state_of

Saved = Mapping[str, Any]  # an outcome's `state`


@dataclass
class Start:
    """A runner, and what it must do before its first request."""

    runner: Runner
    begin: Callable[[], Awaitable[None]]


def fresh(
    shared: Shared, policy: Policy, runtime: Runtime, host: Host, messages: Iterable[Any], previous: Saved | None
) -> Start:
    told = plain_messages(messages)
    output = host.request.pop("output", None)
    host.request = plain_request(host.request)
    if previous is None:
        return _next_run(Runner(shared, policy, runtime, host), told, output)
    letter = own_copy(previous)
    state = state_of(letter)
    _carry_over(host, state)
    runner = Runner(shared, policy, runtime, host, state)
    runner.journal.keeps_claims = True
    runner.journal.will_supersede()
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
    is_turn_open = state.run.scope == "framework" and state.calls
    if state.run.id and (is_turn_open or not state.run.is_over):  # a stepwise session has left it in mid-run
        runner.session.interrupt("engine.interrupted", "The chat's next message came first.")
        runner.journal.keep_unknown_writes()
    runner.journal.will_supersede()
    return _next_run(runner, messages, output, key=key)


def _next_run(runner: Runner, messages: list[Json], output: Any, *, is_whole: bool = False, key: str = "") -> Start:
    session = runner.session
    expect_output(runner, output)
    known = set(session.state.call_ids) if is_whole else ()
    count = 0 if is_whole else len(session.state.messages)
    spoken = [message for message in messages if message["role"] != "system"]
    is_retry = not any(map(transcript.is_users_own, spoken[-1:] if is_whole else spoken))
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


def own_copy(saved: Saved) -> Letter:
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


def expect_output(runner: Runner, kind: Any, schema: Json | None = None) -> None:
    """A run that is resumed without its type is still held to the schema that it began with."""
    if kind is not None and (runner.request.get("output_config") or {}).get("format"):
        raise TypeError("give either output= or a format in output_config=, not both")
    if kind is not None:
        runner.session.output = output_for(kind)
    elif schema:
        runner.session.output = Output(schema)
