"""Hooks under a policy that is read from its files. An edit holds from the next event, and a bad one refuses calls."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from policyloop.checks.content import Json
from policyloop.engine import Engine
from policyloop.integrations.claude_code.hooks import Hooks, guarded
from policyloop.loop.events import Listener
from policyloop.policy import Policy
from policyloop.policy.context import read_pairs


class FileHooks:
    def __init__(
        self,
        policy: str,
        *,
        context: Mapping[str, Any] | Sequence[str] | None = None,
        on_event: Listener | None = None,
        prefix: str = "claude-code",
        **options: Any,
    ) -> None:
        """`context` may be the command line's `KEY=VALUE` pairs. The `options` go to `Engine`."""
        self._path = policy if policy.startswith("builtin:") else os.path.abspath(policy)  # noqa: PTH100 - keeps links
        self._context = context
        self._on_event = on_event
        self._prefix = prefix
        self._options = {name: value for name, value in options.items() if value}
        self._hooks: Hooks | None = None
        self._files: list[str] = []
        self._contents: list[bytes | None] = []

    def answer(self, event: Json) -> Json:
        return guarded(event, lambda: self.current().answer(event))

    def current(self) -> Hooks:
        # Read before the policy is, so that an edit in between is seen by the next event.
        contents = list(map(_content, self._files))
        if self._hooks and contents == self._contents:
            return self._hooks
        engine = Engine.from_file(self._path, **self._options)
        policies: list[Policy] = [each for each in (engine.policy, engine.shared.shadow) if each]
        context = self._context
        if isinstance(context, Sequence):
            context = read_pairs(context, engine.policy.context)
        # Two policies may govern one session, such as the user's and the project's. Each has its own chat.
        tag = self._path if self._prefix == "claude-code" else ""
        earlier, self._hooks = self._hooks, Hooks(engine, context, self._on_event, self._prefix, tag)
        self._files = [file for each in policies for file in each.files if not file.startswith("builtin:")]
        self._contents = contents
        if earlier:
            earlier.engine.close()
        return self._hooks


def _content(file: str) -> bytes | None:
    with suppress(OSError):
        return Path(file).read_bytes()
    return None
