"""Compile a policy's CEL, alone or in a hint's `{{ }}`, in the scope where it stands, and place its faults."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from policyloop import cel
from policyloop.cel.tree import Node
from policyloop.policy.findings import Finding, Severity
from policyloop.policy.model import Setting
from policyloop.policy.source import Place
from policyloop.policy.variables import SCOPES, VARIABLES

ANYWHERE = "anywhere"
MAX_VALUE_CHARS = 1000

_LEXEME = re.compile(r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'|[{}]""", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Template:
    name: str
    source: str
    parts: tuple[str | cel.Program, ...]

    def render(self, bindings: Mapping[str, Any]) -> str:
        """Fill the placeholders once: what they yield is never expanded. Raises `CelError`."""
        return "".join(part if isinstance(part, str) else _text(part.evaluate(bindings)) for part in self.parts)


@dataclass(frozen=True, slots=True)
class Expression:
    """A program, how far into the string at `place` it starts, and the tool patterns it is for (none: all)."""

    program: cel.Program
    place: Place
    offset: int
    tools: tuple[str, ...]

    def finding(self, node: Node, name: str, message: str, help: str, severity: Severity = "error") -> Finding:
        start, end = node.token
        return self.place.finding(name, message, help, severity=severity, within=(self.offset + start, end - start))


class Expressions:
    def __init__(self, declared: Mapping[str, cel.Type], findings: list[Finding]) -> None:
        self.compiled: list[Expression] = []
        self._findings = findings
        self._programs: dict[tuple[str, str, cel.Type | None], cel.Program] = {}
        types = {name: cel.type_of(struct) for name, struct in VARIABLES.items()}
        declared = {**declared, "now": cel.TIMESTAMP}
        self._scopes = {
            scope: {**declared, **{name: types[name] for name in names}}
            for scope, names in {**SCOPES, ANYWHERE: tuple(types)}.items()
        }

    def program(
        self, setting: Setting, scope: str, expect: cel.Type | None = None, tools: tuple[str, ...] = (), offset: int = 0
    ) -> cel.Program | None:
        key = (setting.value, scope, expect)
        try:
            if key not in self._programs:
                self._programs[key] = cel.compile(setting.value, self._scopes[scope], expect=expect)
        except cel.CelError as error:
            self._findings += (self._finding(problem, setting, scope, offset) for problem in error.problems)
            return None
        self.compiled.append(Expression(self._programs[key], setting.place, offset, tools))
        return self._programs[key]

    def template(self, name: str, setting: Setting, scope: str, tools: tuple[str, ...] = ()) -> Template:
        text, done = setting.value, 0
        parts: list[str | cel.Program] = []
        for start, end in _placeholders(text):
            if end is None:
                help = 'end it with }}, or write {{ "{{" }} for the braces themselves'
                self._findings.append(
                    setting.place.finding("bad-placeholder", "`{{` is never closed", help, within=(start - 2, 2))
                )
                break
            program = self.program(Setting(text[start:end], setting.place), scope, None, tools, start)
            parts += [text[done : start - 2], program or ""]
            done = end + 2
        return Template(name, text, (*parts, text[done:]))

    def fields_read(self, variable: str) -> set[str | None]:
        """The fields of a variable that expressions read, with None if one takes it whole."""
        paths = (reference.path for program in self._programs.values() for reference in program.references)
        return {path[1] if len(path) > 1 else None for path in paths if path[0] == variable}

    def reads_of_history(self, field: str) -> bool:
        """Whether an expression may read this field of an entry of `run.history`. It errs on the side of yes."""
        return any(
            reference.path[:2] in (("run",), ("run", "history")) and re.search(rf"\b{field}\b", program.source)
            for program in self._programs.values()
            for reference in program.references
        )

    def given(self) -> set[str]:
        """What the expressions' functions need of the run."""
        return {key for program in self._programs.values() for key in program.given}

    def _finding(self, problem: cel.Problem, setting: Setting, scope: str, offset: int) -> Finding:
        name, message, help = problem.name, problem.message, problem.help or "see docs/expressions.md"
        word = setting.value[problem.offset : problem.offset + problem.length]
        if name == "unknown-variable" and word in VARIABLES:
            name, message = "unavailable-variable", f"`{word}` is not available in scope `{scope}`"
            homes = " or ".join(f"`{other}`" for other, names in SCOPES.items() if word in names)
            help = f"it needs {homes}; here there are " + ", ".join(sorted(self._scopes[scope]))
        return setting.place.finding(name, message, help, within=(offset + problem.offset, problem.length))


def _placeholders(text: str) -> Iterator[tuple[int, int | None]]:
    """The start and end of the CEL in each placeholder. One that is never closed has no end."""
    end: int | None = -2
    while end is not None and (start := text.find("{{", end + 2)) >= 0:
        end = _closing(text, start + 2)
        yield start + 2, end


def _closing(text: str, start: int) -> int | None:
    depth = 0
    for lexeme in _LEXEME.finditer(text, start):
        if depth <= 0 and text.startswith("}}", lexeme.start()):
            return lexeme.start()
        depth += (lexeme[0] == "{") - (lexeme[0] == "}")
    return None


def _text(value: object) -> str:
    if isinstance(value, str):
        text = value
    elif isinstance(value, timedelta):
        text = f"{value.total_seconds():g}s"
    else:
        text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= MAX_VALUE_CHARS else text[: MAX_VALUE_CHARS - 1] + "…"
