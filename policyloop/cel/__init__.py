"""The Common Expression Language: parse, check, plan, evaluate."""

from policyloop.cel.errors import CelError, Problem
from policyloop.cel.functions.paths import CWD, HOME
from policyloop.cel.functions.trust import TRUSTED
from policyloop.cel.program import Program, compile
from policyloop.cel.types import (
    BOOL,
    DOUBLE,
    DURATION,
    DYN,
    INT,
    STRING,
    TIMESTAMP,
    Struct,
    Type,
    fields,
    list_of,
    map_of,
    record,
    type_of,
)

__all__ = [
    "BOOL",
    "CWD",
    "DOUBLE",
    "DURATION",
    "DYN",
    "HOME",
    "INT",
    "STRING",
    "TIMESTAMP",
    "TRUSTED",
    "CelError",
    "Problem",
    "Program",
    "Struct",
    "Type",
    "compile",
    "fields",
    "list_of",
    "map_of",
    "record",
    "type_of",
]
