"""The commands that an operator may type next, written so that a POSIX shell takes users' text as text."""

import json
import math
import shlex
import time
from collections.abc import Iterator, Sequence
from textwrap import shorten
from typing import NamedTuple

import click

from policyloop.store.triage import Listing
from policyloop.store.urls import redact
from policyloop.tooling.timeline import Timeline, asked_for

APP = "--app MODULE:FUNCTION"


class Step(NamedTuple):
    why: str
    command: str


def quoted(text: str) -> str:
    """One word of a command, on one line. What cannot be shown is spelt as bytes, which bash and zsh read."""
    if text.isprintable():
        return shlex.quote(text)
    spelt = (each if each.isascii() and each.isalnum() else _as_bytes(each) for each in text)
    return f"$'{''.join(spelt)}'"


def _as_bytes(character: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in character.encode(errors="surrogatepass"))


def store_option() -> str:
    """The `--store` of the running command, if it has one. A password is not repeated."""
    url = click.get_current_context().params.get("store_url")
    if not url:
        return ""
    return f"--store {quoted(url)}" if redact(url) == url else '--store "$POLICYLOOP_STORE"'


def command(verb: str, arguments: Sequence[str] = (), options: str = "") -> str:
    words = [quoted(each) for each in arguments]
    if any(each.startswith("-") for each in arguments):
        parts = [options, store_option(), "--", *words]
    else:
        parts = [*words, options, store_option()]
    return " ".join(filter(None, ["policyloop dlq", verb, *parts]))


def next_steps(one: Listing, timeline: Timeline) -> list[Step]:
    steps = []
    if one.state in ("open", "paused"):
        if not one.is_copy:
            steps += [*_findings(one, timeline), *_answers(one, timeline)]
        steps.append(_redrive(one, "Then go on with the run" if steps else "Go on with the run"))
        steps.append(Step("Or close it, if it was dealt with by hand", command("resolve", [one.id], "--note TEXT")))
    if one.deliver_to and one.state != "running":
        steps.append(Step("Try its target again", command("flush")))
    return steps


def _findings(one: Listing, timeline: Timeline) -> Iterator[Step]:
    for past in timeline.unsettled:
        which = f"--call {quoted(past.id)} " if len(timeline.unsettled) > 1 else ""
        why = f"Check {_named(past.tool, past.input)} at its source. If it happened"
        yield Step(why, command("settle", [one.id], f"{which}--happened"))
        yield Step("If it did not", command("settle", [one.id], f"{which}--did-not-happen"))


def _answers(one: Listing, timeline: Timeline) -> Iterator[Step]:
    for call in timeline.waiting:
        name, which = _short(asked_for(call)), f"--call {quoted(str(call.get('id')))}"
        if time.time() < (call.get("expires_at") or math.inf):
            yield Step(f"Approve {name}", command("approve", [one.id], which))
            yield Step("Or deny it", command("deny", [one.id], which))
        else:
            yield Step(f"It is too late to approve {name}. Deny it", command("deny", [one.id], which))


def _named(tool: object, given: object) -> str:
    return _short(f"{tool} {json.dumps(given, ensure_ascii=False)}")


def _short(text: str) -> str:
    return shorten(text[:1000], 100, placeholder=" ...")


def _redrive(one: Listing, why: str) -> Step:
    options = [APP]
    if one.rule.startswith("budget."):
        why += ", from a function that passes grant="
    if one.nested:
        why += ", unless its parent run or its host has done the work"
        options.append("--include-nested")
    if one.is_copy:
        why += ", but only if the store that it was copied from is gone"
        options.append("--include-copies")
    return Step(why, command("redrive", [one.id], " ".join(options)))
