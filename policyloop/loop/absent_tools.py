"""Warns of an `ask` rule that names a tool which the run does not have. If it is misspelt, nobody is ever asked."""

import warnings
from collections.abc import Collection
from functools import lru_cache

from policyloop.cel.spelling import closest
from policyloop.log import logger
from policyloop.policy import Policy, globs


def warn_of_absent_tools(policy: Policy, tools: Collection[str]) -> None:
    # The text has no run's id, so Python shows it once and not for every run.
    for text in _warnings(policy, frozenset(tools)):
        logger.warning("{}", text)
        warnings.warn(text, RuntimeWarning, stacklevel=2)


@lru_cache(maxsize=256)
def _warnings(policy: Policy, tools: frozenset[str]) -> tuple[str, ...]:
    """An inherited or locked file serves other teams too, so there only a near miss counts."""
    texts = []
    for rule in policy.rules:
        if rule.action != "ask" or rule.place.file.startswith("builtin:"):
            continue
        is_shared = rule.place.file != policy.files[-1] or any(lock.holds(rule.place) for lock in policy.locks)
        others = sorted(tool for tool in tools if not rule.applies_to(tool))
        for name in rule.tools:
            if any(globs.matches(name, tool) for tool in tools):
                continue
            meant = closest(name.replace("*", ""), others, cutoff=0.8)
            if meant or not is_shared:
                guess = f": did you mean `{meant}`?" if meant else ""
                text = f"the rule {rule.id} asks before `{name}`, but this run has no such tool{guess}"
                texts.append(f"policyloop, {rule.place}: {text}")
    return tuple(texts)
