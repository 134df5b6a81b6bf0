"""The calls that the API runs itself. They are over by the time that we see them, so no rule can hold one back."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from policyloop.cel import CelError, Program
from policyloop.checks.content import SERVER_CALLS, Json
from policyloop.checks.tool_types import offered_name
from policyloop.core import results
from policyloop.core.call import Call
from policyloop.core.changes import Remember
from policyloop.core.events import Told
from policyloop.core.rules import STOPS, Evaluation
from policyloop.core.transcript import server_result_text
from policyloop.policy import Policy, Rule, ToolPolicy
from policyloop.policy.source import Place, dotted


class Unenforceable(NamedTuple):
    what: str
    place: Place
    is_named: bool  # by its name, and not by a glob


def unenforceable(policy: Policy, tool: str) -> Iterator[Unenforceable]:
    """What in a policy names a server tool and cannot act on it."""
    if not policy.tool(tool).allow:
        return  # it is never offered
    for rule in policy.rules:
        can_act = rule.on == "tool_result" and rule.action in ("label", *STOPS)
        if not can_act and rule.mode == "enforce" and _names(rule, tool, policy.params):
            is_named = tool in rule.tools or not rule.tools or "*" in rule.tools
            yield Unenforceable(f"the rule {rule.id} ({rule.on}, {rule.action})", rule.place.at("action"), is_named)
    for quota in policy.tool(tool).quotas:
        if quota.tools and "*" not in quota.tools:
            yield Unenforceable(f"the quota {quota.name}", quota.place.at("tools"), tool in quota.tools)
    for name, setting in policy.settings(tool).items():
        is_for_it = setting.place.key[:2] != ("tools", "*") and setting.value not in (False, ())
        if name in ("max_calls", "once", "redact", "failed_when") and is_for_it:
            yield Unenforceable(dotted(setting.place.key), setting.place, setting.place.key[1] == tool)


def why_not(what: str, tool: str) -> str:
    return (
        f"{what} cannot act on {tool}, which the API runs itself. Keep the tool from the model with allow = false,"
        " or use `labels`, or a tool_result rule that labels, trips or summarizes."
    )


def _names(rule: Rule, tool: str, params: Json) -> bool:
    """A rule for every tool is about those that we run, unless its condition picks this one by name."""
    if rule.on not in ("tool_call", "tool_error", "tool_result") or rule.place.file.startswith("builtin:"):
        return False
    if rule.tools and "*" not in rule.tools:
        return rule.applies_to(tool)
    if rule.when is None or not rule.reads("tool", "name"):
        return False
    holds = _holds_for(rule.when, tool, params)
    return holds is True or (holds is None and _holds_for(rule.when, "", params) is False)


def _holds_for(condition: Program, tool: str, params: Json) -> bool | None:
    """None if the tool's name does not settle it."""
    try:
        return bool(condition.evaluate({"tool": {"name": tool}, "params": params}))
    except CelError:
        return None


def take_in(ev: Evaluation, content: list[Json], told: list[Told]) -> None:
    """Remember each server call whose result is in a reply. The call itself may be in an earlier one."""
    for call in told:
        outcome = {"content": call.content, "is_error": call.status != "ok"}
        _remember(ev, {"id": call.id, "name": call.tool, "input": call.input}, outcome)
    for block in content:
        use = _use_of(ev, content, block["tool_use_id"]) if "tool_use_id" in block else None
        if use:
            _remember(ev, use, block)


def _use_of(ev: Evaluation, content: list[Json], call_id: str) -> Json | None:
    earlier = (message["content"] for message in reversed(ev.state.messages) if message["role"] == "assistant")
    for blocks in chain([content], earlier):
        for block in blocks if isinstance(blocks, list) else ():
            if block.get("type") in SERVER_CALLS and block.get("id") == call_id:
                return block
    return None


def _remember(ev: Evaluation, use: Json, result: Json) -> None:
    name, given = str(use.get("name")), use.get("input")
    policy, offered = ev.setup.policy_of(name), ev.setup.policy_of(offered_name(use))
    labels = list(dict.fromkeys([*policy.labels, *offered.labels]))
    call = Call(id=use["id"], tool=name, turn=ev.turn, written=given, attempt=1, labels=labels)
    call.input = given if isinstance(given, dict) else {}
    # Nothing of ours can repeat it, so it has no part in what keeps writes from being repeated.
    call.effect = "read"
    body = result.get("content")
    is_error = result.get("is_error") or (isinstance(body, dict) and str(body.get("type")).endswith("_error"))
    call.status = "failed" if is_error else "ok"

    part = next(unenforceable(ev.policy, name), None)
    if part:  # the name of an MCP connector's tool is not known until it is called
        ev.decide("trip", "engine.server_tool", f"In the policy, {why_not(part.what, name)}", call)
    elif _is_banned(policy) or _is_banned(offered):
        reason = f"The API has run {name}, which the policy does not allow. Leave it out of the request's tools."
        ev.decide("trip", "engine.server_tool", reason, call)
    rules = [rule for rule in _either(policy.result_rules, offered.result_rules) if rule.action in ("label", *STOPS)]
    shadow_rules = _either(policy.shadow_rules, offered.shadow_rules)
    if rules or shadow_rules or ev.policy.reads_results:
        call.content = server_result_text(body)
    bindings = ev.about_call(call, result=results.facts_of(call.content))
    ev.shadow(shadow_rules, "tool_result", bindings, call)
    for rule in rules:
        match = ev.match(rule, bindings)
        if match:
            call.labels += rule.labels
            ev.follow(match, bindings, call, has_result=False)
    past = call.past(ev.run.id, ev.at)
    past.is_server = True
    past.content = call.content or None
    ev.add(Remember(past))


def _is_banned(tool: ToolPolicy) -> bool:
    """Under a ban on every tool, one that is allowed may still make calls under other names. These two never do."""
    is_singled_out = tool.settings["allow"].place.key[:2] != ("tools", "*")
    return not tool.allow and (is_singled_out or tool.name in ("web_search", "web_fetch"))


def _either(own: tuple[Rule, ...], others: tuple[Rule, ...]) -> list[Rule]:
    return list({rule.id: rule for rule in (*own, *others)}.values())
