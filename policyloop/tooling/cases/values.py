"""A case's tables as the values that a session takes, and back."""

from collections.abc import Iterator
from dataclasses import replace

from policyloop.checks.classify import classify
from policyloop.checks.content import Content, Json, of_type, text_of
from policyloop.checks.fault import Fault, ReportedError, ToolError
from policyloop.loop.values import result_content
from policyloop.session import Call, Session


def fault_of(error: Json, session: Session, call: Call | None = None) -> Fault:
    """An error as the engine would read it. One of another type than `ToolError` is also judged by its words."""
    given = {"message": "A scripted error.", **error}
    name = given.pop("type", "ToolError")
    raised = ToolError(**given) if name == "ToolError" else ReportedError(**given)
    if call is None:
        return replace(classify(raised, 0), type=name)
    fault = classify(raised, 0, input=call.given, is_write=call.effect == "write", wording=session.policy.errors)
    return replace(fault, type=name)


def outcome_of(attempt: Json, session: Session, call: Call) -> Content | Fault:
    if "error" in attempt:
        return fault_of(attempt["error"], session, call)
    return result_content(attempt.get("result", "ok"))


def use_of(call_id: str, call: Json) -> Json:
    return {"type": "tool_use", "id": call_id, "name": call["tool"], "input": call.get("input", {})}


def prompted(prompt: str | None) -> list[Json]:
    return [{"role": "user", "content": prompt}] if prompt else []


def texts_in(content: list[Json]) -> Iterator[str]:
    for result in of_type("tool_result", content):
        yield text_of(result["content"]).strip()
    yield from (block["text"] for block in of_type("text", content))
