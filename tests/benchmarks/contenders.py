"""Each contender on the scorecard as a chat: `ask` sends a message after whatever history the contender has kept.

The best configuration uses what each documents, and no code of the user's own in a tool or a hook.
"""

import asyncio
import functools

import anthropic

from policyloop import Engine, events
from tests.benchmarks.common import REQUEST, async_client_of

MODEL_ATTEMPTS = 4  # as in our default policy
RESULTS_KEPT = 3  # by whoever clears old results, once the context is `_nearly_full`


def _user(text):
    return {"role": "user", "content": text}


def _nearly_full(scenario):
    return int(scenario.context_window * 0.8)


def _cleared_by_the_api(scenario):
    """The keywords with which the API itself clears old results."""
    if not scenario.context_window:
        return {}
    edit = {
        "type": "clear_tool_uses_20250919",
        "trigger": {"type": "input_tokens", "value": _nearly_full(scenario)},
        "keep": {"type": "tool_uses", "value": RESULTS_KEPT},
    }
    return {"context_management": {"edits": [edit]}}


class Policyloop:
    name = "policyloop"

    def __init__(self, world, is_best, clock=None):
        self._world, self._last = world, None
        self._options = _cleared_by_the_api(world.scenario) if is_best else {}
        self.engine = Engine.from_toml(self._policy(world.scenario) if is_best else "version = 1", clock=clock)

    @staticmethod
    def _policy(scenario):
        timeout = f'timeout = "{scenario.timeout}s"' if scenario.timeout else ""
        return f"""
            version = 1
            budget.max_turns = {scenario.turn_limit - 1}  # the summary is one request more
            [tools.act]
            effect = "{scenario.effect}"
            once = {str(scenario.effect == "write").lower()}
            polling = {str(scenario.polls).lower()}
            {timeout}
        """

    def _note(self, event):
        if isinstance(event, events.Finished):
            self._last = event.outcome

    async def ask(self, text):
        world, last = self._world, self._last
        outcome = await self.engine.arun(
            async_client_of(world.model),
            **REQUEST,
            **self._options,
            messages=[*(last.messages if last else ()), _user(text)],
            previous=last and last.state,
            tools=[world.tool],
            stream=world.scenario.stream,
            on_event=self._note,
        )
        return outcome.text


class ToolRunner:
    """With `thread=False` throughout, since the scripted model holds no history of its own."""

    name = "SDK tool runner"

    def __init__(self, world, is_best):
        @functools.wraps(world.tool)
        async def threaded(**input):
            return await asyncio.to_thread(world.tool, **input)

        client = async_client_of(world.model)
        self._client = client.with_options(max_retries=MODEL_ATTEMPTS - 1) if is_best else client
        self._options = {"tools": [anthropic.beta_async_tool(threaded)], "stream": world.scenario.stream}
        self._options |= (
            {"max_iterations": world.scenario.turn_limit, **_cleared_by_the_api(world.scenario)} if is_best else {}
        )
        self._messages = []

    def _keep(self, params):
        self._messages = list(params["messages"])
        return params

    async def ask(self, text):
        messages = [*self._messages, _user(text)]
        runner = self._client.beta.messages.tool_runner(**REQUEST, **self._options, messages=messages, thread=False)
        try:
            reply = await runner.until_done()
        finally:
            runner.set_messages_params(self._keep)
        return "".join(block.text for block in reply.content if block.type == "text")


class PydanticAI:
    name = "pydantic-ai + harness"

    def __init__(self, world, is_best):
        from pydantic_ai import BinaryContent, UsageLimits, exceptions
        from pydantic_ai.capabilities import CompactionThreshold
        from pydantic_ai.capabilities.retry_on_model_errors import TRANSIENT_MODEL_ERRORS, RetryOnModelErrors
        from pydantic_ai_harness import ClearToolResults

        from tests.benchmarks import peers

        scenario, options, self._options, self._messages = world.scenario, {}, {}, []
        world.image_result = lambda png: BinaryContent(png, media_type="image/png")
        if is_best:
            retried = (*TRANSIENT_MODEL_ERRORS, exceptions.OutputTokenLimitExceeded)
            caps = {"act": len(scenario.plan)} if scenario.effect == "write" else {}
            retry = RetryOnModelErrors(retry_on=retried, max_attempts=MODEL_ATTEMPTS)
            guards = [*peers.pydantic_guards(per_tool=caps), retry]
            if scenario.context_window:
                guards += [
                    CompactionThreshold(tokens=_nearly_full(scenario)),
                    ClearToolResults(keep_pairs=RESULTS_KEPT),
                ]
            options = {"capabilities": guards, "tool_timeout": scenario.timeout, "retries": 3}
            self._options["usage_limits"] = UsageLimits(request_limit=scenario.turn_limit)
        if scenario.stream:
            self._options["event_stream_handler"] = self._listen
        self._agent = peers.pydantic_agent(async_client_of(world.model), [world.tool], **options)

    @staticmethod
    async def _listen(context, stream):
        async for _ in stream:
            pass

    async def ask(self, text):
        from pydantic_ai import capture_run_messages

        history = self._messages
        with capture_run_messages() as self._messages:
            return (await self._agent.run(text, message_history=history, **self._options)).output


class LangChain:
    """With a checkpointer throughout, since without one an error loses the history."""

    name = "LangChain + middleware"

    def __init__(self, world, is_best):
        from langchain.agents import middleware
        from langgraph.checkpoint.memory import InMemorySaver

        from tests.benchmarks import peers

        self._scenario = scenario = world.scenario
        guards = []
        if is_best:
            guards = peers.langchain_guards(scenario.turn_limit, ["act"] if scenario.effect == "read" else [])
            guards.append(middleware.ModelRetryMiddleware(on_failure="error"))
            if scenario.effect == "write":
                guards.append(middleware.ToolCallLimitMiddleware(tool_name="act", run_limit=len(scenario.plan)))
            if scenario.context_window:
                edit = middleware.ClearToolUsesEdit(trigger=_nearly_full(scenario), keep=RESULTS_KEPT)
                guards.append(middleware.ContextEditingMiddleware(edits=[edit]))
        self._graph = peers.langchain_agent(world.model, [world.tool], middleware=guards, checkpointer=InMemorySaver())
        self._graph.step_timeout = scenario.timeout and 3 * scenario.timeout if is_best else None

    async def ask(self, text):
        config, modes = {"configurable": {"thread_id": "1"}}, ["messages" if self._scenario.stream else "updates"]
        async for _ in self._graph.astream({"messages": [_user(text)]}, config, stream_mode=modes):
            pass
        return (await self._graph.aget_state(config)).values["messages"][-1].text


CONTENDERS = [Policyloop, ToolRunner, PydanticAI, LangChain]
