"""Plays recorded runs again under a policy, and says where it would have stepped in."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

from policyloop.checks.content import Json
from policyloop.policy import Policy
from policyloop.session import ENDINGS, Decision, Price, Signature, State, Trace, events, new_state
from policyloop.tooling.offline import OfflineSession, free, prices_of, signature
from policyloop.tooling.replay.player import Player
from policyloop.tooling.replay.recording import RecordedRun, Recording, calls_in, turns_in
from policyloop.tooling.replay.unknowns import CUT_SHORT, OTHER_RUNS, settings_not_judged, without

# The engine's own rules by which a policy stops a run. Its others tell of what the model or the host did.
_POLICY_STOPS = ("model.request_failed", "model.call_as_text", "model.empty_reply", "engine.server_tool")


@dataclass
class Replayed:
    """One run. Its `status` is "unknown" if the record cannot tell how it would have ended."""

    status: str
    rule: str
    reason: str
    turn: int
    recorded_turns: int
    recorded_calls: int
    turns_saved: int
    decisions: list[Decision]
    shadow_decisions: list[Decision]
    not_judged: list[str]
    tools: list[str]  # those that it called, or tried to

    @property
    def is_stopped(self) -> bool:
        """By the policy, and not by the model or from outside."""
        is_ours = self.rule in _POLICY_STOPS or not self.rule.startswith(("model.", "engine."))
        return is_ours and self.status in ("summarized", "tripped")


class Replayer:
    def __init__(self, policy: Policy, context: Json | None = None, trace: Trace | None = None) -> None:
        """`context` gives the values that a recording lacks."""
        self.policy = policy
        self._context = context or {}
        self._trace = trace
        self._not_judged: set[str] = set()
        self._without = lru_cache(partial(without, policy, not_judged=self._not_judged))
        self._settings_not_judged = lru_cache(partial(settings_not_judged, policy))

    def replay(self, recording: Recording) -> Iterator[Replayed]:
        """Each run goes on from what the last one left. Raises ValueError for a bad context or a bad schema."""
        state = recording.start.fork() if recording.start else new_state()
        for run in recording.runs:
            yield self._replay(recording, run, state)

    def _replay(self, recording: Recording, run: RecordedRun, state: State) -> Replayed:
        configured, started = run.events[:2]
        assert isinstance(configured, events.Configured) and isinstance(started, events.RunStarted)
        is_own_policy = run.revision == self.policy.revision
        unknown = recording.unknown | self._missing_context(started.context)
        if not is_own_policy:
            unknown |= recording.unknown_to_others | {OTHER_RUNS}
        price = None if "run.cost_usd" in unknown else self._price(configured.request)
        if price is None:
            unknown |= {"run.cost_usd"}

        policy, calls = self._without(unknown), calls_in(run.events)
        session = OfflineSession(policy, _tools(configured, set(calls.values())), price or free, state, self._trace)
        session.setup.effects, session.setup.places = configured.effects, run.places
        player = Player(session, partial(self._fitting_context, policy), is_own_policy=is_own_policy)
        self._not_judged.clear()
        player.play(run.events)

        ending, turn, turns = state.run.ending, state.run.turn, turns_in(run.events)
        tools = tuple(sorted(state.run.calls_by_tool))
        not_judged = self._not_judged | player.not_judged | self._settings_not_judged(unknown, tools)
        if not ending and turn < turns:
            not_judged.add(CUT_SHORT)
        # The API would not have been offered such a tool, so the model would have done something else.
        barred = {past.tool for past in state.memory.history[state.run.first_call :] if past.is_server}
        barred = {tool for tool in barred if not policy.tool(tool).allow}
        decisions = sorted([*player.questions, *state.decisions], key=lambda each: each.turn)
        return Replayed(
            status=ENDINGS[ending.action] if ending else "unknown",
            rule=ending.rule if ending else "",
            reason=ending.reason if ending else player.why_unknown,
            turn=turn,
            recorded_turns=turns,
            recorded_calls=len(calls),
            turns_saved=max(0, turns - turn - (ending.action == "summarize")) if ending else 0,
            decisions=decisions,
            shadow_decisions=state.run.shadow_decisions,
            not_judged=sorted(not_judged | ({"tools.allow"} if barred else set())),
            tools=sorted({*tools, *barred, *(each.tool for each in decisions)} - {""}),
        )

    def _missing_context(self, recorded: Json) -> set[str]:
        required = (name for name, each in self.policy.context.items() if each.default is None)
        return {f"context.{name}" for name in required if name not in recorded and name not in self._context}

    def _fitting_context(self, policy: Policy, recorded: Json) -> Json:
        given = self._context | recorded
        return policy.check_context({name: given[name] for name in policy.context if name in given})

    def _price(self, request: Json) -> Price | None:
        try:
            return prices_of(self.policy, str(request.get("model", "")), request.get("inference_geo") or "")
        except LookupError:
            return None


def _tools(configured: events.Configured, called: set[str]) -> dict[str, Signature] | None:
    """Only the schemas of tools that were called are compiled: most records list many more."""
    schemas = {each["name"]: each.get("input_schema") for each in configured.tools if "name" in each}
    tools = {
        name: signature(name, schema if name in called else None, configured.effects.get(name))
        for name, schema in schemas.items()
    }
    return tools or None
