"""`policyloop worker`."""

import asyncio
import signal
from typing import TYPE_CHECKING, Any

import click
from loguru import logger

from policyloop.cli.common import Problem, load_object
from policyloop.store import StoreError
from policyloop.terminal import printable

if TYPE_CHECKING:
    from policyloop.integrations.temporal import Worker

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@click.command("worker")
@click.option("--app", "name", required=True, metavar="MODULE:OBJECT", help="Your App, from integrations.temporal.")
@click.option("--concurrency", type=click.IntRange(1, 10_000), default=100, show_default=True, help="Chats at once.")
@click.option(
    "--grace",
    type=click.FloatRange(0, 86_400),
    default=20,
    show_default=True,
    metavar="SECONDS",
    help="On stopping, how long a call under way may take.",
)
@click.option("--alone", is_flag=True, help="Everything runs on this machine, so a SQLite store will do.")
def command(name: str, **options: Any) -> None:
    """Run an app's tasks from Temporal, which TEMPORAL_ADDRESS names.

    SIGTERM or Ctrl-C hands the runs over to other workers. A second one ends the process at once.
    """
    try:
        from policyloop.integrations.temporal import App, Worker
    except ImportError as error:
        raise Problem(f"a worker needs Temporal's SDK ({error}): pip install 'policyloop[temporal]'") from None

    logger.enable("policyloop")  # before the app is loaded, so that its own choice holds
    app = load_object(name, "object")
    if not isinstance(app, App):
        raise Problem(f"{name} is a {type(app).__name__}, and not an App of policyloop.integrations.temporal")
    with app.engine:
        try:
            worker = Worker(app, **options)
        except (ValueError, TypeError, StoreError) as error:
            raise Problem(str(error)) from None
        try:
            asyncio.run(_work(worker))
        except RuntimeError as error:
            raise click.ClickException(printable(f"cannot work with Temporal: {error}")) from None


async def _work(worker: "Worker") -> None:
    loop = asyncio.get_running_loop()

    def stop(*_: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(worker.stop)

    for number in _SIGNALS:
        signal.signal(number, stop)
    await worker.run()
