"""What can happen to a chat. An event is a fact from outside the core; `at` is its time, in seconds since 1970."""

from typing import Any, Literal

from msgspec import Struct

from policyloop.checks.content import Content, Json
from policyloop.core.accounts import Account, Shortfall
from policyloop.core.limit import Limit
from policyloop.core.memory import Past
from policyloop.core.usage import Charge
from policyloop.policy.variables import Effect, ErrorFacts, Repeats

# Who owns the loop:
#   "loop"       we do. A question pauses the whole turn before any of its calls runs.
#   "framework"  a host does. It brings each call on its own, and it keeps the pauses.
#   "calls"      a host does, and shows us nothing but calls. Each is a turn, and they may overlap.
#   "hooks"      a host does, and keeps the conversation. It shows us prompts, calls and answers, and we run nothing.
Scope = Literal["loop", "framework", "calls", "hooks"]


class _Event(Struct, frozen=True, tag=True, omit_defaults=True):
    at: float


class Configured(_Event, frozen=True):
    """What is sent with each request from now on, and what the tools' code declares."""

    request: Json
    system: Any
    tools: list[Json]
    effects: dict[str, Effect]
    keyed_tools: list[str] = []


class RunStarted(_Event, frozen=True):
    """A user's message begins a run. `messages` follow the history, or take its place if `is_whole`."""

    run_id: str
    letter_id: str
    context: Json
    scope: Scope = "loop"
    messages: list[Json] = []
    is_whole: bool = False
    key: str = ""
    depth: int = 0
    claims_writes: bool = False  # another branch of this chat may exist
    output_schema: Json | None = None
    is_retry: bool = False  # the user has said nothing new


class RunResumed(_Event, frozen=True):
    """A run that was paused or stopped is taken up again. `grant` adds to its budget."""

    letter_id: str
    context: Json
    grant: dict[str, float] = {}


class Revised(_Event, frozen=True):
    """The policy was edited in mid-run, and its host wants the edit to hold at once."""

    context: Json


class RunReady(_Event, frozen=True):
    """The run has been started or resumed, and all that it inherits has been told."""

    has_grant: bool = False
    instruction: str = ""  # on the form of the answer


class Inherited(_Event, frozen=True):
    """What the runs above a sub-agent have left for it."""

    limits: list[Limit]
    counts_dollars: bool = False
    is_abandoned: bool = False


class Learnt(_Event, frozen=True):
    """Calls that a parent or a sub-agent has made. They are `earlier` if a user's message has come since."""

    calls: list[Past]
    are_earlier: bool = False
    words: list[str] = []  # what people said to the parent
    labels: list[str] = []  # a history that was trimmed no longer has the calls that brought them
    within: str = ""  # the call in which a sub-agent made them. Its result may repeat what they returned


# A call that is "refused" counts as a failure though it never ran, and so does one that a person has "declined".
ToldStatus = Literal["ok", "failed", "unknown", "refused", "declined", "not_run"]


class Told(Struct, frozen=True, omit_defaults=True):
    """How a call ended, as a host or a history tells it."""

    id: str
    tool: str
    input: Any
    status: ToldStatus
    content: Content = ""
    is_outage: bool = True  # for an unknown outcome
    labels: list[str] | None = None  # None if the host has not kept them: then the policy is asked again
    at: float | None = None
    gist: str = ""  # tells a new result or error from a repeated one
    others: list[Past] = []  # calls that no message shows: a sub-agent's, or a twin's
    is_server: bool = False
    offered_as: str = ""  # for a server call: the name of the tool that the request offered

    @property
    def has_run(self) -> bool:
        return self.status in ("ok", "failed", "unknown")


class Recalled(_Event, frozen=True):
    """Calls found in a history that came with no state. Unless they are `earlier`, they are one turn of this run."""

    calls: list[Told]
    are_earlier: bool = False


class Spent(_Event, frozen=True):
    """What a request cost, or what a sub-agent spent. `context_tokens` is given for the run's own reply."""

    charges: list[Charge] = []
    context_tokens: int | None = None
    dollars: float | None = None  # if a sub-agent has priced its charges
    own_turns: int = 0  # from before a framework's pause
    sub_turns: int = 0
    sub_calls: int = 0


class Replied(_Event, frozen=True):
    """The model replied. One that broke off has no stop reason."""

    stop_reason: str | None
    content: list[Json] | None = None  # None only where a letter has it among its messages
    container: str = ""
    is_mendable: bool = False  # the request was ours, so we could send another
    container_expires_at: float | None = None
    output_problem: str = ""  # why its text is not of the type that the caller asked for
    key: str = ""  # a framework's name for the reply, which is the same when it runs the calls again
    server_calls: list[Told] = []  # where `content` leaves them out
    # The rest is filled in for the trace.
    mend: Json | None = None
    message: int | None = None  # its index among the messages, if it is to join them
    is_summary: bool = False  # the request was for the forced summary


class RequestFailed(_Event, frozen=True):
    error: ErrorFacts
    is_mendable: bool = False
    mend: Json | None = None
    is_summary: bool = False
    may_be_charged: bool = False  # it was sent, and no answer came


class TurnOpened(_Event, frozen=True):
    """The reply's calls are to be read. `invalid` has verdicts of the tools' own checks, for a replay without them."""

    invalid: dict[str, list[ErrorFacts]] = {}


class CallAdded(_Event, frozen=True):
    """A host brings a call that is in no reply, or whose input it has edited."""

    call_id: str
    tool: str
    input: Any
    is_listed: bool = True
    invalid: dict[str, list[ErrorFacts]] = {}


class Answered(_Event, frozen=True):
    """A person has approved or declined the call that has this digest."""

    call_id: str
    approved: bool
    digest: str
    by: str = ""
    reason: str = ""
    input: Json | None = None  # to run it with, in place of its own
    given_at: float | None = None  # if the answer was recorded before the run was resumed
    expires_at: float | None = None  # the question's, if a host has kept it while the person thought


class Settled(_Event, frozen=True):
    """A person has found out whether a write of unknown outcome took effect."""

    run_id: str
    write_id: str
    happened: bool
    result: str = ""
    by: str = ""


class CallDue(_Event, frozen=True):
    """The calls before this one are out of its way."""

    call_id: str


class BreakerOpen(_Event, frozen=True):
    call_id: str
    seconds: float  # until a probe may go


class AttemptDue(_Event, frozen=True):
    call_id: str


class TwinFound(_Event, frozen=True):
    """The store refused a write's claim: another branch of the chat has made `count` writes with its key."""

    call_id: str
    status: Literal["running", "done", "unknown", "void"]  # "void": a person has found that it had no effect
    count: int
    made_at: float


class QuotasInherited(_Event, frozen=True):
    """The accounts that a sub-agent's requests count against, for the runs above it."""

    accounts: list[Account]


class RequestDue(_Event, frozen=True):
    """A request is about to be made, under a quota on requests."""


class QuotaSpent(_Event, frozen=True):
    """The store refused the shares of a call or, with no `call_id`, of a request."""

    shortfalls: list[Shortfall]
    call_id: str = ""


class QuotaUnchecked(_Event, frozen=True):
    """The store failed, so it may or may not have room for the shares."""

    reason: str
    call_id: str = ""


class Returned(_Event, frozen=True):
    call_id: str
    content: Content | None = None  # None only where a letter has it among its messages
    # For the trace, of a result that was not kept whole: what `Matched` and `Succeed` said of it.
    matched: dict[str, str] | None = None
    novelty: str = ""
    is_redacted: bool = False  # for the trace: `content` has been redacted already


class Raised(_Event, frozen=True):
    call_id: str
    error: ErrorFacts
    may_have_landed: bool = False
    advice: str = ""


class CallEnded(_Event, frozen=True):
    """The call will make no further attempt, and the calls before it have ended."""

    call_id: str
    is_given_up: bool = False  # for the trace: its host did not make an attempt that was due


class CallDeferred(_Event, frozen=True):
    """The call did not run after all. Its host may bring it again."""

    call_id: str


class CallDropped(_Event, frozen=True):
    """The host has taken a call back. One that had begun, and was not deferred, counts as interrupted."""

    call_id: str
    rule: str = ""
    reason: str = ""


class HostAnswered(_Event, frozen=True):
    """The host answered a call of the turn without asking us. A result that is new to us follows as `Returned`."""

    call: Told


class HostRefused(_Event, frozen=True):
    """The host did not run a call, which we may have admitted: it found it invalid, or its own user said no."""

    call_id: str
    error: ErrorFacts


class HostExposed(_Event, frozen=True):
    """The host is about to give the model what the policy hides of a call's result, and we cannot take it out."""

    call_id: str


class HostRedacted(_Event, frozen=True):
    """Something was hidden in what a host passed on beside the results."""


class HostSaid(_Event, frozen=True):
    """The host added a message of its own in mid-run."""

    content: list[Json]
    is_users: bool = True


class TurnEnded(_Event, frozen=True):
    """Every call of the turn has ended. Where each call is a turn, `call_id` says which."""

    call_id: str = ""
    repeats: Repeats | None = None  # a policy's test may suppose them


class HostEnded(_Event, frozen=True):
    """A framework has ended the run, or paused it."""

    is_paused: bool = False
    answer: str | None = None  # one that was in no final reply, such as a structured one. It may be sent back


class Interrupted(_Event, frozen=True):
    """Something other than the policy has ended the run: a cancellation, a dead process, a store that failed."""

    rule: str
    reason: str
    call_id: str = ""  # a write that was about to begin. The turn then ends in good order
    error: ErrorFacts | None = None  # the exception, which may be a mistake of set-up


class Supposed(_Event, frozen=True):
    """A policy's test begins in mid-run, and supposes what no earlier event shows. The numbers are about a call."""

    labels: list[str] = []
    call_id: str = ""
    prior_failures: int = 0
    attempt: int = 0  # the one that is under way


Event = (
    Configured
    | RunStarted
    | RunResumed
    | Revised
    | RunReady
    | Inherited
    | Learnt
    | Recalled
    | Spent
    | Replied
    | RequestFailed
    | TurnOpened
    | CallAdded
    | Answered
    | Settled
    | CallDue
    | BreakerOpen
    | AttemptDue
    | TwinFound
    | QuotasInherited
    | RequestDue
    | QuotaSpent
    | QuotaUnchecked
    | Returned
    | Raised
    | CallEnded
    | CallDeferred
    | CallDropped
    | HostAnswered
    | HostRefused
    | HostExposed
    | HostRedacted
    | HostSaid
    | TurnEnded
    | HostEnded
    | Interrupted
    | Supposed
)
