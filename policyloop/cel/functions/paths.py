"""`path` and `within`. They work on the text alone, and never look at a disk."""

import ntpath
import posixpath
import re
from typing import Annotated

from policyloop.cel.errors import CelError, brief, fault
from policyloop.cel.functions.registry import FUNCTIONS, costing, declare
from policyloop.cel.limits import Frame, spend
from policyloop.cel.types import BOOL, STRING, Struct, type_of

# The keys of the bindings under which a host gives the folders that a relative path and `~` start from.
CWD = "cwd"
HOME = "home"
MAX_PATH_CHARS = 32_768

_WINDOWS = re.compile(r"[A-Za-z]:[/\\]|\\\\")
# Some tools would take these for a file's name, and others for a place elsewhere.
_AMBIGUOUS = re.compile(r"\s|\\(?!\\)|\$[{(]|\$\w+(/|$)|%\w+%|[A-Za-z][\w+.-]+:/|[A-Za-z]:(?![/\\])|~[^/\\$]+([/\\]|$)")


class Path(Struct):
    text: Annotated[str, "The path with `.`, `..` and doubled slashes worked out."]
    name: Annotated[str, "Its last part."]

    def __init__(self, written: str) -> None:
        self.written = written
        self.text = _tidy(written.replace("\\", "/"))
        self.name = self.text.rpartition("/")[2]


def _tidy(text: str) -> str:
    if text.partition("/")[0] == "~":  # A `..` must not cancel it.
        return posixpath.join("~", posixpath.normpath(text[1:].lstrip("/"))).removesuffix("/.")
    return posixpath.normpath(text).replace("//", "/")


def _checked(text: str) -> str:
    if len(text) > MAX_PATH_CHARS:
        raise fault("bad-path", f"the path is longer than {MAX_PATH_CHARS:,} characters", "give a shorter one")
    if "\0" in text or _AMBIGUOUS.match(text):
        raise fault("bad-path", f"{brief(text)} is not a plain path", "give it in full, or start it with ./")
    return text


def _start(text: str) -> str:
    """What a path starts from: `/` for a root, `~` or `.`."""
    if text.startswith("/") or _WINDOWS.match(text):
        return "/"
    return "~" if text[:2] in ("~", "~/", "~\\") else "."


def _anchored(text: str, cwd: str | None, home: str | None) -> str:
    start = _start(text)
    base = home if start == "~" else cwd
    if start == "/" or not base:
        return text
    return f"{base.rstrip('/')}/{text[1:] if start == '~' else text}"


def _parts(text: str, on_windows: bool) -> list[str]:
    if on_windows:
        # Windows drops the dots and spaces that end a name, so `.. ` is `..`.
        if re.search(r"(^|[/\\])\.[. ]* ([/\\]|$)", text):
            raise fault("bad-path", f"{brief(text)} is not a plain path", "take out the space after the dots")
        return [part.rstrip(". ") for part in ntpath.normpath(text).lower().split("\\") if part]
    if "\\" in text:
        raise fault("bad-path", f"{brief(text)} has a backslash, which some tools read as a slash", "write /")
    return [part for part in _tidy(text).split("/") if part not in ("", ".")]


def _cannot_tell(path: str, folder: str) -> CelError:
    message = f"cannot tell whether {brief(path)} is within {brief(folder)} without the working or home folder"
    return fault("unknown-folder", message, "write both as absolute paths, or both as relative ones with no `..`")


def _within(frame: Frame, cwd: str | None, home: str | None, path: Path, folder: str) -> bool:
    spend(frame, 60 + (len(path.written) + len(folder)) // 2)
    inner, outer = _anchored(path.written, cwd, home), _anchored(_checked(folder), cwd, home)
    if _start(inner) != _start(outer):
        raise _cannot_tell(path.written, folder)
    on_windows = bool(_WINDOWS.match(inner) or _WINDOWS.match(outer))
    if on_windows and (inner.startswith("/") or outer.startswith("/")):  # It may be on any drive.
        raise _cannot_tell(path.written, folder)
    inner_parts, outer_parts = _parts(inner, on_windows), _parts(outer, on_windows)
    # A path that climbs out of an unknown folder may come back in by that folder's name.
    if inner_parts.count("..") != outer_parts.count(".."):
        raise _cannot_tell(path.written, folder)
    return inner_parts[: len(outer_parts)] == outer_parts


_PATH = type_of(Path)
_read = costing(lambda text: Path(_checked(text)), 30, 4)
declare("path", (STRING,), _PATH, _read, metered=True, doc="Reads a file's [path](#paths).")
declare(".within", (_PATH, STRING), BOOL, _within, metered=True, doc="It is the folder, or lies anywhere under it.")
declare("string", (_PATH,), STRING, lambda path: path.text)
FUNCTIONS["path"].vet = FUNCTIONS[".within"].vet = _read
FUNCTIONS[".within"].given = (CWD, HOME)
