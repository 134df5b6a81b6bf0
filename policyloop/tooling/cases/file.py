"""The format of a `*.test.toml`, and its mistakes."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from policyloop.cel.spelling import suggest
from policyloop.checks.content import Json
from policyloop.policy import Finding, Policy, PolicyError
from policyloop.policy.model import Action, Event
from policyloop.policy.shape import Count, Dollars, Name, Positive, Wait
from policyloop.policy.source import Place
from policyloop.policy.validation import Invalid, Shape
from policyloop.policy.variables import Effect, ErrorKind
from policyloop.session import Status

MAX_TIMES = 10_000
DEFAULT_NOW = datetime(2025, 1, 1, 12, tzinfo=UTC).timestamp()  # fixed, so that a test gives the same result every day


def _json(value: Any) -> Any:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise Invalid("holds a date, a time, inf or nan, which JSON cannot", "put it in quotes") from None
    return value


def _moment(value: object) -> float:
    with suppress(ValueError):
        moment = datetime.fromisoformat(value) if isinstance(value, str) else value
        if isinstance(moment, datetime) and moment.tzinfo and 1970 <= moment.year < 9000:
            return moment.timestamp()
    raise Invalid("expected a date and a time, with its offset", "write it like 2025-01-06T09:30:00Z")


_table = with_config(ConfigDict(extra="forbid", strict=True, allow_inf_nan=False))
_Object = Annotated[dict[str, Any], AfterValidator(_json)]
_Value = Annotated[Any, AfterValidator(_json)]
_Moment = Annotated[float, BeforeValidator(_moment)]
_Texts = Annotated[
    list[Name],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, str | list[str]),
]


@_table
class Error(TypedDict, total=False):
    kind: ErrorKind
    type: str
    status: Count
    code: str
    message: str
    field: str
    hint: str
    retry_after: Wait
    outcome_unknown: bool


@_table
class Attempt(TypedDict, total=False):
    result: _Value
    error: Error
    takes: Wait


@_table
class ScriptedCall(Attempt, total=False):
    tool: Name
    input: _Object
    first: list[Attempt]
    approve: bool
    answered_after: Wait
    server: bool


@_table
class Usage(TypedDict, total=False):
    input_tokens: Count
    output_tokens: Count
    cache_read_input_tokens: Count
    cache_creation_input_tokens: Count


@_table
class ScriptedTurn(TypedDict, total=False):
    prompt: Name
    calls: list[ScriptedCall]
    answer: str
    stop_reason: Literal["tool_use", "end_turn", "max_tokens", "refusal", "pause_turn"]
    usage: Usage
    error: Error
    takes: Wait
    times: Annotated[int, Field(ge=1, le=MAX_TIMES)]


@_table
class Past(TypedDict, total=False):
    tool: Name
    input: _Object
    ok: bool
    outcome_unknown: bool
    result: _Value
    age: Wait


@_table
class Run(TypedDict, total=False):
    turn: Positive
    tool_calls: Count
    total_tokens: Count
    context_tokens: Count
    cost_usd: Dollars
    elapsed: Wait
    depth: Count
    history: list[Past]
    labels: list[Name]
    prompt: Name


@_table
class Repeats(TypedDict, total=False):
    failures: Count
    successes: Count
    same_error: Count
    failed_turns: Count


@_table
class Expect(TypedDict, total=False):
    action: Literal["continue", "retry", Action]
    status: Status
    rule: Name
    turns: Count
    decisions: list[Name]
    shadow: list[Name]
    ran: list[Name]
    input: _Object
    inputs: list[_Object]
    labels: list[Name]
    feedback: _Texts
    hidden: _Texts
    dlq: str
    unevaluable: Annotated[list[Name], Field(min_length=1)]


@_table
class Case(TypedDict, total=False):
    name: Name
    context: _Object
    now: _Moment
    system: str
    quotas_spent: list[Name]
    expect: Expect
    turns: Annotated[list[ScriptedTurn], Field(min_length=1)]
    on: Event
    tool: Name
    input: _Object
    error: Error
    result: _Value
    answer: str
    attempt: Positive
    prior_failures: Count
    repeats: Repeats
    run: Run


@_table
class CaseFile(TypedDict, total=False):
    version: Literal[1]
    policy: Name
    model: Name
    context: _Object
    now: _Moment
    system: str
    schemas: dict[str, _Object]
    effects: dict[str, Effect]
    cases: list[Case]


CASE_FILE, CASE = Shape(CaseFile), Shape(Case)


class _Kind(NamedTuple):
    """The keys that only some kinds of case have."""

    keys: set[str]
    required: tuple[str, ...]
    expects: set[str]


_OF_CALL = {"on", "run", "tool", "input", "prior_failures"}
_KINDS = {
    "tool_call": _Kind(_OF_CALL, ("tool",), {"action", "input"}),
    "tool_error": _Kind({*_OF_CALL, "error", "attempt"}, ("tool", "error"), {"action"}),
    "tool_result": _Kind({*_OF_CALL, "result", "attempt"}, ("tool",), {"action"}),
    "turn": _Kind({"on", "run", "repeats"}, (), {"action"}),
    "finish": _Kind({"on", "run", "answer"}, ("answer",), {"action"}),
    "": _Kind({"turns"}, (), {"status", "turns", "ran", "inputs"}),
}
_OF_EVERY_CASE = {"name", "context", "now", "system", "quotas_spent", "expect"}
_EXPECTED_OF_SOME = {key for kind in _KINDS.values() for key in kind.expects}


def case_findings(case: Json, place: Place, policy: Policy, shared: Json) -> Iterator[Finding]:
    """What is wrong with a case of the right shape. `shared` is the top of its file."""
    if "on" not in case and "turns" not in case:
        yield place.finding("missing-key", "is neither an event nor a run", "give it `on` or `turns`")
        return
    kind = _KINDS[case.get("on", "")]
    what = f"a `{case['on']}` event" if "on" in case else "a scripted run"
    misplaced: list[tuple[str, ...]] = [(key,) for key in case.keys() - kind.keys - _OF_EVERY_CASE]
    misplaced += [("expect", key) for key in case.get("expect", {}).keys() & (_EXPECTED_OF_SOME - kind.expects)]
    for key in misplaced:
        yield place.at(*key).finding("misplaced-key", f"does not apply to {what}", "take it out", on_key=True)
    yield from missing(case, place, *kind.required)
    quotas = [quota.name for quota in policy.quotas]
    for index, name in enumerate(case.get("quotas_spent", ())):
        if name not in quotas:
            at = place.at("quotas_spent", index)
            yield at.finding("bad-value", f"the policy has no quota `{name}`", suggest(name, quotas))
    for index, past in enumerate(case.get("run", {}).get("history", ())):
        yield from _past_findings(past, place.at("run", "history", index))
    for index, turn in enumerate(case.get("turns", ())):
        yield from _turn_findings(turn, place.at("turns", index), policy, shared)
    for index, (turn, following) in enumerate(pairwise(case.get("turns", ()))):
        # An `answer` may be sent back to the model, which then gets another turn.
        goes_on = turn.get("calls") or turn.keys() & {"error", "answer"} or turn.get("stop_reason") == "pause_turn"
        if not goes_on and "prompt" not in following:
            message = "is the model's last word, so the turns after it are never played"
            yield place.at("turns", index).finding("missing-key", message, "give it `calls`")
    yield from _context_findings(case.get("context", {}), place, policy, shared.get("context", {}))


def missing(table: Json, place: Place, *keys: str) -> Iterator[Finding]:
    return (place.finding("missing-key", f"has no `{key}`", "add it") for key in keys if key not in table)


def _past_findings(past: Json, place: Place) -> Iterator[Finding]:
    yield from missing(past, place, "tool")
    if "result" in past and (past.get("outcome_unknown") or not past.get("ok", True)):
        yield place.at("result").finding("misplaced-key", "only a success has one", "take it out", on_key=True)


def _turn_findings(turn: Json, place: Place, policy: Policy, shared: Json) -> Iterator[Finding]:
    if "usage" in turn and policy.uses_cost and "model" not in shared:
        message = "cannot be priced, and the policy counts dollars"
        yield place.at("usage").finding("missing-key", message, 'put model = "..." at the top of the file')
    yield from _not_with_error(turn, place, "calls", "answer", "stop_reason", "usage")
    if turn.get("stop_reason") == "tool_use" and not turn.get("calls"):
        yield from missing({}, place, "calls")
    for index, call in enumerate(turn.get("calls", ())):
        yield from missing(call, place.at("calls", index), "tool")
        yield from _not_with_error(call, place.at("calls", index), "result")
        for number, attempt in enumerate(call.get("first", ())):
            yield from _not_with_error(attempt, place.at("calls", index, "first", number), "result")
        if call.get("server"):
            yield from _server_call_findings(call, place.at("calls", index), policy)


def _server_call_findings(call: Json, place: Place, policy: Policy) -> Iterator[Finding]:
    for key in call.keys() & {"first", "takes", "approve", "answered_after"}:
        yield place.at(key).finding("misplaced-key", "does not apply to a server tool", "take it out", on_key=True)
    if not policy.tool(call.get("tool", "")).allow:
        message = "the policy does not allow this tool, so the API is never offered it"
        yield place.at("server").finding("bad-value", message, "take the call out")


def _not_with_error(table: Json, place: Place, *keys: str) -> Iterator[Finding]:
    if "error" in table:
        for key in table.keys() & keys:
            yield place.at(key).finding("misplaced-key", "cannot go with `error`", "keep one", on_key=True)


def _context_findings(own: Json, place: Place, policy: Policy, shared: Json) -> Iterator[Finding]:
    given = {name: place.source.at("context", name) for name in shared} | {n: place.at("context", n) for n in own}
    if undeclared := given.keys() - policy.context.keys():
        for name in undeclared:
            help = suggest(name, policy.context, "declare it under the policy's [context]")
            yield given[name].finding("unknown-key", "the policy does not declare it", help, on_key=True)
        return
    try:
        policy.check_context(shared | own)
    except PolicyError as error:
        at = place.at("context") if own or not shared else place.source.at("context")
        yield at.finding("bad-value", "; ".join(str(error).splitlines()), "set it under `context`")
