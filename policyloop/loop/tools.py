"""Every kind of tool that users pass, as one kind."""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from policyloop.checks.content import Json
from policyloop.checks.schema import InputSchema
from policyloop.checks.tool_types import is_server_tool, server_tool_name
from policyloop.core.server_calls import unenforceable, why_not
from policyloop.core.setup import Signature
from policyloop.loop.declaration import check_effect, declared
from policyloop.loop.definitions import as_strict, check_strict_limits, compiled
from policyloop.loop.functions import CallContext, call_violations, function_of
from policyloop.loop.plain import plain
from policyloop.loop.values import afirst_items, first_items, result_content
from policyloop.policy import Policy, PolicyError
from policyloop.policy.variables import Effect

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_CLIENT_TOOLSET = re.compile(r"\w+_toolset_\d{8}")


class Tool:
    """A function and its definition. It is called as `fn(**input)`.

    Without `input_schema`, the schema comes from the function's types, and the arguments are converted to them.
    `effect` beats a policy's globs, and yields to its table with the tool's exact name.
    Other keywords, such as `defer_loading` or `type="bash_20250124"`, go into the definition as they are.
    What is not given here is taken from the function's `@tool`, if it has one.
    """

    claimed_effect: Effect | None = None  # what an MCP server says of the tool, which counts only if it is trusted

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str | None = None,
        description: str | None = None,
        input_schema: Mapping[str, Any] | None = None,
        *,
        effect: Effect | None = None,
        **fields: Any,
    ) -> None:
        check_effect(effect)
        given = {"name": name, "description": description, "input_schema": input_schema, "effect": effect}
        fields = {**declared(fn), **fields, **{key: value for key, value in given.items() if value is not None}}
        name, description, input_schema, effect = (fields.pop(key, None) for key in given)
        _refuse_toolset(fields)
        self.fn = fn
        self.effect = effect
        self.name = name or str(getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__))
        if not _NAME.fullmatch(self.name):
            raise ValueError(
                f"{self.name!r} cannot name a tool: use Tool(fn, name=...) with 1 to 64 of a-z A-Z 0-9 _ -"
            )
        self._function = function_of(fn)
        self.is_async = self._function.is_async
        self.wants_context = bool(self._function.context_parameter)
        self.definition: Json = {"name": self.name, **(plain(fields) if fields else {})}
        self._typed = input_schema is None and fields.get("type", "custom") in ("custom", None)
        self.schema: InputSchema | None = None
        self.defaults: Json | None = None
        self.parse = self._function.values if self._typed else None
        self.validate = self._function.violations if self._typed else None
        if self._typed or input_schema is not None:
            if text := self._function.description if description is None else description:
                self.definition["description"] = text
            try:
                text = json.dumps(self._function.schema() if input_schema is None else input_schema, default=dict)
                self.definition["input_schema"], self.schema, self.defaults = compiled(text, self._typed)
            except (TypeError, ValueError, RecursionError) as error:
                raise ValueError(f"the tool {self.name} has no usable input schema: {error}") from error
            if self.schema.aliases and "input_examples" in fields:
                self.definition["input_examples"] = list(map(self.schema.aliases.in_input, fields["input_examples"]))

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    @property
    def signature(self) -> Signature:
        return Signature(
            self.schema, self.defaults, self.effect, self.parse, self.wants_context, self.claimed_effect, self.validate
        )

    def invoke(self, input: Json, context: CallContext | None) -> Any:
        function = self._function
        arguments = function.arguments(input) if self._typed else input
        if function.bound:
            arguments = {name: value for name, value in arguments.items() if name not in function.bound}
        value = self.fn(**{**arguments, function.context_parameter: context} if context else arguments)
        if inspect.isasyncgen(value):
            return afirst_items(value)
        if inspect.isawaitable(value):
            return value
        # A generator's work is part of the attempt. So is a lazy query's, whose connection may belong to this thread.
        return result_content(first_items(value) if isinstance(value, Iterator) else value)


class _SdkTool(NamedTuple):
    """A method and not a closure, so that its signature is read only once."""

    tool: Any

    def call(self, /, **input: Any) -> Any:
        return self.tool.call(input)


def _is_sdk_tool(value: object) -> bool:
    return hasattr(value, "to_dict") and hasattr(value, "call") and not inspect.isclass(value)


def as_tool(value: Any) -> Tool | Json:
    """A tool that we run, or the definition of one that the API runs."""
    if isinstance(value, Tool):
        return value
    if _is_sdk_tool(value):
        tool = Tool(_SdkTool(value).call, **{**value.to_dict(), **declared(value)})
        tool.is_async = inspect.iscoroutinefunction(value.call)
        if inspect.isroutine(fn := getattr(value, "func", None)):
            tool.parse = lambda input: function_of(fn).values(input)
            tool.validate = partial(call_violations, fn)
        return tool
    if isinstance(value, Mapping):
        return _server_tool(value)
    if callable(value):
        return Tool(value)
    if hasattr(value, "to_dict"):  # one of the SDK's models of a definition
        return _server_tool(value.to_dict())
    raise TypeError(f"a tool is a function, a Tool, a @beta_tool or a server tool's dict, not {type(value).__name__}")


def _server_tool(given: Mapping[str, Any]) -> Json:
    _refuse_toolset(given)
    if not is_server_tool(given):
        raise ValueError(f"the tool {given.get('name')} has no function: pass Tool(fn, **definition)")
    definition: Json = plain(given)
    return definition


def _refuse_toolset(definition: Mapping[str, Any]) -> None:
    """A toolset's members have no definitions and may share a name, so a policy could not tell them apart."""
    if _CLIENT_TOOLSET.fullmatch(kind := definition.get("type") or ""):
        raise ValueError(
            f"a run cannot take the toolset {kind}: pass each action as a tool of its own,"
            ' or use Tool(fn, name="computer", type="computer_20251124", ...)'
        )


def declared_tools(tools: Iterable[Any]) -> list[Any]:
    """For a host that runs its tools itself, and so may give a definition with no function."""
    return [
        Tool(_runs_elsewhere, **each) if isinstance(each, Mapping) and "input_schema" in each else each
        for each in tools
    ]


def _runs_elsewhere() -> None:
    raise RuntimeError("this tool is run by its host")


def is_tool_of(module: ModuleType, value: object) -> bool:
    """Whether a module's global is a tool that the module defines."""
    is_own_function = (
        callable(value) and inspect.isfunction(inspect.unwrap(value)) and value.__module__ == module.__name__
    )
    return is_own_function or isinstance(value, Tool) or _is_sdk_tool(value)


def definitions(tools: Iterable[Any]) -> list[Json]:
    """The definitions as rules see them: with the fields' real names, and not the aliases that the model gets."""
    return [_unaliased(tool) if isinstance(tool, Tool) else tool for tool in map(as_tool, tools)]


def _unaliased(tool: Tool) -> Json:
    if tool.schema and tool.schema.aliases:
        return {**tool.definition, "input_schema": tool.schema.schema}
    return tool.definition


def declared_effects(tools: Iterable[Any]) -> dict[str, Effect]:
    return {tool.name: tool.effect for tool in map(as_tool, tools) if isinstance(tool, Tool) and tool.effect}


class Toolbox:
    """A run's tools: what is sent, what the core checks, and what is called."""

    def __init__(self, tools: Iterable[Any], policy: Policy) -> None:
        self.definitions: list[Json] = []
        self.runnable: dict[str, Tool] = {}
        self.signatures: dict[str, Signature] = {}
        for tool in map(as_tool, tools):
            if not isinstance(tool, Tool):
                self._offer_server_tool(tool, policy)
                continue
            if tool.name in self.runnable:
                raise ValueError(f"two tools are named {tool.name}")
            self.runnable[tool.name] = tool
            self.signatures[tool.name] = tool.signature
            if not policy.tool(tool.name).allow:
                continue
            is_strict = tool.definition.get("strict") or policy.tool(tool.name).strict
            self.definitions.append(as_strict(tool.definition) if tool.schema and is_strict else tool.definition)
        check_strict_limits(self.definitions)

    def add(self, tools: Iterable[Tool], policy: Policy) -> None:
        """Tools that a framework brings in mid-run. Each takes the place of any with its name."""
        for tool in tools:
            self.runnable[tool.name] = tool
            self.signatures[tool.name] = tool.signature
        self.definitions[:] = [each.definition for name, each in self.runnable.items() if policy.tool(name).allow]

    def _offer_server_tool(self, definition: Json, policy: Policy) -> None:
        if allows_server_tool(policy, server_tool_name(definition)):
            self.definitions.append(definition)


def allows_server_tool(policy: Policy, name: str) -> bool:
    """Raises PolicyError if the policy says something of the tool that cannot be enforced."""
    part = next(unenforceable(policy, name), None)
    if part:
        raise PolicyError(why_not(part.what, name))
    return policy.tool(name).allow
