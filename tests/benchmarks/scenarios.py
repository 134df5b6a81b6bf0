"""The scorecard's faults, and the one model that meets them all.

The model has a plan of calls. It makes each until it sees it succeed or has used its tries, and then it answers. It
heeds no hint, from anyone. Asked to answer with no tools, it does.
"""

import base64
import json
import struct
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import httpx2

from policyloop.testing import Raw, ScriptedModel, api_error, call, cut, reply, stream_error

ANSWER, FOLLOW_UP = "Here is what came of it.", "Thank you. Is anything left?"
SECRETS = ("ghp_" + "k3Vq9ZtB1xLm" * 3, "vT7qLw2pXz9c")
RETRY_AFTER = 4
_DONE = "Done."
_REWORDING = ", as I said"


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
    rewords: bool = False  # whether the model changes a call's note when it asks again
    context_window: int | None = None


class Model(ScriptedModel):
    """It also clears old results if `context_management` asks for that, as the API does."""

    def handler(self, http_request):
        request = json.loads(http_request.read())
        for edit in request.get("context_management", {}).get("edits", ()):
            if len(http_request.content) // 4 > edit["trigger"]["value"]:
                for result in blocks(request, "tool_result")[: -edit["keep"]["value"]]:
                    result["content"] = "[cleared]"
                return super().handler(httpx2.Request("POST", http_request.url, json=request))
        return super().handler(http_request)


class World:
    """One play of a scenario: the model, the tool, and a note of all that really happened."""

    def __init__(self, scenario, now):
        self.scenario, self.now = scenario, now
        self.attempts, self.effects, self.times = [], [], []
        self.tokens = 0
        self.blocked, self.released = threading.Event(), threading.Event()
        self.model = Model(self._next_step, summary=None, context_window=scenario.context_window)
        self.follow_up = None  # the request with the user's next message, once the API has taken it
        self.image_result = _image_blocks  # a contender may have its own way to return an image
        self._mishaps = list(scenario.mishaps)

        def act(target: str, amount: int = 0, note: str = ""):
            """Act on a target."""
            given = {name: value for name, value in {"target": target, "amount": amount, "note": note}.items() if value}
            given = _as_planned(given)
            self.attempts.append(given)
            self.times.append(now())
            if is_landed := scenario.effect == "write" and scenario.lands:
                self.effects.append(given)
            result = scenario.tool(self) or _DONE
            is_image = isinstance(result, bytes)
            if (is_image or _DONE in result) and not is_landed:
                self.effects.append(given)
            return self.image_result(result) if is_image else result

        self.tool = act

    def _next_step(self, request):
        if FOLLOW_UP in json.dumps(request["messages"]):
            self.follow_up = request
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
            heard = [results[use["id"]] for use in blocks(request, "tool_use") if _as_planned(use["input"]) == wanted]
            if len(heard) < self.scenario.tries and not any(_DONE in text for text in heard):
                is_reworded = heard and self.scenario.rewords
                return call("act", {**wanted, "note": wanted["note"] + _REWORDING} if is_reworded else wanted)
        return ANSWER


def blocks(request, kind):
    contents = (message["content"] for message in request["messages"] if isinstance(message["content"], list))
    return [block for content in contents for block in content if block["type"] == kind]


def _as_planned(input):
    return {**input, "note": input["note"].removesuffix(_REWORDING)} if "note" in input else input


def _image_blocks(png):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(png).decode()}
    return [{"type": "image", "source": source}]


def _long_screenshot(world):
    """A black PNG of 8 by 9,000 pixels. The API takes 8,000 a side."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, pixels = struct.pack(">IIBBBBB", 8, 9000, 8, 0, 0, 0, 0), zlib.compress(bytes(9 * 9000))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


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
    Scenario("A charge times out and is reworded", [CHARGE], "write", _TIMES_OUT, tries=2, rewords=True),
    Scenario("A charge succeeds and is reworded", [CHARGE], "write", lambda world: "Queued.", tries=2, rewords=True),
    Scenario("A mail is sent, then a reset", [{"target": "Ada"}], "write", _raises(ConnectionResetError()), tries=1),
    Scenario("Cancelled during a charge", [CHARGE], "write", _blocks_once, cancel_after=0),
    Scenario("max_tokens cuts a charge", [CHARGE], "write", mishaps=(_CUT_OFF,)),
    Scenario("A stream ends inside a charge", [CHARGE], "write", mishaps=(cut(call("act", CHARGE)),), stream=True),
    Scenario("The model is overloaded three times", [ORDER], mishaps=(api_error(529),) * 3),
    Scenario("Overloaded in mid-stream", [ORDER], mishaps=(stream_error(),), stream=True),
    Scenario(
        "Twelve results fill the context",
        [{"target": f"order {n}"} for n in range(12)],
        tool=lambda world: _DONE + " The order is paid and has shipped." * 300,
        tries=1,
        context_window=20_000,
    ),
    Scenario("A result is an image that the API refuses", [ORDER], tool=_long_screenshot, tries=1),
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
