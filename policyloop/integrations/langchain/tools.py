"""LangChain's tools: what the policy is told of them, and one call of a tool."""

from functools import partial
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel

from policyloop.checks.content import Content, Json
from policyloop.checks.fault import ReportedError
from policyloop.checks.tool_types import is_server_tool
from policyloop.checks.violation import Violation
from policyloop.integrations.frameworks.attachment import Attachment
from policyloop.integrations.frameworks.values import redacted
from policyloop.integrations.langchain.callbacks import original_errors
from policyloop.integrations.langchain.messages import answer_in, as_content, content_of, set_mark
from policyloop.loop.functions import violations_in
from policyloop.loop.tools import Tool, allows_server_tool
from policyloop.loop.values import result_content
from policyloop.policy import Policy
from policyloop.session import WITHHELD, Call, Session


def tool_of(attachment: Attachment, tool: BaseTool) -> Tool:
    known = attachment.tool(tool.name, tool, _described, tool)
    if known.validate is None:
        known.validate = partial(_violations, tool)
    return known


def _described(tool: BaseTool) -> tuple[str, Json]:
    return tool.description, convert_to_openai_tool(tool)["function"]["parameters"]


def _violations(tool: BaseTool, input: Json) -> list[Violation]:
    """What the tool's own validators say. Those of a tool with injected arguments may need them, and are not tried."""
    schema = tool.args_schema
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        return []
    if schema.model_fields.keys() != tool.args.keys():
        return []
    return violations_in(lambda: schema.model_validate(input))


def is_allowed(policy: Policy, tool: BaseTool | Json) -> bool:
    """A bare definition is that of a server tool, unless some middleware runs it."""
    if not isinstance(tool, dict):
        return policy.tool(tool.name).allow
    named = tool.get("function", tool)
    name = str(named.get("name") or tool.get("mcp_server_name") or tool.get("type") or next(iter(tool), ""))
    if "parameters" in named or ("name" in tool and not is_server_tool(tool)):
        return policy.tool(name).allow
    return allows_server_tool(policy, name)


class Invocation:
    """Runs a call's attempts through the rest of the middleware, and then gives the graph what the policy lets in."""

    def __init__(self, session: Session, call: Call, request: ToolCallRequest, handler: Any) -> None:
        self._session = session
        self._call = call
        self._request = request
        self._handler = handler
        self._id = str(request.tool_call["id"])
        self._filtered: tuple[Any, Content] | None = None  # what tracers were given, and what the tool had returned
        self._returned: Any = None

    def attempt(self, input: Json) -> Content:
        with self._listening():
            return self._taken(self._handler(self._with(input)))

    async def aattempt(self, input: Json) -> Content:
        with self._listening():
            return self._taken(await self._handler(self._with(input)))

    def _with(self, input: Json) -> ToolCallRequest:
        return self._request.override(tool_call={**self._request.tool_call, "args": input})

    def _listening(self) -> Any:
        config, tool = self._request.runtime.config, self._request.tool
        callbacks: Any = config["callbacks"]
        is_traced = callbacks.handlers or (tool and tool.callbacks)
        return original_errors(config, self._filter if is_traced else None)

    def _filter(self, output: Any) -> None:
        message = answer_in(output, self._id)
        if message is None:
            return
        content = result_content(content_of(message))
        hidden = self._session.hidden(self._call, content)
        message.artifact = None if hidden == WITHHELD else redacted(self._session, self._call, message.artifact)
        if hidden != content:
            message.content = as_content(hidden)
            self._filtered = message.content, content

    def _taken(self, value: Any) -> Content:
        message = answer_in(value, self._id)
        content = result_content(content_of(message) if message else None)
        if message and self._filtered and message.content == self._filtered[0]:
            content = self._filtered[1]
        if message and message.status == "error":
            raise self._error(content if isinstance(content, str) else message.text)
        self._returned = value
        return content

    def _error(self, text: str) -> ReportedError:
        if self._request.tool:
            return ReportedError(text)
        policy = self._session.policy
        if any(tool.name in text and not policy.tool(tool.name).allow for tool in self._request.runtime.tools):
            text = f"There is no tool named {self._call.tool}."  # LangGraph has listed those that are not offered too
        return ReportedError(text, kind="unknown_tool")

    def for_graph(self, result: Json, mark: Json) -> Any:
        """The tool's own message or `Command`, if the call succeeded."""
        value = None if result.get("is_error") else self._returned
        if value is None:
            status = "error" if result.get("is_error") else "success"
            content = as_content(result["content"])
            value = ToolMessage(content, tool_call_id=self._id, name=self._call.tool, status=status)
        message = answer_in(value, self._id)
        if message:
            if result["content"] != result_content(content_of(message)):
                message.content = as_content(result["content"])
            is_withheld = self._call.content == WITHHELD
            message.artifact = None if is_withheld else redacted(self._session, self._call, message.artifact)
            set_mark(message, mark)
        return value
