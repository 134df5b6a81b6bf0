"""Works out whether two calls are the same write, however the model has spelt or worded them."""

import re
from contextlib import suppress
from typing import Any

from policyloop.cel import CelError
from policyloop.checks.content import Json
from policyloop.checks.fingerprint import digest, identifying, without_nulls
from policyloop.checks.schema_defaults import required_fields
from policyloop.core.call import Call
from policyloop.core.memory import Identity, Past
from policyloop.core.rules import Evaluation
from policyloop.policy import ToolPolicy, Writes
from policyloop.policy.model import snake_case

KEY_CHARS = 24
_PROSE = ("prose",)  # a tuple, so that no input can spell it
_WORD = re.compile(r"[(\"'“]?[^\W\d_]+(?:['’-][^\W\d_]+)*[.,;:!?)\"'”]*")  # noqa: RUF001
_CODE = re.compile(r"--?[A-Za-z]\S*|[=|<>*]+|&&|!=")  # a flag or an operator
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")  # scripts that put no space between words


def identity_of(ev: Evaluation, call: Call, policy: ToolPolicy) -> Identity:
    """Calls are the same if their inputs are, or their fingerprints, or what the tool would get, or their keys."""
    signature = ev.setup.signature(call.tool)
    values = call.input
    if signature.parse:
        with suppress(Exception):  # the tool's own validators may raise anything
            values = signature.parse(call.given)
    values = without_nulls(values)

    rule = policy.fingerprint
    has_own_fingerprint = rule.is_custom

    def key_of(value: Any) -> str:
        # Most calls have only one spelling, whose digest is known already.
        return call.fingerprint if not has_own_fingerprint and value == call.input else digest(call.tool, value)

    keys = [call.fingerprint, key_of(identifying(values, rule))]
    if has_own_fingerprint:
        keys.append(digest(call.tool, call.input))  # which holds under any later policy
    if policy.idempotency_key:
        with suppress(CelError):
            keys.append(digest(call.tool, "key", policy.idempotency_key.evaluate(ev.about_call(call))))

    loose = ""
    if not has_own_fingerprint:
        schema = signature.schema.schema if signature.schema else {}
        core = _identifying(values, schema, schema, ev.policy.writes)
        if _identifies(core):
            loose = key_of(core)[:KEY_CHARS]
    return Identity(list(dict.fromkeys(key[:KEY_CHARS] for key in keys)), loose, ev.policy.revision)


def _identifying(value: Any, node: Any, root: Json, settings: Writes) -> Any:
    """A value without what a model may reword. Of an object that requires nothing, every field counts."""
    if isinstance(value, str):
        return _PROSE if _is_prose(value, settings.prose_words) else value
    if not isinstance(value, dict | list):
        return value
    required, children = required_fields(value, node, root)
    if isinstance(value, list):
        return [_identifying(item, children.get(""), root, settings) for item in value]
    fields = {
        name: _identifying(item, children.get(name), root, settings)
        for name, item in value.items()
        if snake_case(name) not in settings.incidental_fields
    }
    needed = {name: item for name, item in fields.items() if name in required}
    return needed if _identifies(needed) else fields


def _identifies(core: Any) -> bool:
    if isinstance(core, dict):
        return any(map(_identifies, core.values()))
    if isinstance(core, list):
        return any(map(_identifies, core))
    return core is not _PROSE


def _is_prose(text: str, least: int) -> bool:
    """Mostly plain words, unlike an id, an address on the web, a path or a command."""
    start = text[:400]
    if not start.isascii() and len(_UNSPACED.findall(start)) >= 3 * least:
        return True
    pieces = start.split()
    if len(pieces) < least or any(map(_CODE.fullmatch, pieces)):
        return False
    words = sum(bool(_WORD.fullmatch(piece)) for piece in pieces)
    return words >= max(least - 1, len(pieces) * 2 / 3)


def is_same(ev: Evaluation, call: Call, past: Past, policy: ToolPolicy, *, reworded: bool = False) -> bool:
    ours, theirs = call.identity, past.identity
    assert ours
    if past.input == call.input:
        return True
    if theirs is None or theirs.revision != ours.revision:
        earlier = Call.of(past)
        earlier.fingerprint = fingerprint_of(Evaluation(ev.setup, ev.state, ev.at), earlier, policy)
        theirs = identity_of(ev, earlier, policy)
    if not set(ours.exact).isdisjoint(theirs.exact):
        return True
    return reworded and bool(ours.loose) and ours.loose == theirs.loose


def fingerprint_of(ev: Evaluation, call: Call, policy: ToolPolicy) -> str:
    rule = policy.fingerprint
    if rule.key:
        return digest(call.tool, ev.value("fingerprint.key", rule.key, ev.about_call(call), call, call.input))
    return digest(call.tool, identifying(call.input, rule))


def is_repeat_of_failure(ev: Evaluation, call: Call, past: Past, policy: ToolPolicy) -> bool:
    """Unless the failure was an outage, other words in a required field may be the model's correction."""
    may_be_reworded = past.is_outage or _differs_only_in_incidental_fields(ev, call, past)
    return is_same(ev, call, past, policy, reworded=may_be_reworded)


def _differs_only_in_incidental_fields(ev: Evaluation, call: Call, past: Past) -> bool:
    """Whether all that has changed is optional, and named like a note."""
    signature = ev.setup.signature(call.tool)
    schema = signature.schema.schema if signature.schema else {}
    ours = _without_asides(without_nulls(call.input), schema, schema, ev.policy.writes)
    theirs = _without_asides(without_nulls(past.input), schema, schema, ev.policy.writes)
    return bool(ours == theirs)


def _without_asides(value: Any, node: Any, root: Json, settings: Writes) -> Any:
    if not isinstance(value, dict | list):
        return value
    required, children = required_fields(value, node, root)
    if isinstance(value, list):
        return [_without_asides(item, children.get(""), root, settings) for item in value]
    return {
        name: _without_asides(item, children.get(name), root, settings)
        for name, item in value.items()
        if name in required or snake_case(name) not in settings.incidental_fields
    }
