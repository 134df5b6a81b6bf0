"""A stored chat that a host drives one step at a time: `engine.session(chat_id)`.

The host makes the requests and runs the tools. Each method is one transaction on the chat's journal, so the process may
exit between any two, and several processes may take steps at once.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from policyloop.checks.classify import classify
from policyloop.checks.content import Json, blocks_of
from policyloop.core.call import Call
from policyloop.core.decision import Decision, PendingCall
from policyloop.loop.outcome import Outcome
from policyloop.loop.plain import as_sent, checked_reply, copied, plain, user_messages
from policyloop.loop.resume import tell_answer
from policyloop.loop.runner import Host, Runner, Shared
from policyloop.loop.runtime import drive
from policyloop.loop.session import Session
from policyloop.loop.steps import Steps
from policyloop.loop.values import result_content
from policyloop.policy import Policy
from policyloop.store import chats
from policyloop.store.answers import Approval, given

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Verdict:
    """What to do with a call now."""

    action: Literal["run", "answer", "ask", "wait"]
    input: Json | None = None  # "run": run the tool with this, and hand `after_attempt` what comes of it
    idempotency_key: str = ""
    result: Json | None = None  # "answer": the `tool_result` for the model
    question: PendingCall | None = None  # "ask": put it to a person, and call `answered` and then `before_call`
    seconds: float = 0.0  # "wait": call `before_call` again after this long
    stop: Decision | None = None  # the run is ending, for this reason


@dataclass(frozen=True)
class Next:
    """What follows a reply or a turn."""

    step: Literal["call", "continue", "summarize", "stop"]
    calls: list[Json] = field(default_factory=list)  # "call": the `tool_use` blocks to bring, in this order
    notes: list[str] = field(default_factory=list)  # for a host with its own history, to add after the results
    outcome: Outcome | None = None


class StoredSession:
    def __init__(self, shared: Shared, policy: Callable[[], Policy], name: str, host: Host, has_tools: bool) -> None:
        self._shared = shared
        self._name = name
        self._step = Steps(shared, policy, name, host, has_tools).take

    @property
    def messages(self) -> list[Json]:
        """The history, up to the turn that is open."""
        state = chats.load(self._shared.store.database, self._name).state
        return state.messages if state else []

    def start(self, message: Any) -> Next:
        """A user's message begins a run. One that is still under way is ended first."""
        messages = user_messages(message)

        def end_earlier(runner: Runner) -> None:
            if runner.session.state.run.id and (runner.session.state.calls or not runner.session.is_over):
                runner.session.host_ended()
                runner.session.close_turn()
                drive(runner.finish())

        def begin(runner: Runner) -> Next:
            drive(runner.require_price())
            runner.journal.will_supersede()
            runner.session.start(messages, runner.context, scope="framework", claims_writes=True)
            runner.configure()
            for finding in drive(runner.findings()):
                runner.session.record(finding)
            notices = list(runner.session.state.run.notices)
            runner.session.ready()
            return _next(runner, notices)

        self._step(end_earlier)
        return self._step(begin)

    def replied(self, reply: Any) -> Next:
        """Take the model's reply, an SDK `Message` or its JSON. A host that cannot see replies leaves this out."""
        taken = checked_reply(as_sent(reply) if hasattr(reply, "model_dump") else plain(reply))

        def take(runner: Runner) -> Next:
            session = _running(runner)
            if session.state.calls:
                raise RuntimeError("the last turn is still open: call end_turn first")
            session.replied(taken)
            if session.state.reply:
                return Next("call", [copied(call.use()) for call in session.state.turn_calls()])
            return _next(runner)

        return self._step(take)

    def before_call(self, call: Mapping[str, Any]) -> Verdict:
        """Call it before each attempt, with the `tool_use` block."""
        use = plain(call)

        def decide(runner: Runner) -> Verdict:
            session = _started(runner)
            known = session.state.calls.get(use["id"])
            if known is None and use["id"] in session.state.call_ids:
                raise ValueError(f"the call {use['id']} has ended already, and must not run twice")
            if known and known.status == "running":  # the process that was to run it has gone, or is slow
                session.cut_off(known)
            this = known if known and known.attempt else session.add_call(use["id"], use["name"], use.get("input", {}))
            if _is_held_up(session, this):
                return Verdict("wait", seconds=_POLL_SECONDS)
            if not this.attempt and not this.is_settled:
                session.admit(this)
            while session.begin_attempt(this):
                if this.attempt == 1 and (this.claim or runner.limiter.is_due_before(this)):
                    drive(runner.limiter.reserve(runner.runtime, this.shares, this, with_journal=True))
                if this.retry_in is not None:
                    break
            if this.status == "running":
                return Verdict("run", copied(this.given), this.idempotency_key)
            return _verdict(session, this)

        return self._step(decide)

    def after_attempt(self, call_id: str, outcome: Any) -> Verdict:
        """`outcome` is what the tool returned, or the exception that it raised."""

        def take(runner: Runner) -> Verdict:
            session = runner.session
            call = session.state.calls.get(call_id)
            if call is None or call.status != "running":
                raise ValueError(f"no attempt of the call {call_id} is under way")
            if isinstance(outcome, BaseException):
                about: Json = {"tool": call.tool, "input": call.given, "is_write": call.effect == "write"}
                session.after_attempt(call, classify(outcome, time.time(), wording=session.policy.errors, **about))
            else:
                session.after_attempt(call, result_content(outcome))
            return _verdict(session, call)

        return self._step(take)

    def answered(self, call_id: str, approval: Approval) -> None:
        answer = given(approval)

        def take(runner: Runner) -> None:
            call = runner.session.state.calls.get(call_id)
            if call is None or call.question is None:
                raise ValueError(f"the call {call_id} does not wait for a person")
            tell_answer(runner.session, call.question, answer)

        self._step(take)

    def end_turn(self) -> Next:
        """A call that has no result by now counts as interrupted."""

        def end(runner: Runner) -> Next:
            return _next(runner, _started(runner).close_turn())

        return self._step(end)

    def finish(self, answer: str) -> Next:
        """The model has given its answer. For a host that does not call `replied`."""

        def end(runner: Runner) -> Next:
            session = _started(runner)
            session.close_turn()
            if not session.is_over:
                session.replied({"content": blocks_of(answer), "stop_reason": "end_turn"})
            return _next(runner)

        return self._step(end)


def _started(runner: Runner) -> Session:
    if not runner.session.state.run.id:
        raise RuntimeError("the chat has no run yet: call start first")
    return runner.session


def _running(runner: Runner) -> Session:
    if _started(runner).is_over:
        raise RuntimeError("the run has ended: call start with the next message")
    return runner.session


def _is_held_up(session: Session, call: Call) -> bool:
    """Whether a write must wait for another. One that has outlasted its timeout counts as interrupted."""
    other = session.state.write_in_the_way(call)
    if other and session.now() >= other.began_at + session.setup.policy_of(other.tool).timeout:
        session.cut_off(other)
        session.end_call(other)
        return False
    return other is not None


def _verdict(session: Session, call: Call) -> Verdict:
    if call.question:
        return Verdict("ask", question=call.question)
    if call.retry_in is not None:
        return Verdict("wait", seconds=call.retry_in)
    return Verdict("answer", result=copied(session.end_call(call)), stop=session.state.run.ending)


def _next(runner: Runner, notes: list[str] | None = None) -> Next:
    if runner.limiter.counts_requests:
        drive(runner.reserve_request())
    if runner.session.is_over:
        if runner.spent_before is None and not runner.session.unsaved:  # its letter is stored, and perhaps dealt with
            runner.conclude(runner.letter())
        return Next("stop", notes=notes or [], outcome=drive(runner.finish()))
    return Next("summarize" if runner.session.state.run.wants_summary else "continue", notes=notes or [])
