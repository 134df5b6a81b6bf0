"""A policy as LangChain agent middleware: `create_agent(..., middleware=[PolicyMiddleware(engine)])`."""

try:
    import langchain.agents.middleware  # noqa: F401
except ImportError as error:
    raise ImportError("this needs LangChain: pip install 'policyloop[langchain]'") from error

from policyloop.integrations.langchain.middleware import PolicyMiddleware
from policyloop.integrations.langchain.state import PolicyState

__all__ = ["PolicyMiddleware", "PolicyState"]
