"""Random scripts made of stub programs, and what bash really runs for them.

`python -m tests.cel.shell_scripts COUNT` runs a longer campaign than the test does.

The scripts are harmless by construction. PATH holds only the stubs and a few wrappers. No script or mutation has a
slash or two dots, and HOME is the scratch folder, so none can name anything outside it. One with a loop that could
fail to end is never mutated.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from random import Random

from policyloop import cel

STUBS = [f"s{number}" for number in range(40)]
WRAPPERS = ("bash", "sh", "env", "xargs", "timeout", "nice", "nohup", "stdbuf", "find", "flock")
# Each stub logs its call in one write, and prints the name of another, in case that is then run. Every third fails.
STUB = """#!/bin/sh
line={name}; for word; do line="$line\037$word"; done
printf '%s\036' "$line" >> {log}; echo s39; exit {status}
"""
FORMS = {
    "LIST": [
        *["SIMPLE"] * 4,
        *(f"LIST{joint}LIST" for joint in ("; ", "\n", " && ", " || ", " | ", " |& ", " &&\n", "|", " # it's\n")),
        *("SIMPLE & LIST; wait", "! SIMPLE", "time SIMPLE", "time -p { LIST; }", "(LIST)", "{ LIST; } REDIRECT"),
        *("if LIST; then LIST; else LIST; fi", "if LIST\nthen LIST\nelif LIST; then LIST\nfi REDIRECT"),
        *("for v in WORD WORD; do LIST; done", "while SIMPLE; do LIST; break; done", "until STUB; do break; done"),
        *("for ((i = 0; i < 2; i++)); do LIST; done", "case WORD in a|WORD) LIST;; (*) LIST;& b) LIST\nesac"),
        *("f() { LIST; }; f", "function g { LIST; }\ng", "v=WORD", "a=(WORD # c\n WORD)", "export v=WORD", "a[1]=WORD"),
        *("[[ WORD == WORD || -n WORD ]]", "[[ a =~ ^(a|b c)WORD ]]", "[ WORD = a ]", "((1 + $(LIST)))", "REDIRECT"),
        *("eval QUOTED", "bash -c QUOTED", "bash -e -o pipefail -c QUOTED x", "trap QUOTED EXIT", "bash <<< QUOTED"),
        *("sh -c 'STUB; STUB a'", "flock f -c 'STUB a'", "echo STUB | bash", "v=STUB; $v", "$(STUB)", ". <(STUB)"),
        *("{ bash <<'E'\nLIST\nE\n}", "{ STUB <<E | SIMPLE\n  $(LIST) `STUB` '$(STUB)' \\$(STUB)\n E\nE\n}"),
        *("{ STUB <<-'E' <<\\F; SIMPLE\n\t$(STUB)\n\tE\n`STUB`\nF\n}", "{ STUB <<E\na\\\nE\n'\nE\nLIST\n}"),
        *("find . -maxdepth 0 -exec STUB {} \\; -exec WRAPPED {} +", "STUB | xargs -I{} WRAPPED {}"),
        *("v='a[$(STUB)]'; ((v))", "declare -a 'a=($(STUB))'", "v='$(STUB)'; : ${v@P}", "coproc STUB; wait"),
    ],
    "SIMPLE": [
        *("STUB", "STUB WORD", "STUB WORD WORD", "STUB WORD REDIRECT WORD", "v=WORD STUB", "REDIRECT STUB WORD"),
        *("WRAPPED WORD", "'STUB' a", "\\STUB", '""STUB', "$'STUB'", "STUB \\\n WORD"),
    ],
    "WRAPPED": [
        *["STUB"] * 6,
        *(f"{wrapper} WRAPPED" for wrapper in ("env", "env -u v a=b", "nice -n 1", "nice -1", "nohup", "stdbuf -oL")),
        *(f"{wrapper} WRAPPED" for wrapper in ("timeout -s KILL 9", "timeout --signal=9 -- 9", "xargs -n1", "command")),
    ],
    "WORD": [
        *(
            "a",
            "-rf",
            "'a b'",
            '"a; STUB"',
            "a\\ b",
            "a#b",
            "''",
            "$'a\\n\\x41\\''",
            '"\\a\\$\\""',
            "{a,b}",
            "$v",
            "{}",
        ),
        *("'$(STUB)'", "\\;", "WORDWORD", "$(LIST)", '"$(LIST)"', "`STUB`", '"`STUB \\"a\\"`"', "`STUB \\`STUB\\``"),
        *("<(LIST)", "${u:-WORD}", '"${u:-WORD}"', "${v#WORD}", "$((1 + $(STUB)))", '"$@"', "$"),
    ],
    "REDIRECT": [">f", ">> f", "2>&1", "<f", "&>f", "3<>f", "<<<WORD", "> >(LIST)", "2>&-"],
}
LEAVES = {"LIST": "STUB", "SIMPLE": "STUB", "WRAPPED": "STUB", "WORD": "a", "REDIRECT": ">f"}
MUTATIONS = [*"'\"\\`$(){}[];|&<>#!= \n\t\r-", "\\\n", "$(", "${", "<<", "((", "))", " E\n", ""]

COMMANDS = cel.compile("shell(text)")


def script(random, kind="LIST", depth=3, numbers=None):
    numbers = numbers or count()
    if kind == "STUB":
        return STUBS[next(numbers) % 39]
    if kind == "QUOTED":
        return shlex.quote(script(random, "LIST", depth, numbers))
    form = random.choice(FORMS[kind]) if depth > 0 else LEAVES[kind]
    holes = "|".join([*FORMS, "STUB", "QUOTED"])
    return re.sub(holes, lambda hole: script(random, hole[0], depth - 1, numbers), form)


def mutated(random, text):
    if re.search(r"while|until|for \(\(", text):
        return text
    for _ in range(random.randint(1, 2)):
        at = random.randrange(len(text) + 1)
        text = text[:at] + random.choice(MUTATIONS) + text[at + random.randint(0, 1) :]
    return text


class Bash:
    def __init__(self, folder):
        self.bin, self.work, self.log = folder / "bin", folder / "work", folder / "log"
        self.bin.mkdir()
        for number, name in enumerate(STUBS):
            (self.bin / name).write_text(STUB.format(name=name, log=self.log, status=int(number % 3 == 2)))
            (self.bin / name).chmod(0o755)
        for name in WRAPPERS:
            if found := shutil.which(name):
                (self.bin / name).symlink_to(found)

    def calls(self, text):
        """The name and arguments of each stub that ran."""
        assert not re.search(r"/|\.\.", text)
        shutil.rmtree(self.work, ignore_errors=True)
        self.work.mkdir()
        (self.work / "f").write_text("")
        self.log.write_text("")
        variables = {"PATH": str(self.bin), "HOME": str(self.work), "FUNCNEST": "3"}
        options = {"cwd": self.work, "env": variables, "start_new_session": True}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen([self.bin / "bash", "--norc", "-c", "--", text], **options, **streams) as process:
            with suppress(subprocess.TimeoutExpired):  # It may wait for a pipe or a lock of its own.
                process.communicate(timeout=2)
            with suppress(ProcessLookupError):  # What it left running would write to the next script's log.
                os.killpg(process.pid, signal.SIGKILL)
        return [line.split("\037") for line in self.log.read_bytes().decode(errors="replace").split("\036")[:-1]]


def takes_file(command):
    return command["program"] in ("bash", "sh", ".") and "-c" not in command["flags"]


def compare(bash, text):
    """`"error"` if `shell` refuses the text, or else each call that bash made and it did not list."""
    try:
        listed = COMMANDS.evaluate({"text": text})
    except cel.CelError:
        return "error"
    # A mutation may give a stub to a shell as its script file, and then the shell is the command.
    files = {name for each in listed if takes_file(each) for name in each["operands"]}
    return [
        [name, *args]
        for name, *args in bash.calls(text)
        if name not in files
        and not any(each["program"] == name and (each["dynamic"] or each["args"] == args) for each in listed)
    ]


def campaign(bash, scripts, seed):
    """How many scripts were read and refused, and those in which a call was missed."""
    random, outcomes, missed = Random(seed), Counter(), []
    for number in range(scripts):
        text = script(random, depth=random.randint(2, 4))
        text = mutated(random, text) if number % 2 else text
        outcome = compare(bash, text)
        outcomes["mutated" if number % 2 else "whole", "refused" if outcome == "error" else "read"] += 1
        if outcome and outcome != "error":
            missed.append((text, outcome))
    return outcomes, missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        outcomes, missed = campaign(Bash(Path(scratch)), int(sys.argv[1]), seed=sys.argv[1])
    print(dict(outcomes), f"{len(missed)} missed", *sorted(missed, key=lambda each: len(each[0]))[:30], sep="\n")
