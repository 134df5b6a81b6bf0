"""Where a run lives in the graph's state, and what is read from the graph's checkpoints."""

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple, NotRequired, Self

from langchain.agents.middleware import AgentState, ToolCallRequest
from langchain.agents.middleware.types import OmitFromInput, PrivateStateAttr
from langchain_core.messages import ToolMessage
from langgraph.channels import UntrackedValue
from langgraph.constants import CONFIG_KEY_CHECKPOINTER

from policyloop.checks.content import Json
from policyloop.integrations.frameworks.marks import KEY
from policyloop.integrations.frameworks.run import FrameworkRun
from policyloop.loop.outcome import Outcome
from policyloop.loop.runtime import Runtime
from policyloop.store import Letter

STALE = "stale_answers"  # in a question: how many of the answers so far were to the call as it was before


class Slot(dict[str, Any]):
    """Holds an invocation's run. It is an empty dict to whatever serializes the graph's state."""

    run: FrameworkRun | None = None
    letter: Letter | None = None  # stored when a request failed
    offered: Sequence[Any] | None = None  # the tools of the run's last request
    allowed: Sequence[Any] = ()
    has_checkpointer = False
    has_gaps = False  # an earlier invocation left calls without results
    is_leaving = False  # a call has handed over to another graph
    asked: Mapping[str, Json] = MappingProxyType({})  # see `PausedStep`

    def hold(self, run: FrameworkRun) -> None:
        """No hook hears of a recursion limit or of a stream that is closed. But the graph then lets go of its slot."""
        self.run = run
        self.offered = None
        weakref.finalize(self, _end_unseen, run, self.has_checkpointer)


def _end_unseen(run: FrameworkRun, is_kept: bool) -> None:
    if run.runner.outcome:
        return
    try:
        # The garbage collector may have called us in the middle of anything, a transaction on the store included.
        threading.Thread(target=lambda: run.end_unseen(is_kept=is_kept), name="policyloop-end", daemon=False).start()
    except RuntimeError:  # the interpreter is exiting
        run.end_unseen(is_kept=is_kept)


class _SlotChannel(UntrackedValue[Slot]):
    """Gives all the tasks of an invocation one slot, which is never saved and lives no longer than they do."""

    def from_checkpoint(self, checkpoint: Any) -> Self:
        channel = super().from_checkpoint(checkpoint)
        channel.value = Slot()
        return channel


class PolicyState(AgentState[Any]):
    policy_slot: NotRequired[Annotated[Slot, _SlotChannel, PrivateStateAttr]]
    outcome: NotRequired[Annotated[Outcome, UntrackedValue(Outcome, guard=False), OmitFromInput]]


def checkpointer_of(config: Mapping[str, Any]) -> Any:
    """LangGraph has no other way for a node to reach it, and only it has the results of a step that was paused."""
    return config.get("configurable", {}).get(CONFIG_KEY_CHECKPOINTER)


class PausedStep(NamedTuple):
    """What an earlier invocation did in this step of the graph. None of it is in the state until the step ends."""

    results: list[ToolMessage]
    asked: dict[str, Json]  # the questions that were put to a person, by call id


async def paused_step(runtime: Runtime, request: ToolCallRequest) -> PausedStep:
    saver, task = checkpointer_of(request.runtime.config), request.runtime.execution_info
    if not saver or not task:
        return PausedStep([], {})
    place = {"checkpoint_ns": task.checkpoint_ns.rpartition("|")[0], "checkpoint_id": task.checkpoint_id}
    read = saver.aget_tuple if runtime.is_async else saver.get_tuple
    saved = await runtime.resolve(read({"configurable": {"thread_id": task.thread_id, **place}}))

    results = [item for item in _written(saved, "messages") if isinstance(item, ToolMessage)]
    asked = _questions(saved)
    # `update_state` makes a checkpoint with no questions or answers, but the person has seen those before it.
    while not asked and saved and saved.metadata.get("source") == "update" and saved.parent_config:
        saved = await runtime.resolve(read(saved.parent_config))
        asked = {call_id: {**question, STALE: 0} for call_id, question in _questions(saved).items()}
    return PausedStep(results, asked)


def _questions(saved: Any) -> dict[str, Json]:
    values = (item.value for item in _written(saved, "__interrupt__"))
    return {value[KEY]["id"]: value[KEY] for value in values if isinstance(value, dict) and KEY in value}


def _written(saved: Any, wanted: str) -> Iterator[Any]:
    if saved:
        for _, channel, value in saved.pending_writes:
            if channel == wanted:
                yield from value if isinstance(value, list | tuple) else [value]
