"""The policy and the test that `policyloop init` writes."""

from collections.abc import Sequence

import tomli_w

_POLICY = """\
# This rests on builtin:default, which retries reads, stops loops and caps results. Set here only what differs.
version = 1

[budget]
max_turns = 25
max_duration = "15m"
# max_cost_usd = 1.00

# A "write" is not retried, nor sent again once its outcome is unknown. Say effect = "read" for a tool that
# changes nothing, or "idempotent" for one that can safely run twice, and its transient failures are retried.
@TOOLS@
[hints]
not-found = "Do not guess another value for {{ tool.name }}. Look it up, or ask the user."

[[rules]]
id = "not-found"
on = "tool_error"
when = 'error.kind == "not_found"'
action = "feedback"
hint = "not-found"
"""

_NO_TOOLS = """\
# [tools."get_*"]
# effect = "read"
# timeout = "30s"
"""

TEST = """\
# Run these with `policyloop test`. A case is one event, or a scripted run.
version = 1

[[cases]]
name = "the model is told not to guess"
on = "tool_error"
tool = "example"
error = { status = 404 }
expect = { action = "feedback", rule = "not-found", feedback = "Do not guess" }

[[cases]]
name = "a call that keeps failing ends the run"
turns = [{ calls = [{ tool = "example", error = { message = "The disk is full." } }], times = 10 }]
expect = { status = "summarized", rule = "repeated-failure", turns = 3 }
"""


def starter_policy(tools: Sequence[str]) -> str:
    """Every tool starts as a write: its name does not prove that it is safe to run twice."""
    tables = tomli_w.dumps({"tools": {name: {"effect": "write"} for name in tools}})
    return _POLICY.replace("@TOOLS@", tables if tools else _NO_TOOLS)
