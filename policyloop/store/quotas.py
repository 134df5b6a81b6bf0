"""Quotas in the store. Each use has a row until it leaves the window, and its account has a row with their sum.

So a reservation costs the same however many uses the window holds. Whatever removes uses locks the account first.
A time `at` is the engine's, or None for the database's own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from policyloop.core.accounts import MILLION, Account, Share, Shortfall
from policyloop.store.database import Database, Statement, escape, unescape

_AT = "coalesce(?, NOW)"
_EXPIRED = f"is_spare IN (0, 1) AND ends_at <= {_AT}"  # with `is_spare`, so that the index serves
_ADD = (
    f"INSERT INTO policyloop_quotas AS q VALUES (?, ?, ?, ?, ?, ?, ?, {_AT} + ?) ON CONFLICT (id) DO UPDATE SET"
    " cap = excluded.cap, per = excluded.per,"
    " ends_at = CASE WHEN q.ends_at > excluded.ends_at THEN q.ends_at ELSE excluded.ends_at END,"
    " used = CASE WHEN ? OR q.used + excluded.used <= excluded.cap THEN q.used + excluded.used END"
)
_SUM = "SELECT coalesce(sum(amount), 0) FROM policyloop_uses WHERE account = q.id"
_PURGE_BATCH = 100  # so that running engines get their turn


class Used(NamedTuple):
    """An account, with the cap and the window of the policy that used it last."""

    quota: str
    key: str
    limit: str
    per_seconds: float
    cap: float
    used: float
    reserved: float  # the part of `used` that is room for replies yet to come


def take(share: Share, at: float | None) -> list[Statement]:
    """They break a constraint if the cap would be passed, or if the share has been taken already."""
    return _add(share, at, may_pass_cap=share.account.on_exhausted == "allow")


def settle(share: Share, at: float | None) -> list[Statement]:
    """Put a share in place of what was taken under its id. With no amount, that is given back. It bears repeating."""
    removal = _remove(share.account, at, "id = ?", share.use_id)
    return [*removal, *_add(share, at, may_pass_cap=True)] if share.amount else removal


def sweep(account: Account, at: float | None) -> list[Statement]:
    """Remove the uses that have left the window. Until then they still count."""
    return _remove(account, at, _EXPIRED, at)


def _add(share: Share, at: float | None, *, may_pass_cap: bool) -> list[Statement]:
    account, statements = share.account, []
    insert = f"INSERT INTO policyloop_uses VALUES (?, ?, ?, ?, {_AT} + ?)"
    statements.append((insert, (account.id, share.use_id, 0, share.amount, at, account.per)))
    if share.spare:
        statements.append((insert, (account.id, share.use_id, 1, share.spare, at, share.spare_seconds)))
    return [*statements, _raise_sum(account, at, share.amount + share.spare, may_pass_cap)]


def _raise_sum(account: Account, at: float | None, amount: int, may_pass_cap: bool) -> Statement:
    """It locks the account. Past the cap it makes `used` null, which the table refuses."""
    used = amount if may_pass_cap or amount <= account.cap else None
    names = (account.id, escape(account.quota), account.limit, escape(account.key))
    return _ADD, (*names, account.cap, account.per, used, at, account.per, may_pass_cap)


def _remove(account: Account, at: float | None, which: str, value: object) -> list[Statement]:
    return [
        _raise_sum(account, at, 0, True),
        (f"UPDATE policyloop_quotas AS q SET used = used - ({_SUM} AND {which}) WHERE id = ?", (value, account.id)),
        (f"DELETE FROM policyloop_uses WHERE account = ? AND {which}", (account.id, value)),
    ]


def is_taken(database: Database, share: Share) -> bool:
    select = "SELECT 1 FROM policyloop_uses WHERE account = ? AND id = ?"
    return bool(database.read(select, share.account.id, share.use_id))


def shortfall(database: Database, share: Share, at: float | None) -> Shortfall | None:
    """For an account that has just been swept. None if the share fits now."""
    account = share.account
    select = f"SELECT used, ({_SUM} AND is_spare = 1) FROM policyloop_quotas q WHERE id = ?"
    [(used, spares)] = database.read(select, account.id) or [(0, 0)]
    excess = used + share.amount + share.spare - account.cap
    if excess <= 0 or account.on_exhausted == "allow":
        return None
    if excess <= spares:
        return Shortfall(account.quota, account.limit, 0.0)
    freed = "SELECT ends_at, sum(amount) OVER (ORDER BY ends_at) AS freed FROM policyloop_uses"
    select = f"SELECT ends_at - {_AT} FROM ({freed} WHERE account = ? AND is_spare = 0) u WHERE freed >= ? LIMIT 1"
    found = database.read(select, at, account.id, excess - int(spares))
    return Shortfall(account.quota, account.limit, max(round(found[0][0], 6), 0.0) if found else 0.0)


def used(database: Database, names: Sequence[str] = (), keys: Sequence[str] = ()) -> list[Used]:
    """The accounts that have used something in their window, the fullest first."""
    tests, values = ["ends_at > NOW"], list[object]()
    for column, wanted in (("name", names), ("key", keys)):
        if wanted:
            tests.append(f"{column} IN ({', '.join('?' * len(wanted))})")
            values += map(escape, wanted)
    rows = database.read(
        f"SELECT name, key, measure, per, cap, used - ({_SUM} AND is_spare IN (0, 1) AND ends_at <= NOW),"
        f" ({_SUM} AND is_spare = 1 AND ends_at > NOW) FROM policyloop_quotas q WHERE {' AND '.join(tests)}",
        *values,
    )
    found = [
        Used(unescape(name), unescape(key), limit, per, *(int(amount) / MILLION for amount in (cap, total, spares)))
        for name, key, limit, per, cap, total, spares in rows
        if total
    ]
    return sorted(found, key=lambda each: (-each.used / each.cap if each.cap else -math.inf, each))


def purge(database: Database) -> None:
    """Erase the accounts whose every use has left the window. One that is in use sweeps itself."""
    idle = sorted(row[0] for row in database.read("SELECT id FROM policyloop_quotas WHERE ends_at <= NOW"))
    account = "DELETE FROM policyloop_quotas WHERE id = ? AND ends_at <= NOW"
    uses = "DELETE FROM policyloop_uses WHERE account = ? AND NOT EXISTS (SELECT 1 FROM policyloop_quotas WHERE id = ?)"
    for start in range(0, len(idle), _PURGE_BATCH):
        statements: list[Statement] = []
        for each in idle[start : start + _PURGE_BATCH]:
            statements += [(account, (each,)), (uses, (each, each))]
        database.batch(statements)
