"""Decides whether a call may run: its input, the budget, earlier writes, the rules, a person's word, the breaker."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from policyloop.cel import CelError
from policyloop.cel.spelling import nearest
from policyloop.checks.content import Json
from policyloop.checks.fingerprint import digest, identifying, without_nulls
from policyloop.checks.schema_defaults import filled
from policyloop.checks.violation import Violation, as_json
from policyloop.core.breaker import Breakers
from policyloop.core.budget import Meter, Spent
from policyloop.core.call import Call, Signature, Turn
from policyloop.core.decision import Action, PendingCall
from policyloop.core.judge import Judge, Match
from policyloop.core.memory import Loops, Memory
from policyloop.policy import ToolPolicy
from policyloop.policy.variables import ErrorFacts, ErrorKind, PastCall, ToolFacts

_ANY_INPUT = Signature()
_MAX_TOOLS_NAMED = 30
_MIN_DIAGNOSTIC_CHARS = 10_000  # a tool's small cap is for its results, and must not hide a violation
_DOUBTED = "An identical call earlier may already have taken effect: its outcome is unknown."


class Verdict(NamedTuple):
    """Why a call does not simply run."""

    action: Action
    rule: str
    reason: str
    match: Match | None = None


class Gate:
    def __init__(
        self,
        judge: Judge,
        meter: Meter,
        memory: Memory,
        loops: Loops,
        breakers: Breakers,
        tools: Mapping[str, Signature] | None,
    ) -> None:
        """With no `tools`, every name and input passes."""
        self.tools = tools
        self.twins: dict[int, tuple[Json, set[str]]] = {}  # the aliases of earlier writes, by their identity
        self._judge, self._meter, self._memory, self._loops, self._breakers = judge, meter, memory, loops, breakers

    def policy_of(self, tool: str) -> ToolPolicy:
        signature = self.tools.get(tool, _ANY_INPUT) if self.tools else _ANY_INPUT
        return self._judge.policy.tool(tool, declared=signature.effect, claimed=signature.claimed_effect)

    def read(self, block: Json, cut_off: bool = False) -> Call:
        """A `tool_use` block as a call, already answered if it is invalid."""
        name, given = block["name"], block.get("input")
        signature = _ANY_INPUT if self.tools is None else self.tools.get(name)
        schema, defaults, *_ = signature or _ANY_INPUT
        policy = self.policy_of(name)
        given, violations = schema.check(given) if schema and not cut_off else (given, [])
        input = given if isinstance(given, dict) and not cut_off else {}
        call = Call(
            block["id"],
            input,
            tool=ToolFacts(name, policy.effect),
            policy=policy,
            turn=self._meter.facts.turn,
            given=input,
        )
        if defaults and not violations:
            call.input = filled(input, defaults, defaults)
        call.fingerprint = self._fingerprint(call)
        if cut_off:
            self._reject(call, "invalid_input", "The reply was cut off at max_tokens, so the call was not run.")
            self.note(call, "cut-off")
        elif signature is None:
            self._reject(call, "unknown_tool", _no_such_tool(name, list(self.tools or ())))
        elif violations:
            lines = ["The call was not run, because its input is invalid.", *(f"- {each}" for each in violations)]
            self._reject(call, "invalid_input", "\n".join(lines), violations)
        elif input is not given:
            self._reject(call, "invalid_input", f"The input must be an object, and is {as_json(given)}.")
        return call

    def questions(self, turn: Turn) -> list[PendingCall]:
        """The calls that need a person, found by a dry run in which each earlier call succeeds."""
        if not any(_may_ask(call) for call in turn.calls):
            return []
        history, assumed, pending = self._memory.history, [], []
        start = len(history)
        for call in turn.calls:
            call.prior_failures = self._loops.prior_failures.get(call.fingerprint, 0)
            verdict = self._verdict(call) if call.status == "new" else None
            runs = call.status == "new" and (verdict is None or verdict.action == "ask")
            if verdict and verdict.action in ("trip", "summarize"):
                break
            if verdict and verdict.action == "ask":
                exact = digest(call.tool.name, call.input)
                pending.append(PendingCall(call.id, call.tool.name, call.input, verdict.rule, verdict.reason, exact))
            history.append(PastCall(call.tool.name, call.input, runs))
            if runs:
                assumed.append(call)
                self._meter.count_call(call.tool.name)
        del history[start:]
        for call in assumed:
            self._meter.count_call(call.tool.name, -1)
        return pending

    def admit(self, call: Call, turn: Turn, now: float) -> bool:
        """Whether the call runs. One that does is charged; one that does not is answered."""
        call.prior_failures = self._loops.prior_failures.get(call.fingerprint, 0)
        if call.status != "new":
            return False
        if self._judge.ending:
            self.skip(call, self._judge.ending.rule, "the run has ended")
        elif turn.write_unknown and call.tool.effect != "read":
            self.skip(call, "engine.unknown_write", "the outcome of an earlier write in this turn is unknown")
        elif turn.answers.get(call.id) is False:
            self._refuse(call, Verdict("feedback", "engine.denied", "A person declined it."))
        elif (verdict := self._verdict(call)) and not (verdict.action == "ask" and turn.answers.get(call.id)):
            self._refuse(call, verdict)
        elif self._has_key(call) and not self._breaker_is_open(call, now):
            if call.policy.on_unknown == "warn" and self._is_doubted(call):
                self._judge.decide("warn", "engine.unknown_write", _DOUBTED, call)
                call.notes.append(_DOUBTED)
            self._meter.count_call(call.tool.name)
            return True
        return False

    def skip(self, call: Call, rule: str, why: str) -> None:
        reason = f"The call was not run, because {why}."
        self._judge.decide("skip", rule, reason, call)
        call.status, call.error = "skipped", ErrorFacts(message=reason)

    def exhaust(self, spent: Spent, call: Call | None = None) -> None:
        budget = self._judge.policy.budget
        self._judge.decide(budget.on_exhausted, *spent, call, dlq=budget.dlq)
        if call and call.status == "new":
            call.status, call.error = "skipped", ErrorFacts(message=f"The call was not run. {spent[1]}")

    def note(self, call: Call, hint: str) -> None:
        """Add one of the hints that the engine sends itself."""
        if text := self._judge.render(self._judge.policy.hints[hint], self._judge.about(call, error=call.error), call):
            call.notes.append(text)

    def breaker_key(self, call: Call) -> str:
        program = call.policy.breaker.key if call.policy.breaker else None
        key = self._judge.value("breaker.key", program, self._judge.about(call), call, None) if program else None
        return digest(call.tool.name, key)

    def _verdict(self, call: Call) -> Verdict | None:
        policy = call.policy
        if spent := self._meter.blocks_call():
            return Verdict(self._judge.policy.budget.on_exhausted, *spent)
        ruled = None
        if policy.call_rules and (match := self._judge.first_match(policy.call_rules, self._judge.about(call))):
            rule, broken = match
            ruled = Verdict("feedback" if broken else rule.action, rule.id, "" if broken else rule.reason, match)
            if ruled.action != "ask":
                return ruled
            ruled = ruled._replace(reason=rule.reason or f"The rule {rule.id} asks for approval.")
        if policy.max_calls is not None and self._meter.calls_by_tool.get(call.tool.name, 0) >= policy.max_calls:
            return Verdict("feedback", "tools.max_calls", f"A run may call this tool {policy.max_calls} times at most.")
        if policy.on_unknown != "warn" and self._is_doubted(call):
            return Verdict("ask" if policy.on_unknown == "ask" else "feedback", "engine.unknown_write", _DOUBTED)
        return ruled

    def _refuse(self, call: Call, verdict: Verdict) -> None:
        action, rule, reason, match = verdict
        if rule.startswith("budget."):
            self.exhaust((rule, reason), call)
            return
        if action == "ask":  # it came up only once the turn had begun, when it is too late to pause
            action, reason, match = "feedback", "It needs a person's approval. Ask for it in a turn of its own.", None
        call.status = "refused"
        call.error = ErrorFacts("denied", message=f"The call was not run. {reason or 'The policy does not allow it.'}")
        if match:
            self._judge.apply(match, self._judge.about(call), call, call)
        else:
            self._judge.decide(action, rule, reason, call)
            if reason == _DOUBTED:
                self.note(call, "outcome-unknown")

    def _is_doubted(self, call: Call) -> bool:
        return call.tool.effect == "write" and self._twin_in(self._memory.unknown_writes, call) is not None

    def _twin_in(self, writes: list[Json], call: Call) -> Json | None:
        """The earlier write that is the same as this call, under this policy and these tools."""
        aliases = None
        for write in [each for each in writes if each["tool"] == call.tool.name]:
            if id(write) not in self.twins:
                twin = self.read({"id": "", "name": write["tool"], "input": write["input"]})
                self.twins[id(write)] = write, self._aliases(twin)
            aliases = aliases or self._aliases(call)
            if write["input"] == call.input or not aliases.isdisjoint(self.twins[id(write)][1]):
                return write
        return None

    def _aliases(self, call: Call) -> set[str]:
        """Calls are the same if their fingerprints are, or what the tool would get, or the policy's keys."""
        policy, read = call.policy, call.input
        with suppress(Exception):  # the tool's own validators, which may raise anything
            read = parse(call.given) if (parse := self._signature(call).parse) else read
        aliases = {call.fingerprint, digest(identifying(without_nulls(read), policy.fingerprint))}
        if policy.idempotency_key:
            with suppress(CelError):
                aliases.add(digest("key", policy.idempotency_key.evaluate(self._judge.about(call))))
        return aliases

    def _signature(self, call: Call) -> Signature:
        return self.tools.get(call.tool.name, _ANY_INPUT) if self.tools else _ANY_INPUT

    def _has_key(self, call: Call) -> bool:
        """Give the call its idempotency key: the same until it succeeds, even if it is asked for under a new id."""
        if program := call.policy.idempotency_key:
            key = self._judge.value("idempotency_key", program, self._judge.about(call), call, "")
            call.idempotency_key = key if isinstance(key, str) else digest(key)[:32]
            if not call.idempotency_key:
                self._refuse(call, Verdict("feedback", "tools.idempotency_key", "It has no idempotency key."))
        elif self._signature(call).wants_key:
            earlier = self._twin_in(self._memory.open_keys, call)
            call.idempotency_key = earlier["key"] if earlier else self._memory.new_key(call)
        return call.status == "new"

    def _breaker_is_open(self, call: Call, now: float) -> bool:
        breaker = call.policy.breaker
        if not breaker or not (wait := self._breakers.closed_in(self.breaker_key(call), breaker, now)):
            return False
        message = "The call was not run, because this tool keeps failing."
        call.status = "failed"
        call.error = ErrorFacts("unavailable", message=message, breaker_open=True, retry_after_seconds=wait)
        return True

    def _fingerprint(self, call: Call) -> str:
        rule, input = call.policy.fingerprint, call.input
        if rule.key:
            return digest(
                call.tool.name, self._judge.value("fingerprint.key", rule.key, self._judge.about(call), call, input)
            )
        return digest(call.tool.name, identifying(input, rule))

    def _reject(self, call: Call, kind: ErrorKind, message: str, violations: Sequence[Violation] = ()) -> None:
        message = self._judge.clean(message, max(call.policy.max_result_chars, _MIN_DIAGNOSTIC_CHARS))
        places = [(each.field, self._judge.scrub(each.value)) for each in violations] or [("", "")]
        call.status = "invalid"
        call.error, *call.other_errors = [ErrorFacts(kind, message=message, field=at, value=got) for at, got in places]


def _may_ask(call: Call) -> bool:
    rules = call.policy.call_rules
    return call.policy.on_unknown == "ask" or bool(rules and rules[-1].action == "ask")  # `ask` rules come last


def _no_such_tool(name: str, known: list[str]) -> str:
    advice = f" The nearest is {as_json(guess)}." if (guess := nearest(name, known)) else ""
    listing = f" The tools are: {', '.join(known)}." if 0 < len(known) <= _MAX_TOOLS_NAMED else ""
    return f"There is no tool named {as_json(name)}.{advice}{listing}"
