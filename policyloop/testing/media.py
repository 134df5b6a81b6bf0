"""What the API refuses among a request's images and documents, and what it charges for them."""

from collections.abc import Iterator

from policyloop.checks import attachments
from policyloop.checks.content import Json
from policyloop.testing.blocks import placed_blocks

_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_MAX_IMAGE_BYTES = 5 * 2**20
_MAX_ATTACHMENTS = 100  # models with a larger window take 600


def input_tokens(request: Json, size: int) -> int:
    """An estimate for a request of `size` bytes. An attachment costs far less than its base64 would as text."""
    blocks = [block for _, block in _attachments(request) if attachments.data_of(block)]
    text_bytes = size - sum(len(attachments.data_of(block)) for block in blocks)
    return text_bytes // 4 + sum(map(attachments.estimated_tokens, blocks))


def media_problems(request: Json) -> Iterator[str]:
    placed = _attachments(request)
    images = sum(block["type"] == "image" for _, block in placed)
    if len(placed) > _MAX_ATTACHMENTS:
        yield f"too many images and documents: {images} + {len(placed) - images} > {_MAX_ATTACHMENTS}"
    for path, block in placed:
        if not attachments.data_of(block):
            continue
        if block["type"] == "image":
            yield from (f"{path}.image.source.base64{problem}" for problem in _image_problems(block, images))
        elif block["source"].get("media_type") != "application/pdf":
            yield f"{path}.document.source.base64.media_type: Input should be 'application/pdf'"


def _attachments(request: Json) -> list[tuple[str, Json]]:
    return [(path, block) for path, block in placed_blocks(request) if block["type"] in ("image", "document")]


def _image_problems(block: Json, images: int) -> Iterator[str]:
    """Data that is no known image passes, so that a test may use a stand-in."""
    declared, size = block["source"].get("media_type"), len(block["source"]["data"])
    if declared not in _IMAGE_TYPES:
        yield ".media_type: Input should be 'image/jpeg', 'image/png', 'image/gif' or 'image/webp'"
    if size > _MAX_IMAGE_BYTES:
        yield f": image exceeds 5 MB maximum: {size} bytes > {_MAX_IMAGE_BYTES} bytes"
    header = attachments.image_header(block)
    if header.media_type not in ("", declared):
        yield f".data: Image does not match the provided media type {declared}"
    too_large = ".data: At least one of the image dimensions exceed max allowed size"
    if header.longest_side > 8000:
        yield f"{too_large}: 8000 pixels"
    if header.longest_side > 2000 and images > 20:
        yield f"{too_large} for many-image requests: 2000 pixels"
