"""All that a chat knows, as one value. Only `apply` changes it."""

from copy import copy
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from policyloop.checks.attachments import Tally
from policyloop.checks.content import Json, blocks_of, text_of
from policyloop.core.accounts import Spending
from policyloop.core.call import Call
from policyloop.core.decision import Decision, FailedCall, PendingCall, Stop
from policyloop.core.events import Event, Scope
from policyloop.core.limit import Limit
from policyloop.core.memory import Memory
from policyloop.core.repeats import Counts
from policyloop.core.usage import Charge
from policyloop.policy.variables import Effect


class Reply(Struct):
    """The reply whose turn is open. It joins the messages together with its results."""

    content: list[Json]
    stop_reason: str


class Run(Struct, kw_only=True, omit_defaults=True):
    """The chat's current run. It lasts through pauses and resumes."""

    id: str = ""
    key: str = ""  # the caller's name for the message that began it
    scope: Scope = "loop"
    depth: int = 0
    context: Json = {}
    policy: dict[str, str] = {}  # its name and revision
    first_message: int = 0  # the index of its first reply among the messages
    earlier_messages: int = 0  # how many the chat had before this run's own
    first_call: int = 0  # the index of its first call in the history
    claims_writes: bool = False
    reply_key: str = ""  # a framework's name for the latest reply
    letter_id: str = ""  # the id of the letter or pause that it would leave now
    first_letter_id: str = ""
    unchecked_letter_id: str = ""  # of a letter that was resumed though it has an unknown write
    target: str = ""  # of the letter that was resumed

    # What it has spent. Sub-agents count in all but `turn`.
    began: float = 0.0  # moved forward by the length of each pause
    seconds: float = 0.0
    turn: int = 0
    tree_turns: int = 0
    tool_calls: int = 0
    calls_by_tool: dict[str, int] = {}
    total_tokens: int = 0
    ledger: list[Charge] = []
    dollars: float = 0.0  # for the first `priced` charges of the ledger
    priced: int = 0
    counts_dollars: bool = False
    has_finish_rules: bool = False

    # What it may spend, and what the next request is likely to cost.
    limits: list[Limit] = []
    inherited: list[Limit] = []
    grant: dict[str, float] = {}
    is_abandoned: bool = False  # a run above it was cancelled
    last_charge: Charge | None = None
    context_tokens: int = 0
    spending: Spending | None = None  # under quotas on requests
    growth: int = 0  # of the conversation in the last turn, in tokens

    fallbacks: list[str] = []  # the models that it has fallen back to; the last is in use
    output_schema: Json | None = None
    container_expires_at: float | None = None
    notices: list[str] = []  # for the model, as soon as it can be told anything

    counts: Counts = field(default_factory=Counts)
    decisions: list[Decision] = []
    shadow_decisions: list[Decision] = []
    failed_calls: list[FailedCall] = []
    failed_requests: int = 0  # in a row
    mends_in_a_row: int = 0
    corrections: int = 0
    correction: str = ""  # what the model was told of its last reply, if that was sent back
    has_acted: bool = False  # since it was started or resumed; until then an error may be a mistake of set-up
    turn_has_unknown: bool = False

    ending: Decision | None = None
    is_aborted: bool = False
    interrupted_tool: str = ""  # whose call was under way when the run was ended from outside
    wants_summary: bool = False  # the next reply is the forced summary
    told_to_stop: bool = False
    text: str | None = None  # the answer
    resumed_from: Decision | None = None  # the ending that was last lifted
    stops: dict[str, Stop] = {}  # by fingerprint; "" stops every call
    idle_since: float = 0.0  # where each call is a turn: when the last one ended that no stop held back

    trace: list[Event] = []  # its events, for replay

    @property
    def is_over(self) -> bool:
        """Whether there is to be no further request."""
        return self.is_aborted or (self.ending is not None and not self.wants_summary)


class State(Struct, kw_only=True, omit_defaults=True):
    chat_id: str
    name: str = ""  # under which the chat is kept in a store, if it is
    at: float = 0.0  # the time of the last event
    messages: list[Json] = []
    # Facts about the messages, so that no step has to read them all.
    call_ids: set[str] = set()
    attachments: Tally = Tally()
    has_server_calls: bool = False
    has_cache_marks: bool = False
    prompts: list[int] = []  # the indexes of those that the user wrote
    inherited_words: list[str] = []  # for a sub-agent: what people said to the runs above it
    mends: list[Json] = []  # to the copy of them that is sent
    request: Json = {}  # the API's keywords, less the connection's settings and credentials
    system: Any = None
    tools: list[Json] = []
    effects: dict[str, Effect] = {}
    keyed_tools: list[str] = []  # those whose code takes an idempotency key
    keys: set[str] = set()  # of the messages that have begun a run
    memory: Memory = field(default_factory=Memory)
    run: Run = field(default_factory=Run)
    reply: Reply | None = None
    calls: dict[str, Call] = {}  # those of the open turn, in the order asked

    @property
    def questions(self) -> list[PendingCall]:
        if self.run.spending and self.run.spending.question:
            return [self.run.spending.question]
        return [call.question for call in self.calls.values() if call.question]

    @property
    def is_kept_by_framework(self) -> bool:
        """Whether the state is rebuilt from a framework's history. A stepwise session's is in the store."""
        return self.run.scope == "framework" and not self.name

    @property
    def is_safely_over(self) -> bool:
        """Whether a stored chat has its answer or its question, so that an interruption now takes nothing away."""
        ending = self.run.ending
        return bool(self.name and ending and ending.action in ("complete", "ask") and not self.running_calls())

    def seconds_at(self, at: float) -> float:
        """How long the run has taken by then. Time that is the user's does not count."""
        run = self.run
        if run.scope == "calls" and not self.calls:
            return run.seconds
        if run.scope == "framework" and self.questions and not self.running_calls():
            return run.seconds
        return round(at - run.began, 6)

    def running_calls(self) -> list[Call]:
        return [call for call in self.calls.values() if call.status == "running"]

    def write_in_the_way(self, call: Call) -> Call | None:
        """The write that must end before this one is judged, where a host may bring calls side by side."""
        if call.is_read or call.status != "new":
            return None
        return next((other for other in self.running_calls() if not other.is_read), None)

    @property
    def prompt(self) -> str:
        """The text of the user's latest message."""
        is_there = self.prompts and self.prompts[-1] < len(self.messages)
        return text_of(blocks_of(self.messages[self.prompts[-1]]["content"])) if is_there else ""

    @property
    def decisions(self) -> list[Decision]:
        unclosed = [decision for call in self.calls.values() for decision in call.decisions]
        return sorted([*self.run.decisions, *unclosed], key=lambda decision: decision.turn)

    @property
    def target(self) -> str:
        """Where the run is dead-lettered, or "" if it is not. A letter that is resumed but not finished stays one."""
        run, ending = self.run, self.run.ending
        if ending is None or ending.action == "ask":
            return ""
        if ending.action == "trip" or self.memory.to_check:
            return ending.dlq or run.target or "default"
        return "" if ending.action == "complete" else ending.dlq or run.target

    @property
    def letter_id(self) -> str:
        """Completing does not close the letter of a write that nobody has looked into. The run stays that letter."""
        run = self.run
        if run.ending and run.ending.action == "complete" and self.memory.to_check:
            return run.unchecked_letter_id or run.letter_id
        return run.letter_id

    def batches(self) -> list[list[Call]]:
        """The calls still to run. Reads that follow one another run together, and any other call runs alone."""
        batches: list[list[Call]] = []
        for call in self.turn_calls():
            if call.is_settled:
                continue
            if call.effect == "read" and batches and batches[-1][0].effect == "read":
                batches[-1].append(call)
            else:
                batches.append([call])
        return batches

    def turn_calls(self, call_id: str = "") -> list[Call]:
        """The calls of the open turn, or the one that is a turn by itself."""
        if call_id:
            return [self.calls[call_id]]
        return [call for call in self.calls.values() if call.is_listed]

    def begins_turn(self, call_id: str) -> bool:
        """Whether a call that a host brings is the first of a turn for which we saw no reply."""
        if call_id in self.calls or self.reply:
            return False
        return self.run.scope == "calls" or not self.calls

    def stop_for(self, call: Call, at: float) -> Stop | None:
        """The stop that holds for a call, where each call is a turn. One for a loop ends when there is progress."""
        if "" in self.run.stops:
            return self.run.stops[""]
        stop = self.run.stops.get(call.fingerprint)
        return stop if stop and at < stop.until else None

    def without_trace(self) -> "State":
        return replace(self, run=replace(self.run, trace=[]))

    def fork(self) -> "State":
        """A copy to which events can be applied while this one stays as it is."""
        fork: State = _with_own_containers(self)
        fork.memory = _with_own_containers(self.memory)
        fork.run = _with_own_containers(self.run)
        fork.run.counts = _with_own_containers(self.run.counts)
        fork.calls = {call_id: _with_own_containers(call) for call_id, call in self.calls.items()}
        return fork


def _with_own_containers(struct: Any) -> Any:
    twin = copy(struct)
    for name in struct.__struct_fields__:
        value = getattr(struct, name)
        if type(value) in (list, dict, set):
            setattr(twin, name, value.copy())
    return twin
