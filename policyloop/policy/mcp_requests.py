"""The MCP requests, besides tool calls, that give a host data. A policy knows each by the name of a tool."""

from policyloop.policy import globs
from policyloop.policy.model import Policy, ToolPolicy

RESOURCES = "resources_read"
PROMPTS = "prompts_get"


def speaks_of(policy: Policy, name: str) -> bool:
    """Whether a policy is meant for such a request. One that only has limits and call rules for every tool is not."""
    tool = policy.tool(name)
    if not tool.allow or tool.labels or needs_result(tool):
        return True
    family = name.partition("_")[0]
    patterns = [*policy.patterns, *(pattern for rule in policy.rules for pattern in rule.tools)]
    if any(pattern.startswith(family) and globs.matches(pattern, name) for pattern in patterns):
        return True
    return any(name in globs.api_name(rule.when.source) for rule in policy.rules if rule.when)


def needs_result(tool: ToolPolicy) -> bool:
    """Whether there is more to do with a result than to hide the environment's secrets."""
    return bool(tool.result_rules) or _redacts_data(tool)


def may_change_result(tool: ToolPolicy) -> bool:
    """A rule that could stop the run withholds the result if it cannot be evaluated."""
    return _redacts_data(tool) or any(rule.action not in ("label", "warn") for rule in tool.result_rules)


def _redacts_data(tool: ToolPolicy) -> bool:
    return any(kind != "environment" for kind in tool.redact)
