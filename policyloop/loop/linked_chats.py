"""What passes between stored chats: a sub-agent's and the one above it, or a fork and its origin.

`sub_agents.py` does this for runs in one process. Here each side is told in a step on its own journal.
"""

import math
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from policyloop.core import budget, events
from policyloop.core.memory import Past
from policyloop.core.state import State
from policyloop.core.trust import said_by_people
from policyloop.core.turns import REMEMBERED_CALLS
from policyloop.loop.session import Session


class News(NamedTuple):
    """What a sub-agent did in one step."""

    calls: list[Past]
    turns: int
    tool_calls: int


class Mark(NamedTuple):
    """Where a chat stood before a step."""

    last_call: Past | None
    run_id: str
    turns: int
    tool_calls: int

    @classmethod
    def of(cls, state: State) -> "Mark":
        history, run = state.memory.history, state.run
        return cls(history[-1] if history else None, run.id, run.tree_turns, run.tool_calls)

    def news_in(self, state: State) -> News | None:
        added = list(takewhile(lambda past: past is not self.last_call, reversed(state.memory.history)))
        calls = [past for past in reversed(added) if not past.is_inherited]
        turns, tool_calls = (self.turns, self.tool_calls) if state.run.id == self.run_id else (0, 0)
        news = News(calls, state.run.tree_turns - turns, state.run.tool_calls - tool_calls)
        return news if any(news) else None


def tell_parent(parent: Session, news: News) -> None:
    if news.turns or news.tool_calls:
        parent.record(events.Spent(parent.now(), sub_turns=news.turns, sub_calls=news.tool_calls))
    if news.calls:
        parent.record(events.Learnt(parent.now(), news.calls))


def tell_child(child: Session, parent: State, *, is_first: bool = False) -> None:
    """A parent that has tripped takes its sub-agents with it. One that has completed leaves them to go on."""
    history, run = parent.memory.history, child.state.run
    if is_first:
        _tell(child, parent, history[: parent.run.first_call], are_earlier=True)
    _tell(child, parent, history if is_first else history[-REMEMBERED_CALLS:], are_earlier=False)
    has_tripped = parent.run.ending is not None and parent.run.ending.action == "trip"
    left = budget.left_for(run, parent.run, child.now(), math.inf, has_tripped)
    if (left.limits, left.is_abandoned) != (run.inherited, run.is_abandoned):
        child.record(left)


def tell_fork(fork: Session, origin: State) -> None:
    _tell(fork, origin, origin.memory.history, are_earlier=True)


def _tell(hearer: Session, teller: State, calls: Iterable[Past], *, are_earlier: bool) -> None:
    state = hearer.state
    known = {(past.run_id, past.id) for past in state.memory.history}
    news = [replace(past, is_inherited=True) for past in calls if (past.run_id, past.id) not in known]
    labels = [label for label in teller.memory.labels if label not in state.memory.labels]
    words = [each for each in said_by_people(teller) if each and each not in state.inherited_words]
    if news or labels or words:
        hearer.record(events.Learnt(hearer.now(), news, are_earlier, words, labels))
