"""A run whose loop belongs to a framework, which brings each call to us on its own, on any thread, or never.

The framework keeps the history and the pauses. So a run is opened from that history, in Messages API form, in which
an assistant message also has its `model` and `usage`. Results are told apart from prompts by their blocks.
"""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from policyloop.core.call import MAY_HAVE_LANDED, Call, Json, Signature, Turn, text_of
from policyloop.core.classify import classify
from policyloop.core.conversation import blocks_of, of_type
from policyloop.core.decision import PendingCall
from policyloop.dlq import Letter
from policyloop.loop.attempts import is_control_flow
from policyloop.loop.keeper import Keeper
from policyloop.loop.outcome import Outcome
from policyloop.loop.plain import plain, plain_messages
from policyloop.loop.runtime import Runtime
from policyloop.loop.session import Host, Session, Shared
from policyloop.loop.tools import Tool
from policyloop.loop.workers import Ended
from policyloop.policy import Policy
from policyloop.policy.variables import ErrorFacts

# Given the policy's question, if any, and whether the call is behind one that waits: a person's answer, if there is
# one. It raises the framework's own exception to wait.
Permit = Callable[[PendingCall | None, bool], bool | None]

ABSENT_SECONDS = 2.0  # a call that is this much later than the next one was answered by another middleware


_ABSENT, _ARRIVED, _ADMITTED, _LEFT = range(4)


class _Seat:
    """A call's progress, on which the later calls of its turn wait."""

    def __init__(self, index: int) -> None:
        self.index, self.stage = index, _ABSENT
        self.is_waiting = False  # for a person, or for whatever else the framework paused it for
        self._watchers: list[Future[Ended]] = []

    def reach(self, stage: int) -> None:
        self.stage = stage
        with suppress(IndexError):
            while watcher := self._watchers.pop():
                watcher.set_result((None, None))

    async def reached(self, stage: int, runtime: Runtime, timeout: float = math.inf) -> None:
        while self.stage < stage:
            watcher: Future[Ended] = Future()
            watcher.set_running_or_notify_cancel()
            self._watchers.append(watcher)
            if self.stage < stage and not await runtime.wait(watcher, timeout):
                return


class _Job(Tool):
    """The framework's way to run one call. Its input has been checked by now."""

    def __init__(self, name: str, fn: Callable[[Json], Any], is_async: bool) -> None:
        self.name, self.fn, self.is_async, self.wants_context = name, fn, is_async, False

    def invoke(self, input: Json, context: object) -> Any:
        return self.fn(input)


class _Keeper(Keeper):
    def keep(self, letter: Letter | None) -> tuple[bool, str | None]:
        """A pause is the framework's to resume. Were it in our store too, its calls could run twice."""
        return super().keep(letter if letter and letter["target"] else None)


class Hosted(Session):
    def __init__(
        self, shared: Shared, policy: Policy, runtime: Runtime, host: Host, history: list[Json], *, in_turn: bool
    ) -> None:
        """If the run opens `in_turn`, the calls of the history's last reply are under way."""
        history = plain_messages(history)
        replies = [index for index, message in enumerate(history) if message["role"] == "assistant"]
        split = replies[-1] if in_turn and replies else len(history)
        tools, host.tools = host.tools, ()
        super().__init__(shared, policy, runtime, host, [_sent(each) for each in history[:split]])
        self.record.keeper = _Keeper(shared.store, policy, self.herald.warn)
        self._lock = threading.RLock()
        self._seats: dict[str, _Seat] = {}
        self.questions: dict[str, PendingCall] = {}
        self._last_words: Json | None = None
        self._is_abandoned = self._is_out = self._is_cut = False
        self._ids: list[str] = []  # as the framework knows the calls; the conversation renames one that is repeated
        self.is_leaving = False
        self.offer(tools)
        self._recall(history, split)
        if history[split:]:
            self.has_acted = True
            self._open(history[split]["content"], cut_off=history[split]["stop_reason"] == "max_tokens")
            self._adopt(history[split:])

    def offer(self, tools: Iterable[Tool]) -> None:
        """Make tools known. Frameworks may add more at any step."""
        for tool in tools:
            if self.toolbox.runnable.get(tool.name) is not tool:
                self.toolbox.runnable[tool.name] = tool
                self.toolbox.signatures[tool.name] = Signature(tool.schema, tool.defaults)
        self.toolbox.definitions[:] = [each.definition for each in self.toolbox.runnable.values()]

    def allow(self, name: str) -> None:
        """Let a tool that has no known schema be called with any input."""
        self.toolbox.signatures.setdefault(name, Signature())

    async def before_request(self, news: list[Json]) -> tuple[str, str]:
        """Take the messages since the last reply. Returns a call's id, and what is to be added to its result."""
        addition = "", ""
        if not self.has_begun:
            await self._begin()
            self.referee.check_budget()
        if reply := self._last_words:  # the framework did not take it as the end
            self._last_words = None
            await self.step({**reply, "stop_reason": "pause_turn"})
            self.wants_summary = False  # there is no result to carry the instruction
        elif turn := self.record.turn:
            self.tick()
            self._adopt(news)
            known = len(turn.calls[-1].notes)
            self.close(turn)
            instruction = [self.conversation.messages[-1]["content"][-1]["text"]] if self.wants_summary else []
            addition = next(reversed(self._seats)), "\n\n".join([*turn.calls[-1].notes[known:], *instruction])
        for message in news if self.has_acted else ():
            said = [block for block in blocks_of(message["content"]) if block["type"] != "tool_result"]
            self.conversation.add("user", said and plain(said))
        self._seats = {}
        if not await self.prepare():
            await self.record.finish()
        return addition

    async def replied(self, reply: Json) -> None:
        """A reply without calls ends the run only once the framework agrees: it may send the model back to work."""
        reply, has_calls = plain(reply), bool(of_type("tool_use", reply["content"]))
        if reply["stop_reason"] in (None, "tool_use", "end_turn", "stop_sequence", "pause_turn"):
            reply["stop_reason"] = "tool_use" if has_calls else "end_turn"  # as the framework will take it
        if has_calls or self.wants_summary:
            self._ids = [use["id"] for use in of_type("tool_use", reply["content"])]
            await self.step(reply)
        else:
            self._last_words, self.has_acted = reply, True

    async def answer(self, content: list[Json], *, cut_off: bool = False, answers: Any = None) -> None:
        self._open(content, cut_off, self._ids)

    def read(self, use: Json) -> Call:
        """The call as it is now: since the reply, a person or another hook may have edited it."""
        turn, seat = self.record.turn, self._seats.get(use["id"])
        if turn is None or seat is None:
            return self.referee.gate.read(plain(use))
        call = turn.calls[seat.index]
        if (call.status, call.attempt, call.tool.name, call.given) == ("new", 0, use["name"], use["input"]):
            return call
        return self.referee.gate.read({**plain(use), "id": call.id}, self._is_cut)

    async def call(self, use: Json, job: Callable[[Json], Any], permit: Permit, due: Collection[str] = ()) -> Call:
        """Run `job` as the policy allows, after the earlier calls that have come or are `due` to."""
        if not self.has_begun:
            await self._begin()
        with self._lock:
            seat, turn, call, earlier = self._seat(use)
        try:
            is_behind = await self._wait(call, turn, earlier, due)
            with self._lock:
                is_admitted = self._admit(call, turn, earlier, permit, is_behind)
                seat.reach(_ADMITTED)
            if is_admitted:
                tool = _Job(call.tool.name, job, self.runtime.is_async)
                await replace(self.executor, tools={tool.name: tool}).attempt([call])
            for other in earlier.values():
                if other.stage != _ABSENT:
                    await other.reached(_LEFT, self.runtime)
            with self._lock:
                if call.attempt and call.error and call.error.kind == "unknown_tool":  # only the framework knew
                    self.referee.meter.count_call(call.tool.name, -1)
                self.referee.settle([call], turn)
                if turn is not self.record.turn:
                    self.judge.decisions += call.decisions
            await self.herald.flush()
            return call
        except Exception as error:
            if is_control_flow(error):
                seat.is_waiting = True
                self.referee.meter.count_call(call.tool.name, -(call.status == "running"))
                call.status = "new"
            raise
        finally:
            seat.reach(_LEFT)

    def is_last_out(self, due: Collection[str]) -> bool:
        """True once, when all the calls that are due have left."""
        with self._lock:
            was_out = self._is_out or self._is_abandoned
            self._is_out = all(seat.stage == _LEFT for id, seat in self._seats.items() if id in due)
            return self._is_out and not was_out

    def is_in_doubt(self, call_id: str) -> bool:
        return any(call.id == call_id and call.unknown for call in (self.record.turn or Turn([])).calls)

    @property
    def is_waiting(self) -> bool:
        return any(seat.is_waiting for seat in self._seats.values())

    async def end(self, news: list[Json], *, paused: bool = False) -> Outcome:
        """The framework has ended the run, or paused it."""
        turn, self.wants_summary = self.record.turn, False
        self.tick()
        if reply := self._last_words:
            self._last_words = None
            await self.step(reply)
        elif paused:
            questions = list(self.questions.values())
            self.record.pending = ([], questions) if questions and not self.done else None
            for question in questions:
                self.judge.decide("ask", question.rule, question.reason, tool=question.tool, call_id=question.id)
            if not self.done:
                self.judge.decide("ask", "engine.deferred", "The framework has paused the run.")
        elif not self.done:
            self.judge.decide("complete", "engine.finished", "The framework ended the run.")
        if turn and not paused:
            self._adopt(news)
            self.close(turn)
            self.wants_summary = False
        return await self.record.finish()

    async def abandon(self, error: BaseException) -> None:
        with self._lock:  # every call under way hears of a cancellation
            is_first, self._is_abandoned = not self._is_abandoned, True
        if not self.has_acted and isinstance(error, Exception) and not classify(error, time.time()).transient:
            self.has_begun = False  # a mistake of set-up
        if is_first:
            if self._last_words:
                self.conversation.add("assistant", self._last_words["content"])
            await super().abandon(error)

    async def _begin(self) -> None:
        await self.require_price()
        self.has_begun = True

    def _recall(self, history: list[Json], split: int) -> None:
        """Remember the chat's calls, and charge the run for what it spent before a pause."""
        meter, results = self.referee.meter, _results(self.conversation.messages)
        prompt = max((index for index, each in enumerate(history[: split + 1]) if _is_prompt(each)), default=-1)
        for index, message in enumerate(history[: split + 1]):
            if index > prompt and message["role"] == "assistant":
                meter.charge(message)
                meter.count_turn()
            for use in of_type("tool_use", message["content"]) if index < split else ():
                call = self.referee.gate.read(use)
                self._take(call, results[use["id"]], is_charged=index > prompt)

    def _adopt(self, news: list[Json]) -> None:
        """Take the results of the calls that the framework answered without us."""
        turn, results = self.record.turn, _results(news)
        for id, seat in self._seats.items():
            if turn and id in results and not (call := turn.calls[seat.index]).settled:
                self._take(call, plain(results[id]), is_charged=True)
                self.referee.loops.note(call)
                self.questions.pop(id, None)
                turn.write_unknown |= call.unknown
                seat.is_waiting = False
                seat.reach(_LEFT)

    def _take(self, call: Call, result: Json, *, is_charged: bool) -> None:
        call.status, call.content, call.error, call.notes, call.settled = "ok", result["content"], None, [], True
        if result.get("is_error"):
            text = text_of(call.content) or "The call failed."
            call.status, call.error = "skipped", ErrorFacts(message=text, outcome_unknown=MAY_HAVE_LANDED in text)
        if is_charged and not (call.error and "The call was not run" in call.error.message):
            self.referee.meter.count_call(call.tool.name)
        self.referee.memory.remember(call)

    def _open(self, content: list[Json], cut_off: bool, ids: list[str] | None = None) -> None:
        uses = of_type("tool_use", content)
        self.conversation.add("assistant", content)
        self.record.turn, self._is_cut = self.referee.open_turn(uses, cut_off), cut_off
        self._seats = {id: _Seat(index) for index, id in enumerate(ids or [use["id"] for use in uses])}

    def _seat(self, use: Json) -> tuple[_Seat, Turn, Call, dict[str, _Seat]]:
        turn, seat, call = self.record.turn, self._seats.get(use["id"]), self.read(use)
        if turn is None or seat is None:  # made by another tool, such as one that runs the model's code
            return _Seat(0), Turn([call]), call, {}
        turn.calls[seat.index], seat.is_waiting = call, False
        self.questions.pop(call.id, None)  # it may be here again, now that a person has answered
        seat.reach(_ARRIVED)
        return seat, turn, call, {id: other for id, other in self._seats.items() if other.index < seat.index}

    async def _wait(self, call: Call, turn: Turn, earlier: dict[str, _Seat], due: Collection[str]) -> bool:
        """Reads that follow one another run together. Returns whether the call is behind one that waits."""
        is_behind, is_together = False, call.tool.effect == "read"
        for id, other in reversed(earlier.items()):
            if id in due:
                await other.reached(_ARRIVED, self.runtime, ABSENT_SECONDS)
            is_together = is_together and turn.calls[other.index].tool.effect == "read"
            if other.stage != _ABSENT:
                await other.reached(_ADMITTED if is_together else _LEFT, self.runtime)
            is_behind |= other.is_waiting and not is_together
        return is_behind

    def _admit(self, call: Call, turn: Turn, earlier: dict[str, _Seat], permit: Permit, is_behind: bool) -> bool:
        self.tick()
        history = self.referee.memory.history
        start, beside = len(history), (turn.calls[other.index] for other in earlier.values())
        history += [other.past() for other in beside if not other.settled]
        try:
            if not self.judge.ending and not (turn.write_unknown and call.tool.effect != "read"):
                question = next(iter(self.referee.gate.questions(Turn([call]))), None)
                self.questions.update({call.id: question} if question else {})
                if (approved := permit(question, is_behind)) is not None:
                    turn.answers[call.id] = approved
                self.questions.pop(call.id, None)
            return bool(self.referee.admit([call], turn))
        finally:
            del history[start:]


def _sent(message: Json) -> Json:
    return {"role": message["role"], "content": message["content"]}


def _results(messages: list[Json]) -> dict[str, Json]:
    return {result["tool_use_id"]: result for each in messages for result in of_type("tool_result", each["content"])}


def _is_prompt(message: Json) -> bool:
    return message["role"] == "user" and not of_type("tool_result", message["content"])
