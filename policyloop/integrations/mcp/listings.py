"""Shows the host what the policy allows of a server's tools, resources and prompts, and says when that may change."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from policyloop.checks.content import Json
from policyloop.integrations.mcp.translation import policy_names
from policyloop.policy import Policy
from policyloop.policy.mcp_requests import PROMPTS, RESOURCES, may_change_result, needs_result

# isort: split
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY

_KINDS = ("tools", "resources", "prompts")
# Each list that is empty if the policy does not allow its request, with the key of its items.
_LISTS = {
    "resources/list": (RESOURCES, "resources"),
    "resources/templates/list": (RESOURCES, "resourceTemplates"),
    "prompts/list": (PROMPTS, "prompts"),
}


class Listings:
    def __init__(self) -> None:
        self.with_output_schema: set[str] = set()  # the tools that the host was last shown with one
        self._kinds: set[str] = set()  # that a host with a handshake has been told may change
        self._subscriptions: dict[str | int, Json] = {}  # what a host with none listens for, by its request's id

    def shown(self, policy: Policy, method: str, params: Json, result: Json, known: Iterable[str]) -> Json:
        """The server's result of any request that passes through. `known` are the names of its tools so far."""
        if method == "initialize":
            return self._with_changing_lists(result)
        if method == "tools/list" and result.get("tools"):
            names = policy_names({*known, *(tool["name"] for tool in result["tools"])})
            allowed = [tool for tool in result["tools"] if policy.tool(names[tool["name"]]).allow]
            return {**result, "tools": [self._tool(policy, names[tool["name"]], tool) for tool in allowed]}
        if method in _LISTS:
            name, items = _LISTS[method]
            if not policy.tool(name).allow:
                return {**result, items: []}
        if method == "completion/complete":
            is_prompt = params.get("ref", {}).get("type") == "ref/prompt"
            if not policy.tool(PROMPTS if is_prompt else RESOURCES).allow:
                return {**result, "completion": {"values": []}}
        return result

    def acknowledged(self, params: Json) -> None:
        """The server has opened a subscription of the host's."""
        id: Any = (params.get("_meta") or {}).get(SUBSCRIPTION_ID_META_KEY)
        self._subscriptions[id] = params.get("notifications") or {}

    def changes(self, under_way: Container[str | int]) -> Iterator[Json]:
        """The notifications that follow an edit of the policy. A subscription lasts while its request does."""
        self._subscriptions = {id: wanted for id, wanted in self._subscriptions.items() if id in under_way}
        for kind in _KINDS:
            notification = {"jsonrpc": "2.0", "method": f"notifications/{kind}/list_changed"}
            if kind in self._kinds:
                yield notification
            for id, wanted in self._subscriptions.items():
                if wanted.get(f"{kind}ListChanged"):
                    yield {**notification, "params": {"_meta": {SUBSCRIPTION_ID_META_KEY: id}}}

    def _with_changing_lists(self, greeting: Json) -> Json:
        capabilities = greeting.get("capabilities") or {}
        self._kinds = {kind for kind in _KINDS if isinstance(capabilities.get(kind), dict)}
        changing = {kind: {**capabilities[kind], "listChanged": True} for kind in self._kinds}
        return {**greeting, "capabilities": {**capabilities, **changing}}

    def _tool(self, policy: Policy, name: str, described: Json) -> Json:
        tool, shown = policy.tool(name), dict(described)
        if needs_result(tool):
            shown.pop("execution", None)  # it will not be run as a task
        # A host takes a result that misses its schema for a failure, and its model would make the call again.
        if may_change_result(tool):
            shown.pop("outputSchema", None)
        if shown.get("outputSchema") is None:
            self.with_output_schema.discard(described["name"])
        else:
            self.with_output_schema.add(described["name"])
        return shown
