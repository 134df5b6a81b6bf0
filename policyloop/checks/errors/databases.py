"""What a database driver's error says. A rejection by the server is known; the driver's own errors are not."""

import re
from dataclasses import replace

from policyloop.checks.errors.common import (
    DENIED,
    FAILED,
    INVALID,
    LOST,
    NEVER_BEGAN,
    NOT_FOUND,
    REFUSED,
    ROLLED_BACK,
    TIMED_OUT,
    UNKNOWN,
    attribute,
    class_names,
    first_text,
    package_of,
    table,
    text_of,
)
from policyloop.checks.fault import Fault

# By SQLSTATE, by its two-character class, or by SQLite's primary code.
_CODES = table(
    (INVALID, "22 23 SQLITE_CONSTRAINT SQLITE_MISMATCH"),
    (DENIED, "28 42501 25006 SQLITE_READONLY SQLITE_PERM SQLITE_AUTH"),
    (NOT_FOUND, "42P01 42703 3D000 3F000 P0002"),
    (REFUSED, "08001 08004 53300 55P03 57P03 SQLITE_BUSY SQLITE_LOCKED"),
    (NEVER_BEGAN, "57014"),  # the server rolled the statement back
    (ROLLED_BACK, "40001 40P01"),  # a serialization failure, a deadlock
    (UNKNOWN, "XX 58 SQLITE_IOERR"),
    (LOST, "08 40003 57P01 57P02 57P05 25P03"),
)
_CLASSES = table(
    (INVALID, "IntegrityError pymongo.DuplicateKeyError bson.InvalidDocument bson.InvalidId redis.DataError"),
    (NOT_FOUND, "sqlalchemy.NoResultFound django.ObjectDoesNotExist"),
    (FAILED, "pymongo.WriteError sqlalchemy.MultipleResultsFound"),
    (DENIED, "redis.AuthenticationError redis.NoPermissionError redis.ReadOnlyError"),
    (NEVER_BEGAN, "pymongo.ServerSelectionTimeoutError pymongo.WaitQueueTimeoutError"),
    (TIMED_OUT, "pymongo.NetworkTimeout pymongo.ExecutionTimeout pymongo.WTimeoutError"),
    (LOST, "pymongo.ConnectionFailure"),
    (UNKNOWN, "pymongo.WriteConcernError"),
)
_MONGO_CODES = table((DENIED, "13 18"), (INVALID, "2 9 14 121 11000"), (ROLLED_BACK, "112"))


def read_database(exc: BaseException) -> Fault | None:
    if code := first_text(attribute(exc, "sqlstate"), attribute(exc, "pgcode")):
        return replace(_CODES.get(code) or _CODES.get(code[:2], FAILED), code=code)
    if code := first_text(attribute(exc, "sqlite_errorname")):
        return replace(_CODES.get("_".join(code.split("_")[:2]), FAILED), code=code)
    if package_of(exc).startswith("psycopg") and type(exc).__name__ == "OperationalError":
        return _libpq(text_of(exc))
    names = list(class_names(exc))
    # SQLAlchemy and Django copy the class of the driver's error, which is their cause and says more.
    if "IntegrityError" in names and exc.__cause__:
        return None
    if fault := next((_CLASSES[name] for name in names if name in _CLASSES), None):
        return fault
    if "pymongo.BulkWriteError" in names:
        counts = ("nInserted", "nUpserted", "nModified", "nRemoved", "writeConcernErrors")
        return UNKNOWN if any(attribute(exc, f"details.{name}") for name in counts) else FAILED
    if "pymongo.OperationFailure" in names:
        return _MONGO_CODES.get(str(attribute(exc, "code")))
    if "redis.ResponseError" in names:  # Redis does not undo the rest of a pipeline or a script
        return UNKNOWN if re.search(r"of pipeline|\bscript\b|user_function", text_of(exc)) else FAILED
    return None


def _libpq(text: str) -> Fault:
    """It gives no SQLSTATE for a failed connection."""
    if not re.match("connection (failed|is bad|to server at)|failed to resolve|could not (connect|translate)", text):
        return LOST
    if re.search("authentication failed|no password supplied|pg_hba|role .* does not exist", text):
        return DENIED
    return NOT_FOUND if "does not exist" in text else REFUSED
