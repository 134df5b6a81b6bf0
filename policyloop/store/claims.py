"""A write is claimed before it runs, so that another branch of its chat can see it. A claim holds no content."""

from typing import Final, Literal, NamedTuple

from policyloop.core.memory import Claim
from policyloop.store.database import Database, Statement
from policyloop.store.pages import Read

_ONE = "chat = ? AND digest = ? AND number = ?"
_GRAVEST_FIRST: Final = ("running", "unknown", "done", "void")


class Twin(NamedTuple):
    """The writes that other branches have made with a claim's key."""

    status: Literal["running", "done", "unknown", "void"]  # "void": a person has found that it had no effect
    total: int
    made_at: float


def take(chat_id: str, claim: Claim, at: float, seconds: float) -> Statement:
    """It breaks the primary key if another branch has the claim. After `seconds` the write is no longer running."""
    statement = "INSERT INTO policyloop_writes VALUES (?, ?, ?, 'running', ?, NOW + ?)"
    return statement, (chat_id, claim.key, claim.number, at, seconds)


def conclude(chat_id: str, claim: Claim, status: Literal["done", "unknown", "void"]) -> Statement:
    statement = f"UPDATE policyloop_writes SET status = ? WHERE {_ONE}"
    if status == "unknown":  # a person may have settled it already
        statement += " AND status = 'running'"
    return statement, (status, chat_id, claim.key, claim.number)


def give_up(chat_id: str, claim: Claim) -> Statement:
    return f"DELETE FROM policyloop_writes WHERE {_ONE}", (chat_id, claim.key, claim.number)


def erase_all(chat_id: str) -> Statement:
    return "DELETE FROM policyloop_writes WHERE chat = ?", (chat_id,)


def twin_of(database: Database, chat_id: str, claim: Claim) -> Twin | None:
    rows = database.read(
        "SELECT number, made_at, CASE WHEN status = 'running' AND ends_by < NOW THEN 'unknown' ELSE status END"
        " FROM policyloop_writes WHERE chat = ? AND digest = ? AND number >= ? ORDER BY number",
        *(chat_id, claim.key, claim.number),
    )
    if not rows:
        return None
    statuses = {status for _, _, status in rows}
    number, made_at, _ = rows[-1]
    return Twin(next(status for status in _GRAVEST_FIRST if status in statuses), number + 1, made_at)


def has_happened(read: Read, chat_id: str, claim: Claim) -> bool | None:
    """What has become of a twin whose outcome was unknown. None while any write with its key is still in doubt."""
    select = "SELECT number, status FROM policyloop_writes WHERE chat = ? AND digest = ?"
    statuses: dict[int, str] = dict(read(select, chat_id, claim.key))
    if claim.number not in statuses or not {"running", "unknown"}.isdisjoint(statuses.values()):
        return None
    return statuses[claim.number] == "done"


def purge(database: Database, before: float) -> None:
    """Erase the claims of chats that have made no write since."""
    idle = "SELECT chat FROM policyloop_writes GROUP BY chat HAVING max(made_at) < ?"
    database.change(f"DELETE FROM policyloop_writes WHERE chat IN ({idle})", before)
