"""Translates pydantic-ai's messages, and changes a result to what the policy has made of it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import messages as parts

from policyloop.checks.content import Content, Json, blocks_of, readable
from policyloop.integrations.frameworks import messages as neutral
from policyloop.integrations.frameworks.marks import KEY, VERSION
from policyloop.integrations.frameworks.messages import Item, Reply, Result, Said, Use
from policyloop.integrations.frameworks.run import Edit
from policyloop.integrations.frameworks.values import like
from policyloop.loop.values import result_content
from policyloop.session import PendingCall, events

SPEAKS = "speaks"  # in a mark: the tool added a part that looks like a user's prompt

_STATUSES: dict[str, events.ToldStatus] = {
    "success": "ok",
    "denied": "declined",
    "interrupted": "unknown",
    "skipped": "not_run",
}


def items_of(messages: Sequence[parts.ModelMessage], wants: Callable[[str], object] | None = None) -> list[Item]:
    """With `wants`, only the results of the calls that it names."""
    items: list[Item] = []
    for message in messages:
        if isinstance(message, parts.ModelResponse):
            items.append(reply_of(message))
        else:
            items += _request_items(message, wants)
    return items


def _request_items(request: parts.ModelRequest, wants: Callable[[str], object] | None) -> list[Item]:
    items: list[Item] = []
    spoken = 0  # the parts still to come that belong to results
    for part in request.parts:
        if isinstance(part, parts.ToolReturnPart):
            mark = _mark_on(request, part)
            spoken += isinstance(mark, dict) and SPEAKS in mark
            if wants is None or wants(part.tool_call_id):
                content = result_content(_content(part))
                items.append(Result(part.tool_call_id, content, _STATUSES.get(part.outcome, "failed"), mark))
        elif isinstance(part, parts.UserPromptPart) and spoken:
            spoken -= 1
        elif isinstance(part, parts.UserPromptPart):
            items.append(Said(_blocks(part.content)))
        elif isinstance(part, parts.RetryFeedbackPart):
            items.append(Said(part.model_response(), is_users=False))
    return items


def reply_of(response: parts.ModelResponse) -> Reply:
    content: list[Json] = []
    server: list[Use | Result] = []
    for part in response.parts:
        if isinstance(part, parts.TextPart):
            content += _blocks(part.content)
        elif isinstance(part, parts.ToolCallPart):
            content.append(use_of(part).block())
        elif isinstance(part, parts.NativeToolCallPart):
            server.append(use_of(part)._replace(offered_as=part.tool_name.partition(":")[0]))  # "mcp_server:NAME"
        elif isinstance(part, parts.NativeToolReturnPart):
            text = part.model_response_str(wrap_if_error=False)
            server.append(Result(part.tool_call_id, text, "failed" if _is_server_error(part) else "ok"))
    usage, reason = response.usage, response.finish_reason
    if response.provider_name == "anthropic" and "finish_reason" not in (response.provider_details or {}):
        reason = "length"  # a stream that broke off, which the framework takes for whole
    counts = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
    return Reply(content, response.model_name, reason, neutral.usage(*counts, usage.details), server)


def _is_server_error(part: parts.NativeToolReturnPart) -> bool:
    kind = part.content.get("type") if isinstance(part.content, dict) else ""
    return part.outcome != "success" or str(kind).endswith("_error")


def use_of(part: parts.BaseToolCallPart[Any]) -> Use:
    return Use(part.tool_call_id, part.tool_name, part.args_as_dict())


def news_in(messages: Sequence[parts.ModelMessage]) -> list[parts.ModelRequest]:
    """The requests since the last reply."""
    news: list[parts.ModelRequest] = []
    for message in reversed(messages):
        if not isinstance(message, parts.ModelRequest):
            break
        news.insert(0, message)
    return news


def last_reply(messages: Sequence[parts.ModelMessage]) -> parts.ModelResponse | None:
    return next((each for each in reversed(messages) if isinstance(each, parts.ModelResponse)), None)


def keep_question(messages: Sequence[parts.ModelMessage], question: PendingCall) -> None:
    """On the reply, since a call that waits has no result to mark."""
    reply = last_reply(messages)
    if reply and kept_question(messages, question.id)[1] != question.digest:
        metadata = reply.metadata or {}
        mark: Json = {"version": VERSION}
        for name in ("expires_at", "digest"):
            mark[name] = {**metadata.get(KEY, {}).get(name, {}), question.id: getattr(question, name)}
        reply.metadata = {**metadata, KEY: mark}


def kept_question(messages: Sequence[parts.ModelMessage], call_id: str) -> tuple[float | None, str]:
    """When it expires, and its digest."""
    reply = last_reply(messages)
    mark = (reply.metadata or {}).get(KEY, {}) if reply else {}
    return mark.get("expires_at", {}).get(call_id), mark.get("digest", {}).get(call_id, "")


def system_of(messages: Sequence[parts.ModelMessage]) -> str | None:
    prompts = [part.content for part in messages[0].parts if isinstance(part, parts.SystemPromptPart)]
    return "\n\n".join(filter(None, [*prompts, getattr(messages[-1], "instructions", None)])) or None


def _blocks(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [neutral.text(content)] if content.strip() else []
    if isinstance(content, list | tuple):
        return [block for item in content for block in _blocks(item)]
    if isinstance(content, parts.BinaryContent) and (content.is_image or content.media_type == "application/pdf"):
        return [neutral.file(content.media_type, data=content.base64)]
    if isinstance(content, parts.ImageUrl):
        return [neutral.file("image", url=content.url)]
    if parts.is_multi_modal_content(content):
        return [neutral.text(f"(the file {content.identifier})")]
    return _blocks(getattr(content, "content", ""))


def _content(part: parts.ToolReturnPart, beside: Any = None) -> Content:
    text, files = part.model_response_str(wrap_if_error=False), part.files
    return _blocks([text, *files, beside or ""]) if files or beside else text


def shown(value: Any) -> Content:
    """All that the model gets to see of what a tool returned."""
    if isinstance(value, str):
        return result_content(value)
    if isinstance(value, parts.ToolReturn):
        return result_content(_content(parts.ToolReturnPart("", value.return_value), value.content))
    return result_content(_content(parts.ToolReturnPart("", value)))


def with_content(value: Any, content: Content) -> Any:
    """What a tool returned, as the policy has changed it. Its files stay, unless only text is left."""
    if isinstance(value, parts.ToolReturn):
        beside = () if isinstance(value.content, str) else value.content or ()
        files = [item for item in beside if parts.is_multi_modal_content(item) and not isinstance(content, str)]
        return replace(value, return_value=with_content(value.return_value, content), content=files or None)
    text = like(value, "\n".join(filter(None, map(readable, blocks_of(content)))))
    files = [] if isinstance(content, str) else parts.ToolReturnPart("", value).files
    return [text, *files] if files else text


def edit(request: parts.ModelRequest, part: parts.ToolReturnPart, change: Edit) -> None:
    if change.content is not None:
        part.content = with_content(part.content, change.content)
    if change.is_error and part.outcome == "success":
        part.outcome = "failed"
    if change.note:
        text = f"{part.model_response_str(wrap_if_error=False)}\n\n{change.note}"
        part.content = [text, *part.files] if part.files else text
    if change.mark:
        set_mark(request, part, change.mark)


def set_mark(request: parts.ModelRequest, part: parts.ToolReturnPart, mark: Json) -> None:
    """It goes on the request where the tool's own metadata has no room for it."""
    if part.tool_kind is None and (part.metadata is None or type(part.metadata) is dict):
        part.metadata = {**(part.metadata or {}), KEY: mark}
    else:
        metadata = request.metadata or {}
        request.metadata = {**metadata, KEY: {**metadata.get(KEY, {}), part.tool_call_id: mark}}


def is_marked(part: parts.ToolReturnPart) -> bool:
    return isinstance(part.metadata, dict) and KEY in part.metadata


def _mark_on(request: parts.ModelRequest, part: parts.ToolReturnPart) -> Any:
    if is_marked(part):
        return part.metadata[KEY]
    return (request.metadata or {}).get(KEY, {}).get(part.tool_call_id)
