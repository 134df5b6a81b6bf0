"""Where letters are sent. Each kind of target is a module with a class `Target`, imported when first needed."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Protocol

from policyloop.store.errors import StoreError
from policyloop.store.letter import Letter
from policyloop.store.urls import describe, expand, kind_of, redact

LAST_RESORT = 10.0  # seconds
_MODULES = {"sqlite": "sql", "postgres": "sql", "rabbitmq": "rabbitmq", "sqs": "sqs", "webhook": "webhook"}
NO_PAUSES = "a database tells nobody of a pause, and could not keep it from being resumed: use a webhook or a queue"


class Target(Protocol):
    """Made from a URL without connecting; a bad URL is a ValueError."""

    def send(self, letter: Letter, *, stored: bool) -> None:
        """Return once the target has the letter. Only one that is `stored` may travel as a summary."""

    def close(self) -> None: ...


def _target(url: str) -> Target:
    url = expand(url)
    try:
        target: Target = import_module(f"{__name__}.{_MODULES[kind_of(url)]}").Target(url)
    except Exception as error:
        raise ValueError(describe(error, url)) from None
    return target


def check_target(url: str, *, pauses: bool = False) -> None:
    """Raise a ValueError if the URL could never work, or never take `pauses`. No connection is made."""
    _target(url)
    if pauses and _MODULES[kind_of(expand(url))] == "sql":
        raise ValueError(NO_PAUSES)


@contextmanager
def connect(url: str, *, stored: bool = True) -> Iterator[Callable[[Letter], None]]:
    """A function that sends a letter, or raises StoreError."""
    target: Target | None = None

    def send(letter: Letter) -> None:
        nonlocal target
        try:
            target = target or _target(url)
            target.send(letter, stored=stored)
        except Exception as error:
            why = describe(error, expand(url)) if target else error
            raise StoreError(f"cannot deliver to {redact(url)}: {why}") from None

    try:
        yield send
    finally:
        if target:
            with suppress(Exception):  # what was confirmed stays delivered
                target.close()


def deliver_now(letter: Letter, url: str) -> None:
    """Send the whole letter without the store, or raise StoreError within `LAST_RESORT` seconds."""
    result: queue.SimpleQueue[StoreError | None] = queue.SimpleQueue()

    def attempt() -> None:
        try:
            with connect(url, stored=False) as send:
                send(letter)
                result.put(None)
        except StoreError as error:
            result.put(error)

    try:
        threading.Thread(target=attempt, name="policyloop-last-resort", daemon=True).start()
        error = result.get(timeout=LAST_RESORT)
    except (queue.Empty, RuntimeError):
        error = StoreError(f"cannot deliver to {redact(url)}: no answer in {LAST_RESORT:g} s")
    if error:
        raise error
