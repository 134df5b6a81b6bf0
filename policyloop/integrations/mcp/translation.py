"""An MCP server's tools and results, in the form that a policy and the Messages API take."""

import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any

from mcp import MCPError
from mcp.types import CONNECTION_CLOSED, REQUEST_TIMEOUT

from policyloop.checks.content import Json, text_block, text_of
from policyloop.checks.fault import ReportedError, ToolError
from policyloop.policy.variables import Effect

MAX_PAGES = 1000
# All that a server on the Python SDK says when its tool has raised an exception that it did not expect.
_CRASHED = re.compile(r"(Error executing tool [^\s:]+: )*Error executing tool [^\s:]+")
_IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")


async def listed(page_at: Callable[[str | None], Awaitable[Json]]) -> dict[str, Json]:
    """A server's tools, by the names that a policy knows them by."""
    tools = await _all_pages(page_at)
    return {plain: tools[name] for name, plain in policy_names(tools).items()}


def policy_names(names: Collection[str]) -> dict[str, str]:
    """For each of a server's names, one that the Messages API accepts. One that it accepts already is never changed."""
    named: dict[str, str] = {}
    for name in sorted(names):
        plain = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
        if not 0 < len(plain) <= 64 or (plain != name and (plain in names or plain in named)):
            plain = f"{plain[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        named[plain] = name
    return {name: plain for plain, name in named.items()}


async def _all_pages(page_at: Callable[[str | None], Awaitable[Json]]) -> dict[str, Json]:
    """An empty cursor is a cursor. Some servers mean the end by it: asked, they refuse it or have nothing new."""
    tools: dict[str, Json] = {}
    cursor = None
    for _ in range(MAX_PAGES):
        try:
            page = await page_at(cursor)
        except MCPError as error:
            if cursor == "" and error.code not in (CONNECTION_CLOSED, REQUEST_TIMEOUT):
                return tools
            raise
        if cursor == "" and all(tool["name"] in tools for tool in page["tools"]):
            return tools
        tools.update((tool["name"], tool) for tool in page["tools"])
        cursor = page.get("nextCursor")
        if cursor is None:
            return tools
    raise ToolError(f"The MCP server's list of tools has more than {MAX_PAGES} pages.")


def effect_of(tool: Json) -> Effect | None:
    hints = tool.get("annotations") or {}
    if hints.get("readOnlyHint") is True:
        return "read"
    return "idempotent" if hints.get("idempotentHint") is True else None


def content_of(result: Json) -> list[Json]:
    """A result as blocks that the Messages API takes. One that is flagged as an error is raised."""
    blocks = [_block(each) for each in result.get("content") or ()]
    if (structured := result.get("structuredContent")) is not None and not _repeats(structured, blocks):
        blocks.append(text_block(json.dumps(structured, ensure_ascii=False)))
    if result.get("isError"):
        text = text_of(blocks).strip()
        outcome_unknown = True if _CRASHED.fullmatch(text) else None
        raise ReportedError(text or "The tool reported an error, and gave no reason.", outcome_unknown=outcome_unknown)
    return blocks or [text_block("")]


def _block(block: Json) -> Json:
    part = block["resource"] if block["type"] == "resource" else block
    media, data = part.get("mimeType"), part.get("data") or part.get("blob")
    if "text" in part:
        return text_block(part["text"])
    if data and media in _IMAGES:
        return {"type": "image", "source": {"type": "base64", "media_type": media, "data": data}}
    if data:
        return text_block(f"[{media or 'Binary'} content of {len(data) * 3 // 4:,} bytes, which cannot be shown]")
    return text_block(json.dumps(block, ensure_ascii=False))  # such as a link to a resource


def _repeats(structured: Any, blocks: list[Json]) -> bool:
    """Servers are asked to send structured content as text too, and the SDKs wrap a bare value as `result`."""
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    values = []
    for text in texts:
        with suppress(ValueError, RecursionError):
            values.append(json.loads(text))
    bare = structured["result"] if isinstance(structured, dict) and structured.keys() == {"result"} else structured
    return bool(texts) and (structured in values or bare in (*values, *texts, values, texts))
