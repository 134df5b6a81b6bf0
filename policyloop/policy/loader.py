"""Load a policy. Each stage goes on past a mistake, so that one pass finds them all."""

import hashlib
import json
import os
from collections import Counter
from pathlib import Path
from typing import get_args

from policyloop import cel
from policyloop.policy.draft import Draft
from policyloop.policy.expressions import ANYWHERE
from policyloop.policy.findings import PolicyError, in_order
from policyloop.policy.layers import Baseline, Layers, baselines
from policyloop.policy.lock import Lock
from policyloop.policy.loosening import loosenings, under_locks
from policyloop.policy.model import (
    Approvals,
    Budget,
    ErrorWording,
    Mcp,
    ModelPolicy,
    Policy,
    Recovery,
    Rule,
    Writes,
    nest,
    snake_case,
)
from policyloop.policy.quotas import compile_quotas
from policyloop.policy.rules import compile_rules
from policyloop.policy.targets import compile_targets, pause_target
from policyloop.policy.tools import compile_patterns, compile_retry
from policyloop.policy.variables import Effect

# The hints that the engine sends itself, and the scope of each.
ENGINE_HINTS = {
    **dict.fromkeys(("summary", "resume", "empty-reply", "call-as-text"), "run"),
    **dict.fromkeys(("cut-off", "outcome-unknown", "write-repeated", "tool-closed", "call-declined"), "tool_error"),
}


def load(path: str | os.PathLike[str], *, baseline: Baseline = None) -> Policy:
    """Load a policy's file, or `builtin:NAME`. Raises `PolicyError` with every mistake.

    `baseline`, and the file that `POLICYLOOP_BASELINE` names, are put under it and locked.
    """
    layers = Layers(baselines(baseline))
    layers.add_file(os.fspath(path))
    return build(layers)


def loads(text: str, *, baseline: Baseline = None) -> Policy:
    """Load a policy from its text. Paths in `extends` start from the working directory."""
    layers = Layers(baselines(baseline))
    layers.add_text(text)
    return build(layers)


def over_baseline(policy: Policy, baseline: Baseline) -> Policy:
    """A policy that is loaded already, as it would have been with this baseline."""
    wanted = baselines(*policy.baselines, baseline)
    if set(wanted) == set(policy.baselines):
        return policy
    layers = Layers(wanted, known=policy.sources)
    layers.add_file(policy.files[-1])
    return build(layers)


def build(layers: Layers) -> Policy:
    draft = Draft(layers)
    policy = assemble(draft)
    if draft.findings:
        raise PolicyError(in_order(draft.findings))
    return policy


def assemble(draft: Draft) -> Policy:
    """If this leaves `draft.findings`, the policy lacks the parts at fault, and is fit only for lint."""
    policy = _compiled(draft)
    locks = []
    for layer in draft.layers:
        if layer.data.get("locked"):
            # It must be whole by itself, or a later file would decide what its rules mean.
            alone = Draft(draft.layers.alone(layer))
            locks.append(Lock(alone.layers, _compiled(alone)))
            draft.findings += alone.findings
            draft.findings += loosenings(draft.layers, policy, locks[-1])
    return under_locks(policy, locks) if locks else policy


def _compiled(draft: Draft) -> Policy:
    layers, own = draft.layers, list(draft.layers)[-1]
    budget, model = layers.merged("budget"), layers.merged("model")
    if "dlq" in budget:
        draft.refer("dlq", budget["dlq"].value, budget["dlq"].place)
    retry, rules, patterns = compile_retry(draft), compile_rules(draft), compile_patterns(draft)
    quotas = compile_quotas(draft)
    hints = {rule.hint.name: rule.hint for rule in rules if rule.hint} | {
        name: draft.expressions.template(name, setting, ENGINE_HINTS.get(name, ANYWHERE))
        for name, setting in draft.hints.items()
        if name in ENGINE_HINTS or ("hints", name) not in draft.used
    }
    draft.used |= {("hints", name) for name in ENGINE_HINTS}
    draft.check_misspelt_params()
    return Policy(
        name=own.data.get("name", Path(own.source.file).stem.strip("<>")),
        revision=_revision(layers),
        files=tuple(layer.source.file for layer in layers),
        sources=tuple(layer.source for layer in layers),
        baselines=layers.baselines,
        params=draft.params,
        context=draft.context,
        budget=Budget(**nest(budget)),
        own_budget=frozenset(name for name, each in budget.items() if not each.place.file.startswith("builtin:")),
        quotas=quotas,
        model=ModelPolicy(
            retry=tuple(retry[name] for name in draft.classes(model["retry"]).value if name in retry),
            cache=model["cache"].value,
            max_mends=model["max_mends"].value,
            fallback=tuple(model["fallback"].value),
            max_corrections=model["max_corrections"].value,
        ),
        approvals=Approvals(**nest(layers.merged("approvals"))),
        recovery=Recovery(**nest(layers.merged("recovery"))),
        mcp=Mcp(**nest(layers.merged("mcp"))),
        errors=ErrorWording(**nest(layers.merged("errors"))),
        writes=_writes(layers),
        redact=tuple(
            dict.fromkeys(each for layer in layers for each in layer.data.get("redact", {}).get("patterns", ()))
        ),
        redact_named={name: setting.value for name, setting in layers.merged("redact", "named").items()},
        prices={name: nest(entry) for name, entry in draft.tables("prices", "input_mtok", "output_mtok").items()},
        targets=compile_targets(draft),
        pause_target=pause_target(draft),
        hints=hints,
        retry=retry,
        rules=rules,
        uses_cost=any("max_cost_usd" in limits for limits in (budget, *(each.limits for each in quotas)))
        or _reads_cost(draft, rules),
        reads_history=bool(draft.expressions.fields_read("run") & {"history", None}),
        reads_results=draft.expressions.reads_of_history("result") or cel.TRUSTED in draft.expressions.given(),
        reads_ages=draft.expressions.reads_of_history("age"),
        reads_more=bool(
            draft.expressions.given()
            or draft.expressions.fields_read("now")
            or draft.expressions.fields_read("run") & {"prompt", None}
        ),
        effects={name: draft.classes(layers.merged("effects", name)["retry"]) for name in get_args(Effect)},
        patterns=patterns,
    )


def _reads_cost(draft: Draft, rules: tuple[Rule, ...]) -> bool:
    """Shadow rules do not count: a run that counts dollars cannot start on a model with no price."""
    uses = Counter(expression.program for expression in draft.expressions.compiled)
    uses -= Counter(program for rule in rules if rule.mode == "shadow" for program in rule.programs)
    return any(each.path[:2] in (("run",), ("run", "cost_usd")) for program in uses for each in program.references)


def _writes(layers: Layers) -> Writes:
    writes, effects = nest(layers.merged("writes")), nest(layers.merged("effects"))
    return Writes(
        incidental_fields=frozenset(map(snake_case, writes["incidental_fields"])),
        prose_words=writes["prose_words"],
        max_unknown_in_a_row=writes["max_unknown_in_a_row"],
        likely_reads=tuple(map(snake_case, effects["likely_reads"])),
        likely_writes=tuple(map(snake_case, effects["likely_writes"])),
    )


def _revision(layers: Layers) -> str:
    """A hash of what the files say: layout, comments, `version = 1` and the files' own paths do not count."""
    content = [
        {key: value for key, value in layer.data.items() if key not in ("extends", "version")} for layer in layers
    ]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]
