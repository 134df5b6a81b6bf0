"""A run whose loop belongs to a framework, which brings each call to us on its own, on any thread, or never.

The framework keeps the history and the pauses, so each of its invocations opens a run anew from that history.
Calls are named by the framework's ids here. The session renames one that is repeated.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from policyloop.checks.content import Content, Json, blocks_of, text_of
from policyloop.integrations.frameworks import marks
from policyloop.integrations.frameworks.history import History
from policyloop.integrations.frameworks.messages import Item, Reply, Result, Said, Use
from policyloop.integrations.frameworks.order import ADMITTED, ARRIVED, LEFT, Progress
from policyloop.loop.attempts import is_control_flow
from policyloop.loop.outcome import Outcome
from policyloop.loop.plain import plain
from policyloop.loop.runner import Runner
from policyloop.loop.runtime import drive
from policyloop.loop.tools import Tool
from policyloop.policy import PolicyError
from policyloop.session import Call, PendingCall, Signature


class Answer(NamedTuple):
    approved: bool
    expires_at: float | None = None  # of the question, as it was first put
    digest: str = ""  # of that question
    by: str = ""
    reason: str = ""


# Given the policy's question, if any, and whether the call is behind one that waits: a person's answer, if there is
# one. It raises the framework's own exception to wait, and so asks again if the approval was for another input.
Permit = Callable[[PendingCall | None, bool], Answer | None]

_LEFT_UNSEEN = "The framework left the run before its end, as it does at a recursion limit or when a stream is closed."


@dataclass
class _Job:
    """The framework's way to run one call."""

    name: str
    is_async: bool
    run: Callable[[Json], Any]
    wants_context: bool = False

    def invoke(self, input: Json, context: object) -> Any:
        return self.run(input)


@dataclass
class Edit:
    """What must change in a result that the framework has already."""

    mark: Json | None = None
    content: Content | None = None
    is_error: bool = False
    note: str = ""


class FrameworkRun:
    def __init__(self, runner: Runner, history: History, *, claims_writes: bool) -> None:
        self.runner = runner
        self.session = runner.session
        self._history = history
        self._claims_writes = claims_writes
        self._turn: dict[str, Progress] = {}
        self._edits: dict[str, Edit] = {}
        self._last_words: Reply | None = None  # they end the run only once the framework agrees
        self._marked = 0  # how many of the chat's calls some mark covers
        self._is_configured = self._is_out = self._is_abandoned = False
        self.has_met_unknown = False

    # Set-up, which a framework may change at any step.

    def offer(self, tools: Iterable[Tool]) -> None:
        toolbox = self.runner.toolbox
        new = [tool for tool in tools if toolbox.runnable.get(tool.name) is not tool]
        if new:
            with self.session.lock:  # a call on another thread may be being judged by the tools
                toolbox.add(new, self.session.policy)
            self._is_configured = False

    def expect(self, name: str) -> None:
        """Let a tool that has no known schema be called with any input."""
        with self.session.lock:
            self.runner.toolbox.signatures.setdefault(name, Signature())

    def configure(self, max_tokens: int, system: str | None) -> None:
        request = self.runner.request
        if not self._is_configured or (request.get("max_tokens"), request.get("system")) != (max_tokens, system):
            request.update(max_tokens=max_tokens, system=system)
            self.runner.configure()
            self._is_configured = True

    async def begin(self) -> None:
        """Call it before any method below. A second call does nothing."""
        if self.runner.has_begun:
            return
        await self.runner.require_price()
        with self.session.lock:
            if not self.runner.has_begun:
                self._recall(self._history)
                self.runner.begin()

    def _recall(self, history: History) -> None:
        runner, session = self.runner, self.session
        session.start(history.messages, runner.context, scope="framework", claims_writes=self._claims_writes)
        runner.configure()
        session.recall(history.earlier, are_earlier=True)
        session.recall_labels(history.labels)
        self._label_by_offered_names()
        for turn in history.turns:
            session.spent(turn.reply.message(), turns=1)
            session.recall(turn.calls, are_earlier=False)
        if history.open_reply:
            listener, runner.reporter.listener = runner.reporter.listener, None  # it has heard of this reply
            self.replied(history.open_reply)
            runner.reporter.listener = listener
        else:
            session.ready()
        self._marked = len(session.state.memory.history)
        self.adopt(history.open_results)

    # Requests.

    async def before_request(self, news: Sequence[Item]) -> Outcome | None:
        """Take the messages since the last reply. Returns the outcome, if there is to be no request."""
        session = self.session
        is_news = bool(self._last_words or self._turn)
        if self._last_words:
            # The framework has not taken it for the end. If that is because it is empty, the policy has a say.
            is_empty = not self._last_words.content and session.state.run.turn > 0
            self._take_last_words(is_final=is_empty)
        else:
            self.adopt(news)
            notes = session.close_turn()
            if notes and self._turn:
                self._edits.setdefault(next(reversed(self._turn)), Edit()).note = "\n\n".join(notes)
        self._turn = {}
        if is_news:
            for item in news:
                if isinstance(item, Said) and (item.is_users or not self.correction):
                    session.host_said(plain(blocks_of(item.content)), is_users=item.is_users)
        return None if await self.runner.prepare() else await self.runner.finish()

    def take_edits(self) -> dict[str, Edit]:
        edits, self._edits = self._edits, {}
        return edits

    @property
    def wants_summary(self) -> bool:
        return self.session.state.run.wants_summary

    @property
    def is_completed(self) -> bool:
        ending = self.session.state.run.ending
        return ending is not None and ending.action == "complete"

    @property
    def correction(self) -> str:
        """What the model is to be told, if its last answer was sent back."""
        return self.session.state.run.correction

    def replied(self, reply: Reply) -> bool:
        """Returns whether the run is over, so that the reply must give way to its outcome."""
        session, uses = self.session, reply.uses
        is_empty_again = not reply.content and session.state.run.corrections > 0
        if not (uses or self.wants_summary or is_empty_again):
            self._last_words = reply
            return False
        self._take(reply, reply.message())
        self._turn = {}
        for use, call in zip(uses, session.state.turn_calls(), strict=False):
            self._turn[use["id"]] = Progress(use, call, list(self._turn.values()))
        return session.is_over and not self._turn

    def _take(self, reply: Reply, message: Json) -> None:
        server_calls = self._history.server_calls(reply)
        self._label_by_offered_names()
        self.session.replied(message, key=reply.key, server_calls=server_calls)

    def _label_by_offered_names(self) -> None:
        """A server call may have another name than its tool, and the session is told only the call's."""
        policy = self.session.policy
        self.session.recall_labels([label for name in self._history.offered for label in policy.tool(name).labels])

    def _take_last_words(self, *, is_final: bool) -> None:
        reply, self._last_words = self._last_words, None
        if reply:
            self._take(reply, reply.message() if is_final else {**reply.message(), "stop_reason": "pause_turn"})

    # Calls.

    def read(self, use: Use) -> Progress:
        """The call as it is now: since the reply, a person or another hook may have edited it."""
        session, progress = self.session, self._turn.get(use.id)
        if progress is None:  # made by another tool, such as one that runs the model's code
            block = use.block()
            return Progress(block, session.add_call(use.id, use.tool, block["input"], is_listed=False), [])
        call = progress.call
        if not call.is_settled and (call.error or (call.tool, call.written) != (use.tool, use.input)):
            progress.call = session.add_call(call.id, use.tool, use.block()["input"], is_listed=False)
        return progress

    async def call(
        self, progress: Progress, job: Callable[[Json], Any], permit: Permit, due: Collection[str] = ()
    ) -> Json:
        """Run `job` as the policy allows, after the earlier calls that have come or are `due` to. Gives the result."""
        runner, session, call = self.runner, self.session, progress.call
        if call.is_settled:  # another hook is trying it again
            return call.result()
        progress.is_waiting = False
        progress.reach(ARRIVED)
        try:
            is_admitted = await self._admit(progress, permit, due)
            progress.reach(ADMITTED)
            while is_admitted:
                await runner.executor.run_call(call, _Job(call.tool, runner.runtime.is_async, job))
                is_admitted = call.question is not None and await self._admit(progress, permit, due)  # a quota asks
            await progress.outlast_earlier(runner.runtime)
            result = session.end_call(call)
            self.has_met_unknown |= call.is_unknown
            await runner.reporter.flush()
            return result
        except Exception as error:
            if is_control_flow(error):
                progress.is_waiting = True
                await self._defer(call)
            raise
        finally:
            progress.reach(LEFT)

    async def _admit(self, progress: Progress, permit: Permit, due: Collection[str]) -> bool:
        session, call, runtime = self.session, progress.call, self.runner.runtime
        policy = session.setup.policy_of(call.tool)
        # A result may stop the run, and a stop would not outlast the pause.
        is_behind = await progress.follow(due, runtime, may_overtake=not policy.result_rules)
        while True:
            question = (session.question(call) if policy.may_ask else None) or call.question
            if question and progress.earlier:
                await progress.outlast_earlier(runtime)
                question = session.question(call) or call.question
            try:
                shown = replace(question, id=progress.use["id"]) if question else None
                answer = permit(shown, is_behind and not session.is_over)
            except Exception:
                if question and question is not call.question:
                    session.admit(call)  # which records the question
                raise
            if answer:
                digest = question.digest if question else answer.digest or call.digest
                details = {"expires_at": answer.expires_at, "by": answer.by, "reason": answer.reason}
                session.answered(call.id, answer.approved, digest, **details)
            is_admitted = session.admit(call)
            if call.question is None:  # or else a read beside it has changed the verdict
                return is_admitted

    async def _defer(self, call: Call) -> None:
        if call.status == "running":
            self.session.defer(call)
        if self.runner.journal.has_claims_to_end:  # or the call would meet its own claim when it comes again
            await self.runner.save()

    def vet(self, progress: Progress) -> Json | None:
        """Judge a call that the framework hands to its caller to run. Returns the result, if it is refused."""
        session, call = self.session, progress.call
        given = call.given
        is_admitted = session.admit(call)
        if call.question or (is_admitted and call.given != given):
            raise PolicyError(
                f"the policy can neither ask about nor rewrite {call.tool}, which is an external tool:"
                " keep the rule off it, or make it a function that defers the call"
            )
        if call.shares:
            raise PolicyError(
                f"a quota cannot count {call.tool}, which is an external tool: leave it out of the quota's `tools`"
            )
        if not is_admitted:
            return session.end_call(call)
        session.defer(call)
        return None

    def unsettled(self, call_id: str) -> Call | None:
        progress = self._turn.get(call_id)
        return progress.call if progress and not progress.call.is_settled else None

    def is_listed(self, call_id: str) -> bool:
        return call_id in self._turn

    def mark(self, progress: Progress) -> Json:
        """For the result of a call that has ended. Calls that have no result of their own go with the next mark."""
        session, state = self.session, self.session.state
        with session.lock:
            history = state.memory.history
            news, self._marked = history[self._marked :], len(history)
            shown = {progress.call.id, *(each.call.id for each in self._turn.values())}
            others = []
            for past in news:
                is_shown = past.run_id == state.run.id and (past.is_server or past.id in shown)
                if not is_shown and not past.is_inherited:
                    others.append(past)
            told = session.told(progress.call, others)
            return marks.mark_of(told, progress.use, state.run.first_letter_id, state.memory.labels)

    def adopt(self, news: Sequence[Item]) -> None:
        """Take the results of the calls that were answered before a pause, or by the framework without us."""
        for result in news:
            progress = self._turn.get(result.id) if isinstance(result, Result) else None
            if progress and not progress.call.is_settled:
                assert isinstance(result, Result)
                self._adopt(progress, result._replace(content=plain(result.content)))
                progress.is_waiting = False
                progress.reach(LEFT)

    def _adopt(self, progress: Progress, result: Result) -> None:
        session, call = self.session, progress.call
        told = marks.told_of({**progress.use, "id": call.id}, result)
        if result.mark is not None:
            progress.call = session.add_call(call.id, told.tool, told.input, is_listed=False)
            session.host_answered(told)
            self._marked = len(session.state.memory.history)
            return
        edit = self._edits[result.id] = Edit()
        if told.status == "declined":
            session.answered(call.id, False, call.digest)
            session.admit(call)
            session.end_call(call)
            edit.content, edit.is_error = "\n\n".join([text_of(result.content), *call.notes]), True
        elif told.status == "ok":
            session.host_answered(told)
            judged = call.result()
            if judged["content"] != result.content:
                edit.content, edit.is_error = judged["content"], call.status != "ok"
        else:
            text = text_of(result.content)
            hidden = session.setup.scrub(session.redacted(call.tool, text))
            if hidden != text:
                edit.content = hidden
            session.host_answered(msgspec.structs.replace(told, content=hidden))
        edit.mark = self.mark(progress)

    @property
    def is_waiting(self) -> bool:
        return any(progress.is_waiting for progress in self._turn.values())

    def is_last_out(self, due: Collection[str]) -> bool:
        """True once, when all the calls that are due have left."""
        with self.session.lock:
            was_out = self._is_out or self._is_abandoned
            self._is_out = all(progress.stage == LEFT for id, progress in self._turn.items() if id in due)
            return self._is_out and not was_out

    # Endings.

    def answered(self, news: Sequence[Item], answer: str | None) -> str:
        """The framework is about to end the run. Returns the hint with which the model must go back to work, if any.

        `answer` is given if the framework has one that is not the last reply's text.
        """
        session, last_words = self.session, self._last_words
        if last_words and (last_words.content or answer is None):
            self._take_last_words(is_final=True)
        elif not self.correction:
            if last_words:
                self._last_words = None
                session.spent(last_words.message(), turns=1)
            self.adopt(news)
            session.host_ended(answer=answer)
            session.close_turn()
            self._turn = {}
        return "" if session.is_over else self.correction

    async def end(self, *, is_paused: bool = False) -> Outcome:
        """The framework has ended the run, or paused it."""
        self._conclude(is_paused=is_paused)
        outcome = await self.runner.finish()
        ids = {progress.call.id: id for id, progress in self._turn.items()}
        if all(ids.get(each.id, each.id) == each.id for each in outcome.pending):
            return outcome
        return replace(outcome, pending=[replace(each, id=ids.get(each.id, each.id)) for each in outcome.pending])

    def _conclude(self, *, is_paused: bool) -> None:
        session = self.session
        self._take_last_words(is_final=not is_paused)
        if self.correction and not is_paused and not session.is_over:
            refusal = next(each for each in reversed(session.state.run.decisions) if each.action == "feedback")
            session.interrupt(refusal.rule, f"The answer could not be sent back to the model. {refusal.reason}")
        if not session.is_over:
            session.host_ended(is_paused=is_paused)
        if not is_paused:
            session.close_turn()

    def end_unseen(self, *, is_kept: bool) -> None:
        """The framework has gone with no word to us. If the run `is_kept` there, it may be a pause. This blocks."""
        if not self.runner.has_begun or self.runner.outcome or self._is_abandoned:
            return
        self.runner.detach()
        if is_kept and not self.has_met_unknown:
            self._conclude(is_paused=not self._last_words or bool(self.session.policy.finish_rules))
        elif self._last_words:
            self._conclude(is_paused=False)
        else:
            self.session.interrupt("engine.cancelled", _LEFT_UNSEEN)
        drive(self.runner.finish())

    async def abandon(self, error: BaseException) -> None:
        with self.session.lock:  # every call under way hears of a cancellation
            is_first, self._is_abandoned = not self._is_abandoned, True
        if is_first:
            self._take_last_words(is_final=False)
            await self.runner.abandon(error)
