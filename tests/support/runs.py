"""Runs a script through an engine, in each flavour, and checks that every request was one the API accepts."""

import asyncio
from dataclasses import dataclass, field

import pytest

from policyloop import Engine
from policyloop.testing import ScriptedModel, VirtualClock, request_problem

MODEL = "claude-sonnet-5-6"
TASK = [{"role": "user", "content": "Do the task."}]
READS = '[tools."*"]\neffect = "read"\n'


def engine_for(policy="", **options):
    return Engine.from_toml(f"version = 1\n{policy}", **{"clock": VirtualClock(), **options})


@dataclass
class Driver:
    is_async: bool = False
    stream: bool = False
    model: ScriptedModel | None = None
    engine: Engine | None = None
    events: list = field(default_factory=list)

    def __call__(self, script, tools=(), policy="", *, engine=None, **options):
        defaults = {"model": MODEL, "max_tokens": 1024, "messages": TASK}
        return self._drive("run", script, policy, engine, tools=tools, **{**defaults, **options})

    def resume(self, state, script, tools=(), policy="", *, engine=None, **options):
        return self._drive("resume", script, policy, engine, state, tools=tools, **options)

    @property
    def requests(self):
        return self.model.requests

    @property
    def sleeps(self):
        return self.engine.shared.clock.sleeps

    def _drive(self, method, script, policy, engine, *arguments, **options):
        self.engine = engine or engine_for(policy)
        self.model = script if isinstance(script, ScriptedModel) else ScriptedModel(script)
        self.events = []
        options = {"on_event": self.events.append, **({"stream": True} if self.stream else {}), **options}
        if self.is_async:
            outcome = asyncio.run(getattr(self.engine, f"a{method}")(self.model.async_client(), *arguments, **options))
        else:
            outcome = getattr(self.engine, method)(self.model.client(), *arguments, **options)
        assert self.model.rejected == []
        assert_sendable(outcome.messages)
        return outcome


@pytest.fixture(params=["sync", "async", "sync-streamed", "async-streamed"])
def run(request):
    return Driver(request.param.startswith("async"), request.param.endswith("streamed"))


def assert_sendable(messages):
    assert request_problem({"messages": messages, "container": "any"}) is None


def results(messages):
    """Every `tool_result`, in order."""
    blocks = (block for message in messages if isinstance(message["content"], list) for block in message["content"])
    return [block for block in blocks if block["type"] == "tool_result"]


def said(outcome):
    """The content of every result."""
    return [result["content"] for result in results(outcome.messages)]


def decided(outcome):
    return [(decision.action, decision.rule) for decision in outcome.decisions]


def rule(on, action, when="true", id="it", **more):
    extra = "".join(f"{key} = {value!r}\n" for key, value in more.items())
    return f"[[rules]]\nid = '{id}'\non = '{on}'\naction = '{action}'\nwhen = '''{when}'''\n{extra}"


class Shop:
    """Tools that keep a ledger of what really happened. `faults` are raised in turn, after the work is done."""

    def __init__(self, *faults):
        self.charges, self.lookups, self.faults = [], [], list(faults)
        self.tools = [self.charge, self.lookup]

    def charge(self, amount: int, note: str = ""):
        self.charges.append(amount)
        return self._or_fault(f"charged {amount}")

    def lookup(self, key: str):
        self.lookups.append(key)
        return self._or_fault(f"value of {key}")

    def _or_fault(self, result):
        if self.faults and (fault := self.faults.pop(0)):
            raise fault
        return result
