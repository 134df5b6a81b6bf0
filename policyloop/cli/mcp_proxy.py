"""`policyloop mcp-proxy`. Its stdout is the protocol's, so all else goes to stderr."""

import asyncio
import codecs
import json
import logging
import os
import shutil
import signal
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from policyloop.cli.common import Problem, echo, output_format, parse_context

if TYPE_CHECKING:
    from policyloop.integrations.mcp.proxy import Proxy


@click.command("mcp-proxy", context_settings={"allow_interspersed_args": False})
@click.argument("server", nargs=-1, required=True, metavar="-- COMMAND... | URL")
@click.option(
    "--policy", default="builtin:default", metavar="POLICY", show_default=True, help="A file, or builtin:NAME."
)
@click.option("--context", "pairs", multiple=True, metavar="KEY=VALUE", help="A value for the policy's [context].")
@click.option(
    "--header",
    "headers",
    multiple=True,
    metavar="'NAME: VALUE'",
    help="An HTTP header for a server's URL. ${VAR} is read from the environment.",
)
@output_format()
def command(
    server: tuple[str, ...], policy: str, pairs: tuple[str, ...], headers: tuple[str, ...], output_format: str
) -> None:
    """Put a policy in front of an MCP server's tools.

    Give the server's command line after --, or its URL. The host talks to the proxy over stdio. Decisions go to
    stderr. An edit of the policy takes effect without a restart.
    """
    from policyloop import Decision, Engine, PolicyError, StoreError, ToolError

    def report(event: object) -> None:
        if isinstance(event, Decision):
            echo(json.dumps(vars(event)) if output_format == "json" else f"policyloop: {event}", err=True)

    def report_shadow(decision: Decision) -> None:
        as_json = json.dumps({**vars(decision), "shadow": True})
        echo(as_json if output_format == "json" else f"policyloop: in shadow: {decision}", err=True)

    def warn(text: str) -> None:
        echo(json.dumps({"warning": text}) if output_format == "json" else f"policyloop: warning: {text}", err=True)

    try:
        from policyloop.integrations.mcp.client import address_of
        from policyloop.integrations.mcp.proxy import Proxy

        address = address_of(server[0] if len(server) == 1 and not shutil.which(server[0]) else server)
        if not isinstance(address, str):
            address.env = dict(os.environ)  # the host chose it for the server
        with Engine.from_file(policy, watch=True) as engine:
            context, sent = parse_context(pairs, engine.policy), dict(map(_header, headers))
            proxy = Proxy(
                engine,
                address,
                _writer(),
                context=context,
                headers=sent,
                on_event=report,
                on_shadow=report_shadow,
                warn=warn,
            )
            logging.getLogger("mcp").addHandler(_Relay(lambda text: warn(proxy.scrub(text))))
            with warnings.catch_warnings():  # such as the engine's, that the store has failed
                warnings.showwarning = lambda message, *where, **more: warn(proxy.scrub(str(message)))
                asyncio.run(_serve(proxy))
    except (ImportError, PolicyError, StoreError, ToolError, ValueError) as error:
        raise Problem(str(error)) from None


async def _serve(proxy: "Proxy") -> None:
    from mcp.client import stdio

    # A host kills us two seconds after its SIGTERM, and the SDK would take four to end a server that will not go.
    stdio.PROCESS_TERMINATION_TIMEOUT, stdio.FORCE_KILL_TIMEOUT = 1.0, 0.5
    loop, input_ended = asyncio.get_running_loop(), asyncio.Event()

    def read() -> None:  # from its own copy of stdin: a thread that is blocked in `sys.stdin` aborts the exit
        with suppress(RuntimeError), os.fdopen(os.dup(0), "rb") as lines:
            with suppress(OSError):
                for line in lines:
                    if line.strip():
                        loop.call_soon_threadsafe(proxy.take, line.removeprefix(codecs.BOM_UTF8))
            loop.call_soon_threadsafe(input_ended.set)

    async def serve() -> None:
        await proxy.start()
        threading.Thread(target=read, name="policyloop-stdin", daemon=True).start()
        await input_ended.wait()
        await proxy.drain()

    serving = asyncio.create_task(serve())
    if os.name == "posix":
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, serving.cancel)
    try:
        with suppress(asyncio.CancelledError):
            await serving
    finally:
        await proxy.close()


def _writer() -> Callable[[dict[str, Any]], None]:
    """Takes stdout for the protocol. Whatever else prints from now on lands on stderr."""
    protocol = os.dup(1)
    os.dup2(2, 1)

    def write(message: dict[str, Any]) -> None:
        rest = memoryview(json.dumps(message, separators=(",", ":")).encode() + b"\n")
        with suppress(OSError):  # the host has gone, and stdin is about to say so
            while rest:
                rest = rest[os.write(protocol, rest) :]

    return write


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon or not name.strip():
        raise Problem("--header takes 'NAME: VALUE'")
    if "${" in (value := os.path.expandvars(value).strip()):
        raise Problem(f"--header {name} names a variable that is not set")
    return name.strip(), value


class _Relay(logging.Handler):
    """The SDK's warnings, without their tracebacks."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._warn = warn

    def emit(self, record: logging.LogRecord) -> None:
        self._warn(record.getMessage())
