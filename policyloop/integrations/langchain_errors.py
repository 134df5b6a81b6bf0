"""Gets back the exception of a LangChain tool, which LangGraph turns into a message.

It words every pydantic error as a mistake in the call, even one that the tool met in a vendor's reply.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook

from policyloop.checks.fault import ReportedError


class _Listener(BaseCallbackHandler):
    run_inline = True
    error: BaseException | None = None

    def on_tool_error(self, error: BaseException, **details: Any) -> None:
        self.error = error

    def on_tool_end(self, output: Any, **details: Any) -> None:
        self.error = None  # it was that of a tool which this one called


_LISTENER: ContextVar[_Listener | None] = ContextVar("policyloop.langchain_errors", default=None)
register_configure_hook(_LISTENER, inheritable=False)


@contextmanager
def original_errors() -> Iterator[None]:
    """Raise what the tool raised, in place of a `ReportedError`."""
    listener = _Listener()
    token = _LISTENER.set(listener)
    try:
        yield
        return
    except ReportedError:
        if listener.error is None:
            raise
    finally:
        _LISTENER.reset(token)
    raise listener.error  # out here, or the report would become its context
