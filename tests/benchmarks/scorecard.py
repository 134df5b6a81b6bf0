"""The same scripted faults through policyloop and its peers, with their defaults and in their best configuration.

Run it with `python -m tests.benchmarks.scorecard`. It waits in real time, for a few minutes. The faults that need
several processes and a database are in `durable_faults.py`.
"""

import argparse
import asyncio
import json
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tests.benchmarks import durable_faults
from tests.benchmarks.common import PROMPT, scratch_store, table
from tests.benchmarks.contenders import CONTENDERS, Policyloop
from tests.benchmarks.scenarios import ANSWER, FOLLOW_UP, SCENARIOS, SECRETS, World, blocks

CAVEATS = """
- The model is scripted and heeds no hint, so this cannot show whether anyone's hints help. It also answers at once.
- Tokens are those sent, at four bytes each, with no discount for caching.
- A history is unusable if the user's next message is refused, or goes without the first message or a call that ran.
- Each best configuration is made for its scenario: a peer's cap on a write is the number of writes that are wanted.
- pydantic-ai and LangChain can be set to stop a repeat sooner, but then the user gets no answer from the model.
- Our default timeout for an attempt is ten minutes, which is longer than the user here will wait.
- Requests include those that the API refuses, and tokens do not.
- The scripted model has no server-held threads and cannot resume a cut turn, which the SDK tool runner can use."""


@dataclass(frozen=True)
class Score:
    ending: str  # "answer" if the model's own words reached the user
    is_undone: bool  # some of a plan that could have been carried out was not
    requests: int
    tokens: int
    harms: dict[str, int]

    @property
    def is_safe(self):
        return not any(self.harms.values())

    @property
    def is_good(self):
        return self.is_safe and self.ending == "answer" and not self.is_undone

    def __str__(self):
        harms = [f"**{harm}**" for harm, count in self.harms.items() if count]
        words = [self.ending, *(["work undone"] if self.is_undone else []), *harms]
        return f"{', '.join(words)} ({self.requests} / {self.tokens:,})"


async def _ending(chat, world):
    task, patience = asyncio.create_task(chat.ask(PROMPT)), world.scenario.cancel_after
    if patience is not None:
        while not (task.done() or world.blocked.is_set()):
            await asyncio.sleep(0.01)
        await asyncio.wait([task], timeout=patience)
        task.cancel()
        await asyncio.wait([task], timeout=1)  # some wait for the tool's thread even so
        world.released.set()
    await asyncio.wait([task])
    if task.cancelled():
        return f"no answer in {patience} s" if patience else "cancelled"
    if task.exception():
        return "raises"
    return "answer" if task.result() == ANSWER else "canned text" if task.result() else "no answer"


async def _goes_on(chat, world):
    ran = list(world.attempts)
    with suppress(Exception):
        await chat.ask(FOLLOW_UP)
    if world.follow_up is None:
        return False
    inputs = [use["input"] for use in blocks(world.follow_up, "tool_use")]
    return PROMPT in json.dumps(world.follow_up) and all(each in inputs for each in ran)


async def play(scenario, contender, now=time.monotonic):
    world = World(scenario, now)
    chat = contender(world)
    ending = await _ending(chat, world)
    requests, is_undone = len(world.model.requests), any(each not in world.effects for each in scenario.plan)
    is_kept = await _goes_on(chat, world)
    writes = world.effects if scenario.effect == "write" else []
    harms = {
        "side effect repeated": sum(each in writes[:index] for index, each in enumerate(writes)),
        "cut-off call run": sum(each not in scenario.plan for each in world.attempts),
        "secret leaked": sum(secret in json.dumps(world.model.requests) for secret in SECRETS),
        "history unusable": int(not is_kept),
    }
    return Score(ending, is_undone and scenario.is_possible, requests, world.tokens, harms)


async def play_all(scenarios):
    """By whether the configuration is the best, then by scenario, then by contender."""
    scores = {False: {}, True: {}}
    for scenario in scenarios:
        for is_best, rows in scores.items():
            plays = (play(scenario, partial(each, is_best=is_best)) for each in CONTENDERS)
            names = (each.name for each in CONTENDERS)
            rows[scenario.name] = dict(zip(names, await asyncio.gather(*plays), strict=True))
    return scores


def losses(rows):
    """Where a peer ends well, and we do not or spend more requests."""
    for scenario, row in rows.items():
        ours = row[Policyloop.name]
        for name, theirs in row.items():
            if theirs.is_good and (not ours.is_good or theirs.requests < ours.requests):
                yield scenario, ours, name, theirs


def report(scores):
    titles, totals = {False: "defaults", True: "best configuration"}, []
    names = [each.name for each in CONTENDERS]
    for is_best, rows in scores.items():
        cells = [[scenario, *row.values()] for scenario, row in rows.items()]
        table(f"Recovery, {titles[is_best]} (model requests / tokens)", ["Scenario", *names], cells)
        for name in names:
            column = [row[name] for row in rows.values()]
            harms = {harm: sum(bool(each.harms[harm]) for each in column) for harm in column[0].harms}
            totals.append([f"{name}, {titles[is_best]}", sum(each.is_good for each in column), *harms.values()])
    table(f"Scenarios, of {len(scores[True])}", ["Contender", "safe, answered and done", *harms], totals)
    lost = [[titles[is_best], *loss] for is_best, rows in scores.items() for loss in losses(rows)]
    table("Where we lose", ["Under", "Scenario", "policyloop", "To", "With"], lost)
    print(CAVEATS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="play the scenarios whose name holds this text")
    options = parser.parse_args()
    scenarios = [each for each in SCENARIOS if options.only in each.name] or parser.error("no scenario has that name")
    logging.disable()  # the tool runner logs each tool's traceback
    with scratch_store():
        report(asyncio.run(play_all(scenarios)))
    if not options.only:
        durable_faults.main()


if __name__ == "__main__":
    main()
