"""A real session with no model, tool or store behind it. Tests and replays give it events, and say what time it is."""

import json
from functools import lru_cache

from policyloop.checks.content import Json
from policyloop.checks.redaction import Redactor
from policyloop.checks.scrub import Scrubber
from policyloop.loop.definitions import compiled
from policyloop.loop.prices import Prices
from policyloop.policy import Policy
from policyloop.policy.variables import Effect
from policyloop.session import Breakers, Charge, Price, Session, Setup, Signature, State, Trace


class SetClock:
    """It shows the time that it is set to, which may be earlier than the last: reads take their time side by side."""

    def __init__(self, at: float = 0.0) -> None:
        self.at = at

    def now(self) -> float:
        return self.at

    time = now

    def sleep(self, seconds: float) -> None:
        self.at += seconds

    async def asleep(self, seconds: float) -> None:
        self.at += seconds


class OfflineSession(Session):
    def __init__(
        self, policy: Policy, tools: dict[str, Signature] | None, price: Price, state: State, trace: Trace | None
    ) -> None:
        scrubber, redactor = _filters(policy)
        self.clock = SetClock()
        setup = Setup(policy, tools, scrubber.text, price, redactor.content, trace)
        super().__init__(setup, state, self.clock, Breakers())


@lru_cache(maxsize=16)
def _filters(policy: Policy) -> tuple[Scrubber, Redactor]:
    """They know no secret of the environment, so that a result is the same on any machine."""
    return Scrubber((), policy.redact), Redactor((), policy.redact, policy.redact_named)


def prices_of(policy: Policy, model: str, region: str = "") -> Price:
    """Raises LookupError if the policy counts dollars and the model has no price."""
    prices = Prices(policy.prices, "anthropic", model, region)
    if policy.uses_cost:
        prices(Charge(""))
    return prices


def free(charge: Charge) -> float:
    return 0.0


def signature(name: str, schema: Json | None, effect: Effect | None = None) -> Signature:
    """What the core knows of a tool with this input schema. Raises ValueError for a bad one."""
    if not schema:
        return Signature(effect=effect)
    try:
        _, checker, defaults = compiled(json.dumps(schema), False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the tool {name} has no usable input schema: {error}") from error
    return Signature(checker, defaults, effect)
