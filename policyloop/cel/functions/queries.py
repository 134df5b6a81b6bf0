"""`sql` and `isSQL`. The reader is `cel.sql`, which is imported on first use because it needs sqlglot."""

from functools import lru_cache, partial
from typing import Annotated

from policyloop.cel.errors import CelError, Problem, fault
from policyloop.cel.functions.registry import FUNCTIONS, A, declare, succeeds
from policyloop.cel.limits import Frame, spend
from policyloop.cel.types import BOOL, STRING, Struct, type_of

MAX_SQL_CHARS = 200_000


class SQL(Struct):
    readOnly: Annotated[bool, "Every statement only reads. False for one that is not understood."]

    def __init__(self, is_read_only: bool, tables: list[str] | None) -> None:
        self.readOnly, self._tables = is_read_only, tables

    @property
    def tables(self) -> Annotated[list[str], "The tables and views named, sorted and in lower case."]:
        if self._tables is None:
            raise fault("bad-sql", "cannot tell which tables the statement uses", "test `readOnly` first")
        return self._tables


@lru_cache(maxsize=16)  # Several rules read the same text.
def _read(text: str, dialect: str) -> SQL | Problem:
    from policyloop.cel import sql

    try:
        return SQL(*sql.read(text, dialect))
    except CelError as error:
        return error.problems[0]


def _sql(frame: Frame, text: str, dialect: str = "") -> SQL:
    if len(text) > MAX_SQL_CHARS:
        raise fault("too-long", f"the SQL is longer than {MAX_SQL_CHARS:,} characters", "split it")
    spend(frame, 500 + 5 * len(text))
    found = _read(text, dialect)
    if isinstance(found, Problem):
        raise CelError(found)
    return found


def _vet_dialect(frame: Frame, name: str) -> None:
    from policyloop.cel import sql

    sql.dialect_named(name)


def _is_sql(frame: Frame, value: object, dialect: str = "") -> object:
    _vet_dialect(frame, dialect)
    return succeeds(partial(_sql, dialect=dialect))(frame, value)


for _dialect in ((), (STRING,)):
    declare("sql", (STRING, *_dialect), type_of(SQL), _sql, metered=True, doc="Reads [SQL](#sql), in a dialect.")
    declare("isSQL", (A, *_dialect), BOOL, _is_sql, metered=True, doc="It is text that `sql` can read.")
for _function in (FUNCTIONS["sql"], FUNCTIONS["isSQL"]):
    _function.extra = ("sqlglot", "sql")
    _function.vet, _function.vetted = _vet_dialect, slice(1, 2)
