"""Names what in a policy has no effect under hooks."""

from collections.abc import Iterator

from policyloop.policy import Policy

_NO_TOKENS = "hooks are told of no tokens"
_TOOL_SETTINGS = ("timeout", "retry", "max_concurrency", "inline", "idempotency_key", "strict")


def unhonoured(policy: Policy) -> Iterator[str]:
    for name in ("max_total_tokens", "max_cost_usd"):
        if getattr(policy.budget, name) is not None:
            yield f"budget.{name} has no effect: {_NO_TOKENS}"
        for quota in policy.request_quotas:
            if name in quota.limits:
                yield f"quotas.{quota.name}.{name} has no effect: {_NO_TOKENS}"
    for rule in policy.rules:
        paths = {reference.path[:2] for program in rule.programs for reference in program.references}
        if any(("run", name) in paths for name in ("total_tokens", "context_tokens", "cost_usd")):
            yield f"the rule {rule.id} reads tokens or dollars, which are always 0: {_NO_TOKENS}"
        if rule.expires:
            yield f"the rule {rule.id} cannot expire: the host puts the question"
    if policy.model.fallback:
        yield "model.fallback has no effect: the host makes the requests"
    for pattern, settings in policy.patterns.items():
        for name in _TOOL_SETTINGS:
            if name in settings and settings[name].value and not settings[name].place.file.startswith("builtin:"):
                yield f"tools.{pattern}.{name} has no effect: the host runs the tools"
