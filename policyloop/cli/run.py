"""`policyloop run`: one task, with Claude."""

import json
import sys
from contextlib import ExitStack
from typing import Any

import click

from policyloop.checks.scrub import Scrubber
from policyloop.cli.common import Problem, echo, echo_json, load_tools, output_format, parse_context
from policyloop.cli.live import MODEL, View, claude, setup_mistakes
from policyloop.cli.tools import mcp_option
from policyloop.engine import Engine
from policyloop.loop.outcome import Outcome
from policyloop.terminal import printable


@click.command("run")
@click.argument("prompt")
@click.option(
    "--policy", default="builtin:default", metavar="POLICY", show_default=True, help="A file, or builtin:NAME."
)
@click.option(
    "--tools",
    "tool_files",
    multiple=True,
    metavar="FILE.py",
    help="The tools: its TOOLS list, or its public functions.",
)
@mcp_option
@click.option("--context", "pairs", multiple=True, metavar="KEY=VALUE", help="A value for the policy's [context].")
@click.option("--model", default=MODEL, metavar="ID", show_default=True, help="The model to ask.")
@click.option("--max-tokens", type=click.IntRange(min=1), default=8192, show_default=True, help="For each reply.")
@click.option("--system", help="The system prompt.")
@click.option("--stream", is_flag=True, help="Show the model's text as it comes.")
@output_format()
def command(
    prompt: str,
    policy: str,
    tool_files: tuple[str, ...],
    servers: tuple[str, ...],
    pairs: tuple[str, ...],
    system: str | None,
    output_format: str,
    **request: Any,
) -> None:
    """Run one task with Claude. Needs ANTHROPIC_API_KEY.

    Turns and decisions go to stderr as they happen, and the answer to stdout. At a terminal, you are asked about each
    call that needs approval.
    """
    if not prompt.strip():
        raise Problem("the prompt is empty")
    client = claude()
    with setup_mistakes(), Engine.from_file(policy) as engine, ExitStack() as stack:
        tools = [tool for path in tool_files for tool in load_tools(path)]
        for server in servers:
            from policyloop.integrations.mcp import mcp_tools

            tools += stack.enter_context(mcp_tools(server))
        view = View(engine.policy, err=True)
        host: dict[str, Any] = {"tools": tools, "on_event": view}
        request |= {"system": system} if system else {}
        messages = [{"role": "user", "content": prompt}]
        outcome = engine.run(client, messages=messages, context=parse_context(pairs, engine.policy), **host, **request)
        while outcome.pending and sys.stdin.isatty():
            outcome = engine.resume(client, outcome.state, approvals=_approvals(outcome, view.scrubber), **host)
    if output_format == "json":
        echo_json(_as_json(outcome, view.scrubber))
    elif outcome.text is not None:
        echo(outcome.text)
    elif outcome.pending:
        echo("A call needs approval, and there is no terminal to ask.", err=True)
        echo(f"The run is paused as {outcome.state['id']}: answer with engine.resume(..., approvals=...).", err=True)
    sys.exit(0 if outcome.status == "completed" else 1)


def _approvals(outcome: Outcome, scrubber: Scrubber) -> dict[str, bool]:
    answers = {}
    for call in outcome.pending:
        shown = json.dumps(scrubber.value(call.input))
        question = f"Run {call.tool} {shown}?" if call.tool else "Go on?"  # a quota on requests asks about no call
        answers[call.id] = click.confirm(printable(f"{call.reason}\n{question}"), err=True)
    return answers


def _as_json(outcome: Outcome, scrubber: Scrubber) -> dict[str, Any]:
    def scrubbed(holder: dict[str, Any]) -> dict[str, Any]:
        """A message, a block or a pending call, with each input in it scrubbed."""
        if "input" in holder:
            return {**holder, "input": scrubber.value(holder["input"])}
        if holder.get("role") == "assistant" and isinstance(holder["content"], list):
            return {**holder, "content": [scrubbed(block) for block in holder["content"]]}
        return holder

    fields = ("status", "text", "rule", "reason", "run_id", "turns", "dead_letter_id", "dead_letter_error")
    usage = {name: value for name, value in vars(outcome.usage).items() if name[0] != "_"}
    return {
        **{name: getattr(outcome, name) for name in fields},
        "messages": [scrubbed(message) for message in outcome.messages],
        "usage": {**usage, "cost_usd": outcome.usage.cost_usd},
        "decisions": [vars(decision) for decision in outcome.decisions],
        "shadow_decisions": [vars(decision) for decision in outcome.shadow_decisions],
        "pending": [scrubbed(vars(call)) for call in outcome.pending],
    }
