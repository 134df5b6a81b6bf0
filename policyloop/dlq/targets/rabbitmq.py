"""RabbitMQ: persistent, mandatory and confirmed, to `?queue=` or to `?exchange=` with `routing_key=`."""

import re
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import pika

from policyloop.dlq.letter import Letter, encode, encode_within

DEFAULT_QUEUE = "policyloop.dead-letters"
DEFAULT_LIMIT = 16 * 2**20
_TIMEOUTS = {"socket_timeout": "5", "stack_timeout": "10", "blocked_connection_timeout": "10", "heartbeat": "20"}


class Target:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        options = _TIMEOUTS | dict(parse_qsl(parts.query))
        self._queue = options.pop("queue", DEFAULT_QUEUE)
        self._exchange = options.pop("exchange", "")
        self._routing_key = options.pop("routing_key", self._queue)
        if not parts.hostname or (parts.username and parts.password is None):
            raise ValueError("a RabbitMQ URL looks like amqp://USER:PASSWORD@HOST/VHOST?queue=NAME")
        self._parameters = pika.URLParameters(parts._replace(query=urlencode(options)).geturl())
        self._limit = DEFAULT_LIMIT
        self._connection: Any = None
        self._channel: Any = None

    def send(self, letter: Letter, *, stored: bool) -> None:
        try:
            self._publish(letter["id"], encode_within(letter, self._limit) if stored else encode(letter))
        except pika.exceptions.ChannelClosedByBroker as error:
            # A broker tells its limit only by refusing a message.
            limit = re.search(r"larger than (?:configured )?max size (\d+)", error.reply_text)
            if not (limit and stored):
                raise
            self._limit = int(limit[1])
            self._publish(letter["id"], encode_within(letter, self._limit))

    def close(self) -> None:
        if self._connection and self._connection.is_open:
            self._connection.close()

    def _publish(self, letter_id: str, body: str) -> None:
        if not (self._channel and self._channel.is_open):
            self._open()
        properties = pika.BasicProperties(message_id=letter_id, content_type="application/json", delivery_mode=2)
        self._channel.basic_publish(self._exchange, self._routing_key, body.encode(), properties, mandatory=True)

    def _open(self) -> None:
        self._connection = self._connection or pika.BlockingConnection(self._parameters)
        self._channel = self._connection.channel()
        if not self._exchange:
            try:  # a queue that exists keeps its own type and arguments
                self._channel.queue_declare(self._queue, passive=True)
            except pika.exceptions.ChannelClosedByBroker:
                self._channel = self._connection.channel()
                self._channel.queue_declare(self._queue, durable=True)
        self._channel.confirm_delivery()
