"""A small app for fault tests. An order is charged, looked up at a vendor, then mailed; each write goes in a ledger."""

import itertools
import os
import signal
import time
from collections import Counter
from functools import cache
from pathlib import Path

import anthropic  # noqa: F401 (loaded once, before workers are forked)

from policyloop import Engine, ToolError
from policyloop.cli import main
from policyloop.testing import ScriptedModel, call

POLICY = """
version = 1
name = "shop"
[context]
target = "default"
[recovery]
checkpoints = {checkpoints}
lease = "{lease}"
[tools.lookup]
effect = "read"
retry = []
[[rules]]
id = "vendor-down"
on = "tool_error"
tools = ["lookup"]
when = 'context.target == "default"'
action = "trip"
"""
TARGET = """
[[rules]]
id = "vendor-down-{name}"
on = "tool_error"
tools = ["lookup"]
when = 'context.target == "{name}"'
action = "trip"
dlq = "{name}"
[dlq.{name}]
url = "${{TARGET_{name}}}"
"""


def set_up(folder, monkeypatch, targets=None, *, checkpoints=True, lease="2s"):
    """Open the shop in a folder, with its vendor down."""
    text = POLICY.format(checkpoints=str(checkpoints).lower(), lease=lease)
    for name, url in (targets or {}).items():
        text += TARGET.format(name=name)
        monkeypatch.setenv(f"TARGET_{name}", url)
    monkeypatch.setenv("SHOP", str(folder))
    file("shop.toml").write_text(text)
    for name in ("outage", "ledger", "returned"):
        file(name).touch()
    engine.cache_clear()


def file(name):
    return Path(os.environ["SHOP"], name)


def record(name, line):
    with file(name).open("a") as log:
        log.write(f"{line}\n")


def lines(name):
    return file(name).read_text().splitlines()


def repeated_writes():
    return [line for line, times in Counter(lines("ledger")).items() if times > 1]


def write(line):
    record("ledger", line)
    if os.environ.get("DIE_AFTER") == line:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.002)  # room for a kill to land between the write and its result
    return "done"


def charge(order: str) -> str:
    return write(f"charge {order}")


def lookup(order: str) -> str:
    if file("outage").exists():
        raise ToolError("the vendor is down", kind="unavailable")
    return "shipped"


def mail(order: str) -> str:
    return write(f"mail {order}")


TOOLS = [charge, lookup, mail]


def model(request):
    """Asks again for a call that did not succeed, as real models do, so that only the engine prevents a repeat."""
    first, *rest = request["messages"]
    blocks = [block for message in rest if isinstance(message["content"], list) for block in message["content"]]
    names = {block["id"]: block["name"] for block in blocks if block["type"] == "tool_use"}
    results = [(names[b["tool_use_id"]], bool(b.get("is_error"))) for b in blocks if b["type"] == "tool_result"]
    for name in ("charge", "lookup", "mail"):
        if (name, False) not in results and (name == "lookup" or results.count((name, True)) < 2):
            return call(name, {"order": first["content"]})
    return "The order is on its way."


@cache
def engine():
    return Engine.from_file(file("shop.toml"))


@cache
def client():
    return ScriptedModel(model).client()


@cache
def async_client():
    return ScriptedModel(model).async_client()


def run(order, target="default"):
    request = {"model": "claude-sonnet-5-6", "max_tokens": 256, "messages": [{"role": "user", "content": str(order)}]}
    return engine().run(client(), tools=TOOLS, context={"target": target}, **request)


def resume(letter):
    return engine().resume(client(), letter, tools=TOOLS)


async def aresume(letter):
    return await engine().aresume(async_client(), letter, tools=TOOLS)


def take_orders(environment, prefix, targets):
    os.environ.update(environment)
    for number, target in enumerate(itertools.cycle(targets)):
        outcome = run(f"{prefix}-{number}", target)
        record("returned", f"{target} {outcome.dead_letter_id}")


def redrive(environment):
    os.environ.update(environment)
    main(["dlq", "redrive", "--app", f"{__name__}:resume"])
