"""A real PostgreSQL server on loopback. Import the `postgres` fixture into a test module to use one."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Postgres:
    """A throwaway cluster. Its port and data outlive `stop()`; `close()` removes it."""

    def __init__(self):
        initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        if initdb is None:
            pytest.skip("PostgreSQL is not installed: no initdb on PATH or under /usr/lib/postgresql")
        self._bin = Path(initdb).parent
        self._user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
        self._data = Path(tempfile.mkdtemp(prefix="policyloop-postgres-"))
        self._serials = itertools.count(1)
        self.port = free_port()
        self.url = self._url("postgres")
        if self._user:
            shutil.chown(self._data, self._user)
        self._run("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")

    def start(self, *, fsync=False):
        options = f"-h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync={fsync}"
        self._run("pg_ctl", "start", "--wait", "--timeout=120", "--log=server.log", "-o", options)

    @property
    def pid(self):
        return int((self._data / "postmaster.pid").read_text().split()[0])

    def stop(self):
        if (self._data / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--wait", "--mode=fast")

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        self.stop()
        shutil.rmtree(self._data)

    def new_database(self, encoding="UTF8"):
        """The URL of a new, empty database."""
        name = f"test_{next(self._serials)}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}'")
        return self._url(name)

    def _url(self, database):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def _run(self, program, *arguments):
        command = [self._bin / program, "-D", self._data, *arguments]
        done = subprocess.run(command, user=self._user, cwd=self._data, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, f"{program} failed:\n{done.stdout}{done.stderr}"


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    try:
        server.start()
        yield server
    finally:
        server.close()
