"""A chat for a shop's support staff, served to several tenants.

    CHAT_TOKENS='{"a-long-random-token": "acme"}' uvicorn --factory chat_service:create_app

The browser holds a token and a chat's id. History, context and paused calls stay here, where it cannot edit them.
They are kept in memory: with several workers, keep `outcome.state` in your database, and lock the chat's row.
"""

import asyncio
import json
import logging
import os
from collections import defaultdict
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated
from uuid import UUID

import anthropic
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field, StrictBool, StringConstraints

from policyloop import CallContext, Engine, ToolError, events

HERE = Path(__file__)
REQUEST = {"model": "claude-sonnet-5-6", "max_tokens": 1024, "stream": True, "system": "You help with shop orders."}
MAX_CHATS = 1000  # for each tenant; the one that has waited longest is forgotten


@dataclass
class Chat:
    state: dict | None = None
    pending: list[str] = field(default_factory=list)
    run: asyncio.Task | None = None


@dataclass
class Tenant:
    approval_above_usd: float = 100.0
    orders: dict[str, float] = field(default_factory=lambda: {"A-1": 40.0, "A-2": 900.0})
    refunds: dict[str, float] = field(default_factory=dict)
    chats: dict[UUID, Chat] = field(default_factory=dict)


class Message(BaseModel):
    text: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=10_000)]


class Answers(BaseModel):
    approvals: dict[str, StrictBool] = Field(max_length=100)


async def lookup_order(order_id: str, call: CallContext) -> dict:
    """Get an order's total, and what has been refunded."""
    tenant = call.deps
    if order_id not in tenant.orders:
        raise ToolError(f"There is no order {order_id}.", kind="not_found", field="order_id")
    return {"total_usd": tenant.orders[order_id], "refunded_usd": tenant.refunds.get(order_id, 0)}


async def refund_order(order_id: str, amount_usd: Annotated[float, Field(gt=0)], call: CallContext) -> str:
    """Refund an order, in whole or in part. An order can be refunded once."""
    order = await lookup_order(order_id, call)
    if order["refunded_usd"] or amount_usd > order["total_usd"]:
        raise ToolError("The order is already refunded, or cost less than that.", kind="denied")
    call.deps.refunds[order_id] = amount_usd  # a payment provider would be given call.idempotency_key
    return "Refunded."


def stream(request, chat, start):
    """Begin a run, and send what happens in it as lines of JSON."""
    lines = asyncio.Queue()

    def on_event(event):
        match event:
            case events.TextDelta(text):
                lines.put_nowait({"text": text})
            case events.StreamReset():
                lines.put_nowait({"reset": True})
            case events.Replied():
                lines.put_nowait({"replied": True})
            case events.Finished(outcome):  # a cancelled run ends here too, so the chat remembers what it did
                chat.state, chat.pending = outcome.state, [call.id for call in outcome.pending]
                lines.put_nowait({"status": outcome.status, "answer": outcome.text, "pending": questions(chat)})

    def on_end(run):
        chat.run = None
        disconnect.cancel()
        if not run.cancelled() and run.exception():
            logging.getLogger(__name__).error("a run failed", exc_info=run.exception())
            lines.put_nowait({"status": "error", "answer": None, "pending": questions(chat)})
        lines.put_nowait(None)

    async def body():
        while line := await lines.get():
            yield json.dumps(line) + "\n"

    chat.run = run = asyncio.create_task(start(tools=[lookup_order, refund_order], on_event=on_event))
    run.add_done_callback(on_end)
    # The request has been read, so all that can still come is its end. A cancelled run is stored as a letter.
    disconnect = asyncio.create_task(request.receive())
    disconnect.add_done_callback(lambda _: run.cancel())
    return StreamingResponse(body(), media_type="application/x-ndjson")


def questions(chat):
    calls = chat.state["pending"]["calls"] if chat.pending else []
    return [{key: call[key] for key in ("id", "tool", "input", "reason")} for call in calls]


def create_app(client=None, policy=None, tokens=None):
    client = client or anthropic.AsyncAnthropic()
    tokens = tokens or json.loads(os.environ["CHAT_TOKENS"])
    engine = Engine.from_file(policy or HERE.with_suffix(".toml"), watch=True)

    @asynccontextmanager
    async def lifespan(app):
        with engine:
            yield

    app = FastAPI(lifespan=lifespan)
    app.state.tenants = tenants = defaultdict(Tenant)

    async def tenant_name(given: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
        if given.credentials not in tokens:  # your own sign-in goes here
            raise HTTPException(401, "Unknown token.")
        return tokens[given.credentials]

    def idle_chat(tenant, chat_id):
        chat = tenant.chats[chat_id] = tenant.chats.pop(chat_id, None) or Chat()
        if len(tenant.chats) > MAX_CHATS:
            del tenant.chats[next(iter(tenant.chats))]
        if chat.run:
            raise HTTPException(409, "The chat is still answering.")
        return chat

    @app.get("/")
    async def page():
        return FileResponse(HERE.with_suffix(".html"))

    @app.post("/chats/{chat_id}/messages")
    async def send(chat_id: UUID, message: Message, request: Request, name: Annotated[str, Depends(tenant_name)]):
        tenant = tenants[name]
        chat = idle_chat(tenant, chat_id)
        if chat.pending:
            raise HTTPException(409, {"pending": questions(chat)})  # so that a page that lost them can ask again
        context = {"tenant": name, "approval_above_usd": tenant.approval_above_usd}
        messages = [{"role": "user", "content": message.text}]
        options = {"previous": chat.state, "context": context, "deps": tenant, **REQUEST}
        return stream(request, chat, partial(engine.arun, client, messages=messages, **options))

    @app.post("/chats/{chat_id}/approvals")
    async def answer(chat_id: UUID, answers: Answers, request: Request, name: Annotated[str, Depends(tenant_name)]):
        tenant = tenants[name]
        chat = idle_chat(tenant, chat_id)
        if not chat.pending or answers.approvals.keys() != set(chat.pending):
            raise HTTPException(409, "These are not the calls that are waiting.")
        options = {"approvals": answers.approvals, "deps": tenant}
        return stream(request, chat, partial(engine.aresume, client, chat.state, **options))

    return app
