"""The process that stays between hooks, and the way to it. Loading costs many times what judging an event does.

There is one for each command line, environment and version of the code. It listens on a Unix socket in a folder that
only its user can enter, and ends when it is idle or its socket is removed. All that it knows is in the store, so it
can be killed at any time. Where there can be no such socket, the event is judged in the hook's own process.
"""

import hashlib
import json
import os
import socket
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from policyloop.integrations.claude_code import failures

IDLE_SECONDS = 300.0
MAX_RESIDENTS = 8

_LOOK_SECONDS = 1.0  # between looks at whether the socket is still there
_READ_SECONDS = 5.0
_PACKAGE = __file__.rsplit(os.sep, 3)[0]
# These differ from one hook of a session to the next.
_PASSING = (
    *("_", "PWD", "OLDPWD", "SHLVL", "TRACEPARENT", "TRACESTATE"),
    *("CLAUDE_ENV_FILE", "CLAUDE_EFFORT", "CLAUDE_CODE_MESSAGING_SOCKET", "CLAUDE_CODE_MESSAGING_TOKEN"),
)
_START = f"import sys; sys.path[:] = sys.argv[4:]; from {__name__} import serve; serve(*sys.argv[1:4])"

Answer = dict[str, Any]


class Client:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._address = ""

    def answer(self, event: str) -> Answer:
        with suppress(OSError):  # the folder may be gone. Then no relative path can be read, and the answer says so
            os.chdir(os.environ.get("CLAUDE_PROJECT_DIR") or ".")
        folder = None if self._options["no_resident"] else _private_folder()
        if folder is None:
            return _Judge(self._options).answer(event)
        self._address = f"{folder}/{_identity(self._options)}"
        for _ in range(2):  # a resident may end just as we connect, and any event can be judged twice
            try:
                connection = self._connection()
            except OSError:  # such as a sandbox that allows no socket
                return _Judge(self._options).answer(event)
            with connection, suppress(OSError, ValueError):
                connection.sendall(event.encode())
                connection.shutdown(socket.SHUT_WR)
                answer: Answer = json.loads(_received(connection))
                return answer
        # What killed it could kill us too, and then the call would run.
        return failures.failed(json.loads(event), "its process ended without an answer. Install policyloop again.")

    def give_up(self) -> None:
        """The resident may be stuck, so the next hook starts another."""
        with suppress(OSError):
            os.unlink(self._address)

    def _connection(self) -> socket.socket:
        with suppress(OSError):
            return _connect(self._address)
        return self._start()

    def _start(self) -> socket.socket:
        """We listen on the new process's behalf, so nobody has to wait for it to be ready."""
        import fcntl
        import subprocess

        folder = self._address.rpartition("/")[0]
        with open(f"{folder}/.lock", "w") as lock, socket.socket(socket.AF_UNIX) as listener:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(OSError):
                return _connect(self._address)  # a hook beside us has started one
            self.give_up()
            _make_room(folder)
            listener.bind(self._address)
            listener.listen(128)
            paths = [os.path.abspath(path) for path in sys.path]
            arguments = [str(listener.fileno()), self._address, json.dumps(self._options), *paths]
            quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            command = [sys.executable, "-c", _START, *arguments]
            subprocess.Popen(command, pass_fds=[listener.fileno()], start_new_session=True, **quiet)
            return _connect(self._address)


def _private_folder() -> str | None:
    if os.name != "posix":
        return None
    places = (os.environ.get("XDG_RUNTIME_DIR"), os.environ.get("TMPDIR"), "/tmp")
    for folder in (f"{place}/policyloop-{os.getuid()}" for place in places if place):
        if len(os.fsencode(folder)) > 80 or not os.path.isabs(folder):  # a socket's whole path has some 100 bytes
            continue
        with suppress(OSError):
            with suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            found = os.lstat(folder)
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
                return folder
    return None


def _identity(options: dict[str, Any]) -> str:
    """The whole environment counts, since its secrets are to be hidden."""
    environment = sorted(item for item in os.environ.items() if item[0] not in _PASSING)
    installed = [
        (path, os.stat(path).st_mtime_ns) for path in sys.path if path.endswith("-packages") and os.path.isdir(path)
    ]
    facts = (options, environment, os.getcwd(), sys.executable, _PACKAGE, sorted(_stamps(_PACKAGE)), installed)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:20]


def _stamps(folder: str) -> Iterator[tuple[str, int]]:
    for entry in os.scandir(folder):
        if entry.name.endswith((".py", ".toml")):
            yield entry.name, entry.stat().st_mtime_ns
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _stamps(entry.path)


def _make_room(folder: str) -> None:
    """Remove the sockets that were used longest ago, and so end their processes."""
    with suppress(OSError):
        sockets = sorted((each.stat().st_mtime, each.path) for each in os.scandir(folder) if each.name != ".lock")
        for _, path in sockets[: 1 - MAX_RESIDENTS]:
            os.unlink(path)


def _connect(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def _received(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:
        return stream.read()


class _Judge:
    """Imports the rest at the first event, so that a failure to import it is an answer like any other."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.is_done = False
        self._options = options
        self._answer: Callable[[Answer], Answer] | None = None

    def answer(self, text: str) -> Answer:
        event = json.loads(text)
        self.is_done = event["hook_event_name"] == "SessionEnd"
        try:
            if self._answer is None:
                from policyloop.integrations.claude_code.files import FileHooks

                wanted = ("policy", "baseline", "shadow", "store", "context")
                self._answer = FileHooks(**{name: self._options[name] for name in wanted}).answer
            return self._answer(event)
        except Exception as error:
            self.is_done = True
            return failures.failed(event, failures.crashed(error))


def serve(descriptor: str, address: str, options: str) -> None:
    """One event at a time, until there is no more need."""
    judge = _Judge(json.loads(options))
    with socket.socket(fileno=int(descriptor)) as listener, suppress(FileNotFoundError):
        listener.settimeout(_LOOK_SECONDS)
        own, last_used = os.stat(address).st_ino, time.monotonic()
        while os.stat(address).st_ino == own:
            if judge.is_done or time.monotonic() - last_used > IDLE_SECONDS:
                os.unlink(address)
                return
            with suppress(OSError, ValueError), listener.accept()[0] as connection:
                connection.settimeout(_READ_SECONDS)
                connection.sendall(json.dumps(judge.answer(_received(connection).decode())).encode())
                last_used = time.monotonic()
                os.utime(address)
