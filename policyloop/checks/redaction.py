"""Hides kinds of data in what a tool returns."""

from collections.abc import Collection, Mapping, Sequence

from policyloop.checks.content import Content
from policyloop.checks.scrub import Scrubber


class Redactor:
    def __init__(self, secrets: Sequence[str], patterns: Sequence[str], named: Mapping[str, str]) -> None:
        """`secrets` are the environment's, `patterns` count as credentials, and `named` are the policy's own kinds."""
        self._secrets = secrets
        self._patterns = patterns
        self._named = named

    def content(self, content: Content, kinds: Collection[str]) -> Content:
        """The same object if there is nothing to hide."""
        if isinstance(content, str):
            return self.text(content, kinds)
        return [
            {**each, "text": self.text(each["text"], kinds)} if each["type"] == "text" else each for each in content
        ]

    def text(self, text: str, kinds: Collection[str]) -> str:
        if "credentials" in kinds:
            return Scrubber(self._secrets, self._patterns).text(text)
        for secret in self._secrets if kinds else ():
            text = text.replace(secret, "[redacted]")
        return text
