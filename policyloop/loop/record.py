"""A run as it would be told if it ended now: as a checkpoint, as a letter, and as an outcome."""

import time
from asyncio import CancelledError
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from policyloop.checks.attachments import Tally
from policyloop.checks.content import Json, blocks_of, capped, text_of
from policyloop.core import transcript
from policyloop.core.call import Call, Scrub, Turn
from policyloop.core.decision import ENDINGS, Decision, PendingCall
from policyloop.core.referee import Referee
from policyloop.loop.events import Finished, Herald
from policyloop.loop.keeper import Keeper
from policyloop.loop.outcome import Outcome, Usage
from policyloop.loop.runtime import Runtime, SyncRuntime
from policyloop.store import PROCESS_DIED, VERSION, LeaseLost, Letter, Store, StoreError, new_id

# Settings of the client and the connection, which can hold credentials.
_NOT_STORED = {"system", "timeout", "extra_headers", "extra_query", "extra_body", "workspace_id", "user_profile_id"}
_NOT_STORED |= {"fallback_credit_token"}
_LAST_WORDS_SECONDS = 5.0  # for each event that an async listener has yet to hear, once the run is cancelled


class Record:
    def __init__(
        self,
        referee: Referee,
        messages: list[Json],
        mends: list[Json],
        request: Json,
        tools: list[Json],
        store: Store,
        herald: Herald,
        runtime: Runtime,
    ) -> None:
        self.text: str | None = None
        self.turn: Turn | None = None  # the one whose calls are under way
        self.pending: tuple[list[Json], list[PendingCall]] | None = None
        self.told_to_stop = False
        self.source: Letter | None = None  # what the run resumes
        self.outcome: Outcome | None = None
        self.keeper = Keeper(store, referee.policy, herald.warn)
        self._referee, self._request, self._tools = referee, request, tools
        self._messages, self._mends = messages, mends
        self._herald, self._runtime = herald, runtime
        self._id = new_id()  # of the checkpoint and the letter alike, so that only one of them can ever be resumed
        self._is_announced = False
        self._first_message = len(messages)

    async def before_request(self) -> None:
        if self.keeper.saves_each_turn and not self.told_to_stop:
            try:
                await self._checkpoint()
            except LeaseLost as error:
                self._referee.judge.decide("trip", "engine.lease_lost", f"The run cannot go on here: {error}.")
            except StoreError as error:
                self._herald.warn(f"a checkpoint failed: {error}")

    async def before_write(self, call: Call) -> None:
        """A resumed run always saves first: if it died here, what it resumed would be resumed again."""
        if self.keeper.saves_each_turn or self.source:
            try:
                await self._checkpoint(call)
            except StoreError as error:
                rule = "engine.lease_lost" if isinstance(error, LeaseLost) else "engine.checkpoint_failed"
                self._referee.judge.decide("trip", rule, f"The run could not be saved before a write: {error}.", call)
                self._referee.withdraw(call, rule, "the run could not be saved first")

    async def finish(self) -> Outcome:
        """Store the run if it is to be stored, and announce its outcome. A second call does nothing more."""
        try:
            if self.outcome is None:
                await self._keep()
        finally:
            if self.outcome and not self._is_announced:
                self._is_announced = True
                self._herald.emit(Finished(self.outcome))
                await self._herald.flush()
        assert self.outcome is not None
        return self.outcome

    async def _keep(self) -> None:
        ending = self._referee.judge.ending
        assert ending is not None
        letter = self.letter(ending)
        is_stored = bool(letter["target"]) or ending.action == "ask"

        def keep() -> None:  # all in one job, so that a cancellation cannot come between the two
            taken, problem = self.keeper.keep(letter if is_stored else None)
            self.conclude(letter, letter["id"] if taken and letter["target"] else None, problem)

        if is_stored or self.keeper.hold:
            await self._runtime.blocking(keep)
        else:
            keep()

    async def abandon(self, error: BaseException) -> None:
        """Store a run that an exception is about to leave."""
        self._referee.meter.is_abandoned = True
        self._herald.patience = _LAST_WORDS_SECONDS
        if isinstance(error, GeneratorExit):  # the coroutine is being closed, and may await nothing
            self._runtime, self._herald.listener = SyncRuntime(self._runtime.clock), None
        if self.outcome is None:
            self._referee.tick(self._runtime.clock.now())
            self.pending = None
            for call in self._open_calls():
                if call.unknown:  # a parent must hear of it too
                    self._referee.memory.doubt(call.tool.name, call.input)
            rule = "engine.interrupted" if isinstance(error, Exception) else "engine.cancelled"
            self._referee.judge.decide("trip", rule, f"The run was ended by {type(error).__name__}.")
        with suppress(CancelledError):  # a second one; the first is on its way out
            await self._runtime.to_the_end(self.finish())
        if self.outcome and self.outcome.dead_letter_id:
            error.add_note(f"policyloop stored the run as {self.outcome.dead_letter_id}")

    def conclude(self, letter: Letter, dead_letter_id: str | None, problem: str | None) -> None:
        ending, meter = self._referee.judge.ending, self._referee.meter
        assert ending is not None
        status = ENDINGS[ending.action]
        text = self._local_summary(ending, letter) if status == "summarized" and self.text is None else self.text
        self.outcome = Outcome(
            status,
            None if status in ("tripped", "paused") else text,
            ending.rule,
            ending.reason,
            self._referee.run_id,
            meter.facts.turn,
            Usage.of(meter),
            list(letter["messages"]),
            self.decisions(),
            self._referee.failed_calls,
            self.pending[1] if self.pending else [],
            letter,
            dead_letter_id,
            problem,
        )

    async def _checkpoint(self, write: Call | None = None) -> None:
        died = Decision("trip", PROCESS_DIED, "The process died in mid-run.", self._referee.meter.facts.turn)
        if write:
            write.status = "running"  # as it will be by the time that anyone reads the checkpoint
        letter = self.letter(died)
        letter["decisions"].append(dict(vars(died)))
        if write:
            write.status = "new"
        await self._runtime.blocking(partial(self.keeper.checkpoint, letter))

    def _open_calls(self) -> Sequence[Call]:
        return self.turn.calls if self.turn else ()

    def decisions(self) -> list[Decision]:
        earlier = [Decision(**each) for each in self.source["decisions"]] if self.source else []
        unclosed = [decision for call in self._open_calls() for decision in call.decisions]
        return sorted([*earlier, *unclosed, *self._referee.judge.decisions], key=lambda decision: decision.turn)

    def letter(self, ending: Decision) -> Letter:
        referee, source, calls = self._referee, self.source, self._open_calls()
        policy, decisions = referee.policy, self.decisions()
        memory = referee.memory.dump(call for call in calls if not call.settled and call.status != "new")
        answers = transcript.answers(self._messages, [call.result() for call in calls], Tally())
        results = [{"role": "user", "content": answers}] if calls else []
        last_error = next((decision for decision in reversed(decisions) if decision.error), ending)
        running = next((call.tool.name for call in calls if call.status == "running"), "")
        last_call = referee.memory.history[-1].tool if referee.memory.history and "." not in ending.rule else ""
        resumed = [*source["run"]["journal"], {"resumed": dict(referee.meter.grant)}] if source else []
        journal = [*resumed, *referee.journal]
        return {
            "version": VERSION,
            "id": self._id,
            "first_id": source["first_id"] if source else self._id,
            "created_at": time.time(),
            "run_id": referee.run_id,
            "status": ENDINGS[ending.action],
            "rule": ending.rule,
            "reason": ending.reason,
            "tool": ending.tool or running or (last_error.tool if last_error.turn == ending.turn else "") or last_call,
            "diagnostic": last_error.error,
            "target": self._target(ending),
            "unknown_write": bool(memory["unknown_writes"]),
            "policy": {"name": policy.name, "revision": policy.revision},
            "context": referee.judge.run["context"],
            "messages": [*self._messages, *results],
            "system": self._request.get("system"),
            "tools": self._tools,
            "request": _storable(self._request, referee.judge.scrub),
            "decisions": [dict(vars(decision)) for decision in decisions],
            "first_message": source["first_message"] if source else self._first_message,
            "pending": self.pending
            and {"content": self.pending[0], "calls": [dict(vars(each)) for each in self.pending[1]]},
            "run": {
                **referee.meter.dump(),
                **memory,
                "told_to_stop": self.told_to_stop,
                "journal": journal,
                "mends": list(self._mends),
            },
        }

    def _target(self, ending: Decision) -> str:
        """Where the run is dead-lettered, or "" if it is not. A letter that is resumed but not finished stays one."""
        if ending.action in ("complete", "ask"):
            return ""
        inherited = self.source["target"] if self.source else ""
        return ending.dlq or inherited or ("default" if ending.action == "trip" else "")

    def _local_summary(self, ending: Decision, letter: Letter) -> str:
        lines = [f"The task was not finished. {ending.reason}"]
        first = next((entry["history"] for entry in letter["run"]["journal"] if "history" in entry), None)
        history = [] if first is None else self._referee.memory.history[first:]  # not the chat's earlier runs'
        for verb, ok in (("succeeded", True), ("did not succeed", False)):
            if counts := Counter(past.tool for past in history if past.ok is ok and not past.outcome_unknown):
                lines.append(f"Calls that {verb}: {', '.join(f'{tool} ({n})' for tool, n in counts.items())}.")
        if doubted := dict.fromkeys(write["tool"] for write in self._referee.memory.unknown_writes):
            lines.append(f"Calls that may or may not have taken effect: {', '.join(doubted)}.")
        replies = (each for each in reversed(self._messages[self._first_message :]) if each["role"] == "assistant")
        if said := next(filter(None, (text_of(blocks_of(reply["content"]), "") for reply in replies)), ""):
            lines.append(f"The model last said: {capped(said, 2000)}")
        return "\n".join(lines)


def _storable(request: Json, scrub: Scrub) -> Json:
    kept = {name: value for name, value in request.items() if name not in _NOT_STORED}
    if servers := kept.get("mcp_servers"):
        kept["mcp_servers"] = [{**each, "url": scrub(each.get("url", ""))} for each in servers]
        for each in kept["mcp_servers"]:
            each.pop("authorization_token", None)
    return kept
