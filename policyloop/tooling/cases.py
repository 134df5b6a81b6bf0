"""Plays a test's case, one event or a scripted run, and says what came of it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from policyloop.checks.classify import classify
from policyloop.checks.content import Json, blocks_of, of_type, text_of
from policyloop.checks.fault import Fault, ToolError
from policyloop.core.breaker import Breakers
from policyloop.core.call import Call, Signature, Turn
from policyloop.core.decision import Decision
from policyloop.core.judge import Trace
from policyloop.loop.plain import result_content
from policyloop.policy import Policy
from policyloop.policy.variables import PastCall, Repeats, ToolFacts
from policyloop.tooling.rehearsal import Rehearsal

_FREE = {"": {"input_mtok": 0.0, "output_mtok": 0.0}}  # the price of the model of a file that names none


@dataclass
class Played:
    """`actual` has the keys that a case can expect; its `feedback` is all that the model was told."""

    actual: Json
    decisions: list[Decision]


def play(
    policy: Policy, case: Json, tools: Mapping[str, Signature] | None, model: str = "", trace: Trace | None = None
) -> Played:
    """Raises `PolicyError` if the policy counts dollars and the model has no price."""
    script, history = _Script(trace, Breakers()), map(_past, case.get("run", {}).get("history", ()))
    script.open(policy if model else replace(policy, prices=_FREE), case.get("context", {}), tools, model, history)
    return script.runtime.result(script.play(case))


class _Script(Rehearsal):
    async def play(self, case: Json) -> Played:
        self._calls: dict[str, Json] = {}
        self._ran: list[str] = []
        await self.session.require_price()
        played = await (self._event(case) if "on" in case else self._run(case["turns"]))
        played.actual["unevaluable"] = sorted(self.session.judge.unevaluable)
        return played

    async def attempt(self, call: Call, timeout: float) -> None:
        self._ran.append(call.tool.name)
        first = self._calls[call.id].get("first", ())
        attempt = first[call.attempt - 1] if call.attempt <= len(first) else self._calls[call.id]
        left, takes = self.referee.meter.time_left(), attempt.get("takes", 0)
        await self.runtime.sleep(min(takes, timeout))
        self.session.tick()
        if min(takes, timeout) == left:
            self.referee.time_is_up()
        if takes > timeout:
            self.referee.raised(call, classify(TimeoutError(f"The call gave no result in {timeout:.3g} seconds."), 0))
        elif "error" in attempt:
            self.referee.raised(call, _fault(attempt["error"]))
        else:
            self.referee.returned(call, result_content(attempt.get("result", "ok")))

    async def _run(self, turns: list[Json]) -> Played:
        script = (turn for turn in turns for _ in range(turn.get("times", 1)))
        while not self.session.done:
            await self._turn({} if self.session.wants_summary else next(script, {}))
            if pending := self.session.record.pending:
                answers = {call.id: self._calls[call.id].get("approve") for call in pending[1]}
                if None not in answers.values():
                    await self.approve({call_id: bool(answer) for call_id, answer in answers.items()})
        outcome = await self.session.record.finish()
        told = (each["content"] for each in outcome.messages if each["role"] == "user")
        actual = {
            "status": outcome.status,
            "rule": outcome.rule,
            "turns": outcome.turns,
            "decisions": [f"{each.action} {each.rule}" for each in outcome.decisions if each.action != "complete"],
            "ran": self._ran,
            "feedback": [text for content in told for text in _texts(content)],
            "dlq": outcome.state["target"],
        }
        return Played(actual, outcome.decisions)

    async def _turn(self, turn: Json) -> None:
        await self.runtime.sleep(turn.get("takes", 0))
        if "error" in turn:
            await self.session.request_failed(_fault(turn["error"]))
            return
        content = [self._use(call) for call in turn.get("calls", ())]
        reason = turn.get("stop_reason", "tool_use" if content else "end_turn")
        reply = {"content": content or blocks_of("Done."), "stop_reason": reason, "usage": turn.get("usage")}
        await self.session.step(reply)

    def _use(self, call: Json) -> Json:
        self._calls[call_id := f"call_{len(self._calls) + 1}"] = call
        return {"type": "tool_use", "id": call_id, "name": call["tool"], "input": call.get("input", {})}

    async def _event(self, case: Json) -> Played:
        self._suppose(case.get("run", {}))
        call = self._turn_event(case) if case["on"] == "turn" else self._call_event(case)
        judge = self.session.judge
        decisions = list(dict.fromkeys([*judge.decisions, *call.decisions]))
        last = next((each for each in reversed(decisions) if each.action != "skip"), None)
        actual = {
            "action": last.action if last else "continue",
            "rule": last.rule if last else "",
            "feedback": list(_texts([call.result()])) if call.settled or call.notes else [],
            "dlq": (await self.session.record.finish()).state["target"] if judge.ending else "",
        }
        return Played(actual, decisions)

    def _turn_event(self, case: Json) -> Call:
        call = Call(
            tool=ToolFacts(), policy=self.session.policy.tool(""), turn=0, given={}, status="ok"
        )  # for a hint to join
        self.referee.close_turn(Turn([call]), Repeats(**case.get("repeats", {})))
        return call

    def _call_event(self, case: Json) -> Call:
        referee = self.referee
        turn = referee.open_turn([self._use(case)])
        [call] = turn.calls
        referee.loops.prior_failures[call.fingerprint] = call.prior_failures = case.get("prior_failures", 0)
        if case["on"] == "tool_error" and call.status == "new":
            referee.meter.count_call(call.tool.name, "tool_calls" not in case.get("run", {}))
            call.attempt = case.get("attempt", 1)
            referee.raised(call, _fault(case["error"]))
            is_over = referee.retry(call) is None
        else:
            is_over = not referee.pause(turn, {}) and not referee.admit(turn.calls, turn)
        if is_over:
            referee.settle(turn.calls, turn)
        return call

    def _suppose(self, run: Json) -> None:
        """Put the run in the state that a case describes."""
        meter, memory = self.referee.meter, self.referee.memory
        state = {
            **meter.dump(),
            "turn": run.get("turn", 1),
            "turns_charged": run.get("turn", 1),
            "tool_calls": len(memory.history),
            "calls_by_tool": Counter(past.tool for past in memory.history),
            "seconds": run.get("elapsed", 0.0),
            "priced": [0, run.get("cost_usd", 0.0)],
        }
        meter.load(state | run)
        meter.facts.depth = run.get("depth", 0)


def _past(call: Json) -> PastCall:
    return PastCall(**{"input": {}, "ok": not call.get("outcome_unknown"), **call})


def _fault(error: Json) -> Fault:
    """An error as the engine would read it, had a tool raised it as a `ToolError`."""
    given = {"message": "A scripted error.", **error}
    name = given.pop("type", "ToolError")
    return replace(classify(ToolError(**given), 0), type=name)


def _texts(content: list[Json]) -> Iterator[str]:
    for result in of_type("tool_result", content):
        yield text_of(result["content"]).strip()
    yield from (block["text"] for block in of_type("text", content))
