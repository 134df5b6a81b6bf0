"""What a run is for the proxy, which sees calls and nothing else.

Each call is a turn. A run begins with a call, and ends after `[mcp] idle_reset` without one, or when the policy is
edited. A stop holds for that same time, however often the host calls meanwhile. Only writes are remembered for longer.
"""

import asyncio
import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from policyloop.checks.content import Json
from policyloop.checks.scrub import Scrubber, secret_values
from policyloop.core.call import Call
from policyloop.core.decision import PendingCall
from policyloop.engine import Engine
from policyloop.integrations.mcp_run import Answers, Run, reads
from policyloop.loop.events import Listener
from policyloop.loop.runtime import AsyncRuntime
from policyloop.loop.session import Host, Session
from policyloop.loop.tools import Tool
from policyloop.policy import Policy, PolicyError
from policyloop.policy.variables import PastCall

REMEMBERED_CALLS = 1000
WRITES_KEPT_SECONDS = 24 * 3600
_OPENING = {"role": "user", "content": "(The latest tool calls of an MCP host. The proxy sees no other messages.)"}


def unhonoured(policy: Policy) -> Iterator[str]:
    """The settings that have no effect in the proxy, or another than elsewhere."""
    if "max_turns" in policy.own_budget:
        yield f"budget.max_turns counts calls here: after {policy.budget.max_turns}, the host must wait for a new run"
    for name in ("max_total_tokens", "max_cost_usd"):
        if getattr(policy.budget, name) is not None:
            yield f"budget.{name} has no effect: the proxy sees no tokens"
    for rule in policy.rules:
        if any(reads(rule, "run", name) for name in ("total_tokens", "context_tokens", "cost_usd")):
            yield f"the rule {rule.id} reads tokens or dollars, which are always 0 in the proxy"
    if policy.recovery.checkpoints:
        yield "recovery.checkpoints has no effect: the proxy has no conversation to save"
    for pattern, settings in policy.patterns.items():
        for name, why in (("strict", "the host makes the requests"), ("idempotency_key", "MCP has no place for one")):
            if name in settings and settings[name].value:
                yield f"tools.{pattern}.{name} has no effect: {why}"


class Runs:
    def __init__(
        self,
        engine: Engine,
        context: Mapping[str, Any] | None,
        on_event: Listener | None,
        warn: Callable[[str], None],
        secrets: Iterable[str],
    ) -> None:
        self._engine, self._host, self._warn = engine, Host(context=context, on_event=on_event), warn
        self._secrets = tuple(map(re.escape, secrets))
        self._now = engine.shared.clock.now
        self._tools: Mapping[str, Tool] = {}
        self._writes: deque[tuple[float, PastCall]] = deque(maxlen=REMEMBERED_CALLS)  # each with its expiry
        self._unknown_writes: deque[tuple[float, Json]] = deque(maxlen=REMEMBERED_CALLS)
        self._queues: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._run: Run | None = None
        self._busy: list[Run] = []  # once for each call under way, which may outlast its run
        self._seen = engine.policy, engine.reload_error
        self._attach(self._seen[0])

    def offer(self, tools: Mapping[str, Tool]) -> None:
        self._tools = tools
        if self._run:
            self._run.equip(tools)

    async def call(self, use: Json, answers: Answers) -> Call | PendingCall:
        """The settled call, or the question that a person must answer first."""
        self._take_edits()
        async with AsyncExitStack() as stack:
            for name in self._queues_for(use["name"]):
                await stack.enter_async_context(self._queues[name])
            run, now = self._current(), self._now()
            run.referee.memory.unknown_writes[:] = [write for expiry, write in self._unknown_writes if now < expiry]
            if run.referee.meter.facts.turn % 100 == 0:
                run.referee.forget(REMEMBERED_CALLS)
            self._busy.append(run)
            stack.callback(self._busy.remove, run)
            return await run.call(use, answers)

    async def close(self) -> None:
        """A host that leaves in mid-call leaves a letter."""
        self._warn = lambda text: None  # what it would say of later calls no longer holds
        for run in set(self._busy):
            await run.abandon()

    def _attach(self, policy: Policy) -> None:
        policy.check_context(self._host.context)
        for warning in unhonoured(policy):
            self._warn(warning)
        # The built-in limits are sized for one task, and a host's session lasts all day.
        lifted: Json = dict.fromkeys({"max_turns", "max_duration"} - policy.own_budget)
        self._policy = replace(
            policy,
            budget=replace(policy.budget, max_total_tokens=None, max_cost_usd=None, **lifted),
            recovery=replace(policy.recovery, checkpoints=False),
            redact=policy.redact + self._secrets,
            uses_cost=False,
        )
        self.scrubber = Scrubber(secret_values(os.environ), self._policy.redact)
        self._reads_history = any(reads(rule, "run", "history") for rule in policy.rules)
        self._run = None

    def _take_edits(self) -> None:
        before, refused = self._seen
        self._seen = policy, error = self._engine.policy, self._engine.reload_error
        try:
            if policy is not before:
                self._attach(policy)
        except PolicyError as mismatch:  # with the context, which was given at the start
            error = mismatch
        if error and error is not refused:
            self._warn(f"the policy's edit is refused, and revision {self._policy.revision} stays in force: {error}")

    def _queues_for(self, name: str) -> list[str]:
        """A write waits to see how its tool's last one ended. For other tools it waits only if a rule could tell."""
        if not (tool := self._tools.get(name)):
            return []
        if self._policy.tool(name, claimed=tool.claimed_effect).effect == "read":
            return []
        return ["*", name] if self._reads_history else [name]

    def _current(self) -> Run:
        if self._run is None or self._run.is_over():
            shared, now = self._engine.shared, self._now()
            session = Session(shared, self._policy, AsyncRuntime(shared.clock), self._host, [_OPENING])
            # So that "refund an order once" holds across a coffee break, and no rule holds for ever.
            session.referee.memory.history += [past for expiry, past in self._writes if now < expiry]
            self._run = Run(session, self._remember)
            self._run.equip(self._tools)
        return self._run

    def _remember(self, run: Run, call: Call) -> None:
        if call.tool.effect == "read" or not (call.status == "ok" or call.unknown):
            return
        name, now = call.tool.name, self._now()
        self._writes.append((now + WRITES_KEPT_SECONDS, call.past()))
        if self._run and self._run is not run:
            self._run.referee.memory.history.append(call.past())
        if call.unknown:
            # The server's word that a repeat is harmless is too weak for a retry, and enough to shorten a refusal.
            seconds = self._policy.mcp.idle_reset if run.claim_of(call) else WRITES_KEPT_SECONDS
            self._unknown_writes.append((now + seconds, {"tool": name, "input": call.input}))
            if call.policy.on_unknown == "refuse":
                self._warn(
                    f"{name} may have taken effect, so the same call is refused for {seconds:,.0f} seconds."
                    f' If the tool only reads, set tools.{name}.effect = "read" in the policy.'
                )
