"""Runs hostile expressions under a memory cap, and prints the slowest: `python -m tests.cel.hostile`."""

import resource
import time
from random import Random

from policyloop import cel
from tests.cel.expressions import bindings, expression

PIECES = [*"()[]{}.,?:!-+*/%<>='\"\\`\n\0 é\ud800", "&&", "||", " in ", "'''", "r'", "b'", "0x", "9" * 30, "1e", "u"]
PIECES += ["has(", ".map(", ".all(i,", "cel.bind(", "size(", "ints", "m", "null", "//", "\\u", "if", "duration("]
NESTED = ["true", "x + y + z >= 0", "z / 0 == 1", "z", "z + 'a' == 1", "big == big", "size(big + big) > 0"]


def doubling(seed, twice):
    return f"cel.bind(a, {seed}, " + f"cel.bind(a, {twice}, " * 60 + "a" + ")" * 61


BOMBS = [
    *(f"big.all(x, big.all(y, big.all(z, {body})))" for body in NESTED),
    "big.map(x, big.map(y, big.map(z, [z])))",
    "big.exists(x, big.exists(y, big.exists(z, false))) || s != 'x'",
    "big.map(x, big)",
    "big.all(x, !noise.contains('c'))",
    "big.all(x, !'a'.matches(string(x) + r'\\pL{50}'))",
    "noise.matches('a[ab]{999}c')",
    "noise.replace('', noise)",
    "'aaaaaaaaaa'" + ".replace('a', 'aaaaaaaaaa')" * 20,
    doubling("'😀'", "a + a"),
    doubling("[1]", "a + a"),
    doubling("[1]", "[a, a]"),
    f"{doubling('[1]', '[a, a]')}.flatten(100)",
    f"{doubling('[1]', '[a, a]')}.distinct()",
    "big.all(x, big.sum() > 0 && sets.contains(big, big))",
    "big.map(x, lists.range(1000000))",
    "big.all(x, isShell(big.map(y, 'a').join(';') + string(x)))",
    doubling("unbound", "a || a"),
    "!" * 40_000 + "b",
    "[" * 20_000 + "]" * 20_000,
    "1" + "+1" * 20_000,
    '"' + "\\n" * 20_000,
    "9" * 40_000,
    "b || " * 20_000 + "b",
]


def mutated(random):
    source = expression(random)
    for _ in range(random.randint(1, 3)):
        start = random.randrange(len(source) + 1)
        source = source[:start] + random.choice(["", *PIECES]) + source[start + random.randint(0, 3) :]
    return source


def main():
    resource.setrlimit(resource.RLIMIT_AS, (512 << 20, 512 << 20))
    random = Random(5)
    data = bindings(random) | {"big": list(range(10_000)), "noise": "".join(random.choices("ab", k=100_000)) * 50}
    noise = ["".join(random.choices(PIECES, k=random.randint(1, 12))) for _ in range(3000)]
    timings = []
    for source in [*BOMBS, *noise, *(mutated(random) for _ in range(5000))]:
        started = time.process_time()
        try:
            cel.compile(source).evaluate(data)
            assert source not in BOMBS, source
        except cel.CelError as error:
            assert "too large to handle" not in str(error), f"only the memory cap stopped {source}"
            assert all(0 <= each.offset <= len(source) for each in error.problems), source
        timings.append((time.process_time() - started, source))
    seconds, source = max(timings)
    print(f"{len(timings)} ended; the slowest took {seconds:.2f} s: {source[:60]!r}")


if __name__ == "__main__":
    main()
