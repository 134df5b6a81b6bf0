"""Keeps a write from being made twice. Where it cannot tell whether two calls are the same, it holds the second."""

from typing import NamedTuple

from policyloop.checks.credentials import REDACTED
from policyloop.checks.fingerprint import digest
from policyloop.core.call import Call
from policyloop.core.identity import KEY_CHARS, is_repeat_of_failure, is_same
from policyloop.core.memory import Claim, Identity, Past
from policyloop.core.rules import Evaluation
from policyloop.core.trust import said_by_people
from policyloop.policy import ToolPolicy

_DOUBTED = "An identical call earlier may already have taken effect: its outcome is unknown."
_REWORDED = "An earlier call with the same identifying fields may already have taken effect: its outcome is unknown."
_HOLDS_A_MARK = (
    f"Its input holds {REDACTED}, which stands for a value that is hidden from you, and could overwrite that value."
    " Leave the mark out: change only the other parts, or tell the user."
)


class Objection(NamedTuple):
    """Why a write does not simply run."""

    action: str  # the value of `setting`: "refuse", "ask" or "warn"
    rule: str
    message: str  # for the model
    remedy: str  # the line of policy that would allow the call
    hint: str
    earlier: Past | None = None  # a success whose result the model is given


def objection(ev: Evaluation, call: Call, policy: ToolPolicy) -> Objection | None:
    if call.identity is None:
        return None
    if _writes_back_a_mark(ev, call):
        remedy = "To let the model see the value, shorten `redact` for the tool that returned it."
        return Objection("refuse", "engine.redacted_input", _HOLDS_A_MARK, remedy, "")
    unknown = _unknown(ev, call, policy) if call.effect == "write" else None
    if unknown and unknown.action != "warn":
        return unknown
    return _repeated(ev, call, policy) or _under_way(ev, call, policy) or unknown


def _under_way(ev: Evaluation, call: Call, policy: ToolPolicy) -> Objection | None:
    """Under hooks we cannot make a write wait for the one before it. A call that was put to a person is theirs."""
    is_held = policy.once or (call.effect == "write" and not call.is_likely_read and policy.on_repeat != "allow")
    if ev.run.scope != "hooks" or not is_held:
        return None
    for other in ev.state.calls.values():
        is_running = other.tool == call.tool and other.status == "running" and not other.answer
        if is_running and is_same(ev, call, other.past(ev.run.id, ev.at), policy):
            action = "refuse" if policy.once else policy.on_repeat
            return Objection(action, "engine.twin_write", "The same call is under way already.", "", "")
    return None


def _writes_back_a_mark(ev: Evaluation, call: Call) -> bool:
    """A model that reads a file and writes it back would put the mark over the value that was hidden from it."""
    if not ev.state.memory.has_redactions or call.is_likely_read or REDACTED not in str(call.input):
        return False
    return not any(REDACTED in words for words in said_by_people(ev.state))


def _unknown(ev: Evaluation, call: Call, policy: ToolPolicy) -> Objection | None:
    remedy = _line(call.tool, 'on_unknown = "warn"')
    for past in ev.state.memory.unknown_writes:
        if past.tool != call.tool or _has_lapsed(ev, past):
            continue
        if is_same(ev, call, past, policy):
            return Objection(policy.on_unknown, "engine.unknown_write", _DOUBTED, remedy, "outcome-unknown")
        if is_repeat_of_failure(ev, call, past, policy):
            return Objection(policy.on_unknown, "engine.unknown_write", _REWORDED, remedy, "outcome-unknown")

    outages = ev.run.counts.outages.get(call.tool, [])
    if len(outages) < ev.policy.writes.max_unknown_in_a_row or policy.on_unknown == "warn":
        return None
    if ev.run.scope == "calls" and ev.at >= outages[-1] + ev.policy.mcp.idle_reset:
        return None
    message = f"This tool's last {len(outages)} calls may or may not have taken effect, so it is closed for now."
    return Objection(policy.on_unknown, "engine.tool_closed", message, remedy, "tool-closed")


def _has_lapsed(ev: Evaluation, past: Past) -> bool:
    """A host that shows only its calls sends no user message, so there an unknown write lapses with time."""
    return ev.run.scope == "calls" and ev.at >= past.at + seconds_doubted(ev, past.tool, past.is_likely_read)


def seconds_doubted(ev: Evaluation, tool: str, is_likely_read: bool) -> float:
    # A server's word that a repeat is harmless is too weak for a retry, and enough to shorten a refusal.
    is_harmless = is_likely_read or ev.setup.signature(tool).claimed_effect is not None
    return ev.policy.mcp.idle_reset if is_harmless else ev.policy.mcp.remember_writes


def _repeated(ev: Evaluation, call: Call, policy: ToolPolicy) -> Objection | None:
    memory = ev.state.memory
    assert call.identity
    if policy.once and any(key in memory.done for key in (*call.identity.exact, call.identity.loose)):
        earlier = (past for past in reversed(memory.history) if past.ok and past.tool == call.tool)
        twin = next((past for past in earlier if is_same(ev, call, past, policy, reworded=True)), None)
        message = "It may succeed only once in a chat, and it has. Tell the user that it is done already."
        return Objection("refuse", "tools.once", message, _line(call.tool, "once = false"), "", twin)
    if _may_repeat(ev, call, policy) or policy.on_repeat == "allow":
        return None

    remedy = _line(call.tool, 'on_repeat = "allow"')
    for last in memory.last_writes if holds_repeats(ev, policy) else ():
        if ev.run.scope == "calls" and ev.at >= last.at + ev.policy.mcp.idle_reset:
            continue  # time takes the place of the user's next message
        if last.tool == call.tool and is_same(ev, call, last, policy):
            message = "The same call has already succeeded."
            return Objection(policy.on_repeat, "engine.repeated_write", message, remedy, "write-repeated", last)
    for twin in memory.held:
        if twin.tool == call.tool and is_same(ev, call, twin, policy, reworded=True):
            where = "in another run of this chat" if twin.is_twin else "as a person has found"
            message = f"The same call has already succeeded, {where}."
            return Objection(policy.on_repeat, "engine.repeated_write", message, remedy, "write-repeated", twin)
    return None


def _may_repeat(ev: Evaluation, call: Call, policy: ToolPolicy) -> bool:
    """Whether the call's effect makes a repeat harmless. A key of ours does not, since it changes after a success."""
    gets_new_key = call.tool in ev.state.keyed_tools and not policy.idempotency_key
    return call.is_likely_read or (call.effect == "idempotent" and not gets_new_key)


def holds_repeats(ev: Evaluation, policy: ToolPolicy) -> bool:
    if policy.on_repeat == "allow":
        return False
    # A host that shows only its calls may have changed things by other means since the last one.
    is_chosen = policy.settings["on_repeat"].place.file != ev.policy.files[0]
    return ev.run.scope != "calls" or is_chosen or ev.policy.mcp.stop_repeats


def claim_for(ev: Evaluation, call: Call, policy: ToolPolicy) -> Claim | None:
    """What to claim in the store before the write runs, if another branch of the chat could make it too."""
    if not ev.run.claims_writes or call.identity is None:
        return None
    if _may_repeat(ev, call, policy) and not policy.once:
        return None
    if policy.on_repeat == "allow" and policy.on_unknown == "warn" and not policy.once:
        return None
    # A host that shows only its calls has no branches. There a claim tells the next process what is in doubt.
    only_in_doubt = ev.run.scope == "calls" and not policy.once
    if only_in_doubt and (policy.on_unknown == "warn" or ev.setup.signature(call.tool).claimed_effect):
        return None
    # Two branches hear the model word a call in two ways, so the loose key is the one that they share.
    parts = [ev.state.chat_id, call.identity.loose or _narrowest(call.identity, policy)]
    if ev.state.is_kept_by_framework:
        # A framework may trim the history by which writes are counted. What it reruns has the same ids.
        parts += [ev.run.reply_key, call.id]
    key = digest(*parts)[:KEY_CHARS]
    return Claim(key, ev.state.memory.claims.get(key, 0), only_in_doubt)


def _narrowest(identity: Identity, policy: ToolPolicy) -> str:
    """The key that the most spellings of a call share."""
    if policy.idempotency_key:
        return identity.exact[-1]
    return identity.exact[0] if policy.fingerprint.is_custom else identity.exact[-1]


def idempotency_key_for(ev: Evaluation, call: Call, policy: ToolPolicy) -> str:
    """The same until the call succeeds, even if it is asked for again under a new id or in other words."""
    memory = ev.state.memory
    for past in memory.open_keys if call.identity else ():
        if past.tool == call.tool and is_repeat_of_failure(ev, call, past, policy):
            return past.idempotency_key
    return digest(ev.state.chat_id, call.fingerprint, memory.done.get(call.fingerprint[:KEY_CHARS], 0))[:32]


def _line(tool: str, setting: str) -> str:
    return f"To allow it, set tools.{tool}.{setting}"
