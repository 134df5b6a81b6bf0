"""Reads a history in OpenAI's chat format, by putting it into that of the Messages API."""

import json
import re
from contextlib import suppress
from typing import Any

from policyloop.checks.content import Json, text_block, text_of
from policyloop.tooling.replay.readers import history
from policyloop.tooling.replay.readers.hints import Hints
from policyloop.tooling.replay.recording import Recording

_ERROR = re.compile(r"\s*error\b\s*[:(]", re.IGNORECASE)  # the format has no flag for a call that failed


def read(record: Any, hints: Hints) -> Recording | None:
    given = record if isinstance(record, dict) else {"messages": record}
    messages = given.get("messages")
    if not isinstance(messages, list) or not any(map(_is_openai, messages)):
        return None
    converted = []
    for index, message in enumerate(messages):
        try:
            converted.append(_message(message))
        except (LookupError, TypeError, AttributeError) as error:
            why = f"has no {error}" if isinstance(error, KeyError) else "has a part of the wrong type"
            raise ValueError(f"messages[{index}] is in OpenAI's format, but {why}") from None
    tools = [_tool(each) for each in given.get("tools") or given.get("functions") or () if isinstance(each, dict)]
    return history.read({**given, "messages": converted, "tools": tools}, hints)


def _is_openai(message: Any) -> bool:
    if not isinstance(message, dict):
        return False
    has_calls = bool(message.get("tool_calls") or message.get("function_call"))
    return has_calls or message.get("role") in ("tool", "function", "developer")


def _message(message: Json) -> Json:
    role, blocks = message["role"], _blocks(message.get("content"))
    if role in ("tool", "function"):
        call_id = message["tool_call_id" if role == "tool" else "name"]
        text = text_of(blocks)
        result = {"type": "tool_result", "tool_use_id": call_id, "content": text, "is_error": bool(_ERROR.match(text))}
        return {"role": "user", "content": [result]}
    blocks += [_use(call["id"], call.get("function") or call["custom"]) for call in message.get("tool_calls") or ()]
    if message.get("function_call"):  # the older form, which has no ids
        blocks.append(_use(message["function_call"]["name"], message["function_call"]))
    return {"role": "system" if role == "developer" else role, "content": blocks}


def _blocks(content: Any) -> list[Json]:
    if not isinstance(content, list):
        text = content if isinstance(content, str | None) else json.dumps(content, ensure_ascii=False)
        return [text_block(text)] if text else []
    return [text_block(part.get("text") or part.get("refusal") or f"[{part['type']}]") for part in content]


def _use(call_id: str, function: Json) -> Json:
    """Arguments that are not JSON stay text, so the call is invalid."""
    input = {"input": function["input"]} if "input" in function else function.get("arguments") or {}
    if isinstance(input, str):
        with suppress(ValueError, RecursionError):
            input = json.loads(input)
    return {"type": "tool_use", "id": call_id, "name": function["name"], "input": input}


def _tool(definition: Json) -> Json:
    function = definition.get("function") or definition.get("custom") or definition
    return {"name": function.get("name", ""), "input_schema": function.get("parameters")}
