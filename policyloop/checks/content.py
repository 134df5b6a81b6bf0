"""Reads and builds the content of messages and tool results: a string, or a list of blocks."""

from typing import Any

Json = dict[str, Any]
Content = str | list[Json]

SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
THINKING = ("thinking", "redacted_thinking")
# By a block's type: the fields that the engine reads, which must be text.
TEXT_FIELDS = {"text": ("text",), "tool_use": ("id", "name"), "tool_result": ("tool_use_id",)}
MAX_BASE64_CHARS = {"image": 5 * 2**20, "document": 24 * 2**20}  # one larger would make the history unsendable


def blocks_of(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content.strip() else []
    return content or []


def of_type(kind: str, content: Any) -> list[Json]:
    return [] if isinstance(content, str) else [block for block in content or () if block.get("type") == kind]


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def is_blank(block: Json) -> bool:
    return block["type"] == "text" and not block["text"].strip()


def with_blocks(holder: Json, blocks: list[Json]) -> Json:
    """A message or a result with other content, or itself if that is what it has."""
    return holder if blocks == blocks_of(holder.get("content")) else {**holder, "content": blocks}


def error_result(call_id: str, text: str) -> Json:
    return {"type": "tool_result", "tool_use_id": call_id, "content": text, "is_error": True}


def with_note(content: Content, note: str) -> Content:
    return f"{content}\n\n{note}" if isinstance(content, str) else unmixed([*content, text_block(note)])


def unmixed(blocks: list[Json]) -> list[Json]:
    """A result's blocks, of which all or none may be search results. Text becomes one, so that citations still work."""
    found = of_type("search_result", blocks)
    if not found:
        return blocks
    if any(block["type"] not in ("search_result", "text") for block in blocks):
        return [_as_text(block) if block["type"] == "search_result" else block for block in blocks]
    note = {"type": "search_result", "source": "note", "title": "A note on these results"}
    if "citations" in found[0]:  # the API wants one setting for all
        note["citations"] = found[0]["citations"]
    return [{**note, "content": [block]} if block["type"] == "text" else block for block in blocks]


def _as_text(found: Json) -> Json:
    return text_block(f"{found.get('title')} ({found.get('source')})\n{readable(found)}")


def text_of(content: Content, separator: str = "\n") -> str:
    if isinstance(content, str):
        return content
    return separator.join(block["text"] for block in content if block["type"] == "text")


def sendable(text: str) -> str:
    """Text without lone surrogates, which no request can carry."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def capped(text: str, limit: int, missing: int = 0) -> str:
    """The head and tail of a text, in `limit` characters with the mark of the cut. `missing` were cut before."""
    if len(text) > limit or missing:
        mark, whole = "\n[... {} characters cut ...]\n", len(text) + missing
        kept = min(len(text), max(0, limit - len(mark.format(whole))))
        text = text[: kept - kept // 2] + mark.format(whole - kept) + text[len(text) - kept // 2 :]
    return sendable(text)


def capped_content(content: Content, limit: int) -> Content:
    if isinstance(content, str):
        return capped(content, limit)
    blocks = [_sendable_block(block) for block in content]
    texts = [readable(block) for block in blocks]
    if sum(map(len, texts)) <= limit:
        return blocks
    others = [block for block, text in zip(blocks, texts, strict=True) if not text]
    return [{"type": "text", "text": capped("\n".join(filter(None, texts)), limit)}, *others]


def readable(block: Json) -> str:
    """All the text in a block, a document's and a search result's too."""
    source = block["source"] if isinstance(block.get("source"), dict) else {}
    inner = source.get("data") if source.get("type") == "text" else source.get("content", block.get("content"))
    if isinstance(inner, list):
        return "\n".join(readable(each) for each in inner if isinstance(each, dict))
    return str(block.get("text") or inner or "")


def _sendable_block(block: Json) -> Json:
    source = (block.get("source") or {}) if block["type"] in MAX_BASE64_CHARS else {}
    if source.get("type") == "base64" and len(source.get("data", "")) > MAX_BASE64_CHARS[block["type"]]:
        return {"type": "text", "text": f"[This {block['type']} was left out: it is larger than the API accepts.]"}
    return block
