"""What a command has been told of the real tools."""

from dataclasses import dataclass, field
from typing import Any

from policyloop.checks.tool_types import is_server_tool, server_tool_name
from policyloop.policy import globs
from policyloop.policy.variables import Effect

Schema = dict[str, Any]
Schemas = dict[str, Schema | None]  # by tool name. A tool that the API defines has none


@dataclass
class KnownTools:
    schemas: Schemas = field(default_factory=dict)
    effects: dict[str, Effect] = field(default_factory=dict)  # those that their code declares
    on_server: set[str] = field(default_factory=set)  # those that the API runs itself

    def add(self, definitions: Any) -> None:
        """Read a list of API or MCP tool definitions, or an object that has one as `tools`. Raises `ValueError`."""
        tools = definitions.get("tools", [definitions]) if isinstance(definitions, dict) else definitions
        if not isinstance(tools, list) or not tools:
            raise ValueError("expected a list of tool definitions")
        for number, tool in enumerate(tools, 1):
            if not isinstance(tool, dict) or not (isinstance(tool.get("name"), str) or is_server_tool(tool)):
                raise ValueError(f"tool {number} has no name")
            schema = tool.get("input_schema", tool.get("inputSchema"))
            if not isinstance(schema, dict | None):
                raise ValueError(f"the input schema of {tool.get('name')} is not an object")
            if schema is None and is_server_tool(tool):
                self.on_server.add(server_tool_name(tool))
                self.schemas[server_tool_name(tool)] = None
            else:
                self.schemas[globs.api_name(tool["name"])] = schema
