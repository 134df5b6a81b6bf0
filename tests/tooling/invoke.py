"""Runs a command in this process, on files in the working folder."""

import json
from pathlib import Path

from click.testing import CliRunner

from policyloop.cli import main

ROOT = Path(__file__).parents[2]
SUPPORT = str(ROOT / "policies" / "support.toml")

# The ways in which people save a file, none of which moves a line.
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"{text}\n \n\n".encode(),
}


def policyloop(*arguments, input=None):
    return CliRunner().invoke(main, arguments, input=input, catch_exceptions=False)


def as_json(*arguments):
    return json.loads(policyloop(*arguments, "--output-format", "json").stdout)


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return name
