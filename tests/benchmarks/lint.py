"""The time of `policyloop lint` as a whole process, beside that of `python -c "import anthropic"`.

Run it with `python -m tests.benchmarks.lint`.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from tests.support.policies import EVERY_KEY

ROUNDS = 5


def many_rules(count):
    """Every rule has a condition and a hint of its own, and none is dead, so each is compared with all before it."""
    text = "version = 1\n[hints]\n" + "".join(
        f'h{n} = "{{{{ call.input.f{n} }}}} is too large."\n' for n in range(count)
    )
    for n in range(count):
        when = f'call.input.amount > {count - n} && call.input.region == "r{n % 40}" && run.turn < {n + 2}'
        text += f'[[rules]]\nid = "r{n}"\non = "tool_call"\naction = "feedback"\nhint = "h{n}"\nwhen = \'{when}\'\n'
        text += f'tools = ["tool_{n % 50}", "group_{n % 7}_*"]\n' if n % 2 else ""
    return text


def cpu_seconds(*arguments):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    with tempfile.TemporaryDirectory() as folder:
        commands = {"import anthropic": ("-c", "import anthropic")}
        for name, text in {"one policy": EVERY_KEY, "1,000 rules": many_rules(1000)}.items():
            path = Path(folder, f"{len(commands)}.toml")
            path.write_text(text, encoding="utf-8")
            commands[f"lint, {name}"] = ("-m", "policyloop", "lint", "--strict", str(path))
        rounds = [[cpu_seconds(*command) for command in commands.values()] for _ in range(ROUNDS)]
    for index, name in enumerate(commands):
        seconds, ratio = median(times[index] for times in rounds), median(times[index] / times[0] for times in rounds)
        print(f"{name:20} {seconds:5.2f} s CPU  {ratio:4.2f}x")


if __name__ == "__main__":
    main()
