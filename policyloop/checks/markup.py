"""Finds a tool call that a model wrote as text, which nothing will run."""

import re

_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_CALL = re.compile(
    r"""<(?:\w+:)?invoke\s+name=["']([\w.-]+)["']"""
    r"""|<function=([\w.-]+)>"""
    r"""|<tool_name>\s*([\w.-]+)\s*</tool_name>"""
    r"""|<(?:tool_call|tool_use|function_call)>\s*\{[^{}]{0,200}?"name"\s*:\s*"([\w.-]+)\""""
)


def tools_written(text: str) -> list[str]:
    """The names in the calls' markup. An example in a code block is no call."""
    if "<" not in text:
        return []
    return [match[match.lastindex or 0] for match in _CALL.finditer(_CODE.sub("", text))]
