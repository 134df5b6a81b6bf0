"""Whose code raised an exception: the tool's, a framework's on the way to it, or a library's that it called."""

import dis
import sys
from types import FrameType, TracebackType

from policyloop.checks.errors.common import frames_of, package_of

# They call a tool, or hand on its error, and do no work of their own.
FRAMEWORKS = {"policyloop", "anthropic", "pydantic_ai", "langchain", "langchain_core", "langgraph", "langsmith"}


class ToolCode:
    """The application's code: all that is not installed, and the installed package that defines the tool."""

    def __init__(self, exc: BaseException, tool: str) -> None:
        self.tool = tool
        self._outermost = _tracebacks_of(exc)
        self._package = None
        for frame in frames_of(exc):
            if _is_application(frame):
                break
            if frame.f_code.co_name == tool and package_of(frame) not in FRAMEWORKS:
                self._package = package_of(frame)
                break

    def owns(self, frame: FrameType) -> bool:
        return package_of(frame) == self._package or _is_application(frame)

    def raised(self, exc: BaseException) -> bool:
        """Whether it comes from a `raise` or an `assert` of the tool's, and not from an operation that went wrong."""
        if exc.__traceback__ is None:
            return True
        last = _tracebacks_of(exc)[-1]
        if last.tb_frame.f_globals.get("__name__") == "unittest.mock":  # a test's stand-in for the tool's code
            return True
        operation = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
        return operation == "RAISE_VARARGS" and self.owns(last.tb_frame)

    def caught(self, exc: BaseException) -> bool:
        return any(map(self.owns, frames_of(exc)))

    def path_to(self, exc: BaseException) -> list[TracebackType]:
        """Its traceback. That of a cause begins where it was caught, so the way there is put before it."""
        entries = _tracebacks_of(exc)
        for index, entry in enumerate(self._outermost):
            if entries and entry.tb_frame is entries[0].tb_frame:
                return self._outermost[:index] + entries
        return entries


def _tracebacks_of(exc: BaseException) -> list[TracebackType]:
    entries = []
    entry = exc.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _is_application(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    if package_of(frame) in FRAMEWORKS or "site-packages" in path or "dist-packages" in path:
        return False
    if path.endswith((".pyx", ".pxi", ".c")):  # a compiled library, whose frames name the source it was built from
        return False
    # The name alone does not tell: an application may have a module called `email` or `calendar` in a folder of tools.
    return not (package_of(frame) in sys.stdlib_module_names and path.startswith((sys.base_prefix, "<frozen")))
