"""The keywords that go to the Messages API. Each works on every request of a run, or is refused before the first."""

import inspect
from functools import cache

from policyloop.checks.content import Json

# Known without the SDK, which takes a second to import.
_BASIC = frozenset(("model", "max_tokens", "system", "stream"))

_REFUSED = {
    "compaction": "it asks for one summary in place of a reply. To compact as a run goes, use context_management=",
    "thread": "a run holds its own history, and sends all of it. To go on with a chat, use previous=",
    "fallback_credit_token": "it is good for one request only. Use fallbacks=, or BetaRefusalFallbackMiddleware",
    "resumption": "its token must go from a reply to the next request. Give the client BetaAutoResumeMiddleware",
}
# The run sets these on each request, and `extra_body` would overwrite them.
_SET_BY_THE_RUN = frozenset(("messages", "tools", "tool_choice", "stream"))
_ADVICE = {"output_format": ': use output_config={"format": {"type": "json_schema", "schema": ...}}'}


def check_keywords(request: Json) -> None:
    """Raises TypeError for a keyword that a run cannot honour."""
    extra = dict(request.get("extra_body") or {})
    for name, value in (*request.items(), *extra.items()):
        if name in _REFUSED and value not in (None, {"type": "disabled"}):
            raise TypeError(f"a run cannot take {name}=: {_REFUSED[name]}")
    if names := sorted(extra.keys() & _SET_BY_THE_RUN):
        raise TypeError(f"extra_body would overwrite the run's own {names[0]}: pass {names[0]}= as a keyword")
    if request.keys() <= _BASIC:
        return
    if names := sorted(request.keys() - _sdk_keywords(beta=True) - _sdk_keywords(beta=False)):
        advice = "".join(_ADVICE.get(name, "") for name in names)
        raise TypeError(f"neither policyloop nor the Messages API takes the keyword {', '.join(names)}{advice}")


def needs_beta(request: Json) -> bool:
    return not request.keys() <= _sdk_keywords(beta=False)


@cache
def _sdk_keywords(*, beta: bool) -> frozenset[str]:
    from anthropic import resources

    messages = resources.beta.Messages if beta else resources.Messages
    return frozenset(inspect.signature(messages.create).parameters) - {"self"}
