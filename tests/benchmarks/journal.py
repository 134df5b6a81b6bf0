"""What the journal costs: a saved turn at each length of run, and loading a long chat.

Run it with `python -m tests.benchmarks.journal`. Replies are handed to a guard as JSON, so no request is made or
encoded, and what is timed is the engine and its store.
"""

import json
from contextlib import closing
from functools import partial

from policyloop import Engine
from policyloop.store import chats
from policyloop.testing import ScriptedModel, call
from tests.benchmarks.common import MESSAGES, REQUEST, interleaved, scratch_store, table
from tests.support.postgres import Postgres

POLICY = "recovery.checkpoints = true\nbudget.max_turns = 2000"
RESULT = "x" * 2000


def save_record(record_id: int) -> str:
    return f"{record_id} {RESULT}"


def run(engine, turns, at_end=lambda: None):
    with engine.guard(tools=[save_record], messages=MESSAGES, **REQUEST) as guard:
        for turn in range(turns):
            use = call("save_record", {"record_id": turn}, id=f"toolu_{turn:06}")
            guard.step({"content": [use], "stop_reason": "tool_use"})
        at_end()
        guard.step({"content": [{"type": "text", "text": "Done."}], "stop_reason": "end_turn"})


def saved_turns(name, url):
    with Engine.from_toml(POLICY, store=url) as engine:
        lengths, sizes = (10, 100, 1000), []
        total = partial(engine.store.database.read, "SELECT sum(length(body)) FROM policyloop_pages")
        for turns in lengths:
            run(engine, turns, lambda: sizes.append(total()[0][0]))
        jobs = {n: lambda n=n: [run(engine, n) for _ in range(1000 // n)] for n in lengths}
        times = interleaved(jobs, 3)
    return [name, *(f"{times[n]:.2f} ms, {size / n / 1000:.1f} kB" for n, size in zip(lengths, sizes, strict=True))]


def loading(name, url, messages_a_run, size):
    def model(request):
        count = len(request["messages"])
        return call("note", {"number": count}) if (count + 1) % messages_a_run else "y" * size

    def note(number: int):
        return "x" * size

    with Engine.from_toml("budget.max_turns = 2000", store=url) as engine:
        chat, scripted = engine.chat(f"{messages_a_run} {size}"), ScriptedModel(model)
        for _ in range(1000 // messages_a_run):
            scripted.requests.clear()
            chat.send(scripted.client(), "Go on, please.", tools=[note], **REQUEST)
        messages, state = json.dumps(chat.messages), json.dumps(chat.outcome.state)
        jobs = {
            "load": partial(chats.load, engine.store.database, chat.id),
            "messages": partial(json.loads, messages),
            "state": partial(json.loads, state),
        }
        times = interleaved(jobs, 21)
    ratios = (f"{times['load'] / times[each]:.1f}" for each in ("state", "messages"))
    return [name, messages_a_run, size, f"{times['load'] * 1000:.1f}", *ratios]


def main():
    with scratch_store() as folder, closing(Postgres()) as postgres:
        postgres.start()
        stores = {"SQLite": f"sqlite:{folder}/journal.db", "PostgreSQL": postgres.new_database()}
        rows = [saved_turns(*store) for store in stores.items()]
        table("CPU and bytes of a turn with a result of 2 kB", ["Store", "10 turns", "100", "1,000"], rows)
        shapes = [(4, 200), (4, 2000), (200, 2000)]
        header = ["Store", "Messages a run", "Characters a reply", "ms", "x its state's JSON", "x its messages' JSON"]
        table(
            "Loading a chat of 1,000 messages",
            header,
            [loading(*s, *shape) for s in stores.items() for shape in shapes],
        )


if __name__ == "__main__":
    main()
