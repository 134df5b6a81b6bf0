import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from policyloop import Engine
from policyloop.testing import call
from tests.support.runs import Driver, rule, said

MARK = "hints.mark = 'own {0}, base {{{{ params.base }}}}'\n"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        threading.Event().wait(0.01)


def write(folder, number):
    policy = "version = 1\nextends = 'base.toml'\n" + MARK.format(number) + rule("turn", "warn", hint="mark")
    (folder / "base.toml").write_text(f"version = 1\nparams.base = {number}\n")
    (folder / "policy.toml").write_text(policy)


def test_every_run_sees_exactly_one_revision(tmp_path):
    write(tmp_path, 0)
    engine, turnstile = Engine.from_file(tmp_path / "policy.toml", watch=True), threading.Semaphore(0)
    watcher, ticks = engine._watcher, itertools.count()
    watcher.close()  # this test polls in the thread's place, on a clock of its own
    watcher._clock = lambda: next(ticks) * 0.6

    arrivals = []

    def step(n: int):
        arrivals.append(n)
        assert turnstile.acquire(timeout=120)

    def one_run(_):
        outcome = Driver()([*(call("step", {"n": n}) for n in range(4)), "Done."], [step], engine=engine)
        return outcome.state["policy"]["revision"], {text.rpartition("\n")[2] for text in said(outcome)}

    marks = {engine.policy.revision: {"own 0, base 0"}}
    with ThreadPoolExecutor(50) as pool:
        seen = pool.map(one_run, range(200))
        for number in range(1, 101):
            wait_until(lambda n=number: len(arrivals) == 50 + 6 * (n - 1))  # 50 runs are in a tool
            write(tmp_path, number)
            wait_until(lambda n=number: watcher.poll() or engine.policy.params["base"] == n)
            marks[engine.policy.revision] = {f"own {number}, base {number}"}
            turnstile.release(6)
        turnstile.release(200)
        seen = list(seen)
    assert all(hints == marks[revision] for revision, hints in seen)
    assert len(dict(seen)) > 20


def test_an_edit_takes_effect_and_a_bad_one_shows_on_the_engine(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text("version = 1\nbudget.max_turns = 1\n")
    with Engine.from_file(path, watch=True) as engine:
        path.write_text("version = 1\nbudget.max_turns = 2\n")
        wait_until(lambda: engine.policy.budget.max_turns == 2)
        path.write_text("version = 1\ndlq.ops.url = '${NO_SUCH_VARIABLE}'\n")
        wait_until(lambda: engine.reload_error)
        assert ("NO_SUCH_VARIABLE" in str(engine.reload_error), engine.policy.budget.max_turns) == (True, 2)
