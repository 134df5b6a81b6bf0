"""Finds where a value departs from a schema, and what was expected there."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jsonschema_rs

from policyloop.checks.schema_tree import part_at, resolve
from policyloop.checks.violation import as_json, as_text

Path = tuple[str | int, ...]

_MAX_LISTED = 30
_TYPES = {"object": "an object", "array": "an array", "integer": "an integer", "null": "null"}
_FORMATS = {
    "uuid": "a UUID (8-4-4-4-12 hexadecimal digits)",
    "date": "a date (YYYY-MM-DD)",
    "date-time": "a date and time with an offset (YYYY-MM-DDThh:mm:ssZ)",
    "time": "a time with an offset (hh:mm:ssZ)",
    "duration": "an ISO 8601 duration (such as PT5M)",
    "email": "an email address",
    "uri": "an absolute URI",
}
_BOUNDS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "more than {}",
    "exclusiveMaximum": "less than {}",
    "multipleOf": "a multiple of {}",
    "minLength": "a length of at least {}",
    "maxLength": "a length of at most {}",
    "minItems": "a length of at least {}",
    "maxItems": "a length of at most {}",
    "additionalItems": "a length of at most {}",
    "minProperties": "at least {} of its fields",
    "maxProperties": "at most {} of its fields",
}
_OTHER = {
    "uniqueItems": "no repeated items",
    "falseSchema": "no value here",
}


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str
    path: Path
    expected: str = ""
    options: Sequence[Any] = ()  # the allowed values or, for an unexpected field, names
    types: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class _Alternatives(Finding):
    """A value that fits no branch of an `anyOf` or `oneOf`, not yet looked into."""

    place: Path = ()
    value: Any = None


class Explainer:
    """The validator would explain every alternative at every level, which is exponential under a recursive schema.

    So it is shown alternatives as opaque, and only the likeliest branch of each is followed.
    """

    def __init__(self, schema: dict[str, Any]) -> None:
        exact = jsonschema_rs.validator_map_for(schema, validate_formats=True, offline=True)

        class Opaque:
            def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
                self.branches = [exact.get(_pointer((*schema_path, index))) for index in range(len(value))]
                self.only_one = schema_path[-1] == "oneOf"

            def validate(self, instance: Any) -> None:
                fits = sum(branch is None or branch.is_valid(instance) for branch in self.branches)
                if not fits or (self.only_one and fits > 1):
                    raise ValueError

        self.schema = schema
        self._parts = jsonschema_rs.validator_map_for(
            schema, validate_formats=True, offline=True, keywords={"anyOf": Opaque, "oneOf": Opaque}
        )

    def explain(self, value: Any) -> Iterator[Finding]:
        return self._deepen(self._shallow((), value, ()))

    def _deepen(self, findings: list[Finding]) -> Iterator[Finding]:
        for each in findings:
            yield from self._deepen(self._choose(each)) if isinstance(each, _Alternatives) else [each]

    def _choose(self, among: _Alternatives) -> list[Finding]:
        count = len(part_at(self.schema, among.place[:-1]).get(str(among.place[-1]), ()))
        branches = [self._shallow((*among.place, index), among.value, among.path) for index in range(count)]
        if not branches or not all(branches):
            return [Finding("not_allowed", among.path, "a value that fits exactly one of the alternatives")]
        return _best_branch(branches, among.path)

    def _shallow(self, place: Path, value: Any, path: Path) -> list[Finding]:
        findings: list[Finding] = []
        for error in self._parts[_pointer(place)].iter_errors(value):
            for each in self._read(error, (*path, *error.instance_path)):
                findings += self._choose(each) if isinstance(each, _Alternatives) and each.path == path else [each]
        mistyped = {each.path for each in findings if each.kind == "wrong_type"}
        return [each for each in findings if each.kind == "wrong_type" or each.path not in mistyped]

    def _read(self, error: jsonschema_rs.ValidationError, path: Path) -> list[Finding]:
        keyword = error.kind.name
        if keyword in ("anyOf", "oneOf"):
            return [_Alternatives("alternatives", path, place=tuple(error.schema_path), value=error.instance)]
        node, detail = part_at(self.schema, error.schema_path[:-1]), error.kind.value
        fields = node.get("properties", {})
        if keyword == "required":
            return [Finding("missing", (*path, detail), self._describe(fields.get(detail)) or "a value")]
        if keyword in ("additionalProperties", "unevaluatedProperties"):
            expected = f"only the fields {_listed(list(fields))}" if fields else "no such field"
            return [Finding("unexpected", (*path, name), expected, list(fields)) for name in detail]
        if keyword == "type":
            return [Finding("wrong_type", path, self._describe(node) or " or ".join(detail), types=detail)]
        if keyword in ("enum", "const"):
            return [_choice(path, detail if keyword == "enum" else [detail])]
        if keyword in ("format", "pattern"):
            return [Finding("bad_format", path, self._describe({keyword: detail}))]
        if keyword in _BOUNDS:
            return [Finding("out_of_range", path, _BOUNDS[keyword].format(detail))]
        rule = as_json({keyword: node[keyword]}) if keyword in node else keyword
        return [Finding("not_allowed", path, _OTHER.get(keyword, f"a value that satisfies {rule}"))]

    def _describe(self, node: Any, depth: int = 0) -> str:
        """What a schema asks for, in a few words, or ""."""
        if not isinstance(node, dict) or depth > 3:
            return ""
        if "enum" in node or "const" in node:
            return _choice((), node.get("enum", [node.get("const")])).expected
        if isinstance(types := node.get("type"), list):
            return _either(self._describe({**node, "type": name}, depth) for name in types)
        if "format" in node and types in (None, "string"):
            return _FORMATS.get(node["format"], f"a string in the format {node['format']}")
        if "pattern" in node and types in (None, "string"):
            return f"a string that matches {as_text(node['pattern'])}"
        if types:
            return _TYPES.get(types, f"a {types}")
        branches = [resolve(self.schema, node["$ref"])] if "$ref" in node else node.get("anyOf") or node.get("oneOf")
        return _either(self._describe(branch, depth + 1) for branch in branches or ())


def _best_branch(branches: list[list[Finding]], path: Path) -> list[Finding]:
    """The findings of the alternative that the value most likely meant."""
    fitting = [b for b in branches if not any(each.kind == "wrong_type" and each.path == path for each in b)]
    if not fitting:
        own = [each for branch in branches for each in branch if each.path == path]
        expected = _either(each.expected for each in own)
        return [Finding("wrong_type", path, expected, types=[name for each in own for name in each.types])]
    choices = [{each.path: each.options for each in branch if each.kind == "not_allowed"} for branch in fitting]

    def distance(index: int) -> tuple[bool, int]:  # a wrong tag outweighs any number of other mistakes
        wrong_tag = any(len(options) == 1 and len(at) <= len(path) + 1 for at, options in choices[index].items())
        return wrong_tag, sum(len(each.path) <= len(path) + 1 and not each.types for each in fitting[index])

    best = min(range(len(fitting)), key=distance)
    pooled = {  # where no alternative takes the value, all of their values are on offer
        at: _choice(at, [option for choice in choices for option in choice[at]])
        for at in choices[best]
        if all(choice.get(at) for choice in choices)
    }
    return [pooled.get(each.path, each) for each in fitting[best]]


def _choice(path: Path, options: Sequence[Any]) -> Finding:
    return Finding("not_allowed", path, ("one of " if len(options) > 1 else "") + _listed(options), options)


def _listed(values: Sequence[Any]) -> str:
    more = f" and {len(values) - _MAX_LISTED} more" if len(values) > _MAX_LISTED else ""
    return ", ".join(dict.fromkeys(map(as_json, values[:_MAX_LISTED]))) + more


def _either(descriptions: Iterable[str]) -> str:
    return " or ".join(filter(None, dict.fromkeys(descriptions)))


def _pointer(place: Path) -> str:
    return "/".join(("#", *(str(step).replace("~", "~0").replace("/", "~1") for step in place)))
