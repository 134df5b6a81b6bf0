"""Dollars for tokens: a policy's own `[prices]`, or else the list prices that ship with genai-prices."""

import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from functools import lru_cache
from typing import Any

from policyloop.core.usage import Charge
from policyloop.policy import PolicyError

_TOKEN_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
_PROVIDERS = {"Bedrock": "aws", "Vertex": "google"}
# On every token's price, and not on a search's.
_GEO_FACTORS = {"us": 1.1}
_TIER_FACTORS = {"batch": 0.5}
_VERSION = re.compile(r"claude-([a-z]+(?:-\d\d?\b)+|(?:\d-)+[a-z]+)")


def provider_of(client: object) -> str:
    names = " ".join(kind.__name__ for kind in type(client).__mro__)
    return next((provider for word, provider in _PROVIDERS.items() if word in names), "anthropic")


def no_price(model: str, error: LookupError) -> PolicyError:
    advice = f'add [prices."{model}"] with input_mtok and output_mtok'
    return PolicyError(f"the policy counts dollars, and {error}: {advice}")


class Prices:
    def __init__(self, own: Mapping[str, Mapping[str, float]], provider: str, model: str, geo: str = "") -> None:
        """`model` and `geo` are what the run asks for. They hold for a charge that does not name its own."""
        self._own, self.provider, self._model, self._geo = own, provider, model, geo

    def __call__(self, charge: Charge) -> float:
        rates = self._rates(charge.model, charge.speed)
        if not rates:
            raise LookupError(f"no price is known for the model {self._model or charge.model}")
        size = charge.input + charge.cache_read + charge.cache_write
        counts = (charge.input, charge.output, charge.cache_read, charge.cache_write - charge.cache_write_1h)
        dollars = 0.0
        for name, count in zip(_TOKEN_RATES, (*counts, charge.cache_write_1h), strict=True):
            fallback = rates.get("cache_write_mtok") if name == "cache_write_1h_mtok" else None
            rate = next(each for each in (rates.get(name), fallback, rates.get("input_mtok"), 0) if each is not None)
            dollars += count * _rate(rate, size) / 1e6
        dollars *= _GEO_FACTORS.get(charge.inference_geo or self._geo, 1) * _TIER_FACTORS.get(charge.service_tier, 1)
        return dollars + charge.web_searches * _rate(rates.get("web_searches_kcount") or 0, size) / 1e3

    def are_loaded(self) -> bool:
        return self._model in self._own or _listed.cache_info().currsize > 0

    def _rates(self, served: str, speed: str) -> Mapping[str, Any] | None:
        """A reply names the model that was asked for, in its own way, or else a fallback or an advisor."""
        asked = self._model
        if served in self._own:
            return self._own[served]
        if not _version(served) or not _version(asked):  # such as a gateway's alias, or an ARN
            return self._own.get(asked) or self._listed(served, speed) or self._listed(asked, speed)
        if _version(served) == _version(asked):  # only the name that was asked for tells a cloud's region
            return self._own.get(asked) or self._listed(asked, speed) or self._listed(served, speed)
        own = next((rates for name, rates in self._own.items() if _version(name) == _version(served)), None)
        return own or self._listed(served, speed) or self._own.get(asked) or self._listed(asked, speed)

    def _listed(self, model: str, speed: str) -> Mapping[str, Any] | None:
        return _listed(model, self.provider, speed, datetime.now(UTC).date()) if model else None


@lru_cache(maxsize=256)
def _version(model: str) -> str:
    """Such as `sonnet-4-5`, whatever the provider's prefix and the date. Empty for a name that holds none."""
    found = _VERSION.search(model.replace(".", "-"))
    return found[1].removesuffix("-0") if found else ""


def _rate(price: Any, input_tokens: int) -> float:
    for tier in reversed(getattr(price, "tiers", ())):
        if input_tokens > tier.start:
            return float(tier.price)
    return float(getattr(price, "base", price))


@lru_cache(maxsize=256)
def _listed(model: str, provider: str, speed: str, day: date) -> Mapping[str, Any] | None:
    from genai_prices.data_snapshot import get_snapshot  # half a second, so only when a cost is asked for

    try:
        _, info = get_snapshot().find_provider_model(model, None, provider, None)
    except LookupError:
        return None
    prices = info.get_prices(datetime.combine(day, time(), UTC), {"speed": speed} if speed else None)
    return {name: getattr(prices, name) for name in (*_TOKEN_RATES, "web_searches_kcount")}
