"""Runs one scripted task on each surface on which a policy can sit. Each returns the Outcome."""

import asyncio
import os

os.environ.update(PYDANTIC_AI_NO_BANNER="1", PYDANTIC_AI_NO_VERSION_CHECK="1", LANGSMITH_TRACING="false")

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from policyloop import RunFailed
from policyloop.integrations.langchain import PolicyMiddleware
from policyloop.integrations.pydantic_ai import PolicyCapability
from policyloop.loop.tools import Toolbox
from tests.support.runs import MODEL, TASK

PROMPT = TASK[0]["content"]
REQUEST = {"model": MODEL, "max_tokens": 1024, "messages": TASK}


def pydantic_agent(engine, model, tools, **options):
    provider = AnthropicProvider(anthropic_client=model.async_client().with_options(max_retries=0))
    options = {"capabilities": [PolicyCapability(engine)], "model_settings": {"max_tokens": 1024}, **options}
    return Agent(AnthropicModel(MODEL, provider=provider), tools=tools, **options)


def langchain_agent(engine, model, tools, before=(), after=(), model_name=MODEL, ours=None, **options):
    clients = {"client": model.client(), "async_client": model.async_client()}
    clients = {name: client.with_options(max_retries=0) for name, client in clients.items()}
    chat = ChatAnthropic(model=model_name, max_tokens=1024, api_key="scripted", **clients)
    for tool in tools:
        if callable(tool) and not (function := getattr(tool, "__func__", tool)).__doc__:
            function.__doc__ = "A tool."  # LangChain refuses one with no description
    return create_agent(chat, tools, middleware=[*before, ours or PolicyMiddleware(engine), *after], **options)


def letters(engine):
    """All that is in the store: letters, pauses and the journals of runs under way."""
    ids = engine.store.database.read("SELECT id FROM policyloop_letters WHERE state <> 'purged'")
    return [engine.store.get(letter_id) for (letter_id,) in ids]


def run(engine, model, tools, context):
    return engine.run(model.client(), tools=tools, context=context, **REQUEST)


def arun(engine, model, tools, context):
    return asyncio.run(engine.arun(model.async_client(), tools=tools, context=context, **REQUEST))


def guard(engine, model, tools, context):
    client = model.client()
    with engine.guard(tools=tools, context=context, **REQUEST) as guard:
        while not guard.done:
            guard.step(client.messages.create(**guard.request))
    return guard.outcome


def aguard(engine, model, tools, context):
    async def loop(client):
        async with engine.aguard(tools=tools, context=context, **REQUEST) as guard:
            while not guard.done:
                await guard.step(await client.messages.create(**guard.request))
        return guard.outcome

    return asyncio.run(loop(model.async_client()))


def chat(engine, model, tools, context):
    return engine.chat("chat").send(model.client(), PROMPT, tools=tools, context=context, model=MODEL, max_tokens=1024)


def session(engine, model, tools, context):
    """The host makes the requests and runs the tools. Each step is taken as by a new process."""
    client, toolbox = model.client(), Toolbox(tools, engine.policy)

    def stored():
        return engine.session("chat", tools=tools, context=context, model=MODEL)

    def attempt(use, input):
        try:
            return toolbox.runnable[use["name"]].fn(**input)
        except Exception as error:
            return error

    def answer(use):
        verdict = stored().before_call(use)
        while verdict.action in ("run", "wait"):
            if verdict.action == "run":
                verdict = stored().after_attempt(use["id"], attempt(use, verdict.input))
            else:
                verdict = stored().before_call(use)

    following = stored().start(PROMPT)
    while following.step != "stop":
        request = {**REQUEST, "messages": stored().messages, "tools": toolbox.definitions}
        if following.step == "summarize":
            request["tool_choice"] = {"type": "none"}
        following = stored().replied(client.messages.create(**request))
        if following.step == "call":
            for use in following.calls:
                answer(use)
            following = stored().end_turn()
    return following.outcome


def pydantic_ai(engine, model, tools, context, **options):
    try:
        return asyncio.run(pydantic_agent(engine, model, tools).run(PROMPT, deps=context, **options)).metadata[
            "outcome"
        ]
    except RunFailed as stopped:
        return stopped.outcome


def pydantic_ai_streamed(engine, model, tools, context):
    async def drain(ctx, events):
        async for _ in events:
            pass

    return pydantic_ai(engine, model, tools, context, event_stream_handler=drain)


def langchain(engine, model, tools, context):
    return langchain_agent(engine, model, tools).invoke({"messages": TASK}, context=context)["outcome"]


def langchain_async(engine, model, tools, context):
    return asyncio.run(langchain_agent(engine, model, tools).ainvoke({"messages": TASK}, context=context))["outcome"]


def langchain_streamed(engine, model, tools, context):
    events = langchain_agent(engine, model, tools).stream(
        {"messages": TASK}, context=context, stream_mode=["messages", "values"]
    )
    return [value for mode, value in events if mode == "values"][-1]["outcome"]


FRAMEWORKS = [pydantic_ai, pydantic_ai_streamed, langchain, langchain_async, langchain_streamed]
LOOPS = [run, arun, guard, aguard, chat, *FRAMEWORKS]  # we run the tools on these
ALL = [*LOOPS, session]
