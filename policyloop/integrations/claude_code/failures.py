"""The answer to an event that could not be judged. A hook that merely fails would let the call run.

A prompt and an answer are never held back, or a person could not go on, and the model could not stop.
"""

from typing import Any

from policyloop.integrations.claude_code import responses

UNJUDGED = (
    "The call succeeded, and its result is withheld, because policyloop could not check it. Do not make it again."
)


def failed(event: dict[str, Any], problem: str) -> dict[str, Any]:
    """`problem` says what went wrong, and how to mend it."""
    name, tool = event.get("hook_event_name"), str(event.get("tool_name"))
    if name not in ("UserPromptSubmit", "PreToolUse", "PostToolUse", "PostToolUseFailure", "Stop"):
        return {}  # the user hears it often enough
    answer: dict[str, Any] = {"systemMessage": f"policyloop refuses tool calls until this is mended: {problem}"}
    if name == "PreToolUse":
        reason = f"The call was not run, because policyloop could not check it. Stop, and tell the user: {problem}"
        fields = {"permissionDecision": "deny", "permissionDecisionReason": reason}
        answer["hookSpecificOutput"] = {"hookEventName": name, **fields}
    elif name == "PostToolUse" and tool not in responses.EDITORS:
        withheld = responses.with_text(tool, event.get("tool_response"), UNJUDGED, keeps_media=False)
        answer["hookSpecificOutput"] = {"hookEventName": name, "updatedToolOutput": withheld}
    return answer


def too_slow(seconds: float) -> str:
    return (
        f"it had no answer within {seconds:g} seconds. See whether the store can be reached and is not locked,"
        " or allow more time."
    )


def crashed(error: BaseException) -> str:
    advice = "Install policyloop again" if isinstance(error, ImportError | SyntaxError) else "Report this as a bug"
    return f"it failed with {type(error).__name__}: {error}. {advice}, or take its hooks out to go on without it."
