"""Puts a run in the store: its claim on what it resumes, its checkpoints and its letter. Every method blocks."""

from collections.abc import Callable
from contextlib import suppress

from policyloop.policy import Policy
from policyloop.store import Hold, LeaseLost, Letter, Store, StoreError, deliver_now
from policyloop.store.triage import Filter, find, resolve


class Keeper:
    def __init__(self, store: Store, policy: Policy, warn: Callable[[str], None]) -> None:
        self.hold: Hold | None = None
        self.saves_each_turn = policy.recovery.checkpoints
        self.superseded: Letter | None = None  # the letter or pause that this run goes on from, with a new message
        self._has_claim = False
        self._store, self._policy, self._warn = store, policy, warn

    def claim(self, letter: Letter) -> None:
        self._has_claim = True
        self._held().claim(letter)

    def undo(self) -> None:
        """For a run that never began: give back what it resumed, or drop its checkpoint."""
        with suppress(StoreError):  # then the lease lapses
            if self._has_claim:
                self._held().release()
            else:
                self._held().finish(None)

    def supersede(self) -> None:
        """Close it and what came of it, or a redrive or a late approval could do again what this run does.

        A letter with an unknown write stays open: someone must look into it, and no redrive takes it unasked.
        """
        earlier, self.superseded = self.superseded, None
        if earlier is None:
            return
        try:
            chain = find(self._store, Filter(first_id=[earlier["first_id"]]))
            if ids := [each.id for each in chain if each.state == "paused" or not each.unknown_write]:
                resolve(self._store, Filter(id=ids), "The conversation went on.")
        except StoreError as error:
            self._warn(f"{earlier['id']} could not be closed, and can still be resumed: {error}")
            return
        if any(each.id == earlier["id"] and each.state in ("resumed", "running") for each in chain):
            self._warn(f"previous= is out of date: {earlier['id']} was resumed, and this run cannot know what that did")

    def checkpoint(self, letter: Letter) -> None:
        self._held().checkpoint(letter, self._policy.targets.get(letter["target"]))
        self.saves_each_turn = True  # or the checkpoint would go on calling a finished write unknown

    def keep(self, letter: Letter | None) -> tuple[bool, str | None]:
        """End the hold and store the letter. Returns whether anything took it, and what went wrong."""
        url = self._policy.targets.get(letter["target"]) if letter else None
        try:
            if self.hold:
                self.hold.finish(letter, url)
            elif letter:
                self._store.put(letter, url)
            self.supersede()
        except StoreError as error:
            problem, taken = str(error), False
            if letter and url and not isinstance(error, LeaseLost):  # after a takeover, the run is someone else's
                try:
                    deliver_now(letter, url)
                    taken = True
                except StoreError as second:
                    problem += f"; and its target: {second}"
            where = "went to its target only" if taken else "is only on the outcome"
            self._warn(f"the store failed, so the run's state {where}: {problem}")
            return taken, None if taken else problem
        return True, None

    def _held(self) -> Hold:
        self.hold = self.hold or self._store.hold(self._policy.recovery.lease)
        return self.hold
