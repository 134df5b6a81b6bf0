"""Spans and counters for OpenTelemetry, named by its GenAI conventions: `Engine(telemetry=OpenTelemetry())`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import cached_property
from importlib.metadata import version
from typing import Any

from policyloop.checks.content import capped, text_of
from policyloop.loop.events import AttemptEnded, Event, Finished
from policyloop.loop.outcome import Outcome
from policyloop.loop.reporter import Tracer
from policyloop.loop.runner import Runner
from policyloop.session import Call, Decision

try:
    from opentelemetry import context as ambient
    from opentelemetry import metrics, trace
except ImportError as error:
    raise ImportError("OpenTelemetry needs its API package: pip install 'policyloop[otel]'") from error

MAX_TOOL_NAMES = 500
MAX_CONTENT_CHARS = 10_000
_OTHER = "_OTHER"
_PROVIDERS = {"aws": "aws.bedrock", "google": "gcp.vertex_ai"}


class OpenTelemetry:
    """Uses the global providers unless given others. `content` adds inputs, results and error text, scrubbed."""

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        content: bool = False,
    ) -> None:
        self.content = content
        self.tracer = trace.get_tracer("policyloop", version("policyloop"), tracer_provider)
        counter = metrics.get_meter("policyloop", version("policyloop"), meter_provider).create_counter
        self.runs = counter("policyloop.runs", "{run}", "Runs that ended.")
        self.decisions = counter("policyloop.decisions", "{decision}", "Decisions of the policy and the engine.")
        self.shadow_decisions = counter("policyloop.shadow_decisions", "{decision}", "Decisions that changed nothing.")
        self.attempts = counter("policyloop.attempts", "{attempt}", "Attempts of a tool that ended.")
        self._tool_names: set[str] = set()

    def __call__(self, runner: Runner) -> Tracer:
        return _Run(self, runner)

    def label(self, tool: str, is_known: bool) -> str:
        """Models invent names, and hosts generate them. Each would be a time series for good."""
        if is_known and len(self._tool_names) < MAX_TOOL_NAMES:
            self._tool_names.add(tool)
        return tool if tool in self._tool_names else _OTHER


class _Run:
    def __init__(self, telemetry: OpenTelemetry, runner: Runner) -> None:
        self._telemetry, self._runner, self._session = telemetry, runner, runner.session
        self._agent = {"gen_ai.agent.name": runner.session.policy.name}
        self._attempts: dict[str, tuple[trace.Span, Call]] = {}
        self._is_active = False

    @cached_property
    def _span(self) -> trace.Span:
        """Begun on first use, since a run whose set-up is refused would never end it."""
        session = self._session
        attributes = {
            **self._agent,
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.provider.name": _PROVIDERS.get(self._runner.provider, "anthropic"),
            "gen_ai.request.model": self._runner.request.get("model"),
            "gen_ai.conversation.id": session.state.name or session.state.chat_id,
            "policyloop.run_id": session.state.run.id,
            "policyloop.policy.revision": session.policy.revision,
        }
        return self._telemetry.tracer.start_span(f"invoke_agent {session.policy.name}", attributes=_given(attributes))

    @contextmanager
    def active(self) -> Iterator[None]:
        self._is_active = True
        try:
            # An exception's text is content, and has not been scrubbed.
            with trace.use_span(self._span, record_exception=False, set_status_on_exception=False):
                yield
        except BaseException as error:
            _fail(self._span, type(error).__name__)
            raise
        finally:
            self._end()

    def attempt(self, call: Call, context: Context) -> None:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.tool,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.id,
            "policyloop.tool.effect": call.effect,
            "policyloop.attempt": call.attempt,
        }
        parent = trace.set_span_in_context(self._span)
        span = self._telemetry.tracer.start_span(f"execute_tool {call.tool}", parent, attributes=_given(attributes))
        self._attempts[call.id] = span, call
        context.run(ambient.attach, trace.set_span_in_context(span))  # the context ends with the attempt

    def hear(self, event: Event) -> None:
        if isinstance(event, Decision):
            self._decided(event)
        elif isinstance(event, AttemptEnded):
            self._end_attempt(event.call_id, event.kind)
        elif isinstance(event, Finished):
            self._finished(event.outcome)

    def shadowed(self, decision: Decision) -> None:
        self._decided(decision, is_shadow=True)

    def _decided(self, decision: Decision, *, is_shadow: bool = False) -> None:
        tool = decision.tool and self._telemetry.label(decision.tool, decision.tool in self._runner.toolbox.signatures)
        labels = {"policyloop.action": decision.action, "policyloop.rule": decision.rule, "gen_ai.tool.name": tool}
        counter = self._telemetry.shadow_decisions if is_shadow else self._telemetry.decisions
        counter.add(1, _given(self._agent | labels))
        details = {
            "policyloop.turn": decision.turn,
            "gen_ai.tool.call.id": decision.call_id,
            "error.type": decision.kind,
        }
        if self._telemetry.content:  # even a reason can quote an input or an error
            details |= {f"policyloop.{name}": getattr(decision, name) for name in ("reason", "error", "hint")}
        self._span.add_event(
            "policyloop.shadow_decision" if is_shadow else "policyloop.decision", _given({**labels, **details})
        )

    def _end_attempt(self, call_id: str, kind: str) -> None:
        if call_id not in self._attempts:
            return
        span, call = self._attempts.pop(call_id)
        labels = {"gen_ai.tool.name": self._telemetry.label(call.tool, True), "error.type": kind}
        self._telemetry.attempts.add(1, _given(self._agent | labels))
        if kind:
            _fail(span, kind)
            span.set_attribute("policyloop.outcome_unknown", call.is_unknown)
        if self._telemetry.content and span.is_recording():
            texts = {"arguments": json.dumps(call.input, ensure_ascii=False), "result": text_of(call.content)}
            for name, text in _given(texts).items():
                span.set_attribute(
                    f"gen_ai.tool.call.{name}", capped(self._session.setup.scrub(text), MAX_CONTENT_CHARS)
                )
        span.end()

    def _finished(self, outcome: Outcome) -> None:
        labels, usage = {"policyloop.status": outcome.status, "policyloop.rule": outcome.rule}, outcome.new_usage
        self._telemetry.runs.add(1, self._agent | labels)
        cached = usage.cache_read_input_tokens + usage.cache_creation_input_tokens
        details = {
            "policyloop.turns": outcome.turns,
            "policyloop.dead_letter_id": outcome.dead_letter_id,
            "gen_ai.usage.input_tokens": usage.input_tokens + cached,
            "gen_ai.usage.output_tokens": usage.output_tokens,
        }
        self._span.set_attributes(_given({**labels, **details}))
        if outcome.status == "tripped":
            _fail(self._span, outcome.rule)
        if not self._is_active:
            self._end()

    def _end(self) -> None:
        for call_id in list(self._attempts):
            self._end_attempt(call_id, "interrupted")
        self._span.end()


def _fail(span: trace.Span, kind: str) -> None:
    span.set_status(trace.StatusCode.ERROR)
    span.set_attribute("error.type", kind)


def _given(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value not in (None, "")}
