"""RabbitMQ: persistent, mandatory and confirmed, to `?queue=` or to `?exchange=` with `routing_key=`.

Nothing is declared until a message has failed to arrive, so a user who may only publish is enough. Some brokers
want the `configure` permission even for a passive declare.
"""

import queue
import time
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import pika

from policyloop.store.letter import Letter
from policyloop.store.notice import message

DEFAULT_QUEUE = "policyloop.dead-letters"
LIMIT = 16 * 2**20
SUMMARY_LIMIT = 64 * 2**10
CONFIRM_WAIT = 20  # seconds
_TIMEOUTS = {"socket_timeout": "5", "blocked_connection_timeout": "10", "heartbeat": "20"}


class Refused(Exception):
    """The broker closed the channel instead of confirming."""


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
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._connection: Any = None
        self._channel: Any = None

    def send(self, letter: Letter, *, stored: bool) -> None:
        body = message(letter, LIMIT, stored=stored)
        try:
            self._publish(letter["id"], body)
        except Refused:  # which is how a broker with a lower limit tells of it
            self._check_exchange()
            if not stored or len(body) <= SUMMARY_LIMIT:
                raise
            self._publish(letter["id"], message(letter, SUMMARY_LIMIT, stored=True))

    def close(self) -> None:
        if self._connection:
            self._connection.close(timeout=2)

    def _publish(self, letter_id: str, body: str) -> None:
        answer = self._offer(letter_id, body)
        if isinstance(answer, pika.spec.Basic.Return) and not self._exchange:
            self._declare_queue()
            answer = self._offer(letter_id, body)
        if isinstance(answer, pika.spec.Basic.Return):
            raise ConnectionError(f"the message is unroutable: no queue is bound to {self._routing_key!r}")
        if not isinstance(answer, pika.spec.Basic.Ack):
            raise ConnectionError("the broker rejected the message: the queue may be full")

    def _offer(self, letter_id: str, body: str) -> Any:
        if not (self._channel and self._channel.is_open):
            self._open()
        properties = pika.BasicProperties(message_id=letter_id, content_type="application/json", delivery_mode=2)
        self._channel.basic_publish(self._exchange, self._routing_key, body.encode(), properties, mandatory=True)
        answer = self._answer()
        if isinstance(answer, pika.spec.Basic.Return):
            self._answer()  # an unroutable message is then confirmed, which must not count for the next one
        return answer

    def _answer(self) -> Any:
        deadline = time.monotonic() + CONFIRM_WAIT
        while time.monotonic() < deadline:
            with suppress(queue.Empty):
                return self._answers.get(timeout=0.05)
            if not self._connection.is_open:
                raise ConnectionError("the connection closed before the broker confirmed")
            if not self._channel.is_open:
                raise Refused("the broker refused the message: it is too large, or this user may not publish")
        raise TimeoutError(f"the broker did not confirm in {CONFIRM_WAIT} s")

    def _open(self) -> None:
        self._connection = self._connection or pika.Connection(self._parameters)
        self._channel = self._connection.channel()
        self._channel.add_on_return_callback(lambda channel, method, *rest: self._answers.put(method))
        self._channel.confirm_delivery(lambda frame: self._answers.put(frame.method))

    def _declare_queue(self) -> None:
        try:
            self._channel.queue_declare(self._queue, durable=True)
        except pika.exceptions.ChannelClosedByBroker as error:
            problem = f"there is no queue {self._queue!r}, and it could not be declared: {error.reply_text}"
            raise ConnectionError(problem) from None

    def _check_exchange(self) -> None:
        """A closed channel does not tell us that the exchange is missing, so ask."""
        if not self._exchange:
            return
        self._open()
        try:
            self._channel.exchange_declare(self._exchange, passive=True)
        except pika.exceptions.ChannelClosedByBroker as error:
            if error.reply_code == pika.spec.NOT_FOUND:
                raise
