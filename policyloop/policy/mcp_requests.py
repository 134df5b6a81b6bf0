"""The MCP requests, besides tool calls, that give a host data. A policy knows each by the name of a tool."""

from policyloop.policy import globs
from policyloop.policy.model import Policy, Rule, ToolPolicy

RESOURCES = "resources_read"
PROMPTS = "prompts_get"


def speaks_of(policy: Policy, name: str) -> bool:
    """Whether a policy is meant for such a request. One that only has limits and call rules for every tool is not."""
    tool = policy.tool(name)
    if not tool.allow or tool.labels or needs_result(tool):
        return True
    if any(_is_about(pattern, name) for pattern in policy.patterns):
        return True
    return any(names(rule, name) for rule in policy.rules if rule.mode == "enforce")


def names(rule: Rule, name: str) -> bool:
    """Whether a rule names such a request, among its tools or in its condition."""
    is_in_condition = rule.when is not None and name in globs.api_name(rule.when.source)
    return is_in_condition or any(_is_about(pattern, name) for pattern in rule.tools)


def _is_about(pattern: str, name: str) -> bool:
    """`resources/*` is, and `*_read` is not."""
    return pattern.startswith(name.partition("_")[0]) and globs.matches(pattern, name)


def needs_result(tool: ToolPolicy) -> bool:
    """Whether there is more to do with a result than to hide the environment's secrets."""
    return bool(tool.result_rules) or _redacts_data(tool)


def may_change_result(tool: ToolPolicy) -> bool:
    """A rule that could stop the run withholds the result if it cannot be evaluated."""
    return _redacts_data(tool) or any(rule.action not in ("label", "warn") for rule in tool.result_rules)


def _redacts_data(tool: ToolPolicy) -> bool:
    return any(kind != "environment" for kind in tool.redact)
