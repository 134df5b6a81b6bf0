"""Gather the rules of a policy's files, compile them, and put them in the order to try."""

from policyloop import cel
from policyloop.cel.spelling import suggest
from policyloop.policy.draft import Draft
from policyloop.policy.expressions import ANYWHERE
from policyloop.policy.layers import Layer
from policyloop.policy.model import ACTIONS, Rule, Setting
from policyloop.policy.source import Place

_NEEDS: dict[str | None, tuple[str, ...]] = {"warn": ("hint",), "label": ("labels",), "rewrite": ("set",)}


def compile_rules(draft: Draft) -> tuple[Rule, ...]:
    """By action, so that a hint can never switch off a stop; then a policy's own before inherited ones."""
    compiled = (_rule(draft, *entry) for entry in _gather(draft))
    return tuple(sorted(filter(None, compiled), key=lambda rule: ACTIONS[rule.on].index(rule.action)))


def _gather(draft: Draft) -> list[tuple[Place, dict[str, Setting]]]:
    dropped = {rule for layer in draft.layers for rule in _disabled(draft, layer)}
    taken: dict[str, tuple[Layer, Place]] = {}
    gathered: list[tuple[Place, dict[str, Setting]]] = []
    for layer in draft.layers:
        own = []
        for index, rule in enumerate(layer.data.get("rules", ())):
            place, rule_id = layer.source.at("rules", index), rule.get("id")
            if (layer, rule_id) in dropped:
                continue
            if rule_id in taken:
                owner, first = taken[rule_id]
                help = "rename one" + (f', or add `disable = ["{rule_id}"]`' if owner in layer.ancestors else "")
                draft.error(place.at("id"), "duplicate-rule", f"`{rule_id}` is already the rule at {first}", help)
            elif rule_id:
                taken[rule_id] = layer, place
            own.append((place, {name: Setting(value, place.at(name)) for name, value in rule.items()}))
        gathered[:0] = own
    return gathered


def _disabled(draft: Draft, layer: Layer) -> list[tuple[Layer, str]]:
    inherited = [(up, rule["id"]) for up in layer.ancestors for rule in up.data.get("rules", ()) if "id" in rule]
    known, names = {rule_id for _, rule_id in inherited}, layer.data.get("disable", ())
    for index, name in enumerate(names):
        if name not in known and draft.layers.complete:
            message = f"no inherited rule is called `{name}`"
            draft.error(layer.source.at("disable", index), "unknown-rule", message, suggest(name, sorted(known)))
    return [(owner, rule_id) for owner, rule_id in inherited if rule_id in names]


def _rule(draft: Draft, place: Place, settings: dict[str, Setting]) -> Rule | None:
    values = {name: setting.value for name, setting in settings.items()}
    on, action, tools = values.get("on"), values.get("action"), tuple(values.get("tools", ()))
    whole = draft.require(place, values, "id", "on", "action", *_NEEDS.get(action, ()))
    when = hint = None
    if "when" in values:
        when = draft.expressions.program(settings["when"], on or ANYWHERE, cel.BOOL, tools)
    if name := values.get("hint"):
        draft.refer("hints", name, place.at("hint"))
        if name in draft.hints:
            hint = draft.expressions.template(name, draft.hints[name], on or ANYWHERE, tools)
    if "dlq" in values:
        draft.refer("dlq", values["dlq"], place.at("dlq"))
        if action not in (None, "trip", "summarize"):
            message = f"`{action}` leaves no dead letter"
            draft.error(place.at("dlq"), "misplaced-key", message, "remove it, or trip or summarize", on_key=True)
    for key, its_action in (("labels", "label"), ("set", "rewrite"), ("expires", "ask")):
        if key in values and action not in (None, its_action):
            draft.error(place.at(key), "misplaced-key", f"only `{its_action}` takes it", "remove it", on_key=True)
    sets = {
        path: draft.expressions.program(Setting(source, place.at("set", path)), "tool_call", None, tools)
        for path, source in values.get("set", {}).items()
    }
    if on in ("turn", "finish") and tools:
        help = "look at run.history in `when`, or use tool_call or tool_error"
        draft.error(place.at("tools"), "misplaced-key", f"a {on} belongs to no one tool", help, on_key=True)
    if on and action and action not in ACTIONS[on]:
        help = "use one of: " + ", ".join(ACTIONS[on])
        draft.error(place.at("action"), "bad-action", f"`{action}` is not an action of `{on}`", help)
        return None
    # With a key left out as invalid, the rule would match more than its author meant.
    written = place.source.data["rules"][place.key[1]]
    if not whole or len(values) < len(written) or ("when" in values and when is None):
        return None
    reason, dlq = values.get("reason", ""), values.get("dlq")
    compiled = tuple((path, program) for path, program in sets.items() if program)
    if len(compiled) < len(sets):
        return None
    mode, labels = values.get("mode", "enforce"), tuple(values.get("labels", ()))
    return Rule(
        values["id"],
        values["on"],
        values["action"],
        tools,
        when,
        hint,
        reason,
        dlq,
        place,
        mode,
        labels,
        compiled,
        values.get("expires"),
    )
