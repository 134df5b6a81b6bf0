"""`policyloop explain`."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import UTC, datetime
from itertools import groupby
from typing import Any, get_args

import click
import tomli_w

from policyloop.checks.content import Json
from policyloop.cli.common import Problem, echo, echo_json, output_format, parse_context
from policyloop.cli.replay import ending, require_declared, require_inputs
from policyloop.cli.tools import effects_option, read_tools
from policyloop.policy import Policy, PolicyError
from policyloop.policy.model import Event
from policyloop.policy.source import Source
from policyloop.session import Decision
from policyloop.tooling.cases.file import CASE, case_findings
from policyloop.tooling.cases.play import play
from policyloop.tooling.cases.suite import load_with_places
from policyloop.tooling.explain import Tried, tool_report
from policyloop.tooling.replay.inputs import Unreadable, replay
from policyloop.tooling.replay.replayer import Replayer
from policyloop.tooling.replay.unknowns import UNKNOWN
from policyloop.tooling.timeline import clip

_COLOURS = {"matched": "green", "error": "red", "not judged": "yellow"}
# The first of these options that is given says which event is meant.
_EVENTS = {
    "error": "tool_error",
    "result": "tool_result",
    "answer": "finish",
    "tool": "tool_call",
    "input": "tool_call",
}


def _object(text: str) -> Json:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError("it must be a JSON object")
    return value


@click.command("explain")
@click.argument("policy_path", metavar="POLICY")
@click.argument("stored", required=False, metavar="[RUN]")
@click.option("--tool", metavar="NAME", help="Alone: this tool's settings and rules. Otherwise, the event's tool.")
@click.option(
    "--on", type=click.Choice(get_args(Event), case_sensitive=False), help="By default, as the options imply."
)
@click.option("--input", type=_object, metavar="JSON", help="The call's input.")
@click.option("--error", type=_object, metavar="JSON", help='How it failed, such as {"status": 503}.')
@click.option("--result", metavar="TEXT", help="What the tool returned.")
@click.option("--answer", metavar="TEXT", help="The model's final answer.")
@click.option("--attempt", type=int, help="Which attempt failed.  [default: 1]")
@click.option("--prior-failures", type=int, help="How often the same call failed before.")
@click.option("--repeats", type=_object, metavar="JSON", help='A turn\'s repeats, such as {"failures": 2}.')
@click.option("--run", type=_object, metavar="JSON", help='The run so far, such as {"turn": 3, "cost_usd": 0.2}.')
@click.option("--now", metavar="TIME", help="Such as 2025-01-06T09:30:00Z.  [default: the present]")
@click.option("--system", metavar="TEXT", help="The system prompt, for trusted().")
@click.option("--quota-spent", "quotas_spent", multiple=True, metavar="NAME", help="Other runs have used it up.")
@click.option("--context", multiple=True, metavar="KEY=VALUE", help="A value for the policy's [context].")
@click.option("--turn", type=click.IntRange(0), help="Show only this turn of RUN.")
@effects_option
@output_format()
def command(
    policy_path: str,
    stored: str | None,
    context: tuple[str, ...],
    tool_files: tuple[str, ...],
    turn: int | None,
    output_format: str,
    **options: Any,
) -> None:
    """Show why a policy decides as it does.

    \b
    A tool's settings:   explain POLICY --tool refund
    One event's rules:   explain POLICY --tool refund --input '{"amount": 5}'
    A recorded run's:    explain POLICY RUN

    RUN is a letter's full id, chat:ID, or a file that holds a letter or a history.
    """
    event = {key: value for key, value in options.items() if value not in (None, ())}
    if bool(stored) == bool(event) or (turn is not None and not stored):
        raise Problem(
            "give one of: --tool NAME; an event, such as --tool NAME --input JSON; a RUN, perhaps with --turn"
        )
    try:
        policy, places = load_with_places(policy_path)
    except PolicyError as error:
        raise Problem(str(error)) from None
    require_declared(context, policy)
    policy = replace(policy, declared_effects=read_tools(tool_files).effects)
    given, tried = parse_context(context, policy), Tried(places)
    if stored:
        runs = _runs(Replayer(policy, given, tried), stored, tried, turn)
        if output_format == "json":
            echo_json({"runs": [report for _, report in runs]})
        for heading, report in runs:
            echo(heading, bold=True)
            _print_tried(report)
    elif event.keys() == {"tool"}:
        show = echo_json if output_format == "json" else _print_tool
        show(tool_report(policy, places, event["tool"]))
    else:
        played = play(policy, _case(policy, {**event, "context": given}), None, trace=tried)
        report = {**played.actual, "tried": tried.take(), "decisions": list(map(asdict, played.decisions))}
        report["shadow_decisions"] = list(map(asdict, played.shadow_decisions))
        show = echo_json if output_format == "json" else _print_tried
        show(report)


def _case(policy: Policy, event: Json) -> Json:
    """The options as a test's case, and checked as one."""
    event.setdefault("on", next((on for option, on in _EVENTS.items() if option in event), "turn"))
    event.setdefault("now", datetime.now(UTC))
    if event["on"].startswith("tool_") and "tool" not in event:
        raise Problem("the event has no `tool`: give --tool NAME")
    try:
        # The input is left out, since it may hold a null, which TOML cannot.
        source = Source(tomli_w.dumps({key: {} if key == "input" else value for key, value in event.items()}), "event")
    except (TypeError, PolicyError) as error:
        raise Problem(f"the event can hold no null outside --input, and nest only so deep: {error}") from None
    case, findings = CASE.check(source)
    if findings := findings or list(case_findings(case, source.at(), policy, {})):
        raise Problem("\n".join(f"{finding.summary} ({finding.help})" for finding in findings))
    return {**case, "input": event.get("input", {})}


def _runs(replayer: Replayer, stored: str, tried: Tried, turn: int | None) -> Iterator[tuple[str, Json]]:
    require_inputs([stored])
    for run in replay([replayer], [stored]):
        if isinstance(run, Unreadable):
            raise Problem(f"{run.source}: {run.message}")
        report = {"source": run.source, "id": run.id, **asdict(run.under[0]), "tried": tried.take()}
        for key in ("tried", "decisions", "shadow_decisions"):
            report[key] = [each for each in report[key] if turn in (None, each["turn"])]
        yield f"{run} {ending(run.under[0])}", report


def _print_tool(report: Json) -> None:
    rows = [(f"{each['name']} = {json.dumps(each['value'], ensure_ascii=False)}", each) for each in report["settings"]]
    width = min(48, max(len(text) for text, _ in rows))
    echo(f"Settings of {report['tool']}", bold=True)
    for text, each in rows:
        place = f"{each['file']}:{each['line']}" if each["line"] else each["file"]
        echo(f"  {text:{width}}  {place}")
    if report["is_likely_read"]:
        echo("  No effect is declared, and by its name it is likely a read: it may be repeated, and is not retried.")
    for event, rules in groupby(report["rules"], key=lambda each: each["on"]):
        echo(f"On {event}, in this order", bold=True)
        for each in rules:
            echo(f"  {_named(each)}\n      {each['when'].strip()}")
            for path, source in each.get("set", {}).items():
                echo(f"      sets {path} = {source.strip()}")
    if report["quotas"]:
        echo("Quotas, before the first attempt", bold=True)
    for each in report["quotas"]:
        terms = (f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in each["terms"].items())
        echo(f"  {_named(each)}\n      {', '.join(terms)}")


def _named(rule: Json) -> str:
    does = [rule["action"], *rule.get("labels", ())]
    mode = ", in shadow" if rule["mode"] == "shadow" else ""
    return f"{rule['rule']} ({' '.join(does)}{mode})  {rule['file']}:{rule['line']}"


def _print_tried(report: Json) -> None:
    last_heading = None
    shadowed = [{**each, "reason": f"(in shadow) {each['reason']}"} for each in report["shadow_decisions"]]
    steps = [*report["tried"], *shadowed, *report["decisions"]]
    order = {call_id: index for index, call_id in enumerate(dict.fromkeys(each["call_id"] for each in steps))}
    for each in sorted(steps, key=lambda each: (each["turn"], not each["call_id"], order[each["call_id"]])):
        if "result" not in each:
            echo(f"=> {Decision(**each)}", bold=True)
            continue
        heading = f"turn {each['turn']}, on {each['on']} {each['tool']} {each['call_id']}".strip()
        if heading != last_heading:
            echo(heading)
            last_heading = heading
        echo(f"  {each['result']:10}  {_named(each)}", fg=_COLOURS.get(each["result"]))
        for term, value in each["values"].items():
            shown = "unknown" if value == UNKNOWN else clip(json.dumps(value, ensure_ascii=False), 200)
            echo(f"      {' '.join(term.split())} is {shown}")
    if not steps and "turn" in report:
        echo(f"The replay reaches turn {report['turn']}, and tries no rule in the one asked for.")
    if report.get("action") == "continue":
        echo("=> continue: no rule or limit steps in.", bold=True)
    if "input" in report and any(each["action"] == "rewrite" for each in report["decisions"]):
        echo(f"The input becomes {json.dumps(report['input'], ensure_ascii=False)}")
    if report.get("labels"):
        echo(f"The chat's labels are: {', '.join(report['labels'])}.")
    for text in report.get("feedback", ()):
        echo("The model is told:\n  " + text.replace("\n", "\n  "))
    if report.get("not_judged"):
        echo(f"Not judged, since the record cannot tell: {', '.join(report['not_judged'])}.", fg="yellow")
