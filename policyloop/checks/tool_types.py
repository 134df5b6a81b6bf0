"""Tells the tools that the API runs itself from those that the caller runs, by their definitions."""

import re
from collections.abc import Mapping
from typing import Any

# Types that the API defines, and that the caller must run.
_CLIENT_TYPE = re.compile(r"custom|(bash|computer|memory|text_editor|wait)_\d{8}")


def is_server_tool(definition: Mapping[str, Any]) -> bool:
    return "input_schema" not in definition and not _CLIENT_TYPE.fullmatch(str(definition.get("type") or "custom"))


def server_tool_name(definition: Mapping[str, Any]) -> str:
    """As a policy names it. The MCP connector's tools go by their server's name."""
    return str(definition.get("name") or definition.get("mcp_server_name") or definition.get("type"))


def offered_name(use: Mapping[str, Any]) -> str:
    """The `server_tool_name` of the tool that made a server call."""
    name = str(use.get("server_name") or use.get("name") or "")
    return "code_execution" if name in ("bash_code_execution", "text_editor_code_execution") else name
