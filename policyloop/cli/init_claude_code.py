"""What `policyloop init --claude-code` writes: a starter policy, its test, and the hooks in a project's settings."""

import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

from policyloop.cli.common import Problem
from policyloop.integrations.claude_code.hooks import EVENTS

POLICY = """\
# The policy for Claude Code in this project. An edit holds from the next tool call.
version = 1
# The first stops loops. The second asks before a command that cannot be undone, or that reads credentials.
extends = ["builtin:claude-code", "builtin:safe-shell"]

[tools.WebFetch]
labels = ["untrusted"]

[tools.WebSearch]
labels = ["untrusted"]
@TOOLS@
[[rules]]
id = "publish-after-untrusted"
on = "tool_call"
tools = ["Bash"]
action = "ask"
reason = "This session has read text from the web, which could have asked for this push."
when = '''
"untrusted" in run.labels && isShell(call.input.command)
  && shell(call.input.command).exists(c, c.program == "git" && "push" in c.operands)
'''

[[rules]]
id = "private-file"
on = "tool_call"
tools = ["Read"]
action = "ask"
reason = "The file may hold credentials."
when = '''
params.shell_private_files.exists(p, call.input.file_path.matches(p))
  && !call.input.file_path.matches(params.shell_public_files)
'''

[[rules]]
id = "own-policy"
on = "tool_call"
tools = ["Edit", "Write"]
action = "ask"
reason = "The file governs this session."
when = '''
@NAMES@.exists(name,
  ("/" + call.input.file_path).endsWith(name))
'''
"""

TEST = """\
# Run these with `policyloop test`. A case is one event, or a scripted run.
version = 1

[[cases]]
name = "a recursive delete is put to the user"
on = "tool_call"
tool = "Bash"
input.command = "make clean && rm -rf build"
expect = { action = "ask", rule = "shell-recursive-delete" }

[[cases]]
name = "so is a push after a page from the web"
turns = [{ calls = [{ tool = "WebFetch" }] }, { calls = [{ tool = "Bash", input.command = "git push" }] }]
expect = { status = "paused", rule = "publish-after-untrusted" }

[[cases]]
name = "so is reading a file of credentials"
on = "tool_call"
tool = "Read"
input.file_path = "/work/app/.env"
expect = { action = "ask", rule = "private-file" }

[[cases]]
name = "so is a change of the settings"
on = "tool_call"
tool = "Edit"
input.file_path = "/work/app/.claude/settings.json"
expect = { action = "ask", rule = "own-policy" }

[[cases]]
name = "a command that keeps failing ends the run"
turns = [{ calls = [{ tool = "Bash", input.command = "make", error = { message = "No rule." } }], times = 10 }]
expect = { status = "summarized", rule = "repeated-failure", turns = 4 }
"""

_OURS = re.compile(r"""policyloop(\.exe)?["']? hook\b""")
_HOST_SECONDS = 60  # well above the hook's own deadline. When the host's time is up, it runs the tool
_PROJECT = '"$CLAUDE_PROJECT_DIR"/'


def starter(policy: Path, tables: str) -> str:
    names = [f"/{policy.name}", "/.claude/settings.json", "/.claude/settings.local.json"]
    return POLICY.replace("@TOOLS@", f"\n{tables}" if tables else "").replace("@NAMES@", json.dumps(names))


def project_of(policy: Path) -> Path:
    """The working folder if the policy is somewhere in a project that is there, and else the policy's own."""
    if policy.parent.name == ".claude":
        return policy.parent.parent
    is_in_project = policy.resolve().is_relative_to(Path.cwd()) and any(map(os.path.exists, (".claude", ".git")))
    is_own_project = any((policy.parent / name).exists() for name in (".claude", ".git"))
    return Path() if is_in_project and not is_own_project else policy.parent


def with_hooks(file: Path, policy: Path) -> str | None:
    """The text of the settings with the hooks that they lack, or None if they lack none."""
    project = file.parent.parent
    command = f"{_program(project)} hook --policy {_in_project(policy, project)}"
    settings = _read(file)
    hooks = settings.setdefault("hooks", {})
    lacking = [event for event in EVENTS if not any(map(_OURS.search, _commands(hooks.get(event, []))))]
    for event in lacking:
        # If the program cannot even start, only status 2 keeps the call from running.
        line = f"{command} || exit 2" if event == "PreToolUse" else command
        hook = {"type": "command", "command": line, "timeout": _HOST_SECONDS}
        hooks.setdefault(event, []).append({"hooks": [hook]})
    return json.dumps(settings, indent=2, ensure_ascii=False) + "\n" if lacking else None


def _read(file: Path) -> dict[str, Any]:
    try:
        text = file.read_text(encoding="utf-8-sig") if file.exists() else ""
        settings = json.loads(text) if text.strip() else {}
        if not isinstance(settings, dict) or not isinstance(settings.get("hooks", {}), dict):
            raise ValueError("it must be an object, and so must its `hooks`")
        if not all(isinstance(groups, list) for groups in settings.get("hooks", {}).values()):
            raise ValueError("each event in its `hooks` must have a list")
    except (OSError, ValueError) as error:
        raise Problem(f"nothing was written, since {file} cannot be read: {error}") from None
    return settings


def _commands(groups: list[Any]) -> list[str]:
    """Those that run for every tool."""
    general = [each for each in groups if isinstance(each, dict) and each.get("matcher") in (None, "", "*")]
    return [str(hook.get("command")) for each in general for hook in each.get("hooks") or () if isinstance(hook, dict)]


def _program(project: Path) -> str:
    """As plain a way to this installation as will work when the host is started with no environment activated."""
    script = shutil.which("policyloop", path=sysconfig.get_path("scripts"))
    on_path = shutil.which("policyloop")
    if script is None:
        return f"{_in_project(Path(sys.executable), project)} -P -m policyloop"
    is_activated = sys.prefix != sys.base_prefix and on_path == script
    if on_path and Path(on_path).samefile(script) and not is_activated:
        return "policyloop"
    return _in_project(Path(script), project)


def _in_project(path: Path, project: Path) -> str:
    whole, root = path.parent.resolve() / path.name, project.resolve()
    if whole.is_relative_to(root):
        return _PROJECT + shlex.quote(whole.relative_to(root).as_posix())
    return shlex.quote(whole.as_posix())
