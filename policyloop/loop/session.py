"""One run, from its first reply to its outcome. It makes no model request: whoever drives it hands it each reply."""

import math
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from policyloop.checks.attachments import tally_of
from policyloop.checks.content import Json, error_result, of_type, text_of
from policyloop.checks.fault import Fault
from policyloop.checks.scrub import Scrubber, secret_values
from policyloop.core import mending, transcript
from policyloop.core.breaker import Breakers
from policyloop.core.budget import Meter
from policyloop.core.call import Turn
from policyloop.core.decision import Action
from policyloop.core.memory import Memory
from policyloop.core.referee import Referee
from policyloop.core.usage import Charge
from policyloop.loop.attempts import PARENT, Executor
from policyloop.loop.events import Herald, Listener, Replied, StreamReset, Watch
from policyloop.loop.plain import plain
from policyloop.loop.prices import Prices
from policyloop.loop.record import Record
from policyloop.loop.runtime import Clock, Runtime
from policyloop.loop.tools import Toolbox
from policyloop.loop.workers import Slots
from policyloop.policy import Policy, PolicyError
from policyloop.policy.variables import ErrorFacts
from policyloop.store import Letter, Store

_MAX_REFUSAL_CHARS = 2000
_GOES_ON = ("tool_use", "pause_turn", "compaction")
_ENDS: dict[str, tuple[Action, str]] = {
    "end_turn": ("complete", "The model finished."),
    "stop_sequence": ("complete", "The model reached a stop sequence."),
    "max_tokens": ("truncate", "The reply was cut off at max_tokens."),
    "model_context_window_exceeded": ("truncate", "The conversation has filled the model's context window."),
    "refusal": ("trip", "The model declined to go on."),
}


@dataclass
class Shared:
    """What an engine's runs have in common."""

    store: Store
    clock: Clock
    breakers: Breakers = field(default_factory=Breakers)
    slots: dict[str, Slots] = field(default_factory=dict)
    telemetry: "Callable[[Session], Watch] | None" = None


@dataclass
class Host:
    """What the caller brings to a run."""

    tools: Iterable[Any] = ()
    request: Json = field(default_factory=dict)  # keywords for the Messages API
    context: Mapping[str, Any] | None = None
    deps: Any = None
    on_event: Listener | None = None
    provider: str = "anthropic"  # whose prices hold


class Session:
    def __init__(
        self,
        shared: Shared,
        policy: Policy,
        runtime: Runtime,
        host: Host,
        messages: list[Json],
        earlier: Letter | None = None,
        *,
        resumes: bool = False,
    ) -> None:
        """`earlier` lends its memory of calls. A run that `resumes` it takes over its id and its spend too."""
        self.policy, self.runtime, self.request = policy, runtime, host.request
        self.toolbox = Toolbox(host.tools, policy)
        self.prices = Prices(
            policy.prices, host.provider, str(self.request.get("model", "")), self.request.get("inference_geo") or ""
        )
        self.has_begun = False  # until then there is nothing to store
        self.wants_summary = False  # the next reply is the forced summary
        self.has_acted = False  # until then, an error from the API is a mistake of set-up
        self.amend: Callable[[Turn], None] | None = None  # a replay's word on a turn, before anything is decided
        self.last_request: Json | None = None  # before its mends. None if the requests are not ours to mend
        self._failed_requests = self._mends_in_a_row = 0

        run_id = earlier["run_id"] if earlier and resumes else f"run_{secrets.token_hex(10)}"
        memory = Memory.load(earlier["run"]) if earlier else Memory(run_id)
        if (parent := PARENT.get()) and not parent.is_over:
            meter = Meter(policy, self.prices, parent.referee.meter, parent.time_left())
            memory.join(parent.referee.memory)
        else:
            meter = Meter(policy, self.prices, None, math.inf)
        if earlier and resumes:
            meter.load(earlier["run"])
        scrubber = cache(lambda: Scrubber(secret_values(os.environ), policy.redact))  # most runs never need one
        self.referee = referee = Referee(
            policy,
            run_id=run_id,
            context=policy.check_context(_plain_context(host.context)),
            meter=meter,
            memory=memory,
            tools=self.toolbox.signatures,
            breakers=shared.breakers,
            scrub=lambda text: scrubber().text(text),
            now=runtime.clock.now(),
        )
        self.judge = referee.judge
        self.herald = Herald(host.on_event, runtime, run_id, scrubber)
        self.judge.listener = self.herald.decided
        self.messages = transcript.opened(messages, lambda name: referee.gate.policy_of(name).effect)
        self.call_ids, self._tally = transcript.call_ids(self.messages), tally_of(self.messages)
        self.mends: list[Json] = []
        if earlier:
            self.mends = mending.carried_over(earlier["run"].get("mends", []), earlier["messages"], self.messages)
        for use in transcript.doubtful_writes(self.messages):
            memory.doubt(use["name"], referee.gate.read(use).input)
        self.record = Record(
            referee,
            self.messages,
            self.mends,
            self.request,
            self.toolbox.definitions,
            shared.store,
            self.herald,
            runtime,
        )
        self.executor = Executor(
            referee, runtime, self.herald, self.toolbox.runnable, shared.slots, host.deps, self.record.before_write
        )
        if shared.telemetry:
            self.herald.watch = shared.telemetry(self)

    @property
    def done(self) -> bool:
        return self.judge.ending is not None and not self.wants_summary

    def tick(self) -> None:
        self.referee.tick(self.runtime.clock.now())

    def add(self, role: str, content: list[Json]) -> None:
        if not content:
            return
        self.messages.append({"role": role, "content": content})
        if role == "assistant":
            self.call_ids |= transcript.call_ids(self.messages[-1:])
        else:
            self._tally = self._tally.plus(content)

    def mend(self, status: int, text: str) -> bool:
        """Whether a refused request has been mended, so that it is worth making again."""
        if self.last_request is None or self._mends_in_a_row >= self.policy.model.max_mends:
            return False
        self.tick()
        mend = (
            None if self.referee.meter.overdrawn() else mending.next_mend(status, text, self.last_request, self.mends)
        )
        if mend is None:
            return False
        self.mends.append(mend)
        self._mends_in_a_row += 1
        error = ErrorFacts("invalid_input", message=self.judge.clean(text, _MAX_REFUSAL_CHARS))
        self.judge.decide("retry", "model.mend", mending.reason(mend), attempt=self._mends_in_a_row, error=error)
        return True

    async def require_price(self) -> None:
        """A run that counts dollars does not start on a model with no price."""
        if not self.referee.meter.needs_prices:
            return
        try:
            if self.prices.are_loaded():
                self.prices(Charge(""))
            else:
                await self.runtime.blocking(lambda: self.prices(Charge("")))
        except LookupError as error:
            advice = f'add [prices."{self.request.get("model")}"] with input_mtok and output_mtok'
            raise PolicyError(f"the policy counts dollars, and {error}: {advice}") from None

    async def prepare(self) -> bool:
        """Whether there is to be another request. Call it before each."""
        if not self.done:
            await self.record.before_request()
        await self.herald.flush()
        self.tick()
        return not self.done

    async def abandon(self, error: BaseException) -> None:
        """Store a run that an exception is about to leave."""
        if self.has_begun:
            await self.record.abandon(error)
        elif self.record.keeper.hold:
            await self.runtime.blocking(self.record.keeper.undo)

    async def step(self, reply: Json) -> None:
        """Take the model's reply, and run the calls that it asks for."""
        self.tick()
        self.referee.meter.charge(reply)
        reason, calls = reply.get("stop_reason"), of_type("tool_use", transcript.served(reply["content"]))
        if mending.is_worth_asking_again(reply) and self.mend(400, mending.WINDOW_FULL):
            if self.request.get("stream") and of_type("text", reply["content"]):
                self.herald.emit(StreamReset())
            return
        if reason in (None, "schema_enforcement_failed") or (reason == "tool_use" and not calls):
            message = f"The reply is unusable, with stop reason {reason}." if reason else "The reply broke off."
            await self.request_failed(Fault("unavailable", code=reason or "", message=message, transient=True))
            return
        self._failed_requests, self._mends_in_a_row, self.has_acted = 0, 0, True
        if self.record.keeper.superseded:
            await self.runtime.blocking(self.record.keeper.supersede)
        self.referee.log(
            reply=reason,
            context_tokens=self.referee.meter.facts.context_tokens,
            message=len(self.messages),
            history=len(self.referee.memory.history),
            summary=self.wants_summary,
        )
        is_cut = reason not in (*_GOES_ON, "end_turn", "stop_sequence")
        content = transcript.acceptable(reply["content"], self.call_ids, cut_off=is_cut)
        text = text_of(reply["content"], "")
        if self.wants_summary:
            self.wants_summary = False
            if text.strip() and not calls and reason in ("end_turn", "stop_sequence", "max_tokens"):
                self.add("assistant", content)
                self.record.text = text
            else:
                if text and self.request.get("stream"):
                    self.herald.emit(StreamReset())
                self.judge.decide("skip", "model.summary_failed", "The model wrote no summary, so one is made here.")
            return
        self.referee.meter.count_turn()
        if self.herald.listener or self.herald.watch:
            self.herald.emit(Replied(self.referee.meter.facts.turn, text, reason))
        if container := (reply.get("container") or {}).get("id"):
            given = self.request.get("container")
            self.request["container"] = {**given, "id": container} if isinstance(given, dict) else container
        if calls and reason in ("tool_use", "max_tokens"):
            await self.answer(content, cut_off=is_cut)
        else:
            self._pass(content, reason, text)

    async def answer(
        self, content: list[Json], *, cut_off: bool = False, answers: Mapping[str, tuple[str, bool]] | None = None
    ) -> None:
        """Run a reply's calls, unless one needs a person."""
        turn = self.referee.open_turn(of_type("tool_use", content), cut_off)
        if self.amend:
            self.amend(turn)
        if pending := self.referee.pause(turn, answers or {}):
            self.record.pending = content, pending
            return
        self.has_acted = True
        self.add("assistant", content)
        self.record.turn = turn
        for batch in turn.batches():
            await self.executor.run(batch, turn)
        self.close(turn)

    def close(self, turn: Turn) -> None:
        content = transcript.answers(self.messages, self.referee.close_turn(turn), self._tally)
        self.record.turn = None
        ending = self.judge.ending
        if ending and ending.action == "summarize" and self.referee.meter.affords_summary(self.referee.unsent_tokens):
            instruction = self.judge.render(self.policy.hints["summary"], self.judge.run)
            instructed = transcript.instructed(self.messages, content, instruction) if instruction else None
            self.wants_summary = self.record.told_to_stop = instructed is not None
            content = instructed or content
        self.add("user", content)

    async def request_failed(self, fault: Fault) -> None:
        """Wait before the request is made again, or end the run."""
        self.tick()
        self._failed_requests += 1
        wait = self.referee.request_failed(fault, self._failed_requests)
        if wait is None:
            self.wants_summary = False
        else:
            await self.herald.flush()
            await self.runtime.sleep(wait)

    def _pass(self, content: list[Json], reason: str, text: str) -> None:
        """Take a reply on which no tool runs."""
        self.add("assistant", content)
        why = f"The call was not run, because the reply stopped with {reason}."
        results = [error_result(use["id"], why) for use in of_type("tool_use", content)]
        self.add("user", transcript.answers(self.messages, results, self._tally))
        if reason in _GOES_ON:
            self.close(Turn([]))
        else:
            action, sentence = _ENDS.get(
                reason, ("trip", f"The model stopped for a reason that is not known: {reason}.")
            )
            self.record.text = text
            self.judge.decide(action, f"model.{reason}", sentence)


def _plain_context(context: Mapping[str, Any] | None) -> Any:
    try:
        return context and plain(context)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"context is stored with the run, so it must be JSON; pass objects as deps=: {error}"
        ) from None
