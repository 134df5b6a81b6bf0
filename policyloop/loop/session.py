"""The one way into the core. `run`, the guard, the adapters, the proxy and the tooling all drive a `Session`.

Each method makes one or more events, and has the core decide and apply them. None waits or does I/O: running a tool,
asking the model and saving the journal are the caller's work. A turn takes these steps:

    session.replied(reply)
    for batch in session.state.batches():
        session.admit(call)                        # for each call, in order
        while session.begin_attempt(call):         # for those admitted, side by side
            session.after_attempt(call, outcome)   # then wait `call.retry_in`, if it is set
        session.end_call(call)                     # for each call, in order
    session.end_turn()

A call says what was decided for it: `call.given` is the input to run it with, and `call.result()` what the model gets.
"""

import secrets
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from policyloop.checks.classify import classify
from policyloop.checks.content import Content, Json, text_of
from policyloop.checks.fault import Fault
from policyloop.core import budget, events, people, runs
from policyloop.core.accounts import Share
from policyloop.core.apply import apply
from policyloop.core.attempts import cleaned, error_facts
from policyloop.core.breaker import Breakers
from policyloop.core.call import INTERRUPTED, Call
from policyloop.core.changes import Ask, Change, Decided, Instruct, Note, Reserve, Succeed, Take
from policyloop.core.decide import decide
from policyloop.core.decision import Decision, PendingCall, Stop
from policyloop.core.events import Event, Scope, Told
from policyloop.core.memory import Past
from policyloop.core.recall import told_of
from policyloop.core.results import WITHHELD
from policyloop.core.serialiser import Entry
from policyloop.core.setup import Setup
from policyloop.core.shadow import Shadow
from policyloop.core.state import State
from policyloop.core.trace import journalled
from policyloop.core.usage import charges
from policyloop.loop.clock import Clock
from policyloop.loop.sub_agents import Parent, ParentLink
from policyloop.policy import Policy
from policyloop.policy.variables import OUTAGES, Effect
from policyloop.store.letter import HANDED_OVER, new_letter_id

if TYPE_CHECKING:
    from policyloop.loop.output import Output

Observer = Callable[[Event, Sequence[Change]], None]

_MAX_MODEL_ERROR_CHARS = 4000


def new_state(name: str = "", *, chat_id: str = "") -> State:
    """States with the same `chat_id` share their claims on writes."""
    return State(chat_id=chat_id or f"chat_{secrets.token_hex(10)}", name=name)


class Session:
    def __init__(
        self, setup: Setup, state: State, clock: Clock, breakers: Breakers, parent: Parent | None = None
    ) -> None:
        """`parent` is the attempt inside which this session runs, if it is a sub-agent's."""
        self.setup = setup
        self.state = state
        self.observer: Observer | None = None
        self.unsaved: list[Entry] | None = None  # the entries since the last save. None while nobody keeps a journal
        self.shadow: Shadow | None = None
        self.output: Output | None = None  # the type of the answer, if it has one
        self.is_abandoned = False
        self.has_sub_agents = False
        self.link = ParentLink(self, parent) if parent else None
        # Frameworks bring calls on many threads, and a sub-agent's events change its parents too.
        self.lock: threading.RLock = parent.session.lock if parent else threading.RLock()
        self._clock = clock
        self._breakers = breakers
        self._epoch = clock.time() - clock.now()  # fixed, so that setting the system's clock does not age a run
        self._earliest = 0.0

    @property
    def policy(self) -> Policy:
        return self.setup.policy

    @property
    def reads_results(self) -> bool:
        return self.policy.reads_results or bool(self.shadow and self.shadow.setup.policy.reads_results)

    @property
    def is_over(self) -> bool:
        """Whether there is to be no further request."""
        return self.state.run.is_over

    def now(self) -> float:
        return max(self._epoch + self._clock.now(), self._earliest)

    def time_left(self) -> float:
        return budget.seconds_allowed(self.state.run) - self.state.seconds_at(self.now())

    def time_is_up(self) -> None:
        """A wait for all the time that was left has ended, perhaps a moment early by the clock."""
        self._earliest = self.now() + self.time_left()

    def record(self, event: Event) -> list[Change]:
        with self.lock:
            call_id = getattr(event, "call_id", "")
            if call_id and call_id not in self.state.calls and not self._needs_no_call(event):
                return []  # the run has been ended while the call was under way
            if self.link:
                self.link.pull()
            changes = self.append(event)
            if self.link:
                self.link.push()
        if self.observer:
            self.observer(event, changes)
        return changes

    def _needs_no_call(self, event: Event) -> bool:
        if type(event) is events.Answered:  # a quota's question about a request has none
            return any(question.id == event.call_id for question in self.state.questions)
        return type(event) is events.CallAdded

    def append(self, event: Event) -> list[Change]:
        """As `record`, for one who holds the lock, and with nobody told."""
        changes = decide(self.setup, self.state, event)
        if self.shadow:
            changes += self.shadow.hear(self.setup, self.state, event, changes)
        apply(self.state, event, changes)
        if self.unsaved is not None:
            self.unsaved.append((journalled(event, changes), changes))
        return changes

    # Beginning.

    def configure(self, request: Json, system: Any, tools: list[Json], effects: dict[str, Effect]) -> None:
        """Say what each request holds, so that a letter can make it again. Leave out credentials."""
        state = self.state
        keyed_tools = [name for name, each in (self.setup.tools or {}).items() if each.wants_key]
        given = (request, system, tools, effects, keyed_tools)
        if given != (state.request, state.system, state.tools, state.effects, state.keyed_tools):
            self.record(events.Configured(self.now(), *given))

    def start(
        self,
        messages: list[Json],
        context: Json,
        *,
        is_whole: bool = False,
        scope: Scope = "loop",
        key: str = "",
        claims_writes: bool = False,
        depth: int = 0,
        is_retry: bool = False,
    ) -> None:
        """Begin a run. Tell it what it must `recall`, and then call `ready`."""
        run_id, depth = f"run_{secrets.token_hex(10)}", self.link.depth if self.link else depth
        schema = self.output.schema if self.output else None
        claims_writes = claims_writes or self.link is not None
        self.record(
            events.RunStarted(
                self.now(),
                run_id,
                new_letter_id(),
                context,
                scope,
                messages,
                is_whole,
                key,
                depth,
                claims_writes,
                schema,
                is_retry,
            )
        )
        if self.link:
            self.link.join(is_resumed=False)

    def resume(self, context: Json, grant: Mapping[str, float]) -> None:
        """Take up a run that was paused or stopped. Tell it what people have `answered`, and then call `ready`."""
        self.record(events.RunResumed(self.now(), new_letter_id(), context, dict(grant)))
        if self.link:
            self.link.join(is_resumed=True)

    def recall(self, calls: list[Told], *, are_earlier: bool) -> None:
        """Tell of calls in a history that came with no state. They are `earlier` if the user has spoken since."""
        if calls:
            self.record(events.Recalled(self.now(), calls, are_earlier))

    def recall_labels(self, labels: list[str]) -> None:
        if not set(labels) <= set(self.state.memory.labels):
            self.record(events.Learnt(self.now(), [], labels=labels))

    def ready(self, *, has_grant: bool = False) -> None:
        self.record(events.RunReady(self.now(), has_grant, self.output.instruction if self.output else ""))
        if self.state.reply and not self.is_over:
            self.record(events.TurnOpened(self.now()))

    # Requests to the model.

    def request_due(self) -> list[Share]:
        """Under a quota on requests, call it before each. Returns the shares that the store must take first."""
        changes = self.record(events.RequestDue(self.now()))
        return [share for change in changes if type(change) is Reserve for share in change.spending.reserved]

    def spent(self, reply: Json, *, turns: int = 0) -> None:
        """Charge the run for a reply that it does not take: one that broke off, or one from before a pause."""
        made, context_tokens = charges(reply)
        self.record(events.Spent(self.now(), made, context_tokens, own_turns=turns))

    def replied(
        self, reply: Json, *, is_mendable: bool = False, key: str = "", server_calls: Sequence[Told] = ()
    ) -> float:
        """Take the model's reply. Returns the seconds to wait before asking again, if it could not be used."""
        self.spent(reply)
        container, reason, problem = reply.get("container") or {}, reply.get("stop_reason"), ""
        if self.output and reason in ("end_turn", "stop_sequence"):
            problem = self.setup.clean(self.output.problem(text_of(reply["content"], "")), _MAX_MODEL_ERROR_CHARS)
        container_id, expires_at = container.get("id") or "", _seconds(container.get("expires_at"))
        event = events.Replied(
            self.now(),
            reason,
            reply["content"],
            container_id,
            is_mendable,
            expires_at,
            problem,
            key,
            list(server_calls),
        )
        changes = self.record(event)
        if self.state.reply:
            self.record(events.TurnOpened(self.now()))
        elif not self.state.run.ending and any(type(change) is Take for change in changes):
            self.end_turn()
        return wait_in(changes)

    def request_failed(self, fault: Fault, *, is_mendable: bool = False) -> float:
        """Returns the seconds to wait before asking again. The run may be over instead."""
        error = error_facts(self.setup, fault, _MAX_MODEL_ERROR_CHARS)
        may_be_charged = fault.may_have_landed and not fault.status
        return wait_in(self.record(events.RequestFailed(self.now(), error, is_mendable, may_be_charged=may_be_charged)))

    # Calls.

    def add_call(self, call_id: str, tool: str, input: Any, *, is_listed: bool = True) -> Call:
        """A call as a host brings it. One that is known already is read again only if it or its tool is new."""
        with self.lock:
            known = self.state.calls.get(call_id)
            if known is None or self._must_read_again(known, tool, input):
                is_listed = known.is_listed if known else is_listed
                self.record(events.CallAdded(self.now(), call_id, tool, input, is_listed))
            return self.state.calls[call_id]

    def _must_read_again(self, call: Call, tool: str, input: Any) -> bool:
        if call.is_settled or call.is_edited:
            return False
        was_unknown = call.status == "invalid" and call.error is not None and call.error.kind == "unknown_tool"
        return (call.tool, call.written) != (tool, input) or (was_unknown and tool in (self.setup.tools or ()))

    def question(self, call: Call) -> PendingCall | None:
        """What `admit` would ask a person now. Nothing is recorded."""
        with self.lock:
            event = events.CallDue(self.now(), call.id)
            changes = decide(self.setup, self.state, event) if call.id in self.state.calls else []
            if not any(isinstance(change, Ask) for change in changes):
                return None
            trial = self.state.fork()  # since the question is about the input as rules have rewritten it
            apply(trial, event, changes)
            return trial.calls[call.id].question

    def answered(self, call_id: str, approved: bool, digest: str, **details: Any) -> None:
        """`digest` is that of the question which the person saw. For the `details`, see `events.Answered`."""
        self.record(events.Answered(self.now(), call_id, approved, digest, **details))

    def is_waiting(self, answered: Collection[str]) -> bool:
        """Whether a paused run must go on waiting, once these calls have been answered."""
        return people.is_waiting(self.state, answered, self.now())

    def admit(self, call: Call) -> bool:
        """Whether the call may run. If not, it has a `question` for a person, or else its result."""
        self.record(events.CallDue(self.now(), call.id))
        breaker = self.setup.policy_of(call.tool).breaker if call.breaker_key else None
        if breaker and call.status == "admitted":
            seconds = self._breakers.closed_in(call.breaker_key, breaker, self._clock.now())
            if seconds:
                self.record(events.BreakerOpen(self.now(), call.id, seconds))
        return call.status == "admitted"

    def begin_attempt(self, call: Call) -> bool:
        """Whether an attempt is to be made now."""
        if not call.may_begin:
            return False
        self.record(events.AttemptDue(self.now(), call.id))
        return call.status == "running"

    def after_attempt(self, call: Call, outcome: Content | Fault) -> None:
        if isinstance(outcome, Fault):
            policy = self.setup.policy_of(call.tool)
            error = error_facts(self.setup, outcome, policy.max_result_chars, policy.redact)
            advice = cleaned(self.setup, outcome.hint, policy.max_result_chars, policy.redact)
            self.record(events.Raised(self.now(), call.id, error, outcome.may_have_landed, advice))
        else:
            self.record(events.Returned(self.now(), call.id, outcome))

    def cut_off(self, call: Call) -> None:
        """An attempt has begun, and its host will never say what came of it."""
        self.after_attempt(call, Fault("unavailable", message=INTERRUPTED, may_have_landed=True))

    def end_call(self, call: Call) -> Json:
        """The call's `tool_result`. The end of its turn may still add a hint to it."""
        if call.attempt and call.breaker_key:
            is_outage = call.error is not None and call.error.kind in OUTAGES
            self._breakers.report(call.breaker_key, is_outage, self._clock.now())
        if not call.is_settled:
            self.record(events.CallEnded(self.now(), call.id))
        return call.result()

    def defer(self, call: Call) -> None:
        """The call did not run after all, and may be brought again."""
        self.record(events.CallDeferred(self.now(), call.id))

    def drop(self, call: Call, rule: str = "", reason: str = "") -> None:
        """The host has taken the call back. A `rule` records that as a decision."""
        self.record(events.CallDropped(self.now(), call.id, rule, reason))

    def end_turn(self, call: Call | None = None) -> list[str]:
        """End the turn, or the one `call` that is a turn. Returns what the model is to be told after its results."""
        changes = self.record(events.TurnEnded(self.now(), call.id if call else ""))
        return [change.text for change in changes if isinstance(change, Note | Instruct)]

    def close_turn(self) -> list[str]:
        """As `end_turn`, for a host that may have left calls without a result. One that had begun is interrupted."""
        calls = list(self.state.calls.values())
        for call in calls:
            if call.status == "running":
                self.cut_off(call)
            if call.status not in ("new", "admitted"):
                self.end_call(call)
        return self.end_turn() if calls else []

    # What a host that owns the loop does by itself.

    def host_answered(self, told: Told) -> None:
        """A result with no `labels` is new to us, and is judged as any other. The host must then use `result()`."""
        call = self.state.calls.get(told.id)
        if call is None or call.is_settled:
            return
        if told.status == "declined":
            self.answered(call.id, False, call.digest)
        if told.status == "ok" and told.labels is None:
            self.record(events.HostAnswered(self.now(), replace(told, content="")))
            self.after_attempt(call, told.content)
        else:
            self.record(events.HostAnswered(self.now(), told))
        self.end_call(call)

    def host_refused(self, call: Call, fault: Fault) -> None:
        policy = self.setup.policy_of(call.tool)
        error = error_facts(self.setup, fault, policy.max_result_chars, policy.redact)
        self.record(events.HostRefused(self.now(), call.id, error))

    def host_said(self, content: list[Json], *, is_users: bool = True) -> None:
        self.record(events.HostSaid(self.now(), content, is_users))

    def host_ended(self, *, is_paused: bool = False, answer: str | None = None) -> None:
        self.record(events.HostEnded(self.now(), is_paused, answer))

    def told(self, call: Call, others: list[Past]) -> Told:
        """What a host must keep of a call that has ended, to `recall` it."""
        return told_of(call, self.state.at, others)

    def hidden(self, call: Call, content: Content) -> Content:
        """A result less what the policy redacts or withholds, for a host that traces it first. Nothing is recorded."""
        policy = self.setup.policy_of(call.tool)
        with self.lock:
            if policy.result_rules and call.id in self.state.calls:
                changes = decide(self.setup, self.state, events.Returned(self.now(), call.id, content))
                if any(type(change) is Succeed and change.content == WITHHELD for change in changes):
                    return WITHHELD
        return self.setup.redact(content, policy.redact)

    def redacted(self, tool: str, text: str) -> str:
        """For the parts of a result that a host passes on beside its content. JSON stays JSON."""
        hidden = text_of(self.setup.redact(text, self.setup.policy_of(tool).redact))
        if hidden != text and not self.state.memory.has_redactions:
            self.record(events.HostRedacted(self.now()))
        return hidden

    # For a host that shows nothing but its calls, and so keeps one session for days.

    def catch_up(self) -> None:
        """Count the time for which the machine slept, which the steady clock may leave out."""
        if not self.state.calls:
            self._epoch = max(self._epoch, self._clock.time() - self._clock.now())

    def has_lapsed(self) -> bool:
        """Whether the next call must `start` a new run."""
        return runs.has_lapsed(self.policy, self.state, self.now())

    def stop_for(self, call: Call) -> Stop | None:
        """The stop that holds for this call now. If the run `is_over`, it holds for every other too."""
        return self.state.stop_for(call, self.now())

    def ended_copy(self, stop: Decision | None) -> State:
        """The state for a letter about a stop, or else about an unknown write. The session goes on."""
        with self.lock:
            return runs.ended_copy(self.state, new_letter_id(), stop)

    # Endings from outside.

    def interrupt(self, rule: str, reason: str, before: Call | None = None) -> None:
        """End the run now or, if it is `before` a write, once the turn's other calls have been answered."""
        self.record(events.Interrupted(self.now(), rule, reason, before.id if before else ""))

    def abandon(self, error: BaseException) -> None:
        """An exception is about to leave the run."""
        self.is_abandoned = True
        rule, facts = "engine.cancelled", None
        if isinstance(error, Exception):
            rule = "engine.interrupted"
            facts = error_facts(self.setup, classify(error, time.time()), _MAX_MODEL_ERROR_CHARS)
        reason = f"The run was ended by {type(error).__name__}."
        if not isinstance(error, Exception) and error.args == (HANDED_OVER,):
            rule, reason = HANDED_OVER, "Its worker was stopping, and left the run to another."
        self.record(events.Interrupted(self.now(), rule, reason, error=facts))


def _seconds(moment: object) -> float | None:
    try:
        return datetime.fromisoformat(str(moment)).timestamp() if moment else None
    except ValueError:
        return None


def wait_in(changes: Sequence[Change]) -> float:
    return sum([change.decision.wait for change in changes if type(change) is Decided])
