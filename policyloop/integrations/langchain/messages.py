"""Translates LangChain's messages, and changes a result to what the policy has made of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.types import Command

from policyloop.checks.content import Content, Json, blocks_of, sendable, text_of, with_note
from policyloop.checks.tool_types import offered_name
from policyloop.integrations.frameworks import messages as neutral
from policyloop.integrations.frameworks.marks import KEY, VERSION
from policyloop.integrations.frameworks.messages import Item, Reply, Result, Said, Use
from policyloop.integrations.frameworks.run import Edit
from policyloop.loop.values import result_content

_CACHE_WRITES = ("cache_creation", "ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens")
_STOP_REASON_KEYS = ("stop_reason", "finish_reason", "stopReason", "done_reason")
_OWN_BLOCKS = {"text", "tool_use", "tool_call", "thinking", "redacted_thinking"}


def items_of(messages: Sequence[BaseMessage]) -> list[Item]:
    items: list[Item] = []
    for message in messages:
        if isinstance(message, AIMessage):
            items.append(reply_of(message))
        elif isinstance(message, ToolMessage):
            mark, content = message.response_metadata.get(KEY), result_content(content_of(message))
            items.append(Result(message.tool_call_id, content, "failed" if message.status == "error" else "ok", mark))
        elif not isinstance(message, SystemMessage):
            items.append(_said(message))
    return items


def _said(message: BaseMessage) -> Said:
    if message.additional_kwargs.get("lc_source") == "summarization":  # it may quote any result, so it is no prompt
        source = {"type": "text", "media_type": "text/plain", "data": message.text}
        return Said([{"type": "document", "source": source}])
    return Said(content_of(message), is_users=KEY not in message.response_metadata)


def feedback(hint: str) -> HumanMessage:
    return HumanMessage(hint, response_metadata={KEY: {"version": VERSION}})


def content_of(message: BaseMessage) -> Content:
    """Text and files."""
    if isinstance(message.content, str):
        return message.content
    blocks: list[Json] = []
    standard: list[Any] = message.content_blocks
    for block in standard:
        if block["type"] in ("text", "text-plain") and block.get("text", "").strip():
            blocks.append(neutral.text(block["text"]))
        elif block["type"] in ("image", "file") and (block.get("url") or block.get("base64")):
            media_type = block.get("mime_type", block["type"])
            blocks.append(neutral.file(media_type, data=block.get("base64", ""), url=block.get("url", "")))
        elif block["type"] == "non_standard":
            blocks.append(block["value"])
    return blocks


def use_of(call: Mapping[str, Any]) -> Use:
    return Use(call["id"], call["name"], call["args"])


def reply_of(message: AIMessage) -> Reply:
    facts = message.response_metadata
    reason = next(filter(None, map(facts.get, _STOP_REASON_KEYS)), None)
    if facts.get("model_provider") == "anthropic" and not reason:
        reason = "max_tokens"  # a stream that broke off, whose half-written call LangChain would complete and run
    usage = facts.get("usage") or {}
    if "input_tokens" not in usage:  # the API's own is kept only if the reply was not streamed
        counts: Any = message.usage_metadata or {}
        cache = counts.get("input_token_details", {})
        read, written = cache.get("cache_read", 0), sum(cache.get(key, 0) for key in _CACHE_WRITES)
        usage = neutral.usage(counts.get("input_tokens", 0), counts.get("output_tokens", 0), read, written, cache)
    content = [*blocks_of(sendable(str(message.text))), *(use_of(call).block() for call in message.tool_calls)]
    return Reply(content, facts.get("model_name"), reason, usage, _server_calls(message), message.id or "")


def _server_calls(message: AIMessage) -> list[Use | Result]:
    # The standard blocks are slow to make, and few replies need them.
    if isinstance(message.content, str) or all(each.get("type") in _OWN_BLOCKS for each in _blocks(message.content)):
        return []
    # LangChain gives some tools a name of its own, and a policy names them as they were offered.
    written = {each.get("id"): each for each in _blocks(message.content)}
    calls: list[Use | Result] = []
    standard: list[Any] = message.content_blocks
    for block in standard:
        if block["type"] == "server_tool_call":
            use = written.get(block["id"], {})
            calls.append(Use(block["id"], use.get("name") or block["name"], block.get("args", {}), offered_name(use)))
        elif block["type"] == "server_tool_result":
            output = text_of(result_content(block.get("output")))
            calls.append(Result(block["tool_call_id"], output, "failed" if block.get("status") == "error" else "ok"))
    return calls


def _blocks(content: Sequence[Any]) -> list[Json]:
    return [neutral.text(each) if isinstance(each, str) else each for each in content]


def news_in(messages: Sequence[BaseMessage]) -> Sequence[BaseMessage]:
    """The messages since the last reply."""
    start = len(messages)
    while start and not isinstance(messages[start - 1], AIMessage):
        start -= 1
    return messages[start:]


def unanswered(messages: Sequence[Any]) -> set[str]:
    news = news_in(messages)
    answered = {each.tool_call_id for each in news if isinstance(each, ToolMessage)}
    return {call["id"] for call in messages[-len(news) - 1].tool_calls} - answered


def closed(messages: Sequence[Any], text_for: Callable[[str], str]) -> list[Any]:
    """With a result for each call that a cancellation left without one, or no model would take the thread again."""
    whole: list[Any] = []
    asked: dict[str, str] = {}
    for message in messages:
        if isinstance(message, ToolMessage):
            asked.pop(message.tool_call_id, None)
        else:
            for id, name in asked.items():
                whole.append(ToolMessage(text_for(name), tool_call_id=id, name=name, status="error"))
            asked = (
                {str(call["id"]): call["name"] for call in message.tool_calls} if isinstance(message, AIMessage) else {}
            )
        whole.append(message)
    return whole


def answer_in(value: Any, call_id: str) -> ToolMessage | None:
    """The call's result, which a tool may have put in a `Command`."""
    if isinstance(value, list):
        return next(filter(None, (answer_in(each, call_id) for each in value)), None)
    if isinstance(value, Command) and isinstance(value.update, dict):
        return answer_in(value.update.get("messages"), call_id)
    return value if isinstance(value, ToolMessage) and value.tool_call_id == call_id else None


def edited(message: ToolMessage, edit: Edit) -> ToolMessage:
    copy = message.model_copy()
    if edit.content is not None:
        copy.content, copy.artifact = as_content(edit.content), None
    if edit.is_error:
        copy.status = "error"
    if edit.note:
        content = copy.content
        copy.content = as_content(with_note(content if isinstance(content, str) else _blocks(content), edit.note))
    if edit.mark:
        set_mark(copy, edit.mark)
    return copy


def as_content(content: Content) -> Any:
    """A file is given as LangChain's standard block, which every provider takes."""
    if isinstance(content, str):
        return content
    blocks = []
    for block in content:
        source = block.get("source") if block["type"] in ("image", "document") else None
        kind = "image" if block["type"] == "image" else "file"
        if source and source["type"] == "base64":
            block = {"type": kind, "base64": source["data"], "mime_type": source["media_type"]}
        elif source and source["type"] == "url":
            block = {"type": kind, "url": source["url"]}
        blocks.append(block)
    return blocks


def set_mark(message: ToolMessage, mark: Json) -> None:
    message.response_metadata = {**message.response_metadata, KEY: mark}
