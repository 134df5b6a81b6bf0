"""Circuit breakers in the store, so that replicas share them. A time `at` is the engine's, or None for the database's.

A breaker has a row only while its tool's latest calls have met an outage.
"""

from policyloop.policy import Breaker
from policyloop.store.database import Database, Statement

_AT = "coalesce(?, NOW)"
_IS_OPEN = "key = ? AND failures >= ?"


def pass_through(key: str, breaker: Breaker, at: float | None) -> Statement:
    """It breaks a constraint while the breaker is open. After the cooldown it makes this call the one probe."""
    statement = f"UPDATE policyloop_breakers SET since = CASE WHEN since + ? <= {_AT} THEN {_AT} END WHERE {_IS_OPEN}"
    return statement, (breaker.cooldown, at, at, key, breaker.failures)


def report(key: str, is_outage: bool, at: float | None) -> Statement:
    if not is_outage:
        return "DELETE FROM policyloop_breakers WHERE key = ?", (key,)
    again = "ON CONFLICT (key) DO UPDATE SET failures = b.failures + 1, since = excluded.since"
    return f"INSERT INTO policyloop_breakers AS b VALUES (?, 1, {_AT}) {again}", (key, at)


def closed_in(database: Database, key: str, breaker: Breaker, at: float | None) -> float:
    """0 if a call may go, or else the seconds until a probe may."""
    select = f"SELECT since + ? - {_AT} FROM policyloop_breakers WHERE {_IS_OPEN}"
    rows = database.read(select, breaker.cooldown, at, key, breaker.failures)
    return max(float(rows[0][0]), 0.0) if rows else 0.0


def purge(database: Database, before: float) -> None:
    """Forget the breakers whose tool has not been tried since."""
    database.change("DELETE FROM policyloop_breakers WHERE since < ?", before)
