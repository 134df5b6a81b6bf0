import json
from contextlib import closing

import pytest
from click.testing import CliRunner

from policyloop.cli import main
from policyloop.store import Store, triage
from tests.support.postgres import postgres
from tests.support.rabbitmq import rabbitmq
from tests.support.sqs import sqs

__all__ = ["postgres", "rabbitmq", "sqs"]


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def store(store_url, monkeypatch):
    """A store of each kind, which commands and engines use too."""
    monkeypatch.setenv("POLICYLOOP_STORE", store_url)
    with closing(Store()) as store:
        store.check()
        yield store


@pytest.fixture
def local():
    """The default store."""
    with closing(Store()) as store:
        yield store


@pytest.fixture
def dlq():
    """Runs `policyloop dlq ...` and checks its exit code."""

    def run(*arguments, code=0):
        result = CliRunner().invoke(main, ["dlq", *map(str, arguments)], catch_exceptions=False)
        assert code in (None, result.exit_code), result.output
        return result

    run.json = lambda *arguments, code=0: json.loads(run(*arguments, "--output-format", "json", code=code).stdout)
    return run


class Target:
    """One face for every kind of target: where it is, how it is taken down, and what has arrived."""

    def __init__(self, kind, request, folder):
        self.kind = kind
        self.is_queue = kind in ("rabbitmq", "sqs")
        self._server = None if kind == "sqlite" else request.getfixturevalue(kind)
        self._folder = folder
        self._arrived = {}
        if kind == "sqlite":
            self.url = f"sqlite:///{folder}/letters.db"
        else:
            self.url = self._server.new_queue() if self.is_queue else self._server.new_database()

    def stop(self):
        self._server.stop() if self._server else self._folder.touch()

    def start(self):
        self._server.start() if self._server else self._folder.unlink()

    def arrived(self):
        if self.is_queue:
            taken = [(letter_id, json.loads(body)) for letter_id, body in self._server.take(self.url)]
            # Of two with one id, the later one counts, in whichever order they came.
            self._arrived = dict(sorted([*self._arrived.items(), *taken], key=lambda pair: pair[1]["created_at"]))
            return self._arrived
        with closing(Store(self.url)) as store:
            return {one.id: letter for one, letter in triage.read(store, triage.find(store, triage.Filter()))}


@pytest.fixture
def make_target(request, tmp_path):
    return lambda kind: Target(kind, request, tmp_path / "target")


@pytest.fixture(params=["sqlite", "postgres", "rabbitmq", "sqs"])
def target(request, make_target):
    return make_target(request.param)
