"""A policy as a pydantic-ai capability: `Agent(..., capabilities=[PolicyCapability(engine)])`."""

try:
    import pydantic_ai  # noqa: F401
except ImportError as error:
    raise ImportError("this needs pydantic-ai: pip install 'policyloop[pydantic-ai]'") from error

from policyloop.integrations.pydantic_ai.capability import PolicyCapability

__all__ = ["PolicyCapability"]
