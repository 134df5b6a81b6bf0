"""Dollars for tokens: a policy's own `[prices]`, or else the list prices that ship with genai-prices."""

from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from functools import lru_cache
from typing import Any

from policyloop.core.usage import Charge

_TOKEN_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
_PROVIDERS = {"Bedrock": "aws", "Vertex": "google"}


def provider_of(client: object) -> str:
    names = " ".join(kind.__name__ for kind in type(client).__mro__)
    return next((provider for word, provider in _PROVIDERS.items() if word in names), "anthropic")


class Prices:
    def __init__(self, own: Mapping[str, Mapping[str, float]], provider: str, model: str) -> None:
        """`model` is the one asked for. A reply may name another, which counts if it has a price."""
        self._own, self._provider, self._model = own, provider, model

    def __call__(self, charge: Charge) -> float:
        rates = self._rates(charge.model, charge.speed) or self._rates(self._model, charge.speed)
        if not rates:
            raise LookupError(f"no price is known for the model {self._model or charge.model}")
        size = charge.input + charge.cache_read + charge.cache_write
        counts = (charge.input, charge.output, charge.cache_read, charge.cache_write - charge.cache_write_1h)
        dollars = charge.web_searches * _rate(rates.get("web_searches_kcount") or 0, size) / 1e3
        for name, count in zip(_TOKEN_RATES, (*counts, charge.cache_write_1h), strict=True):
            fallback = rates.get("cache_write_mtok") if name == "cache_write_1h_mtok" else None
            rate = next(each for each in (rates.get(name), fallback, rates.get("input_mtok"), 0) if each is not None)
            dollars += count * _rate(rate, size) / 1e6
        return dollars

    def are_loaded(self) -> bool:
        return self._model in self._own or _listed.cache_info().currsize > 0

    def _rates(self, model: str, speed: str) -> Mapping[str, Any] | None:
        if model in self._own or self._model in self._own:  # an own price for an alias holds for its dated id too
            return self._own.get(model) or self._own[self._model]
        return _listed(model, self._provider, speed, datetime.now(UTC).date()) if model else None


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
