"""One of the proxy's runs: calls that overlap, and stops that the host must be able to outlive."""

import asyncio
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from policyloop.checks.content import Json
from policyloop.checks.fingerprint import digest
from policyloop.core.call import Call, Turn
from policyloop.core.decision import Decision, PendingCall
from policyloop.loop.session import Session
from policyloop.loop.tools import Tool
from policyloop.policy import Rule
from policyloop.policy.variables import Effect, PastCall, Repeats
from policyloop.store import new_id

CALLS_IN_A_LETTER = 50
Answers = Mapping[str, tuple[str, bool]]


class NotACall(BaseException):
    """The server wants something of the host before it acts. The host gets `response`, and will call again."""

    def __init__(self, response: Json) -> None:
        self.response = response


class Stopped(Exception):
    """The call came while a stop holds."""


@dataclass
class _Stop:
    decision: Decision
    until: float
    is_loop: bool  # then it holds for the repeated call alone
    letter: str = ""

    def notice(self, now: float) -> str:
        why, seconds = f"({self.decision.rule}): {self.decision.reason}", math.ceil(self.until - now)
        text = (
            f"The policy has stopped this call {why} Other calls can be made. This one is held for"
            f" {seconds} seconds, or until another does something new."
            if self.is_loop
            else f"The policy has stopped the use of this server's tools {why} They can be called again in"
            f" {seconds} seconds. Tell the user what was done and what is left."
        )
        return f"{text} The record is {self.letter}." if self.letter else text


def reads(rule: Rule, *path: str) -> bool:
    """Whether a rule's condition reads a variable or a field, or something that holds it."""
    references = rule.when.references if rule.when else ()
    return any(all(ours == theirs for ours, theirs in zip(path, each.path, strict=False)) for each in references)


class Run:
    def __init__(self, session: Session, on_call: Callable[["Run", Call], None]) -> None:
        """`on_call` hears of each call as it ends, however it ends."""
        self.referee = session.referee
        self._session, self._on_call, self._now = session, on_call, session.runtime.clock.now
        self._open: dict[str, tuple[Json, Call]] = {}
        self._idle_at = math.inf
        self._stop: _Stop | None = None
        self._loops: dict[str, _Stop] = {}  # by fingerprint

    def equip(self, tools: Mapping[str, Tool]) -> None:
        session = self._session
        session.referee.gate.tools = {name: tool.signature for name, tool in tools.items()}
        session.executor.tools = {**session.executor.tools, **tools}  # a call may be under way on an old one
        session.toolbox.definitions[:] = [tool.definition for tool in tools.values()]

    def claim_of(self, call: Call) -> Effect | None:
        """What the server says of a tool, whether or not the policy trusts it."""
        return self._session.executor.tools[call.tool.name].claimed_effect

    def is_over(self) -> bool:
        return self._now() >= self._stop.until if self._stop else self._now() >= self._idle_at and not self._open

    async def call(self, use: Json, answers: Answers) -> Call | PendingCall:
        if stop := self._stop or self._loop_of(use):
            raise Stopped(f"The call was not run. {stop.notice(self._now())}")
        try:
            call = await self._turn(use, answers)
        finally:
            self._idle_at = self._now() + self._session.policy.mcp.idle_reset
        if isinstance(call, Call) and self.referee.judge.ending and not self._stop:
            stop = await self._halt(call)
            call.notes.append(stop.notice(self._now()))
        return call

    async def abandon(self) -> None:
        if self._open and not self._stop:
            self.referee.judge.decide("trip", "engine.cancelled", "The proxy was closed in mid-call.")
            await self._halt(None)

    async def _turn(self, use: Json, answers: Answers) -> Call | PendingCall:
        session, referee = self._session, self.referee
        (referee.tick if self._open else referee.skip_to)(self._now())  # between calls, the time is the user's
        referee.check_budget()
        referee.meter.count_turn()
        turn = referee.open_turn([use])
        (call,), history = turn.calls, referee.memory.history
        settled = len(history)
        # Calls under way are seen as those of one turn see each other.
        history += [PastCall(other.tool.name, other.input, False, False) for _, other in self._open.values()]
        try:
            if not session.judge.ending and (pending := referee.pause(turn, answers)):
                session.judge.ending = None  # one call waits for the person, not the run
                return pending[0]
            admitted = session.executor.admit([call], turn)
        finally:
            del history[settled:]
        self._open[call.id] = use, call
        try:
            await session.executor.attempt(admitted)
            if call.status == "ok" and call.novelty is None and self.claim_of(call) == "read":
                call.novelty = digest(call.content)  # a clock or a job's status that has moved on is no loop
            referee.settle([call], turn)
            referee.close_turn(turn)
        except NotACall:
            referee.withdraw(call, "engine.input_required", "the server asked the host for more")
            referee.settle([call], turn)
            history.pop()  # or a rule would take the next round for a second call
            raise
        except asyncio.CancelledError:
            referee.memory.remember(call)
            raise
        finally:
            del self._open[call.id]
            self._on_call(self, call)
            # Not through `add`, which would remember every id.
            session.messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [call.result()]}]
            del session.messages[1 : -2 * CALLS_IN_A_LETTER]
        return call

    def _loop_of(self, use: Json) -> _Stop | None:
        if not self._loops:
            return None
        now, is_counted = self._now(), self.referee.loops.is_counted
        self._loops = {key: stop for key, stop in self._loops.items() if now < stop.until and is_counted(key)}
        return self._loops.get(self.referee.gate.read(use).fingerprint)

    def _is_loop(self, ending: Decision) -> bool:
        """Whether the stop is owed to the call's being a repeat, so that the run is sound without that call."""
        judge = self.referee.judge
        rule = next((rule for rule in judge.policy.rules if rule.id == ending.rule), None)
        if rule and reads(rule, "repeats"):
            return not judge.first_match([rule], {**judge.run, "repeats": Repeats(0, 0)})
        return rule is not None and reads(rule, "call", "prior_failures")

    async def _halt(self, call: Call | None) -> _Stop:
        judge = self.referee.judge
        assert judge.ending
        stop = _Stop(judge.ending, self._now() + judge.policy.mcp.idle_reset, self._is_loop(judge.ending))
        if call and stop.is_loop:
            judge.ending = None
            if (earlier := self._loops.setdefault(call.fingerprint, stop)) is not stop:  # it was under way already
                return earlier
        else:
            self._stop = stop
        stop.letter = await self._store(stop.decision)
        return stop

    async def _store(self, ending: Decision) -> str:
        """Nobody is handed an outcome here, so every stop is a letter. Calls under way are in it as interrupted."""
        record = self._session.record
        record.turn = Turn([call for _, call in self._open.values()])
        letter = record.letter(replace(ending, dlq=ending.dlq or "default"))
        letter["id"] = letter["first_id"] = new_id()  # a run that outlives a loop may have several
        if self._open:  # before their results
            letter["messages"].insert(-1, {"role": "assistant", "content": [use for use, _ in self._open.values()]})
        is_kept, _ = await self._session.runtime.blocking(lambda: record.keeper.keep(letter))
        return letter["id"] if is_kept else ""
