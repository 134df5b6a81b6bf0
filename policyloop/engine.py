"""The public entry point: a policy, and the runs made under it."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

from policyloop.chat import Chat
from policyloop.loop import start
from policyloop.loop.clock import Clock, SystemClock
from policyloop.loop.events import Listener
from policyloop.loop.guard import AsyncGuard, Guard
from policyloop.loop.outcome import Outcome
from policyloop.loop.prices import provider_of
from policyloop.loop.reporter import Tracer
from policyloop.loop.resume import Grant, Resumption, resumed
from policyloop.loop.run import run
from policyloop.loop.runner import Host, Runner, Shared
from policyloop.loop.runtime import AsyncRuntime, Runtime, SyncRuntime, drive
from policyloop.loop.start import Saved, Start
from policyloop.loop.stepwise import StoredSession
from policyloop.loop.tools import declared_tools
from policyloop.loop.workers import WORKERS
from policyloop.policy import Policy, PolicyError, Watcher, load, loads
from policyloop.policy.layers import Baseline, baselines
from policyloop.policy.loader import over_baseline
from policyloop.store import Store, chats, check, check_target
from policyloop.store.answers import Approval, record_answer, record_finding

Telemetry = Callable[[Runner], Tracer]

SHUTDOWN_SECONDS = 5.0  # how long `close` waits for cancelled runs to be stored


class Engine:
    """One engine serves any number of threads and tasks. Each run keeps the policy revision that it began with."""

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        store: str | os.PathLike[str] | None = None,
        baseline: Baseline = None,
        shadow: Policy | str | os.PathLike[str] | None = None,
        clock: Clock | None = None,
        telemetry: Telemetry | None = None,
    ) -> None:
        """`store` is a file, or a `sqlite:` or `postgresql:` URL. That, or else `POLICYLOOP_STORE`, is checked now.

        `baseline`, a file or a tuple of files, and the file that `POLICYLOOP_BASELINE` names, are put under the
        policy and locked.
        `shadow` is a second policy, or its file. It changes nothing: where it differs, that is a shadow decision.
        """
        if not isinstance(policy, Policy | None):
            raise TypeError("Engine takes a loaded Policy: use Engine.from_file(path) or Engine.from_toml(text)")
        self.store = Store(store)
        self.shared = Shared(self.store, clock or SystemClock(), telemetry=telemetry)
        self._policy = over_baseline(policy, baseline) if policy else load("builtin:default", baseline=baseline)
        self._watcher: Watcher | None = None
        self._shadow_watcher: Watcher | None = None
        if isinstance(shadow, Policy):
            self.shared.shadow = over_baseline(shadow, baseline)
        elif shadow is not None:
            self.shared.shadow = load(shadow, baseline=baseline)
        if self.store.explicit:
            self.store.check()
        self._accept(self._policy)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, watch: bool = False, **options: Any) -> Self:
        """`path` may also be `builtin:NAME`. With `watch`, an edit takes effect for new runs within two seconds."""
        baseline, shadow = options.get("baseline"), options.get("shadow")
        engine = cls(load(path, baseline=baseline), **options)
        if watch:
            engine._watcher = Watcher(path, engine._accept, baseline=baseline)
        if watch and not isinstance(shadow, Policy | None):
            engine._shadow_watcher = Watcher(shadow, partial(setattr, engine.shared, "shadow"), baseline=baseline)
        return engine

    @classmethod
    def from_toml(cls, text: str, **options: Any) -> Self:
        return cls(loads(text, baseline=options.get("baseline")), **options)

    @classmethod
    def from_settings(cls, **options: Any) -> Self:
        """By POLICYLOOP_POLICY, _WATCH, _STORE, _BASELINE and _SHADOW: in the environment, `.env` or secret files.

        A keyword takes the place of the setting of its name, but baselines add up. The others go to `Engine`.
        """
        from policyloop.settings import baselines_in_files, read_settings

        options = read_settings().model_dump() | options
        options["baseline"] = baselines(*baselines_in_files(), options["baseline"])
        policy = options.pop("policy")
        if not (policy or options["baseline"]):
            warnings.warn("POLICYLOOP_POLICY is not set, so only the default policy holds", RuntimeWarning, 2)
        return cls.from_file(policy or "builtin:default", **options)

    @property
    def policy(self) -> Policy:
        """The revision that a run would begin with now."""
        return self._watcher.policy if self._watcher else self._policy

    @property
    def reload_error(self) -> PolicyError | None:
        """Why the watched files, as they stand, were refused."""
        return self._watcher.error if self._watcher else None

    def run(
        self,
        client: Any,
        *,
        messages: Iterable[Any],
        tools: Iterable[Any] = (),
        context: Mapping[str, Any] | None = None,
        deps: Any = None,
        on_event: Listener | None = None,
        previous: Saved | None = None,
        **request: Any,
    ) -> Outcome:
        """Run a task to its end. `output` is a type for the answer. Every other keyword goes to the Messages API."""
        host = Host(tools, request, context, deps, on_event, provider_of(client))
        return drive(run(client, self._fresh(SyncRuntime(self.shared.clock), host, messages, previous)))

    async def arun(
        self,
        client: Any,
        *,
        messages: Iterable[Any],
        tools: Iterable[Any] = (),
        context: Mapping[str, Any] | None = None,
        deps: Any = None,
        on_event: Listener | None = None,
        previous: Saved | None = None,
        **request: Any,
    ) -> Outcome:
        """As `run`, with an async client."""
        host = Host(tools, request, context, deps, on_event, provider_of(client))
        return await run(client, self._fresh(AsyncRuntime(self.shared.clock), host, messages, previous))

    def resume(
        self,
        client: Any,
        state: Saved | str,
        *,
        tools: Iterable[Any],
        approvals: Mapping[str, Approval] | None = None,
        grant: Grant | None = None,
        adopt: bool = False,
        context: Mapping[str, Any] | None = None,
        deps: Any = None,
        on_event: Listener | None = None,
        **request: Any,
    ) -> Outcome:
        """Go on with a paused run or a letter, given whole or by its id. A second try raises `AlreadyResumed`.

        `grant` adds to the budget, as in `{"max_turns": 5}`. `context` and API keywords override the stored ones.
        A state of another store is refused, unless this one is to `adopt` it.
        """
        host = Host(tools, request, context, deps, on_event, provider_of(client))
        begun = drive(self._resumed(SyncRuntime(self.shared.clock), host, state, Resumption(approvals, grant, adopt)))
        return drive(run(client, begun))

    async def aresume(
        self,
        client: Any,
        state: Saved | str,
        *,
        tools: Iterable[Any],
        approvals: Mapping[str, Approval] | None = None,
        grant: Grant | None = None,
        adopt: bool = False,
        context: Mapping[str, Any] | None = None,
        deps: Any = None,
        on_event: Listener | None = None,
        **request: Any,
    ) -> Outcome:
        """As `resume`, with an async client."""
        host = Host(tools, request, context, deps, on_event, provider_of(client))
        return await run(
            client,
            await self._resumed(AsyncRuntime(self.shared.clock), host, state, Resumption(approvals, grant, adopt)),
        )

    def guard(
        self,
        *,
        tools: Iterable[Any] = (),
        messages: Iterable[Any] | None = None,
        context: Mapping[str, Any] | None = None,
        deps: Any = None,
        on_event: Listener | None = None,
        previous: Saved | None = None,
        resume: Saved | str | None = None,
        approvals: Mapping[str, Approval] | None = None,
        grant: Grant | None = None,
        adopt: bool = False,
        client: Any = None,
        **request: Any,
    ) -> Guard:
        """A run in a loop of your own, which begins with `messages` or goes on with `resume`.

        `client` is never called: it tells whose prices hold, on Bedrock or Vertex.
        """
        is_fresh = messages is not None and resume is None and not approvals and not grant
        if not is_fresh and (resume is None or messages is not None or previous is not None):
            raise TypeError("a guard takes either messages= (and previous=), or resume= (and approvals=, grant=)")
        host = Host(tools, request, context, deps, on_event, provider_of(client))

        async def begin(runtime: Runtime) -> Start:
            if resume is not None:
                return await self._resumed(runtime, host, resume, Resumption(approvals, grant, adopt))
            return self._fresh(runtime, host, messages or (), previous)

        return Guard(begin, self.shared.clock)

    def aguard(self, **options: Any) -> AsyncGuard:
        """As `guard`, and with its keywords, for `async with`."""
        return AsyncGuard(self.guard(**options))

    def answer(self, letter_id: str, approval: Approval, *, call_id: str | None = None) -> None:
        """Record a person's answer to a pause, for its next resume or redrive. Name the call if several wait."""
        record_answer(self.store, letter_id, approval, [call_id] if call_id else [], self.shared.clock.time())

    def settle(
        self, letter_id: str, *, happened: bool, result: str = "", by: str = "", call_id: str | None = None
    ) -> None:
        """Record whether a letter's unknown write took effect. The model is told when the chat next runs."""
        calls, now = [call_id] if call_id else [], self.shared.clock.time()
        record_finding(self.store, letter_id, calls, now, happened=happened, result=result, by=by)

    def chat(self, chat_id: str) -> Chat:
        """The chat that is kept in the store under this id. Its first message creates it."""
        return Chat(self.shared, lambda: self.policy, chat_id)

    def session(
        self,
        chat_id: str,
        *,
        tools: Iterable[Any] | None = None,
        context: Mapping[str, Any] | None = None,
        on_event: Listener | None = None,
        model: str = "",
    ) -> StoredSession:
        """A stored chat, for a host that makes the requests and runs the tools itself.

        `tools` may be bare definitions. Without them, any name and input is valid. `model` tells whose prices hold.
        """
        host = Host(declared_tools(tools or ()), {"model": model} if model else {}, context, None, on_event)
        return StoredSession(self.shared, lambda: self.policy, chat_id, host, has_tools=tools is not None)

    def close(self) -> None:
        """Wait briefly for cancelled runs to be stored, stop watching, and give undelivered letters a last try."""
        cancelled = [runner for runner in self.shared.running.copy() if runner.is_cancelled]
        WORKERS.run_all([runner.store_cancelled for runner in cancelled], SHUTDOWN_SECONDS)
        for watcher in filter(None, (self._watcher, self._shadow_watcher)):
            watcher.close()
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _fresh(self, runtime: Runtime, host: Host, messages: Iterable[Any], previous: Saved | None) -> Start:
        return start.fresh(self.shared, self.policy, runtime, host, messages, previous)

    async def _resumed(self, runtime: Runtime, host: Host, state: Saved | str, resumption: Resumption) -> Start:
        letter: Any = state
        if isinstance(state, str) and not state.lstrip().startswith("{"):
            letter = await runtime.blocking(lambda: self.store.get(state))
        loaded, name = None, check(letter).get("chat")
        if name and letter.get("store") == await runtime.blocking(lambda: self.store.database.identity()):
            loaded = await runtime.blocking(lambda: chats.load(self.store.database, name))
        chat = loaded if loaded and loaded.state else None
        return resumed(self.shared, self.policy, runtime, host, letter, resumption, chat)

    def _accept(self, policy: Policy) -> None:
        """A target that can never work is a mistake of set-up, and is better met now than at the first trip."""
        for name, url in policy.targets.items():
            try:
                check_target(url, pauses=name == policy.pause_target)
            except ValueError as error:
                raise PolicyError(f"dlq.{name}.url: {error}") from None
        for url in policy.targets.values() if self.store.explicit else ():
            self.store.deliver_to(url)
