"""A chat for a shop's support staff, served to several tenants by any number of replicas.

    CHAT_TOKENS='{"a-long-random-token": "ada@acme"}' uvicorn --factory chat_service:create_app --workers 2

The chats are in the store, and a replica keeps nothing. On several machines, set POLICYLOOP_STORE to a PostgreSQL URL.
The browser holds a token and a chat's id, so it cannot edit the history, the context or a waiting call.
"""

import asyncio
import json
import os
import sqlite3
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import Annotated
from uuid import UUID

import anthropic
from fastapi import Body, Depends, FastAPI, HTTPException
from fastapi.responses import FileResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import Field, StrictBool

from policyloop import AlreadyResumed, Approve, CallContext, ChatBusy, Deny, Engine, ToolError, events

HERE = Path(__file__)
REQUEST = {"model": "claude-sonnet-5-6", "max_tokens": 1024, "stream": True, "system": "You help with shop orders."}
PROGRESS = events.TextDelta | events.StreamReset | events.Replied | events.AttemptEnded
TOTALS_USD = {"A-1": 40.0, "A-2": 900.0}
Text = Annotated[str, Body(pattern=r"\S", max_length=10_000)]


def lookup_order(order_id: str) -> dict:
    """Get an order's total."""
    if order_id not in TOTALS_USD:
        raise ToolError(f"There is no order {order_id}.", kind="not_found", field="order_id")
    return {"total_usd": TOTALS_USD[order_id]}


def refund_order(order_id: str, amount_usd: Annotated[float, Field(gt=0)], call: CallContext) -> str:
    """Refund an order, in whole or in part. An order can be refunded once."""
    if amount_usd > lookup_order(order_id)["total_usd"]:
        raise ToolError("The order cost less than that.", kind="denied")
    # This file stands for a payment provider, which would be given call.idempotency_key.
    with closing(sqlite3.connect("refunds.db")) as shop, shop:
        shop.execute("CREATE TABLE IF NOT EXISTS refunds (tenant, id, usd, PRIMARY KEY (tenant, id))")
        row = (call.context["tenant"], order_id, amount_usd)
        if not shop.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", row).rowcount:
            raise ToolError("The order is already refunded.", kind="denied")
    return f"Refunded ${amount_usd:.2f} on order {order_id}."


def transcript(messages):
    """What was said, and each refund that was paid, whether or not the model got to tell of it."""
    tools = {}
    for message in messages:
        if isinstance(message["content"], str):
            yield "user", message["content"]
            continue
        for block in message["content"]:
            if block["type"] == "text" and message["role"] == "assistant":
                yield "model", block["text"]
            elif block["type"] == "tool_use":
                tools[block["id"]] = block["name"]
            elif tools.get(block.get("tool_use_id")) == "refund_order" and not block.get("is_error"):
                yield "receipt", block["content"]


def view(chat):
    outcome = chat.outcome
    log = list(transcript(outcome.messages if outcome else chat.messages))
    if outcome is None:  # the chat is new, or some replica is answering
        return {"log": log, "pending": [], "busy": bool(log)}
    if outcome.status not in ("completed", "paused"):
        log.append(("notice", "The assistant could not finish. What is shown above stands. Send a message to go on."))
    if outcome.state["unknown_write"]:
        log.append(("notice", "A refund may or may not have been paid. Check it before you ask again."))
    return {"log": log, "pending": outcome.pending, "busy": False}


async def stream(runs, start):
    """Begin a run, and send its progress as lines of JSON. It goes on to its end though the browser leaves."""
    heard = asyncio.Queue()

    def on_event(event):
        if isinstance(event, PROGRESS):
            heard.put_nowait(json.dumps({"event": type(event).__name__, **vars(event)}) + "\n")

    async def lines(line):
        while line:
            yield line
            line = await heard.get()

    run = asyncio.create_task(start(tools=[lookup_order, refund_order], on_event=on_event))
    runs.add(run)
    run.add_done_callback(runs.discard)
    run.add_done_callback(lambda _: heard.put_nowait(None))
    first = await heard.get()
    if first is None and isinstance(run.exception(), ChatBusy | AlreadyResumed | ValueError):
        raise HTTPException(409, "The chat is busy, or has moved on.")
    if first is None:
        run.result()  # raises what else kept the run from beginning, such as a wrong API key
    return StreamingResponse(lines(first), media_type="application/x-ndjson")


def create_app(client=None, policy=None, tokens=None):
    client = client or anthropic.AsyncAnthropic()
    tokens = tokens or json.loads(os.environ["CHAT_TOKENS"])
    engine = Engine.from_settings(policy=policy or HERE.with_suffix(".toml"), watch=True)
    runs = set()

    @asynccontextmanager
    async def lifespan(app):
        with engine:
            yield
            await asyncio.gather(*runs, return_exceptions=True)

    async def signed_in(chat_id: UUID, given: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]):
        if given.credentials not in tokens:  # your own sign-in goes here
            raise HTTPException(401, "Unknown token.")
        user = tokens[given.credentials]
        tenant = user.rpartition("@")[2]
        return user, tenant, engine.chat(f"{tenant}/{chat_id}")

    app = FastAPI(lifespan=lifespan)
    app.get("/")(lambda: FileResponse(HERE.with_suffix(".html")))
    Visit = Annotated[tuple, Depends(signed_in)]

    @app.get("/chats/{chat_id}")
    def show(visit: Visit):
        return view(visit[2])

    @app.post("/chats/{chat_id}/messages")
    async def send(visit: Visit, text: Text, key: Text):
        _, tenant, chat = visit
        return await stream(runs, partial(chat.asend, client, text, key=key, context={"tenant": tenant}, **REQUEST))

    @app.post("/chats/{chat_id}/approvals")
    async def answer(visit: Visit, answers: Annotated[dict[str, StrictBool], Body(min_length=1, max_length=100)]):
        user, _, chat = visit
        approvals = {call_id: Approve(by=user) if yes else Deny(by=user) for call_id, yes in answers.items()}
        return await stream(runs, partial(chat.aresume, client, approvals=approvals, stream=True))

    return app
