"""Find the strings in an expression that cannot do what their author meant, and so leave a rule silent."""

import re
from collections.abc import Iterator

from policyloop import cel
from policyloop.cel.errors import brief
from policyloop.cel.functions import FUNCTIONS
from policyloop.cel.limits import MAX_STEPS
from policyloop.cel.tree import Node
from policyloop.policy import Finding
from policyloop.policy.draft import Draft
from policyloop.policy.model import Setting
from policyloop.tooling.lint.constants import Constants, Text

_BACKSPACE = "`\\b` here is a backspace, not a word's edge"
_MATCHES = ("matches", ".matches")
_SEARCHES = (".contains", ".startsWith", ".endsWith", ".indexOf", ".lastIndexOf")
_LOOKS_LIKE_REGEX = re.compile(
    r"""\(\?i\) | \\[sdw][+*{] | ^\\b.+\\b$ | \w\\s\W | \w\.[*+] | \.[*+]\w | \[(a-z|A-Z|0-9) | ^\^\w
    | ^\(? \w[\w ]*\w (\|\w[\w ]*\w)+ \)?$""",
    re.VERBOSE,
)
# The parts of a regex in which a letter does not stand for itself alone.
_NOT_LETTERS = re.compile(
    r"\\[pPx]\{[^}]*\}|\\[pP].|\\x..|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^]\\])*\]|\(\?P?<\w+>|\(\?[\w-]+"
)

# What a text from each source never holds, and what to do about a string that does.
_UPPER = re.compile("[A-Z]"), "has no capital letters", "write it in lower case"
_NEVER = {
    ".upperAscii": (re.compile("[a-z]"), "has no small letters", "write it in capitals"),
    **dict.fromkeys((".lowerAscii", ".getHostname", ".getHost", ".getScheme", "tables"), _UPPER),
    "program": (re.compile("[/ ]"), "is a name, with no folder or argument", "test `path` or `args` for the rest"),
    "flags": (re.compile("^-[^-].|^--.*="), "has each option alone, with no value", "list each one, or test `args`"),
}


def text_findings(draft: Draft) -> Iterator[Finding]:
    for pattern in _patterns(draft):
        if "\b" in pattern.value:
            yield pattern.place.finding("backspace", _BACKSPACE, "put it in 'single quotes'", severity="warning")
    for expression in draft.expressions.compiled:
        constants = Constants(expression, draft)
        for node in expression.program.tree.walk():
            if node.kind == "call":
                yield from _unreadable_params(node, constants)
                yield from _mistaken_patterns(node, constants)
                yield from _impossible_texts(node, constants)


def _patterns(draft: Draft) -> Iterator[Setting]:
    """The regexes that stand outside expressions."""
    for layer in draft.layers:
        yield from layer.settings("redact", "named").values()
        for listed in (*layer.settings("redact").values(), *layer.settings("errors").values()):
            if isinstance(listed.value, list):
                yield from (Setting(each, listed.place.at(index)) for index, each in enumerate(listed.value))


def _unreadable_params(call: Node, constants: Constants) -> Iterator[Finding]:
    """The checker has tried the literals that are arguments themselves."""
    function = FUNCTIONS[call.value]
    if function.vet is None:
        return
    texts = [text for argument in call.children[function.vetted] for text in constants.texts(argument)]
    for text in texts:
        try:
            function.vet([MAX_STEPS], text.value)
        except cel.CelError as error:
            yield text.finding("bad-argument", error.problems[0].message, error.problems[0].help)


def _mistaken_patterns(call: Node, constants: Constants) -> Iterator[Finding]:
    if call.value not in (*_MATCHES, *_SEARCHES):
        return
    for text in constants.texts(call.children[1]):
        if "\b" in text.value:
            help = "put it in 'single quotes' in TOML, and in CEL write r\"\\b\" and use `matches`"
            yield text.finding("backspace", _BACKSPACE, help, severity="warning")
        elif call.value in _SEARCHES and _LOOKS_LIKE_REGEX.search(text.value[:1000]):
            message = f"{brief(text.value)} looks like a regex, but `{call.value[1:]}` takes plain text"
            yield text.finding("regex-as-text", message, "use `matches`", severity="warning")


def _impossible_texts(call: Node, constants: Constants) -> Iterator[Finding]:
    for source, texts in _tests(call, constants):
        if source in _NEVER:
            never, why, help = _NEVER[source]
            for text in texts:
                if never.search(text.value):
                    message = f"`{source.lstrip('.')}` {why}, so this text is never found"
                    yield text.finding("impossible-text", message, help, severity="warning")


def _tests(call: Node, constants: Constants) -> Iterator[tuple[str, list[Text]]]:
    """Where the text that a call tests comes from, and the strings that it looks for."""
    for side, texts in constants.comparisons(call):
        yield _source(side, constants), texts
    if len(call.children) < 2:
        return
    first, second = call.children[:2]
    if call.value == "in":
        yield _list_source(second, constants), constants.texts(first)
    elif call.value.startswith("sets."):
        yield _list_source(first, constants), constants.items(second)
        yield _list_source(second, constants), constants.items(first)
    elif call.value in _SEARCHES:
        yield _source(first, constants), constants.texts(second)
    elif call.value in _MATCHES and _source(first, constants).startswith("."):
        exact = [text for text in constants.texts(second) if not re.search(r"\(\?[a-zU]*i", text.value)]
        yield _source(first, constants), [text._replace(value=_NOT_LETTERS.sub("", text.value)) for text in exact]


def _source(node: Node, constants: Constants) -> str:
    """The method or the field that a string comes from."""
    if node.kind == "call":
        keeps_letters = node.value in (".trim", ".substring")
        return _source(node.children[0], constants) if keeps_letters else str(node.value)
    if node.kind == "select" and node.value == "program" and _is_command(node.children[0], constants):
        return "program"
    over = constants.range_of(node)
    return _list_source(over, constants) if over else ""


def _list_source(node: Node, constants: Constants) -> str:
    if node.kind != "select":
        return ""
    owner = node.children[0]
    if node.value == "flags" and _is_command(owner, constants):
        return "flags"
    return "tables" if node.value == "tables" and (owner.kind, owner.value) == ("call", "sql") else ""


def _is_command(node: Node, constants: Constants) -> bool:
    over = constants.range_of(node)
    while over and (over.kind, over.value) == ("macro", "filter"):
        over = over.children[0]
    return over is not None and (over.kind, over.value) == ("call", "shell")
