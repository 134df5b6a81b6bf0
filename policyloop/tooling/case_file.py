"""The format of a `*.test.toml`, and its mistakes."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from policyloop.cel.spelling import suggest
from policyloop.checks.content import Json
from policyloop.core.decision import Status
from policyloop.policy import Finding, Policy, PolicyError
from policyloop.policy.model import Event
from policyloop.policy.shape import Count, Dollars, Name, Positive, Wait
from policyloop.policy.source import Place
from policyloop.policy.validation import Invalid, Shape
from policyloop.policy.variables import ErrorKind

MAX_TIMES = 10_000


def _json(value: Any) -> Any:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise Invalid("holds a date, a time, inf or nan, which JSON cannot", "put it in quotes") from None
    return value


_table = with_config(ConfigDict(extra="forbid", strict=True, allow_inf_nan=False))
_Object = Annotated[dict[str, Any], AfterValidator(_json)]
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
    result: Annotated[Any, AfterValidator(_json)]
    error: Error
    takes: Wait


@_table
class ScriptedCall(Attempt, total=False):
    tool: Name
    input: _Object
    first: list[Attempt]
    approve: bool


@_table
class Usage(TypedDict, total=False):
    input_tokens: Count
    output_tokens: Count
    cache_read_input_tokens: Count
    cache_creation_input_tokens: Count


@_table
class ScriptedTurn(TypedDict, total=False):
    calls: list[ScriptedCall]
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


@_table
class Repeats(TypedDict, total=False):
    failures: Count
    successes: Count


@_table
class Expect(TypedDict, total=False):
    action: Literal["continue", "retry", "feedback", "warn", "ask", "summarize", "trip"]
    status: Status
    rule: Name
    turns: Count
    decisions: list[Name]
    ran: list[Name]
    feedback: _Texts
    dlq: str
    unevaluable: Annotated[list[Name], Field(min_length=1)]


@_table
class Case(TypedDict, total=False):
    name: Name
    context: _Object
    expect: Expect
    turns: Annotated[list[ScriptedTurn], Field(min_length=1)]
    on: Event
    tool: Name
    input: _Object
    error: Error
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
    schemas: dict[str, _Object]
    cases: list[Case]


CASE_FILE, CASE = Shape(CaseFile), Shape(Case)

_OF_CALL = {"on", "run", "tool", "input", "prior_failures"}
_KEYS = {"tool_call": _OF_CALL, "tool_error": {*_OF_CALL, "error", "attempt"}, "turn": {"on", "run", "repeats"}}
_OF_RUNS = {"status", "turns", "decisions", "ran"}


def case_findings(case: Json, place: Place, policy: Policy, shared: Json) -> Iterator[Finding]:
    """What is wrong with a case of the right shape. `shared` is the top of its file."""
    if "on" not in case and "turns" not in case:
        yield place.finding("missing-key", "is neither an event nor a run", "give it `on` or `turns`")
        return
    kind = f"a `{case['on']}` event" if "on" in case else "a scripted run"
    misplaced: list[tuple[str, ...]] = [
        (key,) for key in case.keys() - _KEYS.get(case.get("on", ""), {"turns"}) - {"name", "context", "expect"}
    ]
    misplaced += [("expect", key) for key in case.get("expect", {}).keys() & (_OF_RUNS if "on" in case else {"action"})]
    for key in misplaced:
        yield place.at(*key).finding("misplaced-key", f"does not apply to {kind}", "take it out", on_key=True)
    yield from missing(
        case, place, *{"tool_call": ["tool"], "tool_error": ["tool", "error"]}.get(case.get("on", ""), ())
    )
    for index, past in enumerate(case.get("run", {}).get("history", ())):
        yield from missing(past, place.at("run", "history", index), "tool")
    for index, turn in enumerate(case.get("turns", ())):
        yield from _turn_findings(turn, place.at("turns", index), policy.uses_cost and "model" not in shared)
    for index, turn in enumerate(case.get("turns", ())[:-1]):
        if not (turn.get("calls") or "error" in turn or turn.get("stop_reason") == "pause_turn"):
            message = "is the model's last word, so the turns after it are never played"
            yield place.at("turns", index).finding("missing-key", message, "give it `calls`")
    yield from _context_findings(case.get("context", {}), place, policy, shared.get("context", {}))


def missing(table: Json, place: Place, *keys: str) -> Iterator[Finding]:
    return (place.finding("missing-key", f"has no `{key}`", "add it") for key in keys if key not in table)


def _turn_findings(turn: Json, place: Place, lacks_model: bool) -> Iterator[Finding]:
    if "usage" in turn and lacks_model:
        message = "cannot be priced, and the policy counts dollars"
        yield place.at("usage").finding("missing-key", message, 'put model = "..." at the top of the file')
    yield from _rivals_of_error(turn, place, "calls", "stop_reason", "usage")
    if turn.get("stop_reason") == "tool_use" and not turn.get("calls"):
        yield from missing({}, place, "calls")
    for index, call in enumerate(turn.get("calls", ())):
        yield from missing(call, place.at("calls", index), "tool")
        yield from _rivals_of_error(call, place.at("calls", index), "result")
        for number, attempt in enumerate(call.get("first", ())):
            yield from _rivals_of_error(attempt, place.at("calls", index, "first", number), "result")


def _rivals_of_error(table: Json, place: Place, *keys: str) -> Iterator[Finding]:
    for key in table.keys() & keys if "error" in table else ():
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
