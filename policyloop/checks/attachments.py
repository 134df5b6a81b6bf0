"""Reads image and document blocks."""

import base64
import io
from typing import NamedTuple

from policyloop.checks.content import Json

# By a signature and its offset. The API takes no other format.
_IMAGE_TYPES = {
    "image/png": (b"\x89PNG\r\n\x1a\n", 0),
    "image/jpeg": (b"\xff\xd8\xff", 0),
    "image/gif": (b"GIF8", 0),
    "image/webp": (b"WEBP", 8),
}
_HEADER_CHARS = 2**19  # a JPEG's size comes after its metadata, which can hold a thumbnail
_IMAGE_TOKENS = 1600
_PDF_CHARS_PER_TOKEN = 40


class ImageHeader(NamedTuple):
    media_type: str = ""
    longest_side: int = 0


def data_of(block: Json) -> str:
    """An attachment's base64, or "" if it has another kind of source."""
    source = block.get("source")
    return str(source.get("data") or "") if isinstance(source, dict) and source.get("type") == "base64" else ""


def image_header(block: Json) -> ImageHeader:
    """What an image's own bytes say, as far as they can be read."""
    import imagesize  # slow to load, and most runs have no image

    try:
        head = base64.b64decode(data_of(block)[:_HEADER_CHARS])
    except ValueError:
        return ImageHeader()
    for media_type, (signature, offset) in _IMAGE_TYPES.items():
        if head.startswith(signature, offset):
            return ImageHeader(media_type, max(0, *imagesize.get(io.BytesIO(head))))
    return ImageHeader()


def estimated_tokens(block: Json) -> int:
    """For an image or a PDF. An image is scaled down, and a PDF is charged by its pages, which we do not count."""
    return _IMAGE_TOKENS + (len(data_of(block)) // _PDF_CHARS_PER_TOKEN if block["type"] == "document" else 0)
