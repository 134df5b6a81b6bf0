"""One chat on each framework. Every message or answer is taken by a new agent, from the history as it is stored."""

import asyncio

from tests.support.surfaces import langchain_agent, pydantic_agent  # isort: skip - it turns telemetry off first
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic_ai import DeferredToolRequests, DeferredToolResults, ModelMessagesTypeAdapter, capture_run_messages

from policyloop import RunFailed
from policyloop.testing import ScriptedModel

THREAD = {"configurable": {"thread_id": "1"}}


class _Chat:
    """`send` and `answer` return the outcome, or None while `waiting` has the ids of calls that need a person."""

    def __init__(self, engine, script, tools=(), **options):
        self.engine, self.tools, self.options = engine, list(tools), options
        self.model = script if isinstance(script, ScriptedModel) else ScriptedModel(script)
        self.waiting = []


class LangChainChat(_Chat):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.saver = InMemorySaver()

    @property
    def agent(self):
        return langchain_agent(self.engine, self.model, self.tools, checkpointer=self.saver, **self.options)

    @property
    def messages(self):
        return self.agent.get_state(THREAD).values["messages"]

    @property
    def stored(self):
        return str([message.model_dump() for message in self.messages])

    def send(self, text="Go."):
        return self._invoke({"messages": [text]})

    def answer(self, approved):
        return self._invoke(Command(resume=dict.fromkeys(self.waiting, approved)))

    def go_on(self):
        return self._invoke(None)

    def _invoke(self, input):
        self.result = self._call(input)
        self.waiting = [each.value["policyloop"]["id"] for each in self.result.get("__interrupt__", ())]
        return self.result.get("outcome")

    def _call(self, input):
        return self.agent.invoke(input, THREAD)


class AsyncLangChainChat(LangChainChat):
    def _call(self, input):
        return asyncio.run(self.agent.ainvoke(input, THREAD))


class PydanticChat(_Chat):
    stored = "[]"

    @property
    def messages(self):
        return ModelMessagesTypeAdapter.validate_json(self.stored)

    def send(self, text="Go."):
        return self._run(text)

    def answer(self, approved):
        return self.resolve(approvals=dict.fromkeys(self.waiting, approved))

    def resolve(self, text=None, **results):
        return self._run(text, deferred_tool_results=DeferredToolResults(**results))

    def go_on(self):
        return self._run()

    def _run(self, text=None, **options):
        settings = {"output_type": [str, DeferredToolRequests], **self.options}
        agent, self.waiting = pydantic_agent(self.engine, self.model, self.tools, **settings), []
        with capture_run_messages() as messages:
            try:
                self.result = agent.run_sync(text, message_history=self.messages, **options)
            except RunFailed as stopped:
                return stopped.outcome
            finally:
                self.stored = ModelMessagesTypeAdapter.dump_json(messages).decode()
        if isinstance(self.result.output, DeferredToolRequests):
            self.waiting = [call.tool_call_id for call in self.result.output.approvals]
            return None
        return self.result.metadata["outcome"]


CHATS = [LangChainChat, AsyncLangChainChat, PydanticChat]
