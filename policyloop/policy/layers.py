"""A policy's files, in the order in which they merge: `extends` left to right, each ancestor once."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from policyloop.cel.spelling import suggest
from policyloop.policy.findings import Finding, PolicyError
from policyloop.policy.model import Setting
from policyloop.policy.shape import POLICY_FILE
from policyloop.policy.source import Place, Source

DEFAULT = "builtin:default"
MAX_FILES = 100
BUILTINS = {
    f"builtin:{path.stem}": path
    for path in sorted(Path(__file__).with_name("builtin").glob("*.toml"))
    if not path.name.endswith(".test.toml")
}


@dataclass(eq=False)
class Layer:
    """One file. `data` is the part of it that is valid."""

    source: Source
    data: dict[str, Any]
    ancestors: set["Layer"] = field(default_factory=set)

    def settings(self, *key: str) -> dict[str, Setting]:
        table = self.data
        for part in key:
            table = table.get(part, {})
        return {name: Setting(value, self.source.at(*key, name)) for name, value in table.items()}

    def written(self, table: str) -> dict[str, Any]:
        """A table as it was written, with its invalid entries."""
        entries = self.source.data.get(table)
        return entries if isinstance(entries, dict) else {}


class Layers:
    """`paths` names every file that was asked for, read or not. `complete` is false if one could not be used."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.paths: list[Path] = []
        self.complete = True
        self._merged: dict[str, Layer] = {}
        self._open: dict[str, str] = {}
        self.add_file(DEFAULT)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._merged.values())

    def add_text(self, text: str) -> None:
        self._add(Source(text, "<policy>"), "<policy>")

    def add_file(self, name: str) -> Layer:
        """Raises `PolicyError` if this file cannot be read as TOML; other mistakes go to `findings`."""
        identity = _identity(name)
        if identity in self._merged:
            return self._merged[identity]
        if name.startswith("builtin:") and name not in BUILTINS:
            raise PolicyError([Finding("unreadable-file", "is not built in", name, help=suggest(name, BUILTINS))])
        if name not in BUILTINS:
            self.paths.append(Path(name))
        return self._add(Source.read(BUILTINS.get(name, name), name), identity)

    def merged(self, *key: str) -> dict[str, Setting]:
        """A table's entries, each from the last file that sets it."""
        return {name: setting for layer in self for name, setting in layer.settings(*key).items()}

    def declared(self, table: str) -> dict[str, Place]:
        """The names in a table, valid or not, each with the last place that has it."""
        return {name: layer.source.at(table, name) for layer in self for name in layer.written(table)}

    def _add(self, source: Source, identity: str) -> Layer:
        data, findings = POLICY_FILE.check(source)
        self.findings += findings
        if not source.data:  # More likely a file that was cut short than a wish for the defaults.
            help = "for the defaults alone, write `version = 1`"
            self.findings.append(source.at().finding("missing-key", "the policy is empty", help))
        layer = Layer(source, data, {self._merged[_identity(DEFAULT)]} if self._merged else set())
        self._open[identity] = source.file
        for index, name in enumerate(data.get("extends", ())):
            if parent := self._parent(name, source.at("extends", index)):
                layer.ancestors |= {parent, *parent.ancestors}
            else:
                self.complete = False
        del self._open[identity]
        self._merged[identity] = layer
        return layer

    def _parent(self, name: str, place: Place) -> Layer | None:
        if "\0" in name:
            self.findings.append(place.finding("bad-value", "a path cannot hold a NUL", "take it out"))
            return None
        path = name if name.startswith("builtin:") else _beside(place.file, name)
        identity = _identity(path)
        if identity in self._open:
            cycle = [*list(self._open.values())[list(self._open).index(identity) :], path]
            problem = place.finding("extends-cycle", " extends ".join(cycle), "move what they share to another file")
        elif len(self.paths) >= MAX_FILES and identity not in self._merged:
            problem = place.finding("too-large", f"passes the limit of {MAX_FILES} files", "join some of them")
        else:
            try:
                return self.add_file(path)
            except PolicyError as error:
                problem = error.findings[0]
            if problem.name == "unreadable-file":
                help = f"did you mean `builtin:{name}`?" if f"builtin:{name}" in BUILTINS else problem.help
                problem = place.finding(problem.name, f"{path} {problem.message}", help)
        self.findings.append(problem)
        return None


def _identity(name: str) -> str:
    return os.path.realpath(BUILTINS.get(name, name))


def _beside(file: str, name: str) -> str:
    """The path of `name` in the folder of `file`, without `..` unless a symlink makes that another file."""
    path = str(Path(file).parent / name)
    tidy = os.path.normpath(path)
    return tidy if _identity(tidy) == _identity(path) else path
