"""Checks a call's input against its tool's JSON Schema, and says what is wrong with it."""

import copy
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, reduce
from itertools import chain
from operator import getitem
from typing import Any

import jsonschema_rs

from policyloop.cel.spelling import nearest
from policyloop.checks.schema_aliases import Aliases
from policyloop.checks.schema_drafts import in_current_draft
from policyloop.checks.schema_mismatches import Explainer, Finding, Path
from policyloop.checks.violation import Violation, as_text, field_path

MAX_VIOLATIONS = 50
MAX_DEPTH = 100
_MAX_DECODINGS = 8  # JSON text within JSON text
_CONTAINERS = (dict, list, tuple)


class InputSchema:
    def __init__(self, schema: dict[str, Any]) -> None:
        if not isinstance(schema, dict):
            raise ValueError(f"an input schema must be a dict, not {type(schema).__name__}")
        schema = in_current_draft(schema)
        try:
            self._validator = jsonschema_rs.validator_for(schema, validate_formats=True, offline=True)
        except jsonschema_rs.ValidationError as error:
            place = f" at {field_path(error.instance_path)}" if error.instance_path else ""
            raise ValueError(f"the input schema is not valid{place}: {error.message}") from None
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise ValueError(f"the input schema is not valid: {error}") from None
        self.schema = schema
        self.aliases = Aliases(schema)

    def check(self, input: Any) -> tuple[Any, list[Violation]]:
        """The input to use and what is wrong with it. It is a copy only if an alias or JSON text in it was read."""
        input = self._with_real_names(input)
        if self._is_valid(input):
            return input, []
        findings = self._findings(input)
        for _ in range(_MAX_DECODINGS):
            decoded = {each.path: value for each in findings if (value := _decoded(input, each)) is not None}
            if not decoded:
                break
            input = self._with_real_names(_replaced(input, decoded))
            if self._is_valid(input):
                return input, []
            findings = self._findings(input)
        violations = [_violation(input, finding) for finding in findings[:MAX_VIOLATIONS]]
        if len(findings) > MAX_VIOLATIONS:
            violations.append(Violation("too_many", "", f"{len(findings) - MAX_VIOLATIONS} more mistakes", "none"))
        return input, list(dict.fromkeys(violations))

    def _with_real_names(self, input: Any) -> Any:
        if self.aliases and isinstance(input, dict) and not too_deep(input):
            return self.aliases.undone(input)
        return input

    def _is_valid(self, input: Any) -> bool:
        if not isinstance(input, dict) or too_deep(input):  # the validator could overflow the C stack
            return False
        try:
            return self._validator.is_valid(input)
        except ValueError:  # not JSON: `_non_json_parts` says where
            return False

    @cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self.schema)

    def _findings(self, input: Any) -> list[Finding]:
        if not isinstance(input, dict):
            return [Finding("wrong_type", (), "an object", types=["object"])]
        if too_deep(input):
            return [Finding("out_of_range", (), f"at most {MAX_DEPTH} levels of nesting")]
        try:
            findings = list(_non_json_parts(input, ())) or list(self._explainer.explain(input))
        except (ValueError, LookupError, RecursionError):  # the input is invalid all the same
            findings = []
        return findings or [Finding("not_allowed", (), "input that fits the tool's schema")]


def _violation(input: Any, finding: Finding) -> Violation:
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


def too_deep(value: dict[str, Any] | list[Any], limit: int = MAX_DEPTH) -> bool:
    level: Iterable[Any] = [value]
    for _ in range(limit):
        items = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        if not (level := {id(item): item for item in items if isinstance(item, _CONTAINERS)}.values()):
            return False
    return True


def _non_json_parts(value: Any, path: Path) -> Iterator[Finding]:
    """What Python can hold, but JSON or the validator cannot."""
    if isinstance(value, str):
        if not _is_unicode(value):
            yield Finding("bad_format", path, "text without lone surrogates")
    elif isinstance(value, _CONTAINERS):
        if isinstance(value, dict) and not all(isinstance(key, str) and _is_unicode(key) for key in value):
            yield Finding("bad_format", path, "field names that are text without lone surrogates")
        else:
            for step, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _non_json_parts(item, (*path, step))
    elif isinstance(value, int | float):
        if not (value.bit_length() <= 4096 if isinstance(value, int) else math.isfinite(value)):
            yield Finding("out_of_range", path, "a finite number of ordinary size")
    elif value is not None:
        yield Finding("wrong_type", path, "a JSON value")


def _is_unicode(text: str) -> bool:
    return text.isascii() or text.encode(errors="ignore").decode() == text


def _decoded(input: Any, finding: Finding) -> Any:
    """The object or array that the finding asks for, if the value is its JSON text; otherwise None."""
    if not finding.types or not isinstance(text := reduce(getitem, finding.path, input), str):
        return None
    if {"{": "object", "[": "array"}.get(text.lstrip()[:1]) not in finding.types:
        return None
    try:
        value = json.loads(text, object_pairs_hook=_unique_keys)
        return None if any(_non_json_parts(value, ())) else value
    except (ValueError, RecursionError):
        return None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return fields


def _replaced(value: Any, changes: dict[Path, Any]) -> Any:
    if () in changes:
        return changes[()]
    below: dict[Any, dict[Path, Any]] = {}
    for path, new in changes.items():
        below.setdefault(path[0], {})[path[1:]] = new
    result = list(value) if isinstance(value, tuple) else copy.copy(value)
    for step, inner in below.items():
        result[step] = _replaced(value[step], inner)
    return result
