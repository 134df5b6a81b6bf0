"""A letter is a view of a chat's state. This makes the one from the other."""

from typing import Any

from msgspec.structs import replace

from policyloop.core.apply import apply, apply_change
from policyloop.core.changes import Extend
from policyloop.core.decision import ENDINGS, Decision
from policyloop.core.events import Interrupted, Settled
from policyloop.core.memory import Memory, Past
from policyloop.core.runs import interruption
from policyloop.core.serialiser import restore_copies, state_from_json, to_json, without_copies
from policyloop.core.state import State
from policyloop.core.transcript import call_ids
from policyloop.store import version_1
from policyloop.store.letter import PROCESS_DIED, VERSION, Letter

DIED = "The process died in mid-run."
_READABLE = ("turn", "tool_calls", "total_tokens", "seconds", "depth")  # always present, though they may be 0


def letter_of(state: State, created_at: float) -> Letter:
    """The letter of a run that has ended. Its `store` is for whoever stores it to fill in."""
    run, ending, decisions = state.run, state.run.ending, state.decisions
    assert ending is not None
    last_error = next((decision for decision in reversed(decisions) if decision.error), ending)
    questions = state.questions if ending.action == "ask" else []
    content = state.reply.content if state.reply else []
    return {
        "version": VERSION,
        "id": state.letter_id,
        "first_id": run.first_letter_id,
        "created_at": created_at,
        "store": None,
        "chat": state.name or None,
        "run_id": run.id,
        "status": ENDINGS[ending.action],
        "rule": ending.rule,
        "reason": ending.reason,
        "tool": _tool_at_fault(state, ending, last_error),
        "diagnostic": last_error.error,
        "target": state.target,
        "unknown_write": has_unknown_write(state),
        "policy": dict(run.policy),
        "context": run.context,
        "messages": list(state.messages),
        "system": state.system,
        "tools": state.tools,
        "request": state.request,
        "decisions": [dict(vars(decision)) for decision in decisions],
        "first_message": run.first_message,
        "pending": {"content": content, "calls": to_json(questions)} if questions else None,
        "run": _the_rest(state),
    }


def has_unknown_write(state: State) -> bool:
    """Whether a write may have taken effect, were the run to end now."""
    if any(not past.is_twin for past in state.memory.unknown_writes):
        return True
    return any(call.is_unknown for call in state.calls.values())


def _tool_at_fault(state: State, ending: Decision, last_error: Decision) -> str:
    history = state.memory.history[state.run.first_call :]
    if ending.tool:
        return ending.tool
    if state.run.interrupted_tool:
        return state.run.interrupted_tool
    if last_error.tool and last_error.turn == ending.turn:
        return last_error.tool
    if history and "." not in ending.rule:
        return history[-1].tool
    return state.memory.unknown_writes[-1].tool if state.memory.to_check else ""


def _the_rest(state: State) -> dict[str, Any]:
    """All of the state that the letter's other fields do not hold, and that does not follow from its messages."""
    slim = without_copies(state)
    run: dict[str, Any] = to_json(replace(slim.run, context={}, policy={}, decisions=[], ledger=[]))
    run["ledger"] = [list(charge) for charge in slim.run.ledger]
    run["last_charge"] = slim.run.last_charge and list(slim.run.last_charge)
    chat = State(
        chat_id=slim.chat_id,
        at=slim.at,
        prompts=slim.prompts,
        inherited_words=slim.inherited_words,
        mends=slim.mends,
        effects=slim.effects,
        keyed_tools=slim.keyed_tools,
        memory=slim.memory,
        reply=slim.reply,
        calls={call_id: replace(call, decisions=[]) for call_id, call in slim.calls.items()},
    )
    run["chat"] = to_json(chat)
    run["chat"].pop("run", None)
    return {name: getattr(state.run, name) for name in _READABLE} | run


def state_of(letter: Letter) -> State:
    """The state that a letter of any version shows. Raises ValueError if its `run` is damaged."""
    try:
        rest = version_1.migrated(letter) if letter["version"] == 1 else letter["run"]
        if "id" not in rest or "ending" not in rest:
            raise KeyError("id" if "id" not in rest else "ending")
        state = state_from_json({**rest["chat"], "run": {**rest, "decisions": letter["decisions"]}})
    except (LookupError, TypeError, ValueError) as error:
        why = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"the letter's 'run' is damaged or was cut, so the run cannot go on: {why}") from None
    first_message, mends, prompts = state.run.first_message, state.mends, state.prompts
    apply_change(state, Extend(0, letter["messages"]))
    state.mends = mends
    if letter["version"] > 1:
        state.prompts = prompts
    state.request = letter["request"]
    state.system = letter["system"]
    state.tools = letter["tools"]
    state.run.first_message = first_message
    state.run.context = letter["context"]
    state.run.policy = letter["policy"]
    state.run.letter_id = letter["id"]
    if state.reply and letter["pending"]:
        state.reply.content = letter["pending"]["content"]
    restore_copies(state)
    return state


def before_run(state: State) -> State:
    """The memory and the messages that the chat's current run began with."""
    run = state.run
    settled = {(event.run_id, event.write_id) for event in run.trace if isinstance(event, Settled)}
    history = state.memory.history[: run.first_call]
    memory = Memory.of([_in_doubt(past) if (past.run_id, past.id) in settled else past for past in history])
    memory.to_check = []
    before = State(chat_id=state.chat_id, name=state.name, inherited_words=list(state.inherited_words), memory=memory)
    apply_change(before, Extend(0, state.messages[: run.first_message]))
    before.prompts = [index for index in state.prompts if index < run.first_message]
    since_prompt = call_ids(before.messages[max(before.prompts, default=0) :])
    if not any(past.id in since_prompt for past in memory.last_writes):
        memory.last_writes = []  # a retry does not clear them itself
    return before


def _in_doubt(past: Past) -> Past:
    return replace(past, ok=False, outcome_unknown=True, content=None)


def end_as_dead(state: State) -> tuple[Interrupted, list[Any]]:
    """End the run of a process that has died. Returns the journal's entry for that."""
    event = Interrupted(state.at, PROCESS_DIED, DIED)
    changes = interruption(state, event)
    apply(state, event, changes)
    return event, changes
