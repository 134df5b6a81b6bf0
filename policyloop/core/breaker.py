"""Circuit breakers, shared by an engine's runs."""

import threading

from policyloop.policy import Breaker

MAX_BREAKERS = 100_000  # keys can come from a model, so the longest untouched is forgotten


class Breakers:
    def __init__(self) -> None:
        self._outages: dict[str, tuple[int, float]] = {}  # how many in a row, and the time of the last or of a probe
        self._lock = threading.Lock()

    def closed_in(self, key: str, breaker: Breaker, now: float) -> float:
        """0 if a call may go, or else the seconds until a probe may. A probe that never reports blocks no other."""
        with self._lock:
            count, since = self._outages.get(key, (0, now))
            if count < breaker.failures:
                return 0.0
            if now < since + breaker.cooldown:
                return since + breaker.cooldown - now
            self._outages[key] = count, now
            return 0.0

    def report(self, key: str, outage: bool, now: float) -> None:
        with self._lock:
            count, _ = self._outages.pop(key, (0, now))
            if outage:
                self._outages[key] = count + 1, now
                if len(self._outages) > MAX_BREAKERS:
                    del self._outages[next(iter(self._outages))]
