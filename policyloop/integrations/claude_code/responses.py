"""The text in a tool's response, and a response with other text. The host ignores one that does not fit the tool."""

import json
from contextlib import suppress
from typing import Any

SHELLS = ("Bash", "PowerShell")
EDITORS = ("Edit", "MultiEdit", "Write", "NotebookEdit")  # their response has the file, which the model is not shown

_FIELDS = {"WebFetch": "result", "Agent": "content", "Task": "content"}
_KINDS = ("type", "status", "mode")


def text_in(tool: str, response: Any) -> str:
    """What rules see as the result: near to what the model gets, and without line numbers."""
    if tool in EDITORS:
        return ""
    if isinstance(response, str | None):
        return response or ""
    if _are_blocks(response):
        return "\n".join(block["text"] for block in response if block["type"] == "text")
    if isinstance(response, dict):
        if tool in SHELLS and "stdout" in response:
            return (
                "" if response.get("isImage") else "\n".join(filter(None, (response["stdout"], response.get("stderr"))))
            )
        if tool == "Read" and isinstance(response.get("file"), dict) and response.get("type") != "notebook":
            return str(response["file"].get("content", ""))
        if tool in ("Grep", "Glob") and "filenames" in response:
            return str(response.get("content") or "\n".join(response["filenames"]))
        if _FIELDS.get(tool) in response:
            return text_in("", response[_FIELDS[tool]])
    return json.dumps(response, ensure_ascii=False)


def with_text(tool: str, response: Any, text: str, *, keeps_media: bool) -> Any:
    if isinstance(response, str | None):
        return text
    if _are_blocks(response):
        media = [block for block in response if block["type"] != "text" and keeps_media]
        return [{"type": "text", "text": text}, *media]
    if isinstance(response, dict):
        if tool in SHELLS and "stdout" in response:
            # The host would show the start of the file in which it has saved a long output.
            rest = {key: value for key, value in response.items() if not key.startswith("persistedOutput")}
            return {**rest, "stdout": text, "stderr": "", "isImage": False}
        if tool == "Read" and isinstance(response.get("file"), dict) and not _is_json(text, response):
            return {"type": "text", "file": _file(response["file"], text)}
        if tool in ("Grep", "Glob") and "filenames" in response:
            return {**response, "content": text} if response.get("content") else {**response, "filenames": [text]}
        if _FIELDS.get(tool) in response:
            return {**response, _FIELDS[tool]: with_text("", response[_FIELDS[tool]], text, keeps_media=keeps_media)}
    return json.loads(text) if _is_json(text, response) else _filled(response, [text])


def _are_blocks(response: Any) -> bool:
    return isinstance(response, list) and all(isinstance(block, dict) and "type" in block for block in response)


def _is_json(text: str, response: Any) -> bool:
    """Whether the text is the response itself, with some values hidden."""
    with suppress(ValueError):
        value = json.loads(text)
        return type(value) is type(response) and (isinstance(value, list) or value.keys() == response.keys())
    return False


def _file(file: dict[str, Any], text: str) -> dict[str, Any]:
    lines = text.count("\n") + 1
    place = {"filePath": "", "startLine": 1, "totalLines": lines}
    return {**{key: file.get(key, default) for key, default in place.items()}, "content": text, "numLines": lines}


def _filled(value: Any, texts: list[str]) -> Any:
    """A value of the same form, whose first string is the one in `texts` and whose others are blank."""
    if isinstance(value, dict):
        return {key: item if key in _KINDS else _filled(item, texts) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, texts) for item in value[:1]]
    if isinstance(value, str):
        return texts.pop() if texts else ""
    return value
