"""Amazon SQS, by queue URL, with boto3's usual credentials."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

from policyloop.store.letter import Letter
from policyloop.store.notice import message

SAFE_LIMIT = 256 * 2**10  # for a sender that may not read the queue's own limit
ATTRIBUTE_ROOM = 128  # the id attribute counts towards the limit


class Target:
    def __init__(self, url: str) -> None:
        self._parts = urlsplit(url)
        if not self._parts.hostname:
            raise ValueError("an SQS queue URL looks like https://sqs.REGION.amazonaws.com/ACCOUNT/NAME")
        self._url = url
        self._limit = SAFE_LIMIT
        self._client: Any = None

    def send(self, letter: Letter, *, stored: bool) -> None:
        if self._client is None:
            self._open()
        fifo = {
            "MessageGroupId": letter["first_id"],
            "MessageDeduplicationId": f"{letter['id']}@{letter['created_at']}",
        }
        self._client.send_message(
            QueueUrl=self._url,
            MessageBody=message(letter, self._limit - ATTRIBUTE_ROOM, stored=stored),
            MessageAttributes={"id": {"DataType": "String", "StringValue": letter["id"]}},
            **(fifo if self._url.endswith(".fifo") else {}),
        )

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _open(self) -> None:
        session = boto3.Session()
        region = re.search(r"(?:^|\.)([a-z]{2,4}(?:-[a-z]+)+-\d+)\.", self._parts.netloc)
        self._client = session.client(
            "sqs",
            endpoint_url=f"{self._parts.scheme}://{self._parts.netloc}",
            region_name=region[1] if region else session.region_name or "us-east-1",
            config=Config(connect_timeout=5, read_timeout=10, retries={"total_max_attempts": 1}),
        )
        with suppress(ClientError, KeyError):
            found = self._client.get_queue_attributes(QueueUrl=self._url, AttributeNames=["MaximumMessageSize"])
            self._limit = int(found["Attributes"]["MaximumMessageSize"])
