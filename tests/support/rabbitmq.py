"""A real RabbitMQ node on loopback. Import the `rabbitmq` fixture into a test module to use one."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pika
import pytest

from tests.support.postgres import free_port

DEBIAN = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")  # the one on PATH is a wrapper for the system's own node
MAX_MESSAGE = 4 * 2**20  # below the usual limit, so that the client has to find it out


class RabbitMQ:
    """A throwaway node. Its port and queues outlive `stop()`; `close()` removes it."""

    def __init__(self):
        self._program = DEBIAN if DEBIAN.exists() else shutil.which("rabbitmq-server")
        if not (self._program and shutil.which("epmd")):
            pytest.skip("RabbitMQ is not installed: no rabbitmq-server and epmd on PATH")
        self._home = Path(tempfile.mkdtemp(prefix="policyloop-rabbitmq-"))
        self._serials = itertools.count(1)
        self._node = None
        self.port = free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/"
        (self._home / "plugins").write_text("[].")
        (self._home / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\nmax_message_size = {MAX_MESSAGE}\n"
        )
        self._environment = os.environ | {
            "HOME": str(self._home),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(free_port()),
            "RABBITMQ_NODENAME": "policyloop@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": str(self._home / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self._home / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self._home / "data"),
            "RABBITMQ_LOG_BASE": str(self._home / "log"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1:1 +sbwt none -kernel inet_dist_use_interface {127,0,0,1}",
        }
        self._epmd = self._spawn("epmd")

    def start(self):
        self._node = self._spawn(self._program)
        deadline = time.monotonic() + 120
        while True:
            try:
                return self.connect().close()
            except pika.exceptions.AMQPConnectionError:
                assert self._node.poll() is None and time.monotonic() < deadline, (self._home / "output").read_text()
                time.sleep(0.2)

    def stop(self):
        if self._node and self._node.poll() is None:
            self._node.terminate()
            try:
                self._node.wait(60)
            except subprocess.TimeoutExpired:
                os.killpg(self._node.pid, signal.SIGKILL)

    def close(self):
        self.stop()
        self._epmd.kill()
        self._epmd.wait()
        shutil.rmtree(self._home)

    def connect(self):
        return pika.Connection(pika.URLParameters(self.url))

    def new_queue(self):
        """The URL of a queue that does not exist yet."""
        return f"{self.url}?queue=letters-{next(self._serials)}"

    def add_publisher(self, name):
        """The URL of a new user, who may publish and do nothing else."""
        control = Path(self._program).with_name("rabbitmqctl")
        user = f'<<"{name}">>'
        script = (
            f'rabbit_auth_backend_internal:add_user({user}, <<"hunter2">>, <<"test">>),'
            f'rabbit_auth_backend_internal:set_permissions({user}, <<"/">>, <<"^$">>, <<".*">>, <<"^$">>, <<"test">>).'
        )
        subprocess.run([control, "eval", script], env=self._environment, check=True, capture_output=True, timeout=120)
        return self.url.replace("guest:guest", f"{name}:hunter2")

    def take(self, url):
        """Empty the queue, giving each message's id and body."""
        [queue] = parse_qs(urlsplit(url).query)["queue"]
        taken = []
        with self.connect() as connection:
            channel = connection.channel()
            try:
                while (message := channel.basic_get(queue, auto_ack=True))[0]:
                    taken.append((message[1].message_id, message[2]))
            except pika.exceptions.ChannelClosedByBroker as error:
                assert error.reply_code == 404
        return taken

    def _spawn(self, program):
        with (self._home / "output").open("a") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            return subprocess.Popen([program], env=self._environment, cwd=self._home, start_new_session=True, **streams)


@pytest.fixture(scope="session")
def rabbitmq():
    server = RabbitMQ()
    try:
        server.start()
        yield server
    finally:
        server.close()
