"""The peers' agents, with their telemetry off and their guards as their own manuals set them up."""

import os

os.environ.update(
    PYDANTIC_AI_NO_BANNER="1", PYDANTIC_AI_NO_VERSION_CHECK="1", LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false"
)

from langchain.agents import create_agent, middleware
from langchain_anthropic import ChatAnthropic
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai_harness import DetectLoops, ReportToolErrors, ToolBudgets, WrapUpAtLimits

from tests.benchmarks.common import MODEL, REQUEST, async_client_of, client_of


def pydantic_agent(client, tools, **options):
    model = AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=client))
    return Agent(model, tools=tools, model_settings={"max_tokens": REQUEST["max_tokens"]}, **options)


def pydantic_guards(**budgets):
    """By default `ReportToolErrors` names an error's type and withholds its message."""
    return [DetectLoops(), ReportToolErrors(), WrapUpAtLimits(), ToolBudgets(**budgets)]


def langchain_agent(model, tools, **options):
    chat = ChatAnthropic(**REQUEST, api_key="scripted", client=client_of(model), async_client=async_client_of(model))
    return create_agent(chat, tools, **options)


def langchain_guards(turns, reads):
    """Only the tools named in `reads` are retried. An error's type is reported, and not its message."""
    return [
        middleware.ModelCallLimitMiddleware(run_limit=turns),
        middleware.ToolErrorMiddleware(lambda error, request: f"The tool raised {type(error).__name__}."),
        middleware.ToolRetryMiddleware(tools=reads, on_failure="error"),
    ]
