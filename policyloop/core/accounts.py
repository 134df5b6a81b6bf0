"""What the core asks of a store's quotas. Amounts are whole millionths, so that sums are exact."""

from typing import Literal

from msgspec import Struct

from policyloop.core.decision import PendingCall

MILLION = 1_000_000
# Added to a call's digest in a quota's question, so that an answer to a rule's question never lets it pass a quota.
OVER_QUOTA = "_quota"


class Account(Struct, frozen=True, omit_defaults=True):
    """What one key may use under one limit of a quota. Policies that give a quota the same name share its accounts."""

    id: str
    quota: str
    limit: str  # such as "max_calls"
    key: str  # as it may be shown
    cap: int
    per: float
    on_exhausted: Literal["feedback", "wait", "ask", "trip", "allow"]  # "allow" once a person has said so
    levels_up: int = 0  # it is kept in the store of the run so many levels above this one
    problem: str = ""  # why its key could not be evaluated

    @property
    def rule(self) -> str:
        return f"quotas.{self.quota}"


class Share(Struct, frozen=True, omit_defaults=True):
    """What one call or request takes from an account. The `amount` counts for the account's `per`.

    The `spare` is room for a reply that is yet to come. It lapses after `spare_seconds`, in case the process dies.
    """

    account: Account
    use_id: str
    amount: int
    spare: int = 0
    spare_seconds: float = 0.0


class Shortfall(Struct, frozen=True):
    """An account has no room for a share. It will have in `seconds`, or with 0, once the spares in it are settled."""

    quota: str
    limit: str
    seconds: float


class Spending(Struct, frozen=True, omit_defaults=True):
    """Where a run stands with the quotas on its requests."""

    inherited: list[Account] = []  # of the runs above it
    requests: int = 0  # that it has reserved for
    reserved: list[Share] = []  # for the request that is under way
    messages: int = 0  # how many that request has
    settled: list[Share] = []  # what its last request came to, in place of what was reserved
    is_counted: bool = False  # towards `max_runs`
    is_excused: bool = False  # a person has let it pass the quotas that ask
    is_declined: bool = False
    question: PendingCall | None = None
    waiting_since: float | None = None


def millionths(amount: float) -> int:
    """However small an amount is, it counts."""
    return max(round(amount * MILLION), 1) if amount else 0
