"""Which known name a misspelt one most likely meant."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice

_MAX_WORD_CHARS = 100
_MAX_CANDIDATES = 10_000
_MAX_LISTED = 20


def closest(word: str, candidates: Iterable[str], cutoff: float) -> str:
    """The candidate spelt most like `word`, or "" if none is as alike as `cutoff`, where 1 is the same."""
    known = _by_bare_name(candidates)
    return known[_most_alike(_bare(word), known, cutoff)]


def nearest(word: str, candidates: Iterable[str]) -> str:
    """The candidate that `word` misspells, abbreviates or is part of, or ""."""
    wanted, known = _bare(word), _by_bare_name(candidates)
    if wanted in known:
        return known[wanted]
    starts = [each for each in known if len(wanted) > 1 and each.startswith(wanted)]
    parts = [each for each in known if min(len(each), len(wanted)) > 2 and (each in wanted or wanted in each)]
    if not starts and (alike := _most_alike(wanted, known, 0.7)):
        return known[alike]
    return known[min(starts or parts, key=lambda each: abs(len(each) - len(wanted)), default="")]


def suggest(word: str, candidates: Iterable[str], otherwise: str = "") -> str:
    """A way out for a name that is not among `candidates`."""
    names = list(candidates)
    if meant := closest(word, names, 0.6) or nearest(word, names):
        return f"did you mean `{meant}`?"
    listed = ", ".join(names[:_MAX_LISTED]) + (", ..." if len(names) > _MAX_LISTED else "")
    return otherwise or (f"use one of: {listed}" if names else "none is declared")


def _bare(word: str) -> str:
    return re.sub(r"[\s_.-]", "", word.casefold()) if len(word) <= _MAX_WORD_CHARS else ""


def _by_bare_name(candidates: Iterable[str]) -> dict[str, str]:
    return {_bare(each): each for each in islice(candidates, _MAX_CANDIDATES)} | {"": ""}


def _most_alike(word: str, candidates: Iterable[str], cutoff: float) -> str:
    # A full comparison is too slow for thousands, so only those that share most pairs of letters get one.
    pairs = {word[at : at + 2] for at in range(len(word) - 1)}
    likely = sorted(candidates, key=lambda each: len(each) - 3 * sum(pair in each for pair in pairs))[:50]
    return "".join(get_close_matches(word, likely, n=1, cutoff=cutoff))
