"""Knows the engine's own words in a history, by the hints of the policies at hand."""

import re
from collections.abc import Iterable

from policyloop.checks.content import Content
from policyloop.policy import Policy, Template
from policyloop.policy.expressions import MAX_VALUE_CHARS

_CORRECTIONS = ("empty-reply", "call-as-text")
_PLAIN_CORRECTION = r"Your answer was not accepted\. .*"  # of a `finish` rule with no hint


class Hints:
    def __init__(self, policies: Iterable[Policy]) -> None:
        policies = list(policies)
        hints = [hint for policy in policies for hint in policy.hints.values()]
        on_answers = {rule.hint.name for policy in policies for rule in policy.finish_rules if rule.hint}
        # One with no words of its own could be taken for any text.
        worded = [hint for hint in hints if any(isinstance(part, str) and part.strip() for part in hint.parts)]
        known = dict.fromkeys(map(_pattern, worded))
        corrections = [_pattern(hint) for hint in worded if hint.name in on_answers or hint.name in _CORRECTIONS]
        self._longest = max(len(hint.source) + MAX_VALUE_CHARS * (len(hint.parts) // 2) for hint in hints) + 2
        self._note = re.compile(rf"\n\n(?:{'|'.join(known) or '(?!)'})\Z")
        self._summary = re.compile("|".join(_pattern(hint) for hint in hints if hint.name == "summary"), re.DOTALL)
        self._correction = re.compile("|".join([*corrections, _PLAIN_CORRECTION]), re.DOTALL)

    def strip(self, content: Content) -> Content:
        if not isinstance(content, str):
            return [part for part in content if part["type"] != "text" or not self._note.match(f"\n\n{part['text']}")]
        while note := self._note.search(content, len(content) - self._longest):
            content = content[: note.start()]
        return content

    def asks_for_summary(self, text: str) -> bool:
        return bool(self._summary.fullmatch(text))

    def sends_answer_back(self, text: str) -> bool:
        return bool(self._correction.fullmatch(text))


def _pattern(hint: Template) -> str:
    parts = list(hint.parts)
    parts[0] = str(parts[0]).lstrip()
    parts[-1] = str(parts[-1]).rstrip()
    return "".join(re.escape(part) if isinstance(part, str) else f".{{0,{MAX_VALUE_CHARS}}}?" for part in parts)
