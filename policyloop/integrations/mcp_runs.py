"""What a run is for the proxy, which sees calls and nothing else.

Each call is a turn. A run begins with a call, and ends after `[mcp] idle_reset` without one, or when the policy stops
it. A stop holds for that same time, however often the host calls meanwhile. Only the memory of writes outlives a run.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from policyloop.core.call import Call, Json, Signature, Turn
from policyloop.core.decision import PendingCall
from policyloop.engine import Engine
from policyloop.loop.events import Listener
from policyloop.loop.runtime import AsyncRuntime
from policyloop.loop.session import Host, Session
from policyloop.loop.tools import Tool
from policyloop.policy import Policy
from policyloop.policy.variables import PastCall

REMEMBERED_CALLS = 1000
CALLS_IN_A_LETTER = 50
WRITES_KEPT_SECONDS = 24 * 3600
_OPENING = {"role": "user", "content": "(The latest tool calls of an MCP host. The proxy sees no other messages.)"}


class NotACall(BaseException):
    """The server wants something of the host before it acts. The host gets `response`, and will call again."""

    def __init__(self, response: Json) -> None:
        self.response = response


class Stopped(Exception):
    """The call came while a stop holds."""


def unhonoured(policy: Policy) -> Iterator[str]:
    """The settings that have no effect in the proxy."""
    for name in ("max_total_tokens", "max_cost_usd"):
        if getattr(policy.budget, name) is not None:
            yield f"budget.{name} has no effect: the proxy sees no tokens"
    for rule in policy.rules:
        if rule.when and any(name in rule.when.source for name in ("total_tokens", "context_tokens", "cost_usd")):
            yield f"the rule {rule.id} reads tokens or dollars, which are always 0 in the proxy"
    if policy.recovery.checkpoints:
        yield "recovery.checkpoints has no effect: the proxy has no conversation to save"
    for pattern, settings in policy.patterns.items():
        for name, why in (("strict", "the host makes the requests"), ("idempotency_key", "MCP has no place for one")):
            if name in settings and settings[name].value:
                yield f"tools.{pattern}.{name} has no effect: {why}"


def _for_proxy(policy: Policy) -> Policy:
    """The default limits are sized for one task, and a host's session lasts all day."""
    lifted: Json = dict.fromkeys({"max_turns", "max_duration"} - policy.own_budget)
    budget = replace(policy.budget, max_total_tokens=None, max_cost_usd=None, **lifted)
    return replace(policy, budget=budget, recovery=replace(policy.recovery, checkpoints=False), uses_cost=False)


class Run:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.open: dict[str, tuple[Json, Call]] = {}
        self.ends_at = math.inf  # unless a call is open
        self.is_stopped = False

    async def call(self, use: Json, answers: Mapping[str, tuple[str, bool]]) -> Call | PendingCall:
        session, referee = self.session, self.session.referee
        session.tick()
        referee.check_budget()
        referee.meter.count_turn()
        turn = referee.open_turn([use])
        (call,), history = turn.calls, referee.memory.history
        settled = len(history)
        # Calls under way are seen as those of one turn see each other.
        history += [PastCall(other.tool.name, other.input, False, False) for _, other in self.open.values()]
        try:
            if not session.judge.ending and (pending := referee.pause(turn, answers)):
                session.judge.ending = None  # one call waits for the person, not the run
                return pending[0]
            admitted = session.executor.admit([call], turn)
        finally:
            del history[settled:]
        self.open[call.id] = use, call
        try:
            await session.executor.attempt(admitted)
            referee.settle([call], turn)
            referee.close_turn(turn)
        except NotACall:
            referee.withdraw(call, "engine.input_required", "the server asked the host for more")
            referee.settle([call], turn)
            referee.memory.history.pop()  # or a rule would take the next round for a second call
            raise
        except asyncio.CancelledError:
            referee.memory.remember(call)
            raise
        finally:
            del self.open[call.id]
            session.conversation.add("assistant", [use])
            session.conversation.add("user", [call.result()])
            del session.conversation.messages[1 : -2 * CALLS_IN_A_LETTER]
        return call

    async def finish(self) -> None:
        """Store the letter of a run that has its ending. Calls under way are in it as interrupted, and go on."""
        session, judge = self.session, self.session.judge
        assert judge.ending
        if judge.ending.action != "complete":  # nobody is handed an outcome here, so every stop is a letter
            judge.ending = replace(judge.ending, dlq=judge.ending.dlq or "default")
        session.conversation.add("assistant", [use for use, _ in self.open.values()])
        session.record.turn = Turn([call for _, call in self.open.values()])
        await session.record.finish()


class Runs:
    def __init__(self, engine: Engine, context: Mapping[str, Any] | None, on_event: Listener | None) -> None:
        self._engine, self._host = engine, Host(context=context, on_event=on_event)
        self._now: Callable[[], float] = engine.shared.clock.now
        self._policy = _for_proxy(engine.policy)
        self._policy.check_context(context)
        self._tools: Mapping[str, Tool] = {}
        self._signatures: dict[str, Signature] = {}
        self._unknown_writes: list[Json] = []
        self._writes: deque[tuple[float, PastCall]] = deque(maxlen=REMEMBERED_CALLS)
        self._writing = asyncio.Lock()  # as in a turn, only reads overlap: each write sees how the last one ended
        self._run: Run | None = None

    def offer(self, tools: Mapping[str, Tool]) -> None:
        self._tools = tools
        self._signatures = {name: tool.signature for name, tool in tools.items()}
        if self._run:
            self._equip(self._run.session)

    async def call(self, use: Json, answers: Mapping[str, tuple[str, bool]]) -> Call | PendingCall:
        """The settled call, or the question that a person must answer first."""
        tool = self._tools.get(use["name"])
        claimed = tool.effect if tool and self._policy.mcp.trust_annotations else None
        async with nullcontext() if self._policy.tool(use["name"], claimed).effect == "read" else self._writing:
            run = self._current()
            try:
                result = await run.call(use, answers)
                if (
                    isinstance(result, Call)
                    and result.tool.effect != "read"
                    and (result.status == "ok" or result.unknown)
                ):
                    self._writes.append((self._now() + WRITES_KEPT_SECONDS, result.past()))
            finally:
                has_stopped_now = await self._tidy(run)
        if has_stopped_now and isinstance(result, Call):
            result.notes.append(self._notice(run))
        return result

    async def close(self) -> None:
        """A host that leaves in mid-call leaves a letter."""
        if (run := self._run) and not run.is_stopped:
            run.is_stopped = True
            if run.open:
                run.session.judge.decide("trip", "engine.cancelled", "The proxy was closed in mid-call.")
                await run.finish()

    def _current(self) -> Run:
        run = self._run
        if run is None or (self._now() >= run.ends_at and (run.is_stopped or not run.open)):
            session = Session(
                self._engine.shared, self._policy, AsyncRuntime(self._engine.shared.clock), self._host, [_OPENING]
            )
            session.referee.memory.unknown_writes = self._unknown_writes
            # So that "refund an order once" holds across a coffee break, and no rule holds for ever.
            session.referee.memory.history += [past for expiry, past in self._writes if self._now() < expiry]
            self._equip(session)
            run = self._run = Run(session)
        if run.is_stopped:
            raise Stopped(f"The call was not run. {self._notice(run)}")
        return run

    def _equip(self, session: Session) -> None:
        session.referee.gate.tools = self._signatures
        session.executor.tools = {**session.executor.tools, **self._tools}  # a call may be under way on an old one
        session.toolbox.definitions[:] = [tool.definition for tool in self._tools.values()]

    async def _tidy(self, run: Run) -> bool:
        if run.is_stopped:
            return False
        referee = run.session.referee
        run.ends_at = self._now() + self._policy.mcp.idle_reset
        if referee.meter.facts.turn % 100 == 1:
            referee.forget(REMEMBERED_CALLS)
        if referee.judge.ending:
            run.is_stopped = True
            await run.finish()
        return run.is_stopped

    def _notice(self, run: Run) -> str:
        ending, outcome = run.session.judge.ending, run.session.record.outcome
        why = f" ({ending.rule}): {ending.reason}" if ending else "."
        letter = f" The record is {outcome.dead_letter_id}." if outcome and outcome.dead_letter_id else ""
        return (
            f"The policy has stopped the use of this server's tools{why} They can be called again in"
            f" {math.ceil(run.ends_at - self._now())} seconds. Tell the user what was done and what is left.{letter}"
        )
