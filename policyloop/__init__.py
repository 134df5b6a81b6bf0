"""Run Claude tool-use loops under a declarative policy."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from policyloop.checks.fault import ToolError
    from policyloop.core.decision import Decision
    from policyloop.engine import Engine
    from policyloop.loop import events
    from policyloop.loop.declaration import tool
    from policyloop.loop.functions import CallContext
    from policyloop.loop.outcome import Outcome, RunFailed
    from policyloop.loop.tools import Tool
    from policyloop.policy import PolicyError
    from policyloop.store import AlreadyResumed, ChatBusy, StoreError
    from policyloop.store.answers import Approve, Deny

__all__ = [
    "AlreadyResumed",
    "Approve",
    "CallContext",
    "ChatBusy",
    "Decision",
    "Deny",
    "Engine",
    "Outcome",
    "PolicyError",
    "RunFailed",
    "StoreError",
    "Tool",
    "ToolError",
    "events",
    "tool",
]

# Imported on first use, so that a command such as lint pays for none of them.
_HOMES = {
    "AlreadyResumed": "dlq",
    "Approve": "store.answers",
    "Deny": "store.answers",
    "CallContext": "loop.functions",
    "ChatBusy": "store",
    "Decision": "core.decision",
    "Engine": "engine",
    "Outcome": "loop.outcome",
    "PolicyError": "policy",
    "RunFailed": "loop.outcome",
    "StoreError": "dlq",
    "Tool": "loop.tools",
    "ToolError": "checks.fault",
    "tool": "loop.declaration",
}
_MODULES = {"cel": "cel", "events": "loop.events", "testing": "testing"}

if "loguru" in sys.modules:  # silence it now, so that whatever its user enables next stays enabled
    import_module(f"{__name__}.log")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return import_module(f"{__name__}.{_MODULES[name]}")
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
