"""A scripted model that sits behind the real SDK, and a virtual clock.

    model = ScriptedModel([call("lookup", {"id": 7}), api_error(529), "It is Ada."])
    model.client().messages.create(...)

Each request takes the script's next step, unless the Messages API would refuse it: then it earns a 400.
"""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import httpx2

from policyloop.checks.schema import strict_problems

if TYPE_CHECKING:
    import anthropic

Json: TypeAlias = dict[str, Any]

_MAX_REQUEST_BYTES = 32 * 1024 * 1024
_SIGNED = "scripted:"
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")


@dataclass(frozen=True)
class Reply:
    """A message, perhaps one that breaks off with an error event or with nothing."""

    blocks: Sequence[Json]
    fields: Json = field(default_factory=dict)
    usage: Json = field(default_factory=dict)
    ending: Literal["whole", "cut", "error"] = "whole"
    error_type: str = ""


@dataclass(frozen=True)
class Raw:
    """An HTTP response, served as it is."""

    body: str | Json
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


Turn: TypeAlias = str | Json | Sequence[str | Json] | Reply
Step: TypeAlias = Turn | Raw | BaseException


def call(name: str, input: Json | None = None, *, id: str | None = None) -> Json:
    """A `tool_use` block. Without an `id` it gets a new one each time that it is served."""
    return {"type": "tool_use", "id": id, "name": name, "input": {} if input is None else input}


def thinking(text: str) -> Json:
    """A thinking block. It is signed when served, and may come back only after the same conversation."""
    return {"type": "thinking", "thinking": text}


def reply(*blocks: str | Json, stop_reason: str | None = None, usage: Json | None = None, **fields: Any) -> Reply:
    """A message. It stops for `tool_use` if it has a call, or else `end_turn`; `usage` overrides the estimate."""
    content = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
    natural_stop = "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn"
    return Reply(content, {"stop_reason": stop_reason or natural_stop, **fields}, usage or {})


def api_error(
    status: int,
    type: str | None = None,
    message: str = "A scripted error.",
    headers: Mapping[str, str] | None = None,
    **fields: Any,
) -> Raw:
    """An error response. An `error_code` is put under `details`, where the API has it."""
    if "error_code" in fields:
        fields["details"] = {**fields.get("details", {}), "error_code": fields.pop("error_code")}
    error = {"type": type or _ERROR_TYPES.get(status, "api_error"), "message": message, **fields}
    return Raw({"type": "error", "error": error}, status, headers or {})


def stream_error(type: str = "overloaded_error") -> Reply:
    """An error event after some text, under status 200. A request that is not streamed gets the error's own status."""
    return replace(reply("Let me look into that."), ending="error", error_type=type)


def cut(step: Turn) -> Reply:
    """A stream that ends cleanly inside the last call's JSON (or the last block); not streamed, a truncated body."""
    return replace(_as_reply(step), ending="cut")


def raw(body: str | Json, status: int = 200) -> Raw:
    """A body served as it is: recorded JSON, a recorded event stream, or a proxy's HTML page."""
    return Raw(body, status)


class ScriptedModel:
    """Answers Messages API requests from a list of steps, or from a function of the request.

    A request with `tool_choice` none gets `summary` and takes no step, unless `summary` is None.
    `requests` holds every request body, and `rejected` the reason for each refusal that the script did not ask for.
    """

    def __init__(
        self,
        script: Iterable[Step] | Callable[[Json], Step],
        *,
        summary: str | None = "Here is a summary of the work so far.",
    ) -> None:
        if isinstance(script, str | dict):
            raise TypeError("a script is a list of steps or a function; put a single step in a list")
        self.requests: list[Json] = []
        self.rejected: list[str] = []
        self._script = script if callable(script) else iter(script)
        self._summary = summary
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
        turn = _as_reply(step)
        message = self._message(turn, request, len(body))
        if request.get("stream"):
            events = _events(message, turn)
            return _serve(Raw("".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)))
        if turn.ending == "error":
            status = next((status for status, name in _ERROR_TYPES.items() if name == turn.error_type), 500)
            return _serve(api_error(status, turn.error_type))
        text = json.dumps(message)
        return _serve(Raw(text[: len(text) // 2] if turn.ending == "cut" else text))

    def _step(self, request: Json, size: int) -> Step:
        if size > _MAX_REQUEST_BYTES:
            return self._reject("the request is larger than 32 MB", 413)
        if problem := request_problem(request) or _signature_problem(request):
            return self._reject(problem)
        if self._summary is not None and _tool_choice(request) == "none":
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
        if any(block["type"] == "thinking" for block in content):
            for _, block, signature in _signatures(request, {"role": "assistant", "content": content}):
                block.setdefault("signature", signature)
        usage = {"input_tokens": size // 4, "output_tokens": len(json.dumps(content)) // 4 + 1, **turn.usage}
        head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": request.get("model")}
        return {**head, "content": content, "stop_sequence": None, "usage": usage, **turn.fields}


def _as_reply(step: Turn) -> Reply:
    if isinstance(step, Reply):
        return step
    return reply(step) if isinstance(step, str | dict) else reply(*step)


def _serve(step: Raw) -> httpx2.Response:
    text = step.body if isinstance(step.body, str) else json.dumps(step.body)
    media = {"{": "application/json", "<": "text/html"}.get(text.lstrip()[:1], "text/event-stream")
    return httpx2.Response(step.status, headers={"content-type": media, **step.headers}, content=text.encode())


def _events(message: Json, turn: Reply) -> Iterator[Json]:
    content = message["content"]
    stop = {key: value for key, value in message.items() if key.startswith("stop_") or key == "container"}
    unfinished: Json = {"content": [], "usage": {**message["usage"], "output_tokens": 1}, **dict.fromkeys(stop)}
    yield {"type": "message_start", "message": {**message, **unfinished}}
    calls = [index for index, block in enumerate(content) if block["type"] == "tool_use"]
    breaks_at = None if turn.ending == "whole" else max(calls, default=len(content) - 1)
    for index, block in enumerate(content):
        opening, deltas = _fragments(block)
        yield {"type": "content_block_start", "index": index, "content_block": opening}
        for delta in deltas[:-1] if index == breaks_at else deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        if index == breaks_at:
            break
        yield {"type": "content_block_stop", "index": index}
    if turn.ending == "error":
        yield {"type": "error", "error": {"type": turn.error_type, "message": "A scripted error."}}
    elif turn.ending == "whole":
        yield {"type": "message_delta", "delta": stop, "usage": message["usage"]}
        yield {"type": "message_stop"}


def _fragments(block: Json) -> tuple[Json, list[Json]]:
    """A block as a stream opens it, and the deltas that complete it."""

    def thirds(kind: str, key: str, text: str) -> list[Json]:
        size = len(text) // 3 + 1
        return [{"type": kind, key: text[start : start + size]} for start in range(0, len(text), size)]

    if block["type"] == "text":
        return {**block, "text": ""}, thirds("text_delta", "text", block["text"])
    if block["type"] == "thinking":
        deltas = thirds("thinking_delta", "thinking", block["thinking"])
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
        return {**block, "thinking": "", "signature": ""}, deltas
    if block["type"] in ("tool_use", *_SERVER_CALLS):
        return {**block, "input": {}}, thirds("input_json_delta", "partial_json", json.dumps(block["input"]))
    return block, []


def request_problem(request: Json) -> str | None:
    """Why the Messages API would answer this request with a 400, or None if it would not."""
    checks = (_request_problems, _tool_problems, _content_problems, _pairing_problems)
    return next((problem for check in checks for problem in check(request)), None)


def _blocks(content: str | list[Json] | None) -> list[Json]:
    return [{"type": "text", "text": content}] if content and isinstance(content, str) else list(content or ())


def _inner_blocks(block: Json) -> list[Json]:
    return _blocks(block.get("content")) if block.get("type") == "tool_result" else []


def _tool_choice(request: Json) -> str | None:
    return (request.get("tool_choice") or {}).get("type")


def _request_problems(request: Json) -> Iterator[str]:
    if not request.get("messages"):
        yield "messages: at least one message is required"
    version = re.search(r"claude-[a-z]+-(\d+)(?:-(\d\d?)\b)?", request.get("model", ""))
    if version and (int(version[1]), int(version[2] or 0)) > (5, 0):
        if _tool_choice(request) in ("any", "tool"):
            yield f"tool_choice: {request['model']} does not support forced tool use"
        last = request["messages"][-1]
        paused = any(block["type"] in (*_SERVER_CALLS, "compaction") for block in _blocks(last["content"]))
        if last["role"] == "assistant" and not paused:
            yield "messages: prefill is not supported; only a paused server tool or a compaction may come last"


def _tool_problems(request: Json) -> Iterator[str]:
    tools = request.get("tools") or []
    if sum(bool(tool.get("strict")) for tool in tools) > 20:
        yield "tools: at most 20 tools may be strict"
    names = set()
    for index, tool in enumerate(tools):
        name, schema = tool.get("name", f"unnamed-{index}"), tool.get("input_schema", {})
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name) or name in names:
            yield f"tools.{index}.name: {name!r} must be unique and match [a-zA-Z0-9_-]{{1,64}}"
        names.add(name)
        if schema.keys() & {"oneOf", "anyOf", "allOf"}:
            yield f"tools.{index}.input_schema: oneOf, anyOf and allOf are not supported at the root"
        if tool.get("strict"):
            yield from (f"tools.{index}: strict refuses {what}" for what in strict_problems(schema))


def _content_problems(request: Json) -> Iterator[str]:
    marks = sum(bool(part.get("cache_control")) for part in (request, *(request.get("tools") or ())))
    places = [("system", _blocks(request.get("system")))]
    places += [(f"messages.{index}", _blocks(message["content"])) for index, message in enumerate(request["messages"])]
    for place, blocks in places:
        if not blocks and place != "system":
            yield f"{place}: a message must not be empty"
        for block in blocks:
            inner = _inner_blocks(block)
            if block["type"] == "tool_result" and block.get("is_error") and {p["type"] for p in inner} != {"text"}:
                yield f"{place}: a result with is_error must hold text, and only text"
            if block["type"] == "tool_result" and isinstance(block.get("content"), str) and not block.get("is_error"):
                inner = []  # a plain string is no text block, so it may be blank
            for part in (block, *inner):
                marks += bool(part.get("cache_control"))
                if part["type"] == "text" and not part["text"].strip():
                    yield f"{place}: a text block must not be empty or blank"
    if marks > 4:
        yield f"at most 4 blocks may have cache_control, and {marks} do"


def _turns(request: Json) -> Iterator[tuple[int, str, list[Json]]]:
    """Each turn's first index, role and blocks. The API joins neighbouring messages of one role."""
    for role, group in itertools.groupby(enumerate(request["messages"]), key=lambda pair: pair[1]["role"]):
        messages = list(group)
        yield messages[0][0], role, [block for _, message in messages for block in _blocks(message["content"])]


def _pairing_problems(request: Json) -> Iterator[str]:
    seen: set[str] = set()
    unresolved: set[str] = set()  # server tools' calls that have no result yet
    asked: dict[str, Json] = {}
    programmatic = False
    for index, role, blocks in _turns(request):
        answers = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        if missing := [id for id in asked if id not in answers or role != "user"]:
            yield f"messages.{index}: tool_use ids have no tool_result in the next message: {', '.join(missing)}"
        if orphans := [id for id in answers if id not in asked]:
            yield f"messages.{index}: tool_result ids have no tool_use in the message before: {', '.join(orphans)}"
        if len(answers) > len(asked):
            yield f"messages.{index}: a tool_use has more than one tool_result"
        if any(block["type"] != "tool_result" for block in blocks[: len(answers)]):
            yield f"messages.{index}: tool_result blocks must come first"
        programmatic = any((use.get("caller") or {}).get("type", "direct") != "direct" for use in asked.values())
        if role == "user" and len(blocks) > len(answers) and (unresolved or programmatic):
            yield f"messages.{index}: only tool_result blocks may follow an unresolved server tool or programmatic call"
        asked = {block["id"]: block for block in blocks if block["type"] == "tool_use"}
        in_turn: set[str] = set()
        for block in blocks:
            if block["type"] in ("tool_use", *_SERVER_CALLS):
                # Recordings show the API taking another vendor's id again in a later turn.
                if block["id"] in (seen if "toolu_" in block["id"] else in_turn):
                    yield f"messages.{index}: the tool_use id {block['id']} is repeated"
                seen.add(block["id"])
                in_turn.add(block["id"])
            if block["type"] in _SERVER_CALLS:
                unresolved.add(block["id"])
            unresolved.discard(block.get("tool_use_id", ""))
    if asked:
        yield f"messages: tool_use ids have no tool_result in the next message: {', '.join(asked)}"
    if programmatic and not request.get("container"):
        yield "container: required while a programmatic call is pending"


def _signatures(request: Json, *more: Json) -> Iterator[tuple[int, Json, str]]:
    """Each thinking block with its message's index, and the hash of its text and all that precedes it."""

    def essence(block: Json) -> Json:
        kept = {key: value for key, value in block.items() if key not in ("cache_control", "signature")}
        if block.get("type") == "tool_result":
            kept["content"] = [essence(part) for part in _inner_blocks(block)]
        return {key: value for key, value in kept.items() if value is not None}

    preamble = [[essence(part) for part in _blocks(request.get(key))] for key in ("system", "tools")]
    digest = hashlib.sha256(json.dumps(preamble, sort_keys=True).encode())
    for index, message in enumerate((*request["messages"], *more)):
        for block in _blocks(message["content"]):
            digest.update(json.dumps([message["role"], essence(block)], sort_keys=True).encode())
            if block["type"] == "thinking":
                yield index, block, _SIGNED + digest.hexdigest()[:32]


def _signature_problem(request: Json) -> str | None:
    if any(block["type"] == "thinking" for message in request["messages"] for block in _blocks(message["content"])):
        for index, block, signature in _signatures(request):
            given = block.get("signature")
            if not given or (given.startswith(_SIGNED) and given != signature):
                return f"messages.{index}: invalid thinking signature: system, tools or an earlier block has changed"
    return None


class VirtualClock:
    """A monotonic clock on which waiting takes no real time. `sleeps` lists the waits."""

    def __init__(self) -> None:
        self.sleeps: list[float] = []
        self._now = 0.0
        self._lock = threading.Lock()

    def now(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        if not seconds >= 0:
            raise ValueError(f"a clock cannot advance by {seconds} seconds")
        with self._lock:
            self._now += seconds

    def sleep(self, seconds: float) -> None:
        self.advance(seconds)
        self.sleeps.append(seconds)

    async def asleep(self, seconds: float) -> None:
        self.sleep(seconds)
        await asyncio.sleep(0)
