"""The loop itself: ask the model, and hand the session its reply, until the session is done."""

import time
from typing import Any

import anthropic
import httpx2

from policyloop.checks.classify import classify
from policyloop.loop.model import Model
from policyloop.loop.outcome import Outcome
from policyloop.loop.start import Start

_SETUP_STATUSES = (400, 401, 403, 404)


async def run(client: Any, start: Start) -> Outcome:
    session = start.session
    model = Model(client, session)
    with session.herald.active():
        try:
            await start.begin()
            while await session.prepare():
                try:
                    reply = await model.ask()
                except Exception as error:
                    fault = classify(error, time.time())
                    if session.mend(fault.status, fault.message):
                        continue
                    if not session.has_acted and _is_mistake(error):
                        session.has_begun = False
                        raise
                    await session.request_failed(fault)
                else:
                    await session.step(reply)
            return await session.record.finish()
        except BaseException as error:
            await session.abandon(error)
            raise


def _is_mistake(error: Exception) -> bool:
    if isinstance(error, anthropic.APIStatusError):
        return error.status_code in _SETUP_STATUSES
    return not isinstance(error, anthropic.APIError | httpx2.TransportError | OSError)
