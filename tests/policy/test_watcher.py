import gc
import subprocess
import sys
import threading
import time

import pytest
from loguru import logger

from policyloop.policy import PolicyError, Watcher


def turns(count, more=""):
    return f"version = 1\n{more}\nbudget.max_turns = {count}\n"


class Watched:
    """A watcher with no thread, on a clock that the test moves."""

    def __init__(self, path, accept=None):
        self.now = 0.0
        self.watcher = Watcher(path, accept, clock=lambda: self.now)
        self.watcher.close()

    def after(self, seconds):
        self.watcher.poll()
        self.now += seconds
        self.watcher.poll()
        return self.watcher.policy.budget.max_turns


@pytest.fixture
def path(tmp_path):
    (tmp_path / "policy.toml").write_text(turns(1))
    return tmp_path / "policy.toml"


@pytest.fixture
def logged():
    messages = []
    logger.enable("policyloop")
    sink = logger.add(messages.append, level="ERROR", diagnose=False)
    yield messages
    logger.remove(sink)
    logger.disable("policyloop")


def test_a_half_written_file_is_not_taken_though_it_is_valid(path):
    watched = Watched(path)
    for text in (turns(2)[:-1], turns(25)[:-1], turns(250)):
        path.write_text(text)
        assert watched.after(0.75) == 1
    assert watched.after(0.25) == 250


@pytest.mark.parametrize(
    "content", ["", "version = 1\n[budg", turns('"many"'), turns(2, 'extends = "absent.toml"'), None]
)
def test_a_bad_file_keeps_the_last_good_revision_and_is_logged_once(path, logged, content):
    watched = Watched(path)
    path.unlink() if content is None else path.write_text(content)
    assert watched.after(1) == watched.after(1) == 1
    assert watched.watcher.error.findings
    assert len([message for message in logged if str(path) in message]) == 1
    path.write_text(turns(1))
    assert (watched.after(1), watched.watcher.error) == (1, None)


def test_it_follows_what_the_policy_comes_to_extend(path):
    watched, base = Watched(path), path.with_name("base.toml")
    path.write_text('version = 1\nextends = "base.toml"')
    assert watched.after(1) == 1
    for count in (2, 3):
        base.write_text(turns(count))
        assert watched.after(1) == count


@pytest.mark.parametrize("refusal", [PolicyError, RuntimeError])
def test_a_revision_can_be_refused(path, refusal):
    def accept(policy):
        if policy.budget.max_turns == 2:
            raise refusal("not two")

    watched = Watched(path, accept)
    path.write_text(turns(2))
    assert watched.after(1) == 1
    assert "not two" in str(watched.watcher.error)
    path.write_text(turns(3))
    assert watched.after(1) == 3


def test_an_editors_rename_after_a_change_of_directory(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    watched = Watched("policy.toml")
    monkeypatch.chdir(path.parent.parent)
    path.rename(path.with_suffix(".bak"))
    assert (watched.after(0.5), watched.watcher.error) == (1, None)
    path.write_text(turns(2))
    assert watched.after(1) == 2


def test_a_kubernetes_symlink_swap(tmp_path):
    def publish(count):
        (folder := tmp_path / f"..{count}").mkdir()
        (folder / "base.toml").write_text(turns(count))
        (folder / "policy.toml").write_text(f'version = 1\nextends = "base.toml"\nbudget.max_tool_calls = {count}')
        (tmp_path / "..new").symlink_to(folder.name)
        (tmp_path / "..new").replace(tmp_path / "..data")

    publish(1)
    for name in ("policy.toml", "base.toml"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    watched = Watched(tmp_path / "policy.toml")
    publish(2)
    assert (watched.after(1), watched.watcher.policy.budget.max_tool_calls) == (2, 2)


def test_the_thread_takes_an_edit_and_ends_with_its_watcher(path):
    before = set(threading.enumerate())
    watcher = Watcher(path, settle=0.1)
    (thread,) = (new for new in set(threading.enumerate()) - before if new.name == "policyloop-watch")
    path.write_text(turns(2))
    deadline = time.monotonic() + 20
    while watcher.policy.budget.max_turns != 2:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    del watcher
    gc.collect()
    thread.join(20)
    assert not thread.is_alive()


FORKING = """
import os, pathlib, signal, sys, time
from policyloop.policy import Watcher
watcher = Watcher(sys.argv[1], settle=0.1)
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(20)
pathlib.Path(sys.argv[1]).write_text("version = 1\\nbudget.max_turns = 2")
while watcher.policy.budget.max_turns != 2:
    time.sleep(0.02)
"""


def test_a_forked_worker_goes_on_watching(path):
    assert subprocess.run([sys.executable, "-c", FORKING, path]).returncode == 0
