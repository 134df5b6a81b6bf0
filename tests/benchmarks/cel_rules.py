"""Our CEL against the other runtimes for Python, on the kinds of rule that policies hold.

Each rule is compiled once. Each evaluation starts from plain Python data: only the variables that it reads.
Besides the listed rules there are 40 that are drawn at random. A number on the command line draws others.
"Cold" is ours before a rule has run often enough to get its fast path.
"""

import re
import sys
import time
from random import Random
from statistics import geometric_mean

import cel as rust
import celpy
from cel_expr_python import cel as google

from policyloop import cel

DATA = {
    "tool": {"name": "issue_refund", "effect": "write"},
    "call": {"attempt": 1, "input": {"amount": 250, "currency": "EUR", "to": "ada@example.com", "tags": ["a", "vip"]}},
    "error": {"kind": "unavailable", "status": 503, "code": "40P01", "message": "deadlock detected on relation 4711"},
    "context": {"tier": "free", "limit": 100},
    "run": {"turn": 7, "cost_usd": 0.12},
    "history": [{"tool": f"tool_{n % 5}", "ok": n % 3 > 0} for n in range(20)],
    "calls": [{"tool": "refund", "ok": True, "input": {"order": f"A-{n}", "amount": n}} for n in range(200)],
    "items": [{"sku": f"sku-{n}", "price": 2.5 * n, "count": n, "tags": ["new", "sale"]} for n in range(1, 11)],
    "amounts": list(range(1, 51)),
    "emails": [f"User{n}@example.com" for n in range(8)],
}
RULES = [
    "run.turn > 5",
    'context.tier == "free" && run.cost_usd > 0.10',
    'tool.name == "issue_refund" && call.input.amount > 100 && call.attempt < 3',
    "call.input.amount * 2 > context.limit + 50",
    "error.status >= 500 ? call.attempt < 3 : false",
    'error.code in ["40001", "40P01"]',
    '"vip" in call.input.tags',
    'has(call.input.currency) && call.input.currency != "USD"',
    'tool.name.startsWith("issue_") && !call.input.to.endsWith("@example.org")',
    'error.message.contains("deadlock") && size(error.message) < 200',
    'call.input.to.matches("^[a-z.]+@example[.](com|org)$")',
    'error.message.matches("(?i)deadlock|timed? ?out")',
    'history.exists(c, c.tool == "tool_4" && !c.ok)',
    "history.filter(c, !c.ok).size() >= 3",
    "call.input.tags.all(t, size(t) < 10)",
    "amounts.all(a, a > 0)",
    "amounts.map(a, a * 2).exists(a, a % 7 == 0 && a > 90)",
    "amounts.exists_one(a, a == context.limit / 2)",
    "items.all(i, i.price * double(i.count) < 1000.0)",
    'items.all(i, i.tags.exists(t, t == "sale"))',
    'emails.all(e, e.endsWith("@example.com") && size(e) < 50)',
    "!calls.exists(c, c.ok && c.input.amount == call.input.amount)",
    'calls.filter(c, c.tool != tool.name && c.input.order.startsWith("A-")).size() > 2',
    '"tool_3" in history.map(c, c.tool)',
    "history[size(history) - 1].tool != tool.name",
    'tool.name + ":" + string(call.attempt) == "issue_refund:1"',
    "double(call.input.amount) * 1.2 + run.cost_usd > double(context.limit) && run.turn - call.attempt >= 2",
]

FORMS = {
    "RULE": [
        *("TEST", "TEST && TEST", "TEST || (TEST && !(TEST))", "TEST ? TEST : TEST"),
        *("LIST.exists(x, ITEM)", "LIST.all(x, ITEM || ITEM)", "LIST.filter(x, ITEM && ITEM).size() OP INT"),
        *("TEST && LIST.exists_one(x, ITEM)", "size(LIST.map(x, [x])) OP INT"),
    ],
    "TEST": ["INT OP INT", "TEXT == TEXT", 'TEXT in ["a", "free"]', "TEXT.contains(TEXT)", "has(call.input.note)"],
    "INT": [
        "7",
        "run.turn",
        "context.limit",
        "call.input.amount",
        "size(TEXT)",
        "(INT + run.turn)",
        "int(run.cost_usd)",
    ],
    "TEXT": ['"sale"', "tool.name", "context.tier", "error.code", "call.input.to", "call.input.tags[1]"],
    "OP": ["<", "<=", ">", ">=", "==", "!="],
}
ITEMS = {
    "history": ["x.ok", "!x.ok", "x.tool == TEXT", 'x.tool.endsWith("_9")', 'x.tool in ["tool_1", "b"]'],
    "calls": ["x.input.amount OP INT", "has(x.input.note)", "x.input.order != TEXT", 'x.tool.contains("fund")'],
    "items": ["x.price OP 20.0", "x.count * 3 OP INT", "TEXT in x.tags", 'x.sku.matches("^sku-[0-9]$")'],
    "amounts": ["x OP INT", "x - 1 OP INT", "x in [2, 3, 5]", "double(x) OP run.cost_usd"],
    "emails": ["x == TEXT", 'x.startsWith("User")', "size(x) OP INT", "x in call.input.tags"],
}


def drawn(random):
    name = random.choice(list(ITEMS))
    forms, source = FORMS | {"LIST": [name], "ITEM": ITEMS[name]}, "RULE"
    while hole := re.search("|".join(forms), source):
        source = source.replace(hole[0], random.choice(forms[hole[0]]), 1)
    return source


def cold(source):
    program = cel.compile(source)
    program._planner = None  # so that it never gets a fast path
    return program


def contenders(source):
    """For each runtime, a function that evaluates the rule."""
    ours, ours_cold = cel.compile(source), cold(source)
    data = {reference.path[0]: DATA[reference.path[0]] for reference in ours.references}
    in_cpp = google.NewEnv(variables=dict.fromkeys(data, google.Type.DYN)).compile(source)
    in_rust = rust.compile(source)
    environment = celpy.Environment()
    in_python = environment.program(environment.compile(source))
    return {
        "policyloop": lambda: ours.evaluate(data),
        "policyloop, cold": lambda: ours_cold.evaluate(data),
        "cel-expr-python": lambda: in_cpp.eval(data=data).value(),
        "common-expression-language": lambda: in_rust.execute(data),
        "cel-python": lambda: in_python.evaluate({name: celpy.json_to_cel(value) for name, value in data.items()}),
    }


def microseconds(run, repeats):
    started = time.process_time()
    for _ in range(repeats):
        run()
    return (time.process_time() - started) / repeats * 1e6


def measure(runs):
    """The best of seven interleaved rounds of about 10 ms."""
    microseconds(runs["policyloop"], 250)
    repeats = {name: max(1, int(10_000 / max(microseconds(run, 2), 0.1))) for name, run in runs.items()}
    rounds = [{name: microseconds(run, repeats[name]) for name, run in runs.items()} for _ in range(7)]
    return [min(times[name] for times in rounds) for name in runs]


def compare(title, rules):
    print(f"{'ours':>7} {'cold':>7} {'C++':>7} {'Rust':>7} {'celpy':>7} {'lead':>6}  {title}")
    leads = {"the faster native runtime": [], "the same, cold": [], "cel-python": []}
    for source in rules:
        runs = contenders(source)
        answers = {name: bool(run()) for name, run in runs.items()}
        assert len(set(answers.values())) == 1, (source, answers)
        ours, ours_cold, cpp, in_rust, in_python = measure(runs)
        native = min(cpp, in_rust)
        for found, lead in zip(leads.values(), (native / ours, native / ours_cold, in_python / ours), strict=True):
            found.append(lead)
        print(
            f"{ours:7.2f} {ours_cold:7.2f} {cpp:7.2f} {in_rust:7.2f} {in_python:7.0f} {native / ours:5.1f}x  {source}"
        )
    for name, found in leads.items():
        print(f"Over {name}: {geometric_mean(found):.1f}x by geometric mean, {min(found):.1f}x at the least")


def main():
    print("Microseconds, and our lead over the faster native runtime.")
    compare("Listed rules", RULES)
    random = Random(int(sys.argv[1]) if sys.argv[1:] else 0)
    compare("Drawn rules", [drawn(random) for _ in range(40)])


if __name__ == "__main__":
    main()
