"""An engine attached to a framework's agent: its tools, its context, and the settings that cannot hold there."""

import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeVar

from policyloop.checks.content import Json
from policyloop.checks.fingerprint import digest
from policyloop.engine import Engine
from policyloop.integrations.frameworks.history import History
from policyloop.integrations.frameworks.run import FrameworkRun
from policyloop.loop.declaration import declared
from policyloop.loop.events import Listener
from policyloop.loop.journal import Superseded
from policyloop.loop.runner import Host, Runner
from policyloop.loop.runtime import Runtime
from policyloop.loop.sub_agents import current_parent
from policyloop.loop.tools import Tool
from policyloop.policy import Policy, load
from policyloop.session import new_state

T = TypeVar("T")
ContextMaker = Callable[[Any], Mapping[str, Any]]

_TOOL_SETTINGS = ("strict", "inline", "idempotency_key")


class Thread(NamedTuple):
    """A conversation in which the framework may run a call again. Writes are claimed in the store under its name."""

    name: str
    has_copies: bool  # other states of it exist, so the claims must outlast the run


class _Known(NamedTuple):
    source: object
    code: object
    tool: Tool


class Attachment:
    def __init__(self, engine: Engine, framework: str, context: ContextMaker | None, on_event: Listener | None) -> None:
        if not isinstance(engine, Engine):
            raise TypeError(f"pass an Engine, such as Engine.from_file(path), not {type(engine).__name__}")
        self.engine, self._framework, self._context, self._on_event = engine, framework, context, on_event
        self._tools: dict[str, _Known] = {}
        self._attach(engine.policy)

    def tool(self, name: str, source: T, describe: Callable[[T], tuple[str | None, Json]], code: object) -> Tool:
        """One of the framework's tools. Its description and schema are asked for again only if `source` changes.

        `code` is its function, or the object that holds it, which may have declared an effect.
        """
        known = self._tools.get(name)
        if known and known.source is source and known.code is code:
            return known.tool
        effect = known.tool.effect if known and known.code is code else declared(code).get("effect")
        if known and known.tool.effect == effect and known.source == source:
            tool = known.tool
        else:
            description, schema = describe(source)
            tool = Tool(_unbound, "tool", description or "", schema, effect=effect)
            tool.name = tool.definition["name"] = name  # other providers take names that Anthropic's API does not
        self._tools[name] = _Known(source, code, tool)
        return tool

    def open(self, runtime: Runtime, host: Host, given: Any, history: History, thread: Thread | None) -> FrameworkRun:
        """`given` is the framework's own object for a run, from which the policy's context is read."""
        policy = self.engine.policy
        if policy is not self._attached:
            self._attach(policy)
        if self._context:
            host.context = self._context(given)
        elif isinstance(given, Mapping):
            host.context = {name: given[name] for name in policy.context if name in given}
        else:
            host.context = {name: getattr(given, name) for name in policy.context if hasattr(given, name)}
        host.on_event = self._on_event

        state = None
        if thread and (thread.has_copies or not current_parent()):  # or else the claims are its parent's
            state = new_state(chat_id=f"chat_{digest(self._framework, thread.name)[:20]}")
        runner = Runner(self.engine.shared, policy, runtime, host, state)
        runner.journal.keeps_claims = thread is not None and thread.has_copies
        if history.unfinished_letter_id:
            runner.journal.superseded = Superseded(history.unfinished_letter_id, history.unfinished_letter_id)
        return FrameworkRun(runner, history, claims_writes=thread is not None)

    def _attach(self, policy: Policy) -> None:
        self._attached = policy
        ignored = [
            f"tools.{pattern}.{name}"
            for pattern, settings in policy.patterns.items()
            for name in _TOOL_SETTINGS
            if name in settings and settings[name].value
        ]
        if [each.name for each in policy.model.retry] != _default_model_retry():
            ignored.append("model.retry")
        if policy.model.fallback:
            ignored.append("model.fallback")
        if policy.mcp.trust_annotations:
            ignored.append("mcp.trust_annotations")
        if ignored:
            text = f"{self._framework} cannot honour these settings of the policy {policy.name}: {', '.join(ignored)}"
            warnings.warn(text, stacklevel=4)


def _unbound() -> None:
    """The framework runs the tool."""


@cache
def _default_model_retry() -> list[str]:
    return [each.name for each in load("builtin:default").model.retry]
