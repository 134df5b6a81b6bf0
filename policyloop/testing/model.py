"""The model that plays a script."""

from __future__ import annotations

import itertools
import json
import re
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import httpx2

from policyloop.checks.content import Json
from policyloop.testing.media import input_tokens
from policyloop.testing.refusals import request_problem, tool_choice
from policyloop.testing.signatures import sign, signature_problem
from policyloop.testing.steps import ERROR_TYPES, Raw, Reply, Step, api_error, as_reply
from policyloop.testing.stream import events_of

if TYPE_CHECKING:
    import anthropic


class ScriptedModel:
    """Answers Messages API requests from a list of steps, or from a function of the request.

    A request with `tool_choice` none gets `summary` and takes no step, unless `summary` is None.
    `requests` holds every request body, and `rejected` the reason for each refusal that the script did not ask for.

    A prompt of more than `context_window` tokens is refused, and a reply that passes the window stops with
    `model_context_window_exceeded`. A gateway may take fewer `max_request_bytes`, or no `top_level_cache` mark.
    """

    def __init__(
        self,
        script: Iterable[Step] | Callable[[Json], Step],
        *,
        summary: str | None = "Here is a summary of the work so far.",
        context_window: int | None = None,
        max_request_bytes: int = 32 * 2**20,
        top_level_cache: bool = True,
    ) -> None:
        if isinstance(script, str | dict):
            raise TypeError("a script is a list of steps or a function; put a single step in a list")
        self.requests: list[Json] = []
        self.rejected: list[str] = []
        self._script = script if callable(script) else iter(script)
        self._summary = summary
        self._context_window = context_window
        self._max_request_bytes = max_request_bytes
        self._top_level_cache = top_level_cache
        self._serials = itertools.count(1)
        self._lock = threading.Lock()

    def client(self) -> anthropic.Anthropic:
        import anthropic

        transport = httpx2.MockTransport(self.handler)
        return anthropic.Anthropic(api_key="scripted", http_client=httpx2.Client(transport=transport))

    def async_client(self) -> anthropic.AsyncAnthropic:
        import anthropic

        transport = httpx2.MockTransport(self.handler)
        return anthropic.AsyncAnthropic(api_key="scripted", http_client=httpx2.AsyncClient(transport=transport))

    def handler(self, http_request: httpx2.Request) -> httpx2.Response:
        """Answer one HTTP request. Mount it with `httpx2.MockTransport(model.handler)`."""
        body = http_request.read()
        request = json.loads(body)
        if named := re.search(r"/models?/(.+)[:/][\w-]+$", http_request.url.path):  # Bedrock and Vertex
            request.setdefault("model", named[1])
        self.requests.append(request)
        step = self._step(request, len(body))
        if isinstance(step, BaseException):
            raise step
        if isinstance(step, Raw):
            return _serve(step)
        turn = as_reply(step)
        message = self._message(turn, request, len(body))
        if request.get("stream"):
            events = events_of(message, turn)
            return _serve(Raw("".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)))
        if turn.ending == "error":
            status = next((status for status, name in ERROR_TYPES.items() if name == turn.error_type), 500)
            return _serve(api_error(status, turn.error_type))
        text = json.dumps(message)
        return _serve(Raw(text[: len(text) // 2] if turn.ending == "cut" else text))

    def _step(self, request: Json, size: int) -> Step:
        if size > self._max_request_bytes:
            return self._reject("Request exceeds the maximum size", 413)
        if "cache_control" in request and not self._top_level_cache:
            return self._reject("cache_control: Extra inputs are not permitted")
        if problem := request_problem(request) or signature_problem(request):
            return self._reject(problem)
        if self._context_window and (tokens := input_tokens(request, size)) > self._context_window:
            return self._reject(f"prompt is too long: {tokens} tokens > {self._context_window} maximum")
        if self._summary is not None and tool_choice(request) == "none":
            return self._summary
        if callable(self._script):
            return self._script(request)
        with self._lock:
            step = next(self._script, None)
        return self._reject(f"the script has run out at request {len(self.requests)}") if step is None else step

    def _reject(self, reason: str, status: int = 400) -> Raw:
        self.rejected.append(reason)
        return api_error(status, message=reason)

    def _message(self, turn: Reply, request: Json, size: int) -> Json:
        def new_id(prefix: str) -> str:  # the history's length keeps ids apart when another model takes a run over
            with self._lock:
                return f"{prefix}_{len(request['messages']):03}_{next(self._serials):04}"

        content = [dict(block) for block in turn.blocks]
        for block in content:
            if block["type"] == "tool_use" and block.get("id") is None:
                block["id"] = new_id("toolu")
        sign(request, content)
        usage = {
            "input_tokens": input_tokens(request, size),
            "output_tokens": len(json.dumps(content)) // 4 + 1,
            **turn.usage,
        }
        head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": request.get("model")}
        message = {**head, "content": content, "stop_sequence": None, "usage": usage, **turn.fields}
        if self._context_window and usage["input_tokens"] + usage["output_tokens"] > self._context_window:
            message["stop_reason"] = "model_context_window_exceeded"
        return message


def _serve(step: Raw) -> httpx2.Response:
    text = step.body if isinstance(step.body, str) else json.dumps(step.body)
    media = {"{": "application/json", "<": "text/html"}.get(text.lstrip()[:1], "text/event-stream")
    return httpx2.Response(step.status, headers={"content-type": media, **step.headers}, content=text.encode())
