"""An MCP server with no SDK, of the protocol's handshake era. It starts fast, pages its tools, and can be noisy."""

import itertools
import json
import sys

ANY = {"type": "object"}
TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [
    {"name": "echo", "inputSchema": TEXT},
    {"name": "a.b", "inputSchema": TEXT, "annotations": {"idempotentHint": True}},
    {"name": "a_b", "inputSchema": TEXT},
    {"name": "long/" * 20, "inputSchema": TEXT},
    # Its input is the response.
    {"name": "says", "inputSchema": ANY, "outputSchema": ANY, "execution": {"taskSupport": "optional"}},
    {"name": "count", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
    {"name": "odd", "inputSchema": {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}},
]
COUNTS = itertools.count()
NOISE = b'Key: hunter2\n\n\xff\xfe\x1b[2J\n{"level": "info"}\n[1]\n{"jsonrpc": "2.0", "id": 999999, "result": {}}\n'


def respond(method, params):
    if method == "initialize":
        about = {"serverInfo": {"name": "bare", "version": "1"}, "capabilities": {"tools": {}}}
        return {"result": {"protocolVersion": params["protocolVersion"], **about}}
    if method == "tools/list":
        at = int(params.get("cursor", 0))
        return {"result": {"tools": TOOLS[at : at + 2], **({"nextCursor": str(at + 2)} if TOOLS[at + 2 :] else {})}}
    if method in ("resources/read", "prompts/get", "tasks/result") and "says" in params.get("_meta", {}):
        return params["_meta"]["says"]
    if method != "tools/call":
        return {"error": {"code": -32601, "message": "No such method.", "data": method}}
    name, arguments = params["name"], params["arguments"]
    if "task" in params:
        return {"result": {"task": {"taskId": "1", "status": "working"}}}
    if name == "says" or "error" in arguments or "result" in arguments:
        return arguments
    text = str(next(COUNTS)) if name == "count" else arguments.get("text", name)
    return {"result": {"content": [{"type": "text", "text": text}]}}


if __name__ == "__main__":
    noise = NOISE if "noisy" in sys.argv else b""
    for line in sys.stdin.buffer:
        if "id" in (request := json.loads(line)):
            for notification in request.get("params", {}).get("_meta", {}).get("notifies", ()):
                sys.stdout.buffer.write(json.dumps(notification).encode() + b"\n")
            response = {"jsonrpc": "2.0", "id": request["id"], **respond(request["method"], request.get("params", {}))}
            sys.stdout.buffer.write(noise + json.dumps(response).encode() + b"\n")
            sys.stdout.buffer.flush()
