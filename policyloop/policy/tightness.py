"""Whether one value of a key is at least as tight as another. A key that is not listed is so only if it is the same."""

from collections.abc import Callable
from typing import Any

from policyloop.cel import Program

Comparison = Callable[[Any, Any], bool]  # of the new value and the old, which is None if it was not set


def _same(new: Any, old: Any) -> bool:
    if isinstance(new, Program) and isinstance(old, Program):
        return new.source == old.source
    return bool(new == old)


def _at_most(new: float, old: float | None) -> bool:
    return old is None or new <= old


def _at_least(new: float, old: float | None) -> bool:
    return old is not None and new >= old


def _adds(new: list[str], old: list[str] | None) -> bool:
    return set(new) >= set(old or ())


def _drops(new: list[str], old: list[str] | None) -> bool:
    return set(new) <= set(old or ())


def _hides_more(new: list[str], old: list[str] | None) -> bool:
    return _adds([*new, "environment"] if new else [], old)


def _towards(*values: Any) -> Comparison:
    """The loosest value comes first. A switch that is not set is off."""
    return lambda new, old: values.index(new) >= values.index(old or False)


def _covers_more(new: list[str], old: list[str] | None) -> bool:
    """Of a quota's `tools`, where none means all."""
    return "*" in new or (old is not None and _adds(new, old))


def _refuses_harder(new: str, old: str | None) -> bool:
    return _towards("ask", "wait", "feedback", "trip")(new, old or "feedback")


_BY_KEY: dict[str, Comparison] = {
    "budget.on_exhausted": _towards("summarize", "trip"),
    "quotas.per": _at_least,
    "quotas.tools": _covers_more,
    "quotas.on_exhausted": _refuses_harder,
    "recovery.checkpoints": _towards(False, "writes", True),
    "mcp.trust_annotations": _towards(True, False),
    "mcp.stop_repeats": _towards(False, True),
    "mcp.idle_reset": _at_least,
    "mcp.remember_writes": _at_least,
    "errors.short_chars": _at_least,
    "errors.harmless": _drops,
    "errors.timeouts": _adds,
    "errors.outages": _adds,
    "errors.unknown": _adds,
    "effects.likely_reads": _drops,
    "effects.likely_writes": _adds,
    "effects.retry": _drops,
    "model.retry": _drops,
    "model.fallback": _drops,
    "approvals.expires": _at_most,
    "approvals.program_waits": _at_most,
    "retry.max_backoff": _same,
    "tools.allow": _towards(True, False),
    "tools.effect": _towards("read", "idempotent", "write"),
    "tools.labels": _adds,
    "tools.redact": _hides_more,
    "tools.retry": _drops,
    "tools.timeout": _at_most,
    "tools.strict": _towards(False, True),
    "tools.once": _towards(False, True),
    "tools.polling": _towards(True, False),
    "tools.inline": _towards(True, False),
    "tools.on_unknown": _towards("warn", "ask", "refuse"),
    "tools.on_repeat": _towards("allow", "ask", "refuse"),
    "tools.breaker.failures": _at_most,
    "tools.breaker.cooldown": _at_least,
}


def is_as_tight(table: str, key: str, new: Any, old: Any) -> bool:
    comparison = _BY_KEY.get(f"{table}.{key}")
    if comparison:
        return comparison(new, old)
    if table == "prices":
        return _at_least(new, old)
    if key.startswith("max_") and table not in ("params", "context", "hints", "redact"):
        return _at_most(new, old)
    return _same(new, old)
