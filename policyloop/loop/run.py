"""The loop itself: ask the model, and hand the runner its reply, until the run is over."""

from typing import Any

from policyloop.loop.outcome import Outcome
from policyloop.loop.start import Start


async def run(client: Any, start: Start) -> Outcome:
    from policyloop.loop.model import Model  # with the SDK, which takes a second to import

    runner = start.runner
    model = Model(client, runner)
    with runner.reporter.active():
        try:
            await start.begin()
            while runner.outcome is None and await runner.prepare():
                try:
                    reply = await model.ask()
                except Exception as error:
                    await runner.request_failed(error, is_mendable=True)
                else:
                    await runner.take(reply, is_mendable=True)
                    await runner.run_turn()
            return await runner.finish()
        except BaseException as error:
            await runner.abandon(error)
            raise
