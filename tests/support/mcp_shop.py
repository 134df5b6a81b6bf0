"""An MCP server on the official SDK, with tools that misbehave. Usage: mcp_shop.py JOURNAL [PORT]

Each call is added to the journal before it acts, so a test can tell what reached the server.
"""

import asyncio
import os
import sys
from pathlib import Path
from typing import Annotated

from mcp import MCPError
from mcp.server.mcpserver import Context, Elicit, Image, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, Completion, SamplingMessage, TextContent, ToolAnnotations
from pydantic import BaseModel

server = MCPServer("shop", instructions="A shop.", log_level="CRITICAL")
READ = ToolAnnotations(read_only_hint=True)
arrived = []


def note(line):
    with Path(sys.argv[1]).open("a") as journal:
        journal.write(line + "\n")


class Order(BaseModel):
    id: int
    total: float


class Name(BaseModel):
    name: str


@server.tool(name="orders.get", annotations=READ)
def get_order(id: int) -> Order:
    """Get an order."""
    note(f"get {id}")
    return Order(id=id, total=9.5)


@server.tool()
def echo(text: str, times: int = 1) -> str:
    return text * times


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def photo():
    return ["A photo.", Image(data=b"\x89PNG", format="png")]


@server.tool()
def report() -> CallToolResult:
    return CallToolResult(content=[TextContent(type="text", text="Two rows.")], structured_content={"rows": [1, 2]})


@server.tool()
def flagged(text: str = "No such customer.") -> str:
    note("flagged")
    raise ToolError(text)


@server.tool()
async def charge(amount: int, then: str = "answer") -> str:
    note(f"charge {amount}")
    if then == "die":
        os._exit(1)
    if then == "hang":
        try:
            await asyncio.Event().wait()
        finally:
            note("cancelled")
    return "Charged."


@server.tool(annotations=READ)
def flaky(how: str) -> str:
    """Fails the first time."""
    note(how)
    if Path(sys.argv[1]).read_text().split().count(how) == 1:
        if how == "die":
            os._exit(1)
        raise MCPError(-32001, "The database timed out.")
    return "Fine."


@server.tool(annotations=READ)
async def meet(who: int, of: int) -> str:
    """Answers only when `of` calls are under way together."""
    arrived.append(who)
    while len(arrived) < of:
        await asyncio.sleep(0.01)
    return "Met."


@server.tool()
async def slow(ctx: Context) -> str:
    await ctx.report_progress(1, 2)
    return "Done."


def ask_name():
    return Elicit("Who is it?", Name)


@server.tool()
def greet(who: Annotated[Name, Resolve(ask_name)]) -> str:
    return f"Hello, {who.name}."


@server.tool()
async def sample(ctx: Context) -> str:
    question = SamplingMessage(role="user", content=TextContent(type="text", text="A word?"))
    return (await ctx.session.create_message([question], max_tokens=5)).content.text


@server.tool()
async def grow(ctx: Context) -> str:
    server.add_tool(lambda: "New.", name="grown")
    await ctx.session.send_tool_list_changed()
    return "Grew."


@server.resource("shop://hours")
def hours() -> str:
    return "9 to 5"


@server.resource("shop://customers/{id}")
def customer(id: str) -> str:
    note(f"customer {id}")
    return f"Customer {id} is bob@example.com."


@server.completion()
async def complete(ref, argument, context):
    return Completion(values=["7"])


@server.prompt()
def welcome(name: str) -> str:
    return f"Welcome {name}."


if __name__ == "__main__":
    if len(sys.argv) > 2:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
    else:
        server.run()
