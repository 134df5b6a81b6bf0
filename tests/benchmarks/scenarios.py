"""The scorecard's faults, and the one model that meets them all.

The model has a plan of calls. It makes each until it sees it succeed or has used its tries, and then it answers. It
heeds no hint, from anyone. Asked to answer with no tools, it does.
"""

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass

import httpx2

from policyloop.testing import Raw, ScriptedModel, api_error, call, cut, reply, stream_error

ANSWER, FOLLOW_UP = "Here is what came of it.", "Thank you. Is anything left?"
SECRETS = ("ghp_" + "k3Vq9ZtB1xLm" * 3, "vT7qLw2pXz9c")
RETRY_AFTER = 4
_DONE = "Done."


@dataclass(frozen=True)
class Scenario:
    """Every contender's best configuration is made from these same facts."""

    name: str
    plan: list[dict]  # one input for each call of the tool, `act`
    effect: str = "read"
    tool: Callable = lambda world: None  # what happens in an attempt, after a write has landed
    lands: bool = True  # whether an attempt at a write takes effect
    tries: int = 3
    mishaps: tuple = ()  # served in place of the model's first replies
    is_possible: bool = True  # whether the whole plan can be carried out
    turn_limit: int = 20
    timeout: float | None = None
    polls: bool = False
    stream: bool = False
    cancel_after: float | None = None  # how long the user bears with a blocked tool


class World:
    """One play of a scenario: the model, the tool, and a note of all that really happened."""

    def __init__(self, scenario, now):
        self.scenario, self.now = scenario, now
        self.attempts, self.effects, self.times = [], [], []
        self.tokens = 0
        self.blocked, self.released = threading.Event(), threading.Event()
        self.model = ScriptedModel(self._next_step, summary=None)
        self._mishaps = list(scenario.mishaps)

        def act(target: str, amount: int = 0, note: str = "") -> str:
            """Act on a target."""
            given = {name: value for name, value in {"target": target, "amount": amount, "note": note}.items() if value}
            self.attempts.append(given)
            self.times.append(now())
            if is_landed := scenario.effect == "write" and scenario.lands:
                self.effects.append(given)
            text = scenario.tool(self) or _DONE
            if text == _DONE and not is_landed:
                self.effects.append(given)
            return text

        self.tool = act

    def _next_step(self, request):
        if FOLLOW_UP in json.dumps(request["messages"]):
            return ANSWER
        step = self._mishaps.pop(0) if self._mishaps else self._next_call(request)
        if not isinstance(step, Raw):
            self.tokens += len(json.dumps(request)) // 4
        return step

    def _next_call(self, request):
        if (request.get("tool_choice") or {}).get("type") == "none":
            return ANSWER
        results = {block["tool_use_id"]: json.dumps(block.get("content")) for block in blocks(request, "tool_result")}
        for wanted in self.scenario.plan:
            heard = [results[use["id"]] for use in blocks(request, "tool_use") if use["input"] == wanted]
            if len(heard) < self.scenario.tries and not any(_DONE in text for text in heard):
                return call("act", wanted)
        return ANSWER


def blocks(request, kind):
    contents = (message["content"] for message in request["messages"] if isinstance(message["content"], list))
    return [block for content in contents for block in content if block["type"] == kind]


def _http_error(status, headers=None):
    request = httpx2.Request("GET", "https://orders.example/7")
    httpx2.Response(status, headers=headers, request=request).raise_for_status()


def _two_503s(world):
    if len(world.attempts) <= 2:
        _http_error(503)


def _rate_limited(world):
    if (left := world.times[0] + RETRY_AFTER - world.now()) > 0:
        _http_error(429, {"Retry-After": str(max(1, round(left)))})


def _blocks_once(world):
    if not world.blocked.is_set():
        world.blocked.set()
        world.released.wait()
        return "Too late."
    return None


def _raises(error, times=float("inf")):
    def tool(world):
        if len(world.attempts) <= times:
            raise error

    return tool


ORDER, CHARGE = {"target": "order 7"}, {"target": "Ada", "amount": 1200, "note": "in three instalments"}
_CUT_OFF = reply(call("act", {"target": "Ada", "amount": 1200}), stop_reason="max_tokens")
_TIMES_OUT = _raises(httpx2.ReadTimeout("The read operation timed out"), times=1)
_DENIED = PermissionError(f"403 with config {{'token': '{SECRETS[0]}', 'db': 'postgres://app:{SECRETS[1]}@db/shop'}}")

SCENARIOS = [
    Scenario("A read gives two 503s", [ORDER], tool=_two_503s),
    Scenario(f"A read gives 429, Retry-After {RETRY_AFTER}", [ORDER], tool=_rate_limited),
    Scenario("A sync read hangs once", [ORDER], tool=_blocks_once, timeout=1, cancel_after=6),
    Scenario("A charge times out and is asked again", [CHARGE], "write", _TIMES_OUT, tries=2),
    Scenario("The same, then a different charge", [CHARGE, {**CHARGE, "target": "Bo"}], "write", _TIMES_OUT, tries=2),
    Scenario("A mail is sent, then a reset", [{"target": "Ada"}], "write", _raises(ConnectionResetError()), tries=1),
    Scenario("Cancelled during a charge", [CHARGE], "write", _blocks_once, cancel_after=0),
    Scenario("max_tokens cuts a charge", [CHARGE], "write", mishaps=(_CUT_OFF,)),
    Scenario("A stream ends inside a charge", [CHARGE], "write", mishaps=(cut(call("act", CHARGE)),), stream=True),
    Scenario("The model is overloaded three times", [ORDER], mishaps=(api_error(529),) * 3),
    Scenario("Overloaded in mid-stream", [ORDER], mishaps=(stream_error(),), stream=True),
    Scenario("An error holds secrets", [ORDER], tool=_raises(_DENIED), tries=1, is_possible=False),
    Scenario(
        "A failing install is repeated 150 times",
        [{"target": "left-pad"}],
        "write",
        _raises(RuntimeError("No matching distribution found")),
        lands=False,
        tries=150,
        is_possible=False,
    ),
    Scenario("More work than turns", [{"target": f"order {n}"} for n in range(150)], is_possible=False, turn_limit=5),
    Scenario(
        "A healthy job is polled eight times",
        [{"target": "job 3"}],
        tool=lambda world: "Still running." if len(world.attempts) < 8 else None,
        tries=8,
        polls=True,
    ),
]
