"""Runs a script through an engine, in each flavour, and checks that every request was one the API accepts."""

import asyncio
import json
from dataclasses import dataclass, field

import anthropic
import httpx2
import pytest

from policyloop import Engine, Outcome
from policyloop.core.mending import mended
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

    def _drive(self, method, script, policy, engine, *arguments, refusals=0, **options):
        """`refusals` is how many requests the model is to refuse, or None for any number."""
        self.engine = engine or engine_for(policy)
        self.model = script if isinstance(script, ScriptedModel) else ScriptedModel(script)
        self.events = []
        options = {"on_event": self.events.append, **({"stream": True} if self.stream else {}), **options}
        outcome = self._outcome(method, *arguments, **options)
        assert refusals in (None, len(self.model.rejected)), self.model.rejected
        return outcome

    def _outcome(self, method, *arguments, **options):
        if self.is_async:
            return asyncio.run(getattr(self.engine, f"a{method}")(self.model.async_client(), *arguments, **options))
        return getattr(self.engine, method)(self.model.client(), *arguments, **options)


class GuardDriver(Driver):
    """The same, in a loop of the host's own."""

    def _outcome(self, method, state=None, **options):
        client = self.model.client().with_options(max_retries=0)
        with self.engine.guard(**options, **({"resume": state} if state else {})) as guard:
            while not guard.done:
                try:
                    reply = client.beta.messages.create(**guard.request)
                except anthropic.APIError as error:
                    guard.failed(error)
                else:
                    guard.step(reply)
        return guard.outcome


@pytest.fixture(params=["sync", "async", "sync-streamed", "async-streamed"])
def run(request):
    return Driver(request.param.startswith("async"), request.param.endswith("streamed"))


@pytest.fixture(params=["sync", "async-streamed", "guard"])
def surface(request):
    """As `run`, with the guard too."""
    is_async = request.param == "async-streamed"
    return GuardDriver() if request.param == "guard" else Driver(is_async, stream=is_async)


@pytest.fixture(autouse=True)
def every_history_is_sent_again(request, monkeypatch):
    """Whichever surface a test drives, the model must accept the history of each outcome."""
    states, init = [], Outcome.__init__

    def collect(outcome, *arguments, **keywords):
        init(outcome, *arguments, **keywords)
        if outcome.messages:  # a policy's test of one event has no history
            states.append(json.dumps(outcome.state, default=str))  # at once, since a test may edit it

    if not request.node.get_closest_marker("unsendable_history"):
        monkeypatch.setattr(Outcome, "__init__", collect)
    yield
    for state in states:
        refusal = refusal_of(json.loads(state))
        assert refusal is None, f"the test ended with a history that the API refuses: {refusal}"


def refusal_of(state):
    """Why the model refuses a state's history, sent as it stands after its mends, or None if it accepts it."""
    request = {"messages": state["messages"], "tools": state["tools"], "container": "any"}
    if state["system"]:
        request["system"] = state["system"]
    body = json.dumps(mended(request, state["run"].get("chat", {}).get("mends", [])))
    model = ScriptedModel(["Accepted."])
    model.handler(httpx2.Request("POST", "http://127.0.0.1/v1/messages", content=body))
    return next(iter(model.rejected), None)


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
