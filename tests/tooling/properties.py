"""What must hold of every conversation. The tests try a few seeds, and `tests.benchmarks.replay` thousands."""

import json
import random
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest.mock import patch

from policyloop import CallContext, Decision, Tool
from policyloop.core.decide import decide
from policyloop.core.serialiser import encode_entries, encode_state, fold
from policyloop.core.trace import journalled
from policyloop.session import Session
from policyloop.store import Store, chats
from policyloop.testing import ScriptedModel, api_error, reply
from policyloop.tooling.replay.readers import read
from policyloop.tooling.replay.readers.hints import Hints
from policyloop.tooling.replay.readers.letters import read_chat
from policyloop.tooling.replay.replayer import Replayer
from policyloop.tooling.replay.unknowns import CUT_SHORT
from tests.support import conversations
from tests.support.conversations import EFFECTS, REQUEST, SCHEMA, converse, random_calls, random_outcome, random_policy
from tests.support.runs import TASK, engine_for


def replayed(policy, record):
    return list(Replayer(policy).replay(read(record, Hints([policy]))))


def _live(letter):
    decisions = [Decision(**each) for each in letter["decisions"]]
    shadowed = [Decision(**each) for each in letter["run"].get("shadow_decisions", ())]
    return decisions, shadowed, letter["status"], letter["rule"], letter["run"]["turn"]


def _again(run):
    return run.decisions, run.shadow_decisions, run.status, run.rule, run.turn


def replay_equals_the_live_run(seed):
    """Returns the letters that were replayed."""
    conversation = converse(seed)
    policy = conversation.engine.policy
    renamed = replace(policy, revision="another")  # so that nothing rests on its being the run's own
    for letter in conversation.letters:
        [run] = replayed(policy, letter)
        assert _again(run) == _live(letter), f"seed {seed}"
        assert (run.turns_saved, run.recorded_turns) == (0, run.turn), f"seed {seed}"
        [run] = replayed(renamed, letter)
        assert _again(run) == _live(letter) or run.not_judged, f"seed {seed}"

    stored = {letter["run_id"]: letter for letter in conversation.letters if letter["chat"]}
    if stored:
        with closing(Store()) as store:
            recording = read_chat(conversation.chat_id, chats.runs(store.database, conversation.chat_id))
        runs = Replayer(policy).replay(recording)
        assert [_again(run) for run in runs] == [_live(letter) for letter in stored.values()], f"seed {seed}"
    return conversation.letters


@contextmanager
def state_rebuilt_at_every_event():
    """Yields the faults found, and the kinds of event seen. A run would take a failed assertion for a tool's error."""
    faults, kinds, append = [], set(), Session.append

    def checked(session, event):
        before = encode_state(session.state)
        rebuilt = fold(None, before)
        expected = decide(session.setup, rebuilt, event)
        if rebuilt != session.state:
            faults.append(f"the state changed in JSON or in `decide`, at {event}")
        changes = append(session, event)
        if changes != expected:
            faults.append(f"the rebuilt state decided otherwise, at {event}")
        if fold(rebuilt, encode_entries([(journalled(event, changes), changes)])) != session.state:
            faults.append(f"the saved entry gave another state, at {event}")
        kinds.add(type(event).__name__)
        return changes

    with patch.object(Session, "append", checked):
        yield faults, kinds


def the_state_is_a_function_of_the_journal(seed):
    """Returns the kinds of event that were tried."""
    with state_rebuilt_at_every_event() as (faults, kinds):
        converse(seed)
    assert faults == [], f"seed {seed}"
    return kinds


def _scripted_run(seed, policy_text):
    """The model and the tools do the same, whatever the policy. Every question is approved."""
    rng = random.Random(seed)
    script = []
    for turn in range(rng.randint(1, 7)):
        calls = [{**each, "id": f"call_{turn}_{number}"} for number, each in enumerate(random_calls(rng))]
        script.append(rng.choices([reply(*calls), api_error(529), "Done."], [12, 1, 1])[0])
    client = ScriptedModel([*script, "It is a secret." if rng.random() < 0.2 else "Done.", *["Done."] * 4]).client()

    def work(context: CallContext, n=0):
        return random_outcome(random.Random(f"{seed}/{context.call_id}/{context.attempt}"))

    tools = [Tool(work, name, input_schema=SCHEMA, effect=effect) for name, effect in EFFECTS.items()]
    with engine_for(policy_text) as engine:
        outcome = engine.run(client, messages=TASK, tools=tools, **REQUEST)
        while outcome.pending:
            approvals = {each.id: True for each in outcome.pending}
            outcome = engine.resume(client, outcome.state, tools=tools, approvals=approvals)
    return engine.policy, json.loads(json.dumps(outcome.state))


def _comparable(decisions):
    """A record lacks the summary that its policy did not ask for, and lists the tools that its policy allowed."""
    kept = [each for each in decisions if (each.action, each.tool) != ("skip", "")]
    return [replace(each, error="") if each.kind == "unknown_tool" else each for each in kept]


def replay_foretells_another_policy(seed):
    """Returns the replay's status, or "not judged"."""
    rng = random.Random(f"policies {seed}")
    old, new = (random_policy(rng, conversations.SETTINGS, conversations.RULES) for _ in range(2))
    (_, recorded), (policy, live) = _scripted_run(seed, old), _scripted_run(seed, new)
    [run] = replayed(policy, recorded)
    lacks_a_schema = "allow = false" in old and "allow = false" not in new
    if lacks_a_schema or set(run.not_judged) - {CUT_SHORT}:
        return "not judged"
    foretold, decisions = _comparable(run.decisions), _comparable(_live(live)[0])
    if run.status == "unknown":
        before = [[each for each in side if each.turn < run.turn] for side in (foretold, decisions)]
        assert before[0] == before[1], f"seed {seed}"
    else:
        assert (foretold, run.status, run.rule) == (decisions, live["status"], live["rule"]), f"seed {seed}"
    return run.status
