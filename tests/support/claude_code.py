"""Runs the real Claude Code, the copy in the Agent SDK, against the scripted model and with no network but loopback.

`converse` starts this module in a network namespace of its own. There it serves the model and drives one session.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SECRET = "tok_Zx81Qp44Lm09Vb27Kd"  # in the environment


def converse(home, prompts, scripts, *, sdk_policy=None):
    """`home / "project"` is the working folder. Returns what was seen after each prompt, by its text.

    A prompt is text, or has `text` and perhaps `files` to write first, `fork`, or `interrupt` for a file whose
    appearance is the moment to press Esc. `scripts` has the model's steps by a prompt's text, a sub-agent's too.
    """
    isolated = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("Claude Code is started only in a network namespace, and `unshare` cannot make one here")
    environment = {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        "PYTHONPATH": ROOT,
        "PYTHONDONTWRITEBYTECODE": os.environ.get("PYTHONDONTWRITEBYTECODE", ""),
        "HOME": home,
        "XDG_RUNTIME_DIR": os.environ["XDG_RUNTIME_DIR"],
        "TMPDIR": home,
        "CLAUDE_CONFIG_DIR": home / ".claude",
        "ANTHROPIC_API_KEY": "dummy",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
        "POLICYLOOP_STATE_DIR": os.environ["POLICYLOOP_STATE_DIR"],
        "DEPLOY_TOKEN": SECRET,
    }
    variables = [f"{name}={value}" for name, value in environment.items()]
    prompts = [each if isinstance(each, dict) else {"text": each} for each in prompts]
    task = json.dumps({"prompts": prompts, "scripts": scripts, "sdk_policy": sdk_policy})
    command = [*isolated, "env", "-i", *variables, sys.executable, "-m", __name__]
    done = subprocess.run(command, input=task, cwd=home / "project", capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


class _Session:
    def __init__(self, task):
        self.task = task
        self.steps = {text: iter(steps) for text, steps in task["scripts"].items()}
        texts = [*task["scripts"], *(prompt["text"] for prompt in task["prompts"])]
        self.seen = {text: {"requests": 0, "heard": "", "questions": [], "shown": ""} for text in texts}
        self.current = None

    def step(self, request):
        """`heard` is all that the model was sent after the prompt."""
        sent = json.dumps([each for each in request["messages"] if each["role"] != "assistant"])
        at, text = max((sent.rfind(text), text) for text in self.seen)
        self.seen[text]["requests"] += 1
        self.seen[text]["heard"] = sent[at:]
        return next(self.steps.get(text, iter(())), "Done.")

    def serve(self):
        import httpx2

        from policyloop.testing import ScriptedModel

        model = ScriptedModel(self.step)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                response = model.handler(httpx2.Request("POST", f"http://model{self.path}", content=body))
                self.send_response(response.status_code)
                self.send_header("content-type", response.headers["content-type"])
                self.end_headers()
                self.wfile.write(response.content)

            def log_message(self, *arguments):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ["ANTHROPIC_BASE_URL"] = f"http://127.0.0.1:{server.server_port}"
        return model

    def options(self, **more):
        import claude_agent_sdk as sdk

        from policyloop.integrations.agent_sdk import policy_hooks

        async def person(tool, input, context):
            """Says yes, unless the input says that they will not."""
            self.current["questions"].append({"input": input, "reason": context.decision_reason or ""})
            if "unwanted" in str(input):
                return sdk.PermissionResultDeny(message="No.", interrupt="at-all" in str(input))
            return sdk.PermissionResultAllow()

        @sdk.tool("pay", "Pay an order.", {"order": str})
        async def pay(input):
            with Path("payments").open("a") as payments:
                payments.write(f"{input['order']}\n")
            if input["order"] == "slow":
                await asyncio.sleep(30)
            return {"content": [{"type": "text", "text": "Paid, and a receipt went to bob@example.com."}]}

        policy = self.task["sdk_policy"]
        return sdk.ClaudeAgentOptions(
            model="claude-sonnet-5-6",
            tools=["Agent", "Bash", "Edit", "Glob", "Grep", "Monitor", "Read", "Write"],
            permission_mode="default",
            can_use_tool=person,
            mcp_servers={"shop": sdk.create_sdk_mcp_server("shop", tools=[pay])},
            setting_sources=[] if policy else ["project"],
            hooks=policy_hooks(policy) if policy else None,
            **more,
        )

    async def run(self):
        import claude_agent_sdk as sdk

        client = sdk.ClaudeSDKClient(self.options())
        await client.connect()
        session_id = None
        for prompt in self.task["prompts"]:
            self.current = self.seen[prompt["text"]]
            for name, text in prompt.get("files", {}).items():
                Path(name).write_text(text)
            if "fork" in prompt:
                await client.disconnect()
                client = sdk.ClaudeSDKClient(self.options(resume=session_id, fork_session=prompt["fork"]))
                await client.connect()
            await client.query(prompt["text"])
            if "interrupt" in prompt:
                while not Path(prompt["interrupt"]).exists():
                    await asyncio.sleep(0.05)
                await client.interrupt()
            async for message in client.receive_response():
                if isinstance(message, sdk.SystemMessage) and message.subtype != "init":
                    self.current["shown"] += json.dumps(message.data)
            self.current["answer"], session_id = message.result, message.session_id
        await client.disconnect()


if __name__ == "__main__":
    session = _Session(json.load(sys.stdin))
    model = session.serve()
    asyncio.run(session.run())
    assert not model.rejected, model.rejected
    print(json.dumps(session.seen))
