"""Real Redis and MongoDB servers on loopback. Import a fixture into a test module to use one."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.support.postgres import free_port


@contextmanager
def _started(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    port, deadline = free_port(), time.monotonic() + 120
    with subprocess.Popen([program, "--port", str(port), *arguments], stdout=subprocess.DEVNULL) as server:
        try:
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                assert server.poll() is None and time.monotonic() < deadline, f"{program} did not start"
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


@pytest.fixture(scope="session")
def redis_port(tmp_path_factory):
    with _started("redis-server", "--bind", "127.0.0.1", "--dir", tmp_path_factory.mktemp("redis")) as port:
        yield port


@pytest.fixture(scope="session")
def mongo_port(tmp_path_factory):
    """Its fail points are on, so that a test can have it report a write concern's timeout."""
    options = ("--bind_ip", "127.0.0.1", "--nounixsocket", "--setParameter", "enableTestCommands=1")
    with _started("mongod", *options, "--dbpath", tmp_path_factory.mktemp("mongo")) as port:
        yield port
