"""Find the names of tools, in a policy, that match none of the real tools."""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from policyloop.cel.spelling import closest, suggest
from policyloop.cel.tree import Node
from policyloop.policy import Finding, Policy, globs
from policyloop.policy.draft import Draft
from policyloop.policy.mcp_requests import PROMPTS, RESOURCES, speaks_of
from policyloop.tooling.lint.constants import Constants

TOOL_NAME = ("tool", "name")

# Names or globs that stand together, each with a function that makes a finding at its place.
Group = Sequence[tuple[str, Callable[..., Finding]]]


def unknown_tools(draft: Draft, policy: Policy, tools: Collection[str], shared: Collection[str]) -> Iterator[Finding]:
    """A `shared` file serves other teams too, so it may name a tool that this one lacks, but not misspell one."""
    groups: list[tuple[Group, Callable[[str, str], bool]]] = [
        *((group, globs.matches) for group in _patterns(draft, policy)),
        *((group, operator.eq) for group in _compared_names(draft)),
    ]
    known = [*tools, *(name for name in (RESOURCES, PROMPTS) if speaks_of(policy, name))]
    for group, matches in groups:
        unknown = [(name, at) for name, at in group if not any(matches(name, tool) for tool in known)]
        others = [tool for tool in tools if not any(matches(name, tool) for name, _ in group)] if unknown else []
        for name, at in unknown:
            is_glob = matches is globs.matches and globs.is_glob(name)
            message = f"no tool {'matches' if is_glob else 'is called'} `{name}`"
            finding = at("unknown-tool", message, suggest(name, tools))
            if finding.file not in shared or closest(name.replace("*", ""), others, cutoff=0.8):
                yield finding


def _patterns(draft: Draft, policy: Policy) -> Iterator[Group]:
    live = {rule.place for rule in policy.rules}
    disabled = {name for layer in draft.layers for name in layer.data.get("disable", ())}
    for layer in draft.layers:
        tables = layer.settings("tools").items()
        yield [(pattern, partial(setting.place.finding, on_key=True)) for pattern, setting in tables if pattern != "*"]
        for quota, setting in layer.settings("quotas").items():
            names = enumerate(layer.data["quotas"][quota].get("tools", ()))
            yield [(name, setting.place.at("tools", at).finding) for at, name in names]
        for index, rule in enumerate(layer.data.get("rules", ())):
            place = layer.source.at("rules", index)
            if place in live or rule.get("id") not in disabled:
                yield [(name, place.at("tools", at).finding) for at, name in enumerate(rule.get("tools", ()))]


def _compared_names(draft: Draft) -> Iterator[Group]:
    for expression in draft.expressions.compiled:
        nodes, constants = list(expression.program.tree.walk()), Constants(expression, draft)
        paths = [TOOL_NAME, *((name, "tool") for name in past_calls(nodes))]
        for node in nodes:
            for side, texts in constants.comparisons(node):
                if side.kind == "select" and side.path in paths:
                    yield [(text.value, text.finding) for text in texts]


def past_calls(nodes: Sequence[Node]) -> list[str]:
    """The variables that go over `run.history`."""
    return [node.children[1].value for node in nodes if _goes_over_history(node)]


def _goes_over_history(node: Node) -> bool:
    """`run.history.exists(c, ...)`, with or without filters in between."""
    if node.kind != "macro":
        return False
    source = node.children[0]
    return source.path == ("run", "history") or (source.value == "filter" and _goes_over_history(source))
