"""A policy for the Claude Agent SDK: `ClaudeAgentOptions(hooks=policy_hooks("policy.toml"))`."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, cast

try:
    import anyio
    from claude_agent_sdk import HookMatcher
    from claude_agent_sdk.types import HookEvent
except ImportError as error:
    raise ImportError("The Agent SDK's hooks need: pip install 'policyloop[agent-sdk]'") from error

from policyloop.engine import Engine
from policyloop.integrations.claude_code import failures
from policyloop.integrations.claude_code.files import FileHooks
from policyloop.integrations.claude_code.hooks import EVENTS, Hooks
from policyloop.integrations.claude_code.unhonoured import unhonoured
from policyloop.loop.events import Listener

__all__ = ["policy_hooks"]

_MARGIN_SECONDS = 30.0  # by which the host waits longer than we do. When its own time is up, it runs the tool


def policy_hooks(
    policy: Engine | str | os.PathLike[str],
    *,
    context: Mapping[str, Any] | None = None,
    on_event: Listener | None = None,
    name: str = "agent-sdk",
    timeout: float = 10.0,
) -> dict[HookEvent, list[HookMatcher]]:
    """The hooks for any number of sessions. Each session is the stored chat `name/SESSION_ID`.

    `policy` is an engine, or a file that is read again when it changes. A mistake in it is raised now; one that is
    made later refuses every call. So does an answer that takes over `timeout` seconds. `on_event` is a plain function,
    and is called on a worker thread.
    """
    hooks: Hooks | FileHooks
    if isinstance(policy, Engine):
        hooks, engine = Hooks(policy, context, on_event, name), policy
    else:
        hooks = FileHooks(os.fspath(policy), context=context, on_event=on_event, prefix=name)
        engine = hooks.current().engine
    engine.policy.check_context(context)
    for text in unhonoured(engine.policy):
        warnings.warn(f"policyloop: {text}", UserWarning, stacklevel=2)
    # Our own, so that the program's other threads cannot make us late.
    threads = anyio.CapacityLimiter(32)

    async def hook(event: Any, tool_use_id: str | None, _: Any) -> Any:
        try:
            with anyio.move_on_after(timeout):
                return await anyio.to_thread.run_sync(hooks.answer, event, abandon_on_cancel=True, limiter=threads)
            return failures.failed(event, failures.too_slow(timeout))
        except Exception as error:
            return failures.failed(event, failures.crashed(error))

    return {cast(HookEvent, each): [HookMatcher(hooks=[hook], timeout=timeout + _MARGIN_SECONDS)] for each in EVENTS}
