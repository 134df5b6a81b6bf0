"""What a short message says, by the policy's `[errors]` patterns."""

import re
from functools import lru_cache
from typing import Any

import re2

from policyloop.checks.errors.common import LOST, TIMED_OUT, UNKNOWN
from policyloop.checks.fault import Fault
from policyloop.policy.model import ErrorWording


def read_wording(text: str, wording: ErrorWording) -> Fault | None:
    """A long message is read only at its start. The rest is a log or a page, where any word can stand."""
    text = text.strip()
    if len(text) > wording.short_chars:
        text = text[: wording.short_chars // 3].partition("\n")[0]
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).encode(errors="replace")  # "ReadTimeout" is two words
    for pattern in wording.harmless:
        words = _compiled(pattern).sub(b" ", words)
    for patterns, fault in ((wording.timeouts, TIMED_OUT), (wording.outages, LOST), (wording.unknown, UNKNOWN)):
        if any(_compiled(pattern).search(words) for pattern in patterns):
            return fault
    return None


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> Any:
    return re2.compile(f"(?i){pattern}".encode())
