"""Random expressions over a fixed set of variables. Most are well typed; `slips` is the share of parts that are not."""

import math
import re
from datetime import UTC, datetime, timedelta

from policyloop import cel
from policyloop.cel import types

VARIABLES = {
    "i": (cel.INT, [0, 1, -7, 2**63 - 1, -(2**63)]),
    "d": (cel.DOUBLE, [0.0, 1.0, -2.5, math.inf, math.nan]),
    "s": (cel.STRING, ["", "a", "a,b", " Héé ", "12"]),
    "b": (cel.BOOL, [True, False]),
    "span": (cel.DURATION, [timedelta(0), timedelta(seconds=90), timedelta(hours=-3)]),
    "at": (types.TIMESTAMP, [datetime(2024, 2, 29, 23, 59, 59, tzinfo=UTC), datetime(1970, 1, 2, tzinfo=UTC)]),
    "ints": (cel.list_of(cel.INT), [[], [0], [1, 2, 3]]),
    "texts": (cel.list_of(cel.STRING), [[], ["a", "b"], [""]]),
    "m": (cel.map_of(cel.STRING, cel.INT), [{}, {"a": 1}, {"a": 0, "b": 2}]),
}
LEAVES = {
    "INT": ["i", "0", "1", "2", "-1", "-3", "0x10", "9223372036854775807", "-9223372036854775808", "m.a"],
    "UINT": ["0u", "1u", "7u", "18446744073709551615u"],
    "DOUBLE": ["d", "0.0", "1.0", "-0.5", "2.5", "1e100", "9223372036854775808.0"],
    "STRING": ["s", "''", "'a'", "'b'", "','", "'12'", "'é😀'", "' A\\n'"],
    "BYTES": ["b''", "b'a'", "b'\\xff'"],
    "BOOL": ["b", "true", "false", "has(m.b)"],
    "SPAN": ["span", "duration('1.5s')", "duration('-1h30m')"],
    "TIME": ["at", "timestamp('2001-02-03T04:05:06+07:00')"],
    "INTS": ["ints", "[]", "[1, 2]"],
    "TEXTS": ["texts", "['a', '']"],
    "MAP": ["m", "{}", "{'a': 1}"],
    "NULL": ["null"],
}
_ORDERED = ("INT", "UINT", "DOUBLE", "STRING", "BYTES", "BOOL", "SPAN", "TIME")
# cel-expr-python wrongly refuses a `substring` that ends at the last character, and its `&&` and `||` do not
# absorb the error of a repeated key. These forms make neither.
FORMS = {
    "INT": [
        *(f"(INT {op} INT)" for op in "+-*/%"),
        *(f"size({kind})" for kind in ("STRING", "BYTES", "INTS", "MAP")),
        *(f"int({kind})" for kind in ("UINT", "DOUBLE", "STRING", "TIME")),
        *(f"TIME.get{part}()" for part in ("FullYear", "Month", "Date", "DayOfWeek", "DayOfYear", "Hours")),
        *("(-(INT))", "INTS[INT]", "MAP[STRING]", "STRING.indexOf(STRING)", "STRING.lastIndexOf(STRING)"),
        *("SPAN.getMinutes()", "SPAN.getMilliseconds()", "TIME.getHours('Asia/Tokyo')"),
    ],
    "UINT": [*(f"(UINT {op} UINT)" for op in "+-*/%"), "uint(INT)", "uint(DOUBLE)", "uint(STRING)"],
    "DOUBLE": [*(f"(DOUBLE {op} DOUBLE)" for op in "+-*/"), "(-(DOUBLE))", "double(INT)", "double(UINT)"],
    "STRING": [
        *(f"string({kind})" for kind in ("INT", "UINT", "BYTES", "BOOL", "TIME", "SPAN")),
        *(f"STRING.{name}()" for name in ("lowerAscii", "upperAscii", "trim", "reverse")),
        *(
            "(STRING + STRING)",
            "string(double(INT) / 8.0)",
            "STRING.charAt(INT)",
            "STRING.substring(INT)",
            "(STRING + '..').substring(INT, 1)",
        ),
        *("STRING.replace(STRING, STRING)", "TEXTS.join(STRING)", "TEXTS[INT]", "strings.quote(STRING)"),
    ],
    "BYTES": ["bytes(STRING)", "(BYTES + BYTES)"],
    "BOOL": [
        *(f"({kind} {op} {kind})" for kind in _ORDERED for op in ("<", ">=", "==")),
        *(f"(dyn(NUMBER) {op} NUMBER)" for op in ("<", "<=", ">", "==", "!=")),
        *(f"STRING.{name}(STRING)" for name in ("contains", "startsWith", "endsWith", "matches")),
        *(f"INTS.{macro}(i, BOOL)" for macro in ("all", "exists", "exists_one")),
        *["(BOOL && BOOL)", "(BOOL || BOOL)", "(!(BOOL))", "(dyn(ANY) == ANY)", "(dyn(ANY) != ANY)"] * 4,
        *(
            "(INT in INTS)",
            "(STRING in TEXTS)",
            "(STRING in MAP)",
            "(ANY in MAP)",
            "(dyn(ANY) in [ANY, ANY])",
            "has(MAP.a)",
        ),
        *("(type(ANY) == type(ANY))", "MAP.all(s, BOOL)", "STRING.matches('^[a-z]+$')"),
    ],
    "SPAN": ["(SPAN + SPAN)", "(SPAN - SPAN)", "(TIME - TIME)"],
    "TIME": ["(TIME + SPAN)", "(TIME - SPAN)"],
    "INTS": ["[INT, INT]", "(INTS + INTS)", "INTS.filter(i, BOOL)", "INTS.map(i, INT)", "TEXTS.map(s, BOOL, INT)"],
    "TEXTS": ["[STRING]", "STRING.split(STRING)", "STRING.split(STRING, INT)", "INTS.map(i, STRING)"],
    "MAP": ["{STRING: INT}", "{STRING: INT, 'other': INT}"],
    "NULL": ["null"],
}
_HOLE = re.compile(rf"\b({'|'.join(LEAVES)}|ANY|NUMBER)\b")


def expression(random, kind="ANY", depth=3, slips=0.03):
    if kind == "ANY" or random.random() < slips:
        kind = random.choice([*LEAVES, "BOOL", "BOOL", "BOOL", "INT"])
    elif kind == "NUMBER":
        kind = random.choice(["INT", "UINT", "DOUBLE"])
    if depth == 0 or random.random() < 0.15:
        leaf = random.choice(LEAVES[kind])
        return f"({leaf})" if leaf[0] in "-0123456789" else leaf
    general = [
        f"(BOOL ? {kind} : {kind})",
        f"cel.bind(i, INT, {kind})",
        f"[ANY, {kind}][1]",
        f"[{kind}][0]",
        f"{{'k': {kind}}}.k",
    ]
    form = random.choice(general if random.random() < 0.15 else FORMS[kind])
    return _HOLE.sub(lambda hole: expression(random, hole[0], depth - 1, slips), form)


def bindings(random):
    return {name: random.choice(values) for name, (_, values) in VARIABLES.items()}
