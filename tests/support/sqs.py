"""moto's SQS server on loopback. Import the `sqs` fixture into a test module to use one."""

import logging
import os
import secrets

import pytest

from tests.support.postgres import free_port

ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


class SQS:
    """Runs in this process, so that its queues outlive `stop()`."""

    def __init__(self):
        import boto3

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.port = free_port()
        self.client = boto3.Session().client("sqs", endpoint_url=f"http://127.0.0.1:{self.port}")

    def start(self):
        from moto.server import ThreadedMotoServer

        self._server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self._server.start()

    def stop(self):
        self._server.stop()

    def new_queue(self, suffix="", **attributes):
        name = f"letters-{secrets.token_hex(4)}{suffix}"
        self.client.create_queue(QueueName=name, Attributes=attributes)
        return f"http://127.0.0.1:{self.port}/123456789012/{name}"

    def take(self, url):
        """Empty the queue, giving each message's id and body."""
        taken = []
        options = {"MaxNumberOfMessages": 10, "MessageAttributeNames": ["id"], "VisibilityTimeout": 3600}
        while messages := self.client.receive_message(QueueUrl=url, **options).get("Messages"):
            taken += [(message["MessageAttributes"]["id"]["StringValue"], message["Body"]) for message in messages]
        return taken


@pytest.fixture(scope="session")
def sqs():
    pytest.importorskip("moto.server", reason="moto's server is not installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_PROFILE", raising=False)
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        server = SQS()
        server.start()
        yield server
        server.stop()
