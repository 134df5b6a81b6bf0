"""Every command of a text, with those that its wrappers run."""

import re

from policyloop.cel.errors import brief
from policyloop.cel.shell.facts import Command, Redirect
from policyloop.cel.shell.grammar import Redirection, Simple, parse
from policyloop.cel.shell.words import CHARS_PER_PIECE, Reading, Word, literal, uncertain
from policyloop.cel.shell.wrappers import ADDED, FIND_ACTIONS, Call, inner_commands, is_pipe

# Bash runs the values of these variables, or finds commands by them.
_RUN_BY_BASH = {"PS0", "PS1", "PS2", "PS4", "PROMPT_COMMAND", "BASH_ENV", "BASH_ALIASES", "BASH_CMDS"}


def read(text: str, reading: Reading) -> list[Command]:
    commands = [command for simple in parse(text, reading) for command in _commands(simple, reading)]
    # `env` and `export` also take an assignment that is quoted.
    quoted = [arg.partition("=")[0] for each in commands if each.program in ("env", "export") for arg in each.args]
    if names := _RUN_BY_BASH.intersection([*reading.values, *quoted]):
        raise uncertain(f"it sets {min(names)}")
    return commands


def _commands(simple: Simple, reading: Reading) -> list[Command]:
    """A simple command, and then all that it runs."""
    command = _describe(simple, reading)
    commands = [command]
    for inner in inner_commands(_call(command, simple)):
        with reading.deeper():
            for part in parse(inner, reading) if isinstance(inner, str) else _wrapped(inner, command, simple):
                part.assignments[:0] = simple.assignments
                part.is_piped |= simple.is_piped
                if isinstance(inner, str):
                    part.outer[:0] = simple.outer + simple.redirections
                commands += _commands(part, reading)
    return commands


def _wrapped(words: list[Word], wrapper: Command, around: Simple) -> list[Simple]:
    simple = Simple()
    simple.words, simple.redirections, simple.outer = words, around.redirections, around.outer
    if wrapper.program in ("env", "sudo"):
        simple.assignments = [word for word in wrapper.args[: -len(words)] if "=" in word and word[0] != "-"]
    return [simple] if words else []


def _describe(simple: Simple, reading: Reading) -> Command:
    name, *args = simple.words or [literal("")]
    redirections = simple.outer + simple.redirections
    reading.count(4 + len(args) + len(redirections) + len(simple.assignments))
    command = Command()
    command.program, command.path = _program(name), name.text
    command.args = [word.text for word in args if word is not ADDED]
    command.env, command.piped = simple.assignments, simple.is_piped
    command.redirects = [Redirect(each.operator, each.target.text) for each in redirections]
    command.dynamic = not all(word.is_literal for word in args + [each.target for each in redirections])
    values = _values(args, reading) if command.dynamic and reading.values else []
    if command.program == "find" and any(value in FIND_ACTIONS for value in values):
        raise uncertain("what `find` runs depends on a variable")
    command.flags, command.operands = _flags_and_operands(command.args, values)
    return command


def _program(name: Word) -> str:
    program = name.tail.rpartition("/")[2]
    is_known = name.is_literal or ("/" in name.tail and not name.splits)
    if not is_known or program.startswith("~"):
        raise uncertain("the program comes from input" if name is ADDED else f"the program is {brief(name.text)}")
    return program


def _values(args: list[Word], reading: Reading) -> list[str]:
    """What the text itself assigns to the variables that stand as whole arguments."""
    values = []
    for word in args:
        if not word.is_literal and (match := re.fullmatch(r"\$\{?(\w+)(\[[@*]\])?\}?", word.text)):
            for value in reading.values.get(match[1], ()):
                parts = value.split() if word.splits else [value]
                reading.count(1 + len(parts) + len(value) // CHARS_PER_PIECE)
                values += parts
    return values


def _flags_and_operands(args: list[str], values: list[str]) -> tuple[list[str], list[str]]:
    end = args.index("--") if "--" in args else len(args)
    flags: list[str] = []
    operands: list[str] = []
    for word in args[:end]:
        (flags if _is_flag(word) else operands).append(word)
    operands += args[end + 1 :]
    for word in values:
        (flags if _is_flag(word) else operands).append(word)
    return [flag for word in flags for flag in _flags_in(word)], operands


def _is_flag(word: str) -> bool:
    return len(word) > 1 and word[0] == "-"


def _flags_in(word: str) -> list[str]:
    if word[1] == "-":
        return [word.partition("=")[0]]
    return [f"-{letter}" for letter in dict.fromkeys(word[1:])]


def _call(command: Command, simple: Simple) -> Call:
    inputs = [each for each in simple.redirections if each.is_input]
    stdin, reads_file = (inputs[-1].content, _is_file(inputs[-1])) if inputs else (None, False)
    is_fed = simple.is_piped or bool(inputs) or any(each.is_input for each in simple.outer)
    return Call(command.program, simple.words[1:], command.flags, stdin, reads_file, is_fed)


def _is_file(redirection: Redirection) -> bool:
    return redirection.operator == "<" and redirection.target.is_literal and not is_pipe(redirection.target)
