"""Drops the findings that a comment or `--ignore` silences."""

import re
from collections.abc import Collection, Iterator

from policyloop.policy import Finding, positions
from policyloop.policy.source import Source

# What only lint reports. An error that keeps a policy from loading cannot be silenced.
SILENCEABLE = (
    "backspace",
    "bad-argument",
    "bad-target",
    "credential",
    "idle-setting",
    "impossible-input",
    "impossible-text",
    "never-matches",
    "regex-as-text",
    "retries-exceed-duration",
    "server-tool",
    "shadowed-rule",
    "strict-schema",
    "undeclared-effect",
    "unguarded-field",
    "unknown-input-field",
    "unknown-label",
    "unknown-tool",
    "unused-hint",
    "unused-param",
    "unused-redaction",
    "unused-retry-class",
)
_IGNORE = re.compile(r"policyloop:\s*ignore(-file)?\[([^]]*)\]", re.IGNORECASE)


def unsilenced(findings: list[Finding], source: Source, ignore: Collection[str]) -> Iterator[Finding]:
    """A comment silences the line that it ends or, if it stands alone, the next, and any value that starts there."""
    silenced: set[tuple[str, int | None]] = {(name, None) for name in ignore}
    comments = [comment for comment in positions.comments(source.text) if findings and _IGNORE.search(comment[0])]
    spans = source.entries.values() if comments else ()
    last_line = dict(sorted((source.line_of(key.start), source.line_of(value.end)) for key, value in spans))
    for comment in comments:
        alone = not source.text[source.text.rfind("\n", 0, comment.start()) + 1 : comment.start()].strip()
        first = source.line_of(comment.start()) + alone
        for whole_file, names in _IGNORE.findall(comment[0].lower()):
            lines = [None] if whole_file else range(first, last_line.get(first, first) + 1)
            silenced |= {(name.strip(), line) for name in names.split(",") for line in lines}
    return (finding for finding in findings if not silenced & {(finding.name, None), (finding.name, finding.line)})
