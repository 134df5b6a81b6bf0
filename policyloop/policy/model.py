"""A loaded policy: merged, checked, compiled and immutable. Durations are seconds."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal

from policyloop.policy import globs
from policyloop.policy.context import ContextValue, check_context
from policyloop.policy.source import Place, Source
from policyloop.policy.tightness import is_as_tight

if TYPE_CHECKING:
    from policyloop.cel import Program
    from policyloop.policy.expressions import Template
    from policyloop.policy.lock import Lock
    from policyloop.policy.variables import Effect

Event = Literal["tool_call", "tool_error", "tool_result", "turn", "finish"]
Action = Literal["rewrite", "label", "trip", "summarize", "feedback", "ask", "withhold", "warn"]
EffectSource = Literal["policy", "code", "server", "default"]

# The actions of each event, in the order in which its rules are tried.
ACTIONS: dict[Event, tuple[Action, ...]] = {
    "tool_call": ("rewrite", "trip", "summarize", "feedback", "ask", "warn"),
    "tool_error": ("trip", "summarize", "feedback"),
    "tool_result": ("label", "trip", "summarize", "withhold", "warn"),
    "turn": ("trip", "summarize", "warn"),
    "finish": ("trip", "feedback"),
}

# The limits of a quota. One quota has limits of one kind.
REQUEST_LIMITS = ("max_cost_usd", "max_total_tokens", "max_runs")
CALL_LIMITS = ("max_calls", "max_amount")

# A tool's lists that add up across patterns and files, so that adding a kind or a label never drops another.
ADDING_UP = ("redact", "labels")

_FINGERPRINT_INPUTS = ("fingerprint.ignore", "fingerprint.only", "fingerprint.key")


@dataclass(frozen=True, slots=True)
class Setting:
    """A value as the policy uses it, and where it was set."""

    value: Any
    place: Place
    starts_afresh: bool = False  # a list that adds up was `[]` here, which drops what came before


@dataclass(frozen=True, slots=True)
class RetryClass:
    name: str
    when: Program
    max_attempts: int
    initial_backoff: float
    max_backoff: float


@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    """`tools` is empty for a rule that applies to every tool, and `reason` for one that gives none."""

    id: str
    on: Event
    action: Action
    tools: tuple[str, ...]
    when: Program | None
    hint: Template | None
    reason: str
    dlq: str | None
    place: Place
    mode: Literal["enforce", "shadow"] = "enforce"
    labels: tuple[str, ...] = ()  # for `label`
    sets: tuple[tuple[str, Program], ...] = ()  # for `rewrite`: each field's dotted path, and its new value
    expires: float | None = None  # for `ask`

    @property
    def programs(self) -> list[Program]:
        """Its condition, the values that it sets, and its hint's placeholders."""
        parts = [self.when, *(program for _, program in self.sets), *(self.hint.parts if self.hint else ())]
        return [part for part in parts if part is not None and not isinstance(part, str)]

    def reads(self, *path: str) -> bool:
        """Whether the condition reads a variable or a field, or something that holds it."""
        references = self.when.references if self.when else ()
        return any(each.path[: len(path)] == path[: len(each.path)] for each in references)

    def applies_to(self, tool: str) -> bool:
        return not self.tools or any(globs.matches(pattern, tool) for pattern in self.tools)


@dataclass(frozen=True, slots=True)
class Budget:
    on_exhausted: Literal["summarize", "trip"]
    summary_tokens: int
    max_turns: int | None = None
    max_tree_turns: int | None = None
    max_tool_calls: int | None = None
    max_total_tokens: int | None = None
    max_cost_usd: float | None = None
    max_duration: float | None = None
    max_depth: int | None = None
    dlq: str | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Quota:
    """`tools` is empty for a quota on requests, and for one on the calls of every tool."""

    name: str
    limits: Mapping[str, float]
    per: float
    tools: tuple[str, ...]
    key: Program | None
    amount: Program | None
    on_exhausted: Literal["feedback", "wait", "ask", "trip"]
    place: Place

    @property
    def rule(self) -> str:
        return f"quotas.{self.name}"

    @property
    def programs(self) -> list[Program]:
        return [program for program in (self.key, self.amount) if program]

    @property
    def counts_calls(self) -> bool:
        return any(limit in CALL_LIMITS for limit in self.limits)

    def applies_to(self, tool: str) -> bool:
        return self.counts_calls and (not self.tools or any(globs.matches(pattern, tool) for pattern in self.tools))


@dataclass(frozen=True, slots=True)
class ModelPolicy:
    retry: tuple[RetryClass, ...]
    cache: bool
    max_mends: int
    max_corrections: int
    fallback: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Approvals:
    expires: float
    program_waits: float


@dataclass(frozen=True, slots=True)
class Recovery:
    checkpoints: Literal[True, False, "writes"]
    lease: float


@dataclass(frozen=True, slots=True)
class Mcp:
    trust_annotations: bool
    idle_reset: float
    stop_repeats: bool
    remember_writes: float


@dataclass(frozen=True, slots=True)
class Writes:
    """Field names are in snake case. The patterns match tool names in snake case."""

    incidental_fields: frozenset[str]
    prose_words: int
    max_unknown_in_a_row: int
    likely_reads: tuple[str, ...]
    likely_writes: tuple[str, ...]

    def is_likely_read(self, tool: str) -> bool:
        name = snake_case(tool.rpartition("__")[2])  # a host puts its MCP server's name in front
        if any(globs.matches(pattern, name) for pattern in self.likely_writes):
            return False
        return any(globs.matches(pattern, name) for pattern in self.likely_reads)


@dataclass(frozen=True, slots=True)
class ErrorWording:
    short_chars: int
    harmless: list[str]
    timeouts: list[str]
    outages: list[str]
    unknown: list[str]


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """At most one of `ignore`, `only` and `key` is set. The first two hold dotted paths, such as `"meta.trace"`."""

    ignore: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    key: Program | None = None
    result: Program | None = None

    @property
    def is_custom(self) -> bool:
        """Whether the policy says which parts of an input count."""
        return bool(self.ignore or self.only or self.key)


@dataclass(frozen=True, slots=True)
class Breaker:
    failures: int
    cooldown: float
    key: Program | None = None


@dataclass(frozen=True, slots=True)
class ToolPolicy:
    """All that holds for one tool. `settings` says where each value came from, by keys such as `"breaker.key"`."""

    name: str
    effect: Effect
    effect_source: EffectSource  # "default" if nobody has declared one
    timeout: float
    retry: tuple[RetryClass, ...]
    max_result_chars: int
    on_unknown: Literal["refuse", "ask", "warn"]
    on_repeat: Literal["refuse", "ask", "allow"]
    is_likely_read: bool
    fingerprint: Fingerprint
    breaker: Breaker | None
    call_rules: tuple[Rule, ...]
    error_rules: tuple[Rule, ...]
    rewrite_rules: tuple[Rule, ...]
    result_rules: tuple[Rule, ...]
    shadow_rules: tuple[Rule, ...]  # of every event. The others above are all enforced
    unredacted_rules: frozenset[str]  # locked result rules, from which another file's redaction could hide their cause
    quotas: tuple[Quota, ...]
    allow: bool
    redact: tuple[str, ...]
    settings: Mapping[str, Setting] = field(repr=False)
    max_calls: int | None = None
    max_concurrency: int | None = None
    strict: bool = False
    polling: bool = False
    once: bool = False
    labels: tuple[str, ...] = ()
    inline: bool = False
    failed_when: Program | None = None
    idempotency_key: Program | None = None

    @property
    def may_ask(self) -> bool:
        """Whether a call of this tool can need a person."""
        if self.on_unknown == "ask" or self.on_repeat == "ask":
            return True
        return any(rule.action == "ask" for rule in self.call_rules)


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """`files` runs from `builtin:default` to the policy's own file. `rules` is in the order to try for each event."""

    name: str
    revision: str
    files: tuple[str, ...]
    sources: tuple[Source, ...]
    baselines: tuple[str, ...]
    params: dict[str, Any]
    context: Mapping[str, ContextValue]
    budget: Budget
    own_budget: frozenset[str]  # the [budget] keys that no built-in policy set
    quotas: tuple[Quota, ...]
    model: ModelPolicy
    approvals: Approvals
    recovery: Recovery
    mcp: Mcp
    errors: ErrorWording
    writes: Writes
    redact: tuple[str, ...]
    prices: dict[str, dict[str, float]]
    targets: Mapping[str, str]
    pause_target: str | None  # the name of the one that hears of pauses
    hints: Mapping[str, Template]
    retry: Mapping[str, RetryClass]
    rules: tuple[Rule, ...]
    uses_cost: bool
    redact_named: Mapping[str, str]
    # What its expressions read, of that which takes work to provide.
    reads_history: bool
    reads_results: bool  # of earlier calls, itself or through `trusted`
    reads_ages: bool
    reads_more: bool  # `now`, `run.prompt`, or a function that depends on the run
    effects: Mapping[str, Setting]
    patterns: Mapping[str, Mapping[str, Setting]]
    declared_effects: Mapping[str, Effect] = field(default_factory=dict)  # from a command's `--tools`, by tool name
    locks: tuple[Lock, ...] = ()

    def __repr__(self) -> str:
        return f"<Policy {self.name} {self.revision}>"

    @cached_property
    def turn_rules(self) -> tuple[Rule, ...]:
        return tuple(rule for rule in self.rules if rule.on == "turn" and rule.mode == "enforce")

    @cached_property
    def finish_rules(self) -> tuple[Rule, ...]:
        return tuple(rule for rule in self.rules if rule.on == "finish" and rule.mode == "enforce")

    @cached_property
    def shadow_rules(self) -> tuple[Rule, ...]:
        return tuple(rule for rule in self.rules if rule.mode == "shadow")

    @cached_property
    def redacted_kinds(self) -> frozenset[str]:
        """Each kind of data that is hidden in the results of any tool."""
        lists = [settings["redact"].value for settings in self.patterns.values() if "redact" in settings]
        return frozenset().union(*lists, *(lock.floor.redacted_kinds for lock in self.locks))

    @cached_property
    def labels(self) -> frozenset[str]:
        """All that it can give."""
        lists = [settings["labels"].value for settings in self.patterns.values() if "labels" in settings]
        return frozenset().union(*lists, *(rule.labels for rule in self.rules))

    @cached_property
    def looks_back(self) -> bool:
        """Whether it depends on the calls of earlier messages, beyond those of unknown outcome."""
        has_once = any("once" in settings for settings in self.patterns.values())
        return self.reads_history or self.reads_results or has_once or bool(self.labels)

    @cached_property
    def request_quotas(self) -> tuple[Quota, ...]:
        return tuple(quota for quota in self.quotas if not quota.counts_calls)

    def check_context(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """A run's context, with the defaults filled in. Raises `PolicyError`."""
        return check_context(self.context, given)

    def tool(self, name: str, *, declared: Effect | None = None, claimed: Effect | None = None) -> ToolPolicy:
        """What holds for a tool whose own code has `declared` an effect, or whose MCP server has `claimed` one."""
        return self._cached_tool(name, declared or self.declared_effects.get(name), claimed)

    @cached_property
    def _cached_tool(self) -> Callable[[str, Effect | None, Effect | None], ToolPolicy]:
        return lru_cache(maxsize=2048)(self._tool)  # Bounded, because models invent names.

    def settings(self, name: str) -> dict[str, Setting]:
        """What `[tools]` says of a tool: each key from the most specific pattern that sets it, or added up."""
        settings: dict[str, Setting] = {}
        matching = [pattern for pattern in self.patterns if globs.matches(pattern, name)]
        for pattern in sorted(matching, key=globs.specificity):
            override(settings, self.patterns[pattern])
        for lock in self.locks:
            lock.restore(name, settings)
        return settings

    def effect_of(self, name: str, declared: Effect | None, claimed: Effect | None) -> Effect:
        return self._effect(name, self.settings(name)["effect"], declared, claimed)[0]

    def _effect(
        self, name: str, setting: Setting, declared: Effect | None, claimed: Effect | None
    ) -> tuple[Effect, EffectSource]:
        """The first of: a table with the tool's exact name, the code, a glob, a trusted server, the default."""
        is_named = "effect" in self.patterns.get(globs.api_name(name), {})
        if declared and not is_named:
            return declared, "code"
        if setting.place.file != self.files[0]:
            return setting.value, "policy"
        if claimed and self.mcp.trust_annotations:
            return claimed, "server"
        return setting.value, "default"

    def _tool(self, name: str, declared: Effect | None, claimed: Effect | None) -> ToolPolicy:
        settings = self.settings(name)
        effect, effect_source = self._effect(name, settings["effect"], declared, claimed)
        for lock in self.locks:
            least = lock.least_effect(name, declared, claimed)
            if not is_as_tight("tools", "effect", effect, least):
                effect, effect_source = least, "policy"
        settings["effect"] = Setting(effect, settings["effect"].place)
        settings.setdefault("retry", self.effects[effect])

        values = nest(settings)
        values["retry"] = tuple(self.retry[retry] for retry in values["retry"])
        values["fingerprint"] = Fingerprint(**values.get("fingerprint", {}))
        values["breaker"] = Breaker(**values["breaker"]) if "breaker" in values else None
        if values.get("polling") and settings["on_repeat"].place.file == self.files[0]:
            values["on_repeat"] = "allow"
        rules = [rule for rule in self.rules if rule.applies_to(name) and rule.mode == "enforce"]
        return ToolPolicy(
            name=name,
            effect_source=effect_source,
            is_likely_read=effect_source == "default" and self.writes.is_likely_read(name),
            call_rules=tuple(rule for rule in rules if rule.on == "tool_call" and rule.action != "rewrite"),
            rewrite_rules=tuple(rule for rule in rules if rule.action == "rewrite"),
            result_rules=tuple(rule for rule in rules if rule.on == "tool_result"),
            shadow_rules=tuple(rule for rule in self.shadow_rules if rule.applies_to(name)),
            error_rules=tuple(rule for rule in rules if rule.on == "tool_error"),
            unredacted_rules=frozenset(rule.id for lock in self.locks for rule in lock.blinded(self, name)),
            quotas=tuple(quota for quota in self.quotas if quota.applies_to(name)),
            settings=settings,
            **values,
        )


@lru_cache(maxsize=4096)
def snake_case(name: str) -> str:
    """`getJob`, `Get-Job` and `GET_JOB` are all `get_job`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]", "_", name).lower()


def rivals(name: str) -> tuple[str, ...]:
    """The settings that answer the same question as `name`, itself included."""
    return _FINGERPRINT_INPUTS if name in _FINGERPRINT_INPUTS else (name,)


def override(settings: dict[str, Setting], newer: Mapping[str, Setting]) -> None:
    sums = {name: _sum(settings[name], newer[name]) for name in ADDING_UP if name in settings and name in newer}
    for name in newer:
        for rival in rivals(name):
            settings.pop(rival, None)
    settings.update(newer, **sums)


def _sum(earlier: Setting, later: Setting) -> Setting:
    if later.starts_afresh:
        return later
    return Setting(tuple(dict.fromkeys((*earlier.value, *later.value))), later.place, earlier.starts_afresh)


def nest(settings: Mapping[str, Setting]) -> dict[str, Any]:
    """The plain values, with `"breaker.key"` as `["breaker"]["key"]`."""
    values: dict[str, Any] = {}
    for name, setting in settings.items():
        table, _, key = name.rpartition(".")
        (values.setdefault(table, {}) if table else values)[key] = setting.value
    return values
