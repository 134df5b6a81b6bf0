"""The hooks by which LangChain's agent drives a run."""

import threading
import uuid
import warnings
from collections import deque
from collections.abc import Coroutine, Mapping, Sequence
from functools import partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest, hook_config
from langchain.agents.middleware.types import ExtendedModelResponse
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.types import Command, TracePolicy, interrupt, omit_payload

from policyloop.checks.content import Json
from policyloop.engine import Engine
from policyloop.integrations.frameworks.attachment import Attachment, ContextMaker, Thread
from policyloop.integrations.frameworks.history import History
from policyloop.integrations.frameworks.marks import KEY
from policyloop.integrations.frameworks.messages import Result
from policyloop.integrations.frameworks.run import Answer, Edit, FrameworkRun
from policyloop.integrations.langchain import messages as translate
from policyloop.integrations.langchain.state import STALE, PolicyState, Slot, checkpointer_of, paused_step
from policyloop.integrations.langchain.tools import Invocation, is_allowed, tool_of
from policyloop.loop.attempts import is_control_flow
from policyloop.loop.events import Listener
from policyloop.loop.journal import Superseded
from policyloop.loop.outcome import Outcome
from policyloop.loop.prices import provider_of
from policyloop.loop.runner import Host
from policyloop.loop.runtime import AsyncRuntime, Runtime, SyncRuntime, drive
from policyloop.loop.values import value_text
from policyloop.session import PendingCall, interrupted
from policyloop.store.answers import Approve, Deny, given


class PolicyMiddleware(AgentMiddleware[PolicyState, Any, Any]):
    """The `Outcome` is `result["outcome"]`.

    The policy's context is read from the invocation's `context=`, unless `context` is given to make it from that.
    """

    state_schema = PolicyState
    trace_policy = TracePolicy(process_inputs=omit_payload, process_outputs=omit_payload)

    def __init__(
        self, engine: Engine, *, context: ContextMaker | None = None, on_event: Listener | None = None
    ) -> None:
        self._attachment = Attachment(engine, "LangChain", context, on_event)
        self._sync, self._async = SyncRuntime(engine.shared.clock), AsyncRuntime(engine.shared.clock)
        # The tasks of cancelled writes, which the graph would run again. Only for those that no store has claimed.
        self._cut_short: deque[str] = deque(maxlen=1000)
        self._lock = threading.Lock()

    def wrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        return drive(self._model(self._sync, request, handler))

    # The async hooks hand back a coroutine. Around an `async def`, LangSmith goes to a thread twice a call, even when
    # tracing is off, and that costs more than the whole policy.
    def awrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Coroutine[Any, Any, Any]:
        return self._model(self._async, request, handler)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Any) -> Any:
        return drive(self._tool(self._sync, request, handler))

    def awrap_tool_call(self, request: ToolCallRequest, handler: Any) -> Coroutine[Any, Any, Any]:
        return self._tool(self._async, request, handler)

    @hook_config(can_jump_to=["model"])
    def after_agent(self, state: PolicyState, runtime: Any) -> Json | None:
        return drive(self._end(self._sync, state, runtime))

    @hook_config(can_jump_to=["model"])
    async def aafter_agent(self, state: PolicyState, runtime: Any) -> Json | None:
        return await self._end(self._async, state, runtime)

    # Requests.

    async def _model(self, runtime: Runtime, request: ModelRequest[Any], handler: Any) -> Any:
        state: Any = request.state
        slot: Slot = state["policy_slot"]
        run = slot.run or self._open_for_request(runtime, request, slot)
        try:
            request = await self._prepared(run, request, slot)
            news = translate.news_in(state["messages"])
            outcome = await run.before_request(translate.items_of(_unheard(run, news)))
            edits = run.take_edits()
            if outcome:
                response = ModelResponse[Any]([AIMessage(_last_word(outcome))])
            else:
                response = await runtime.resolve(handler(_to_send(run, request, edits, has_gaps=slot.has_gaps)))
                response = await self._take(run, response)
            # From here the graph can pause unseen and be resumed, so our journal would be a second copy.
            if slot.has_checkpointer and run.runner.journal.is_open and not run.has_met_unknown:
                await runtime.blocking(run.runner.journal.discard)
        except BaseException as error:
            slot.run = None  # if the node is tried again, the run is opened anew from the messages
            await (run.end(is_paused=True) if _is_pause(error) else run.abandon(error))
            slot.letter = run.runner.outcome.dead_letter if run.runner.outcome else None
            raise
        if not edits:
            return response
        updated = [new for old, new in zip(news, _edited(news, edits), strict=True) if new is not old]
        return ExtendedModelResponse(response, Command(update={"messages": updated}))

    async def _prepared(self, run: FrameworkRun, request: ModelRequest[Any], slot: Slot) -> ModelRequest[Any]:
        """The request, less the tools that the policy does not allow."""
        is_same = slot.offered is not None and list(map(id, slot.offered)) == list(map(id, request.tools))
        if not is_same:
            self._offer(run, request.tools)
        await run.begin()
        system = str(request.system_message.text) if request.system_message else None
        run.configure(getattr(request.model, "max_tokens", None) or 4096, system)
        if not is_same:
            slot.allowed = [tool for tool in request.tools if is_allowed(run.session.policy, tool)]
            slot.offered = list(request.tools)
        return request if len(slot.allowed) == len(request.tools) else request.override(tools=list(slot.allowed))

    async def _take(self, run: FrameworkRun, response: ModelResponse[Any]) -> ModelResponse[Any]:
        message = next(each for each in response.result if isinstance(each, AIMessage))
        message.id = message.id or str(uuid.uuid4())  # as the graph would. The claims on its writes are tied to it
        for call in message.tool_calls:  # an output tool, or one that a later middleware brings
            run.expect(call["name"])
        if not run.replied(translate.reply_of(message)):
            return response
        text = _last_word(await run.end())
        return response if text == message.text and not message.tool_calls else ModelResponse([AIMessage(text)])

    # Calls.

    async def _tool(self, runtime: Runtime, request: ToolCallRequest, handler: Any) -> Any:
        slot: Slot = request.state["policy_slot"]
        run = slot.run or await self._open_in_turn(runtime, request, slot)
        asked, task = request.tool_call, request.runtime.execution_info
        edit = (request.state.get("hitl_edited_tool_calls") or {}).get(asked["id"], {})  # a reviewer's edit is judged
        use, due = translate.use_of({**asked, **edit}), translate.unanswered(request.state["messages"])
        if request.tool:
            self._offer(run, [request.tool])
        else:  # a later middleware may know it
            run.expect(use.tool)
        await run.begin()
        progress = run.read(use)
        if task and task.task_id in self._cut_short:
            run.adopt([Result(use.id, interrupted("write"), "unknown")])

        invocation = Invocation(run.session, progress.call, request, handler)
        job = invocation.aattempt if runtime.is_async else invocation.attempt
        try:
            result = await run.call(progress, job, partial(_permit, use.id, slot.asked), due)
            value = invocation.for_graph(result, run.mark(progress))
            slot.is_leaving |= isinstance(value, Command) and value.graph == Command.PARENT
            return value
        except BaseException as error:
            if not _is_pause(error):
                if task and progress.call.is_unknown and not run.runner.journal.is_open:
                    self._cut_short.append(task.task_id)
                await run.abandon(error)
            raise
        finally:
            if (run.is_waiting or slot.is_leaving) and run.is_last_out(due):  # the graph will not reach after_agent
                await run.end(is_paused=run.is_waiting)

    # The end.

    async def _end(self, runtime: Runtime, state: PolicyState, graph: Any) -> Json | None:
        slot, messages = state["policy_slot"], state["messages"]
        last = messages[-1] if messages else None
        run = slot.run
        if run is None and getattr(last, "usage_metadata", None) and self._attachment.engine.policy.finish_rules:
            run = self._open(runtime, slot, graph, messages, None, in_turn=True)  # it paused after the model's answer
        if run is None:
            return None
        await run.begin()
        news = translate.items_of(_unheard(run, translate.news_in(messages)))
        was_over = run.session.is_over
        hint = "" if was_over else run.answered(news, _other_answer(state))
        if hint:
            return {"jump_to": "model", "messages": [translate.feedback(hint)]}

        slot.run = None
        outcome = await run.end()
        update: Json = {"outcome": outcome}
        is_blank = isinstance(last, AIMessage) and not last.text.strip()
        if not was_over and (outcome.status == "tripped" or (outcome.text and is_blank)):
            update["messages"] = [AIMessage(_last_word(outcome))]
        if outcome.status == "tripped" and state.get("structured_response") is not None:
            update["structured_response"] = None
        return update

    # Opening a run.

    def _open_for_request(self, runtime: Runtime, request: ModelRequest[Any], slot: Slot) -> FrameworkRun:
        messages = request.state["messages"]
        run = self._open(runtime, slot, request.runtime, messages, request.model, in_turn=False)
        if slot.letter:  # an outer middleware is trying again, so nobody else may
            run.runner.journal.superseded = Superseded(slot.letter["id"], slot.letter["first_id"])
        return run

    async def _open_in_turn(self, runtime: Runtime, request: ToolCallRequest, slot: Slot) -> FrameworkRun:
        step = await paused_step(runtime, request)
        with self._lock:
            if slot.run:
                return slot.run
            slot.asked = step.asked
            messages = [*request.state["messages"], *step.results]
            return self._open(runtime, slot, request.runtime, messages, None, request.runtime.tools, in_turn=True)

    def _open(
        self,
        runtime: Runtime,
        slot: Slot,
        graph: Any,
        messages: Sequence[BaseMessage],
        model: Any,
        tools: Sequence[Any] = (),
        *,
        in_turn: bool,
    ) -> FrameworkRun:
        history = History(translate.items_of(messages), in_turn=in_turn)
        name = getattr(model, "model", None) or getattr(model, "model_id", None) or getattr(model, "model_name", "")
        if not name and history.open_reply:
            name = history.open_reply.model or ""
        config = get_config()
        slot.has_checkpointer = bool(checkpointer_of(config))
        slot.has_gaps = len(translate.closed(messages, str)) > len(messages)
        thread = Thread(str(config["configurable"].get("thread_id")), True) if slot.has_checkpointer else None
        host = Host((), {"model": str(name)}, provider=provider_of(model))
        run = self._attachment.open(runtime, host, graph.context, history, thread)
        self._offer(run, tools)
        slot.hold(run)
        return run

    def _offer(self, run: FrameworkRun, tools: Sequence[Any]) -> None:
        run.offer([tool_of(self._attachment, tool) for tool in tools if not isinstance(tool, dict)])


def _to_send(
    run: FrameworkRun, request: ModelRequest[Any], edits: Mapping[str, Edit], *, has_gaps: bool
) -> ModelRequest[Any]:
    if edits:
        news = translate.news_in(request.messages)
        earlier = request.messages[: len(request.messages) - len(news)]
        request = request.override(messages=[*earlier, *_edited(news, edits)])
    if has_gaps:
        policy_of = run.session.setup.policy_of
        whole = translate.closed(request.messages, lambda name: interrupted(policy_of(name).effect))
        request = request.override(messages=whole)
    if run.wants_summary:
        # ChatAnthropic would take "none" for the name of a tool.
        none = {"type": "none"} if "anthropic" in request.model._llm_type else "none"
        request = request.override(tool_choice=none, response_format=None)
    return request


def _edited(news: Sequence[BaseMessage], edits: Mapping[str, Edit]) -> list[Any]:
    messages = []
    for message in news:
        if isinstance(message, ToolMessage) and message.tool_call_id in edits:
            message = translate.edited(message, edits[message.tool_call_id])
        messages.append(message)
    return messages


def _unheard(run: FrameworkRun, news: Sequence[BaseMessage]) -> list[BaseMessage]:
    """All but the results that the run has already."""
    return [each for each in news if not isinstance(each, ToolMessage) or run.unsettled(each.tool_call_id)]


def _permit(call_id: str, asked: Mapping[str, Json], question: PendingCall | None, is_behind: bool) -> Answer | None:
    if is_behind:
        raise GraphInterrupt  # asks nothing, and is run again on resuming
    if question is None and call_id not in asked:  # a refusal stands even if the rule no longer asks
        return None
    earlier = asked.get(call_id, {})
    shown = dict(vars(question) if question else earlier)
    is_changed = earlier.get("digest", shown.get("digest")) != shown.get("digest")
    if earlier and not is_changed:
        shown["expires_at"] = earlier.get("expires_at")
    # The graph gives back every answer so far, oldest first. Those to the call as it was before do not count.
    stale = 0 if is_changed else earlier.get(STALE, 0)
    number = 0
    while True:
        answers = interrupt({KEY: {**shown, STALE: stale} if stale else shown})
        number += 1
        if is_changed:
            stale = number
        answer = _answer_in(answers, call_id) if number > stale else None
        if answer:
            return answer._replace(expires_at=shown["expires_at"], digest=shown.get("digest", ""))


def _answer_in(answers: object, call_id: str) -> Answer | None:
    approval = answers.get(call_id) if isinstance(answers, Mapping) else None
    if not isinstance(approval, bool | Approve | Deny):
        return None
    answer = given(approval)
    if answer.input is not None:
        warnings.warn("LangChain cannot honour Approve(input=...), so the question is asked again", stacklevel=1)
        return None
    return Answer(answer.approved, by=answer.by, reason=answer.reason)


def _other_answer(state: PolicyState) -> str | None:
    """A structured response, or the result of a tool that returns directly."""
    last = state["messages"][-1]
    if not isinstance(last, ToolMessage):
        return None
    structured = state.get("structured_response")
    return str(last.text) if structured is None else value_text(structured)


def _last_word(outcome: Outcome) -> str:
    return outcome.text or f"The run was stopped. {outcome.reason}"


def _is_pause(error: BaseException) -> bool:
    return isinstance(error, Exception) and is_control_flow(error)
