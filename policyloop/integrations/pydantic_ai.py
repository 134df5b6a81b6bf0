"""A policy as a pydantic-ai capability: `Agent(..., capabilities=[PolicyCapability(engine)])`."""

import json
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from itertools import takewhile
from typing import Any, Self

from pydantic import ValidationError
from pydantic_core import to_json

from policyloop.checks.content import Json, text_of
from policyloop.checks.fault import ToolError
from policyloop.core.decision import PendingCall
from policyloop.engine import Engine
from policyloop.integrations import wire
from policyloop.integrations.adapter import Adapter, ContextMaker
from policyloop.integrations.hosted import Hosted
from policyloop.loop.events import Listener
from policyloop.loop.outcome import RunFailed
from policyloop.loop.plain import result_content
from policyloop.loop.prices import provider_of
from policyloop.loop.runtime import AsyncRuntime
from policyloop.loop.session import Host
from policyloop.loop.tools import Tool

try:
    from pydantic_ai import AgentRunResult, DeferredToolRequests, RunContext, ToolDefinition, exceptions
    from pydantic_ai import messages as parts
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.toolsets import ToolsetTool
except ImportError as error:
    raise ImportError("this needs pydantic-ai: pip install 'policyloop[pydantic-ai]'") from error

_FEEDBACK = (exceptions.ModelRetry, exceptions.ToolFailed)
_BEHIND = {"rule": "engine.order", "reason": "It comes after a call that needs approval."}


class PolicyCapability(AbstractCapability[Any]):
    """The `Outcome` is `result.metadata["outcome"]`. A run that is stopped with no answer raises `RunFailed`.

    The policy's context is read from the run's `deps`, unless `context` is given to make it from them.
    """

    def __init__(
        self, engine: Engine, *, context: ContextMaker | None = None, on_event: Listener | None = None
    ) -> None:
        self._adapter = Adapter(engine, "pydantic-ai", context, on_event)
        self._run: Hosted | None = None
        self._invalid: dict[str, Exception] = {}

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        own = copy(self)
        own._run, own._invalid = None, {}
        return own

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        try:
            result: AgentRunResult[Any] = await handler()
            if self._run:
                paused = isinstance(result.output, DeferredToolRequests)
                outcome = await self._run.end(_news(self._run, result.all_messages()), paused=paused)
                if outcome.status == "tripped":
                    raise RunFailed(outcome)
                result._state.metadata = {**(result.metadata or {}), "outcome": outcome}  # it has no setter
            return result
        except BaseException as error:
            if self._run:
                await self._run.abandon(error)
            raise

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        messages, parameters = request_context.messages, request_context.model_request_parameters
        run = self._opened(ctx, in_turn=False)
        run.offer(self._tools(ctx))
        settings = request_context.model_settings or {}
        run.request.update(max_tokens=settings.get("max_tokens", 4096), system=_system(messages))
        results = {part.tool_call_id: part for part in messages[-1].parts if isinstance(part, parts.ToolReturnPart)}
        for part in results.values():
            if part.retry and part.retry.cause == "unknown_tool" and (call := run.unsettled(part.tool_call_id)):
                use = wire.use(part.tool_call_id, part.tool_name, call.given)  # no tool hook has heard of it
                part.content = (await run.call(use, _withdrawn, lambda *_: None)).result()["content"]
                if ctx.tool_manager and ctx.tool_manager.ctx:  # the policy says how often is too often
                    ctx.tool_manager.ctx.retries.pop(part.tool_name, None)
        call_id, addition = await run.before_request(_news(run, messages))
        if addition and call_id in results:
            part = results[call_id]
            part.content = _with_text(part, f"{part.model_response_str(wrap_if_error=False)}\n\n{addition}")
        if outcome := run.record.outcome:
            if outcome.text is None or parameters.output_mode != "text":
                raise RunFailed(outcome)
            raise exceptions.SkipModelRequest(parts.ModelResponse([parts.TextPart(outcome.text)]))
        if run.wants_summary:
            request_context.model_settings = {**settings, "tool_choice": "none"}
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: parts.ModelResponse
    ) -> parts.ModelResponse:
        run, reply = self._opened(ctx, in_turn=False), _reply(response)
        if run.wants_summary and (calls := response.tool_calls):
            outputs = {tool.name for tool in request_context.model_request_parameters.output_tools}
            if all(call.tool_name in outputs for call in calls):  # an agent with an output type summarizes in it
                reply |= {"content": [wire.text(json.dumps(calls[0].args_as_dict()))], "stop_reason": "end_turn"}
        await run.replied(reply)
        return response

    async def wrap_tool_validate(
        self, ctx: RunContext[Any], *, call: parts.ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        """A bad input goes on to the policy, and not to the framework's count of retries."""
        if tool_def.kind != "function":
            return await handler(args)
        use = _call(call)
        given = self._opened(ctx, in_turn=True).read(use).given
        try:
            return await handler(args if given == use["input"] else given)
        except (ValidationError, *_FEEDBACK) as error:
            self._invalid[call.tool_call_id] = error
            return {}

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: parts.ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        run, invalid = self._opened(ctx, in_turn=True), self._invalid.pop(call.tool_call_id, None)
        returned: list[tuple[Any, Any]] = []

        async def job(input: Json) -> Any:
            value = await _unwrapped(handler, args, invalid)
            returned.append((value, content := result_content(_shown(value))))
            return content

        def permit(question: PendingCall | None, is_behind: bool) -> bool | None:
            if ctx.tool_call_approved:
                return True
            if question or (is_behind and run.questions):
                asked = {"rule": question.rule, "reason": question.reason} if question else dict(_BEHIND)
                raise exceptions.ApprovalRequired(asked)
            return None

        result = (await run.call(_call(call), job, permit)).result()
        if result.get("is_error"):
            raise exceptions.ToolFailed(result["content"])
        value, content = returned[-1]
        if result["content"] == content:
            return value
        capped = _with_text(_part(value), text_of(result["content"]))
        return replace(value, return_value=capped) if isinstance(value, parts.ToolReturn) else capped

    def _opened(self, ctx: RunContext[Any], *, in_turn: bool) -> Hosted:
        if self._run is None:
            provider = provider_of(getattr(ctx.model, "client", ctx.model))
            host = Host(self._tools(ctx), {"model": ctx.model.model_name}, provider=provider)
            runtime = AsyncRuntime(self._adapter.engine.shared.clock)
            self._run = self._adapter.open(runtime, host, ctx.deps, _history(ctx.messages), in_turn=in_turn)
        return self._run

    def _tools(self, ctx: RunContext[Any]) -> list[Tool]:
        offered = ctx.tool_manager.tools if ctx.tool_manager else None
        return [self._tool(each) for each in (offered or {}).values()]

    def _tool(self, offered: ToolsetTool[Any]) -> Tool:
        # As text, since a `prepare` function may change a schema in place.
        text = to_json([offered.tool_def.description, offered.tool_def.parameters_json_schema])
        return self._adapter.tool(offered.tool_def.name, text, json.loads, _function_holder(offered))


def _function_holder(offered: object) -> object:
    """The object that has a tool's function, beneath any toolsets that combine others. None if there is no function."""
    while hasattr(offered, "source_tool"):
        offered = offered.source_tool
    return getattr(getattr(offered, "call_func", None), "__self__", None)


async def _unwrapped(handler: Any, args: Any, failure: BaseException | None) -> Any:
    """The tool's value or its own exception, which the framework has by now wrapped, or counted as one too many."""
    try:
        if failure is None:
            return await handler(dict(args))
    except (exceptions.ToolRetryError, exceptions.ToolFailedError, exceptions.UnexpectedModelBehavior) as error:
        failure = error.__cause__ if isinstance(error.__cause__, _FEEDBACK) else error
    raise failure


def _withdrawn(input: Json) -> None:
    raise ToolError("The call was not run, because the tool is not on offer now.", kind="unknown_tool")


def _part(value: Any) -> parts.ToolReturnPart:
    return parts.ToolReturnPart("", value.return_value if isinstance(value, parts.ToolReturn) else value)


def _shown(value: Any) -> Any:
    """All that the model gets to see of what a tool returned."""
    if isinstance(value, str):
        return value
    beside = (value.content or ()) if isinstance(value, parts.ToolReturn) else ()
    return _content(_part(value), [item for item in beside if parts.is_multi_modal_content(item)])


def _with_text(part: parts.ToolReturnPart, text: str) -> Any:
    return [text, *part.files] if part.files else text


def _call(part: parts.ToolCallPart) -> Json:
    return wire.use(part.tool_call_id, part.tool_name, part.args_as_dict())


def _block(item: Any) -> Json | None:
    if isinstance(item, str):
        return wire.text(item) if item.strip() else None
    if isinstance(item, parts.BinaryContent) and (item.is_image or item.media_type == "application/pdf"):
        return wire.file(item.media_type, data=item.base64)
    if isinstance(item, parts.ImageUrl):
        return wire.file("image", url=item.url)
    if parts.is_multi_modal_content(item):
        return wire.text(f"(the file {item.identifier})")
    return _block(getattr(item, "content", ""))


def _content(part: parts.ToolReturnPart, shown: Sequence[Any] = ()) -> Any:
    text, files = part.model_response_str(wrap_if_error=False), [*part.files, *shown]
    return list(filter(None, map(_block, [text, *files]))) if files else text


def _reply(response: parts.ModelResponse) -> Json:
    """Thinking is left out: it is signed for the exact request, which a letter cannot make again."""
    blocks = (
        _call(part) if isinstance(part, parts.ToolCallPart) else _block(part.content)
        for part in response.parts
        if isinstance(part, parts.ToolCallPart | parts.TextPart)
    )
    usage, reason = response.usage, response.finish_reason
    if response.provider_name == "anthropic" and "finish_reason" not in (response.provider_details or {}):
        reason = "length"  # a stream that broke off, which the framework takes for whole
    counts = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
    return wire.reply(list(filter(None, blocks)), response.model_name, reason, wire.usage(*counts, usage.details))


def _request(request: Iterable[parts.ModelRequestPart]) -> Json:
    results: list[Json] = []
    said: list[Any] = []
    for part in request:
        if isinstance(part, parts.ToolReturnPart) and part.outcome != "interrupted":  # which the run closes itself
            results.append(wire.result(part.tool_call_id, _content(part), is_error=part.outcome != "success"))
        elif isinstance(part, parts.UserPromptPart):
            said += [part.content] if isinstance(part.content, str) else part.content
        elif isinstance(part, parts.RetryFeedbackPart):
            said.append(part.model_response())
    return {"role": "user", "content": [*results, *filter(None, map(_block, said))]}


def _history(messages: Sequence[parts.ModelMessage]) -> list[Json]:
    converted = (_reply(each) if isinstance(each, parts.ModelResponse) else _request(each.parts) for each in messages)
    return [message for message in converted if message["content"]]


def _news(run: Hosted, messages: Sequence[parts.ModelMessage]) -> list[Json]:
    """What has come since the last reply, less the results that the run gave itself."""
    news: list[Any] = []
    for message in takewhile(lambda each: isinstance(each, parts.ModelRequest), reversed(messages)):
        news[:0] = [part for part in message.parts if not run.is_settled(getattr(part, "tool_call_id", ""))]
    return [_request(news)] if news else []


def _system(messages: Sequence[parts.ModelMessage]) -> str | None:
    prompts = [part.content for part in messages[0].parts if isinstance(part, parts.SystemPromptPart)]
    return "\n\n".join(filter(None, [*prompts, getattr(messages[-1], "instructions", None)])) or None
