"""What the hooks and the replay of a transcript both know of Claude Code."""

import re
import tomllib
from functools import cache

from policyloop.policy.layers import BUILTINS
from policyloop.policy.variables import Effect, ErrorKind

# The host submits these as prompts, though a task, another agent or a server wrote them.
_RELAYED = re.compile(r"\s*<(task-notification|teammate-message|agent-message|cross-session-message|channel)[\s>]")
_INVALID = "<tool_use_error>"


@cache
def built_in_effects() -> dict[str, Effect]:
    tools = tomllib.loads(BUILTINS["builtin:claude-code"].read_text(encoding="utf-8"))["tools"]
    return {name: table["effect"] for name, table in tools.items() if "effect" in table}


def is_relayed(prompt: str) -> bool:
    return bool(_RELAYED.match(prompt))


def refusal_kind(result: str) -> ErrorKind:
    """Why the host did not run a call, by the result that it gave the model."""
    if not result.startswith(_INVALID):
        return "denied"
    return "unknown_tool" if "No such tool" in result else "invalid_input"
