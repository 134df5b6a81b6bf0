"""Whatever a user can type or meet is named in the manual. Keys and findings are in policy/test_policy_reference.py."""

import dataclasses
import inspect
import re
from typing import get_args

import click
import pytest

import policyloop
from policyloop import CallContext, Decision, Engine, Outcome, dlq, events, testing
from policyloop.chat import Chat
from policyloop.cli import main
from policyloop.loop.guard import Guard, Step
from policyloop.loop.stepwise import Next, StoredSession, Verdict
from policyloop.policy import load
from policyloop.settings import Settings
from tests.support.manual import FENCE, PAGES, ROOT

TEXT = "".join(page.read_text(encoding="utf-8") for page in PAGES if page.parent.name == "docs")
CODE = " ".join([*re.findall(r"`([^`\n]+)`", FENCE.sub("", TEXT)), *(body for _, body in FENCE.findall(TEXT))])
SOURCE = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "policyloop").rglob("*.py"))
BUILTINS = [path.stem for path in (ROOT / "policyloop/policy/builtin").glob("*.toml") if "." not in path.stem]


def commands(group=main, prefix=""):
    for name in group.list_commands(click.Context(group)):
        command = group.get_command(click.Context(group), name)
        yield prefix + name
        yield from (each for param in command.params for each in param.opts if each.startswith("--"))
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")


def members():
    for kind in (Engine, Chat, StoredSession, Guard, Outcome):
        yield from (name for name in dir(kind) if not name.startswith("_"))
    for kind in (Outcome, Decision, CallContext, Step, Next, Verdict):
        yield from (field.name for field in dataclasses.fields(kind))
    for function in (Engine, Engine.run, Engine.resume, Engine.guard, Engine.session, Engine.settle, Chat.send):
        parameters = inspect.signature(function).parameters.values()
        yield from (each.name for each in parameters if each.kind is each.KEYWORD_ONLY)


def default_rules():
    return [rule.id for rule in load("builtin:default").turn_rules if not rule.id.endswith("-hint")]


NAMES = {
    "commands and options": commands,
    "exports": lambda: [*policyloop.__all__, *dlq.__all__, *(kind.__name__ for kind in get_args(events.Event))],
    "members": members,
    "scripted steps": lambda: [name for name in testing.__all__ if name.islower()],
    "letter fields": lambda: dlq.Letter.__annotations__,
    "variables": lambda: [
        *re.findall(r'"(POLICYLOOP_\w+)"', SOURCE),
        *(f"POLICYLOOP_{name.upper()}" for name in Settings.model_fields),
    ],
    "rule ids": lambda: [*re.findall(r'"(engine\.[a-z_]+)"', SOURCE), *default_rules()],
    "built-in policies": lambda: [f"builtin:{name}" for name in BUILTINS],
}


@pytest.mark.parametrize("kind", NAMES)
def test_every_name_is_in_the_manual(kind):
    names = set(NAMES[kind]())
    assert names
    assert {name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", CODE)} == set()
