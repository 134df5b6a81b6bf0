"""What `decide` answers with. Each change holds all that `apply` needs to carry it out with no policy at hand."""

from typing import Literal

from msgspec import Struct

from policyloop.checks.content import Content, Json
from policyloop.core.accounts import Share, Spending
from policyloop.core.call import Answer, Call
from policyloop.core.decision import Decision
from policyloop.core.limit import Limit
from policyloop.core.memory import Claim, Identity, Past
from policyloop.policy.variables import Effect, ErrorFacts


class _Change(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Decided(_Change, frozen=True):
    """A decision that users see."""

    decision: Decision
    ends_run: bool = False


class Shadowed(_Change, frozen=True):
    """What a shadow rule or a shadow policy would have decided."""

    decision: Decision


class End(_Change, frozen=True):
    """An earlier decision ends the run now."""

    decision: Decision


class Abort(_Change, frozen=True):
    """The run was set up wrongly. Its error is raised, and nothing is stored."""


class Govern(_Change, frozen=True):
    """The policy and the budget that the run is under from now on."""

    name: str
    revision: str
    limits: list[Limit]
    counts_dollars: bool = False
    has_finish_rules: bool = False


class Price(_Change, frozen=True):
    """What the charges cost that had no price yet, this event's included."""

    dollars: float


class Extend(_Change, frozen=True):
    """The history is its first `keep` messages, and then these."""

    keep: int
    messages: list[Json]


class Instruct(_Change, frozen=True):
    """Say something to the model, in the message with the results if that is still `unsent`."""

    text: str
    unsent: bool = False
    asks_for_summary: bool = False
    has_notices: bool = False  # the text holds those that were waiting


class Mend(_Change, frozen=True):
    """Send later requests with this change. See `mending.py`."""

    mend: Json


class Take(_Change, frozen=True):
    """Take a reply as the next turn. `content` is what the API will accept back."""

    content: list[Json]
    stop_reason: str
    is_summary: bool = False  # which is no turn


class Correct(_Change, frozen=True):
    """A final reply is sent back to the model."""

    hint: str


class Conclude(_Change, frozen=True):
    """The run's answer. With None, the engine writes a summary itself."""

    text: str | None


class Read(_Change, frozen=True):
    """How a call is understood. `given` and `input` are None where they are what the model wrote."""

    call_id: str
    fingerprint: str
    effect: Effect = "write"
    identity: Identity | None = None
    given: Json | None = None
    input: Json | None = None
    is_likely_read: bool = False
    is_polling: bool = False
    errors: list[ErrorFacts] = []  # why it is invalid
    labels: list[str] = []


class Ask(_Change, frozen=True):
    call_id: str
    rule: str
    reason: str
    expires_at: float | None = None
    digest: str = ""  # if it is not the call's own


class Hear(_Change, frozen=True):
    """A question has its answer. An `edit` takes the place of the input that the model wrote."""

    call_id: str
    answer: Answer
    edit: Json | None = None


class Resolve(_Change, frozen=True):
    """A write's outcome is no longer unknown. The model is to hear the `notice`."""

    run_id: str
    write_id: str
    happened: bool
    result: str
    notice: str


class FallBack(_Change, frozen=True):
    model: str


class Admit(_Change, frozen=True):
    """The call may run, and counts against the budget."""

    call_id: str
    idempotency_key: str = ""
    breaker_key: str = ""
    claim: Claim | None = None
    shares: list[Share] = []


class Postpone(_Change, frozen=True):
    """The call stays admitted, and its first attempt is to begin again after a wait."""

    call_id: str
    seconds: float


class Reserve(_Change, frozen=True):
    """What the run has reserved of its quotas on requests, and what it has settled."""

    spending: Spending


class Withdraw(_Change, frozen=True):
    """The call was admitted, and has not run."""

    call_id: str


class Refuse(_Change, frozen=True):
    """The call gets this error in place of an attempt."""

    call_id: str
    status: Literal["invalid", "refused", "skipped", "failed"]
    error: ErrorFacts


class Begin(_Change, frozen=True):
    call_id: str


class Succeed(_Change, frozen=True):
    call_id: str
    content: Content
    novelty: str = ""
    is_redacted: bool = False


class Label(_Change, frozen=True):
    call_id: str
    labels: list[str]


class StopAfter(_Change, frozen=True):
    call_id: str
    decision: Decision


class Matched(_Change, frozen=True):
    """What came of a result that is not kept as the rules saw it. It changes nothing, and is for a replay."""

    rules: dict[str, str]  # each rule or setting that held, or else why it could not be evaluated


class Fail(_Change, frozen=True):
    call_id: str
    error: ErrorFacts
    advice: str = ""
    retry_in: float | None = None


class Note(_Change, frozen=True):
    """Add a hint to a call's result."""

    call_id: str
    text: str


class Settle(_Change, frozen=True):
    """The call's result is final, and the call joins the chat's memory."""

    call_id: str
    keeps_content: bool = True


class Remember(_Change, frozen=True):
    """A call that was made elsewhere joins the chat's memory."""

    past: Past
    is_charged: bool = False


class Count(_Change, frozen=True):
    """A turn from before a framework's pause counts towards loops."""

    calls: list[Call]


class HearUser(_Change, frozen=True):
    """A user's message came after the calls that are remembered so far."""


class Close(_Change, frozen=True):
    """The turn, or the one call that is a turn, joins the history. `unanswered` is the result of calls never read."""

    call_id: str = ""
    unanswered: str = ""


class Drop(_Change, frozen=True):
    """The call leaves no trace."""

    call_id: str


class Hold(_Change, frozen=True):
    """Where each call is a turn: refuse the calls with this fingerprint for a time. With "", refuse every call."""

    fingerprint: str
    decision: Decision
    until: float


class Forget(_Change, frozen=True):
    """For a chat with no end in sight: keep the latest `calls` of each kind, and none from before `since`."""

    since: float
    calls: int
    messages: int
    prompts: int = 0  # of the user's, from before those messages


Change = (
    Decided
    | Shadowed
    | End
    | Abort
    | Govern
    | Price
    | Extend
    | Instruct
    | Mend
    | Take
    | Correct
    | Conclude
    | Read
    | Ask
    | Hear
    | Resolve
    | FallBack
    | Admit
    | Postpone
    | Reserve
    | Withdraw
    | Refuse
    | Begin
    | Succeed
    | Label
    | StopAfter
    | Matched
    | Fail
    | Note
    | Settle
    | Remember
    | Count
    | HearUser
    | Close
    | Drop
    | Hold
    | Forget
)
