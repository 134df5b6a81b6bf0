"""What the benchmarks share: a model that costs next to nothing, interleaved timing, and Markdown tables."""

import gc
import json
import os
import tempfile
import time
from contextlib import contextmanager
from statistics import median
from unittest.mock import patch

import anthropic
import httpx2

from policyloop.testing import ScriptedModel, call

MODEL = "claude-sonnet-5-6"
REQUEST = {"model": MODEL, "max_tokens": 1024}
PROMPT = "Look up the records."
MESSAGES = [{"role": "user", "content": PROMPT}]
ANSWER = "All the records are in order."
_ID = b"toolu_"
_CLIENT = {"api_key": "scripted", "open_telemetry": False}


def lookup(record_id: int) -> str:
    """Look up a record by its id."""
    return f"Record {record_id} is an active account, opened in 2021 and paid up to date. It has no open tickets."


def one_lookup(turn):
    return [call("lookup", {"record_id": turn})]


class CannedModel:
    """Asks for `calls(turn)` in each turn but the last. The replies are made beforehand, and no request is parsed."""

    def __init__(self, turns, calls=one_lookup):
        steps = [
            ["I will look that up.", *({**use, "id": f"toolu_{turn:06}_{n}"} for n, use in enumerate(calls(turn)))]
            for turn in range(1, turns)
        ]
        self._replies = [[_served(step, stream) for stream in (False, True)] for step in (*steps, ANSWER)]

    def body(self, turns_taken):
        return self._replies[turns_taken][False][1]

    def handler(self, request):
        body = request.content
        at = body.rfind(_ID) + len(_ID)  # the last call's id says which turn this is
        turn = int(body[at : at + 6]) if at >= len(_ID) else 0
        media, content = self._replies[turn][b'"stream":true' in body]
        return httpx2.Response(200, headers={"content-type": media}, content=content)


def client_of(model):
    transport = httpx2.MockTransport(model.handler)
    return anthropic.Anthropic(**_CLIENT, http_client=httpx2.Client(transport=transport))


def async_client_of(model):
    transport = httpx2.MockTransport(model.handler)
    return anthropic.AsyncAnthropic(**_CLIENT, http_client=httpx2.AsyncClient(transport=transport))


def _served(step, stream):
    body = json.dumps({**REQUEST, "messages": MESSAGES, "stream": stream})
    response = ScriptedModel([step]).handler(httpx2.Request("POST", "http://model/v1/messages", content=body))
    return response.headers["content-type"], response.content


def tool_result(id, content, is_error=False):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **({"is_error": True} if is_error else {})}


def cpu_seconds(job):
    """Process time, so that work on other threads counts."""
    began = time.process_time()
    job()
    return time.process_time() - began


def interleaved(jobs, rounds, measure=cpu_seconds):
    """Each job's median over rounds in which all take their turn, after one round to warm up."""
    for job in jobs.values():
        job()
    gc.collect()
    gc.freeze()  # or whoever sets off a full collection pays for everyone's imports
    times = [{name: measure(job) for name, job in jobs.items()} for _ in range(rounds)]
    gc.unfreeze()
    return {name: median(each[name] for each in times) for name in jobs}


def table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


@contextmanager
def scratch_store():
    """Keep dead letters out of the user's own store."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, POLICYLOOP_STATE_DIR=folder):
        os.environ.pop("POLICYLOOP_STORE", None)
        yield folder
