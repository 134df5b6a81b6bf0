"""What `shell()` and `sql()` cost: on the recorded commands, in a fresh process, and at their limits."""

import resource
import subprocess
import sys
import time
from statistics import median, quantiles

from policyloop import cel
from tests.conftest import SHARED_DATA
from tests.policy.test_safe_shell import recorded_commands, rule_that_asks

SHELL, SQL = cel.compile("isShell(text)"), cel.compile("isSQL(text)")
QUERY = "SELECT u.name, sum(o.total) FROM users u JOIN orders o ON o.user_id = u.id WHERE o.id > {} GROUP BY 1"
LARGE = {
    SHELL: {
        "a file of 1 MB in a here-document": "cat <<'E'\n" + "a line of a large file, $(a)\n" * 34_000 + "E",
        "10,000 commands": "a 'b c' | d\n" * 5000,
        **{
            f"1 MB of {unit!r}": unit * (10**6 // len(unit)) for unit in ("a;", "$(", ")", '"$a"', "eval ", "a[", "\\a")
        },
    },
    SQL: {
        "an IN list of 9,000": "SELECT 1 WHERE a IN (" + "1," * 9000 + "1)",
        "9,000 joins": "SELECT * FROM a" + " JOIN b" * 9000,
        "200 kB of brackets": "(" * 200_000,
        "400 backtracking statements": ("EXPLAIN SELECT * FROM a" + " JOIN b" * 20 + ";") * 400,
    },
}
FIRST_USE = """
import time
from policyloop import cel
program = cel.compile("{}")
started = time.process_time()
program.evaluate({{"text": "select 1"}})
print(time.process_time() - started)
"""


def seconds(run, *arguments):
    started = time.process_time()
    run(*arguments)
    return time.process_time() - started


def empty_process():
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-c", "pass"], check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    commands = list(dict.fromkeys(recorded_commands(SHARED_DATA)))  # Each is new, so none comes from the cache.
    queries = [QUERY.format(number) for number in range(200)]
    for name, run, texts in (
        ("shell(), recorded commands", lambda text: SHELL.evaluate({"text": text}), commands),
        ("all of builtin:safe-shell", rule_that_asks, commands),
        ("sql(), a join", lambda text: SQL.evaluate({"text": text}), queries),
    ):
        times = [
            min(each) * 1e6 for each in zip(*[[seconds(run, text) for text in texts] for _ in range(3)], strict=True)
        ]
        print(f"{name}: median {median(times):.0f} µs, 99th percentile {quantiles(times, n=100)[-1]:.0f} µs")
    empty = min(empty_process() for _ in range(5))
    for program in (SHELL, SQL):
        command = [sys.executable, "-c", FIRST_USE.format(program.source)]
        first = min(float(subprocess.check_output(command)) for _ in range(5))
        print(f"{program.source}, first use: {first * 1e3:.1f} ms, or {first / empty:.1f}x `python -c pass`")
        for name, text in LARGE[program].items():
            print(f"  {name}: {seconds(program.evaluate, {'text': text}) * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
