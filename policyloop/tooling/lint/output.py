"""Findings as people, programs, GitHub and code scanners read them."""

import json
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import quote

from policyloop.policy import Finding


def _json(findings: list[Finding]) -> str:
    names = ("name", "severity", "file", "line", "column", "end_column", "key", "message", "help")
    return json.dumps([{name: getattr(finding, name) for name in names} for finding in findings], indent=2)


def _github(finding: Finding) -> str:
    def escape(text: str, special: str = "") -> str:
        return text.translate({ord(char): f"%{ord(char):02X}" for char in "%\r\n" + special})

    place = f"line={finding.line},col={finding.column},endLine={finding.line},endColumn={finding.end_column}"
    where = f"title=policyloop ({finding.name}),file={escape(finding.file, ':,')},{place}"
    return f"::{finding.severity} {where}::{escape(_with_help(finding))}"


def _sarif(findings: list[Finding]) -> str:
    driver = {
        "name": "policyloop",
        "version": metadata.version("policyloop"),
        "rules": [{"id": name} for name in sorted({finding.name for finding in findings})],
    }
    run = {"tool": {"driver": driver}, "columnKind": "unicodeCodePoints", "results": list(map(_result, findings))}
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def _result(finding: Finding) -> dict[str, Any]:
    path = Path(finding.file)
    uri = path.as_uri() if path.is_absolute() else quote(path.as_posix(), errors="surrogateescape")
    region = {"startLine": finding.line, "startColumn": finding.column, "endColumn": finding.end_column}
    return {
        "ruleId": finding.name,
        "level": finding.severity,
        "message": {"text": _with_help(finding)},
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}],
    }


def _with_help(finding: Finding) -> str:
    return f"{finding.summary}\nhelp: {finding.help}"


FORMATS: dict[str, Callable[[list[Finding]], str]] = {
    "full": lambda findings: "\n".join(finding.render() + "\n" for finding in findings),
    "concise": lambda findings: "\n".join(map(Finding.concise, findings)),
    "json": _json,
    "github": lambda findings: "\n".join(map(_github, findings)),
    "sarif": _sarif,
}
