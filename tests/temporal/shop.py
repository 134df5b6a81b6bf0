"""The app that the tests' workers run. A message is a list of steps, such as "A-1 charge lookup mail"."""

import asyncio
import os
import time
from collections import Counter
from pathlib import Path

import anthropic
import httpx2

from policyloop import Engine, ToolError
from policyloop.integrations.temporal import App
from policyloop.policy import load
from policyloop.testing import ScriptedModel, call

SECRET = "9-Elm-Street"  # in every message, input, result, error and reason
POLICY = """
version = 1
name = "shop"
recovery.lease = "{lease}s"
budget.max_turns = 2000
budget.max_tree_turns = 2000
[tools.lookup]
effect = "read"
retry = []
[tools.download]
effect = "read"
max_result_chars = 30_000_000
[[rules]]
id = "large-refund"
on = "tool_call"
tools = ["refund"]
action = "ask"
expires = "{expires}"
[[rules]]
id = "vendor-down"
on = "tool_error"
tools = ["lookup"]
action = "trip"
"""


load("builtin:default")  # builds the parser of expressions once, before workers are forked


def file(name):
    return Path(os.environ["SHOP"], name)


def effects():
    """How often each write was made."""
    return Counter(file("ledger").read_text().splitlines() if file("ledger").exists() else [])


def writes_of(process):
    return file(f"by-{process}").stat().st_size if file(f"by-{process}").exists() else 0


def write(order, step):
    with file(f"by-{os.getpid()}").open("a") as marks:
        marks.write(".")
    with file("ledger").open("a") as ledger:
        ledger.write(f"{order} {step}\n")
    time.sleep(float(os.environ.get("SHOP_WRITE_SECONDS", 0)))  # room for a kill between the write and its result
    return f"Done, for {SECRET}."


def charge(order: str, memo: str):
    return write(order, "charge")


def mail(order: str, memo: str):
    return write(order, "mail")


def refund(order: str, memo: str):
    return write(order, "refund")


def flaky(order: str, memo: str):
    """The first call times out, and does nothing."""
    if not file(f"tried-{order}").exists():
        file(f"tried-{order}").touch()
        raise TimeoutError(f"no answer about {SECRET}")
    return write(order, "flaky")


async def slow(order: str, memo: str):
    """It takes effect, and then does not return until the file `go` is there."""
    result = write(order, "slow")
    while not file("go").exists():
        await asyncio.sleep(0.01)
    return result


def lookup(order: str, memo: str):
    if file("outage").exists():
        raise ToolError(f"the vendor is down at {SECRET}", kind="unavailable")
    return f"Shipped to {SECRET}."


def download(order: str, memo: str):
    return f"{SECRET} ".ljust(100, "x") * (int(os.environ["SHOP_DOWNLOAD_BYTES"]) // 100)


TOOLS = [charge, mail, refund, flaky, slow, lookup, download]


def model(request):
    """It asks again, in other words, for a step that is not confirmed, so that only the engine prevents a repeat."""
    messages = request["messages"]
    start = max(index for index, each in enumerate(messages) if isinstance(each["content"], str))
    order, *steps = messages[start]["content"].removesuffix(SECRET).split()
    blocks = [block for each in messages[start + 1 :] for block in each["content"]]
    names = {block["id"]: block["name"] for block in blocks if block["type"] == "tool_use"}
    done, failures = set(), Counter()
    for block in blocks:
        step, text = names.get(block.get("tool_use_id")), str(block.get("content") or block.get("text"))[:1000]
        if "did not take effect" in text:
            failures.clear()
        elif step and (not block.get("is_error") or "declined" in text or "No approval came" in text):
            done.add(step)
        elif step and "interrupted first" not in text:
            failures[step] += 1
    for step in steps:
        if step not in done and failures[step] < 2:
            return call(step, {"order": order, "memo": f"try {len(names)} for {SECRET}"})
    return f"Order {order} is done, for {SECRET}."


def client_of(script):
    scripted = ScriptedModel(script)

    async def handler(request):
        await asyncio.sleep(float(os.environ.get("SHOP_MODEL_SECONDS", 0)))
        scripted.requests.clear()
        return scripted.handler(request)

    transport = httpx2.MockTransport(handler)
    return anthropic.AsyncAnthropic(api_key="scripted", http_client=httpx2.AsyncClient(transport=transport))


def make_app(script=model, *, lease=None, expires="1d", store=None, **options):
    text = POLICY.format(lease=lease or os.environ.get("SHOP_LEASE", 4), expires=expires)
    defaults = {"tools": TOOLS, "model": "claude-sonnet-5-6", "max_tokens": 256, "task_queue": os.environ["SHOP_QUEUE"]}
    return App(Engine.from_toml(text, store=store), client_of(script), **{**defaults, **options})


def order(app, name, steps="", **options):
    return app.submit(options.pop("chat", name), f"{name} {steps} {SECRET}", key=f"{name} {SECRET}", **options)


def __getattr__(name):
    if name == "app":
        return make_app()
    raise AttributeError(name)
