"""Asks the model for a run's next reply, and tells the run's listener of its text as it comes."""

from typing import Any

from policyloop.checks.content import Json, text_of
from policyloop.loop.endpoint import Endpoint
from policyloop.loop.events import StreamReset, TextDelta
from policyloop.loop.prices import provider_of
from policyloop.loop.requests import Requests
from policyloop.loop.session import Session
from policyloop.loop.stream import Assembly

_CLOCK_SLACK = 0.01  # so that a request cut off by the time budget finds it spent


class Model:
    def __init__(self, client: Any, session: Session) -> None:
        self._session = session
        self._endpoint = Endpoint(client, session.request, session.runtime)
        self._requests = Requests(session, provider_of(client))
        self._has_spoken = False

    async def ask(self) -> Json:
        """The next reply. One that is not whole has no stop reason."""
        meter, herald = self._session.referee.meter, self._session.herald
        request, assembly = self._requests.next(), Assembly()
        seconds = meter.time_left() + _CLOCK_SLACK
        try:
            reply = await self._endpoint.reply(request, seconds, assembly, self._say if herald.listener else None)
        except BaseException:
            if assembly.has_begun:  # a stream is paid for as far as it went
                meter.charge(assembly.broken())
            self._take_back()
            raise
        if reply.get("stop_reason") in (None, "schema_enforcement_failed"):
            self._take_back()
        elif assembly.has_dropped_text and self._has_spoken:
            self._take_back()
            await self._say(text_of(reply["content"], ""))
        self._has_spoken = False
        return reply

    async def _say(self, text: str) -> None:
        if text:
            self._has_spoken = True
            self._session.herald.emit(TextDelta(text))
            await self._session.herald.flush()

    def _take_back(self) -> None:
        if self._has_spoken:
            self._has_spoken = False
            self._session.herald.emit(StreamReset())
