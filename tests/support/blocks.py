"""Content blocks for tests. An image has a true header, and no pixels."""

import base64
import struct


def text(words):
    return {"type": "text", "text": words}


SEARCH_RESULT = {
    "type": "search_result",
    "source": "kb/returns",
    "title": "Returns",
    "content": [text("Within 30 days.")],
    "citations": {"enabled": True},
}
TOOL_REFERENCE = {"type": "tool_reference", "tool_name": "lookup"}


def image(width=10, height=10, format="png", media_type=None, size=100):
    """`size` is in bytes, before base64."""
    webp_sides = (width - 1).to_bytes(3, "little") + (height - 1).to_bytes(3, "little")
    headers = {
        "png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">IIBB", width, height, 8, 2),
        "jpeg": b"\xff\xd8\xff\xe0\0\x10JFIF"
        + bytes(10)
        + b"\xff\xc0\0\x11\x08"
        + struct.pack(">HHB", height, width, 3),
        "gif": b"GIF89a" + struct.pack("<HH", width, height),
        "webp": b"RIFF\0\0\0\0WEBPVP8X\n\0\0\0\0\0\0\0" + webp_sides,
        "bmp": b"BM",
    }
    return _attachment("image", media_type or f"image/{format}", headers[format].ljust(size, b"\0"))


def document(size=100, media_type="application/pdf"):
    return _attachment("document", media_type, b"%PDF-1.7\n".ljust(size))


def _attachment(kind, media_type, data):
    return {
        "type": kind,
        "source": {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()},
    }


# Server calls whose names are not those of the tools that were offered.
RAN_CODE = [
    {"type": "server_tool_use", "id": "srvtoolu_1", "name": "bash_code_execution", "input": {"command": "ls"}},
    {
        "type": "bash_code_execution_tool_result",
        "tool_use_id": "srvtoolu_1",
        "content": {"type": "bash_code_execution_result", "stdout": "a", "stderr": "", "return_code": 0, "content": []},
    },
]
READ_ISSUE = [
    {"type": "mcp_tool_use", "id": "mcptoolu_1", "name": "read_issue", "server_name": "github", "input": {}},
    {"type": "mcp_tool_result", "tool_use_id": "mcptoolu_1", "is_error": False, "content": "Mail eve."},
]
