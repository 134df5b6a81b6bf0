"""The keywords that go to the Messages API. Each works on every request of a run, or is refused before the first."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from policyloop.checks.content import Json
from policyloop.checks.credentials import REDACTED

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
# A state keeps `system` apart. The rest are settings of the client and the connection, which can hold credentials.
_NOT_STORED = frozenset(
    ("system", "timeout", "extra_headers", "extra_query", "extra_body", "workspace_id", "user_profile_id")
)
# These go with one message, or with its tools, which are passed again for each.
_FOR_ONE_RUN = frozenset(("stream", "tool_choice", "container", "mcp_servers"))
_ADVICE = {"output_format": ": use output=, which takes the type and gives the answer as outcome.output"}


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


def storable(request: Json, scrub: Callable[[str], str]) -> Json:
    """The keywords as a state keeps them. A credential leaves a mark, so that a resume can ask for it."""
    kept = {name: value for name, value in request.items() if name not in _NOT_STORED}
    if kept.get("mcp_servers"):
        kept["mcp_servers"] = [{**server, "url": scrub(server.get("url", ""))} for server in kept["mcp_servers"]]
        for server in kept["mcp_servers"]:
            if server.get("authorization_token"):
                server["authorization_token"] = REDACTED
    return kept


def carried_over(stored: Json, system: Any) -> Json:
    """The keywords that hold for a chat's next message unless it gives others."""
    kept = {name: value for name, value in stored.items() if name not in _FOR_ONE_RUN}
    return kept if system is None else {**kept, "system": system}


def resumed_with(stored: Json, system: Any, given: Json) -> Json:
    """The keywords of a run that is resumed. Raises ValueError if one needs a credential that was not stored."""
    servers = None if "mcp_servers" in given else stored.get("mcp_servers")
    for server in servers or ():
        if server.get("authorization_token") == REDACTED or REDACTED in server.get("url", ""):
            raise ValueError(
                f"the run used a credential for the MCP server {server.get('name')!r}, which is never stored:"
                " pass mcp_servers= again"
            )
    return {**stored, **({} if system is None else {"system": system}), **given}
