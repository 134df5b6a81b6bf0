"""A policy as LangChain agent middleware: `create_agent(..., middleware=[PolicyMiddleware(engine)])`."""

import threading
from collections import deque
from collections.abc import Coroutine, Mapping, Sequence
from typing import Annotated, Any, NotRequired, Self

from policyloop.checks.content import Json, blocks_of, sendable, text_of, with_note
from policyloop.checks.fault import ReportedError
from policyloop.core.call import interrupted
from policyloop.core.decision import PendingCall
from policyloop.engine import Engine
from policyloop.integrations import wire
from policyloop.integrations.adapter import Adapter, ContextMaker
from policyloop.integrations.hosted import Hosted
from policyloop.loop.attempts import is_control_flow
from policyloop.loop.events import Listener
from policyloop.loop.outcome import Outcome
from policyloop.loop.plain import result_content
from policyloop.loop.prices import provider_of
from policyloop.loop.runtime import AsyncRuntime, Runtime, SyncRuntime, drive
from policyloop.loop.session import Host
from policyloop.loop.tools import Tool
from policyloop.store import Letter

try:
    from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse, ToolCallRequest
    from langchain.agents.middleware.types import ExtendedModelResponse, OmitFromInput, PrivateStateAttr
    from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage
    from langchain_core.tools import BaseTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.channels import UntrackedValue
    from langgraph.config import get_config
    from langgraph.constants import CONFIG_KEY_CHECKPOINTER
    from langgraph.errors import GraphInterrupt
    from langgraph.types import Command, TracePolicy, interrupt, omit_payload

    from policyloop.integrations.langchain_errors import original_errors
except ImportError as error:
    raise ImportError("this needs LangChain: pip install 'policyloop[langchain]'") from error


_CACHE_WRITES = ("cache_creation", "ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens")
_STOP_REASON_KEYS = ("stop_reason", "finish_reason", "stopReason", "done_reason")


class _Slot(dict[str, Any]):
    """Holds an invocation's run. It is an empty dict to whatever serializes the graph's state."""

    run: Hosted | None = None
    letter: Letter | None = None  # stored when a request failed
    has_gaps = False  # an earlier invocation left calls without results
    asked: frozenset[str] = frozenset()  # the calls that an earlier invocation put to a person


class _SlotChannel(UntrackedValue[_Slot]):
    """Gives all the tasks of an invocation one slot, which is never saved and lives no longer than they do."""

    def from_checkpoint(self, checkpoint: Any) -> Self:
        channel = super().from_checkpoint(checkpoint)
        channel.value = _Slot()
        return channel


class PolicyState(AgentState[Any]):
    policy_slot: NotRequired[Annotated[_Slot, _SlotChannel, PrivateStateAttr]]
    outcome: NotRequired[Annotated[Outcome, UntrackedValue(Outcome, guard=False), OmitFromInput]]


class PolicyMiddleware(AgentMiddleware[PolicyState, Any, Any]):
    """The `Outcome` is `result["outcome"]`.

    The policy's context is read from the invocation's `context=`, unless `context` is given to make it from that.
    """

    state_schema = PolicyState
    trace_policy = TracePolicy(process_inputs=omit_payload, process_outputs=omit_payload)

    def __init__(
        self, engine: Engine, *, context: ContextMaker | None = None, on_event: Listener | None = None
    ) -> None:
        self._adapter = Adapter(engine, "LangChain", context, on_event)
        self._sync, self._async = SyncRuntime(engine.shared.clock), AsyncRuntime(engine.shared.clock)
        self._cut_short: deque[str] = deque(maxlen=1000)  # cancelled writes, which the graph would run again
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

    def after_agent(self, state: PolicyState, runtime: Any) -> Json | None:
        return drive(self._end(state))

    async def aafter_agent(self, state: PolicyState, runtime: Any) -> Json | None:
        return await self._end(state)

    async def _model(self, runtime: Runtime, request: ModelRequest[Any], handler: Any) -> Any:
        state: Any = request.state
        slot, model = state["policy_slot"], request.model
        run: Hosted = slot.run or self._open(runtime, request, slot)
        try:
            run.offer(self._tools(request.tools))
            system = request.system_message.text if request.system_message else None
            run.request.update(max_tokens=getattr(model, "max_tokens", None) or 4096, system=system)
            news = _news(request.messages)
            call_id, addition = await run.before_request(_unheard(run, news))
            noted = None
            if addition and (last := _answer(list(news), call_id)):
                noted = last.model_copy(update={"content": with_note(_blocks(last.content), addition)})
                request = request.override(messages=[noted if each is last else each for each in request.messages])
            if slot.has_gaps:
                request = request.override(messages=_closed(run, request.messages))
            if run.wants_summary:
                # ChatAnthropic would take "none" for the name of a tool.
                none = {"type": "none"} if "anthropic" in model._llm_type else "none"
                request = request.override(tool_choice=none, response_format=None)
            if outcome := run.record.outcome:
                response = ModelResponse[Any]([AIMessage(outcome.text or f"The run was stopped. {outcome.reason}")])
            else:
                response = await runtime.resolve(handler(request))
                await run.replied(_reply(next(each for each in response.result if isinstance(each, AIMessage))))
            # From here the graph can pause unseen and be resumed, so a checkpoint of ours would be a second copy.
            if run.record.keeper.hold and get_config()["configurable"].get(CONFIG_KEY_CHECKPOINTER):
                await runtime.blocking(lambda: run.record.keeper.keep(None))
        except BaseException as error:
            slot.run = None  # if the node is tried again, the run is opened anew from the messages
            await (run.end([], paused=True) if _is_pause(error) else run.abandon(error))
            slot.letter = run.record.outcome.dead_letter if run.record.outcome else None
            raise
        return ExtendedModelResponse(response, Command(update={"messages": [noted]})) if noted else response

    async def _tool(self, runtime: Runtime, request: ToolCallRequest, handler: Any) -> Any:
        slot, asked = request.state["policy_slot"], request.tool_call
        run: Hosted = slot.run or await self._resume(runtime, request)
        edited = (request.state.get("hitl_edited_tool_calls") or {}).get(asked["id"], {})  # a reviewer's edit is judged
        use, due, returned = _use({**asked, **edited}), _unanswered(request.state["messages"]), []
        if request.tool:
            run.offer(self._tools([request.tool]))
        else:  # a later middleware may know it
            run.allow(use["name"])
        task = request.runtime.execution_info
        if task and task.task_id in self._cut_short:
            run.referee.memory.doubt(use["name"], run.read(use).input)

        def taken(value: Any) -> Any:
            message = _answer(value, use["id"])
            if message and message.status == "error":
                raise ReportedError(message.text, kind="failed" if request.tool else "unknown_tool")
            returned.append((value, message, content := result_content(_content(message) if message else None)))
            return content

        def job(input: Json) -> Any:
            with original_errors():
                return taken(handler(request.override(tool_call={**asked, "args": input})))

        async def ajob(input: Json) -> Any:
            with original_errors():
                return taken(await handler(request.override(tool_call={**asked, "args": input})))

        def permit(question: PendingCall | None, is_behind: bool) -> bool | None:
            if is_behind:
                raise GraphInterrupt  # asks nothing, and is run again on resuming
            while question or use["id"] in slot.asked:  # a refusal stands even if the rule no longer asks
                answer = interrupt({"policyloop": {**vars(question)} if question else {"id": use["id"]}})
                if isinstance(answer, Mapping) and isinstance(approved := answer.get(use["id"]), bool):
                    return approved
            return None

        try:
            result = (await run.call(use, ajob if runtime.is_async else job, permit, due)).result()
            if result.get("is_error"):
                return ToolMessage(result["content"], tool_call_id=use["id"], name=use["name"], status="error")
            value, message, content = returned[-1]
            if message and result["content"] != content:
                message.content = _capped(message, text_of(result["content"]))
            run.is_leaving |= isinstance(value, Command) and value.graph == Command.PARENT
            return value
        except BaseException as error:
            if not _is_pause(error):
                if task and run.is_in_doubt(use["id"]):
                    self._cut_short.append(task.task_id)
                await run.abandon(error)
            raise
        finally:
            if (run.is_waiting or run.is_leaving) and run.is_last_out(due):  # the graph will not reach after_agent
                await run.end([], paused=run.is_waiting)

    async def _end(self, state: PolicyState) -> Json | None:
        slot = state["policy_slot"]
        run, slot.run = slot.run, None
        return {"outcome": await run.end(_unheard(run, _news(state["messages"])))} if run else None

    def _open(self, runtime: Runtime, request: ModelRequest[Any], slot: _Slot) -> Hosted:
        model, history = request.model, _history(request.messages)
        name = getattr(model, "model", None) or getattr(model, "model_id", None) or getattr(model, "model_name", "")
        host = Host(self._tools(request.tools), {"model": str(name)}, provider=provider_of(model))
        slot.run = run = self._adapter.open(runtime, host, request.runtime.context, history, in_turn=False)
        slot.has_gaps = len(_closed(run, request.messages)) > len(request.messages)
        run.record.keeper.superseded = slot.letter  # an outer middleware is trying again, so nobody else may
        return run

    async def _resume(self, runtime: Runtime, request: ToolCallRequest) -> Hosted:
        """Open a run in mid-turn. What the turn's other calls did is still only in the checkpoint's pending writes."""
        config, slot = request.runtime.config["configurable"], request.state["policy_slot"]
        writes: list[tuple[str, str, Any]] = []
        if (saver := config.get(CONFIG_KEY_CHECKPOINTER)) and (task := request.runtime.execution_info):
            place = {"checkpoint_ns": task.checkpoint_ns.rpartition("|")[0], "checkpoint_id": task.checkpoint_id}
            read = saver.aget_tuple if runtime.is_async else saver.get_tuple
            saved = await runtime.resolve(read({"configurable": {"thread_id": config["thread_id"], **place}}))
            writes = saved.pending_writes if saved else []

        def written(wanted: str) -> list[Any]:
            values = (value for _, channel, value in writes if channel == wanted)
            return [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]

        messages = [*request.state["messages"], *(m for m in written("messages") if isinstance(m, ToolMessage))]
        shown = [each.value for each in written("__interrupt__") if isinstance(each.value, dict)]
        model = next(_reply(each)["model"] for each in reversed(messages) if isinstance(each, AIMessage))
        with self._lock:
            if slot.run is None:
                slot.asked = frozenset(each["policyloop"]["id"] for each in shown if "policyloop" in each)
                host = Host(self._tools(request.runtime.tools), {"model": model or ""})
                slot.run = self._adapter.open(runtime, host, request.runtime.context, _history(messages), in_turn=True)
            run: Hosted = slot.run
            return run

    def _tools(self, tools: Sequence[Any]) -> list[Tool]:
        return [self._adapter.tool(each.name, each, _described, each) for each in tools if isinstance(each, BaseTool)]


def _described(tool: BaseTool) -> tuple[str, Json]:
    return tool.description, convert_to_openai_tool(tool)["function"]["parameters"]


def _is_pause(error: BaseException) -> bool:
    return isinstance(error, Exception) and is_control_flow(error)


def _answer(value: Any, call_id: str) -> ToolMessage | None:
    """The call's result, which a tool may have put in a `Command`."""
    if isinstance(value, list):
        return next(filter(None, (_answer(each, call_id) for each in value)), None)
    if isinstance(value, Command) and isinstance(value.update, dict):
        return _answer(value.update.get("messages"), call_id)
    return value if isinstance(value, ToolMessage) and value.tool_call_id == call_id else None


def _blocks(content: Any) -> Any:
    if isinstance(content, str):
        return content
    return [wire.text(each) if isinstance(each, str) else each for each in content]


def _capped(message: ToolMessage, text: str) -> Any:
    others = [block for block in blocks_of(_blocks(message.content)) if block.get("type") != "text"]
    return [wire.text(text), *others] if others else text


def _content(message: BaseMessage) -> Any:
    """Text and files. Thinking is left out: it is signed for the exact request, which a letter cannot make again."""
    if isinstance(message.content, str):
        return message.content
    blocks: list[Json] = []
    standard: list[Any] = message.content_blocks
    for block in standard:
        if block["type"] in ("text", "text-plain") and block.get("text", "").strip():
            blocks.append(wire.text(block["text"]))
        elif block["type"] in ("image", "file") and (block.get("url") or block.get("base64")):
            media_type = block.get("mime_type", block["type"])
            blocks.append(wire.file(media_type, data=block.get("base64", ""), url=block.get("url", "")))
        elif block["type"] == "non_standard":
            blocks.append(block["value"])
    return blocks


def _use(call: Mapping[str, Any]) -> Json:
    return wire.use(call["id"], call["name"], call["args"])


def _reply(message: AIMessage) -> Json:
    facts = message.response_metadata
    reason = next(filter(None, map(facts.get, _STOP_REASON_KEYS)), None)
    if facts.get("model_provider") == "anthropic" and not reason:
        reason = "max_tokens"  # a stream that broke off, whose half-written call LangChain would complete and run
    if "input_tokens" not in (usage := facts.get("usage") or {}):  # the API's own is kept only if not streamed
        counts: Any = message.usage_metadata or {}
        cache = counts.get("input_token_details", {})
        read, written = cache.get("cache_read", 0), sum(cache.get(key, 0) for key in _CACHE_WRITES)
        usage = wire.usage(counts.get("input_tokens", 0), counts.get("output_tokens", 0), read, written, cache)
    content = [*blocks_of(sendable(message.text)), *map(_use, message.tool_calls)]
    return wire.reply(content, facts.get("model_name"), reason, usage)


def _history(messages: Sequence[BaseMessage]) -> list[Json]:
    history: list[Json] = []
    for message in messages:
        if isinstance(message, AIMessage):
            history.append(_reply(message))
        elif isinstance(message, ToolMessage):
            result = wire.result(message.tool_call_id, _content(message), is_error=message.status == "error")
            history.append({"role": "user", "content": [result]})
        elif not isinstance(message, SystemMessage):
            history.append({"role": "user", "content": _content(message)})
    return [message for message in history if message["content"]]


def _news(messages: Sequence[BaseMessage]) -> Sequence[BaseMessage]:
    start = len(messages)
    while start and not isinstance(messages[start - 1], AIMessage):
        start -= 1
    return messages[start:]


def _unheard(run: Hosted, news: Sequence[BaseMessage]) -> list[Json]:
    """All but the results that the run gave itself."""
    return _history(
        [each for each in news if not (isinstance(each, ToolMessage) and run.is_settled(each.tool_call_id))]
    )


def _closed(run: Hosted, messages: Sequence[Any]) -> list[Any]:
    """With a result for each call that a cancellation left without one, or no model would take the thread again."""
    closed: list[Any] = []
    asked: dict[str, str] = {}
    for message in messages:
        if isinstance(message, ToolMessage):
            asked.pop(message.tool_call_id, None)
        else:
            for id, name in asked.items():
                text = interrupted(run.referee.gate.policy_of(name).effect)
                closed.append(ToolMessage(text, tool_call_id=id, name=name, status="error"))
            asked = {call["id"]: call["name"] for call in getattr(message, "tool_calls", ())}
        closed.append(message)
    return closed


def _unanswered(messages: Sequence[Any]) -> set[str]:
    news = _news(messages)
    answered = {each.tool_call_id for each in news if isinstance(each, ToolMessage)}
    return {call["id"] for call in messages[-len(news) - 1].tool_calls} - answered
