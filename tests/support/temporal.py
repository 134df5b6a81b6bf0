"""A real Temporal server on loopback. Import the `temporal` fixture into a test module to use one."""

import asyncio
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError

from tests.support.postgres import free_port

_SETTINGS = {
    "frontend.enableServerVersionCheck": "false",
    # One partition is right for one machine, and a task then never waits on a partition with no poller.
    "matching.numTaskqueueReadPartitions": "1",
    "matching.numTaskqueueWritePartitions": "1",
}


class Temporal:
    """The development server. Its port and data outlive `stop()`; `close()` removes them."""

    def __init__(self):
        if not shutil.which("temporal"):
            pytest.skip("temporal is not on PATH")
        self._folder = Path(tempfile.mkdtemp(prefix="policyloop-temporal-"))
        self._port = free_port()
        self.address = f"127.0.0.1:{self._port}"
        self.process = None

    def start(self):
        command = ["temporal", "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={self._port}"]
        command += [f"--db-filename={self._folder}/temporal.db", "--sqlite-pragma=synchronous=OFF"]
        command += ["--sqlite-pragma=journal_mode=WAL", "--disable-config-file", "--disable-config-env"]
        command += [f"--dynamic-config-value={name}={value}" for name, value in _SETTINGS.items()]
        environment = {**os.environ, "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        with (self._folder / "server.log").open("a") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        asyncio.run(self._answers())

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def close(self):
        self.stop()
        shutil.rmtree(self._folder)

    async def _answers(self):
        deadline = time.monotonic() + 120
        while True:
            try:
                client = await Client.connect(self.address)
                return await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="default"))
            except (RuntimeError, RPCError):
                is_starting = self.process.poll() is None and time.monotonic() < deadline
                assert is_starting, (self._folder / "server.log").read_text()
                await asyncio.sleep(0.05)


@pytest.fixture(scope="session")
def temporal():
    server = Temporal()
    try:
        server.start()
        yield server
    finally:
        server.close()
