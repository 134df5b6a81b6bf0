"""Reads what a reply cost from its `usage`."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Charge(NamedTuple):
    """One pass of one model. `cache_write` includes `cache_write_1h`."""

    model: str
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    web_searches: int = 0
    speed: str = ""

    @property
    def tokens(self) -> int:
        return self.input + self.output + self.cache_read + self.cache_write


# Raises LookupError for a model with no price.
Price = Callable[[Charge], float]


def charges(reply: dict[str, Any]) -> tuple[list[Charge], int]:
    """A reply's charges, and the size of the conversation after it."""
    if not (usage := reply.get("usage")):
        return [_NO_CHARGE], 0
    model, speed = str(reply.get("model") or ""), str(usage.get("speed") or "")
    total = _charge(model, speed, usage)
    passes = usage.get("iterations")
    if not passes:
        return [total], total.tokens
    # The totals leave out compaction and advisors, which show only here.
    extra = [_charge(one.get("model") or model, "", one) for one in passes if one.get("type") in _BESIDE_TOTALS]
    own = [_charge(model, speed, one) for one in passes if one.get("type") not in _BESIDE_TOTALS]
    return [total, *extra], (own[-1] if own else total).tokens


_NO_CHARGE = Charge("")
_BESIDE_TOTALS = ("compaction", "advisor_message")


def _charge(model: str, speed: str, usage: dict[str, Any]) -> Charge:
    return Charge(
        model,
        usage.get("input_tokens") or 0,
        usage.get("output_tokens") or 0,
        usage.get("cache_read_input_tokens") or 0,
        usage.get("cache_creation_input_tokens") or 0,
        (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0,
        (usage.get("server_tool_use") or {}).get("web_search_requests") or 0,
        speed,
    )
