"""Names what in a policy has no effect in the proxy, or another than elsewhere."""

from collections.abc import Iterator

from policyloop.cel import TRUSTED
from policyloop.policy import Policy, Rule, load
from policyloop.policy.mcp_requests import PROMPTS, RESOURCES, names, speaks_of

_TOOL_SETTINGS = {"strict": "the host makes the requests", "idempotency_key": "MCP has no place for one"}


def unhonoured(policy: Policy) -> Iterator[str]:
    if "max_turns" in policy.own_budget:
        yield f"budget.max_turns counts calls here: after {policy.budget.max_turns}, the host must wait for a new run"
    for name in ("max_total_tokens", "max_cost_usd"):
        if getattr(policy.budget, name) is not None:
            yield f"budget.{name} has no effect: the proxy sees no tokens"
    for quota in policy.request_quotas:
        yield f"{quota.rule} has no effect: the proxy sees no request to the model"
    for rule in policy.rules:
        yield from (f"the rule {rule.id} {problem}" for problem in _problems(rule))
    for name in (RESOURCES, PROMPTS):
        for rule in policy.shadow_rules:
            if names(rule, name) and not speaks_of(policy, name):
                yield f"the shadow rule {rule.id} sees no {name} until the policy has a table for it, or a live rule"
    for pattern, settings in policy.patterns.items():
        for name, why in _TOOL_SETTINGS.items():
            if name in settings and settings[name].value:
                yield f"tools.{pattern}.{name} has no effect: {why}"
    if not policy.mcp.stop_repeats:
        for name in _own_repeat_params(policy):
            yield f"params.{name} has no effect unless mcp.stop_repeats = true: the proxy cannot see progress"


def _problems(rule: Rule) -> Iterator[str]:
    if rule.on == "finish":
        yield "has no effect: the proxy never sees the model's answer"
        return
    for method in ("resources/read", "prompts/get"):
        if rule.when and method in rule.when.source:
            yield f"names {method}, which expressions see as {method.replace('/', '_')}"
    programs = [program for _, program in rule.sets] + ([rule.when] if rule.when else [])
    paths = {reference.path[:2] for program in programs for reference in program.references}
    if any(("run", name) in paths for name in ("total_tokens", "context_tokens", "cost_usd")):
        yield "reads tokens or dollars, which are always 0 in the proxy"
    if ("run", "prompt") in paths:
        yield "reads run.prompt, which is always empty in the proxy"
    if any(TRUSTED in program.given for program in programs):
        yield "uses trusted(), which here knows only the results of unlabelled reads, and not what the user said"


def _own_repeat_params(policy: Policy) -> Iterator[str]:
    """Those that the user has changed, and that only the default policy's rules on repeats read."""
    built_in = [load(file).params for file in policy.files if file.startswith("builtin:")]
    for name, value in policy.params.items():
        readers = {rule.place.file for rule in policy.rules if rule.reads("params", name)}
        if readers == {policy.files[0]} and all(params.get(name) != value for params in built_in):
            yield name
