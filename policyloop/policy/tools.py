"""Compile a policy's retry classes and its settings by tool pattern."""

from dataclasses import replace

from policyloop import cel
from policyloop.cel.spelling import suggest
from policyloop.policy import globs
from policyloop.policy.draft import Draft
from policyloop.policy.layers import BUILTINS, Layer
from policyloop.policy.model import ADDING_UP, RetryClass, Setting, override, rivals

_EXPRESSIONS = {
    "failed_when": ("tool_result", cel.BOOL),
    "idempotency_key": ("tool_call", None),
    "fingerprint.key": ("tool_call", None),
    "fingerprint.result": ("tool_result", None),
    "breaker.key": ("tool_call", None),
}

REDACTIONS = ("environment", "credentials", "email", "card", "iban", "phone", "ssn")

Patterns = dict[str, dict[str, Setting]]


def compile_retry(draft: Draft) -> dict[str, RetryClass]:
    """A class takes the numbers that it leaves out from the built-in `transient`."""
    built_in = next(iter(draft.layers)).settings("retry", "transient")
    order = [layer.source for layer in draft.layers]
    classes = {}
    for name, given in draft.tables("retry", "when").items():
        settings = built_in | given
        first, longest = settings["initial_backoff"], settings["max_backoff"]
        if first.value > longest.value:
            if first.place.source is longest.place.source:
                message = f"is longer than max_backoff ({longest.value:g}s)"
                draft.error(first.place, "bad-value", message, "shorten it, or raise max_backoff")
            # An inherited wait gives way to one that was set later.
            first = longest = max(first, longest, key=lambda setting: order.index(setting.place.source))
        if when := draft.expressions.program(settings["when"], "tool_error", cel.BOOL):
            classes[name] = RetryClass(name, when, settings["max_attempts"].value, first.value, longest.value)
    return classes


def compile_patterns(draft: Draft) -> Patterns:
    patterns: Patterns = {}
    for layer in draft.layers:
        for pattern in layer.settings("tools"):
            override(patterns.setdefault(globs.api_name(pattern), {}), _flattened(draft, layer, pattern))
    _check_ties(draft, patterns)
    _check_redactions(draft)
    for pattern, settings in patterns.items():
        _check_breaker(draft, pattern, patterns)
        for name, setting in list(settings.items()):
            if name in _EXPRESSIONS:
                program = draft.expressions.program(setting, *_EXPRESSIONS[name], (pattern,))
                settings[name] = Setting(program, setting.place)
            elif name == "retry":
                settings[name] = draft.classes(setting)
            elif isinstance(setting.value, list):
                settings[name] = replace(setting, value=tuple(setting.value))
    return patterns


def _flattened(draft: Draft, layer: Layer, pattern: str) -> dict[str, Setting]:
    settings = layer.settings("tools", pattern)
    for table in ("fingerprint", "breaker"):
        settings.pop(table, None)
        settings |= {f"{table}.{name}": setting for name, setting in layer.settings("tools", pattern, table).items()}
    for name in settings.keys() & ADDING_UP:
        settings[name] = replace(settings[name], starts_afresh=not settings[name].value)
    for name in [name for name in settings if name in rivals("fingerprint.key")][1:]:
        message = "a fingerprint takes one of `ignore`, `only` and `key`"
        draft.error(settings[name].place, "misplaced-key", message, "keep one", on_key=True)
    return settings


def _check_redactions(draft: Draft) -> None:
    """A misspelt kind would hide nothing."""
    named: list[str] = []
    for layer in draft.layers:
        written = layer.written("redact").get("named")
        named += written if isinstance(written, dict) else []
        for name, setting in layer.settings("redact", "named").items():
            if name in REDACTIONS:
                draft.error(setting.place, "bad-value", "is a built-in kind", "give it another name", on_key=True)
    known = [*REDACTIONS, *named]
    for layer in draft.layers if draft.layers.complete else ():
        for pattern, table in layer.data.get("tools", {}).items():
            for index, kind in enumerate(table.get("redact", ())):
                if kind not in known:
                    place = layer.source.at("tools", pattern, "redact", index)
                    help = suggest(kind, known, f"use one of {', '.join(known)}, or define it under [redact.named]")
                    draft.error(place, "unknown-redaction", f"there is no kind of data `{kind}`", help)


def _check_breaker(draft: Draft, pattern: str, patterns: Patterns) -> None:
    if own := [setting for name, setting in patterns[pattern].items() if name.startswith("breaker.")]:
        covering = (settings for other, settings in patterns.items() if globs.covers(other, pattern))
        present = {name.removeprefix("breaker.") for settings in covering for name in settings}
        place = own[0].place
        draft.require(place.source.at(*place.key[:-1]), present, "failures", "cooldown")


def _check_ties(draft: Draft, patterns: Patterns) -> None:
    equals: dict[tuple[bool, int], list[str]] = {}
    for pattern in filter(globs.is_glob, patterns):
        earlier = equals.setdefault(globs.specificity(pattern), [])
        shared = ((other, name) for other in earlier if (name := globs.overlap(pattern, other)) is not None)
        for other, name in shared:
            if conflicts := _conflicts(patterns[pattern], patterns[other]):
                for ours, theirs in conflicts:
                    message = (
                        f"`{pattern}` and `{other}` ({theirs.place}) are equally specific, and disagree on `{name}`"
                    )
                    draft.error(ours.place, "conflicting-globs", message, "make one more specific, or name the tools")
                break
        earlier.append(pattern)


def _conflicts(ours: dict[str, Setting], theirs: dict[str, Setting]) -> list[tuple[Setting, Setting]]:
    """A built-in glob, which its user cannot edit, gives way to a later one."""
    return [
        (setting, theirs[rival])
        for name, setting in ours.items()
        for rival in rivals(name)
        if rival in theirs and (rival, theirs[rival].value) != (name, setting.value)
        if name not in ADDING_UP or setting.starts_afresh or theirs[rival].starts_afresh
        if theirs[rival].place.file not in BUILTINS
    ]
