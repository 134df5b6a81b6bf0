"""Where settings are kept besides the environment. A command can look here without importing pydantic-settings."""

import os
import re
from pathlib import Path

PREFIX = "POLICYLOOP_"
_ASSIGNED = re.compile(rf"^\s*(?:export\s+)?({PREFIX}\w+)", re.IGNORECASE | re.MULTILINE)


def env_file() -> Path | None:
    return _found("POLICYLOOP_ENV_FILE", ".env")


def secrets_dir() -> Path | None:
    return _found("POLICYLOOP_SECRETS_DIR", "/run/secrets")


def _found(variable: str, usual: str) -> Path | None:
    named = os.environ.get(variable, "").strip()
    path = Path(named or usual).expanduser()
    if os.access(path, os.R_OK):
        return path
    if named:
        raise ValueError(f"{variable} names {path}, which is missing or cannot be read")
    return None


def names_in_env_file() -> set[str]:
    """In capitals, also from lines that are malformed."""
    path = env_file()
    if path is None or not path.is_file():  # a virtual environment can be called .env too
        return set()
    return {name.upper() for name in _ASSIGNED.findall(path.read_text(encoding="utf-8-sig", errors="replace"))}


def names_of_secrets() -> set[str]:
    folder = secrets_dir()
    names = {path.name.upper() for path in folder.iterdir()} if folder and folder.is_dir() else set()
    return {name for name in names if name.startswith(PREFIX)}
