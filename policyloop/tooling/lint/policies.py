"""Everything that can be known to be wrong with policies without running them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from policyloop.policy import Finding, Policy, PolicyError, RetryClass
from policyloop.policy.draft import Draft
from policyloop.policy.findings import in_order
from policyloop.policy.layers import DEFAULT, Layers, baselines
from policyloop.policy.loader import assemble
from policyloop.policy.source import Place
from policyloop.policy.targets import SECRET
from policyloop.tooling.known_tools import KnownTools
from policyloop.tooling.lint.credentials import credential_findings, without_credentials
from policyloop.tooling.lint.labels import labels_given, unknown_labels
from policyloop.tooling.lint.names import unknown_tools
from policyloop.tooling.lint.rules import dead_rules
from policyloop.tooling.lint.settings import idle_settings, server_tool_findings
from policyloop.tooling.lint.silencing import unsilenced
from policyloop.tooling.lint.texts import text_findings
from policyloop.tooling.lint.tools import tool_findings

_ANY_SECRET = "A" * 32
_VARIABLE_LOGIN = re.compile(r"://[^/@]*\$\{[^/@]*@")


def lint(
    paths: Iterable[str], tools: KnownTools | None = None, ignore: Collection[str] = (), baseline: str | None = None
) -> list[Finding]:
    """The findings in some policies and in what they extend."""
    findings: list[Finding] = []
    drafts = []
    for path in paths:
        layers = Layers(baselines(baseline))
        try:
            layers.add_file(path)
        except PolicyError as error:
            findings += error.findings
            continue
        draft = Draft(layers)
        drafts.append((path, draft, replace(assemble(draft), declared_effects=tools.effects if tools else {})))
    extended = {file for _, _, policy in drafts for file in policy.files[:-1]}
    idle = _in_every_policy([(policy, [*dead_rules(policy), *_unused(draft)]) for _, draft, policy in drafts])
    labels = {label for _, _, policy in drafts for label in labels_given(policy)}
    for path, draft, policy in drafts:
        extra = [*idle, *_slow_retries(draft, policy), *text_findings(draft), *_bad_targets(draft)]
        extra += [*server_tool_findings(policy, tools), *idle_settings(policy)]
        extra += unknown_labels(draft, labels, extended | _locked(draft))
        if tools is not None:  # A base may leave effects to the policies that extend it.
            found = tool_findings(draft, policy, tools.schemas)
            extra += (finding for finding in found if finding.name != "undeclared-effect" or path not in extended)
            extra += unknown_tools(draft, policy, tools.schemas, extended | _locked(draft))
        findings += draft.findings
        for layer in draft.layers:
            if layer.source.file == path or not layer.source.file.startswith("builtin:"):
                own = [finding for finding in extra if finding.file == layer.source.file]
                findings += unsilenced([*own, *credential_findings(layer.source)], layer.source, ignore)
    return in_order(map(without_credentials, findings))


def _locked(draft: Draft) -> set[str]:
    return {layer.source.file for layer in draft.layers if layer.data.get("locked")}


def _bad_targets(draft: Draft) -> Iterator[Finding]:
    """Lint may run without the service's variables and drivers, so what depends on those is not judged."""
    for name in draft.layers.merged("dlq"):
        table = draft.layers.merged("dlq", name)
        setting, secret, pauses = table.get("url"), table.get("secret"), table.get("pauses")
        if setting is None:
            continue
        from policyloop.store import check_target  # slow to import, and most policies have no target

        url = _VARIABLE_LOGIN.sub("://login@", setting.value)
        if secret:
            url += SECRET + (_ANY_SECRET if "${" in secret.value else secret.value)
        try:
            if "${" not in url:
                check_target(url, pauses=bool(pauses and pauses.value))
        except ValueError as error:
            if "pip install" not in str(error):
                yield setting.place.finding("bad-target", str(error), "an engine would not start with this URL")


def _in_every_policy(found: list[tuple[Policy, list[Finding]]]) -> list[Finding]:
    """A part of a shared file is not idle if it serves one of the policies that rest on it."""
    readers = Counter(file for policy, _ in found for file in policy.files)
    by_part: dict[tuple[str, str], list[Finding]] = {}
    for finding in (finding for _, findings in found for finding in findings):
        by_part.setdefault((finding.file, finding.key), []).append(finding)
    return [same[0] for (file, _), same in by_part.items() if len(same) == readers[file]]


def _unused(draft: Draft) -> Iterator[Finding]:
    def finding(place: Place, name: str, use: str) -> Finding:
        return place.finding(name, "is never used", f"name it in {use}, or remove it", severity="warning", on_key=True)

    for table, kind, use in ("hints", "hint", "a rule's `hint`"), ("retry", "retry-class", "a `retry` list"):
        places = (place for name, place in draft.declared[table].items() if (table, name) not in draft.used)
        yield from (finding(place, f"unused-{kind}", use) for place in places)
    tables = [table for layer in draft.layers for table in layer.data.get("tools", {}).values()]
    kinds = {kind for table in tables for kind in table.get("redact", ())}
    for name, pattern in draft.layers.merged("redact", "named").items():
        if name not in kinds:
            yield finding(pattern.place, "unused-redaction", "a tool's `redact`")
    if not draft.findings:  # What an expression that did not compile reads is not known.
        yield from (finding(place, "unused-param", "an expression") for place in draft.unused_params().values())


def _slow_retries(draft: Draft, policy: Policy) -> Iterator[Finding]:
    """Built-in numbers alone are never blamed: a short run simply ends before them."""
    limit = policy.budget.max_duration or float("inf")
    help = "allow fewer or shorter attempts and waits, or raise max_duration"
    for name, retry in policy.retry.items():
        if ("retry", name) in draft.used and (waits := _waits(retry)) > limit:
            message = f"{retry.max_attempts} attempts wait up to {waits:g}s, but a run has {limit:g}s"
            place = draft.declared["retry"][name].at("max_attempts")
            yield place.finding("retries-exceed-duration", message, help, severity="warning")
    for pattern, own in policy.patterns.items():
        timeout = policy.settings(pattern)["timeout"] if "retry" in own else None
        if not timeout or timeout.place.file == DEFAULT:
            continue
        for index, name in enumerate(own["retry"].value):
            if (listed := policy.retry.get(name)) and listed.max_attempts > 1:
                total = _waits(listed) + listed.max_attempts * timeout.value
                if _waits(listed) <= limit < total:
                    message = f"{listed.max_attempts} attempts take up to {total:g}s, but a run has {limit:g}s"
                    place = own["retry"].place.at(index)
                    yield place.finding("retries-exceed-duration", message, help, severity="warning")


def _waits(retry: RetryClass) -> float:
    growing = min(retry.max_attempts - 1, 64)
    waits = [min(retry.initial_backoff * 2.0**attempt, retry.max_backoff) for attempt in range(growing)]
    return sum(waits) + (retry.max_attempts - 1 - growing) * max(waits, default=0)
