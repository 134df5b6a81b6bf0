"""Turns each of the host's events into a step of its session's chat, and the ruling into an answer.

No answer says `allow`, so a call that the policy lets go still meets the user's own permissions.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from policyloop.checks.content import Json, sendable, text_of
from policyloop.checks.fingerprint import digest
from policyloop.engine import Engine
from policyloop.integrations.claude_code import endings, failures, responses
from policyloop.integrations.claude_code.unhonoured import unhonoured
from policyloop.loop.events import Listener
from policyloop.loop.hooks import HookSession, Place, Ruling, Use
from policyloop.loop.outcome import Outcome
from policyloop.loop.runner import Host
from policyloop.policy import PolicyError
from policyloop.policy.claude_code import built_in_effects, is_relayed
from policyloop.session import WITHHELD
from policyloop.store import ChatBusy, StoreError, chats
from policyloop.terminal import printable

EVENTS = (
    "UserPromptSubmit",
    "PreToolUse",
    "PostToolUse",
    "PostToolUseFailure",
    "PostToolBatch",
    "Stop",
    "SubagentStop",
    "SessionEnd",
)
KEPT_SECONDS = 30 * 86400  # as long as the host keeps a transcript

_LOADED_SESSIONS = 32
_ERASED_AT_ONCE = 20


class BadEvent(ValueError):
    pass


def guarded(event: Json, judge: Callable[[], Json]) -> Json:
    try:
        return judge()
    except PolicyError as error:
        problem = f"the policy cannot be used. Mend it in an editor, and check it with `policyloop lint`.\n{error}"
    except (StoreError, ChatBusy) as error:
        problem = f"{error}. Mend the store, or name another with POLICYLOOP_STORE."
    except BadEvent as error:
        problem = f"the event {error}. See whether policyloop or the host needs an upgrade."
    except Exception as error:
        problem = failures.crashed(error)
    return failures.failed(event, problem)


class Hooks:
    """Any number of threads may call `answer`."""

    def __init__(
        self, engine: Engine, context: Mapping[str, Any] | None, on_event: Listener | None, prefix: str, tag: str = ""
    ) -> None:
        """A chat's name is `prefix/SESSION`, and then a digest of the `tag` if there is one."""
        self.engine = engine
        self._host = Host(context=context or {}, on_event=on_event)
        self._prefix = prefix
        self._tag = digest(tag)[:8] if tag else ""
        self._loaded: OrderedDict[str, _SessionChats] = OrderedDict()
        self._lock = threading.Lock()

    def answer(self, event: Json) -> Json:
        if event.get("hook_event_name") not in EVENTS:
            return {}
        return guarded(event, lambda: self._answer(event))

    def chats_of(self, session_id: str) -> "_SessionChats":
        with self._lock:
            name = "/".join(filter(None, (self._prefix, session_id, self._tag)))
            session_chats = self._loaded.pop(name, None) or _SessionChats(name, self._session)
            self._loaded[name] = session_chats
            if len(self._loaded) > _LOADED_SESSIONS:
                self._loaded.popitem(last=False)
            return session_chats

    def _session(self, name: str, parent: HookSession | None) -> HookSession:
        engine = self.engine
        return HookSession(engine.shared, lambda: engine.policy, name, self._host, built_in_effects(), parent)

    def _answer(self, event: Json) -> Json:
        session_chats = self.chats_of(_text(event, "session_id"))
        with session_chats.lock:
            revision = session_chats.main.state().run.policy.get("revision")
            answer = _Event(self, session_chats, event).answer()
            is_new = session_chats.main.state().run.policy.get("revision") != revision
        if is_new:
            _tell_user(answer, *unhonoured(self.engine.policy))
        if is_new and revision is None:
            self._erase_old_chats()
        return answer

    def _erase_old_chats(self) -> None:
        since = time.time() - KEPT_SECONDS
        with suppress(StoreError, ChatBusy):
            database = self.engine.store.database
            old = [name for name in chats.idle(database, since, ()) if name.startswith(f"{self._prefix}/")]
            for name in old[:_ERASED_AT_ONCE]:
                chats.delete(database, name, idle_since=since)
            if old:
                database.wipe()


class _SessionChats:
    """The chats of a session and of its sub-agents."""

    def __init__(self, name: str, make: Callable[[str, HookSession | None], HookSession]) -> None:
        self.name = name
        self.lock = threading.Lock()
        self.main = make(name, None)
        self.agents: dict[str, HookSession] = {}
        self._make = make

    def session(self, agent_id: str) -> HookSession:
        if not agent_id:
            return self.main
        if agent_id not in self.agents:
            self.agents[agent_id] = self._make(f"{self.name}/{agent_id}", self.main)
        if len(self.agents) > _LOADED_SESSIONS:
            del self.agents[next(iter(self.agents))]
        return self.agents[agent_id]


class _Event:
    def __init__(self, hooks: Hooks, session_chats: _SessionChats, event: Json) -> None:
        self._hooks = hooks
        self._chats = session_chats
        self._event = event
        self._name: str = event["hook_event_name"]
        self._agent_id = str(event.get("agent_id") or "")
        self._session = session_chats.session(self._agent_id)
        self._shown: dict[str, str] = {}

    def answer(self) -> Json:
        handlers = {
            "UserPromptSubmit": self._prompted,
            "PreToolUse": self._before_call,
            "PostToolUse": self._returned,
            "PostToolUseFailure": self._failed,
            "PostToolBatch": self._turn_ended,
            "Stop": self._answered,
            "SubagentStop": self._agent_ended,
            "SessionEnd": self._session_ended,
        }
        return handlers[self._name]()

    @cached_property
    def _place(self) -> Place:
        folders = {"cwd": sendable(str(self._event.get("cwd") or "")), "home": str(Path("~").expanduser())}
        known = {name: folder for name, folder in folders.items() if folder}
        prompt_id = str(self._event.get("prompt_id") or "")
        return Place(known, prompt_id, endings.Endings(self._transcript, self._shown).of)

    @property
    def _transcript(self) -> Path | None:
        if not self._event.get("transcript_path"):
            return None
        path = Path(self._event["transcript_path"])
        return path.parent / path.stem / "subagents" / f"agent-{self._agent_id}.jsonl" if self._agent_id else path

    def _prompted(self) -> Json:
        prompt = sendable(str(self._event.get("prompt") or ""))
        if is_relayed(prompt) or self._agent_id:
            self._session.go_on(self._place)
            return {}
        key = digest(self._place.prompt_id, prompt)[:24] if self._place.prompt_id else ""
        return self._answer(self._session.start(self._place, prompt.strip() or "(A message with no text.)", key))

    def _before_call(self) -> Json:
        self._recall()
        ruling = self._session.before_call(self._place, _use(self._event))
        fields: Json = {} if ruling.input is None else {"updatedInput": ruling.input}
        if ruling.refusal:
            fields = {"permissionDecision": "deny", "permissionDecisionReason": ruling.refusal}
        elif ruling.questions:
            reasons = dict.fromkeys(f"{each.reason} (policyloop: {each.rule})" for each in ruling.questions)
            fields |= {"permissionDecision": "ask", "permissionDecisionReason": printable("\n".join(reasons))}
        return self._answer(ruling, fields)

    def _returned(self) -> Json:
        use, response = _use(self._event), self._event.get("tool_response")
        ruling = self._session.after_call(self._place, use, sendable(responses.text_in(use.tool, response)))
        if ruling.content is None or use.tool in responses.EDITORS:
            return self._answer(ruling)
        text = text_of(ruling.content)
        replaced = responses.with_text(use.tool, response, text, keeps_media=text != WITHHELD)
        return self._answer(ruling, {"updatedToolOutput": replaced})

    def _failed(self) -> Json:
        use, text = _use(self._event), sendable(str(self._event.get("error") or "The call failed."))
        is_interrupt, is_servers = bool(self._event.get("is_interrupt")), "mcp_server" in self._event
        failure = endings.failure(use, text, is_interrupt=is_interrupt, is_servers=is_servers)
        return self._answer(self._session.after_call(self._place, use, failure))

    def _turn_ended(self) -> Json:
        shown: list[tuple[Use, str | None]] = []
        for call in self._event.get("tool_calls") or ():
            use = _use(call)
            self._shown[use.id] = sendable(responses.text_in("", call.get("tool_response")))
            shown.append((use, None if use.tool in responses.EDITORS else self._shown[use.id]))
        return self._answer(self._session.end_turn(self._place, shown))

    def _answered(self) -> Json:
        self._recall()
        ruling = self._session.finish(self._place, sendable(str(self._event.get("last_assistant_message") or "")))
        answer = self._answer(ruling)
        return {**answer, "decision": "block", "reason": ruling.refusal} if ruling.refusal else answer

    def _agent_ended(self) -> Json:
        """Its report is for the agent above it, so no `finish` rule is tried. That one has all that it must keep."""
        if not self._agent_id or not self._session.state().run.id:
            return {}
        ruling = self._session.close(self._place)
        database, name = self._hooks.engine.store.database, self._session.state().name
        del self._chats.agents[self._agent_id]
        if not chats.has_letters(database, name):
            chats.delete(database, name)
        return self._answer(Ruling(outcome=ruling.outcome))

    def _session_ended(self) -> Json:
        self._session.close(self._place)
        return {}

    def _recall(self) -> None:
        """A chat that knows of no call may be late to its conversation, or that may be a fork."""
        state = self._session.state()
        if self._agent_id or state.memory.history or state.calls:
            return
        origin_id, calls = endings.earlier(self._transcript, str(self._event.get("tool_use_id", "")))
        origin = self._hooks.chats_of(origin_id).main.state() if origin_id else None
        if origin and origin.memory.history:
            self._session.recall(self._place, [], origin)
        elif calls:
            self._session.recall(self._place, calls)

    def _answer(self, ruling: Ruling, fields: Json | None = None) -> Json:
        fields = dict(fields or {})
        if ruling.notes and self._name != "Stop":
            fields["additionalContext"] = "\n\n".join(ruling.notes)
        answer: Json = {"hookSpecificOutput": {"hookEventName": self._name, **fields}} if fields else {}
        if ruling.stop:
            why = f"policyloop stopped this run ({ruling.stop.rule}): {ruling.stop.reason}"
            answer |= {"continue": False, "stopReason": printable(why)}
        _tell_user(
            answer, *(f"in shadow, {each.action} by {each.rule}: {each.reason}" for each in ruling.shadow_decisions)
        )
        if ruling.outcome:
            _tell_user(answer, *_news(ruling.outcome, is_known=ruling.stop is not None))
        return answer


def _news(outcome: Outcome, *, is_known: bool) -> list[str]:
    news = []
    if outcome.status != "completed" and not is_known:
        news.append(f"the run was stopped ({outcome.rule}): {outcome.reason}")
    letter = outcome.dead_letter_id
    if letter and any(call.outcome_unknown for call in outcome.failed_calls):
        news.append(f"a write may have taken effect. Once you know, say so with `policyloop dlq settle {letter}`")
    elif letter:
        news.append(f"`policyloop dlq show {letter}` has the record")
    return news


def _tell_user(answer: Json, *texts: str) -> None:
    """The model does not see these."""
    lines = [answer.get("systemMessage"), *(f"policyloop: {printable(text)}" for text in texts)]
    if texts:
        answer["systemMessage"] = "\n".join(filter(None, lines))


def _use(call: Json) -> Use:
    return Use(_text(call, "tool_use_id"), _text(call, "tool_name"), call.get("tool_input", {}))


def _text(event: Json, name: str) -> str:
    value = event.get(name)
    if not isinstance(value, str) or not value:
        raise BadEvent(f"has no {name}")
    return sendable(value)
