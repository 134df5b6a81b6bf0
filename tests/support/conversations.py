"""Random conversations under random policies, with sub-agents, pauses, resumes, branches and cancellations."""

import asyncio
import json
import random
from contextlib import suppress
from typing import Annotated

import anthropic
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import NodeCancelledError
from langgraph.types import Command
from pydantic import Field
from pydantic_ai import AgentRunError, DeferredToolRequests, DeferredToolResults

from policyloop import AlreadyResumed, Approve, Deny, RunFailed, Tool, ToolError, events, tool
from policyloop.integrations.langchain import PolicyMiddleware
from policyloop.integrations.pydantic_ai import PolicyCapability
from policyloop.store.answers import CannotAnswer, record_finding
from policyloop.testing import ScriptedModel, api_error, call, reply
from tests.support.runs import MODEL, engine_for, rule
from tests.support.surfaces import langchain_agent, pydantic_agent

COMMON = """
context.tenant = { type = "string" }
prices.claude-sonnet-5-6 = { input_mtok = 3, output_mtok = 15 }
hints.it = "Turn {{ run.turn }}: take care."
retry.locked = { when = 'error.code == "40001"', max_attempts = 3 }
tools.look.max_result_chars = 80
tools.put.retry = ["locked", "transient"]
"""
# What these decide follows from the replies and the results alone.
SETTINGS = [
    "budget.max_turns = 5",
    "budget.max_tool_calls = 7",
    'budget.on_exhausted = "trip"',
    'tools.pay.on_unknown = "ask"',
    'tools.pay.on_repeat = "ask"',
    "tools.pay.max_calls = 2",
    "tools.pay.once = true",
    "tools.pay.strict = true",
    'tools.look.effect = "write"',
    'tools.look.labels = ["untrusted"]',
    "tools.look.failed_when = 'has(result.json.error)'",
    'tools.get_job.effect = "read"',
    'tools.put.effect = "read"',
    "tools.put.allow = false",
    "params.max_repeated_successes = 3",
]
ASKS = rule("tool_call", "ask", "call.input.n > 1", id="big", tools=["pay", "look"])
RULES = [
    rule("tool_call", "ask", "'untrusted' in run.labels && !trusted(call.input.n)", id="tainted", tools=["p*"]),
    rule("tool_call", "feedback", "run.history.exists(c, c.ok && c.tool == 'pay')", id="paid", tools=["p*"], hint="it"),
    rule("tool_call", "trip", "call.prior_failures > 1", id="again"),
    rule("tool_call", "feedback", "call.input.absent", id="broken", tools=["put"]),
    rule("tool_call", "warn", "size(run.history) % 3 == 1 && run.prompt != ''", id="third", hint="it"),
    rule("tool_call", "rewrite", "call.input.n > 0", id="clamp", tools=["put", "pay"]) + "set.n = 'call.input.n - 1'\n",
    rule("tool_call", "trip", "call.input.n == 2", id="trial", tools=["look"], mode="shadow"),
    rule("tool_error", "trip", "error.status == 403 && context.tenant == 'acme'", id="locked-out"),
    rule("tool_error", "summarize", "error.type == 'KeyError' && run.turn > 2", id="bug"),
    rule("tool_error", "feedback", "error.field == 'n' || error.retry_after > duration('1s')", id="field", hint="it"),
    rule("tool_result", "label", "result.text.contains('secret')", id="mark", labels=["untrusted"]),
    rule("tool_result", "summarize", "result.text == 'blocks' && run.turn > 3", id="enough"),
    rule("tool_result", "warn", "result.json.error == 'no'", id="soft", hint="it"),
    rule("tool_result", "withhold", "size(result.text) > 100", id="long", mode="shadow"),
    rule("turn", "warn", "run.turn % 2 == 0", id="even", hint="it"),
    rule("finish", "feedback", "!run.history.exists(c, c.ok && c.tool == 'pay')", id="unpaid", hint="it"),
    rule("finish", "trip", "answer.text.contains('secret')", id="leak"),
]
# These also depend on time, on tokens, on other runs, or on how the policy had changed a result.
MORE_SETTINGS = [
    "budget.max_total_tokens = 9000",
    "budget.max_cost_usd = 0.04",
    'budget.max_duration = "20s"',
    "budget.max_depth = 1",
    'tools.put.breaker = { failures = 1, cooldown = "20s" }',
    'tools.look.redact = ["email"]',
    "tools.look.fingerprint.result = 'result.json.error'",
    "tools.get_job.failed_when = 'result.json.error == \"no\"'",
    "recovery.checkpoints = true",
    'model = { retry = [], fallback = ["claude-haiku-5-5"] }',
    'approvals.expires = "1m"',
    "tools.pay.fingerprint.key = 'call.input.absent'",
]
MORE_RULES = [
    rule("tool_call", "feedback", "run.history.exists(c, c.ok && c.age < duration('1s'))", id="soon", tools=["pay"]),
    rule("tool_call", "warn", "run.history.exists(c, c.result.text == 'same')", id="seen", tools=["put"], hint="it"),
    rule("tool_call", "feedback", "now.getSeconds() < 20", id="closed", tools=["put"]),
    rule("tool_result", "withhold", "result.text.contains('secret') || result.text == 'same'", id="hide"),
    rule("tool_result", "trip", "result.json.error == 'no'", id="unsure", tools=["get_job"]),
    rule("turn", "summarize", "run.cost_usd > 0.05 || run.context_tokens > 2400", id="dear"),
    rule("turn", "trip", "run.elapsed > duration('18s')", id="slow"),
]
QUOTAS = [
    *(
        f'tools = ["pay", "look"]\nmax_calls = 2\non_exhausted = "{each}"'
        for each in ("feedback", "wait", "ask", "trip")
    ),
    *(f'max_total_tokens = 6000\non_exhausted = "{each}"' for each in ("wait", "ask", "trip")),
]
FAULTS = [
    lambda: ToolError("Down.", status=503),
    lambda: ToolError("Slow down.", status=429, retry_after=7),
    lambda: ToolError("Locked.", code="40001"),
    lambda: ToolError("No, ada@example.com.", status=403, hint="Ask someone."),
    lambda: ToolError("Bad.", kind="invalid_input", field="n"),
    lambda: TimeoutError("Too slow."),
    lambda: KeyError("n"),
]
RESULTS = [
    *["same"] * 4,
    "x" * 100 + " secret " + "x" * 100,
    "Write to ada@example.com about 2.",
    {"error": "no"},
    {"pad": "x" * 100, "error": "no", "more": "x" * 100},
    [{"type": "text", "text": "blocks"}],
    None,
]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 3, "default": 0}}}
EFFECTS = {"look": "read", "get_job": None, "put": "idempotent", "pay": None}
ANSWERS = [True, True, True, False, Approve(by="ada"), Approve(by="ada", input={"n": 3}), Deny(by="bo", reason="No.")]
CONTEXT = {"tenant": "acme"}
REQUEST = {"model": MODEL, "max_tokens": 1024, "context": CONTEXT}


def random_policy(rng, settings=(*SETTINGS, *MORE_SETTINGS), rules=(*RULES, *MORE_RULES)):
    chosen = [*rng.sample(rules, rng.randint(0, 7)), *([ASKS] if rng.random() < 0.4 else [])]
    return "\n".join([*rng.sample(settings, rng.randint(0, 5)), COMMON, *chosen])


def random_calls(rng, names=("look", "get_job", "put", "pay", "nope"), weights=(8, 3, 4, 6, 1)):
    chosen = rng.choices(names, weights, k=rng.choice([1, 1, 2, 3]))
    return [call(name, rng.choice([{}, {"n": 0}, {"n": 0}, {"n": 2}, {"n": 9}])) for name in chosen]


def random_outcome(rng):
    if rng.random() < 0.3:
        raise rng.choice(FAULTS)()
    return rng.choice(RESULTS)


class Conversation:
    """`letters` has the state of each run at each of its endings, those of sub-agents too."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.policy_text = random_policy(self.rng)
        if self.rng.random() < 0.15:
            self.policy_text += f'\n[quotas.q{seed}]\nper = "1m"\n{self.rng.choice(QUOTAS)}'
        self.engine = engine_for(self.policy_text)
        self.chat_id = f"chat-{seed}"
        self.letters = []
        self.tools = [self._tool(name, random.Random(f"{seed}{name}")) for name in EFFECTS]
        self.tools.append(Tool(self._delegate, "delegate", input_schema=SCHEMA))
        self.model = ScriptedModel(self._reply, summary=self.rng.choice(["So far, so good.", "A secret.", None]))
        self.cancellation = KeyboardInterrupt  # or None, for a host that cannot be cancelled
        self._sub_agents = 0

    def hear(self, event):
        if isinstance(event, events.Finished):
            self.letters.append(json.loads(json.dumps(event.outcome.state)))

    def _tool(self, name, rng):
        def work(n=0):
            self.engine.shared.clock.advance(rng.choice([0, 0, 1, 15]))
            if name == "pay" and self.cancellation and rng.random() < 0.04:
                raise self.cancellation
            return random_outcome(rng)

        return Tool(work, name, input_schema=SCHEMA, effect=EFFECTS[name])

    def _delegate(self, n=0):
        self._sub_agents += 1
        if self._sub_agents > 3:
            return "Nobody is free."
        return self.engine.run(self.model.client(), messages=_said("Pay 2."), **self._options()).text

    def _reply(self, request):
        rng, is_late = self.rng, len(request["messages"]) > 14
        calls = random_calls(rng, (*EFFECTS, "delegate", "nope"), (8, 3, 4, 6, 1, 1))
        searched = [
            {"type": "server_tool_use", "id": f"srvtoolu_{rng.getrandbits(40)}", "name": "web_search", "input": {}},
        ]
        searched.append({"type": "web_search_tool_result", "tool_use_id": searched[0]["id"], "content": []})
        steps = [
            (70, reply(*calls)),
            (2, reply(*calls, stop_reason="max_tokens")),
            (1, reply(*calls, stop_reason="end_turn")),
            (2, reply(*searched, stop_reason="pause_turn")),
            (2, reply(*searched, *calls)),
            (6, api_error(529)),
            (is_late, api_error(402)),
            (is_late, api_error(400, message="prompt is too long: 9000 tokens > 8000 maximum")),
            (10 + 30 * is_late, "Done."),
            (2, "It is a secret."),
            (1, reply()),
            (1, reply("No.", stop_reason="refusal")),
            (1, reply(stop_reason="max_tokens")),
            (bool(self.cancellation), self.cancellation and self.cancellation()),
        ]
        return rng.choices([step for _, step in steps], [weight for weight, _ in steps])[0]

    def _options(self):
        return {"tools": self.tools, "on_event": self.hear, **REQUEST}

    def _resumption(self, letter):
        self.engine.shared.clock.advance(self.rng.choice([0, 0, 3600, 3600, 8 * 86400]))
        pending = letter["pending"]["calls"] if letter["pending"] else ()
        answered = [each for each in pending if self.rng.random() < 0.9]
        approvals = {each["id"]: self.rng.choice(ANSWERS if each["tool"] else [True, False]) for each in answered}
        grant = self.rng.choice([None, {"max_turns": 3, "max_duration": 40}])
        return {"tools": self.tools, "on_event": self.hear, "approvals": approvals, "grant": grant}

    def _settle(self, letter):
        """Whether a person has now found out what came of an unknown write."""
        if not (letter["unknown_write"] and letter["target"]) or self.rng.random() < 0.5:
            return False
        now, happened = self.engine.shared.clock.time(), self.rng.random() < 0.5
        with suppress(CannotAnswer):  # it has several, or they have been settled
            return record_finding(self.engine.store, letter["id"], (), now, happened=happened, result="2", by="ada")
        return False

    def _converse(self, send, resume):
        """`send` takes the text and the state to go on from, which may be an old one."""
        states = []
        for _ in range(4):
            last, count = states[-1] if states else None, len(self.letters)
            is_settled = bool(last) and self._settle(last)
            with suppress(KeyboardInterrupt, AlreadyResumed):
                if last and (is_settled or last["status"] != "completed") and self.rng.random() < 0.8:
                    resume(last, self._resumption(last))
                else:
                    send(self.rng.choice(["Go on.", "Pay 2."]), self.rng.choice([last, last, *states]))
            states += [each for each in self.letters[count:] if not each["run"]["depth"]][-1:]

    def by_run(self):
        client = self.model.client()
        self._converse(
            lambda text, state: self.engine.run(client, messages=_said(text), previous=state, **self._options()),
            lambda state, options: self.engine.resume(client, state, **options),
        )

    def by_guard(self):
        client = self.model.client().with_options(max_retries=0)

        def loop(**options):
            with self.engine.guard(**options) as guard:
                while not guard.done:
                    try:
                        message = client.beta.messages.create(**guard.request)
                    except anthropic.APIError as error:
                        guard.failed(error)
                    else:
                        guard.step(message)

        self._converse(
            lambda text, state: loop(messages=_said(text), previous=state, **self._options()),
            lambda state, options: loop(resume=state, **options),
        )

    def by_stored_chat(self):
        client, chat = self.model.client(), self.engine.chat(self.chat_id)
        self._converse(
            lambda text, state: chat.send(client, text, **self._options()),
            lambda state, options: chat.resume(client, **options),
        )

    def by_steps(self):
        """A host that makes the requests and runs the tools, and that may leave a call without a result."""
        self.cancellation = None
        tools = {each.name: each for each in self.tools if each.name != "delegate"}
        session = self.engine.session(
            self.chat_id, tools=list(tools.values()), context=CONTEXT, on_event=self.hear, model=MODEL
        )
        client = self.model.client().with_options(max_retries=0)
        for text in ("Pay 2.", "Go on."):
            step = session.start(text)
            while step.step != "stop":
                with suppress(anthropic.APIError):
                    step = session.replied(client.messages.create(model=MODEL, max_tokens=9, messages=session.messages))
                if step.step == "call":
                    for use in step.calls:
                        self._take_steps(session, use, tools)
                    step = session.end_turn()

    def _take_steps(self, session, use, tools):
        verdict = session.before_call(use)
        while verdict.action != "answer" and self.rng.random() > 0.03:
            if verdict.action == "run":
                try:
                    outcome = tools[use["name"]].fn(**verdict.input)
                except Exception as error:
                    outcome = error
                verdict = session.after_attempt(use["id"], outcome)
                continue
            if verdict.action == "ask":
                session.answered(use["id"], self.rng.choice(ANSWERS))
            self.engine.shared.clock.advance(verdict.seconds)
            verdict = session.before_call(use)

    def _functions(self):
        """The tools, as a framework takes them."""

        def plain(inner):
            @tool(effect=inner.effect)
            def function(n: Annotated[int, Field(le=3)] = 0):
                """A tool."""
                return inner.fn(n)

            function.__name__ = inner.name
            return function

        return [plain(each) for each in self.tools]

    def by_pydantic_ai(self):
        self.cancellation = asyncio.CancelledError
        capability = PolicyCapability(self.engine, on_event=self.hear)
        options = {"capabilities": [capability], "output_type": [str, DeferredToolRequests]}
        agent = pydantic_agent(self.engine, self.model, self._functions(), **options)
        history, pause = [], None
        for _ in range(3):
            step = {"user_prompt": "Pay 2."}
            if pause:
                approvals = {each.tool_call_id: self.rng.random() < 0.7 for each in pause.approvals}
                step = {"deferred_tool_results": DeferredToolResults(approvals=approvals)}
            try:
                result = asyncio.run(agent.run(message_history=history, deps=CONTEXT, **step))
            except (RunFailed, AgentRunError, asyncio.CancelledError):
                return
            history = result.all_messages()
            pause = result.output if isinstance(result.output, DeferredToolRequests) else None

    def by_langchain(self):
        self.cancellation = asyncio.CancelledError
        middleware = PolicyMiddleware(self.engine, on_event=self.hear)
        agent = langchain_agent(
            self.engine, self.model, self._functions(), ours=middleware, checkpointer=InMemorySaver()
        )
        thread, questions = {"configurable": {"thread_id": self.chat_id}}, []
        for _ in range(3):
            answers = {each.id: self.rng.random() < 0.7 for each in questions}
            step = Command(resume=answers) if answers else {"messages": _said("Pay 2.")}
            try:
                questions = agent.invoke(step, thread, context=CONTEXT).get("__interrupt__", [])
            except (anthropic.APIError, NodeCancelledError):
                questions = []


SURFACES = ["by_run", "by_stored_chat", "by_guard", "by_pydantic_ai", "by_run", "by_steps", "by_langchain"]


def converse(seed):
    conversation = Conversation(seed)
    with conversation.engine:
        getattr(conversation, SURFACES[seed % len(SURFACES)])()
    return conversation


def _said(text):
    return [{"role": "user", "content": text}]
