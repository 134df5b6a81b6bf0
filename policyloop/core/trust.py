"""`trusted()`: whether a value comes from somewhere that an outsider cannot write to."""

import json
import re
from collections.abc import Iterator

from policyloop.checks.content import blocks_of, text_of
from policyloop.core.memory import Past
from policyloop.core.state import State

# A value goes on if a letter or a digit follows it, at once or after a character that joins the parts of an address,
# a path or a number. It is matched forwards after the value, and backwards before it.
_GOES_ON = re.compile(r"[.@+\-/%~\\]?\w")
_NUMBER_GOES_ON = re.compile(r"[,:]\d")
_MAILBOX_GOES_ON = re.compile(r"\w'")
_ESCAPE = re.compile(r"\\[nrt\"]")  # a line break or a quote, inside JSON
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")  # no space parts these from an id


def is_trusted(state: State, value: str | float) -> bool:
    spellings = _spellings(value)
    if any(_stands_whole(text, words) for words in said_by_people(state) for text in spellings):
        return True
    for past in reversed(state.memory.history):
        if not past.content or past.labels or not (past.effect == "read" or past.is_likely_read):
            continue
        result = text_of(past.content)
        for text in spellings:
            if text in result and _stands_whole(text, result) and not _was_given(past, spellings):
                return True
    return False


def _spellings(value: str | float) -> set[str]:
    """As text, as JSON writes it, and as people write an amount."""
    if isinstance(value, str):
        escaped = json.dumps(value)[1:-1]
        return {value, escaped, escaped.replace("/", "\\/")} if value.strip() else set()
    written = {str(value), f"{value:,}"}
    if abs(value) < 2**53:
        forms = (f"{value:{form}}" for form in (".0f", ".1f", ".2f", ",.0f", ",.2f"))
        written.update(form for form in forms if float(form.replace(",", "")) == value)
    return written


def _was_given(past: Past, spellings: set[str]) -> bool:
    """A read may only echo its input, as in "nothing found for X". Then it is the model that wrote the value."""
    given = json.dumps(past.input, ensure_ascii=False).casefold()
    return any(_stands_whole(text.casefold(), given) for text in spellings)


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
        is_in_mailbox = "@" in text and _MAILBOX_GOES_ON.fullmatch(before)
        if not (is_in_mailbox or _goes_on(text[0], before, before[::-1]) or _goes_on(text[-1], after, after)):
            return True
        start = source.find(text, start + 1)
    return False


def _goes_on(edge: str, beside: str, outwards: str) -> bool:
    if _ESCAPE.fullmatch(beside) or (edge.isascii() and _UNSPACED.match(outwards)):
        return False
    if edge.isdigit() and _NUMBER_GOES_ON.match(outwards):
        return True
    return bool(_GOES_ON.match(outwards))
