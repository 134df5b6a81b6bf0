"""Keeps a sub-agent and the run above it informed of each other: what is spent, and which calls were made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from policyloop.core import budget, events, spending
from policyloop.core.memory import Past
from policyloop.core.rules import Evaluation
from policyloop.core.trust import said_by_people

if TYPE_CHECKING:
    from policyloop.loop.journal import Journal
    from policyloop.loop.session import Session
    from policyloop.store import Store


@dataclass(slots=True)
class Parent:
    """An attempt of a tool, inside which a run may be started."""

    session: Session
    call_id: str
    time_left: Callable[[], float]
    stores: Sequence[Store] = ()  # its run's, and those of the runs above
    journals: Sequence[Journal] = ()  # likewise
    is_over: bool = False  # then a task that the tool left behind is on its own


PARENT: ContextVar[Parent | None] = ContextVar("policyloop.parent", default=None)


def current_parent() -> Parent | None:
    parent = PARENT.get()
    return parent if parent and not parent.is_over else None


class ParentLink:
    """Both sides learn through events, so each journal is whole by itself. Every method needs the sessions' lock."""

    def __init__(self, child: Session, parent: Parent) -> None:
        self.depth = parent.session.state.run.depth + 1
        self._child = child
        self._parent = parent.session
        self._call_id = parent.call_id
        self._time_left = parent.time_left
        self._is_joined = False
        self._deadline = 0.0
        self._known: set[tuple[str, str]] = set()  # the calls that both sides have
        # How much of each side the other has been told.
        self._pulled = self._pushed = self._charges = self._turns = self._calls = 0
        self._dollars = 0.0

    def join(self, *, is_resumed: bool) -> None:
        """What the child brings from an earlier run is its own, but for its unknown writes and its labels."""
        child, memory = self._child, self._child.state.memory
        with child.lock:
            self._is_joined = True
            self._deadline = child.now() + self._time_left()
            self._pushed = len(memory.history)
            self._note_spend()
            in_parent = {(past.run_id, past.id) for past in self._parent.state.memory.history}
            self._known = in_parent & {(past.run_id, past.id) for past in memory.history}
            self._tell_parent(memory.unknown_writes, memory.labels)
            self._parent.has_sub_agents = True
            accounts = spending.for_sub_agent(Evaluation(self._parent.setup, self._parent.state, child.now()))
            if accounts:
                child.append(events.QuotasInherited(child.now(), accounts))
            if not is_resumed:
                self._pulled = self._parent.state.run.first_call
                self._tell_child(self._parent.state.memory.history[: self._pulled], are_earlier=True)

    def pull(self) -> None:
        if not self._is_joined:
            return
        parent, child = self._parent, self._child
        if parent.link:
            parent.link.pull()
        history = parent.state.memory.history
        if self._pulled != len(history):
            self._tell_child(history[self._pulled :], are_earlier=False)
            self._pulled = len(history)
        run = child.state.run
        left = budget.left_for(run, parent.state.run, child.now(), self._deadline, parent.is_abandoned)
        has_changed = (left.limits, left.is_abandoned) != (run.inherited, run.is_abandoned)
        if has_changed or (left.counts_dollars and not run.counts_dollars):
            child.append(left)

    def push(self) -> None:
        if not self._is_joined:
            return
        parent, run, history = self._parent, self._child.state.run, self._child.state.memory.history
        if (len(run.ledger), run.tree_turns, run.tool_calls) != (self._charges, self._turns, self._calls):
            dollars = run.dollars - self._dollars if run.counts_dollars else None
            turns, calls = run.tree_turns - self._turns, run.tool_calls - self._calls
            parent.append(events.Spent(parent.now(), run.ledger[self._charges :], None, dollars, 0, turns, calls))
            self._note_spend()
        if self._pushed != len(history):
            self._tell_parent([past for past in history[self._pushed :] if not past.is_inherited])
            self._pushed = len(history)
        if parent.link:
            parent.link.push()

    def _note_spend(self) -> None:
        run = self._child.state.run
        self._charges, self._dollars = len(run.ledger), run.dollars
        self._turns, self._calls = run.tree_turns, run.tool_calls

    def _tell_child(self, calls: list[Past], *, are_earlier: bool) -> None:
        child = self._child
        news = [replace(past, is_inherited=True) for past in self._news(calls, child)]
        words = list(said_by_people(self._parent.state)) if are_earlier and child.reads_results else []
        labels = list(self._parent.state.memory.labels) if are_earlier else []
        if news or words or labels:
            child.append(events.Learnt(child.now(), news, are_earlier, words, labels))

    def _tell_parent(self, calls: list[Past], labels: Sequence[str] = ()) -> None:
        news = self._news(calls, self._parent)
        if news or labels:
            self._parent.append(events.Learnt(self._parent.now(), news, labels=list(labels), within=self._call_id))

    def _news(self, calls: list[Past], hearer: Session) -> list[Past]:
        """A sub-agent is there to keep its results apart, so they pass only to a policy that reads them."""
        news = [past for past in calls if (past.run_id, past.id) not in self._known]
        self._known.update((past.run_id, past.id) for past in news)
        return news if hearer.reads_results else [replace(past, content=None) for past in news]
