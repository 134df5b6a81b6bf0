"""Finds test files, runs their cases, and counts the rules that they cover."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from policyloop.checks.content import Json
from policyloop.policy import Finding, Policy, PolicyError
from policyloop.policy.findings import in_order
from policyloop.policy.layers import BUILTINS, Layers
from policyloop.policy.loader import build
from policyloop.policy.source import Place, Source
from policyloop.policy.variables import Effect
from policyloop.session import Signature
from policyloop.tooling.cases.file import CASE_FILE, case_findings, missing
from policyloop.tooling.cases.play import Played, play
from policyloop.tooling.lint.files import find_policies, is_test_file, toml_files
from policyloop.tooling.offline import signature
from policyloop.tooling.timeline import clip

_MAX_DECISIONS_SHOWN = 20


@dataclass
class Result:
    """A case, or a file that could not be run. Each difference has `key`, `line`, `expected` and `actual`."""

    file: str
    line: int
    name: str
    differences: list[Json] = field(default_factory=list)
    decisions: list[str] = field(default_factory=list)
    error: str = ""

    @property
    def status(self) -> str:
        return "error" if self.error else "failed" if self.differences else "passed"

    def report(self) -> str:
        lines = [self.error] if self.error else []
        for each in self.differences:
            expected, actual = (clip(json.dumps(each[key], ensure_ascii=False), 2000) for key in ("expected", "actual"))
            lines += [f"  {each['key']} (line {each['line']})", f"    expected {expected}", f"    actual   {actual}"]
        if self.decisions:
            lines += ["  decided", *(f"    {each}" for each in self.decisions[-_MAX_DECISIONS_SHOWN:])]
        return "\n".join(lines)


def load_with_places(path: str) -> tuple[Policy, dict[str, Place]]:
    """A policy, and where its rules and retry classes are written, by the ids that decisions give."""
    layers = Layers()
    layers.add_file(path)
    policy = build(layers)
    places = {rule.id: rule.place for rule in policy.rules}
    return policy, places | {f"retry.{name}": place for name, place in layers.declared("retry").items()}


class Suite:
    def __init__(self, effects: Mapping[str, Effect] | None = None) -> None:
        """`effects` are those that the tools' code declares."""
        self._effects = effects or {}
        self.results: list[Result] = []
        self._rules: dict[tuple[str, str], Place] = {}  # by real path and id, since policies can share a file
        self._covered: set[tuple[str, str]] = set()

    def run(self, paths: Iterable[str], *, count_untested: bool) -> None:
        """A path is a test file, a policy or a folder. `count_untested` counts the rules of policies with no tests."""
        paths = [str(BUILTINS.get(path, path)) for path in paths]
        files = {path: list(map(str, _test_files(Path(path)))) for path in paths}
        for path, found in files.items():
            if not found:
                advice = "  The tests of NAME.toml go in NAME.test.toml."
                self.results.append(Result(path, 1, "has no test", error=advice))
        for file in dict.fromkeys(chain(*files.values())):
            self._try(self._run_file, file)
        if count_untested:
            for file in find_policies(paths):
                self._try(self._count, file)

    def _try(self, job: Callable[[str], object], file: str) -> None:
        try:
            job(file)
        except PolicyError as error:
            if all(str(error) != result.error for result in self.results):
                self.results.append(Result(file, 1, "cannot be run", error=str(error)))

    @property
    def rule_count(self) -> int:
        return len(self._rules)

    @property
    def uncovered(self) -> list[tuple[str, Place]]:
        return [(key[1], place) for key, place in self._rules.items() if key not in self._covered]

    @property
    def coverage(self) -> float:
        return 100 * (self.rule_count - len(self.uncovered)) / self.rule_count if self._rules else 100.0

    def _count(self, path: str) -> tuple[Policy, dict[str, tuple[str, str]]]:
        """Load a policy. What it inherits from a built-in one is not its to cover."""
        policy, places = load_with_places(path)
        keys = {name: (os.path.realpath(BUILTINS.get(at.file, at.file)), name) for name, at in places.items()}
        for name, place in places.items():
            if place.file not in BUILTINS or place.file == policy.files[-1]:
                self._rules.setdefault(keys[name], place)
        return policy, keys

    def _run_file(self, file: str) -> None:
        source = Source.read(file)
        data, findings = CASE_FILE.check(source)
        if not source.data.get("cases"):
            findings.append(source.at("cases").finding("missing-key", "the file has no case", "add a [[cases]] table"))
        _refuse(findings)
        policy, keys = self._count(_policy_path(source))
        policy = replace(policy, declared_effects={**self._effects, **data.get("effects", {})})
        tools = _signatures(data.get("schemas", {}), source, findings)
        for index, case in enumerate(data["cases"]):
            place = source.at("cases", index)
            findings += [*missing(case, place, "name"), *case_findings(case, place, policy, data)]
            if not case.get("expect"):
                help = "give it `expect`, with an `action` for an event or a `status` for a run"
                findings.append(place.at("expect").finding("missing-key", "the case expects nothing", help))
        _refuse(findings)
        for index, case in enumerate(data["cases"]):
            place, context = source.at("cases", index), data.get("context", {}) | case.get("context", {})
            shared: Json = {key: data[key] for key in ("now", "system") if key in data}
            played = play(policy, {**shared, **case, "context": context}, tools or None, data.get("model", ""))
            result = Result(file, place.line, case["name"], list(_differences(case["expect"], played, place)))
            if result.differences:
                result.decisions = [*map(str, played.decisions), *(f"shadow, {d}" for d in played.shadow_decisions)]
            else:
                deciders = {each.rule for each in (*played.decisions, *played.shadow_decisions)}
                deciders -= set(played.actual["unevaluable"])
                self._covered |= {keys[name] for name in deciders & keys.keys()}
            self.results.append(result)


def _test_files(path: Path) -> Iterable[Path]:
    if path.is_dir():
        return filter(is_test_file, toml_files(path))
    return [path] if is_test_file(path) else filter(Path.exists, [path.with_suffix(".test.toml")])


def _policy_path(source: Source) -> str:
    file = Path(source.file)
    name: str = source.data.get("policy", file.name[: -len(".test.toml")] + ".toml")
    if name.startswith("builtin:"):
        return name
    if not os.path.isfile(path := str(file.parent / name)):  # noqa: PTH113 (never raises)
        help = 'name the policy with policy = "PATH", from the folder of this file'
        _refuse([source.at("policy").finding("unreadable-file", f"there is no policy at {path}", help)])
    return path


def _signatures(schemas: Json, source: Source, findings: list[Finding]) -> dict[str, Signature]:
    tools: dict[str, Signature] = {}
    for name, schema in schemas.items():
        try:
            tools[name] = signature(name, schema)
        except ValueError as error:
            findings.append(source.at("schemas", name).finding("bad-value", str(error), "give a JSON Schema"))
    return tools


def _refuse(findings: list[Finding]) -> None:
    if findings:
        raise PolicyError(in_order(findings))


def _differences(expect: Json, played: Played, place: Place) -> Iterator[Json]:
    # A broken rule fails safe, which can look just like the refusal or the stop that the case expects.
    for key, expected in {**expect, "unevaluable": expect.get("unevaluable", [])}.items():
        actual = played.actual["feedback" if key == "hidden" else key]
        if key in ("feedback", "hidden"):
            found = [any(part in text for text in actual) for part in expected]
            differs = any(found) if key == "hidden" else not all(found)
        elif key in ("labels", "unevaluable"):
            differs = actual != sorted(expected)
        else:
            differs = actual != expected
        if differs:
            yield {"key": key, "line": place.at("expect", key).line, "expected": expected, "actual": actual}
