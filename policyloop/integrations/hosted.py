"""A run whose loop belongs to a framework, which brings each call to us on its own, on any thread, or never.

The framework keeps the history and the pauses, so a run is opened from that history, as `wire` writes it.
"""

import threading
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from policyloop.checks.content import Json, of_type, text_of
from policyloop.core import transcript
from policyloop.core.call import MAY_HAVE_LANDED, Call, Signature, Turn
from policyloop.core.decision import PendingCall
from policyloop.integrations import wire
from policyloop.integrations.seat import ABSENT, ADMITTED, ARRIVED, LEFT, Seat
from policyloop.loop.attempts import is_control_flow
from policyloop.loop.guard import is_mistake
from policyloop.loop.keeper import Keeper
from policyloop.loop.outcome import Outcome
from policyloop.loop.plain import plain, plain_messages
from policyloop.loop.runtime import Runtime
from policyloop.loop.session import Host, Session, Shared
from policyloop.loop.tools import Tool
from policyloop.policy import Policy
from policyloop.policy.variables import ErrorFacts
from policyloop.store import Letter

# Given the policy's question, if any, and whether the call is behind one that waits: a person's answer, if there is
# one. It raises the framework's own exception to wait.
Permit = Callable[[PendingCall | None, bool], bool | None]


class _Job(Tool):
    """The framework's way to run one call. Its input has been checked by now."""

    def __init__(self, name: str, fn: Callable[[Json], Any], is_async: bool) -> None:
        self.name, self.fn, self.is_async, self.wants_context = name, fn, is_async, False

    def invoke(self, input: Json, context: object) -> Any:
        return self.fn(input)


class _Keeper(Keeper):
    def keep(self, letter: Letter | None) -> tuple[bool, str | None]:
        """A pause is the framework's to resume. Were it in our store too, its calls could run twice."""
        return super().keep(_marked(letter) if letter and letter["target"] else None)

    def checkpoint(self, letter: Letter) -> None:
        super().checkpoint(_marked(letter))


def _marked(letter: Letter) -> Letter:
    """The framework may go on from its own history unseen, so no redrive takes the letter unasked."""
    letter["run"]["hosted"] = True
    return letter


class Hosted(Session):
    def __init__(
        self, shared: Shared, policy: Policy, runtime: Runtime, host: Host, history: list[Json], *, in_turn: bool
    ) -> None:
        """If the run opens `in_turn`, the calls of the history's last reply are under way."""
        history = plain_messages(history)
        replies = [index for index, message in enumerate(history) if message["role"] == "assistant"]
        split = replies[-1] if in_turn and replies else len(history)
        tools, host.tools = host.tools, ()
        super().__init__(shared, policy, runtime, host, [wire.sent(each) for each in history[:split]])
        self.record.keeper = _Keeper(shared.store, policy, self.herald.warn)
        self._lock = threading.RLock()
        self._seats: dict[str, Seat] = {}  # by the framework's ids; the conversation renames one that is repeated
        self._ids: list[str] = []
        self._last_words: Json | None = None
        self._is_abandoned = self._is_out = self._is_cut = False
        self.questions: dict[str, PendingCall] = {}
        self.is_leaving = False  # a call has handed over to another graph
        self.offer(tools)
        self._recall(history, split)
        if history[split:]:
            self.has_acted = True
            reply = history[split]
            self._ids = [use["id"] for use in of_type("tool_use", reply["content"])]
            self._open(transcript.acceptable(reply["content"], self.call_ids), reply["stop_reason"] == "max_tokens")
            self._adopt(history[split:])

    def offer(self, tools: Iterable[Tool]) -> None:
        """Make tools known. Frameworks may add more at any step."""
        for tool in tools:
            if self.toolbox.runnable.get(tool.name) is not tool:
                self.toolbox.runnable[tool.name] = tool
                self.toolbox.signatures[tool.name] = tool.signature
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
            instruction = [self.messages[-1]["content"][-1]["text"]] if self.wants_summary else []
            addition = next(reversed(self._seats)), "\n\n".join([*turn.calls[-1].notes[known:], *instruction])
        for message in news if self.has_acted else ():
            if said := wire.said(message):
                self.add("user", plain(said))
        self._seats = {}
        if not await self.prepare():
            await self.record.finish()
        return addition

    async def replied(self, reply: Json) -> None:
        """A reply without calls ends the run only once the framework agrees: it may send the model back to work."""
        self._ids = [use["id"] for use in of_type("tool_use", reply["content"])]
        if self._ids or self.wants_summary:
            await self.step(reply)
        else:
            self._last_words, self.has_acted = reply, True

    async def answer(self, content: list[Json], *, cut_off: bool = False, answers: Any = None) -> None:
        self._open(content, cut_off)

    def read(self, use: Json) -> Call:
        """The call as it is now: since the reply, a person or another hook may have edited it."""
        if (seat := self._seats.get(use["id"])) is None:
            return self.referee.gate.read(wire.own(use))
        call = seat.call
        if (call.status, call.attempt, call.tool.name, call.given) == ("new", 0, use["name"], use["input"]):
            return call
        return self.referee.gate.read({**wire.own(use), "id": call.id}, self._is_cut)

    async def call(self, use: Json, job: Callable[[Json], Any], permit: Permit, due: Collection[str] = ()) -> Call:
        """Run `job` as the policy allows, after the earlier calls that have come or are `due` to."""
        if not self.has_begun:
            await self._begin()
        if self.is_in_doubt(use["id"]):  # someone is trying it again, and must not wipe out what is known of it
            return self._seats[use["id"]].call
        with self._lock:
            seat, turn, earlier = self._seat(use)
        call = seat.call
        try:
            expected = [other for id, other in self._seats.items() if id in due] if earlier else []
            is_behind = await seat.follow(earlier, expected, self.runtime)
            with self._lock:
                is_admitted = self._admit(use["id"], call, turn, earlier, permit, is_behind)
                seat.reach(ADMITTED)
            if is_admitted:
                tool = _Job(call.tool.name, job, self.runtime.is_async)
                await replace(self.executor, tools={tool.name: tool}).attempt([call])
            for other in earlier:
                if other.stage != ABSENT:
                    await other.reached(LEFT, self.runtime)
            self._settle(call, turn)
            await self.herald.flush()
            return call
        except Exception as error:
            if is_control_flow(error):
                seat.is_waiting = True
                self.referee.meter.count_call(call.tool.name, -(call.status == "running"))
                call.status = "new"
            raise
        finally:
            seat.reach(LEFT)

    def unsettled(self, call_id: str) -> Call | None:
        seat = self._seats.get(call_id)
        return seat.call if seat and not seat.call.settled else None

    def is_settled(self, call_id: str) -> bool:
        return call_id in self._seats and self._seats[call_id].call.settled

    def is_last_out(self, due: Collection[str]) -> bool:
        """True once, when all the calls that are due have left."""
        with self._lock:
            was_out = self._is_out or self._is_abandoned
            self._is_out = all(seat.stage == LEFT for id, seat in self._seats.items() if id in due)
            return self._is_out and not was_out

    def is_in_doubt(self, call_id: str) -> bool:
        return call_id in self._seats and self._seats[call_id].call.unknown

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
        if is_mistake(self, error):
            self.has_begun = False
        if is_first:
            if self._last_words:
                self.add("assistant", self._last_words["content"])
            await super().abandon(error)

    async def _begin(self) -> None:
        await self.require_price()
        self.has_begun = True

    def _recall(self, history: list[Json], split: int) -> None:
        """Remember the chat's calls, and charge the run for what it spent before a pause."""
        meter, known = self.referee.meter, history[: split + 1]
        prompt = max((index for index, each in enumerate(known) if wire.said(each)), default=0)
        for message in known[prompt:]:
            if message["role"] == "assistant":
                meter.charge(message)
                meter.count_turn()
        earlier = sum(len(of_type("tool_use", each["content"])) for each in known[:prompt])
        for index, (use, result) in enumerate(wire.answered(self.messages)):
            self._take(self.referee.gate.read(use), result, is_charged=index >= earlier)

    def _adopt(self, news: list[Json]) -> None:
        """Take the results of the calls that the framework answered without us."""
        for result in (result for message in news for result in of_type("tool_result", message["content"])):
            turn, seat = self.record.turn, self._seats.get(result["tool_use_id"])
            if turn and seat and not seat.call.settled:
                self._take(seat.call, plain(result), is_charged=True)
                self.referee.loops.note(seat.call)
                self.questions.pop(result["tool_use_id"], None)
                turn.write_unknown |= seat.call.unknown
                seat.is_waiting = False
                seat.reach(LEFT)

    def _take(self, call: Call, result: Json, *, is_charged: bool) -> None:
        call.status, call.content, call.error, call.notes, call.settled = "ok", result["content"], None, [], True
        if result.get("is_error"):
            text = text_of(call.content) or "The call failed."
            call.status, call.error = "skipped", ErrorFacts(message=text, outcome_unknown=MAY_HAVE_LANDED in text)
        if is_charged and not (call.error and "The call was not run" in call.error.message):
            self.referee.meter.count_call(call.tool.name)
        self.referee.memory.remember(call)

    def _open(self, content: list[Json], cut_off: bool) -> None:
        self.add("assistant", content)
        self.record.turn = turn = self.referee.open_turn(of_type("tool_use", content), cut_off)
        self._seats, self._is_cut = dict(zip(self._ids, map(Seat, turn.calls), strict=True)), cut_off

    def _seat(self, use: Json) -> tuple[Seat, Turn, list[Seat]]:
        """The call's seat, its turn, and the seats before it."""
        turn, seat, call = self.record.turn, self._seats.get(use["id"]), self.read(use)
        if turn is None or seat is None:  # made by another tool, such as one that runs the model's code
            return Seat(call), Turn([call]), []
        if call is not seat.call:
            turn.calls[:] = [call if each is seat.call else each for each in turn.calls]
        seat.call, seat.is_waiting = call, False
        self.questions.pop(use["id"], None)  # it may be here again, now that a person has answered
        seat.reach(ARRIVED)
        seats = list(self._seats.values())
        return seat, turn, seats[: seats.index(seat)]

    def _admit(self, id: str, call: Call, turn: Turn, earlier: list[Seat], permit: Permit, is_behind: bool) -> bool:
        history = self.referee.memory.history
        start = len(history)
        history += [other.call.past() for other in earlier if not other.call.settled]
        try:
            if not self.judge.ending and not (turn.write_unknown and call.tool.effect != "read"):
                self.tick()
                for question in self.referee.gate.questions(Turn([call])):
                    self.questions[id] = replace(question, id=id)
                if (approved := permit(self.questions.get(id), is_behind)) is not None:
                    turn.answers[call.id] = approved
                self.questions.pop(id, None)
            return bool(self.executor.admit([call], turn))
        finally:
            del history[start:]

    def _settle(self, call: Call, turn: Turn) -> None:
        with self._lock:
            if call.attempt and call.error and call.error.kind == "unknown_tool":  # only the framework knew
                self.referee.meter.count_call(call.tool.name, -1)
            self.referee.settle([call], turn)
            if turn is not self.record.turn:
                self.judge.decisions += call.decisions
