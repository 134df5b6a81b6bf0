"""The public face: a policy, and the runs made under it."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from policyloop.loop import start
from policyloop.loop.events import Listener, Watch
from policyloop.loop.guard import AsyncGuard, Guard
from policyloop.loop.outcome import Outcome
from policyloop.loop.prices import provider_of
from policyloop.loop.runtime import AsyncRuntime, Clock, Runtime, SyncRuntime, SystemClock, drive
from policyloop.loop.session import Host, Session, Shared
from policyloop.loop.start import Grant, Start, State
from policyloop.policy import Policy, PolicyError, Watcher, load, loads
from policyloop.store import Store, check_target

Telemetry = Callable[[Session], Watch]


class Engine:
    """One engine serves any number of threads and tasks. Each run keeps the policy revision that it began with."""

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        store: str | os.PathLike[str] | None = None,
        clock: Clock | None = None,
        telemetry: Telemetry | None = None,
    ) -> None:
        """`store` is a file, or a `sqlite:` or `postgresql:` URL. That, or else `POLICYLOOP_STORE`, is checked now."""
        if not isinstance(policy, Policy | None):
            raise TypeError("Engine takes a loaded Policy: use Engine.from_file(path) or Engine.from_toml(text)")
        self.store = Store(store)
        self.shared = Shared(self.store, clock or SystemClock(), telemetry=telemetry)
        self._policy = policy or load("builtin:default")
        self._watcher: Watcher | None = None
        if self.store.explicit:
            self.store.check()
        self._accept(self._policy)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, watch: bool = False, **options: Any) -> Self:
        """`path` may also be `builtin:NAME`. With `watch`, an edit takes effect for new runs within two seconds."""
        engine = cls(load(path), **options)
        if watch:
            engine._watcher = Watcher(path, engine._accept)
        return engine

    @classmethod
    def from_toml(cls, text: str, **options: Any) -> Self:
        return cls(loads(text), **options)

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
        previous: State | None = None,
        **request: Any,
    ) -> Outcome:
        """Run a task to its end. Every other keyword goes to the Messages API."""
        host = Host(tools, request, context, deps, on_event, provider_of(client))
        return drive(_run(client, self._fresh(SyncRuntime(self.shared.clock), host, messages, previous)))

    async def arun(
        self,
        client: Any,
        *,
        messages: Iterable[Any],
        tools: Iterable[Any] = (),
        context: Mapping[str, Any] | None = None,
        deps: Any = None,
        on_event: Listener | None = None,
        previous: State | None = None,
        **request: Any,
    ) -> Outcome:
        """As `run`, with an async client."""
        host = Host(tools, request, context, deps, on_event, provider_of(client))
        return await _run(client, self._fresh(AsyncRuntime(self.shared.clock), host, messages, previous))

    def resume(
        self,
        client: Any,
        state: State | str,
        *,
        tools: Iterable[Any],
        approvals: Mapping[str, bool] | None = None,
        grant: Grant | None = None,
        context: Mapping[str, Any] | None = None,
        deps: Any = None,
        on_event: Listener | None = None,
        **request: Any,
    ) -> Outcome:
        """Go on with a paused run or a letter, given whole or by its id. A second try raises `AlreadyResumed`.

        `grant` adds to the budget, as in `{"max_turns": 5}`. `context` and API keywords override the stored ones.
        """
        host = Host(tools, request, context, deps, on_event, provider_of(client))
        begun = drive(self._resumed(SyncRuntime(self.shared.clock), host, state, approvals, grant))
        return drive(_run(client, begun))

    async def aresume(
        self,
        client: Any,
        state: State | str,
        *,
        tools: Iterable[Any],
        approvals: Mapping[str, bool] | None = None,
        grant: Grant | None = None,
        context: Mapping[str, Any] | None = None,
        deps: Any = None,
        on_event: Listener | None = None,
        **request: Any,
    ) -> Outcome:
        """As `resume`, with an async client."""
        host = Host(tools, request, context, deps, on_event, provider_of(client))
        return await _run(client, await self._resumed(AsyncRuntime(self.shared.clock), host, state, approvals, grant))

    def guard(
        self,
        *,
        tools: Iterable[Any] = (),
        messages: Iterable[Any] | None = None,
        context: Mapping[str, Any] | None = None,
        deps: Any = None,
        on_event: Listener | None = None,
        previous: State | None = None,
        resume: State | str | None = None,
        approvals: Mapping[str, bool] | None = None,
        grant: Grant | None = None,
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
                return await self._resumed(runtime, host, resume, approvals, grant)
            return self._fresh(runtime, host, messages or (), previous)

        return Guard(begin, self.shared.clock, host.provider)

    def aguard(self, **options: Any) -> AsyncGuard:
        """As `guard`, and with its keywords, for `async with`."""
        return AsyncGuard(self.guard(**options))

    def close(self) -> None:
        """Stop watching, and give undelivered letters a brief last try."""
        if self._watcher:
            self._watcher.close()
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _fresh(self, runtime: Runtime, host: Host, messages: Iterable[Any], previous: State | None) -> Start:
        return start.fresh(self.shared, self.policy, runtime, host, messages, previous)

    async def _resumed(
        self,
        runtime: Runtime,
        host: Host,
        state: State | str,
        approvals: Mapping[str, bool] | None,
        grant: Grant | None,
    ) -> Start:
        letter: Any = state
        if isinstance(state, str) and not state.lstrip().startswith("{"):
            letter = await runtime.blocking(lambda: self.store.get(state))
        return start.resumed(self.shared, self.policy, runtime, host, letter, approvals, grant)

    def _accept(self, policy: Policy) -> None:
        """A target that can never work is a mistake of set-up, and is better met now than at the first trip."""
        for name, url in policy.targets.items():
            try:
                check_target(url)
            except ValueError as error:
                raise PolicyError(f"dlq.{name}.url: {error}") from None
        for url in policy.targets.values() if self.store.explicit else ():
            self.store.deliver_to(url)


async def _run(client: Any, begun: Start) -> Outcome:
    from policyloop.loop.run import run  # with the SDK, which takes a second to import

    return await run(client, begun)
