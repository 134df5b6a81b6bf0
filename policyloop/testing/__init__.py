"""A scripted model that sits behind the real SDK, and a virtual clock.

    model = ScriptedModel([call("lookup", {"id": 7}), api_error(529), "It is Ada."])
    model.client().messages.create(...)

Each request takes the script's next step, unless the Messages API would refuse it: then it earns a 400.
"""

from policyloop.checks.content import Json
from policyloop.testing.clock import VirtualClock
from policyloop.testing.model import ScriptedModel
from policyloop.testing.refusals import request_problem
from policyloop.testing.steps import (
    Raw,
    Reply,
    Step,
    Turn,
    api_error,
    call,
    cut,
    fallback,
    raw,
    reply,
    stream_error,
    thinking,
)

__all__ = [
    "Json",
    "Raw",
    "Reply",
    "ScriptedModel",
    "Step",
    "Turn",
    "VirtualClock",
    "api_error",
    "call",
    "cut",
    "fallback",
    "raw",
    "reply",
    "request_problem",
    "stream_error",
    "thinking",
]
