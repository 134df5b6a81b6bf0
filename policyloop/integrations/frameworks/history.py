"""Reads a framework's history: the messages that a run starts with, and what it must recall of their calls."""

from collections.abc import Sequence
from typing import NamedTuple

from policyloop.checks.content import Json, blocks_of, of_type
from policyloop.integrations.frameworks import marks
from policyloop.integrations.frameworks.messages import Item, Reply, Result, Said, Use
from policyloop.loop.plain import plain
from policyloop.session import acceptable, events


class Turn(NamedTuple):
    reply: Reply
    calls: list[events.Told]


class History:
    def __init__(self, items: Sequence[Item], *, in_turn: bool) -> None:
        """The last reply's turn is open if the run opens `in_turn`, or if it has calls and no prompt follows."""
        self.messages: list[Json] = []
        self.earlier: list[events.Told] = []  # the calls before the user's last message
        self.turns: list[Turn] = []  # since that message
        self.open_reply: Reply | None = None
        self.open_results: list[Result] = []
        self.labels: list[str] = []
        self.unfinished_letter_id = ""  # of a run that never gave its answer, and so may have left a letter
        self.offered: list[str] = []  # the server tools that have given a result, as they were offered
        self._call_ids: set[str] = set()
        self._server_uses: dict[str, Use] = {}

        starts = [index for index, item in enumerate(items) if isinstance(item, Reply)]
        self.has_replies = bool(starts)
        self._add_said(items[: starts[0]] if starts else items)
        for start, end in zip(starts, [*starts[1:], len(items)], strict=False):
            reply, after = items[start], items[start + 1 : end]
            assert isinstance(reply, Reply)
            results = [item for item in after if isinstance(item, Result)]
            self._read_marks(reply, results)
            if end == len(items) and (in_turn or (reply.uses and not _has_prompt(after))):
                self.open_reply, self.open_results = reply, results
            else:
                self._add_turn(reply, results)
                self._add_said(after)
        self.messages = plain(self.messages)

    def server_calls(self, reply: Reply) -> list[events.Told]:
        """Those whose result is in the reply. The call itself may be in an earlier one."""
        calls = []
        for item in reply.server:
            if isinstance(item, Use):
                self._server_uses[item.id] = item
            elif item.id in self._server_uses:
                made = self._server_uses.pop(item.id)
                if made.offered_as and made.offered_as not in self.offered:
                    self.offered.append(made.offered_as)
                use = made.block()
                calls.append(events.Told(item.id, use["name"], use["input"], item.status, item.content, is_server=True))
        return calls

    def _read_marks(self, reply: Reply, results: list[Result]) -> None:
        headers = [marks.header_of(result.mark) for result in results if result.mark is not None]
        for header in headers:
            self.labels += [label for label in header.chat_labels if label not in self.labels]
        if headers:
            self.unfinished_letter_id = headers[-1].letter
        elif len(results) == len(reply.uses) and all(result.status == "ok" for result in results):
            self.unfinished_letter_id = ""  # an answer, in words or in an output tool

    def _add_turn(self, reply: Reply, results: list[Result]) -> None:
        # An id counts only within its turn: some servers number every reply's calls from zero.
        content = acceptable(reply.content, self._call_ids)
        by_id = {result.id: result for result in results}
        calls, answers = self.server_calls(reply), []
        for written, use in zip(reply.uses, of_type("tool_use", content), strict=True):
            self._call_ids.add(use["id"])
            result = by_id.get(written["id"])
            calls.append(marks.told_of(use, result))
            if result and (result.mark is not None or result.status != "unknown"):  # the session closes the others
                answer = {"type": "tool_result", "tool_use_id": use["id"], "content": result.content}
                answers.append(answer if result.status == "ok" else {**answer, "is_error": True})
        self.turns.append(Turn(reply, calls))
        for role, blocks in (("assistant", content), ("user", answers)):
            if blocks:
                self.messages.append({"role": role, "content": blocks})

    def _add_said(self, items: Sequence[Item]) -> None:
        """What is not the user's is left out, or the session would trust it."""
        for item in items:
            if isinstance(item, Said) and item.is_users and blocks_of(item.content):
                self.messages.append({"role": "user", "content": item.content})
                self.earlier += [call for turn in self.turns for call in turn.calls]
                self.turns = []


def _has_prompt(items: Sequence[Item]) -> bool:
    return any(isinstance(item, Said) and item.is_users for item in items)
