"""A policy's files, in the order in which they merge: `extends` left to right, each ancestor once."""

import os
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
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

Baseline = str | os.PathLike[str] | tuple[str, ...] | None  # a tuple is what `baselines` gives


@dataclass(eq=False)
class Layer:
    """One file. `data` is the part of it that is valid."""

    source: Source
    data: dict[str, Any]
    parents: list["Layer"]  # the default, the baselines, and those that its `extends` names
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


def baselines(*given: Baseline) -> tuple[str, ...]:
    """The files to put under a policy. One that is given adds to the environment's, and cannot take its place."""
    names: list[str | os.PathLike[str] | None] = [os.environ.get("POLICYLOOP_BASELINE", "").strip() or None]
    for each in given:
        names += each if isinstance(each, tuple) else [each]
    return tuple(dict.fromkeys(os.fspath(name) for name in names if name is not None))


class Layers:
    """`paths` names every file that was asked for, read or not. `complete` is false if one could not be used."""

    def __init__(self, under: Sequence[str] | None = None, known: Iterable[Source] = ()) -> None:
        """`under` are the baselines, by default the environment's. `known` files are not read again."""
        self.baselines = baselines() if under is None else tuple(under)
        self.findings: list[Finding] = []
        self.paths: list[Path] = []
        self.complete = True
        self._merged: dict[str, Layer] = {}
        self._open: dict[str, str] = {}
        self._known = {source.file: source for source in known}
        self._under_all: list[Layer] = []
        self._under_all.append(self.add_file(DEFAULT))
        for name in self.baselines:
            self._add_baseline(name)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._merged.values())

    def add_text(self, text: str) -> None:
        self._add(Source(text, "<policy>"), "<policy>")

    def alone(self, layer: Layer) -> "Layers":
        """The layers of one of these files, were it the whole policy."""
        alone = copy(self)
        alone.findings = []
        alone._merged = {each.source.file: each for each in _lineage(layer, set())}
        return alone

    def add_file(self, name: str) -> Layer:
        """Raises `PolicyError` if this file cannot be read as TOML; other mistakes go to `findings`."""
        identity = _identity(name)
        if identity in self._merged:
            return self._merged[identity]
        if name.startswith("builtin:") and name not in BUILTINS:
            raise PolicyError([Finding("unreadable-file", "is not built in", name, help=suggest(name, BUILTINS))])
        if name not in BUILTINS:
            self.paths.append(Path(name))
        return self._add(self._known.get(name) or Source.read(BUILTINS.get(name, name), name), identity)

    def merged(self, *key: str) -> dict[str, Setting]:
        """A table's entries, each from the last file that sets it."""
        return {name: setting for layer in self for name, setting in layer.settings(*key).items()}

    def declared(self, table: str) -> dict[str, Place]:
        """The names in a table, valid or not, each with the last place that has it."""
        return {name: layer.source.at(table, name) for layer in self for name in layer.written(table)}

    def _add_baseline(self, name: str) -> None:
        try:
            layer = self.add_file(name)
        except PolicyError as error:
            self.findings += (replace(each, message=f"the baseline: {each.message}") for each in error.findings)
            self.complete = False
            return
        layer.data["locked"] = True
        self._under_all.append(layer)

    def _add(self, source: Source, identity: str) -> Layer:
        data, findings = POLICY_FILE.check(source)
        self.findings += findings
        if not source.data:  # More likely a file that was cut short than a wish for the defaults.
            help = "for the defaults alone, write `version = 1`"
            self.findings.append(source.at().finding("missing-key", "the policy is empty", help))
        layer = Layer(source, data, list(self._under_all))
        self._open[identity] = source.file
        for index, name in enumerate(data.get("extends", ())):
            if parent := self._parent(name, source.at("extends", index)):
                layer.parents.append(parent)
            else:
                self.complete = False
        del self._open[identity]
        layer.ancestors = {each for parent in layer.parents for each in (parent, *parent.ancestors)}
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


def _lineage(layer: Layer, seen: set[Layer]) -> Iterator[Layer]:
    seen.add(layer)
    for parent in layer.parents:
        if parent not in seen:
            yield from _lineage(parent, seen)
    yield layer


def _identity(name: str) -> str:
    return os.path.realpath(BUILTINS.get(name, name))


def _beside(file: str, name: str) -> str:
    """The path of `name` in the folder of `file`, without `..` unless a symlink makes that another file."""
    path = str(Path(file).parent / name)
    tidy = os.path.normpath(path)
    return tidy if _identity(tidy) == _identity(path) else path
