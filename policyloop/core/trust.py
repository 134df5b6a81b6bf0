"""`trusted()`: whether a value comes from somewhere that an outsider cannot write to."""

import re
from collections.abc import Iterator
from typing import Any

from policyloop.checks.content import blocks_of, text_of
from policyloop.core.state import State

# A value goes on if a letter or a digit follows it, at once or after a character that joins the parts of an address,
# a path or a number. It is matched forwards after the value, and backwards before it.
_GOES_ON = re.compile(r"[.@+\-/%~\\]?\w")
_NUMBER_GOES_ON = re.compile(r"[,:]\d")
_ESCAPE = re.compile(r"\\[nrt\"]")  # a line break or a quote, inside JSON


def is_trusted(state: State, value: Any) -> bool:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value)
    return bool(text.strip()) and any(text in source and _stands_whole(text, source) for source in _sources(state))


def _sources(state: State) -> Iterator[str]:
    yield from said_by_people(state)
    for past in reversed(state.memory.history):
        is_read = past.effect == "read" or past.is_likely_read
        if past.content and is_read and not past.labels:
            yield text_of(past.content)


def said_by_people(state: State) -> Iterator[str]:
    """The system prompt and the user's messages. A sub-agent's task is a model's words, so it has its parent's."""
    yield text_of(blocks_of(state.system))
    if state.run.depth:
        yield from state.inherited_words
        return
    for index in state.prompts:
        if index < len(state.messages):
            yield text_of(blocks_of(state.messages[index]["content"]))


def _stands_whole(text: str, source: str) -> bool:
    start = source.find(text)
    while start >= 0:
        before, after = source[max(0, start - 2) : start], source[start + len(text) : start + len(text) + 2]
        if not _goes_on(text[0], before, before[::-1]) and not _goes_on(text[-1], after, after):
            return True
        start = source.find(text, start + 1)
    return False


def _goes_on(edge: str, beside: str, outwards: str) -> bool:
    if _ESCAPE.fullmatch(beside):
        return False
    if edge.isdigit() and _NUMBER_GOES_ON.match(outwards):
        return True
    return bool(_GOES_ON.match(outwards))
