"""Find the policies among files and folders."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from policyloop.cel.spelling import closest
from policyloop.policy import PolicyError
from policyloop.policy.shape import PolicyFile
from policyloop.policy.source import Source

_OTHER_FOLDERS = {"node_modules", "site-packages", "__pycache__"}
_OTHER_FILES = {"pyproject", "cargo", "ruff", "uv", "poetry", "pixi", "mise", "netlify", "fly", "pylock", "book"}
_TABLES = PolicyFile.__annotations__.keys() - {"version", "name"}


def toml_files(folder: str | Path) -> Iterator[Path]:
    """The TOML files under a folder, in order, without hidden ones or those of installed packages."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in _OTHER_FOLDERS)
        yield from (Path(parent, name) for name in sorted(files) if name[0] != "." and name.lower().endswith(".toml"))


def is_test_file(path: str | Path) -> bool:
    return str(path).lower().endswith(".test.toml")


def find_policies(paths: Iterable[str]) -> list[str]:
    """A file that is named is a policy, unless it is a test file. In a folder, other programs' TOML is passed over."""
    found: list[str] = []
    for path in paths:
        found += map(str, filter(_may_be_policy, toml_files(path))) if Path(path).is_dir() else [str(Path(path))]
    return [path for path in dict.fromkeys(found) if not is_test_file(path)]


def _may_be_policy(path: Path) -> bool:
    """In doubt it is one: a broken policy must not pass by going unseen."""
    if path.name.lower().partition(".")[0] in _OTHER_FILES or is_test_file(path):
        return False
    try:
        data = Source.read(path).data
    except PolicyError:
        return True
    if not data or isinstance(data.get("version"), int):
        return True
    ours = sum(bool(closest(key, [*_TABLES, "version", "name"], cutoff=0.8)) for key in data)
    return ours == len(data) or (ours * 2 >= len(data) and bool(_TABLES & data.keys()))
