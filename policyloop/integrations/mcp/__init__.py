"""Calling the tools of an MCP server."""

from policyloop.integrations.mcp.tools import mcp_tools

__all__ = ["mcp_tools"]
