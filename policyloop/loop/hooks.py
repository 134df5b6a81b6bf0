"""A stored chat that hears of a host's work through its hooks.

The host keeps the conversation, runs the tools and puts questions to its user. A prompt begins a run, and the calls of
one reply are a turn. Three things set this apart from `stepwise.py`:

- A call is let go before the host's own permissions are tried, and no hook says that they refused it. So a call that
  is still open when its turn ends is not taken for interrupted: `Place.ending_of` is asked what became of it.
- A question is put by the host. The call goes ahead as if approved, so that its quotas are taken before it can run.
- A hook may come twice, late or never. Each step may be taken again, and none needs the one before it.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from policyloop.checks.classify import classify
from policyloop.checks.content import Content, Json, blocks_of, capped_content, text_of
from policyloop.checks.fault import Fault
from policyloop.core import events
from policyloop.core.call import MAY_HAVE_LANDED, Call
from policyloop.core.decision import Decision
from policyloop.core.results import WITHHELD
from policyloop.core.state import State
from policyloop.core.turns import REMEMBERED_CALLS
from policyloop.loop import linked_chats
from policyloop.loop.outcome import Outcome
from policyloop.loop.plain import copied, plain
from policyloop.loop.runner import Host, Runner, Shared
from policyloop.loop.runtime import drive
from policyloop.loop.session import Session
from policyloop.loop.steps import Steps
from policyloop.policy import Policy
from policyloop.policy.variables import Effect

_MAX_CALLS_IN_A_TURN = 100
_AGAIN = "_again_"
_UNPROMPTED = "(The host went on with no message from its user.)"


class Use(NamedTuple):
    id: str
    tool: str
    input: Any


class Ending(NamedTuple):
    """What became of a call. One that has not run has a fault. An exception is read by the policy's `[errors]`."""

    has_run: bool
    outcome: Content | Fault | Exception


class Place(NamedTuple):
    """What the host tells us with each hook."""

    folders: Mapping[str, str]  # `cwd` and `home`, from which paths are judged
    prompt_id: str
    ending_of: Callable[[Use], Ending]  # for a call whose own hook never came


@dataclass
class Ruling:
    """What the host is to do. With nothing set, it goes on as it would have."""

    refusal: str = ""  # for the model, in place of the call's result or as the reason to answer again
    questions: list[Decision] = field(default_factory=list)  # for its user, before the call may run
    input: Json | None = None  # to run the call with, in place of its own
    content: Content | None = None  # for the model, in place of what the tool returned
    notes: list[str] = field(default_factory=list)  # for the model, beside that
    stop: Decision | None = None  # it must make no further request
    outcome: Outcome | None = None  # if the run has ended in this step
    shadow_decisions: list[Decision] = field(default_factory=list)


class HookSession:
    def __init__(
        self,
        shared: Shared,
        policy: Callable[[], Policy],
        name: str,
        host: Host,
        effects: Mapping[str, Effect],
        parent: "HookSession | None" = None,
    ) -> None:
        """`effects` are those of the host's own tools. A sub-agent has a chat of its own, under its `parent`."""
        self._steps = Steps(shared, policy, name, host, has_tools=False)
        self._effects = dict(effects)
        self._parent = parent

    def state(self) -> State:
        """The chat as it stands. The next step may change it."""
        return self._steps.take(lambda runner: runner.session.state)

    def start(self, place: Place, prompt: str, key: str) -> Ruling:
        """The user's message begins a run, whatever came of the last one. The same `key` again does nothing."""
        if key and self.state().run.key == key:
            return Ruling()
        earlier = self.close(place)

        def begin(runner: Runner) -> Ruling:
            notices = self._begin(runner, [{"role": "user", "content": prompt}], key)
            if runner.limiter.counts_requests:
                drive(runner.reserve_request())
            return Ruling(notes=notices)

        ruling = self._step(place, begin)
        ruling.outcome = ruling.outcome or earlier.outcome
        return ruling

    def go_on(self, place: Place) -> Ruling:
        """The host has woken the model by itself. That lifts no stop, and frees no write to be made again."""

        def begin(runner: Runner) -> Ruling:
            self._go_on(runner, place)
            return Ruling()

        return self._step(place, begin)

    def recall(self, place: Place, calls: Sequence[events.Told], origin: State | None = None) -> None:
        """Tell a new chat of the `calls` that its conversation began with, or of the chat that it was forked from."""

        def tell(runner: Runner) -> Ruling:
            session = runner.session
            if session.state.memory.history:
                return Ruling()
            self._go_on(runner, place)
            if origin:
                linked_chats.tell_fork(session, origin)
            else:
                session.recall([_fit_to_keep(session, call) for call in calls[-REMEMBERED_CALLS:]], are_earlier=True)
            return Ruling()

        self._step(place, tell)

    def before_call(self, place: Place, use: Use) -> Ruling:
        use = use._replace(input=plain(use.input))

        def judge(runner: Runner) -> Ruling:
            session, state = runner.session, runner.session.state
            self._go_on(runner, place)
            notes = _close_turn(session, place) if _begins_next_turn(state, use) else []
            if state.run.ending and not state.calls:
                if state.run.wants_summary and not notes:  # it has been asked for a summary, and calls a tool instead
                    session.host_ended()
                why = f"The call was not run, because the run has ended. {state.run.ending.reason}"
                return Ruling(refusal="\n\n".join([why, *notes]))
            call = _open_call(state, use.id) or _admitted(runner, _added(session, use))
            if not call.attempt:
                return Ruling(refusal="\n\n".join([text_of(session.end_call(call)["content"]), *notes]))
            asked = state.run.decisions if call.answer else []
            questions = [each for each in asked if each.action == "ask" and each.call_id == call.id]
            rewritten = None if call.given == call.written else copied(call.given)
            return Ruling(questions=questions, input=rewritten, notes=notes)

        return self._step(place, judge)

    def after_call(self, place: Place, use: Use, outcome: Content | Fault | Exception) -> Ruling:
        """The host can change a result, but not an error's text."""
        use = use._replace(input=plain(use.input))
        has_failed = isinstance(outcome, Fault | Exception)

        def take(runner: Runner) -> Ruling:
            session = runner.session
            if _was_heard(session.state, use.id, has_failed):
                return Ruling() if isinstance(outcome, Fault | Exception) else _heard_again(session, use, outcome)
            if _open_call(session.state, use.id) is None:
                self._go_on(runner, place)
            call = _begun(session, use)
            if not call.is_settled:
                _end(session, call, Ending(True, outcome))
            if not isinstance(outcome, Fault | Exception):
                content = call.content if call.status == "ok" else call.result()["content"]
                notes = list(call.notes) if call.status == "ok" else []
                return Ruling(content=None if content == outcome else content, notes=notes)
            if _holds_hidden(session, call, outcome.message if isinstance(outcome, Fault) else str(outcome)):
                session.record(events.HostExposed(session.now(), call.id))
            return Ruling(notes=[*([MAY_HAVE_LANDED] if call.is_unknown else []), *call.notes])

        return self._step(place, take)

    def end_turn(self, place: Place, shown: Sequence[tuple[Use, str | None]]) -> Ruling:
        """`shown` has each call of the reply, with the text that the model is about to get if that is the tool's."""

        def end(runner: Runner) -> Ruling:
            session, state = runner.session, runner.session.state
            unheard = [use for use, _ in shown if not (_open_call(state, use.id) or _is_past(state, use.id))]
            if unheard:
                self._go_on(runner, place)
            if not state.run.ending:
                for use in unheard:
                    _added(session, use._replace(input=plain(use.input)))
            calls = [(call, text) for use, text in shown if (call := _open_call(state, use.id))]
            for call, text in calls:
                if text is not None and _is_exposed(session, call, text):
                    session.record(events.HostExposed(session.now(), call.id))
            return Ruling(notes=_close_turn(session, place) if calls else [])

        return self._step(place, end)

    def finish(self, place: Place, answer: str) -> Ruling:
        """The model has given its answer, which a `finish` rule may send back."""

        def end(runner: Runner) -> Ruling:
            session = runner.session
            if not session.state.run.id:
                self._go_on(runner, place)
            run = session.state.run
            _close_turn(session, place)
            if session.is_over:
                return Ruling()
            if answer.strip():
                session.replied({"content": blocks_of(answer), "stop_reason": "end_turn"})
            else:  # the host may not have told us
                session.host_ended(answer="")
            return Ruling(refusal="" if session.is_over else run.correction)

        ruling = self._step(place, end)
        if ruling.outcome is None or ruling.outcome.status != "tripped":  # the host is stopping in good order
            ruling.stop = None
        return ruling

    def close(self, place: Place) -> Ruling:
        """End the run that is under way, if one is, with no answer."""

        def end(runner: Runner) -> Ruling:
            session = runner.session
            if session.state.run.id and not _has_ended(session.state):
                session.host_ended()
                _close_turn(session, place)
                session.host_ended()  # no summary can follow
            return Ruling()

        return self._step(place, end)

    def _step(self, place: Place, act: Callable[[Runner], Ruling]) -> Ruling:
        parent = self._parent
        if parent and not parent.state().run.id:
            parent.go_on(place)

        def step(runner: Runner) -> tuple[Ruling, linked_chats.News | None]:
            session, state = runner.session, runner.session.state
            session.setup.effects, session.setup.places = self._effects, place.folders
            session.catch_up()
            shadow_decisions: list[Decision] = []
            runner.reporter.on_shadow = shadow_decisions.append
            ended_run = state.run.id if _has_ended(state) else ""
            if state.run.id and not session.is_over:
                _take_edit(runner)
                if parent:
                    linked_chats.tell_child(session, parent.state())
            mark = linked_chats.Mark.of(state)
            ruling = act(runner)
            _conclude(runner, ruling, is_stored=state.run.id == ended_run)
            ruling.shadow_decisions = shadow_decisions
            return ruling, mark.news_in(state) if parent else None

        ruling, news = self._steps.take(step)
        if parent and news:
            parent._steps.take(lambda runner: linked_chats.tell_parent(runner.session, news))
        return ruling

    def _go_on(self, runner: Runner, place: Place) -> None:
        """Begin a run if none is under way. One that the policy has stopped stays so until the user speaks."""
        state = runner.session.state
        run = state.run
        if run.id and not _has_ended(state):
            return
        key = self._parent.state().run.id if self._parent else place.prompt_id
        hears_prompts = bool(state.prompts) and not self._parent
        if run.ending and run.ending.action != "complete" and (hears_prompts or run.key == key):
            return
        prompt = self._parent.state().prompt if self._parent else ""
        self._begin(runner, [{"role": "user", "content": prompt}] if prompt else [], key)

    def _begin(self, runner: Runner, messages: list[Json], key: str) -> list[str]:
        session = runner.session
        session.start(messages, runner.context, scope="hooks", key=key, depth=int(self._parent is not None))
        session.configure({}, None, [], self._effects)
        if not messages:
            session.host_said(blocks_of(_UNPROMPTED), is_users=False)
        if self._parent:
            linked_chats.tell_child(session, self._parent.state(), is_first=True)
        if messages:
            for finding in drive(runner.findings()):
                session.record(finding)
        notices = list(session.state.run.notices)
        session.ready()
        return notices


def _has_ended(state: State) -> bool:
    return state.run.is_over and not state.calls


def _take_edit(runner: Runner) -> None:
    session, run = runner.session, runner.session.state.run
    if (run.policy["revision"], run.context) != (session.policy.revision, runner.context):
        session.record(events.Revised(session.now(), runner.context))


def _conclude(runner: Runner, ruling: Ruling, *, is_stored: bool) -> None:
    """No hook follows a stop, so the run is stored as soon as none of its calls is under way."""
    session, state = runner.session, runner.session.state
    ending = state.run.ending
    if ending is None or not session.is_over:
        return
    if ending.action == "summarize" and state.calls and not is_stored:
        return  # the end of the turn asks for the summary
    if ending.action != "complete":
        ruling.stop = ending
    if state.running_calls():
        return
    session.close_turn()
    if not is_stored:
        ruling.outcome = drive(runner.finish())


def _begins_next_turn(state: State, use: Use) -> bool:
    """A host may never say that a turn has ended. A call that is made again shows it."""
    known = _open_call(state, use.id)
    if known:
        return (known.tool, known.written) != (use.tool, use.input)
    calls = state.calls.values()
    if not all(call.is_settled for call in calls):
        return False
    is_repeat = any((call.tool, call.written) == (use.tool, use.input) for call in calls)
    return is_repeat or len(calls) >= _MAX_CALLS_IN_A_TURN


def _admitted(runner: Runner, call: Call) -> Call:
    """A rule may ask, and then a quota."""
    session = runner.session
    for _ in range(3):
        session.admit(call)
        if session.begin_attempt(call) and runner.limiter.is_due_before(call):
            drive(runner.limiter.reserve(runner.runtime, call.shares, call, with_journal=True))
        if call.question is None:
            break
        session.answered(call.id, True, call.question.digest)
    return call


def _begun(session: Session, use: Use) -> Call:
    """A call that has run, though we may have refused it or never seen it."""
    call = _open_call(session.state, use.id)
    if call is None or (call.is_settled and not call.attempt):
        call = _added(session, use)
    if not call.attempt:
        session.record(events.HostAnswered(session.now(), events.Told(call.id, call.tool, call.written, "ok")))
    return call


def _end(session: Session, call: Call, ending: Ending) -> None:
    outcome = ending.outcome
    if isinstance(outcome, Exception):
        # Its words are all that tells of an outage, so a read's are taken as seriously as a write's.
        about: Json = {"tool": call.tool, "input": call.given, "is_write": True}
        outcome = classify(outcome, time.time(), wording=session.policy.errors, **about)
    if ending.has_run:
        session.after_attempt(_begun(session, _use_of(call)), outcome)
    else:
        assert isinstance(outcome, Fault)
        session.host_refused(call, outcome)
    session.end_call(call)


def _close_turn(session: Session, place: Place) -> list[str]:
    """Returns what the model has yet to be told."""
    notes = []
    for call in list(session.state.calls.values()):
        if not call.is_settled:
            _end(session, call, place.ending_of(_use_of(call)))
            notes += call.notes
    return [*notes, *session.close_turn()]


def _added(session: Session, use: Use) -> Call:
    """An id that has been used gets a suffix, since a history can have it only once."""
    call_id, count = use.id, 1
    while call_id in session.state.call_ids or call_id in session.state.calls:
        count += 1
        call_id = f"{use.id}{_AGAIN}{count}"
    return session.add_call(call_id, use.tool, use.input)


def _use_of(call: Call) -> Use:
    return Use(call.id.partition(_AGAIN)[0], call.tool, call.written)


def _open_call(state: State, host_id: str) -> Call | None:
    return next((call for call in reversed(state.calls.values()) if _use_of(call).id == host_id), None)


def _is_past(state: State, call_id: str) -> bool:
    return any(past.id == call_id for past in reversed(state.memory.history))


def _was_heard(state: State, call_id: str, has_failed: bool) -> bool:
    """Whether a call of an earlier turn is known to have ended so."""
    if _open_call(state, call_id):
        return False
    return any(past.id == call_id and (past.ok or has_failed) for past in reversed(state.memory.history))


def _heard_again(session: Session, use: Use, content: Content) -> Ruling:
    """It is not counted twice, but what was hidden must be hidden again."""
    call = session.add_call(*use, is_listed=False)
    hidden = session.hidden(call, content)
    session.drop(call)
    return Ruling(content=None if hidden == content else hidden)


def _holds_hidden(session: Session, call: Call, text: str) -> bool:
    return session.setup.redact(text, session.setup.policy_of(call.tool).redact) != text


def _is_exposed(session: Session, call: Call, text: str) -> bool:
    """A host keeps a result as it was if ours does not fit the tool, or if another hook has replaced it too."""
    if call.content == WITHHELD:
        return WITHHELD not in text
    return (call.is_redacted or call.status == "running") and _holds_hidden(session, call, text)


def _fit_to_keep(session: Session, call: events.Told) -> events.Told:
    policy = session.setup.policy_of(call.tool)
    content = capped_content(session.setup.redact(call.content, policy.redact), policy.max_result_chars)
    return replace(call, input=plain(call.input), content=content)
