"""Reads image and document blocks, and puts a note in the place of one that the API would refuse."""

import base64
import io
from collections.abc import Iterator
from typing import NamedTuple

from policyloop.checks.content import MAX_BASE64_CHARS, Json, text_block

KINDS = ("image", "document")
MANY_IMAGES = 20
MAX_SIDE_AMONG_MANY = 2000
_MAX_SIDE = 8000
_MAX_DOCUMENT_CHARS = 28 * 2**20  # of base64, in all. The rest of a request's 32 MB is left for text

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


class Tally(NamedTuple):
    """The attachments in a history, as far as they limit the next one."""

    images: int = 0
    document_chars: int = 0

    def plus(self, content: object) -> "Tally":
        images, document_chars = self
        for block in within(content):
            if block["type"] == "image":
                images += 1
            else:
                document_chars += len(data_of(block))
        return Tally(images, document_chars)


def within(content: object) -> Iterator[Json]:
    """The attachments in a message's content, those in its results included."""
    for block in content if isinstance(content, list) else ():
        if block.get("type") in KINDS:
            yield block
        elif block.get("type") == "tool_result":
            yield from within(block.get("content"))


def admitted(blocks: list[Json], tally: Tally) -> tuple[list[Json], Tally]:
    """A result's blocks as they may join a history, and the tally after them."""
    kept = []
    for block in blocks:
        if block["type"] in KINDS:
            block = relabelled(block)
            if why := problem(block, tally):
                block = left_out(block, why)
            tally = tally.plus([block])
        kept.append(block)
    return kept, tally


def relabelled(block: Json) -> Json:
    """An image under the media type that its bytes have. Tools often call every screenshot a PNG."""
    media_type = image_header(block).media_type if block["type"] == "image" else ""
    return {**block, "source": {**block["source"], "media_type": media_type}} if media_type else block


def problem(block: Json, tally: Tally) -> str:
    """Why the API would refuse an attachment after those in `tally`, or "" if we cannot tell that it would."""
    size = len(data_of(block))
    if not size:
        return "it is empty" if _is_base64(block) else ""
    if size > MAX_BASE64_CHARS[block["type"]]:
        return "it is larger than the API accepts"
    media_type = block["source"].get("media_type")
    if block["type"] == "document":
        if media_type != "application/pdf":
            return f"its type is {media_type}, and the API takes only PDF or plain text"
        if tally.document_chars + size > _MAX_DOCUMENT_CHARS:
            return "with the documents before it, it is larger than the API accepts"
        return ""
    if media_type not in _IMAGE_TYPES:
        return f"its type is {media_type}, and the API takes only JPEG, PNG, GIF and WebP"
    side = image_header(block).longest_side
    if tally.images >= MANY_IMAGES and side > MAX_SIDE_AMONG_MANY:
        return f"a side has {side} pixels, and after {MANY_IMAGES} images the API takes at most {MAX_SIDE_AMONG_MANY}"
    if side > _MAX_SIDE:
        return f"a side has {side} pixels, and the API takes at most {_MAX_SIDE}"
    return ""


def left_out(block: Json, why: str) -> Json:
    return text_block(f"[This {block['type']} was left out: {why}.]")


def data_of(block: Json) -> str:
    """An attachment's base64, or "" if it has another kind of source."""
    return str(block["source"].get("data") or "") if _is_base64(block) else ""


def _is_base64(block: Json) -> bool:
    source = block.get("source")
    return isinstance(source, dict) and source.get("type") == "base64"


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
