"""Redaction for the values that a framework keeps beside a result's text."""

import json
from collections.abc import Iterator
from typing import Any

from policyloop.loop.values import value_text
from policyloop.session import Call, Session


def redacted(session: Session, call: Call, value: Any) -> Any:
    """An artifact or metadata: the object itself if it has nothing to hide, or else its data as redacted JSON."""
    kinds = session.setup.policy_of(call.tool).redact
    if value is None or not kinds or isinstance(value, Iterator):  # reading an iterator would empty it
        return value
    text = value if isinstance(value, str) else value_text(value)
    hidden = session.redacted(call.tool, text)
    return value if hidden == text else like(value, hidden)


def like(original: Any, text: str) -> Any:
    """What a value's text has become: structured again, if the value was and the text still is JSON."""
    if isinstance(original, str):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
