"""Asks the model for a run's next reply, and tells the run's listener of its text as it comes."""

from typing import Any

from policyloop.checks.content import Json, text_of
from policyloop.loop.endpoint import Endpoint
from policyloop.loop.events import TextDelta
from policyloop.loop.requests import Requests
from policyloop.loop.runner import Runner
from policyloop.loop.stream import Assembly, Delta

_CLOCK_SLACK = 0.01  # so that a request cut off by the time budget finds it spent


class Model:
    def __init__(self, client: Any, runner: Runner) -> None:
        self._session = runner.session
        self._reporter = runner.reporter
        self._endpoint = Endpoint(client, runner.request, runner.runtime)
        self._requests = Requests(runner)

    async def ask(self) -> Json:
        """The next reply. One that is not whole has no stop reason."""
        reporter, request, assembly = self._reporter, self._requests.next(), Assembly()
        seconds = self._session.time_left() + _CLOCK_SLACK
        try:
            reply = await self._endpoint.reply(request, seconds, assembly, self._say if reporter.listener else None)
        except BaseException:
            if assembly.has_begun:  # a stream is paid for as far as it went
                self._session.spent(assembly.broken())
            reporter.take_back_text()
            raise
        if assembly.has_dropped_text and reporter.has_streamed_text and reply.get("stop_reason"):
            reporter.take_back_text()
            await self._say(TextDelta(text_of(reply["content"], "")))
        return reply

    async def _say(self, delta: Delta) -> None:
        if delta.text:
            self._reporter.has_streamed_text = True
            self._reporter.emit(delta)
            await self._reporter.flush()
