"""Compile a policy's quotas, and write their numbers for people."""

import re
from collections.abc import Collection

from policyloop.policy.draft import Draft
from policyloop.policy.model import CALL_LIMITS, REQUEST_LIMITS, Quota, Setting
from policyloop.policy.source import Place

_LIMITS = (*REQUEST_LIMITS, *CALL_LIMITS)
_ABOUT_CALLS = (*CALL_LIMITS, "amount", "tools")


def number_text(amount: float) -> str:
    return f"{amount:,.6f}".rstrip("0").rstrip(".")


def duration_text(seconds: float) -> str:
    """In the largest unit that makes it a whole number."""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds % length == 0:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:.10g}s"


def compile_quotas(draft: Draft) -> tuple[Quota, ...]:
    tables = draft.layers.merged("quotas").items()
    compiled = (_quota(draft, name, table.place, draft.layers.merged("quotas", name)) for name, table in tables)
    return tuple(filter(None, compiled))


def _quota(draft: Draft, name: str, place: Place, settings: dict[str, Setting]) -> Quota | None:
    values = {key: setting.value for key, setting in settings.items()}
    limits = {key: values[key] for key in _LIMITS if key in values}
    counts_calls = any(key in values for key in _ABOUT_CALLS)
    is_whole = _is_whole(draft, place, settings)

    tools = tuple(values.get("tools", ()))
    programs = {
        key: draft.expressions.program(settings[key], "tool_call" if counts_calls else "run", None, tools)
        for key in ("key", "amount")
        if key in settings
    }
    if not is_whole or None in programs.values():
        return None
    on_exhausted = values.get("on_exhausted", "feedback" if counts_calls else "trip")
    return Quota(name, limits, values["per"], tools, programs.get("key"), programs.get("amount"), on_exhausted, place)


def _is_whole(draft: Draft, place: Place, settings: dict[str, Setting]) -> bool:
    """Whether its keys make one quota. What is wrong with them is reported."""
    if not re.fullmatch(r"[\w-]+", str(place.key[-1])):
        draft.error(place, "bad-value", "a name is made of letters, digits, - and _", "rename it", on_key=True)
    needed = ["per", *(["amount", "max_amount"] if settings.keys() & {"amount", "max_amount"} else [])]
    has_needed = draft.require(place, settings, *needed)
    of_requests = [key for key in REQUEST_LIMITS if key in settings]
    of_calls = [key for key in _ABOUT_CALLS if key in settings]
    if of_requests and of_calls:
        message = f"cannot go with `{of_calls[0]}`, since it counts no calls"
        help = "move it to a quota of its own"
        draft.error(settings[of_requests[0]].place, "misplaced-key", message, help, on_key=True)
        return False
    if not _is_written(place, (*_LIMITS, "amount")) and settings.keys().isdisjoint(_LIMITS) and draft.layers.complete:
        draft.error(place, "missing-key", "has no limit", f"add one of: {', '.join(_LIMITS)}", on_key=True)
    return has_needed and not settings.keys().isdisjoint(_LIMITS)


def _is_written(place: Place, keys: Collection[str]) -> bool:
    """A key that is written and invalid has been reported already."""
    return any((*place.key, key) in place.source.entries for key in keys)
