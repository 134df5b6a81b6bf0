"""The app, the worker's command and the submitting script of docs/deploying.md work together as they are written."""

import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.manual import ROOT, blocks, first_policy

PAGE = ROOT / "docs" / "deploying.md"

# The page shows a real client. Here it is a scripted one, which asks for a refund that needs approval.
PRELUDE = """
import anthropic
from policyloop.testing import ScriptedModel, call
client = ScriptedModel([call("refund", {"order": "A-7", "dollars": 900}), "It is refunded."]).async_client()
anthropic.AsyncAnthropic = lambda: client
"""


def test_a_message_is_submitted_approved_and_answered(workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("POLICYLOOP_POLICY", "policy.toml")
    Path("policy.toml").write_text(first_policy(ROOT / "README.md"), encoding="utf-8")
    Path("app.py").write_text(PRELUDE + blocks(PAGE, "python app")[0], encoding="utf-8")
    Path("submit.py").write_text(blocks(PAGE, "python submit")[0] + "print(app.engine.chat('ticket-81').messages)")
    [command] = [line for block in blocks(PAGE, "sh") for line in block.splitlines() if "policyloop worker" in line]
    workers.start(*shlex.split(command, comments=True)[2:])
    done = subprocess.run([sys.executable, "submit.py"], capture_output=True, text=True, timeout=180)
    assert done.stdout.startswith("completed It is refunded.\n"), done.stderr
    assert "'Refunded.'" in done.stdout
