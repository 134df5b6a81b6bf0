"""The hooks by which pydantic-ai's agent drives a run."""

import json
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, Self

from pydantic import ValidationError
from pydantic_ai import (
    AgentRunResult,
    CallToolsNode,
    DeferredToolRequests,
    ModelRequestNode,
    RunContext,
    ToolDefinition,
    exceptions,
)
from pydantic_ai import messages as parts
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, Instrumentation
from pydantic_ai.models import ModelRequestContext, ModelRequestParameters
from pydantic_ai.output import PendingModelResponse
from pydantic_ai.toolsets import ToolsetTool
from pydantic_core import to_json
from pydantic_graph import End

from policyloop.checks.content import Content, Json, text_of
from policyloop.checks.fault import ToolError
from policyloop.checks.fingerprint import digest
from policyloop.engine import Engine
from policyloop.integrations.frameworks import messages as neutral
from policyloop.integrations.frameworks.attachment import Attachment, ContextMaker, Thread
from policyloop.integrations.frameworks.history import History
from policyloop.integrations.frameworks.run import Answer, Edit, FrameworkRun
from policyloop.integrations.frameworks.values import redacted
from policyloop.integrations.pydantic_ai import messages as translate
from policyloop.loop.events import Listener
from policyloop.loop.outcome import Outcome, RunFailed
from policyloop.loop.prices import provider_of
from policyloop.loop.runner import Host
from policyloop.loop.runtime import AsyncRuntime
from policyloop.loop.tools import Tool, allows_server_tool
from policyloop.loop.values import value_text
from policyloop.policy import Policy
from policyloop.session import WITHHELD, Call, PendingCall

_FEEDBACK = (exceptions.ModelRetry, exceptions.ToolFailed)
_PAUSES = (DeferredToolRequests, PendingModelResponse)
_NOT_OFFERED = ("unknown_tool", "unavailable_tool")
_BEHIND = {"rule": "engine.order", "reason": "It comes after a call that needs approval."}


class _Validation(NamedTuple):
    """The framework validates a call before the policy may rewrite it."""

    input: Any
    validate: Any
    error: Exception | None = None


class PolicyCapability(AbstractCapability[Any]):
    """The `Outcome` is `result.metadata["outcome"]`. A run that is stopped with no answer raises `RunFailed`.

    The policy's context is read from the run's `deps`, unless `context` is given to make it from them.
    """

    def __init__(
        self, engine: Engine, *, context: ContextMaker | None = None, on_event: Listener | None = None
    ) -> None:
        self._attachment = Attachment(engine, "pydantic-ai", context, on_event)
        self._reset()

    def _reset(self) -> None:
        self._run: FrameworkRun | None = None
        self._messages: Sequence[parts.ModelMessage] = ()  # the framework's own list
        self._validations: dict[str, _Validation] = {}
        self._marks: dict[str, Json] = {}  # for results that the framework has yet to make a part of

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        """Only tracing is further out, so that it sees a result as the policy has left it."""
        return CapabilityOrdering(position="outermost", wrapped_by=[Instrumentation])

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        own = copy(self)
        own._reset()
        return own

    # The run and its end.

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        try:
            result: AgentRunResult[Any] = await handler()
            if self._run:
                outcome = await self._end(self._run, result)
                result._state.metadata = {**(result.metadata or {}), "outcome": outcome}  # it has no setter
            return result
        except BaseException as error:
            if self._run:
                self._edit(self._messages, {})
                await self._run.abandon(error)
            raise

    async def _end(self, run: FrameworkRun, result: AgentRunResult[Any]) -> Outcome:
        messages, is_paused = result.all_messages(), isinstance(result.output, _PAUSES)
        if is_paused:
            run.adopt(self._news(run, messages))
        elif not run.session.is_over:  # the answer was streamed, so it is too late to send it back
            run.answered(self._news(run, messages), _other_answer(result.response, result.output))
        self._edit(messages, run.take_edits() if is_paused else {})
        outcome = await run.end(is_paused=is_paused)
        if outcome.status == "tripped":
            raise RunFailed(outcome)
        return outcome

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        """An answer is sent back from here, since `ModelRetry` would use up the agent's own retries."""
        run = self._run
        if run is None or not isinstance(result, End) or not isinstance(node, CallToolsNode):
            return result
        if run.session.is_over or ctx.pending_messages or isinstance(result.data.output, _PAUSES):
            return result
        hint = run.answered(self._news(run, ctx.messages), _other_answer(node.model_response, result.data.output))
        run.take_edits()  # they are about the output tool
        if not hint:
            return result
        feedback = parts.RetryFeedbackPart(hint, retry=parts.RetryInfo(cause="model_retry"))
        return ModelRequestNode(parts.ModelRequest([feedback]))

    # Requests.

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self._run and self._run.is_completed:  # something further out has sent the model back to work
            await self._run.end()
            self._run = None
        messages, settings = request_context.messages, request_context.model_settings or {}
        run = await self._opened(ctx, in_turn=False)
        run.offer(self._tools(ctx))
        run.configure(settings.get("max_tokens", 4096), translate.system_of(messages))
        parameters = _allowed(run.session.policy, request_context.model_request_parameters)
        request_context.model_request_parameters = parameters

        for part in messages[-1].parts:
            if isinstance(part, parts.ToolReturnPart) and part.retry and part.retry.cause in _NOT_OFFERED:
                await self._refuse_unknown(ctx, run, part)
        outcome = await run.before_request(self._news(run, messages))
        self._edit(messages, run.take_edits())
        if outcome:
            raise exceptions.SkipModelRequest(parts.ModelResponse([_last_word(outcome, parameters)]))
        if run.correction:
            for part in messages[-1].parts:
                if isinstance(part, parts.RetryFeedbackPart):  # the framework's own, about an empty reply
                    part.content = run.correction
        if run.wants_summary:
            request_context.model_settings = {**settings, "tool_choice": "none"}
        return request_context

    async def _refuse_unknown(self, ctx: RunContext[Any], run: FrameworkRun, part: parts.ToolReturnPart) -> None:
        """No tool hook has heard of this call."""
        call = run.unsettled(part.tool_call_id)
        if call is None:
            return
        progress = run.read(neutral.Use(part.tool_call_id, call.tool, call.written))

        def refuse(input: Json) -> None:  # the framework's words say how to get a tool that is yet to be loaded
            raise ToolError(f"The call was not run. {part.content}", kind="unknown_tool")

        result = await run.call(progress, refuse, lambda *_: Answer(True))  # nobody need approve what cannot run
        part.content = result["content"]
        self._marks[part.tool_call_id] = run.mark(progress)
        if ctx.tool_manager and ctx.tool_manager.ctx:  # the policy says how often is too often
            ctx.tool_manager.ctx.retries.pop(part.tool_name, None)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: parts.ModelResponse
    ) -> parts.ModelResponse:
        run, reply = await self._opened(ctx, in_turn=False), translate.reply_of(response)
        parameters, uses = request_context.model_request_parameters, reply.uses
        outputs = {tool.name for tool in parameters.output_tools}
        if run.wants_summary and uses and all(use["name"] in outputs for use in uses):
            # An agent with an output type summarizes in it.
            reply = reply._replace(content=[neutral.text(json.dumps(uses[0]["input"]))], finish_reason=None)
        if not run.replied(reply):
            return response
        outcome = await run.end()
        if outcome.text and outcome.text == text_of(reply.content, "") and not reply.uses:
            return response
        return replace(response, parts=[_last_word(outcome, parameters)])

    # Calls.

    async def wrap_tool_validate(
        self, ctx: RunContext[Any], *, call: parts.ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        """A bad input goes on to the policy, and not to the framework's count of retries."""
        run, use = await self._opened(ctx, in_turn=True), translate.use_of(call)
        progress = run.read(use)
        if tool_def.kind == "external":
            validated = await handler(args)
            refusal = run.vet(progress)
            if refusal:
                self._marks[use.id] = run.mark(progress)
                raise exceptions.ToolFailed(refusal["content"])
            return validated
        given = progress.call.given
        self._validations[use.id] = _Validation(given, handler)
        try:
            return await handler(args if given == use.input else given)
        except (ValidationError, *_FEEDBACK) as error:
            if tool_def.kind != "function":
                raise
            self._validations[use.id] = _Validation(given, handler, error)
            return {}

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: parts.ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        run, use = await self._opened(ctx, in_turn=True), translate.use_of(call)
        progress, validation = run.read(use), self._validations.pop(use.id, None)
        returned: list[tuple[Any, Content]] = []

        async def job(input: Json) -> Content:
            if validation and input != validation.input:
                value = await _unwrapped(handler, await validation.validate(input), None)
            else:
                value = await _unwrapped(handler, args, validation.error if validation else None)
            returned.append((value, translate.shown(value)))
            return returned[-1][1]

        def permit(question: PendingCall | None, is_behind: bool) -> Answer | None:
            approval = _approval(ctx.messages, use, question, run.session.now()) if ctx.tool_call_approved else None
            if approval:
                return approval
            if question and validation and validation.error and not run.session.policy.tool(use.tool).rewrite_rules:
                return Answer(True)  # nobody need be asked: the attempt can only raise that error
            if question:
                translate.keep_question(ctx.messages, question)
                rewritten = {"input": question.input} if question.input != progress.call.input else {}
                raise exceptions.ApprovalRequired({"rule": question.rule, "reason": question.reason, **rewritten})
            if is_behind and run.session.state.questions:
                raise exceptions.ApprovalRequired(dict(_BEHIND))
            return None

        result = await run.call(progress, job, permit)
        value = result["content"]
        if returned and not result.get("is_error"):
            value = _let_in(run, progress.call, *returned[-1], result["content"])
        if run.is_listed(use.id):
            speaks = isinstance(value, parts.ToolReturn) and value.content
            self._marks[use.id] = run.mark(progress) | ({translate.SPEAKS: True} if speaks else {})
        if result.get("is_error"):
            raise exceptions.ToolFailed(result["content"])
        return value

    # What the hooks share.

    async def _opened(self, ctx: RunContext[Any], *, in_turn: bool) -> FrameworkRun:
        self._messages = ctx.messages
        if self._run is None:
            history = History(translate.items_of(ctx.messages), in_turn=in_turn or _brings_results(ctx))
            provider = provider_of(getattr(ctx.model, "client", ctx.model))
            host = Host((), {"model": ctx.model.model_name}, provider=provider)
            runtime = AsyncRuntime(self._attachment.engine.shared.clock)
            self._run = self._attachment.open(runtime, host, ctx.deps, history, _thread(ctx, history))
            self._run.offer(self._tools(ctx))
        await self._run.begin()
        return self._run

    def _news(self, run: FrameworkRun, messages: Sequence[parts.ModelMessage]) -> list[neutral.Item]:
        """What has come since the last reply, less the results that the run gave itself."""
        self._edit(messages, {})
        return translate.items_of(translate.news_in(messages), run.unsettled)

    def _edit(self, messages: Sequence[parts.ModelMessage], edits: dict[str, Edit]) -> None:
        """Change the latest results in place, and put on them the marks that are due."""
        for request in translate.news_in(messages) if edits or self._marks else ():
            for part in request.parts:
                if isinstance(part, parts.ToolReturnPart):
                    if part.tool_call_id in self._marks:
                        translate.set_mark(request, part, self._marks.pop(part.tool_call_id))
                    if part.tool_call_id in edits:
                        translate.edit(request, part, edits[part.tool_call_id])

    def _tools(self, ctx: RunContext[Any]) -> list[Tool]:
        offered = ctx.tool_manager.tools if ctx.tool_manager else None
        return [self._tool(each) for each in (offered or {}).values()]

    def _tool(self, offered: ToolsetTool[Any]) -> Tool:
        # As text, since a `prepare` function may change a schema in place.
        text = to_json([offered.tool_def.description, offered.tool_def.parameters_json_schema])
        return self._attachment.tool(offered.tool_def.name, text, json.loads, _function_holder(offered))


def _approval(
    messages: Sequence[parts.ModelMessage], use: neutral.Use, question: PendingCall | None, now: float
) -> Answer | None:
    """The framework's yes, unless the call has changed since the person was shown it."""
    expires_at, shown = translate.kept_question(messages, use.id)
    reply = translate.last_reply(messages)
    if question is None or reply is None:
        return Answer(True, expires_at, shown)
    if not shown:  # the framework asked for its own reasons, or the mark was dropped. So it was asked with the reply
        age = max(now - reply.timestamp.timestamp(), 0)
        return Answer(True, question.expires_at - age if question.expires_at else None)
    is_persons_edit = any(part.tool_call_id == use.id and translate.use_of(part) != use for part in reply.tool_calls)
    return Answer(True, expires_at, shown) if shown == question.digest or is_persons_edit else None


def _brings_results(ctx: RunContext[Any]) -> bool:
    """Whether this run was given the results of deferred calls. They are yet to be judged, though a prompt follows."""
    own = [request for request in translate.news_in(ctx.messages) if request.run_id == ctx.run_id]
    results = [part for request in own for part in request.parts if isinstance(part, parts.ToolReturnPart)]
    return any(part.outcome == "success" and not translate.is_marked(part) for part in results)


def _thread(ctx: RunContext[Any], history: History) -> Thread:
    last = translate.last_reply(ctx.messages)
    if history.open_reply and last and not last.conversation_id:  # then each copy of it has been given a new id
        return Thread(digest(history.messages, history.open_reply.content), True)
    return Thread(str(ctx.conversation_id), history.has_replies)


def _allowed(policy: Policy, parameters: ModelRequestParameters) -> ModelRequestParameters:
    functions = [tool for tool in parameters.function_tools if policy.tool(tool.name).allow]
    natives = [tool for tool in parameters.native_tools if allows_server_tool(policy, tool.kind)]
    if len(functions) == len(parameters.function_tools) and len(natives) == len(parameters.native_tools):
        return parameters
    return replace(parameters, function_tools=functions, native_tools=natives)


def _last_word(outcome: Outcome, parameters: ModelRequestParameters) -> parts.TextPart:
    if outcome.text is None or parameters.output_mode != "text":
        raise RunFailed(outcome)
    return parts.TextPart(outcome.text)


def _other_answer(response: parts.ModelResponse, output: Any) -> str | None:
    """The output as JSON, if it did not come as text."""
    if isinstance(output, str) and not response.tool_calls:
        return None
    return output if isinstance(output, str) else value_text(None if isinstance(output, Iterator) else output)


def _let_in(run: FrameworkRun, call: Call, value: Any, shown: Content, content: Content) -> Any:
    """The tool's own value, unless the policy has changed what the model sees of it."""
    if content != shown:
        value = translate.with_content(value, content)
    if isinstance(value, parts.ToolReturn) and value.metadata is not None:
        metadata = None if call.content == WITHHELD else redacted(run.session, call, value.metadata)
        value = replace(value, metadata=metadata)
    return value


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
