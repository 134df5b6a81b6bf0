import asyncio
import threading

import anthropic
import httpx2
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.trace import StatusCode

from policyloop import Tool, ToolError
from policyloop.integrations import otel
from policyloop.testing import ScriptedModel, api_error, call, cut, stream_error
from tests.integrations.test_clouds import Cloud
from tests.support.runs import MODEL, READS, TASK, Shop, engine_for, rule

REQUEST = {"model": MODEL, "max_tokens": 9, "messages": TASK}
AGENT = "invoke_agent shop"


class Traces(SpanProcessor):
    def __init__(self):
        self.started, self.ended = [], []
        self.provider, self.reader = TracerProvider(), InMemoryMetricReader()
        self.provider.add_span_processor(self)
        self.span = self.provider.get_tracer("test").start_as_current_span

    def on_start(self, span, parent_context=None):
        self.started.append(span)

    def on_end(self, span):
        self.ended.append(span)

    def engine(self, policy="", **options):
        meters = MeterProvider([self.reader])
        telemetry = otel.OpenTelemetry(tracer_provider=self.provider, meter_provider=meters, **options)
        return engine_for(f'name = "shop"\n{policy}', telemetry=telemetry)

    def model(self, script):
        """The SDK makes its own chat spans."""
        model, options = ScriptedModel(script), {"api_key": "x", "open_telemetry": {"tracer_provider": self.provider}}
        transport = httpx2.MockTransport(model.handler)
        model.client = lambda: anthropic.Anthropic(http_client=httpx2.Client(transport=transport), **options)
        model.async_client = lambda: anthropic.AsyncAnthropic(
            http_client=httpx2.AsyncClient(transport=transport), **options
        )
        return model

    def paths(self):
        by_id = {span.context.span_id: span for span in self.started}

        def path(span):
            name = "chat" if span.attributes.get("gen_ai.operation.name") == "chat" else span.name
            return f"{path(by_id[span.parent.span_id])} > {name}" if span.parent else name

        return sorted(map(path, self.started))

    def named(self, name):
        return [span for span in self.ended if span.name == name]

    def counts(self, name, *keys):
        (scope,) = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        (metric,) = (each for each in scope.metrics if each.name == name)
        return {tuple(map(point.attributes.get, keys)): point.value for point in metric.data.data_points}


@pytest.fixture
def traces(caplog):
    traces = Traces()
    yield traces
    assert sorted(span.name for span in traces.ended) == sorted(span.name for span in traces.started)
    assert [each.message for each in caplog.get_records("call") if each.name.startswith("opentelemetry")] == []


def test_spans_nest_in_parallel_tools(run, traces):
    both = threading.Barrier(2, timeout=10)

    def plain():
        with traces.span("query"):
            both.wait()

    async def awaited():
        with traces.span("fetch"):
            await asyncio.to_thread(both.wait)

    with traces.span("request"):
        model = traces.model([[call("plain"), call("awaited")], "Done."])
        outcome = run(model, [plain, awaited], engine=traces.engine(READS))
        with traces.span("after"):
            pass
    inner = ["chat", "chat", "execute_tool awaited", "execute_tool awaited > fetch"]
    inner += ["execute_tool plain", "execute_tool plain > query"]
    expected = ["request", "request > after", f"request > {AGENT}", *(f"request > {AGENT} > {each}" for each in inner)]
    assert traces.paths() == expected
    (agent,) = traces.named(AGENT)
    assert agent.attributes["gen_ai.usage.output_tokens"] == outcome.usage.output_tokens
    assert agent.attributes["policyloop.run_id"] == outcome.run_id
    assert agent.status.status_code is StatusCode.UNSET


def test_a_sub_agent_is_inside_its_tool(run, traces):
    engine = traces.engine()

    def delegate():
        return engine.run(traces.model(["Found."]).client(), **REQUEST).text

    run(traces.model([call("delegate"), "Done."]), [delegate], engine=engine)
    assert traces.paths()[-1] == f"{AGENT} > execute_tool delegate > {AGENT} > chat"


def test_an_own_loop_is_traced(traces):
    client = traces.model([call("lookup", {"key": "a"}), "Done."]).client()
    with traces.engine().guard(tools=Shop().tools, **REQUEST) as guard:
        while not guard.done:
            guard.step(client.messages.create(**guard.request))
    assert traces.paths() == [AGENT, f"{AGENT} > chat", f"{AGENT} > chat", f"{AGENT} > execute_tool lookup"]


def test_each_attempt_is_a_span_and_each_decision_an_event(run, traces):
    model = traces.model([api_error(529), stream_error(), cut("Half"), call("lookup", {"key": "a"}), "Done."])
    outcome = run(model, Shop(TimeoutError()).tools, engine=traces.engine(READS))
    attempts = [span.attributes for span in traces.named("execute_tool lookup")]
    assert [(each["policyloop.attempt"], each.get("error.type")) for each in attempts] == [(1, "timeout"), (2, None)]
    heard = [event.attributes["policyloop.rule"] for event in traces.named(AGENT)[0].events]
    assert heard == [decision.rule for decision in outcome.decisions]
    assert traces.counts("policyloop.decisions", "policyloop.action", "policyloop.rule", "gen_ai.tool.name") == {
        ("retry", "retry.overloaded", None): 2,
        ("retry", "retry.transient", None): 1,
        ("retry", "retry.transient", "lookup"): 1,
        ("complete", "model.end_turn", None): 1,
    }
    assert traces.counts("policyloop.attempts", "error.type") == {("timeout",): 1, (None,): 1}
    assert traces.counts("policyloop.runs", "policyloop.status") == {("completed",): 1}


def test_tool_names_in_counters_are_bounded(run, traces, monkeypatch):
    monkeypatch.setattr(otel, "MAX_TOOL_NAMES", 2)
    tools = [Tool(lambda: 1 / 0, f"real{n}") for n in range(4)]
    script = [[call(f"invented{n}") for n in range(5)], [call(tool.name) for tool in tools], "Done."]
    run(script, tools, engine=traces.engine())
    expected = {("_OTHER",): 7, ("real0",): 1, ("real1",): 1, (None,): 1}
    assert traces.counts("policyloop.decisions", "gen_ai.tool.name") == expected


@pytest.mark.parametrize("content", [False, True])
def test_content_is_left_out_unless_asked_for_and_then_scrubbed(run, traces, content, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", secret := "q8Zr2LmX0pTn5Vb7")
    script = [call("lookup", {"key": f"Ada {secret}"}), call("charge", {"amount": 1, "note": "Ada"}), "Bye, Ada."]
    policy = rule("tool_error", "feedback", "int(call.input.note) > 0")
    run(script, Shop(None, ToolError("Ada is broke")).tools, engine=traces.engine(policy, content=content))
    exported = "".join(span.to_json() for span in traces.ended)
    assert ("Ada" in exported, "value of Ada" in exported, "Ada is broke" in exported) == (content,) * 3
    assert secret not in exported


def test_a_trip_is_an_error(run, traces):
    outcome = run([call("lookup", {"key": "a"})], Shop().tools, engine=traces.engine(rule("tool_call", "trip")))
    (agent,) = traces.ended
    assert (agent.status.status_code, agent.attributes["error.type"]) == (StatusCode.ERROR, "it")
    assert agent.attributes["policyloop.dead_letter_id"] == outcome.dead_letter_id


def test_cancellation_ends_every_span(traces):
    async def main():
        began = asyncio.Barrier(3)

        async def hang(n: int):
            await began.wait()
            await asyncio.Event().wait()

        client = traces.model([[call("hang", {"n": 1}), call("hang", {"n": 2})]]).async_client()
        task = asyncio.create_task(traces.engine(READS).arun(client, tools=[hang], **REQUEST))
        await began.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert [span.attributes["error.type"] for span in traces.named("execute_tool hang")] == ["interrupted"] * 2
    assert traces.counts("policyloop.runs", "policyloop.rule") == {("engine.cancelled",): 1}


def test_a_mistake_of_set_up_ends_its_span(run, traces):
    with pytest.raises(anthropic.AuthenticationError):
        run([api_error(401)], engine=traces.engine())
    assert traces.named(AGENT)[0].attributes["error.type"] == "AuthenticationError"


@pytest.mark.parametrize(("cloud_name", "provider"), [("Bedrock", "aws.bedrock"), ("Vertex", "gcp.vertex_ai")])
def test_a_span_names_the_cloud_as_its_provider(cloud_name, provider):
    traces, cloud = Traces(), Cloud(cloud_name, ["Done."])
    traces.engine().run(cloud.client(), **cloud.task)
    assert [span.attributes["gen_ai.provider.name"] for span in traces.ended if span.name == AGENT] == [provider]
