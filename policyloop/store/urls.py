"""The URLs of stores and targets, and keeping their passwords out of sight."""

import os
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

from policyloop.policy.targets import SECRET

_VARIABLE = re.compile(r"\$\{(\w+)\}")
# Up to the last @, unless what follows the colon is a port and the @ is in the query.
_PASSWORDS = (re.compile(r"(://[^:/?]*:)(?!\d+/[^@?]*\?)(.+)(?=@)", re.S), re.compile(r"(?i)(password=)([^&]+)"))
_WEBHOOK_TOKEN = re.compile(r"(?i)([?&][\w-]*(?:secret|token|key|sig|signature|code)=)([^&#]+)")
_SQS_PATH = re.compile(r"(/.+)?/\d+/[\w-]+(\.fifo)?")
_KINDS = {
    "sqlite": "sqlite",
    "postgres": "postgres",
    "postgresql": "postgres",
    "amqp": "rabbitmq",
    "amqps": "rabbitmq",
    "http": "sqs",
    "https": "sqs",
}
_LIBRARIES = {"postgres": "psycopg", "rabbitmq": "pika", "sqs": "boto3"}
HIDDEN = "***"


def expand(url: str) -> str:
    def value(match: re.Match[str]) -> str:
        if not os.environ.get(match[1], "").strip():
            raise ValueError(f"the environment variable {match[1]} is not set")
        return os.environ[match[1]].strip()

    return _VARIABLE.sub(value, url).strip()


def kind_of(url: str) -> str:
    """Which driver serves the URL; it is also the name of its extra, if it needs one."""
    scheme = re.match(r"([a-z0-9]+)(\+\w+)?:", url.lower())  # SQLAlchemy's "+driver" is ignored
    if scheme is None or scheme[1] not in _KINDS:
        found = f"unknown URL scheme {scheme[0]!r}" if scheme else "the URL has no scheme"
        raise ValueError(f"{found}: use sqlite:///FILE, postgresql://... or, for a target, amqp://... or https://...")
    kind = _KINDS[scheme[1]]
    if SECRET in url and kind != "sqs":
        raise ValueError("only a webhook takes a `secret`, and its URL is https:")
    if SECRET in url:
        kind = "webhook"
    if kind == "sqs" and not _SQS_PATH.fullmatch(urlsplit(url).path):
        raise ValueError(
            "an https target is a webhook, with a `secret`, or an SQS queue URL:"
            " https://sqs.REGION.amazonaws.com/ACCOUNT/NAME"
        )
    if kind in _LIBRARIES and find_spec(_LIBRARIES[kind]) is None:
        raise ValueError(f"{scheme[0]} URLs need {_LIBRARIES[kind]}: pip install 'policyloop[{kind}]'")
    if kind != "sqlite" and not url.startswith("//", scheme.end()):  # or its password would not be found, and hidden
        raise ValueError(f"the URL must begin with {scheme[0]}//")
    if kind != "sqlite" and any(re.search("[@/?#]", match[2]) for match in _PASSWORDS[0].finditer(url)):
        raise ValueError("the URL's password has one of @ / ? # in it: percent-encode it")
    return kind


def sqlite_file(url: str, folder: Path = Path()) -> Path:
    """Three slashes begin a relative path, as in SQLAlchemy, unless its first folder is found only at the root."""
    name = url.partition(":")[2]
    path = Path(re.sub("^///?", "", name))
    if str(path) in (".", ":memory:") or re.search(r"\?\w+=", name):
        raise ValueError("a SQLite URL must name a file, with no options: sqlite:relative.db or sqlite:/absolute.db")
    if name.startswith("///") and len(path.parts) > 1:
        path = _relative_or_absolute(path, folder)
    return (folder / path.expanduser()).absolute()


def from_folder(url: str, folder: Path) -> str:
    """A target's URL, with a relative SQLite path made to start from the folder."""
    with suppress(ValueError, RuntimeError, OSError):  # connecting says what is wrong with the URL
        expanded = expand(url)
        if kind_of(expanded) == "sqlite":
            return f"sqlite:{sqlite_file(expanded, folder)}"
    return url


def _relative_or_absolute(relative: Path, folder: Path) -> Path:
    """A folder that turns up in the working folder must not move the store, which would hide its letters."""
    top, absolute = Path(relative.parts[0]), "/" / relative
    if not ("/" / top).is_dir():
        return relative
    here = (folder / relative).absolute()
    if not (folder / top).is_dir() or here == absolute:
        return absolute
    if here.exists() != absolute.exists():
        return relative if here.exists() else absolute
    raise ValueError(f"sqlite:///{relative} could mean two files: write sqlite:{relative} or sqlite:{absolute}")


def redact(url: str) -> str:
    """The URL with no password in it; a `${VARIABLE}` in a password's place stays."""
    address, mark, secret = url.partition(SECRET)
    for pattern in (*_PASSWORDS, _WEBHOOK_TOKEN) if mark else _PASSWORDS:
        address = pattern.sub(lambda match: match[0] if _VARIABLE.fullmatch(match[2]) else match[1] + HIDDEN, address)
    return address + mark + (HIDDEN if _VARIABLE.sub("", secret).strip() else secret)


def describe(error: BaseException, url: str) -> str:
    """A driver's error on one line. Drivers quote a URL that they cannot read, password and all."""
    text = str(error) or repr(error)
    patterns = (*_PASSWORDS, _WEBHOOK_TOKEN) if SECRET in url else _PASSWORDS
    for password in (match[2] for pattern in patterns for match in pattern.finditer(url)):
        for secret in filter(None, (password, unquote(password))):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
    return " ".join(text.split())
