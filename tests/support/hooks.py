"""Plays Claude Code's part: its events, in the forms and the order in which the real program sends them."""

import asyncio
import itertools
import json

from policyloop import Decision, ToolError
from policyloop.checks.content import text_of
from policyloop.integrations.agent_sdk import policy_hooks
from policyloop.integrations.claude_code.hooks import Hooks
from policyloop.loop.events import Finished
from policyloop.testing.steps import as_reply


def command_hook(engine, context=None, on_event=None):
    """Each event is judged as by a new process."""
    return lambda event: Hooks(engine, context, on_event, "claude-code").answer(event)


def agent_sdk(engine, context=None, on_event=None):
    return through_callbacks(policy_hooks(engine, context=context, on_event=on_event))


def through_callbacks(hooks):
    return lambda event: asyncio.run(hooks[event["hook_event_name"]][0].hooks[0](event, None, {}))


def specific(answer, name, default=None):
    return answer.get("hookSpecificOutput", {}).get(name, default)


def verdict(answer):
    return specific(answer, "permissionDecision", "go")


def bash(stdout):
    return {"stdout": stdout, "stderr": "", "interrupted": False, "isImage": False}


class Terminal:
    """One agent of a session. `answers` has every answer, and `use` is the latest call."""

    _ids = itertools.count(1)

    def __init__(self, hook, **fields):
        self.hook, self.answers, self.turn, self.use = hook, [], [], None
        self.fields = {"session_id": "session", "cwd": "/work/app", "transcript_path": "/absent.jsonl", **fields}

    def agent(self, agent_id):
        return Terminal(self.hook, **self.fields, agent_id=agent_id)

    def send(self, name, **fields):
        answer = self.hook(json.loads(json.dumps({"hook_event_name": name, **self.fields, **fields})))
        assert verdict(answer) in ("go", "ask", "deny")
        self.answers.append(answer)
        return answer

    def prompt(self, text="Go on."):
        self.fields["prompt_id"], self.turn = f"prompt_{next(self._ids)}", []
        return self.send("UserPromptSubmit", prompt=text)

    def unseen(self, tool, response, /, **input):
        """A call that shows only at the end of its turn, unless its hooks are sent."""
        self.use = {"tool_name": tool, "tool_input": input, "tool_use_id": f"toolu_{next(self._ids)}"}
        self.turn.append({**self.use, "tool_response": response})

    def before(self, tool, /, **input):
        self.unseen(tool, "No.", **input)
        return self.send("PreToolUse", **self.use)

    def after(self, response, use=None):
        answer = self.send("PostToolUse", **(use or self.use), tool_response=response)
        self._shows(use, specific(answer, "updatedToolOutput", response))
        return answer

    def failed(self, error, use=None, **fields):
        self._shows(use, error)
        return self.send("PostToolUseFailure", **(use or self.use), error=error, **fields)

    def batch(self):
        calls, self.turn = self.turn, []
        return self.send("PostToolBatch", tool_calls=calls)

    def stop(self, answer="Done."):
        return self.send("Stop", last_assistant_message=answer, stop_hook_active=False)

    def call(self, tool, response="Fine.", error=None, /, **input):
        """A turn of one call, which the user approves if asked. Returns the verdict."""
        answer = self.before(tool, **input)
        if verdict(answer) != "deny":
            self.failed(error) if error else self.after(bash(response) if tool == "Bash" else response)
        if not self.is_stopped:
            self.batch()
        return verdict(answer)

    @property
    def is_stopped(self):
        return self.answers[-1].get("continue") is False

    def _shows(self, use, response):
        for call in self.turn:
            if call["tool_use_id"] == (use or self.use)["tool_use_id"]:
                call["tool_response"] = response if isinstance(response, str | list) else json.dumps(response)


def through_hooks(surface, engine, turns, tools, context):
    """Returns the decisions, the outcome, and all that the model was given."""
    events, heard = [], []
    terminal = Terminal(surface(engine, context, events.append))
    functions = {tool.__name__: tool for tool in tools}
    terminal.prompt("Do the task.")
    for step in [*turns, "Done."]:
        blocks = as_reply(step).blocks
        uses = [block for block in blocks if block["type"] == "tool_use"]
        for use in uses:
            heard.append(_run(terminal, functions.get(use["name"]), use))
        if any(answer.get("continue") is False for answer in terminal.answers):
            break
        answer = terminal.batch() if uses else terminal.stop(text_of(blocks))
        heard.append(answer.get("reason", ""))
        if terminal.is_stopped or not (uses or answer.get("decision")):
            break
        if "no more tools can be called" in str(answer):
            terminal.stop("Here is a summary.")
            break
    heard += [specific(answer, "additionalContext", "") for answer in terminal.answers]
    decisions = [f"{each.action} {each.rule}" for each in events if isinstance(each, Decision)]
    [outcome] = [each.outcome for each in events if isinstance(each, Finished)]
    return decisions, outcome, "\n".join(heard)


def _run(terminal, function, use):
    """The tools are an MCP server's, under their bare names."""
    if function is None:
        terminal.unseen(use["name"], "<tool_use_error>Error: No such tool available</tool_use_error>", **use["input"])
        return ""
    answer = terminal.before(use["name"], **use["input"])
    if verdict(answer) == "deny":
        return specific(answer, "permissionDecisionReason")
    try:
        response = [{"type": "text", "text": function(**specific(answer, "updatedInput", use["input"]))}]
    except Exception as error:
        text = error.message if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
        terminal.failed(text, mcp_server={"name": "shop"})
        return text
    return text_of(specific(terminal.after(response), "updatedToolOutput", response))
