"""Reads what a reply cost from its `usage`."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Charge(NamedTuple):
    """One pass of one model. `cache_write` includes `cache_write_1h`.

    Letters store it as a list, so a new field goes at the end, with a default.
    """

    model: str
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    web_searches: int = 0
    speed: str = ""
    inference_geo: str = ""
    service_tier: str = ""

    @property
    def tokens(self) -> int:
        return self.input + self.output + self.cache_read + self.cache_write


# Raises LookupError for a model with no price.
Price = Callable[[Charge], float]

_NO_CHARGE = Charge("")
_BESIDE_TOTALS = ("compaction", "advisor_message")


def charges(reply: dict[str, Any]) -> tuple[list[Charge], int]:
    """A reply's charges, of which the first is for the reply itself, and the size of the conversation after it."""
    usage = reply.get("usage")
    if not usage:
        return [_NO_CHARGE], 0
    total = _charge(str(reply.get("model") or ""), usage, usage)
    passes = usage.get("iterations")
    if not passes:
        return [total], total.tokens

    # The totals leave out compaction, advisors and the models that declined, which show only here.
    beside = [each for each in passes if each.get("type") in _BESIDE_TOTALS]
    sampled = [each for each in passes if each.get("type") not in _BESIDE_TOTALS]
    declined = _declined(sampled, total.tokens)
    if declined:  # a stream names the model that began it
        total = total._replace(model=sampled[-1].get("model") or total.model)
    extra = [_charge(each.get("model") or total.model, each, usage)._replace(speed="") for each in beside]
    extra += [_charge(each.get("model") or "", each, usage) for each in declined]
    return [total, *extra], _charge("", sampled[-1], usage).tokens if sampled else total.tokens


def _declined(passes: list[dict[str, Any]], total_tokens: int) -> list[dict[str, Any]]:
    """The passes before those of the model that answered. A pass need not name its model, so the totals tell too."""
    models = {each["model"] for each in passes if each.get("model")}
    if len(models) < 2 and all(each.get("type") != "fallback_message" for each in passes):
        return []
    *earlier, last = passes
    left = total_tokens - _charge("", last, {}).tokens
    while earlier and earlier[-1].get("model") in (None, last.get("model")):
        left -= _charge("", earlier[-1], {}).tokens
        if left < 0:
            break
        earlier.pop()
    return earlier


def _charge(model: str, counts: dict[str, Any], usage: dict[str, Any]) -> Charge:
    """`counts` are those of one pass, and `usage` says how the whole request was served."""
    return Charge(
        model,
        int(counts.get("input_tokens") or 0),  # a gateway may estimate in fractions
        int(counts.get("output_tokens") or 0),
        int(counts.get("cache_read_input_tokens") or 0),
        int(counts.get("cache_creation_input_tokens") or 0),
        int((counts.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0),
        int((counts.get("server_tool_use") or {}).get("web_search_requests") or 0),
        str(usage.get("speed") or ""),
        str(usage.get("inference_geo") or ""),
        str(usage.get("service_tier") or ""),
    )
