import os
import secrets
from contextlib import closing

import psycopg
import pytest

from policyloop.store import Store
from tests.dlq.conftest import dlq
from tests.support.postgres import postgres
from tests.support.temporal import temporal
from tests.temporal.helpers import Workers

__all__ = ["dlq", "postgres", "temporal"]


@pytest.fixture
def workers():
    with closing(Workers()) as workers:
        yield workers


@pytest.fixture(scope="session")
def database(postgres):
    return postgres.new_database()


@pytest.fixture(autouse=True)
def store(database, temporal, monkeypatch, tmp_path):
    """A schema and a task queue of the test's own, which its workers and commands use too."""
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        monkeypatch.delenv(name)
    (tmp_path / "temporal.toml").touch()
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal.address)
    name = f"shop_{secrets.token_hex(4)}"
    with psycopg.connect(database, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {name}")
    monkeypatch.setenv("POLICYLOOP_STORE", f"{database}?options=-csearch_path%3D{name}")
    monkeypatch.setenv("SHOP", str(tmp_path))
    monkeypatch.setenv("SHOP_QUEUE", name)
    with closing(Store()) as store:
        store.check()
        yield store
