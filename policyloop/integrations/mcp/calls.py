"""Takes a host's calls through one session, which lasts as long as the proxy does.

Each call is a turn. The core says when a run has lapsed and which stops hold. This keeps writes in order, follows edits
of the policy, and puts what was decided into words.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from typing import NamedTuple

from policyloop.checks.content import Json
from policyloop.checks.fingerprint import digest
from policyloop.engine import Engine
from policyloop.integrations.mcp.approvals import Answer
from policyloop.integrations.mcp.catalog import Known
from policyloop.integrations.mcp.exchange import Exchange, NotACall
from policyloop.integrations.mcp.unhonoured import unhonoured
from policyloop.integrations.mcp.upstream import new_id
from policyloop.loop.runner import Host, Runner
from policyloop.loop.runtime import AsyncRuntime
from policyloop.policy import PolicyError
from policyloop.session import Call, Decision, PendingCall, Stop, new_state


class Ended(NamedTuple):
    call: Call
    is_withheld: bool
    notice: str  # of a stop that holds for the call


class Calls:
    def __init__(self, engine: Engine, host: Host, server: list[str], warn: Callable[[str], None]) -> None:
        """A proxy that is started again with the same `server` and context finds this one's claims in the store."""
        self._engine = engine
        self._warn = warn
        self._seen = engine.policy, engine.reload_error
        state = new_state(chat_id=f"mcp_{digest(server, dict(host.context or {}))[:24]}")
        runtime = AsyncRuntime(engine.shared.clock)
        self._runner = Runner(engine.shared, self._seen[0], runtime, host, state, is_leased=False)
        self.session = self._runner.session
        self.reporter = self._runner.reporter
        self._queues: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._tools: Mapping[str, Known] = {}
        self._letters: dict[Stop, str] = {}  # of the stops that hold
        self._is_closed = False
        self._report_policy()

    def now(self) -> float:
        self.session.catch_up()
        return self.session.now()

    def offer(self, tools: Mapping[str, Known]) -> None:
        self._tools = tools
        self.session.setup.tools = {name: tool.signature for name, tool in tools.items()}

    def take_edit(self) -> bool:
        """Returns whether the policy has changed."""
        before, refused = self._seen
        self._seen = policy, error = self._engine.policy, self._engine.reload_error
        if policy is not before:
            try:
                self._runner.change_policy(policy)
            except PolicyError as mismatch:  # with the context, which was given at the start
                error = mismatch
            else:
                self._report_policy()
                return True
        if error and error is not refused:
            revision = self.session.policy.revision
            self._warn(f"the policy's edit is refused, and revision {revision} stays in force: {error}")
        return False

    async def call(self, exchange: Exchange, answer: Answer | None) -> Ended | PendingCall:
        """The call as it has ended, or the question that a person must answer first."""
        async with AsyncExitStack() as stack:
            for name in self._queues_for(exchange.name):
                await stack.enter_async_context(self._queues[name])
            await self._hear_findings(exchange.name)
            self._begin_run_if_due()
            call = self.session.add_call(new_id(), exchange.name, exchange.input)
            if answer:
                self.session.answered(call.id, **answer._asdict())
            await self._attempt(call, exchange)
            if call.question:
                self.session.drop(call)  # so that it holds up nothing. It is brought again with the answer
                return call.question
            self.session.end_call(call)
            is_withheld = any(decision.action == "withhold" for decision in call.decisions)
            self.session.end_turn(call)
            return Ended(call, is_withheld, await self._report(call))

    async def end_claims(self) -> None:
        """Call it once the host has its answer. If the process dies before that, the write must stay in doubt."""
        if self._runner.journal.has_claims_to_end:
            await self._runner.save()
        elif self._runner.limiter.is_owed:
            await self._runner.runtime.blocking(self._runner.limiter.pay)

    async def close(self) -> None:
        """A host that leaves in mid-call leaves a letter. Cancel the calls first, with no wait in between."""
        self._is_closed = True
        session = self.session
        if session.state.calls:
            was_stopped = session.is_over
            session.interrupt("engine.cancelled", "The proxy was closed in mid-call.")
            if not was_stopped:  # or else the calls are in that stop's letter
                await self._store(session.state.run.ending)
        self._runner.journal.try_again()
        await self.end_claims()

    def _report_policy(self) -> None:
        for warning in unhonoured(self.session.policy):
            self._warn(warning)

    def _queues_for(self, name: str) -> list[str]:
        """A write waits to see how its tool's last one ended. For other tools it waits only if a rule could tell."""
        if name not in self._tools or self.session.setup.policy_of(name).effect == "read":
            return []
        return ["*", name] if self.session.policy.reads_history else [name]

    async def _hear_findings(self, tool: str) -> None:
        """A person may have settled an unknown write, through its letter."""
        if any(past.claim and past.tool == tool for past in self.session.state.memory.unknown_writes):
            for finding in await self._runner.findings():
                self.session.record(finding)

    def _begin_run_if_due(self) -> None:
        session = self.session
        session.catch_up()
        if session.has_lapsed():
            session.start([], self._runner.context, scope="calls", claims_writes=True)
            session.ready()
            self._runner.journal.try_again()

    async def _attempt(self, call: Call, exchange: Exchange) -> None:
        try:
            if self.session.admit(call):
                await self._runner.executor.run_call(call, exchange)
        except NotACall:
            self.session.defer(call)
            self.session.drop(call, "engine.input_required", "The server asked the host for more before it would act.")
            raise
        except BaseException:
            self.session.drop(call)
            if not self._is_closed:
                await self._report(call)
            raise

    async def _report(self, call: Call) -> str:
        """Store a letter about a new stop or an unknown write. Returns what the host is to hear of a stop."""
        stop = self.session.stop_for(call)
        is_for_all = self.session.is_over
        letter = ""
        if stop and stop not in self._letters:
            holding = self.session.state.run.stops.values()
            self._letters = {each: self._letters[each] for each in holding if each in self._letters}
            self._letters[stop] = ""  # a call that is refused meanwhile stores no second one
            letter = await self._store(stop.decision)
            self._letters[stop] = letter
        elif call.is_unknown and call.claim and not stop:
            letter = await self._store(None)
        if call.is_unknown and self.session.setup.policy_of(call.tool).on_unknown == "refuse":
            way_out = f" Once you know, say so with `policyloop dlq settle {letter}`." if letter else ""
            self._warn(
                f"{call.tool} may have taken effect, so the same call is refused for a time.{way_out}"
                f' If the tool only reads, set tools.{call.tool}.effect = "read" in the policy.'
            )
        if stop is None:
            return ""
        letter = letter or self._letters.get(stop, "")
        notice = _notice(stop, self.session.now(), is_for_all)
        return f"{notice} The record is {letter}." if letter else notice

    async def _store(self, stop: Decision | None) -> str:
        tools = [tool for tool in self._tools.values() if tool.signature.is_offered]
        definitions: list[Json] = [tool.definition for tool in tools if self.session.policy.tool(tool.name).allow]
        self.session.configure({}, None, definitions, {})
        return await self._runner.store_copy(stop)


def _notice(stop: Stop, now: float, is_for_all: bool) -> str:
    why = f"({stop.decision.rule}): {stop.decision.reason}"
    seconds = math.ceil(round(stop.until - now, 3))
    if is_for_all:
        return (
            f"The policy has stopped the use of this server's tools {why} They can be called again in"
            f" {seconds} seconds. Tell the user what was done and what is left."
        )
    return (
        f"The policy has stopped this call {why} Other calls can be made. This one is held for"
        f" {seconds} seconds, or until another does something new."
    )
