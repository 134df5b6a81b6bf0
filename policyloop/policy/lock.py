"""What a locked file holds in place: all that it and the files that it extends say, and all that this rests on.

`builtin:default` is under every policy, so it is held only if `extends` names it. Still, a rule that reads
`tool.effect` is worth nothing if another file may call every tool a read. So each rule and setting also guards the
keys that could undo it. `loosening.py` compares a whole policy with its locks.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from policyloop.cel import TRUSTED, Program
from policyloop.cel.tree import Node
from policyloop.policy import globs
from policyloop.policy.layers import BUILTINS, DEFAULT, Layers
from policyloop.policy.model import Policy, Quota, Rule, Setting, rivals
from policyloop.policy.source import Place
from policyloop.policy.tightness import is_as_tight
from policyloop.policy.variables import Effect

Key = tuple[str, ...]

# The settings that keep a write from being made twice, and those that could undo them.
_AGAINST_REPEATS = ("once", "on_repeat", "on_unknown", "polling", "idempotency_key")
_FINGERPRINT = ("fingerprint.ignore", "fingerprint.only", "fingerprint.key", "fingerprint.result")
_UNDOING_REPEATS = (*_AGAINST_REPEATS, *_FINGERPRINT, "effect", "failed_when", "rewrite")
_ABOUT_REPEATS = ("outcome_unknown", "prior_failures", "fingerprint", "repeats")  # as expressions call them
_UNDOING: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*_AGAINST_REPEATS, *_FINGERPRINT), _UNDOING_REPEATS),
    "timeout": ("inline",),
    "breaker.failures": ("breaker.key",),
}
# The tables that decide which calls are writes, and which of those are in doubt.
_UNDER_EFFECTS = [("effects", "likely_reads"), ("effects", "likely_writes"), ("mcp", "trust_annotations")]
_UNDER_REPEATS = [("errors",), ("writes",), ("recovery", "checkpoints"), ("mcp", "stop_repeats")]
# These change the text that a rule is shown, of an error or of an earlier result.
_HIDING_TEXT = ("redact", "max_result_chars")
_HIDING_RESULTS = (*_HIDING_TEXT, "failed_when", "withhold")
# The proxy forgets its limits, stops and history after these times.
_UNDER_EVERYTHING = [("mcp", "idle_reset"), ("mcp", "remember_writes")]


class Guard(NamedTuple):
    """For the tools that match `pattern`, `key` cannot be loosened, because of what stands at `place`."""

    pattern: str
    key: str  # or "rewrite" or "withhold", for such rules
    place: Place
    is_fixed: bool = False  # nor tightened
    is_for_trust: bool = False  # only so that `trusted()` gains no source


class Lock:
    def __init__(self, layers: Layers, floor: Policy) -> None:
        """`layers` and `floor` are those of the locked file alone."""
        self.layers = layers
        self.floor = floor
        self.place = floor.sources[-1].at("locked")
        has_default = self.place.file == DEFAULT or any(DEFAULT in layer.data.get("extends", ()) for layer in layers)
        self._sources = [layer.source for layer in layers if has_default or layer.source.file != DEFAULT]
        self.rules = [rule for rule in floor.rules if self.holds(rule.place)]
        self.quotas = [quota for quota in floor.quotas if self.holds(quota.place)]
        self.enforced = [rule for rule in self.rules if rule.mode == "enforce"]

    def holds(self, place: Place) -> bool:
        return place.source in self._sources

    @cached_property
    def tool_guards(self) -> list[Guard]:
        guards = []
        for pattern, key, setting in self._tool_settings():
            guards += [Guard(pattern, each, setting.place) for each in (key, *_undoing(key, setting.value))]
        for rule in self.enforced:
            guards += _guards_of(rule)
        for quota in self.quotas:  # a write that is taken for a sure failure gives its share back
            patterns = map(globs.api_name, quota.tools or ("*",)) if quota.counts_calls else ()
            guards += [Guard(pattern, "failed_when", quota.place) for pattern in patterns]
        for setting in self.floor.effects.values():
            if self.holds(setting.place):
                guards.append(Guard("*", "retry", setting.place))
        return guards

    @cached_property
    def table_guards(self) -> dict[Key, Place]:
        """The keys, or whole tables, outside `[tools]` that its rules and settings rest on."""
        guards: dict[Key, Place] = dict.fromkeys(_UNDER_EVERYTHING, self.place)
        for guard in self.tool_guards:
            if guard.key == "effect":
                guards |= dict.fromkeys(_UNDER_EFFECTS, guard.place)
            elif guard.key == "rewrite":
                guards |= dict.fromkeys(_UNDER_REPEATS, guard.place)
            elif guard.key == "redact" and guard.is_fixed and self._is_scrubbed(guard):
                guards["redact", "patterns"] = guard.place
        for program, place in self._programs():
            for reference in program.references:
                if reference.path[0] == "params":
                    guards[reference.path[:2]] = place
            if _mentions(program, "cost_usd"):
                guards["prices",] = place
        guards |= {("hints", rule.hint.name): rule.place for rule in self.rules if rule.hint}
        for rule in self.enforced:
            if rule.action == "ask" and not rule.expires:
                guards["approvals",] = rule.place
        for quota in self.quotas:
            if quota.counts_calls:
                guards["errors",] = quota.place
            if "max_cost_usd" in quota.limits:
                guards["prices",] = quota.place
            if quota.on_exhausted == "ask":
                guards["approvals",] = quota.place
        cost = self.layers.merged("budget").get("max_cost_usd")
        if cost:
            guards["prices",] = cost.place
        lists = [setting for _, key, setting in self._tool_settings() if key == "retry"]
        for setting in (*lists, *self.floor.effects.values(), self.layers.merged("model")["retry"]):
            if self.holds(setting.place):
                guards |= {("retry", name): setting.place for name in setting.value}
        return guards

    def _is_scrubbed(self, guard: Guard) -> bool:
        """Whether `redact.patterns` reach the text that is guarded. They reach every error, and few results."""
        if any(rule.place == guard.place and _reads_error_text(rule) for rule in self.enforced):
            return True
        return any(key == "redact" and "credentials" in setting.value for _, key, setting in self._tool_settings())

    def restore(self, tool: str, settings: dict[str, Setting]) -> None:
        """Users cannot edit a built-in file, so where one would loosen a tool's setting, it gives way."""
        alone = self.floor.settings(tool)
        guarded = {guard.key for guard in self.tool_guards if globs.matches(guard.pattern, tool)}
        for key, new in list(settings.items()):
            old = alone.get(key)
            if new.place.file not in BUILTINS or guarded.isdisjoint(rivals(key)):
                continue
            if not is_as_tight("tools", key, new.value, old.value if old else None):
                del settings[key]
                settings.update({each: alone[each] for each in rivals(key) if each in alone})

    def least_effect(self, tool: str, declared: Effect | None, claimed: Effect | None) -> Effect:
        """The loosest effect that a tool may have. Its code may be tighter than a locked table, and no looser."""
        guards = [guard for guard in self.tool_guards if guard.key == "effect" and globs.matches(guard.pattern, tool)]
        if all(guard.is_for_trust for guard in guards):
            return "read"
        alone = self.floor.effect_of(tool, declared, claimed)
        written: Effect = self.floor.settings(tool)["effect"].value
        if any(map(_binds_code, guards)) and is_as_tight("tools", "effect", written, alone):
            return written
        return alone

    def blinded(self, policy: Policy, tool: str) -> list[Rule]:
        """Its rules on a tool's results, if the policy hides more of those than the locked file does."""
        kinds, own = policy.settings(tool)["redact"].value, self.floor.settings(tool)["redact"].value
        if (kinds, policy.redact) == (own, self.floor.redact):
            return []
        return [rule for rule in self.enforced if rule.on == "tool_result" and rule.applies_to(tool)]

    def rule_lifted_by(self, labels: Iterable[str]) -> Rule | None:
        """A rule that one of these labels could keep from matching, as `!("verified" in run.labels)` is."""
        for rule in self.enforced:
            for term, sign in _signed(rule.when.tree) if rule.when else ():
                is_plain = term.value == "in" and term.kind == "call" and term.children[1].path == ("run", "labels")
                if is_plain and term.children[0].is_text():
                    if sign < 1 and term.children[0].value in labels:
                        return rule
                elif any(node.path == ("run", "labels") for node in term.walk()):
                    return rule
        return None

    def rule_reading(self, field: str, patterns: Iterable[str]) -> Rule | None:
        """A rule that reads this input field of these tools, in the call or in the history."""
        steps = field.split(".")
        for rule in self.enforced:
            in_history = rule.reads("run", "history") and _mentions(rule.when, steps[0])
            if in_history or (rule.reads("call", "input", *steps) and share_a_tool(rule.tools, patterns)):
                return rule
        return None

    def quota_reading(self, field: str, patterns: Iterable[str]) -> Quota | None:
        """A quota whose key or amount reads this input field of these tools."""
        path = ("call", "input", *field.split("."))
        for quota in self.quotas:
            read = (reference.path for program in quota.programs for reference in program.references)
            if any(each[: len(path)] == path[: len(each)] for each in read) and share_a_tool(quota.tools, patterns):
                return quota
        return None

    def _tool_settings(self) -> Iterator[tuple[str, str, Setting]]:
        for pattern, settings in self.floor.patterns.items():
            yield from ((pattern, key, setting) for key, setting in settings.items() if self.holds(setting.place))

    def _programs(self) -> Iterator[tuple[Program, Place]]:
        for rule in self.rules:
            yield from ((program, rule.place) for program in rule.programs)
        for quota in self.quotas:
            yield from ((program, quota.place) for program in quota.programs)
        for _, _, setting in self._tool_settings():
            if isinstance(setting.value, Program):
                yield setting.value, setting.place


def share_a_tool(first: Iterable[str], second: Iterable[str]) -> bool:
    """Of two rules' `tools`, where none means all."""
    ours, theirs = list(first) or ["*"], list(second) or ["*"]
    return any(globs.overlap(globs.api_name(a), globs.api_name(b)) is not None for a in ours for b in theirs)


def _undoing(key: str, value: Any) -> tuple[str, ...]:
    if key == "effect":
        return _UNDOING_REPEATS if value == "write" else ()
    is_loosest = (key, value) in (("once", False), ("polling", True), ("on_repeat", "allow"), ("on_unknown", "warn"))
    return () if is_loosest else _UNDOING.get(key, ())


def _binds_code(guard: Guard) -> bool:
    """A rule on writes, or a setting for whatever is one, leaves it to the code to say which tools are."""
    key = guard.place.key
    return key[0] == "tools" and (key[2] == "effect" or guard.pattern != "*")


def _guards_of(rule: Rule) -> Iterator[Guard]:
    is_about_repeats = any(_mentions(rule.when, name) for name in _ABOUT_REPEATS)
    for pattern in map(globs.api_name, rule.tools or ("*",)):
        if rule.reads("tool", "effect"):
            yield Guard(pattern, "effect", rule.place, is_fixed=not _is_about_writes(rule))
        if rule.on == "tool_result":
            yield Guard(pattern, "failed_when", rule.place)
        if is_about_repeats:
            yield from (Guard(pattern, key, rule.place) for key in _UNDOING_REPEATS)
        if _reads_error_text(rule):
            yield from (Guard(pattern, key, rule.place, is_fixed=True) for key in _HIDING_TEXT)

    if rule.reads("run", "history"):  # which holds the calls of every tool
        if _mentions(rule.when, "ok"):
            yield Guard("*", "failed_when", rule.place)
        for name in _ABOUT_REPEATS:
            yield from (Guard(tool, "effect", rule.place) for tool in _tools_read(rule, name))
        for tool in _tools_read(rule, "result"):
            yield from (Guard(tool, key, rule.place, is_fixed=True) for key in _HIDING_RESULTS)
    if rule.when and TRUSTED in rule.when.given:
        yield Guard("*", "effect", rule.place, is_for_trust=True)


def _reads_error_text(rule: Rule) -> bool:
    return rule.reads("error", "message") or rule.reads("error", "value")


def _tools_read(rule: Rule, field: str) -> Iterator[str]:
    """The patterns of the tools of whose earlier calls a rule reads this field."""

    def search(node: Node, loops: Mapping[str, Sequence[str]]) -> Iterator[str]:
        if node.kind in ("select", "has") and node.value == field:
            owner = node.children[0]
            yield from loops.get(owner.value, ["*"]) if owner.kind == "name" else ["*"]
        elif node.kind in ("macro", "bind"):
            loops = {**loops, node.children[1].value: _tools_of_loop(node, rule) or ["*"]}
        for child in node.children:
            yield from search(child, loops)

    return map(globs.api_name, search(rule.when.tree, {}) if rule.when else ())


def _tools_of_loop(loop: Node, rule: Rule) -> Sequence[str]:
    """Those that `exists(c, c.tool == "NAME" && ...)` and its like are confined to. None if it is not so plain."""
    _, variable, condition, *_ = loop.children
    if loop.kind != "macro" or loop.value == "all":
        return ()
    for term in condition.children if (condition.kind, condition.value) == ("logic", "&&") else [condition]:
        if (term.kind, term.value) == ("call", "==") and term.children[0].path == (variable.value, "tool"):
            name = term.children[1]
            if name.is_text():
                return [name.value]
            if name.path == ("tool", "name"):
                return rule.tools
    return ()


def _is_about_writes(rule: Rule) -> bool:
    """Whether a tighter effect can only make the rule match more."""
    for term, sign in _signed(rule.when.tree) if rule.when else ():
        if not any(node.path == ("tool", "effect") for node in term.walk()):
            continue
        comparison = (term.value, *(child.value for child in term.children))
        for_writes = comparison in (("==", "effect", "write"), ("!=", "effect", "read"))
        for_reads = comparison in (("!=", "effect", "write"), ("==", "effect", "read"))
        if not ((for_writes and sign == 1) or (for_reads and sign == -1)):
            return False
    return True


def _signed(node: Node, sign: int = 1) -> Iterator[tuple[Node, int]]:
    """A condition's terms: with 1 if being true can only make it hold, -1 if only make it fail, and else 0."""
    if node.kind == "logic":
        for child in node.children:
            yield from _signed(child, sign)
    elif node.kind == "call" and node.value == "!":
        yield from _signed(node.children[0], -sign)
    elif node.kind == "conditional":
        for index, child in enumerate(node.children):
            yield from _signed(child, sign if index else 0)
    else:
        yield node, sign


def _mentions(program: Program | None, name: str) -> bool:
    return program is not None and bool(re.search(rf"\b{re.escape(name)}\b", program.source))
