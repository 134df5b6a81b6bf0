"""The scorecard's faults that need several processes, through each durable set-up. The task is one payment.

`python -m tests.benchmarks.durable_faults` runs these alone.
"""

import asyncio
import os
import signal
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from policyloop.testing import ScriptedModel, call
from tests.benchmarks.common import ANSWER, table
from tests.benchmarks.durable_contenders import OURS, Setting
from tests.benchmarks.durable_processes import with_servers
from tests.support.runs import results


class Score(NamedTuple):
    payments: int
    ending: str  # for whoever asked last

    def __str__(self):
        return self.ending + ("" if self.payments == 1 else f", **{self.payments} payments**")


async def replica(set_up, place, folder, pipe):
    """Runs or recovers the task whenever it is told to. Files in the folder switch the faults on."""

    def pay(order: str) -> str:
        """Pay for an order."""
        with (folder / "ledger").open("a") as file:
            file.write("paid\n")
        if (folder / "kill").exists():
            (folder / "kill").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return "Paid."

    def model(request):  # it asks once more for a payment that is not confirmed
        (folder / "asked").touch()
        while (folder / "slow").exists():
            time.sleep(0.01)
        answers = results(request["messages"])
        return call("pay", {"order": "A-1"}) if len(answers) < 2 and all(a.get("is_error") for a in answers) else ANSWER

    async for run, recover in set_up(Setting(ScriptedModel(model), pay, **place)):
        pipe.send("ready")
        while order := await asyncio.to_thread(pipe.recv):
            try:
                text = await {"run": run, "recover": recover}[order]("payment")
                pipe.send("answer" if text == ANSWER else "no answer")
            except Exception as error:
                pipe.send(f"raises `{type(error).__name__}`")


def _start(bench, set_up, place, folder):
    process, pipe = bench.start(replica, set_up, place, folder)
    assert pipe.recv() == "ready"
    return process, pipe


def _stop(process, pipe):
    pipe.send(None)
    process.join()


def _score(folder, ending):
    return Score(len((folder / "ledger").read_text().splitlines()), ending)


def kill_in_mid_write(bench, set_up, folder, dead_after=5):
    """SIGKILL comes just after the payment. A new process recovers the task."""
    place = {**bench.place(), "dead_after": dead_after}
    (folder / "kill").touch()
    killed, pipe = _start(bench, set_up, place, folder)
    pipe.send("run")
    killed.join()
    assert killed.exitcode == -signal.SIGKILL
    process, pipe = _start(bench, set_up, place, folder)
    pipe.send("recover")
    ending = pipe.recv()
    _stop(process, pipe)
    return _score(folder, ending)


def double_click(bench, set_up, folder, overlap=1):
    """The same message reaches a second replica while the model is at work, and again once the task has ended.

    The model replies once the second click has been answered, or has waited for `overlap` seconds.
    """
    place = {**bench.place(), "dead_after": 60}
    replicas = [_start(bench, set_up, {**place, "replica": name}, folder) for name in ("first", "second")]
    first, second = (pipe for _, pipe in replicas)
    (folder / "slow").touch()
    first.send("run")
    while not (folder / "asked").exists():
        assert not first.poll(0.01), first.recv()
    second.send("run")
    second.poll(overlap)
    (folder / "slow").unlink()
    assert first.recv() == "answer"
    at_once = _score(folder, second.recv())
    second.send("run")
    later = _score(folder, second.recv())
    for each in replicas:
        _stop(*each)
    return at_once, later._replace(payments=later.payments - at_once.payments + 1)


def main():
    from tests.benchmarks import durable_peers  # not at the top, as the tests need no peer

    rows = []
    with with_servers([durable_peers.__name__]) as bench:
        for name, set_up in {**OURS, **durable_peers.FOR_FAULTS}.items():
            with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
                killed = kill_in_mid_write(bench, set_up, Path(first))
                rows.append([name, killed, *double_click(bench, set_up, Path(second))])
    table("Across processes", ["Set-up", "A kill in mid-write", "A double click", "The same message, later"], rows)


if __name__ == "__main__":
    main()
