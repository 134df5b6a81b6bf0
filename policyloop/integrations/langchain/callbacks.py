"""Listens to a LangChain tool as it runs, ahead of every other callback.

That gets back the tool's exception, which LangGraph turns into a message: it words every pydantic error as a mistake in
the call, even one that the tool met in a vendor's reply. And it filters the result before a tracer is given it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler

from policyloop.checks.fault import ReportedError


class _Listener(BaseCallbackHandler):
    run_inline = True
    raise_error = True

    def __init__(self, on_output: Callable[[Any], None] | None) -> None:
        self.on_output = on_output
        self.error: BaseException | None = None

    def on_tool_start(self, *arguments: Any, **details: Any) -> None:
        self.error = None

    def on_tool_error(self, error: BaseException, **details: Any) -> None:
        self.error = error

    def on_tool_end(self, output: Any, **details: Any) -> None:
        if self.on_output:
            self.on_output(output)


@contextmanager
def original_errors(config: Mapping[str, Any], on_output: Callable[[Any], None] | None = None) -> Iterator[None]:
    """Raise what the tool raised, in place of a `ReportedError`. `config` is the one that the tool is run with."""
    listener, handlers = _Listener(on_output), config["callbacks"].handlers
    handlers.insert(0, listener)
    try:
        yield
        return
    except ReportedError:
        if listener.error is None:
            raise
    finally:
        handlers.remove(listener)
    raise listener.error  # out here, or the report would become its context
