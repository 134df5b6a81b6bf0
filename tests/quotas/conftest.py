import psycopg
import pytest

from tests.dlq.conftest import dlq, local, postgres, store

__all__ = ["dlq", "local", "postgres", "store"]


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    """The tests share one PostgreSQL database, which is emptied for each. A database apiece is slow to remove."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    url = request.getfixturevalue("postgres").url
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return url
