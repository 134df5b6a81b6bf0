"""What a command's exit status says."""

import re
from dataclasses import replace
from typing import Any

from policyloop.checks.errors.common import (
    FAILED,
    LOST,
    REFUSED,
    TIMED_OUT,
    UNKNOWN,
    class_names,
    table,
    text_of,
    with_body,
)
from policyloop.checks.errors.http import by_status
from policyloop.checks.fault import Fault

_TIMEOUTS = (124, 28)  # those of timeout(1) and of curl, which a script hands on
_SIGNALS = range(129, 160)  # as a shell reports them
_CURL = table((FAILED, "2 3 26 37 58 60 67 77 126 127"), (REFUSED, "5 6 7 35"), (LOST, "16 18 52 55 56 92"))
_CURL_GOES_ON = re.compile(r"\s(--retry|--location|-[a-zA-Z]*L)")


def read_command(exc: Any) -> Fault | None:
    if "subprocess.CalledProcessError" not in class_names(exc):
        return None
    fault = by_exit(exc.cmd, exc.returncode, exc.stderr)
    message = with_body(text_of(exc), exc.stderr or exc.output)
    # A command's failure is not retried unless the policy says so.
    return replace(fault, code=str(exc.returncode), message=message, transient=False)


def by_exit(command: object, status: int, stderr: object) -> Fault:
    """An ordinary status is the command's own word that it failed. A network client's may say something else."""
    line = " ".join(map(str, command)) if isinstance(command, list | tuple) else str(command)
    if status in _TIMEOUTS:
        return TIMED_OUT
    if status < 0 or status in _SIGNALS:
        return UNKNOWN
    if _runs("curl", line):
        return _curl(line, status, last_line(stderr))
    if _runs("wget", line) and status in (4, 7, 8):  # the network, the protocol, an answer of 4xx or 5xx
        return UNKNOWN
    if (_runs("ssh", line) and status == 255) or (_runs("psql", line) and status == 2):  # the connection, at any time
        return UNKNOWN
    return FAILED


def last_line(stderr: object) -> str:
    """Where a command says why it failed."""
    text = stderr.decode(errors="replace") if isinstance(stderr, bytes) else str(stderr or "")
    return text.rstrip().rpartition("\n")[2]


def _runs(program: str, line: str) -> bool:
    return bool(re.search(rf"(^|[\s/\\;&|(]){program}(\.exe)?\s", line))


def _curl(line: str, status: int, complaint: str) -> Fault:
    fault = _CURL.get(str(status), UNKNOWN)
    if answer := re.search(r"returned error: (\d{3})", complaint):
        fault = by_status(int(answer[1]))
    if _CURL_GOES_ON.search(line):  # what failed may be its second request
        return replace(fault, may_have_landed=True)
    return fault
