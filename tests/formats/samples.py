"""Has the engine write a sample of each stored format: `python -m tests.formats.samples FOLDER`.

A new version gets a new folder, with a `policy.toml` in it. The folder of a released version is never changed.
"""

import json
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from policyloop import Engine, ToolError
from policyloop.testing import ScriptedModel, VirtualClock, call, thinking
from tests.dlq.letters import lapse


class Till:
    def __init__(self, after_refund=lambda order: None):
        self.refunds, self.tools = [], [self.lookup, self.refund]
        self._after_refund = after_refund

    def lookup(self, order: str) -> str:
        """Find an order."""
        if order == "A-0":
            raise ToolError("no such order", kind="not_found")
        return "paid, not shipped 🧾"

    def refund(self, order: str, cents: int) -> str:
        """Pay money back."""
        self.refunds.append(order)
        self._after_refund(order)
        return "refunded"


def write(folder, engine):
    def save(name, text):
        (folder / name).write_text(f"{text}\n", encoding="utf-8")

    def after_refund(order):
        if order == "A-1":
            raise TimeoutError("the bank did not answer")
        lapse(engine.store)  # the store as a process that died here would leave it
        with closing(sqlite3.connect(engine.store.database.file)) as connection:
            save("store.sql", "\n".join(connection.iterdump()))

    def run(*script):
        return engine.run(
            ScriptedModel(script).client(),
            tools=Till(after_refund).tools,
            context={"tenant": "acme"},
            model="claude-sonnet-5-6",
            max_tokens=1024,
            system="You handle refunds.",
            messages=[{"role": "user", "content": "Refund my order."}],
        )

    lookups = [call("lookup", {"order": order}) for order in ("A-0", "A-1")]
    tripped = run(lookups, [thinking("It was paid."), call("refund", {"order": "A-1", "cents": 500})])
    save("letter.json", json.dumps(tripped.state))
    save("paused.json", json.dumps(run(call("refund", {"order": "A-2", "cents": 90000})).state))
    chat, options = engine.chat("ticket-81"), {"model": "claude-sonnet-5-6", "max_tokens": 1024}
    for number in range(9):  # enough for a snapshot, and a message after it
        client = ScriptedModel([call("refund", {"order": f"C-{number}", "cents": 500}), "Done."]).client()
        chat.send(client, "Refund it.", key=f"m{number}", tools=Till().tools, context={"tenant": "zenith"}, **options)
    run(call("refund", {"order": "A-3", "cents": 500}), "It is refunded.")


if __name__ == "__main__":
    samples = Path(sys.argv[1])
    with (
        tempfile.TemporaryDirectory() as scratch,
        Engine.from_file(samples / "policy.toml", store=f"sqlite:{scratch}/store.db", clock=VirtualClock()) as engine,
    ):
        write(samples, engine)
