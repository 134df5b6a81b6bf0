"""The keys that a policy file may hold. This one declaration feeds the loader and the JSON Schema.

Any key may be left out of a file, since another may set it: what is required is checked after merging.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, WithJsonSchema, with_config
from typing_extensions import TypedDict

from policyloop.cel import CelError
from policyloop.cel.functions.strings import compile_regex
from policyloop.cel.spelling import suggest
from policyloop.policy.context import SYNONYMS, TYPES, type_name, widen
from policyloop.policy.model import Action, Event
from policyloop.policy.validation import Invalid, Shape
from policyloop.policy.variables import Effect

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_AMOUNT = r"([0-9]+(?:\.[0-9]+)?) ?(ms|s|m|h|d) ?"
MAX_QUOTA = 10**12  # a store counts in millionths, and in 64 bits
_TARGET = re.compile(r"\$\{|(sqlite|postgres|postgresql|amqps?|https?)(\+\w+)?:", re.IGNORECASE)


def parse_duration(text: object) -> float:
    """Seconds, from a text such as "1h30m"."""
    if not isinstance(text, str) or not re.fullmatch(f"(?:{_AMOUNT})+", text):
        raise Invalid("expected a duration with a unit", 'write it like "500ms", "5s", "2m", "1h30m" or "1d"')
    seconds = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, text))
    if seconds > 365 * _UNITS["d"]:
        raise Invalid("is longer than the limit of 365 days", "shorten it")
    return round(seconds, 9)


def _not_zero(seconds: float) -> float:
    if not seconds:
        raise Invalid("must be longer than zero", "for no limit in practice, give a long one")
    return seconds


def _whole(value: object) -> object:
    """TOML reads 4e5 as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _version(value: object) -> object:
    if type(value) is not int or value != 1:
        raise Invalid("this policyloop reads only version 1", "write `version = 1`, or upgrade policyloop")
    return value


def _rule_id(text: str) -> str:
    if not re.fullmatch(r"[\w-]+", text):
        raise Invalid("an id is made of letters, digits, - and _", "rename it; ids with dots are the engine's own")
    return text


def _input_path(text: str) -> str:
    if not all(text.split(".")):
        raise Invalid("expected the path of an input field", 'write it like "request_id" or "meta.trace"')
    return text


def _pattern(text: str) -> str:
    try:
        if compile_regex(text).search(b""):
            raise Invalid("matches the empty text", "make it match at least one character")
    except CelError as error:
        raise Invalid(error.problems[0].message, error.problems[0].help) from None
    return text


def _url(text: str) -> str:
    if not _TARGET.match(text):
        raise Invalid("is not a known kind of target", 'use sqlite:, postgresql:, amqp:, https: or "${VAR}"')
    return _variables(text)


def _variables(text: str) -> str:
    if "${" in re.sub(r"\$\{[A-Za-z_]\w*\}", "", text):
        raise Invalid("has a malformed variable", "write it as ${NAME}, with no default value")
    return text


def _plain(value: Any) -> Any:
    kind = type_name(value)
    if kind not in TYPES:
        raise Invalid("dates and times are not supported", "put it in quotes, and read it with timestamp()")
    if kind == "int" and value.bit_length() > 63:
        raise Invalid("does not fit in 64 bits", "write it as a float")
    for item in value.values() if kind == "map" else value if kind == "list" else ():
        _plain(item)
    return value


def _context_value(value: Any) -> dict[str, Any]:
    if not isinstance(_plain(value), dict):
        return {"type": type_name(value), "default": value}
    for key in value:
        if key not in ("type", "default"):
            help = suggest(key, ("type", "default"), "use `type` and `default`; a map goes in { default = { ... } }")
            raise Invalid("unknown key", help, key, name="unknown-key")
    kind = str(value.get("type", type_name(value.get("default"))))
    kind = SYNONYMS.get(kind, kind)
    if kind not in TYPES:
        raise Invalid("expected the name of a type", suggest(kind, TYPES), "type")
    default = widen(value.get("default"), kind)
    if default is not None and type_name(default) != kind:
        raise Invalid(f"expected a value of type {kind}", "change the default or the type", "default")
    return {"type": kind, "default": default}


def _about(description: str) -> Any:
    return Field(description=description)


_DURATION_SCHEMA = WithJsonSchema({"type": "string", "pattern": f"^({_AMOUNT})+$"})
_CONTEXT_TABLE = {"properties": {"type": {"enum": [*TYPES, *SYNONYMS]}, "default": {}}, "additionalProperties": False}

Wait = Annotated[float, BeforeValidator(parse_duration), _DURATION_SCHEMA]
Duration = Annotated[float, BeforeValidator(parse_duration), AfterValidator(_not_zero), _DURATION_SCHEMA]
Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Positive = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_whole)]
Dollars = Annotated[float, Field(ge=0)]
Name = Annotated[str, Field(min_length=1)]
InputPaths = list[Annotated[str, AfterValidator(_input_path)]]
Classes = Annotated[list[Name], _about("Retry classes, tried in order.")]
Target = Annotated[Name, _about("The [dlq] target that takes the letter. A summary leaves one only if this is set.")]


class Budget(TypedDict, total=False):
    max_turns: Annotated[Positive, _about("Model requests in a run. A forced summary is one more.")]
    max_tree_turns: Annotated[Positive, _about("Model requests in a run and its sub-agents together.")]
    max_tool_calls: Annotated[Count, _about("Calls started in a run.")]
    max_total_tokens: Annotated[Positive, _about("Input, output, cache read and cache write tokens.")]
    max_cost_usd: Annotated[float, Field(gt=0), _about("Dollars, at list prices or those of [prices].")]
    max_duration: Annotated[Duration, _about("A run's time, without pauses.")]
    max_depth: Annotated[Count, _about("How deep runs started inside tools may nest.")]
    on_exhausted: Annotated[Literal["summarize", "trip"], _about("What happens when a budget is spent.")]
    summary_tokens: Annotated[Positive, _about("Output kept in reserve under a token or dollar budget.")]
    dlq: Target


class Model(TypedDict, total=False):
    retry: Classes
    cache: Annotated[bool, _about("Use prompt caching once a run goes past its first turn.")]
    max_mends: Annotated[Count, _about("Times in a row that a request which the API refuses is mended and sent again.")]
    fallback: Annotated[list[Name], _about("Models to go on with, in order, once the retries are spent.")]
    max_corrections: Annotated[Count, _about("How often in a run a final reply may be sent back to the model.")]


class Approvals(TypedDict, total=False):
    expires: Annotated[Duration, _about("How long a question can be approved, unless its rule says.")]
    program_waits: Annotated[Duration, _about("The same, for a call made by a program in the API's container.")]


class Recovery(TypedDict, total=False):
    checkpoints: Annotated[
        Literal[True, False, "writes"],
        _about('Store a run as it goes: from its first request (true), its first write ("writes"), or never (false).'),
    ]
    lease: Annotated[Duration, _about("A process silent for this long is taken for dead.")]


class Mcp(TypedDict, total=False):
    trust_annotations: Annotated[bool, _about("Take a tool's effect from its server where the policy sets none.")]
    idle_reset: Annotated[Duration, _about("The proxy starts a new run after this long without a call.")]
    stop_repeats: Annotated[bool, _about("The proxy stops loops and repeated writes, though it cannot see progress.")]
    remember_writes: Annotated[Duration, _about("How long the proxy remembers a write.")]


Patterns = list[Annotated[str, AfterValidator(_pattern)]]


class Errors(TypedDict, total=False):
    short_chars: Annotated[Positive, _about("A longer message is read only at the start of its first line.")]
    harmless: Annotated[Patterns, _about("RE2 patterns for words to take out of a message before it is read.")]
    timeouts: Annotated[Patterns, _about("RE2 patterns for a message that tells of a timeout.")]
    outages: Annotated[Patterns, _about("RE2 patterns for a message that tells of a 5xx or a lost connection.")]
    unknown: Annotated[Patterns, _about("RE2 patterns for any other message that leaves a write in doubt.")]


class Redact(TypedDict, total=False):
    patterns: Annotated[list[Annotated[str, AfterValidator(_pattern)]], _about("RE2 patterns to scrub from errors.")]
    named: Annotated[
        dict[str, Annotated[str, AfterValidator(_pattern)]], _about("RE2 patterns that a tool's `redact` can name.")
    ]


class Price(TypedDict, total=False):
    input_mtok: Dollars
    output_mtok: Dollars
    cache_read_mtok: Dollars
    cache_write_mtok: Dollars


class Retry(TypedDict, total=False):
    when: Annotated[str, _about("CEL: the failures that this class retries.")]
    max_attempts: Annotated[Positive, _about("All of a call's attempts, the first included.")]
    initial_backoff: Annotated[Wait, _about("The first wait. Later ones grow exponentially, with jitter.")]
    max_backoff: Annotated[Wait, _about("The longest wait. A longer Retry-After ends the retries.")]


class EffectDefaults(TypedDict, total=False):
    retry: Classes


class Effects(TypedDict, total=False):
    read: EffectDefaults
    idempotent: EffectDefaults
    write: EffectDefaults
    likely_reads: Annotated[list[Name], _about("Globs. An undeclared tool with such a name may be repeated.")]
    likely_writes: Annotated[list[Name], _about("Globs. A tool with such a name is never a likely read.")]


class Writes(TypedDict, total=False):
    incidental_fields: Annotated[list[Name], _about("Input fields that do not tell one write from another.")]
    prose_words: Annotated[Positive, _about("A text of this many plain words does not tell one write from another.")]
    max_unknown_in_a_row: Annotated[Positive, _about("Timeouts and outages in a row that close a tool for the run.")]


class Fingerprint(TypedDict, total=False):
    ignore: Annotated[InputPaths, _about("Input fields that do not make a call different.")]
    only: Annotated[InputPaths, Field(min_length=1), _about("The only input fields that make a call different.")]
    key: Annotated[str, _about("CEL: calls with the same value are the same call.")]
    result: Annotated[str, _about("CEL: a result with a new value is progress.")]


class Breaker(TypedDict, total=False):
    failures: Annotated[Positive, _about("Timeouts and outages that open the breaker.")]
    cooldown: Annotated[Duration, _about("How long it stays open before one probe goes through.")]
    key: Annotated[str, _about("CEL: keep one breaker for each value.")]


class Tool(TypedDict, total=False):
    effect: Annotated[Effect, _about("Whether a call changes anything, and can safely be made twice.")]
    allow: Annotated[bool, _about("With false, the tool is not offered to the model, and a call of it is refused.")]
    labels: Annotated[list[Name], _about("They join run.labels once a result of this tool has come.")]
    redact: Annotated[list[Name], _about("The kinds of data to hide in its results and errors.")]
    timeout: Annotated[Duration, _about("The time for one attempt.")]
    retry: Classes
    max_calls: Annotated[Count, _about("Calls of this tool in a run.")]
    max_result_chars: Annotated[Positive, _about("A longer result keeps its head and tail.")]
    max_concurrency: Annotated[Positive, _about("Calls of this tool running at once.")]
    strict: Annotated[bool, _about("Ask the API for strict tool use.")]
    polling: Annotated[bool, _about("Repeated successes are not a loop.")]
    inline: Annotated[bool, _about("Run on the caller's thread, without a timeout.")]
    on_unknown: Annotated[Literal["refuse", "ask", "warn"], _about("When a write of unknown outcome is asked again.")]
    on_repeat: Annotated[Literal["refuse", "ask", "allow"], _about("When a write that just succeeded is asked again.")]
    once: Annotated[bool, _about("The same call may succeed only once in a chat.")]
    failed_when: Annotated[str, _about("CEL: results that are really failures.")]
    idempotency_key: Annotated[str, _about("CEL: the key that the tool finds in its CallContext.")]
    fingerprint: Annotated[Fingerprint, _about("What makes two calls the same.")]
    breaker: Annotated[Breaker, _about("Stop calling a tool that is down, across runs.")]


class Rule(TypedDict, total=False):
    id: Annotated[str, AfterValidator(_rule_id), _about("The name that decisions and outcomes give.")]
    on: Annotated[Event, _about("The event at which the rule is tried.")]
    tools: Annotated[list[Name], Field(min_length=1), _about("Names or globs. Without it, every tool.")]
    when: Annotated[str, _about("CEL. Without it, the rule always matches.")]
    action: Annotated[Action, _about("What happens when the rule matches.")]
    mode: Annotated[Literal["enforce", "shadow"], _about("A shadow rule is recorded, and changes nothing.")]
    labels: Annotated[list[Name], Field(min_length=1), _about("For `label`: the labels that join run.labels.")]
    set: Annotated[dict[str, str], Field(min_length=1), _about("For `rewrite`: CEL for each input field to set.")]
    expires: Annotated[Duration, _about("For `ask`: how long the question can be approved.")]
    hint: Annotated[Name, _about("The name of a text in [hints], for the model.")]
    reason: Annotated[str, _about("A sentence for the outcome and the logs.")]
    dlq: Target


QuotaCount = Annotated[int, Field(ge=0, le=MAX_QUOTA), BeforeValidator(_whole)]
QuotaAmount = Annotated[float, Field(ge=0, le=MAX_QUOTA)]


class Quota(TypedDict, total=False):
    per: Annotated[Duration, _about("No span of this length holds more than the limit.")]
    key: Annotated[str, _about("CEL: each value is counted apart. Without it, all share one count.")]
    max_cost_usd: Annotated[QuotaAmount, _about("Dollars for requests to the model.")]
    max_total_tokens: Annotated[QuotaCount, _about("Input, output, cache read and cache write tokens.")]
    max_runs: Annotated[QuotaCount, _about("Runs begun. Each message of a chat begins one.")]
    tools: Annotated[list[Name], Field(min_length=1), _about("Names or globs whose calls count. Without it, all.")]
    max_calls: Annotated[QuotaCount, _about("Calls of those tools.")]
    amount: Annotated[str, _about("CEL: the number that a call counts for, under max_amount.")]
    max_amount: Annotated[QuotaAmount, _about("The sum of the calls' amounts.")]
    on_exhausted: Annotated[Literal["feedback", "wait", "ask", "trip"], _about("What happens when too little is left.")]


class Dlq(TypedDict, total=False):
    url: Annotated[str, AfterValidator(_url), _about("A database, a queue or a webhook. ${VAR} is expanded.")]
    secret: Annotated[Name, AfterValidator(_variables), _about("Makes it a webhook, and signs it. Write it as ${VAR}.")]
    pauses: Annotated[bool, _about("Send it a notice when a run waits for approval.")]


@with_config(ConfigDict(extra="forbid", strict=True, allow_inf_nan=False))  # The tables within it inherit this.
class PolicyFile(TypedDict, total=False):
    """A policyloop policy."""

    version: Annotated[Literal[1], BeforeValidator(_version), _about("The format's version. Without it, 1.")]
    name: Annotated[Name, _about("The name in logs and letters. By default, the file's.")]
    extends: Annotated[
        list[Name],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value, str | list[str]),
        _about("builtin:strict, :coding, :safe-shell, :claude-code or paths, merged in order over builtin:default."),
    ]
    disable: Annotated[list[Name], _about("The ids of inherited rules to drop.")]
    locked: Annotated[bool, _about("Whatever extends this file may tighten it and add to it, and cannot loosen it.")]
    params: Annotated[dict[str, Annotated[Any, AfterValidator(_plain)]], _about("Named constants for expressions.")]
    context: Annotated[
        dict[str, Annotated[Any, AfterValidator(_context_value), WithJsonSchema(_CONTEXT_TABLE)]],
        _about('What the host passes for each run: a default, or { type = "string" } for a required value.'),
    ]
    budget: Annotated[Budget, _about("Limits that hold whatever the rules say.")]
    quotas: Annotated[dict[str, Quota], _about("Limits across runs, processes and replicas, kept in the store.")]
    model: Annotated[Model, _about("Requests to the model.")]
    approvals: Annotated[Approvals, _about("Calls that wait for a person.")]
    recovery: Annotated[Recovery, _about("Runs whose process dies.")]
    mcp: Annotated[Mcp, _about("Tools of MCP servers.")]
    errors: Annotated[Errors, _about("The words in a plain error that leave a write's outcome unknown.")]
    redact: Annotated[Redact, _about("More to scrub, besides credentials.")]
    prices: Annotated[dict[str, Price], _about("Dollars a million tokens, by model id.")]
    retry: Annotated[dict[str, Retry], _about("Retry classes: failures retried with no model request spent.")]
    effects: Annotated[Effects, _about("The retry classes of a tool that lists none of its own.")]
    writes: Annotated[Writes, _about("How a reworded write is told from another.")]
    tools: Annotated[dict[str, Tool], _about("Settings by tool name or glob.")]
    hints: Annotated[dict[str, str], _about("Texts for the model, with {{ CEL }} placeholders.")]
    rules: Annotated[list[Rule], _about("What to do, and when.")]
    dlq: Annotated[dict[str, Dlq], _about("Where dead letters go. `default` takes those that name no target.")]


POLICY_FILE = Shape(PolicyFile)
