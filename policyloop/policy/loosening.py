"""Finds where a policy loosens what a locked file holds. Where it cannot tell whether it does, that is an error too."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from policyloop.policy import globs
from policyloop.policy.findings import Finding
from policyloop.policy.layers import BUILTINS, Layers
from policyloop.policy.lock import Guard, Key, Lock, share_a_tool
from policyloop.policy.model import ACTIONS, ADDING_UP, Policy, Rule, Setting, rivals
from policyloop.policy.source import Place
from policyloop.policy.tightness import is_as_tight

_NOT_SETTINGS = ("version", "name", "extends", "disable", "locked", "tools", "rules")
_PATTERNS = ("redact", "patterns")


def under_locks(policy: Policy, locks: list[Lock]) -> Policy:
    """Locked rules are tried first within their action, so that no other can take their place. They rewrite last."""
    ranks: dict[Place, int] = {}
    for rule in (rule for lock in locks for rule in lock.rules):
        ranks.setdefault(rule.place, len(ranks))

    def order(rule: Rule) -> tuple[int, int]:
        elsewhere = -1 if rule.action == "rewrite" else len(ranks)
        return ACTIONS[rule.on].index(rule.action), ranks.get(rule.place, elsewhere)

    own_budget = policy.own_budget.union(*(lock.floor.own_budget for lock in locks))
    return replace(policy, rules=tuple(sorted(policy.rules, key=order)), own_budget=own_budget, locks=tuple(locks))


def loosenings(layers: Layers, policy: Policy, lock: Lock) -> Iterator[Finding]:
    yield from _dropped_rules(layers, lock)
    yield from _in_tables(layers, policy, lock)
    yield from _added_patterns(layers, lock)
    yield from _in_tools(policy, lock)
    yield from _in_lists(layers, policy, lock)
    own = {rule.place for rule in lock.floor.rules}
    for rule in policy.rules:
        if rule.place not in own and rule.mode == "enforce":
            yield from _in_rule(rule, lock)


def _finding(place: Place, what: str, held: Place, way_out: str = "keep it as it is there, or tighten it") -> Finding:
    if place.file in BUILTINS:
        way_out = f"set it back in your own file, or do not extend {place.file}"
    return place.finding("locked", f"{what} {held}, which is locked", way_out)


def _dropped_rules(layers: Layers, lock: Lock) -> Iterator[Finding]:
    places = {rule.id: rule.place for rule in lock.rules}
    for layer in layers:
        if layer in lock.layers:  # what it drops is no rule of the locked file, though one may have taken its id
            continue
        inherited = {each.source for each in layer.ancestors}
        for index, name in enumerate(layer.data.get("disable", ())):
            if name in places and places[name].source in inherited:
                yield _finding(layer.source.at("disable", index), "drops the rule at", places[name], "take it out")


def _in_tables(layers: Layers, policy: Policy, lock: Lock) -> Iterator[Finding]:
    before = _settings(lock.layers)
    guards = {key[:2]: old.place for key, old in before.items() if lock.holds(old.place) and key[0] != "redact"}
    guards |= {key: old.place for key, old in before.items() if lock.holds(old.place)}
    for key, new in _settings(layers).items():
        old = before.get(key)
        value, earlier = new.value, old.value if old else None
        if key[0] == "params":  # a table's entries merge
            value, earlier = policy.params.get(key[1]), lock.floor.params.get(key[1])
        if old and old.place == new.place and value == earlier:
            continue
        if is_as_tight(key[0], key[-1], value, earlier):
            continue
        held = guards.get(key) or guards.get(key[:2])
        resting = lock.table_guards.get(key[:2]) or lock.table_guards.get(key[:1])
        if held and key[0] in ("params", "context", "hints", "redact", "dlq"):
            yield _finding(new.place, "changes the value at", held, "take it out, or give yours another name")
        elif held:
            yield _finding(new.place, "loosens the value at", held)
        elif resting:
            yield _finding(new.place, "could sidestep", resting, "take it out, or have it set in the locked file")


def _added_patterns(layers: Layers, lock: Lock) -> Iterator[Finding]:
    """They add up, so they loosen nothing unless a locked rule looks for words that they could hide."""
    resting = lock.table_guards.get(_PATTERNS)
    for layer in layers:
        patterns = layer.settings("redact").get("patterns")
        if resting and patterns and not set(patterns.value) <= set(lock.floor.redact):
            yield _finding(patterns.place, "could sidestep", resting, _way_out("patterns"))


def _settings(layers: Layers) -> dict[Key, Setting]:
    """Every value outside `[tools]` and the rules, by its whole key."""
    settings: dict[Key, Setting] = {}
    for layer in layers:
        for table in layer.data.keys() - _NOT_SETTINGS:
            for name, setting in layer.settings(table).items():
                if isinstance(setting.value, dict) and table not in ("params", "context"):
                    settings |= {(table, name, key): each for key, each in layer.settings(table, name).items()}
                elif (table, name) != _PATTERNS:
                    settings[table, name] = setting
    return settings


def _in_tools(policy: Policy, lock: Lock) -> Iterator[Finding]:
    for pattern, settings in policy.patterns.items():
        for key, new in settings.items():
            old = lock.floor.patterns.get(pattern, {}).get(key)
            is_inherited = new.place.file in BUILTINS or (old and old.place == new.place)  # see `Lock.restore`
            if is_inherited or key in ADDING_UP or new.value is None:  # None did not compile
                continue
            broken = [guard for guard in lock.tool_guards if _breaks(policy, lock.floor, guard, pattern, key)]
            if broken:
                yield _tool_finding(new.place, broken)


def _in_lists(layers: Layers, policy: Policy, lock: Lock) -> Iterator[Finding]:
    """Lists that add up are judged file by file, since their sum has only the place of the last."""
    for layer in layers:
        for written in () if layer in lock.layers else layer.settings("tools"):
            pattern = globs.api_name(written)
            for key, new in layer.settings("tools", written).items():
                guards = [guard for guard in lock.tool_guards if guard.key == key] if key in ADDING_UP else []
                broken = [guard for guard in guards if _list_breaks(policy, lock.floor, guard, pattern, new.value)]
                rule = lock.rule_lifted_by(new.value) if key == "labels" else None
                if broken:
                    yield _tool_finding(new.place, broken)
                elif rule and not set(new.value) <= set(lock.floor.tool(pattern).labels):
                    yield _finding(new.place, "could sidestep", rule.place, _way_out(key))


def _list_breaks(policy: Policy, floor: Policy, guard: Guard, pattern: str, items: list[str]) -> bool:
    """Only `[]` can take from a guarded list. One that is fixed cannot be added to either, by however wide a glob."""
    if globs.overlap(pattern, guard.pattern) is None or (items and not guard.is_fixed):
        return False
    name = next((each for each in (pattern, guard.pattern) if not globs.is_glob(each)), None)
    if name:
        new, old = _items(policy, name, guard.key), _items(floor, name, guard.key)
        return new != old if guard.is_fixed else not is_as_tight("tools", guard.key, new, old)
    if guard.is_fixed:
        return True
    is_held = bool(floor.patterns[guard.pattern][guard.key].value)
    return is_held and globs.specificity(pattern) >= globs.specificity(guard.pattern)


def _items(policy: Policy, tool: str, key: str) -> list[str]:
    setting = policy.settings(tool).get(key)
    return sorted(setting.value) if setting else []


def _tool_finding(place: Place, broken: list[Guard]) -> Finding:
    direct = [guard for guard in broken if guard.place.key[2:] == place.key[2:]]
    if direct:
        return _finding(place, "loosens the value at", direct[0].place)
    return _finding(place, "could sidestep", broken[0].place, _way_out(str(place.key[2])))


def _way_out(key: str) -> str:
    if key == "effect":
        return "declare the effect in the tool's code, or have it set in the locked file"
    return "take it out, or have it set in the locked file"


def _breaks(policy: Policy, floor: Policy, guard: Guard, pattern: str, key: str) -> bool:
    """Whether some tool that is guarded gets this setting in place of a tighter one."""
    if guard.key not in rivals(key) or globs.overlap(pattern, guard.pattern) is None:
        return False
    if _is_overridden(policy, key, pattern, guard.pattern) or _is_harmless(policy, floor, guard, pattern, key):
        return False
    new = policy.patterns[pattern][key].value
    for old in _replaced(policy, floor, guard, pattern, key):
        if not (new == old if guard.is_fixed else is_as_tight("tools", key, new, old)):
            return True
    return False


def _is_harmless(policy: Policy, floor: Policy, guard: Guard, pattern: str, key: str) -> bool:
    settings = policy.patterns[pattern]
    if guard.is_for_trust:  # a likely read's result is trusted already, and a labelled one's never is
        return floor.writes.is_likely_read(pattern) or ("labels" in settings and bool(settings["labels"].value))
    if key == "failed_when" and guard.pattern == "*" and not guard.is_fixed and not globs.is_glob(pattern):
        is_for_history = all(rule.on != "tool_result" for rule in floor.rules if rule.place == guard.place)
        return is_for_history and policy.settings(pattern)["effect"].value == "read"
    return False


def _replaced(policy: Policy, floor: Policy, guard: Guard, pattern: str, key: str) -> Iterator[Any]:
    """The values that the locked file alone gives the guarded tools for which `pattern` now wins. None is no value."""
    is_set_for_all = False
    for other, settings in floor.patterns.items():
        if settings.keys().isdisjoint(rivals(key)):
            continue
        is_set_for_all |= globs.covers(other, pattern) or globs.covers(other, guard.pattern)
        is_shared = globs.overlap(other, pattern) is not None and globs.overlap(other, guard.pattern) is not None
        is_beaten = globs.specificity(pattern) >= globs.specificity(other)
        if is_shared and is_beaten and not _is_overridden(floor, key, other, pattern, guard.pattern):
            yield settings[key].value if key in settings else None
    if not is_set_for_all:
        yield floor.effects[policy.settings(pattern)["effect"].value].value if key == "retry" else None


def _is_overridden(policy: Policy, key: str, pattern: str, *tools: str) -> bool:
    """Whether a more specific table than `pattern` sets the key for all that match one of `tools`."""
    return any(
        globs.specificity(other) > globs.specificity(pattern) and any(globs.covers(other, each) for each in tools)
        for other, settings in policy.patterns.items()
        if not settings.keys().isdisjoint(rivals(key))
    )


def _in_rule(rule: Rule, lock: Lock) -> Iterator[Finding]:
    """Most rules can only refuse more. These three kinds change what the locked rules see."""
    lifted = lock.rule_lifted_by(rule.labels) if rule.labels else None
    if lifted:
        yield _finding(rule.place.at("labels"), "could sidestep", lifted.place, _way_out("labels"))
    shared = [each for each in lock.tool_guards if share_a_tool([each.pattern], rule.tools)]
    readers = [each for each in shared if each.key == "withhold"]
    # A stop that cannot be evaluated withholds the result too.
    if readers and rule.on == "tool_result" and rule.action not in ("label", "warn"):
        yield _finding(rule.place.at("action"), "could sidestep", readers[0].place, _way_out("action"))
    guards = [each for each in shared if each.key == "rewrite"]
    for field, _ in rule.sets:
        reader = lock.rule_reading(field, rule.tools) or lock.quota_reading(field, rule.tools)
        if reader or guards:
            held = reader.place if reader else guards[0].place
            yield _finding(rule.place.at("set", field), "could sidestep", held, _way_out("set"))
