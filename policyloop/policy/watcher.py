"""Reload a policy when its files change.

The files are polled by path, so that a write in place, a rename, a symlink swap and a network mount all look alike.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from policyloop.policy.findings import PolicyError
from policyloop.policy.layers import Baseline, Layers, baselines
from policyloop.policy.loader import build
from policyloop.policy.model import Policy
from policyloop.policy.source import MAX_BYTES

POLL_SECONDS = 0.2

Stamps = dict[Path, tuple[int, int] | None]


class Watcher:
    """`policy` is the last good revision, and `error` says why the files as they stand were refused, if they were.

    `accept` sees each revision before it is taken, the first too, and refuses one by raising. The start of a file can
    be a valid policy, so a change counts only once all the files have stood still for `settle` seconds.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        accept: Callable[[Policy], None] | None = None,
        *,
        baseline: Baseline = None,
        settle: float = 1.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._name = _absolute(os.fspath(path))
        self._baselines = [_absolute(name) for name in baselines(baseline)]
        self._accept, self._settle, self._clock = accept, settle, clock
        layers = Layers(self._baselines)
        layers.add_file(self._name)
        self.policy = build(layers)
        self.error: PolicyError | None = None
        if accept:
            accept(self.policy)
        self._stamps: Stamps | None = None
        self._changed_at: float | None = None
        self._start()

    def poll(self) -> None:
        """Look at the files now, as the watcher's thread does five times a second."""
        with self._lock:
            if self._stamps is None or self._stamps != _stamps(list(self._stamps)):
                layers = Layers(self._baselines)
                with suppress(PolicyError):
                    layers.add_file(self._name)
                self._stamps, self._changed_at = _stamps(layers.paths), self._clock()
            if self._changed_at is not None and self._clock() - self._changed_at >= self._settle:
                self._changed_at = None
                self._reload()

    def close(self) -> None:
        _running.discard(self)
        self._closed.set()

    def _start(self) -> None:
        self._lock, self._closed = threading.Lock(), threading.Event()
        _running.add(self)
        arguments = (weakref.WeakMethod(self.poll), self._closed)
        threading.Thread(target=_keep_polling, args=arguments, name="policyloop-watch", daemon=True).start()

    def _reload(self) -> None:
        from policyloop.log import logger  # not at the top, since every command imports this module

        layers = Layers(self._baselines)
        try:
            layers.add_file(self._name)
            if _stamps(layers.paths) != self._stamps:  # Written to while we read.
                self._stamps = None
                return
            policy = build(layers)
            if policy.revision != self.policy.revision:
                if self._accept:
                    self._accept(policy)
                self.policy = policy
                logger.info("Policy {} is now at revision {}", policy.name, policy.revision)
            self.error = None
        except Exception as error:  # Whatever `accept` raises, the next edit must still be seen.
            self.error = error if isinstance(error, PolicyError) else PolicyError(f"{type(error).__name__}: {error}")
            why = "; ".join(finding.concise() for finding in self.error.findings) or str(self.error)
            logger.error("Policy {} stays at revision {}: {}", self.policy.name, self.policy.revision, why)


def _absolute(name: str) -> str:
    return name if name.startswith("builtin:") else str(Path(name).absolute())


def _stamps(paths: list[Path]) -> Stamps:
    """The content counts too, since a file's time can be coarse, or preserved by a copy."""
    stamps: Stamps = dict.fromkeys(paths)
    for path in paths:
        with suppress(OSError), path.open("rb") as stream:
            stamps[path] = os.fstat(stream.fileno()).st_mtime_ns, hash(stream.read(MAX_BYTES + 1))
    return stamps


def _keep_polling(method: "weakref.WeakMethod[Callable[[], None]]", closed: threading.Event) -> None:
    """Ends with its watcher, closed or collected."""
    while not closed.wait(POLL_SECONDS) and (poll := method()):
        poll()
        del poll


def _restart_all() -> None:
    """A server that forks its workers leaves each without our thread."""
    for watcher in list(_running):
        watcher._stamps = None
        watcher._start()


_running: "weakref.WeakSet[Watcher]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
