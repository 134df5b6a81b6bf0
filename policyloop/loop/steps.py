"""Takes one step of a stored chat as one transaction on its journal. It holds no lease between steps."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from policyloop.loop.events import Event
from policyloop.loop.outcome import SpentBefore
from policyloop.loop.runner import Host, Runner, Shared
from policyloop.loop.runtime import SyncRuntime
from policyloop.loop.session import new_state
from policyloop.policy import Policy
from policyloop.store import ChatBusy, chats
from policyloop.store.errors import chat_busy

T = TypeVar("T")

_MAX_TRIES = 200  # each failed try means that another process has taken a step


class Steps:
    def __init__(self, shared: Shared, policy: Callable[[], Policy], name: str, host: Host, has_tools: bool) -> None:
        self._shared = shared
        self._policy = policy
        self._name = chats.check_name(name)
        self._host = host
        self._has_tools = has_tools
        self._runner: Runner | None = None
        self._heard: list[Event] = []

    def take(self, act: Callable[[Runner], T]) -> T:
        """If another process adds to the journal first, the step is made again from what it has added."""
        for _ in range(_MAX_TRIES):
            runner = self._loaded()
            self._runner = None  # it is kept again only if the step is saved
            self._heard = []
            runner.spent_before = None if runner.session.is_over else SpentBefore()  # a run's one outcome has it all
            try:
                result = act(runner)
                if runner.session.unsaved:
                    runner.limiter.commit([], with_journal=True)
            except ChatBusy:
                continue
            runner.journal.supersede()
            if runner.session.state.run.scope == "hooks":
                runner.journal.shorten()
            self._runner = None if runner.outcome else runner
            if self._host.on_event:
                for event in self._heard:
                    self._host.on_event(event)
            return result
        raise chat_busy(self._name)

    def _loaded(self) -> Runner:
        policy = self._policy()
        if self._runner and self._runner.session.policy is policy and self._runner.journal.is_latest():
            return self._runner
        loaded = chats.load(self._shared.store.database, self._name)
        if loaded.is_busy:
            raise chat_busy(self._name)
        host = replace(self._host, on_event=(lambda event: self._heard.append(event)) if self._host.on_event else None)
        state = loaded.state or new_state(self._name)
        if host.context is None and state.run.id:
            host.context = state.run.context
        runner = Runner(self._shared, policy, SyncRuntime(self._shared.clock), host, state, is_leased=False)
        if not self._has_tools:
            runner.session.setup.tools = None
        runner.journal.continue_chat(loaded)
        return runner
