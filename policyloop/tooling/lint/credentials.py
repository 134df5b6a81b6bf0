"""Find the credentials that are written into a policy, and keep them out of lint's output."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from policyloop.checks.scrub import find_credential
from policyloop.policy import Finding, positions
from policyloop.policy.source import Source

# A key such as `api_key` or `expired-token` holds no secret if its value is a table, a bool or a sentence.
_NO_SECRET_ASSIGNED = re.compile(r"""=(?= *(?:[{[]|true\b|false\b|"[^" ]++ [^" ]++ |'[^' ]++ [^' ]++ ))""")


def credential_findings(source: Source) -> Iterator[Finding]:
    for line in re.finditer(".+", source.text):
        if span := _credential(line[0]):
            place = positions.Span(line.start() + span[0], line.start() + span[1])
            help = 'revoke it if it is real; a target\'s url can take it from "${VAR}"'
            yield source.finding(place, "credential", "a credential is written into the file", help, "warning")


@lru_cache(maxsize=8)
def _credential(line: str) -> tuple[int, int] | None:
    """The place of a line's credential or, if it has several, all from the first on."""
    line = _NO_SECRET_ASSIGNED.sub(" ", line)
    span = find_credential(line)
    return (span[0], len(line)) if span and find_credential(line[span[1] :]) else span


def without_credentials(finding: Finding) -> Finding:
    """Lint's output goes to CI logs, which more people read than the file."""

    def hidden(text: str) -> str:
        start, end = _credential(text) or (0, 0)
        return text[:start] + "*" * (end - start) + text[end:]

    return replace(finding, text=hidden(finding.text), message=hidden(finding.message))
