"""One table of scenarios, on every surface."""

import json
import subprocess
import sys
import threading
from dataclasses import dataclass, field

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from policyloop import ToolError
from policyloop.checks.content import text_of
from policyloop.core.call import MAY_HAVE_LANDED
from policyloop.integrations.otel import OpenTelemetry
from policyloop.store import triage
from policyloop.testing import ScriptedModel, call, reply
from tests.support import hooks, surfaces
from tests.support.proxy import through_proxy
from tests.support.runs import assert_sendable, engine_for, results, rule

LOOKUP_READS = '[tools.lookup]\neffect = "read"\n'
KEY = "sk-ant-api03-" + "aB3x" * 20
DONE, FED, DOUBT = "complete model.end_turn", "feedback engine.feedback", "feedback engine.unknown_write"
REPEAT = "feedback engine.repeated_write"
WRITTEN_CALL = '<invoke name="charge"><parameter name="amount">1</parameter></invoke>'
UNTRUSTED = '"untrusted" in run.labels'


class Shop:
    """`ran` lists what really happened. Its faults are raised in turn, after the work is done."""

    def __init__(self, faults):
        self.ran, self.faults, self.closed = [], list(faults), threading.Event()

    def charge(self, amount: int) -> str:
        """Charge the card."""
        return self._work(f"charge {amount}")

    def lookup(self, key: str) -> str:
        """Look a key up."""
        return self._work(f"lookup {key}")

    def tag(self, names: list[str]) -> str:
        """Tag the order."""
        return self._work(f"tag {'+'.join(names)}")

    def mail(self, to: str, note: str = "") -> str:
        """Send a mail."""
        return self._work(f"mail {to}")

    @property
    def tools(self):
        return [self.charge, self.lookup, self.tag, self.mail]

    def _work(self, what):
        self.ran.append(what)
        fault = self.faults.pop(0) if self.faults else None
        if fault == "hang":
            self.closed.wait(0.6)
        elif isinstance(fault, Exception):
            raise fault
        return fault or f"did {what}"


def charge(amount):
    return call("charge", {"amount": amount})


def lookup(key):
    return call("lookup", {"key": key})


def mail(to, note=""):
    return call("mail", {"to": to, "note": note})


@dataclass
class Scenario:
    turns: list
    decisions: list[str]
    ran: list[str]
    policy: str = ""
    faults: tuple = ()
    context: dict = field(default_factory=dict)
    status: str = "completed"
    heard: tuple = ()  # in the last request's results
    unheard: tuple = ()
    is_stored: bool = False
    text: str | None = None  # the outcome's
    prompted: str = ""  # somewhere in the last request
    unoffered: str = ""
    shadowed: tuple = ()


SCENARIOS = {
    "writes run in the order asked": Scenario(
        [[charge(n) for n in range(6)]], [DONE], [f"charge {n}" for n in range(6)], heard=("did charge 5",)
    ),
    "a read waits for the write before it": Scenario(
        [[charge(1), lookup("a"), charge(2)]], [DONE], ["charge 1", "lookup a", "charge 2"], LOOKUP_READS
    ),
    "invalid input never runs": Scenario(
        [charge("ten"), charge([]), charge(10)], [FED, FED, DONE], ["charge 10"], heard=("invalid_input", "amount")
    ),
    "an array sent as text is decoded": Scenario([call("tag", {"names": '["a", "b"]'})], [DONE], ["tag a+b"]),
    "an unknown tool is fed back": Scenario(
        [call("chrage", {"amount": 1}), call("chrage", {"amount": 2})], [FED, FED, DONE], [], heard=("unknown_tool",)
    ),
    "an unknown tool uses no budget": Scenario(
        [call("chrage"), charge(1)], [FED, DONE], ["charge 1"], "[budget]\nmax_tool_calls = 1"
    ),
    "a cut-off call never runs": Scenario(
        [reply(charge(1), stop_reason="max_tokens")], [FED, DONE], [], heard=("shorter input",)
    ),
    "a read is retried": Scenario(
        [lookup("a")], ["retry retry.transient", DONE], ["lookup a"] * 2, LOOKUP_READS, (ConnectionResetError(),)
    ),
    "an unknown write stops later writes and is refused": Scenario(
        [[charge(1), charge(2)], charge(1)],
        [DOUBT, "skip engine.unknown_write", DOUBT, "warn repeated-failure-hint", DONE],
        ["charge 1"],
        faults=(TimeoutError(),),
        heard=(MAY_HAVE_LANDED,),
        is_stored=True,
    ),
    "an unknown write is not repeated": Scenario(
        [charge(1), charge(2), charge(1)],
        [DOUBT, DOUBT, DONE],
        ["charge 1", "charge 2"],
        faults=(TimeoutError(),),
        is_stored=True,
    ),
    "a rule trips": Scenario(
        [charge(500)], ["trip it"], [], rule("tool_call", "trip"), status="tripped", is_stored=True
    ),
    "a hung write times out": Scenario(
        [charge(1)],
        [DOUBT, DONE],
        ["charge 1"],
        '[tools.charge]\ntimeout = "300ms"',
        ("hang",),
        heard=(MAY_HAVE_LANDED,),
        is_stored=True,
    ),
    "a rule refuses a call by its context": Scenario(
        [charge(500), charge(5)],
        ["feedback it", DONE],
        ["charge 5"],
        "[context]\nlimit = 1000\n" + rule("tool_call", "feedback", "call.input.amount > context.limit", reason="Big."),
        context={"limit": 100},
        heard=("Big.",),
    ),
    "a rule sees the reads beside a call": Scenario(
        [[lookup("a"), lookup("b"), lookup("c")]],
        ["feedback it", "feedback it", DONE],
        ["lookup a"],
        LOOKUP_READS + rule("tool_call", "feedback", "size(run.history) >= 1"),
    ),
    "an error gets its hint, and is scrubbed": Scenario(
        [lookup("a")],
        ["feedback it", DONE],
        ["lookup a"],
        '[hints]\ntry = "Try another than {{ call.input.key }}."\n' + rule("tool_error", "feedback", hint="try"),
        (ToolError(f"Refused {KEY}.", kind="denied"),),
        heard=("Try another than a.",),
        unheard=(KEY,),
    ),
    "a result can be a failure": Scenario(
        [lookup("a")],
        [FED, DONE],
        ["lookup a"],
        "[tools.lookup]\nfailed_when = 'has(result.json.error)'",
        ('{"error": "no"}',),
    ),
    "a long result is capped": Scenario(
        [lookup("a")],
        [DONE],
        ["lookup a"],
        "[tools.lookup]\nmax_result_chars = 200",
        ("x" * 5000,),
        heard=("characters cut",),
        unheard=("x" * 200,),
    ),
    "a tool has a limit of calls": Scenario(
        [[charge(1), charge(2)]], ["feedback tools.max_calls", DONE], ["charge 1"], "[tools.charge]\nmax_calls = 1"
    ),
    "a breaker opens": Scenario(
        [lookup("a"), lookup("b")],
        [FED, "feedback tools.breaker", DONE],
        ["lookup a"],
        LOOKUP_READS + 'retry = []\nbreaker = { failures = 1, cooldown = "1m" }',
        (ConnectionResetError(),),
    ),
    "a repeated failure gets a hint and then a summary": Scenario(
        [lookup("a")] * 3,
        [FED, FED, "warn repeated-failure-hint", FED, "summarize repeated-failure"],
        ["lookup a"] * 3,
        faults=(ValueError("no"),) * 3,
        status="summarized",
        heard=("has now failed in 2 turns",),
        is_stored=True,
    ),
    "a repeated success gets a hint": Scenario(
        [lookup("a")] * 3, ["warn repeated-success-hint", DONE], ["lookup a"] * 3, heard=("succeeded in 3 turns",)
    ),
    "a trip skips the rest and stores the run": Scenario(
        [[charge(1), charge(500), charge(2)]],
        ["trip it", "skip it"],
        ["charge 1"],
        rule("tool_call", "trip", "call.input.amount > 100"),
        status="tripped",
        is_stored=True,
    ),
    "turns run out": Scenario(
        [charge(1), charge(2), charge(3)],
        ["summarize budget.max_turns"],
        ["charge 1", "charge 2"],
        "[budget]\nmax_turns = 2",
        status="summarized",
    ),
    "tokens run out, cached ones included": Scenario(
        [reply(charge(1), usage={"cache_read_input_tokens": 30_000, "cache_creation_input_tokens": 30_000})],
        ["summarize budget.max_total_tokens"],
        [],
        "[budget]\nmax_total_tokens = 50_000",
        status="summarized",
    ),
    "dollars run out": Scenario(
        [reply(charge(n), usage={"input_tokens": 600_000}) for n in range(3)],
        ["trip budget.max_cost_usd"],
        ["charge 0"],
        '[budget]\nmax_cost_usd = 1.0\non_exhausted = "trip"\n'
        '[prices."claude-sonnet-5-6"]\ninput_mtok = 1\noutput_mtok = 1',
        status="tripped",
        is_stored=True,
    ),
    "an answer is cut off": Scenario(
        [reply("It is", stop_reason="max_tokens")], ["truncate model.max_tokens"], [], status="truncated"
    ),
    # The safe defaults.
    "a write is not repeated in one reply": Scenario([[charge(1), charge(1)]], [REPEAT, DONE], ["charge 1"]),
    "a write is not repeated after a read": Scenario(
        [charge(1), lookup("a"), charge(1)],
        [REPEAT, DONE],
        ["charge 1", "lookup a"],
        heard=("The earlier result was: did charge 1",),
    ),
    "a write is repeated after another": Scenario(
        [charge(1), charge(2), charge(1)], [DONE], ["charge 1", "charge 2", "charge 1"]
    ),
    "a policy allows repeats": Scenario(
        [charge(1), charge(1)], [DONE], ["charge 1"] * 2, '[tools.charge]\non_repeat = "allow"'
    ),
    "once holds after another write": Scenario(
        [charge(1), charge(2), charge(1)],
        ["feedback tools.once", DONE],
        ["charge 1", "charge 2"],
        "[tools.charge]\nonce = true",
    ),
    "a reworded unknown write is the same write": Scenario(
        [mail("a@example.com", "try 1"), mail("a@example.com", "try 2"), mail("b@example.com")],
        [DOUBT, DOUBT, DONE],
        ["mail a@example.com", "mail b@example.com"],
        faults=(TimeoutError(),),
        is_stored=True,
    ),
    "two outages in a row close a tool": Scenario(
        [charge(1), charge(2), charge(3)],
        [DOUBT, DOUBT, "feedback engine.tool_closed", DONE],
        ["charge 1", "charge 2"],
        faults=(TimeoutError(), TimeoutError()),
        is_stored=True,
    ),
    "an error that names a 504 is unknown": Scenario(
        [charge(1), charge(1)],
        [DOUBT, DOUBT, "warn repeated-failure-hint", DONE],
        ["charge 1"],
        faults=(RuntimeError("vendor returned 504"),),
        is_stored=True,
    ),
    "a likely read with new results is progress": Scenario(
        [lookup("job")] * 6, [DONE], ["lookup job"] * 6, faults=tuple(f"{n}0%" for n in range(1, 7))
    ),
    "the same error under new inputs gets a hint and then a summary": Scenario(
        [lookup(key) for key in "abcde"],
        [FED, FED, FED, "warn same-error-hint", FED, "warn same-error-hint", FED, "summarize same-error"],
        [f"lookup {key}" for key in "abcde"],
        faults=(ValueError("no"),) * 5,
        status="summarized",
        is_stored=True,
    ),
    "an empty reply is sent back": Scenario(
        [charge(1), reply()], ["feedback model.empty_reply", DONE], ["charge 1"], text="Done.", prompted="was empty"
    ),
    "an answer beside a call stands after empty replies": Scenario(
        [["It is paid.", charge(1)], reply(), reply()],
        ["feedback model.empty_reply", DONE],
        ["charge 1"],
        text="It is paid.",
    ),
    "a call written as text is sent back": Scenario(
        [WRITTEN_CALL, charge(1)], ["feedback model.call_as_text", DONE], ["charge 1"], prompted="as a tool call"
    ),
    # What rules can do.
    "a tool that is not allowed is not offered, and is refused": Scenario(
        [charge(1), lookup("a")],
        ["feedback tools.allow", DONE],
        ["lookup a"],
        '[tools."*"]\nallow = false\n[tools.lookup]\nallow = true',
        unoffered="charge",
    ),
    "a rewritten input is what runs": Scenario(
        [charge(500), charge(5)],
        ["rewrite it", DONE],
        ["charge 50", "charge 5"],
        rule("tool_call", "rewrite", tools=["charge"]) + "set = { amount = 'math.least(call.input.amount, 50)' }",
    ),
    "a call gets a warning, and runs": Scenario(
        [charge(1)],
        ["warn it", DONE],
        ["charge 1"],
        '[hints]\ncare = "Take care."\n' + rule("tool_call", "warn", hint="care"),
        heard=("did charge 1", "Take care."),
    ),
    "a result is redacted": Scenario(
        [lookup("a")],
        [DONE],
        ["lookup a"],
        '[tools.lookup]\nredact = ["email"]',
        ("Write to bob@example.com today.",),
        heard=("Write to",),
        unheard=("bob@example.com",),
    ),
    "a withheld result counts as done": Scenario(
        [charge(1), charge(1)],
        ["withhold it", "feedback tools.once", DONE],
        ["charge 1"],
        "[tools.charge]\nonce = true\n" + rule("tool_result", "withhold", 'result.text.contains("Elm")'),
        ("Sent to 4 Elm Street.",),
        heard=("withholds",),
        unheard=("Elm Street",),
    ),
    "a result gets a warning": Scenario(
        [lookup("a")],
        ["warn it", DONE],
        ["lookup a"],
        '[hints]\ncare = "It may be stale."\n' + rule("tool_result", "warn", hint="care"),
        heard=("did lookup a", "It may be stale."),
    ),
    "a result trips": Scenario(
        [lookup("a"), charge(1)],
        ["trip it"],
        ["lookup a"],
        rule("tool_result", "trip"),
        status="tripped",
        is_stored=True,
    ),
    "a result ends the run with a summary": Scenario(
        [lookup("a"), charge(1)], ["summarize it"], ["lookup a"], rule("tool_result", "summarize"), status="summarized"
    ),
    "a rule labels a result, and another sees the label": Scenario(
        [charge(1), lookup("a"), charge(2)],
        ["label taint", "feedback it", DONE],
        ["charge 1", "lookup a"],
        rule("tool_result", "label", id="taint", tools=["lookup"], labels=["untrusted"])
        + rule("tool_call", "feedback", UNTRUSTED, tools=["charge"]),
    ),
    "only a value from an unlabelled read is trusted": Scenario(
        [lookup("a"), call("tag", {"names": ["x"]}), mail("eve@example.com"), mail("bob@example.com")],
        ["feedback it", DONE],
        ["lookup a", "tag x", "mail bob@example.com"],
        LOOKUP_READS
        + '[tools.tag]\neffect = "read"\nlabels = ["untrusted"]\n'
        + rule("tool_call", "feedback", f"{UNTRUSTED} && !trusted(call.input.to)", tools=["mail"]),
        ("bob@example.com", "eve@example.com"),
    ),
    "a rule sees an earlier result": Scenario(
        [lookup("a"), charge(30), charge(20)],
        ["feedback it", DONE],
        ["lookup a", "charge 20"],
        rule("tool_call", "feedback", "call.input.amount > run.history[0].result.json.total", tools=["charge"]),
        ('{"total": 25}',),
    ),
    "a shadow rule changes nothing": Scenario(
        [charge(1)], [DONE], ["charge 1"], rule("tool_call", "trip", mode="shadow"), shadowed=("trip it",)
    ),
    "an answer is sent back": Scenario(
        ["It is charged.", charge(1)],
        ["feedback it", DONE],
        ["charge 1"],
        '[hints]\nact = "Charge first."\n' + rule("finish", "feedback", "size(run.history) == 0", hint="act"),
        text="Done.",
        prompted="Charge first.",
    ),
    "an answer that is never corrected trips": Scenario(
        ["No."] * 3,
        [*["feedback it"] * 3, "trip it"],
        [],
        rule("finish", "feedback"),
        status="tripped",
        is_stored=True,
    ),
    "an answer trips": Scenario([], ["trip it"], [], rule("finish", "trip"), status="tripped", is_stored=True),
}


# A session's host runs the tools, so their timeouts are its own affair.
CELLS = [(name, surface) for name in SCENARIOS for surface in surfaces.ALL]
CELLS.remove(("a hung write times out", surfaces.session))


@pytest.mark.parametrize(("name", "surface"), CELLS, ids=lambda each: getattr(each, "__name__", each))
def test_every_loop_decides_alike(name, surface):
    scenario = SCENARIOS[name]
    shop, model, engine = Shop(scenario.faults), ScriptedModel([*scenario.turns, "Done."]), engine_for(scenario.policy)
    outcome = surface(engine, model, shop.tools, scenario.context)
    shop.closed.set()

    assert model.rejected == []
    assert [f"{each.action} {each.rule}" for each in outcome.decisions] == scenario.decisions
    assert (outcome.status, shop.ran) == (scenario.status, scenario.ran)
    heard = "\n".join(text_of(result["content"]) for result in results(model.requests[-1]["messages"]))
    assert [text for text in scenario.heard if text not in heard] == []
    assert [text for text in scenario.unheard if text in heard] == []
    assert_sendable(outcome.messages)
    assert bool(outcome.dead_letter_id) == scenario.is_stored
    assert len(surfaces.letters(engine)) == scenario.is_stored
    assert scenario.text in (None, outcome.text)
    assert scenario.prompted in str(model.requests[-1]["messages"])
    assert scenario.unoffered not in [tool["name"] for request in model.requests for tool in request["tools"]]
    assert [text for text in scenario.unheard if text in json.dumps(outcome.state)] == []
    assert tuple(f"{each.action} {each.rule}" for each in outcome.shadow_decisions) == scenario.shadowed


# A proxy sees no replies, and to it each call is a turn.
NOT_ON_THE_PROXY = {
    "a read waits for the write before it",
    "a cut-off call never runs",
    "an unknown write stops later writes and is refused",
    "a trip skips the rest and stores the run",
    "tokens run out, cached ones included",
    "dollars run out",
    "an answer is cut off",
    "an empty reply is sent back",
    "an answer beside a call stands after empty replies",
    "a call written as text is sent back",
    "an answer is sent back",
    "an answer that is never corrected trips",
    "an answer trips",
}


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name not in NOT_ON_THE_PROXY])
def test_the_proxy_decides_as_the_loops_do(name):
    scenario = SCENARIOS[name]
    shop, engine = Shop(scenario.faults), engine_for(f"mcp.stop_repeats = true\n{scenario.policy}")
    decisions, said = through_proxy(engine, scenario.turns, shop.tools, scenario.context)
    shop.closed.set()

    assert (decisions, shop.ran) == ([each for each in scenario.decisions if each != DONE], scenario.ran)
    assert [text for text in scenario.heard if text not in "\n".join(said)] == []
    assert [text for text in scenario.unheard if text in "\n".join(said)] == []


# Under hooks the host checks inputs, runs the tools and makes the requests.
NOT_UNDER_HOOKS = {
    "invalid input never runs",
    "an array sent as text is decoded",
    "a cut-off call never runs",
    "a read is retried",
    "a hung write times out",
    "an error gets its hint, and is scrubbed",
    "tokens run out, cached ones included",
    "dollars run out",
    "an answer is cut off",
    "an empty reply is sent back",
    "an answer beside a call stands after empty replies",
    "a call written as text is sent back",
}


@pytest.mark.parametrize("surface", [hooks.command_hook, hooks.agent_sdk], ids=["claude_code", "agent_sdk"])
@pytest.mark.parametrize("name", [name for name in SCENARIOS if name not in NOT_UNDER_HOOKS])
def test_hooks_decide_as_the_loops_do(name, surface):
    scenario = SCENARIOS[name]
    shop, engine = Shop(scenario.faults), engine_for(scenario.policy)
    decisions, outcome, heard = hooks.through_hooks(surface, engine, scenario.turns, shop.tools, scenario.context)

    # A trip stores the run at once, so the calls after it are refused with no decision of their own.
    assert decisions == [each for each in scenario.decisions if each != "skip it"]
    assert (outcome.status, shop.ran) == (scenario.status, scenario.ran)
    assert [text for text in (*scenario.heard, scenario.prompted) if text not in heard and text != "unknown_tool"] == []
    assert [text for text in scenario.unheard if text in heard + json.dumps(outcome.state)] == []
    assert len(surfaces.letters(engine)) == scenario.is_stored
    assert scenario.text in (None, outcome.text)
    assert tuple(f"{each.action} {each.rule}" for each in outcome.shadow_decisions) == scenario.shadowed


@pytest.mark.parametrize("surface", surfaces.LOOPS, ids=lambda surface: surface.__name__)
def test_reads_run_together(surface):
    barrier = threading.Barrier(3, timeout=10)

    def lookup(key: str) -> int:
        return barrier.wait()

    model = ScriptedModel([[call("lookup", {"key": key}) for key in "abc"], "Done."])
    assert surface(engine_for(LOOKUP_READS), model, [lookup], {}).failed_calls == []


@pytest.mark.parametrize("surface", surfaces.LOOPS, ids=lambda surface: surface.__name__)
def test_the_summary_is_asked_for_with_no_tool_allowed(surface):
    shop, model = Shop(()), ScriptedModel([charge(1)], summary="So far, one charge.")
    outcome = surface(engine_for("[budget]\nmax_turns = 1"), model, [shop.charge], {})
    assert outcome.text == "So far, one charge."
    assert "no more tools can be called" in str(model.requests[-1]["messages"][-1])
    assert model.requests[-1]["tools"] == model.requests[0]["tools"]


@pytest.mark.parametrize("surface", surfaces.LOOPS, ids=lambda surface: surface.__name__)
def test_the_engine_resumes_a_letter_from_any_loop(surface):
    shop, engine = Shop((None, TimeoutError())), engine_for(rule("tool_error", "trip"))
    tripped = surface(engine, ScriptedModel([charge(1), charge(2)]), [shop.charge], {})
    model = ScriptedModel([charge(2), charge(3), "Done."])
    outcome = engine.resume(model.client(), tripped.dead_letter_id, tools=[shop.charge])
    assert (outcome.status, model.rejected, shop.ran) == ("completed", [], ["charge 1", "charge 2", "charge 3"])


@pytest.mark.parametrize("surface", surfaces.LOOPS, ids=lambda surface: surface.__name__)
def test_a_write_is_saved_before_it_runs_and_a_finished_run_leaves_nothing(surface):
    engine, saved = engine_for("[recovery]\ncheckpoints = true"), []

    def charge(amount: int) -> None:
        saved.extend(letter["unknown_write"] for letter in surfaces.letters(engine))

    surface(engine, ScriptedModel([call("charge", {"amount": 1}), "Done."]), [charge], {})
    assert (saved, surfaces.letters(engine)) == ([True], [])


@pytest.mark.parametrize("surface", surfaces.LOOPS, ids=lambda surface: surface.__name__)
def test_a_run_is_traced(surface):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    engine = engine_for('name = "shop"', telemetry=OpenTelemetry(tracer_provider=provider))
    surface(engine, ScriptedModel([charge(1), "Done."]), [Shop(()).charge], {})
    tool, agent = exporter.get_finished_spans()
    assert (tool.name, agent.name, tool.parent) == ("execute_tool charge", "invoke_agent shop", agent.context)


@pytest.mark.parametrize("surface", surfaces.LOOPS, ids=lambda surface: surface.__name__)
def test_no_redrive_takes_a_frameworks_letter_unasked(surface):
    engine = engine_for(rule("tool_call", "trip"))
    surface(engine, ScriptedModel([charge(1)]), [Shop(()).charge], {})
    assert [each.nested for each in triage.find(engine.store, triage.Filter())] == [surface in surfaces.FRAMEWORKS]


def test_importing_the_package_and_making_an_engine_loads_no_extra():
    extras = "langchain langchain_core langgraph pydantic_ai mcp opentelemetry psycopg pika boto3 anthropic"
    program = f"import sys, policyloop; policyloop.Engine(); print(*sys.modules.keys() & {extras.split()})"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "\n"


@pytest.mark.parametrize(("module", "extra"), [("pydantic_ai", "pydantic-ai"), ("langchain", "langchain")])
def test_a_missing_extra_names_its_install_command(module, extra):
    program = f"import sys; sys.modules['{module}'] = None; import policyloop.integrations.{module}"
    assert (
        f"pip install 'policyloop[{extra}]'"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )
