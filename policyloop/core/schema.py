"""Checks a call's input against its tool's JSON Schema, and says what is wrong with it."""

import copy
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from policyloop.core.violation import Violation, as_json, as_text, field_path, nearest

__all__ = ["InputSchema", "Violation", "nearest", "strict_problems"]

MAX_VIOLATIONS = 50
MAX_DEPTH = 100
_MAX_DECODINGS = 8  # JSON text within JSON text
_MAX_LISTED = 30

_Path = tuple[str | int, ...]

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
    "oneOf": "a value that fits exactly one of the alternatives",
    "falseSchema": "no value here",
}
_NOT_STRICT = {"oneOf", "not", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_NOT_STRICT |= {"minLength", "maxLength", "maxItems"}


@dataclass(frozen=True, slots=True)
class _Finding:
    kind: str
    path: _Path
    expected: str = ""
    options: Sequence[Any] = ()  # the allowed values or, for an unexpected field, names
    types: Sequence[str] = ()


class InputSchema:
    def __init__(self, schema: dict[str, Any]) -> None:
        if not isinstance(schema, dict):
            raise ValueError(f"an input schema must be a dict, not {type(schema).__name__}")
        try:
            self._validator = jsonschema_rs.validator_for(schema, validate_formats=True, offline=True)
        except jsonschema_rs.ValidationError as error:
            place = f" at {field_path(error.instance_path)}" if error.instance_path else ""
            raise ValueError(f"the input schema is not valid{place}: {error.message}") from None
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise ValueError(f"the input schema is not valid: {error}") from None
        self.schema = schema

    def check(self, input: Any) -> tuple[Any, list[Violation]]:
        """The input to use and what is wrong with it. It is a copy only if JSON text in it was decoded."""
        try:
            if isinstance(input, dict) and self._validator.is_valid(input):
                return input, []
        except ValueError:  # not JSON: `_oddities` says where
            pass
        findings = self._findings(input)
        for _ in range(_MAX_DECODINGS):
            decoded = {each.path: value for each in findings if (value := _decoded(input, each)) is not None}
            if not decoded:
                break
            input = _replaced(input, decoded)
            findings = self._findings(input)
        violations = [_violation(input, finding) for finding in findings[:MAX_VIOLATIONS]]
        if len(findings) > MAX_VIOLATIONS:
            violations.append(Violation("too_many", "", f"{len(findings) - MAX_VIOLATIONS} more mistakes", "none"))
        return input, list(dict.fromkeys(violations))

    def _findings(self, input: Any) -> list[_Finding]:
        if not isinstance(input, dict):
            return [_Finding("wrong_type", (), "an object", types=["object"])]
        try:
            return list(_oddities(input, ())) or self._explain(self._validator.iter_errors(input))
        except (ValueError, RecursionError) as error:
            return [_Finding("not_allowed", (), f"input that can be checked ({as_text(str(error))})")]

    def _explain(self, errors: Iterable[jsonschema_rs.ValidationError]) -> list[_Finding]:
        findings = [finding for error in errors for finding in self._read(error)]
        mistyped = {each.path for each in findings if each.kind == "wrong_type"}
        return [each for each in findings if each.kind == "wrong_type" or each.path not in mistyped]

    def _read(self, error: jsonschema_rs.ValidationError) -> list[_Finding]:
        path, keyword, detail = tuple(error.instance_path), error.kind.name, error.kind.value
        node = _follow(self.schema, error.schema_path[:-1])
        fields = node.get("properties", {})
        if keyword == "required":
            return [_Finding("missing", (*path, detail), self._describe(fields.get(detail)) or "a value")]
        if keyword in ("additionalProperties", "unevaluatedProperties"):
            expected = f"only the fields {_listed(list(fields))}" if fields else "no such field"
            return [_Finding("unexpected", (*path, name), expected, list(fields)) for name in detail]
        if keyword == "type":
            return [_Finding("wrong_type", path, self._describe(node) or " or ".join(detail), types=detail)]
        if keyword in ("enum", "const"):
            return [_choice(path, detail if keyword == "enum" else [detail])]
        if keyword in ("anyOf", "oneOf") and all(detail):
            return _best_branch([self._explain(branch) for branch in detail], path)
        if keyword in ("format", "pattern"):
            return [_Finding("bad_format", path, self._describe({keyword: detail}))]
        if keyword in _BOUNDS:
            return [_Finding("out_of_range", path, _BOUNDS[keyword].format(detail))]
        rule = as_json({keyword: node[keyword]}) if keyword in node else keyword
        return [_Finding("not_allowed", path, _OTHER.get(keyword, f"a value that satisfies {rule}"))]

    def _describe(self, node: Any, depth: int = 0) -> str:
        """What a schema asks for, in a few words, or ""."""
        if not isinstance(node, dict) or depth > 3:
            return ""
        if "enum" in node or "const" in node:
            return _choice((), node.get("enum", [node.get("const")])).expected
        if "format" in node and "string" in node.get("type", "string"):
            return _FORMATS.get(node["format"], f"a string in the format {node['format']}")
        if "pattern" in node:
            return f"a string that matches {as_text(node['pattern'])}"
        if types := node.get("type"):
            return _either(_TYPES.get(name, f"a {name}") for name in ([types] if isinstance(types, str) else types))
        branches = [_resolve(self.schema, node["$ref"])] if "$ref" in node else node.get("anyOf") or node.get("oneOf")
        return _either(self._describe(branch, depth + 1) for branch in branches or ())


def _best_branch(branches: list[list[_Finding]], path: _Path) -> list[_Finding]:
    """The findings of the alternative that the value most likely meant."""
    fitting = [b for b in branches if not any(each.kind == "wrong_type" and each.path == path for each in b)]
    if not fitting:
        own = [each for branch in branches for each in branch if each.path == path]
        expected = _either(each.expected for each in own)
        return [_Finding("wrong_type", path, expected, types=[name for each in own for name in each.types])]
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


def _choice(path: _Path, options: Sequence[Any]) -> _Finding:
    return _Finding("not_allowed", path, ("one of " if len(options) > 1 else "") + _listed(options), options)


def _listed(values: Sequence[Any]) -> str:
    more = f" and {len(values) - _MAX_LISTED} more" if len(values) > _MAX_LISTED else ""
    return ", ".join(dict.fromkeys(map(as_json, values[:_MAX_LISTED]))) + more


def _either(descriptions: Iterable[str]) -> str:
    return " or ".join(filter(None, dict.fromkeys(descriptions)))


def _violation(input: Any, finding: _Finding) -> Violation:
    violation = Violation(finding.kind, field_path(finding.path), expected=finding.expected)
    if finding.kind == "missing":
        return violation
    value = word = reduce(getitem, finding.path, input)
    options = finding.options
    if finding.kind == "unexpected":
        present = reduce(getitem, finding.path[:-1], input)
        word, options = finding.path[-1], [name for name in options if name not in present]
    close = nearest(word, (each for each in options if isinstance(each, str))) if isinstance(word, str) else ""
    return replace(violation, value=as_text(value), nearest=close, quoted=isinstance(value, str))


def _oddities(value: Any, path: _Path) -> Iterator[_Finding]:
    """What Python can hold, but JSON or the validator cannot."""
    if isinstance(value, str):
        if not _is_unicode(value):
            yield _Finding("bad_format", path, "text without lone surrogates")
    elif isinstance(value, dict | list | tuple):
        if len(path) >= MAX_DEPTH:
            yield _Finding("out_of_range", path[:1], f"at most {MAX_DEPTH} levels of nesting")
        elif isinstance(value, dict) and not all(isinstance(key, str) and _is_unicode(key) for key in value):
            yield _Finding("bad_format", path, "field names that are text without lone surrogates")
        else:
            for step, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _oddities(item, (*path, step))
    elif isinstance(value, int | float):
        if not (value.bit_length() <= 4096 if isinstance(value, int) else math.isfinite(value)):
            yield _Finding("out_of_range", path, "a finite number of ordinary size")
    elif value is not None:
        yield _Finding("wrong_type", path, "a JSON value")


def _is_unicode(text: str) -> bool:
    return text.isascii() or text.encode(errors="ignore").decode() == text


def _decoded(input: Any, finding: _Finding) -> Any:
    """The object or array that the finding asks for, if the value is its JSON text; otherwise None."""
    if not finding.types or not isinstance(text := reduce(getitem, finding.path, input), str):
        return None
    if {"{": "object", "[": "array"}.get(text.lstrip()[:1]) not in finding.types:
        return None
    try:
        return json.loads(text, object_pairs_hook=_unique_keys, parse_constant=int)  # int() refuses NaN and Infinity
    except (ValueError, RecursionError):
        return None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return fields


def _replaced(value: Any, changes: dict[_Path, Any]) -> Any:
    if () in changes:
        return changes[()]
    below: dict[Any, dict[_Path, Any]] = {}
    for path, new in changes.items():
        below.setdefault(path[0], {})[path[1:]] = new
    result = list(value) if isinstance(value, tuple) else copy.copy(value)
    for step, inner in below.items():
        result[step] = _replaced(value[step], inner)
    return result


def _follow(schema: Any, steps: Iterable[str | int]) -> dict[str, Any]:
    """The part of a schema at a path, or {}."""
    try:
        for step in steps:
            schema = schema[int(step) if isinstance(schema, list) else str(step)]
    except (LookupError, TypeError, ValueError):
        return {}
    return schema if isinstance(schema, dict) else {}


def _resolve(schema: dict[str, Any], ref: str) -> dict[str, Any]:
    start, *steps = (step.replace("~1", "/").replace("~0", "~") for step in unquote(ref).split("/"))
    return _follow(schema, steps) if start == "#" else {}


def strict_problems(schema: dict[str, Any]) -> list[str]:
    """What the API's strict mode would refuse in a schema, each as "what at where"."""
    visited: set[int] = set()

    def visit(node: Any, path: _Path, entered: frozenset[int]) -> Iterator[str]:
        place = field_path(path) or "the top level"
        if id(node) in entered:
            yield f"recursion at {place}"
        if not isinstance(node, dict) or id(node) in visited:
            return
        visited.add(id(node))
        entered |= {id(node)}
        yield from (f"{keyword} at {place}" for keyword in sorted(node.keys() & _NOT_STRICT))
        if node.get("minItems", 0) > 1:
            yield f"minItems above 1 at {place}"
        if ("object" in node.get("type", ()) or "properties" in node) and node.get("additionalProperties") is not False:
            yield f"an object that is not closed at {place}"
        children = [(child, (*path, name)) for name, child in node.get("properties", {}).items()]
        children += [(child, (*path, 0)) for child in (node.get("items"), *node.get("prefixItems", ()))]
        children += [(child, path) for keyword in ("anyOf", "allOf", "oneOf") for child in node.get(keyword, ())]
        if "$ref" in node and (target := _resolve(schema, node["$ref"])):
            children.append((target, path))
        for child, child_path in children:
            yield from visit(child, child_path, entered)

    return list(visit(schema, (), frozenset()))
