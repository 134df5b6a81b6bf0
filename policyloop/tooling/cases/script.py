"""Plays a scripted chat: the model's replies, what comes of each attempt, and how long each takes."""

import heapq
import math

from policyloop.checks.classify import classify
from policyloop.checks.content import Json, blocks_of
from policyloop.session import ENDINGS, Call, Decision, events
from policyloop.tooling.cases.quotas import CaseQuotas
from policyloop.tooling.cases.values import fault_of, outcome_of, prompted, texts_in, use_of
from policyloop.tooling.offline import OfflineSession

_TICK = 1e-6  # the core rounds a run's time to this


class Script:
    def __init__(self, session: OfflineSession, quotas: CaseQuotas, context: Json) -> None:
        self._quotas = quotas
        self._session = session
        self._context = context
        self._scripted: dict[str, Json] = {}  # by call id
        self._ran: list[Call] = []  # once for each attempt

    def play(self, turns: list[Json]) -> tuple[Json, list[Decision], list[Decision]]:
        """What the case can expect of it, the decisions of all its runs, and those of shadow rules."""
        state = self._session.state
        decisions: list[Decision] = []
        shadowed: list[Decision] = []
        for number, own in enumerate(_by_run(turns), 1):
            self._play_run(f"run_{number}", own)
            decisions += state.decisions
            shadowed += state.run.shadow_decisions
        assert state.run.ending
        prompts = set(state.prompts)
        told = [each for index, each in enumerate(state.messages) if each["role"] == "user" and index not in prompts]
        actual = {
            "status": ENDINGS[state.run.ending.action],
            "rule": state.run.ending.rule,
            "turns": state.run.turn,
            "ran": [call.tool for call in self._ran],
            "inputs": [call.given for call in self._ran],
            "feedback": [text for message in told for text in texts_in(message["content"])],
        }
        return actual, decisions, shadowed

    def _play_run(self, run_id: str, turns: list[Json]) -> None:
        session, state = self._session, self._session.state
        # The run's id seeds the waits between attempts, so it is the same each time.
        messages = prompted(turns[0].get("prompt"))
        session.record(
            events.RunStarted(session.now(), run_id, run_id.replace("run", "dl"), self._context, messages=messages)
        )
        session.record(events.Supposed(session.now()))
        session.ready()
        replies = (turn for turn in turns for _ in range(turn.get("times", 1)))
        while not session.is_over or (state.reply and not state.questions):
            if state.reply:
                self._run_turn()
            else:
                self._quotas.before_request()
                if not session.is_over:
                    self._request({} if state.run.wants_summary else next(replies, {}))
            self._answer_questions()

    def _run_turn(self) -> None:
        for batch in self._session.state.batches():
            self._run_batch(batch)
            if batch[0].question:  # a quota has paused the run
                return
        self._session.end_turn()

    def _request(self, turn: Json) -> None:
        session = self._session
        session.clock.sleep(turn.get("takes", 0))
        if "error" in turn:
            session.clock.sleep(session.request_failed(fault_of(turn["error"], session)))
            return
        calls = turn.get("calls", ())
        content = [block for call in calls for block in self._blocks(call)]
        content += blocks_of(turn.get("answer", "" if calls else "Done."))
        if any(not call.get("server") for call in calls):
            reason = "tool_use"
        else:
            reason = "pause_turn" if calls and "answer" not in turn else "end_turn"
        reply = {"content": content, "stop_reason": turn.get("stop_reason", reason), "usage": turn.get("usage")}
        session.clock.sleep(session.replied(reply))

    def _blocks(self, call: Json) -> list[Json]:
        call_id = f"call_{len(self._scripted) + 1}"
        self._scripted[call_id] = call
        use = use_of(call_id, call)
        if not call.get("server"):
            return [use]
        result = {"type": f"{call['tool']}_tool_result", "tool_use_id": call_id, "is_error": "error" in call}
        return [{**use, "type": "server_tool_use"}, {**result, "content": call.get("error", call.get("result", "ok"))}]

    def _answer_questions(self) -> None:
        session = self._session
        while questions := session.state.questions:
            scripted = [self._scripted.get(question.id, {}) for question in questions]
            if any("approve" not in each for each in scripted):
                return
            asked_at = session.now()
            session.clock.sleep(max(each.get("answered_after", 0) for each in scripted))
            session.resume(self._context, {})
            for question, each in zip(questions, scripted, strict=True):
                given_at = asked_at + each.get("answered_after", 0)
                session.answered(question.id, each["approve"], question.digest, given_at=given_at)
            session.ready()

    def _run_batch(self, batch: list[Call]) -> None:
        """Attempts are made in the order in which they fall due. Each has its own times, so they overlap."""
        session, clock = self._session, self._session.clock
        began = ended = clock.at
        due = [(began, index) for index, call in enumerate(batch) if session.admit(call)]
        slots: dict[str, list[float]] = {}  # by tool: when each of its slots is free
        while due:
            at, index = heapq.heappop(due)
            call = batch[index]
            limit = session.setup.policy_of(call.tool).max_concurrency or len(batch)
            free_at = slots.setdefault(call.tool, [began] * min(limit, len(batch)))
            clock.at = max(at, free_at[0])
            self._attempt(call)
            heapq.heapreplace(free_at, clock.at)
            ended = max(ended, clock.at)
            if call.retry_in is not None:
                heapq.heappush(due, (clock.at + call.retry_in, index))
        clock.at = ended
        for call in batch:
            if not call.question:
                session.end_call(call)

    def _attempt(self, call: Call) -> None:
        session, scripted = self._session, self._scripted[call.id]
        if not self._quotas.begin_attempt(call):
            return
        self._ran.append(call)
        first = scripted.get("first", ())
        attempt = first[call.attempt - 1] if call.attempt <= len(first) else scripted
        policy, takes = session.setup.policy_of(call.tool), attempt.get("takes", 0)
        timeout = min(math.inf if policy.inline else policy.timeout, session.time_left() + _TICK)
        session.clock.sleep(min(takes, timeout))
        if takes > timeout:
            session.after_attempt(call, classify(TimeoutError(f"The call gave no result in {timeout:.3g} seconds."), 0))
        else:
            session.after_attempt(call, outcome_of(attempt, session, call))


def _by_run(turns: list[Json]) -> list[list[Json]]:
    runs: list[list[Json]] = []
    for turn in turns:
        if "prompt" in turn or not runs:
            runs.append([])
        runs[-1].append(turn)
    return runs
