"""Why a policy does what it does: a tool's settings with their places, and the rules tried with what they saw."""

import json
from collections.abc import Mapping
from datetime import datetime, timedelta

from policyloop.cel import CelError, Program
from policyloop.checks.content import Json
from policyloop.policy import Policy, Quota, RetryClass, Rule
from policyloop.policy.quotas import duration_text
from policyloop.policy.source import Place
from policyloop.session import Bindings
from policyloop.tooling.replay.unknowns import UNKNOWN, Partial

_DURATIONS = ("timeout", "breaker.cooldown")


def tool_report(policy: Policy, places: Mapping[str, Place], name: str) -> Json:
    """All that holds for a tool. Its retry classes and rules are in the order in which they are tried."""
    tool = policy.tool(name)
    settings = [
        {"name": key, "value": f"{each.value:g}s" if key in _DURATIONS else _plain(each.value), **_where(each.place)}
        for key, each in sorted(tool.settings.items())
    ]
    for each in settings:
        if each["name"] == "effect" and tool.effect_source == "code":
            each.update(file="the tool's code", line=0)
        if each["name"] == "on_repeat" and each["value"] != tool.on_repeat:  # `polling` has changed it
            each.update(value=tool.on_repeat, **_where(tool.settings["polling"].place))
    own = [rule for rule in policy.rules if rule.applies_to(name)]
    tried: list[Rule | RetryClass] = [
        *(rule for rule in own if rule.on == "tool_call"),
        *tool.retry,
        *(rule for on in ("tool_error", "tool_result", "turn", "finish") for rule in own if rule.on == on),
    ]
    rules = [{**_about(rule, places), "when": rule.when.source if rule.when else "true"} for rule in tried]
    quotas = list(map(_quota, tool.quotas))
    return {"tool": name, "is_likely_read": tool.is_likely_read, "settings": settings, "rules": rules, "quotas": quotas}


def _quota(quota: Quota) -> Json:
    terms = {**quota.limits, "per": duration_text(quota.per), "key": quota.key, "amount": quota.amount}
    given = {name: _plain(value) for name, value in terms.items() if value is not None}
    return {"rule": quota.rule, "action": quota.on_exhausted, "mode": "enforce", "terms": given, **_where(quota.place)}


class Tried:
    """A session's `trace`, which keeps each rule tried, with the values that made it match or not."""

    def __init__(self, places: Mapping[str, Place]) -> None:
        self._places = places
        self._tried: dict[object, Json] = {}

    def __call__(self, rule: Rule | RetryClass, bindings: Bindings, holds: bool | CelError) -> None:
        call, when = bindings.get("call"), rule.when
        result = "error" if isinstance(holds, CelError) else "matched" if holds else "no match"
        subject = {
            "turn": bindings["run"].turn,
            "tool": bindings["tool"].name if call else "",
            "call_id": call.id if call else "",
            "attempt": call.attempt if call else 0,
        }
        # A call that may need a person is tried twice, first in a dry run.
        self._tried.pop(key := (id(rule), *subject.values()), None)
        self._tried[key] = {
            **subject,
            **_about(rule, self._places),
            "result": "not judged" if isinstance(when, Partial) and not when.was_judged else result,
            "values": {text: _plain(value) for text, value in when.explain(bindings)} if when else {},
        }

    def take(self) -> list[Json]:
        tried, self._tried = self._tried, {}
        return list(tried.values())


def _about(rule: Rule | RetryClass, places: Mapping[str, Place]) -> Json:
    if isinstance(rule, Rule):
        about = {"rule": rule.id, "on": rule.on, "action": rule.action, "mode": rule.mode, **_where(rule.place)}
        if rule.sets:
            about["set"] = {path: program.source for path, program in rule.sets}
        if rule.labels:
            about["labels"] = list(rule.labels)
        return about
    name = f"retry.{rule.name}"
    return {"rule": name, "on": "failed attempt", "action": "retry", "mode": "enforce", **_where(places[name])}


def _where(place: Place) -> Json:
    return {"file": place.file, "line": place.line}


def _plain(value: object) -> object:
    """As JSON, and a copy: `run.history` goes on changing."""

    def text(each: object) -> str:
        if isinstance(each, timedelta):
            return f"{each.total_seconds():g}s"
        if isinstance(each, datetime):
            return each.isoformat()
        if isinstance(each, CelError):
            return f"(error: {each})"
        return each.source if isinstance(each, Program) else UNKNOWN if each is ... else str(each)

    return json.loads(json.dumps(value, default=text), parse_constant=str)
