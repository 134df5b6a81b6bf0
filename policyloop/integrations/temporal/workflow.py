"""A chat's workflow. Open workflows are replayed by later releases, so a change here needs `workflow.patched`."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

ADVANCE = "policyloop.advance"
CANCEL = "policyloop.cancel"
_MAX_EVENTS = 300  # then the workflow goes on with a new history, so a replay stays quick
# A dead worker is no reason to wait longer next time. An activity that fails sets its own delay.
_RETRY = RetryPolicy(initial_interval=timedelta(seconds=0.2), backoff_coefficient=1)
_NO_LIMIT = timedelta(days=365)  # the policy's budget bounds a run, and the heartbeats show that it lives


@dataclass(frozen=True)
class ChatRef:
    chat: str
    store: str  # its identity
    lease: float  # the seconds of silence after which a worker is taken for dead
    version: int = 1


@dataclass(frozen=True)
class Progress:
    next_in: float | None  # seconds until there is more to do, unless a person acts first. None if all has ended
    letter_id: str | None = None  # that the task left, for whoever reads the history


# The sandbox would import the whole package again for each workflow, and this class uses nothing but Temporal.
@workflow.defn(name="policyloop.chat", sandboxed=False)
class ChatWorkflow:
    def __init__(self) -> None:
        self._is_woken = False

    @workflow.run
    async def run(self, chat: ChatRef) -> None:
        following = asyncio.create_task(self._follow(chat))
        try:
            has_ended = await asyncio.shield(following)
        except asyncio.CancelledError:
            # The tasks are cancelled in the store, where the running one hears of it, and then they end as any other.
            await workflow.execute_local_activity(
                CANCEL, chat, start_to_close_timeout=timedelta(minutes=1), retry_policy=_RETRY
            )
            self.wake()
            await following
            raise
        if not has_ended or self._is_woken:
            workflow.continue_as_new(chat)

    @workflow.signal
    def wake(self) -> None:
        self._is_woken = True

    @workflow.update
    def answered(self, letter_id: str) -> None:
        """A person has approved, denied or settled a call of this letter. What they said is in the store."""
        self.wake()

    async def _follow(self, chat: ChatRef) -> bool:
        """Returns True once the chat's tasks have ended, or False once the history is long."""
        while workflow.info().get_current_history_length() < _MAX_EVENTS:
            self._is_woken = False
            progress: Progress = await workflow.execute_activity(
                ADVANCE,
                chat,
                result_type=Progress,
                start_to_close_timeout=_NO_LIMIT,
                heartbeat_timeout=timedelta(seconds=chat.lease),
                retry_policy=_RETRY,
            )
            if self._is_woken or progress.next_in == 0:
                continue
            if progress.next_in is None:
                return True
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: self._is_woken, timeout=progress.next_in)
        return False
