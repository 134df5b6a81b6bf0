"""All that a decision may depend on, besides the state and the event."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from policyloop.cel import CelError
from policyloop.checks.content import Content, Json, capped
from policyloop.checks.schema import InputSchema
from policyloop.checks.violation import Violation
from policyloop.core.usage import Price
from policyloop.policy import Policy, RetryClass, Rule, ToolPolicy
from policyloop.policy.variables import Effect

Bindings = dict[str, Any]
# Hears of each rule or retry class that is tried, with what it saw and what came of it.
Trace = Callable[[Rule | RetryClass, Bindings, bool | CelError], None]

_LONGEST_SECRET = 16_000


class Signature(NamedTuple):
    """What the core knows of a tool, beyond its policy."""

    schema: InputSchema | None = None
    defaults: Json | None = None  # the schema again, if it has any default
    effect: Effect | None = None  # what the tool's own code declares
    parse: Callable[[Json], Json] | None = None  # the input as the tool's own types read it
    wants_key: bool = False
    claimed_effect: Effect | None = None  # what an MCP server says, which counts only if the policy trusts it
    validate: Callable[[Json], list[Violation]] | None = None  # the tool's own validators, for input that fits `schema`
    is_offered: bool = True  # false for a host's own request that is judged as a call


ANY_INPUT = Signature()


@dataclass(slots=True)
class Setup:
    """A policy, with the tools, the secrets and the prices of the place where it runs."""

    policy: Policy
    tools: Mapping[str, Signature] | None  # with None, every name and every input is valid
    scrub: Callable[[str], str]
    price: Price
    redact: Callable[[Content, Collection[str]], Content]  # hides these kinds of data
    trace: Trace | None = None
    places: Mapping[str, str] = field(default_factory=dict)  # `cwd` and `home`, from which paths are judged
    effects: Mapping[str, Effect] = field(default_factory=dict)  # declared for tools that have no signature

    def signature(self, tool: str) -> Signature:
        return self.tools.get(tool, ANY_INPUT) if self.tools else ANY_INPUT

    def policy_of(self, tool: str) -> ToolPolicy:
        signature = self.signature(tool)
        declared = signature.effect or self.effects.get(tool)
        return self.policy.tool(tool, declared=declared, claimed=signature.claimed_effect)

    def clean(self, text: str, limit: int) -> str:
        """Error text, fit for the history. It is scrubbed before it is capped, or the cut could disguise a secret."""
        if not text:
            return ""
        reach = limit // 2 + _LONGEST_SECRET
        if len(text) <= 2 * reach:
            return capped(self.scrub(text), limit)
        # The middle will be cut, so it need not be read.
        head = self.scrub(text[:reach])[:-_LONGEST_SECRET]
        tail = self.scrub(text[-reach:])[_LONGEST_SECRET:]
        return capped(head + tail, limit, missing=len(text) - len(head) - len(tail))
