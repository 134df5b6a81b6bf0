"""The programs and builtins that run other commands, and what each would run."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import dropwhile, pairwise
from typing import NamedTuple

from policyloop.cel.errors import CelError, brief
from policyloop.cel.shell.words import Word, literal, uncertain

# What a command runs: the words of another command, or a text for a shell.
Inner = list[Word] | str

# Stands for the arguments that `xargs` adds.
ADDED = Word("", "", "", is_literal=False, splits=True)


class Call(NamedTuple):
    program: str
    args: list[Word]
    flags: list[str]
    stdin: Word | None  # the text of its own here-document or here-string
    reads_file: bool  # its own redirection feeds it a file
    is_fed: bool  # by a pipe or by any redirection


class Options(NamedTuple):
    """A wrapper's options. One that is not listed might take a value, and so hide which word is the program."""

    switches: str = ""
    valued: str = ""
    idle: str = ""  # with one of these it runs nothing
    operands: int = 0  # how many come before the command


_OPTIONS = {
    "builtin": Options(),
    "busybox": Options(idle="--list"),
    "chroot": Options("--skip-chdir", "--userspec --groups", operands=1),
    "chrt": Options("-b -f -i -o -r -v", idle="-p -m", operands=1),
    "command": Options("-p", idle="-v -V"),
    "doas": Options("-n", "-u"),
    "env": Options("- -i -0 -v --ignore-environment --null", "-u -C --unset --chdir"),
    "exec": Options("-c -l", "-a"),
    "flock": Options("-e -n -o -s -u -x --exclusive --nonblock --shared", "-w -E --timeout --wait", operands=1),
    "ionice": Options("-t", "-c -n --class --classdata", idle="-p"),
    "nice": Options("-0 -1 -2 -3 -4 -5 -6 -7 -8 -9", "-n --adjustment"),
    "nohup": Options(),
    "setsid": Options("-c -f -w --ctty --fork --wait"),
    "ssh": Options("-4 -6 -A -C -f -n -q -t -T -v -x -X", "-i -l -o -p -D -F -J -L -R", "-G -N -V", operands=1),
    "stdbuf": Options(valued="-i -o -e --input --output --error"),
    "strace": Options("-c -f -q -r -t -T -v -y", "-e -o -p -s"),
    "sudo": Options(
        "-A -b -E -H -i -k -n -P -s -S --login --non-interactive --preserve-env --set-home --shell --stdin",
        "-C -D -g -p -T -u --chdir --group --prompt --user",
        "-K -l -v -V --list --validate",
    ),
    "taskset": Options("-a -c --cpu-list", idle="-p", operands=1),
    "time": Options("-a -l -p -q -v --append --portability --verbose", "-f -o --format --output"),
    "timeout": Options("-v --foreground --preserve-status --verbose", "-k -s --kill-after --signal", operands=1),
    "watch": Options("-b -c -d -e -g -t --color --differences --no-title", "-n --interval"),
    "xargs": Options(
        "-0 -o -p -r -t -x --no-run-if-empty --null --verbose",
        "-a -d -E -I -L -n -P -s --arg-file --delimiter --max-args --max-procs",
    ),
}
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "mksh", "zsh")
_SHELL_SWITCHES = ("--login", "--noediting", "--noprofile", "--norc", "--posix", "--verbose")
FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")
# These run commands in ways that are not followed: always, or when they have one of the flags.
_NOT_FOLLOWED = {
    **dict.fromkeys(("coproc", "fc", "enable", "parallel", "runuser", "script", "nsenter", "unshare", "pkexec"), ()),
    **dict.fromkeys(("fish", "csh", "tcsh", "pwsh"), ()),
    **dict.fromkeys(("mapfile", "readarray"), ("-C",)),
    "compgen": ("-C", "-W"),
    "hash": ("-p",),
    "jobs": ("-x",),
}


def inner_commands(call: Call) -> Sequence[Inner]:
    if call.program in _READERS:
        return _READERS[call.program](call)
    if call.program in _NOT_FOLLOWED:
        flags = _NOT_FOLLOWED[call.program]
        if not flags or any(flag in call.flags for flag in flags):
            raise uncertain(f"`{call.program}` runs commands of its own")
    return ()


def _computed(call: Call, word: Word) -> CelError:
    what = "its input" if word is ADDED else brief(word.text)
    return uncertain(f"what `{call.program}` runs depends on {what}")


def _text(call: Call, words: Sequence[Word]) -> str:
    """Words that a shell will read again, joined."""
    for word in words:
        if not word.is_literal:
            raise _computed(call, word)
    return " ".join(word.text for word in words)


def _after_options(call: Call) -> tuple[dict[str, Word], list[Word]]:
    """A wrapper's options that have values, and the words from its command on."""
    options, values = _OPTIONS[call.program], dict[str, Word]()
    switches, valued, idle = options.switches.split(), options.valued.split(), options.idle.split()
    rest = call.args[::-1]

    def take() -> Word:
        word = rest.pop() if rest else literal("")
        if word.splits or not (word.is_literal or word.head):
            raise _computed(call, word)
        return word

    while rest and rest[-1].text.startswith("-"):
        word = take()
        if word.text == "--":
            break
        for name, attached in _split_option(word):
            if name in (*idle, "--help", "--version"):
                return values, []
            if name in valued:
                values[name] = attached or (rest.pop() if rest and not rest[-1].splits else take())
                break
            if name not in switches:
                raise uncertain(f"`{call.program}` has the unknown option {brief(name)}")
    for _ in range(options.operands):
        take()
    return values, rest[::-1]


def _split_option(word: Word) -> Iterator[tuple[str, Word | None]]:
    """The options in `--name=value` or `-abc`, each with the rest of the word, which may be its value."""
    if word.text.startswith("--") or word.text == "-":
        name, equals, value = word.text.partition("=")
        yield name, word._replace(text=value) if equals else None
        return
    for letter in dict.fromkeys(word.text[1:]):
        rest = word.text[1:].partition(letter)[2]
        yield f"-{letter}", word._replace(text=rest) if rest else None


def _wrapper(call: Call) -> Sequence[Inner]:
    return [_after_options(call)[1]]


def _with_assignments(call: Call) -> Sequence[Inner]:
    words = _after_options(call)[1]
    command = list(dropwhile(lambda word: "=" in word.head and not word.splits, words))
    if call.program == "sudo" and {"-s", "-i", "--shell", "--login"}.intersection(call.flags):
        if not command:
            return _from_stdin(call)
        if "$" in command[0].text:  # The shell that sudo starts would expand it.
            raise _computed(call, command[0])
    return [command]


def _chroot(call: Call) -> Sequence[Inner]:
    words = _after_options(call)[1]
    return [words] if words else _from_stdin(call)


def _flock(call: Call) -> Sequence[Inner]:
    words = _after_options(call)[1]
    return [_text(call, words[1:])] if words and words[0].text in ("-c", "--command") else [words]


def _watch(call: Call) -> Sequence[Inner]:
    return [_text(call, _after_options(call)[1])]


def _ssh(call: Call) -> Sequence[Inner]:
    words = _after_options(call)[1]
    if any("command" in word.text.lower() for word in call.args[: len(call.args) - len(words)]):
        raise uncertain("an option of `ssh` may name a command")
    if words and words[0].text.startswith("-"):
        raise uncertain("`ssh` has options after its host")
    if words:
        return [_text(call, words)]
    return _from_stdin(call) if call.is_fed else ()


def _replaced(words: Sequence[Word], marker: str) -> list[Word]:
    """Words in which a program will put its input in the place of `marker`."""
    return [
        Word(word.text, word.head.partition(marker)[0], "", False, word.splits) if marker in word.text else word
        for word in words
    ]


def _xargs(call: Call) -> Sequence[Inner]:
    values, words = _after_options(call)
    words = words or [literal("echo")]
    if "-I" in values:
        words = _replaced(words, _text(call, [values["-I"]]) or "{}")
    # A later option may cancel `-I`.
    return [words if values.keys() & {"-I", "-L", "-n", "--max-args"} == {"-I"} else [*words, ADDED]]


def _find(call: Call) -> Sequence[Inner]:
    commands, words = [], iter(call.args)
    for word in words:
        if word.text in FIND_ACTIONS:
            command: list[Word] = []
            for part in words:
                if part.text == ";" or (part.text == "+" and command and command[-1].text == "{}"):
                    break
                command.append(part)
            commands.append(_replaced(command, "{}"))
    return commands


def _from_stdin(call: Call) -> Sequence[Inner]:
    if call.stdin:
        return [_text(call, [call.stdin])]
    if call.reads_file:
        return ()
    raise uncertain(f"`{call.program}` runs what it reads from its input")


def _script_file(call: Call, file: Word) -> Sequence[Inner]:
    """A script file is a program like any other, unless it is really a pipe."""
    if file.text in ("/dev/stdin", "/dev/fd/0"):
        return _from_stdin(call)
    if is_pipe(file) or (call.is_fed and not file.is_literal):
        raise _computed(call, file)
    return ()


def is_pipe(file: Word) -> bool:
    return file is ADDED or re.search(r"^<\(|(^|/)(dev/+(std|fd/|tcp/)|proc/)", file.text) is not None


def _source(call: Call) -> Sequence[Inner]:
    files = [word for word in call.args[:2] if word.text != "--"]
    return _script_file(call, files[0]) if files else ()


def _shell(call: Call) -> Sequence[Inner]:
    letters, rest = "", call.args[::-1]
    while rest and rest[-1].text.startswith(("-", "+")):
        option = _text(call, [rest.pop()])
        if option in ("-", "--"):
            break
        if option in ("--help", "--version"):
            return ()
        if not option.startswith("--"):
            letters += option
            for _ in range(min(len(rest), option.lower().count("o"))):
                _text(call, [rest.pop()])
        elif option not in _SHELL_SWITCHES:
            raise uncertain(f"`{call.program}` has the unknown option {brief(option)}")
    if "c" in letters:
        # With `-s` as well, dash goes on to read its input.
        return [_text(call, rest[-1:]), *(_from_stdin(call) if "s" in letters else ())]
    if "s" in letters or not rest:
        return _from_stdin(call)
    file = rest[-1]
    may_be_option = not file.head and not file.is_literal and "/" not in file.tail
    if (file.splits and not file.head) or (may_be_option and len(rest) > 1):
        raise _computed(call, file)
    return _script_file(call, file)


def _su(call: Call) -> Sequence[Inner]:
    _text(call, call.args)
    commands = []
    for before, word in pairwise([literal(""), *call.args]):
        if re.fullmatch("-[lmp]*c|--command", before.text):
            commands.append(word.text)
        elif word.text.startswith("-") and not re.fullmatch("-[lmp]*c?|--command|--login", word.text):
            raise uncertain(f"`su` has the unknown option {brief(word.text)}")
    return commands or _from_stdin(call)


def _without_dashes(words: list[Word]) -> list[Word]:
    return words[1:] if words and words[0].text == "--" else words


def _eval(call: Call) -> Sequence[Inner]:
    return [_text(call, _without_dashes(call.args))]


def _trap(call: Call) -> Sequence[Inner]:
    action = _text(call, _without_dashes(call.args)[:1])
    return () if action in ("-", "-l", "-p") else [action]


def _alias(call: Call) -> Sequence[Inner]:
    if "=" in _text(call, call.args):
        raise uncertain("an alias changes how later lines are read")
    return ()


def _declaration(call: Call) -> Sequence[Inner]:
    """`declare -a 'a=($(b))'` runs `b`."""
    for word in call.args:
        value = word.head.partition("=")[2]
        if value.startswith("(") and (not word.is_literal or re.search(r"[$<>]\(|`", value)):
            raise _computed(call, word)
    return ()


_READERS: dict[str, Callable[[Call], Sequence[Inner]]] = {
    **dict.fromkeys(_OPTIONS, _wrapper),
    **dict.fromkeys(_SHELLS, _shell),
    **dict.fromkeys(("env", "sudo"), _with_assignments),
    **dict.fromkeys(("source", "."), _source),
    **dict.fromkeys(("declare", "export", "local", "readonly", "typeset"), _declaration),
    "alias": _alias,
    "chroot": _chroot,
    "eval": _eval,
    "find": _find,
    "flock": _flock,
    "ssh": _ssh,
    "su": _su,
    "trap": _trap,
    "watch": _watch,
    "xargs": _xargs,
}
