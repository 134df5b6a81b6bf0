"""The engine's eight promises, over random policies, replies, faults and cancellation points."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress
from itertools import pairwise

import pytest

from policyloop import CallContext, Tool, ToolError, events
from policyloop.checks.content import of_type
from policyloop.testing import ScriptedModel, api_error, call, cut, reply, stream_error, thinking
from tests.support.runs import MODEL, TASK, assert_sendable, engine_for, rule

SECRET = "sk-ant-api03-" + "Zq7x" * 12
BAIT = "{{ params.bait }}"  # would become the next line's text, were it ever taken for a template
HOOKED = "the bait was evaluated"
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}, "text": {"type": "string"}}, "required": ["n"]}
NAMES = ("read", "idempotent", "write")
LANDING = (TimeoutError, ConnectionResetError)
CONDITIONS = {
    "tool_call": ["call.input.n == 2", "call.prior_failures > 0", "call.input.absent > 1", "run.history.size() > 5"],
    "tool_error": ["error.transient", 'error.kind == "invalid_input"', "call.input.absent > 1", "call.attempt > 1"],
    "turn": ["run.turn > 5", "repeats.failures > 1", "run.history[7].ok", "run.tool_calls > 6"],
}
ACTIONS = {
    "tool_call": ["trip", "summarize", "feedback", "ask", "ask", "ask"],
    "tool_error": ["trip", "summarize", "feedback", "feedback"],
    "turn": ["trip", "summarize", "warn", "warn"],
}


def random_policy(dice):
    limit = dice.choice(
        ["max_turns = 3", "max_turns = 9", "max_tool_calls = 4", "max_total_tokens = 6000", "max_turns = 40"]
    )
    text = f"params.bait = '{HOOKED}'\nrecovery.checkpoints = {str(dice.random() < 0.2).lower()}\n"
    text += f"budget = {{ {limit}, on_exhausted = '{dice.choice(['summarize', 'trip'])}' }}\n"
    text += "hints.echo = 'About {{ run.history }}.'\n[retry.always]\nwhen = 'true'\nmax_attempts = 3\n"
    for name in NAMES:
        text += f"[tools.{name}]\neffect = '{name}'\nmax_result_chars = {dice.choice([300, 5000])}\n"
        text += dice.choice(["", "retry = ['always']\n", "max_calls = 2\n", "max_concurrency = 1\n"])
        text += dice.choice(["", "", "breaker = { failures = 2, cooldown = '9h' }\n"])
    if dice.random() < 0.2:
        text += rule("tool_call", "ask", "call.input.n == 3", "approve")
    for number in range(dice.randrange(4)):
        on = dice.choice(list(ACTIONS))
        action = dice.choice(ACTIONS[on])
        hint = {"hint": "echo"} if action in ("feedback", "warn") else {}
        text += rule(on, action, dice.choice(CONDITIONS[on]), f"rule{number}", **hint)
    return text


def random_step(dice):
    def one_call():
        input = dice.choice([{"n": dice.randrange(4)}] * 6 + [{"n": 1, "text": BAIT}, {"n": BAIT}, {}])
        return call(dice.choice([*NAMES, *NAMES, "write", "absent"]), input)

    calls = [one_call() for _ in range(dice.choice([1, 1, 2, 4]))]
    blocks = [thinking("Hm."), *calls] if dice.random() < 0.3 else calls
    never_run = call("write", {"n": -1})
    odd_reason = dice.choice(
        ["max_tokens", "refusal", "schema_enforcement_failed", "novel", "end_turn", "stop_sequence"]
    )
    odd = [
        cut(never_run),
        reply("So.", never_run, stop_reason=odd_reason),
        reply("So.", stop_reason=odd_reason),
        stream_error(),
        api_error(dice.choice([429, 500, 529, 422]), message=SECRET),
        reply(),
    ]
    return dice.choice(odd) if dice.random() < 0.2 else blocks


class World:
    """One random run: a first leg, and further ones that resume it or go on with it."""

    def __init__(self, seed, is_async, cancel_at=None):
        dice = random.Random(seed)
        self.seed, self.is_async, self.cancel_at = seed, is_async, cancel_at
        self.engine = engine_for(random_policy(dice))
        self.stream = dice.random() < 0.5
        steps = iter([random_step(dice) for _ in range(dice.randrange(3, 16))])
        self.model = ScriptedModel(lambda request: next(steps, "Done."))
        self.tools = [Tool(self._tool(name), name, input_schema=SCHEMA) for name in NAMES]
        self.attempts, self.outcomes, self.heard = [], [], 0

    def _tool(self, name):
        def attempt(context: CallContext, **input):
            dice = random.Random(f"{self.seed} {context.call_id} {context.attempt}")
            faults = [*LANDING, ConnectionRefusedError, ValueError, lambda text: ToolError(text, status=429)]
            fault = dice.choice(faults) if dice.random() < 0.35 else None
            self.attempts.append((name, dict(input), fault))
            input.clear()
            if fault:
                raise fault(f"{BAIT} with key {SECRET}")
            return dice.choice(["", BAIT, "x" * 20_000, {"lone": "\ud83d", "nan": float("nan")}, None])

        return attempt

    def _hear(self, event):
        if isinstance(event, events.Finished):
            self.outcomes.append(event.outcome)
            return
        self.heard += 1
        if self.heard == self.cancel_at:
            if not self.is_async:
                raise KeyboardInterrupt
            self.task.cancel()

    def leg(self, method, *arguments, **options):
        options = {"tools": self.tools, "on_event": self._hear, **options}

        async def main():
            self.task = asyncio.current_task()
            await getattr(self.engine, f"a{method}")(self.model.async_client(), *arguments, **options)

        before = len(self.outcomes)
        with suppress(KeyboardInterrupt, asyncio.CancelledError):
            if self.is_async:
                asyncio.run(main())
            else:
                getattr(self.engine, method)(self.model.client(), *arguments, **options)
        assert len(self.outcomes) == before + 1, "5: a run ends, and says how"
        return self.outcomes[-1]

    def play(self):
        dice, request = random.Random(self.seed), {"model": MODEL, "max_tokens": 500, "stream": self.stream}
        outcome = self.leg("run", messages=TASK, system="Be brief.", **request)
        for _ in range(3):
            state = json.loads(json.dumps(outcome.state))
            if outcome.pending:
                outcome = self.leg(
                    "resume", state, approvals={each.id: dice.random() < 0.7 for each in outcome.pending}
                )
            elif outcome.status == "completed" or dice.random() < 0.5:
                outcome = self.leg("run", previous=state, messages=[{"role": "user", "content": "More."}], **request)
            else:
                outcome = self.leg("resume", state, grant={"max_turns": 2, "max_tool_calls": 2})
        return self


def assert_promises(world):
    requests = world.model.requests
    assert world.model.rejected == [], "1, 2: every request is legal, thinking signatures included"
    for earlier, later in pairwise(requests):
        assert later["messages"][: len(earlier["messages"])] == earlier["messages"], "2: history is append-only"
        assert (later["tools"], later["system"]) == (earlier["tools"], earlier["system"])
    landed = []
    for name, input, fault in world.attempts:
        assert isinstance(input["n"], int), "3: an invalid call never runs"
        assert input["n"] >= 0, "3: a cut-off call never runs"
        assert (name, input) not in landed, "4: an unknown write is never repeated"
        if name == "write" and fault in LANDING:
            landed.append((name, input))
    for outcome in world.outcomes:
        assert_sendable(outcome.messages)
        assert (outcome.status == "completed") == (outcome.rule in ("model.end_turn", "model.stop_sequence"))
        assert (outcome.text is None) == (outcome.status in ("tripped", "paused"))
        assert outcome.reason
        # A letter with an unknown write is replaced when its run is resumed and completes.
        is_latest = outcome is [each for each in world.outcomes if each.dead_letter_id == outcome.dead_letter_id][-1]
        if outcome.status == "tripped" and is_latest:
            letter = world.engine.store.get(outcome.dead_letter_id)
            assert letter == json.loads(json.dumps(outcome.state)), "6: stored whole"
            assert letter["messages"] == outcome.messages
        for message in outcome.messages:
            for result in of_type("tool_result", message["content"]):
                assert len(result["content"]) < 10_000, "2: results are capped"
        everything = json.dumps(outcome.state) + repr(outcome.failed_calls) + str(outcome.text)
        assert SECRET not in everything, "7: errors are scrubbed"
        assert "Traceback" not in everything
        assert HOOKED not in everything, "8: text is data"


@pytest.mark.parametrize("block", range(6))
def test_promises_hold_and_flavours_agree(block):
    seen = Counter()
    for seed in range(block * 40, block * 40 + 40):
        sync, asynchronous = World(seed, False).play(), World(seed, True).play()
        for world in (sync, asynchronous):
            assert_promises(world)
        assert [each.decisions for each in sync.outcomes] == [each.decisions for each in asynchronous.outcomes], seed
        assert [each.messages for each in sync.outcomes] == [each.messages for each in asynchronous.outcomes], seed
        seen.update(decision.action for outcome in sync.outcomes for decision in outcome.decisions)
    assert seen.keys() >= {"retry", "feedback", "ask", "summarize", "trip", "complete", "skip"}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("block", range(3))
def test_promises_hold_under_cancellation(is_async, block):
    cancelled = 0
    for seed in range(1000 + block * 50, 1050 + block * 50):
        world = World(seed, is_async, cancel_at=random.Random(seed).randrange(1, 20)).play()
        assert_promises(world)
        cancelled += any(outcome.rule == "engine.cancelled" for outcome in world.outcomes)
    assert cancelled >= 15
