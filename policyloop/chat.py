"""A chat that is kept in the store, so that any process can take its next message: `engine.chat(id)`."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from policyloop.checks.content import Json
from policyloop.core.decision import PendingCall
from policyloop.core.state import State
from policyloop.loop import start
from policyloop.loop.events import Event, Finished, Listener
from policyloop.loop.outcome import Outcome, outcome_of
from policyloop.loop.output import Output, output_for
from policyloop.loop.plain import user_messages
from policyloop.loop.prices import Prices, provider_of
from policyloop.loop.resume import Grant, Resumption, resumed
from policyloop.loop.run import run
from policyloop.loop.runner import Host, Shared
from policyloop.loop.runtime import AsyncRuntime, Runtime, SyncRuntime, drive
from policyloop.policy import Policy
from policyloop.store import Letter, NoSuchLetter, chats
from policyloop.store.answers import Approval
from policyloop.store.errors import chat_busy
from policyloop.store.view import end_as_dead, letter_of


class Chat:
    """It holds nothing but its id. Making one touches no store, and each method reads the chat anew."""

    def __init__(self, shared: Shared, policy: Callable[[], Policy], chat_id: str) -> None:
        self.id = chats.check_name(chat_id)
        self._shared = shared
        self._policy = policy

    def __repr__(self) -> str:
        return f"<Chat {self.id!r}>"

    def send(self, client: Any, message: Any, *, key: str | None = None, **options: Any) -> Outcome:
        """Run the user's next message: text, content blocks, or whole messages. It takes the keywords of `run`.

        A `key` that was seen before returns that message's outcome, and runs nothing.
        """
        return drive(self._send(SyncRuntime(self._shared.clock), client, message, key, **options))

    async def asend(self, client: Any, message: Any, *, key: str | None = None, **options: Any) -> Outcome:
        """As `send`, with an async client."""
        return await self._send(AsyncRuntime(self._shared.clock), client, message, key, **options)

    async def stream(self, client: Any, message: Any, **options: Any) -> AsyncIterator[Event]:
        """As `asend`, but it yields the run's events. The last is `Finished`. Closing it early cancels the run."""
        heard: asyncio.Queue[Event | None] = asyncio.Queue()
        also: Listener = options.pop("on_event", None) or (lambda event: None)

        def hear(event: Event) -> object:
            heard.put_nowait(event)
            return also(event)

        task = asyncio.create_task(self.asend(client, message, **{"stream": True, **options}, on_event=hear))
        task.add_done_callback(lambda _: heard.put_nowait(None))
        try:
            while (event := await heard.get()) is not None:
                yield event
            task.result()
        finally:
            if not task.done():
                task.cancel()
                await AsyncRuntime(self._shared.clock).to_the_end(asyncio.wait([task]))

    def resume(self, client: Any, *, tools: Iterable[Any], **options: Any) -> Outcome:
        """Go on with the chat's paused or stopped run. It takes the keywords of `Engine.resume`."""
        return drive(self._resume(SyncRuntime(self._shared.clock), client, tools, **options))

    async def aresume(self, client: Any, *, tools: Iterable[Any], **options: Any) -> Outcome:
        """As `resume`, with an async client."""
        return await self._resume(AsyncRuntime(self._shared.clock), client, tools, **options)

    @property
    def messages(self) -> list[Json]:
        """The whole history. While a message runs, it ends with the last turn that has ended."""
        state = self._current()
        return state.messages if state else []

    @property
    def pending(self) -> list[PendingCall]:
        """The calls that wait for a person."""
        state = self._current()
        return state.questions if state else []

    @property
    def outcome(self) -> Outcome | None:
        """How the last message ended. None before the first, and while one runs."""
        loaded = self._load()
        state = _ended(loaded)
        return self._outcome(state) if state and state.run.is_over and not loaded.is_busy else None

    def outcome_of(self, key: str, *, output: Any = None) -> Outcome | None:
        """How the message with this key ended. None if the chat has had none. Raises ChatBusy while it runs."""
        loaded = self._load()
        return self._outcome_for(key, loaded, output) if loaded.state and key in loaded.state.keys else None

    def delete(self) -> None:
        """Erase the chat and its letters. An open letter with an unknown write stays, for a person to check."""
        chats.delete(self._shared.store.database, self.id)

    async def _send(
        self,
        runtime: Runtime,
        client: Any,
        message: Any,
        key: str | None,
        *,
        tools: Iterable[Any] = (),
        context: Mapping[str, Any] | None = None,
        deps: Any = None,
        on_event: Listener | None = None,
        **request: Any,
    ) -> Outcome:
        for name in request.keys() & {"messages", "previous"}:
            raise TypeError(f"a stored chat keeps its own history, so it takes no {name}=")
        if key is not None and not (isinstance(key, str) and key):
            raise TypeError(f"key must be text that names this message, not {key!r}")
        messages = user_messages(message)
        loaded = await runtime.blocking(self._load)
        if key and loaded.state and key in loaded.state.keys:
            outcome = await runtime.blocking(lambda: self._outcome_for(key, loaded, request.get("output")))
            heard = on_event(Finished(outcome)) if on_event else None
            if hasattr(heard, "__await__"):
                await runtime.resolve(heard)
            return outcome
        if loaded.is_busy:
            raise chat_busy(self.id)
        host = Host(tools, request, context, deps, on_event, provider_of(client))
        begun = start.in_chat(self._shared, self._policy(), runtime, host, self.id, loaded, messages, key or "")
        return await run(client, begun)

    async def _resume(
        self,
        runtime: Runtime,
        client: Any,
        tools: Iterable[Any],
        *,
        approvals: Mapping[str, Approval] | None = None,
        grant: Grant | None = None,
        context: Mapping[str, Any] | None = None,
        deps: Any = None,
        on_event: Listener | None = None,
        **request: Any,
    ) -> Outcome:
        loaded = await runtime.blocking(self._load)
        if loaded.is_busy:
            raise chat_busy(self.id)
        state = loaded.state
        if state is None or (loaded.died_at is None and not state.run.is_over):
            raise ValueError(f"the chat {self.id!r} has no run to resume")
        letter = await runtime.blocking(lambda: self._letter(state))
        host = Host(tools, request, context, deps, on_event, provider_of(client))
        resumption = Resumption(approvals, grant)
        return await run(client, resumed(self._shared, self._policy(), runtime, host, letter, resumption, loaded))

    def _load(self) -> chats.Loaded:
        return chats.load(self._shared.store.database, self.id)

    def _current(self) -> State | None:
        return _ended(self._load())

    def _outcome_for(self, key: str, loaded: chats.Loaded, kind: Any) -> Outcome:
        assert loaded.state
        if loaded.state.run.key != key:
            database = self._shared.store.database
            return self._outcome(next(state for state in chats.runs(database, self.id) if state.run.key == key), kind)
        if loaded.is_busy:
            raise chat_busy(self.id)
        _ended(loaded)
        return self._outcome(loaded.state, kind)

    def _outcome(self, state: State, kind: Any = None) -> Outcome:
        schema = state.run.output_schema
        output = None if schema is None else Output(schema) if kind is None else output_for(kind)
        prices = Prices(self._policy().prices, "anthropic", str(state.request.get("model", "")))
        return outcome_of(state, self._letter(state), prices, output=output)

    def _letter(self, state: State) -> Letter:
        if state.target or state.questions or not state.run.ending:
            with suppress(NoSuchLetter):
                return self._shared.store.get(state.letter_id)
        letter = letter_of(state, state.at)
        letter["store"] = self._shared.store.database.identity()
        return letter


def _ended(loaded: chats.Loaded) -> State | None:
    """The chat's state, in which a run whose process has died has been ended."""
    if loaded.state and loaded.died_at is not None:
        end_as_dead(loaded.state)
    return loaded.state
