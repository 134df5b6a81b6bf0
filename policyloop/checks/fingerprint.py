"""Tells whether two calls are the same."""

import hashlib
import json
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from typing import Any

from policyloop.policy import Fingerprint


def _spelling(value: Any) -> Any:
    """One spelling for each of the values that a typed tool's input is read as."""
    if isinstance(value, Decimal):
        return str(value.normalize())
    if isinstance(value, datetime) and value.tzinfo:
        return value.timestamp()
    return sorted(map(digest, value)) if isinstance(value, set | frozenset) else str(value)


_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=_spelling).encode


def digest(*values: Any) -> str:
    """The SHA-256 of JSON values: the order of keys does not count, and 1.0 is 1."""
    try:
        text = _canonical(values)
    except TypeError:  # a map from CEL, with keys that do not sort
        text = ascii(values)
    else:
        if ".0" in text or "e+" in text:
            text = _canonical(json.loads(text, parse_float=_number))
    return hashlib.sha256(text.encode()).hexdigest()


def _number(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value


def identifying(input: dict[str, Any], rule: Fingerprint) -> Any:
    """The part of an input that the policy counts."""
    if rule.only:
        return {path: value_at(input, path.split(".")) for path in rule.only}
    for path in rule.ignore:
        input = _without(input, path.split("."))
    return input


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple) else value


def value_at(value: Any, steps: Iterable[str]) -> Any:
    for step in steps:
        if isinstance(value, list) and step.isdecimal():
            value = value[int(step)] if int(step) < len(value) else None
        elif isinstance(value, list):
            value = [value_at(item, [step]) for item in value]
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def _without(value: Any, steps: list[str]) -> Any:
    if isinstance(value, list):
        return [_without(item, steps) for item in value]
    if not isinstance(value, dict) or steps[0] not in value:
        return value
    if len(steps) > 1:
        return {**value, steps[0]: _without(value[steps[0]], steps[1:])}
    return {key: item for key, item in value.items() if key != steps[0]}
